"""The code that hands a fetch over to the fast path of `truestep.Loader`."""

import ast
from collections.abc import Collection, Sequence
from typing import NamedTuple

from truestep.analysis.code.datasets import dataset_class, is_changed, is_random, is_steady, may_draw
from truestep.analysis.code.loaders import made_each_epoch, uploads_all
from truestep.analysis.views.fetching import DatasetLine, Fetching
from truestep.analysis.views.reading import Reading
from truestep.findings.fixes.columns import SOURCE, VALUE, DataColumn, columns_of
from truestep.findings.fixes.loaders import WORKER_OPTIONS, LoaderCall
from truestep.findings.model import Explained, Fix
from truestep.findings.phrases import line_list
from truestep.text import duration, listed

_MOST_CACHED = 200_000  # samples of a library's dataset, whose size is unknown: more may not fit in memory
_MOST_BYTES = 4e9  # in a cache that is given as an edit: a laptop has hardly more to spare
_FLOAT = 4  # bytes, of a number whose type is not known
_ENDLESS = 100_000_000  # samples in an epoch: that is a sampler which never ends, and no dataset's size
_AUGMENT = """\
def new__augment(batch):
    x, *rest = batch
    # Draw one number for each sample, as in torch.rand(len(x), device=x.device).
    ...
    return x, *rest"""


class Handover(NamedTuple):
    fix: Fix
    changes_results: bool
    staying: Collection[str]  # the transforms that still run on each sample
    options: Collection[str]  # those that it gives Loader


def handover_of(fetching: Fetching, explained: Explained) -> Handover | None:
    """None where Loader would only hand the work back to torch's DataLoader."""
    facts, loader, own = fetching.facts, fetching.loader, fetching.lines
    alone = len({(each.dataset, each.workers) for each in fetching.loop.record.loaders}) == 1
    if not (facts.cacheable and facts.default_collate and alone and fetching.size > 1 and fetching.pieces):
        return None
    if loader.loader != "DataLoader" and not (fetching.is_ours and own and facts.obstacles):
        return None
    # Its own work on a batch is not the dataset's, and it may have a cache already.
    call = LoaderCall(fetching)
    if fetching.is_ours and (not call.made or {"cache", "transform", "batch_transform"} & set(call.options)):
        return None
    staying = set(facts.per_sample_transforms)
    named = listed(f"`{name}`" for name in dict.fromkeys(facts.per_sample_transforms))
    note = f" {named} will still run on each sample." * bool(staying)
    if facts.source_is_fast:
        same = "It gives the same batches in the same order."
        named_random = any("Random" in name or "Jitter" in name for name in facts.transforms)
        if named_random or (fetching.log and fetching.log.drew):
            same = "It runs the same transforms a batch at a time, with a random draw for each sample."
        return _handover(fetching, same + note, staying)

    dataset = dataset_class(fetching)
    methods = (node for node in dataset[1].body if isinstance(node, ast.FunctionDef)) if dataset else ()
    method = next((each for each in methods if each.name == "__getitem__"), None)
    if dataset and method and facts.subsets <= 1:
        columns = columns_of(method, facts, dataset[0].imported)
        used = {node.attr for node in ast.walk(method) if isinstance(node, ast.Attribute)}
        if columns and not is_changed(fetching, used):
            return _from_columns(fetching, columns, call.options["dataset"])
    # A loader that is made for each epoch would fill its cache as often.
    if made_each_epoch(fetching):
        return None
    random = [line for line in own if is_random(line, fetching)]
    if random or may_draw(method, fetching):
        return _by_hand(fetching, random or own) if method and own else None
    known = own or loader.dataset in ("list", "tuple")
    if not known and (
        not facts.transforms or (loader.batches or _MOST_CACHED) * fetching.size > _MOST_CACHED
    ):
        return None
    if len(staying) == len(facts.transforms):
        # Without a step of torchvision's, the transform is cached with the rest. It may well be random.
        if staying:
            return None
    elif not known and not facts.transforms[0].startswith("Resize"):
        staying.add(facts.transforms[0])  # the pictures may differ in size until after it
    batches = loader.batches or 0
    once = fetching.ms_in("dataset") * batches * (batches * fetching.size < _ENDLESS)
    text = (
        f"With `cache=True` it reads each sample once{f' (about {duration(once)} in all)' * bool(once)} and "
        f"keeps it in memory, so this pays over several epochs, if the samples fit."
        + ("" if is_steady(fetching) else " A sample that differs between readings would be frozen.")
        + note
        + _may_need_nothing(fetching) * bool(method)
    )
    if lines := [line.frame for line in own if line.frame in explained]:
        text += f" It also does away with {line_list(lines)}, whose gain is given apart."
    found = _handover(fetching, text, staying, cache="True")
    return _as_sketch(found) if once and cache_bytes(fetching) > _MOST_BYTES else found


def cache_bytes(fetching: Fetching) -> float:
    """0 if it is not known."""
    return (fetching.loader.batches or 0) * _batch_bytes(fetching)


def _batch_bytes(fetching: Fetching) -> float:
    """A picture may be kept from before it is made smaller."""
    flow, log = fetching.loop.flow, fetching.log
    stacked = (each for each in flow.actions if each.in_fetch and each.name == "aten::stack") if flow else ()
    made = (
        sum(content.bytes for each in stacked for content in each.gives) / len(flow.window.steps)
        if flow
        else 0
    )
    if not log:
        return made
    decoded = sum(each.elements for each in Reading.of_fetches(log).pictures)
    return max(made, max(decoded, _FLOAT * log.handed) / log.samples * fetching.size)


def _may_need_nothing(fetching: Fetching) -> str:
    """Whether Loader can follow a method shows only on samples, and a recording reads none of its own."""
    word = " Changing only the word `DataLoader` may be enough: Loader warns of what it cannot batch."
    return "" if fetching.is_ours else word


def _from_columns(fetching: Fetching, columns: list[DataColumn], old: str) -> Handover:
    first, subset = columns[0], bool(fetching.facts.subsets)
    before = [f"new__whole = {old}", f"{SOURCE} = new__whole.dataset"] if subset else [f"{SOURCE} = {old}"]
    table = f"TensorDataset({', '.join(c.data for c in columns)})" if columns[1:] else first.data
    changes = {"dataset": f"Subset({table}, new__whole.indices)" if subset else table}
    if first.steps:
        steps = ", ".join(first.steps)
        changes["transform"] = f"torchvision.transforms.Compose([{steps}])" if first.steps[1:] else steps
    if first.finish:
        batch = "x, *rest" if columns[1:] else "x"
        body = [
            f"{batch} = batch",
            *(f"x = {code.replace(VALUE, 'x')}" for code in first.finish),
            f"return {batch}",
        ]
        before.append("\n    ".join(["def new__finish(batch):", *body]))
        changes["batch_transform"] = "new__finish"
    text = "Give it the tensors themselves, and it gathers each batch at once, in the same order."
    if first.steps or first.finish:
        text = (
            "Move the work out of `__getitem__`: `transform=` still draws for each sample, and "
            "`batch_transform=` takes the whole batch."
        )
    return _handover(fetching, text + _may_need_nothing(fetching), (), before, **changes)


def _by_hand(fetching: Fetching, lines: list[DatasetLine]) -> Handover:
    moved = line_list(line.frame for line in lines if line.frame.file == lines[0].frame.file)
    text = (
        f"First take the random work ({moved}) out of the dataset, so that its samples never change and can "
        "be cached. Pass torchvision's transforms as `transform=`, and do the rest on the whole batch."
        + _may_need_nothing(fetching)
    )
    return _as_sketch(_handover(fetching, text, (), [_AUGMENT], cache="True", batch_transform="new__augment"))


def _as_sketch(found: Handover) -> Handover:
    return found._replace(fix=Fix(found.fix.advice, sketch=found.fix.code))


def _handover(
    fetching: Fetching, text: str, staying: Collection[str], before: Sequence[str] = (), **changes: str
) -> Handover:
    call, facts, loop = LoaderCall(fetching), fetching.facts, fetching.loop
    transforms = facts.transforms or {"transform", "batch_transform"} & set(changes)
    # The script's own name for its device, if it has one there.
    devices = [name for name in ("device", "DEVICE") if name in call.line.visible] + [
        '"cuda"'
    ] * loop.on_device
    if devices and (facts.on_device or (transforms and uploads_all(loop))):
        changes["device"] = devices[0]
        text += " Batches then arrive on the GPU." * (loop.on_device and not facts.on_device)
    lead = "Make the loader like this" if fetching.is_ours else "Use `truestep.Loader`"
    options = dict.fromkeys(WORKER_OPTIONS) | changes
    fix = call.changed(f"{lead}, {call.place}. {text}", options, before, "truestep.Loader")
    return Handover(fix, "cache" in changes and not is_steady(fetching), staying, changes)
