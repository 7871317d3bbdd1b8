"""The post-mortem of a script that died for lack of memory."""

from collections.abc import Iterator, Sequence

from truestep.analysis.code.graph_use import needs_no_graph
from truestep.analysis.memory.needs import held_in, need_of, repeats_layers
from truestep.analysis.memory.remedies import Remedies, Remedy
from truestep.analysis.profile import LoopProfile, RunProfile
from truestep.analysis.sums import ranked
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
    lines = [source.at(each) for each in shortage.frames[: shortage.callers]]
    evaluation = needs_no_graph(source, lines, shortage.evaluating) if shortage.phase == "forward" else None
    evaluates = evaluation or (loop and has_run and loop.role == "eval") or not shortage.has_graph
    trains = shortage.phase in ("backward", "optimizer") or (shortage.phase == "forward" and not evaluates)
    leaks = [(each, each.memory) for each in found if isinstance(each.memory, Leak)]
    own = ((each, leak.growth.size) for each, leak in leaks if leak.device == shortage.device)
    leak, kept = max(own, key=lambda pair: pair[1], default=(None, 0.0))
    if not (leak or evaluates):  # it has come too soon for growth to show
        kept = sum(each.in_graphs for each in shortage.holdings)
    sizes = {each.batch_size for each in loop.record.loaders} if loop else set()
    batch = (sizes.pop() if len(sizes) == 1 else None) or 0
    batch = batch if batch > 1 else shortage.batch or batch  # an item may itself be a batch
    remedies = Remedies(shortage, need_of(shortage, trains), trains, batch, kept, has_run)
    fitting, offered = Fitting(source, remedies, evaluation, leak), remedies.ranked()[: 1 + _MOST_OTHERS]
    worded = [(each, fitting.words(each)) for each in offered]
    advice = _advice(remedies, worded)
    first = offered[0] if offered and offered[0].fits else None
    yield Finding(
        OUT_OF_MEMORY,
        shortage.frames[-1] if shortage.frames else None,
        _why(remedies),
        fitting.fix(advice, first) if first else Fix(advice),
        changes_results=not (first and _SAME_RESULTS.issuperset(first.ids)),
        loop=index,
        memory=PostMortem(shortage, held_in(shortage), remedies.need.total, worded),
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
        sentences.append(f"The others are in {listed(named)}.")
    if (unused := shortage.reserved - shortage.allocated) > max(shortage.wanted, least):
        sentences.append(f"Another {size(unused)} was reserved, in pieces that were each too small.")
    if shortage.foreign > shortage.capacity / 4:
        sentences.append(f"Other programs, CUDA itself or a limit took {size(shortage.foreign)} of the GPU.")
    if repeats_layers(shortage):
        sentences.append("How far the model had come is not known, so what a change frees is a guess.")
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
        (first, words), should = enough[0], "may" if repeats_layers(remedies.shortage) else "should"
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
