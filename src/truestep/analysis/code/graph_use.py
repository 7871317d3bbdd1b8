"""What follows a model's call, for a step that did not come that far. `lines` lead to the call."""

import ast
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile

from truestep.analysis.code.gradients import DIFFERENTIATING
from truestep.source import FunctionNode, LoopNode, Source, SourceLine, called, calls_in, own_nodes, walk


def needs_no_graph(source: Source, lines: Sequence[SourceLine], evaluating: bool) -> SourceLine | None:
    """The line in the innermost loop around which gradients can be turned off, if no backward pass follows.

    Unless the model is `evaluating`, its results may be gathered for one after the loop, or in a caller.
    """
    found = None
    for line in reversed(lines):
        loop = _loop_around(line)
        region = loop if loop and evaluating else line.scope
        if not line.path or _differentiates(source, _calls_from(line, region)):
            return None
        if not found and (loop or not line.function):
            found = line
            if evaluating:
                break
    return found


def trains_by_turns(source: Source, lines: Sequence[SourceLine]) -> bool:
    """Whether its loop has backward passes only under a condition, as one that also evaluates does."""
    for line in reversed(lines):
        if loop := _loop_around(line):
            calls = [each for each in _calls_from(line, loop) if _differentiates(source, [each])]
            around = (set(line.file.above(call)).difference(line.path) for call in calls)
            return bool(calls) and all(any(isinstance(each, ast.If) for each in own) for own in around)
    return False


def forward_passes(source: Source, lines: Sequence[SourceLine]) -> int | None:
    """How many share a backward pass, as the views of a contrastive loss do. None if a loop makes them."""
    passes = 1
    for line in takewhile(lambda line: line.path, reversed(lines)):
        loop = _loop_around(line)
        gathers = any(isinstance(each, ast.comprehension) for each in walk(line.code))
        if gathers or (loop and not _differentiates(source, own_nodes(loop))):
            return None
        later = _calls_from(line, loop or line.scope)
        own = [each for each in later if each.lineno <= line.number]
        others = list(takewhile(lambda call: not _differentiates(source, [call]), later[len(own) :]))
        names = list(_models_among(line, own + others))
        passes *= max(map(names.count, _models_among(line, own)), default=1)
        if _differentiates(source, later):
            break
    return passes


def _loop_around(line: SourceLine) -> LoopNode | None:
    own = line.path[line.path.index(line.function) + 1 :] if line.function else line.path
    return next((each for each in reversed(own) if isinstance(each, LoopNode)), None)


def _calls_from(line: SourceLine, region: ast.AST) -> list[ast.Call]:
    """From its statement on, in order."""
    first = line.path[-1].lineno if line.path else 0
    calls = (each for each in own_nodes(region) if isinstance(each, ast.Call) and each.lineno >= first)
    return sorted(calls, key=lambda call: call.lineno)


def _models_among(line: SourceLine, calls: Iterable[ast.Call]) -> Iterator[str]:
    """What may be one: a variable of the script's, or an attribute of `self`."""
    for call in calls:
        match call.func:
            case ast.Name(id=name) | ast.Attribute(ast.Name(id="self"), name) if call.args or call.keywords:
                if not line.file.imported(call.func):
                    yield name


def _differentiates(source: Source, nodes: Iterable[ast.AST]) -> bool:
    """Themselves, or through the user's functions. An optimizer's step may call a closure that does."""
    functions = [
        node for file in source.files.values() for node in file.parents if isinstance(node, FunctionNode)
    ]
    names = list({called(node) for node in nodes if isinstance(node, ast.Call)})
    for name in names:
        inner = {called(call) for each in functions if each.name == name for call in calls_in(each)}
        names += inner.difference(names)
    return bool({*DIFFERENTIATING, "step"}.intersection(names))
