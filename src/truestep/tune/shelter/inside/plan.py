"""What the shelter tells a warden."""

from typing import NamedTuple

# The ways. The last two send Python's file calls to a mirror, and the last has nothing to enforce that.
OVERLAY, USER_OVERLAY, LANDLOCK, REDIRECT = "overlay", "user-overlay", "landlock", "redirect"
MIRRORED = (LANDLOCK, REDIRECT)


class Confinement(NamedTuple):
    way: str
    command: list[str]
    environment: dict[str, str]
    sources: dict[str, str]  # a real path, and the file in `private` that stands in for it
    named: list[str]  # the caller's arguments, among which may be folders that the program writes to
    folder: str  # in which the program starts
    temporary: str  # the user's folder for temporary files
    scratch: str
    private: str  # the run's own folder, which goes when it ends
    seconds: float
    output: int  # a file descriptor
    lifeline: int  # the janitor's input, held so that the shelter's folder goes only after the last writer
    caller: int  # a process id
