"""What a census counts, and what the source shows of a keeper, with no run."""

import collections
import queue
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch

from truestep.analysis.code.bounds import Bounds
from truestep.analysis.code.keeping import is_shared, keeping_of
from truestep.analysis.memory.growth import growth_in
from truestep.capture.memory.census import Census
from truestep.capture.memory.keepers import keepers_between
from truestep.capture.memory.usage import CPU
from truestep.capture.stacks.user_code import UserCode
from truestep.source import Source
from truestep.trace.saved.memory import ITEM, CensusRecord, Keeper, MemoryLog, MemoryReading

MB = 1_000_000


def megabyte():
    return torch.empty(1000, 250)


def grown(held, add, before=4, steps=4):
    """The keepers among the variables `held`, to which `add` adds in each step."""
    censuses = []
    for step in range(before + steps):
        add(step)
        if step + 1 in (before, before + steps):
            censuses.append(Census(UserCode(str(Path(__file__).parent / "none")), CPU).take((), held).scopes)
    return keepers_between(*censuses, steps)


@pytest.mark.parametrize("rows", [list, lambda batch: list(batch.numpy())])
def test_rows_that_share_a_storage_count_it_once(rows):
    kept = []
    (keeper,) = grown({"kept": kept}, lambda _: kept.extend(rows(megabyte())))
    assert keeper.device == pytest.approx(4 * MB, rel=0.1)


@pytest.mark.parametrize("slots", [[None] * 5000, np.zeros(5000, object)])
def test_slots_that_were_made_in_advance_are_a_limit(slots):
    (keeper,) = grown({"slots": slots}, lambda at: slots.__setitem__(at, torch.empty(250)), before=600)
    assert (keeper.items, keeper.room, keeper.device) == (4, 5000 - 604, 4000)


def test_empty_slots_count_towards_the_work_that_a_census_may_do(tmp_path):
    held = {f"slots{number}": [None] * 500_000 for number in range(10)}
    assert not Census(UserCode(str(tmp_path)), CPU).take((), held).is_whole


def test_a_queues_size_is_a_limit():
    waiting = queue.Queue(50)
    (keeper,) = grown({"waiting": waiting}, lambda _: waiting.put(megabyte()))
    assert (keeper.path, keeper.room) == (("waiting",), 42)


def test_an_entry_of_a_record_is_named_by_its_key():
    log = collections.defaultdict(list)
    (keeper,) = grown({"log": log}, lambda at: (log["lr"].append(at / 2), log["out"].append(megabyte())))
    assert (keeper.path, keeper.key, keeper.device) == (("log", ITEM), "out", 4 * MB)


def test_the_same_attribute_of_many_layers_is_one_keeper():
    model = torch.nn.Sequential(*(torch.nn.Identity() for _ in range(12)))
    (keeper,) = grown(
        {"model": model}, lambda _: [vars(e).setdefault("maps", []).append(megabyte()) for e in model]
    )
    assert (keeper.path[-1], keeper.device) == ("maps", 48 * MB)


def test_a_linked_list_is_one_keeper():
    class Link:
        def __init__(self, earlier):
            self.value, self.earlier = megabyte(), earlier

    held = {"last": None}
    (keeper,) = grown(held, lambda _: held.update(last=Link(held["last"])), before=14)
    assert keeper.device == 4 * MB


def read(text, path, **fields):
    """Lines that are indented count as the loop's."""
    lines = textwrap.dedent(text).split("\n")
    ran = {("train.py", number) for number, line in enumerate(lines, 1) if line.startswith(" ")}
    keeper = Keeper(
        file="train.py", function="", path=tuple(path.split(".")), **{"type": "list", "items": 4, **fields}
    )
    return Source({"train.py": lines}), keeper, ran


GRAPH = {"type": "Tensor", "items": 0, "nodes": 9}
LOOP = "for step in steps:\n "
KEEPING = {
    "a key": (f"{LOOP}log['a'].append(1)\n log['b'].append(y)  # keeps", f"log.{ITEM}", {"key": "b"}),
    "a hook": (f"{LOOP}layer.register_forward_hook(f)  # keeps\n net(x)", "net._forward_hooks", {}),
    "a gradient": (f"{LOOP}y = net(x)\n y.backward(create_graph=True)  # keeps", "net.weight.grad", GRAPH),
    "a state": (f"{LOOP}h = cell(x, h)  # keeps\n loss = f(h)\n loss += g(x)", "loss", GRAPH),
    "a table": (f"{LOOP}rows = concat([rows, new])  # keeps\n show(rows)", "rows._mgr.blocks", {"items": 0}),
    "an entry": (f"{LOOP}if k not in log: log[k] = []\n log[k].append(y)  # keeps", f"log.{ITEM}", {}),
    "a default": (f"{LOOP}net(x)\n net.sum = getattr(net, 'sum', 0) + y  # keeps", "net.sum", GRAPH),
    "a namesake": (f"def other():\n kept = []\n kept.append(1)\n{LOOP}kept.append(y)  # keeps", "kept", {}),
}  # fmt: skip


@pytest.mark.parametrize("name", KEEPING)
def test_the_line_that_keeps_it_is_found(name):
    text, path, fields = KEEPING[name]
    assert "# keeps" in keeping_of(*read(text, path, **fields)).line.text


@pytest.mark.parametrize(
    ("body", "is_trimmed"),
    [
        ("kept[step % size] = y", True),
        ("kept[at] = y\n at = (at + 1) % size", True),
        ("if count < size:\n  count += 1\n  kept.append(y)", True),
        ("if len(kept) >= size:\n  continue\n kept.append(y)", True),
        ("heapq.heappush(kept, y)\n if full: heapq.heappop(kept)", True),
        ("kept.append(y)\n for each in (kept, other):\n  del each[:-size]", True),
        ("kept.append(y)\n trim(kept)\ndef trim(items): items.pop(0)", True),
        ("kept = cell(x, kept)\n if due: kept = kept.detach()", True),
        ("kept[step] = y", False),
        ("if step >= last:\n  return\n kept.append(y)\n step += 1", False),
        ("kept['step %d' % step] = y", False),
        ("if step > warm_up:\n  kept.append(y)", False),
        ("if loss < best:\n  kept.append(y)", False),
        ("kept.append(y)\nkept.pop()", False),
    ],
)
def test_a_limit_is_seen_however_it_is_written(body, is_trimmed):
    assert Bounds(*read(f"import heapq\n{LOOP}{body}", "kept", type="dict")).is_trimmed == is_trimmed


def test_a_first_value_is_no_renewal_but_a_metrics_reset_is():
    first = f"{LOOP}if bank is None:\n  bank = y\n else:\n  bank = cat([bank, y])"
    assert not Bounds(*read(first, "bank")).is_renewed
    assert Bounds(*read(f"{LOOP}train(metric)\n metric.reset()", "metric.preds")).is_renewed


@pytest.mark.parametrize(
    ("after", "is_differentiated"),
    [
        ("def mean(): return total / 2\nloss = mean()\nloss.backward()", True),
        ("def learn(loss): loss.backward()\nlearn(total)", True),
        ("slopes = autograd.grad(total, weights)", True),
        ("shown = total.item()\n(loss * shown).backward()", False),
        ("mean = total / 2\ndef train():\n mean = f(x)\n mean.backward()", False),
    ],
)
def test_a_sum_is_followed_to_a_backward_pass(after, is_differentiated):
    bounds = Bounds(*read(f"{LOOP}total += f(x)\n{after}", "total", **GRAPH))
    assert bounds.is_differentiated == is_differentiated


def test_a_meter_that_others_give_numbers_is_shared():
    meter = f"class Meter:\n def update(self, value):\n  self.sum += value\n{LOOP}losses.update(loss)"
    for text, expected in ((meter, False), (f"{meter}\n times.update(0.5)", True)):
        source, keeper, ran = read(text, "losses.sum", owner="Meter", **GRAPH)
        assert is_shared(source, keeping_of(source, keeper, ran)) == expected


def rates(level, censuses, kept=None, unquiet=()):
    """In megabytes a step on a GPU, for 100 steps. The keeper holds `kept`, in items of a megabyte."""
    kept, log = kept or level, MemoryLog(device="cuda:0")
    for step in range(1, 101):
        log.readings.append(MemoryReading(step, int(level(step) * MB), 0, 0, True, step not in unquiet))
    for old, new in zip((censuses[0], *censuses), censuses, strict=False):
        more = round(kept(new) - kept(old))
        keeper = Keeper(
            file="", function="", path=("a",), device=more * MB, items=more, size=int(kept(new) * MB)
        )
        log.censuses.append(CensusRecord(step=new, keepers=[keeper] if more else []))
    return [(round(each.rate / MB, 1), each.is_released) for each in growth_in(log)]


def test_a_leak_that_starts_late_has_its_own_rate():
    assert rates(lambda step: max(step - 70, 0), (5, 75)) == [(1, False)]


def test_a_leak_is_seen_beneath_batches_of_many_sizes():
    assert rates(lambda step: step + step * 37 % 101, (5, 8, 12), lambda step: step) == [(1, False)]


def test_a_leak_is_told_from_what_is_let_go_beside_it():
    log = MemoryLog(device="cuda:0")
    log.readings = [MemoryReading(at, (at + 3 * (at % 60)) * MB, 0, 0, True, True) for at in range(1, 101)]
    keepers = [
        Keeper(file="", function="", path=(name,), device=4 * rate * MB, items=4, size=12 * rate * MB)
        for name, rate in (("leak", 1), ("gathered", 3))
    ]
    log.censuses = [CensusRecord(step=step, keepers=keepers) for step in (4, 8, 12)]
    assert [(each.rate / MB, each.is_released) for each in growth_in(log)] == [(1, False), (3, True)]


def test_a_release_during_a_window_is_seen():
    assert rates(lambda step: step % 60, (5, 8, 12), unquiet=(59, 60, 61)) == [(1, True)]


@pytest.mark.parametrize(
    ("level", "censuses"),
    [
        pytest.param(lambda step: step * 37 % 11, (6, 8), id="a batch of many sizes"),
        pytest.param(lambda step: 50 * (step > 98), (60, 100), id="a copy that is made once"),
        pytest.param(lambda step: 90 * (1 - 0.975**step), (5, 8, 12, 90), id="a cache that is nearly full"),
    ],
)
def test_what_is_no_trend_is_no_growth(level, censuses):
    assert rates(level, censuses) == []
