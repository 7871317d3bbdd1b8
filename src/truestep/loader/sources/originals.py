"""Tell a library's own code from a patch that has been put in its place."""

import sys
from types import FunctionType
from typing import Any


def is_original(function: Any, library: str) -> bool:
    """Whether the function was written in the package `library`. A wrapper can copy a name, but not this."""
    if not isinstance(function, FunctionType):
        return False
    home = str(function.__globals__.get("__name__"))
    return (
        home.partition(".")[0] == library
        and getattr(sys.modules.get(home), "__dict__", None) is function.__globals__
    )


def patched_function() -> str | None:
    """The name of a function of the user's that has been put where torchvision's transforms will call it."""
    for module in ("torchvision.transforms.functional", "torchvision.transforms.v2.functional"):
        for name, function in list(getattr(sys.modules.get(module), "__dict__", {}).items()):
            if isinstance(function, FunctionType):
                home = str(function.__globals__.get("__name__")).partition(".")[0]
                if home not in ("torchvision", "torch") and home not in sys.stdlib_module_names:
                    return str(name)
    return None
