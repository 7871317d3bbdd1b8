"""Running the rules on each loop, predicting gains, and keeping what is worth saying."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from itertools import combinations

from truestep.analysis.flow.frees import Frees
from truestep.analysis.profile import LoopProfile, RunProfile
from truestep.analysis.replay.caches import with_warm_caches
from truestep.analysis.replay.gains import WORTH
from truestep.analysis.replay.replay import Change
from truestep.analysis.unplaced import unplaced
from truestep.findings.model import Explained, Finding
from truestep.findings.rules import RULES
from truestep.findings.rules.idle_gpu import without_repeated_verdict
from truestep.findings.rules.memory_growth import memory_growth
from truestep.findings.rules.out_of_memory import out_of_memory
from truestep.findings.rules.slow_rank import SLOW_RANK, with_slow_ranks
from truestep.findings.rules.small_batch import giving_way
from truestep.trace.timeline import WholeFunction

# Two changes compete if together they gain this much less than their sum. Less is the replay's rounding.
_OVERLAP = 0.01
_ON_WAITS = ("misplaced-wait", "launch-queue-full")  # explanations that correct what a clock says
_WARM = " The rest of the step would get quicker too, as it would stay in the CPU's caches."
_TOLD_APART = 0.03  # of the step: a gain that passes the time of its cause by so much looks like a mistake
_HIDDEN = " With no detailed window, this time may be a wait for the GPU, or hidden by its work."


def find(loops: Sequence[LoopProfile]) -> tuple[list[Finding], list[list[str]]]:
    """The findings in the order of `_rank`, and for each loop the rules that failed."""
    found: list[Finding] = []
    failures: list[list[str]] = [[] for _ in loops]
    for index, loop in enumerate(map(unplaced, loops)):
        first = len(found)
        judged, asides = _judged(loop, failures[index])
        judged = with_slow_ranks(loop, judged)
        with _surviving(failures[index], "The check for repeated findings"):
            asides = without_repeated_verdict(loop, judged, asides)
        with _surviving(failures[index], "The check for memory growth"):
            asides += memory_growth(loop)
        for each in map(_placed, judged + asides):
            # A change keeps its whole window alive.
            found.append(replace(each, loop=index, change=None, overlaps=[first + n for n in each.overlaps]))
    ranked = sorted(_without_needless_settings(loops, found), key=_rank)
    numbers = {each: number for number, each in enumerate(ranked)}
    return [
        replace(each, overlaps=sorted(numbers[found[n]] for n in each.overlaps)) for each in ranked
    ], failures


def with_post_mortem(run: RunProfile, found: list[Finding], failures: list[str]) -> list[Finding]:
    """It comes before all others."""
    first: list[Finding] = []
    with _surviving(failures, "The post-mortem on memory"):
        first += out_of_memory(run, found)
    return first + [replace(each, overlaps=[len(first) + n for n in each.overlaps]) for each in found]


def is_aside(finding: Finding) -> bool:
    """Whether it is a setting, or only says what takes the time. Nearly every loop has some."""
    return finding.kind != "fault" and finding.id not in _ON_WAITS


def _rank(finding: Finding) -> tuple[int, bool, float, bool]:
    """Largest gain first. Then unknown gains, what only explains the time, and settings."""
    last = is_aside(finding) + (finding.kind == "setting")
    return last, finding.saves is None, -(finding.saves or 0.0), finding.id != SLOW_RANK


def _without_needless_settings(loops: Sequence[LoopProfile], found: list[Finding]) -> Iterator[Finding]:
    """A setting is said once, for the costliest loop that it touches, and never for a minor loop."""
    times = [loop.step_ms * loop.steps for loop in loops]
    said: list[Finding] = []
    for each in found:
        if each.kind != "setting":
            yield each
        elif times[each.loop] >= WORTH * sum(times) and all(_adds_to(other, each) for other in said):
            said.append(each)
            yield each


def _adds_to(earlier: Finding, setting: Finding) -> bool:
    has_other_edits = bool(setting.fix.edits) and setting.fix.edits != earlier.fix.edits
    return setting.id != earlier.id or (setting.where != earlier.where and has_other_edits)


def _placed(finding: Finding) -> Finding:
    place, why = finding.place, finding.why
    if isinstance(place, WholeFunction):
        why += f" The trace names no line here, only the function `{place.function}`."
    return replace(finding, frame=place, why=why) if place else finding


def _judged(loop: LoopProfile, failures: list[str]) -> tuple[list[Finding], list[Finding]]:
    """The findings that compete for the step's time, and those that claim none of it."""
    kept, asides, explained = list[Finding](), list[Finding](), Explained()
    frees = cache(lambda: Frees(loop.flow) if loop.flow else None)
    for rule in RULES if loop.step_ms > 0 else ():
        with _surviving(failures, f"The check for {rule.__name__.replace('_', ' ')}"):
            for proposed in rule(loop, explained):
                new = _with_gain(loop, proposed, frees)
                if is_aside(new):
                    asides.append(replace(new, saves=None, why=new.why + _HIDDEN * loop.hides_device))
                elif new.kind == "explanation":
                    kept.append(new)
                elif (new.saves is None or new.saves >= new.least) and not _repeats(loop, new, kept):
                    kept.append(new)
                    explained = Explained(explained.union(new.covers, filter(None, [new.frame])))
                    explained.findings = [each for each in kept if each.kind == "fault"]
    with _surviving(failures, "The check for small batch"):
        kept = list(giving_way(loop, kept))
    for index, each in enumerate(kept):
        saves = None if each.gain_unknown or loop.hides_device else each.saves
        why = each.why + _HIDDEN * loop.hides_device
        kept[index] = replace(each, saves=saves, why=why, at_most=each.at_most and bool(saves))
    overlaps: list[list[int]] = [[] for _ in kept]
    with _surviving(failures, "The check for overlapping gains"):
        for first, second in combinations(range(len(kept)), 2):
            if _shared(loop, kept[first], kept[second]) > _OVERLAP:
                overlaps[first].append(second)
                overlaps[second].append(first)
    pairs = zip(kept, overlaps, strict=True)
    return [_in_practice(loop, replace(each, overlaps=others)) for each, others in pairs], asides


@contextmanager
def _surviving(failures: list[str], subject: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # rules read code of every kind, and the report matters more than any one
        failures.append(
            f"{subject} failed ({type(error).__name__}: {error}), so the findings may be incomplete."
        )


def _with_gain(loop: LoopProfile, finding: Finding, frees: Callable[[], Frees | None]) -> Finding:
    if (change := finding.change) and change != Change() and (found := frees()):
        finding = replace(finding, change=replace(change, factor=found.following(change.factor)))
    return replace(finding, saves=_saves(loop, finding))


def _saves(loop: LoopProfile, finding: Finding) -> float | None:
    if finding.change is None or loop.ledger.incomplete:
        return None
    in_steps = max(round(loop.gains.of(finding.change), 9), 0.0) * loop.step_ms
    return (in_steps + finding.between_ms * (1 - finding.between_left)) / (loop.step_ms + finding.between_ms)


def _in_practice(loop: LoopProfile, finding: Finding) -> Finding:
    """The rest of a short step gets quicker too. That is too rough to decide whether a finding is shown."""
    change, saves = finding.change, finding.saves
    if not (saves and change) or change.stalls or change.most < 1 or finding.between_ms or loop.on_device:
        return finding
    window = next((each for each in loop.windows if each.facts), None)
    warm = with_warm_caches(saves, loop.step_ms, window) if window else saves
    return replace(finding, saves=warm, why=finding.why + _WARM * (warm - saves >= _TOLD_APART))


def _shared(loop: LoopProfile, one: Finding, other: Finding) -> float:
    """The share of the step that both count as their gain."""
    if not (one.saves and other.saves and one.change and other.change) or one.between_ms or other.between_ms:
        return 0.0
    return one.saves + other.saves - loop.gains.of(one.change, other.change)


def _repeats(loop: LoopProfile, new: Finding, kept: list[Finding]) -> bool:
    """Whether an earlier, more specific finding already gives this time on this line."""
    if not new.saves or new.frame is None or new.alternative:
        return False
    return any(new.saves - _shared(loop, each, new) < WORTH for each in kept if each.frame == new.frame)
