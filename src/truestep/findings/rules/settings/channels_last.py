"""Convolutions on pictures that are stored channel by channel, which the libraries must first reorder."""

import re
from collections.abc import Iterator
from math import prod

from truestep.analysis.code.layouts import flattening_lines
from truestep.analysis.flow.actions import Action, Argument, downstream
from truestep.analysis.flow.graph import DataFlow
from truestep.analysis.ledger import Site
from truestep.analysis.profile import LoopProfile
from truestep.analysis.views.convolutions import CONVOLUTIONS
from truestep.analysis.views.portions import Portion
from truestep.analysis.views.precisions import HALVES, products_by_type
from truestep.findings.fixes.models import to_channels_last
from truestep.findings.model import Finding
from truestep.findings.phrases import cost
from truestep.findings.rules.settings.offering import MUCH, setting, total, touched_by
from truestep.trace.saved.peaks import TF32
from truestep.trace.timeline import Frame

_PICTURE = 4  # dimensions: batch, channels, height and width
# These have other kernels for the other layout too.
_FOLLOWING = re.compile(r"aten::(batch_norm|group_norm|\w*pool2d|upsample_\w+2d)")
# cuDNN's and MIOpen's kernels that reorder a tensor for a convolution.
_REORDERING = re.compile(r"nchwToNhwc|batched_transpose")


def channels_last(loop: LoopProfile, pools: bool = False) -> Iterator[Finding]:
    convolutions = _in_planes(loop.flow) if loop.flow else []
    portions = _convolving(loop, {each.site for each in convolutions})
    if sum(each.ms for each in portions) < MUCH * loop.step_ms:
        return
    following = [each for each in loop.portions.all if _is_work(each) and _FOLLOWING.match(_name(each))]
    touched = touched_by([*portions, *following])
    why = (
        f"Convolutions{', with their pooling and norms,' * bool(following)} take "
        f"{cost(loop, total(touched))} on tensors that are stored channel by channel. Their kernels are "
        "often faster with the channels last."
    )
    models = {weight.model for each in convolutions if (weight := each.arguments[1].content.weight)}
    seen = [each for each in (loop, *loop.training_loops, *loop.evaluations) if each.flow]
    failing = [(each, action) for each in seen if each.flow for action in _failing_views(each.flow)]
    # What is written through a view would be lost on a copy.
    views = [None if _is_changed(a) else each.stacks.frame(a.site.stack) for each, a in failing]
    frame, fix = to_channels_last(
        loop, sorted(models), [*dict.fromkeys(views), *_unseen_views(loop, seen)], pools
    )
    yield setting(loop, "channels-last", touched, why, fix, frame)


def _name(portion: Portion) -> str:
    return portion.calls.op.name if portion.calls else ""


def _is_work(portion: Portion) -> bool:
    return portion.charge.share == "compute" and portion.charge.basis != "host"


def _convolving(loop: LoopProfile, sites: set[Site]) -> list[Portion]:
    """Only its tensor cores make a GPU prefer that layout. A trace has no strides, but kernels tell."""
    if not loop.on_device:
        return [each for each in loop.portions.at(sites) if _is_work(each)]
    products = products_by_type(loop)
    fast = [each for dtype in (TF32, *HALVES) for each in products[dtype] if _name(each) in CONVOLUTIONS]
    if loop.flow:
        return [each for each in fast if each.charge.site in sites]
    flat = [each for each in fast if _name(each).endswith("2d")]
    reordering = (each for each in flat if each.calls and any(map(_REORDERING.search, each.calls.kernels)))
    return flat if 2 * sum(each.ms for each in reordering) > sum(each.ms for each in flat) else []


def _in_planes(flow: DataFlow) -> list[Action]:
    """A model's convolutions in which neither the data nor the weight has its channels last."""
    return [
        each
        for each in flow.measured
        if each.name in CONVOLUTIONS and not each.backward and not each.in_fetch and each.arguments[1:]
        if (weight := each.arguments[1].content.weight) and weight.model and not weight.is_buffer
        if len(weight.shape) == _PICTURE and prod(weight.shape[:2]) > 1
        if prod(each.arguments[0].shape[-2:]) > 1 and not any(map(_has_channels_last, each.arguments[:2]))
    ]


def _has_layout(given: Argument) -> bool:
    """With one channel, or one pixel, the two are the same."""
    return len(given.shape) == _PICTURE and given.shape[1] > 1 and prod(given.shape[2:]) > 1


def _has_channels_last(given: Argument) -> bool:
    return len(given.shape) == _PICTURE and given.tensor.strides[1:2] == (1,) and prod(given.shape[2:]) > 1


def _failing_views(flow: DataFlow) -> Iterator[Action]:
    """A view that joins the channels with another dimension needs them in their old order."""
    after = downstream(_in_planes(flow))
    for each in flow.actions:
        if each.name in ("aten::view", "aten::view_as") and not each.backward and each.arguments:
            given, sizes = each.arguments[0], each.inputs.values[1:2]
            kept = any(isinstance(size, tuple) and size[:2] == given.shape[:2] for size in sizes)
            if _has_layout(given) and not kept and (each in after or given.content.weight):
                yield each


def _is_changed(view: Action) -> bool:
    """Whether its memory is then changed in place, in another shape than the one that it was taken from."""
    content = view.arguments[0].content
    later = (each for each in content.readers if each.index > view.index)
    own = view.arguments[0].shape
    return any(given.content is content and given.shape != own for each in later for given in each.changes)


def _unseen_views(loop: LoopProfile, seen: list[LoopProfile]) -> Iterator[Frame]:
    """Lines with a `view` that no window ran. Outside classes, only if the models hand out pictures."""
    if not (flows := [(each, each.flow) for each in seen if each.flow]):
        return iter(())
    ran = {each.source.at(each.stacks.frame(a.site.stack)).innermost for each, f in flows for a in f.actions}
    leave = any(
        any(map(_has_layout, action.arguments)) and not each.stacks.of(action.stack).model
        for each, flow in flows
        for action in downstream(_in_planes(flow), lambda action: not action.backward)
    )
    return (
        at for at in flattening_lines(loop.source, anywhere=leave) if loop.source.at(at).innermost not in ran
    )
