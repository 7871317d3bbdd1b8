"""Memory on the page, in the terminal's line and in a comparison."""

import io
import re
from dataclasses import replace

import pytest
from msgspec import structs

from tests.memory.programs import IMPORTS
from tests.report import made_up
from tests.report.browser import chromium, opened
from tests.running import record
from truestep.compare.as_json import to_dict
from truestep.compare.changes import compare_runs
from truestep.compare.runs import Run
from truestep.compare.terminal import print_comparison
from truestep.findings.model import NO_LOOP
from truestep.report.html import render_html
from truestep.report.memory_wording import summary
from truestep.report.page.memory_data import memory_data
from truestep.report.page.memory_rows import alive_by_line, alive_by_module
from truestep.text import size

SCRIPT = """
    blocks = [nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(3)]
    model = nn.Sequential(*blocks)
    optimizer = torch.optim.Adam(model.parameters())  # optimizer
    history, archive = [], []
    for step in range(40):
        optimizer.zero_grad()
        out = model(torch.ones(1000, 64))
        {first}
        out.mean().backward()
        optimizer.step()
        {last}  # keeps
"""
LEAK = "history.append(out.detach())"


@pytest.fixture(scope="module")
def run_of(tmp_path_factory):
    def run_of(last="pass", first="pass", **options):
        return record(
            tmp_path_factory.mktemp("run"), SCRIPT.format(last=last, first=first), IMPORTS, **options
        )

    return run_of


@pytest.fixture(scope="module")
def healthy(run_of):
    return run_of()


@pytest.fixture(scope="module")
def leaking(run_of):
    return run_of(LEAK)


@pytest.fixture(scope="module")
def dead(run_of):
    """It asks for more than a process can address."""
    return run_of("model(torch.ones(1, 64).expand(2**50, 64))", raises=RuntimeError)


def with_log(report, log):
    """As a run that recorded this of memory, and no finding on it."""
    loops = [replace(loop, record=structs.replace(loop.record, memory=log)) for loop in report.loops]
    return replace(report, loops=loops, findings=[], coverage={})


def compared(tmp_path, *reports):
    comparison = compare_runs(*([Run(tmp_path / str(n), each, None)] for n, each in enumerate(reports)))
    print_comparison(comparison, text := io.StringIO())
    loop = to_dict(comparison)["loops"][0]
    leaks = [each["status"] for each in loop["findings"] if each["id"] == "memory-growth"]
    return " ".join(text.getvalue().split()), loop["memory"], leaks


def test_a_few_megabytes_on_the_cpu_get_one_short_line(healthy, leaking):
    assert re.fullmatch(r"peak [\d.]+ MB of tensors\.", summary(healthy.report.loops[0]))
    assert summary(leaking.report.loops[0]).endswith("MB of it piled up over the steps.")


@pytest.mark.parametrize("rows_of", [alive_by_line, alive_by_module])
def test_what_is_alive_adds_up_to_the_peak(leaking, rows_of):
    use = leaking.report.loops[0].memory
    assert sum(row.bytes for row in rows_of(use)) == pytest.approx(use.peak, rel=0.02)


def test_numbered_blocks_share_a_row_and_their_layers_do_not(healthy):
    names = [row.name for row in alive_by_module(healthy.report.loops[0].memory)]
    assert {"`Sequential.*.0` (3 of them)", "`Sequential.*.1` (3 of them)"} <= set(names)


def test_thinning_a_step_keeps_its_peak(healthy):
    loop = healthy.report.loops[0]
    chart = memory_data(loop, 8)["step"]
    assert len(chart["x"]) == 8
    assert sum(layer["values"][chart["peak"]] for layer in chart["layers"]) == loop.memory.step.bytes


@pytest.mark.slow
def test_the_page_shows_a_leak_and_memory_through_the_step_and_the_run(leaking, tmp_path):
    loop = leaking.report.loops[0]
    loops = [replace(loop, worker_memory=[loop.memory.log])]
    (file := tmp_path / "report.html").write_text(render_html(replace(leaking.report, loops=loops)), "utf-8")
    with chromium() as browser, opened(browser, file, (390, 700)) as page:
        assert "memory-growth" in " ".join(page.locator(".finding[open] summary").all_inner_texts())
        assert size(loop.memory.peak) in page.locator(".memory dl").inner_text()
        for name, told in [("step", "the peak, backward"), ("run", "After step"), ("worker", "After batch")]:
            page.locator(f"[data-memory={name}] canvas").press("ArrowRight")
            assert told in page.locator(f"[data-memory={name}] .tip").inner_text()
        where = leaking.script.where("optimizer")
        page.locator(".alive").get_by_role("button", name=where).click()
        assert page.locator(".chosen:visible").get_attribute("data-key") == where
        assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_the_page_has_only_what_was_recorded(healthy):
    report = healthy.report
    assert '<section class="memory">' not in render_html(with_log(report, None))
    page = render_html(replace(report, loops=[replace(report.loops[0], windows=())]))
    assert 'data-memory="run"' in page and 'data-memory="step"' not in page and "at the peak" not in page


@pytest.mark.parametrize(("loops", "loop"), [(0, NO_LOOP), (2, NO_LOOP), (2, 1)])
def test_a_post_mortem_leads_the_page_once_wherever_it_belongs(dead, loops, loop):
    finding = replace(dead.report.findings[0], loop=loop)
    page = render_html(made_up.report(findings=[finding], loops=made_up.report().loops[:loops]))
    assert page.count("<b>out-of-memory</b>") == page.count('id="finding-1" open') == 1
    assert page.index("<b>out-of-memory</b>") < page.index('<section class="answer">')


def test_a_post_mortem_gives_its_figures_once(dead):
    told = dead.report.findings[0].memory
    text = re.search(r'post-mortem">(.*?)</section>', render_html(dead.report), re.DOTALL)[1]
    assert f"it asked for {size(told.shortage.wanted)}" in text
    assert text.count("parameters") == text.count("frees") == 1
    assert all(size(remedy.frees) in text for remedy, _ in told.remedies)


def test_a_leak_is_gone_or_new_and_is_no_gain_in_time(tmp_path, leaking, healthy):
    text, memory, leaks = compared(tmp_path, leaking.report, healthy.report)
    assert leaks == ["gone"] and f"memory-growth at {leaking.script.where('keeps')} (256 kB a step)." in text
    assert memory["growth"] == pytest.approx({"before_mb": 0.256, "after_mb": 0}, rel=0.01)
    assert memory["peak"]["before_mb"] - memory["peak"]["after_mb"] == pytest.approx(10, rel=0.2)
    assert "MB less" in text and "256 kB -> none" in text and "predicted gain" not in text
    text, _, leaks = compared(tmp_path, healthy.report, leaking.report)
    assert leaks == ["new"] and "MB more" in text and "gain unknown" not in text


def test_a_leak_in_another_variable_is_another_leak(tmp_path, leaking, run_of):
    other = run_of(first="archive += [out.data]")
    assert compared(tmp_path, leaking.report, other.report)[2] == ["gone", "new"]


def test_a_run_that_could_not_show_a_leak_does_not_clear_it(tmp_path, leaking):
    log = leaking.report.loops[0].memory.log
    short = with_log(leaking.report, structs.replace(log, readings=log.readings[:3], censuses=[]))
    text, _, leaks = compared(tmp_path, leaking.report, short)
    assert not leaks and "too few steps to tell" in text
    text, memory, leaks = compared(tmp_path, with_log(leaking.report, None), leaking.report)
    assert memory is None and not leaks and "Memory:" not in text


def test_peaks_on_different_devices_are_not_compared(tmp_path, healthy):
    log = structs.replace(healthy.report.loops[0].memory.log, device="cuda:0", later_peak=10**9)
    moved = with_log(replace(healthy.report, loops=[replace(healthy.report.loops[0], windows=())]), log)
    assert compared(tmp_path, healthy.report, moved)[1] is None


def test_a_comparison_says_which_side_ran_out_of_memory(tmp_path, healthy, dead):
    report = replace(healthy.report, findings=[replace(dead.report.findings[0], loop=NO_LOOP)])
    text, _, _ = compared(tmp_path, report, healthy.report)
    assert f"BEFORE ran out of memory at {dead.script.where('keeps')}" in text
