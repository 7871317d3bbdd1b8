"""What code that no window saw may do with a loop's graphs, gradients and weights."""

import ast
from collections.abc import Iterable, Iterator, Sequence
from math import inf

from truestep.analysis.code.flow import keeps_graph
from truestep.analysis.code.reach import is_shared, reads_of
from truestep.analysis.profile import LoopProfile
from truestep.source import (
    FunctionNode,
    LoopNode,
    SourceFile,
    SourceLine,
    called,
    calls_in,
    names_in,
    own_nodes,
    walk,
)

DIFFERENTIATING = ("backward", "manual_backward", "grad")
# What these methods give has no graph behind it.
_CUTTING = ("detach", "item", "tolist", "argmax")


def differentiated_later(loop: LoopProfile, stacks: Sequence[int]) -> bool:
    """Whether one backward pass may follow many of its steps, as after a rollout or a sum over batches."""
    lines = loop.source_lines(stacks[0])
    keeps = keeps_graph(loop, stacks)
    # A sweep has hundreds of loops on one line.
    training = {each.frame: each for each in loop.training_loops}.values()
    if keeps and not all(map(_uses_own_graphs, training)):
        return True
    # A model that stores its own outputs is out of sight. Turning it to `eval()` says that none is meant to.
    if not keeps and any(map(_follows_eval, lines)):
        return False
    # Otherwise a backward pass needs a loop of its own. If results are kept, it must be one of those above.
    ours, heads = _loops_around(lines), {each.line.innermost for each in training}
    for file, call in loop.source.calls():
        for way in _ways_to(loop, file, call, keeps) if called(call) in ("backward", "grad") else ():
            loops = _loops_around(way)
            if loops and loops[-1] is loop.line.loop and loops[-1] in heads:
                continue  # one statement trains and evaluates by turns
            if not loops or loops[-1] in ours or (keeps and heads.isdisjoint(loops)):
                return True
    return False


def every_backward_ran(loop: LoopProfile) -> bool:
    """Whether the loop's flow holds each call in the user's files that differentiates something."""
    stacks = (
        {each.operator.owner.clock.stack for each in loop.flow.actions if each.backward} if loop.flow else ()
    )
    ran = {loop.source.at(frame).innermost for stack in stacks for frame in loop.stacks.frames(stack)}
    return all(line.innermost in ran for line in differentiating(loop))


def differentiating(loop: LoopProfile) -> list[SourceLine]:
    """The lines of the user's files that differentiate something."""
    return [file.at(call.lineno) for file, call in loop.source.calls() if called(call) in DIFFERENTIATING]


def never_differentiates(loop: LoopProfile) -> bool:
    """Of the whole script. Given an optimizer, or as a trainer, a library may."""
    names = ((file.at(call.lineno), file.imported(call.func)) for file, call in loop.source.calls())
    training = (line for line, name in names if name.endswith("Trainer") or ".optim." in name)
    outermost = ((line.file, line.path[0]) for line in (*differentiating(loop), *training) if line.path)
    is_used = (
        not isinstance(e, FunctionNode) or e.decorator_list or reads_of(loop.source, at, e)
        for at, e in outermost
    )
    return not (loop.training_loops or any(is_used))


def is_cut_off(line: SourceLine) -> bool:
    """Whether its statement itself takes all that it works out off the graph."""
    return bool(line.statement and not _may_have_graph(line.statement, None))


def may_store_results(loop: LoopProfile, line: SourceLine) -> bool:
    """Whether a function that was called from a line sets an attribute or appends, as for a later loss."""
    stacks = {each.site.stack for each in loop.flow.actions} if loop.flow else ()
    ways = (way for way in map(loop.source_lines, stacks) if line in way)
    inner = {each.function for way in ways for each in way[way.index(line) + 1 :]}
    attributes = (node for function in inner for node in walk(function) if isinstance(node, ast.Attribute))
    return any(isinstance(each.ctx, ast.Store) or each.attr == "append" for each in attributes)


def may_reach_backward(line: SourceLine) -> bool:
    """Whether its statement's result may, with its graph, be differentiated or leave its function."""
    statements = [node for node in own_nodes(line.scope) if isinstance(node, ast.stmt)]
    simple, held = [node for node in statements if not hasattr(node, "body")], set[str]()
    reached = [line.statement] if line.statement and _may_have_graph(line.statement, None) else []
    for statement in reached:
        if any(called(call) in DIFFERENTIATING for call in calls_in(statement)):
            return True
        match statement:
            case ast.Assign(targets) if not any(
                isinstance(n, ast.Attribute) for t in targets for n in ast.walk(t)
            ):
                held |= {name for each in targets for name in names_in(each)}
            case ast.AugAssign(ast.Name(name)) | ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "append"))):
                held.add(name)
            case ast.Expr(ast.Call(ast.Name("print"))):
                pass
            case _:
                return True
        reached += [each for each in simple if each not in reached and _may_have_graph(each, held)]
    loops = (node for node in statements if isinstance(node, ast.For) and names_in(node.iter) & held)
    functions = (node for node in statements if isinstance(node, ast.FunctionDef))
    return any(loops) or any(names_in(node, ast.Load) & held for node in functions)


def _may_have_graph(node: ast.AST, names: set[str] | None) -> bool:
    """Whether it reads any of these names, other than through a method that cuts the graph. None is any."""
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and called(node) in _CUTTING:
        return False
    if isinstance(node, ast.Name):
        return isinstance(node.ctx, ast.Load) and (names is None or node.id in names)
    return any(_may_have_graph(each, names) for each in ast.iter_child_nodes(node))


def may_read_gradients(loop: LoopProfile, seen_too: bool = False) -> bool:
    """Whether the user's code touches a `.grad` in a statement that ran no operator in the loop's flow."""
    return any(unseen_gradients(loop, seen_too))


def unseen_gradients(loop: LoopProfile, seen_too: bool = False) -> Iterator[tuple[SourceFile, ast.Attribute]]:
    stacks = {each.site.stack for each in loop.flow.actions} if loop.flow and not seen_too else ()
    ran = {loop.source.at(frame).innermost for stack in stacks for frame in loop.stacks.frames(stack)}
    return (
        (file, node)
        for file in loop.source.files.values()
        for node in file.variables.get((None, "grad"), ())
        if isinstance(node, ast.Attribute) and not file.imported(node)
        if file.at(node.lineno).innermost not in ran
    )


def may_train_others(loop: LoopProfile) -> bool:
    """Whether an optimizer may yet be given weights that none held in the loop's flow."""
    optimizers = loop.flow.facts.optimizers if loop.flow else []
    made = [loop.source.at(loop.stacks.frame(each.made)) for each in optimizers]
    for file, call in loop.source.calls():
        name = file.imported(call.func)
        is_optimizer = name.startswith("torch.optim.") and name.count(".") == 2
        is_new = is_optimizer and all(file.at(call.lineno).innermost is not each.innermost for each in made)
        if (is_new or called(call) == "add_param_group") and _may_run(loop, file.at(call.lineno)):
            return True
    # One that is made in a loop may hold other weights the next time.
    return any(is_shared(loop, each) or _loops_around([each]) for each in made)


def _uses_own_graphs(loop: LoopProfile) -> bool:
    """Whether a window shows that a training loop differentiates nothing that was built before it."""
    if loop.operations is None:
        return False
    numbered = [each for each in loop.operations.all if each.operator.op.sequence >= 0]
    first = min((each.operator.op.sequence for each in numbered if not each.backward), default=inf)
    return all(each.operator.op.sequence >= first for each in numbered)


def _follows_eval(line: SourceLine) -> bool:
    calls = (
        node for node in own_nodes(line.scope) if isinstance(node, ast.Call) and node.lineno < line.number
    )
    return [name for name in map(called, calls) if name in ("eval", "train")][-1:] == ["eval"]


def _ways_to(loop: LoopProfile, file: SourceFile, call: ast.Call, keeps: bool) -> list[list[SourceLine]]:
    """The stacks from which a call was made. One that was not seen may yet have come after a limit."""
    numbers = range(call.lineno, (call.end_lineno or call.lineno) + 1)
    stacks = (each.frames for each in loop.stacks.all if each.frames)
    if seen := [frames for frames in stacks if frames[-1].file == file.name and frames[-1].line in numbers]:
        return [list(map(loop.source.at, frames)) for frames in seen]
    line = file.at(call.lineno)
    if not _may_run(loop, line):
        return []
    return [[]] if keeps else [] if line.function else [[line]]


def _may_run(loop: LoopProfile, line: SourceLine) -> bool:
    return not line.function or any(called(each) == line.function.name for _, each in loop.source.calls())


def _loops_around(lines: Iterable[SourceLine]) -> list[LoopNode]:
    """Outermost first."""
    return [node for line in lines for node in line.path if isinstance(node, LoopNode)]
