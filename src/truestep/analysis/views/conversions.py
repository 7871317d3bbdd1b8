"""What a statement's operators show of the tensors that it takes apart, and of those it fills from lists."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from truestep.analysis.profile import LoopProfile
from truestep.analysis.views.statements import Statement
from truestep.trace.kineto.inputs import inputs_of

_DTYPES = {
    **{"float": "float32", "double": "float64", "c10::Half": "float16", "bool": "bool"},
    **{"long int": "int64", "int": "int32", "short int": "int16", "unsigned char": "uint8"},
}
# `tolist` and `numpy` leave no other record than the last of these.
_TAKING_APART = ("aten::unbind", "aten::select", "aten::item", "aten::resolve_conj")


class Conversion(NamedTuple):
    """What one call made, each time that it ran."""

    dtype: str | None  # None unless it was always the same
    elements: int  # at most
    axes: int
    # Just before, a tensor of its shape was taken apart; or tensors with the shape of its rows; or any.
    from_tensor: bool
    from_rows: bool
    from_any: bool


class _Made(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    from_list: bool
    taken: set[tuple[int, ...]]  # the shapes of what was taken apart since the last list


def conversions_of(loop: LoopProfile, statement: Statement, calls: int) -> list[Conversion]:
    """One for each of so many calls that run in turn. Empty if they cannot be told apart, or did not show."""
    made = list(_made(loop, statement))
    lists = [each for each in made if each.from_list]
    if not (calls and lists) or len(lists) % calls or (calls > 1 and lists != made):
        return []
    return [_conversion(lists[at::calls]) for at in range(calls)]


def made_type(loop: LoopProfile, statement: Statement) -> str | None:
    """The type of the tensors that it makes, from lists or arrays, if they have but one."""
    return _only({each.dtype for each in _made(loop, statement)})


def listed_types(loop: LoopProfile, statement: Statement, calls: int) -> list[str | None]:
    """The type of the tensor that each of so many calls of `tolist` in turn was given."""
    read = [dtype for name, _, dtype in _given(loop, statement) if name == "aten::resolve_conj"]
    return [_only(set(read[at::calls])) for at in range(calls)] if calls and not len(read) % calls else []


def unbinds_indices(loop: LoopProfile, statement: Statement, count: int) -> bool:
    """Whether it goes through so many tensors in each step, all vectors of one length, and none a mask."""
    taken = [(shape, dtype) for name, shape, dtype in _given(loop, statement) if name == "aten::unbind"]
    if not taken or len(taken) != count * len(loop.windows[0].steps):
        return False
    alike = all(
        len({shape for shape, _ in taken[at : at + count]}) == 1 for at in range(0, len(taken), count)
    )
    return alike and all(len(shape) == 1 and dtype not in ("bool", "unsigned char") for shape, dtype in taken)


def _conversion(made: list[_Made]) -> Conversion:
    return Conversion(
        _only({each.dtype for each in made}),
        max(prod(each.shape) for each in made),
        min(len(each.shape) for each in made),
        all(each.shape in each.taken for each in made),
        all(each.shape[1:] in each.taken and each.shape not in each.taken for each in made),
        any(each.taken for each in made),
    )


def _only(types: set[str]) -> str | None:
    return _DTYPES.get(*types) if len(types) == 1 else None


def _made(loop: LoopProfile, statement: Statement) -> Iterator[_Made]:
    """torch fills an empty tensor from a list, moves it, and lifts it. An array it only lifts."""
    taken, filling = set[tuple[int, ...]](), False
    for name, shape, dtype in _given(loop, statement):
        if name == "aten::lift_fresh":
            yield _Made(shape, dtype, filling, taken)
            taken = set() if filling else taken
        elif name in _TAKING_APART and not filling:
            taken.add(shape)
        filling = name == "aten::empty" or (filling and name != "aten::lift_fresh")


def _given(loop: LoopProfile, statement: Statement) -> Iterator[tuple[str, tuple[int, ...], str]]:
    """Each of its operators in the most typical window, with the shape and type of the first argument."""
    for each in (each for window in loop.windows[:1] for each in window.operators):
        if each.site.stack in statement.stacks and (inputs := inputs_of(each.op)) and inputs.shapes:
            yield each.op.name, tuple(inputs.shapes[0]), inputs.dtypes[0]
