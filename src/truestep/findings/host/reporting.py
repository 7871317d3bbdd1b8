"""Statements that only print, log or save. They are the only work that a fix may run less often."""

import ast
from collections.abc import Iterable
from fnmatch import fnmatchcase
from itertools import dropwhile
from typing import Literal

from truestep.findings.detail.names import imported, own_nodes
from truestep.findings.detail.phrases import with_code
from truestep.findings.detail.statements import argument, called, calls_in, holds, is_alone, quoted, tree_of
from truestep.findings.evidence import Evidence
from truestep.findings.host.spots import Loop, Spot, path_to

RARER = 10

Kind = Literal["log", "save"]

# Library functions, both as samples show them and as they are imported.
_LOGS = (
    *(f"{package}.{level}" for package in ("logging", "loguru.*") for level in ("debug", "info", "warning")),
    *("torch.utils.tensorboard.*.add_*", "tensorboardX.*.add_*", "wandb.log", "mlflow.*log_metric*"),
    *("tqdm.*.set_postfix*", "tqdm.*.set_description*", "tqdm.*.write"),
)
_SAVES = (
    *(
        "torch.save",
        "torch.serialization.save",
        "numpy.save*",
        "numpy.lib.*.save*",
        "safetensors.*.save_file",
    ),
    *("transformers.*.save_pretrained", "matplotlib.*.savefig", "torchvision.utils.save_image"),
    "pandas.*.to_csv",
)
_DUMPS = ("json.dump", "pickle.dump")  # which may as well write to a pipe
_STATES = ("state_dict", "weight", "parameters", "save_pretrained")
_READS_BACK = ("torch.load", "numpy.load*", "safetensors.*.load_file", "json.load", "pickle.load")
# Calls that change nothing, and so may be among such a statement's arguments.
_PURE = (
    *("float", "int", "str", "len", "round", "sum", "min", "max", "open", "time.time", "time.perf_counter"),
    *("math.*", "os.path.*", "numpy.mean", "numpy.array"),
)
_PURE_METHODS = {"item", "detach", "cpu", "numpy", "tolist", "mean", "sum", "norm", "format", "state_dict"}
# What a library's trainer is seen to do.
_ACTIVITIES: dict[str, Kind] = {"saving checkpoints": "save", "logging": "log", "progress bar": "log"}


def _matches(names: Iterable[str], patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns for name in names)


def kind_of(evidence: Evidence, file: str, statement: ast.AST, entries: Iterable[str] = ()) -> Kind | None:
    """`entries` are the library functions in which samples found the statement."""
    if not (isinstance(statement, ast.Expr) and isinstance(call := statement.value, ast.Call)):
        return None
    if not _changes_nothing(evidence, file, [call.func, *call.args, *call.keywords]):
        return None
    names = [imported(evidence, file, call.func), *entries]
    if _matches(names, _SAVES):
        return "save"
    prints = names[0] == "print" and all(each.arg != "file" for each in call.keywords)
    # What a loop that does not train prints may be its result.
    return "log" if _matches(names, _LOGS) or (prints and _trains(evidence)) else None


def _changes_nothing(evidence: Evidence, file: str, parts: Iterable[ast.AST]) -> bool:
    for node in (node for part in parts for node in ast.walk(part)):
        if isinstance(node, ast.NamedExpr | ast.Yield | ast.YieldFrom | ast.Await | ast.Starred):
            return False
        if isinstance(node, ast.Call):
            method = isinstance(node.func, ast.Attribute) and called(node) in _PURE_METHODS
            if not (method or _matches([imported(evidence, file, node.func)], _PURE)):
                return False
    return True


def _trains(evidence: Evidence) -> bool:
    return evidence.account is not None and evidence.account.record.kind == "train"


def spot_kind(evidence: Evidence, spot: Spot) -> Kind | None:
    if spot.activity:
        return _ACTIVITIES.get(spot.activity)
    file = spot.frame.file
    if block := spot.block:
        calls = [each.value for each in block.body if isinstance(each, ast.Expr)]
        dumps = len(calls) == len(block.body) and all(
            isinstance(call, ast.Call)
            and _matches([imported(evidence, file, call.func)], _DUMPS + _SAVES)
            and _changes_nothing(evidence, file, [*block.items, *call.args, *call.keywords])
            for call in calls
        )
        return "save" if dumps else None
    return (
        kind_of(evidence, file, spot.path[-1], [*spot.entries, *spot.between])
        if is_alone(evidence, spot.frame)
        else None
    )


def less_often(evidence: Evidence, spot: Spot, loop: Loop | None) -> str | None:
    """The fix that runs a spot a tenth as often. None unless nothing can depend on it."""
    kind = spot_kind(evidence, spot)
    if kind is None:
        return None
    if spot.activity:
        return (
            f"Have the trainer do it {RARER} times less often: see `save_steps` and `logging_steps` in "
            "Transformers, or `every_n_epochs` and `log_every_n_steps` in Lightning."
        )
    tests = (_is_routine, _is_snapshot, _is_left_on_disk)
    if kind == "save" and not (_trains(evidence) and all(test(evidence, spot) for test in tests)):
        return None
    text = f"It only {kind}s. Do that {RARER} times less often, which is what the gain assumes"
    text += ", and once more at the end." if kind == "save" else "."
    code = _guarded(evidence, spot, loop)
    if code and kind == "save":
        code.append(f"{quoted(spot.path[-1])}  # after the loop")
    return with_code(text, *code) if code else text


def _is_routine(evidence: Evidence, spot: Spot) -> bool:
    """Whether only a count decides when it runs. A save of the best model so far is needed each time."""
    path = _from_loop(evidence, spot)
    around = [node.test for node, _ in path if isinstance(node, ast.If)]
    if not all(any(isinstance(each, ast.Mod | ast.Eq) for each in ast.walk(test)) for test in around):
        return False
    leaving = [
        each.test
        for node, line in path
        for each in own_nodes(node)
        if isinstance(each, ast.If) and each.lineno < line
        if isinstance(each.body[-1], ast.Continue | ast.Return)
    ]
    nodes = [node for test in around + leaving for node in ast.walk(test)]
    remainders = (node for node in nodes if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod))
    changing = _assigned(path) - {_name(each) for node in remainders for each in ast.walk(node)}
    return not any(_name(n) in changing or (isinstance(n, ast.Call) and called(n) != "len") for n in nodes)


def _is_snapshot(evidence: Evidence, spot: Spot) -> bool:
    """Whether the next one takes its place. Data that goes to a new file each time is a result."""
    file, code = spot.frame.file, spot.block or spot.code
    calls = {imported(evidence, file, call.func): call for call in calls_in(code)}
    searched = tree_of(evidence, file) if "torch.save" in calls else code
    if searched and any(getattr(node, "attr", "") in _STATES for node in ast.walk(searched)):
        return True
    if "save_image" in spot.calls or "savefig" in spot.calls:
        return True
    call = calls.get("open") or next(calls_in(code))
    target = argument(call, int(call is calls.get("torch.save")), "f")
    return target is not None and _assigned(_from_loop(evidence, spot)).isdisjoint(
        map(_name, ast.walk(target))
    )


def _from_loop(evidence: Evidence, spot: Spot) -> list[tuple[ast.stmt, int]]:
    """The statements that lead from the outermost loop to a spot, each with the line that it holds."""
    frames = evidence.frames(min(spot.stacks))
    path = [(node, frame.line) for frame in frames for node in path_to(evidence, frame)]
    return list(dropwhile(lambda pair: not isinstance(pair[0], Loop), path))


def _assigned(path: list[tuple[ast.stmt, int]]) -> set[str]:
    nodes = [each for node, _ in path if not isinstance(node, ast.ClassDef) for each in ast.walk(node)]
    stored = {_name(node) for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)}
    return (stored | {node.arg for node in nodes if isinstance(node, ast.arg)}) - {"", "self"}


def _name(node: ast.AST) -> str:
    return str(getattr(node, "id", "") or getattr(node, "attr", ""))


def _is_left_on_disk(evidence: Evidence, spot: Spot) -> bool:
    """Whether it goes to a file that is not read back, and that nothing beside it moves or sends on."""
    file = spot.frame.file
    tree = tree_of(evidence, file)
    if _matches((imported(evidence, file, call.func) for call in calls_in(tree)), ["io.*IO"]):
        return False
    loops = [node for node in ast.walk(tree) if isinstance(node, Loop)]
    near = [*loops, *filter(None, [spot.function])]
    names = {imported(evidence, file, call.func) for node in near for call in calls_in(node)}
    if _matches(names, ("os.replace", "os.rename", "os.remove", "os.*link", "shutil.*", "subprocess.*")):
        return False
    start = min([spot.frame.line, *(loop.lineno for loop in loops if holds(loop, spot.frame.line))])
    later = [
        call for call in calls_in(tree) if call.lineno >= start or any(holds(n, call.lineno) for n in loops)
    ]
    return not _matches({imported(evidence, file, call.func) for call in later}, _READS_BACK)


def _guarded(evidence: Evidence, spot: Spot, loop: Loop | None) -> list[str]:
    """For a statement in the loop's own body, or under an `if` there that holds nothing but its like."""
    *_, outer, parent, statement = [None, None, *spot.path]
    if loop is None or statement is None:
        return []
    if parent is loop and statement in loop.body and (counter := _counter(evidence, spot.frame.file, loop)):
        return [f"if {counter} % {RARER} == 0:", f"    {quoted(statement)}"]
    if not (outer is loop and isinstance(parent, ast.If) and not parent.orelse):
        return []
    if not all(each is statement or kind_of(evidence, spot.frame.file, each) for each in parent.body):
        return []
    match parent.test:
        case ast.Compare(ast.BinOp(left, ast.Mod(), period), [ast.Eq()], [remainder]):
            longer: ast.expr = ast.BinOp(ast.Constant(RARER), ast.Mult(), period)
            if isinstance(period, ast.Constant) and isinstance(period.value, int):
                longer = ast.Constant(period.value * RARER)
            test = ast.Compare(ast.BinOp(left, ast.Mod(), longer), [ast.Eq()], [remainder])
            body = [f"    {quoted(each)}" for each in parent.body]
            return [f"if {ast.unparse(test)}:  # line {parent.lineno}", *body]
    return []


def _counter(evidence: Evidence, file: str, loop: Loop) -> str | None:
    """The variable that counts a loop's rounds one by one."""
    if not isinstance(loop, ast.For):
        return None
    source, target = loop.iter, loop.target
    while isinstance(source, ast.Call) and imported(evidence, file, source.func).startswith("tqdm."):
        source = source.args[0] if source.args else source.func
    if not isinstance(source, ast.Call):
        return None
    function = imported(evidence, file, source.func)
    if function == "enumerate" and isinstance(target, ast.Tuple):
        target = target.elts[0]
    elif function != "range" or len(source.args) > 2:
        return None
    if not isinstance(target, ast.Name):
        return None
    stores = [n for n in own_nodes(loop) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]
    return target.id if [each.id for each in stores].count(target.id) == 1 else None
