"""What in a program depends on the order of a tensor's elements: views, and the drawing of weights."""

import ast
from collections.abc import Iterator

from truestep.analysis.code.frames import frame_of
from truestep.analysis.code.temporaries import block_of, readers
from truestep.source import Source, SourceFile, SourceLine, called, calls_in, last_name, walk
from truestep.trace.timeline import Frame

_LIBRARIES = ("torch.", "numpy.")
_DRAWING = ("normal_", "uniform_", "orthogonal_")  # the ends of initialisers' names


def shape_views(line: SourceLine) -> list[ast.Call]:
    """A line's calls of `view` and `view_as`, outermost first, but for those that plainly give a type."""
    return [
        call
        for call in calls_in(line.code)
        if isinstance(call.func, ast.Attribute) and call.func.attr in ("view", "view_as") and call.args
        if not _is_type(line.file, call.args[0])
    ]


def _is_type(file: SourceFile, node: ast.expr) -> bool:
    is_text = isinstance(node, ast.Constant) and isinstance(node.value, str)
    return is_text or getattr(node, "attr", "") == "dtype" or file.imported(node).startswith(_LIBRARIES)


def is_written_to(file: SourceFile, view: ast.AST) -> bool:
    """As in `x.view(-1)[0] = 1` and `x.view(-1).add_(1)`, or the same through a variable."""
    return any(_is_write(file, each) for each in _aliases(file, view))


def _aliases(file: SourceFile, view: ast.AST) -> list[ast.AST]:
    found = [view]
    for node in found:
        match parent := file.parents[node]:
            case ast.Subscript(value) | ast.Attribute(value, "data" | "T") if value is node:
                found.append(parent)
            case ast.Assign([ast.Name() as target], value) if value is node:
                found += [each for each in readers(file, target) if each not in found]
    return found


def _is_write(file: SourceFile, node: ast.AST) -> bool:
    match parent := file.parents[node]:
        case ast.Attribute(_, name):
            return name.endswith("_")
        case ast.Call(_, [first, *_]) if first is node:
            return called(parent).endswith("_")
        case ast.keyword("out"):
            return True
    return isinstance(getattr(node, "ctx", None), ast.Store)


def flattening_lines(source: Source, anywhere: bool) -> Iterator[Frame]:
    """Those with a `view` that is given sizes: in the methods that run a model, or `anywhere`."""
    for line in source.mentions(".view("):
        is_method = any(isinstance(node, ast.ClassDef) for node in line.path)
        if (anywhere or is_method) and not (line.function and line.function.name == "__init__"):
            calls = (each for each in shape_views(line) if called(each) == "view")
            if any(call.args[1:] or not isinstance(call.args[0], ast.Name) for call in calls):
                yield frame_of(line)


def last_initialising(source: Source, line: SourceLine, model: ast.expr) -> SourceLine | None:
    """The last statement that draws a model's weights, between the line that made it and its training."""
    found, name = None, ast.unparse(model)
    for node in reversed(line.path):
        for later in _following(line.file, node):
            uses = any(ast.unparse(each) == name for each in walk(later) if last_name(each))
            if uses and not isinstance(later, ast.FunctionDef | ast.ClassDef):
                if _reaches(source, line.file, later, ("backward",)):
                    return found
                found = line.file.at(later.lineno) if _reaches(source, line.file, later, _DRAWING) else found
        if found or line.file.parents.get(node) is line.function:
            break
    return found


def _following(file: SourceFile, node: ast.stmt) -> list[ast.stmt]:
    block = block_of(file, node)
    return block[block.index(node) + 1 :]


def _reaches(source: Source, file: SourceFile, node: ast.AST, endings: tuple[str, ...]) -> bool:
    """Whether it makes such a call, or names one of the user's functions that does."""
    named = (other for each in walk(node) if last_name(each) for _, other in source.namesakes(file, each))
    bodies = [node, *(each for each in named if isinstance(each, ast.FunctionDef))]
    return any(called(call).endswith(endings) for body in bodies for call in calls_in(body))
