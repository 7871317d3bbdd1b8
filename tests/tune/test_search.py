"""What tune keeps, drops and says, on simulated runs."""

import io
import itertools
import json
import math
from pathlib import Path

import pytest

from tests.tune.simulation import END, Cost, SimulatedRuns
from truestep.errors import InputError
from truestep.findings import trying
from truestep.findings.model import Edit, Finding, Fix
from truestep.tune import rehearsal, search, trials
from truestep.tune.answer import print_answer
from truestep.tune.joining import joined
from truestep.tune.model import RunFailed, Trial, Tuning, Verdict
from truestep.tune.outputs import write_outputs
from truestep.tune.versions import Version


@pytest.fixture
def tune(tmp_path, monkeypatch):
    """Gives the JSON, with the answer's text and the patch."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(trying, "options", lambda loop: [])
    monkeypatch.setattr(rehearsal, "shortened", lambda loops: [])
    monkeypatch.setattr(search, "loop_name", lambda loop: "Training loop")

    def run(runs, lower_precision=False):
        monkeypatch.setattr(trials, "_verdict", runs.verdict)
        tuning, script = Tuning("train.py", True), Path("train.py").read_bytes()
        original = Version.on_disk("train.py")
        search.Search(runs, original, tuning, runs.deadline, lower_precision, runs.interrupts).run()
        patch = write_outputs(tuning, "train.py", None, None)
        print_answer(tuning, patch, text := io.StringIO())
        assert Path("train.py").read_bytes() == script
        result = json.loads(patch.with_suffix(".json").read_text())
        return result | {"text": " ".join(text.getvalue().split()), "patch": patch.read_text()}

    return run


def kept(result):
    return [(each["id"], each["where"]) for each in result["trials"] if each["kept"]]


def test_the_likeliest_is_tried_first_and_each_cure_uncovers_the_next(tune):
    costs = [Cost("small", 5, 0.1), Cost("large", 15, 0.5), Cost("hidden", 10, 0.4, after="large")]
    result = tune(SimulatedRuns(costs))
    assert kept(result) == [("large", "train.py:2"), ("hidden", "train.py:3"), ("small", "train.py:1")]
    assert (result["before_ms"], result["after_ms"], result["speedup"]) == (40, 10, 4)
    assert result["interval"][0] < 4 < result["interval"][1] and result["confirmed"]
    assert [each["speedup"] for each in result["trials"]] == pytest.approx([40 / 25, 25 / 15, 1.5], 0.001)
    assert result["patch"].count("+quick_") == 3
    for words in (
        "4.00 times as fast",
        "34% of the gain",
        "up to rounding",
        "not convergence",
        "import truestep.",
    ):
        assert words in result["text"]
    assert "patch -p1 < .truestep/" in result["text"]


@pytest.mark.parametrize(
    ("cost", "results", "reason"),
    [
        (Cost("it", 0), "unchecked", "no clear gain"),
        (Cost("it", -5), "unchecked", "slower"),
        (Cost("it", 9, crashes_at=0), "unchecked", "crashed at train.py:1 (ValueError: no)"),
        (Cost("it", 9, crashes_at=1500), "rounding", "crashed at train.py:1 (ValueError: no)"),
        (Cost("it", 9, verdict=Verdict("different", "the losses differ")), "different", "the losses differ"),
        (
            Cost("it", 9, verdict=Verdict("unchecked", "nothing to compare")),
            "unchecked",
            "nothing to compare",
        ),
        (Cost("it", 9, compiling=30), "unchecked", "adds 30 s of start-up, and saves at most 20"),
        (Cost("compile", 9, predicted=0.05), "unchecked", "could not win back compiling"),
    ],
)
def test_an_edit_is_dropped_with_its_reason(tune, cost, results, reason):
    result = tune(SimulatedRuns([cost]))
    (trial,) = result["trials"]
    assert (trial["kept"], trial["results"]) == (False, results)
    assert reason in trial["reason"] and reason in result["text"]
    assert (result["patch"], result["speedup"], result["interval"]) == ("", 1, [1, 1])
    assert result["before_ms"] == result["after_ms"]
    assert "patch -p1" not in result["text"]


def test_the_steps_that_are_shown_leave_out_the_runs_that_the_gain_does(tune):
    runs, disturbed = SimulatedRuns([Cost("it", 10)]), itertools.cycle([1, 1, 1, 1, 1, 1.5])
    runs.before_run = lambda version: next(disturbed) if runs.is_final else 1
    result = tune(runs)
    assert (result["before_ms"], result["after_ms"], result["speedup"]) == (20, 10, 2)


def test_a_failed_edit_costs_neither_earlier_nor_later_ones(tune):
    costs = [Cost("first", 5, 0.5), Cost("broken", 5, 0.4, crashes_at=1500), Cost("last", 5, 0.3)]
    result = tune(SimulatedRuns(costs))
    assert [name for name, _ in kept(result)] == ["first", "last"]
    assert "quick_broken" not in result["patch"]


@pytest.mark.parametrize(("done", "said"), [(0.1, "step 3,000."), (None, "step 3,000: the length")])
def test_a_long_run_wins_back_compiling(tune, done, said):
    result = tune(SimulatedRuns([Cost("compile", 10, compiling=30)], done))
    assert kept(result) and result["startup_seconds"] == 30
    assert result["break_even_step"] == 3000 and said in result["text"]


def test_a_race_ends_once_no_gain_that_is_still_likely_would_pay_for_the_start_up(tune):
    runs = SimulatedRuns([Cost("compile", 0.6, predicted=0.5, compiling=30)])
    (trial,) = tune(runs)["trials"]
    assert "it adds 30 s of start-up, and saves at most" in trial["reason"]
    assert runs.clock < 4 * 30


def test_an_edit_that_breaks_the_scripts_end_is_dropped_unless_that_fails_anyway(tune):
    runs = SimulatedRuns([Cost("it", 10, crashes_at=END)], done=0.1)
    assert "further on, the script crashed at train.py:9" in tune(runs)["trials"][0]["reason"]
    runs.cannot_be_cut = True
    assert kept(tune(runs))


def test_small_gains_are_proven_together_and_share_the_gain(tune):
    costs = [Cost("one", 0.6), Cost("two", 0.6), Cost("none", 0), Cost("three", 1.2)]
    costs += [Cost("wrong", 1, verdict=Verdict("different", "the losses differ"))]
    result = tune(runs := SimulatedRuns(costs))
    assert [name for name, _ in kept(result)] == ["one", "two", "three"]
    assert "Kept three, one and two together" in runs.shown.getvalue()
    shares = [each["speedup"] for each in result["trials"] if each["kept"]]
    assert math.prod(shares) == pytest.approx(13.4 / 11, 0.001) == result["speedup"]
    assert shares[0] == shares[1] < shares[2]


def test_one_edit_that_spoils_a_joint_trial_does_not_cost_the_others(tune):
    result = tune(
        SimulatedRuns([Cost("good", 2), Cost("broken", 2.5, crashes_at=1500), Cost("fine", 1.5)], budget=900)
    )
    assert [name for name, _ in kept(result)] == ["good", "fine"]
    assert "crashed" in result["trials"][1]["reason"]


def test_edits_go_together_unless_they_change_the_same_line():
    def trial(*edits):
        edits = [Edit("a.py", line, old, new, "") for line, old, new in edits]
        return Trial(Finding(str(edits), None, "", Fix("", edits)), None, [])

    first = trial((1, "import a", "import a\nimport b\nb.on()"), (5, "f(\nx)", "g(\nx)"))
    second, clashing = trial((1, "import a", "import a\nimport b\nb.up()")), trial((6, "x)", "y)"))
    whole, members = joined([first, clashing, second])
    assert members == [first, second]
    assert {each.new for each in whole.finding.fix.edits} == {"import a\nimport b\nb.on()\nb.up()", "g(\nx)"}


def test_a_lucky_trial_is_not_the_figure(tune):
    runs = SimulatedRuns([Cost("it", 10)])
    runs.before_run = lambda version: 0.5 if runs.cured(version) and not runs.is_final else 1
    result = tune(runs)
    assert (result["trials"][0]["speedup"], result["speedup"]) == (4, 2)


def test_a_gain_that_a_second_measurement_does_not_confirm_is_not_kept(tune):
    runs = SimulatedRuns([Cost("it", 0)])
    runs.before_run = lambda version: 0.5 if runs.cured(version) and not runs.is_final else 1
    result = tune(runs)
    assert (kept(result), result["patch"], result["speedup"]) == ([], "", 1)
    assert "second measurement" in result["trials"][0]["reason"]


def test_an_edit_too_small_to_show_is_tried_again_once_the_step_is_shorter(tune):
    result = tune(SimulatedRuns([Cost("slight", 3, 0.9), Cost("huge", 200, 0.5)], budget=6000))
    assert [name for name, _ in kept(result)] == ["huge", "slight"]
    assert len(result["trials"]) == 2


def test_what_changes_results_is_left_to_the_user(tune):
    costs = [
        Cost("small-batch", 9),
        Cost("padding", 9, changes_results=True),
        Cost("tf32", 9, changes_results=True),
    ]
    result = tune(SimulatedRuns(costs))
    assert result["trials"] == []
    assert "With `--lower-precision` it would try tf32" in result["text"]
    assert "advice on small-batch and padding" in result["text"]
    assert kept(tune(SimulatedRuns(costs), lower_precision=True)) == [("tf32", "train.py:3")]


def test_ctrl_c_ends_with_the_best_patch_so_far(tune):
    runs = SimulatedRuns([Cost("first", 20, 0.5), Cost("second", 10)])

    def interrupt(version):
        if len(runs.cured(version)) == 2:
            raise KeyboardInterrupt
        return 1

    runs.before_run = interrupt
    result = tune(runs)
    assert (result["ending"], result["confirmed"], result["speedup"]) == ("interrupted", False, 2)
    assert "quick_first" in result["patch"] and "quick_second" not in result["patch"]
    assert "cut short" in result["trials"][1]["reason"] and "no second race" in result["text"]


def test_a_signal_costs_no_patch_whenever_and_however_often_it_comes(tune, monkeypatch):
    runs, conclude = SimulatedRuns([Cost("it", 10)]), search.Final.conclude
    monkeypatch.setattr(
        search.Final, "conclude", lambda final: (runs.interrupts.on_signal(), conclude(final))
    )
    assert tune(runs)["confirmed"]
    assert "interrupted before the script had been profiled" in tune(runs)["text"]
    runs = SimulatedRuns([Cost("it", 10)])
    runs.before_run = lambda version: (runs.is_final and runs.interrupts.on_signal()) or 1
    result = tune(runs)
    assert result["ending"] == "interrupted" and "quick_it" in result["patch"]
    assert "more may be gained" not in result["text"] and "about 20 s, not 40 s" in result["text"]


@pytest.mark.parametrize("is_final", [False, True])
def test_a_kept_edit_that_crashes_in_a_later_run_is_not_handed_over(tune, is_final):
    runs = SimulatedRuns([Cost("sound", 20, 0.5), Cost("flaky", 10, 0.4), Cost("none", 0)])

    def crash(version):
        is_due = runs.is_final if is_final else "Kept flaky" in runs.shown.getvalue()
        if is_due and len(runs.cured(version)) == 2:
            raise RunFailed("crashed (Aborted)", version)
        return 1

    runs.before_run = crash
    result = tune(runs)
    assert (kept(result), result["speedup"], result["confirmed"]) == ([("sound", "train.py:1")], 2, True)
    assert "quick_flaky" not in result["patch"]
    assert result["trials"][1]["reason"] == "in a later run, the script crashed (Aborted)"


@pytest.mark.parametrize(("error", "count"), [(IndexError("ours"), 2), (InputError("ours"), 1)])
def test_a_fault_of_ours_costs_no_patch(tune, error, count):
    runs = SimulatedRuns([Cost("first", 20, 0.5), Cost("odd", 5, 0.4), Cost("last", 10)])

    def fail(version):
        if runs.costs[1] in runs.cured(version):
            raise error
        return 1

    runs.before_run = fail
    result = tune(runs)
    assert len(kept(result)) == result["patch"].count("+quick_") == count and "ours" in result["text"]


def test_it_says_whether_the_patched_script_came_to_its_end(tune, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    assert "to its end" not in tune(SimulatedRuns([Cost("it", 10)], done=0.1))["text"]
    monkeypatch.setattr(rehearsal, "shortened", lambda loops: [Edit("../shared.py", 1, "a", "b", "b")])
    result = tune(SimulatedRuns([Cost("it", 10)], done=0.1))
    assert kept(result) and "to its end" in result["text"]
    monkeypatch.setattr(trials, "surveyed", interrupt)
    result = tune(SimulatedRuns([Cost("it", 10)]))
    assert kept(result) and "to its end" in result["text"]


@pytest.mark.parametrize(("real", "speedup"), [(0.5, 1), (5, 1.5)])
def test_a_final_measurement_that_is_cut_short_may_still_refute_the_trial(tune, real, speedup):
    runs, finals = SimulatedRuns([Cost("it", real)]), []

    def lucky(version):
        finals.extend([version] * runs.is_final)
        if len(finals) > 2:
            raise KeyboardInterrupt
        return 0.3 if runs.cured(version) and not runs.is_final else 1

    runs.before_run = lucky
    assert tune(runs)["speedup"] == speedup


@pytest.mark.parametrize("budget", range(50, 400, 25))
def test_any_budget_is_kept_and_ends_with_a_true_answer(tune, budget):
    runs = SimulatedRuns([Cost(f"cost{n}", 3, 0.2) for n in range(8)], 0.1, budget)
    result = tune(runs)
    assert runs.clock <= budget and result["ending"] == "budget"
    count = result["patch"].count("+quick_")
    assert count == len(kept(result))
    assert result["speedup"] == pytest.approx(34 / (34 - 3 * count), 0.001)
    assert budget < 300 or (count and result["confirmed"])


def test_a_script_that_fails_unedited_is_an_error_with_its_output(tune):
    runs = SimulatedRuns([Cost("it", 10)])

    def fail(version):
        raise RunFailed("crashed (KeyError: 1)", version, "its last lines")

    runs.before_run = fail
    with pytest.raises(InputError, match=r"(?s)train.py crashed \(KeyError: 1\), unedited.*its last lines"):
        tune(runs)
