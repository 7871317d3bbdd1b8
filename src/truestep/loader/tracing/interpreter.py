"""Walk a method's statements and expressions, in place of running them."""

import ast
import builtins
import inspect
import operator
import os
from collections.abc import Iterator
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch

from truestep.loader.tracing import idioms, syntax
from truestep.loader.tracing.calls import Calls
from truestep.loader.tracing.graph import Node, Stop
from truestep.loader.tracing.guards import is_value
from truestep.loader.tracing.objects import Objects, OpenFile
from truestep.loader.tracing.recorder import Recorder

_OPERATORS: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv"},
    **{ast.Mod: "mod", ast.Pow: "pow", ast.MatMult: "matmul", ast.LShift: "lshift", ast.RShift: "rshift"},
    **{ast.BitAnd: "and_", ast.BitOr: "or_", ast.BitXor: "xor", ast.USub: "neg", ast.UAdd: "pos"},
    **{
        ast.Invert: "invert",
        ast.Eq: "eq",
        ast.NotEq: "ne",
        ast.Lt: "lt",
        ast.LtE: "le",
        ast.Gt: "gt",
        ast.GtE: "ge",
    },
}
_CONVERSIONS = {ord("s"): str, ord("r"): repr}
_NOT_PLAIN = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_DEEPEST = 12
_UNSET = object()


@dataclass
class Returned:
    value: Any


# These leave blocks as a return does, but only as far as their loop.
_BROKEN, _CONTINUED = Returned(None), Returned(None)


class Interpreter:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.objects = recorder, Objects(recorder, self.inline)
        self.calls = Calls(recorder, self.objects, self.inline)
        self._depth = 0

    def inline(self, function: FunctionType, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """What a Python function returns."""
        if self._depth >= _DEEPEST:
            raise Stop("its calls are nested too deeply to follow")
        recorder, here = self.recorder, (self.recorder.place, self.recorder.position)
        self._depth += 1
        try:
            frame = Frame(self, function, args, kwargs)
            returned = frame.run(frame.body)
        except Stop as stop:
            if "site-packages" in function.__code__.co_filename or function.__module__ in ("random", "copy"):
                recorder.place = here[0]
                raise Stop(f"it calls {function.__qualname__}", raised=stop.raised) from None
            raise
        finally:
            self._depth -= 1
        recorder.place, recorder.position = here
        return returned and returned.value


class Frame:
    """One call of a function."""

    def __init__(
        self, interpreter: Interpreter, function: FunctionType, args: list[Any], kwargs: dict[str, Any]
    ) -> None:
        self._recorder, self._objects, self.function = interpreter.recorder, interpreter.objects, function
        self._calls = interpreter.calls
        code = self._recorder.guards.read(getattr, function, "__code__")
        if code.co_flags & _NOT_PLAIN:
            raise Stop(f"{function.__name__} is a generator")
        definition = syntax.definition_of(function)
        self.body = syntax.body_of(definition)
        bare = FunctionType(code, {}, None, function.__defaults__, function.__closure__)  # no __wrapped__
        bare.__kwdefaults__ = function.__kwdefaults__
        bound = inspect.signature(bare).bind(*args, **kwargs)
        bound.apply_defaults()
        self.variables: dict[str, Any] = dict(bound.arguments)
        if definition.args.kwarg:
            self._recorder.built(self.variables[definition.args.kwarg.arg])
        self._first = args[0] if args else None

    def run(self, statements: list[ast.stmt]) -> Returned | None:
        for statement in statements:
            outcome = self.step(statement)
            if returned := self.run(outcome) if isinstance(outcome, list) else outcome:
                return returned
        return None

    def step(self, statement: ast.stmt) -> Returned | list[ast.stmt] | None:
        """For an `if`, gives the statements of the branch that is taken."""
        try:
            self._at(statement)
            return self._statement(statement)
        except Stop as stop:
            stop.place = stop.place or self._recorder.place
            raise
        except Exception as error:  # the method itself will raise this, or handle it
            stopped = Stop(f"following it raised {type(error).__name__}: {error}", raised=True)
            stopped.place = self._recorder.place
            raise stopped from None

    def _at(self, node: ast.stmt | ast.expr) -> None:
        self._recorder.place = f"{os.path.basename(self.function.__code__.co_filename)}:{node.lineno}"
        self._recorder.position = node.col_offset, node.end_col_offset or 0

    def _statement(self, statement: ast.stmt) -> Returned | list[ast.stmt] | None:
        match statement:
            case ast.Return(value):
                return Returned(None if value is None else self._value(value))
            case ast.Assign(targets, value):
                found = self._value(value)
                for target in targets:
                    self._assign(target, found)
            case ast.AnnAssign(target, _, value) if value:
                self._assign(target, self._value(value))
            case ast.AugAssign(ast.Name() | ast.Subscript() as target, op, value):
                self._assign(
                    target,
                    self._objects.augmented(_OPERATORS[type(op)], self._value(target), self._value(value)),
                )
            case ast.Expr(value):
                self._value(value)
            case ast.If(test, body, orelse):
                return idioms.without_mode_tests(body if self._truth(test) else orelse)
            case ast.Assert(test):
                if __debug__ and not self._truth(test):
                    raise Stop("an assertion fails")
            case ast.For(target, iterable, body, orelse):
                for item in self._objects.items(self._value(iterable)):
                    self._assign(target, item)
                    if (returned := self.run(body)) and returned is not _CONTINUED:
                        return None if returned is _BROKEN else returned
                return list(orelse)
            case ast.Break() | ast.Continue():
                return _BROKEN if isinstance(statement, ast.Break) else _CONTINUED
            case ast.Try(body, _, orelse, []):
                # A sample that raises is made again by the method itself, handlers and all.
                before = len(self._recorder.nodes)
                returned = self.run(body + orelse)
                if any(node.opaque for node in self._recorder.nodes[before:]):
                    raise Stop("it catches the errors of a transform that is not known")
                self._recorder.tried += self._recorder.nodes[before:]
                return returned
            case ast.With([ast.withitem(context, target)], body) if target:
                opened = self._value(context)
                if not isinstance(opened, OpenFile) and not (
                    isinstance(opened, Node) and opened.name == "Image.open"
                ):
                    raise Stop("it enters a `with` block")
                self._assign(target, opened)
                return self.run(body)
            case ast.With([ast.withitem(ast.Call(context, [], []), None)], body) if (
                self._value(context) is torch.no_grad  # nothing that is followed has a gradient
            ):
                return self.run(body)
            case ast.Pass() | ast.AnnAssign(ast.Name()):
                pass
            case ast.AugAssign() | ast.Global() | ast.Nonlocal():
                raise Stop("it changes something that outlives the call")
            case _:
                raise Stop(f"`{ast.unparse(statement).splitlines()[0]}` cannot be followed")
        return None

    def _assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name(name):
                self.variables[name] = value
            case ast.Tuple(parts) | ast.List(parts):
                items = self._objects.items(value)
                for at, part in enumerate(parts):
                    if isinstance(part, ast.Starred) and (end := at + len(items) - len(parts) + 1) >= at:
                        items[at:end] = [self._recorder.built(items[at:end])]
                for part, item in zip(parts, items, strict=True):
                    self._assign(part.value if isinstance(part, ast.Starred) else part, item)
            case ast.Subscript(owner, index):
                container, key = self._value(owner), self._value(index)
                if not self._recorder.is_built(container) or not is_value(key) or self._recorder.varies(key):
                    raise Stop("it writes to an array or a container")
                container[key] = value
            case _:
                raise Stop("it changes something that outlives the call")

    def _truth(self, test: ast.expr) -> bool:
        value = self._value(test)
        self._at(test)
        return self._recorder.truth(value)

    def _value(self, node: ast.expr) -> Any:
        recorder, objects = self._recorder, self._objects
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self._variable(name)
            case ast.Attribute(owner, name):
                if name.startswith("__") and not name.endswith("__"):
                    name = f"_{self.function.__qualname__.split('.')[-2].lstrip('_')}{name}"
                return self._do(node, objects.attribute, self._value(owner), name)
            case ast.Subscript(owner, index):
                return self._do(node, objects.subscript, self._value(owner), self._value(index))
            case ast.Slice(lower, upper, step):
                return slice(*(part and self._value(part) for part in (lower, upper, step)))
            case ast.Call(ast.Name("super"), [], []) if self._variable("super") is super:
                return super(self._variable("__class__"), self._first)
            case ast.Call(function, args, keywords):
                called, given = self._value(function), self._values(args)
                named = self._entries(
                    [each.arg and ast.Constant(each.arg) for each in keywords],
                    [each.value for each in keywords],
                )
                return self._do(node, self._calls.call, called, given, named)
            case ast.Tuple(parts):
                return tuple(self._values(parts))
            case ast.List(parts):
                return recorder.built(self._values(parts))
            case ast.Dict(keys, values):
                return recorder.built(self._entries(keys, values))
            case ast.BinOp(left, op, right):
                return self._do(
                    node, objects.binary, _OPERATORS[type(op)], self._value(left), self._value(right)
                )
            case ast.UnaryOp(ast.Not(), operand):
                return not self._truth(operand)
            case ast.UnaryOp(op, operand):
                return self._do(
                    node, recorder.apply, getattr(operator, _OPERATORS[type(op)]), [self._value(operand)]
                )
            case ast.BoolOp(op, [*leading, last]):
                for part in leading:
                    if self._do(part, recorder.truth, found := self._value(part)) == isinstance(op, ast.Or):
                        return found
                return self._value(last)
            case ast.Compare():
                return self._comparison(node)
            case ast.IfExp(test, body, orelse):
                return self._value(body if self._truth(test) else orelse)
            case ast.JoinedStr(parts):
                return recorder.apply(str.format, ["{}" * len(parts), *self._values(parts)])
            case ast.FormattedValue(value, conversion, spec):
                found = self._value(value)
                found = found if conversion < 0 else recorder.apply(_CONVERSIONS[conversion], [found])
                return recorder.apply(format, [found, self._value(spec) if spec else ""])
            case ast.ListComp(item, loops):
                if (pair := idioms.look_up_of_each(node)) and (
                    found := self._looked_up(node, *pair)
                ) is not None:
                    return found
                return recorder.built([self._value(item) for _ in self._loops(loops)])
            case ast.DictComp(key, item, loops):
                return recorder.built({self._key(key): self._value(item) for _ in self._loops(loops)})
        raise Stop(f"`{ast.unparse(node)}` cannot be followed")

    def _looked_up(self, node: ast.expr, table: ast.expr, keys: ast.expr) -> Any:
        recorder = self._recorder
        if any(isinstance(part, ast.Call) for part in ast.walk(table)):
            return None
        mapping = self._value(table)
        if type(mapping) is not dict or recorder.is_built(mapping):
            return None
        # The keys are worked out once only, since that may change a list.
        sequence = self._value(keys)
        if not isinstance(sequence, Node) or type(recorder.example(sequence)) not in (str, list, tuple):
            items = self._objects.items(sequence)
            return recorder.built([self._objects.subscript(mapping, key) for key in items])
        self._at(node)
        recorder.guards.contents(mapping)
        return recorder.node(idioms.LookUpEach(mapping), [recorder.packed(sequence)], {}, "look-up")

    def _do(self, node: ast.expr, action: Any, *args: Any) -> Any:
        self._at(node)
        return action(*args)

    def _values(self, nodes: list[ast.expr]) -> list[Any]:
        values = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                values += self._objects.items(self._value(node.value))
            elif isinstance(node, ast.GeneratorExp) and len(nodes) == 1:  # as in tuple(...), which uses it up
                values.append(
                    self._recorder.built([self._value(node.elt) for _ in self._loops(node.generators)])
                )
            else:
                values.append(self._value(node))
        return values

    def _key(self, node: ast.expr) -> Any:
        key = self._value(node)
        if self._recorder.varies(key):
            raise Stop("a dict's keys differ between samples")
        return key

    def _entries(self, keys: list[Any], values: list[ast.expr]) -> dict[Any, Any]:
        entries = {}
        for key, value in zip(keys, values, strict=True):
            if key:
                entries.update({self._key(key): self._value(value)})
            else:
                entries.update(self._objects.entries(self._value(value)))
        return entries

    def _loops(self, loops: list[ast.comprehension]) -> Iterator[None]:
        if not loops:
            yield
            return
        outer = dict(self.variables)
        for item in self._objects.items(self._value(loops[0].iter)):
            self._assign(loops[0].target, item)
            if all(map(self._truth, loops[0].ifs)):
                yield from self._loops(loops[1:])
        self.variables = outer

    def _comparison(self, node: ast.Compare) -> Any:
        left, result = self._value(node.left), True
        for op, comparator in zip(node.ops, node.comparators, strict=True):
            if not self._recorder.truth(result):
                break
            right = self._value(comparator)
            self._at(comparator)
            if isinstance(op, ast.Is | ast.IsNot | ast.In | ast.NotIn):
                test = self._objects.identical if isinstance(op, ast.Is | ast.IsNot) else self._objects.among
                result = test(left, right)
                if isinstance(op, ast.IsNot | ast.NotIn):
                    result = self._recorder.apply(operator.not_, [result])
            else:
                result = self._objects.binary(_OPERATORS[type(op)], left, right)
            left = right
        return result

    def _variable(self, name: str) -> Any:
        code, guards = self.function.__code__, self._recorder.guards
        if name in self.variables:
            return self.variables[name]
        if name in code.co_freevars:
            cell = (self.function.__closure__ or ())[code.co_freevars.index(name)]
            return guards.read(getattr, cell, "cell_contents")
        if name in code.co_varnames or name in code.co_cellvars:
            raise UnboundLocalError(name)
        found = guards.variable(self.function.__globals__, name, _UNSET)
        return getattr(builtins, name) if found is _UNSET else found
