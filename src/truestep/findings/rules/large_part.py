"""The net under the other rules: what takes a quarter of the step is named, though no cure is known."""

import re
from collections.abc import Iterator, Sequence

from truestep.analysis.arithmetic.peaks import rate_of
from truestep.analysis.ledger import Charge
from truestep.analysis.profile import LoopProfile
from truestep.analysis.replay.replay import Change
from truestep.analysis.stacks import short_module
from truestep.analysis.sums import grouped, largest, ranked, summed
from truestep.analysis.views.large_parts import (
    LargePart,
    TimeHolder,
    finest,
    operator_of,
    total_of,
)
from truestep.analysis.views.parts import Part
from truestep.analysis.views.portions import Portion
from truestep.analysis.views.purposes import errands_of
from truestep.findings import places
from truestep.findings.fixes.cheaper import QUICKER
from truestep.findings.model import Explained, Finding, Fix
from truestep.findings.phrases import cost
from truestep.findings.rules.hot_line import least_ms
from truestep.text import listed, percent
from truestep.trace.saved.functions import is_forward
from truestep.trace.timeline import CLIPPING, FETCHING, LOSS, OPTIMIZER, TRAINER

_LARGE = 0.25  # of the step: no more than a few things can be so large
_LEAST_LOOP = 0.1  # of all loops' time: a part of a shorter loop is not worth the reader's
_MOST = 2  # for a loop, since the tables show the rest
_NAMED, _MOST_NAMED = 0.15, 3  # what a part does is told by the few things that each have this much of it
_TOUCHED = 0.95  # a finding whose change leaves less of a cost than this accounts for it
_TOLD_BY_OPERATORS = re.compile(r"torch\.(?!optim\.|distributions\.)")
_ACTIVITIES = {
    OPTIMIZER: "The optimizer",
    CLIPPING: "Gradient clipping",
    LOSS: "The loss",
    FETCHING: "Fetching",
}


def large_part(loop: LoopProfile, explained: Explained) -> Iterator[Finding]:
    if not loop.windows or loop.ledger.incomplete or loop.weight < _LEAST_LOOP:
        return
    left = _unexplained(loop, explained)
    least = max(_LARGE * loop.step_ms, least_ms(loop))
    parts = sorted(finest(loop, left, least), key=lambda part: (part.is_rest, -total_of(part.portions)))
    found = (_finding(loop, part, least) for part in parts)
    by_line = grouped((each.frame or each, each) for each in found)
    yield from [own[0] for own in by_line.values()][:_MOST]


def _unexplained(loop: LoopProfile, explained: Explained) -> list[Portion]:
    changes = [each.change for each in explained.findings if each.change]
    charges = {
        charge
        for charge in loop.ledger.charges.keys() - loop.portions.unwatched
        if charge.share not in ("communication", "unknown")
        # The profiler slows the host, and a trace does not say by how much.
        and (loop.whole_run or charge.basis != "host")
        and loop.stacks.frame(charge.site.stack) not in explained
        and all(change.factor(charge) >= _TOUCHED for change in changes)
    }
    # A fetch is mended as a whole.
    is_open = loop.flow and all(each in charges for each in loop.ledger.charges if each.share == "input")
    return [
        each
        for each in loop.portions.all
        if each.charge in charges and (is_open or each.charge.share != "input")
    ]


def _finding(loop: LoopProfile, part: LargePart, least: float) -> Finding:
    holding, portions, is_rest, has_products = part
    whole, stacks = total_of(portions), summed((each.charge.site.stack, each.ms) for each in portions)
    frame = holding.frames[-1] if holding.frames else places.busiest(loop, stacks.items())
    function = _function(loop, portions, least) if holding.kind in ("line", "activity") else None
    ms = min(function.true_ms, whole) if function else whole
    if function:
        why = f"`{function.name}` takes {cost(loop, ms)}."
    else:
        time = f"{'a further ' * is_rest}{cost(loop, ms)}"
        why = f"{_subject(holding)} {time}{_doing(loop, holding, portions)}"
        why += " That leaves out its products that run efficiently." * has_products
    covers = loop.stacks.lines(stacks)
    if (
        holding.name == FETCHING
        and (loop.role == "train" or loop.weight * ms >= least)
        and not (loop.fetching and loop.fetching.is_ours)
    ):

        def factor(charge: Charge) -> float:
            return 1 - ms / whole if charge.share == "input" and charge.site.stack in stacks else 1.0

        why += " The loop waits for that to get its batches." * bool(function)
        return Finding("large-part", frame, why, Fix(QUICKER), Change(factor), at_most=True, covers=covers)
    errand = errands_of(loop).get(largest(stacks))
    if errand and errand.purpose == "needed":
        why += " The model's next input or its loss depends on it."
    place = places.costliest(loop, largest(summed((each.charge.site.op, each.ms) for each in portions)))
    return Finding("large-part", frame, why, Fix(""), kind="explanation", covers=covers, place=place)


def _function(loop: LoopProfile, portions: Sequence[Portion], least: float) -> Part | None:
    """The deepest library function that is large by itself. Modules and operators tell those of a model."""
    sites = {each.charge.site for each in portions}
    ahead = [
        top for site in loop.sites if not sites.isdisjoint(site.members) for top in loop.functions.tree(site)
    ]
    found = None
    while large := [each for each in ahead if each.true_ms >= least and not is_forward(each.name)]:
        found = max(large, key=lambda each: each.true_ms)
        ahead = found.children
    is_own = found and not found.backward_ms and found.true_ms <= total_of(portions) / _TOUCHED
    return found if found and is_own and not _TOLD_BY_OPERATORS.match(found.name) else None


def _subject(holding: TimeHolder) -> str:
    """With its verb."""
    match holding.kind:
        case "operator":
            return f"`{holding.name.removeprefix('aten::')}` takes"
        case "type":
            return f"The `{holding.name}` modules take"
        case "module" | "block":
            several = "*" in holding.name
            return f"The module{'s' * several} `{short_module(holding.name)}` take{'s' * (not several)}"
        case "library":
            return f"Calls of `{holding.name}` take"
        case "call":
            return "This line, with what it calls, takes"
    if holding.name in _ACTIVITIES:
        return f"{_ACTIVITIES[holding.name]} takes"
    if holding.name == TRAINER:
        return "The library's own code takes"
    return f"The trainer, with {holding.name}, takes" if holding.name else "This line takes"


def _python(loop: LoopProfile, holding: TimeHolder) -> str:
    """Time outside operators. Samples do not see into a function in C, but a line may call nothing else."""
    calls = loop.source.at(holding.frames[-1]).library_calls if holding.kind == "line" else []
    is_foreign = len(calls) == 1 and "." in calls[0] and not calls[0].startswith("torch.")
    return f"`{calls[0]}`" if is_foreign and not holding.name else "Python"


def _doing(loop: LoopProfile, holding: TimeHolder, portions: Sequence[Portion]) -> str:
    """The rest of the sentence, and of products that they are slow."""
    whole, text = total_of(portions), ""
    if any(each.charge.backward for each in portions):
        text = ", backward included"
    if holding.kind != "operator":
        times = ranked(summed((operator_of(each).removeprefix("aten::"), each.ms) for each in portions))
        main = [name for at, name in enumerate(times) if not at or times[name] > _NAMED * whole][:_MOST_NAMED]
        most = "mostly" if sum(map(times.__getitem__, main)) > whole / 2 else "above all"
        python = _python(loop, holding)
        return f"{text}, {most} in {listed(f'`{name}`' if name else python for name in main)}."
    top = loop.operators.among(portions)[0]
    if module := loop.stacks.module_with_most(summed((each.stack, each.ms) for each in portions)):
        text += f", in `{short_module(module)}`"
    if top.shapes and top.shapes[0]:
        text += f", given a tensor of {'x'.join(map(str, top.shapes[0]))}"
    share = rate_of(top.arithmetic, top.true_ms, loop.peak).of_peak if top.arithmetic.complete else None
    return f"{text}." + (f" It reaches {percent(share)} of the device's peak rate." if share else "")
