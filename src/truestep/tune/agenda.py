"""Which of a stage's candidates are still to be tried, and which are waiting to be tried together."""

from dataclasses import dataclass, field

from truestep.capture.process.trial_limits import LoopName
from truestep.findings.trying import Candidate, candidates
from truestep.tune.joining import is_import
from truestep.tune.model import Trial, Tuning
from truestep.tune.stages import Stage

_RETRY = 1.6  # an edit with no clear gain is tried again once the run is so many times as fast


@dataclass
class Agenda:
    tuning: Tuning
    lower_precision: bool
    ahead: list[Trial] = field(default_factory=list)
    hopeful: list[Trial] = field(default_factory=list)  # each passed its check, and seemed to gain a little
    _tried: dict[object, tuple[Trial, float]] = field(default_factory=dict)  # with the loops' seconds then
    _seconds: float = 0.0

    def begin(self, stage: Stage) -> None:
        """Edits are to one version, so those that were waiting are taken anew from this one's profile."""
        report, self._seconds = stage.survey.report, stage.workload.seconds
        waiting, self.ahead, self.hopeful = self.hopeful, [], []
        for candidate in candidates(report.loops, report.findings, self.lower_precision):
            trial = _trial_of(candidate, stage)
            earlier, seconds = self._tried.get(_key(trial), (None, 0.0))
            if self._is_done(trial):
                continue
            if earlier is None or (earlier.was_unclear and seconds >= _RETRY * self._seconds):
                self.ahead.append(trial)
            elif earlier in waiting and earlier not in self.hopeful:
                earlier.finding = trial.finding
                self.hopeful.append(earlier)

    def take(self) -> Trial:
        trial = self.ahead.pop(0)
        if earlier := self._tried.get(_key(trial)):
            self.tuning.trials.remove(earlier[0])
        self._tried[_key(trial)] = trial, self._seconds
        self.tuning.trials.append(trial)
        return trial

    def _is_done(self, trial: Trial) -> bool:
        """A second round of the same would, for one, save a hundred times less often."""
        kept = (each.finding for each in self.tuning.kept if each.where == trial.where)
        return any(
            each.id == trial.finding.id or each.fix.advice == trial.finding.fix.advice for each in kept
        )


def _trial_of(candidate: Candidate, stage: Stage) -> Trial:
    finding, version = candidate.finding, stage.version
    shown = [each._replace(line=version.unedited_line(each.path, each.line)) for each in finding.fix.edits]
    frame = finding.frame
    where = f"{frame.file}:{version.unedited_line(frame.file, frame.line)}" if frame else None
    loop = LoopName.of(candidate.loop.record, stage.workload.records)
    return Trial(finding, where, [loop], shown, candidate.reach, candidate.compiles)


def _key(trial: Trial) -> object:
    """Not the imports, which an edit that was kept may have brought."""
    code = (line for line in trial.finding.fix.code.split("\n") if not is_import(line))
    return trial.finding.id, trial.where, *code
