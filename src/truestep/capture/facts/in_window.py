"""Gathering a window's facts, once its profiler has stopped."""

from collections.abc import Callable
from typing import Any

import msgspec
import torch

from truestep.capture.facts import subnormals
from truestep.capture.facts.flow import FlowReader
from truestep.capture.facts.origins import Origins
from truestep.capture.facts.replicas import replicas
from truestep.capture.facts.values import UNREADABLE, ValueWatcher
from truestep.capture.facts.weights import Weights
from truestep.capture.memory.in_window import memory_of
from truestep.capture.memory.usage import device_at
from truestep.capture.steps.device_clock import DeviceClock
from truestep.capture.windows.line_tracer import LineTracer
from truestep.trace.saved.window_facts import WindowFacts


class FactFinder:
    def __init__(
        self,
        tracer: LineTracer,
        origins: Origins,
        values: ValueWatcher,
        device: DeviceClock,
        warn: Callable[[str], None],
    ) -> None:
        self._device = device
        self._tracer, self._origins, self._values, self._warn = tracer, origins, values, warn

    def encoded(self, profiled: Any) -> bytes | None:
        """`profiled` is what the profiler gave. Its events are no public part of torch, and may change."""
        try:
            with torch._C.DisableTorchFunction():
                return msgspec.json.encode(self._facts(profiled))
        except UNREADABLE as error:
            cause = f"{type(error).__name__}: {error}".partition("\n")[0]
            self._warn(f"The tensors of a detailed window could not be followed ({cause}).")
            return None

    def _facts(self, profiled: Any) -> WindowFacts:
        facts = WindowFacts()
        flow = FlowReader(facts)
        flow.read(profiled.experimental_event_tree())
        weights = Weights(facts, flow, self._origins)
        weights.read(self._tracer.modules(), self._origins.alive(torch.optim.Optimizer))
        facts.replicas = replicas(self._tracer.modules(), self._origins)
        self._values.read(facts, flow)
        if delay_ns := subnormals.delay_ns():
            optimizers = self._origins.alive(torch.optim.Optimizer)
            facts.values.tiny += subnormals.lasting_tiny(flow, weights.tensors, optimizers)
            facts.values.tiny_delay_ns = delay_ns
        modules = [*(each for _, each in self._tracer.modules()), *self._origins.alive(torch.nn.Module)]
        device = device_at(self._device.index)
        facts.memory = memory_of(flow, modules, self._origins.optimizers(), self._tracer.places, device)
        return facts
