"""Transforms that run on one sample at a time, where Loader can run them on a batch."""

import re
from collections import defaultdict
from collections.abc import Iterator

from truestep.findings.detail.phrases import cost, duration, line_name, listed, with_code
from truestep.findings.evidence import Evidence
from truestep.findings.input.batching import batching_of
from truestep.findings.input.fetching import Fetching, Piece, fetching_of
from truestep.findings.input.traced import traced_fetches
from truestep.findings.proposal import Proposal
from truestep.trace.timeline import Frame

_TRANSFORMING = re.compile(
    r"interpolate|\bpad\b|flip|rot(ate|90)|resize|crop|normalize|affine|grid_sample|roll|jitter|blur|noise|"
    r"randn|\.mean\(|\.std\b|transform|augment"
)
_LEAST_PART = 0.3  # of the work that Loader would take over
_MANY_LAUNCHES = 32


def per_sample_transform(evidence: Evidence) -> Iterator[Proposal]:
    fetching = fetching_of(evidence)
    if fetching is None:
        yield from _from_trace(evidence)
        return
    if not (batching := batching_of(fetching)):
        return
    times: dict[str, float] = defaultdict(float)
    stacks: dict[int, float] = defaultdict(float)
    for piece in batching.pieces:
        if name := _transform_name(fetching, piece):
            times[name] += piece.ms
            stacks[piece.stack] += piece.ms
    total = sum(times.values())
    if total <= _LEAST_PART * sum(piece.ms for piece in batching.pieces):
        return
    shown = [name for name in sorted(times, key=lambda name: -times[name])[:5] if times[name] > 0.02 * total]
    parts = f": {listed(f'{name} ({duration(times[name])})' for name in shown)}" * (len(shown) > 1)
    subject = "Transforms run" if parts else f"{shown[0][0].upper()}{shown[0][1:]} runs"
    why = (
        f"{subject} on each of a batch's {fetching.size} samples in turn, for "
        f"{fetching.cost(total)}{parts}.{idle(evidence)}"
    )
    frame = evidence.frame(max(stacks, key=stacks.__getitem__))
    covers = frozenset(each for piece in fetching.pieces if (each := evidence.frame(piece.stack)))
    yield Proposal(
        "per-sample-transform",
        frame,
        why,
        batching.fix,
        batching.cut,
        batching.changes_results,
        goes_at=[batching.frame],
        covers=covers,
    )


def idle(evidence: Evidence) -> str:
    """A sentence on how long the GPU stands still for input, if there is one."""
    ledger = evidence.ledger
    ms = sum(
        ms for charge, ms in ledger.charges.items() if charge.share == "input" and charge.basis == "host"
    )
    return f" Fetching leaves the GPU idle for {cost(evidence, ms)}." if evidence.on_device and ms else ""


def transforms(evidence: Evidence, frame: Frame) -> bool:
    """Whether a line reads like a transform."""
    return bool(_TRANSFORMING.search(evidence.text(frame).partition("#")[0]))


def _transform_name(fetching: Fetching, piece: Piece) -> str | None:
    frame = fetching.evidence.frame(piece.stack)
    if piece.kind == "transform" and not piece.name.startswith("_"):
        return f"`{piece.name}`"
    if piece.own and frame and transforms(fetching.evidence, frame):
        function = piece.entry.rpartition(".")[2]
        if function and not function.startswith("_"):
            return f"`{function}`"
        named = any(
            p.stack == piece.stack and (p.entry or p.kind == "transform") and p.ms > piece.ms
            for p in fetching.pieces
        )
        return None if named else line_name(frame, frame)
    return None


def _from_trace(evidence: Evidence) -> Iterator[Proposal]:
    fetches = traced_fetches(evidence)
    if fetches and fetches.launches >= _MANY_LAUNCHES and not fetches.only_gathers:
        common = listed(f"`{name}`" for name, _ in fetches.operators.most_common(3))
        why = (
            f"Each fetch launches {fetches.launches:,.0f} kernels, mostly for {common}, so the dataset works "
            "on the device one sample at a time. Fetching takes "
            f"{cost(evidence, fetches.ms)}.{idle(evidence)}"
        )
        fix = with_code(
            "Move the work out of `__getitem__`. `truestep run` on the script gives the code and the gain.",
            "loader = truestep.Loader(",
            '    TensorDataset(images, labels), batch_size, device="cuda", transform=transform',
            ")",
        )
        yield Proposal("per-sample-transform", None, why, fix, None)
