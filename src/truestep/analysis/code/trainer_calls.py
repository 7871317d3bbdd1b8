"""Which library's trainer runs a loop, and where the program gives it its options."""

import ast
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

from truestep.analysis.profile import LoopProfile
from truestep.source import Source, SourceFile, SourceLine, argument, called, last_name, walk

TrainerKind = Literal["transformers", "lightning"]
_ARGUMENTS = ("transformers.*TrainingArguments", "sentence_transformers.*TrainingArguments", "trl.*Config")
_NO_ARGUMENTS = ("trl.*ModelConfig",)
_PARSERS = ("transformers.*HfArgumentParser", "trl.*TrlParser")
_TRAINERS = ("transformers.*Trainer", "sentence_transformers.*Trainer", "trl.*Trainer")
_LIGHTNINGS = ("*lightning*.Trainer",)
_FROM_FLAGS = ("parse_args_into_dataclasses", "parse_args_and_config")


class TrainerCall(NamedTuple):
    line: SourceLine
    call: ast.Call


def trainer_of(loop: LoopProfile) -> TrainerKind | None:
    """A method of the user's may stand between the trainer and the model, so the source is asked too."""
    if loop.line.iterates:
        return None
    if "transformers.trainer" in loop.record.intake.callers:
        return "transformers"
    if loop.line.calls & {"train", "evaluate", "predict"} and _calls_of(loop.source, _TRAINERS):
        return "transformers"
    fits = loop.line.calls & {"fit", "validate", "test", "predict"}
    return "lightning" if fits and _calls_of(loop.source, _LIGHTNINGS) else None


def lightning_trainer(loop: LoopProfile) -> TrainerCall | None:
    return _trainer(loop, _LIGHTNINGS)


def training_arguments(loop: LoopProfile) -> TrainerCall | None:
    """The call that made the arguments of Hugging Face's Trainer."""
    calls = [
        each for each in _calls_of(loop.source, _ARGUMENTS) if not _is_a(loop.source, each, _NO_ARGUMENTS)
    ]
    if not (calls[1:] or _calls_of(loop.source, _PARSERS)):
        return _only(calls)
    trainer = _trainer(loop, _TRAINERS)
    return _only([each for each in calls if trainer and _is_used_by(loop.source, each, trainer.line)])


def arguments_parser(loop: LoopProfile) -> tuple[SourceLine, ast.expr] | None:
    """The statement that reads those arguments from flags, and the variable of its parser."""
    found = [
        (file.at(call.lineno), call.func.value)
        for file, call in loop.source.calls()
        if called(call) in _FROM_FLAGS and isinstance(call.func, ast.Attribute)
    ]
    return found[0] if len(found) == 1 and last_name(found[0][1]) else None


def arguments_given(loop: LoopProfile) -> tuple[SourceLine, ast.expr] | None:
    """The statement that makes the Trainer, and the variable in which it is given them."""
    trainer = _trainer(loop, _TRAINERS)
    given = argument(trainer.call, 1, "args") if trainer else None
    return (trainer.line, given) if trainer and given and last_name(given) else None


def _trainer(loop: LoopProfile, patterns: tuple[str, ...]) -> TrainerCall | None:
    """The only call that makes one, or else the only one whose result the loop's line uses."""
    calls = _calls_of(loop.source, patterns)
    return _only(calls) or _only([each for each in calls if _is_used_by(loop.source, each, loop.line)])


def _only(calls: list[TrainerCall]) -> TrainerCall | None:
    return calls[0] if len(calls) == 1 else None


def _calls_of(source: Source, patterns: tuple[str, ...]) -> list[TrainerCall]:
    calls = (TrainerCall(file.at(call.lineno), call) for file, call in source.calls())
    return [each for each in calls if _is_a(source, each, patterns)]


def _is_a(source: Source, made: TrainerCall, patterns: tuple[str, ...]) -> bool:
    names = _lineage(source, made.line.file, made.call.func)
    return any(fnmatchcase(name, pattern) for name in names for pattern in patterns)


def _lineage(source: Source, file: SourceFile, kind: ast.expr) -> Iterator[str]:
    """The full name of a class, and through the user's own classes those of its bases."""
    pending = [(file, kind)]
    for at, node in pending:
        yield at.imported(node)
        for home, found in source.namesakes(at, node) if last_name(node) else ():
            if isinstance(found, ast.ClassDef):
                pending += [(home, base) for base in found.bases if (home, base) not in pending]


def _is_used_by(source: Source, made: TrainerCall, user: SourceLine) -> bool:
    """Whether a statement holds the call, or reads the variable that is given its result."""
    nodes = set(walk(user.code))
    match made.line.innermost:
        case ast.Assign([target], value) | ast.AnnAssign(target, _, value) if value is made.call:
            return any(node in nodes for _, node in source.namesakes(made.line.file, target))
    return made.call in nodes
