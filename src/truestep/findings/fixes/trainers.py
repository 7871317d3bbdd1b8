"""Setting the options of Hugging Face's Trainer and of Lightning's."""

import ast
from collections.abc import Mapping

from truestep.analysis.code.trainer_calls import (
    TrainerCall,
    arguments_given,
    arguments_parser,
    lightning_trainer,
    training_arguments,
)
from truestep.analysis.profile import LoopProfile
from truestep.findings.fixes.editing import Insert, fix, sketch
from truestep.findings.fixes.keywords import with_options
from truestep.findings.fixes.rewriting import Rewrite
from truestep.findings.model import Fix
from truestep.source import argument, called, calls_in

KEEPING, WORKERS = "dataloader_persistent_workers", "dataloader_num_workers"
NON_BLOCKING = {"accelerator_config": '{"non_blocking": True}'}
# The Trainer reads these as it runs. From the others, its arguments work more out as they are made.
_READ_LATE = (KEEPING, WORKERS, "dataloader_prefetch_factor", "logging_nan_inf_filter")
# A program that chooses one of these in code has values for it which the edit must not take away.
_CHOICES = ("optim", "bf16", "fp16", "tf32", "precision", "torch_compile")


def set_training_arguments(loop: LoopProfile, advice: str, options: Mapping[str, str]) -> Fix:
    """In the call that makes them, as defaults of their parser, or just before the Trainer is made."""
    made = training_arguments(loop)
    if inserts := _in_call(made, options) if made else _without_call(loop, options):
        return fix(advice, *inserts)
    return sketch(advice, f"TrainingArguments(..., {_spelled(options)})")


def set_lightning_options(loop: LoopProfile, advice: str, options: Mapping[str, str]) -> Fix:
    if (made := lightning_trainer(loop)) and (inserts := _in_call(made, options)):
        return fix(advice, *inserts)
    return sketch(advice, f"Trainer(..., {_spelled(options)})")


def compile_for_lightning(loop: LoopProfile) -> Fix:
    """Lightning takes the module out again, so that its checkpoints keep their keys."""
    advice, rewrite = "Give the trainer a compiled model.", Rewrite(loop.line)
    calls = (call for call in calls_in(loop.line.code) if called(call) == "fit")
    if model := next((argument(call, 0, "model") for call in calls), None):
        return fix(advice, rewrite.replace(model, f"torch.compile({rewrite.text(model)})").insert())
    return sketch(advice, "trainer.fit(torch.compile(model))")


def _in_call(made: TrainerCall, options: Mapping[str, str]) -> list[Insert]:
    given, changes = {each.arg: each.value for each in made.call.keywords}, dict(options)
    if any(
        not isinstance(given[name], ast.Constant) for name in _CHOICES if name in options and name in given
    ):
        return []
    if "accelerator_config" in options and given.keys() & {"accelerator_config", None}:
        if not isinstance(old := given.get("accelerator_config"), ast.Dict):
            return []
        changes["accelerator_config"] = f"{Rewrite(made.line).text(old)} | {options['accelerator_config']}"
    # Without workers, which a flag may ask for, DataLoader refuses to keep them.
    if options.get(KEEPING) == "True" and WORKERS not in options:
        if not (count := given.get(WORKERS)):
            unpacked = given.get(None)
            changes[KEEPING] = (
                f'bool({Rewrite(made.line).operand(unpacked)}.get("{WORKERS}"))' if unpacked else "True"
            )
        elif not isinstance(count, ast.Constant):
            changes[KEEPING] = f"bool({Rewrite(made.line).text(count)})"
    # What only undoes an option need not be said where that is not set.
    unset = {
        name for name in options if options[name] == "None" or (name, options[name]) == (KEEPING, "False")
    }
    left_out = dict.fromkeys(() if None in given else unset)
    return [with_options(made.line, made.call, {**changes, **left_out}, yielding=_CHOICES)]


def _without_call(loop: LoopProfile, options: Mapping[str, str]) -> list[Insert]:
    """A default leaves the last word to the flags."""
    parser, given = arguments_parser(loop), arguments_given(loop)
    lowers = options.get(WORKERS) == "0"  # those that there are came from a flag
    defaults = {name: options[name] for name in options if parser and name != KEEPING and not lowers}
    later = {name: value for name, value in options.items() if name not in defaults}
    inserts = []
    if parser and defaults:
        inserts.append(
            Insert(parser[0], f"{ast.unparse(parser[1])}.set_defaults({_spelled(defaults)})", "before")
        )
    if later and given and set(later) <= set(_READ_LATE):
        owner = ast.unparse(given[1])
        if later.get(KEEPING) == "True":
            later[KEEPING] = f"{owner}.{WORKERS} > 0"
        code = "\n".join(f"{owner}.{name} = {value}" for name, value in later.items())
        return [*inserts, Insert(given[0], code, "before")]
    return [] if later else inserts


def _spelled(options: Mapping[str, str]) -> str:
    return ", ".join(f"{name}={value}" for name, value in options.items())
