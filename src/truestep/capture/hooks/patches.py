"""What truestep has changed in other packages, so that it can all be put back."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from truestep.capture.stacks.own_frames import hide_our_frames

# What to do with each module, by its name.
Actions = dict[str, Callable[[Any], None]]
Within = Callable[[], contextlib.AbstractContextManager[None]]  # in which a module is loaded

_MISSING = object()


class Patches:
    def __init__(self) -> None:
        self._pid = os.getpid()
        self._undo: list[Callable[[], None]] = []

    @property
    def in_place(self) -> bool:
        return bool(self._undo)

    def patch(self, owner: Any, name: str, value: object) -> None:
        old = vars(owner).get(name, _MISSING)
        setattr(owner, name, value)

        def undo() -> None:
            # If the script has put its own on top, ours stays beneath it and does nothing.
            if vars(owner).get(name) is value:
                delattr(owner, name) if old is _MISSING else setattr(owner, name, old)

        self._undo.append(undo)

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """`around(original, *args, **kwargs)` takes each call, but not in a forked child, or once removed."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def watched_call(*args: Any, **kwargs: Any) -> Any:
            try:
                if self.in_place and self._pid == os.getpid():
                    return around(original, *args, **kwargs)
                return original(*args, **kwargs)
            except BaseException as error:
                hide_our_frames(error)
                raise

        self.patch(owner, name, watched_call)

    def after_import(self, actions: Actions, within: Within = contextlib.nullcontext) -> None:
        """Importing torch ahead of the script would ignore the environment variables that it sets first."""
        imported, finder = [name for name in actions if sys.modules.get(name)], _AfterImport(actions, within)
        sys.meta_path.insert(0, finder)
        self._undo.append(finder.remove)
        for name in imported:
            finder.act(name)

    def remove(self) -> None:
        while self._undo:
            self._undo.pop()()


class _AfterImport:
    """A finder that finds nothing itself."""

    def __init__(self, actions: Actions, within: Within) -> None:
        self._actions, self._within = dict(actions), within

    def act(self, name: str) -> None:
        # An action that meets a version without the names that it knows is given up.
        with contextlib.suppress(AttributeError, KeyError):
            self._actions.pop(name)(sys.modules[name])

    def remove(self) -> None:
        self._actions.clear()
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._actions:
            return None
        finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in finders if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is None or spec.loader is None or not hasattr(spec.loader, "__dict__"):
            return spec
        # Another of these finders may be waiting for the same module.
        loader, execute = spec.loader, spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            vars(loader).pop("exec_module", None)
            with self._within():
                execute(module)
            self.act(name)

        loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec
