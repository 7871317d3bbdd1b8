import random

import pytest
from scipy import stats

from tests.compare.made_up import compared, loop, run, wander
from truestep.compare.gate import judge
from truestep.compare.interval import ratio_interval, student_t


def repeats(mean, count, spread, seed):
    draw = random.Random(seed)
    return [loop([mean * draw.lognormvariate(0, spread)] * 5) for _ in range(count)]


def gate(before, after, percent):
    sides = (
        [run(each) for each in side] if isinstance(side, list) else run(side) for side in (before, after)
    )
    return judge(compared(*sides), percent)


@pytest.mark.parametrize("freedom", [1, 2, 2.5, 3, 4, 7.3, 18, 500])
def test_student_t_agrees_with_scipy(freedom):
    assert student_t(freedom) == pytest.approx(stats.t.ppf(0.975, freedom), rel=0.004)


@pytest.mark.parametrize(("steps", "memory"), [(5, 0), (400, 0), (600, 0.9)])
def test_the_interval_within_runs_holds_the_true_ratio_though_steps_are_correlated(steps, memory):
    held = 0
    for seed in range(200):
        before, after = wander(10, steps, 0.1, seed, memory), wander(12, steps, 0.1, ~seed * 7919, memory)
        interval = ratio_interval([loop(before)], [loop(after)])
        held += interval.low <= 1.2 <= interval.high
    assert interval.basis == "within-runs"
    assert 180 <= held < 200


@pytest.mark.parametrize("counts", [(2, 2), (3, 3), (1, 4), (8, 3)])
def test_the_interval_between_runs_holds_the_true_ratio(counts):
    held = 0
    for seed in range(300):
        interval = ratio_interval(repeats(10, counts[0], 0.08, seed), repeats(7, counts[1], 0.08, seed + 999))
        held += interval.low <= 0.7 <= interval.high
    assert interval.basis == "between-runs"
    assert 276 <= held < 300


def test_warm_up_and_disturbed_steps_do_not_widen_the_interval():
    times = [900.0, 300.0, *[10.0] * 20, 80.0, 80.0, *[10.0] * 20]
    disturbed = loop(times, timed=[ms != 80 for ms in times], warmup=2)
    assert ratio_interval([disturbed], [loop(20)])[:2] == pytest.approx((2, 2))


def test_a_row_weighs_as_many_steps_as_it_holds():
    means = wander(10, 100, 0.1, seed=1)
    merged = loop(means[:50] + [ms for ms in means[50:] for _ in range(8)], counts=[8] * 50 + [1] * 400)
    apart = loop([ms for ms in means for _ in range(8)])
    assert ratio_interval([merged], [loop(10)])[:2] == pytest.approx(ratio_interval([apart], [loop(10)])[:2])


def test_copies_of_one_noisy_run_do_not_pass_for_certainty():
    noisy = loop(wander(10, 20, 0.3, seed=3))
    assert ratio_interval([noisy] * 3, [noisy] * 3).high > 1.05


def test_two_steps_give_no_interval_and_a_warning():
    comparison = compared(run(loop([10.0, 11.0])), run(loop(20)))
    assert comparison.loops[0].interval is None
    assert "BEFORE has 2 timed steps, too few for an interval." in comparison.warnings


@pytest.mark.parametrize(
    ("after", "outcome"), [(5, "passed"), (10.9, "passed"), (11, "passed"), (11.1, "failed")]
)
def test_the_gate_fails_only_over_the_limit(after, outcome):
    assert gate([loop(10)] * 2, [loop(after)] * 2, 10).outcome == outcome


@pytest.mark.parametrize(
    ("after", "limit", "outcome"),
    [(10.4, 5, "passed"), (12, 5, "inconclusive"), (13, 5, "failed"), (14, 50, "passed"), (16, 50, "failed")],
)
def test_steady_single_runs_fail_only_beyond_the_noise_between_runs(after, limit, outcome):
    assert gate(loop(10), loop(after), limit).outcome == outcome


def test_single_runs_on_a_busy_machine_raise_no_false_alarm_and_still_show_a_large_slowdown():
    def busy(ms, seed):
        """Each process has a pace of its own, and a neighbour takes part of the core for a while."""
        draw = random.Random(seed)
        times = wander(ms * draw.lognormvariate(0, 0.04), 200, 0.05, seed)
        start, length, load = draw.randrange(200), draw.randrange(160), draw.uniform(1, 1.8)
        return loop([ms * (load if (step - start) % 200 < length else 1) for step, ms in enumerate(times)])

    def failures(after):
        return sum(
            gate(busy(10, seed), busy(after, seed + 999), 5).outcome == "failed" for seed in range(100)
        )

    assert (failures(10), failures(22)) == (0, 100)


def test_a_large_slowdown_that_spares_the_first_steps_fails_single_runs():
    assert gate(loop(10), loop([10.0] * 20 + [40.0] * 80), 5).outcome == "failed"


def test_brief_loops_of_single_runs_are_judged_together():
    def sweep(times):
        return run(*(loop(ms, f"train.py:{line}") for line, ms in enumerate(times, 1)))

    assert judge(compared(sweep([1] * 40), sweep([1.8] + [1] * 39)), 5).outcome == "inconclusive"
    result = judge(compared(sweep([1] * 40), sweep([2] * 40)), 5)
    assert (result.outcome, "40 brief loops are 2.0x slower" in result.reasons[0]) == ("failed", True)


def test_noise_between_runs_rarely_fails_the_gate_and_a_real_slowdown_does():
    def failures(after):
        sides = ((repeats(10, 4, 0.1, seed), repeats(after, 4, 0.1, seed + 999)) for seed in range(100))
        return sum(gate(*pair, 2).outcome == "failed" for pair in sides)

    assert failures(10) <= 6
    assert failures(14) >= 90


def test_a_slowdown_that_noise_could_explain_passes_and_says_so():
    result = gate([loop(ms) for ms in (8, 10, 12)], [loop(ms) for ms in (9, 12, 15)], 5)
    assert result.outcome == "inconclusive"
    assert "20% slower" in result.reasons[0]
    assert "noise could explain" in result.reasons[0]


def test_single_runs_must_clear_the_noise_that_they_cannot_show():
    before, after = loop(10), loop([10.6, 11.2, 11.8, 10.2, 12.2])
    assert 1 < ratio_interval([before], [after]).low < 1.05
    assert gate(before, after, 10).outcome == "inconclusive"


def test_with_no_interval_the_gate_goes_by_the_ratio_and_says_so():
    result = gate(loop([10.0]), loop([15.0]), 10)
    assert result.outcome == "failed"
    assert "too few steps" in result.reasons[0]
    assert gate(loop([10.0]), loop([12.0]), 10).outcome == "inconclusive"


def test_one_step_of_a_minor_loop_does_not_fail_the_gate():
    before, after = (run(loop(10), loop([ms], kind="eval")) for ms in (1.0, 3.0))
    assert judge(compared(before, after), 10).outcome == "inconclusive"


def test_a_slower_second_loop_fails_the_gate():
    result = judge(compared(*(run(loop(10), loop(ms, kind="eval")) for ms in (1, 3))), 10)
    assert result.outcome == "failed"
    assert result.reasons[0].startswith("Evaluation loop is 3.0x slower")


@pytest.mark.parametrize(("lost_ms", "outcome"), [(0.1, "passed"), (2, "inconclusive"), (30, "failed")])
def test_the_gate_does_not_vouch_for_time_in_a_loop_that_it_could_not_match(lost_ms, outcome):
    result = judge(compared(run(loop(10), loop(lost_ms, kind="eval")), run(loop(10))), 10)
    assert result.outcome == outcome
    assert any("could not be judged" in reason for reason in result.reasons)


def test_a_pass_between_unlike_runs_is_inconclusive():
    result = judge(compared(run(loop(10), batch_size=32), run(loop(6), batch_size=16)), 10)
    assert (result.outcome, result.reasons[0]) == ("inconclusive", "The runs differ in batch size.")
