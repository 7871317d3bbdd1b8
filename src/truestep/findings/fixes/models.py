"""Converting or compiling a model, on the line that created it."""

import ast
import re
from collections import Counter
from collections.abc import Sequence

from truestep.analysis.code.layouts import is_written_to, last_initialising, shape_views
from truestep.analysis.code.models import (
    Creation,
    compiling_obstacle,
    creations_of,
    first_used,
    may_load_optimizer,
)
from truestep.analysis.profile import LoopProfile
from truestep.findings.fixes.editing import Insert, fix, or_trial, sketch
from truestep.findings.fixes.preambles import pooling_in_layout
from truestep.findings.fixes.rewriting import Rewrite
from truestep.findings.model import Fix
from truestep.findings.phrases import line_name
from truestep.source import SourceLine
from truestep.trace.timeline import Frame

_CONVERSION = ".to(memory_format=torch.channels_last)"
# These refuse a weight in the other layout. The last mostly runs ahead of the change.
_IN_PLANES, _INITIALISING = ("safetensors", "parameters_to_vector"), "orthogonal_"
_VOLUME = 5  # dimensions of a Conv3d's weight


def _creations(loop: LoopProfile, models: Sequence[str]) -> tuple[Frame | None, list[Creation]]:
    """The first line that created one of them. No creations unless all are found."""
    stacks = loop.flow.facts.models if loop.flow else {}
    made = Counter((loop.stacks.frame(stacks.get(name, -1)), name.partition("#")[0]) for name in models)
    found = [creations_of(loop.source, loop.source.at(at), kind, count) for (at, kind), count in made.items()]
    known = list(dict.fromkeys(each for own in found for each in own))
    return next((at for at, _ in made if at), None), known if all(found) else []


def to_channels_last(
    loop: LoopProfile, models: Sequence[str], views: Sequence[Frame | None], pools: bool = False
) -> tuple[Frame | None, Fix]:
    """`views` are the lines whose `view` would then fail. Or it may, and has not been seen.

    `pools` also keeps the backward pass of max pooling in that layout.
    """
    frame, creations = _creations(loop, models)
    inserts = _conversions(loop, creations)
    inserts += [pooling_in_layout(loop)] if inserts and pools else []
    advice, traps = f"Convert the model with `{_CONVERSION}`.", _layout_traps(loop, models)
    reshapes = [
        _with_reshape(line) for line in {at.innermost: at for at in map(loop.source.at, views)}.values()
    ]
    if views:
        place = f" on {line_name(views[0], frame)}" if views[0] else ""
        advice += f" The `view`{place} could then fail, and must become `reshape`."
    exact = (
        fix(advice, *inserts, *filter(None, reshapes)) if inserts and not traps and all(reshapes) else None
    )
    if first_used(loop.source, [_INITIALISING]):
        traps.append(f"`{_INITIALISING}` refuses such weights.")
    elif exact:
        return frame, exact
    code: Sequence[Insert | str] = inserts or [f"model{_CONVERSION}  # before the optimizer's first step"]
    at = loop.source.at(frame or loop.frame)
    return frame, or_trial(sketch(" ".join([advice, *traps]), *code, *filter(None, reshapes), at=at), exact)


def _conversions(loop: LoopProfile, creations: Sequence[Creation]) -> list[Insert]:
    """After the weights have been drawn: in the other layout, the same seed would give others."""
    rewrites, later = dict[SourceLine, Rewrite](), []
    for line, value, target in creations:
        if target and (last := last_initialising(loop.source, line, target)):
            later.append(Insert(last, ast.unparse(target) + _CONVERSION, "after"))
        else:
            rewrite = rewrites.setdefault(line, Rewrite(line))
            rewrite.replace(value, rewrite.text(value) + _CONVERSION)
    return [*(each.insert() for each in rewrites.values()), *later]


def _layout_traps(loop: LoopProfile, models: Sequence[str]) -> list[str]:
    if not loop.flow:
        return ["A `view` that flattens a feature map must become `reshape`."]
    facts, traps = loop.flow.facts, []
    if any(len(each.shape) == _VOLUME and each.model in models for each in facts.weights):
        traps.append("Convert only its 2-D layers: a `Conv3d` refuses.")
    if name := first_used(loop.source, _IN_PLANES):
        traps.append(f"`{name}` refuses such weights.")
    fused = any(group.get("fused") for each in facts.optimizers for group in each.groups)
    if fused and may_load_optimizer(loop.source):
        traps.append("A fused optimizer is silently wrong with a state that was saved in the old layout.")
    return traps


def _with_reshape(line: SourceLine) -> Insert | None:
    """It gives the same view where there is one, and otherwise a copy, to which a write would be lost."""
    calls = shape_views(line)
    if not calls or any(is_written_to(line.file, each) for each in calls):
        return None
    rewrite = Rewrite(line)
    for call in reversed(calls):
        rewrite.replace(call.func, re.sub(r"view(?=(_as)?$)", "reshape", rewrite.text(call.func)))
    return rewrite.insert()


def compile_models(
    loop: LoopProfile, models: Sequence[str], functions: Sequence[Frame] = (), arguments: str = ""
) -> tuple[Frame | None, Fix]:
    """In place, so that a model's own methods use the compiled call, and its checkpoints keep their keys."""
    frame, creations = _creations(loop, models)
    named = [(line, ast.unparse(name)) for line, _, name in creations if name]
    inserts = [Insert(line, f"{name}.compile({arguments})", "after") for line, name in named]
    decorator = f"@torch.compile({arguments})".removesuffix("()")
    inserts += [Insert(loop.source.at(each), decorator, "before") for each in functions]
    advice = "Call the model's `.compile()`." if models else "Compile it with `torch.compile`."
    if loop.on_device and not arguments:
        advice += ' `mode="reduce-overhead"` adds CUDA graphs, if shapes are fixed.'
    if name := compiling_obstacle(loop.source):
        advice += f" It cannot be used with `{name}`."
    if inserts and (not models or can_compile_in_place(loop, models)):
        return frame, fix(advice, *inserts, sure=not name)
    return frame, sketch(advice, "module.compile()  # the nn.Module that is called")


def can_compile_in_place(loop: LoopProfile, models: Sequence[str]) -> bool:
    _, creations = _creations(loop, models)
    return bool(creations) and all(each.target for each in creations)
