"""Right edits pass and wrong ones are dropped, on live runs of the scripts in `scripts`."""

import functools
import subprocess
import sys
from pathlib import Path

import pytest

from tests.tune.watching import Watched
from truestep.capture.process.trial_limits import LoopName, Stop
from truestep.tune.checks import verdict_on

pytestmark = pytest.mark.slow
SCRIPTS = Path(__file__).with_name("scripts")


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    """Gives the verdict on an edit to a form of a script, and the runs that the edited script needed."""
    folder = tmp_path_factory.mktemp("checks")

    @functools.cache
    def unedited(script, form, stop):
        return Watched(SCRIPTS / f"{script}.py", folder, stop, EDIT=form)

    def check(name, edit, lower_precision=False, stop=None):
        script, _, form = name.partition("+")
        edited = Watched(SCRIPTS / f"{script}.py", folder, stop, EDIT=f"{form}+{edit}")
        return verdict_on(edited, unedited(script, form, stop), lower_precision), len(edited.watches)

    return check


@pytest.mark.parametrize(
    ("script", "edit", "results"),
    [
        ("convnet", "no-grad+late-read+scaler", "identical"),
        ("convnet", "fused+channels-last+foreach+joined", "rounding"),
        ("convnet", "compile-step", "rounding"),
        ("convnet+insists", "no-grad", "identical"),
        ("transformer", "sdpa+last", "rounding"),
        ("agent", "fused+joined", "rounding"),
        ("agent+by-hand", "joined", "rounding"),
        ("search", "cdist", "rounding"),
        ("search", "compile", "identical"),
    ],
)
def test_a_right_edit_passes_after_one_run(checked, script, edit, results):
    verdict, runs = checked(script, edit)
    assert (verdict.results, verdict.reason, runs) == (results, None, 1)
    assert verdict.steps >= 12 or edit == "compile"


@pytest.mark.parametrize(
    ("script", "edit"),
    [
        ("convnet+dropout", "channels-last"),
        ("transformer+dropout", "sdpa+other-layout"),
        ("pictures", "other-draws"),
        ("agent+clock", "fused"),
    ],
)
def test_other_draws_from_the_same_distribution_pass(checked, script, edit):
    verdict, _ = checked(script, edit)
    assert (verdict.results, verdict.reason) == ("same-distribution", None)


@pytest.mark.parametrize(
    ("script", "edit", "words"),
    [
        ("convnet", "skip-one", "in step 28"),
        ("convnet", "skip-tenth", "in step 10"),
        ("convnet", "rate", "the optimizer's lr is 0.002 in step 1, not 0.001"),
        ("convnet", "frozen", "a weight of shape [8] is not updated in step 1"),
        ("convnet", "no-zero-grad", "the gradients differ"),
        ("convnet", "no-average", "`average."),
        ("convnet", "joined+mirrored", "the model's outputs differ"),
        ("convnet", "part", "it evaluates 6 fewer batches"),
        ("transformer+dropout", "sdpa+turned", "the model's outputs differ"),
        ("transformer+dropout", "sdpa+no-attention-dropout", "the model's outputs differ"),
        ("pictures", "no-flip", "as when an augmentation is lost"),
        ("pictures", "other-draws+smoothed", "the loss differs"),
        ("agent+by-hand", "rate", "in step 2"),
        ("search", "cdist+cut-off", "it stops after 7 of the model's 12 calls"),
        ("search", "cdist+manhattan", "`found.0` differs"),
    ],
)
def test_a_wrong_edit_is_dropped(checked, script, edit, words):
    verdict, _ = checked(script, edit)
    assert verdict.results == "different" and words in verdict.reason


def test_lower_precision_has_its_own_allowance(checked):
    assert checked("convnet", "autocast+scaler+fused", True)[0].results == "lower-precision"
    assert checked("convnet", "autocast+mirrored", True)[0].results == "different"


def test_runs_that_are_stopped_are_compared_as_far_as_they_went(checked):
    verdict, _ = checked("convnet", "fused+loader", stop=Stop(LoopName("convnet.py", "<module>", "train"), 9))
    assert (verdict.results, verdict.steps) == ("rounding", 9)


def test_an_edit_with_nothing_to_compare_is_unchecked(checked):
    verdict, _ = checked("search+no-model", "cdist")
    assert (verdict.results, verdict.reason) == (
        "unchecked",
        "no outputs, losses or weights could be compared",
    )


@pytest.mark.cuda
@pytest.mark.null_gpu
def test_a_device_that_computes_nothing_leaves_results_unchecked(checked):
    verdict, runs = checked("search+cuda", "cdist")
    assert (verdict.results, runs) == ("unchecked", 0)
    assert verdict.reason == "cuda:0 computes nothing, so there are no results to compare"


def test_seeds_are_alike_in_fresh_processes_and_a_scripts_own_stay():
    script = """
from truestep.capture.hooks.patches import Patches
from truestep.capture.results.hooks import seed_alike
seed_alike(Patches())
other = Patches()
other.after_import({"numpy.random": lambda _: print("both hooks ran")})
import os, random, tempfile, numpy as np
print(np.random.rand(), random.random(), random.Random().random(), flush=True)
random.seed(), np.random.seed()
print(np.random.rand(), random.random(), *(np.random.default_rng().random() for _ in "ab"), flush=True)
for _ in "ab":
    if not os.fork():
        print(random.random(), np.random.default_rng().random(), flush=True), os._exit(0)
    os.wait()
print(random.Random(1).random(), np.random.default_rng(1).random())
print(tempfile.mktemp())
"""
    command = [sys.executable, "-c", script]
    first, second = (subprocess.check_output(command, text=True).splitlines() for _ in "ab")
    assert first[0] == "both hooks ran" and first[:-1] == second[:-1] and first[-1] != second[-1]
    numbers = " ".join(first[1:-2]).split()
    assert len(set(numbers)) == len(numbers) == 11
    assert first[-2] == "0.13436424411240122 0.5118216247002567"
