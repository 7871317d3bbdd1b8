"""The post-mortem of a script that died for lack of memory."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from truestep.analysis.code.graph_use import forward_passes, needs_no_graph, trains_by_turns
from truestep.analysis.memory.needs import held_in, need_of, repeats_layers
from truestep.analysis.memory.remedies import Remedies, Remedy
from truestep.analysis.profile import LoopProfile, RunProfile
from truestep.analysis.sums import ranked
from truestep.analysis.views.progress import loader_size
from truestep.findings.fixes.fitting import Fitting
from truestep.findings.memory import OUT_OF_MEMORY, Leak, PostMortem
from truestep.findings.model import NO_LOOP, Finding, Fix
from truestep.text import listed, size
from truestep.trace.saved.memory import Shortage

_NAMED = 0.02  # of what was in use: a smaller part is left out
_MOST_OTHERS = 4  # further changes: more would bury the first
_WHOLE_STEPS = 3  # the last of them failed, and the first had no optimizer's state beside it
_SAME_RESULTS = {"release", "no-grad", "fused-optimizer", "checkpointing", "move-to-host", "fragmentation"}
_PHASES = {
    "forward": "In the forward pass",
    "backward": "In the backward pass",
    "optimizer": "In the optimizer's step",
    "elsewhere": "Outside the model",
}
_PARTS = {"optimizer": "the optimizer's state", "other": "other tensors"}


def out_of_memory(run: RunProfile, found: Sequence[Finding]) -> Iterator[Finding]:
    outcome = run.recording and run.recording.outcome
    if not (outcome and (shortage := outcome.shortage)):
        return
    index = _loop_of(run.loops, shortage)
    loop, source = run.loops[index] if index != NO_LOOP else None, run.source
    has_run = bool(loop and loop.timing.all_steps >= _WHOLE_STEPS)
    lines = [source.at(each) for each in shortage.frames[: shortage.callers] if shortage.phase == "forward"]
    evaluation = needs_no_graph(source, lines, shortage.evaluating)
    # A loop that gathers results for one backward pass also looks like an evaluation.
    has_evaluated = loop and has_run and loop.role == "eval" and (shortage.evaluating or not lines)
    has_its_turn = shortage.evaluating and trains_by_turns(source, lines)
    evaluates = evaluation or has_evaluated or has_its_turn or not shortage.has_graph
    trains = shortage.phase in ("backward", "optimizer") or (shortage.phase == "forward" and not evaluates)
    passes = forward_passes(source, lines) if trains else 1
    leaks = [(each, each.memory) for each in found if isinstance(each.memory, Leak)]
    own = ((each, leak.growth.size) for each, leak in leaks if leak.device == shortage.device)
    leak, kept = max(own, key=lambda pair: pair[1], default=(None, 0.0))
    if not (leak or evaluation or passes is None):  # it has come too soon for growth to be traced
        kept = trains * sum(each.in_graphs for each in shortage.holdings) or _piled_up(loop)
    need = need_of(shortage, trains, passes)
    is_guess = passes is None or repeats_layers(shortage)
    remedies = Remedies(shortage, need, trains, _batch(loop, shortage), kept, has_run, is_guess)
    fitting, offered = Fitting(source, remedies, evaluation, leak), remedies.ranked()[: 1 + _MOST_OTHERS]
    worded = [(each, fitting.words(each)) for each in offered]
    advice = _advice(remedies, worded)
    first = offered[0] if offered and offered[0].fits else None
    yield Finding(
        OUT_OF_MEMORY,
        shortage.frames[-1] if shortage.frames else None,
        _why(remedies),
        fitting.fix(advice, first) if first else Fix(advice),
        changes_results=bool(offered) and not _SAME_RESULTS.issuperset(offered[0].ids),
        loop=index,
        memory=PostMortem(shortage, held_in(shortage), need.total, worded, is_guess),
    )


def _loop_of(loops: Sequence[LoopProfile], shortage: Shortage) -> int:
    """Of those whose statements hold its lines, the one that ran last."""

    def holds(loop: LoopProfile) -> bool:
        head, last = loop.frame, loop.record.last_line or 0
        return any(
            head and each.file == head.file and head.line <= each.line <= last for each in shortage.frames
        )

    around = [at for at, loop in enumerate(loops) if holds(loop)]
    return max(around, key=lambda at: loops[at].record.ended, default=NO_LOOP)


def _batch(loop: LoopProfile | None, shortage: Shortage) -> int:
    """A loader's size comes first, as the model may see several views of each sample. 0 if unknown."""
    is_own = loop and (shortage.has_graph or not shortage.module or loop.kind != "train")
    size = (loader_size(loop) if loop and is_own else None) or 0
    return size if size > 1 else shortage.batch or size  # an item may itself be a batch


def _piled_up(loop: LoopProfile | None) -> int:
    """On a GPU, if each of a few steps has ended with more in use. The first may have lacked some state."""
    readings = loop.record.memory.readings[1:] if loop and loop.record.memory else []
    rises = [new.allocated - old.allocated for old, new in pairwise(readings) if new.step > old.step]
    return sum(rises) if rises[1:] and min(rises) > 0 else 0


def _why(remedies: Remedies) -> str:
    shortage = remedies.shortage
    place = _PHASES[shortage.phase] + (f", in `{shortage.module}`" if shortage.module else "")
    asked = f"it asked for {size(shortage.wanted)}" if shortage.wanted else "it ran out of memory"
    least = _NAMED * shortage.allocated
    parts = [
        f"{_PARTS.get(name, name)} {size(held)}"
        for name, held in ranked(held_in(shortage)).items()
        if held > least
    ]
    room = f" of {size(shortage.capacity)}" if shortage.capacity > shortage.allocated else ""
    held = f"Tensors held {size(shortage.allocated)}{room}" + (f": {listed(parts)}." if parts else ".")
    sentences = [f"{place}, {asked}.", held]
    if named := [
        f"`{each.name}` ({size(each.bytes)})" for each in shortage.holdings[:3] if each.bytes > least
    ]:
        sentences.append(f"The others include {listed(named)}.")
    if (unused := shortage.reserved - shortage.allocated) > max(shortage.wanted, least):
        sentences.append(f"Another {size(unused)} was reserved, in pieces that were each too small.")
    if shortage.foreign > shortage.capacity / 4:
        sentences.append(f"Other programs, CUDA itself or a limit took {size(shortage.foreign)} of the GPU.")
    if remedies.is_guess:
        sentences.append("How far the step had come is not known, so what a change frees is a guess.")
    elif shortage.phase != "elsewhere":
        sentences.append(
            f"The whole step would need up to about {size(remedies.need.total)}, by an estimate."
        )
    return " ".join(sentences)


def _advice(remedies: Remedies, worded: Sequence[tuple[Remedy, str]]) -> str:
    def told(own: Sequence[tuple[Remedy, str]]) -> str:
        return "; ".join(f"{words} (frees {size(each.frees)})" for each, words in own)

    enough, short = ([pair for pair in worded if pair[0].fits == fits] for fits in (True, False))
    sentences = []
    if enough:
        (first, words), should = enough[0], "may" if remedies.is_guess else "should"
        sentences.append(
            f"{words[0].upper()}{words[1:]}. That frees {size(first.frees)}, and {should} make it fit."
        )
        sentences += [f"Or: {told(enough[1:])}."] * bool(enough[1:])
    elif remedies.shortage.phase == "elsewhere":
        sentences.append(
            "Have this line make less at once, or in a narrower type, or let go of something before it."
        )
    else:
        sentences.append(
            "No change that is known would make it fit. It needs a smaller model or input, or more memory."
        )
    return " ".join(sentences + [f"Perhaps too little alone: {told(short)}."] * bool(short))
