"""Keeping a result where it is worked out, for as long as its inputs are seen not to change."""

import ast
from collections.abc import Collection
from itertools import groupby

from truestep.analysis.code.formula_inputs import inputs_of, only_calculates
from truestep.analysis.code.models import exporter
from truestep.analysis.code.temporaries import block_of
from truestep.findings.fixes.editing import Insert, at_top, fix
from truestep.findings.fixes.rewriting import Rewrite, indented
from truestep.findings.model import Fix
from truestep.source import Source, SourceLine, names_in, walk

Statements = Collection[ast.stmt | None]

_REMEMBERED = """

def new__remembered(work, *inputs, last={}):
    # What `work` gave last time, unless its inputs or that result have changed, or may have.
    def state(value):
        if torch.is_tensor(value) and not (value.requires_grad or value.is_inference()):
            return id(value), value._version, value.device, value.dtype
        if isinstance(value, tuple):
            return [state(each) for each in value]
        is_plain = isinstance(value, (int, float, str, type(None), torch.device, torch.dtype))
        return value if is_plain else object()

    given = state((*inputs, torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")))
    seen, result, _ = last.get(work.__code__, (None, None, None))
    if seen != (given, state(result)):
        result = work()
        last[work.__code__] = (given, state(result)), result, inputs
    return result

"""


def remembered(source: Source, main: SourceLine, repeated: Statements, new: Statements) -> Fix | None:
    """For the statements around `main` that only calculate. Those that also do `new` work end them."""
    file, block = main.file, block_of(main.file, main.statement) if main.statement else []
    runs = groupby(block, lambda each: each not in new and only_calculates(file, each))
    run = next((own for fits, each in runs if fits and main.statement in (own := list(each))), None)
    if not run or (inputs := inputs_of(source, file, run := _needed(run, repeated))) is None:
        return None
    if exporter(source) or any(isinstance(each, ast.Global | ast.Nonlocal) for each in walk(main.scope)):
        return None
    lines, stored = [file.at(each.lineno) for each in run], {n for e in run for n in names_in(e, ast.Store)}
    inside = {node for each in run for node in walk(each)}
    outside = {each.id for each in walk(main.scope) if isinstance(each, ast.Name) and each not in inside}
    rebound = sorted(stored & {name for each in inputs for name in names_in(each)})
    results = ", ".join(sorted(stored & {*outside, *rebound}))
    call = f"new__remembered({', '.join(['new__work', *map(ast.unparse, inputs)])})"
    codes = [indented(line, Rewrite(line).insert().code) for line in lines]
    codes[0] = f"def new__work({', '.join(f'{each}={each}' for each in rebound)}):\n{codes[0]}"
    if isinstance(run[-1], ast.Return):
        ending = f"\nreturn {call}"
    else:
        ending = f"\n{indented(main, f'return {results}')}\n{results} = {call}"
    codes[-1] += ending
    return fix("", at_top(main, _REMEMBERED), *map(Insert, lines, codes))


def _needed(run: list[ast.stmt], repeated: Statements) -> list[ast.stmt]:
    """From the first to the last that does any of the work."""
    places = [at for at, each in enumerate(run) if each in repeated]
    return run[places[0] : places[-1] + 1]
