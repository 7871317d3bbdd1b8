"""A finding, and its fix as data."""

import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from truestep.analysis.replay.gains import WORTH
from truestep.analysis.replay.replay import Change
from truestep.findings.memory import Leak, PostMortem
from truestep.trace.timeline import Frame

SKETCH = "A sketch, to adapt:"
NO_LOOP = -1  # in place of a loop's index: memory can run out anywhere

# A fault has a change that should gain. What a setting gains depends on the chip, and only a run can tell.
# An explanation proposes no change: it says why a line only looks slow, or what takes the time.
FindingKind = Literal["fault", "setting", "explanation"]


class Explained(frozenset[Frame]):
    """The lines whose time earlier findings account for. Later rules leave them alone."""

    findings: "Sequence[Finding]" = ()  # those faults, each still with its change


class Edit(NamedTuple):
    """Whole lines of a file as it ran, from `line` on, and what takes their place."""

    path: str
    line: int
    old: str
    new: str
    code: str  # what it adds, to be read without the file


@dataclass(frozen=True)
class Fix:
    """Advice, with edits that run, or with a sketch that the user must adapt, or alone."""

    advice: str
    edits: Sequence[Edit] = ()  # in order of line; no two share one
    sketch: str | None = None
    # Edits that no report shows. If they are wrong, they crash or change the results within the first steps.
    to_try: Sequence[Edit] = ()

    @property
    def code(self) -> str:
        return self.sketch or "\n".join(edit.code for edit in self.edits)

    @property
    def labelled(self) -> str:
        """The advice, and that a sketch follows if one does."""
        return f"{self.advice} {SKETCH}" if self.sketch else self.advice

    @property
    def text(self) -> str:
        """The advice, then any code as lines indented by four spaces after a blank line."""
        return self.labelled + (f"\n\n{textwrap.indent(self.code, '    ')}" if self.code else "")


@dataclass(frozen=True, eq=False)
class Finding:
    id: str
    frame: Frame | None
    why: str
    fix: Fix
    change: Change | None = None  # what the fix does to the step; None where that cannot be predicted
    changes_results: bool = False  # False is a promise
    kind: FindingKind = "fault"
    at_most: bool = False  # the change takes away work that the fix only makes quicker, by who knows how much
    gain_unknown: bool = False  # the change only says whether the cost is worth naming
    covers: frozenset[Frame] = frozenset()  # further lines whose time it accounts for
    between_ms: float = 0.0  # its time between epochs, spread over the steps
    between_left: float = 0.0  # the share of that which the fix leaves
    alternative: bool = False  # another way to the time of an earlier finding on its line, shown beside that
    least: float = WORTH  # with a smaller gain it is not shown
    place: Frame | None = None  # in a trace with stacks: it becomes `frame` once the findings are settled
    touches: float | None = None  # of a setting: the share of the step that it could make quicker
    memory: Leak | PostMortem | None = None  # such a finding claims none of the step's time

    # The engine fills these in.
    loop: int = 0
    saves: float | None = None  # share of that loop's time and `between_ms`, for this change alone
    overlaps: Sequence[int] = ()
    rank: int | None = None

    @property
    def where(self) -> str | None:
        return self.frame.where if self.frame else None


def edited(lines: Sequence[str], edits: Iterable[Edit]) -> list[str]:
    """A file's lines, with its edits made."""
    result = list(lines)
    for edit in sorted(edits, key=lambda edit: -edit.line):
        result[edit.line - 1 : edit.line + edit.old.count("\n")] = edit.new.split("\n")
    return result
