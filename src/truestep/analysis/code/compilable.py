"""What a program's source shows of whether `torch.compile` can take a function whole."""

import ast
from itertools import takewhile

from truestep.analysis.code.models import is_module
from truestep.source import FunctionNode, Source, SourceFile, SourceLine, called, calls_in, walk
from truestep.trace.timeline import Frame

# These take values out of the graph or act on the world, so the compiler would have to stop at them.
_BREAKING = ("item", "tolist", "numpy", "backward", "step", "zero_grad", "print", "nonzero", "unique")
_HARMLESS = ("torch.no_grad", "torch.inference_mode")


def whole_function(line: SourceLine) -> Frame | None:
    """The heading of the function that holds a line, if it is defined once and only computes."""
    function = line.function
    if not isinstance(function, ast.FunctionDef) or function.name.startswith("__"):
        return None
    decorators = (each.func if isinstance(each, ast.Call) else each for each in function.decorator_list)
    is_plain = all(line.file.imported(each) in _HARMLESS for each in decorators)
    is_inner = any(isinstance(node, FunctionNode | ast.For | ast.While) for node in line.file.above(function))
    yields = any(isinstance(node, ast.Yield | ast.YieldFrom) for node in walk(function))
    breaks = any(called(call) in _BREAKING for call in calls_in(function))
    heading = Frame(line.file.name, function.lineno, function.name)
    return heading if is_plain and not (is_inner or yields or breaks) else None


def may_keep_tensors(source: Source) -> bool:
    """Whether it collects anything but copies and numbers. A CUDA graph overwrites what it gave before."""
    return any(
        (called(call) in ("append", "extend") and not all(map(_is_copy, call.args)))
        or (is_module(source, file, call.func) and _is_gathered(file, call))
        for file, call in source.calls()
        if not ((function := file.at(call.lineno).function) and function.name == "__init__")
    )


def _is_gathered(file: SourceFile, call: ast.Call) -> bool:
    """As in `[model(x) for x in batches]` and `results[name] = model(x)`."""
    for node in takewhile(lambda each: not _is_copy(each), file.above(call)):
        match node:
            case ast.ListComp() | ast.DictComp() | ast.GeneratorExp() | ast.Assign([ast.Subscript()]):
                return True
    return False


def _is_copy(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and called(node) in ("item", "tolist", "numpy", "cpu", "clone")
