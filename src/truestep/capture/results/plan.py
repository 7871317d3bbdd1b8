"""What an observed run is asked to do, and when it looks."""

from msgspec import Struct

SEEN = "seen.pickle"
DENSE = 12  # a loop's first steps are all looked at: enough to meet what it does in every tenth


class Watch(Struct, frozen=True, kw_only=True):
    folder: str  # where it leaves what it saw
    holds: bool = True  # after each update the weights are put back, so that rounding cannot build up
    nudge: float = 0.0  # the weights begin with relative noise of this size
    aligned: bool = False  # what happens in a step does not depend on how the numbers are drawn
    lent: tuple[str, ...] = ()  # loaders whose batches are set aside for those that the lender has left
    lender: str | None = None  # a folder. With none, this run is the lender.


def is_due(count: int, dense: int = DENSE) -> bool:
    """After the dense ones, two in each doubling: 15, 19, 27, 35, 51, 67, 99 and so on."""
    # Off the round numbers, which are often the first step of an epoch.
    beyond = count - 3
    return count < dense or not beyond & ((1 << max(beyond.bit_length() - 2, 0)) - 1)
