"""A model of torch's caching allocator for CUDA, to tell whether the gaps between blocks leave room.

It takes the smallest free piece that will do, and splits it. Only a segment that is wholly free goes back to
the device, so one small block that lasts can pin a large one.
"""

from bisect import bisect_left, insort
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

# Its constants. Blocks up to the first have a pool of their own. Up to the second, they share the third.
_SMALL, _MIDDLING, _SHARED, _ROUNDED_TO = 1 << 20, 10 << 20, 20 << 20, 2 << 20


@dataclass(eq=False, slots=True)
class _Piece:
    size: int
    start: int
    before: "_Piece | None" = None
    after: "_Piece | None" = None
    is_free: bool = False


class _Pool:
    def __init__(self, capacity: float) -> None:
        self.room, self._end = capacity, 0
        self._free: list[tuple[int, int, _Piece]] = []

    def take(self, size: int) -> _Piece | None:
        if (at := bisect_left(self._free, (size,))) < len(self._free):
            piece = self._free.pop(at)[2]
        elif self.reserve(whole := _SHARED if size < _MIDDLING else -(-size // _ROUNDED_TO) * _ROUNDED_TO):
            piece, self._end = _Piece(whole, self._end), self._end + whole
        else:
            return None
        piece.is_free = False
        if piece.size - size > _SMALL:
            rest = _Piece(piece.size - size, piece.start + size, piece, piece.after)
            if piece.after:
                piece.after.before = rest
            piece.size, piece.after = size, rest
            self.give(rest)
        return piece

    def reserve(self, size: int) -> bool:
        if size > self.room:
            self.room += sum(size for size, _, each in self._free if not (each.before or each.after))
            self._free = [entry for entry in self._free if entry[2].before or entry[2].after]
        self.room -= size
        return self.room >= 0

    def give(self, piece: _Piece) -> None:
        if (before := piece.before) and before.is_free:
            self._forget(before)
            piece.size, piece.start, piece.before = piece.size + before.size, before.start, before.before
        if (after := piece.after) and after.is_free:
            self._forget(after)
            piece.size, piece.after = piece.size + after.size, after.after
        if piece.before:
            piece.before.after = piece
        if piece.after:
            piece.after.before = piece
        piece.is_free = True
        insort(self._free, (piece.size, piece.start, piece))

    def _forget(self, piece: _Piece) -> None:
        del self._free[bisect_left(self._free, (piece.size, piece.start))]


def has_room(requests: Iterable[tuple[Hashable, int]], capacity: float) -> bool:
    """Each names a block, with its bytes. A negative number frees it."""
    pool, taken, small, for_small = _Pool(capacity), dict[Hashable, _Piece](), 0, 0
    for block, size in requests:
        if abs(size) <= _SMALL:
            small += size
            if small > for_small:
                for_small += _ROUNDED_TO
                if not pool.reserve(_ROUNDED_TO):
                    return False
        elif size < 0:
            if block in taken:
                pool.give(taken.pop(block))
        elif piece := pool.take(size):
            taken[block] = piece
        else:
            return False
    return True
