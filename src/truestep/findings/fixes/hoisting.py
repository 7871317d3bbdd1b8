"""Working out once, before the loop, what each step works out alike."""

import ast
from collections.abc import Collection, Iterable, Iterator

from truestep.analysis.code.branches import OF_CONTAINERS, fixed_conditions, ruled_out
from truestep.analysis.code.reach import is_shared
from truestep.analysis.code.same_input import is_always_given_the_same
from truestep.analysis.flow.actions import Action
from truestep.analysis.flow.linking import BLANK
from truestep.analysis.profile import LoopProfile
from truestep.analysis.sums import largest, summed
from truestep.findings.fixes.editing import Insert, fix, or_trial, sketch
from truestep.findings.fixes.remembering import remembered
from truestep.findings.fixes.rewriting import Rewrite, indented, with_arguments
from truestep.findings.model import Fix
from truestep.source import SourceLine, called, calls_in, names_in, own_nodes, walk
from truestep.trace.timeline import Frame

ONCE = "Work it out once and keep the result, and again only when its inputs change."
_CACHING_LAYERS = {"GCNConv", "GCN2Conv", "SGConv", "SSGConv", "APPNP", "FAConv"}  # those of torch_geometric
_CACHING_FEATURES = {"SGConv", "SSGConv"}  # they keep what they made of their first argument too
_WITH_ENCODERS = ("ForConditionalGeneration", "EncoderDecoderModel", "MarianMTModel")  # Hugging Face's
_MODES = {"torch.no_grad", "torch.inference_mode"}


def in_library(loop: LoopProfile, work: Collection[Action]) -> Fix | None:
    """The way that a library offers to keep the result of this work."""
    stacks = [(loop.stacks.of(each.stack), each.time) for each in work]
    layer = largest(summed((stack.module_type, time) for stack, time in stacks))
    if layer in _CACHING_LAYERS:
        advice = f"If the graph is always the same, in evaluation too, give `{layer}` `cached=True`."
        return or_trial(Fix(advice), _cached(loop, layer))
    inside, _ = max(stacks, key=lambda each: each[1])
    if inside.model.endswith(_WITH_ENCODERS) and "encoder" in inside.path.split("."):
        return Fix(
            "Call `get_encoder()` once for each input, and give the model its result as `encoder_outputs=`."
        )
    return None


def _cached(loop: LoopProfile, kind: str) -> Fix | None:
    """Only where the source shows that no call of these layers, now or later, is given another graph."""
    facts = loop.flow.facts if loop.flow else None
    weights = [each for each in facts.weights if each.module_type == kind] if facts else []
    made = {tuple(loop.source_lines(each.made)[-2:]) for each in weights}
    inserts, first = [], int(kind not in _CACHING_FEATURES)
    for lines in sorted(made, key=lambda each: [line.number for line in each]):
        match lines, [line.statement for line in lines]:
            case (model, line), [ast.Assign(), ast.Assign([ast.Attribute() as layer], ast.Call() as call)]:
                if called(call) != kind or not is_always_given_the_same(
                    loop.source, model, (line.file, layer), first
                ):
                    return None
                rewrite = Rewrite(line)
                inserts.append(
                    rewrite.replace(call, with_arguments(rewrite.text(call), {"cached": "True"})).insert()
                )
            case _:
                return None
    return fix("", *inserts)


def where_it_stands(loop: LoopProfile, work: Collection[Action]) -> Fix | None:
    """For repeated work that cannot be moved, as in a `forward`."""
    times = summed((loop.source.at(loop.stacks.frame(each.site.stack)), each.time) for each in work)
    measured = (each for each in loop.flow.measured if each.gives and not each.backward) if loop.flow else ()
    others = {each.site.stack for each in measured if each not in work and each.name not in BLANK}
    new = {line.innermost for stack in others for line in loop.source_lines(stack)}
    return remembered(loop.source, largest(times), {line.statement for line in times}, new)


def hoisted(loop: LoopProfile, frames: Iterable[Frame], sure: bool) -> Fix:
    """`frames` hold nothing but repeated work. The caller is `sure` that their tensors never change."""
    lines = sorted({loop.source.at(frame) for frame in frames}, key=lambda line: line.number)
    moved, before, instead = set[str](), list[str](), list[Insert]()
    for line in {line.innermost: line for line in lines}.values():
        match line.statement:
            case ast.Assign([ast.Name(name)], value) if code := _once(loop, line, name, value, moved):
                moved.add(name)
                before.append(code)
                instead.append(
                    Insert(line, f"{name} = new__{name}_once", note=f"in place of line {line.number}")
                )
            case _:
                return Fix(ONCE)
    inserts = (Insert(loop.line, "\n".join(before), "before", "just before the loop"), *instead)
    if (
        sure
        and _all_ran(loop, set.intersection(*(ruled_out(loop, e) for e in lines)))
        and not any(is_shared(loop, line) for line in lines)
    ):
        return fix("Work it out once, before the loop.", *inserts)
    return sketch(ONCE, *inserts)


def _once(loop: LoopProfile, line: SourceLine, name: str, value: ast.expr, moved: set[str]) -> str | None:
    """The statement as it would stand before the loop, after those that give the `moved` names."""
    head = loop.line.loop
    if head is None or head not in line.path or name in moved or _is_refilled(head, name):
        return None
    blocks = [line.file.at(node.lineno) for node in line.path[line.path.index(head) + 1 : -1]]
    conditions = dict(fixed_conditions(loop, line))
    modes = [each for each in blocks if each.innermost not in conditions]
    if not all(isinstance(each.innermost, ast.With) and {*each.library_calls} <= _MODES for each in modes):
        return None
    earlier = (node for node in own_nodes(head) if isinstance(node, ast.Expr) and node.lineno < line.number)
    own = {each for each in names_in(value) if not line.file.imported(ast.Name(each))}
    if any(own & names_in(node) for node in earlier):
        return None  # such as `model.eval()`, which has to come first
    rewrite = Rewrite(line)
    for node in walk(value):
        if isinstance(node, ast.Name) and node.id in moved and _times_bound(head, node.id) == 1:
            rewrite.replace(node, f"new__{node.id}_once")
        elif (isinstance(node, ast.Name) and _times_bound(head, node.id)) or (
            isinstance(node, ast.Attribute | ast.Subscript) and _is_set_in(head, node)
        ):
            return None
    code = f"new__{name}_once = {rewrite.insert().code.partition('=')[2].strip()}"
    for block in reversed(blocks):
        heading = Rewrite(block).insert().code
        if isinstance(branch := block.innermost, ast.If):
            test = branch.test if conditions[branch] else ast.UnaryOp(ast.Not(), branch.test)
            heading = f"if {ast.unparse(test)}"
        code = f"{heading}:\n{indented(line, code)}"
    return code


def _times_bound(head: ast.AST, name: str) -> int:
    return sum(isinstance(n, ast.Name) and n.id == name and isinstance(n.ctx, ast.Store) for n in walk(head))


def _is_refilled(head: ast.AST, name: str) -> bool:
    """Whether it may be a list or a dictionary that the loop changes, which leaves no operator."""
    for node in walk(head):
        match node:
            case ast.Attribute(ast.Name(owner), method) if owner == name and method in OF_CONTAINERS:
                return True
            case ast.AugAssign(ast.Name(owner)) | ast.Subscript(ast.Name(owner), _, ast.Store() | ast.Del()):
                if owner == name:
                    return True
    return False


def _is_set_in(head: ast.AST, node: ast.expr) -> bool:
    stored = (each for each in walk(head) if isinstance(getattr(each, "ctx", None), ast.Store))
    return ast.unparse(node) in map(ast.unparse, stored)


def _all_ran(loop: LoopProfile, never: set[ast.AST]) -> bool:
    """Whether windows saw all of the body and what it calls. Any other line may change the inputs."""
    lines = {loop.source.at(frame) for stack in loop.visits for frame in loop.stacks.frames(stack)}
    callers = {loop.source.at(each).function for stack in loop.visits for each in _callers(loop, stack)}
    scopes = {(line.file, line.function) for line in lines if line.function and line.function not in callers}
    seen = {line.innermost for line in lines}
    return all(
        node in seen or node in never or _changes_nothing(file.at(node.lineno), node)
        for file, scope in [(loop.line.file, loop.line.path[-1]), *scopes]
        for node in own_nodes(scope)
        if isinstance(node, ast.stmt)
    )


def _callers(loop: LoopProfile, stack: int) -> Iterator[Frame]:
    """Those from the outermost to the loop's own."""
    for frame in loop.stacks.frames(stack):
        yield frame
        if frame == loop.body_frame(stack):
            return


def _changes_nothing(line: SourceLine, node: ast.stmt) -> bool:
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    only_asks = isinstance(node, ast.If) and not any(calls_in(node.test))
    return is_docstring or only_asks or isinstance(node, ast.Raise | ast.Global) or line.bare_call == "print"
