"""What has grown or shrunk from one census to the next."""

from collections.abc import Iterator

from msgspec.structs import replace

from truestep.capture.memory.tally import Scopes, Tally
from truestep.capture.stacks.user_code import encodable
from truestep.trace.saved.memory import ITEM, Keeper

_MOST_KEEPERS = 8  # in a census: a program seldom has two
_LEAST_CHANGE = 500  # bytes a step: a list of a few numbers for each step is under it
_MOST_ROOM = 2**60  # what a saved run can hold: a limit may be `sys.maxsize`, or infinite
_NOTHING = Tally()
_AMOUNTS = ("device", "host", "nodes")


def keepers_between(old: Scopes, new: Scopes, steps: int) -> list[Keeper]:
    kins: dict[object, list[Keeper]] = {}
    for (file, function), scope in new.items():
        if before := old.get((file, function)):
            for keeper in _within(before, scope, Keeper(file=file, function=function, path=())):
                kins.setdefault(keeper.kin, []).append(keeper)
    found = (each for each in map(_together, kins.values()) if _change(each) >= _LEAST_CHANGE * steps)
    return sorted(found, key=_change, reverse=True)[:_MOST_KEEPERS]


def _change(keeper: Keeper) -> int:
    return abs(keeper.device) + abs(keeper.host)


def _together(keepers: list[Keeper]) -> Keeper:
    """Under the name of the one that has changed most."""
    first = max(keepers, key=_change)
    sums = {name: sum(getattr(each, name) for each in keepers) for name in (*_AMOUNTS, "items", "size")}
    room = sum(each.room or 0 for each in keepers)
    return replace(first, **sums, room=first.room and int(min(max(room, 0), _MOST_ROOM)))


def _within(old: Tally, new: Tally, outer: Keeper) -> Iterator[Keeper]:
    for name, tally in new.inner.items():
        before, place = old.inner.get(name, _NOTHING), _place(outer, new, name)
        items = round(tally.items - before.items)
        # The outermost container that has other items than before answers for all that lies beneath it.
        if items or (tally.items and tally.inner.keys() != before.inner.keys()):
            changes = {each: round(tally.total(each) - before.total(each)) for each in _AMOUNTS}
        else:
            changes = {each: round(getattr(tally, each) - getattr(before, each)) for each in _AMOUNTS}
            yield from _within(before, tally, place)
        if changes["device"] or changes["host"]:
            yield replace(
                place,
                **changes,
                items=items,
                room=tally.room,
                type=tally.type,
                item_type=next((e.type for e in tally.inner.values() if e.name.startswith(ITEM)), ""),
                size=max(round(tally.total("device") + tally.total("host")), 0),
                aliases=tuple(map(encodable, tally.aliases)),
            )


def _place(outer: Keeper, owner: Tally, name: str) -> Keeper:
    if name.startswith(ITEM):
        return replace(outer, path=(*outer.path, ITEM), key=encodable(name.removeprefix(ITEM)))
    return replace(outer, path=(*outer.path, encodable(name)), key="", owner=owner.type)
