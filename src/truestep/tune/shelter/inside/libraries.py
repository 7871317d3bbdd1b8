"""Library functions that hand a path to native code or to another program, sent to the mirror."""

import functools
import os
import sys
from contextlib import suppress
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .commands import Arguments
from .mirror import CONTENT, EMPTY, READ, Mirror
from .replacing import Function, replace

# By module: the function, the position and name of its path, and what it does there. None: as its mode says.
_NATIVE: dict[str, list[tuple[str, int, str, int | None]]] = {
    "torch.serialization": [("save", 1, "f", EMPTY), ("load", 0, "f", READ)],
    "torch.jit._serialization": [("save", 1, "f", EMPTY), ("load", 0, "f", READ)],
    "torch.jit._script": [("RecursiveScriptModule.save", 1, "f", EMPTY)],
    "safetensors": [("serialize_file", 1, "filename", EMPTY), ("safe_open", 0, "filename", READ)],
    "tokenizers": [("Tokenizer.save", 1, "path", EMPTY), ("Tokenizer.from_file", 0, "path", READ)],
    "h5py._hl.files": [("File.__init__", 1, "name", None)],
    "sqlite3.dbapi2": [("connect", 0, "database", CONTENT)],
    "cv2": [("imwrite", 0, "filename", EMPTY), ("imread", 0, "filename", READ)],
    "pyarrow": [("memory_map", 0, "path", None), ("OSFile", 0, "path", None)],
    "pyarrow.parquet.core": [
        ("ParquetWriter.__init__", 1, "where", EMPTY),
        ("read_table", 0, "source", READ),
    ],
    "subprocess": [],
    "shutil": [],
}


class Libraries:
    """A finder that mends each of those modules as soon as it has run."""

    def __init__(self, mirror: Mirror) -> None:
        self._mirror = mirror

    def install(self) -> None:
        shell = Arguments(self._mirror).of_shell
        replace({os.system: lambda system, command: system(shell(os.fsdecode(command)))})
        for name in _NATIVE.keys() & sys.modules.keys():
            self._mend(name, sys.modules[name])
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _NATIVE:
            return None
        others = (
            each for each in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(each, "find_spec")
        )
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        loader: Any = spec and spec.loader
        if getattr(loader, "name", None) == name:  # so it loads no other module
            run = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                run(module)
                self._mend(name, sys.modules.get(name) or module)

            loader.exec_module = exec_module
        return spec

    def _mend(self, name: str, module: ModuleType) -> None:
        if name == "subprocess":
            _wrap(module, "Popen.__init__", self._popen)
        elif name == "shutil":  # an open folder's real path does not say where the program has moved it
            vars(module).update(_use_fd_functions=False, _rmtree_impl=getattr(module, "_rmtree_unsafe", None))
        for function, at, key, need in _NATIVE[name]:
            _wrap(module, function, functools.partial(self._native, at, key, need))

    def _native(self, at: int, key: str, need: int | None, args: list[Any], options: dict[str, Any]) -> None:
        if need is None:
            mode = args[at + 1] if len(args) > at + 1 else options.get("mode")
            need = READ if mode in (None, "r", "rb") else EMPTY if mode in ("w", "wb") else CONTENT
        if len(args) > at:
            args[at] = self._place(args[at], need)
        elif key in options:
            options[key] = self._place(options[key], need)

    def _place(self, path: Any, need: int) -> Any:
        if not isinstance(path, str | bytes | os.PathLike):
            return path
        name = os.fsdecode(path)
        if name.startswith("file:") and "memory" not in name:  # sqlite's
            name, mark, query = name.removeprefix("file:").removeprefix("//").partition("?")
            return f"file:{self._mirror.locate(name, READ if 'mode=ro' in query else need)}{mark}{query}"
        if name in ("", ":memory:") or "://" in name or name.startswith("file:"):
            return path
        place = self._mirror.locate(name, need)
        return path if place == name else place

    def _popen(self, args: list[Any], options: dict[str, Any]) -> None:
        given = args.pop(1) if len(args) > 1 else options.pop("args")
        words = [given] if isinstance(given, str | bytes | os.PathLike) else given
        first, *rest = map(os.fsdecode, words)
        if folder := options.get("cwd"):
            options["cwd"] = self._place(folder, CONTENT)
        mend = Arguments(self._mirror, os.fsdecode(folder or "."))
        command = [mend.of_shell(first), *rest] if options.get("shell") else mend.of_command([first, *rest])
        args.insert(1, given if command == [first, *rest] else command)


def _wrap(module: ModuleType, name: str, change: Function) -> None:
    """`change` edits the arguments in place. A library that lacks `name`, or guards it, is left alone."""
    with suppress(AttributeError, TypeError):
        *classes, last = name.split(".")
        owner = functools.reduce(getattr, classes, module)
        original = getattr(owner, last)

        @functools.wraps(original, updated=())
        def wrapper(*given: Any, **options: Any) -> Any:
            args = list(given)
            change(args, options)
            return original(*args, **options)

        setattr(owner, last, wrapper)
