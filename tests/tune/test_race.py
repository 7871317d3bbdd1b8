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


@pytest.mark.parametrize("noise", [0.01, 0.05, 0.15])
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
