"""Notice, during an epoch, that a traced dataset's own __getitem__ must take over."""

import warnings
from typing import Any

from torch.utils.data import DataLoader

from truestep.loader.keys import key_types, leaf_keys
from truestep.loader.order import Run
from truestep.loader.plan import Plan
from truestep.loader.tracing.graph import Assumption, Deviation

_CHANGED = "truestep.Loader reads the rest a sample at a time, since the dataset changed during the epoch."


class Watch:
    def __init__(self, plan: Plan, loader: DataLoader[Any]) -> None:
        self._parts = [part for part in plan.parts if part.trace]
        self._guards = [part.trace.guards for part in self._parts if part.trace and plan.watched]
        self._changed = False
        self._key_types = key_types([0 if plan.key is None else plan.key])
        marker = object()
        self._sees_keys = any(key is marker for key in leaf_keys(loader.dataset, marker))

    def refuses(self, run: Run) -> bool:
        """Whether the indices are unlike those that the method was traced with."""
        if self._sees_keys and run.keys is not None and key_types(run.keys) != self._key_types:
            return True
        return self._changed

    def holds(self) -> bool:
        """False from the first change to anything that a trace took as fixed."""
        for guards in self._guards:
            if not self._changed and not guards.hold():
                self._changed = True
                warnings.warn(_CHANGED, stacklevel=1)
        return not self._changed

    def note(self, deviation: Deviation) -> None:
        if deviation.args and isinstance(broken := deviation.args[0], Assumption):
            for part in self._parts:
                if (
                    part.tracer
                    and part.trace
                    and any(each is broken for each in part.trace.program.assumptions)
                ):
                    part.tracer.distrust(broken)
