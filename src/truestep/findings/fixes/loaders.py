"""Making a loop's loader in another way: with other options, once, or as a `truestep.Loader`."""

import ast
from collections.abc import Sequence

from truestep.analysis.code.flow import for_loop
from truestep.analysis.code.loader_names import names_behind
from truestep.analysis.code.loaders import (
    POSITIONS,
    construction_of,
    loader_name,
    made_by_trainer,
    made_each_epoch,
    reopening,
    serves_like_datasets,
    serves_loop_alone,
)
from truestep.analysis.code.reach import stays_bound
from truestep.analysis.profile import LoopProfile
from truestep.analysis.views.fetching import Fetching
from truestep.findings.fixes.editing import Insert, fix, sketch
from truestep.findings.fixes.keywords import with_options
from truestep.findings.fixes.rewriting import Rewrite, with_arguments
from truestep.findings.fixes.trainers import KEEPING, WORKERS, set_training_arguments
from truestep.findings.model import Fix
from truestep.findings.phrases import line_name
from truestep.source import SourceLine, argument, calls_in, names_in, own_nodes
from truestep.trace.timeline import Frame

WORKER_OPTIONS = (
    "num_workers",
    "persistent_workers",
    "prefetch_factor",
    "worker_init_fn",
    "multiprocessing_context",
    "timeout",
)
_OWN_OPTIONS = ("dataset", "device", "transform", "batch_transform", "cache")  # DataLoader has none to unpack
COPIES = " Each worker has its own copy of the dataset, which matters if that keeps state or an open file."


class LoaderCall:
    """The call that made a loop's loader. Where that was not found, changes to it are sketches."""

    def __init__(self, fetching: Fetching, anywhere: bool = False) -> None:
        """`anywhere` is for changes that put no code before it."""
        loop, self._fetching = fetching.loop, fetching
        self.made = made = construction_of(fetching, anywhere)
        self.line = made.line if made else loop.source.at(fetching.frame)
        self._name = loader_name(loop) or "loader"
        self.options = {"dataset": f"{self._name}.dataset", "batch_sampler": f"{self._name}.batch_sampler"}
        self.place = "once, where it is made now"
        if made:
            given = dict(zip(POSITIONS, made.call.args, strict=False))
            given |= {each.arg or "**": each.value for each in made.call.keywords}
            self.options = {name: Rewrite(made.line).text(value) for name, value in given.items()}
            self.place = (
                f"in place of {line_name(Frame(made.line.file.name, made.line.number, ''), fetching.frame)}"
            )

    def changed(
        self, advice: str, changes: dict[str, str | None], before: Sequence[str] = (), function: str = ""
    ) -> Fix:
        """With code `before` it. An option that is changed to None is left out."""
        if self.made is None:
            # Its other options are not known, and must stay.
            options = (self.options if function else {"dataset": "..."}) | changes
            given = [
                value if name == "dataset" else f"{name}={value}" for name, value in options.items() if value
            ]
            function = function or ("truestep.Loader" if self._fetching.is_ours else "DataLoader")
            return sketch(advice, *before, f"{self._name} = {function}({', '.join(given)})", at=self.line)
        call = self.made.call
        if len(call.args) > POSITIONS.index("num_workers") and changes.get("num_workers", "") is None:
            changes["num_workers"] = "0"
        insert = with_options(self.line, call, changes, POSITIONS, function, _OWN_OPTIONS)
        sure = serves_loop_alone(self._fetching.loop, self.made, bool({"dataset", "device"} & changes.keys()))
        if changes.keys().isdisjoint(_OWN_OPTIONS):
            suits_any = changes.keys() == {"pin_memory"} and self._fetching.loader.made >= 0
            sure = sure or suits_any or serves_like_datasets(self._fetching, self.made)
        return fix(advice, *(Insert(self.line, code, "before") for code in before), insert, sure=sure)


def one_word(loop: LoopProfile) -> Fix:
    """For each of a loop's loaders that may gain. It is right for any other that the same words make."""
    rewrites: dict[ast.stmt | None, Rewrite] = {}
    for loader in loop.record.loaders:
        facts = loader.facts
        if loader.loader == "DataLoader" and facts and facts.cacheable and not facts.stays_slow:
            for line, node in names_behind(loop, loader):
                rewrites.setdefault(line.innermost, Rewrite(line)).replace(node, "truestep.Loader")
    return fix(
        "Use `truestep.Loader`, which makes a batch at a time.", *(e.insert() for e in rewrites.values())
    )


def without_workers(call: LoaderCall) -> dict[str, str | None]:
    """Options that are unpacked into the call cannot be left out, only set."""
    off = {"num_workers": "0", "persistent_workers": "False", "prefetch_factor": "None"}
    return dict.fromkeys(WORKER_OPTIONS) | (off if "**" in call.options or not call.made else {})


def set_workers(fetching: Fetching, count: int, keep: bool, doubt: str) -> Fix:
    advice = "Have workers prepare batches while the model runs" if count else "Do without workers"
    if made_by_trainer(fetching.loop):
        options = {WORKERS: str(count)} | ({KEEPING: str(keep)} if keep or not count else {})
        options |= {} if count else {"dataloader_prefetch_factor": "None"}
        return set_training_arguments(
            fetching.loop, f"{advice}: the Trainer makes this loader.{doubt}", options
        )
    call = LoaderCall(fetching, anywhere=True)
    changes: dict[str, str | None] = {
        "num_workers": str(count),
        **({"persistent_workers": "True"} if keep else {}),
    }
    changes = changes if count else without_workers(call)
    return call.changed(f"{advice}: make this loader {call.place}.{doubt}", changes)


def keeping_workers(fetching: Fetching) -> Fix:
    call, stale = LoaderCall(fetching, anywhere=True), "They will not see later changes to the dataset."
    if made_by_trainer(fetching.loop):
        advice = f"Have the Trainer keep its workers. {stale}"
        return set_training_arguments(fetching.loop, advice, {KEEPING: "True"})
    # Without workers, which a flag may ask for, DataLoader refuses to keep them.
    count = call.options.get("num_workers")
    count = count or (f'{call.options["**"]}.get("num_workers", 0)' if "**" in call.options else "1")
    keep = "True" if count.isdecimal() else f"bool({count})"
    kept = call.changed(
        f"Keep the workers: make this loader {call.place}. {stale}", {"persistent_workers": keep}
    )
    if made_each_epoch(fetching):
        advice = "Workers are kept only by a loader that is made once, and this one is made for each epoch."
        return Fix(f"{advice} {stale}", sketch=kept.code)
    return kept


def one_iterator(loop: LoopProfile, line: SourceLine) -> Fix:
    """It has edits for `next(iter(loader))`."""
    call, rewrite, head = reopening(line), Rewrite(line), loop.line.loop
    advice = "Make one iterator before the loop, and take every batch from that."
    if not call:
        return sketch(
            advice, "batches = chain.from_iterable(repeat(loader))\nbatch = next(batches)  # in each step"
        )
    once = f"new__batches = chain.from_iterable(repeat({rewrite.text(call.args[0])}))"
    # The loader must be the same in every step, and the iterator in sight of the line.
    steady = head and line.path[-1] in own_nodes(head) and stays_bound(loop, call.args[0])
    return fix(
        advice,
        Insert(loop.line, once, "before", "before the loop"),
        rewrite.replace(call, "new__batches").insert(),
        sure=bool(steady),
    )


def larger_batches(loop: LoopProfile, advice: str, size: int) -> Fix:
    """A sketch, since other code may rely on the size."""
    if loop.whole_run and not loop.record.loaders:
        return sketch(advice, f"for batch in samples.split({size}):  # samples: all of them, in one tensor")
    head, file = for_loop(loop), loop.line.file
    for node in ast.walk(file.tree):
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) in names_in(head and head.iter):
            line = file.at(node.lineno)
            for call in calls_in(line.statement):
                plain = not any(each.arg in (None, "batch_sampler") for each in call.keywords)
                if plain and ast.unparse(call.func).endswith("Loader") and argument(call, 0, "dataset"):
                    rewrite = Rewrite(line)
                    larger = with_arguments(rewrite.text(call), {"batch_size": str(size)}, POSITIONS)
                    return sketch(advice, rewrite.replace(call, larger).insert())
    return sketch(advice, f"loader = DataLoader(dataset, batch_size={size})", at=loop.line)
