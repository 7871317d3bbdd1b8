"""Keep a Loader what it is when a training framework builds a new loader from its attributes.

Lightning calls the class again with the same arguments, which needs no help except to share the cache.
Accelerate makes a plain DataLoader. The only attribute that can carry more than it knows of is `collate_fn`.
"""

import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader, get_worker_info

from truestep.loader.fallback import TransformThenCollate, finish
from truestep.loader.options import Options

_FRAMES_SEARCHED = 6  # a subclass's __init__, and the wrappers that Lightning puts round each


class Carrier:
    """Stands for a Loader's collate_fn, and in a plain DataLoader does what the Loader would have added."""

    def __init__(self, loader: Any, options: Options, collate_fn: Callable[[Any], Any]) -> None:
        self.loader, self.options, self.collate_fn = loader, options, collate_fn
        self._collate = TransformThenCollate(options.transform, collate_fn, loader.batch_sampler is not None)
        self._warned = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "loader": None}

    def __call__(self, samples: Any) -> Any:
        worker = get_worker_info()
        if not self._warned and (worker is None or worker.id == 0):
            self._warned = True
            message = (
                "truestep.Loader was rebuilt as a plain DataLoader: it is off its fast path, transforms kept."
            )
            warnings.warn(message, stacklevel=2)
        device = self.options.device if worker is None else None  # a forked worker cannot use CUDA
        return finish(device, self.options.batch_transform, self._collate(samples))


def is_accelerate(frame: Any) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("accelerate.")


def follow_into_accelerate() -> None:
    """Make Accelerate's wrappers hold a Loader where they were made from one. Other loaders are untouched."""
    adapter: Any = getattr(sys.modules.get("accelerate.data_loader"), "DataLoaderAdapter", None)
    if adapter is None or hasattr(adapter.__init__, "follows_loaders"):
        return
    original = adapter.__init__

    @functools.wraps(original)
    def initialise(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        base = getattr(self, "base_dataloader", None)
        carrier = base.collate_fn if type(base) is DataLoader else None
        if isinstance(carrier, Carrier) and carrier.loader is not None:
            self.base_dataloader = carrier.loader._rebuilt_as(base)

    initialise.follows_loaders = True  # type: ignore[attr-defined]
    adapter.__init__ = initialise


def rebuilt_by_lightning() -> Any:
    """The loader that Lightning or Fabric is making a copy of just now, if any."""
    frame: Any = sys._getframe(1)
    for _ in range(_FRAMES_SEARCHED):
        if (frame := frame.f_back) is None:
            break
        if frame.f_code.co_name == "_reinstantiate_wrapped_cls":
            return frame.f_locals.get("orig_object")
    return None
