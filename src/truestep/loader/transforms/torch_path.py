"""Apply operations with torch, on any device. Nothing here reads a value back from the device."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from truestep.loader.device import upload
from truestep.loader.transforms import edits, ops, resampling, torch_colour, torch_edits
from truestep.loader.transforms.ops import Numbers, Op

# Takes images (N, C, H, W) that it must not change, and its operation's parameters (N, width).
Apply = Callable[[Tensor, Tensor], Tensor]

_MOST_TERMS = 1 << 25  # of a resize that are in memory at once


class TorchPath:
    """Operations made ready for one device, with their constants already there."""

    def __init__(self, operations: Sequence[Op], device: torch.device) -> None:
        self._device = device
        self._seeds = np.random.default_rng(0)
        self._noisy = False
        self._apply = self._chain(operations)

    def __call__(self, images: Tensor, params: Numbers) -> Tensor:
        if self._noisy:
            self._seeds = np.random.default_rng(params[0].view(np.uint32))
        on_device = (
            upload(torch.from_numpy(params), self._device) if params.size else images.new_empty((0, 0))
        )
        mixed = self._device.type in ("cpu", "cuda")
        with torch.autocast(self._device.type, enabled=False) if mixed else nullcontext():
            return self._apply(images, on_device).contiguous()

    def _chain(self, operations: Sequence[Op]) -> Apply:
        stages = [
            (op, start, getattr(self, f"_{type(op).__name__.lower()}")(op))
            for op, start in ops.with_offsets(operations)
        ]

        def apply(images: Tensor, params: Tensor) -> Tensor:
            for op, start, stage in stages:
                shape = op.before.chw if len(op.before.shape) == 2 else op.before.shape
                images = stage(images.reshape(len(images), *shape), params[:, start : start + op.width])
            return images

        return apply

    def _constant(self, values: Any, dtype: torch.dtype) -> Tensor:
        return upload(torch.as_tensor(values, device="cpu").to(dtype), self._device)

    def _channels(self, values: Sequence[float], dtype: torch.dtype) -> Tensor:
        return self._constant(np.array(values), dtype).view(-1, 1, 1)

    def _maybe(self, op: ops.Maybe) -> Apply:
        inner = self._chain(op.ops)
        return lambda x, p: torch.where(_each(p[:, 0] != 0, x), inner(x, p[:, 1:]).view_as(x), x)

    def _oneof(self, op: ops.OneOf) -> Apply:
        shape = -1, *op.after.shape
        options = [(self._chain(option.ops), start) for option, start in ops.with_offsets(op.options)]

        def one_of(x: Tensor, p: Tensor) -> Tensor:
            chosen = None
            for apply, start in options:
                made = apply(x, p[:, start + 1 :]).reshape(shape)
                chosen = made if chosen is None else torch.where(_each(p[:, start] != 0, made), made, chosen)
            assert chosen is not None
            return chosen

        return one_of

    def _idle(self, op: ops.Idle) -> Apply:
        return lambda x, p: x

    def _flip(self, op: ops.Flip) -> Apply:
        return lambda x, p: x.flip(3 if op.horizontal else 2)

    def _pad(self, op: ops.Pad) -> Apply:
        if op.mode != "constant":
            rows, columns = (self._constant(index, torch.int64) for index in op.sources())
            return lambda x, p: x[:, :, rows[:, None], columns]
        fill = self._channels(op.fill, op.before.dtype)
        _, height, width = op.before.chw

        def pad(x: Tensor, p: Tensor) -> Tensor:
            padded = fill.expand(len(x), *op.after.chw).clone(memory_format=torch.contiguous_format)
            padded[:, :, op.top : op.top + height, op.left : op.left + width] = x
            return padded

        return pad

    def _crop(self, op: ops.Crop) -> Apply:
        _, height, width = op.after.chw
        if op.corner:
            top, left = op.corner
            return lambda x, p: x[:, :, top : top + height, left : left + width].contiguous()

        def crop(x: Tensor, p: Tensor) -> Tensor:
            tops, lefts = p.long().unbind(1)
            windows = x.unfold(2, height, 1).unfold(3, width, 1)
            return windows[torch.arange(len(x), device=x.device), :, tops, lefts]

        return crop

    def _resize(self, op: ops.Resize) -> Apply:
        if op.filter.mode.startswith("nearest"):
            return self._resize_nearest(op)
        across, down = self._resize_axis(op, 3), self._resize_axis(op, 2)

        (_, height, width), (_, new_height, new_width) = op.before.chw, op.after.chw
        reorder = op.filter.may_go_down_first and height > new_height

        def resize(x: Tensor, p: Tensor) -> Tensor:
            boxes = p.long()
            if reorder and not op.scale and height - new_height > 2 * (width - new_width):
                return across(down(x, boxes), boxes)
            resized = down(across(x, boxes), boxes)
            if reorder and op.scale:
                down_first = boxes[:, 2] - new_height > (2 * (boxes[:, 3] - new_width)).clamp_(min=0)
                return torch.where(_each(down_first, x), across(down(x, boxes), boxes), resized)
            return resized if x.is_floating_point() else resized.round_().clamp_(0, 255).to(x.dtype)

        return resize

    def _resize_nearest(self, op: ops.Resize) -> Apply:
        """Only picks pixels, so it suits any dtype."""
        tables = [
            self._constant(
                resampling.taps(op.filter, 1 if op.scale else size, size, new).index[..., 0], torch.int64
            )
            for size, new in zip(op.before.shape[1:], op.after.shape[1:], strict=True)
        ]

        def resize(x: Tensor, p: Tensor) -> Tensor:
            rows, columns = tables
            if op.scale:
                top, left, tall, wide = p.long().unbind(1)
                rows, columns = rows[tall - 1] + top[:, None], columns[wide - 1] + left[:, None]
            offsets = (rows[:, :, None] * x.shape[3] + columns[:, None]).flatten(1)[:, None]
            return x.flatten(2).gather(2, offsets.expand(*x.shape[:2], -1)).view(-1, *op.after.shape)

        return resize

    def _resize_axis(self, op: ops.Resize, dim: int) -> Apply:
        """Gathers and sums, since a matrix product may run at reduced precision on a GPU."""
        size, outputs = op.before.shape[dim - 1], op.after.shape[dim - 1]
        table = resampling.taps(op.filter, 1 if op.scale else size, size, outputs)
        integers = op.filter.arithmetic != "float"
        dtype = torch.int32 if integers else _real(op.before.dtype)
        all_indices = self._constant(table.index.transpose(0, 2, 1), torch.int64)
        all_weights = self._constant(table.weight.transpose(0, 2, 1), dtype)
        all_bits = self._constant(table.bits, torch.int32)
        spread = (1, 1, -1) if dim == 3 else (1, -1, 1)

        def weighted_sum(x: Tensor, index: Tensor, weight: Tensor) -> Tensor:
            index = index.reshape(len(index), *spread).expand(*x.shape[:dim], -1, *x.shape[dim + 1 :])
            terms = x.gather(dim, index) * weight.reshape(len(weight), *spread)
            return torch.sum(terms.unflatten(dim, (-1, outputs)), dim, dtype=dtype)

        def along(x: Tensor, boxes: Tensor) -> Tensor:
            index, weight, bits = all_indices, all_weights, all_bits
            if op.scale:
                entry = boxes[:, dim] - 1
                index, weight, bits = index[entry] + boxes[:, dim - 2, None, None], weight[entry], bits[entry]
            together = max(1, _MOST_TERMS // (x.numel() // size * outputs))
            groups = zip(index.split(together, 1), weight.split(together, 1), strict=True)
            total = reduce(Tensor.add_, (weighted_sum(x, *group) for group in groups))
            if not integers:
                return total
            halves = total >> (_each(bits, x) - 1)
            return ((halves + 1) >> 1).clamp_(0, 255).to(torch.uint8)

        return along

    def _affine(self, op: ops.Affine) -> Apply:
        dtype = _real(op.before.dtype)
        _, height, width = op.before.chw
        xs = self._constant(np.arange(width) - (width - 1) / 2, dtype).view(1, 1, -1, 1)
        ys = self._constant(np.arange(height) - (height - 1) / 2, dtype).view(1, -1, 1, 1)
        # Outside the image grid_sample gives zeros already, but only bilinear edges fade twice.
        fill = self._channels(op.fill, dtype) if op.fill and (op.bilinear or any(op.fill)) else None
        mode = "bilinear" if op.bilinear else "nearest"

        def warp(x: Tensor, p: Tensor) -> Tensor:
            per_x, per_y, offset = p.to(dtype).reshape(-1, 1, 1, 2, 3).unbind(4)
            grid = (xs * per_x + ys * per_y).add_(offset)
            planes = x.to(dtype)
            if fill is not None:
                planes = functional.pad(planes, (0, 0, 0, 0, 0, 1), value=1.0)
            warped = functional.grid_sample(planes, grid, mode=mode, align_corners=False)
            if fill is not None:
                warped = torch.lerp(fill, warped[:, :-1], warped[:, -1:])
            return warped if x.is_floating_point() else warped.round_().to(x.dtype)

        return warp

    def _jitter(self, op: ops.Jitter) -> Apply:
        return lambda x, p: torch_colour.jitter(x, p, op)

    def _augment(self, op: edits.Augment) -> Apply:
        fill = self._channels(op.fill, torch.uint8)

        def augment(x: Tensor, p: Tensor) -> Tensor:
            for turn in p.split(edits.TURN, 1):
                x = torch_edits.apply_turn(x, turn, op.policy, fill)
            return x

        return augment

    _warp = _augment

    def _blur(self, op: ops.Blur) -> Apply:
        """Sums shifted copies, since a convolution may run at reduced precision on a GPU."""
        across, down = op.taps

        def blur(x: Tensor, p: Tensor) -> Tensor:
            image = functional.pad(x.to(_real(x.dtype)), [across // 2] * 2 + [down // 2] * 2, "reflect")
            for dim, weights in zip((3, 2), p.to(image.dtype).split(op.taps, 1), strict=True):
                total = torch.zeros_like(image.narrow(dim, 0, x.shape[dim]))
                for tap, weight in enumerate(weights.unbind(1)):
                    total.addcmul_(image.narrow(dim, tap, x.shape[dim]), _each(weight, x))
                image = total
            return image if x.is_floating_point() else image.round_().to(x.dtype)

        return blur

    def _gray(self, op: ops.Gray) -> Apply:
        return lambda x, p: torch.cat([torch_colour.gray(x, op.style)] * op.after.shape[0], 1)

    def _erase(self, op: ops.Erase) -> Apply:
        _, height, width = op.before.chw
        rows = self._constant(np.arange(height), torch.float32).view(-1, 1)
        columns = self._constant(np.arange(width), torch.float32)
        value = None if op.value is None else self._channels(op.value, op.before.dtype)
        self._noisy |= value is None

        def erase(x: Tensor, p: Tensor) -> Tensor:
            top, left, tall, wide = (_each(side, x) for side in p[:, :4].unbind(1))
            inside = ((rows >= top) & (rows < top + tall)) & ((columns >= left) & (columns < left + wide))
            return torch.where(inside, self._noise_like(x) if value is None else value, x)

        return erase

    def _noise_like(self, x: Tensor) -> Tensor:
        generator = torch.Generator("cpu" if x.is_meta else x.device)
        generator.manual_seed(int(self._seeds.integers(1 << 62)))
        return torch.randn(x.shape, dtype=x.dtype, device=x.device, generator=generator)

    def _tofloat(self, op: ops.ToFloat) -> Apply:
        if op.scaling == "divide":
            # Given a plain number, CUDA multiplies by its reciprocal, which changes the last bit.
            levels = self._constant(255, torch.float32)
            return lambda x, p: _as_float(x).div_(levels)
        return lambda x, p: _as_float(x) if op.scaling == "none" else _as_float(x).mul_(1 / 255)

    def _tobytes(self, op: ops.ToBytes) -> Apply:
        return lambda x, p: (x * op.factor).to(torch.uint8)

    def _normalize(self, op: ops.Normalize) -> Apply:
        mean, std = self._channels(op.mean, op.before.dtype), self._channels(op.std, op.before.dtype)
        return lambda x, p: (x - mean).div_(std)

    def _cast(self, op: ops.Cast) -> Apply:
        return lambda x, p: op.transform(x)


def _real(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype.is_floating_point else torch.float32


def _as_float(x: Tensor) -> Tensor:
    return x.to(torch.float32, memory_format=torch.contiguous_format)


def _each(values: Tensor, images: Tensor) -> Tensor:
    """One value for each image, shaped to broadcast over it."""
    return values.view(-1, *[1] * (images.ndim - 1))
