"""Choosing a trial's stretch, and weighing its loops as the whole run does."""

from dataclasses import replace

import pytest

from truestep.capture.process.trial_limits import LoopName, Stop
from truestep.trace.saved.recording import LoopRecord, Recording, Row
from truestep.trace.timeline import Frame
from truestep.tune.model import Dropped
from truestep.tune.rehearsal import check_loops
from truestep.tune.runs import Survey
from truestep.tune.steadying import steadied
from truestep.tune.workload import LoopTime, Workload

TRAIN, TEST = LoopName("a.py", "train", "train"), LoopName("a.py", "test", "eval")


def workload(train, test=None, between=0.0):
    """Each loop as its steps, its seconds, and perhaps its epochs."""
    steps, seconds, epochs = (*train, 1)[:3]
    end = seconds + (test[1] if test else 0)
    loops = {TRAIN: LoopTime(steps, seconds, epochs, 0.0, end if epochs > 1 else seconds)}
    if test:
        loops[TEST] = LoopTime(*test, epochs, seconds / epochs, end)
    return Workload(loops, between, 0.0, end + between)


def test_a_short_run_is_timed_whole():
    assert workload((100, 3.0)).stop_for([TRAIN], 2, None) is None


def test_a_long_epoch_is_cut_and_slow_steps_are_still_several():
    assert workload((3000, 30.0)).stop_for([TRAIN], 2, None) == Stop(TRAIN, 200)
    assert workload((10, 30.0)).stop_for([TRAIN], 2, None) == Stop(TRAIN, 6)


def test_short_epochs_are_timed_whole_with_what_comes_between_them():
    assert workload((1000, 20.0, 10), (200, 10.0)).stop_for([TRAIN], 2, None) == Stop(TRAIN, 101)


def test_a_later_loop_costs_the_time_before_it():
    run = workload((2000, 20.0), (500, 5.0))
    stop = run.stop_for([TEST], 2, None)
    assert (stop, run.seconds_until(stop)) == (Stop(TEST, 200), 22)


def test_loops_weigh_as_in_the_long_run_and_those_not_reached_count_too():
    whole, before = workload((2000, 20.0), (500, 5.0)), workload((100, 1.0))
    assert whole.scaled(before, before, whole) == 25
    assert whole.scaled(workload((100, 0.5)), before, whole) == 15
    assert whole.scaled(workload((100, 0.5)), before, workload((2000, 10.0), (500, 1.0))) == 11


def test_time_that_moves_out_of_a_loop_or_steps_that_are_left_out_are_no_gain():
    whole, before = workload((1000, 10.0, 10), (100, 10.0)), workload((200, 2.0, 2), (20, 2.0))
    assert whole.scaled(workload((200, 2.0, 2), between=2.0), before, whole) == pytest.approx(20)
    assert whole.scaled(workload((100, 1.0, 2), (20, 2.0)), before, whole) == pytest.approx(20)


def test_a_loop_that_is_no_longer_seen_is_no_gain_unless_its_time_has_gone():
    whole, before = workload((1000, 10.0), (100, 10.0)), workload((100, 1.0), (10, 1.0))
    assert whole.scaled(replace(workload((100, 1.0)), whole=2.0), before, whole) == 20
    assert whole.scaled(workload((100, 1.0)), before, whole) == 10


def test_chance_in_a_loop_that_no_race_reaches_is_no_gain():
    whole, before = workload((1000, 10.0), (100, 10.0)), workload((100, 1.0))
    assert whole.scaled(before, before, workload((1000, 10.0), (100, 9.0))) == 20


def test_a_loop_that_is_over_counts_once_in_a_long_run():
    loops = {TEST: LoopTime(100, 10.0, 1, 0.0, 10.0), TRAIN: LoopTime(1000, 10.0, 1, 10.0, 20.0)}
    survey = Survey(None, before := Workload(loops, 0.0, 0.0, 20.0), Stop(TRAIN, 1000), 0.01)
    after = Workload(loops | {TEST: LoopTime(100, 1.0, 1, 0.0, 1.0)}, 0.0, 0.0, 11.0)
    assert survey.length == pytest.approx(1010)
    assert survey.weighed.scaled(after, before, before) / survey.done == pytest.approx(1001)


def test_an_edit_may_not_cut_short_a_loop_that_it_was_not_meant_for():
    before, after = workload((1000, 10.0), (100, 10.0)), workload((1000, 5.0), (4, 0.1))
    check_loops(before, after, [TEST])
    with pytest.raises(Dropped, match="made 4 steps, not 100"):
        check_loops(before, after, [TRAIN])


def recorded(*rows):
    """Each row as its steps, their milliseconds, and those of the longest."""
    rows = [
        Row(n, n, True, ms * 10**6, most * 10**6, 0, 0, 0, 0, 0, {}) for n, ms, most in ((1, 1, 1), *rows)
    ]
    loop = LoopRecord(frame=Frame("a.py", 1, "train"), counted_by="loader", kind="train", rows=rows)
    return Workload.of(Recording(title="", loops=[loop]))


def test_a_burst_of_other_work_is_taken_out_but_not_a_stall_that_every_run_has():
    quiet, noisy = (100, 100, 1), (100, 190, 3)
    first = recorded(quiet, noisy, quiet, (100, 599, 500), *[quiet] * 4)
    second = recorded(quiet, quiet, quiet, (70, 70, 1), (30, 529, 500), quiet, noisy, noisy, quiet)
    assert [first.seconds, second.seconds] == pytest.approx([1.39, 1.48], 0.01)
    assert [each.seconds for each in steadied([first, second])] == pytest.approx([1.3, 1.3], 0.02)


def test_a_run_that_is_slower_throughout_stays_so():
    runs = [recorded(*[(100, ms, 2)] * 8) for ms in (100, 130)]
    assert [each.seconds for each in steadied(runs)] == pytest.approx([0.8, 1.04], 0.02)
