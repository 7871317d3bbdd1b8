"""The last step for every fix: its code runs where it goes, or is labelled a sketch."""

import ast
import builtins
import re
import textwrap
from itertools import count

from truestep.findings.detail.names import bound_by, visible_at
from truestep.findings.detail.phrases import SKETCH, sketch, with_code
from truestep.findings.evidence import Evidence
from truestep.findings.proposal import Proposal

_IMPORTS = {
    "np": "import numpy as np",
    "torch": "import torch",
    "torchvision": "import torchvision",
    "truestep": "import truestep",
    **{name: f"from torch.utils.data import {name}" for name in ("DataLoader", "Subset", "TensorDataset")},
}
# A rule writes `new__x` for a variable of its own, which must not take the place of one of the user's.
_NEW = re.compile(r"\bnew__(\w+)")


def finished(evidence: Evidence, proposal: Proposal) -> str:
    """The fix, with the imports that its code lacks."""
    text, _, code = proposal.fix.partition("\n\n")
    if not code:
        return text
    places = [frame for frame in proposal.goes_at or [proposal.frame] if frame]
    source = "\n".join(line for frame in places for line in evidence.sources.get(frame.file, []))
    code = _NEW.sub(lambda match: _unused(match[1], source), textwrap.dedent(code))
    tree = _parsed(code) or _parsed(f"{code}\n    pass")
    visible = [visible_at(evidence, frame) for frame in places]
    lacking = _needed(tree) - set(vars(builtins)) if tree else set()
    everywhere = set.intersection(*visible) if visible else set()
    imports = [line for name, line in _IMPORTS.items() if name in lacking - everywhere]
    gaps = tree is None or any(isinstance(n, ast.Expr) and ast.unparse(n) == "..." for n in ast.walk(tree))
    runs = not gaps and not lacking.difference(_IMPORTS, *visible)
    return (with_code if runs or text.endswith(SKETCH) else sketch)(text, *imports, code)


def _unused(name: str, source: str) -> str:
    choices = (name if number == 1 else f"{name}_{number}" for number in count(1))
    return next(each for each in choices if not re.search(rf"(?<![\w.]){each}\b", source))


def _parsed(code: str) -> ast.Module | None:
    try:
        return ast.parse(code)
    except SyntaxError:
        return None


def _needed(tree: ast.Module) -> set[str]:
    """The names that code reads and has not given a value itself."""
    needed, given = set[str](), set[str]()
    for statement in tree.body:
        nodes = list(ast.walk(statement))
        bound = {name for node in nodes if (name := bound_by(node))}
        read = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
        if isinstance(statement, ast.Assign):
            read -= {name for node in ast.walk(statement.value) if (name := bound_by(node))}
        else:
            read -= bound
        needed |= read - given
        given |= bound
    return needed
