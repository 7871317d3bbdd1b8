"""The committed runs are what the recorder gives, and a test cannot read the run of another script."""

import json
import sys

import pytest

from tests.running import record
from tests.saved_runs import plugin
from tests.saved_runs.packing import pack, unpack
from truestep.capture.process.limits import Limits
from truestep.report.as_json import to_dict

LOOP = "for _ in range(10):\n    learn(x, y)\n"


@pytest.fixture
def own_run(request, tmp_path_factory, monkeypatch):
    """A run of LOOP, packed where `saved` looks for this test's."""
    monkeypatch.setattr(plugin, "RUNS", tmp_path_factory.mktemp("packed"))
    monkeypatch.setattr(request.config.option, "record", False)
    recorded = record(tmp_path_factory.mktemp("recorded"), LOOP)
    pack(recorded.folder.parent, plugin.file_of(request.node, 1))
    return recorded


def test_a_packed_run_gives_the_same_report(own_run, saved):
    assert own_run.report.loops[0].windows
    assert to_dict(saved(LOOP).report) == to_dict(own_run.report)


def test_a_changed_or_new_script_is_refused_with_the_command_that_records_it(own_run, saved):
    with pytest.raises(pytest.fail.Exception, match=r"(?s)pytest --record tests/.*\n\+for _ in range\(11\)"):
        saved(LOOP.replace("10", "11"))
    with pytest.raises(pytest.fail.Exception, match=r"no saved run.*pytest --record tests/"):
        saved(LOOP)


def facts_of(folder, among=None):
    """What does not depend on the clock or the machine, of the first loop and its first loader."""
    loop = json.loads((folder / "run.json").read_text(encoding="utf-8"))["loops"][0]
    names = ("loader", "dataset", "batch_size", "batches", "workers", "persistent", "pin_memory", "facts")
    loaders = [{name: loader[name] for name in names} for loader in loop["feeds"][:1]]
    for facts in filter(None, (loader["facts"] for loader in loaders)):
        # The names that samples depend on differ with torch's version.
        for name in {"reads"} | facts.keys() - (among or facts).keys():
            facts.pop(name, None)
    return loop["frame"], loop["kind"], bool(loop["settings"] and loop["settings"]["anomaly_mode"]), loaders


@pytest.mark.filterwarnings("ignore:truestep.Loader")
@pytest.mark.parametrize(
    "file",
    [
        file
        for name in ("anomaly_mode", "per_sample", "workers")
        for file in sorted((plugin.RUNS / name).glob("*.xz"))
    ],
    ids=lambda file: file.stem,
)
def test_the_recorder_still_notes_the_facts_that_the_rules_read(tmp_path, monkeypatch, file):
    """If it notes other facts on purpose, the runs are out of date: make them again with `--record`."""
    scripts = unpack(file, tmp_path / "saved")
    for name, text in scripts.items():
        (tmp_path / name).write_text(text, encoding="utf-8")
        monkeypatch.delitem(sys.modules, name.removesuffix(".py"), raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    windowed = file.parent.name == "anomaly_mode"  # settings are noted as a window opens
    recorded = record(tmp_path, "", scripts["train.py"], Limits(steps=4), windowed)
    old = facts_of(tmp_path / "saved")
    # A run from before a fact was noted shows that such runs keep their findings.
    assert facts_of(recorded.folder, among=next((loader["facts"] for loader in old[-1]), None)) == old
