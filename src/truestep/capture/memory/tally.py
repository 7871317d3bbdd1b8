"""What a census has counted, by the path that leads to it."""

from dataclasses import dataclass, field

from truestep.capture.stacks.user_code import encodable
from truestep.trace.saved.memory import ITEM, Holding

_LONGEST_PATH = 12  # beyond it, everything counts for the same place
_DOMINANT = 0.9  # the share at which an attribute is named for its owner


@dataclass(slots=True, eq=False)
class Tally:
    """All that one path leads to, but for what longer paths do. Where items were sampled, an estimate."""

    name: str = ""  # an attribute's; or ITEM, followed in a small dictionary by the key
    depth: int = 0
    nesting: int = 0  # of containers
    type: str = ""
    device: float = 0.0
    host: float = 0.0
    in_graphs: float = 0.0
    items: float = 0.0
    nodes: float = 0.0
    room: int | None = None
    aliases: tuple[str, ...] = ()
    inner: "dict[str, Tally]" = field(default_factory=dict)

    def at(self, name: str) -> "Tally":
        """All the links of a linked list count for one place."""
        is_link = name == self.name and self.depth > 1 and name.isidentifier()
        if is_link or self.depth >= _LONGEST_PATH:
            return self
        if name not in self.inner:
            self.inner[name] = Tally(name, self.depth + 1, self.nesting + (name == ITEM))
        return self.inner[name]

    def total(self, amount: str) -> float:
        return float(getattr(self, amount) + sum(each.total(amount) for each in self.inner.values()))

    def holding(self, name: str) -> Holding:
        total = self.total("device")
        for attribute, inner in self.inner.items():
            if attribute.isidentifier() and inner.total("device") > _DOMINANT * total:
                return inner.holding(f"{name}.{attribute}")
        return Holding(encodable(name), max(round(total), 0), max(round(self.total("in_graphs")), 0))


Scopes = dict[tuple[str, str], Tally]  # by file and function
