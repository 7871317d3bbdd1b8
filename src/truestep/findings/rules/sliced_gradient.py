"""A tensor that needs a gradient and is indexed many times, where it could be taken apart once."""

from collections.abc import Collection, Iterator
from math import prod

from truestep.analysis.flow.actions import Action
from truestep.analysis.flow.graph import DataFlow
from truestep.analysis.flow.pieces import in_pieces
from truestep.analysis.profile import LoopProfile
from truestep.analysis.sums import grouped
from truestep.findings import places
from truestep.findings.fixes.editing import or_trial
from truestep.findings.fixes.selecting import cut_once, join_once
from truestep.findings.fixes.unbinding import unbound_once
from truestep.findings.model import Explained, Finding
from truestep.findings.phrases import cost

_LEAST_GAIN = 0.1  # the change is to the model's code, which few would make for less
_SCATTERS = "aten::_index_put_impl_"  # its work goes by the rows that were picked, and stays


def sliced_gradient(loop: LoopProfile, _: Explained) -> Iterator[Finding]:
    if not (flow := loop.flow):
        return
    every = ((loop.stacks.frame(each.cuts[0].site.stack), each) for each in in_pieces(flow))
    # One function often takes several tensors apart, on lines of their own.
    for own in grouped((frame and (frame.file, frame.function), each) for frame, each in every).values():
        # Joining the gradients once costs about as much as one piece's node does now.
        left = {
            node: 1 / len(each.cuts)
            for each in own
            for cut in each.inner
            for node in flow.backward_of(cut)
            if node.name != _SCATTERS
        }
        real = _real_part(flow, left)
        main = max(own, key=lambda each: len(each.cuts) * prod(each.shape))
        shape = "x".join(map(str, main.shape))
        why = (
            f"A tensor of {shape} is {'written to' if main.is_written else 'indexed'} {len(main.cuts):,} "
            "times, and for each the backward pass fills a gradient of that whole size. "
            f"That takes {cost(loop, real * flow.ms(left))}."
        )
        lines = map(loop.source.at, loop.stacks.lines(cut.site.stack for each in own for cut in each.cuts))
        yield Finding(
            "sliced-gradient",
            places.busiest(loop, ((each.site.stack, each.time or 1) for each in left)),
            why,
            join_once() if main.is_written else or_trial(cut_once(main.cuts[0].name), unbound_once(lines)),
            loop.gains.if_on_record(
                flow.change({node: 1 - real * (1 - part) for node, part in left.items()})
            ),
            covers=loop.stacks.lines(each.site.stack for each in left),
            least=_LEAST_GAIN,
        )


def _real_part(flow: DataFlow, nodes: Collection[Action]) -> float:
    """Of their share of the backward pass. In a window, new memory is touched more often than outside it."""
    alike = grouped(((each.key, each.name, each.op.inputs), each.time) for each in nodes).values()
    taken, needed = sum(map(sum, alike)), sum(min(times) * len(times) for times in alike)
    rest = sum(each.time for each in flow.measured if each.backward) - taken
    return needed * (rest + taken) / (taken * (rest + needed)) if needed else 1.0
