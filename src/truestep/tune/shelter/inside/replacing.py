"""Putting our functions in the place of built-in ones."""

import errno
import os
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, ModuleType
from typing import Any

Function = Callable[..., Any]


class _Replacement:
    """Like a built-in function, it does not become a method in a class, and is pickled by its name."""

    def __init__(self, original: Function, wrapper: Function) -> None:
        self.__name__ = self.__qualname__ = original.__name__
        self.__module__, self.__doc__ = original.__module__, original.__doc__
        self.__wrapped__, self._wrapper = original, wrapper

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(self.__wrapped__, *args, **kwargs)

    def __reduce__(self) -> str:
        return self.__name__


def replace(wrappers: dict[Function, Function]) -> None:
    """Wherever a module or its class holds one already. A wrapper is given the original first."""
    new = {original: _Replacement(original, wrapper) for original, wrapper in wrappers.items()}
    for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
        able.update([new[each] for each in able if each in new])
    for name, module in list(sys.modules.items()):
        if type(module) is not ModuleType or name.startswith(str(__package__)):
            continue
        classes = [each for each in vars(module).values() if type(each) is type and each.__module__ == name]
        owners: list[Any] = [module, *classes]
        for owner in owners:
            for key, value in list(vars(owner).items()):
                value = value.__func__ if type(value) is staticmethod else value
                if type(value) is BuiltinFunctionType and value in new:
                    setattr(owner, key, new[value])


def rename(original: Function, src: Any, dst: Any, **options: Any) -> None:
    """By copying where the shelter alone stands in the way: between its mounts, or under an old Landlock."""
    try:
        original(src, dst, **options)
    except OSError as error:
        if error.errno != errno.EXDEV or any(each is not None for each in options.values()):
            raise
        _move(os.fsdecode(src), os.fsdecode(dst), original)


def _move(src: str, dst: str, original: Function) -> None:
    import shutil

    beside = os.path.join(os.path.dirname(dst.rstrip("/")), f".truestep-{os.urandom(8).hex()}")
    is_folder = os.path.isdir(src) and not os.path.islink(src)
    remove: Function = shutil.rmtree if is_folder else os.unlink
    if is_folder:
        shutil.copytree(src, beside, symlinks=True)
    else:
        shutil.copy2(src, beside, follow_symlinks=False)
    try:
        original(beside, dst)
    except OSError:
        remove(beside)
        raise
    remove(src)
