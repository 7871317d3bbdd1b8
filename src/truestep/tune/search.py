"""Profile, try the likeliest edit, keep it if it wins, and profile again."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field

from truestep.capture.process.trial_limits import LoopName
from truestep.errors import InputError
from truestep.findings.trying import is_lower_precision, may_try
from truestep.report.wording import loop_name
from truestep.text import listed
from truestep.tune.agenda import Agenda
from truestep.tune.final import Final
from truestep.tune.interrupts import Interrupts
from truestep.tune.joining import joined, share_out
from truestep.tune.model import Gain, OutOfTime, RunFailed, Trial, Tuning
from truestep.tune.runs import Runs
from truestep.tune.stages import Stage
from truestep.tune.trials import Trials
from truestep.tune.versions import Version
from truestep.tune.wording import fault, named

# Shares of the budget, each with its least and most seconds.
_LOOK = 1 / 20, 2.0, 300.0  # the first profile, which should see an epoch and its evaluation
_TRIAL = 1 / 240, 1.0, 10.0  # the steps of a timed run: runs differ by more than longer ones would settle
_FOR_THE_FINAL = 0.35  # of the budget at most: the rest is better spent on finding more


@dataclass
class Search:
    runs: Runs
    original: Version
    tuning: Tuning
    budget: float
    lower_precision: bool
    interrupts: Interrupts = field(default_factory=Interrupts)
    _stages: list[Stage] = field(default_factory=list)
    _kept: list[list[Trial]] = field(default_factory=list)  # the edits that each stage has

    def run(self) -> None:
        """Fill in `tuning`, however it ends. Raises `InputError` if the script fails unedited."""
        trials, tuning, deadline = Trials(self._seconds(_TRIAL)), self.tuning, self.runs.deadline
        self._until_stopped(trials, lambda: self._search(trials, deadline))
        self.runs.deadline = deadline
        while tuning.kept and not self._measure(trials):
            pass
        if self._stages:
            self._finish(trials.proven if tuning.kept else None)

    def _measure(self, trials: Trials) -> bool:
        """False if the patch failed, and has lost its last edits."""
        assert trials.proven
        tuning, first, kept = self.tuning, self._stages[0], self.tuning.kept
        final = Final(first, self._stages[-1], trials.proven, tuning, trials.seconds)
        self._until_stopped(trials, lambda: final.measure(trials.scatter))
        if tuning.kept != kept:
            return False
        final.conclude()
        return True

    def _until_stopped(self, trials: Trials, work: Callable[[], None]) -> None:
        tuning = self.tuning
        if tuning.ending == "interrupted":
            return
        try:
            with self.interrupts.allowed():
                work()
        except KeyboardInterrupt:
            tuning.ending = "interrupted"
        except OutOfTime:
            tuning.ending = "budget"
        except RunFailed as failure:
            if not tuning.kept:
                raise InputError(f"{tuning.title} {failure}, unedited{_shown(failure.output)}") from None
            if failure.version is self.original:
                tuning.warnings.append(f"The trials ended early: the unedited script {failure}.")
            else:
                self._retreat(trials, f"in a later run, the script {failure}")
        except Exception as error:
            if not tuning.kept:
                raise
            tuning.warnings.append(f"The trials ended early: {fault(error)}.")

    def _retreat(self, trials: Trials, reason: str) -> None:
        """What fails now and then is not to be handed over. The last edits are the likeliest cause."""
        if self.tuning.kept == self._kept[-1]:
            del self._stages[-1], self._kept[-1]
        for trial in self.tuning.kept:
            if trial not in self._kept[-1]:
                trial.kept, trial.reason = False, reason
        trials.proven = self._stages[-1].version

    def _advance(self, stage: Stage) -> None:
        self._stages, self._kept = [*self._stages, stage], [*self._kept, self.tuning.kept]

    def _search(self, trials: Trials, deadline: float) -> None:
        survey = self.runs.survey(self.original, None, self._seconds(_LOOK), math.inf)
        self.original = self.original.holding(survey.report.sources)
        if not (survey.report.loops and survey.workload.seconds):
            self.tuning.warnings += survey.report.warnings
            return
        self._advance(first := Stage(self.runs, self.original, survey))
        self.tuning.loop, self.tuning.length = _costliest_in_words(first), survey.length
        self.tuning.before_ms = self.tuning.after_ms = first.workload.loops[first.workload.costliest].step_ms
        agenda = Agenda(self.tuning, self.lower_precision)
        agenda.begin(first)
        while agenda.ahead or agenda.hopeful:
            if stage := self._next(trials, agenda):
                self._advance(stage)
                needed = Final(first, stage, stage.version, self.tuning, trials.seconds).seconds_needed
                self.runs.deadline = deadline - min(needed, _FOR_THE_FINAL * self.budget)
                agenda.begin(stage)
        self.tuning.tried_all = True

    def _next(self, trials: Trials, agenda: Agenda) -> Stage | None:
        """The hopeful edits wait for others, but not for compiling, nor until it is too late."""
        if agenda.hopeful:
            whole, members = joined(
                sorted(agenda.hopeful, key=lambda each: each.gain or Gain(), reverse=True)
            )
            # One more screening and the final measurement each take about as long as the proof.
            is_late = self.runs.seconds_left < (3 - bool(self.tuning.kept)) * trials.seconds_to_prove(
                self._stages[-1], whole
            )
            if is_late or not agenda.ahead or agenda.ahead[0].compiles:
                agenda.hopeful = [each for each in agenda.hopeful if each not in members]
                return self._try_together(trials, agenda, whole, members)
        trial = agenda.take()
        stage = self._try(
            trials, trial, named(trial.finding.id, trial.where), is_screening=not trial.compiles
        )
        agenda.hopeful += [trial] * trial.is_hopeful
        return stage

    def _try_together(
        self, trials: Trials, agenda: Agenda, whole: Trial, members: list[Trial]
    ) -> Stage | None:
        subject = listed(each.finding.id for each in members) + " together" * (len(members) > 1)
        try:
            stage = self._try(trials, whole, subject, is_screening=False)
        finally:
            share_out(whole, members)
        if members[1:] and not (stage or whole.was_unclear):
            # One of them has spoilt it.
            for member in members:
                if stage := self._try_together(trials, agenda, *joined([member])):
                    agenda.hopeful += members[members.index(member) + 1 :]
                    break
        return stage

    def _try(self, trials: Trials, trial: Trial, subject: str, is_screening: bool) -> Stage | None:
        self.runs.progress.on_trial(subject)
        try:
            return trials.attempt(self._stages[-1], trial, is_screening)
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
            tuning.unreached = not (tuning.kept == self._kept[-1] and self._stages[-1].has_ended)
            tuning.patch, tuning.root = best.patch, os.path.relpath(best.root, best.start)
            if changed := best.changed_on_disk():
                tuning.warnings.append(
                    f"{listed(changed)} changed during the trials. The patch is for the files as they were."
                )

    def _seconds(self, amount: tuple[float, float, float]) -> float:
        share, least, most = amount
        return min(max(share * self.budget, least), most)


def _costliest_in_words(stage: Stage) -> str:
    loops, workload = stage.survey.report.loops, stage.workload
    named_so = (each for each in loops if LoopName.of(each.record, workload.records) == workload.costliest)
    return loop_name(next(named_so, loops[0])) + f", the costliest of {len(loops)}" * (len(loops) > 1)


def _shown(output: str) -> str:
    return f". Its output ended:\n\n{output}" if output else ""
