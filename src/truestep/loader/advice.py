"""What truestep.Loader would make of a DataLoader, found by looking only. For the profiler's findings."""

from dataclasses import dataclass
from types import FunctionType
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, default_collate

from truestep.loader.frameworks import Carrier
from truestep.loader.images import ImageFiles
from truestep.loader.loader import Loader
from truestep.loader.plan import Field, Part
from truestep.loader.planning import loader_obstacles
from truestep.loader.sources.columns import Unsupported
from truestep.loader.sources.source import leaves_of
from truestep.loader.sources.table import stock_table
from truestep.loader.transforms.chain import obstacles
from truestep.loader.transforms.steps import name_of, steps_of


@dataclass(frozen=True)
class Advice:
    # Its samples are in memory, where Loader reads them as they are. Files would still need decoding.
    source_is_fast: bool
    # It is map-style, so cache=True could bring it on if its samples are constant.
    cacheable: bool
    # The names of the dataset's transforms, and of those among them that would stay per sample.
    transforms: tuple[str, ...]
    per_sample_transforms: tuple[str, ...]
    # What may keep it off the fast path, such as the dataset's class. For a Loader, what does.
    obstacles: tuple[str, ...]
    default_collate: bool
    # Without cache=True it is sure to go through torch's DataLoader.
    stays_slow: bool = False


def advise(loader: DataLoader[Any]) -> Advice:
    """Reads no sample, draws no random number, copies no data, and never raises."""
    try:
        return _advise(loader)
    except Exception as error:  # the user's classes can fail in any way, and the report must still be made
        return Advice(False, False, (), (), (f"the loader could not be inspected ({error!r})",), False)


def _advise(loader: DataLoader[Any]) -> Advice:
    collate_fn = loader.collate_fn
    if isinstance(collate_fn, Carrier):
        collate_fn = collate_fn.collate_fn
    found = loader_obstacles(loader, collate_fn)
    map_style = fast = not isinstance(loader.dataset, IterableDataset)
    leaves = leaves_of(loader.dataset)
    steps: list[tuple[Any, str | None]] = []
    for leaf in leaves:
        fields: list[Field] = []
        try:
            if map_style:
                table = stock_table(leaf, labels=False)
                if isinstance(table.columns[0], ImageFiles):
                    raise Unsupported(f"{table.name} decodes a file for each sample")
                fields = Part.of(table, None).fields
        except (Unsupported, ValueError) as error:
            fast = False
            found.append(str(error))
        steps += [pair for field in fields for pair in zip(field.steps, field.obstacles, strict=True)]
        if not fields and callable(transform := getattr(leaf, "transform", None)):
            steps += zip(steps_of(transform), obstacles(steps_of(transform), None), strict=True)
    if isinstance(loader, Loader):
        found = loader._between_epochs.obstacles
    slow = tuple(dict.fromkeys(name_of(step) for step, why in steps if why))
    return Advice(
        source_is_fast=fast,
        cacheable=map_style and all(hasattr(leaf, "__len__") for leaf in leaves),
        transforms=tuple(dict.fromkeys(name_of(step) for step, _ in steps)),
        per_sample_transforms=slow,
        obstacles=tuple(dict.fromkeys(found)),
        default_collate=collate_fn is default_collate,
        stays_slow=not map_style
        or loader.batch_sampler is None
        or not (fast or all(map(_may_follow, leaves))),
    )


def _may_follow(dataset: Any) -> bool:
    method = getattr(type(dataset), "__getitem__", None)
    return isinstance(method, FunctionType) and not hasattr(type(dataset), "__getitems__")
