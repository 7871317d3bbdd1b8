"""A loop's batch size, and the costs that a step pays whatever that is."""

from collections import Counter, defaultdict
from math import prod

from truestep.analysis import names
from truestep.analysis.code.flow import flow_into, may_break
from truestep.analysis.code.models import first_used
from truestep.analysis.ledger import BACKWARD, Charge, Ledger
from truestep.analysis.operator_sets import RECURRENT
from truestep.analysis.profile import LoopProfile
from truestep.analysis.sums import summed
from truestep.analysis.views.convolutions import CONVOLUTIONS, convolution_of
from truestep.analysis.views.operations import Operation, Operations
from truestep.analysis.views.statements import is_maths_entry
from truestep.trace.kineto.inputs import inputs_of
from truestep.trace.timeline import TRAINER

# By whether there is a device: a tensor with more elements outgrows a CPU's cache, or risks a GPU's memory.
_MOST_ELEMENTS = {False: 1_000_000, True: 32_000_000}
_FEWEST_STEPS = 16  # with fewer, there may be no more samples to take
_MANY_ELEMENTS = 16  # reads of one element in a step: more are a loop over samples
_MOST_PYTHON = 20  # around one operator, in calls of a quick one on the same machine
_SPARE_CALLS = 5  # a line also calls modules and functions, which run no operator themselves
_PRODUCTS_AN_ELEMENT = 16  # a tuned convolution does about so many in the time of one element's pass
_LAYERS = CONVOLUTIONS | {"aten::linear"}
_STATISTICS = ("mean", "std", "var", "median", "max", "min", "amax", "amin", "argmax", "argmin")
# These compare values with each other, along the dimension that is given at this position.
_COMPARING = dict.fromkeys((*_STATISTICS, "sort", "argsort"), 1) | {"topk": 2, "kthvalue": 2}
# An operator on fewer elements than this takes no longer than one on none.
_TINY = 10_000
# A product reads its weights once, which takes about as long as multiplying this many rows by them.
_ROWS_A_READING = 8
_FEW_ROWS = 16  # with more, that reading is a small part of a product


def batch_size(loop: LoopProfile, operations: Operations) -> int | None:
    """None where the loop shows no sign of having more samples to take."""
    layers = [each for each in operations.named(_LAYERS | RECURRENT) if each.inputs.shapes]
    seen = Counter(map(_rows, layers)).most_common(1)
    size = seen[0][0] if seen else None
    if not loop.whole_run:
        return size if loop.windows[0].fetches else None
    flow, loaders = flow_into(loop, (each.site.stack for each in layers)), loop.record.loaders
    if flow.carried:
        return None
    if loaders and loaders[0].batch_size:
        few = loaders[0].batches is not None and loaders[0].batches < _FEWEST_STEPS
        # A sample may itself be a batch, or a long sequence.
        return None if few or (size or 0) > loaders[0].batch_size else loaders[0].batch_size
    return size if flow.sampled and loop.steps >= _FEWEST_STEPS else None


def _rows(layer: Operation) -> int:
    """How many samples a layer was given."""
    shape = layer.inputs.shapes[0]
    if layer.name in RECURRENT and len(shape) == 3:
        return shape[0 if layer.inputs.values[-1:] == (True,) else 1]  # by `batch_first`
    if layer.name in CONVOLUTIONS and (convolution := convolution_of(layer)):
        return convolution.batch
    return shape[0] if len(shape) > 1 else 1


def has_room(operations: Operations, size: int, larger: int) -> bool:
    """Whether the largest tensor would still be of a safe size with so many samples."""
    given = (each.inputs.shapes[0] for each in operations.all if each.inputs.shapes and not each.backward)
    sample = max((prod(shape[1:]) for shape in given if shape[:1] == (size,)), default=1)
    return larger * sample <= _MOST_ELEMENTS[operations.on_device]


def in_memory(loop: LoopProfile, size: int) -> int:
    """That batch size, halved until it is no more than the largest that fits."""
    most = loop.memory and loop.memory.largest_batch
    while most and size > most:
        size //= 2
    return size


class FixedParts:
    """How much of each charge a step pays whatever its batch holds."""

    def __init__(self, loop: LoopProfile, operations: Operations, size: int) -> None:
        updates = operations.window.in_optimizer
        varying = {
            each: 0.0 if updates.at(each.operator.op.start) else _varying(each, operations, size)
            for each in operations.all
        }
        self._varying = operations.factors(varying)
        # Lines that run no operator, or very many, may be working on one sample or element at a time.
        counts: dict[int, Counter[str]] = defaultdict(Counter)
        for each in operations.all:
            counts[each.operator.owner.clock.stack][each.name] += 1
        self._stacks = {stack for stack, ran in counts.items() if not _converts(ran, operations.steps)}
        # Nor does torch's own Python, as in `zero_grad`, look at samples.
        in_torch = {place.stack for place in loop.samples if is_maths_entry(place.entry)} - counts.keys()
        for site in loop.ledger.clock:
            frame = loop.stacks.frame(site.stack)
            if site.op == BACKWARD or site.stack in in_torch or (frame and frame == loop.frame):
                self._stacks.add(site.stack)
        if loop.whole_run:  # nobody knows what a library's own loop does, on the one line that starts it
            self._stacks = {s for s in self._stacks if s >= 0 and loop.stacks.of(s).activity != TRAINER}
        # On any line, Python beyond what its operators need may be work on each sample.
        python = summed((c.at, ms) for c, ms in loop.ledger.charges.items() if c.basis == c.share == "host")
        calls = sorted(each.host_time for each in operations.all)
        most_ms = _MOST_PYTHON * calls[len(calls) // 4] / 1e6 if calls else 0.0
        self._calling = {
            stack: min(most_ms * (counts[stack].total() / operations.steps + _SPARE_CALLS) / ms, 1.0)
            for stack, ms in python.items()
            if ms
        }
        fetched = [(part.place.part, part.ms) for part in loop.fetch_parts]
        overhead = sum(ms for kind, ms in fetched if kind in ("loader", "collate"))
        self._fetch = overhead / sum(ms for _, ms in fetched) if overhead else 0.0

    def total(self, ledger: Ledger) -> float:
        return sum(ms * self.of(charge) for charge, ms in ledger.charges.items())

    def of(self, charge: Charge) -> float:
        if charge.share == "input":
            return self._fetch
        if charge.basis == "host":
            return self._calling.get(charge.at, 1.0) * (charge.share == "host" and charge.at in self._stacks)
        if charge.basis == "operator" and charge.at not in self._stacks:
            return 0.0
        return 1 - self._varying.get((charge.site, charge.backward), 1.0)


def _converts(ran: Counter[str], steps: int) -> bool:
    return ran["aten::item"] + ran["aten::select"] > _MANY_ELEMENTS * steps


def _varying(operation: Operation, operations: Operations, size: int) -> float:
    """The part of a call's time that grows with the batch."""
    if operations.on_device:
        return max(operation.time - operations.overhead(operation), 0.0)
    if "AccumulateGrad" in operation.name:
        return 0.0
    if operation.name in CONVOLUTIONS and (convolution := convolution_of(operation)):
        largest = convolution.products // _PRODUCTS_AN_ELEMENT
    else:
        shapes = (shape for op in operation.ops() if (inputs := inputs_of(op)) for shape in inputs.shapes)
        largest = max(map(prod, shapes), default=0)
    if largest < _TINY:
        return 0.0
    work = max(operation.time - operations.overhead(operation), 0.0)
    if operation.site.op in RECURRENT:  # a product for each time step
        return work * size / (size + _ROWS_A_READING)
    if product := operation.find(("aten::addmm", "aten::mm")):
        rows = min((side for shape in product.shapes if len(shape) == 2 for side in shape), default=0)
        return work * rows / (rows + _ROWS_A_READING) if 0 < rows <= _FEW_ROWS else work
    return work


def mixes_samples(operations: Operations) -> bool:
    """Whether a step takes a loss, or a statistic or ranking along the batch. Sums add up alike."""
    for each in operations.all:
        values = each.inputs.values
        if names.is_loss(each.name) or _compares_samples(each):
            return True
        if each.name == "aten::batch_norm" and values[5:6] != (False,):
            return True
    return False


def _compares_samples(operation: Operation) -> bool:
    if not (at := _COMPARING.get(operation.name.removeprefix("aten::"))):
        return False
    values = [each for each in operation.inputs.values if not isinstance(each, bool)]  # such as `stable`
    is_flat = any(len(shape) == 1 for shape in operation.inputs.shapes[:1])
    return is_flat or len(values) <= at or values[at] in (None, 0, (0,))


def depends_on_size(loop: LoopProfile, operations: Operations) -> bool:
    """Whether a loop that does not train may give other results with another batch size."""
    # The samples of an epoch are on record only where a short last batch is known to be kept.
    may_drop = loop.record.epoch_samples is None and bool(first_used(loop.source, ["drop_last"]))
    return mixes_samples(operations) or may_break(loop) or may_drop
