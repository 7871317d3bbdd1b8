"""A convolution with so large a kernel that an FFT gives the same result sooner."""

from collections.abc import Iterator
from math import log2, prod

from truestep.analysis.profile import LoopProfile
from truestep.analysis.replay.replay import Change
from truestep.analysis.views.convolutions import CONVOLUTIONS, Convolution, convolution_of
from truestep.analysis.views.operations import Operation, Operations, on_work, work_by_site
from truestep.findings import places
from truestep.findings.fixes.fft import fft_length, fft_source, pad_argument, through_fft
from truestep.findings.model import Explained, Finding
from truestep.findings.phrases import cost, sentence, site_phrase
from truestep.text import listed

# Work is counted in passes over one element. A tuned direct convolution does this many products in one.
_PRODUCTS_A_PASS = 4
# Summing one complex product over the channels takes this many. A transform takes log2(size) a point.
_MIXING = 16
# Most of a transform's passes find their data in the cache, and take this part of a pass over memory.
_CACHED = 0.75
# The backward pass transforms the gradient, and then one or both of its results.
_BACKWARD = 1.4
_OPERATORS = 12  # that the FFT's code calls, each with its overhead
_MOST_LEFT = 0.7  # of the direct time: the estimate is too rough to promise a smaller gain
_MOST_NAMED = 3  # lines, to fit in a sentence


def large_kernel_conv(loop: LoopProfile, _: Explained) -> Iterator[Finding]:
    if operations := loop.operations:
        found = {
            each: convolution
            for each in operations.named(CONVOLUTIONS)
            if (convolution := convolution_of(each)) and convolution.has_large_kernel and each.time
        }
        guesses = {each: _fft_time(each, convolution, operations) for each, convolution in found.items()}
        after = {each: time for each, time in guesses.items() if time < _MOST_LEFT * each.time}
        if after:
            yield _finding(loop, operations, {each: found[each] for each in after}, after)


def _fft_time(operation: Operation, convolution: Convolution, operations: Operations) -> float:
    """The FFT's work, at the pace that this run shows."""
    pace = _PRODUCTS_A_PASS * operation.time / convolution.products
    if operations.element_ns:
        # A GPU multiplies far faster than it reads, and reading is what limits its FFTs.
        reading = _CACHED * operations.element_ns
        pace = reading if operations.on_device else min(pace, reading)
    size = prod(map(fft_length, convolution.padded))  # at most
    outputs, inputs = convolution.weight[:2]
    planes = convolution.batch * (convolution.channels + outputs) + outputs * inputs
    mixed = convolution.batch * outputs * inputs / 2 * (_MIXING if inputs > 1 else 2)
    return pace * size * (planes * log2(size) + mixed) + _OPERATORS * operations.floor


def _finding(
    loop: LoopProfile,
    operations: Operations,
    found: dict[Operation, Convolution],
    after: dict[Operation, float],
) -> Finding:
    costs = work_by_site(loop.ledger, (each.site for each in found))
    factors = operations.factors(after)
    for site in costs:
        # Other convolutions on the same line keep their part of its backward pass.
        own = (each for each in operations.all if each.site == site and not each.backward)
        times = {each: sum(node.time for node in operations.backward_of(each)) for each in own}
        if whole := sum(times.values()):
            left = sum(min(time, _BACKWARD * after.get(each, time)) for each, time in times.items())
            factors[site, True] = left / whole

    first = next(iter(costs))
    frame = loop.stacks.frame(first.stack)
    main = found[max((each for each in found if each.site == first), key=lambda each: each.time)]
    named = listed(dict.fromkeys(site_phrase(loop, site, frame) for site in list(costs)[:_MOST_NAMED]))
    trained = any(backward for _, backward in factors)
    why = (
        f"{sentence(named)} {'take' if len(costs) > 1 else 'takes'} {cost(loop, sum(costs.values()))}"
        f"{', backward included' * trained}. A kernel of {_sides(main.kernel)} over {_sides(main.size)} "
        f"needs {prod(main.kernel):,} products for each output; an FFT's cost does not grow with them."
    )
    # The function is written for one kind of convolution.
    alike = {each.site: c for each, c in found.items() if fft_source(c) == fft_source(main)}
    sites = [site for site in costs if site in alike][:_MOST_NAMED]
    lines = {loop.stacks.frame(site.stack): alike[site] for site in sites}
    kinds = {(loop.stacks.frame(each.site.stack), _kind(each)) for each in operations.named(CONVOLUTIONS)}
    alone = sum(line in lines for line, _ in kinds) == len(lines)
    fix = through_fft(loop, main, {loop.source.at(line): each for line, each in lines.items()}, alone)
    change = Change(on_work(factors)) if operations.element_ns or not operations.on_device else None
    covers = loop.stacks.lines(site.stack for site in costs)
    return Finding(
        "large-kernel-conv", frame, why, fix, change, covers=covers, place=places.running(loop, found)
    )


def _kind(operation: Operation) -> tuple[str, str] | None:
    convolution = convolution_of(operation)
    return (
        (fft_source(convolution), pad_argument(convolution))
        if convolution and convolution.has_large_kernel
        else None
    )


def _sides(size: tuple[int, ...]) -> str:
    return "x".join(map(str, size))
