"""How much memory this process can still take."""

from contextlib import suppress

import torch

from truestep.host_memory import free_on_host


def available(device: torch.device) -> float:
    """Bytes, or infinity where the system does not say."""
    if device.type == "cuda":
        free = torch.cuda.mem_get_info(device)[0]
        with suppress(RuntimeError):  # a custom allocator keeps no count
            free += torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return free
    return free_on_host() if device.type == "cpu" else float("inf")
