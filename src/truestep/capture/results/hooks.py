"""What a trial's process calls before the script starts. Neither imports torch ahead of the script."""

from collections.abc import Callable

from truestep.capture.hooks.patches import Patches
from truestep.capture.results.plan import Watch


def seed_alike(patches: Patches) -> None:
    """Have every run draw the same random numbers, where the script leaves that to chance."""


def observe(watch: Watch, patches: Patches) -> Callable[[], None]:
    """Returns what saves the observations, once the script has ended or been stopped."""
    raise NotImplementedError
