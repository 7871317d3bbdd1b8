"""What a saved run must hold beyond its types, so that no analysis of it can go astray."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

from truestep.trace.saved.functions import LONGEST_CHAIN, LibraryFunction
from truestep.trace.saved.recording import Place, Recording, Samples, WorkerRecord
from truestep.trace.saved.window_facts import WindowFacts
from truestep.trace.timeline import LineSpan, Span, Stack

_LONGEST = 2**62  # over a century in nanoseconds; Python's integers would go on until a float overflows
_MOST_AXES = 1024  # far more than a tensor has; the product of any number could take minutes


class Damaged(ValueError):
    pass


def check_recording(recording: Recording) -> None:
    places = recording.places
    _check_places(places, recording.stacks, recording.functions)
    _check_samples(recording.outside, places)
    _check_amounts((recording.began, recording.own_time))
    _require(0 <= recording.seconds < _LONGEST / 1e9, "the run's length is out of range")
    for loop in recording.loops:
        _check_samples(loop.between, places)
        _check_samples(loop.earlier, places)
        _check_amounts((loop.compiling, *(row.compiling for row in loop.rows)))
        _check_amounts(size or 0 for each in loop.loaders for size in (each.batch_size, each.batches))
        for loader in loop.loaders:
            made = (loader.made, loader.dataset_made, *loader.transforms_made.values())
            _check_indexes(made, recording.stacks, least=-1)
            _require(0 <= loader.python_round < _LONGEST, "the machine's pace is out of range")
        intake = loop.intake
        _check_amounts((loop.began or 0, loop.own_before, loop.epoch_samples or 0, *intake.shape))
        _check_amounts((intake.steps, intake.passes, intake.rows, intake.ids, intake.lengthened))
        _check_amounts((intake.columns, intake.zipped, *intake.first_shape))
        _require(-1 <= intake.stack < len(recording.stacks), "a model's call names no stack")
        _check_amounts((loop.before, loop.epochs, *loop.unfinished, *(each.workers for each in loop.loaders)))
        for row in loop.rows:
            _check_amounts((row.count, row.step, row.longest, row.host, row.fetch, row.restart, row.ticks))
            _require(
                0 < row.measured <= row.count and abs(row.lag) < _LONGEST, "a row of steps is impossible"
            )
            _check_samples(row.samples, places)
        for window in loop.windows:
            _require(0 <= window.lead_in < len(window.steps), "a window has no steps")
            _check_amounts((window.first_step, window.page_faults, window.system_time))
            for spans in (window.steps, window.fetches, window.markers):
                _check_spans(spans)
            _check_lines(window.lines, recording.stacks)
            _check_amounts((*window.line_events, *window.line_events.values()))
            _require(max(window.line_events, default=-1) < len(recording.stacks), "a count names no stack")


def check_worker(worker: WorkerRecord) -> None:
    _check_amounts((worker.batches, worker.busy, worker.ticks))
    _check_places(worker.places, worker.stacks, worker.functions)
    _check_samples(worker.samples, worker.places)
    _check_spans(worker.spans)
    _check_lines(worker.lines, worker.stacks)


def check_facts(facts: WindowFacts) -> None:
    for action in facts.actions:
        _check_indexes((*(tensor for _, tensor in action.given), *action.written), facts.tensors)
        _check_indexes(action.made, facts.blocks)
    _check_indexes((tensor.block for tensor in facts.tensors), facts.blocks)
    _check_indexes((tensor.weight for tensor in facts.tensors), facts.weights, least=-1)
    for weight in facts.weights:
        _check_indexes((weight.block, weight.gradient), facts.blocks, least=-1)
        _check_indexes(weight.optimizers, facts.optimizers)
    if memory := facts.memory:
        _check_indexes((*(change.block for change in memory.changes), *memory.newer), facts.blocks, least=-1)
        _check_indexes((change.action for change in memory.changes), facts.actions, least=-1)
    given = facts.values.given
    shapes = (each.shape for table in (facts.tensors, facts.weights, given) for each in table)
    _require(all(len(shape) <= _MOST_AXES for shape in shapes), "a tensor has too many axes")
    _check_indexes((value.tensor for value in given), facts.tensors, least=-1)
    _check_indexes((tiny.block for tiny in facts.values.tiny), facts.blocks)
    _check_indexes((mask.tensor for mask in facts.values.masks), facts.tensors)
    _require(all(-1 <= value.previous < at for at, value in enumerate(given)), "values are out of order")


def _check_indexes(indexes: Iterable[int], table: Sequence[object], least: int = 0) -> None:
    _require(all(least <= index < len(table) for index in indexes), "an index names nothing")


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise Damaged(fault)


def _check_amounts(amounts: Iterable[int]) -> None:
    _require(all(0 <= amount < _LONGEST for amount in amounts), "a time or a count is out of range")


def _check_places(
    places: Sequence[Place], stacks: Sequence[Stack], functions: Sequence[LibraryFunction]
) -> None:
    _require(all(0 <= place.stack < len(stacks) for place in places), "a place names no stack")
    _require(all(-1 <= place.function < len(functions) for place in places), "a place names no function")
    depths = {-1: 0}
    for number, function in enumerate(functions):
        _require(depths.get(function.caller, LONGEST_CHAIN) < LONGEST_CHAIN, "a function has no caller")
        depths[number] = depths[function.caller] + 1


def _check_samples(samples: Samples, places: Sequence[Place]) -> None:
    _require(all(0 <= place < len(places) for place in samples), "a sample names no place")
    _check_amounts(samples.values())


def _check_spans(spans: Sequence[Span | LineSpan]) -> None:
    moments = [moment for span in spans for moment in (span.start, span.end)]
    _check_amounts(moments)
    _require(all(a <= b for a, b in pairwise(moments)), "times are out of order")


def _check_lines(lines: Sequence[LineSpan], stacks: Sequence[Stack]) -> None:
    _check_spans(lines)
    _check_amounts(line.overhead for line in lines)
    _require(all(0 <= line.stack < len(stacks) for line in lines), "a line names no stack")
