"""Samples that are in memory, or could be, fetched and stacked one at a time."""

from collections import defaultdict
from collections.abc import Iterator

from truestep.findings.detail.phrases import cost, duration, with_code
from truestep.findings.evidence import Evidence
from truestep.findings.host.spots import spots_of
from truestep.findings.input.batching import batching_of
from truestep.findings.input.fetching import Fetching, fetching_of, input_cut
from truestep.findings.input.traced import traced_fetches
from truestep.findings.proposal import WORTH, Proposal
from truestep.findings.rules.per_sample_transform import idle

# Every DataLoader works this way, so in a loop with no other fault it must cost more than a slip would.
_LEAST_ALONE = 0.10


def per_sample_loading(evidence: Evidence) -> Iterator[Proposal]:
    fetching = fetching_of(evidence)
    if fetching is None:
        yield from _from_trace(evidence)
        return
    # With a slow line named, what is left of the fetch is mostly that line's wake.
    if fetching.frame in evidence.named or len(fetching.lines()) < len(fetching.all_lines()):
        return
    if not (batching := batching_of(fetching)) or not batching.pieces:
        return
    stacks: dict[int, float] = defaultdict(float)
    for piece in batching.pieces:
        stacks[piece.stack] += piece.ms
    total = sum(stacks.values())
    why = (
        f"The loader fetches a batch's {fetching.size} samples one by one, and then stacks them. That takes "
        f"{duration(total / fetching.size)} a sample, or {fetching.cost(total)}.{idle(evidence)}"
    )
    covers = frozenset(each for stack in stacks if (each := evidence.frame(stack)))
    frame = evidence.frame(max(stacks, key=stacks.__getitem__))
    yield Proposal(
        "per-sample-loading",
        frame,
        why,
        batching.fix,
        batching.cut,
        batching.changes_results,
        goes_at=[batching.frame],
        covers=covers,
        least=_least(fetching),
    )


def _least(fetching: Fetching) -> float:
    """Once the lines already named are mended, the loader is a larger share of what is left."""
    evidence = fetching.evidence
    named = sum(spot.ms for spot in spots_of(evidence).all if not evidence.named.isdisjoint(spot.lines))
    least = WORTH * max(1 - named / evidence.ledger.step_ms, 0.2) if named else _LEAST_ALONE
    return least / fetching.account.weight


def _from_trace(evidence: Evidence) -> Iterator[Proposal]:
    fetches = traced_fetches(evidence)
    if fetches and fetches.only_gathers:
        picks = fetches.operators["aten::select"] + fetches.operators["aten::index"]
        why = (
            f"Each fetch picks {picks:,} rows out of tensors one by one, and stacks them. That takes "
            f"{cost(evidence, fetches.ms)}, the profiler's overhead included.{idle(evidence)}"
        )
        fix = with_code(
            "Give the tensors to `truestep.Loader`, which gathers each batch at once, in the same order.",
            "loader = truestep.Loader(TensorDataset(inputs, targets), batch_size, shuffle=True)",
        )
        yield Proposal("per-sample-loading", None, why, fix, input_cut(0.1 + 2 / picks))
