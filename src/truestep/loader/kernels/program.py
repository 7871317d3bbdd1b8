"""Assemble operations into a program of kernels, each compiled on first use and cached on disk.

Every kernel takes five addresses: `source` and `target` (one planar image each, uint8 or float32),
`settings` (int64: channels, height, width, new height, new width, bytes per value, then its own),
`params` (this sample's float32 parameters) and `work` (memory to use freely). Images between kernels lie
in scratch memory with margins, so a kernel may read and write whole vectors past their ends.
"""

import ctypes
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numba
import numpy as np
import torch
from llvmlite.binding import get_host_cpu_name

from truestep.loader.kernels import augment, blur, colour, driver, fit, geometry, pil_jitter, resize
from truestep.loader.kernels.intrinsics import VECTOR, compiled
from truestep.loader.sources.columns import Form, Rows
from truestep.loader.transforms import edits, ops, resampling
from truestep.loader.transforms.ops import Numbers, Op

# Fills out[start:stop] from the same span of the rows and the parameters.
Runner = Callable[[Rows, Numbers, torch.Tensor, int, int], None]

_DTYPES = {torch.uint8: np.uint8, torch.float32: np.float32}
_MOST_PREFETCHED = 4096
_OUTGROWS_CACHE = 8 << 20  # a few batches of this size in flight push one another out to memory anyway
# On these, stores that pass the cache by are slower than ordinary ones.
_STREAMS_SLOWLY = get_host_cpu_name() in ("skylake-avx512", "cascadelake", "cooperlake")
_ALIGNMENT = 64


def build(operations: Sequence[Op]) -> "Program | None":
    """A program for the leading operations that have kernels."""
    covered = next((at for at, op in enumerate(operations) if not _has_kernel(op)), len(operations))
    if covered == 0 or numba.config.DISABLE_JIT:
        return None
    return Program(operations[:covered])


def _has_kernel(op: Op) -> bool:
    if isinstance(op, ops.Maybe):
        return all(map(_has_kernel, op.ops))
    if isinstance(op, ops.OneOf):
        return all(map(_has_kernel, op.options))
    images = all(len(form.shape) in (2, 3) and form.dtype in _DTYPES for form in (op.before, op.after))
    return images and op.before.nbytes > 0 and not isinstance(op, ops.Cast)


class Program:
    def __init__(self, operations: Sequence[Op]) -> None:
        self.covers = len(operations)
        self.before, self.after = operations[0].before, operations[-1].after
        self._code: list[list[int]] = []
        self._constants: list[Any] = []  # kept alive for as long as the code holds their addresses
        self._image_bytes = self._work_bytes = 0
        self._add_all(operations, 0)
        self._threads = threading.local()

    def bind(self, data: torch.Tensor) -> Runner:
        """A function that runs the program on rows of `data`. It releases the GIL."""
        channels, height, width = self.before.chw
        images = data if data.ndim == 4 else data.unsqueeze(1)
        assert images.shape[1:] == (channels, height, width) and images.dtype == self.before.dtype
        load = geometry.load_strided
        if images[:1].is_contiguous():
            load = geometry.load_planar
        elif channels == 3 and data.dtype == torch.uint8 and images[:1].movedim(1, 3).is_contiguous():
            load = geometry.load_rgb
        first = self._instruction(load, self.before, self.before, 0, *images.stride()[1:])
        ahead = 0 if load is geometry.load_strided else min(self.before.nbytes, _MOST_PREFETCHED)
        run = self._runner([first, *self._code], images.data_ptr(), images.stride(0) * data.itemsize, ahead)
        run.keeps_alive = images  # type: ignore[attr-defined]
        return run

    def bind_addresses(self) -> Runner:
        """For a program that begins with Fit: its rows are the images' addresses.

        Each image must be followed by a vector of readable memory.
        """
        run, shape = self._runner(self._code, 0, 1, 0), self.before.chw

        def run_with_room(rows: Rows, params: Numbers, out: torch.Tensor, start: int, stop: int) -> None:
            self._scratch(max(fit.work_bytes(own, *shape) for own in params[start:stop].tolist()))
            run(rows, params, out, start, stop)

        return run_with_room

    def _runner(self, instructions: list[list[int]], data: int, row_stride: int, ahead: int) -> Runner:
        code = np.array([row + [0] * (driver.INSTRUCTION - len(row)) for row in instructions], np.int64)
        out_bytes = self.after.nbytes
        header = np.array([len(code), data, row_stride, ahead, out_bytes, self._image_bytes], np.int64)
        drive = partial(compiled(driver.drive).ctypes, _address(code), _address(header))
        drive.keeps_alive = code, header  # type: ignore[attr-defined]

        def run(rows: Rows, params: Numbers, out: torch.Tensor, start: int, stop: int) -> None:
            first_row, first_params, stride = (
                _address(rows[start:]),
                _address(params[start:]),
                params.strides[0],
            )
            target = out.data_ptr() + out_bytes * start
            large = len(rows) * out_bytes >= _OUTGROWS_CACHE and not _STREAMS_SLOWLY
            drive(first_row, first_params, stride, target, stop - start, self._scratch(), large)

        return run

    def _scratch(self, work_bytes: int = 0) -> int:
        """The address of this thread's two images and work area."""
        size = 2 * self._image_bytes + max(self._work_bytes, work_bytes) + 4 * _ALIGNMENT
        if len(getattr(self._threads, "memory", ())) < size:
            self._threads.memory = np.zeros(size, np.uint8)
            self._threads.address = _aligned(_address(self._threads.memory)) + _ALIGNMENT
        return int(self._threads.address)

    def _keep(self, values: Any, dtype: Any) -> int:
        self._constants.append(np.ascontiguousarray(values, dtype))
        return _address(self._constants[-1])

    def _vectors(self, values: Sequence[float], form: Form) -> int:
        """For each channel, its value repeated to fill a vector."""
        whole = values if form.dtype.is_floating_point else np.rint(values)
        return self._keep(np.repeat(whole, VECTOR // form.dtype.itemsize), _DTYPES[form.dtype])

    def _instruction(self, kernel: Any, before: Form, after: Form, offset: int, *own: int) -> list[int]:
        for channels, height, width in (before.chw, after.chw):
            plane = _plane_bytes(height, width)
            self._image_bytes = max(self._image_bytes, channels * plane)
            self._need_work(3 * plane)
        sizes = [*before.chw, *after.shape[-2:], before.dtype.itemsize]
        return [compiled(kernel).address, offset, *sizes, *map(int, own)]

    def _emit(self, kernel: Any, op: Op, offset: int, *own: int) -> None:
        self._code.append(self._instruction(kernel, op.before, op.after, offset, *own))

    def _emit_on_floats(self, kernel: Any, op: Op, offset: int, *own: int) -> None:
        """Run a float32 kernel, converting a uint8 image there and back."""
        if op.before.dtype.is_floating_point:
            return self._emit(kernel, op, offset, *own)
        before, after = replace(op.before, dtype=torch.float32), replace(op.after, dtype=torch.float32)
        self._to_float(ops.ToFloat(op.before, before, "none"), None)
        self._emit(kernel, Op(before, after), offset, *own)
        self._emit(colour.to_bytes, Op(after, op.after), 0, self._keep([1], np.float32), True)

    def _add_all(self, operations: Sequence[Op], start: int) -> None:
        queue = list(ops.with_offsets(operations, start))
        while queue:
            op, offset = queue.pop(0)
            match op, queue[0][0] if queue else None:
                case ops.ToFloat() as convert, ops.Normalize() as normalize if _is_tame(normalize):
                    self._to_float(convert, normalize)
                    queue.pop(0)
                case ops.Pad(mode="constant") as pad, ops.Crop() as crop:
                    self._window(pad, crop, offset)
                    queue.pop(0)
                case _:
                    self._add(op, offset)

    def _add(self, op: Op, offset: int) -> None:
        whole = not op.before.dtype.is_floating_point
        match op:
            case ops.Maybe():
                with self._gate(offset):
                    self._add_all(op.ops, offset + 1)
            case ops.Idle():
                pass
            case ops.OneOf():
                self._add_all(op.options, offset)
            case edits.Augment():
                self._augment(op, offset)
            case ops.Blur():
                _, height, width = op.before.chw
                self._need_work(2 * _plane_bytes(height + op.taps[1], width + op.taps[0]))
                self._emit_on_floats(blur.blur, op, offset, *op.taps)
            case ops.Flip():
                self._emit(geometry.flip_horizontal if op.horizontal else geometry.flip_vertical, op, offset)
            case ops.Crop():
                self._window(None, op, offset)
            case ops.Pad(mode="constant"):
                self._window(op, None, offset)
            case ops.Pad():
                rows, columns = (self._keep(index, np.int64) for index in op.sources())
                self._emit(geometry.pad_from_image, op, offset, op.left, rows, columns)
            case ops.Resize():
                self._resize(op, offset)
            case ops.Fit():
                down_first = resampling.Filter("bilinear", True, op.arithmetic).may_go_down_first
                self._emit(fit.fit, op, offset, op.arithmetic == "pil", down_first)
            case ops.Affine():
                fill = op.fill or (0.0,) * op.before.shape[0]
                if op.bilinear:
                    fills = self._keep(fill, np.float32)
                    self._emit_on_floats(geometry.warp_bilinear, op, offset, fills, op.fill is not None)
                else:
                    self._emit(geometry.warp_nearest, op, offset, self._vectors(fill, op.before))
            case ops.Erase():
                self._emit(geometry.erase, op, offset, self._vectors(op.value, op.before) if op.value else 0)
            case ops.Jitter(style="pil"):
                self._emit(pil_jitter.jitter, op, offset, op.width // 2)
            case ops.Jitter():
                self._emit_on_floats(colour.jitter, op, offset, op.width // 2, op.style == "v2", whole)
            case ops.Gray():
                style = ("v1", "v2", "pil").index(op.style)
                self._emit_on_floats(colour.gray, op, offset, op.after.shape[0], style, whole)
            case ops.Normalize():
                self._emit(colour.normalize, op, offset, self._keep(np.c_[op.mean, op.std], np.float32))
            case ops.ToFloat():
                self._to_float(op, None)
            case ops.ToBytes():
                self._emit(colour.to_bytes, op, offset, self._keep([op.factor], np.float32), False)
            case _:
                raise NotImplementedError(type(op).__name__)

    @contextmanager
    def _gate(self, offset: int) -> Iterator[None]:
        """What is emitted within runs only where this parameter is not 0."""
        gate, length = [0, offset], len(self._code) + 1
        self._code.append(gate)
        yield
        gate.append(len(self._code) - length)

    def _need_work(self, size: int) -> None:
        self._work_bytes = max(self._work_bytes, size)

    def _augment(self, op: edits.Augment, offset: int) -> None:
        filters = set(op.policy.filters) if op.policy.warps else set()
        kernels = [
            (edits.ON_VALUES, augment.change_values, True),
            (edits.ON_NEAREST, augment.warp_nearest, edits.NEAREST in filters),
            (edits.ON_SMOOTH, augment.warp_smooth, bool(filters - {edits.NEAREST})),
        ]
        fill = self._vectors(op.fill, op.before)
        self._need_work(augment.TABLE_BYTES)
        for turn in range(offset, offset + op.width, edits.TURN):
            for gate, kernel, used in kernels:
                if used:
                    with self._gate(turn + gate):
                        self._emit(kernel, op, turn, fill)

    def _window(self, pad: ops.Pad | None, crop: ops.Crop | None, offset: int) -> None:
        both = [op for op in (pad, crop) if op]
        top, left = crop.corner if crop and crop.corner else (0, 0)
        if pad:
            top, left = top - pad.top, left - pad.left
        before = both[0].before
        fill = self._vectors(pad.fill if pad else [0] * before.chw[0], before)
        self._emit(geometry.window, Op(before, both[-1].after), offset, top, left, both[-1].random, fill)

    def _to_float(self, op: ops.ToFloat, then: ops.Normalize | None) -> None:
        # For whole numbers to 255, a product with 1/255 held to twice the precision equals the quotient.
        high = 1.0 if op.scaling == "none" else float(np.float32(1 / 255))
        low = 1 / 255 - high if op.scaling == "divide" else 0.0
        channels = op.before.chw[0]
        mean, std = np.array((then.mean, then.std) if then else [[0] * channels, [1] * channels], np.float32)
        table = np.c_[[high] * channels, [low] * channels, mean, std, 1 / std]
        self._emit(colour.to_float, op, 0, self._keep(table, np.float32))

    def _resize(self, op: ops.Resize, offset: int) -> None:
        axes = []
        for size, outputs in zip(op.before.shape[1:], op.after.shape[1:], strict=True):
            taps = resampling.taps(op.filter, 1 if op.scale else size, size, outputs)
            tables = [
                self._keep(table, table.dtype) for table in (taps.index, taps.weight, taps.count, taps.bits)
            ]
            axes.append(self._keep([taps.smallest, taps.index.shape[2], *tables], np.int64))
        plane = _plane_bytes(*map(max, op.before.shape[1:], op.after.shape[1:]))
        self._need_work(2 * plane)
        if op.filter.arithmetic == "float":
            self._emit_on_floats(resize.resize_floats, op, offset, op.random, plane, *axes)
        else:
            self._emit(resize.resize_bytes, op, offset, op.random, plane, *axes, op.filter.may_go_down_first)


def _is_tame(op: ops.Normalize) -> bool:
    """Whether dividing by way of the inverse stays clear of overflow."""
    return all(1e-12 < abs(std) < 1e12 for std in op.std) and all(abs(mean) < 1e12 for mean in op.mean)


def _plane_bytes(height: int, width: int) -> int:
    """Room for one float32 channel, with a margin for whole tiles and vectors."""
    return _aligned(4 * (height + 8) * (width + 8))


def _aligned(size: int) -> int:
    return math.ceil(size / _ALIGNMENT) * _ALIGNMENT


def _address(array: Numbers) -> int:
    """Raises for an array that is not contiguous. It is several times faster than `array.ctypes.data`."""
    return ctypes.addressof(ctypes.c_char.from_buffer(array.data)) if array.size else 0
