"""Settings of the program that explain its timings. Part of the saved-run format: fields need defaults."""

from typing import Annotated

from msgspec import Meta, Struct


class Settings(Struct, kw_only=True):
    """As they were when a loop's first detailed window opened."""

    threads: int = 0
    anomaly_mode: bool = False
    cudnn_benchmark: bool = False
    cpu_quota: float | None = None  # the cores' worth of time that a container is allowed
    local_ranks: int = 1  # processes of the same job on this machine
    cuda_capability: int | None = None  # its first number, for the NVIDIA card in use
    tf32_products: bool = False  # matrix products on such a card may use TF32
    cpu_bfloat16: bool = False  # the CPU has instructions that multiply in it
    can_compile: bool | None = None  # the compiler that torch.compile needs for the device is installed


class LoaderFacts(Struct, kw_only=True):
    """What stands between a DataLoader and the fast path of `truestep.Loader`."""

    source_is_fast: bool = False
    cacheable: bool = False
    default_collate: bool = True
    transforms: list[str] = []
    per_sample_transforms: list[str] = []
    obstacles: list[str] = []
    shuffles: bool = False
    iterable: bool = False
    subsets: int = 0  # how many `Subset`s lie around the dataset
    stays_slow: bool = False  # Loader is sure to hand it back to torch's DataLoader, unless it caches
    # The attributes and variables that its samples depend on. None if they may depend on more, as on a file's
    # position or a generator of the dataset's own.
    reads: list[str] | None = None
    # The rest is about the dataset's attributes, by name.
    tensors: list[str] = []  # with a row for each sample
    arrays: list[str] = []  # likewise, from NumPy
    batched: list[str] = []  # transforms of which Loader batches every step
    unset: list[str] = []  # None
    on_device: bool = False  # some tensor is not on the CPU


# The library whose calls of a model each make one token for every sequence.
GENERATES = "transformers.generation."
IN_A_ROW = 32  # steps that are looked at first. Later looks are far apart, so they cannot show growth by one.
_LEAST_LENGTHENED = 3  # batches that are sorted by length also grow by one now and then


class Intake(Struct, kw_only=True):
    """The first tensor that a loop's model was given, summed over the `steps` that were looked at."""

    steps: int = 0
    passes: int = 0  # one in a step, or one for each backward pass where gradients accumulate
    rows: int = 0  # its first dimension, in every pass
    unclear: bool = False  # that may not be the number of samples
    disputed: bool = False  # a tensor beside it has another first dimension
    ids: int = 0  # its elements, if it is a matrix of integers
    more_ids: bool = False  # they are not all that a step's models were given
    lengthened: int = 0  # of the first `IN_A_ROW`, those in which some such matrix had grown by a column
    columns: int = 0  # steps in which one was a single column, and not cut from a longer text
    reshaped: bool = False  # its shape was not always the same
    varies: bool = False  # it was not the first shape twice running, so a short last batch is not why
    first_shape: tuple[int, ...] = ()
    shape: tuple[int, ...] = ()  # in the last of them
    widths: tuple[int, ...] = ()  # there, of each matrix of integers and of what it was cut from
    stack: int = -1  # from which the model was called
    callers: list[str] = []  # the Python modules of the libraries between that line and the model
    # In the steps whose fetches were all seen, how many those are, and the samples that loaders gave them.
    fetching_steps: Annotated[int, Meta(ge=0, lt=2**62)] = 0
    fetched: Annotated[float, Meta(ge=0, lt=2**62)] = 0.0
    zipped: int = 0  # those of them with batches from several loaders
    hands_out: bool = False  # the rest of each batch's work is a loop of its own, which decodes

    @property
    def decodes(self) -> bool:
        """Whether this alone shows that each step adds a token."""
        return _mostly(self.lengthened, min(self.steps, IN_A_ROW)) or any(
            name.startswith(GENERATES) for name in self.callers
        )

    @property
    def may_decode(self) -> bool:
        """Also where each step is given one new id for each row, as with a cache."""
        return self.decodes or _mostly(self.columns, self.steps)

    @property
    def is_whole_text(self) -> bool:
        return bool(self.ids) and not self.more_ids


def _mostly(count: int, steps: int) -> bool:
    return count >= max(_LEAST_LENGTHENED, steps * 3 // 4)
