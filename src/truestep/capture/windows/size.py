"""How many events an open window holds. The profiler tells only once it has stopped, so this is an estimate.

Stopping takes about 3.4 kB of memory for each event, which is what limits a window.
"""

import sys
from time import perf_counter_ns, thread_time_ns

import torch

from truestep.capture.memory.usage import heap_in_use, resident
from truestep.capture.windows.line_tracer import LineTracer

MOST_EVENTS = 60_000  # about 200 MB as the profiler stops
# Measured on small operators, which make the most of them.
_EVENT_NS = 3_000  # for one, under the profiler. Views can be three times as quick, which the heap shows.
_EVENT_BYTES = 450  # held for one until the profiler stops
_PER_LINE = 10  # at most, for a line or a call in Python
_PER_NODE = 9  # in the backward pass, for each node of the graph
_WITH_LAUNCHES = 1.5  # on a device, launches and kernels are events too


def graph_nodes() -> int:
    """How many autograd nodes this thread has made."""
    count: int = torch._C._autograd._get_sequence_nr()
    return count


def backward_events(nodes: float, on_device: bool) -> float:
    return nodes * _PER_NODE * (_WITH_LAUNCHES if on_device else 1)


class WindowSize:
    def __init__(self, tracer: LineTracer, on_device: bool, scale: float) -> None:
        """`scale` corrects the estimate for Python's part, by what earlier windows really held."""
        self.waited = 0  # time in calls too long to be small operators, as the sampler saw it
        self._tracer = tracer
        self._on_device = on_device
        self._scale = scale
        self._busy = thread_time_ns()
        self._opened, self._nodes, self._heap = perf_counter_ns(), graph_nodes(), heap_in_events()

    @property
    def from_python(self) -> float:
        """Both the time and the lines run put a bound on it. Python that calls no operator is quick."""
        busy = min(perf_counter_ns() - self._opened - self.waited, thread_time_ns() - self._busy)
        events = (busy - 2 * self._tracer.cost) / _EVENT_NS
        if self._tracer.is_tracing:
            events = min(events, _PER_LINE * (self._tracer.events + self._tracer.calls))
        return max(events, 0) * self._scale

    @property
    def from_backward(self) -> float:
        """Counted as the graph is built, since a backward pass cannot be stopped halfway."""
        return backward_events(graph_nodes() - self._nodes, self._on_device)

    @property
    def events(self) -> float:
        return self.from_python + self.from_backward

    def may_exceed(self, events: float, times: float = 1) -> bool:
        """By the heap, which alone shows the operators inside one call into C, as a GRU's.

        It also shows what the program itself has kept meanwhile, and the buffers of CUDA's profiling library.
        """
        has_had_time = perf_counter_ns() - self._opened > events * _EVENT_NS
        return has_had_time and heap_in_events() - self._heap > times * events


def heap_in_events() -> float:
    """How many events would take the memory that is in use. Before glibc 2.33, what is resident stands in."""
    return (heap_in_use() or resident()) / _EVENT_BYTES if sys.platform == "linux" else 0.0
