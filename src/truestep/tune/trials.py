"""Trying one edit: its speed, its results, and then a longer run, which is also the next profile."""

from collections.abc import Callable
from dataclasses import dataclass, field

from truestep.capture.process.trial_limits import Stop
from truestep.errors import InputError
from truestep.findings.trying import is_lower_precision
from truestep.text import duration
from truestep.tune.checks import verdict_on
from truestep.tune.model import Dropped, Gain, RunFailed, Trial, Verdict
from truestep.tune.race import Outcome, Race, Scatter
from truestep.tune.rehearsal import check_ending, check_loops, check_pace, surveyed
from truestep.tune.stages import Entrant, Stage
from truestep.tune.versions import Version
from truestep.tune.wording import fault, times

# Seconds. Imports vary by so much from run to run, and nobody minds it in a script that is worth tuning.
FREE_START_UP = 2.0
_LEAST_COMPILING = 10.0  # seconds: with no cache, torch.compile takes longer even over a small model
_RUNS_TO_PROVE = 10  # three of each version, two to check results and one to the end, with one to spare


@dataclass
class Trials:
    seconds: float  # of steps in a timed run
    scatter: Scatter = field(default_factory=Scatter)
    proven: Version | None = None  # the last that has passed, though its long run may not have ended

    def attempt(self, stage: Stage, trial: Trial, is_screening: bool) -> Stage | None:
        """The next stage, if the edit is kept. `RunFailed` is raised only if this stage's version fails."""
        try:
            return self._attempt(stage, trial, is_screening)
        except RunFailed as failure:
            if failure.version is stage.version:
                raise
            trial.reason = f"the script {failure}"
        except Dropped as reason:
            trial.reason = str(reason)
        except InputError:
            trial.kept, self.proven = False, stage.version
            raise
        except Exception as error:  # a fault of ours over one edit must not cost the others
            trial.reason = fault(error)
        trial.kept, self.proven = False, stage.version
        return None

    def stop_for(self, stage: Stage, trial: Trial) -> Stop | None:
        names = [name for name in trial.loops if name in stage.workload.loops] or [stage.workload.costliest]
        return stage.workload.stop_for(names, self.seconds, stage.survey.end)

    def seconds_to_prove(self, stage: Stage, trial: Trial) -> float:
        return _RUNS_TO_PROVE * stage.seconds_to(self.stop_for(stage, trial)) + stage.seconds_to(
            stage.survey.end
        )

    def _attempt(self, stage: Stage, trial: Trial, is_screening: bool) -> Stage:
        version, length = stage.version.with_edits(trial.finding.fix.edits), stage.survey.length
        if trial.compiles and length is not None and length * trial.reach < _LEAST_COMPILING:
            raise Dropped(f"not run, as {duration(1000 * length)} of steps could not win back compiling")
        own = stage.entrant(stop := self.stop_for(stage, trial))
        edited = Entrant(stage.runs, version, stop, stage.patience(stop, trial.compiles))
        race = stage.race(self.scatter, own, edited, stage.survey.weighed, reuses=is_screening)

        def check_start_up(gain: Gain) -> None:
            trial.start_up = edited.start_up - own.start_up
            trial.compiling = max(edited.timings[0].compiling - own.timings[0].compiling, 0.0)
            _check_that_it_pays(trial, length, gain.high, "at most")

        outcome = _timed(race, trial, is_screening, check_start_up)
        assert trial.gain
        _check_that_it_pays(trial, length, trial.gain.ratio)
        trial.verdict = _verdict(edited, own, is_lower_precision(trial.finding))
        if not trial.verdict.passes:
            raise Dropped(trial.verdict.reason or "its results could not be compared")
        if outcome == "hopeful":
            raise _unproven(trial)
        trial.kept, self.proven = True, version
        after = surveyed(stage, version, trial.compiles)
        check_loops(stage.workload, after.workload, trial.loops)
        if stop != stage.survey.end:
            check_pace(stage.workload, after.workload)
            # Evaluation, or a short batch, is compiled anew.
            known = edited.timings[-1].compiling + stage.workload.compiling
            trial.compiling += max(after.workload.compiling - known, 0.0)
            _check_that_it_pays(trial, length, trial.gain.ratio)
        after.has_ended = check_ending(stage, after)
        return after


def _timed(race: Race, trial: Trial, is_screening: bool, check: Callable[[Gain], None]) -> Outcome:
    try:
        outcome = race.decide(is_screening, check)
    finally:
        trial.gain = race.gain
    if outcome == "lost":
        raise _unproven(trial)
    return outcome


def _unproven(trial: Trial) -> Dropped:
    assert trial.gain
    trial.was_unclear = trial.gain.high > 1
    return Dropped(f"{'no clear gain' if trial.was_unclear else 'slower'}, at {times(trial.gain)}")


def _check_that_it_pays(trial: Trial, length: float | None, ratio: float, bound: str = "only") -> None:
    cost = trial.start_up + trial.compiling
    if length is not None and cost > max(saved := length * (1 - 1 / ratio), FREE_START_UP):
        saves = f"{bound} {duration(1000 * saved)}"
        raise Dropped(f"it adds {duration(1000 * cost)} of start-up, and saves {saves}")


def _verdict(edited: Entrant, own: Entrant, lower_precision: bool) -> Verdict:
    try:
        return verdict_on(edited.observed, own.observed, lower_precision)
    except RunFailed as failure:
        if failure.version is not own.version:
            raise
        return Verdict("unchecked", f"while its results were watched, the script without it {failure}")
