"""A statement that joins a new piece onto all the earlier ones, and so copies them in every step."""

import ast

from truestep.analysis.code.branches import fixed_conditions, ruled_out
from truestep.analysis.code.variables import other_uses
from truestep.analysis.profile import LoopProfile
from truestep.findings.fixes.editing import Insert, fix
from truestep.findings.fixes.rewriting import Rewrite, indented
from truestep.findings.model import Fix
from truestep.source import SourceLine, names_in

# Joining copies the piece, which may be overwritten later. So must gathering it.
_COPIES = {
    **{f"torch.{name}": "{operand}.clone()" for name in ("cat", "concat", "concatenate", "vstack", "hstack")},
    **{f"numpy.{name}": "np.copy({text})" for name in ("concatenate", "vstack", "hstack", "append")},
    "pandas.concat": "{operand}.copy()",
}


def joined_once(loop: LoopProfile, line: SourceLine) -> Fix | None:
    """None unless it is `whole = cat([whole, piece])`."""
    match line.code:
        case ast.Assign([target, *_], ast.Call(function, given, keywords)):
            full = line.file.imported(function)
        case _:
            return None
    match given:
        case [ast.List([whole, piece]) | ast.Tuple([whole, piece]), *rest] | [whole, piece, *rest]:
            name = ast.unparse(whole)
        case _:
            return None
    if full not in _COPIES or name != ast.unparse(target):
        return None
    told = f"Each step copies all of `{name}` so far."
    uses = other_uses(loop, line, name) if isinstance(whole, ast.Name) else None
    if uses is None or name in names_in(piece) or not ruled_out(loop, line).issuperset(uses):
        return Fix(f"{told} Make room ahead, write each piece into that, and use the part that is filled.")
    rewrite = Rewrite(line)
    options, join = list(map(rewrite.text, [*rest, *keywords])), rewrite.text(function)
    first, copy = name, _COPIES[full].format(text=rewrite.text(piece), operand=rewrite.operand(piece))
    if full == "numpy.append":
        join = "np.concatenate"
        if not options:
            first, copy = f"np.ravel({name})", f"{copy}.ravel()"
    joined = f"{name} = {join}({', '.join(['new__pieces', *options])})"
    if fixed_conditions(loop, line):  # with other flags, the line never runs
        joined = (
            f"if new__pieces:\n{indented(line, joined.replace('new__pieces', f'[{first}, *new__pieces]'))}"
        )
        first = ""
    return fix(
        f"{told} Nothing else in the loop uses it, so gather the pieces in a list, and join them once.",
        Insert(loop.line, f"new__pieces = [{first}]", "before", "just before the loop"),
        Insert(line, f"new__pieces.append({copy})", note=f"in place of line {line.number}"),
        Insert(loop.line, joined, "after", "just after the loop"),
    )
