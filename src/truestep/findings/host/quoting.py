"""Finding and quoting the user's code for the rules on input and host work."""

import ast
import re
from collections.abc import Iterator

from truestep.findings.detail.names import Function
from truestep.findings.detail.phrases import listed
from truestep.findings.detail.statements import rewritten
from truestep.findings.evidence import Evidence
from truestep.findings.host.spots import Loop, path_to
from truestep.trace.timeline import Frame

_RANDOM = re.compile(
    r"rand|uniform|normal\b|normal_|gauss\b|choice|shuffle|permutation|bernoulli|rng|aug", re.I
)


def names_in(node: ast.AST | None) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)} if node else set()


def draws(node: ast.AST) -> bool:
    """Whether code seems to draw random numbers."""
    return any(
        isinstance(each, ast.Call) and _RANDOM.search(ast.unparse(each.func)) for each in ast.walk(node)
    )


def mentions(evidence: Evidence, word: str) -> Iterator[tuple[Frame, ast.stmt]]:
    """The statements of the user's that hold a word, on a line that is no comment."""
    for file, lines in evidence.sources.items():
        for number, text in enumerate(lines, 1):
            if word in text.partition("#")[0] and (path := path_to(evidence, Frame(file, number, ""))):
                function = next(
                    (node.name for node in reversed(path) if isinstance(node, Function)), "<module>"
                )
                yield Frame(file, number, function), path[-1]


def replaced(statement: ast.stmt, old: ast.expr, new: str) -> str | None:
    """The statement with other code for one of its expressions."""
    text = ast.unparse(old)
    return rewritten(statement, lambda node: new if ast.unparse(node) == text else None)


def step_loop(evidence: Evidence) -> Loop | None:
    frame = evidence.account.record.frame if evidence.account else None
    path = path_to(evidence, frame) if frame else []
    return path[-1] if path and isinstance(path[-1], Loop) else None


def line_list(frames: list[Frame]) -> str:
    """Such as "lines 3 and 7", for lines of one file."""
    numbers = sorted({frame.line for frame in frames})
    if len(numbers) > 4:
        return f"lines {numbers[0]} to {numbers[-1]}"
    return f"line{'s' * (len(numbers) > 1)} {listed(map(str, numbers))}"


def library_name(entry: str) -> str:
    """An entry as its users know it: "torch.save" for "torch.serialization.save"."""
    package, function = entry.partition(".")[0], entry.rpartition(".")[2]
    if package == "PIL":
        return entry
    if "tensorboard" in entry:
        return f"SummaryWriter.{function}"
    return package if function.startswith("_") or function == "wrapper" else f"{package}.{function}"
