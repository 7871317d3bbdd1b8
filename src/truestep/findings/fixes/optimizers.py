"""Having an optimizer update all its parameters at once, on the line that created it."""

from collections.abc import Mapping, Sequence

from truestep.analysis.code.models import first_used, may_load_optimizer, optimizer_calls, optimizer_target
from truestep.analysis.profile import LoopProfile
from truestep.analysis.sums import grouped
from truestep.findings.fixes.editing import Insert, fix, sketch
from truestep.findings.fixes.rewriting import Rewrite, indented, with_arguments
from truestep.findings.model import Fix
from truestep.source import SourceLine
from truestep.trace.saved.window_facts import OptimizerRecord
from truestep.trace.timeline import Frame

_FUSED, _FOREACH = {"foreach": None, "fused": "True"}, {"foreach": "True"}
_CLIPPED = " In float16, Lightning refuses to clip the gradients of a fused optimizer."
_ODD = " Parameters that are complex, or whose gradients are sparse or rare, need an optimizer of their own."
_CPU_ONLY = " On a GPU, most versions of torch refuse to fuse Adagrad."
_LOADED = " Loading a state that was saved unfused turns it off again."


def fuse(
    loop: LoopProfile, kind: str, optimizers: Sequence[OptimizerRecord], odd: bool
) -> tuple[Frame | None, Fix]:
    """`odd` says that they hold parameters which the fused update refuses."""
    clips = all(first_used(loop.source, [option]) for option in ("gradient_clip_val", "precision"))
    loads, traps = may_load_optimizer(loop.source), _ODD * odd + _CLIPPED * clips
    moves = first_used(loop.source, ["cuda", "accelerator"]) is not None
    traps += _CPU_ONLY * (moves and any(each.type == "Adagrad" for each in optimizers))
    advice = f"Make it with `fused=True`.{traps}{_LOADED * loads}"
    # One that is made fused expects a GradScaler to leave the unscaling to it, even once it has been unfused.
    frame, inserts = _with_option(loop, optimizers, _FUSED, in_groups=loads)
    if inserts:
        return frame, fix(advice, *inserts, sure=not traps)
    return frame, sketch(advice, f"optimizer = torch.optim.{kind}(..., fused=True)", at=loop.source.at(frame))


def with_foreach_updates(
    loop: LoopProfile, optimizers: Sequence[OptimizerRecord]
) -> tuple[Frame | None, Fix]:
    frame, inserts = _with_option(loop, optimizers, _FOREACH, in_groups=False)
    return frame, fix("Make it with `foreach=True`.", *inserts)


def _with_option(
    loop: LoopProfile,
    optimizers: Sequence[OptimizerRecord],
    changes: Mapping[str, str | None],
    in_groups: bool,
) -> tuple[Frame | None, list[Insert]]:
    """In the calls that make them, or else in their groups. No inserts unless all can be given it."""
    made = grouped((loop.stacks.frame(each.made), each) for each in optimizers)
    inserts = [
        (not in_groups and _in_calls(loop, line, own, changes)) or _in_groups(line, own, changes)
        for line, own in ((loop.source.at(frame), own) for frame, own in made.items())
    ]
    return next(filter(None, made), None), list(filter(None, inserts)) if all(inserts) else []


def _in_calls(
    loop: LoopProfile, line: SourceLine, own: list[OptimizerRecord], changes: Mapping[str, str | None]
) -> Insert | None:
    calls, rewrite = [c for kind in {e.type for e in own} for c in optimizer_calls(line, kind)], Rewrite(line)
    for call in calls:
        # An option that is not in sight may come from a dictionary or a group, in this run or another.
        given = {each.arg for each in call.keywords}
        hidden = changes.keys() - given
        is_set = any(group.get(key) is not None for each in own for group in each.groups for key in hidden)
        if is_set or (None in given and any(any(loop.source.mentions(key)) for key in hidden)):
            return None
        rewrite.replace(call, with_arguments(rewrite.text(call), changes))
    return rewrite.insert() if 0 < len(calls) <= len(own) else None


def _in_groups(
    line: SourceLine, own: list[OptimizerRecord], changes: Mapping[str, str | None]
) -> Insert | None:
    """torch reads the option from there in each step, and lets `fused` overrule `foreach`."""
    if len({each.type for each in own}) > 1 or not (target := optimizer_target(line)):
        return None
    sets = (indented(line, f'new__group["{name}"] = {value}') for name, value in changes.items() if value)
    return Insert(line, "\n".join([f"for new__group in {target}.param_groups:", *sets]), "after")
