"""The syntax tree of a function, if the source on disk is what is really running."""

import __future__

import ast
import linecache
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

from truestep.loader.tracing.graph import Stop
from truestep.loader.tracing.idioms import without_mode_tests

Definition = ast.FunctionDef | ast.Lambda


def definition_of(function: FunctionType) -> Definition:
    code = function.__code__
    source = "".join(linecache.getlines(code.co_filename, function.__globals__))
    found = _find(code, source)
    if found is None:
        raise Stop(f"the source of {function.__name__} is missing, or has changed since it was loaded")
    return found


def body_of(definition: Definition) -> list[ast.stmt]:
    if isinstance(definition, ast.Lambda):
        return [ast.copy_location(ast.Return(definition.body), definition)]
    return without_mode_tests(definition.body)


def compile_rest(
    function: FunctionType, statements: list[ast.stmt], bound: Sequence[str]
) -> Callable[..., Any]:
    """A function that runs the last statements of another, given the variables named in `bound`."""
    code = function.__code__
    unbound = [name for name in (*code.co_varnames, *code.co_cellvars) if name not in bound]
    # A variable that has no value yet must still hide a global of its name.
    module = ast.parse(
        f"def rest({', '.join(bound)}):\n" + "".join(f" {name}: object\n" for name in unbound) + " pass"
    )
    definition: Any = module.body[0]
    definition.body += statements
    (compiled,) = (
        each for each in compile(module, code.co_filename, "exec").co_consts if isinstance(each, CodeType)
    )
    return FunctionType(compiled.replace(co_name=code.co_name), function.__globals__)


@lru_cache(maxsize=256)
def _find(code: CodeType, source: str) -> Definition | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python gave these when it loaded the file
            return next(_matches(code, ast.parse(source)), None)
    except (SyntaxError, ValueError):
        return None


def _matches(code: CodeType, module: ast.Module) -> Iterator[Definition]:
    for statement in module.body:
        candidates = [
            node
            for node in ast.walk(statement)
            if isinstance(node, ast.FunctionDef | ast.Lambda) and _first_line(node) == code.co_firstlineno
        ]
        if len(candidates) > 1:  # lambdas on one line: tell them apart by compiling each alone
            imports = [each for each in module.body if isinstance(each, ast.Import | ast.ImportFrom)]
            alone = (
                (node, ast.Module([*before, ast.copy_location(ast.Expr(node), node)], []))
                for before in (imports, [])  # a call of what was imported is compiled differently
                for node in candidates
                if isinstance(node, ast.Lambda)
            )
            yield from (node for node, tree in alone if _holds(tree, code, outermost=True))
        # A notebook compiles a statement at a time, which gives slightly different code.
        elif candidates and (_holds(module, code) or _holds(ast.Module([statement], []), code)):
            yield candidates[0]


def _first_line(node: Definition) -> int:
    return min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))


def _holds(module: ast.Module, code: CodeType, *, outermost: bool = False) -> bool:
    flags = code.co_flags & __future__.annotations.compiler_flag
    queue, wanted = (
        _inner(compile(module, code.co_filename, "exec", flags, dont_inherit=True)),
        _essence(code),
    )
    while queue:
        found = queue.pop()
        if found.co_firstlineno == code.co_firstlineno and _essence(found) == wanted:
            return True
        queue += [] if outermost else _inner(found)
    return False


def _inner(code: CodeType) -> list[CodeType]:
    return [each for each in code.co_consts if isinstance(each, CodeType)]


def _essence(code: CodeType) -> Any:
    constants = [
        _essence(each) if isinstance(each, CodeType) else (type(each), each) for each in code.co_consts
    ]
    return code.co_code, code.co_names, code.co_varnames, code.co_freevars, constants
