"""A script with its loops cut short comes to its end, with its lines where they were."""

import runpy

from tests.running import record
from truestep.findings.fixes.shortening import shortened
from truestep.findings.model import edited

SCRIPT = """
    seen = []
    def train(epoch):
        step = 0
        while (step <
               12):
            for _ in range(3):
                seen.append("inner")
            learn(x, y)
            seen.append("step")
            step += 1
    for seed in 1, 2, 3:
        for epoch in range(3):
            train(epoch)
    for part in range(5):
        seen.append("after")
"""


def test_the_loop_and_those_around_it_are_cut_and_no_others(tmp_path):
    recorded = record(tmp_path, SCRIPT)
    lines = recorded.script.path.read_text().split("\n")
    cut = edited(lines, shortened(recorded.report.loops))
    assert len(cut) == len(lines)
    recorded.script.path.write_text("\n".join(cut))
    seen = runpy.run_path(str(recorded.script.path))["seen"]
    assert [seen.count(each) for each in ("step", "inner", "after")] == [8, 24, 5]
