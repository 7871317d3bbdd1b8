"""What a step that ran out of memory would have needed. The part of it that never ran is an estimate."""

from collections.abc import Sequence
from dataclasses import dataclass

from truestep.analysis.memory.blocks import MemoryPart
from truestep.trace.saved.memory import LayerRecord, Shortage, UpdateRecord

# For each of torch's optimizers, in copies of its parameters: its state, and the scratch of a foreach update.
_COPIES = {
    **dict.fromkeys(("Adam", "AdamW", "Adamax", "NAdam", "SparseAdam"), (2, 1)),
    **dict.fromkeys(("RAdam", "Adadelta", "Rprop"), (2, 2)),
    **dict.fromkeys(("Adagrad", "ASGD"), (1, 2)),
    **{"RMSprop": (1, 1), "Muon": (1, 0), "Adafactor": (0, 0), "SGD": (0, 0)},
}
_USUAL_COPIES = 2, 1  # as Adam has, for any other
_IN_FLIGHT = 3  # tensors like the largest: an operator's backward has two gradients, and often a third
# What has not run is taken to need so many times the estimate: as a rule, and where layers run repeatedly.
_MARGIN, _REPEATING = 1.5, 4
# A picture's area goes with this inverse power of the channels: 2 in the usual design, so this errs upwards.
# The channels are the most among the last few convolutions, as a block widens and narrows within a stage.
_SHRINKING, _IN_A_STAGE = 1.5, 3
_LOST_AROUND_LASTING, _LOST_AROUND_PASSING = (
    1.02,
    1.2,
)  # the room that they take, with the gaps between blocks


@dataclass(frozen=True)
class Need:
    """Bytes."""

    parameters: float
    gradients: float
    state: float
    scratch: float  # of the update
    activations: float
    in_flight: float
    other: float

    @property
    def total(self) -> float:
        return self._lasting + max(self.activations + self.in_flight, self.scratch)

    @property
    def _lasting(self) -> float:
        return self.parameters + self.gradients + self.state + self.other

    def fits(self, capacity: float) -> bool:
        passing = max(_LOST_AROUND_PASSING * (self.activations + self.in_flight), self.scratch)
        return _LOST_AROUND_LASTING * self._lasting + passing <= capacity


def held_in(shortage: Shortage) -> dict[MemoryPart, float]:
    """What was in use. Of what no variable leads to, all but the libraries' share belongs to the step."""
    parts: dict[MemoryPart, float] = {"parameters": 0, "gradients": 0, "optimizer": 0}
    parts.update((role, size) for role, size in shortage.lasting.items())
    rest = max(shortage.allocated - sum(parts.values()), 0)
    unexplained = rest - sum(each.bytes for each in shortage.holdings) - shortage.workspaces
    in_a_pass = shortage.phase in ("forward", "backward")
    parts["activations"] = min(max(shortage.activations, unexplained * in_a_pass), rest)
    return parts | {"other": rest - parts["activations"]}


def need_of(shortage: Shortage, trains: bool, passes: int | None) -> Need:
    """So many forward `passes` share a backward pass. None if a loop makes them."""
    held, updates = held_in(shortage), shortage.updates if trains else []
    other: float = sum(each.bytes for each in shortage.holdings) + shortage.workspaces
    done, largest = held["activations"], float(shortage.largest)
    if passes is None:  # the graphs that variables hold are this step's
        gathered = sum(each.in_graphs for each in shortage.holdings)
        done, other = done + gathered, other - gathered
    if shortage.phase == "forward":
        done, largest = done + shortage.wanted, max(largest, shortage.wanted)
        rest, largest = _yet_to_run(shortage, done, largest)
        activations = (done + rest) * (1 if repeats_layers(shortage) else passes or _REPEATING)
    elif shortage.phase == "elsewhere":
        activations, other = 0.0, max(other, held["other"]) + shortage.wanted
    else:
        activations = max(
            done, shortage.before_backward - held["parameters"] - other + shortage.workspaces / 2
        )
        is_weights = any(shortage.wanted <= each.largest for each in updates) or shortage.phase == "optimizer"
        largest = max(largest, shortage.wanted * (not is_weights)) or activations / (2 * _IN_FLIGHT)
    is_first = shortage.phase == "optimizer"  # or else a state that has been made is whole
    state = sum(max(each.state, state_of(each) * (is_first or not each.state)) for each in updates)
    return Need(
        parameters=held["parameters"],
        gradients=max(held["gradients"], shortage.trained * trains),
        state=max(held["optimizer"], state),
        scratch=max((scratch_of(each, shortage.device != "cpu") for each in updates), default=0),
        activations=activations,
        in_flight=_IN_FLIGHT * largest,
        # Autocast keeps a copy of the weights, and accumulating takes room for one more gradient.
        other=other + shortage.is_half * shortage.trained / 2 * trains,
    )


def state_of(update: UpdateRecord) -> float:
    more = sum(bool(update.options.get(name)) for name in ("amsgrad", "centered", "momentum"))
    return update.parameters * (_copies(update)[0] + more * (update.type != "Muon"))


def scratch_of(update: UpdateRecord, on_gpu: bool) -> float:
    options = update.options
    if options.get("fused"):
        return 0
    decays = (
        options.get("weight_decay") and not options.get("decoupled_weight_decay") and update.type != "AdamW"
    )
    copies = _copies(update)[1] + bool(decays or options.get("maximize"))
    all_at_once = on_gpu if options.get("foreach") is None else options["foreach"]
    return copies * (update.parameters if all_at_once else _IN_FLIGHT * update.largest)


def _copies(update: UpdateRecord) -> tuple[int, int]:
    return (
        _COPIES.get(update.type, _USUAL_COPIES) if update.package.startswith("torch.optim") else _USUAL_COPIES
    )


def repeats_layers(shortage: Shortage) -> bool:
    """Whether nothing shows how far the model had come, as in a loop over time steps."""
    is_running = shortage.phase == "forward" and bool(shortage.module)
    return is_running and (not shortage.layers or any(each.uses > 1 for each in shortage.layers))


def _yet_to_run(shortage: Shortage, done: float, largest: float) -> tuple[float, float]:
    """The further activations, and the largest of all. Layers save by the sizes of their results."""
    if not shortage.module:  # a loss
        return _MARGIN * 2 * shortage.wanted, largest
    if repeats_layers(shortage):
        return _REPEATING * done, largest
    sizes = list(zip(shortage.layers, _relative_sizes(shortage.layers), strict=True))
    ahead = [size for layer, size in sizes if not layer.uses]
    behind = [size for layer, size in sizes if layer.uses]
    if shortage.has_graph or not behind:  # the one that is running
        behind, ahead = behind + ahead[:1], ahead[1:]
    # With no graph, each layer frees what the last one made.
    rest = done * sum(ahead) / sum(behind) + shortage.wanted if shortage.has_graph else done
    return _MARGIN * rest, largest * max(max(ahead, default=0) / max(behind), 1)


def _relative_sizes(layers: Sequence[LayerRecord]) -> list[float]:
    """Of their results. Convolutions get more channels as their pictures shrink."""
    channels, sizes = list[int](), list[float]()
    for layer in layers:
        channels += filter(None, [layer.channels])
        stage = max(channels[-_IN_A_STAGE:], default=1)
        width = layer.width or (layer.channels and stage)
        width *= 1 + (2 * stage <= max(channels, default=0))  # a decoder also upsamples and joins
        sizes.append(width / stage**_SHRINKING if width else sizes[-1] if sizes else 0.0)
    first = next(filter(None, sizes), 1.0)
    return [size or first for size in sizes]
