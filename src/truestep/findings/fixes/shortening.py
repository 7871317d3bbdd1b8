"""Cutting a script's loops short, so that a run soon comes to what follows them. It is no fix for users."""

import ast
from collections.abc import Iterator, Sequence

from truestep.analysis.profile import LoopProfile
from truestep.findings.fixes.editing import Insert, fix
from truestep.findings.fixes.rewriting import Rewrite
from truestep.findings.model import Edit
from truestep.source import LoopNode, SourceLine

# With no import, every line keeps its number. Two rounds meet whatever only the first one is spared.
_CUT = '__import__("itertools").islice({}, 2)'


def shortened(loops: Sequence[LoopProfile]) -> Sequence[Edit]:
    """These loops, and those around them."""
    heads = dict.fromkeys(head for loop in loops for head in _heads(loop))
    return fix("", *map(_cut, heads)).edits


def _heads(loop: LoopProfile) -> Iterator[SourceLine]:
    stack = max(loop.body_frames, key=loop.depth_in, default=-1)
    for line in (*loop.source_lines(stack)[: loop.depth_in(stack)], loop.line):
        yield from (line.file.at(node.lineno) for node in line.path if isinstance(node, LoopNode))


def _cut(head: SourceLine) -> Insert:
    rewrite, loop = Rewrite(head), head.loop
    assert loop
    if isinstance(loop, ast.For):
        return rewrite.replace(loop.iter, _CUT.format(rewrite.operand(loop.iter))).insert()
    return Insert(
        head, "for new__round in " + _CUT.format(f"iter(lambda: bool({rewrite.text(loop.test)}), False)")
    )
