"""What an observed run is asked to do."""

from msgspec import Struct


class Watch(Struct, frozen=True, kw_only=True):
    folder: str  # where it leaves what it saw
