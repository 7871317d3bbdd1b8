"""What two runs did, apart from their numbers: which weights they updated, how, and how often."""

import math
from collections.abc import Iterator

from truestep.capture.results.seen import Seen
from truestep.text import counted
from truestep.tune.checks.outputs import calls_in_a_step, cut_off

_SAME_SETTING = 1e-6  # a rate may be kept in single precision
_STOPPED_APART = 1  # two runs may be stopped on either side of an update, a batch or a call


def other_settings(base: Seen, edited: Seen) -> Iterator[tuple[int, str]]:
    """Each with the update at which it was seen."""
    both = {update for _, update in base.settings} & {update for _, update in edited.settings}
    for weight, update in (key for key in base.settings | edited.settings if key[1] in both):
        ours, theirs = (each.settings.get((weight, update)) for each in (base, edited))
        when = f"in step {update + 1:,}"
        if ours is None or theirs is None:
            how = "is also" if ours is None else "is not"
            yield update, f"a weight of shape {weight.rpartition(' ')[0]} {how} updated {when}"
            continue
        for name, old in ours.items():
            new = theirs.get(name, old)
            if not all(math.isclose(*pair, rel_tol=_SAME_SETTING) for pair in zip(old, new, strict=False)):
                yield update, f"the optimizer's {name} is {_numbers(new)} {when}, not {_numbers(old)}"


def other_counts(base: Seen, edited: Seen) -> str | None:
    if abs(base.updates - edited.updates) > _STOPPED_APART:
        return f"it makes {counted(edited.updates, 'update')}, not {base.updates:,}"
    # Batches may be kept for the next epoch, and calls may be joined. To lose both is to leave samples out.
    lost = base.total("batch") - edited.total("batch")
    if min(lost, _calls_between_steps(base) - _calls_between_steps(edited)) > _STOPPED_APART:
        return f"it evaluates {lost:,} fewer batches"
    if not base.updates and (calls := cut_off(base, edited)):
        return "it stops after {:,} of the model's {:,} calls".format(*calls)
    return None


def _calls_between_steps(seen: Seen) -> int:
    calls = {key[1:]: count for key, count in seen.counts.items() if key[0] == "output"}
    usual = {name: calls_in_a_step(seen, name) for name in {name for name, _ in calls}}
    return sum(max(count - usual[name], 0) for (name, _), count in calls.items())


def _numbers(numbers: tuple[float, ...]) -> str:
    return " and ".join(f"{each:g}" for each in numbers)
