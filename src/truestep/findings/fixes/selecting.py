"""Choosing what is needed before it is computed."""

from truestep.analysis.code.sorts import SlicedSort, sliced_sort
from truestep.analysis.flow.actions import Action
from truestep.analysis.flow.needs import Cause, NeededPart
from truestep.analysis.flow.sorts import PartlyRead
from truestep.findings.fixes.editing import fix, or_trial, sketch
from truestep.findings.fixes.fewer_rows import picked_first, with_targets_only
from truestep.findings.fixes.rewriting import Rewrite
from truestep.findings.model import Fix
from truestep.source import SourceLine

_REDUCTION = 3  # the position of that argument of a loss, which is 0 for none
_FIXES: dict[Cause, tuple[str, str]] = {
    "picked": (
        "Pick those positions before this layer, and not after it.",
        "result = layer(hidden[:, -1])  # for `layer(hidden)[:, -1]`",
    ),
    "entries": (
        "Multiply only the pairs of rows that are picked. For a layer, the second matrix is its weight.",
        "result = (a[rows] * b[columns]).sum(-1)  # for `(a @ b.T)[rows, columns]`",
    ),
    "diagonal": (
        "Multiply only the rows that belong together.",
        "result = (a * b).sum(-1)  # for `(a @ b.T).diagonal()`",
    ),
    "ignored": (
        "Apply the head only at the positions that have a target.",
        "new__wanted = targets != ignore_index\n"
        "loss = criterion(head(hidden[new__wanted]), targets[new__wanted])",
    ),
    "masked": (
        "Run these layers only on the rows that the mask keeps.",
        "new__kept = layers(x[mask])  # a boolean mask, with one entry for each row\n"
        "result = new__kept.new_zeros(*mask.shape, *new__kept.shape[1:]).index_put((mask,), new__kept)",
    ),
    "channels": (
        "Compute only those channels.",
        "result = F.conv2d(x, conv.weight[:n], conv.bias[:n], conv.stride, conv.padding)",
    ),
    "gated": (
        "Give each expert or branch only the rows that chose it.",
        "result = torch.zeros_like(x)\n"
        "for number, expert in enumerate(experts):\n"
        "    rows, slots = torch.where(chosen == number)\n"
        "    result.index_add_(0, rows, expert(x[rows]) * weights[rows, slots, None])",
    ),
}


def select_first(need: NeededPart, layer: SourceLine, dropping: SourceLine) -> Fix:
    """`dropping` is the line that uses only a part of what the `layer` line gives."""
    shown = sketch(*_FIXES[need.cause])
    if need.cause == "ignored" and need.by.inputs.values[_REDUCTION:][:1] != (0,):
        return or_trial(shown, with_targets_only(layer, dropping))
    return or_trial(shown, picked_first(layer, dropping) if need.cause == "picked" else None)


def only_the_best(read: PartlyRead, line: SourceLine) -> Fix:
    advice = "Find only those, with `topk`. Equal values may come in another order."
    options, found = f"dim={read.dimension}, largest={read.largest}", sliced_sort(line)
    if not (found and found.sorted and found.stop and _is_the_same_cut(read, found)):
        return sketch(advice, f"values, indices = scores.topk({read.places}, {options})  # for the sort")
    rewrite = Rewrite(line)
    scores = rewrite.operand(found.sorted)
    # Unlike a slice, topk refuses to take more than there are.
    code = f"{scores}.topk(min({rewrite.text(found.stop)}, {scores}.size({read.dimension})), {options})"
    return fix(advice, rewrite.replace(found.call, code + ".indices" * found.gives_indices).insert())


def _is_the_same_cut(read: PartlyRead, found: SlicedSort) -> bool:
    """Whether the slice takes the first places along the sorted axis, of a type that `topk` takes."""
    given = read.sort.arguments[0]
    is_along = (found.axis - read.dimension) % len(given.shape) == 0
    return read.are_first and is_along and given.tensor.dtype != "bool" and not _counts_back(read.sort)


def _counts_back(sort: Action) -> bool:
    """Whether a slice of its result was given a negative bound, which is no number of places."""
    bounds = (bound for each in sort.users if each.name == "aten::slice" for bound in each.inputs.values[2:4])
    return any(isinstance(bound, int) and bound < 0 for bound in bounds)


def cut_once(operator: str) -> Fix:
    if operator == "aten::select":
        advice, code = (
            "Take it apart once, with `unbind`",
            "x.unbind(1)  # then `new__pieces[t]` for `x[:, t]`",
        )
    elif operator in ("aten::slice", "aten::narrow"):
        advice, code = (
            "Take it apart once, with `split`",
            "x.split(sizes)  # then `new__pieces[n]` for a slice",
        )
    else:
        advice = "Pick all the rows in one call, and `split` them"
        code = "x[torch.cat(indices)].split([len(each) for each in indices])"
    return sketch(f"{advice}: the backward pass then joins the gradients once.", f"new__pieces = {code}")


def join_once() -> Fix:
    return sketch(
        "Keep the pieces in a list, and join them once.",
        "new__pieces.append(piece)  # for `result[t] = piece`",
        "result = torch.stack(new__pieces)  # after the loop",
    )


def unread_fix() -> Fix:
    return Fix("Stop the model at the output that you use, and compute this one only in steps that read it.")
