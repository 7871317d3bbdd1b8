"""Races between made-up times, whose true ratio is known."""

import random

import pytest

from truestep.tune.race import Race, Scatter

RACES = 400


def races(ratio, noise):
    draw = random.Random(0).lognormvariate

    def runner(mean):
        times = []
        return lambda: times.append(mean * draw(0, noise)) or times

    return [Race(Scatter(), runner(ratio), runner(1)) for _ in range(RACES)]


@pytest.mark.parametrize("noise", [0.01, 0.05, 0.1])
def test_chance_seldom_wins_a_trial_or_the_final(noise):
    won = [race.decide() == "won" for race in races(1.0, noise)]
    finals = races(1.0, noise)
    for race in finals:
        race.measure()
    assert sum(won) < 0.1 * RACES
    assert sum(race.gain.low > 1 for race in finals) < 0.06 * RACES


@pytest.mark.parametrize(("ratio", "noise"), [(1.1, 0.02), (1.25, 0.05), (2, 0.15)])
def test_a_real_gain_wins(ratio, noise):
    assert sum(race.decide() == "won" for race in races(ratio, noise)) > 0.95 * RACES


def test_other_work_that_slows_whole_runs_hides_no_gain_and_makes_none():
    chance = random.Random(0)

    def runner(mean):
        times = []
        slowed = lambda: chance.uniform(1.15, 1.5) if chance.random() < 0.3 else 1  # noqa: E731
        return lambda: times.append(mean * chance.lognormvariate(0, 0.02) * slowed()) or times

    real, none = (
        [Race(Scatter(), runner(ratio), runner(1)).decide() for _ in range(RACES)] for ratio in (1.15, 1)
    )
    assert real.count("won") > 0.8 * RACES and none.count("won") < 0.1 * RACES


def test_a_clear_case_takes_few_runs():
    faster, slower = races(3, 0.03)[0], races(0.6, 0.03)[0]
    assert (faster.decide(), faster.runs) == ("won", 2)
    assert (slower.decide(), slower.runs) == ("lost", 1)


@pytest.mark.parametrize("noise", [0.02, 0.1])
def test_the_final_interval_holds_the_truth(noise):
    finals = races(1.5, noise)
    for race in finals:
        race.measure()
    assert sum(race.gain.low < 1.5 < race.gain.high for race in finals) > 0.9 * RACES


def test_a_screening_goes_on_while_disturbed_runs_leave_room_for_a_large_gain():
    def race(before, after):
        made = [], []
        runners = (
            lambda own=own, times=times: own.append(times[len(own)]) or own
            for own, times in zip(made, (before, after), strict=True)
        )
        return Race(Scatter(), *runners)

    assert race([1.3] * 5, [1.75, 1.0, 1.0, 1.0, 1.0]).decide(is_screening=True) != "lost"
    calm = race([1.0] * 5, [1.0] * 5)
    assert (calm.decide(is_screening=True), calm.runs) == ("lost", 2)
