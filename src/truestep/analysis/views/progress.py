"""What a loop is for, and how much it gets through."""

from typing import TYPE_CHECKING, Literal, NamedTuple

from truestep.analysis.code.feedback import Feedback, feedback_of
from truestep.analysis.sums import largest, summed
from truestep.analysis.views.sequences import Sequences
from truestep.trace.saved.facts import GENERATES

if TYPE_CHECKING:
    from truestep.analysis.profile import LoopProfile

Role = Literal["train", "eval", "rollout", "generation"]

# Libraries that call a model without gradients only to act, and those of environments.
_AGENTS = ("stable_baselines3.", "sb3_contrib.", "torchrl.collectors.", "torchrl.envs.", "tianshou.data.")
_ENVIRONMENTS = ("gymnasium.", "gym.", "pettingzoo.", "dm_control.", "dm_env.", "envpool.", "ale_py.")
_DRAWS = {"aten::multinomial"}
_PICKS = {"aten::argmax", *_DRAWS}
_LOSSES = ("loss", "cross_entropy")
_MOST_CHOICES = 2  # of one kind for a token, as `topk` in a filter and in a search
_LEAST_SEEN = 0.9  # of the steps, where batches vary: they may be sorted by size, so a sample will not do
_SELDOM = 0.1  # of the steps may take from a second loader, as for a sample to log
_AGREEING = 0.1  # two counts of samples may differ by this part, through short last batches


class Throughput(NamedTuple):
    seconds: float | None = None  # of the whole run, as in its budget
    samples_per_s: float | None = None
    tokens_per_s: float | None = None


def role_of(loop: "LoopProfile") -> Role | None:
    record = loop.record
    if loop.kind == "train" or (loop.whole_run and record.counted_by != "model"):
        return loop.kind
    if any(name.startswith(GENERATES) for name in record.intake.callers):
        return "generation"
    seen = loop.sequences
    feedback = feedback_of(loop, _model_stack(loop))
    if _generates(loop, seen, feedback):
        return "generation"
    if not loop.whole_run or (record.loaders and not feedback):
        return loop.kind
    names = seen.names if seen else set()
    scored = any(part in name for name in names for part in _LOSSES)
    draws = bool(names & _DRAWS) and not scored
    if _acts(loop, feedback, names, draws):
        return "rollout"
    # A simulation, a sampler of pictures and a graph whose insides are not seen are no evaluation either.
    return None if feedback or draws or record.replays else loop.kind


def _model_stack(loop: "LoopProfile") -> int:
    if loop.record.intake.stack >= 0:
        return loop.record.intake.stack
    charges = loop.ledger.charges.items()
    computing = summed((charge.site.stack, ms) for charge, ms in charges if charge.share == "compute")
    return largest(computing) if computing else -1


def _generates(loop: "LoopProfile", seen: Sequences | None, feedback: Feedback) -> bool:
    """Whether each step chooses one more token for each sequence, from those before it."""
    intake, choices = loop.record.intake, seen.choices() if seen else 0.0
    if choices > _MOST_CHOICES:
        return False
    if not feedback:
        return bool(seen and seen.chosen and seen.choices(*_DRAWS) == 1)
    if (intake.decodes and intake.ids) or (seen and seen.chosen):
        return True
    # The choice is not seen: it was compiled, or made in NumPy, or there is no window.
    return bool(intake.ids) and not choices and Feedback.HANDED not in feedback


def _acts(loop: "LoopProfile", feedback: Feedback, names: set[str], draws: bool) -> bool:
    """Whether the model's results steer something else, which gives it its next input."""
    if any(name.startswith(_AGENTS) for name in loop.record.intake.callers):
        return True
    for place in loop.samples:
        called = [place.entry, loop.library_functions[place.function].name if place.function >= 0 else ""]
        if any(name.startswith(_ENVIRONMENTS) for name in called):
            return True
    takes_turns = loop.record.epochs > 1 and bool(loop.training_loops)
    if Feedback.HANDED not in feedback:
        return draws and takes_turns and not loop.record.intake.ids
    if Feedback.ANSWERED in feedback:
        return True
    if Feedback.TOLD in feedback:
        return draws or (takes_turns and bool(names & _PICKS or Feedback.AS_NUMBERS in feedback))
    return not loop.record.intake.ids and bool(names & _PICKS or Feedback.AS_NUMBERS in feedback)


def throughput_of(loop: "LoopProfile") -> Throughput:
    seconds = loop.step_ms * loop.steps / 1000 if loop.timing.seconds is None else loop.timing.seconds
    seen = loop.sequences
    if loop.role == "generation":
        samples, tokens = None, _sequences(loop, seen)
    elif loop.record.intake.hands_out:
        samples = tokens = None
    else:
        samples, tokens = _samples(loop, seen), _tokens(loop, seen)
    rates = (each * 1000 / loop.step_ms if each and loop.step_ms else None for each in (samples, tokens))
    return Throughput(seconds, *rates)


def loader_size(loop: "LoopProfile") -> int | None:
    """The batch size, if all its loaders have the same."""
    sizes = {loader.batch_size for loader in loop.record.loaders}
    return sizes.pop() if len(sizes) == 1 else None


def batch_of(loop: "LoopProfile") -> int | None:
    """How many samples go through the model at once. Where a loader makes the batches, its size."""
    size, intake = loader_size(loop), loop.record.intake
    if size and (size > 1 or 1 in intake.first_shape[:2]):  # or else an item may be a whole batch
        return size
    is_steady = intake.first_shape and (not intake.varies or intake.first_shape[0] == intake.shape[0])
    return intake.first_shape[0] if is_steady and _rows(loop, loop.sequences) else None


def _mean(loop: "LoopProfile", total: float) -> float | None:
    """In a step, if those that were looked at can stand for all."""
    intake = loop.record.intake
    is_sample = intake.varies and intake.steps < _LEAST_SEEN * loop.timing.all_steps - 1
    return total / intake.steps if intake.steps and not is_sample else None


def _samples(loop: "LoopProfile", seen: Sequences | None) -> float | None:
    """In a mean step. A loader's count comes before the model's, which may see several views of each."""
    record, intake = loop.record, loop.record.intake
    rows, fetched = _rows(loop, seen), intake.fetched / max(intake.fetching_steps, 1)
    if intake.zipped > max(_SELDOM * intake.fetching_steps, 1):
        # The batches of several loaders may be more samples, or parts of the same ones.
        return rows if rows and abs(rows - fetched) <= _AGREEING * fetched else None
    size = loader_size(loop)
    if not size:
        return rows
    if size == 1 and intake.shape[1:] and 1 not in intake.shape[:2]:
        return None  # an item may be one sample in many parts, or a whole batch
    if record.counted_by != "loader":
        return fetched if 2 * fetched > size else rows
    batches, mean = record.loaders[0].batches, float(size)
    if batches and record.epoch_samples and loop.timing.all_steps >= batches:
        mean = record.epoch_samples / batches
    elif not batches and rows and rows < size and intake.first_shape[:1] == (size,):
        return rows  # only the model shows the short batches
    if intake.steps:
        return mean * intake.passes / intake.steps
    fetches = [
        sum(map(bool, (w.in_measured.at(f.start) for f in w.fetches))) / len(w.measured) for w in loop.windows
    ]
    # A trainer takes several batches for a step, which only the passes would tell.
    return mean if loop.line.iterates or (fetches and round(fetches[0]) == 1) else None


def _rows(loop: "LoopProfile", seen: Sequences | None) -> float | None:
    """The first dimension of what the model is given in a mean step, if that is its batch."""
    intake = loop.record.intake
    if intake.unclear or not intake.shape:
        return None
    layers, rows = seen.first_dimensions if seen else set(), intake.shape[0]
    if seen and seen.are_in_order and (len(intake.shape) == 1 or intake.ids == intake.rows):
        return None  # one sequence, or one moment of many
    is_steady = intake.rows == rows * intake.passes
    # A model may fold patches or moments into its batch.
    is_folded = not intake.disputed and rows and any(each and each % rows == 0 for each in layers)
    if is_steady and intake.shape[1:] and not (rows in layers or is_folded) and (layers or intake.disputed):
        return None
    if not is_steady and intake.disputed:
        return None
    return rows * intake.passes / intake.steps if is_steady else _mean(loop, intake.rows)


def _tokens(loop: "LoopProfile", seen: Sequences | None) -> float | None:
    """In a mean step, padding included. A window's few steps will do only where all steps are alike."""
    intake = loop.record.intake
    if not seen or (loop.kind != "train" and seen.choices() > _MOST_CHOICES and not intake.is_whole_text):
        return None  # the step decodes, so its ids are prompts and answers, some of them many times
    if not loop.whole_run:
        return seen.tokens
    if seen.are_in_order and intake.is_whole_text:
        return _mean(loop, intake.ids)
    if intake.reshaped:
        return None
    others = (Sequences(window).steady_tokens for window in loop.windows[1:] if window.measured)
    return seen.steady_tokens if seen.steady_tokens and set(others) <= {seen.steady_tokens} else None


def _sequences(loop: "LoopProfile", seen: Sequences | None) -> float | None:
    """A choice may be made at every position, and the first dimension may be time: each counts too many."""
    intake, chosen = loop.record.intake, seen.chosen if seen else None
    if not intake.steps or intake.unclear or not (intake.ids or intake.decodes):
        return chosen
    rows, beams = intake.rows / intake.steps, seen.beams if seen else 1
    if intake.decodes or beams > 1:
        return rows / beams
    return min(rows, chosen or rows) if intake.shape[:1] == (rows,) else chosen or _mean(loop, intake.rows)
