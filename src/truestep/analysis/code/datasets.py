"""What a dataset's code does: whether it keeps state, which a cache or a worker would break, or draws."""

import ast
import builtins
import re
from collections import Counter
from collections.abc import Collection

from truestep.analysis.code.changes import may_change
from truestep.analysis.views.fetching import DatasetLine, Fetching
from truestep.analysis.views.statements import Statement
from truestep.source import (
    FunctionNode,
    SourceFile,
    SourceLine,
    bound_by,
    called,
    calls_in,
    names_in,
)

# Methods of tensors, arrays, pictures, strings and dictionaries that leave them as they are.
_READS = {
    *("float", "long", "to", "astype", "clone", "copy", "contiguous", "numpy", "item", "tolist", "convert"),
    *("view", "reshape", "permute", "transpose", "squeeze", "unsqueeze", "flatten", "flip", "roll", "crop"),
    *("mean", "std", "sum", "min", "max", "add", "sub", "mul", "div", "clamp", "abs", "log", "sqrt"),
    *("items", "keys", "values", "split", "strip", "lower", "format"),
}

# They keep no state but that of the global generators, which workers seed and Loader watches.
_STATELESS = ("torch.", "torchvision.", "numpy.", "PIL.", "cv2.", "math.", "json.", "os.path.", "random.")
_RANDOM = re.compile(
    r"rand|uniform|normal\b|normal_|gauss\b|choice|shuffle|permutation|bernoulli|rng|aug", re.I
)
# Operators, and functions of libraries, that work on a sample as a transform does.
_TRANSFORMING = re.compile(
    r"interpolate|upsample|(^|_)pad|flip|rot(ate|90)|resize|crop|normalize|affine|grid_sample|^roll|blur|"
    r"^randn|^mean$|^std"
)


def dataset_class(fetching: Fetching) -> tuple[SourceFile, ast.ClassDef] | None:
    """The user's own, with its file."""
    found = [
        (file, node)
        for file in fetching.loop.source.files.values()
        for node in ast.walk(file.tree)
        if isinstance(node, ast.ClassDef) and node.name == fetching.loader.dataset
    ]
    return found[0] if len(found) == 1 else None


def transforms(statement: Statement) -> bool:
    """By the operators that it ran. A worker's are not recorded, so also by the libraries' names it calls."""
    line = statement.line
    own = {node.name for node in ast.walk(line.file.tree) if isinstance(node, FunctionNode)}
    methods = (call for call in calls_in(line.code) if ast.unparse(call.func) != f"self.{called(call)}")
    names = statement.ran | {called(call) for call in methods} - own
    is_transform = any(entry.startswith("torchvision.transforms") for entry in statement.entries)
    return is_transform or any(map(_TRANSFORMING.search, names))


def gives_same_result(line: DatasetLine, fetching: Fetching) -> bool:
    """Whether its work is operators that every sample repeats, on tensors that nothing changes."""
    flow, code = fetching.loop.flow, line.statement.line
    if not (flow and ignores_index(code) and is_steady(fetching)) or draws(code.code):
        return False
    own = [each for each in flow.actions if each.in_fetch and each.site.stack in line.statement.stacks]
    runs, members = Counter((each.name, each.op.inputs) for each in own), set(own)
    # What NumPy or Python does on the line leaves no record.
    is_torch = all(name.startswith("torch.") for name in code.library_calls if name)
    if not own or not is_torch or min(runs.values()) < max(fetching.size, 2):
        return False
    read = (content for each in own for content in each.reads if content.source not in members)
    changed = (each.content for action in flow.actions if action not in members for each in action.changes)
    return (
        all(not content.source and (content.bytes or not content.ended) for content in read)
        and not any(content.from_outside for each in own for content in each.gives)
        and not any(content.source in members for content in changed)
    )


def may_draw(method: ast.AST | None, fetching: Fetching) -> bool:
    """Whether samples may be random, other than by a transform that Loader knows."""
    log = fetching.log
    if log and log.drew and not fetching.facts.transforms:
        return True
    return draws(method) and not _is_seen_not_to_draw(fetching)


def gives_same_batches(fetching: Fetching) -> bool:
    """Whether each row of a batch follows from its index alone, and no random number."""
    facts, log = fetching.facts, fetching.log
    if not (facts.default_collate and is_steady(fetching)) or facts.per_sample_transforms:
        return False
    methods = found[1].body if (found := dataset_class(fetching)) else []
    if any(draws(each) for each in methods if getattr(each, "name", "") != "__init__"):
        return False
    return not log.drew if log else not (found or facts.transforms)


def _is_seen_not_to_draw(fetching: Fetching) -> bool:
    """No global generator moved, and the dataset calls nothing that could hold one of its own."""
    log, found = fetching.log, dataset_class(fetching)
    if not (log and found) or log.drew or not is_steady(fetching):
        return False
    return not any(_RANDOM.search(found[0].imported(call.func)) for call in calls_in(found[1]))


def draws(node: ast.AST | None) -> bool:
    """Whether code seems to draw random numbers."""
    return any(_RANDOM.search(ast.unparse(call.func)) for call in calls_in(node))


def is_random(line: DatasetLine, fetching: Fetching) -> bool:
    """Loader takes the dataset's `transform` out of what it caches, but nothing else."""
    loose = [p for p in line.pieces if p.kind == "transform" and p.name not in fetching.facts.transforms]
    if any(piece.name.startswith(("Random", "ColorJitter")) for piece in loose):
        return True
    in_transform = all(piece.kind == "transform" for piece in line.pieces) and not loose
    code = line.statement.line
    return (
        not in_transform and (draws(code.code) or draws(code.function)) and not _is_seen_not_to_draw(fetching)
    )


def ignores_index(line: SourceLine) -> bool:
    """Whether a statement of `__getitem__` uses none of that method's variables."""
    if not (line.function and line.function.name == "__getitem__" and isinstance(line.code, ast.Assign)):
        return False
    variables = {bound_by(node) for node in ast.walk(line.function)} - {"self"}
    return line.code in line.function.body and variables.isdisjoint(names_in(line.code.value))


def is_steady(fetching: Fetching) -> bool:
    """Whether a sample follows from its index alone. False wherever the source leaves room for doubt."""
    facts, found = fetching.facts, dataset_class(fetching)
    attributes = {"transform", "target_transform", "tensors", *facts.tensors, *facts.arrays, *facts.batched}
    if found is None:
        plain = facts.source_is_fast or bool(facts.transforms) or fetching.loader.dataset in ("list", "tuple")
        return plain and not (facts.iterable or fetching.lines or is_changed(fetching, attributes))
    file, dataset = found
    methods = [node for node in dataset.body if isinstance(node, FunctionNode) and node.name != "__init__"]
    nodes = [node for method in methods for node in ast.walk(method)]
    local = {name for node in nodes if (name := bound_by(node))}
    outer = {node.id for node in nodes if isinstance(node, ast.Name)} - local
    owners = {"self", *(name for name in outer if not file.imported(ast.Name(name)))}
    attributes |= {node.attr for node in nodes if isinstance(node, ast.Attribute) and _root(node) in owners}
    if facts.iterable or is_changed(fetching, attributes, outer):
        return False
    # A transform of the user's, or a helper, may do anything.
    if any(line.statement.line.function not in methods for line in fetching.lines):
        return False
    callees = {*facts.batched, *facts.unset, *(method.name for method in methods)}
    callees |= {"transform"} if facts.transforms else set()
    for node in nodes:
        if isinstance(node, ast.Global | ast.Nonlocal):
            return False
        if isinstance(node, ast.Call):
            if name := file.imported(node.func):
                builtin = hasattr(builtins, name) and name not in ("next", "input", "setattr")
                safe = builtin or name.startswith(_STATELESS) or name == "time.sleep"
            else:
                own = ast.unparse(node.func) == f"self.{called(node)}"
                safe = isinstance(node.func, ast.Attribute) and called(node) in (callees if own else _READS)
            if not safe:
                return False
    return True


def may_be_copied(fetching: Fetching) -> bool:
    """Whether workers, each with a copy of the dataset for as long as it lives, give the same samples."""
    if (reads := fetching.facts.reads) is None or fetching.facts.iterable:
        return is_steady(fetching)
    return is_steady(fetching) or not is_changed(fetching, reads, reads)


def is_changed(fetching: Fetching, attributes: Collection[str], variables: Collection[str] = ()) -> bool:
    """Whether one of these may be assigned to, or changed in place, once the loader has been made."""
    loop = fetching.loop
    since = next(iter(loop.stacks.frames(fetching.loader.made)), loop.frame)
    return may_change(loop.source, since, attributes, variables)


def _root(node: ast.expr) -> str:
    """The variable at the start of `a.b[0].c`. Empty where that is a call's result or a literal."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""
