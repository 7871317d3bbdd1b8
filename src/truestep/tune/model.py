"""What the parts of `tune` hand to each other."""

from dataclasses import dataclass
from typing import Literal

Results = Literal["identical", "rounding", "same-distribution", "lower-precision", "different", "unchecked"]


@dataclass(frozen=True)
class Verdict:
    """What an edit does to the program's results."""

    results: Results
    reason: str | None = None  # a clause, for `different` and `unchecked`: what differs, or what is missing
    steps: int = 0  # that the comparison covers

    @property
    def passes(self) -> bool:
        return self.results not in ("different", "unchecked")


class RunFailed(Exception):
    """The script crashed, hung or ran out of memory. The message says which, as a clause."""
