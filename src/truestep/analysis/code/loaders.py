"""Where a loop's DataLoader is made, and what the loop does with its batches."""

import ast
from typing import NamedTuple

from truestep.analysis.code.flow import for_loop
from truestep.analysis.code.reach import WRAPPERS, ends_of, is_shared
from truestep.analysis.code.trainer_calls import trainer_of
from truestep.analysis.profile import LoopProfile
from truestep.analysis.views.fetching import Fetching
from truestep.source import (
    LoopNode,
    SourceLine,
    argument,
    bound_by,
    called,
    calls_in,
    items_of,
    names_in,
    walk,
)

POSITIONS = ("dataset", "batch_size", "shuffle", "sampler", "batch_sampler", "num_workers", "collate_fn")
_LOADERS = ("DataLoader", "Loader")
_READING = ("__getitem__", "__iter__")
_SCOPES = (ast.Lambda, ast.ListComp, ast.DictComp, ast.GeneratorExp)


class Construction(NamedTuple):
    line: SourceLine
    call: ast.Call
    each_epoch: bool  # a new loader is made for each


def construction_of(fetching: Fetching, anywhere: bool = False) -> Construction | None:
    """None unless one call alone can be the one that made the loader. `anywhere`: in a comprehension too."""
    loop = fetching.loop
    line = loop.source.at(loop.stacks.frame(fetching.loader.made))
    calls = [(line, call) for call in calls_in(line.code) if _makes_loader(line, call)]
    if calls[1:]:
        calls = [each for each in calls if _fits(each[1], fetching)]
    if fetching.loader.made < 0:
        calls = _guessed(fetching)
    if len(calls) != 1 or not _is_plain(calls[0][1], None if anywhere else calls[0][0].code):
        return None
    line, call = calls[0]
    if fetching.loader.made >= 0 and loop.record.epochs > 1:
        return Construction(line, call, fetching.loader.remade)
    entered_again = line.innermost is loop.line.loop and line.function is not None and loop.record.epochs > 1
    return Construction(line, call, entered_again or any(isinstance(n, LoopNode) for n in line.path[:-1]))


def _guessed(fetching: Fetching) -> list[tuple[SourceLine, ast.Call]]:
    """For a run that did not record it. A call in another file may be one that never ran."""
    loop, name = fetching.loop, loader_name(fetching.loop)
    found: dict[ast.Call, SourceLine] = {}
    for line in loop.source.mentions("Loader"):
        for call in calls_in(line.code):
            if called(call) in _LOADERS and _fits(call, fetching):
                found.setdefault(call, line)
    head = loop.line.loop
    named = [c for c, line in found.items() if line.innermost is head or _target(line) == name is not None]
    calls = [(found[call], call) for call in named or found]
    return calls if all(line.file is loop.line.file for line, _ in calls) else []


def _makes_loader(line: SourceLine, call: ast.Call) -> bool:
    name = line.file.imported(call.func).rpartition(".")[2] or called(call)
    return name in _LOADERS and argument(call, 0, "dataset") is not None


def serves_loop_alone(loop: LoopProfile, made: Construction, batches_change: bool) -> bool:
    """Whether the call is seen to make this loop's loader and no other.

    If its batches or its dataset are to change, nothing else may look at those.
    """
    file, head = made.line.file, for_loop(loop)
    loops = (node for node in made.line.path[:-1] if isinstance(node, ast.For))
    varies = any(names_in(node.target) & names_in(argument(made.call, 0, "dataset")) for node in loops)
    # A loop that is not over the loader takes its batches with `next`.
    takes = {each for call in calls_in(loop.line.loop) if called(call) == "next" for each in call.args[:1]}
    takes |= {head.iter} if head else set()
    ends = set(ends_of(loop.source, (file, made.call), takes, loosely=not batches_change))
    alone = not (varies or is_shared(loop, made.line, made.call) or (batches_change and ends - takes))
    return alone and bool(ends & takes)


def serves_like_datasets(fetching: Fetching, made: Construction) -> bool:
    """Whether the call is known to have made this loader, and what suits its dataset suits any other's.

    Those for evaluation are taken to do no more than the one for training, if they are of its class.
    """
    loop = fetching.loop
    if fetching.loader.made < 0:
        return False
    classes = (n for file in loop.source.files.values() for n in file.parents if isinstance(n, ast.ClassDef))
    datasets = {each.name for each in classes if any(getattr(n, "name", "") in _READING for n in each.body)}
    is_alike = loop.kind == "train" and datasets <= {fetching.loader.dataset}
    return is_alike or not is_shared(loop, made.line, made.call)


def made_each_epoch(fetching: Fetching) -> bool:
    made = construction_of(fetching, anywhere=True)
    return fetching.loader.remade or (made is not None and made.each_epoch)


def made_by_trainer(loop: LoopProfile) -> bool:
    """Whether Hugging Face's Trainer makes the loader, from its arguments."""
    if trainer_of(loop) == "transformers":
        return not any(loop.source.mentions("def get_train_dataloader("))
    return loop.line.loop is None and any(loop.source.mentions("TrainingArguments("))


def loader_name(loop: LoopProfile) -> str | None:
    """The loader in `enumerate(tqdm(loader))`."""
    node = loop.line.loop.iter if isinstance(loop.line.loop, ast.For) else None
    while isinstance(node, ast.Call) and node.args and called(node) in WRAPPERS:
        node = node.args[0]
    return None if node is None or isinstance(node, ast.Call) else ast.unparse(node)


def reopening(line: SourceLine) -> ast.Call | None:
    """The `iter(loader)` of `next(iter(loader))`, which may be under a condition."""
    calls = list(calls_in(line.code)) if isinstance(line.code, ast.stmt) else []
    given = {
        node for call in calls if called(call) == "next" for each in call.args[:1] for node in walk(each)
    }
    return next((call for call in calls if call in given and called(call) == "iter" and call.args), None)


def reopened(line: SourceLine) -> str | None:
    """The same, as text."""
    return ast.unparse(call) if (call := reopening(line)) else None


def uploads_all(loop: LoopProfile) -> bool:
    """Whether the loop uses no part of a batch where it is. Labels often stay behind, for NumPy."""
    if not isinstance(head := loop.line.loop, ast.For):
        return False
    counted = isinstance(head.iter, ast.Call) and called(head.iter) == "enumerate"
    left = names_in(items_of(head.target)[-1] if counted else head.target)
    for statement in head.body:
        nodes = list(ast.walk(statement))
        moved = {each for node in nodes for each in walk(_moved_or_measured(node))}
        used = [node for node in nodes if isinstance(node, ast.Name) and node.id in left]
        if any(isinstance(node.ctx, ast.Load) and node not in moved for node in used):
            return False
        # From `x = x.to(device)` on, the name stands for what is there already.
        if isinstance(statement, ast.Assign):
            left -= names_in(statement.targets[0])
    return True


def upload_target(loop: LoopProfile, line: SourceLine) -> str | None:
    """The code for the one device to which the loop sends all of a batch, if it means the same on a line."""
    batch, targets = names_in(getattr(loop.line.loop, "target", None)), set[str | None]()
    for call in calls_in(loop.line.loop):
        if called(call) in ("to", "cuda") and names_in(_moved_or_measured(call)) & batch:
            device = argument(call, 0, "device")
            if called(call) == "cuda" or isinstance(device, ast.Constant):
                plain = '"cuda"' if device is None else None
                targets.add(plain if called(call) == "cuda" else ast.unparse(device or call))
            else:
                targets.add(
                    device.id if isinstance(device, ast.Name) and _is_same(loop, device, line) else None
                )
    return targets.pop() if len(targets) == 1 and uploads_all(loop) else None


def _is_same(loop: LoopProfile, name: ast.Name, line: SourceLine) -> bool:
    """Whether a variable of the loop's has its last value by the time of a line."""
    file = loop.line.file
    scope = file.variable(name)[0]
    if line.file is not file or name.id not in line.visible or scope not in (line.scope, file.tree):
        return False
    bound = [node for _, node in loop.source.namesakes(file, name) if bound_by(node)]
    hidden = scope is not line.scope and (line.scope, name.id) in file.variables
    return not hidden and all(getattr(node, "lineno", 0) < line.number for node in bound)


def _moved_or_measured(node: ast.AST) -> ast.expr | None:
    """The `x` of `x.to(device)`, `x.cuda()`, `x[0].shape` or `len(x)`."""
    match node:
        case ast.Call(ast.Attribute(_, "to"), [ast.Constant("cpu") | ast.Attribute(ast.Name("torch")), *_]):
            return None
        case (
            ast.Call(ast.Attribute(value, "to" | "cuda" | "size"))
            | ast.Attribute(value, "shape")
            | ast.Call(ast.Name("len"), [value])
        ) if isinstance(value, ast.Name | ast.Subscript):
            return value
    return None


def _is_plain(call: ast.Call, statement: ast.AST | None) -> bool:
    """Whether its arguments are all spelled out, and mean the same outside the statement."""
    enclosed = any(call in calls_in(node) for node in walk(statement) if isinstance(node, _SCOPES))
    unpacked = sum(each.arg is None for each in call.keywords)
    return not enclosed and unpacked < 2 and not any(isinstance(each, ast.Starred) for each in call.args)


def _target(line: SourceLine) -> str | None:
    match line.innermost:
        case ast.Assign([target, *_]) | ast.AnnAssign(target):
            return ast.unparse(target)
    return None


def _fits(call: ast.Call, fetching: Fetching) -> bool:
    """Whether what a call spells out agrees with the loader that ran."""
    open_ended = any(each.arg in (None, "sampler", "batch_sampler") for each in call.keywords)
    ran = {"batch_size": (fetching.loader.batch_size, 1), "num_workers": (fetching.workers, 0)}
    if not open_ended:
        ran["shuffle"] = (fetching.facts.shuffles, False)
    for name, (value, default) in ran.items():
        given = argument(call, POSITIONS.index(name), name) or (None if open_ended else ast.Constant(default))
        if isinstance(given, ast.Constant) and given.value != value:
            return False
    return argument(call, 0, "dataset") is not None
