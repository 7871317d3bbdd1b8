"""What rounding may do: at the least, and as a run with nudged weights shows for this script."""

from bisect import bisect_right
from dataclasses import dataclass
from statistics import median

from truestep.tune.checks.gaps import Distance, by_series


@dataclass(frozen=True)
class Allowance:
    """Relative distances, for floats of one type."""

    grain: float  # the spacing of those floats
    value: float  # in an output or a loss
    state: float  # in a buffer, or in an average of the weights, which moves little
    gradient: float  # usually. Now and then a ReLU flips, or a pool takes another element.
    negligible: float  # of the largest gradient: one that should be zero, as before a batch norm, is noise
    nudge: float
    margin: float  # over what the nudge did

    @property
    def once(self) -> float:
        """In one gradient or update."""
        return max(0.3, 5 * self.gradient)

    @property
    def gross(self) -> float:
        """In an output or a loss: a run that is so far off has taken another course, as by another action."""
        return max(0.02, 5 * self.value)


# Each is some hundred times what other kernels do to a small model, in double and single precision, and some
# five times in the two halves. The nudge is several times the rounding, so that it is the first to flip.
DOUBLE = Allowance(2**-52, value=1e-10, state=1e-10, gradient=1e-8, negligible=1e-4, nudge=1e-14, margin=10)
SINGLE = Allowance(2**-23, value=1e-4, state=2e-5, gradient=3e-3, negligible=1e-3, nudge=1e-6, margin=10)
HALF = Allowance(2**-10, value=5e-3, state=5e-3, gradient=0.05, negligible=0.03, nudge=1e-3, margin=4)
BFLOAT = Allowance(2**-7, value=0.03, state=0.03, gradient=0.15, negligible=0.1, nudge=6e-3, margin=4)


def allowance_for(grain: float) -> Allowance:
    return next((each for each in (DOUBLE, SINGLE, HALF) if (grain or SINGLE.grain) <= each.grain), BFLOAT)


class Noise:
    """The gaps between the unedited run and a nudged one."""

    def __init__(self, gaps: list[Distance], allowance: Allowance) -> None:
        self._series = by_series(gaps)
        self._places = {series: [gap.at for gap in each] for series, each in self._series.items()}
        courses = (gap for gap in gaps if gap.look.kind in ("output", "loss") and gap.is_float)
        self.astray = next((gap for gap in courses if gap.size > allowance.gross), None)

    def most(self, gap: Distance) -> float:
        """In its series, so far."""
        return max((each.size for each in self._until(gap)), default=0.0)

    def usual(self, last: Distance) -> float:
        return median([each.size for each in self._until(last)] or [0.0])

    def moves(self, gap: Distance) -> bool:
        """Whether what was seen there depends on the weights."""
        return any(not each.is_exact for each in self._until(gap))

    def _until(self, gap: Distance) -> list[Distance]:
        count = bisect_right(self._places.get(gap.series, []), gap.at)
        return self._series.get(gap.series, [])[: max(count, 1)]
