"""Whether an edited script gives the results of the unedited one."""

from collections.abc import Callable

from truestep.capture.results.plan import Watch
from truestep.tune.model import Verdict


class Observed:
    """One version of a script, with the observed runs of it that have been needed so far."""

    def __init__(self, run: Callable[[Watch], None], folder: str) -> None:
        """`run` runs that version in a fresh process under a `Watch`. `folder` is this version's own."""
        raise NotImplementedError


def verdict_on(edited: Observed, unedited: Observed, lower_precision: bool = False) -> Verdict:
    """It makes as few runs as it can. `RunFailed` from the edited version is left to the caller."""
    raise NotImplementedError
