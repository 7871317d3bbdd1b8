"""Fixed numbers wherever the script would take a seed from the system."""

import os
import random
import sys
import zlib
from collections import Counter
from typing import Any

from truestep.capture.hooks.patches import Patches
from truestep.capture.stacks.frames import frames_from, module_of

_PASSING = ("random.", "numpy.random.", "truestep.capture.")  # modules that seed on behalf of their caller


class FixedSeeds:
    """Each module has a series of its own, so that one which only an edit imports shifts no other's."""

    def __init__(self, patches: Patches) -> None:
        self._patches = patches
        self._given = Counter[str]()
        self._lineage, self._forks = "", 0
        self._in_python()
        patches.after_import({"numpy.random": self._in_numpy, "torch": self._in_torch})
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self._before_fork, after_in_child=self._in_child)

    def _next(self) -> int:
        callers = map(module_of, frames_from(sys._getframe(1)))
        caller = next((each for each in callers if not f"{each}.".startswith(_PASSING)), "")
        if caller == "tempfile":  # its names must differ from those of other runs
            return int.from_bytes(os.urandom(4), "big")
        self._given[caller] += 1
        return zlib.crc32(f"{self._lineage} {caller} {self._given[caller]}".encode())

    def _in_python(self) -> None:
        plain, shared = random.Random.seed, random.seed.__self__  # type: ignore[attr-defined]

        def seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            plain(generator, self._next() if a is None else a, version)

        self._patches.patch(random.Random, "seed", seed)
        self._patches.patch(random, "seed", shared.seed)
        random.seed(0)

    def _in_numpy(self, module: Any) -> None:
        module.seed(0)
        self._patches.patch(module.bit_generator, "randbits", lambda _bits: self._next())

    def _in_torch(self, torch: Any) -> None:
        def seed() -> int:
            torch.manual_seed(chosen := self._next())
            return chosen

        torch.manual_seed(0)
        for owner in (torch, torch.random):
            self._patches.patch(owner, "seed", seed)

    def _before_fork(self) -> None:
        self._forks += 1

    def _in_child(self) -> None:
        """Python has just seeded it from the system."""
        if self._patches.in_place:
            self._lineage, self._forks = f"{self._lineage}.{self._forks}", 0
            random.seed(self._lineage)


class OverruledSeeds:
    """A script may take its seed from the clock. Until `end`, the nth seed that it sets is replaced by n."""

    def __init__(self, patches: Patches) -> None:
        self._patches = patches
        self._numbers: dict[int, int] | None = {}
        self._overrule(random, "seed")
        patches.after_import({"numpy.random": self._in_numpy, "torch": self._in_torch})

    def end(self) -> None:
        self._numbers = None

    def _in_numpy(self, module: Any) -> None:
        self._overrule(module, "seed")
        self._overrule(module, "default_rng")

    def _in_torch(self, torch: Any) -> None:
        self._overrule(torch, "manual_seed")
        self._overrule(torch.cuda, "manual_seed")
        self._overrule(torch.cuda, "manual_seed_all")

    def _overrule(self, owner: Any, name: str) -> None:
        def seed(plain: Any, *args: Any, **kwargs: Any) -> Any:
            # torch's own calls pass on a number that has been replaced already.
            if self._numbers is not None and args and type(args[0]) is int and not _is_from_torch():
                args = self._numbers.setdefault(args[0], len(self._numbers)), *args[1:]
            return plain(*args, **kwargs)

        self._patches.wrap(owner, name, seed)


def _is_from_torch() -> bool:
    callers = (each for each in map(module_of, frames_from(sys._getframe(1))) if "truestep." not in each)
    return next(callers, "").startswith("torch.")
