"""Share a plan's per-sample work among worker processes, for as long as that proves the quicker way.

The processes are torch's. Each makes whole batches by the plan, so that the other steps stay batched.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, get_worker_info

from truestep.loader.maker import Maker
from truestep.loader.order import single_run
from truestep.loader.plan import Plan
from truestep.loader.sources.columns import is_plain, snapshot
from truestep.loader.sources.randomness import Generators
from truestep.loader.sources.state import Snapshot, mentions

_KNOWS_ITS_PROCESS = {"get_worker_info", "initial_seed", "getpid", "current_process", "parent_process"}


@dataclass
class Mean:
    seconds: float = 0.0
    batches: int = 0

    def add(self, seconds: float, batches: int = 1) -> None:
        self.seconds += seconds
        self.batches += batches

    def is_below(self, other: "Mean") -> bool:
        return self.seconds * other.batches < other.seconds * self.batches


class Costs:
    """What a batch costs the loop each way. `made_for` is whatever the figures depend on."""

    def __init__(self, made_for: Any, plan: Plan, timeout: float) -> None:
        self.made_for, self.own_code = made_for, plan.own_code
        self.followed = not plan.followed_in_part
        programs = [part.trace.program for part in plan.parts if part.trace]
        copyable = all(is_plain(node.example) for program in programs for node in program.outputs)
        # Only code that would do just the same in the loop's process may move there.
        self.movable = (
            self.followed and copyable and not timeout and not mentions(self.own_code, _KNOWS_ITS_PROCESS)
        )
        self.keeps_state = False  # in workers, as a counter or a generator of its own does
        self.waiting_for_workers, self.work_in_workers, self.work_here = Mean(), Mean(), Mean()

    @property
    def favour_workers(self) -> bool:
        here = self.work_here if self.work_here.batches else self.work_in_workers
        return not (self.movable and here.is_below(self.waiting_for_workers))


class Ticket(NamedTuple):
    seed: int | None  # None for the one that DataLoader has drawn for its workers
    epoch: int
    number: int
    keys: Any


class Tickets:
    """Stands for the batch sampler, and asks it for each batch at the same moment."""

    def __init__(self, batches: Any, learn: Callable[[Any], object]) -> None:
        """`learn` is shown each epoch's first indices."""
        self._batches, self._learn = batches, learn
        self.seed: int | None = None
        self.epoch = 0

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Ticket]:
        return map(self._ticket, count(), self._batches)

    def _ticket(self, number: int, keys: Any) -> Ticket:
        if number == 0:
            self._learn(keys)
        return Ticket(self.seed, self.epoch, number, keys)


class Marks(NamedTuple):
    drew: bool = False
    kept_state: bool = False


def _watch(code: Any) -> Callable[[], Marks]:
    generators, before = Generators(code), Snapshot(code)
    states, shared = generators.states(), Generators().states()

    def marks() -> Marks:
        used = generators.used_since(states)
        return Marks(bool(used), any(name not in shared for name in used) or Snapshot(code) != before)

    return marks


class Work:
    """Stands for the dataset. With each batch go its time, and the marks that the user's code has left."""

    def __init__(self, loader: DataLoader[Any], new_maker: Callable[[int, int], Maker], costs: Costs) -> None:
        self._dataset, self._initialise = loader.dataset, loader.worker_init_fn
        self._new_maker, self._costs = new_maker, costs
        self._maker: tuple[int, Maker] | None = None
        self._persistent = loader.persistent_workers
        self._marks: Callable[[], Marks] = Marks
        self._made = 0

    def begin(self, worker: int) -> None:
        object.__setattr__(get_worker_info(), "dataset", self._dataset)
        if self._initialise:
            self._initialise(worker)
        if self._costs.movable or self._persistent:
            self._marks = _watch([self._costs.own_code, None if self._costs.followed else self._dataset])

    def __getitems__(self, ticket: Ticket) -> tuple[Any, float, Marks]:
        if self._maker is None or self._maker[0] != ticket.epoch:
            if self._maker:
                self._maker[1].close()
            worker = get_worker_info()
            assert worker
            seed = worker.seed - worker.id if ticket.seed is None else ticket.seed
            self._maker = ticket.epoch, self._new_maker(seed, ticket.epoch)
        began = perf_counter()
        batch = next(self._maker[1].start(single_run(ticket.keys), ticket.number)())
        seconds, self._made = perf_counter() - began, self._made + 1
        looks = self._made & (self._made - 1) == 0  # ever more rarely
        return batch, seconds, self._marks() if looks else Marks()


class Workers:
    """A DataLoader whose workers make a Loader's batches."""

    def __init__(
        self,
        loader: DataLoader[Any],
        new_maker: Callable[[int, int], Maker],
        costs: Costs,
        learn: Callable[[Any], object],
    ) -> None:
        work, self._tickets = Work(loader, new_maker, costs), Tickets(loader.batch_sampler, learn)
        self._costs, self._plain = costs, object.__new__(DataLoader)
        vars(self._plain).update(
            vars(loader),
            _between_epochs=None,
            dataset=work,
            batch_sampler=self._tickets,
            collate_fn=_unchanged,
            worker_init_fn=work.begin,
        )

    def epoch(self, seed: int | None, epoch: int) -> "Received":
        """Pass `seed` where DataLoader would not draw one, as when its workers persist."""
        self._tickets.seed, self._tickets.epoch = seed, epoch
        if seed is not None:
            self._plain.generator = torch.Generator().manual_seed(seed + epoch)
        began = perf_counter()
        batches = iter(self._plain)
        return Received(
            batches, self._costs, None if self._plain.persistent_workers else perf_counter() - began
        )


class Received:
    """The workers' batches. `starting` is the time that they took to start, if every epoch must pay it."""

    def __init__(self, batches: Any, costs: Costs, starting: float | None) -> None:
        self._batches, self._costs, self._counts = batches, costs, starting is not None
        self.seed: int = batches._base_seed
        costs.waiting_for_workers.add(starting or 0, 0)

    def __iter__(self) -> "Received":
        return self

    def __len__(self) -> int:
        return len(self._batches)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_batches"), name)

    def __next__(self) -> Any:
        costs, began = self._costs, perf_counter()
        try:
            batch, seconds, marks = next(self._batches)
        except StopIteration:  # the workers have been stopped, which takes time too
            costs.waiting_for_workers.add(perf_counter() - began, 0)
            raise
        costs.movable &= not any(marks)
        costs.keeps_state |= marks.kept_state
        if self._counts:
            costs.waiting_for_workers.add(perf_counter() - began)
            costs.work_in_workers.add(seconds)
        self._counts = True
        return batch


def timed(next_run: Callable[[], Iterator[Any] | None], costs: Costs) -> Callable[[], Iterator[Any] | None]:
    """For an epoch that the loop's process makes after all."""

    def timed_run() -> Iterator[Any] | None:
        began = perf_counter()
        if (run := next_run()) is None:
            return None
        made = list(run)
        costs.work_here.add(perf_counter() - began, len(made))
        return iter(made)

    return timed_run


def collate_copies(collate_fn: Callable[[Any], Any], samples: list[Any]) -> Any:
    """In a worker, what a collate_fn does to its samples would not have reached the dataset."""
    return collate_fn(snapshot(samples))


def _unchanged(made: Any) -> Any:
    return made
