"""Traced lines, fitted to samples."""

from types import SimpleNamespace

import pytest

from truestep.analysis.whole_run.lines import Traced, reconcile
from truestep.trace.saved.recording import Place

HEAD, FORWARD, BACKWARD = range(3)


def test_a_line_that_ran_keeps_some_time_though_no_sample_met_it():
    traced = Traced(
        time={HEAD: 0.002, FORWARD: 0.44, BACKWARD: 1.08},
        overhead={HEAD: 0.0006, FORWARD: 0.12, BACKWARD: 1.1},
        visits=dict.fromkeys(range(3), 1.0),
        flow={HEAD: {BACKWARD: 0.002}, FORWARD: {BACKWARD: 0.37}, BACKWARD: {HEAD: 0.83}},
    )
    table = SimpleNamespace(frames=lambda _: (), keeps_samples=lambda stack: stack != HEAD)
    times = reconcile(traced, {Place(FORWARD): 0.28}, 2, 0.44, table)
    assert times.keys() == {HEAD, FORWARD, BACKWARD} and min(times.values()) > 0
    assert sum(times.values()) == pytest.approx(0.44) and times[FORWARD] > 0.43
