"""A convolution with so large a kernel that an FFT gives the same result sooner."""

import ast
from collections.abc import Iterator
from math import log2, prod

from truestep.findings.detail.convolutions import CONVOLUTIONS, Convolution, convolution_of
from truestep.findings.detail.fft_code import fft_length, fft_source, pad_argument
from truestep.findings.detail.operations import Operation, Operations, on_work, operations_of, work_by_site
from truestep.findings.detail.phrases import cost, listed, sentence, site_name, sketch, with_code
from truestep.findings.detail.statements import argument, called, calls_in, rewritten, statement_at
from truestep.findings.evidence import Evidence
from truestep.findings.proposal import Cut, Proposal

# Libraries have tuned code for kernels with fewer weights than this at each output position.
_LEAST_TAPS = 100
# Work is counted in passes over one element. A tuned direct convolution does this many products in one.
_PRODUCTS_A_PASS = 4
# Summing one complex product over the channels takes this many. A transform takes log2(size) a point.
_MIXING = 16
# Most of a transform's passes find their data in the cache, and take this part of a pass over memory.
_CACHED = 0.75
# The backward pass transforms the gradient, and then one or both of its results.
_BACKWARD = 1.4
_OPERATORS = 12
_MOST_LEFT = 0.7


def large_kernel_conv(evidence: Evidence) -> Iterator[Proposal]:
    for operations in operations_of(evidence)[:1]:
        found = {
            each: convolution
            for each in operations.named(CONVOLUTIONS)
            if (convolution := convolution_of(each)) and is_large(convolution) and each.time
        }
        guesses = {each: _fft_time(each, convolution, operations) for each, convolution in found.items()}
        after = {each: time for each, time in guesses.items() if time < _MOST_LEFT * each.time}
        if after:
            yield _proposal(evidence, operations, {each: found[each] for each in after}, after)


def is_large(convolution: Convolution) -> bool:
    plain = not convolution.transposed and set(convolution.dilation) == {1}
    return plain and prod(convolution.kernel) / prod(convolution.stride) >= _LEAST_TAPS


def _fft_time(operation: Operation, convolution: Convolution, operations: Operations) -> float:
    """The FFT's work, at the pace that this run shows."""
    pace = _PRODUCTS_A_PASS * operation.time / convolution.products
    if operations.element_ns:
        # A GPU multiplies far faster than it reads, and reading is what limits its FFTs.
        reading = _CACHED * operations.element_ns
        pace = reading if operations.on_device else min(pace, reading)
    size = prod(map(fft_length, convolution.padded))
    outputs, inputs = convolution.weight[:2]
    planes = convolution.batch * (convolution.channels + outputs) + outputs * inputs
    mixed = convolution.batch * outputs * inputs / 2 * (_MIXING if inputs > 1 else 2)
    return pace * size * (planes * log2(size) + mixed) + _OPERATORS * operations.floor


def _proposal(
    evidence: Evidence,
    operations: Operations,
    found: dict[Operation, Convolution],
    after: dict[Operation, float],
) -> Proposal:
    costs = work_by_site(evidence, (each.site for each in found))
    factors = operations.factors(after)
    for site in costs:
        # Other convolutions on the same line keep their part of its backward pass.
        own = (each for each in operations.all if each.site == site and not each.backward)
        times = {each: sum(node.time for node in operations.backward_of(each)) for each in own}
        if whole := sum(times.values()):
            left = sum(min(time, _BACKWARD * after.get(each, time)) for each, time in times.items())
            factors[site, True] = left / whole

    first = next(iter(costs))
    frame = evidence.frame(first.stack)
    main = found[max((each for each in found if each.site == first), key=lambda each: each.time)]
    names = listed(site_name(evidence, site, frame) for site in list(costs)[:3])
    trained = any(backward for _, backward in factors)
    why = (
        f"{sentence(names)} {'take' if len(costs) > 1 else 'takes'} {cost(evidence, sum(costs.values()))}"
        f"{', backward included' * trained}. A kernel of {_sides(main.kernel)} over {_sides(main.size)} "
        f"needs {prod(main.kernel):,} products for each output; an FFT's cost does not grow with them."
    )
    # The function is written for one kind of convolution.
    alike = {each: c for each, c in found.items() if fft_source(c) == fft_source(main)}
    by_site = {each.site: convolution for each, convolution in alike.items()}
    calls = [_call(evidence, site.stack, by_site[site]) for site in costs if site in by_site][:3]
    lines = [evidence.frame(site.stack) for site in costs if site in by_site][:3]
    # A line's code serves every convolution that is run there.
    kinds = [
        {_kind(each) for each in operations.named(CONVOLUTIONS) if evidence.frame(each.site.stack) == line}
        for line in lines
    ]
    exact = None not in calls and all(len(each) == 1 for each in kinds)
    pad = pad_argument(main)
    other = f"conv.forward = lambda x: fft_conv(x, conv.weight, conv.bias{pad})  # that layer"
    fix = (with_code if exact else sketch)(
        "Convolve through the FFT. The result and its gradients are the same, up to rounding.",
        fft_source(main),
        *dict.fromkeys(call or other for call in calls),
    )
    known = operations.element_ns or not operations.on_device
    cut = Cut(on_work(factors)) if known else None
    covers = frozenset(each for site in costs if (each := evidence.frame(site.stack)))
    return Proposal("large-kernel-conv", frame, why, fix, cut, covers=covers, goes_at=lines)


def _kind(operation: Operation) -> tuple[str, str] | None:
    convolution = convolution_of(operation)
    return (
        (fft_source(convolution), pad_argument(convolution))
        if convolution and is_large(convolution)
        else None
    )


def _sides(size: tuple[int, ...]) -> str:
    return "x".join(map(str, size))


def _call(evidence: Evidence, stack: int, convolution: Convolution) -> str | None:
    """The user's statement with the call replaced, where it shows which call that is."""
    pad = pad_argument(convolution)
    statement = statement_at(evidence, evidence.frame(stack))

    def function(node: ast.expr) -> str | None:
        if not isinstance(node, ast.Call) or called(node) != f"conv{len(convolution.kernel)}d":
            return None
        given = [argument(node, *where) for where in enumerate(("input", "weight", "bias"))]
        if not (given[0] and given[1]):
            return None
        return f"fft_conv({', '.join(ast.unparse(each) for each in given if each)}{pad})"

    layers = [call for call in calls_in(statement) if _is_layer(evidence, stack, call)]

    def layer(node: ast.expr) -> str | None:
        if not isinstance(node, ast.Call) or called(node) != called(layers[0]):
            return None
        name = ast.unparse(node.func)
        return f"fft_conv({ast.unparse(node.args[0])}, {name}.weight, {name}.bias{pad})"

    return rewritten(statement, function) or (
        rewritten(statement, layer) if len({called(call) for call in layers}) == 1 else None
    )


def _is_layer(evidence: Evidence, stack: int, call: ast.Call) -> bool:
    """Whether the source assigns a convolution with padding of zeros to the name that is called."""
    frame = evidence.frame(stack)
    name = ast.unparse(call.func)
    return len(call.args) == 1 and any(
        line.strip().startswith((f"{name} = nn.Conv", f"{name} = torch.nn.Conv"))
        and "padding_mode" not in line
        for line in (evidence.sources.get(frame.file, []) if frame else [])
    )
