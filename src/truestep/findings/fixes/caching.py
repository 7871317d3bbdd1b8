"""Keeping what a model has worked out for the earlier positions of a sequence, or in an earlier epoch."""

from truestep.analysis.profile import LoopProfile
from truestep.findings.fixes.editing import fix, or_trial, sketch
from truestep.findings.fixes.rewriting import Rewrite, with_arguments
from truestep.findings.model import Fix
from truestep.source import SourceLine, called, calls_in, last_name, walk
from truestep.trace.saved.facts import GENERATES
from truestep.trace.timeline import Frame

_KEYS = "Keep each layer's keys and values from call to call, and give the model only the new positions."
_STATE = "Keep the recurrent state from call to call, and give the model only the new positions."
_AHEAD = " Its earlier positions are not seen to be masked from later ones, so that may change its results."


def cached_prefix(loop: LoopProfile, frame: Frame | None, recurrent: bool, looks_ahead: bool) -> Fix:
    line, advice = loop.source.at(frame), (_STATE if recurrent else _KEYS) + _AHEAD * looks_ahead
    if any(name.startswith(GENERATES) for name in loop.record.intake.callers):
        advice = "Let `generate` keep each layer's keys and values."
        return _with_cache(loop, advice) or sketch(advice, "model.generate(..., use_cache=True)")
    if recurrent:
        return sketch(advice, "output, state = rnn(newest, state)")
    if any(function.name.startswith("transformers.") for function in loop.library_functions):
        code = "out = model(newest, past_key_values=cache, use_cache=True)\ncache = out.past_key_values"
        return or_trial(sketch(advice, code), _switched_on(line))
    return sketch(
        advice,
        "k, v = torch.cat([kept_k, k], dim=-2), torch.cat([kept_v, v], dim=-2)  # in each attention layer",
        at=line,
    )


def _switched_on(line: SourceLine) -> Fix | None:
    """For a loop that would hand the cache on, if the model gave one."""
    keywords = [each for call in calls_in(line.statement) for each in call.keywords]
    switch = next((each.value for each in keywords if each.arg == "use_cache"), None)
    if not switch or all(last_name(each) != "past_key_values" for each in walk(line.scope)):
        return None
    return fix("", Rewrite(line).replace(switch, "True").insert())


def _with_cache(loop: LoopProfile, advice: str) -> Fix | None:
    """On the user's innermost line, since a wrapper may have the same name and no such option."""
    stacks = (each.site.stack for each in loop.flow.measured if each.reads_weights) if loop.flow else ()
    lines = {loop.source.at(loop.stacks.frame(stack)) for stack in set(stacks)}
    calls = {call: line for line in lines for call in calls_in(line.statement) if called(call) == "generate"}
    if len(calls) != 1:
        return None
    ((call, line),) = calls.items()
    rewrite, given = Rewrite(line), {each.arg: each.value for each in call.keywords}
    if None in given and "use_cache" not in given:  # it may be among what is unpacked
        rewrite.replace(given[None], f'{{**{rewrite.operand(given[None])}, "use_cache": True}}')
    else:
        rewrite.replace(call, with_arguments(rewrite.text(call), {"use_cache": "True"}))
    return fix(advice, rewrite.insert())


def cached_features(size: str, is_fetched: bool) -> Fix:
    advice = f"Work their results out once for all samples, which takes {size}, and train on those."
    in_order = "x, _ in DataLoader(dataset, batch_size)" if is_fetched else "x in inputs.split(batch_size)"
    use = "dataset = TensorDataset(features, labels)" if is_fetched else "x = features[rows]  # in each step"
    once = f"with torch.no_grad():\n    features = torch.cat([frozen.eval()(x) for {in_order}])"
    return sketch(advice, f"{once}\n{use}")
