"""Whether a dataset's samples follow from their index alone, as a cache and workers need them to."""

import ast
import builtins

from truestep.findings.detail.names import Function, bound_by, imported, own_nodes
from truestep.findings.detail.statements import called, tree_of
from truestep.findings.input.fetching import Fetching

# Methods of tensors, arrays, pictures, strings and dictionaries that leave them as they are.
_READS = {
    *("float", "long", "to", "astype", "clone", "copy", "contiguous", "numpy", "item", "tolist", "convert"),
    *("view", "reshape", "permute", "transpose", "squeeze", "unsqueeze", "flatten", "flip", "roll", "crop"),
    *("mean", "std", "sum", "min", "max", "add", "sub", "mul", "div", "clamp", "abs", "log", "sqrt"),
    *("items", "keys", "values", "split", "strip", "lower", "format"),
}
_WRITES = {"append", "extend", "insert", "pop", "remove", "clear", "update", "sort", "reverse", "fill"}

COPIES = " Each worker has its own copy of the dataset, which matters if that keeps state or an open file."

# They keep no state but that of the global generators, which workers seed and Loader watches.
_STATELESS = ("torch.", "torchvision.", "numpy.", "PIL.", "cv2.", "math.", "json.", "os.path.", "random.")


def dataset_class(fetching: Fetching) -> tuple[str, ast.ClassDef] | None:
    """The user's own, with its file."""
    found = [
        (file, node)
        for file in fetching.evidence.sources
        for node in ast.walk(tree_of(fetching.evidence, file))
        if isinstance(node, ast.ClassDef) and node.name == fetching.feed.dataset
    ]
    return found[0] if len(found) == 1 else None


def is_steady(fetching: Fetching) -> bool:
    """False wherever the source leaves room for doubt."""
    facts, found = fetching.facts, dataset_class(fetching)
    attributes = {"transform", "target_transform", "tensors", *facts.tensors, *facts.arrays, *facts.batched}
    if found is None:
        plain = facts.source_is_fast or bool(facts.transforms) or fetching.feed.dataset in ("list", "tuple")
        return plain and not (facts.iterable or fetching.all_lines() or is_changed(fetching, attributes))
    file, dataset = found
    methods = [node for node in dataset.body if isinstance(node, Function) and node.name != "__init__"]
    nodes = [node for method in methods for node in ast.walk(method)]
    local = {name for node in nodes if (name := bound_by(node))}
    attributes |= {node.attr for node in nodes if isinstance(node, ast.Attribute) and _root(node) == "self"}
    outer = {node.id for node in nodes if isinstance(node, ast.Name)} - local
    if facts.iterable or is_changed(fetching, attributes, outer):
        return False
    # A transform of the user's, or a helper, may do anything.
    if any(line.spot.function not in methods for line in fetching.all_lines()):
        return False
    callees = {*facts.batched, *facts.unset, *(method.name for method in methods)}
    callees |= {"transform"} if facts.transforms else set()
    for node in nodes:
        if isinstance(node, ast.Global | ast.Nonlocal):
            return False
        if isinstance(node, ast.Call):
            if name := imported(fetching.evidence, file, node.func):
                builtin = hasattr(builtins, name) and name not in ("next", "input", "setattr")
                safe = builtin or name.startswith(_STATELESS) or name == "time.sleep"
            else:
                own = ast.unparse(node.func) == f"self.{called(node)}"
                safe = isinstance(node.func, ast.Attribute) and called(node) in (callees if own else _READS)
            if not safe:
                return False
    return True


def is_changed(fetching: Fetching, attributes: set[str], variables: set[str] | None = None) -> bool:
    """Whether a loop, or a method other than `__init__`, assigns to one of these or changes it in place."""
    for file in fetching.evidence.sources:
        for scope in ast.walk(tree_of(fetching.evidence, file)):
            method = isinstance(scope, Function) and scope.name != "__init__"
            if not (method or isinstance(scope, ast.For | ast.While)):
                continue
            for node in filter(None, map(_changed_by, own_nodes(scope))):
                while isinstance(node, ast.Subscript):
                    node = node.value
                if getattr(node, "attr", "") in attributes:
                    return True
                if not method and getattr(node, "id", "") in (variables or ()):
                    return True
    return False


def _changed_by(node: ast.AST) -> ast.AST | None:
    match node:
        case ast.Call(args=[shuffled]) if called(node) == "shuffle":
            return shuffled
        case ast.Call(ast.Attribute(owner, name)) if name in _WRITES or name.endswith("_") != name.endswith(
            "__"
        ):
            return owner
    return node if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del) else None


def _root(node: ast.expr) -> str:
    """The variable at the start of `a.b[0].c`. Empty where that is a call's result or a literal."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""
