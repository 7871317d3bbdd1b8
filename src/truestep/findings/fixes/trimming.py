"""Less padding: to the longest row of each batch, and batches of rows that are alike in length."""

import ast

from truestep.analysis.code.padding import Pad
from truestep.analysis.code.temporaries import readers
from truestep.analysis.flow.padded import Padded, is_mask
from truestep.analysis.profile import LoopProfile
from truestep.findings.fixes.editing import at_top, fix, sketch
from truestep.findings.fixes.rewriting import Rewrite
from truestep.findings.model import Fix
from truestep.source import SourceLine, calls_in, last_name

_MASKED = " The padding is masked, so the results stay."
_UNMASKED = " The padding was not seen to be masked everywhere, so results may change."
_GROUPED = """\
new__order = sorted(range(len(dataset)), key=lambda at: lengths[at])
new__batches = [new__order[at : at + batch_size] for at in range(0, len(new__order), batch_size)]
loader = DataLoader(dataset, batch_sampler=new__batches, collate_fn=pad_to_longest)"""

_TRIMMED = """

def new__trimmed(**inputs):
    # Without the last positions, where every row of the batch is padding.
    if inputs.get("attention_mask") is not None and inputs["attention_mask"].any():
        longest = int(inputs["attention_mask"].any(0).nonzero().max()) + 1
        for name in {names}:
            if inputs.get(name) is not None:
                inputs[name] = inputs[name][:, :longest].contiguous()
    return inputs

"""
_BY_POSITION = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
# The names of Hugging Face's models end by saying what they give.
_FOR_EACH_ROW = "ForSequenceClassification"
_FOR_EACH_POSITION = ("ForCausalLM", "LMHeadModel", "ForMaskedLM", "ForTokenClassification")


def to_longest(loop: LoopProfile, padded: Padded, pad: Pad | None, is_masked: bool, sure: bool) -> Fix:
    """`pad` is given if it pads a whole batch. `sure` says that no code of the user's meets the length."""
    advice = "Pad each batch only to its own longest row." + (_MASKED if is_masked else _UNMASKED)
    if pad and pad.option:
        changed = Rewrite(loop.source.at(pad.frame)).replace(pad.option, '"longest"')
        return fix(advice, changed.insert(), sure=sure)
    ends, ahead = padded.ends, ":, " * padded.ends.axis
    has_ids = "int" in padded.value.dtype and not is_mask(padded.value) and ends.filler is not None
    lengths = f"(batch != {ends.filler:.0f}).sum({ends.axis})" if has_ids else "lengths"
    cut = "-new__longest:" if ends.left else ":new__longest"
    return sketch(
        advice,
        f"new__longest = int({lengths}.max())  # on the CPU, as in `collate_fn`",
        f"batch = batch[{ahead}{cut}]  # and likewise its masks and labels",
    )


def trimmed_at_call(line: SourceLine, model: str) -> Fix | None:
    """For a line that calls a model of transformers. Nothing may meet the length of what that gives."""
    calls = [e for e in calls_in(line.statement) if {None, "attention_mask"} & {k.arg for k in e.keywords}]
    if len(calls) != 1 or (call := calls[0]).args[1:] or any(isinstance(e, ast.Starred) for e in call.args):
        return None
    by_position = model.endswith(_FOR_EACH_POSITION)
    if not (_gives_only_loss(line, call) if by_position else model.endswith(_FOR_EACH_ROW)):
        return None
    rewrite, names = Rewrite(line), _BY_POSITION + ("labels",) * by_position
    given = [*(f"input_ids={rewrite.text(each)}" for each in call.args), *map(rewrite.text, call.keywords)]
    rewrite.replace(call, f"{rewrite.text(call.func)}(**new__trimmed({', '.join(given)}))")
    return fix("", at_top(line, _TRIMMED.format(names=str(names).replace("'", '"'))), rewrite.insert())


def _gives_only_loss(line: SourceLine, call: ast.Call) -> bool:
    match line.file.parents[call]:
        case ast.Assign([ast.Name() as target]):
            uses = readers(line.file, target)
        case _:
            uses = [call]
    return all(last_name(line.file.parents[each]) == "loss" for each in uses)


def by_length(trains: bool) -> Fix:
    advice = "Make batches of rows that are alike in length, and pad each to its own longest row. "
    if trains:
        advice += "That changes the batches, so shuffle their order in each epoch, and check the loss."
    else:
        advice += "The results then come in another order."
    return sketch(advice, _GROUPED)
