"""Whether what makes a loader's samples could as well be a copy, in another process. It reads none."""

import dis
import random
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from truestep.capture.stacks.frames import code_within
from truestep.loader.sources.state import MOST_OBJECTS, is_library, only_seeds, reachable

# Their objects hold data or settings that no reading changes, or they see to workers themselves.
_NOT_ENTERED = ("datasets.arrow_dataset", "pyarrow", "tokenizers", "pathlib", "re", "logging")
_TRUSTED_CODE = ("transformers", "accelerate", "lightning", "lightning_fabric", "pytorch_lightning")
# Those whose objects without attributes are no handles to a file, a database or the like.
_PLAIN = ("builtins", "torch", "numpy", "typing", "collections", "functools", "operator", "PIL")
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_STORES = ("STORE_GLOBAL", "STORE_ATTR")
_ABOUT_THE_PROCESS = {"cuda", "device", "get_worker_info", "getpid", "seed", "manual_seed"}


def names_read(loader: DataLoader[Any]) -> list[str] | None:
    """The attributes and global variables that samples depend on. None if they may depend on more."""
    names: set[str] = set()
    prepare = loader.worker_init_fn
    if not (only_seeds(prepare) or _is_trusted(getattr(prepare, "func", prepare))):
        return None
    found = [value for _, value in reachable((loader.dataset, vars(loader)["collate_fn"]), leaf=_is_trusted)]
    for value in found:
        if _is_trusted(value):
            continue
        if _keeps_state(value):
            return None
        if isinstance(value, FunctionType) and not is_library(value):
            for code in code_within(value.__code__):
                if not _is_pure(code, value.__code__.co_freevars):
                    return None
                names.update(code.co_names, value.__code__.co_freevars)
        elif not isinstance(value, type | FunctionType):
            names.update(name for name in getattr(value, "__dict__", ()) if not name.startswith("_"))
    return sorted(names) if len(found) < MOST_OBJECTS else None


def _is_trusted(value: Any) -> bool:
    is_code = isinstance(value, type | FunctionType)
    home = f"{(value if is_code else type(value)).__module__}."
    return home.startswith(tuple(f"{each}." for each in _NOT_ENTERED + _TRUSTED_CODE * is_code))


def _keeps_state(value: Any) -> bool:
    """An open file is an iterator. A parameter changes as the model learns."""
    if isinstance(value, torch.Tensor):
        return isinstance(value, torch.nn.Parameter) or value.device.type != "cpu"
    if isinstance(value, (*_GENERATORS, Iterator, torch.device)):
        return True
    home = str(type(value).__module__).partition(".")[0]
    if home == "PIL":
        return getattr(value, "fp", None) is not None
    return not (hasattr(value, "__dict__") or isinstance(value, tuple) or home in _PLAIN)


def _is_pure(code: CodeType, outer: tuple[str, ...]) -> bool:
    stores = (
        each.opname in _STORES or (each.opname == "STORE_DEREF" and each.argval in outer)
        for each in dis.get_instructions(code)
    )
    return not any(stores) and _ABOUT_THE_PROCESS.isdisjoint(code.co_names)
