"""Trying one edit: its speed, its results, and then a longer run, which is also the next profile."""

from dataclasses import dataclass, field, replace

from truestep.findings.trying import Candidate, is_lower_precision
from truestep.text import duration
from truestep.tune.checks import verdict_on
from truestep.tune.model import RunFailed, Trial, Verdict
from truestep.tune.race import Race, Scatter
from truestep.tune.stages import Entrant, Stage
from truestep.tune.versions import CannotEdit, Version
from truestep.tune.wording import times

# Seconds. Imports vary by so much from run to run, and nobody minds it in a script that is worth tuning.
FREE_START_UP = 2.0
_LEAST_COMPILING = 10.0  # seconds: with no cache, torch.compile takes longer even over a small model
_SLOWER = 1.15  # the long runs are one a side, with windows, so a smaller loss may be noise


class Dropped(Exception):
    """The message says why, as a clause."""


@dataclass
class Trials:
    seconds: float  # of steps in a timed run
    scatter: Scatter = field(default_factory=Scatter)
    proven: Version | None = None  # the last that has passed, though its long run may not have ended

    def attempt(self, stage: Stage, candidate: Candidate, trial: Trial) -> Stage | None:
        """The next stage, if the edit is kept. `RunFailed` is raised only if this stage's version fails."""
        try:
            return self._attempt(stage, candidate, trial)
        except RunFailed as failure:
            if failure.version is stage.version:
                raise
            trial.reason = f"the script {failure}"
        except (Dropped, CannotEdit) as reason:
            trial.reason = str(reason)
        trial.kept, self.proven = False, stage.version
        return None

    def _attempt(self, stage: Stage, candidate: Candidate, trial: Trial) -> Stage:
        version, length = stage.version.with_edits(trial.finding.fix.edits), stage.survey.length
        if candidate.compiles and length is not None and length * candidate.reach < _LEAST_COMPILING:
            raise Dropped(f"not run, as {duration(1000 * length)} of steps could not win back compiling")
        names = [trial.loop if trial.loop in stage.workload.loops else stage.workload.costliest]
        own = stage.entrant(stop := stage.workload.stop_for(names, self.seconds, stage.survey.end))
        edited = Entrant(stage.runs, version, stop, stage.patience(stop, candidate.compiles))
        _time(stage.race(self.scatter, own, edited, stage.workload), trial)
        trial.start_up = edited.start_up - own.start_up
        trial.compiling = max(edited.timings[0].compiling - own.timings[0].compiling, 0.0)
        _check_that_it_pays(trial, length)
        trial.verdict = _verdict(edited, own, is_lower_precision(trial.finding))
        if not trial.verdict.passes:
            raise Dropped(trial.verdict.reason or "its results could not be compared")
        trial.kept, self.proven = True, version
        return _rehearsed(stage, edited, trial, candidate.compiles)


def _time(race: Race, trial: Trial) -> None:
    try:
        is_faster = race.decide()
    finally:
        trial.gain = race.gain
    if not is_faster:
        assert trial.gain
        trial.was_unclear = trial.gain.high > 1
        raise Dropped(f"{'no clear gain' if trial.was_unclear else 'slower'}, at {times(trial.gain)}")


def _check_that_it_pays(trial: Trial, length: float | None) -> None:
    assert trial.gain
    cost = trial.start_up + trial.compiling
    if length is not None and cost > max(saved := length * (1 - 1 / trial.gain.ratio), FREE_START_UP):
        raise Dropped(f"it adds {duration(1000 * cost)} of start-up, and saves only {duration(1000 * saved)}")


def _verdict(edited: Entrant, own: Entrant, lower_precision: bool) -> Verdict:
    try:
        return verdict_on(edited.observed, own.observed, lower_precision)
    except RunFailed as failure:
        if failure.version is not own.version:
            raise
        return Verdict("unchecked", f"while its results were watched, the script without it {failure}")


def _rehearsed(stage: Stage, edited: Entrant, trial: Trial, compiles: bool) -> Stage:
    """As far as the first profile went. Evaluation or a short batch may fail, or be compiled anew."""
    end = stage.survey.end
    survey = stage.runs.survey(edited.version, end, None, 2 * stage.patience(end, compiles))
    survey = replace(survey, end=end, done=stage.survey.done)
    if not survey.workload.loops:
        raise Dropped("the script ran no loop in a longer run")
    if edited.stop != end:
        before, after = stage.workload, survey.workload
        if after.seconds > _SLOWER * before.seconds:
            raise Dropped(f"over a longer run it took {after.seconds / before.seconds:.2f} times as long")
        trial.compiling += max(after.compiling - edited.timings[-1].compiling - before.compiling, 0.0)
        _check_that_it_pays(trial, stage.survey.length)
    return Stage(stage.runs, edited.version.holding(survey.report.sources), survey)
