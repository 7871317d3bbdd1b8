"""A model that runs eagerly, with much of its time in operators that a compiler joins."""

import re
from collections.abc import Iterator

from truestep.analysis import names
from truestep.analysis.profile import LoopProfile
from truestep.analysis.sums import summed
from truestep.analysis.views.portions import Portion
from truestep.findings.fixes.models import compile_models
from truestep.findings.model import Finding
from truestep.findings.phrases import cost
from truestep.findings.rules.settings.offering import MUCH, setting, total, touched_by

_NOTABLE = 0.25  # of the step: compiling takes long and may fail, so more must be at stake
# Bytes in a call. On a CPU, entering compiled code costs as much as joining smaller operators saves.
_LEAST_BYTES = 100_000
# The compiler leaves these as they are. So it does products, which a trace may have no shapes to count.
_KEPT = re.compile(
    r"aten::_?(.*(conv|mm$|matmul|linear$|einsum|attention|lstm|gru|rnn)|(arg)?sort|topk|kthvalue|unique"
    r"|nonzero|masked_select|item|linalg_|fft_|stft|.dist|embedding|foreach|fused)"
)


def can_compile(loop: LoopProfile) -> bool:
    """Whether the loop runs eagerly, and nothing is known to keep it from being compiled."""
    ran = {
        op.name for each in (loop, *loop.training_loops) for w in each.windows[:1] for op in w.timeline.ops
    }
    record = loop.record
    if record.compiles or record.replays or loop.portions.replays or any(map(names.is_compiled, ran)):
        return False
    # A compiled backward pass cannot be differentiated.
    if any("BackwardBackward" in name for name in ran):
        return False
    return not (record.settings and record.settings.can_compile is False)


def compiling(loop: LoopProfile) -> Iterator[Finding]:
    if not can_compile(loop):
        return
    # A trace may name no modules. Its own time on the host is mostly the profiler's.
    in_models = (each for each in loop.portions.all if loop.stacks.of(each.stack).model or not loop.whole_run)
    portions = [each for each in in_models if would_join(loop, each)]
    touched = touched_by(portions)
    if total(touched) < _NOTABLE * loop.step_ms:
        return
    between = ", and the host's time between launches," * any(p.charge.basis == "host" for p in portions)
    why = (
        f"The model runs eagerly, and its operators other than products{between} take "
        f"{cost(loop, total(touched))}. A compiler joins many of them, but takes its own time at the start."
    )
    by_model = summed((loop.stacks.of(each.stack).model, each.ms) for each in portions)
    frame, fix = compile_models(loop, [name for name, ms in by_model.items() if ms >= MUCH * total(touched)])
    yield setting(loop, "compile", touched, why, fix, frame)


def would_join(loop: LoopProfile, portion: Portion) -> bool:
    charge, calls = portion.charge, portion.calls
    if charge.basis == "host":
        return loop.whole_run and loop.on_device and charge.share == "host"
    if calls is None or charge.share != "compute" or not (charge.site.op or "").startswith("aten::"):
        return False
    if calls.arithmetic.counted_flops or not calls.op.name.startswith("aten::") or _KEPT.match(calls.op.name):
        return False
    return loop.on_device or calls.arithmetic.counted_bytes >= _LEAST_BYTES * calls.count * calls.weight
