"""Everything that watches a run's results, put together once the script has imported torch."""

import contextlib
from collections.abc import Callable, Iterator

from truestep.capture.hooks.patches import Patches
from truestep.capture.results.alignment import align, generators_now, masks_are_fair, reseed
from truestep.capture.results.batches import BatchWatcher
from truestep.capture.results.calls import CallWatcher
from truestep.capture.results.holding import HeldWeights
from truestep.capture.results.notes import Notes
from truestep.capture.results.plan import DENSE, Watch
from truestep.capture.results.seen import END, Seen
from truestep.capture.results.updates import UpdateWatcher
from truestep.capture.results.variables import note_results, note_state

_STATE_EVERY = 4  # a look at every buffer is dear, so the count of updates grows by this factor between two


class Observer:
    def __init__(self, watch: Watch, patches: Patches, seen: Seen, on_begin: Callable[[], None]) -> None:
        """`on_begin` is called at the first batch or model call."""
        self._watch, self._seen, self._on_begin = watch, seen, on_begin
        self._notes, self._weights = Notes(seen), HeldWeights(watch.nudge)
        self._has_begun, self._fetches = False, 0
        self._generators: int | None = None  # as they were when the loop last had its turn
        self._next_state = 1
        if watch.aligned:
            align(patches)
        self.batches = BatchWatcher(patches, self._notes, watch, self._fetching)
        CallWatcher(patches, self._notes, self._weights, self._begin)
        UpdateWatcher(patches, self._notes, self._weights, watch.holds, self._updated)

    def _begin(self) -> None:
        if not self._has_begun:
            self._has_begun, self._generators = True, generators_now()
            self._on_begin()

    @contextlib.contextmanager
    def _fetching(self) -> Iterator[None]:
        """What a loader draws or calls is no part of a step."""
        self._begin()
        self._note_draws()
        was_fetching, self._notes.fetching = self._notes.fetching, True
        try:
            yield
        finally:
            self._notes.fetching, self._fetches = was_fetching, self._fetches + 1
            self._generators = generators_now() if self._fetches < DENSE else None

    def _note_draws(self) -> None:
        if self._generators is not None:
            self._seen.draws |= self._generators != generators_now()

    def _updated(self) -> None:
        self._begin()
        self._seen.updates += 1
        if self._seen.updates == self._next_state:
            self._next_state *= _STATE_EVERY
            note_state(self._notes, self._weights, self._seen.updates)
        if self._watch.aligned:
            reseed(f"update {self._seen.updates}")

    def finish(self) -> None:
        self._note_draws()
        self._notes.fetching = True
        if self._watch.aligned and not masks_are_fair():
            self._seen.doubt = "dropout no longer keeps the share that it is asked to"
        note_state(self._notes, self._weights, END)
        if not self._seen.updates:
            note_results(self._notes)
