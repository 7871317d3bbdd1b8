"""One operator or layer in place of several. Each fix comes with the line to change, if that is another."""

import ast
from collections.abc import Collection

from truestep.analysis.flow.actions import Action
from truestep.analysis.flow.formula_shapes import blows_up
from truestep.analysis.flow.formulas import Formula
from truestep.analysis.profile import LoopProfile
from truestep.findings.fixes.activations import with_activation
from truestep.findings.fixes.editing import Insert, fix, or_trial, sketch
from truestep.findings.fixes.pairs import between_pairs
from truestep.findings.model import Fix
from truestep.source import SourceLine
from truestep.trace.timeline import NO_STACK, Frame

# The modules in which transformers writes an activation out, each with its name for the fused one.
_IN_TRANSFORMERS = {
    **dict.fromkeys(
        ("NewGELUActivation", "FastGELUActivation", "AccurateGELUActivation"), "gelu_pytorch_tanh"
    ),
    "GELUActivation": "gelu",
}
_SWAP = """\
for new__holder in list({}.modules()):
    for new__name, new__child in new__holder.named_children():
        if type(new__child).__name__ == "{}":
            setattr(new__holder, new__name, torch.nn.GELU({}))"""


def one_operator(
    formula: Formula, found: Collection[Action], loop: LoopProfile, frame: Frame | None
) -> tuple[Fix, Frame | None]:
    advice = f"Let torch do it without the tensors in between. {formula.note}".strip()
    name = formula.operator.removeprefix("F.").partition("(")[0]
    frames = sorted(loop.stacks.lines({each.site.stack for each in found}), key=lambda each: each.line)
    inserts = [insert for each in frames if (insert := with_activation(loop.source.at(each), name))]
    if inserts and len(inserts) == len(frames):
        return fix(advice, *inserts), None
    stack = loop.stacks.of(min(found, key=lambda each: each.index).stack)
    if loop.flow and (choice := _IN_TRANSFORMERS.get(stack.module_type)):
        advice = (
            "Choose the fused one in the model's configuration. In most models the option is `hidden_act`."
        )
        code = f'config.activation_function = "{choice}"  # as GPT-2 calls it; before the model is made'
        made = loop.flow.facts.models.get(stack.model, NO_STACK)
        outward = (
            _swapped(loop.source.at(each), stack.module_type) for each in loop.stacks.frames(made)[::-1]
        )
        return or_trial(sketch(advice, code), next(filter(None, outward), None)), loop.stacks.frame(made)
    shown = sketch(advice, formula.operator.replace("F.", "torch.nn.functional."), at=loop.source.at(frame))
    last = loop.source.at(loop.stacks.frame(max(found, key=lambda each: each.index).site.stack))
    own = [each for each in found if loop.source.at(loop.stacks.frame(each.site.stack)).scope is last.scope]
    return or_trial(shown, between_pairs(last, own) if formula.holds is blows_up else None), None


def _swapped(line: SourceLine, kind: str) -> Fix | None:
    """Each family of models has its own name for the option, but all hold the activation as a module."""
    match line.statement:
        case ast.Assign([ast.Name() | ast.Attribute() as model]):
            options = 'approximate="tanh"' * (_IN_TRANSFORMERS[kind] != "gelu")
            return fix("", Insert(line, _SWAP.format(ast.unparse(model), kind, options), "after"))
    return None


def whole_layer(layer: str, loop: LoopProfile, frame: Frame | None) -> tuple[Fix, None]:
    advice = f"Give the whole sequence to one `nn.{layer}`. To keep trained weights, copy them into it."
    return sketch(
        advice,
        f"layer = torch.nn.{layer}(inputs, hidden, batch_first=True)  # where the cell is made",
        "outputs, state = layer(sequences, state)  # in place of the loop",
        at=loop.source.at(frame),
    ), None
