"""Settings that Hugging Face's Trainer and Lightning's have options of their own for."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

from truestep.analysis.code.models import compiling_obstacle, first_used
from truestep.analysis.code.trainer_calls import TrainerKind, trainer_of
from truestep.analysis.profile import LoopProfile
from truestep.analysis.views.precisions import fast_types
from truestep.findings.fixes.trainers import (
    NON_BLOCKING,
    compile_for_lightning,
    set_lightning_options,
    set_training_arguments,
)
from truestep.findings.model import Explained, Finding, Fix
from truestep.findings.rules.settings import settings

_TF32 = ("tf32", "allow_tf32", "fp32_precision", "set_float32_matmul_precision")
_HAS_GPU = "torch.cuda.is_available()"


def trainer_options(loop: LoopProfile, offered: Collection[str]) -> Iterator[Finding]:
    """`offered` are the ids that have edits already: the same change is not worth a second trial."""
    if loop.kind == "train" and loop.step_ms > 0 and (kind := trainer_of(loop)):
        yield from (each for each in _found(loop, kind) if each.fix.edits and each.id not in offered)


def _found(loop: LoopProfile, kind: TrainerKind) -> Iterator[Finding]:
    for each in settings(loop, Explained()):
        # The arguments' own switch overrules torch's.
        is_overruled = each.id == "tf32" and first_used(loop.source, ["tf32"])
        write = _FIXES.get((kind, each.id)) if is_overruled or not each.fix.edits else None
        is_barred = each.id == "compile" and compiling_obstacle(loop.source)
        if write and not is_barred and (fix := write(loop)):
            yield replace(each, fix=fix)
    if kind == "transformers" and loop.on_device and not first_used(loop.source, ["logging_nan_inf_filter"]):
        yield _without_filter(loop)


def _without_filter(loop: LoopProfile) -> Finding:
    why = "After every batch the Trainer waits for the GPU, to see whether the loss is finite."
    advice = "Turn that off: it only keeps such a loss out of the mean that is logged."
    options = {"logging_nan_inf_filter": "False"}
    # An upload that blocks would be the next to wait.
    both = set_training_arguments(loop, f"{advice} Upload without blocking.", options | NON_BLOCKING)
    fix = both if both.edits else set_training_arguments(loop, advice, options)
    idle = min(1 - (loop.device_busy or 0.0), loop.device_busy or 0.0)  # only so much could overlap
    return Finding("avoidable-sync", loop.frame, why, fix, kind="setting", touches=idle)


def _fused(loop: LoopProfile) -> Fix | None:
    """For the AdamW that the Trainer makes itself."""
    optimizers = loop.flow.facts.optimizers if loop.flow else []
    if {loop.stacks.frame(each.made) for each in optimizers if each.type == "AdamW"} != {loop.frame}:
        return None
    return set_training_arguments(loop, "Have the Trainer fuse it.", {"optim": '"adamw_torch_fused"'})


def _compiled(loop: LoopProfile) -> Fix:
    """Unless it is told not to, the Trainer then allows TF32 too."""
    options = {"torch_compile": "True"} | ({} if first_used(loop.source, _TF32) else {"tf32": "False"})
    return set_training_arguments(loop, "Have the Trainer compile the model.", options)


def _in_half(loop: LoopProfile) -> Fix:
    """The arguments refuse a type that the machine lacks, and bfloat16 on a CPU that was not asked for."""
    if loop.on_device:
        options = {"bf16" if "bfloat16" in fast_types(loop) else "fp16": _HAS_GPU}
    else:
        options = {"bf16": "True"} | (
            {} if first_used(loop.source, ["use_cpu"]) else {"use_cpu": f"not {_HAS_GPU}"}
        )
    return set_training_arguments(loop, "Have the Trainer use mixed precision.", options)


def _in_tf32(loop: LoopProfile) -> Fix:
    return set_training_arguments(loop, "Have the Trainer allow TF32.", {"tf32": f"{_HAS_GPU} or None"})


def _in_half_for_lightning(loop: LoopProfile) -> Fix | None:
    """NumPy has no bfloat16, and in mixed precision Lightning refuses to clip for a fused optimizer."""
    clips = first_used(loop.source, ["gradient_clip_val"]) and first_used(loop.source, ["fused"])
    if clips or any(loop.source.mentions(".numpy()")):
        return None
    precision = '"bf16-mixed"' if "bfloat16" in fast_types(loop) or not loop.on_device else '"16-mixed"'
    return set_lightning_options(loop, "Have the trainer use mixed precision.", {"precision": precision})


_FIXES: dict[tuple[TrainerKind, str], Callable[[LoopProfile], Fix | None]] = {
    ("transformers", "fused-optimizer"): _fused,
    ("transformers", "compile"): _compiled,
    ("transformers", "mixed-precision"): _in_half,
    ("transformers", "tf32"): _in_tf32,
    ("lightning", "compile"): compile_for_lightning,
    ("lightning", "mixed-precision"): _in_half_for_lightning,
}
