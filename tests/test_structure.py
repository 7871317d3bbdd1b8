"""What holds the source in shape, beside the layers that import-linter checks."""

import ast
import subprocess
import sys
from collections import Counter
from itertools import takewhile

from tests.running import ROOT

PACKAGE = ROOT / "src" / "truestep"
TREES = {
    path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_text(encoding="utf-8"))
    for path in PACKAGE.rglob("*.py")
    if path.relative_to(PACKAGE).parts[0] not in ("loader", "demo")
}


def test_no_two_classes_share_a_name():
    classes = (node.name for tree in TREES.values() for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in Counter(classes).items() if count > 1 and name[0] != "_"] == []


def test_one_module_parses_source():
    def parses(tree):
        return any(isinstance(n, ast.Call) and ast.unparse(n.func) == "ast.parse" for n in ast.walk(tree))

    assert [name for name, tree in TREES.items() if parses(tree)] == ["source.py"]


def test_the_cli_folder_holds_only_commands():
    from truestep.cli import truestep

    assert {path.stem for path in (PACKAGE / "cli").glob("*.py")} == {"__init__", *truestep.commands}


def test_each_threshold_stands_beside_its_reason():
    """A constant that is a number, or several, has a comment on its line or above its group."""

    def is_number(node):
        parts = [each for each in ast.walk(node) if isinstance(each, ast.Constant | ast.Name | ast.Call)]
        return parts and all(type(getattr(each, "value", None)) in (int, float) for each in parts)

    bare = []
    for name, tree in TREES.items():
        lines = (PACKAGE / name).read_text(encoding="utf-8").split("\n")
        for node in (each for each in tree.body if isinstance(each, ast.Assign) and is_number(each.value)):
            group = takewhile(lambda line: line and "  # " not in line, lines[node.lineno - 2 :: -1])
            if "#" not in lines[node.lineno - 1] and not any(line.startswith("#") for line in group):
                bare.append(f"{name}:{node.lineno} {lines[node.lineno - 1]}")
    assert not bare, bare


def test_the_guides_example_is_the_rule_as_it_stands():
    rule = (PACKAGE / "findings" / "rules" / "thread_oversubscription.py").read_text(encoding="utf-8")
    assert rule in (ROOT / "docs" / "development.md").read_text(encoding="utf-8")


def test_the_recorders_hooks_do_not_import_the_loader():
    """It is watched as it is imported, which the hooks must be in place for."""
    code = "import sys, truestep.capture.hooks.instruments; sys.exit('truestep.loader' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
