"""An edit that also takes out statements which it makes needless."""

import ast
from collections.abc import Sequence
from dataclasses import replace

from truestep.analysis.code.temporaries import block_of
from truestep.findings.model import Edit, Fix
from truestep.source import SourceLine, holds


def instead_of_several(made: Fix, line: SourceLine, gone: Sequence[ast.stmt]) -> Fix:
    """`made` edits `line`. Its edit grows to the whole lines of these statements, and leaves them out."""
    if not (made.edits and gone):
        return made
    *imports, edit = made.edits
    own = range(edit.line, edit.line + edit.old.count("\n") + 1)
    every = range(min(own[0], gone[0].lineno), max(own[-1], gone[-1].end_lineno or 0) + 1)
    others = (node for node in ast.iter_child_nodes(line.file.parents[gone[0]]) if node not in gone)
    taken = {number for number in every if any(holds(each, number) for each in gone)}
    if any(isinstance(node, ast.stmt) and holds(node, number) for node in others for number in taken):
        return Fix(made.advice, sketch=made.code)  # one of them shares its line
    text = line.file.text.split("\n")
    new = [
        edit.new if number == own[0] else text[number - 1]
        for number in every
        if number == own[0] or not (number in taken or number in own)
    ]
    old = "\n".join(text[number - 1] for number in every)
    return replace(made, edits=[*imports, edit._replace(line=every[0], old=old, new="\n".join(new))])


def without(line: SourceLine) -> Edit | None:
    """A blank line in place of the statement that begins on a line. None if it shares one."""
    node, text = line.path[-1], line.file.text
    start, end = line.file.span(node)
    lead, rest = text[text.rfind("\n", 0, start) + 1 : start], text[end:].partition("\n")[0]
    if lead.strip() or rest.strip()[:1] == ";" or text.startswith("elif", start):
        return None
    new = "" if block_of(line.file, node)[1:] else f"{lead}pass"
    return Edit(line.file.name, node.lineno, lead + text[start:end] + rest, new, "")
