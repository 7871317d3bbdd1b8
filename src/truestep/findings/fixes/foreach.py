"""One call for all the tensors of a loop: a foreach operator, or work on a whole batch."""

import ast

from truestep.analysis.code.gradients import may_store_results
from truestep.analysis.code.models import exporter
from truestep.analysis.code.switches import Switch
from truestep.analysis.flow.graph import DataFlow
from truestep.analysis.flow.rounds import LikeRounds
from truestep.analysis.profile import LoopProfile
from truestep.findings.fixes.averaging import as_one_average
from truestep.findings.fixes.editing import fix, or_trial, sketch
from truestep.findings.fixes.mapping import mapped_over_rows
from truestep.findings.fixes.penalties import over_all_elements
from truestep.findings.fixes.rewriting import Rewrite, with_arguments
from truestep.findings.fixes.vectorise import CHECK, whole_loop
from truestep.findings.model import Fix
from truestep.source import SourceFile, called, calls_in

_DRAWING = {
    *("random", "rand", "randn", "randint", "randrange", "integers", "choice", "choices"),
    *("uniform", "normal", "standard_normal", "gauss", "beta", "permutation", "shuffle"),
}
_KEPT = "The lists can be kept from step to step."
_REDUCING = ("norm", "sum", "mean", "max", "min", "dot", "any", "all", "std", "var")
_NORMS = "torch.stack(torch._foreach_norm({}))"


def with_foreach(flow: DataFlow, rounds: LikeRounds) -> Fix:
    at, reads = rounds.heading, [content for each in rounds.actions for content in each.reads]
    of_gradients = any(content.source and content.source.backward for content in reads)
    if switch := rounds.inner.switch:
        return _switched(switch)
    if rounds.inner.kind == "hook":
        advice = "Remove the hooks, and give all the gradients to foreach operators after `backward()`."
        return sketch(advice, f"norms = {_NORMS.format('[each.grad for each in weights]')}", at=at)
    if not flow.differentiated.isdisjoint(rounds.actions):
        advice = (
            "Take all the tensors in one call. The optimizer's `weight_decay` does an L2 penalty for less."
        )
        code = f"squares = {_NORMS.format('weights')}.square().sum()  # order 1 for L1"
        return or_trial(sketch(advice, code, at=at), over_all_elements(at))
    reduces = any(word in each.name for each in rounds.actions for word in _REDUCING)
    if of_gradients and not (reduces and flow.updates.isdisjoint(rounds.actions)):
        advice = "Write each line as a foreach operator on lists, or use torch's optimizer with `fused=True`."
        return sketch(
            advice, "torch._foreach_add_(weights, [each.grad for each in weights], alpha=-lr)", at=at
        )
    if of_gradients:
        advice = "Take all the gradients in one call. `clip_grad_norm_` does so, and returns their norm."
        return sketch(advice, f"norms = {_NORMS.format('[each.grad for each in weights]')}", at=at)
    if not any(each.changes for each in rounds.actions) and any(c.escapes for c in reads):
        return sketch(
            f"Take all the tensors in one call. {_KEPT}", f"norms = {_NORMS.format('weights')}", at=at
        )
    advice = f"Give all the tensors to a foreach operator. {_KEPT}"
    advice += " Do so in place of this call." * (rounds.inner.kind == "library")
    return as_one_average(rounds, advice) or sketch(
        advice,
        "torch._foreach_lerp_(averages, weights, 1 - decay)  # floating-point tensors, under no_grad",
        at=at,
    )


def _switched(switch: Switch) -> Fix:
    if switch.option == "multi_avg_fn":
        return sketch(
            "Give `AveragedModel` a `multi_avg_fn` in place of `avg_fn`. It takes all the tensors at once.",
            "multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(decay)  # or get_swa_multi_avg_fn()",
            at=switch.line,
        )
    rewrite = Rewrite(switch.line)
    rewrite.replace(switch.call, with_arguments(rewrite.text(switch.call), {"foreach": "True"}))
    advice = (
        "Pass `foreach=True`, which takes all the tensors at once. It may need memory for a copy of them."
    )
    return fix(advice, rewrite.insert(), sure=switch.is_literal)


def all_at_once(loop: LoopProfile, rounds: LikeRounds) -> Fix:
    sizes = ({tuple(given.shape for given in e.arguments) for e in each} for each in rounds.alike)
    is_even = all(len(each) == 1 for each in sizes) and all(len(e) % rounds.count == 0 for e in rounds.alike)
    is_safe = is_even and not (_has_effects(loop, rounds) or exporter(loop.source))
    return or_trial(_on_whole_tensors(rounds), mapped_over_rows(rounds.heading) if is_safe else None)


def _has_effects(loop: LoopProfile, rounds: LikeRounds) -> bool:
    """Draws from a generator other than torch's, or stores. One of each would then serve all rounds."""
    lines = {
        line for stack in {each.site.stack for each in rounds.actions} for line in loop.source_lines(stack)
    }
    heading = rounds.heading
    scopes = {(line.file, line.function) for line in lines} | {(heading.file, heading.innermost)}
    return any(_may_draw(*each) for each in scopes) or any(
        may_store_results(loop, line) for line in lines if heading.innermost in line.path
    )


def _may_draw(file: SourceFile, scope: ast.AST | None) -> bool:
    """Through a module's function, or a method that tensors and torch's distributions lack."""
    return any(
        name.startswith(("random.", "numpy.random."))
        if (name := file.imported(call.func))
        else called(call) in _DRAWING
        for call in calls_in(scope)
    )


def _on_whole_tensors(rounds: LikeRounds) -> Fix:
    if (node := rounds.heading.loop) and (code := whole_loop(node)):
        return sketch(f"Replace the loop with work on whole tensors. {CHECK}", *code, at=rounds.heading)
    if any(len({c.block for e in each for c in e.reads if c.weight}) >= len(each) for each in rounds.alike):
        return Fix(
            "Join the rounds' weights into one wider layer, and give the rounds a dimension of their own."
        )
    if any(len({e.arguments[0].shape for e in each if e.arguments}) > 1 for each in rounds.alike):
        return Fix(
            "Pad the pieces to one size and mask, or join them and keep an index of where each belongs."
        )
    return Fix(
        "Give the rounds a dimension of their own, so that one call takes them all. `torch.vmap` can do that."
    )
