"""The generators that batched transforms draw from."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache

import numpy as np
import torch

from truestep.loader.sources import randomness
from truestep.loader.sources.columns import Rows


@dataclass
class Generators:
    salt: list[int]
    made: dict[int, np.random.Generator] = field(default_factory=dict)


class Seeding:
    """With `per_batch`, a batch's draws are the same whichever process makes it."""

    def __init__(self, seed: Callable[[], int], epoch: int, *, per_batch: bool) -> None:
        self.seed, self.per_batch, self._epoch = cache(seed), per_batch, epoch
        self.current: Generators | None = None

    def begin(self, number: int, rows: Rows) -> Generators:
        """Call this as each run is started, and make the result `current` again to finish the run."""
        if self.per_batch or self.current is None:
            # Ranks often share a seed. Their shards differ, and so should their random transforms.
            self.current = Generators([self._epoch, number, int(rows[0])])
        return self.current

    @contextmanager
    def globally(self, salt: int) -> Iterator[None]:
        """Seed the global generators for a while."""
        seed = int(np.random.SeedSequence([self.seed(), self._epoch, abs(salt)]).generate_state(1)[0])
        with randomness.Generators().restored():
            torch.default_generator.manual_seed(seed)
            np.random.seed(seed)
            random.seed(seed)
            yield


class Rng:
    """Gives a generator, which is made only if it is wanted. Two with one `place` start alike."""

    def __init__(self, seeding: Seeding, *place: int) -> None:
        self._seeding, self._place, self.per_batch = seeding, place, seeding.per_batch

    def __call__(self) -> np.random.Generator:
        current = self._seeding.current
        assert current
        key = id(self)
        if key not in current.made:
            current.made[key] = np.random.default_rng([self._seeding.seed(), *current.salt, *self._place])
        return current.made[key]
