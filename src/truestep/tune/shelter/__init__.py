"""Running a program so that nothing it writes reaches the user's files, and nothing of it is left."""

from collections.abc import Mapping, Sequence
from pathlib import Path


class Shelter:
    """A context manager. Entering raises `InputError` where files cannot be protected, unless `unprotected`."""

    scratch: Path  # the one folder in which a program's writes last, until the shelter is left
    protects: bool  # False where only `unprotected` let it be entered

    def __init__(self, unprotected: bool = False) -> None:
        raise NotImplementedError

    def __enter__(self) -> "Shelter":
        raise NotImplementedError

    def __exit__(self, *_: object) -> None:
        raise NotImplementedError

    def run(
        self,
        command: Sequence[str],
        sources: Mapping[Path, bytes],
        output: Path,
        seconds: float,
        environment: Mapping[str, str] = {},
    ) -> int | None:
        """The exit status as `subprocess` gives it, or None if it was killed after `seconds`.

        The program starts in the present folder, with no input. It sees the user's files as they are, but
        for `sources`, and what it writes to them only it sees. Both its streams go to `output`.
        However this ends, Ctrl-C included, no process of the program's is left.
        """
        raise NotImplementedError
