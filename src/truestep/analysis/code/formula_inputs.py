"""All that some statements read, where they only calculate with torch."""

import ast
from collections.abc import Iterator, Sequence
from itertools import islice

from truestep.analysis.code.changes import changes_in, holders
from truestep.source import Source, SourceFile, called, calls_in, last_name, names_in, walk

_LIBRARIES = ("torch", "math.", "numpy.pi")
_BUILT_IN = {"int", "float", "len", "min", "max", "abs", "range"}
_DRAWING = (
    "rand",
    "drop",
    "bernoulli",
    "normal_",
    "multinomial",
    "uniform",
    "sampl",
    "poisson",
    "exponential",
)
_VIEWS = ("T", "mT", "real", "imag")
_UNTRACKED = ("data", "numpy")  # torch does not count the changes that are made through these
_STATISTICS = ("running_mean", "running_var")  # nor those that batch norm makes
_SHARING = ("from_numpy", "as_tensor", "asarray", "frombuffer", "Tensor")  # the ends of their names
# With these, not all that is named is read, or exists.
_CHOOSING = (ast.IfExp, ast.BoolOp, ast.comprehension, ast.Lambda, ast.NamedExpr, ast.Yield, ast.Await)


def only_calculates(file: SourceFile, statement: ast.stmt) -> bool:
    stored = (each for each in walk(statement) if isinstance(getattr(each, "ctx", None), ast.Store))
    match statement:
        case ast.Expr(ast.Call() as call):
            has_result = called(call).endswith("_")  # in place
        case _:
            has_result = isinstance(statement, ast.Assign | ast.AugAssign | ast.Return)
    return (
        has_result
        and not any(isinstance(each, ast.Attribute) for each in stored)
        and not any(isinstance(e, _CHOOSING) or last_name(e) == "training" for e in walk(statement))
        and all(_is_exact(file, each) for each in calls_in(statement))
    )


def _is_exact(file: SourceFile, call: ast.Call) -> bool:
    name, is_method = file.imported(call.func), isinstance(call.func, ast.Attribute)
    is_known = name.startswith(_LIBRARIES) or name in _BUILT_IN or (is_method and not name)
    return (
        is_known
        and name not in ("torch.normal", "torch.load")
        and not any(word in called(call) for word in _DRAWING)
    )


def inputs_of(source: Source, file: SourceFile, statements: Sequence[ast.stmt]) -> list[ast.expr] | None:
    """What they read and have not made. None if that may change in a way that torch does not count."""
    found, own = dict[str, ast.expr](), set[str]()
    for statement in statements:
        found |= {ast.unparse(e): e for e in _leaves(file, statement) if not names_in(e) & own}
        own |= names_in(statement, ast.Store)
    named = {last_name(at.parents[e]) for each in found.values() for at, e in source.namesakes(file, each)}
    is_untracked = named & {*_UNTRACKED} or any(last_name(each) in _STATISTICS for each in found.values())
    return None if is_untracked or _writes_unseen(source) else list(found.values())


def _writes_unseen(source: Source) -> bool:
    """To any tensor at all: through the `.data` of a variable, or to an array whose memory a tensor has."""
    shared = {
        node
        for file, call in source.calls()
        if call.args and file.imported(call.func).startswith("torch.") and called(call).endswith(_SHARING)
        for holder in islice(holders(call.args[0]), 1)
        for _, node in source.namesakes(file, holder)
    }
    for file, changed in changes_in(source):
        is_in_place = isinstance(file.parents.get(changed), ast.AugAssign)
        for node in holders(changed):
            match node:
                case ast.Attribute(ast.Name() | ast.Subscript() as owner, "data") if (
                    last_name(owner) != "self"
                ):
                    return True
                case ast.Name(_, use) | ast.Attribute(_, _, use) if node in shared:
                    if is_in_place or isinstance(use, ast.Load):
                        return True
    return False


def _leaves(file: SourceFile, node: ast.AST) -> Iterator[ast.expr]:
    match node:
        case ast.Call(ast.Attribute(ast.Name(), "size"), [] | [ast.Constant()]) | ast.Call(
            ast.Name("len"), [ast.Name()]
        ):
            yield node
        case ast.Attribute(owner, name) if name in _VIEWS or getattr(file.parents[node], "func", 0) is node:
            yield from _leaves(file, owner)
        case ast.Name() | ast.Attribute() if _is_a_path(node):
            is_read = isinstance(node.ctx, ast.Load) or isinstance(file.parents[node], ast.AugAssign)
            name = file.imported(node)
            if is_read and not (name.startswith(_LIBRARIES) or name in _BUILT_IN or name == "math"):
                yield node
        case _:
            yield from (leaf for each in ast.iter_child_nodes(node) for leaf in _leaves(file, each))


def _is_a_path(node: ast.expr) -> bool:
    return _is_a_path(node.value) if isinstance(node, ast.Attribute) else isinstance(node, ast.Name)
