"""Naming the modules that a window saw called: by their model, and their path in it."""

import weakref
from collections.abc import Container, Iterable, Iterator
from itertools import count
from typing import Any, NamedTuple

from truestep.trace.timeline import Stack

_WRAPPED = {"DistributedDataParallel": "module", "DataParallel": "module", "OptimizedModule": "_orig_mod"}


class ModuleName(NamedTuple):
    """As in `Stack`."""

    module: str = ""
    model: str = ""
    module_type: str = ""

    @property
    def path(self) -> str:
        return Stack((), module=self.module, model=self.model).path

    def holds(self, other: "ModuleName") -> bool:
        return self.model == other.model and (not self.path or f"{other.path}.".startswith(f"{self.path}."))


class ModelNames:
    """A model keeps its name in all the windows of a loop, whichever they see first."""

    def __init__(self) -> None:
        self._models = weakref.WeakValueDictionary[str, Any]()
        self._stacks: dict[str, int] = {}  # from which each was first called

    def of(self, model: Any, stack: int, present: Container[int]) -> str:
        """It takes the name of one that it replaces: not `present` by its id, and called from its `stack`."""
        kind = _type_of(model)
        if not (children_of(model) or getattr(model, "__dict__", {}).get("_parameters")):
            return kind  # with no weights, one is like another

        def is_free(name: str) -> bool:
            other = self._models.get(name)
            return other is None or (id(other) not in present and self._stacks[name] == stack)

        name = next((name for name, each in self._models.items() if each is model), None)
        if name is None:
            name = next(filter(is_free, (f"{kind}#{n}" if n > 1 else kind for n in count(1))))
            self._models[name], self._stacks[name] = model, stack
        return name


class ModuleNames:
    def __init__(self, outermost: Iterable[Any], holders: Iterable[Any], models: ModelNames) -> None:
        """`outermost` were called by no module. `holders` had a child looked up.

        An agent whose methods call its actor and its critic is one model, and they are its parts. So is
        the network of a LightningModule.
        """
        self._names: dict[int, ModuleName] = {}
        self._modules: dict[ModuleName, Any] = {}
        self.every: list[tuple[ModuleName, Any]] = []  # of the models that have been named, called or not
        self._models = models
        called = {id(module): module for module in outermost}
        every = called | {id(module): module for module in holders}
        inside = {key: {id(each) for _, each in modules_in(module)} for key, module in every.items()}
        working = {key for key, module in called.items() if not is_loss(module)}
        roots = [key for key in every if key in called or inside[key] & working]
        held = {each for key in roots for each in inside[key] - {key}}
        self._roots = {each: every[key] for key in reversed(roots) if key not in held for each in inside[key]}

    def of(self, module: Any, caller: ModuleName, stack: int) -> ModuleName:
        if id(module) not in self._names:
            if caller.module and id(module) not in self._roots:  # made on the spot, or kept in a plain list
                self._add(
                    module,
                    caller.model,
                    f"{caller.module}.{_type_of(module)}".removeprefix(f"{caller.model}."),
                )
            else:
                root = self._roots.get(id(module), module)
                self._add(root, self._models.of(root, stack, self._roots), "")
        name = self._names[id(module)]
        if caller.module and not caller.holds(name):
            # One that has several paths gets the one that leads through its caller.
            inner = next((path for path, each in modules_in(self._modules[caller]) if each is module), None)
            if inner is not None:
                name = _named(module, caller.model, caller.path, inner)
        self._modules[name] = module
        return name

    def _add(self, root: Any, model: str, prefix: str) -> None:
        for inner, module in modules_in(root):
            if id(module) not in self._names:
                self._names[id(module)] = _named(module, model, prefix, inner)
                self.every.append((self._names[id(module)], module))


def _named(module: Any, model: str, *parts: str) -> ModuleName:
    path = ".".join(filter(None, parts))
    name = path if path and not path[0].isdigit() else ".".join(filter(None, [model, path]))
    return ModuleName(name, model, _type_of(module))


def is_loss(module: Any) -> bool:
    return any(kind.__module__ == "torch.nn.modules.loss" for kind in type(module).__mro__)


def is_generated(module: Any) -> bool:
    """A graph that the compiler made. It is given its weights as inputs, where a user's own has them."""
    is_graph = any(kind.__module__ == "torch.fx.graph_module" for kind in type(module).__mro__)
    return is_graph and not any(vars(each).get("_parameters") for _, each in modules_in(module))


def modules_in(root: Any) -> Iterator[tuple[str, Any]]:
    """As `named_modules`, which a model may override, but without the names of wrappers."""
    seen, ahead = set[int](), [("", root)]
    while ahead:
        path, module = ahead.pop()
        if module is not None and id(module) not in seen:
            seen.add(id(module))
            yield path, module
            wrapped = _WRAPPED.get(type(module).__name__)
            for name, child in reversed(children_of(module).items()):
                ahead.append((path if name == wrapped else f"{path}.{name}".lstrip("."), child))


def children_of(module: Any) -> dict[str, Any]:
    """A scripted module keeps its own in an object that is no dictionary."""
    return dict(getattr(module, "__dict__", {}).get("_modules", {}).items())


def _type_of(module: Any) -> str:
    while (name := _WRAPPED.get(type(module).__name__)) and name in children_of(module):
        module = children_of(module)[name]
    return type(module).__name__
