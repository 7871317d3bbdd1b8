"""Reading a fix for harm, and making its change in a script."""

import ast
import re
import textwrap

from tests.findings.device.helpers import code_of

# Ways to tell someone to run work less often, later, earlier or not at all.
SKIPPING = re.compile(
    r"less often|now and then|not (in )?every step|\bonce\b|\bskip|\bdelete|\bremov|\btake (it|the\w*) out"
    r"|out of the (step|loop)|(before|after) the loop|ahead of training|\ba tenth\b|background thread"
    r"|another thread|only when|%\s*\d+\s*==",
    re.IGNORECASE,
)


def skips(finding):
    """Whether it proposes that, in words or in code."""
    commented_out = any(line.lstrip().startswith("#") for line in code_of(finding).splitlines())
    return bool(commented_out or SKIPPING.search(f"{finding.why} {finding.fix}"))


def is_sketch(finding):
    return finding.fix.partition("\n\n")[0].endswith("A sketch, to adapt:")


def edited(source, finding, loop_line):
    """The script with the fix's code where its comments say, and otherwise in place of the finding's line."""
    lines, code = source.splitlines(), code_of(finding).splitlines()
    statements = {node.lineno: node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.stmt)}
    named = re.search(r"# line (\d+)", code_of(finding))
    old, loop = (
        statements[int(named[1] if named else finding.where.rpartition(":")[2])],
        statements[loop_line],
    )
    imports = [line for line in code if line.startswith(("import ", "from "))]
    before, after = ([line for line in code if f"{word} the loop" in line] for word in ("before", "after"))
    new = [line for line in code if line not in imports + before + after]

    def at(node, block):
        return [textwrap.indent(line, " " * node.col_offset) for line in block]

    lines[loop.end_lineno : loop.end_lineno] = at(loop, after)
    lines[old.lineno - 1 : old.end_lineno] = at(old, new)
    lines[loop.lineno - 1 : loop.lineno - 1] = at(loop, before)
    return "\n".join(imports + lines)


def variables_of(source):
    variables = {"__name__": "script"}
    exec(source, variables)
    return variables
