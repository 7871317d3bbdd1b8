"""The library calls that are known to do nothing but compute a result, by what they do to their input."""

import builtins
import math
import operator
import os
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path, PurePath
from typing import Any, Literal

import numpy as np
import torch

from truestep.loader.sources.columns import is_pil
from truestep.loader.sources.originals import is_original
from truestep.loader.tracing.graph import Stop

# "cast" keeps the values, "move" rearranges them, "map" computes on each, and "reduce" along an axis.
Category = Literal["cast", "move", "map", "reduce", "other"]

_MATH = "abs sqrt exp log log2 log10 log1p expm1 sin cos tan tanh floor ceil sign square isnan isfinite"
_LOGIC = "maximum minimum logical_and logical_or logical_not"
_OPERATORS = "add sub mul truediv floordiv mod pow and_ or_ xor lshift rshift"
_ARRAYS: dict[Category, str] = {
    "cast": "array asarray asanyarray ascontiguousarray copy astype item tolist bool_ uint8 int8 int16 "
    "int32 int64 float16 float32 float64",
    "move": "reshape transpose T swapaxes moveaxis rollaxis squeeze expand_dims flatten ravel flip fliplr "
    "flipud rot90 roll repeat tile pad concatenate stack hstack vstack dstack append atleast_1d "
    "atleast_2d",
    "map": f"{_MATH} {_LOGIC} add subtract multiply divide true_divide power clip round rint where "
    "nan_to_num",
    "reduce": "sum mean std var min max amin amax argmin argmax any all",
    "other": "zeros ones full eye arange linspace zeros_like ones_like full_like dot matmul cumsum diff "
    "median argsort",
}
_TENSORS: dict[Category, str] = {
    "cast": "tensor as_tensor from_numpy Tensor FloatTensor DoubleTensor LongTensor IntTensor ByteTensor "
    "BoolTensor float double half bfloat16 long int short byte bool to type type_as cpu cuda numpy "
    "item tolist clone detach contiguous",
    "move": "view reshape permute transpose t T mT movedim swapaxes squeeze unsqueeze flatten unflatten "
    "narrow select expand unfold flip fliplr flipud rot90 roll repeat repeat_interleave tile cat "
    "concat stack hstack vstack",
    "map": f"{_MATH} {_LOGIC} add sub mul div true_divide pow neg sigmoid round clamp clip clamp_min "
    "clamp_max nan_to_num eq ne lt le gt ge",
    "other": "sum mean std var min max amin amax argmin argmax any all norm cumsum diff softmax log_softmax "
    "matmul where masked_fill gather index_select tril triu zeros ones full eye arange linspace "
    "zeros_like ones_like full_like",
}
_FUNCTIONAL = "interpolate pad one_hot normalize softmax avg_pool1d avg_pool2d max_pool2d adaptive_avg_pool2d"
_VISION = (
    "to_tensor pil_to_tensor to_pil_image normalize resize center_crop crop resized_crop pad hflip "
    "vflip rotate rgb_to_grayscale convert_image_dtype"
)
_BUILTINS = "str repr round min max sum divmod sorted ord chr any all range slice list tuple"
_TEXT = (
    "format join split rsplit strip lstrip rstrip lower upper replace startswith endswith zfill partition "
    "rpartition find rfind index count isdigit encode decode removeprefix removesuffix"
)
_MEMBERS: list[tuple[Any, str]] = [
    (str | bytes, _TEXT),
    (list | tuple | range, "index count"),
    (dict, "get keys values items"),
    (PurePath, "name stem suffix parent parts joinpath with_suffix with_name as_posix"),
    (torch.Size, "numel"),
    (torch.device, "type index"),
]
_LIBRARIES = ("torch", "torchvision", "numpy", "PIL")
_PIL = "convert resize crop transpose rotate copy"
_PANDAS = (
    "iloc loc iat at values array to_numpy tolist to_list to_dict astype drop get item index columns "
    "name fillna"
)
# These tell a value's form, and nothing of what it holds.
FORM_MEMBERS = ("shape", "ndim", "dtype", "device", "size", "dim", "numel", "mode", "width", "height")
FORM_QUESTIONS = (isinstance, type, len, hasattr, callable, torch.is_tensor, np.isscalar, np.shape, np.ndim)


def is_pandas(value: Any) -> bool:
    return str(type(value).__module__).partition(".")[0] == "pandas"


def is_array(value: Any) -> bool:
    return type(value) in (np.ndarray, np.memmap) or isinstance(value, np.generic)


def is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and type(value).__module__.partition(".")[0] in (
        "torch",
        "torchvision",
    )


def is_data(value: Any) -> bool:
    """Whether Python's operators on it run only library code that changes nothing."""
    plain = type(value).__module__ in ("builtins", "pathlib", "pathlib._local") and not callable(value)
    known = is_array(value) or is_tensor(value) or is_pil(value) or is_pandas(value)
    if plain and hasattr(value, "__next__"):
        return False
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value).__getitem__ is tuple.__getitem__
    return plain or known or isinstance(value, torch.Size | torch.dtype | torch.device | np.dtype)


def category_of_function(function: Any) -> Category | None:
    """None for a patch that has been put in a library's function's place."""
    if function is Path or function is torch.device:
        return "other"
    home = str(getattr(function, "__globals__", {"__name__": "torch"})["__name__"]).partition(".")[0]
    if callable(function) and (home in _LIBRARIES or home in sys.stdlib_module_names):
        for namespace, name, category in _functions("PIL.Image" in sys.modules, "torchvision" in sys.modules):
            if namespace.get(name) is function:
                return category
    return None


def category_of_member(owner: Any, name: str) -> Category | None:
    """For a method or an attribute."""
    if is_array(owner) or is_tensor(owner):
        table = _ARRAYS if is_array(owner) else _TENSORS
        return next((category for category, names in table.items() if name in names.split()), None)
    if is_pil(owner):
        return ("cast" if name in ("convert", "copy") else "other") if name in _PIL.split() else None
    if is_pandas(owner):
        is_column = not hasattr(type(owner), name) and hasattr(owner, "iloc")
        return "other" if name in _PANDAS.split() or is_column else None
    for cls, names in _MEMBERS:
        if isinstance(owner, cls) and name in names.split():
            found = getattr(type(owner), name)
            return "other" if isinstance(owner, PurePath) or not hasattr(found, "__code__") else None
    return None


def check_harmless(function: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> None:
    """Stop at arguments with which a harmless call writes to its input, or depends on more than that."""
    if (
        kwargs.get("out") is not None
        or kwargs.get("inplace")
        or (name == "nan_to_num" and (args[1:] or "copy" in kwargs))
    ):
        raise Stop(f"{name} writes to an argument")
    # NumPy takes `out` by position too.
    inputs = function.nin if isinstance(function, np.ufunc) else 3 if name in ("clip", "where", "pad") else 2
    if any(
        isinstance(value, np.ndarray) or (value is True and name == "normalize") for value in args[inputs:]
    ):
        raise Stop(f"{name} writes to an argument")
    if any(
        callable(value) and not isinstance(value, type) and not is_pandas(value)
        for value in (*args, *kwargs.values())
    ):
        raise Stop(f"{name} is given a function")
    texts = {value.upper() for value in (*args[1:], *kwargs.values()) if type(value) is str}
    if name in ("ravel", "flatten", "reshape") and texts & {"A", "K"}:
        raise Stop(f"{name} goes by the order in memory")
    if any(hasattr(value, "__next__") for value in args):
        raise Stop(f"{name} uses up an iterator")
    if name.endswith("Tensor") and not (
        len(args) == 1 and (type(args[0]) in (list, tuple) or getattr(args[0], "shape", None))
    ):
        raise Stop(f"{name} is given a size, and leaves its values unset")


def image_opener(function: Any) -> str | None:
    """Gives "any" for a function that opens an image file as it is, and "RGB" if it converts it too."""
    if function is getattr(sys.modules.get("PIL.Image"), "open", None) and is_original(function, "PIL"):
        return "any"
    if is_original(function, "torchvision") and function.__name__ in ("pil_loader", "default_loader"):
        return "RGB" if sys.modules["torchvision"].get_image_backend() == "PIL" else None
    return None


def as_transform(function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """The transform, if any, that does what a function of torchvision's does with these arguments."""
    if not is_original(function, "torchvision") or function.__module__ != "torchvision.transforms.functional":
        return None
    transforms = sys.modules["torchvision.transforms"]
    makers: dict[str, Callable[..., Any]] = {
        "to_tensor": transforms.ToTensor,
        "pil_to_tensor": transforms.PILToTensor,
        "to_pil_image": transforms.ToPILImage,
        "normalize": transforms.Normalize,
        "resize": transforms.Resize,
        "center_crop": lambda output_size: transforms.CenterCrop(output_size),
        "pad": transforms.Pad,
        "convert_image_dtype": transforms.ConvertImageDtype,
    }
    try:
        return makers[function.__name__](*args, **kwargs)
    except (KeyError, TypeError, ValueError):
        return None


@cache
def _functions(with_pil: bool, with_torchvision: bool) -> list[tuple[dict[str, Any], str, Category]]:
    """Where each is found, and not the function itself: a patch may come and go."""
    comparisons = "neg pos invert abs eq ne lt le gt ge"
    in_place = " ".join(f"i{name.rstrip('_')}" for name in _OPERATORS.split())
    groups: list[tuple[Any, Category, str]] = [
        *((np, category, names) for category, names in _ARRAYS.items()),
        *((torch, category, names) for category, names in _TENSORS.items()),
        (torch.nn.functional, "other", _FUNCTIONAL),
        (operator, "map", f"{_OPERATORS} {comparisons} {in_place}"),
        (operator, "other", "matmul contains"),
        (operator, "move", "getitem"),
        (builtins, "cast", "int float bool"),
        (builtins, "map", "abs"),
        (builtins, "other", f"{_BUILTINS} format"),
        (math, "other", "floor ceil sqrt log exp sin cos isnan prod"),
        (os.path, "other", "join basename dirname splitext split normpath"),
        (os, "other", "fspath"),
    ]
    if with_pil:
        groups.append((sys.modules["PIL.Image"], "cast", "fromarray"))
    if with_torchvision:
        groups.append((sys.modules.get("torchvision.utils"), "cast", "_Image_fromarray"))
        groups.append((sys.modules.get("torchvision.transforms.functional"), "other", _VISION))
    return [
        (getattr(module, "__dict__", {}), name, category)
        for module, category, names in reversed(groups)
        for name in names.split()
    ]
