"""Whether a backward pass follows a model's call, for a step that did not come that far."""

import ast
from collections.abc import Iterable, Sequence

from truestep.analysis.code.gradients import DIFFERENTIATING
from truestep.source import FunctionNode, LoopNode, Source, SourceLine, called, calls_in, own_nodes


def needs_no_graph(source: Source, lines: Sequence[SourceLine], evaluating: bool) -> SourceLine | None:
    """`lines` lead to the call. Gives the one around which gradients can be turned off, if that is clear.

    That is in the innermost loop, or for a model that is `evaluating` the call's own, unless it returns.
    """
    for line in reversed(lines):
        if not line.path:
            return None
        own = line.path[line.path.index(line.function) + 1 :] if line.function else line.path
        loop = next((each for each in reversed(own) if isinstance(each, LoopNode)), None)
        region = loop if loop and evaluating else line.scope
        later = (node for node in own_nodes(region) if getattr(node, "lineno", 0) >= line.path[-1].lineno)
        if _differentiates(source, later):
            return None
        if loop or not line.function:
            return line
    return None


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
