"""Grey and ColorJitter with torch, by torchvision's formulas for tensors or by PIL's."""

import torch
from torch import Tensor

from truestep.loader.transforms import edits, ops, torch_edits


def gray(images: Tensor, style: ops.Style) -> Tensor:
    if style == "pil":
        return torch_edits.pil_gray(images).to(images.dtype)
    return _luminance(_as_real(images), style == "v2").to(images.dtype)


def jitter(images: Tensor, params: Tensor, op: ops.Jitter) -> Tensor:
    pil, whole = op.style == "pil", not images.is_floating_point()
    image = images if pil else _as_real(images)
    turns = params.to(torch.promote_types(image.dtype, params.dtype)).reshape(len(images), -1, 2, 1, 1, 1)
    for at, turn in enumerate(turns.unbind(1)):
        which, factor = turn.unbind(1)
        if op.ranges[ops.HUE] and at == op.blends:
            image = (
                _shift_pil_hue(image, factor) if pil else _shift_hue(image, factor, whole, op.style == "v2")
            )
        elif pil:
            kind = torch.where(which == ops.CONTRAST, edits.CONTRAST, edits.BRIGHTNESS)
            kind = torch.where(which == ops.SATURATION, edits.COLOR, kind)
            image = torch_edits.blend(image, kind, factor, sharpens=False)
        else:
            image = _blend(image, which, factor, op, whole)
    return image.to(images.dtype)


def _as_real(images: Tensor) -> Tensor:
    return images if images.is_floating_point() else images.float()


def _luminance(image: Tensor, fused: bool) -> Tensor:
    if image.shape[1] == 1:
        return image
    red, green, blue = image.chunk(3, 1)
    if fused:
        return (red * 0.2989).add_(green, alpha=0.587).add_(blue, alpha=0.114)
    return red * 0.2989 + green * 0.587 + blue * 0.114


def _blend(image: Tensor, which: Tensor, factor: Tensor, op: ops.Jitter, whole: bool) -> Tensor:
    """Brightness, contrast and saturation each mix the image with another: black, its mean, its grey."""
    mixed, v2 = image * factor, op.style == "v2"
    if op.ranges[ops.CONTRAST] or op.ranges[ops.SATURATION]:
        grey = _luminance(image, v2)
        grey = grey.floor() if whole else grey
        mean = grey.mean((1, 2, 3), keepdim=True) * (which == ops.CONTRAST)
        other = torch.where(which == ops.SATURATION, grey, mean)
        mixed = mixed.addcmul_(other, 1 - factor) if v2 else mixed.add_(other * (1 - factor))
    if whole:
        return mixed.clamp_(0, 255).floor_()
    return torch.where(which == ops.SKIP, image, mixed.clamp_(0, 1))


def _shift_hue(image: Tensor, shift: Tensor, whole: bool, v2: bool) -> Tensor:
    if whole:
        image = image * (1 / 255) if v2 else image / 255
    low, value = torch.aminmax(image, dim=1, keepdim=True)
    flat = low == value
    spread = value - low
    saturation = spread / value.masked_fill(flat, 1)
    red, green, blue = ((value - image) / spread.masked_fill_(flat, 1)).split(1, 1)
    sixths = torch.where(red == 0, blue - green, torch.where(green == 0, red + 2 - blue, green + 4 - red))
    hue = (sixths * (1 / 6) if v2 else sixths / 6).add_(1).fmod_(1).add_(shift).remainder_(1).mul_(6)
    sector = hue.floor()
    part = hue - sector
    rest = 1 - saturation
    rising = saturation * part + rest if v2 else 1 - saturation * (1 - part)
    levels = torch.cat(
        [value, torch.cat([1 - saturation * part, rest, rising], 1).mul_(value).clamp_(0, 1)], 1
    )
    image = _by_sector(levels, sector)
    return image.mul_(255.999).floor_() if whole else image


def _shift_pil_hue(image: Tensor, shift: Tensor) -> Tensor:
    """PIL truncates hue and saturation to bytes, so its mix of single and double precision shows."""
    double = torch.float32 if image.is_mps else torch.float64
    low, value = torch.aminmax(image.float(), dim=1, keepdim=True)
    # Given a plain number, CUDA multiplies by its reciprocal.
    spread, six, full = (
        value - low,
        value.new_full((), 6, dtype=double),
        value.new_full((), 255, dtype=double),
    )
    saturation = ((spread / value.clamp(min=1)).to(double) * 255).floor_().div_(full).float()
    red, green, blue = ((value - image) / spread.clamp_(min=1)).to(double).split(1, 1)
    sixths = torch.where(red == 0, blue - green, torch.where(green == 0, red + 2 - blue, green + 4 - red))
    hue = (sixths.float().to(double) / six + 1).fmod_(1).float().to(double).mul_(255).floor_()
    hue = hue.add_((shift.to(double) * 255).trunc()).remainder_(256).mul_(6).div_(full)
    sector = hue.floor()
    part = (hue - sector).float()
    lost = [(saturation * part).to(double), saturation.to(double), saturation * (1 - part.to(double))]
    levels = (1 - torch.cat(lost, 1)).mul_(value).add_(0.5)
    return _by_sector(torch.cat([value.to(torch.uint8), levels.to(torch.uint8)], 1), sector)


def _by_sector(levels: Tensor, sector: Tensor) -> Tensor:
    # Round the colour wheel, red takes levels 0, 1, 2, 2, 3, 0; green and blue follow two sectors apart.
    place = (sector - torch.arange(0, 6, 2, device=levels.device).view(3, 1, 1)).nan_to_num_().long() % 6
    return levels.gather(1, (place - (place > 2).long()) % 4)
