"""Taking an edit that has won through the rest of the script, where evaluation or saving may yet fail."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from truestep.capture.process.trial_limits import LoopName
from truestep.findings.fixes.shortening import shortened
from truestep.text import counted
from truestep.tune.model import Dropped, RunFailed
from truestep.tune.stages import Stage
from truestep.tune.versions import Version
from truestep.tune.workload import Workload

_LOOK = 3.0  # seconds of steps: a loop that was not cut has then shown that it runs
_FEW = 10  # steps: so few may cease to count as a loop once they are quick
_SLOWER = 1.3  # the long runs are one a side, with windows, so a smaller loss may be noise


def surveyed(stage: Stage, version: Version, compiles: bool) -> Stage:
    """The stage of an edited version. Its profile goes as far as the first did."""
    end = stage.survey.end
    survey = stage.runs.survey(version, end, None, 2 * stage.patience(end, compiles))
    if not survey.workload.loops:
        raise Dropped("the script ran no loop in a longer run")
    survey = replace(survey, end=end, done=stage.survey.done)
    return Stage(stage.runs, version.holding(survey.report.sources), survey)


def check_pace(before: Workload, after: Workload) -> None:
    if after.seconds > _SLOWER * before.seconds:
        raise Dropped(f"over a longer run it took {after.seconds / before.seconds:.2f} times as long")


def check_loops(before: Workload, after: Workload, meant: Sequence[LoopName]) -> None:
    """A script may catch the error that an edit causes in its evaluation, and go on all the faster."""
    if after.loops.keys() - before.loops.keys():  # it may be there under another name
        return
    for name, loop in before.loops.items():
        steps = after.loops[name].steps if name in after.loops else 0
        if name not in meant and loop.steps > _FEW and 2 * steps < loop.steps:
            raise Dropped(
                f"with it, a loop in {name.file} made {counted(int(steps), 'step')}, not {loop.steps:,}"
            )


def check_ending(unedited: Stage, edited: Stage) -> bool:
    """Whether it came to its end, with its loops cut short. A script that fails so unedited tells nothing."""
    try:
        return edited.survey.end is None or _ends_when_cut(edited)
    except RunFailed as failure:
        with suppress(RunFailed):
            _ends_when_cut(unedited)
            raise Dropped(f"further on, the script {failure}") from None
        return False


def _ends_when_cut(stage: Stage) -> bool:
    try:
        version = stage.version.with_edits(shortened(stage.survey.report.loops))
    except Dropped:  # a loop is in a file that cannot be edited, which is no fault of the edit's
        return False
    return stage.runs.hurried(version, _LOOK, stage.patience(stage.survey.end))
