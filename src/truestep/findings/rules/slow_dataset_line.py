"""One line of a dataset, transform or collate function that does real work for every sample."""

import ast
from collections import defaultdict
from collections.abc import Iterator

from truestep.findings.detail.names import bound_by
from truestep.findings.detail.phrases import duration
from truestep.findings.evidence import Evidence
from truestep.findings.host.cheaper import QUICKER, cheaper
from truestep.findings.host.quoting import library_name, line_list, names_in
from truestep.findings.host.spots import Spot
from truestep.findings.host.vectorise import without_loop
from truestep.findings.input.batching import batching_of
from truestep.findings.input.fetching import Fetching, Line, Piece, fetching_of
from truestep.findings.proposal import Proposal
from truestep.findings.rules.per_sample_transform import idle, transforms

# Indexing and wrapping a sample is per-sample loading. A line is slow from this many milliseconds a sample:
# if it calls a library other than torch, and otherwise.
_SLOW_LIBRARY_MS, _SLOW_MS = 0.015, 0.1
_SLOW_TRANSFORM_MS = 0.5  # a quicker transform is mostly overhead, which batching removes
_LEAST_PART = 0.25  # of the work on a batch
_TENSOR_WORK = (
    "torch.nn.",
    "torch._tensor.",
    "torch.functional.",
    "torchvision.transforms",
    "PIL.Image.fromarray",
    "numpy._core.",
    "numpy.core.",
)


def slow_dataset_line(evidence: Evidence) -> Iterator[Proposal]:
    if not (fetching := fetching_of(evidence)):
        return
    groups: dict[object, list[Line]] = defaultdict(list)
    for line in fetching.lines():
        # Lines that do the same, such as two lookups in a DataFrame, are mended together.
        groups[line.spot.inner_loop or (line.entry.startswith("pandas.") and "pandas") or line.spot].append(
            line
        )
    for group in groups.values():
        first, ms = group[0], sum(line.work_ms for line in group)
        if first.entry.startswith(("torch.nn.", "torchvision.transforms")) and not _stays(fetching, first):
            continue
        library = first.sleeps or first.collates or (first.entry and not first.entry.startswith(_TENSOR_WORK))
        slow = ms / fetching.size > (_SLOW_LIBRARY_MS if library or first.spot.inner_loop else _SLOW_MS)
        if not library and ms / fetching.size < _SLOW_TRANSFORM_MS and _is_batchable(fetching, first):
            continue
        if slow and ms > _LEAST_PART * fetching.work_ms * (1 if library else 2):
            yield _proposal(fetching, group)


def _stays(fetching: Fetching, line: Line) -> bool:
    """Whether most of a line's time would be left with Loader."""
    batching = batching_of(fetching)
    return sum(part.ms for part in line.parts if batching and part in batching.pieces) < line.work_ms / 2


def _is_batchable(fetching: Fetching, line: Line) -> bool:
    plain = not (line.spot.inner_loop or _ignores_index(line.spot))
    return plain and transforms(fetching.evidence, line.frame) and not _stays(fetching, line)


def slow_reading(evidence: Evidence) -> Iterator[Proposal]:
    """Input holds the loop back and no other rule says why, so this names its costliest piece."""
    fetching = fetching_of(evidence)
    if not fetching or fetching.facts.source_is_fast or not fetching.pieces:
        return
    if fetching.ms * fetching.account.weight < _LEAST_PART * evidence.ledger.step_ms:
        return
    if not evidence.named.isdisjoint([fetching.frame, *(line.frame for line in fetching.all_lines())]):
        return
    totals: dict[tuple[str, str], list[Piece]] = defaultdict(list)
    for piece in fetching.pieces:
        if not piece.own and piece.kind != "loader" and fetching.feed.loader != "Loader":
            totals[piece.kind, piece.name].append(piece)
    pieces = max(totals.values(), key=lambda found: sum(piece.ms for piece in found), default=[])
    ms, lines = sum(piece.ms for piece in pieces), fetching.lines()
    if lines and lines[0].work_ms >= ms:
        yield _proposal(fetching, lines[:1])
    elif pieces:
        name = (
            pieces[0].name if " " in pieces[0].name or pieces[0].kind == "collate" else f"`{pieces[0].name}`"
        )
        why = f"The costliest part of fetching is {name}: {fetching.cost(ms)}.{idle(evidence)}"
        cut = fetching.cut(dict.fromkeys(pieces, 0.0))
        yield Proposal("slow-dataset-line", fetching.frame, why, QUICKER, cut, at_most=True)


def _proposal(fetching: Fetching, group: list[Line]) -> Proposal:
    first, ms = group[0], sum(line.work_ms for line in group)
    main = [line.frame for line in group if line.work_ms > 0.1 * ms]
    subject = f"The code on {line_list(main)}" if len(main) > 1 else "This line"
    part = max(first.parts, key=lambda part: part.ms)
    callee = part.name if part.kind == "transform" else library_name(first.entry)
    inside = f", mostly in `{callee}`" if first.entry else ""
    each = "" if first.collates else f"{duration(ms / fetching.size)} a sample, or "
    why = f"{subject} takes {each}{fetching.cost(ms)}{inside}.{idle(fetching.evidence)}"
    left = {part: 0.0 for line in group for part in line.parts}
    # What it reads is freed in the loader's own code, which otherwise costs less than collation.
    own, collating = (sum(p.ms for p in fetching.pieces if p.kind == kind) for kind in ("loader", "collate"))
    if own > collating and first.entry and _ignores_index(first.spot):
        left |= {piece: collating / own for piece in fetching.pieces if piece.kind == "loader"}
    cut = fetching.cut(left)
    covers = frozenset(line.frame for line in group)
    if _ignores_index(first.spot):
        why += " Nothing on it depends on which sample is asked for."
    fix = without_loop(first.spot.inner_loops)
    advice = fix or cheaper(fetching.evidence, first.spot, first.entry)
    return Proposal("slow-dataset-line", first.frame, why, advice, cut, at_most=not fix, covers=covers)


def _ignores_index(spot: Spot) -> bool:
    """Whether a statement of `__getitem__` uses none of that method's variables."""
    if not (spot.function and spot.function.name == "__getitem__" and isinstance(spot.code, ast.Assign)):
        return False
    variables = {bound_by(node) for node in ast.walk(spot.function)} - {"self"}
    return spot.code in spot.function.body and variables.isdisjoint(names_in(spot.code.value))
