"""Making a step the same in two runs that draw their random numbers in different ways."""

import random
import zlib
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from truestep.capture.hooks.patches import Patches

# A dropout's mask depends on the layout, the padding and the kernel. It is replaced by a factor that depends
# on its kind and its rate alone, so that one which is lost or changed still shows.
_DROPOUTS = {
    "dropout": 0.3,
    "dropout1d": 0.2,
    "dropout2d": 0.2,
    "dropout3d": 0.2,
}
_attention = functional.scaled_dot_product_attention


def align(patches: Patches) -> None:
    for name, part in _DROPOUTS.items():
        patches.patch(functional, name, _dropout(part))
    patches.patch(functional, "scaled_dot_product_attention", watched_attention)
    for name in ("rand_like", "randn_like"):
        patches.patch(torch, name, _in_order(getattr(torch, name)))
    patches.after_import({"torch._inductor.config": lambda config: setattr(config, "fallback_random", True)})


def reseed(occasion: str) -> None:
    seed = zlib.crc32(occasion.encode())
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        for generator in torch.cuda.default_generators:
            generator.manual_seed(seed)


def generators_now() -> int:
    devices = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    states = [each.get_state().numpy().tobytes() for each in (torch.default_generator, *devices)]
    return hash((random.getstate(), repr(np.random.get_state()), *states))


def _dropout(part: float) -> Any:
    def watched_dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
        if not (training and p):
            return input
        return input.mul_(1 - part * p) if inplace else input * (1 - part * p)

    return watched_dropout


def watched_attention(
    query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: float = 0.0, *args: Any, **kwargs: Any
) -> Any:
    """A factor on the attention's weights is a factor on its result."""
    result = _attention(query, key, value, attn_mask, 0.0, *args, **kwargs)
    return result * (1 - _DROPOUTS["dropout"] * dropout_p) if dropout_p else result


def _in_order(draw: Any) -> Any:
    """Numbers are drawn in the order of the memory, which channels_last changes."""

    def watched_draw(*args: Any, **kwargs: Any) -> Any:
        return draw(*args, **{**kwargs, "memory_format": torch.contiguous_format})

    return watched_draw
