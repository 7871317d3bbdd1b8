"""Profile, try the likeliest edit, keep it if it wins, and profile again."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field

from truestep.capture.process.trial_limits import LoopName
from truestep.errors import InputError
from truestep.findings.trying import Candidate, candidates, is_lower_precision, may_try
from truestep.report.wording import loop_name
from truestep.text import listed
from truestep.tune.final import Final, from_trials
from truestep.tune.model import OutOfTime, RunFailed, Trial, Tuning
from truestep.tune.runs import Runs
from truestep.tune.stages import Stage
from truestep.tune.trials import Trials
from truestep.tune.versions import Version

# Shares of the budget, each with its least and most seconds.
_LOOK = 1 / 20, 2.0, 300.0  # the first profile, which should see an epoch and its evaluation
_TRIAL = 1 / 240, 1.0, 10.0  # the steps of a timed run: runs differ by more than longer ones would settle
_FOR_THE_FINAL = 0.35  # of the budget at most: the rest is better spent on finding more
_RETRY = 1.6  # an edit with no clear gain is tried again once the run is so many times as fast


@dataclass
class Search:
    runs: Runs
    original: Version
    tuning: Tuning
    budget: float
    lower_precision: bool
    _stages: list[Stage] = field(default_factory=list)
    _tried: dict[object, tuple[Trial, float]] = field(default_factory=dict)  # with the loops' seconds then

    def run(self) -> None:
        """Fill in `tuning`, however it ends. Raises `InputError` if the script fails unedited."""
        trials, tuning, deadline = Trials(self._seconds(_TRIAL)), self.tuning, self.runs.deadline
        self._until_stopped(lambda: self._search(trials, deadline))
        if not self._stages:
            return
        first, last = self._stages[0], self._stages[-1]
        if tuning.kept and trials.proven:
            final = Final(first, last, trials.proven, tuning, trials.seconds)
            from_trials(tuning, first)
            self.runs.deadline = deadline
            if tuning.ending != "interrupted":
                self._until_stopped(lambda: final.measure(trials.scatter))
            final.conclude()
        self._finish(trials.proven if tuning.kept else None)

    def _until_stopped(self, work: Callable[[], None]) -> None:
        try:
            work()
        except KeyboardInterrupt:
            self.tuning.ending = "interrupted"
        except OutOfTime:
            self.tuning.ending = "budget"
        except RunFailed as failure:
            if not self.tuning.kept:
                raise InputError(f"{self.tuning.title} {failure}, unedited{_shown(failure.output)}") from None
            self.tuning.warnings.append(f"The trials ended early: a version that had run before {failure}.")

    def _search(self, trials: Trials, deadline: float) -> None:
        survey = self.runs.survey(self.original, None, self._seconds(_LOOK), math.inf)
        self.original = self.original.holding(survey.report.sources)
        if not (survey.report.loops and survey.workload.seconds):
            self.tuning.warnings += survey.report.warnings
            return
        self._stages.append(first := Stage(self.runs, self.original, survey))
        self.tuning.loop, self.tuning.length = loop_name(survey.report.loops[0]), survey.length
        self.tuning.before_ms = self.tuning.after_ms = first.workload.loops[first.workload.costliest].step_ms
        self.tuning.unreached = survey.end is not None
        waiting = self._candidates()
        while waiting:
            if stage := self._try(trials, waiting.pop(0)):
                self._stages.append(stage)
                needed = Final(first, stage, stage.version, self.tuning, trials.seconds).seconds_needed
                self.runs.deadline = deadline - min(needed, _FOR_THE_FINAL * self.budget)
                waiting = self._candidates()

    def _candidates(self) -> list[Candidate]:
        report = self._stages[-1].survey.report
        return candidates(report.loops, report.findings, self.lower_precision)

    def _try(self, trials: Trials, candidate: Candidate) -> Stage | None:
        stage, finding = self._stages[-1], candidate.finding
        trial = Trial(
            finding, stage.version.unedited_place(finding.where), LoopName.of(candidate.loop.record)
        )
        # A second round of the same would, for one, save a hundred times less often.
        kept = (each.finding for each in self.tuning.kept if each.where == trial.where)
        if any(each.id == finding.id or each.fix.advice == finding.fix.advice for each in kept):
            return None
        key = finding.id, trial.where, finding.fix.code
        if key in self._tried:
            earlier, seconds = self._tried[key]
            if not earlier.was_unclear or seconds < _RETRY * stage.workload.seconds:
                return None
            self.tuning.trials.remove(earlier)
        self._tried[key] = trial, stage.workload.seconds
        self.tuning.trials.append(trial)
        self.runs.progress.on_trial(trial)
        try:
            return trials.attempt(stage, candidate, trial)
        finally:
            if not (trial.kept or trial.reason):
                trial.reason = "its trial was cut short"
            self.runs.progress.on_outcome(trial)

    def _finish(self, best: Version | None) -> None:
        tuning, report = self.tuning, self._stages[-1 if best else 0].survey.report
        tried = {each.finding.id for each in tuning.trials}
        tuning.untried = [
            each
            for each in (report.findings[index] for index in report.order)
            if each.id not in tried and not may_try(each)
            if each.kind == "fault" or is_lower_precision(each)
        ]
        if best:
            tuning.patch, tuning.root = best.patch, os.path.relpath(best.root, best.start)
            if changed := best.changed_on_disk():
                tuning.warnings.append(
                    f"{listed(changed)} changed during the trials. The patch is for the files as they were."
                )

    def _seconds(self, amount: tuple[float, float, float]) -> float:
        share, least, most = amount
        return min(max(share * self.budget, least), most)


def _shown(output: str) -> str:
    return f". Its output ended:\n\n{output}" if output else ""
