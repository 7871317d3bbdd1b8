"""Warnings: ways in which the runs differ that are not the change being judged, and gaps in them."""

import re
from collections.abc import Callable, Iterable

from truestep.analysis.profile import LoopProfile
from truestep.compare.interval import FEWEST_STEPS, blocks
from truestep.compare.model import Unmatched
from truestep.compare.pairing import share_code
from truestep.compare.runs import Run
from truestep.compare.sides import RepeatedLoop, Side
from truestep.text import counted, duration, listed, percent, short_where

# Steps whose last stretch takes this many times their first have a mean that depends on the run's length.
_DRIFT = 1.3
_LONGER = 1.25  # runs nearer in length than this meet about the same drift
_STEP_EVENTS = {
    "loader": "a loader's batches",
    "fetch": "a loader's batches",
    "optimizer": "optimizer steps",
    "backward": "backward passes",
    "model": "model calls",
}


def _device(run: Run) -> str | None:
    device = run.report.device
    name = (run.recording and run.recording.device_name) or (device and device.name)
    if name:
        return name
    if run.recording and (unseen := {record.unseen_device or "" for record in run.recording.loops} - {""}):
        return listed(sorted(unseen))
    if device or (run.recording and any(record.on_device for record in run.recording.loops)):
        return "an unnamed GPU"
    # A trace with no verdict may have lost its device records.
    return "CPU" if run.recording or run.report.loops[0].verdict != "unknown" else None


# Each gives None where the run does not say.
_CONDITIONS: dict[str, Callable[[Run], object]] = {
    "device": _device,
    "number of ranks": lambda run: run.ranks,
    "number of CPU cores": lambda run: run.recording and run.recording.cores,
    "torch version": lambda run: run.recording and run.recording.versions.get("torch"),
    "Python version": lambda run: run.recording and run.recording.versions.get("python"),
}


def _known(values: Iterable[object]) -> list[str]:
    return sorted({str(value) for value in values if value is not None}, key=lambda text: (len(text), text))


def _same_code(run: Run, other: Run) -> bool:
    """A file is kept only if it was seen to run, so one repeat may lack a file that another has."""
    ours, theirs = run.report.sources, other.report.sources
    common = ours.keys() & theirs.keys()
    return all(ours[file] == theirs[file] for file in common) and bool(common or not (ours and theirs))


def _drifts(loop: LoopProfile) -> bool:
    means = [ms / count for ms, count in blocks(loop)]
    # Two stretches at each end, so that one slow stretch is not a drift.
    return len(means) > 3 and min(means[-2:]) > _DRIFT * max(means[:2])


class Doubts:
    def __init__(self, before: Side, after: Side) -> None:
        self._sides = before, after
        self._said: list[str] = []
        self.differences: list[str] = []
        for what, of in _CONDITIONS.items():
            self._check(what, [_known(map(of, side.runs)) for side in self._sides])
        if (before.first.recording is None) != (after.first.recording is None):
            self.differences.append("how they were recorded")
            self._said.append(
                "The runs are not comparable: one is a saved run and the other a torch.profiler trace, whose "
                "times include the profiler's overhead. Lines and findings are not compared."
            )
        if {run.path.resolve() for run in before.runs} & {run.path.resolve() for run in after.runs}:
            self._said.append("The same run is on both sides.")
        for side in self._sides:
            if not all(_same_code(run, side.first) for run in side.runs):
                self._said.append(
                    f"The {len(side.runs)} runs in {side.name} are taken as repeats, but their code differs."
                )
            if died := [run.post_mortem for run in side.runs if run.post_mortem]:
                place = f" at {short_where(died[0].where)}" if died[0].where else ""
                self._said.append(f"{side.name} ran out of memory{place}, so its figures end there.")

    def check_loop(self, old: RepeatedLoop, new: RepeatedLoop, name_it: bool) -> None:
        subject = f"{new.name}: " if name_it else ""
        pair = old, new
        sizes = [_known(loop.batch_sizes) for loop in pair]
        if all(sizes):
            self._check("batch size", sizes, subject)
        else:
            sizes = [_known(max(each, default=None) for each in loop.first_dimensions) for loop in pair]
            if not set(sizes[0]) & set(sizes[1]):
                largest = [side[-1:] for side in sizes]
                self._check("batch size (going by the first layer's input)", largest, subject)
        kinds = [_known(each.kind for each in loop.repeats) for loop in pair]
        self._check("kind of loop", kinds, subject)
        if old.first.whole_run and new.first.whole_run:
            events = [_known(_STEP_EVENTS[each.record.counted_by] for each in loop.repeats) for loop in pair]
            self._check("how steps were counted", events, subject)

        if not share_code(old.side.report, old.first, new.side.report, new.first):
            self._said.append(
                f"{subject}The two loops have no line in common, so they may not be the same loop."
            )
        steps = [round(loop.mean(lambda loop: loop.steps)) for loop in pair]
        if max(steps) > _LONGER * min(steps) and any(map(_drifts, old.repeats + new.repeats)):
            self._differ(
                "length",
                f"{subject}Steps slow down as the run goes on, and the runs differ in length "
                f"({steps[0]:,} steps before, {steps[1]:,} after). Record both with the same --steps.",
            )
        for side, loop in zip(self._sides, pair, strict=True):
            if len(loop.repeats) < len(side.runs):
                some = f"{len(loop.repeats)} of the {len(side.runs)} runs"
                self._said.append(f"{subject}The loop is in only {some} in {side.name}.")
            if len(old.repeats) == len(new.repeats) == 1 and len(blocks(loop.first)) < FEWEST_STEPS:
                timed = counted(sum(count for _, count in blocks(loop.first)), "timed step")
                self._said.append(f"{subject}{side.name} has {timed}, too few for an interval.")

    def check_unmatched(self, unmatched: list[Unmatched]) -> None:
        self._said += [
            f"{loop.name} is only in {loop.side}, where it takes {duration(loop.step_ms)} a step "
            f"and {percent(loop.weight)} of the time in loops. It is not compared."
            for loop in unmatched
        ]

    def warnings(self) -> list[str]:
        """Ours, then the runs' own. Of those that differ only in their figures, a side gives its first."""
        before, after = (
            {re.sub(r"[\d.,]+", "", text): text for run in side.runs[::-1] for text in run.report.warnings}
            for side in self._sides
        )
        both = {text: None for key, text in before.items() if after.get(key) == text}
        own = [f"In both: {text}" for text in both]
        for side, texts in zip(self._sides, (before, after), strict=True):
            own += [f"In {side.name}: {text}" for text in texts.values() if text not in both]
        return self._said + own

    def _check(self, what: str, values: list[list[str]], subject: str = "") -> None:
        before, after = values
        if before and after and len({*before, *after}) > 1:
            were = f"{listed(before)} before, {listed(after)} after"
            self._differ(what.partition(" (")[0], f"{subject}The runs are not comparable in {what}: {were}.")

    def _differ(self, what: str, warning: str) -> None:
        if what not in self.differences:
            self.differences.append(what)
        self._said.append(warning)
