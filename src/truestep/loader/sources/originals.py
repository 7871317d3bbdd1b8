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
