"""What a window notes beside its trace: which tensors each operator used, and what some of those are.

Part of the saved-run format: a new field needs a default. A number that is not a size is an index in one
of the lists of `WindowFacts`, or -1.
"""

from typing import Annotated

from msgspec import Meta, Struct, field

from truestep.trace.saved.memory import WindowMemory
from truestep.trace.saved.replicas import ReplicaRecord
from truestep.trace.saved.values import ValueFacts

Size = Annotated[int, Meta(ge=0, lt=2**62)]
NESTED = -1  # in place of the position of an argument that only an inner operator shows


class BlockRecord(Struct, array_like=True, gc=False):
    """A piece of memory. A tensor with no plain storage, such as a sparse one, stands for its own."""

    bytes: Size = 0  # 0 unless torch allocated it during the window
    freed: int = -1  # how many actions had begun by then
    plain: bool = True


class TensorRecord(Struct, array_like=True, gc=False):
    """One tensor object. Its views are other tensors on the same block."""

    block: int
    shape: tuple[Size, ...]
    strides: tuple[int, ...]
    dtype: str  # as in "float32"
    device: str  # as in "cuda"
    weight: int = -1


class ActionRecord(Struct, array_like=True, gc=False):
    """A call of an operator that no other operator made."""

    op: int  # its `Op.id` in the trace
    given: list[tuple[int, int]]  # the position of each argument, and its tensor. A list shares one position.
    written: list[int]  # the tensors that it changed in place
    made: list[int]  # the blocks that it allocated, and that outlived it
    sparse: bool = False  # it, or an operator inside it, met a tensor with no plain storage or made one


class OptimizerRecord(Struct, kw_only=True):
    """One that was alive as the window closed, whether or not it had stepped."""

    type: str  # its class, as in "AdamW"
    package: str  # the Python module that defines that
    groups: list[dict[str, bool | int | float | str | None]] = []  # the plain options of each group
    made: int = -1  # the stack that created it


class WeightRecord(Struct, kw_only=True):
    """A parameter or buffer of a model that ran in the window, or any tensor that an optimizer holds."""

    name: str = ""  # in its module, as in "bias"
    # The first module that holds it, as in `Stack`.
    module: str = ""
    model: str = ""
    module_type: str = ""
    holders: Size = 0  # how many modules do: more than one where weights are tied
    made: int = -1  # the stack that created the module
    block: int = -1  # as the window closed; -1 if no operator used it
    shape: tuple[Size, ...] = ()
    strides: tuple[int, ...] = ()
    dtype: str = ""
    device: str = ""
    is_buffer: bool = False
    requires_grad: bool = False
    training: bool = True  # whether its module was in that mode
    gradient: int = -1  # the block of its `.grad` as the window closed
    optimizers: list[int] = []  # those that hold it
    has_rate: bool = False  # one of them with a learning rate that is not 0, or is scheduled not to be


class WindowFacts(Struct, kw_only=True):
    actions: list[ActionRecord] = []  # in order of time, from every thread
    tensors: list[TensorRecord] = []
    blocks: list[BlockRecord] = []
    weights: list[WeightRecord] = []
    optimizers: list[OptimizerRecord] = []
    models: dict[str, int] = {}  # by name, the stack that created each, inside any wrapper
    replicas: list[ReplicaRecord] = []
    values: ValueFacts = field(default_factory=ValueFacts)
    memory: WindowMemory | None = None
