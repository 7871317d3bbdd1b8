"""What has grown or shrunk from one census to the next."""

from collections.abc import Iterator

from truestep.capture.memory.census import Scopes, Tally
from truestep.capture.stacks.user_code import encodable
from truestep.trace.saved.memory import ITEM, Keeper

_MOST_KEEPERS = 8  # in a census: a program seldom has two
_LEAST_CHANGE = 500  # bytes a step: a list of a few numbers for each step is under it
_NOTHING = Tally()


def keepers_between(old: Scopes, new: Scopes, steps: int) -> list[Keeper]:
    found = [
        keeper
        for (file, function), scope in new.items()
        if (before := old.get((file, function)))
        for keeper in _within(before, scope, Keeper(file=file, function=function, path=()))
        if _change(keeper) >= _LEAST_CHANGE * steps
    ]
    return sorted(found, key=lambda each: -_change(each))[:_MOST_KEEPERS]


def _change(keeper: Keeper) -> int:
    return abs(keeper.device) + abs(keeper.host)


def _within(old: Tally, new: Tally, place: Keeper) -> Iterator[Keeper]:
    for name, tally in new.inner.items():
        before, owner = old.inner.get(name, _NOTHING), place.owner if name == ITEM else new.type
        keeper = Keeper(
            file=place.file, function=place.function, path=(*place.path, encodable(name)), owner=owner
        )
        # The outermost container that has other items than before answers for all that lies beneath it.
        takes_all = round(tally.items - before.items) != 0 or not tally.inner
        if not takes_all:
            yield from _within(before, tally, keeper)
        device, host, nodes = (
            tally.total(each) - before.total(each)
            if takes_all
            else getattr(tally, each) - getattr(before, each)
            for each in ("device", "host", "nodes")
        )
        if device or host:
            keeper.device, keeper.host, keeper.nodes = round(device), round(host), round(nodes)
            keeper.items, keeper.room = round(tally.items - before.items), tally.room
            keeper.type, keeper.item_type = tally.type, tally.inner.get(ITEM, _NOTHING).type
            keeper.size = round(tally.total("device") + tally.total("host"))
            keeper.aliases = tuple(map(encodable, tally.aliases))
            yield keeper
