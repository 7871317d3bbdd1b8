"""The runs that a path holds: one, or several repeats. The ranks of one job are one run."""

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from truestep.analysis.load import load, profile_trace
from truestep.analysis.profile import LoopProfile, RunProfile
from truestep.analysis.sums import grouped
from truestep.analysis.unplaced import unplaced
from truestep.compare.memory import footprint_of
from truestep.errors import InputError
from truestep.findings.memory import OUT_OF_MEMORY
from truestep.report.model import Report, report_on
from truestep.text import printable
from truestep.trace.kineto.find import find_traces
from truestep.trace.kineto.inputs import inputs_of
from truestep.trace.kineto.ranks import by_rank
from truestep.trace.kineto.reader import read_trace
from truestep.trace.saved.folder import MANIFEST, WINDOWS, is_saved_run, read_run
from truestep.trace.saved.job import find_job
from truestep.trace.saved.recording import Recording

# Layers whose first input has the batch as its first dimension.
_LAYERS = {f"aten::{name}" for name in ("linear", "conv1d", "conv2d", "conv3d", "embedding")}
_DEEPEST = 2  # a repeat may be saved inside a folder of its own; deeper runs are other experiments


class Run:
    """A report without its windows, which are most of its memory: there may be many repeats."""

    def __init__(self, path: Path, report: Report, recording: Recording | None, ranks: int = 1) -> None:
        self.path, self.recording, self.ranks = path, recording, ranks
        self.first_dimensions = [_first_dimensions(loop) for loop in report.loops]
        self.footprints = [footprint_of(loop) for loop in report.loops]
        self.post_mortem = next((each for each in report.findings if each.id == OUT_OF_MEMORY), None)
        # With no source to match lines by, traces are compared by operator, whether or not they have stacks.
        self.loops = [
            replace(unplaced(loop), windows=(), module_spans={}, training_loops=()) for loop in report.loops
        ]
        # Nothing else promises a gain, so there is nothing to hold it to. A post-mortem is of the whole run.
        faults = (each for each in report.findings if each.kind == "fault" and each is not self.post_mortem)
        findings = [replace(f, change=None, frame=None if f.place else f.frame) for f in faults]
        self.findings = grouped((finding.loop, finding) for finding in findings)
        self.report = replace(report, loops=self.loops, findings=findings, coverage={})


def load_runs(path: Path) -> list[Run]:
    """At least one run, each with a loop. A damaged repeat is an `InputError`, not left out."""
    try:
        runs = list(_saved_runs(path, _DEEPEST)) or list(_traces(path))
    except OSError as error:
        raise InputError(f"{printable(str(path))} cannot be read: {error.strerror}") from None
    for run in runs:
        if not any(loop.step_ms > 0 for loop in run.loops):
            why = " ".join(run.report.warnings[-1:])
            raise InputError(printable(f"{run.path} has no loop to compare. {why}".strip()))
    return runs


def _run(path: Path, profile: RunProfile) -> Run:
    return Run(path, report_on(profile), profile.recording, profile.ranks)


def _saved_runs(path: Path, depth: int) -> Iterator[Run]:
    job = None
    with suppress(InputError):  # several jobs, which are repeats
        job = find_job(path)
    if job or is_saved_run(path):
        yield _run(path.parent if path.is_file() else path, load(path))
    elif (path / MANIFEST).is_file() and (path / WINDOWS).is_dir():
        read_run(path)  # raises: a damaged run must be refused, not passed over or searched for traces
    elif depth and path.is_dir():
        for child in sorted(path.iterdir()):
            if child.is_dir() and not child.name.startswith("."):
                yield from _saved_runs(child, depth - 1)


def _traces(path: Path) -> Iterator[Run]:
    traces = find_traces(path)
    if len(traces) == 1 or _is_one_job(path):
        yield _run(path if traces[1:] else traces[0].path, load(path))
        return
    homes = grouped((each.path if each.member else each.path.parent, each) for each in traces)
    for home, found in homes.items():
        if _is_one_job(home):
            yield _run(home, load(home))
        elif by_rank(found):
            several = f"{home} holds the ranks of several runs; give each run its own folder"
            raise InputError(printable(several))
        else:
            yield from (_run(each.location, profile_trace(read_trace(each), each.name)) for each in found)


def _is_one_job(path: Path) -> bool:
    """Whether it holds the traces of several ranks. A rank with traces in several folders has repeats."""
    ranks = by_rank(find_traces(path)) or {}
    homes = [{trace.location.parent for trace in ranks[rank]} for rank in ranks if rank is not None]
    return {len(each) for each in homes} == {1}


def _first_dimensions(loop: LoopProfile) -> set[int]:
    """Of what the model's first layer took: the batch size, where no loader states it. It needs shapes."""
    sizes = set()
    for window in loop.windows:
        layers = [op for op in window.timeline.ops if op.name in _LAYERS]
        for step in window.measured:
            index = bisect_left(layers, step.start, key=lambda op: op.start)
            if index == len(layers) or (first := layers[index]).start >= step.end:
                continue
            # An embedding takes its table first.
            position = int(first.name == "aten::embedding")
            inputs = inputs_of(first)
            shapes = inputs.shapes if inputs else ()
            if len(shapes) > position and len(shapes[position]) > 1:
                sizes.add(shapes[position][0])
    return sizes
