"""A loop's memory in words."""

import re

from truestep.analysis.memory.remedies import Remedy
from truestep.analysis.memory.use import MemoryUse
from truestep.analysis.profile import LoopProfile
from truestep.analysis.sums import ranked, summed
from truestep.findings.memory import PostMortem
from truestep.text import percent, short_where, size

_NAMED, _MOST_PARTS = 0.05, 3  # of the peak: a smaller part is not worth a word, and more need another line
_MUCH = 0.2  # of the peak: a line that makes less does not explain it
_SLIGHT = 100e6  # bytes of tensors on the CPU: importing torch takes more
_FAR = 100  # times the batch: on the CPU, time limits it long before memory does
_LONGEST = 180  # characters: two lines of a usual terminal
_PHASES = {"forward": "in the forward pass", "backward": "in backward", "optimizer": "in the optimizer"}
_SENTENCE_END = re.compile(r"(?<=\.) (?=[A-Z])")


def summary(loop: LoopProfile, has_room: bool = True) -> str | None:
    """For the terminal. What does not fit two lines is left to the page."""
    if not ((use := loop.memory) and use.peak):
        return None
    if not use.on_gpu and use.peak < _SLIGHT:
        return " ".join(filter(None, [f"{_peak(use)}.", _piled_up(use)])) if has_room else None
    head = ", ".join(filter(None, [_peak(use), when(use)]))
    first = ": ".join(filter(None, [head, _parts(use)])) + "."
    rest, room = beyond_the_step(use), None if _is_far(use) else batch(use)
    whole = " ".join(filter(None, [first, rest or _most_from(use), room]))
    return whole if len(whole) <= _LONGEST else " ".join(filter(None, [first, rest, room]))


def part_name(part: str) -> str:
    return "optimizer state" if part == "optimizer" else part


def _peak(use: MemoryUse) -> str:
    whole = f" of {size(use.capacity)}" if use.capacity else ""
    reserved = f" ({size(use.reserved)} reserved)" if use.reserved else ""
    return f"peak {size(use.peak or 0)}{whole if use.on_gpu else ' of tensors'}{reserved}"


def when(use: MemoryUse) -> str | None:
    """Not if the peak came of something else than the recorded step shows."""
    if not use.step or (_unseen(use) and not _piled_up(use)):
        return None
    return _PHASES.get(use.step.peak.phase)


def _parts(use: MemoryUse) -> str:
    whole = use.peak or 1
    largest = list(ranked(use.parts or {}).items())[:_MOST_PARTS]
    return ", ".join(
        f"{part_name(name)} {percent(part / whole)}" for name, part in largest if part >= _NAMED * whole
    )


def _most_from(use: MemoryUse) -> str | None:
    """The line that made most of the activations."""
    sites = (each for each in use.step.sites if each.part == "activations") if use.step else ()
    lines = ranked(summed((each.frame.where, each.bytes) for each in sites if each.frame))
    where, made = next(iter(lines.items()), ("", 0.0))
    is_much = use.peak and made >= _MUCH * use.peak
    return f"{size(made)} of it comes from {short_where(where)}." if is_much else None


def beyond_the_step(use: MemoryUse) -> str | None:
    """What a single step does not explain."""
    return _piled_up(use) or _unseen(use)


def _piled_up(use: MemoryUse) -> str | None:
    own = (each for each in use.growths if each.on_gpu == use.on_gpu and not each.in_workers)
    tensors = (each for each in own if each.on_gpu or (each.keeper and each.keeper.device > each.keeper.host))
    kept = min(sum(each.size for each in tensors), use.parts["other"] if use.parts else use.peak or 0)
    is_notable = use.peak and kept >= _NAMED * use.peak
    return f"About {size(kept)} of it piled up over the steps." if is_notable else None


def _unseen(use: MemoryUse) -> str | None:
    if not use.peak or use.unseen < _NAMED * use.peak:
        return None
    return f"{size(use.unseen)} of it came in a step that was not recorded in detail."


def batch(use: MemoryUse) -> str | None:
    """While memory piles up, what fits depends on the length of the run."""
    if not (use.largest_batch and use.batch) or _piled_up(use):
        return None
    if use.largest_batch == use.batch:
        return f"A larger batch than {use.batch:,} may not fit."
    if _is_far(use):
        return f"Memory is no limit to the batch: one {_FAR} times as large should fit (now {use.batch:,})."
    return f"Batches of up to {use.largest_batch:,} should fit (now {use.batch:,})."


def _is_far(use: MemoryUse) -> bool:
    return not use.on_gpu and (use.largest_batch or 0) > _FAR * (use.batch or 0)


def beside_figures(prose: str, told: PostMortem) -> list[str]:
    """Its sentences, less those that a post-mortem's bar of parts and table of changes stand for."""
    shown = [f"held {size(told.shortage.allocated)}"]
    shown += [text for remedy, words in told.remedies for text in (words[1:], f"frees {size(remedy.frees)}")]
    return [each for each in _SENTENCE_END.split(prose) if not any(text in each for text in shown)]


def outcome(told: PostMortem, remedy: Remedy) -> str:
    if not remedy.fits:
        return "perhaps too little alone"
    return "may make it fit" if told.is_guess else "should make it fit"
