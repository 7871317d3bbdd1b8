"""Losses, and each update with its gradients and settings."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.optim import optimizer as optimizers

from truestep.capture.hooks.patches import Patches
from truestep.capture.results.holding import HeldWeights
from truestep.capture.results.notes import Notes
from truestep.capture.results.plan import is_due
from truestep.capture.results.seen import Fingerprint, Look

_MOST_OPTIMIZERS = 8  # with a schedule of their own: a script may make a new one in every step
_RESOLUTION = 4  # an update is known to this many of the weight's last digits, after a sketch's own rounding
# A scaler that starts higher skips its first updates, and a run without one would be out of step with it.
_LARGEST_SCALE = 256.0
_KERNELS = ("fused", "foreach", "capturable", "differentiable")  # switches that leave the maths alone
_SINGLE = torch.finfo(torch.float32).eps


class UpdateWatcher:
    def __init__(
        self, patches: Patches, notes: Notes, weights: HeldWeights, holds: bool, updated: Callable[[], None]
    ) -> None:
        self._notes, self._weights, self._holds, self._updated = notes, weights, holds, updated
        self._optimizers: list[object] = []
        self._steps = Counter[int]()
        self._has_optimizer = self._is_due = False
        self._depth = 0  # a step may call another's
        self._before: list[tuple[torch.Tensor, Fingerprint | None]] = []
        self._unscaled: tuple[object, object] = None, None
        patches.wrap(torch.optim.Optimizer, "add_param_group", self._on_optimizer)
        patches.wrap(torch.amp.GradScaler, "scale", self._on_scale)
        patches.wrap(torch.autograd, "backward", self._on_backward)
        for name in ("_global_optimizer_pre_hooks", "_global_optimizer_post_hooks"):
            patches.patch(optimizers, name, getattr(optimizers, name).copy())  # ours go with the patches
        optimizers.register_optimizer_step_pre_hook(_in_python(self._before_step))
        optimizers.register_optimizer_step_post_hook(_in_python(self._after_step))

    def _on_optimizer(self, add: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._has_optimizer = True
        return add(*args, **kwargs)

    def _on_scale(self, scale: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
        if scaler.is_enabled():
            scaler._init_scale = min(scaler._init_scale, _LARGEST_SCALE)
        self._unscaled = scale(scaler, outputs), outputs
        return self._unscaled[0]

    def _on_backward(self, backward: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if torch._C._current_graph_task_id() != -1:  # a checkpoint's
            return backward(tensors, *args, **kwargs)
        (scaled, unscaled), self._unscaled = self._unscaled, (None, None)
        self._note_loss(unscaled if tensors is scaled else tensors)
        result = backward(tensors, *args, **kwargs)
        if not self._has_optimizer:  # the script updates by hand
            self._updated()
        return result

    def _note_loss(self, loss: Any) -> None:
        update, turn = self._notes.seen.updates, self._notes.turn("loss", "")
        if is_due(update) and is_due(turn):
            self._notes.note_frames()
            self._notes.note(Look("loss", "", update, turn), loss)

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        self._depth += 1
        if self._depth > 1:
            return None
        if self._notes.is_capturing():
            self._notes.seen.doubt = "its updates are replayed from a CUDA graph, where they cannot be seen"
        if len(self._optimizers) < _MOST_OPTIMIZERS and optimizer not in self._optimizers:
            self._optimizers.append(optimizer)
        self._is_due, self._before = is_due(self._notes.seen.updates), []
        if optimizer in self._optimizers:
            self._is_due |= is_due(self._steps[id(optimizer)])
            self._steps[id(optimizer)] += 1
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._note_gradients(optimizer)
            return None

        def watched_closure(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            if not self._before:
                self._note_gradients(optimizer)
            return loss

        if "closure" in kwargs:
            return args, kwargs | {"closure": watched_closure}
        return (args[0], watched_closure, *args[2:]), kwargs

    def _note_gradients(self, optimizer: Any) -> None:
        notes, update = self._notes, self._notes.seen.updates
        scale = getattr(optimizer, "grad_scale", None)  # a fused step unscales for itself
        for group in optimizer.param_groups:
            for weight in (each for each in group["params"] if each.grad is not None):
                name = self._weights.name_of(weight)
                self._weights.nudge(weight)
                if self._holds:
                    self._weights.keep(weight)
                if self._is_due:
                    notes.note(
                        Look("gradient", name, update), weight.grad if scale is None else weight.grad / scale
                    )
                    notes.seen.settings[name, update] = _settings(group)
                self._before.append((weight, notes.take(weight) if self._is_due else None))

    def _after_step(self, _optimizer: Any, _args: Any, _kwargs: Any) -> None:
        self._depth -= 1
        if self._depth:
            return
        notes = self._notes
        for weight, before in self._before:
            if before and (after := notes.take(weight)):
                after.blur = _RESOLUTION * max(torch.finfo(weight.dtype).eps, _SINGLE) * after.norm
                after.sketch = after.sketch - before.sketch
                after.norm = float((after.sketch**2).sum() ** 0.5)
                notes.put(Look("update", self._weights.name_of(weight), notes.seen.updates), after)
            if self._holds and not notes.is_capturing():
                self._weights.put_back(weight, moves=self._is_due)
        notes.seen.is_held = self._holds
        self._before = []
        self._updated()


def _settings(group: dict[str, Any]) -> dict[str, tuple[float, ...]]:
    """The numbers and switches among them."""
    parts = {name: each if isinstance(each, tuple) else (each,) for name, each in group.items()}
    return {
        name: tuple(map(float, each))
        for name, each in parts.items()
        if name not in _KERNELS
        and all(
            type(part) in (int, float, bool) or (torch.is_tensor(part) and not part.ndim) for part in each
        )
    }


def _in_python(hook: Callable[..., Any]) -> Callable[..., Any]:
    def uncompiled(*args: Any) -> Any:
        if is_dynamo_compiling():
            torch._dynamo.graph_break()
        return hook(*args)

    return uncompiled
