"""How far a program is through its run, where the loops that it is in show how long they will be."""

import ast
import contextlib
from collections.abc import Iterator
from types import FrameType
from typing import Any

from truestep.capture.stacks.frames import frames_from, module_of
from truestep.capture.stacks.user_code import UserCode
from truestep.source import LoopNode, SourceFile, called, calls_in, names_in, own_nodes

_TRAINERS = ("transformers.", "lightning.", "pytorch_lightning.")
_ORDERINGS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.Eq)
_HARMLESS = ("range", "trange", "len", "int", "min", "max")

Rounds = tuple[float, float]  # how many are done, and of how many


def share_done(frame: FrameType, code: UserCode, batches: Rounds | None) -> float | None:
    """`batches` are those of the innermost loop's epoch, if a loader counts its steps."""
    done, scale = 0.0, 1.0
    nested = [rounds for each in reversed(list(frames_from(frame))) for rounds in _loops_in(each, code)]
    if nested and nested[-1] is None:
        nested[-1] = batches
    for rounds in nested:
        if rounds is None or not 0 <= rounds[0] <= rounds[1] or not rounds[1]:
            break
        scale /= rounds[1]
        done += rounds[0] * scale
    return done or None


def _loops_in(frame: FrameType, code: UserCode) -> Iterator[Rounds | None]:
    """Outermost first."""
    if module_of(frame).startswith(_TRAINERS):
        with contextlib.suppress(Exception):
            trainer = frame.f_locals["self"]
            if frame.f_code.co_name == "_inner_training_loop":
                yield trainer.state.global_step, trainer.state.max_steps
            elif frame.f_code.co_name == "_fit_impl":
                # `max_steps` counts the steps of each optimizer, and an epoch's length does not.
                total, epochs = trainer.estimated_stepping_batches, trainer.fit_loop.epoch_loop
                yield (
                    trainer.global_step if total == trainer.max_steps else epochs._batches_that_stepped,
                    total,
                )
    elif code.name_of(frame.f_code.co_filename):
        name = code.read(frame.f_code)
        for node in SourceFile(name, code.sources[name]).at(frame.f_lineno).path:
            if isinstance(node, LoopNode):
                yield _rounds(node, frame)


def _rounds(loop: LoopNode, frame: FrameType) -> Rounds | None:
    with contextlib.suppress(Exception):
        if isinstance(loop, ast.For) and isinstance(loop.target, ast.Name):
            items = _range(loop.iter, frame)
            return items.index(_value(loop.target, frame)), len(items)
    counters = {name for e in own_nodes(loop) if isinstance(e, ast.AugAssign) for name in names_in(e.target)}
    for test in _endings(loop):
        with contextlib.suppress(Exception):
            counter, bound = sorted((test.left, *test.comparators), key=lambda e: not names_in(e) & counters)
            rounds = _value(counter, frame), _value(bound, frame)
            if names_in(counter) & counters and all(type(each) is int for each in rounds):
                return rounds
    return None


def _range(items: ast.expr, frame: FrameType) -> Any:
    """Through progress bars, and the variable that may hold one."""
    match items:
        case ast.Call(_, args) if called(items) in ("range", "trange"):
            return range(*(_value(each, frame) for each in args))
        case ast.Call(_, [inner, *_]) if called(items) in ("tqdm", "track"):
            return _range(inner, frame)
    value = _value(items, frame)
    return getattr(value, "iterable", value)


def _endings(loop: LoopNode) -> Iterator[ast.Compare]:
    """The comparisons by which it ends."""
    breaking = (
        each.test
        for each in loop.body
        if isinstance(each, ast.If) and any(isinstance(inner, ast.Break) for inner in each.body)
    )
    for test in (getattr(loop, "test", None), *breaking):
        if isinstance(test, ast.Compare) and isinstance(test.ops[0], _ORDERINGS):
            yield test


def _value(node: ast.expr, frame: FrameType) -> Any:
    if any(called(call) not in _HARMLESS for call in calls_in(node)):
        raise ValueError("it might change something")
    return eval(ast.unparse(node), dict(frame.f_globals), dict(frame.f_locals))
