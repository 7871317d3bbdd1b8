"""`scaled_dot_product_attention` in place of written-out attention, in the user's code or a library's."""

import ast
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from truestep.analysis.profile import LoopProfile
from truestep.analysis.views.attention import Attention, Fates
from truestep.findings.fixes.attention_code import AttentionReader, NotAttention, Scores
from truestep.findings.fixes.editing import at_top, fix, or_trial, sketch
from truestep.findings.fixes.removing import instead_of_several
from truestep.findings.fixes.rewriting import Rewrite, with_arguments
from truestep.findings.model import Fix
from truestep.source import SourceLine, called, is_condition, names_in, own_nodes, parsed, walk
from truestep.trace.timeline import Frame, Stack

_CALL = "torch.nn.functional.scaled_dot_product_attention"
_ADVICE = "Let one operator do it, which never stores the scores."
_CAUSAL = " If the mask is causal, `is_causal=True` in its place is quicker still."
_BY_HAND = (
    " It takes (batch, heads, length, width). Its boolean mask is True where to attend, a row that is all "
    "masked gives zeros, and `dropout_p` applies in evaluation too."
)
_SWITCH = "attn_implementation"
_EVENLY = f"""

def new__fused_attention(query, key, value, attn_mask=None, **options):
    if attn_mask is not None:  # a row that is all masked attends evenly, as under a finite filler
        empty = ~attn_mask.any(-1, keepdim=True)
        query, attn_mask = query.masked_fill(empty, 0), attn_mask | empty
    return {_CALL}(query, key, value, attn_mask, **options)

"""


class Fused(NamedTuple):
    fix: Fix
    chosen_at: Frame | None = None  # the line that chose the slow way, if it is not one that takes the time
    is_causal: bool = False  # the fix needs no mask


def fused_attention(loop: LoopProfile, found: list[Attention], fates: Fates | None) -> Fused:
    main = max(found, key=lambda each: each.scores)
    stacks = [loop.stacks.of(each.stack) for each in fates.actions(main)] if fates else []
    first, last = (loop.source.at(loop.stacks.frame(main.calls[at].site.stack)) for at in (0, -1))
    if stacks and stacks[0].module_type == "MultiheadAttention" and not _multiplies(last):
        return Fused(_without_weights(last, stacks[0]))
    if fates and (written := _in_place(loop, first, last, found, {each.module_type for each in stacks})):
        return written
    libraries = _libraries(loop, stacks[0]) if stacks and not _multiplies(last) else ()
    if "transformers" in libraries:
        return Fused(*_in_transformers(loop))
    if "timm" in libraries:
        advice = "Let timm use the fused operator, if this model has that choice."
        return Fused(sketch(advice, "timm.layers.set_fused_attn(True)  # before the model is made"))
    return Fused(sketch(_ADVICE + _BY_HAND, f"mixed = {_CALL}(query, key, value, attn_mask=mask)", at=last))


def _multiplies(line: SourceLine) -> bool:
    products = line.calls & {"matmul", "bmm", "einsum", "mm"}
    return bool(products) or any(isinstance(node, ast.MatMult) for node in walk(line.code))


def _libraries(loop: LoopProfile, stack: Stack) -> set[str]:
    """The packages that are called on the line that made a module."""
    weights = loop.flow.facts.weights if loop.flow else []
    inside = (e for e in weights if e.model == stack.model and f"{e.module}.".startswith(f"{stack.module}."))
    lines = (loop.source.at(loop.stacks.frame(made)) for made in {each.made for each in inside})
    return {name.partition(".")[0] for line in lines for name in line.library_calls}


def _in_transformers(loop: LoopProfile) -> tuple[Fix, Frame | None]:
    advice = "Let the model use the fused operator. It then cannot return its attention weights."
    choices = list(_eager_choices(loop))
    if len(choices) != 1:
        return sketch(advice, f'model = AutoModel.from_pretrained(name, {_SWITCH}="sdpa")'), None
    ((line, value),) = choices
    frame = Frame(line.file.name, value.lineno, line.function.name if line.function else "<module>")
    is_asked = any(loop.source.mentions("output_attentions"))
    return fix(advice, Rewrite(line).replace(value, '"sdpa"').insert(), sure=not is_asked), frame


def _eager_choices(loop: LoopProfile) -> Iterator[tuple[SourceLine, ast.expr]]:
    for file in loop.source.files.values():
        for node in ast.walk(file.tree):
            match node:
                case (
                    ast.keyword(str(name), value)
                    | ast.Assign([ast.Attribute(attr=name)], value)
                    | ast.Call(ast.Attribute(attr=name), [value])
                ) if name.endswith(_SWITCH):
                    choices = (value.body, value.orelse) if isinstance(value, ast.IfExp) else (value,)
                    yield from ((file.at(e.lineno), e) for e in choices if getattr(e, "value", "") == "eager")


def _without_weights(line: SourceLine, stack: Stack) -> Fix:
    advice = "`MultiheadAttention` writes attention out in order to return its weights. Do not ask for them."
    calls = [
        node
        for node in walk(line.code)
        if isinstance(node, ast.Call) and len(node.args) + len(node.keywords) >= 3 and len(node.args) <= 4
    ]
    named = [each for each in calls if called(each) == stack.path.rpartition(".")[2]]
    if len(calls := named or calls) != 1 or not isinstance(line.code, ast.stmt):
        return sketch(advice, "mixed, _ = attention(query, key, value, need_weights=False)")
    rewrite, call = Rewrite(line), calls[0]
    match line.file.parents[call]:
        case ast.Subscript(_, ast.Constant(0)):
            unused = True
        case ast.Assign([ast.Tuple([_, ast.Name(weights)])]):
            unused = weights not in names_in(line.scope, ast.Load)
        case _:
            unused = False
    rewrite.replace(call, with_arguments(rewrite.text(call), {"need_weights": "False"}))
    return fix(advice, rewrite.insert(), sure=unused and bool(named or not stack.path))


def _in_place(
    loop: LoopProfile, first: SourceLine, last: SourceLine, found: list[Attention], modules: set[str]
) -> Fused | None:
    """None unless its statements stand in one block, and the call has an argument for all that they do."""
    main, start, end = found[0], first.statement, last.statement
    if not (start and end and first.path[:-1] == last.path[:-1] and first.file is last.file):
        return None
    blocks = (getattr(first.file.parents[start], name, []) for name in ("body", "orelse"))
    block = next((each for each in blocks if start in each and end in each), None)
    rank, rewrite = len(main.softmax.inputs.shapes[0]), Rewrite(last)
    if not block or rank > 4 or not all(each.is_plain for each in found):
        return None
    reader = AttentionReader(loop.source, rewrite, rank, modules)
    between = block[block.index(start) : block.index(end)]
    try:
        steps = [each for each in between if reader.take(each)]
        products = [(node, mixing) for node in walk(end) if (mixing := reader.mixing(node))]
    except NotAttention:
        return None
    if len(products) != 1 or steps[:1] != between[:1]:
        return None
    ((node, (scores, value)),) = products
    is_square = all(each.scoring.rows == each.scoring.columns for each in found)
    if scores.is_causal and is_square and not _may_grow(last, scores.key):
        scores = replace(scores, mask="", fills_finite=False)
    else:
        scores = replace(scores, is_causal=False)
    others = [each for each in between if each not in steps]
    if any(names_in(each, ast.Store) & reader.names.keys() for each in others):
        return None
    # The call runs later than its steps did, and leaves none of their variables.
    moved = {name for each in steps for name in names_in(each)}
    is_changed = any(
        names_in(each, ast.Store) & moved
        or (names_in(each) & moved and not isinstance(each, ast.Assign | ast.Assert))
        for each in others
    )
    inside, rebound = {part for each in (*steps, node) for part in walk(each)}, names_in(end, ast.Store)
    is_read = any(
        isinstance(each.ctx, ast.Load) and each.id in reader.names
        for each in walk(last.scope)
        if isinstance(each, ast.Name) and each not in inside
        if not (each.id in rebound and each.lineno > (end.end_lineno or 0))
    )
    rewrite.replace(node, _call(scores, value, rank, main.mask_rank))
    sure = not (is_changed or is_read or scores.fills_finite)
    advice = _ADVICE + _CAUSAL * bool(scores.mask) + _BY_HAND * scores.fills_finite
    made = instead_of_several(fix(advice, rewrite.insert(), sure=sure), last, steps)
    if scores.fills_finite and not (is_changed or is_read):  # a filler too small to hide shows at once
        rewrite.replace(
            node, _call(scores, value, rank, main.mask_rank).replace(_CALL, "new__fused_attention")
        )
        made = or_trial(
            made, instead_of_several(fix("", at_top(last, _EVENLY), rewrite.insert()), last, steps)
        )
    return Fused(made, is_causal=scores.is_causal)


def _may_grow(line: SourceLine, key: str) -> bool:
    """Whether a branch replaces the keys, as a cache does. `is_causal` shows a lone query only the first."""
    branches = (node for node in own_nodes(line.scope) if is_condition(node))
    return any(names_in(each, ast.Store) & names_in(parsed(f"({key})")) for each in branches)


def _call(scores: Scores, value: str, rank: int, mask_rank: int) -> str:
    """The fused kernels want four dimensions, and a mask of two or four."""
    more = f"[{', '.join(['None'] * (4 - rank))}]" * (rank < 4)
    if scores.mask and mask_rank in (1, 3):
        mask, mark, rest = scores.mask.partition(" if ")
        scores = replace(scores, mask=f"{mask}[None]{mark}{rest}")
    options = {"attn_mask": scores.mask, "dropout_p": scores.dropout, "scale": scores.scale}
    options["is_causal"] = "True" * scores.is_causal
    arguments = [each + more for each in (scores.query, scores.key, value)]
    arguments += [f"{name}={text}" for name, text in options.items() if text]
    return f"{_CALL}({', '.join(arguments)})" + f"[{', '.join('0' * (4 - rank))}]" * (rank < 4)
