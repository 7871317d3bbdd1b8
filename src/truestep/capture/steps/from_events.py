"""Finding steps with no loader to count: from optimizer steps, backward passes or model calls.

These step events are told apart by their kind and the loop statement around them. A step ends when the same
call of an event comes round again, so two optimizers in a step count once. The event that counts a loop's
steps is its leader. The first one seen leads until a better one shows up.
"""

from collections import Counter
from dataclasses import dataclass, field
from math import prod

from truestep.capture.facts.batches import StepInput
from truestep.capture.stacks.user_code import LoopStatement
from truestep.capture.steps.state import Epoch, LiveLoop, LiveStep
from truestep.capture.steps.timing import StepTimer
from truestep.capture.steps.untrained import UntrainedCalls
from truestep.trace.saved.recording import StepEvent
from truestep.trace.timeline import Frame

# The id of the model or optimizer, and the offset of the call in its caller's code.
Subject = tuple[int, int]
_Call = tuple[int, Subject]  # with the stack that it is made from

_PRIORITY: dict[StepEvent, int] = {"fetch": 0, "model": 1, "backward": 2, "optimizer": 3}
# A loop that ran this many steps before a better event showed up was a phase of its own, not a warm-up.
_PHASE = 50
_FAMILIAR = 8  # turns, after which a loop's first step is unlikely to show anything new


@dataclass(eq=False, slots=True)
class _LoopEvent:
    kind: StepEvent
    evaluating: bool  # a model call that is not training
    chain: tuple[LoopStatement, ...]  # the loops around it, outermost first
    loop: LiveLoop | None = None
    frames: tuple[Frame, ...] = ()  # of its deepest stack
    absorbed: bool = False  # it is part of another event's step
    calls: set[_Call] = field(default_factory=set)  # seen during `step`
    earlier: set[_Call] = field(default_factory=set)  # and during the one before
    step: LiveStep | None = None
    interrupted: tuple[Epoch, int] | None = None  # the step that it last suspended
    apart: int = 0  # how often it has come after a gap, less how often in the very next step
    begins: _Call | None = None  # the call that last began one of its steps, other than a first
    stays: bool = False  # it is a loop of its own, though it runs in every step of another


@dataclass(eq=False, slots=True)
class PrefetchedSteps:
    """The last steps of a `for` over a prefetcher, which run once its loader is exhausted."""

    statement: LoopStatement
    steps: int
    updates: Counter[_Call] = field(default_factory=Counter)
    ran: bool = False


class StepsFromEvents:
    def __init__(self, steps: StepTimer) -> None:
        self.prefetched: PrefetchedSteps | None = None
        self.after_prompt: dict[int, _LoopEvent] = {}  # decoding, by the stack that reads a loader's prompt
        self._places = steps.places
        self._steps = steps
        self._untrained = UntrainedCalls(steps.places)
        self._events: dict[tuple[StepEvent, bool, LoopStatement], _LoopEvent] = {}
        self._by_stack: dict[tuple[StepEvent, bool, int], _LoopEvent] = {}
        self._leaders: dict[LiveLoop, _LoopEvent] = {}
        self._passed: set[_Call] = set()  # on the fast path, in the step that `_passed_in` numbers
        self._passed_in: tuple[Epoch, int] | None = None

    def passes(self, stack: int, subject: Subject) -> bool:
        """Whether a stretch of training goes on past a call with no gradients, such as one for a target."""
        event, call = self._by_stack.get(("model", True, stack)), (stack, subject)
        if (
            not event
            or self.prefetched
            or not self._places.is_inside(stack, self._steps.epochs[-1].statement)
        ):
            return False
        if event.absorbed:
            return True
        if event.loop or call in self._passed_now():  # it may be an inner loop's
            return False
        self._passed.add(call)
        return True

    def _passed_now(self) -> set[_Call]:
        current = self._steps.epochs[-1]
        if (now := (current, current.count + current.step.count)) != self._passed_in:
            self._passed_in, self._passed = now, set()
        return self._passed

    def work(self, kind: StepEvent, stack: int, subject: Subject, evaluating: bool) -> bool:
        """A model was called, a backward pass begins, or an optimizer has stepped.

        Returns whether more model calls like this one would change nothing in the running step.
        """
        steps = self._steps
        steps.leave_unless_inside(stack)
        if self.prefetched and self._is_in(self.prefetched, kind, stack, subject):
            return False
        current = steps.epochs[-1] if steps.epochs else None
        if current is None or current.loader is None:
            if kind == "backward":
                for mistaken in self._untrained.went_back(stack):
                    self._drop(self._by_stack["model", True, mistaken])
            elif kind == "model" and not evaluating:
                evaluating = self._untrained.evaluates(stack, subject)
        if current is None or current.loader is None or (evaluating and not current.role):
            self.note(kind, stack, subject, evaluating)
        if steps.epochs:
            step = steps.epochs[-1].step
            step.worked = True
            if kind != "model":
                step.kind = "train"
                step.updated |= kind == "optimizer"
            elif evaluating and not step.kind:
                step.kind = "eval"
        if kind != "model" or (
            steps.epochs and steps.epochs[-1].loop.record.counted_by in ("model", "fetch")
        ):
            return False
        event = self._by_stack.get((kind, evaluating, stack))
        return event is None or event.absorbed or (bool(steps.epochs) and not evaluating)

    def note(self, kind: StepEvent, stack: int, subject: Subject, evaluating: bool) -> None:
        steps, call = self._steps, (stack, subject)
        event = self._by_stack.get((kind, evaluating, stack)) or self._new_event(kind, evaluating, stack)
        leader = self._leader()
        if leader and leader.evaluating and not evaluating and kind != "fetch" and len(steps.epochs) > 1:
            steps.leave(exact=False)  # training resumes
            leader = self._leader()
        if event.absorbed:
            return
        if not steps.epochs:
            self._lead(event, call, scope=event.chain[0])
            return

        current = steps.epochs[-1]
        if current.loader and evaluating and stack in self.after_prompt:
            self._lead(self.after_prompt[stack], call, scope=current.statement)
            return
        repeated = (event.step is current.step and call in event.calls) or (
            evaluating and call in self._passed_now()
        )
        if event is leader:
            if repeated or (event.step is current.step and self._is_replacement(event, call, current)):
                event.begins = call
                # A stretch of steps would hide an evaluation that looks like training.
                steps.next_step(None if kind == "fetch" or self._untrained.evaluating else subject)
        elif leader and _outranks(event, leader):
            self._replace(leader, event, call)
            return
        elif _is_rival(event, leader) and (repeated or event.loop) and not self._trains_beside(event, leader):
            self._interrupt(current, event, call)
            return
        if event.step is not current.step:
            event.step, event.earlier, event.calls = current.step, event.calls, set()
        event.calls.add(call)

    def _is_in(self, last: PrefetchedSteps, kind: StepEvent, stack: int, subject: Subject) -> bool:
        last.updates[stack, subject] += kind != "model"
        if self._places.is_inside(stack, last.statement) and last.updates[stack, subject] <= last.steps:
            last.ran = True
            return True
        self.prefetched = None
        return False

    def _is_replacement(self, event: _LoopEvent, call: _Call, current: Epoch) -> bool:
        """Whether a call stands where the same one did in the last two steps.

        It may be of another model or optimizer, or the loop's function may be called from another line.
        """
        if len(event.calls) != len(event.earlier):
            return False
        is_innermost = current.loop.statement == event.chain[-1]
        calls, earlier, ((place, (_, offset)),) = (
            {(self._places.from_loop(at) if is_innermost else at, subject) for at, subject in each}
            for each in (event.calls, event.earlier, [call])
        )
        return calls == earlier and any((place, offset) == (at, each[1]) for at, each in calls)

    def _trains_beside(self, event: _LoopEvent, leader: _LoopEvent | None) -> bool:
        """Whether a call with no gradients is in an inner loop of updates, as one for a target is."""
        inner, step = event.chain[-1], self._steps.epochs[-1].step
        passes = self._events.get(("backward", False, inner))
        is_inner = event.evaluating and leader is not None and inner not in leader.chain
        return is_inner and passes is not None and passes.step is step

    def _drop(self, event: _LoopEvent) -> None:
        if event.loop and event.loop.record.epochs <= 1:
            event.loop.dropped, event.loop = True, None

    def _leader(self) -> _LoopEvent | None:
        epochs = self._steps.epochs
        return self._leaders.get(epochs[-1].loop.siblings[0]) if epochs else None

    def _new_event(self, kind: StepEvent, evaluating: bool, stack: int) -> _LoopEvent:
        chain, frames = self._places.loops_around(stack), self._places.stacks[stack].frames
        if not chain:  # a library runs the loop, if there is one
            chain = (LoopStatement.in_library(frames[0] if frames else None),)
        event = self._events.setdefault((kind, evaluating, chain[-1]), _LoopEvent(kind, evaluating, chain))
        # One statement may be reached from several places, each inside other loops.
        event.chain, event.frames = chain, max(event.frames, frames, key=len)
        self._by_stack[kind, evaluating, stack] = event
        return event

    def _lead(
        self, event: _LoopEvent, call: _Call, scope: LoopStatement, at: LoopStatement | None = None
    ) -> None:
        if event.loop is None:
            event.loop = self._steps.new_loop(at or event.chain[-1], event.kind)
            self._leaders[event.loop] = event
        if not self._places.is_inside(call[0], scope):
            scope = (self._places.loops_around(call[0]) or event.chain)[0]
        new = Epoch(event.loop, event.chain[-1], scope)
        self._steps.enter(new)
        event.step, event.calls = new.step, {call}
        # A loop that takes many turns, as a rollout and its update do, may have few steps in each.
        is_familiar = event.loop.record.epochs >= _FAMILIAR and not event.loop.siblings[1:]
        if is_familiar and event.kind != "fetch" and call == event.begins:
            self._steps.offer_fast_path(call[1])

    def _replace(self, leader: _LoopEvent, event: _LoopEvent, call: _Call) -> None:
        current = self._steps.epochs[-1]
        # An evaluation with a loop of its own stays one, until `_interrupt` sees it in every step.
        is_short = current.loop.steps + current.step.count - 1 <= _PHASE  # a stretch is booked as it ends
        is_part = is_short and (leader.chain[-1] in event.chain or not leader.evaluating)
        if is_part or _is_within_a_step(leader, event):
            leader.absorbed = current.loop.dropped = True
        self._steps.leave(exact=False)
        # In `for optimizer in optimizers: optimizer.step()`, the loop is the one that also holds backward.
        shared = [loop for loop in event.chain if loop in leader.chain]
        at = shared[-1] if shared and leader.kind == "backward" else None
        self._lead(event, call, event.chain[-1] if self._steps.epochs else event.chain[0], at)

    def _interrupt(self, current: Epoch, event: _LoopEvent, call: _Call) -> None:
        """An inner loop takes over, as validation does, unless it runs in every step.

        Decoding is a loop even then, if the loop around it only hands it prompts. A call that reads the
        prompt is part of it.
        """
        number = current.count + current.step.count
        if event.interrupted != (current, number):
            event.apart += -1 if event.interrupted == (current, number - 1) else 1
        if event.loop and event.apart <= 0 and not event.stays:
            prompt, leader = _prompt_of(current.step, event.loop, call), self._leader()
            decodes = prompt or event.loop.record.intake.may_decode
            if current.loop.record.kind == "train" or not decodes:
                event.absorbed = event.loop.dropped = True
                return
            event.stays = current.loop.record.intake.hands_out = True
            if prompt and leader and leader.evaluating and leader.chain[-1] in event.chain:
                self._replace(leader, event, call)
                return
            if prompt and current.loader:
                self.after_prompt[prompt.stack] = event
        event.interrupted = (current, number)
        first_time = event.loop is None
        self._lead(event, call, scope=event.chain[-1])
        if first_time:  # its first step is only now known to have been one
            current.step.timed = self._steps.epochs[-1].step.timed = False
            self._steps.next_step()
            event.step = self._steps.epochs[-1].step


def _prompt_of(step: LiveStep, inner: LiveLoop, call: _Call) -> StepInput | None:
    """The step's one call so far, if it is an encoder's, or fills the cache of the model that goes on."""
    given, intake = step.given, inner.record.intake
    if not (given and given.call and step.calls == 1):
        return None
    if given.model_id != call[1][0]:
        return given if intake.may_decode else None
    return given if given.passes[0].ids > given.passes[0].rows == prod(intake.shape) else None


def _outranks(event: _LoopEvent, leader: _LoopEvent) -> bool:
    if event.kind == leader.kind == "optimizer":
        return event.chain[-1] in leader.chain[:-1]
    return _PRIORITY[event.kind] > _PRIORITY[leader.kind]


def _is_within_a_step(leader: _LoopEvent, event: _LoopEvent) -> bool:
    """However often it came: in a closure that the optimizer calls, in recursion, or in accumulation."""
    if event.kind == "optimizer" and leader.frames[:-1][: len(event.frames)] == event.frames != ():
        return True
    is_unrolled = len(set(leader.frames)) < len(leader.frames) or event.chain[-1] in leader.chain[:-1]
    return is_unrolled and leader.kind != "optimizer" and not leader.evaluating


def _is_rival(event: _LoopEvent, leader: _LoopEvent | None) -> bool:
    """Whether an event could be a loop of its own beside or inside the running one."""
    if event.evaluating or leader is None:
        return event.evaluating
    return event.kind == leader.kind == "optimizer" and leader.chain[-1] not in event.chain
