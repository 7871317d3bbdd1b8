"""Setting a call's options, also where some are unpacked into it."""

import ast
from collections.abc import Mapping
from dataclasses import replace

from truestep.findings.fixes.editing import Insert
from truestep.findings.fixes.rewriting import Rewrite, spread, with_arguments
from truestep.source import SourceLine

_WIDTH = 92  # characters: a line that grows past this would wrap in a terminal's diff


def with_options(
    line: SourceLine,
    call: ast.Call,
    changes: Mapping[str, str | None],
    positions: tuple[str, ...] = (),
    function: str = "",
    known: tuple[str, ...] = (),
    yielding: tuple[str, ...] = (),
) -> Insert:
    """An option that is None is left out.

    The `known` ones are not among what is unpacked, and the `yielding` ones leave the last word to that.
    """
    rewrite, changes = Rewrite(line), dict(changes)
    spelled = {*known, *positions[: len(call.args)], *(each.arg for each in call.keywords)}
    # What is unpacked into the call may hold the same options, and a call takes each but once.
    unpacked = next((rewrite.text(each.value) for each in call.keywords if each.arg is None), None)
    if unpacked and (clashing := [name for name in changes if changes[name] and name not in spelled]):
        pairs = {name: f'"{name}": {changes.pop(name)}' for name in clashing}
        before = [pairs.pop(name) for name in clashing if name in yielding]
        changes["**"] = "{" + ", ".join([*before, f"**{unpacked}", *pairs.values()]) + "}"
    if function:
        rewrite.replace(call.func, function)
    rewrite.replace(call, new := with_arguments(rewrite.text(call), changes, positions))
    insert = rewrite.insert()
    if "\n" not in insert.code and len(insert.code) > max(_WIDTH, len(line.text.strip())):
        return replace(insert, code=insert.code.replace(new, spread(new)))
    return insert
