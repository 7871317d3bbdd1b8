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
_DROPOUTS = {"dropout": 0.3, "dropout1d": 0.2, "dropout2d": 0.2, "dropout3d": 0.2}
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_RATE, _COUNT, _ERROR = 0.3, 100_000, 0.01  # a mask's mean is known to 0.002, so that is five errors
_attention, _real_dropout = functional.scaled_dot_product_attention, functional.dropout
_bernoulli = torch.Tensor.bernoulli_


def align(patches: Patches) -> None:
    for name, part in _DROPOUTS.items():
        patches.patch(functional, name, _dropout(part))
    patches.patch(functional, "scaled_dot_product_attention", watched_attention)
    for name in _RECURRENT:
        patches.patch(torch._VF, name, _recurrent(getattr(torch._VF, name)))
    for name in ("rand_like", "randn_like"):
        patches.patch(torch, name, _in_order(getattr(torch, name)))
    patches.patch(torch.Tensor, "bernoulli_", watched_bernoulli)
    patches.after_import({"torch._inductor.config": lambda config: setattr(config, "fallback_random", True)})


def masks_are_fair() -> bool:
    """The kernels that `align` keeps out of the steps, and that an edit may have replaced."""
    ones = torch.ones(_COUNT, dtype=torch.float32, device="cpu")
    dropped = _real_dropout(ones, _RATE)
    means = dropped.mean() - 1, (dropped == 0).float().mean() - _RATE, _bernoulli(ones, _RATE).mean() - _RATE
    return all(abs(each) < _ERROR for each in means)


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


def _recurrent(layers: Any) -> Any:
    def watched_layers(*args: Any) -> Any:
        at = 5 if isinstance(args[3], bool) else 6  # a packed sequence takes two arguments
        count, rate, training = args[at - 1 : at + 2]
        output, *states = layers(*args[:at], 0.0, *args[at + 1 :])
        return output * (1 - _DROPOUTS["dropout"] * rate * training * (count > 1)), *states

    return watched_layers


def watched_bernoulli(tensor: torch.Tensor, p: Any = 0.5, *, generator: Any = None) -> torch.Tensor:
    return tensor.copy_(torch.rand(tensor.shape, device=tensor.device, generator=generator) < p)


def _in_order(draw: Any) -> Any:
    """Numbers are drawn in the order of the memory, which channels_last changes."""

    def watched_draw(*args: Any, **kwargs: Any) -> Any:
        return draw(*args, **{**kwargs, "memory_format": torch.contiguous_format})

    return watched_draw
