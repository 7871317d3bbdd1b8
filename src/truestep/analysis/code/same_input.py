"""Whether a layer is given the same thing in every call, in evaluation and wherever else it runs."""

import ast
from collections.abc import Iterator

from truestep.analysis.code.reach import Found, call_made, ends_of, reads_of
from truestep.source import FunctionNode, LoopNode, Source, SourceFile, SourceLine, argument, walk

_OF_MODULES = {
    "parameters",
    "named_parameters",
    "state_dict",
    "load_state_dict",
    "zero_grad",
    "train",
    "eval",
}
_MOVES = ("to", "cuda", "cpu")


def is_always_given_the_same(source: Source, model: SourceLine, layer: Found, first: int = 1) -> bool:
    """From its `first` argument on. `model` makes the one module whose `forward` calls `layer`."""
    calls = [(at, call_made(at, use)) for at, use in reads_of(source, *layer)]
    tracer = _Tracer(source, model)
    given = [
        [tracer.origin(at, each) for each in (*call.args[first:], *(k.value for k in call.keywords))]
        if call
        else []
        for at, call in calls
    ]
    return bool(given) and all(each and all(each) and each == given[0] for each in given)


def _file_of(source: Source, node: ast.AST) -> Found:
    return next(file for file in source.files.values() if node in file.parents), node


class _Tracer:
    def __init__(self, source: Source, model: SourceLine) -> None:
        self._source, self._model, self._seen = source, model, set[ast.AST]()

    def origin(self, file: SourceFile, node: ast.expr | None) -> str | None:
        """A name for the one thing that it can be."""
        match node:
            case ast.Attribute(owner, name):
                stores = (e for _, e in self._source.namesakes(file, node) if _is_stored(e))
                found = None if any(stores) else self.origin(file, owner)
                return found and f"{found}.{name}"
            case ast.Constant(value):
                return repr(value)
            case ast.Name():
                return self._of_variable(file, node)
        return None

    def _of_variable(self, file: SourceFile, node: ast.Name) -> str | None:
        named = file.variables.get(file.variable(node), [])
        match [each for each in named if _is_stored(each) or isinstance(each, ast.arg)]:
            case [ast.arg() as parameter] if parameter not in self._seen:
                self._seen.add(parameter)
                found = {self.origin(*each) for each in self._given(file, parameter)}
                self._seen.remove(parameter)
                return found.pop() if len(found) == 1 else None
            case [ast.Name() as only] if file.at(only.lineno).scope is not self._model.scope:
                return self.origin(file, _assigned(file, only))
            case [_, *_] as stores if all(self._comes_first(file, each) for each in stores):
                return f"{file.name}:{node.id}"
        return None

    def _comes_first(self, file: SourceFile, store: ast.AST) -> bool:
        """Whether it runs once, beside the making of the model, and before anything can call that."""
        line = file.at(getattr(store, "lineno", 0))
        if line.scope is not self._model.scope or any(isinstance(each, LoopNode) for each in line.path):
            return False
        before = (n for n in walk(line.scope) if isinstance(n, ast.Call) and self._model.number < n.lineno)
        return not any(self._may_run(file, each) for each in before if each.lineno < line.number)

    def _may_run(self, file: SourceFile, call: ast.Call) -> bool:
        return isinstance(call.func, ast.Name) and not file.imported(call.func)

    def _given(self, file: SourceFile, parameter: ast.arg) -> Iterator[tuple[SourceFile, ast.expr | None]]:
        function = next(each for each in file.above(parameter) if isinstance(each, FunctionNode | ast.Lambda))
        names = [each.arg for each in function.args.args]
        is_method = isinstance(file.parents[function], ast.ClassDef)
        if isinstance(function, ast.Lambda) or parameter.arg not in names[is_method:]:
            yield file, None
            return
        uses = reads_of(self._source, file, function)
        uses += self._uses_of_model() if is_method and function.name == "forward" else ()
        for at, use in uses:
            call = call_made(at, use)
            is_plain = call and not any(isinstance(each, ast.Starred) for each in call.args)
            position = names.index(parameter.arg) - is_method
            yield at, argument(call, position, parameter.arg) if call and is_plain else None

    def _uses_of_model(self) -> Iterator[Found]:
        """All but those that only move it, set its mode or ask for its weights."""
        file, made = self._model.file, getattr(self._model.statement, "value", None)
        for end in ends_of(self._source, (file, made), set(), loosely=False) if made else ():
            at, _ = _file_of(self._source, end)
            if getattr(at.parents[end], "attr", "") not in _OF_MODULES and not _is_moved_in_place(at, end):
                yield at, end


def _is_moved_in_place(file: SourceFile, model: ast.AST) -> bool:
    match [*file.above(model)][:3]:
        case [ast.Attribute(_, name), ast.Call(), ast.Expr()]:
            return name in _MOVES
        case [ast.Attribute(_, name), ast.Call(), ast.Assign([target])]:
            return name in _MOVES and ast.unparse(target) == ast.unparse(model)
    return False


def _is_stored(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Store)


def _assigned(file: SourceFile, target: ast.Name) -> ast.expr | None:
    match file.parents[target], file.parents.get(file.parents[target]):
        case ast.Assign(_, value), _:
            return value
        case ast.Tuple(targets), ast.Assign(_, ast.Tuple(values)) if len(targets) == len(values):
            return values[targets.index(target)]
    return None
