"""Exact edits for tensors that are made from lists. Each keeps the type and the device, and still copies."""

import ast
from collections.abc import Sequence

from truestep.analysis.code.elements import TYPED
from truestep.analysis.code.rebuilding import MAKERS, in_turn, may_be_array, rebuilt_from, tensors_made_of
from truestep.analysis.profile import LoopProfile
from truestep.analysis.views.conversions import Conversion, conversions_of, listed_types, made_type
from truestep.analysis.views.statements import Statement
from truestep.findings.fixes.editing import Insert
from truestep.findings.fixes.rewriting import Rewrite, with_arguments
from truestep.source import called, calls_in, names_in

_FEW = 0.02  # of the elements in a statement's largest list: to change a smaller one only lengthens the edit
_INFERRING = ("tensor", "as_tensor")  # the other makers have a type in their name


def at_once(loop: LoopProfile, statement: Statement, joins: bool) -> Insert | None:
    """`joins` allows NumPy to join lists of which nothing more is known."""
    line, rewrite = statement.line, Rewrite(statement.line)
    before = rewrite.insert()
    makers = [each for each in calls_in(line.code) if each.args and line.file.imported(each.func) in MAKERS]
    calls = in_turn(line, makers)
    seen = conversions_of(loop, statement, len(calls))
    for call, made in zip(calls, seen, strict=False):
        large = made.elements >= _FEW * max(each.elements for each in seen)
        if large and (code := _whole(rewrite, call, made, joins)):
            rewrite.replace(call, code)
    # A worker's operators are not recorded, but a type that is spelled out needs no record.
    in_workers = loop.fetching and loop.fetching.workers and not statement.ran
    for call in calls if joins and in_workers else ():
        if _spelled_type(rewrite, call):
            rewrite.replace(call.args[0], f"np.array({rewrite.text(call.args[0])})")
    for call in calls_in(line.code):
        if line.file.imported(call.func) == "torch.stack" and (code := _stacked(loop, statement, call)):
            rewrite.replace(call, code)
    return after if (after := rewrite.insert()) != before else None


def without_lists_between(loop: LoopProfile, statements: Sequence[Statement]) -> list[Insert]:
    """For lists that one statement makes of tensors, and that others only turn back into tensors."""
    rewrites = {each.line.innermost: Rewrite(each.line) for each in statements}
    for statement in statements:
        line = statement.line
        calls = in_turn(line, [each for each in calls_in(line.code) if called(each) == "tolist"])
        for call, dtype in zip(calls, listed_types(loop, statement, len(calls)), strict=False):
            source, takers = (
                rebuilt_from(line.file, call).source,
                tensors_made_of(loop.source, line.file, call),
            )
            lines = [line.file.at(each.lineno) for each in takers]
            if not (dtype and takers) or may_be_array(line.file, source):
                return []
            if any(called(each) not in _INFERRING for each in takers):
                return []
            rewrite = rewrites[line.innermost]
            rewrite.replace(call, _copy(rewrite.operand(source), '"cpu"', _type_of_list(dtype, takers)))
            for taker, at in zip(takers, lines, strict=True):
                if called(taker) == "tensor":  # it warns when it is given a tensor
                    rewrites.setdefault(at.innermost, Rewrite(at)).replace(taker.func, "torch.as_tensor")
    inserts = ((each.insert(), Rewrite(each.line).insert()) for each in rewrites.values())
    return sorted((new for new, old in inserts if new != old), key=lambda each: each.line.number)


def _type_of_list(dtype: str, takers: list[ast.Call]) -> str:
    """Python has one type of each kind. A type that is asked for later must get all the digits."""
    if dtype == "bool" or any(each.arg in ("dtype", None) for call in takers for each in call.keywords):
        return f"torch.{dtype}"
    return "torch.float32" if dtype.startswith("float") else "torch.int64"


def _whole(rewrite: Rewrite, call: ast.Call, made: Conversion, joins: bool) -> str | None:
    file, given = rewrite.line.file, call.args[0]
    source, cast = rebuilt_from(file, given)
    options = {each.arg: rewrite.text(each.value) for each in call.keywords}
    # A cast to another kind than the tensor's rounds on the way.
    if not made.dtype or call.args[1:] or None in options or cast not in made.dtype:
        return None
    if made.from_any:
        if source is given or may_be_array(file, source) or options.keys() - {"dtype", "device"}:
            return None
        dtype, device = _spelled_type(rewrite, call) or f"torch.{made.dtype}", options.get("device", '"cpu"')
        if made.from_rows:
            return f"torch.stack(list({rewrite.text(source)})).detach().to({device}, {dtype})"
        return _copy(rewrite.operand(source), device, dtype) if made.from_tensor else None
    # NumPy takes each row whole, of an array, a list or a column of a frame alike.
    if source is not given and made.axes > 1:
        array = f"np.array(list({rewrite.text(source)}){f', dtype={cast}' * bool(cast)})"
    elif joins and source is given:
        array = f"np.array({rewrite.text(given)})"
    else:
        return None
    return _made_of(rewrite, call, array, made.dtype)


def _copy(tensor: str, device: str, dtype: str) -> str:
    return f"{tensor}.detach().to({device}, {dtype}, copy=True).contiguous()"


def _made_of(rewrite: Rewrite, call: ast.Call, array: str, dtype: str) -> str:
    """NumPy makes float64 of Python's floats. No integer type is forced: later lists may hold fractions."""
    code = Rewrite(rewrite.line).replace(call.args[0], array).text(call)
    is_open = dtype.startswith("float") and not _spelled_type(rewrite, call)
    return with_arguments(code, {"dtype": f"torch.{dtype}"}) if is_open else code


def _spelled_type(rewrite: Rewrite, call: ast.Call) -> str | None:
    if dtype := TYPED.get(rewrite.line.file.imported(call.func).removeprefix("torch.")):
        return f"torch.{dtype}"
    return next((rewrite.text(each.value) for each in call.keywords if each.arg == "dtype"), None)


def _stacked(loop: LoopProfile, statement: Statement, call: ast.Call) -> str | None:
    """For rows that are picked, or converted, one at a time."""
    rewrite, file = Rewrite(statement.line), statement.line.file
    axes = [ast.unparse(each) for each in (*call.args[1:], *call.keywords)]
    if not call.args or axes not in ([], ["0"], ["dim=0"]):
        return None
    rows = call.args[0]
    if sum(isinstance(each, ast.comprehension) for each in ast.walk(statement.line.path[-1])) != 1:
        return None
    match rows:
        case ast.ListComp(
            ast.Subscript(table, ast.Name(key)), [ast.comprehension(ast.Name(name), picks, [])]
        ):
            # A list of tensors runs no operator to give one of them.
            is_tensor = "select" in statement.ran and not any(
                isinstance(n, ast.Subscript) for n in ast.walk(picks)
            )
            if is_tensor and key == name and key not in names_in(table) and not any(calls_in(table)):
                whole, keys = rewrite.operand(table), rewrite.text(picks)
                # A loop also takes a set or a generator, and does not take bytes for a mask.
                keys = keys if "unbind" in statement.ran else f"list({keys})"
                return f"{whole}[torch.as_tensor({keys}, dtype=torch.long, device={whole}.device)]"
        case ast.ListComp(ast.Call(function, [row], options) as each, [ast.comprehension(target)]):
            steady = not any(names_in(option) & names_in(target) for option in options)
            is_maker = file.imported(function) in (*MAKERS, "torch.from_numpy")
            if is_maker and steady and (dtype := made_type(loop, statement)) and "item" not in statement.ran:
                array = f"np.array({Rewrite(statement.line).replace(each, rewrite.text(row)).text(rows)})"
                if file.imported(function) == "torch.from_numpy":
                    return f"{rewrite.text(function)}({array})"
                return _made_of(rewrite, each, array, dtype)
    return None
