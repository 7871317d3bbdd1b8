"""Notice that a row was edited in place between being read and being handed out.

Rows are read many batches ahead, and an edit of an array or a list leaves no trace. So what a batch was made
from is read once more, and compared, at the moment when DataLoader would have read it.
"""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch

from truestep.loader.buffers import array_over, row_taker
from truestep.loader.images import ImageFiles
from truestep.loader.sources.columns import Dense, Rows
from truestep.loader.tracing import library, sizes
from truestep.loader.tracing.graph import Node, in_order
from truestep.loader.tracing.guards import is_value
from truestep.loader.tracing.program import Program
from truestep.loader.tracing.views import Paths, Read

# Given a span of a run's rows.
Unchanged = Callable[[int, int], bool]

_MOST_COPIED = 16 << 20
_CHECKED_PER_MADE = 4  # bytes, in the same time


class Edits:
    def __init__(
        self, program: Program, on_device: Collection[Node] = (), *, singly: bool = False, whole: bool = False
    ) -> None:
        """The reads in `on_device` are made from a copy, taken as the epoch began.

        With `singly`, each run is one batch. With `whole`, reads without steps are checked all at once.
        """
        taken = [node for node in program.nodes if node not in program.reads and _takes_from_dataset(node)]
        self.look_ups = {node for node in taken if _is_plain_look_up(node)}
        # What these read cannot be compared cheaply, so they are made only when their batch is wanted.
        self.live = set(taken) - self.look_ups
        self.late = {
            node for node in program.reads if not self.live.isdisjoint(in_order(program.inputs_of(node)))
        }
        self._reads: dict[Node, Callable[[Rows], Unchanged]] = {}
        plain: list[Dense] = []
        for node, read in program.reads.items():
            column = read.column
            if whole and isinstance(column, Dense) and not read.steps and column.data.is_cpu:
                plain.append(column)
            elif singly and node not in on_device and _costs_more_to_check(node, read):
                self.late.add(node)
            elif isinstance(column, Dense) and column.data.is_cpu:
                array = _as_stored(column.data)
                copied = node in on_device and array.nbytes <= _MOST_COPIED
                self._reads[node] = partial(
                    _rows_witness, row_taker(array), row_taker(array.copy() if copied else array)
                )
            paths = column.paths if isinstance(column, ImageFiles) else None
            if isinstance(paths, Paths) and any(map(_takes_from_dataset, in_order([paths.path]))):
                self._reads[node] = partial(_paths_witness, paths)
        self._whole = [(memory.tobytes(), memory) for memory in memory_of(plain)]

    def of_whole(self, start: int, stop: int) -> bool:
        return all(saved.startswith(memory) for saved, memory in self._whole)

    def of_read(self, node: Node, rows: Rows) -> Unchanged | None:
        return self._reads[node](rows) if node in self._reads else None

    @staticmethod
    def of_look_up(node: Node, keys: Any, found: list[Any]) -> Unchanged:
        get = node.args[0].__getitem__ if type(node.args[0]) is list else partial(node.function, node.args[0])
        return lambda start, stop: list(map(get, keys[start:stop])) == found[start:stop]


def memory_of(columns: list[Dense]) -> list[Any]:
    """The bytes that they lie in, as an array for each distinct block."""
    storages = (each.data.untyped_storage() for each in columns)
    distinct = {(each.data_ptr(), each.nbytes()): each for each in storages}
    return [torch.empty(0, dtype=torch.uint8, device="cpu").set_(each).numpy() for each in distinct.values()]


def _costs_more_to_check(node: Node, read: Read) -> bool:
    """Than to read: rows that are only gathered, or of which a small crop is taken."""
    if not isinstance(read.column, Dense):
        return False
    return not read.steps or read.column.form.nbytes > _CHECKED_PER_MADE * sizes.nbytes(node.example)


def _takes_from_dataset(node: Node) -> bool:
    """Whether it indexes a container of the dataset's. Frames, and tensors on a device, have guards."""
    table = node.args[0] if node.args else None
    if node.name not in ("getitem", "get") or isinstance(table, Node) or library.is_pandas(table):
        return False
    if isinstance(table, torch.Tensor):
        return table.is_cpu
    return not (isinstance(table, tuple | range | str | bytes) and is_value(node.example))


def _is_plain_look_up(node: Node) -> bool:
    return len(node.args) == 2 and node.inputs == [node.args[1]] and is_value(node.example)


def _as_stored(data: torch.Tensor) -> Any:
    """With each row's dimensions in the order that they have in memory, where they are quickest to copy."""
    return array_over(
        data.permute(0, *sorted(range(1, data.ndim), key=data.stride().__getitem__, reverse=True))
    )


def _rows_witness(take: Callable[[Rows], Any], take_before: Callable[[Rows], Any], rows: Rows) -> Unchanged:
    saved = take_before(rows).tobytes()
    size = len(saved) // len(rows)
    return lambda start, stop: saved.startswith(take(rows[start:stop]), start * size)


def _paths_witness(paths: Paths, rows: Rows) -> Unchanged:
    numbers = rows.tolist()
    saved = [paths[row] for row in numbers]
    return lambda start, stop: [paths[row] for row in numbers[start:stop]] == saved[start:stop]
