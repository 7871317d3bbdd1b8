"""From new code to a `Fix`: exact edits with their imports where the code runs as it is, or else a sketch.

Code is written without indentation. `new__x` stands for a new variable, and gets a name that is free.
"""

import ast
import builtins
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import count, pairwise
from typing import Literal

from truestep.findings.model import Edit, Fix, edited
from truestep.source import SourceFile, SourceLine, bound_by, names_in, parsed

_IMPORTS = {
    **{name: f"import {name}" for name in ("contextlib", "ctypes", "platform", "warnings")},
    "np": "import numpy as np",
    "torch": "import torch",
    "torchvision": "import torchvision",
    "truestep": "import truestep",
    **{name: f"from torch.utils.data import {name}" for name in ("DataLoader", "Subset", "TensorDataset")},
    **{name: f"from itertools import {name}" for name in ("chain", "repeat")},
}
_NEW = re.compile(r"\bnew__(\w+)")
# Indenting would change a string that runs over several lines.
_LONG_STRING = re.compile(r"(\"\"\"|''')(?:(?!\1).)*\n|\\\n")


@dataclass(frozen=True)
class Insert:
    """Code that goes before or after the statement on a line, or instead of it or of its heading."""

    line: SourceLine
    code: str
    place: Literal["instead", "before", "after"] = "instead"
    note: str = ""  # where it goes, for those who read the code without the file

    @property
    def shown(self) -> str:
        colon = ":" * (self.place == "instead" and hasattr(self.line.innermost, "body"))
        return self.code.strip() + colon + (f"  # {self.note}" if self.note else "")


def fix(advice: str, *inserts: Insert, sure: bool = True) -> Fix:
    """With edits if the caller is `sure` of them, and each has room and the names that it needs."""
    lines = [each.line for each in inserts]
    named = [replace(each, code=_with_free_names(each.code, lines)) for each in dict.fromkeys(inserts)]
    edits: list[Edit] = []
    for file in dict.fromkeys(line.file for line in lines):
        own = [each for each in named if each.line.file is file]
        first = min((each.line for each in own), key=lambda line: line.number)
        missing = _lacking(own)
        own = [*(at_top(first, _IMPORTS[name]) for name in _IMPORTS if name in missing), *own]
        if not sure or _lacking(own) or not (found := _edits(file, own)):
            return sketch(advice, *inserts)
        edits += found
    return Fix(advice, edits)


def sketch(advice: str, *pieces: Insert | str, at: SourceLine | None = None) -> Fix:
    """Code that may not fit the program as it stands, with the imports that it lacks `at` a line."""
    lines = [each.line for each in pieces if isinstance(each, Insert)] + ([at] if at else [])
    code = _with_free_names(
        "\n".join(p if isinstance(p, str) else p.shown for p in dict.fromkeys(pieces)), lines
    )
    lacking = _needed(code) - (set.intersection(*(line.visible for line in lines)) if lines else set())
    return Fix(advice, sketch="\n".join([*(_IMPORTS[name] for name in _IMPORTS if name in lacking), code]))


def or_trial(shown: Fix, doubtful: Fix | None) -> Fix:
    """`shown`, with the edits of a fix whose only doubts a trial of the first steps would settle."""
    return replace(shown, to_try=doubtful.edits) if doubtful else shown


def at_top(line: SourceLine, code: str, note: str = "") -> Insert:
    """After the last of the file's imports that comes before a line. With none, just before that line."""
    nodes = (node for node in line.file.tree.body if isinstance(node, ast.Import | ast.ImportFrom))
    last = max((node.lineno for node in nodes if node.lineno < line.number), default=0)
    return Insert(line.file.at(last), code, "after", note) if last else Insert(line, code, "before", note)


def _with_free_names(code: str, lines: Iterable[SourceLine]) -> str:
    text = "\n".join(file.text for file in {line.file for line in lines})

    def free(match: re.Match[str]) -> str:
        choices = (match[1] if number == 1 else f"{match[1]}_{number}" for number in count(1))
        return next(each for each in choices if not re.search(rf"(?<![\w.]){each}\b", text))

    return _NEW.sub(free, code)


def _statements(code: str) -> list[ast.stmt]:
    code = code.removeprefix("el") if code.startswith("elif ") else code
    tree = parsed(code) or parsed(f"{code}\n    pass")
    return tree.body if tree else []


def _bound(node: ast.AST) -> set[str]:
    return {name for each in ast.walk(node) if (name := bound_by(each))}


def _needed(code: str) -> set[str]:
    """The names that code reads and has not given a value itself."""
    needed, given = set[str](), set(vars(builtins))
    for statement in _statements(code):
        own = _bound(statement.value if isinstance(statement, ast.Assign) else statement)
        needed |= names_in(statement, ast.Load) - own - given
        given |= _bound(statement)
    return needed


def _lacking(inserts: Sequence[Insert]) -> set[str]:
    """The names that they read and that do not exist there, or that the file uses for something else."""
    lacking: set[str] = set()
    for index, each in enumerate(inserts):
        line, needed = each.line, _needed(each.shown) - names_in(each.line.code)
        earlier = (other for other in inserts[:index] if other.line.function in (None, line.function))
        given = {name for other in earlier for node in _statements(other.shown) for name in _bound(node)}
        lacking |= needed - line.visible - given
        lacking |= {name for name in needed & _IMPORTS.keys() if not _is_usual(line.file, name)}
    return lacking


def _is_usual(file: SourceFile, name: str) -> bool:
    """Whether the file leaves a name alone, or imports under it what we would: not einops' `repeat`."""
    usual = SourceFile("", [_IMPORTS[name]]).imported(ast.Name(name))
    return file.imported(ast.Name(name)) in (name, usual)


def _edits(file: SourceFile, inserts: Sequence[Insert]) -> list[Edit] | None:
    text, splices = file.text, []
    for each in inserts:
        if not (splice := _splice(each)):
            return None
        splices.append((*splice, each.shown))
    splices.sort(key=lambda splice: splice[:2])
    if any(one[1] > other[0] for one, other in pairwise(splices)):
        return None
    edits: list[Edit] = []
    while splices:
        # Those that share a line make one edit.
        begin = done = text.rfind("\n", 0, splices[0][0]) + 1
        new, codes = "", list[str]()
        while splices and "\n" not in text[done : splices[0][0]]:
            start, end, code, shown = splices.pop(0)
            new, done, codes = new + text[done:start] + code, end, [*codes, shown]
        rest = text[done:].partition("\n")[0]
        old = text[begin:done] + rest
        edits.append(Edit(file.name, text.count("\n", 0, begin) + 1, old, new + rest, "\n".join(codes)))
    return edits if parsed("\n".join(edited(text.split("\n"), edits))) else None


def _splice(insert: Insert) -> tuple[int, int, str] | None:
    """A span of the file's text, and what takes its place. None if there is no room, or it may not run."""
    line, text = insert.line, insert.line.file.text
    if line.innermost is None or _LONG_STRING.search(insert.code):
        return None
    if insert.place == "after" and line.loop and line.may_leave:
        return None
    start, end = line.span if insert.place == "instead" else line.file.span(line.innermost)
    lead, rest = text[text.rfind("\n", 0, start) + 1 : start], text[end:].partition("\n")[0]
    # In `if done: stop()` or `a = 1; b = 2`, there is room only for one simple statement in place of another.
    crowded = lead.strip() or rest.strip()[:1] == ";"
    if crowded and (insert.place != "instead" or "\n" in insert.code):
        return None
    code = re.sub(r"\n(?=.)", f"\n{lead}", insert.code)
    if insert.place == "before":
        return start, start, f"{code}\n{lead}"
    if insert.place == "after":
        return end + len(rest), end + len(rest), f"\n{lead * (not code[0].isspace())}{code}"
    return start, end, code
