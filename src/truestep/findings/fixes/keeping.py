"""Cheaper ways to keep things: a copy, a replay memory, and what a file holds."""

import ast

from truestep.analysis.code.branches import OF_CONTAINERS
from truestep.analysis.code.reach import reads_of
from truestep.analysis.code.reads import calls_of
from truestep.analysis.code.variables import other_uses
from truestep.analysis.profile import LoopProfile
from truestep.findings.fixes.editing import Insert, at_top, fix
from truestep.findings.fixes.rewriting import Rewrite, indented
from truestep.findings.model import Fix
from truestep.source import Source, SourceFile, SourceLine, called, calls_in, walk

_RING = """

class new__Ring(collections.abc.Sequence):
    # The last `maxlen` items, as a deque keeps them, but as quick to index as a list.
    def __init__(self, iterable=(), maxlen=None):
        self.items, self.maxlen, self.first = list(collections.deque(iterable, maxlen)), maxlen, 0

    def __len__(self):
        return len(self.items)

    def __getitem__(self, at):
        return self.items[(self.first + range(len(self.items))[at]) % len(self.items)]

    def append(self, item):
        if len(self.items) != self.maxlen:
            self.items.append(item)
        elif self.items:
            self.items[self.first] = item
            self.first = (self.first + 1) % self.maxlen

"""
_OF_SEQUENCES = {"len", "list", "random.sample", "random.choice", "random.choices"}
_IN_PLACE = {"shuffle", "sort", "fill", "put", "place", "putmask", "copyto", "partition", *OF_CONTAINERS}
_READ_ONCE = """

@functools.lru_cache(maxsize=1)
def {name}(path, changed_at):
    return {call}

"""


def copied_once(loop: LoopProfile, line: SourceLine) -> Fix | None:
    """For a copy that ends every step, and that the next replaces unread."""
    match line.statement, loop.line.loop:
        case ast.Assign([ast.Name(name)], ast.Call(function, [original], [])), ast.For(
            body=[*_, last], orelse=[]
        ):
            is_copy = line.file.imported(function) == "copy.deepcopy" and last is line.statement
        case _:
            return None
    skips = any(isinstance(node, ast.Break | ast.Continue) for node in walk(loop.line.loop))
    is_plain = {*map(called, calls_in(original))} <= {"state_dict"}
    if not (is_copy and is_plain) or skips or other_uses(loop, line, name) != []:
        return None
    after = f"if new__started:\n{indented(line, Rewrite(line).insert().code)}"
    return fix(
        "",
        Insert(loop.line, "new__started = False", "before", "before the loop"),
        Insert(line, "new__started = True", note=f"in place of line {line.number}"),
        Insert(loop.line, after, "after", "after the loop"),
    )


def as_a_ring(source: Source, line: SourceLine) -> Fix | None:
    """For a line that samples from a deque, which is otherwise only appended to, counted and indexed."""
    calls = (each for each in calls_in(line.code) if line.file.imported(each.func).startswith("random."))
    if not (memory := next((each.args[0] for each in calls if each.args), None)):
        return None
    named = list(source.namesakes(line.file, memory))
    stores = [
        (at, at.at(getattr(each, "lineno", 0)).statement)
        for at, each in named
        if isinstance(getattr(each, "ctx", 0), ast.Store)
    ]
    if len(stores) != 1 or not all(_suits_a_ring(*each) for each in reads_of(source, line.file, memory)):
        return None
    file, statement = stores[0]
    made = [each for each in calls_in(statement) if file.imported(each.func) == "collections.deque"]
    if len(made) != 1 or not isinstance(statement, ast.Assign | ast.AnnAssign):
        return None
    at = file.at(statement.lineno)
    ring = at_top(at, f"import collections.abc\n{_RING}")
    return fix("", ring, Rewrite(at).replace(made[0].func, "new__Ring").insert())


def _suits_a_ring(file: SourceFile, use: ast.AST) -> bool:
    match file.parents[use]:
        case ast.Attribute(_, "append" | "maxlen") | ast.Subscript(_, _, ast.Load()):
            return True
        case ast.Call(function):
            return file.imported(function) in _OF_SEQUENCES
    return False


def read_once(source: Source, line: SourceLine, function: str) -> Fix | None:
    """The file is read again if it changes. What it gives is shared, so nothing may write to that."""
    match calls_of(line, function):
        case [ast.Call(_, [path], options) as call] if all(
            isinstance(e.value, ast.Constant) for e in options
        ):
            rewrite = Rewrite(line)
        case _:
            return None
    if any(calls_in(path)) and not _only_calls_libraries(source, line.file, path):
        return None
    getters = list(source.mentions("def __getitem__("))  # one dataset may hold another
    if line.function not in {each.function for each in getters} or any(
        _may_write(source, e) for e in getters
    ):
        return None
    where = rewrite.text(path)
    helper = _READ_ONCE.format(name="new__read_once", call=Rewrite(line).replace(path, "path").text(call))
    rewrite.replace(call, f"new__read_once({where}, os.stat({where}).st_mtime_ns)")
    modules = "".join(f"import {name}\n" for name in ("functools", "os") if name not in line.visible)
    return fix("", at_top(line, modules + helper), rewrite.insert())


def _may_write(source: Source, line: SourceLine) -> bool:
    """A batch is a copy, so it is enough that `__getitem__` changes nothing in place and calls no hook."""
    function = line.scope
    stores = (each for each in walk(function) if isinstance(getattr(each, "ctx", 0), ast.Store | ast.Del))
    return (
        any(source.mentions("collate_fn"))
        or any(isinstance(each, ast.AugAssign) for each in walk(function))
        or not all(isinstance(each, ast.Name | ast.Tuple) for each in stores)
        or not _only_calls_libraries(source, line.file, function)
    )


def _only_calls_libraries(source: Source, file: SourceFile, node: ast.AST) -> bool:
    """And none in a way that works in place."""
    for call in calls_in(node):
        is_own = any(
            not isinstance(getattr(e, "ctx", 0), ast.Load) for _, e in source.namesakes(file, call.func)
        )
        writes = called(call).endswith("_") or called(call) in _IN_PLACE
        if is_own or writes or {each.arg for each in call.keywords} & {"out", "inplace", "copy", None}:
            return False
    return True
