"""Taking a tensor apart once, before the loop that picks one piece of it in each round."""

import ast
from collections.abc import Iterable

from truestep.analysis.code.branches import OF_CONTAINERS
from truestep.analysis.code.indexing import of_piece, pick_by
from truestep.findings.fixes.editing import Insert, fix
from truestep.findings.fixes.rewriting import Rewrite
from truestep.findings.model import Fix
from truestep.source import SourceLine, last_name, names_in, walk


def unbound_once(lines: Iterable[SourceLine]) -> Fix | None:
    """A piece that is then changed in place makes torch raise at once."""
    before, changed = list[Insert](), list[Insert]()
    for line in sorted({each.statement: each for each in lines}.values(), key=lambda each: each.number):
        rewrite, own = (
            Rewrite(line),
            line.path[line.path.index(line.function) :] if line.function else line.path,
        )
        loops = {
            node.target.id: node
            for node in own
            if isinstance(node, ast.For) and isinstance(node.target, ast.Name)
        }
        for counter in (
            each for each in walk(line.statement) if isinstance(each, ast.Name) and each.id in loops
        ):
            pick, head = pick_by(line.file, counter), loops[counter.id]
            if pick and isinstance(tensor := pick.node.value, ast.Name) and _suits(line, head, tensor.id):
                pieces = f"new__{tensor.id}_by_{counter.id}{pick.axis or ''}"
                # `list` also takes what other flags of the script may have made a sequence already.
                code = f"{tensor.id}.unbind({pick.axis})" if pick.axis else f"list({tensor.id})"
                before.append(Insert(line.file.at(head.lineno), f"{pieces} = {code}", "before"))
                rewrite.replace(pick.node, of_piece(pick, f"{pieces}[{counter.id}]"))
        if line.statement and rewrite.insert() != Rewrite(line).insert():
            changed.append(rewrite.insert())
    return fix("", *before, *changed) if changed else None


def _suits(line: SourceLine, head: ast.For, name: str) -> bool:
    """Whether the loop counts, always reaches the line, and leaves the variable alone."""
    counts = "range" in names_in(head.iter)
    between = line.path[line.path.index(head) + 1 : -1]
    uses = (line.file.parents[each] for each in walk(head) if isinstance(each, ast.Name) and each.id == name)
    is_changed = any(
        isinstance(getattr(e, "ctx", 0), ast.Store) or last_name(e) in OF_CONTAINERS for e in uses
    )
    is_asked = any(isinstance(each, ast.If) and name in names_in(each.test) for each in walk(head))
    is_reached = not any(isinstance(each, ast.If) for each in between)
    return counts and is_reached and not (is_changed or is_asked or name in names_in(head, ast.Store))
