"""The manual agrees with itself and with the product."""

import re

from tests.reports import diagnoses
from tests.running import ROOT
from truestep.report.terminal import render_text

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SOURCE = ROOT / "src" / "truestep"
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def text_of(path):
    return path.read_text(encoding="utf-8")


def prose(page):
    return FENCED.sub("", text_of(page))


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_and_anchors_resolve():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name})" not in text_of(PAGES[0])] == []


def test_the_pages_that_the_source_names_exist():
    named = {name for file in SOURCE.rglob("*.py") for name in re.findall(r"docs/[\w-]+\.md", text_of(file))}
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_every_finding_id_is_documented():
    from truestep.findings.memory import MEMORY_GROWTH, OUT_OF_MEMORY

    manual = "".join(
        text_of(ROOT / "docs" / name) for name in ("findings.md", "inside-the-model.md", "memory.md")
    )
    # An id is given to `Finding` or to a helper, or is a constant.
    given = re.compile(
        r'(?:Finding[(,]|_finding\(|setting\(\s*loop,|^[A-Z_]+ =)\s*"([a-z0-9-]+)"', re.MULTILINE
    )
    on_memory = {"MEMORY_GROWTH": MEMORY_GROWTH, "OUT_OF_MEMORY": OUT_OF_MEMORY}
    for rule in (SOURCE / "findings" / "rules").rglob("[!_]*.py"):
        ids = given.findall(text_of(rule)) + [on_memory[each] for each in on_memory if each in text_of(rule)]
        assert ids or "Finding(" not in text_of(rule) or "def setting(" in text_of(rule), rule.name
        assert [each for each in ids if f"`{each}`" not in manual] == []


def test_every_activity_is_documented():
    from truestep.trace.activities import _ACTIVITIES
    from truestep.trace.timeline import MODEL

    manual = text_of(ROOT / "docs" / "ledger.md")
    assert {name for name, *_ in _ACTIVITIES if f"`{name}`" not in manual} == {MODEL}  # listed by module


def test_the_tutorial_shows_the_edits_that_its_script_gets(saved):
    def diffs(report):
        return re.findall(r"^ +\d* [-+] .*", report, re.MULTILINE)

    script, tutorial = text_of(ROOT / "examples" / "small_batches.py"), text_of(ROOT / "docs" / "tutorial.md")
    report = saved(script, preamble="").report
    shown, tuned = tutorial.split("## The comparison")[0].split("## The patch")
    assert [(bool(each.fix.edits), each.changes_results) for each in diagnoses(report)] == [(True, False)] * 2
    assert diffs(shown) == diffs(render_text(report))
    assert set(diffs(shown)) <= set(diffs(tuned))


def test_every_option_of_tune_is_documented():
    manual = "".join(map(text_of, PAGES))
    given = re.compile(r'setting\(\s*loop,\s*"([a-z0-9-]+)"')
    ids = {
        each
        for file in (SOURCE / "findings" / "options").glob("*.py")
        for each in given.findall(text_of(file))
    }
    assert len(ids) > 5
    assert [each for each in ids if f"`{each}`" not in manual] == []
