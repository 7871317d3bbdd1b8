"""Whether an edited script gives the results of the unedited one."""

import pickle
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from truestep.capture.results.plan import SEEN, Watch
from truestep.capture.results.seen import Seen
from truestep.tune.checks.distributions import verdict_on_batches
from truestep.tune.checks.gaps import drawn_anew, gaps_between
from truestep.tune.checks.judging import Judge
from truestep.tune.checks.rounding import BFLOAT, DOUBLE, SINGLE, Allowance, allowance_for
from truestep.tune.model import RunFailed, Verdict

_PLAIN = Watch(folder="")


class Observed:
    """One version of a script, with the observed runs of it that have been needed so far."""

    def __init__(self, run: Callable[[Watch], None], folder: str) -> None:
        """`run` runs that version in a fresh process under a `Watch`. `folder` is this version's own."""
        self._run, self._folder = run, Path(folder)
        self._runs: dict[Watch, Seen | RunFailed] = {}

    def seen(self, manner: Watch) -> Seen:
        """The run that is watched in this manner, whatever the folder that it names."""
        if manner not in self._runs:
            folder = self._folder / str(len(self._runs))
            folder.mkdir(parents=True, exist_ok=True)
            try:
                self._run(structs.replace(manner, folder=str(folder)))
                self._runs[manner] = _read(folder / SEEN)
            except RunFailed as failure:
                self._runs[manner] = failure
        if isinstance(seen := self._runs[manner], RunFailed):
            raise seen
        return seen

    def folder_of(self, manner: Watch) -> str:
        return str(self._folder / str(list(self._runs).index(manner)))


def _read(file: Path) -> Seen:
    if not file.exists():
        return Seen(doubt="the script ended before its results could be saved")
    seen: Seen = pickle.loads(file.read_bytes())
    return seen


def verdict_on(edited: Observed, unedited: Observed, lower_precision: bool = False) -> Verdict:
    """It makes as few runs as it can. `RunFailed` from the edited version is left to the caller."""
    plain = _PLAIN
    try:
        base = unedited.seen(plain)
    except RunFailed:  # it may insist on having learnt something
        base = unedited.seen(plain := structs.replace(plain, holds=False))
    if doubt := base.doubt or edited.seen(plain).doubt:
        return Verdict("unchecked", doubt)
    runs = _Runs(edited, unedited, plain, lower_precision)
    lent = drawn_anew(base, edited.seen(plain))
    if (verdict := runs.verdict(may_nudge=False)).passes:
        return verdict
    # Each further run is dear, so the likelier of two causes is tried first: more rounding, or other draws.
    if not lent and (not base.draws or runs.is_near()):
        verdict = runs.verdict()
        if verdict.passes or not (base.draws or runs.is_left_to_chance()):
            return verdict
    aligned = structs.replace(plain, aligned=True, lent=lent)
    return _with_other_draws(_Runs(edited, unedited, aligned, lower_precision))


class _Runs:
    """Both versions, watched in one manner."""

    def __init__(self, edited: Observed, unedited: Observed, manner: Watch, lower_precision: bool) -> None:
        self.base = unedited.seen(manner)
        self._manner = structs.replace(manner, lender=unedited.folder_of(manner)) if manner.lent else manner
        self.edited, self._unedited = edited.seen(self._manner), unedited
        self._own = self._allowance = allowance_for(self.base.grain)
        if lower_precision:
            self._allowance = SINGLE if self._own is DOUBLE and self.edited.grain <= SINGLE.grain else BFLOAT

    def verdict(self, may_nudge: bool = True) -> Verdict:
        if doubt := self.base.doubt or self.edited.doubt:
            return Verdict("unchecked", doubt)
        verdict = self._judged(self._own)
        if not verdict.passes and self._allowance is not self._own:
            verdict = self._judged(self._allowance)
        elif verdict.passes and self.edited.grain <= self.base.grain:
            return verdict
        if not verdict.passes and may_nudge:
            verdict = self._judged(self._allowance, self._nudged())
        is_lower = verdict.passes and self._allowance is not self._own
        return replace(verdict, results="lower-precision") if is_lower else verdict

    def is_near(self) -> bool:
        """Whether the first outputs and losses agree, as they would not under other draws."""
        gaps = [gap for gap in gaps_between(self.base, self.edited) if gap.look.kind in ("output", "loss")]
        return all(gap.size <= 10 * self._allowance.value for gap in gaps if gap.look.update <= 1)

    def is_left_to_chance(self) -> bool:
        """Whether two unedited runs differ from the start, as with a seed from the clock."""
        gaps = [gap for gap in gaps_between(self.base, self._nudged()) if gap.look.kind in ("output", "loss")]
        return any(gap.size > self._allowance.gross for gap in gaps[:1])

    def _nudged(self) -> Seen:
        return self._unedited.seen(structs.replace(self._manner, nudge=self._allowance.nudge))

    def _judged(self, allowance: Allowance, nudged: Seen | None = None) -> Verdict:
        return Judge(self.base, self.edited, allowance, nudged).verdict()


def _with_other_draws(runs: _Runs) -> Verdict:
    ours, theirs = runs.base.loaders, runs.edited.loaders
    for name in drawn_anew(runs.base, runs.edited):
        if name in ours and name in theirs and (verdict := verdict_on_batches(ours[name], theirs[name])):
            return verdict
    verdict = runs.verdict()
    is_same = verdict.results in ("identical", "rounding")
    return replace(verdict, results="same-distribution") if is_same else verdict
