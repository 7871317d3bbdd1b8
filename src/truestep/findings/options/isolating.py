"""Options read code of every kind, and one that fails on some must not cost the rest."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import TypeVar

from truestep.findings.model import Finding

_Subject = TypeVar("_Subject")


def each_apart(subject: _Subject, *options: Callable[[_Subject], Iterable[Finding]]) -> Iterator[Finding]:
    for option in options:
        with suppress(Exception):
            yield from option(subject)
