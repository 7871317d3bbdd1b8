"""What the shelter tells a warden."""

from typing import NamedTuple


class Confinement(NamedTuple):
    way: str
    command: list[str]
    environment: dict[str, str]
    sources: dict[str, str]  # a real path, and the file in `private` that stands in for it
    folder: str  # in which the program starts
    scratch: str
    private: str  # the run's own folder, which goes when it ends
    seconds: float
    output: int  # a file descriptor
    caller: int  # a process id
