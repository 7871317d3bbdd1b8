"""What a run notes of memory. Part of the saved-run format: a new field needs a default. Sizes are bytes.

"The device" is the loop's GPU. Where it has none, that is the CPU, and only tensors count as on it.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from truestep.trace.timeline import Frame

Bytes = Annotated[int, Meta(ge=0, lt=2**62)]
Difference = Annotated[int, Meta(gt=-(2**62), lt=2**62)]
Lasting = Literal["parameters", "gradients", "optimizer"]
Phase = Literal["forward", "backward", "optimizer", "elsewhere"]

ITEM = "[]"  # in a path, in place of an index or a key
GRADIENT = "grad"  # in a path, for one that has a graph of its own


class MemoryReading(Struct, array_like=True, gc=False):
    """At the end of a step."""

    step: Bytes
    allocated: Bytes  # by torch, on the GPU
    resident: Bytes
    heap: Bytes  # what C's allocator has handed out; 0 if it does not say
    joined: bool  # only this loop's steps have run since the last reading
    quiet: bool  # and truestep has taken no memory of its own meanwhile


class Keeper(Struct, kw_only=True):
    """Something of the script's that holds more or less than at the last census, and by how much."""

    file: str
    function: str  # whose variable it is; empty for a global
    path: tuple[str, ...]  # that variable, and the attributes and items that lead on from it
    key: str = ""  # for which the last ITEM stands, in a small dictionary
    aliases: tuple[str, ...] = ()  # other variables and attributes that stand for it
    owner: str = ""  # the class of what has the last attribute
    type: str = ""
    item_type: str = ""
    device: Difference = 0
    host: Difference = 0
    items: Difference = 0
    nodes: Difference = 0  # of autograd's graphs
    size: Bytes = 0  # all that it now holds
    room: Bytes | None = None  # for further items, if it has a limit of its own

    @property
    def kin(self) -> tuple[str, ...]:
        """The same for an attribute of all the objects of a class, and for all the entries of a container."""
        named = [at for at, each in enumerate(self.path) if each != ITEM]
        if named[1:]:
            return self.owner, *self.path[named[-1] :]
        return self.file, self.function, *self.path


class CensusRecord(Struct, kw_only=True):
    step: Bytes
    is_whole: bool = True  # False where the script held too many objects to see all
    keepers: list[Keeper] = []


class MemoryLog(Struct, kw_only=True):
    """Of a loop, or of a worker, whose steps are its batches."""

    device: str = "cpu"
    capacity: Bytes = 0  # the most that torch could have reserved on the GPU
    host_free: Bytes = 0  # what the process could still take, at the last look
    reserved: Bytes = 0  # the most that it was seen to have
    # torch's own peak, where it rose in the loop's first step, and where it did in a later one.
    first_peak: Bytes = 0
    later_peak: Bytes = 0
    early_peak: Bytes = 0  # or from the first model's call on, before the first loop was known to be one
    readings: list[MemoryReading] = []
    censuses: list[CensusRecord] = []


class Holding(Struct, array_like=True):
    """Tensors on the device that a variable leads to."""

    name: str
    bytes: Bytes
    in_graphs: Bytes = 0  # the part that autograd has saved


class MemoryChange(Struct, array_like=True, gc=False):
    """An allocation or a freeing, on the device."""

    block: int  # -1 for one that is older than the window
    bytes: Difference
    action: int  # the last that had begun
    total: Bytes  # in use after it


class WindowMemory(Struct, kw_only=True):
    """Apart from the changes, it is as the window closed."""

    device: str
    changes: list[MemoryChange] = []
    reserved: Bytes = 0
    older: dict[Lasting, Bytes] = {}  # of what lasts, the bytes that were allocated before the window
    newer: dict[int, Lasting] = {}  # and the blocks that were allocated in it
    holdings: list[Holding] = []  # of the rest that is older, the largest
    optimizers: Bytes = 0  # that were still alive


class LayerRecord(Struct, array_like=True):
    """A module that has trained parameters of its own."""

    path: str
    block: str  # the path of the repeated block that holds it, if any does
    width: Bytes  # of its result, if it multiplies by a matrix
    channels: Bytes  # of its input or its result, whichever has more, if it convolves
    uses: Bytes  # in this step so far
    saved: Bytes  # for the backward pass, by it and by what follows it


class UpdateRecord(Struct, kw_only=True):
    """An optimizer."""

    type: str
    package: str
    options: dict[str, bool | int | float | str | None] = {}  # of its first group
    made: Frame | None = None
    parameters: Bytes = 0
    largest: Bytes = 0  # of those
    state: Bytes = 0  # so far


class Shortage(Struct, kw_only=True):
    """The moment at which memory ran out."""

    device: str
    wanted: Bytes = 0  # 0 if the error does not say
    capacity: Bytes = 0  # the most that tensors could have had
    foreign: Bytes = 0  # the rest of the GPU: other processes, CUDA itself, and any limit that the script set
    allocated: Bytes = 0
    reserved: Bytes = 0
    workspaces: Bytes = 0  # what libraries keep once a step has run
    frames: tuple[Frame, ...] = ()
    callers: Bytes = 0  # how many of those lead to the model's call; 0 if a library's frames are among them
    phase: Phase = "elsewhere"
    module: str = ""  # the innermost that was running
    lasting: dict[Lasting, Bytes] = {}
    trained: Bytes = 0  # the parameters that get gradients
    activations: Bytes = 0  # of this step
    largest: Bytes = 0  # of those
    before_backward: Bytes = 0  # all that was in use as the first backward pass began; 0 if none was seen
    holdings: list[Holding] = []
    batch: Bytes = 0  # 0 if unknown
    is_half: bool = False  # autocast is on, or the weights have fewer than 32 bits
    has_graph: bool = False
    evaluating: bool = False  # the model is in that mode
    layers: list[LayerRecord] = []
    block_type: str = ""
    updates: list[UpdateRecord] = []
