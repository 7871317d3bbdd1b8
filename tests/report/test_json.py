import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.report import made_up
from truestep.analysis.views.costs import SiteCost
from truestep.findings.coverage import Coverage
from truestep.findings.model import Edit, Fix
from truestep.report.as_json import to_dict
from truestep.report.model import Report

ON_THE_RUN = dict.fromkeys(("seconds", "ending", "error", "command", "folder")) | {"budget": [], "cycles": []}


def test_it_has_the_promised_fields_and_no_others():
    data = to_dict(made_up.report(loops=[made_up.starved_loop()]))
    loop = data["loops"][0]
    waiting = next(site for site in loop["sites"] if site["wait_ms"])
    assert data["format"] == 1
    assert set(data) == {"format", "device", "loops", "findings", "outside", "warnings", *ON_THE_RUN}
    assert data["device"] == {"name": "Made-up GPU", "kernels": 8772, "busy_ms": 603.6}
    assert set(loop) == {
        *("where", "steps", "warmup_steps", "startup_ms", "step_ms", "device_busy", "verdict", "share"),
        *("sites", "kind", "fetch_ms", "window_slowdown", "input"),
        *("role", "seconds", "samples_per_s", "tokens_per_s", "modules", "outside_modules"),
        *("flops", "bytes", "of_peak", "of_bandwidth", "peak", "memory"),
    }
    assert list(loop["share"]) == ["input", "transfer", "host", "compute", "communication", "unknown"]
    assert set(waiting) == {
        *("where", "op", "clock_ms", "true_ms", "wait_ms", "waited_for"),
        *("copy_ms", "backward_ms", "wait_kind", "operators", "functions"),
    }
    assert waiting["waited_for"][0] == {"where": "train.py:7", "op": "aten::conv2d", "ms": 26.0}
    assert set(loop["input"][0]) == {"kind", "name", "where", "ms", "work_ms"}
    assert set(data["findings"][0]) == {
        *("id", "where", "loop", "rank", "saves", "overlaps", "changes_results", "why", "fix"),
        *("kind", "advice", "edits", "sketch"),
    }


@pytest.mark.parametrize("step_ms", [0.0031, 0.07, 0.7, 41.2, 12_700.0])
def test_true_times_still_add_up_after_rounding(step_ms):
    sites = [SiteCost(f"a.py:{n}", None, step_ms / 300, step_ms / 300) for n in range(300)]
    loop = to_dict(made_up.report(loops=[made_up.train_loop(step_ms=step_ms, sites=sites)]))["loops"][0]
    assert sum(site["true_ms"] for site in loop["sites"]) == pytest.approx(loop["step_ms"], rel=0.002)
    assert len(repr(loop["sites"][0]["true_ms"])) < 12


def test_it_is_strict_json_whatever_the_numbers():
    loop = made_up.train_loop(step_ms=math.nan, device_busy=math.inf, steps=np.int64(3))
    loop.sites[0].true_ms = np.float32(1.5)
    data = json.loads(json.dumps(to_dict(made_up.report(loops=[loop])), allow_nan=False))["loops"][0]
    assert (data["step_ms"], data["device_busy"], data["steps"]) == (None, None, 3)
    assert data["sites"][0]["true_ms"] == 1.5


def test_an_empty_report_keeps_its_fields():
    data = to_dict(Report("empty.py", None, []))
    assert (
        data
        == {"format": 1, "device": None, "loops": [], "findings": [], "outside": [], "warnings": []}
        | ON_THE_RUN
    )


def test_the_manual_describes_every_field():
    def fields(value):
        if isinstance(value, dict):
            yield from value
            value = list(value.values())
        for item in value if isinstance(value, list) else ():
            yield from fields(item)

    manual = (Path(__file__).parents[2] / "docs" / "json.md").read_text(encoding="utf-8")
    report = made_up.report(loops=[made_up.starved_loop()])
    report.coverage = {report.loops[0]: Coverage([], [])}
    report.findings[0] = replace(
        report.findings[0], at_most=True, fix=Fix("", [Edit("a.py", 1, "a", "b", "b")])
    )
    used = {*fields(to_dict(report)), *fields(to_dict(made_up.simulated()))}
    assert [field for field in used if f"`{field}`" not in manual] == []
