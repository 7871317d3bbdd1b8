"""A loop's memory in words."""

from truestep.analysis.memory.use import MemoryUse
from truestep.analysis.profile import LoopProfile
from truestep.analysis.stacks import short_module
from truestep.analysis.sums import ranked, summed
from truestep.text import listed, percent, short_where, size

_NAMED = 0.05  # of the peak: a smaller part is not worth a word
_PHASES = {"forward": "in the forward pass", "backward": "in backward", "optimizer": "in the optimizer"}
PART_NAMES = {"optimizer": "optimizer state"}


def summary(loop: LoopProfile) -> str | None:
    """For the terminal."""
    if not ((use := loop.memory) and use.peak):
        return None
    return " ".join(filter(None, [peak(use), parts(use), most_from(use), unseen(use), batch(use)]))


def peak(use: MemoryUse) -> str:
    assert use.peak
    room = f" of {size(use.capacity)}" if use.capacity and use.on_gpu else "" if use.on_gpu else " of tensors"
    phase = _PHASES.get(use.step.peak.phase) if use.step else None
    reserved = f" ({size(use.reserved)} reserved)" if use.reserved else ""
    when = f", {phase}" if phase else ""
    return f"{size(use.peak)}{room} at the peak{reserved}{when}{':' if use.parts else '.'}"


def parts(use: MemoryUse) -> str | None:
    if not (use.parts and (whole := use.peak)):
        return None
    shares = ((name, part / whole) for name, part in ranked(use.parts).items())
    return (
        listed(f"{PART_NAMES.get(name, name)} {percent(share)}" for name, share in shares if share >= _NAMED)
        + "."
    )


def most_from(use: MemoryUse) -> str | None:
    """The line that made most of the activations."""
    sites = (each for each in use.step.sites if each.part == "activations") if use.step else ()
    lines = ranked(summed((each.frame.where, each.bytes) for each in sites if each.frame))
    where, made = next(iter(lines.items()), ("", 0.0))
    return f"{short_where(where)} made {size(made)}." if use.peak and made >= 4 * _NAMED * use.peak else None


def unseen(use: MemoryUse) -> str | None:
    if not use.peak or use.unseen < _NAMED * use.peak:
        return None
    return f"Of the other, {size(use.unseen)} came in a step that was not recorded in detail."


def batch(use: MemoryUse) -> str | None:
    if not (use.largest_batch and use.batch):
        return None
    if use.largest_batch == use.batch:
        return f"No larger batch than {use.batch:,} is sure to fit."
    return f"Batches of up to {use.largest_batch:,} should fit (now {use.batch:,})."


def site_name(where: str | None, module: str | None, name: str | None) -> str:
    named = [where and short_where(where), module and short_module(module), name]
    return ", ".join(filter(None, named)) or "no known line"
