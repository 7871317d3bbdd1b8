"""Taking an edit that has won through the rest of the script, where evaluation or saving may yet fail."""

from dataclasses import replace

from truestep.findings.fixes.shortening import shortened
from truestep.tune.model import Dropped, RunFailed
from truestep.tune.stages import Stage
from truestep.tune.versions import Version
from truestep.tune.workload import Workload

_LOOK = 3.0  # seconds of steps: a loop that was not cut has then shown that it runs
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


def check_ending(unedited: Stage, edited: Stage) -> None:
    """With its loops cut short. A script that cannot bear that unedited tells nothing."""
    if edited.survey.end and (failure := _failure_when_cut(edited)) and not _failure_when_cut(unedited):
        raise Dropped(f"further on, the script {failure}")


def _failure_when_cut(stage: Stage) -> RunFailed | None:
    version = stage.version.with_edits(shortened(stage.survey.report.loops))
    try:
        stage.runs.hurried(version, _LOOK, stage.patience(stage.survey.end))
    except RunFailed as failure:
        return failure
    return None
