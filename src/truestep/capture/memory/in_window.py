"""A window's memory: each allocation on the device, and what the older ones are."""

import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

import torch

from truestep.capture.facts.flow import FlowReader
from truestep.capture.memory.census import Census
from truestep.capture.memory.tensors import lasting_of
from truestep.capture.memory.usage import CPU
from truestep.capture.stacks.places import Places
from truestep.trace.saved.memory import Lasting, WindowMemory


def memory_of(
    flow: FlowReader, modules: Iterable[Any], optimizers: Sequence[Any], places: Places, device: torch.device
) -> WindowMemory | None:
    """None if nothing was allocated there, as when a CUDA graph is replayed."""
    if not (changes := flow.changes.get(device)):
        return None
    newer = flow.allocated()
    census = Census(places.code, device, known=newer)
    census.set_aside(lasting_of(modules, optimizers))
    census.take(places.user_frames(sys._getframe()))
    memory = WindowMemory(
        device=str(device), changes=changes, holdings=census.holdings(), optimizers=len(optimizers)
    )
    older = Counter[Lasting]()
    for address, (role, size) in census.lasting.items():
        if address in newer:
            memory.newer[newer[address]] = role
        else:
            older[role] += size
    memory.older, memory.reserved = dict(older), flow.reserved[device]
    if device == CPU:  # its own total covers only what some profiler has seen allocated
        memory.changes = [each for each in changes if each.block >= 0]
        totals = accumulate(each.bytes for each in memory.changes)
        base = older.total() + census.total("device")
        for change, total in zip(memory.changes, totals, strict=True):
            change.total = base + total
    return memory
