"""Clean-up calls that cost less, or go."""

import ast
from collections.abc import Sequence

from truestep.analysis.code.temporaries import block_of
from truestep.analysis.profile import LoopProfile
from truestep.findings.fixes.editing import Insert, fix
from truestep.findings.fixes.removing import without
from truestep.findings.model import Fix
from truestep.source import LoopNode, SourceLine, calls_in


def collecting_less(loop: LoopProfile) -> Fix | None:
    """The call stays, since a cycle may hold memory. It no longer walks what was made before the loop."""
    outermost = next((node for node in loop.line.path if isinstance(node, LoopNode)), loop.line.statement)
    if not outermost or loop.source.ever_calls("gc.freeze"):
        return None
    head = loop.line.file.at(outermost.lineno)
    imported = "import gc\n" * (head.file.imported(ast.Name("gc")) != "gc" or "gc" not in head.visible)
    code = f"{imported}gc.freeze()  # so that a collection walks only what is made from here on"
    return fix("", Insert(head, code, "before"), Insert(head, "gc.unfreeze()", "after"))


def never_emptying(lines: Sequence[SourceLine]) -> Fix | None:
    """The allocator empties its cache by itself before it runs out of memory."""
    edits = [without(_with_its_condition(line)) for line in sorted(lines, key=lambda line: line.number)]
    return Fix("", [each for each in edits if each]) if all(edits) else None


def _with_its_condition(line: SourceLine) -> SourceLine:
    match line.path[-2:]:
        case [ast.If(test, [_], []) as outer, _] if block_of(line.file, outer)[1:]:
            if all(line.file.imported(each.func).startswith("torch.") for each in calls_in(test)):
                return line.file.at(outer.lineno)
    return line
