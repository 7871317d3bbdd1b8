"""One turn of `edits.Augment` with torch. Each edit is worked out for all images, and each keeps its own."""

import torch
from torch import Tensor
from torch.nn import functional

from truestep.loader.transforms import edits
from truestep.loader.transforms.edits import Policy


def apply_turn(images: Tensor, params: Tensor, policy: Policy, fill: Tensor) -> Tensor:
    turn = params[:, :, None, None, None].unbind(1)
    kind, value = turn[edits.KIND], turn[edits.VALUE]
    if policy.warps:
        matrix = params[:, edits.MATRIX :].reshape(-1, 2, 4, 1, 1)
        warps = (turn[edits.ON_NEAREST] + turn[edits.ON_SMOOTH]) != 0
        for radius in set(policy.filters):
            warped, inside = _smooth(images, matrix, radius) if radius else _nearest(images, matrix)
            warped = torch.where(inside, warped, fill)
            images = torch.where(warps & (turn[edits.RADIUS] == radius), warped, images)
    if policy.has(*range(edits.BRIGHTNESS, edits.SHARPNESS + 1)):
        blends = (kind >= edits.BRIGHTNESS) & (kind <= edits.SHARPNESS)
        images = torch.where(blends, blend(images, kind, value, sharpens=True), images)
    if policy.has(*range(edits.POSTERIZE, edits.INVERT + 1)):
        levels = images.flatten(2).long()
        images = _tables(levels, kind[:, 0], value[:, 0].long()).gather(2, levels).view(images.shape)
    return images


def pil_gray(images: Tensor) -> Tensor:
    if images.shape[1] == 1:
        return images.int()
    red, green, blue = images.int().split(1, 1)
    total: Tensor = (red * 19595).add_(green, alpha=38470).add_(blue, alpha=7471)
    return total.add_(1 << 15) >> 16


def _positions(images: Tensor, matrix: Tensor) -> tuple[Tensor, ...]:
    """The input's x and y for each output pixel, in the matrix's dtype."""
    rows, columns = (
        torch.arange(size, device=images.device, dtype=matrix.dtype) for size in images.shape[2:]
    )
    per_column, per_row, whole, fraction = matrix.unbind(2)
    return tuple((per_column * columns + (per_row * rows[:, None] + whole + fraction)).split(1, 1))


def _inside(images: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return (x >= 0) & (x < images.shape[3]) & (y >= 0) & (y < images.shape[2])


def _pixels(images: Tensor, x: Tensor, y: Tensor) -> Tensor:
    _, channels, height, width = images.shape
    offsets = (y.clamp(0, height - 1) * width + x.clamp(0, width - 1)).long().flatten(2)
    return images.flatten(2).gather(2, offsets.expand(-1, channels, -1)).view(images.shape)


def _nearest(images: Tensor, matrix: Tensor) -> tuple[Tensor, Tensor]:
    x, y = (axis >> 16 for axis in _positions(images, (matrix * edits.FIXED_ONE).int()))
    return _pixels(images, x, y), _inside(images, x, y)


def _smooth(images: Tensor, matrix: Tensor, radius: int) -> tuple[Tensor, Tensor]:
    x, y = _positions(images, matrix)
    left, top = (x - 0.5).floor(), (y - 0.5).floor()
    columns, rows, taps = left.long(), top.long(), range(1 - radius, 1 + radius)
    lines = [
        _between([_pixels(images, columns + dx, rows + dy).float() for dx in taps], x - 0.5 - left)
        for dy in taps
    ]
    return _between(lines, y - 0.5 - top).clamp_(0, 255).to(torch.uint8), _inside(images, x, y)


def _between(values: list[Tensor], part: Tensor) -> Tensor:
    if len(values) == 2:
        return values[0] + (values[1] - values[0]) * part
    a, b, c, d = values
    return b + part * (c - a + part * (2 * (a - b) + c - d + part * (b - a + d - c)))


def blend(images: Tensor, kind: Tensor, factor: Tensor, *, sharpens: bool) -> Tensor:
    """Mix each image with black, its grey, its mean, or a softened copy."""
    gray, area = pil_gray(images), images.shape[2] * images.shape[3]
    mean = (2 * gray.sum((1, 2, 3), keepdim=True) + area) // (2 * area)
    own = images.float()
    other = torch.where(kind == edits.COLOR, gray, mean * (kind == edits.CONTRAST))
    if sharpens:
        soft = own.clone()
        if min(images.shape[2:]) > 2:
            around = functional.avg_pool2d(own, 3, 1, divisor_override=1)
            soft[..., 1:-1, 1:-1] = ((around + 4 * own[..., 1:-1, 1:-1]) / 13).round_()
        other = torch.where(kind == edits.SHARPNESS, soft, other)
    return (other + factor * (own - other)).clamp_(0, 255).to(torch.uint8)


def _tables(pixels: Tensor, kind: Tensor, value: Tensor) -> Tensor:
    """For each channel of each image, what each level becomes."""
    levels = torch.arange(256, device=pixels.device)
    counts = pixels.new_zeros((*pixels.shape[:2], 256)).scatter_add_(2, pixels, torch.ones_like(pixels))
    low, high = torch.aminmax(pixels, dim=2, keepdim=True)
    step = (pixels.shape[2] - counts.gather(2, high)) // 255
    equalized = (counts.cumsum(2) - counts + step // 2) // step.clamp(min=1)
    dropped = (8 - value).clamp(0, 8)
    tables = levels.expand_as(counts)
    for applies, table in (
        (kind == edits.POSTERIZE, levels >> dropped << dropped),
        (((kind == edits.SOLARIZE) & (levels >= value)) | (kind == edits.INVERT), 255 - levels),
        ((kind == edits.SOLARIZE_ADD) & (levels < 128), levels + value),
        ((kind == edits.AUTOCONTRAST) & (high > low), (levels - low) * 255 // (high - low).clamp(min=1)),
        ((kind == edits.EQUALIZE) & (step > 0), equalized),
    ):
        tables = torch.where(applies, table, tables)
    return tables.clamp(0, 255).to(torch.uint8)
