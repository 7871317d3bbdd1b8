"""The expressions that created a program's models and optimizers, and what it does with them elsewhere."""

import ast
from collections.abc import Iterable
from typing import NamedTuple

from truestep.source import Source, SourceFile, SourceLine, called, calls_in, items_of, last_name

# A module's methods that give the module itself, and some that little else has.
_CHAINED = ("to", "cuda", "cpu", "float", "half", "bfloat16", "train", "eval", "requires_grad_", "apply")
_OF_MODULES = ("parameters", "named_parameters", "modules", "named_modules", "eval")
_OF_OPTIMIZERS = ("zero_grad", "param_groups")


class Creation(NamedTuple):
    line: SourceLine
    value: ast.expr  # the model, with any methods that are called on it at once
    target: ast.expr | None  # the variable or attribute that is given it


def creations_of(source: Source, line: SourceLine, kind: str, count: int) -> list[Creation]:
    """`line` created so many models of this class. Empty unless it shows which expressions those are."""
    if not isinstance(statement := line.code, ast.stmt):
        return []
    targets = _targets(statement)
    calls = [call for call in calls_in(statement) if called(call) == kind]
    # A factory may give anything that holds the model, so its result must be used as a module.
    values = [_chain(line.file, call) for call in calls] or [
        value
        for value, target in targets.items()
        if isinstance(value, ast.Call) and len(targets) == 1 and is_module(source, line.file, target)
    ]
    return [Creation(line, value, targets.get(value)) for value in values] if len(values) <= count else []


def _targets(statement: ast.stmt) -> dict[ast.expr, ast.expr]:
    """By the value that each is given."""
    match statement:
        case ast.Assign([target, *_], value) | ast.AnnAssign(target, _, ast.expr() as value):
            values, targets = items_of(value), items_of(target)
            pairs = zip(values, targets, strict=True) if len(values) == len(targets) else ()
            return {value: target for value, target in pairs if last_name(target)}
    return {}


def _chain(file: SourceFile, node: ast.expr) -> ast.expr:
    method = file.parents[node]
    call = file.parents.get(method)
    chained = isinstance(call, ast.Call) and call.func is method and called(call) in _CHAINED
    return _chain(file, call) if chained and isinstance(call, ast.Call) else node


def is_module(source: Source, file: SourceFile, variable: ast.AST) -> bool:
    """Whether the program uses a variable or an attribute as only a module can be used."""
    uses = (at.parents[node] for at, node in source.namesakes(file, variable)) if last_name(variable) else ()
    return any(isinstance(use, ast.Attribute) and use.attr in _OF_MODULES for use in uses)


def may_load_optimizer(source: Source) -> bool:
    """Whether it loads a state into anything but a module."""
    return any(
        call.func.attr == "load_state_dict" and not is_module(source, file, call.func.value)
        for file, call in source.calls()
        if isinstance(call.func, ast.Attribute)
    )


def first_used(source: Source, parts: Iterable[str]) -> str | None:
    """The first of these modules, functions or options of libraries that the program uses anywhere."""
    used = {
        part
        for file in source.files.values()
        for node in file.parents
        for part in _full_name(file, node).split(".")
    }
    return next((part for part in parts if part in used), None)


def exporter(source: Source) -> str | None:
    """What it uses to trace or script a model. That takes no compiled code, and no result that is kept."""
    return first_used(source, ("onnx", "jit", "to_onnx", "to_torchscript", "symbolic_trace")) or (
        "torch.export" if source.ever_calls("torch.export.export") else None
    )


def compiling_obstacle(source: Source) -> str | None:
    return first_used(source, ("create_graph", "DataParallel")) or exporter(source)


def _full_name(file: SourceFile, node: ast.AST) -> str:
    if isinstance(node, ast.keyword):
        return node.arg or ""
    return f"{file.imported(node)}.{last_name(node)}" if isinstance(node, ast.Name | ast.Attribute) else ""


def optimizer_calls(line: SourceLine, kind: str) -> list[ast.Call]:
    """A line's calls of torch's optimizer of this class, under whatever name it was imported."""
    named = ((call, line.file.imported(call.func)) for call in calls_in(line.code))
    return [call for call, name in named if name.startswith("torch.optim.") and name.endswith(f".{kind}")]


def optimizer_target(line: SourceLine) -> str:
    """The variable or attribute that a line gives the result of its one call that may make an optimizer."""
    match list(_targets(line.code).items()) if isinstance(line.code, ast.stmt) else []:
        case [(ast.Call() as call, target)]:
            # Around one of torch's, a call may give a scheduler or anything else.
            inner = (line.file.imported(each.func) for each in calls_in(call) if each is not call)
            is_own = line.file.imported(call.func).startswith("torch.optim.")
            uses = (line.file.parents[node] for node in line.file.variables[line.file.variable(target)])
            is_used = any(isinstance(use, ast.Attribute) and use.attr in _OF_OPTIMIZERS for use in uses)
            if (is_own or is_used) and not any(name.startswith("torch.optim.") for name in inner):
                return ast.unparse(target)
    return ""


def catches_errors(line: SourceLine) -> bool:
    """Whether a `try` around the line would catch a `ValueError`."""
    handlers = (each for node in line.path if isinstance(node, ast.Try) for each in node.handlers)
    caught = (last_name(kind) for each in handlers for kind in items_of(each.type or ast.Name("Exception")))
    return not {"ValueError", "Exception", "BaseException"}.isdisjoint(caught)
