"""Get data onto a device without making the host wait for it."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import accumulate, compress
from typing import Any

import torch

from truestep.loader.sources import memory
from truestep.loader.sources.layout import map_fields

# By default only this much data is kept on a GPU, since the model has yet to take its memory.
_SMALL_BYTES, _SMALL_SHARE = 256e6, 0.05
# Data this small is copied afresh each epoch, so that edits made through NumPy, which leave no trace, show.
_ALWAYS_COPIED = 16 << 20


def checked(device: Any) -> torch.device:
    try:
        found = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"device={device!r} does not name a device: {error}") from None
    backend = getattr(torch, found.type, None)
    if found.type not in ("cpu", "meta") and hasattr(backend, "is_available"):
        assert backend is not None
        if not backend.is_available():
            raise ValueError(f"device={device!r}, but {found.type} is not available")
        if found.index and found.index >= backend.device_count():
            raise ValueError(f"device={device!r}, but there are only {backend.device_count()} such devices")
    return found


def current(device: Any) -> torch.device:
    """The device with its index: plain "cuda" means whichever is current now."""
    return torch.empty(0, device=device).device


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    if tensor.device.type != "cpu" or device.type != "cuda":
        return tensor.to(device)
    # torch does not hand a pinned block out again until the copies from it have ended.
    staged = tensor.contiguous().pin_memory() if tensor.layout == torch.strided else tensor
    return staged.to(device, non_blocking=True)


def upload_batch(batch: Any, device: torch.device) -> Any:
    def move(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return upload(value, device)
        return value.to(device) if callable(getattr(value, "to", None)) else value

    if hasattr(batch, "to"):  # a tensor, or a batch class that knows how to move itself
        return move(batch)
    return map_fields(move, batch)


def room(device: torch.device) -> float:
    """How many bytes of data are kept on the device, unless the user says."""
    return min(_SMALL_BYTES, memory.available(device) * _SMALL_SHARE)


@cache
def side_stream(device: torch.device) -> Any:
    """One for each device, for good: torch keeps freed memory apart for every stream."""
    return torch.cuda.Stream(device)


@contextmanager
def working_on(stream: Any) -> Iterator[None]:
    """Make a stream, if there is one, and its GPU current on this thread."""
    if stream is None:
        yield
        return
    # Left to itself, the stream's context ends by selecting a new thread's GPU 0, and puts a context on it.
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        yield


class Residents:
    """The copies of a loader's columns that live on its device from one epoch to the next."""

    def __init__(self) -> None:
        # Each holds the original too, so that its address cannot pass to other data.
        self._kept: dict[Any, tuple[torch.Tensor, torch.Tensor]] = {}

    def __reduce__(self) -> Any:
        return Residents, ()

    def choose(self, columns: list[torch.Tensor], device: torch.device, limit: float | None) -> list[bool]:
        """Which columns are to be on the device: the smallest, up to `limit` bytes in all."""
        keys = [_identity(column, device) for column in columns]
        sizes = {
            key: 0 if column.device == device else column.nbytes
            for key, column in zip(keys, columns, strict=True)
        }
        if limit is None:  # what is there already is not counted as free
            limit = max(
                room(device), min(_SMALL_BYTES, sum(sizes[key] for key in sizes if key in self._kept))
            )
        ordered = sorted(sizes, key=sizes.__getitem__)
        totals = dict(zip(ordered, accumulate(map(sizes.__getitem__, ordered)), strict=True))
        return [totals[key] <= limit for key in keys]

    def place(
        self, columns: list[torch.Tensor], device: torch.device, limit: float | None
    ) -> list[torch.Tensor | None]:
        """Each column on the device, or None for those that do not fit. Drops the copies of any others."""
        keys = [_identity(column, device) for column in columns]
        chosen = dict(compress(zip(keys, columns, strict=True), self.choose(columns, device, limit)))
        self._kept = {key: kept for key, kept in self._kept.items() if key in chosen}
        placed = {key: copy for key, (_, copy) in self._kept.items()}
        for key, column in chosen.items():
            if key in placed:
                continue
            lasting = column.nbytes > _ALWAYS_COPIED
            try:
                # Pinning a large column would double it. Unpinned, the call returns once the data is read.
                direct = lasting and device.type == "cuda"
                placed[key] = column.to(device, non_blocking=True) if direct else upload(column, device)
            except torch.cuda.OutOfMemoryError:
                continue
            if lasting and column.device != device:
                self._kept[key] = column, placed[key]
        return [placed.get(key) for key in keys]


def _identity(tensor: torch.Tensor, device: torch.device) -> Any:
    edits = 0 if tensor.is_inference() else tensor._version
    where = id(tensor) if tensor.is_meta else tensor.data_ptr()
    return where, tensor.device, tensor.shape, tensor.stride(), tensor.dtype, edits, device
