"""Ctrl-C ends the trials, and must never cost the patch."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager


class Interrupts:
    """Only the first is raised, and only where that is allowed. Launchers often pass one on twice."""

    def __init__(self) -> None:
        self._came = self._is_allowed = False

    def install(self) -> None:
        """A scheduler's time limit, or a lost connection, ends the trials as Ctrl-C does."""
        for name in ("SIGINT", "SIGTERM", "SIGHUP"):
            number = getattr(signal, name, None)
            if number and signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self.on_signal)

    def on_signal(self, *_: object) -> None:
        self._came = True
        self._raise_if_due()

    @contextmanager
    def allowed(self) -> Iterator[None]:
        try:
            self._is_allowed = True
            self._raise_if_due()
            yield
        finally:
            self._is_allowed = False

    def _raise_if_due(self) -> None:
        if self._came and self._is_allowed:
            self._is_allowed = False
            raise KeyboardInterrupt
