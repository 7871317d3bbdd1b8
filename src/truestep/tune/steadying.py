"""Taking other work on the machine out of repeated runs.

That only adds time, and comes in bursts that can double a step for a second. Runs are seeded alike, so what
the script itself does, such as a checkpoint or a slowing down, is at the same steps in each.
"""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, median

from truestep.tune.workload import LoopTime, Workload


def steadied(runs: Sequence[Workload]) -> list[Workload]:
    """Of one version. A run that was slower in most blocks still is, so runs keep their scatter."""

    def steady(run: Workload) -> Workload:
        loops = {
            name: _steady(loop, [each.loops[name] for each in runs if name in each.loops])
            for name, loop in run.loops.items()
        }
        return replace(run, loops=loops, between=min(each.between for each in runs))

    return list(map(steady, runs))


def _steady(loop: LoopTime, repeats: list[LoopTime]) -> LoopTime:
    alike = [each.blocks for each in repeats if len(each.blocks) == len(loop.blocks)]
    quickest = [min(block) for block in zip(*alike, strict=True)]
    if not (quickest and all(quickest)):
        return loop
    level = median(own / least for own, least in zip(loop.blocks, quickest, strict=True))
    return loop._replace(seconds=loop.seconds * level * fmean(quickest) / fmean(loop.blocks))
