"""The changes that make a step fit in memory, in words and in code."""

from truestep.analysis.code.models import optimizer_calls
from truestep.analysis.memory.remedies import Remedies, Remedy, RemedyId
from truestep.findings.fixes.editing import Insert, fix, sketch
from truestep.findings.fixes.keywords import with_options
from truestep.findings.fixes.no_grad import without_gradients
from truestep.findings.model import Finding, Fix
from truestep.source import Source, SourceLine
from truestep.text import listed

_FIXED: dict[RemedyId, str] = {
    "no-grad": "turn gradients off with `torch.no_grad()`, as no backward pass follows",
    "fused-optimizer": "make the optimizer with `fused=True`",
    "mixed-precision": "run the forward pass under `torch.autocast`",
    "smaller-optimizer": "use an optimizer with little state, such as Adafactor or plain SGD",
    "half-weights": "put the model and its inputs in `torch.bfloat16`",
    "fragmentation": "set `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True`",
}


class Fitting:
    def __init__(
        self, source: Source, remedies: Remedies, evaluation: SourceLine | None, leak: Finding | None
    ) -> None:
        self._source, self._remedies, self._evaluation, self._leak = source, remedies, evaluation, leak

    def words(self, remedy: Remedy) -> str:
        """A clause."""
        return ", and ".join(self._words(each, remedy) for each in remedy.ids)

    def _words(self, name: RemedyId, remedy: Remedy) -> str:
        remedies, shortage = self._remedies, self._remedies.shortage
        if name == "smaller-batch":
            size = (
                f"of {remedy.batch}, not {remedies.batch}"
                if remedy.batch
                else f"{remedy.parts} times smaller"
            )
            return (
                f"use batches {size}"
                + f", accumulating gradients over {remedy.parts} of them" * remedies.trains
            )
        if name == "no-grad" and not self._evaluation:  # the same lines may also train
            return "turn gradients off whenever it only evaluates, with `torch.set_grad_enabled`"
        if name == "checkpointing":
            blocks = list(dict.fromkeys(each.block for each in shortage.layers if each.block))
            return f"checkpoint each `{shortage.block_type}` (`{blocks[0]}` to `{blocks[-1]}`)"
        if name == "move-to-host" and remedies.movable:
            return f"keep `{remedies.movable.name}` on the host, or delete it if it is done with"
        if name == "release" and self._leak:
            return f"stop keeping what piles up at {self._leak.where}"
        if name == "release":
            if holders := listed(f"`{each.name}`" for each in shortage.holdings if each.in_graphs):
                return f"let go of the earlier graphs in {holders}, by `.detach()` or `del`"
            large = (f", as in `{each.name}`" for each in shortage.holdings if each.bytes >= remedies.kept)
            return f"stop keeping what each step has added{next(large, '')}"
        return _FIXED[name]

    def fix(self, advice: str, remedy: Remedy) -> Fix:
        """With edits only where they are all of the remedy."""
        if remedy.ids == ["release"] and self._leak:
            return Fix(advice, self._leak.fix.edits)
        pieces = [self._code(each, remedy) for each in remedy.ids]
        inserts = [each for own in pieces for each in own if isinstance(each, Insert)]
        if all(own and all(isinstance(each, Insert) for each in own) for own in pieces):
            return fix(advice, *inserts)
        at = self._source.at(next(reversed(self._remedies.shortage.frames), None))
        return (
            sketch(advice, *(each for own in pieces for each in own), at=at) if any(pieces) else Fix(advice)
        )

    def _code(self, name: RemedyId, remedy: Remedy) -> list[Insert | str]:
        if name == "no-grad" and self._evaluation:
            return [*without_gradients([self._evaluation])]
        if name == "fused-optimizer":
            return self._fused()
        if name == "smaller-batch" and self._remedies.trains:
            parts = remedy.parts
            return [
                "for number, batch in enumerate(loader, 1):  # of the smaller batches\n"
                f"    (loss_of(batch) / {parts}).backward()\n"
                f"    if number % {parts} == 0:\n"
                "        optimizer.step()\n"
                "        optimizer.zero_grad()"
            ]
        if name == "checkpointing":
            return [
                "x = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)  # for x = block(x)"
            ]
        return []

    def _fused(self) -> list[Insert | str]:
        inserts: list[Insert | str] = []
        for update in self._remedies.shortage.updates:
            line = self._source.at(update.made)
            if len(calls := optimizer_calls(line, update.type)) != 1:
                return []
            inserts.append(with_options(line, calls[0], {"foreach": None, "fused": "True"}))
        return inserts
