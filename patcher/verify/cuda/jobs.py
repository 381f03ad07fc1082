"""What a worker is sent for a CUDA kernel. A job is plain data, and holds the compiled code."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

PERIOD = 5 * 2**20
"""Under instrumentation a buffer repeats after this many bytes. It does not divide 2^32, so a wrap lands elsewhere."""
INDEX_MODULUS = 2**16
Triple = tuple[int, int, int]
Line = tuple[Path, int]


@dataclass(frozen=True)
class Slot:
    """Where a named value lies among a kernel's parameters. Bytes that no slot covers are zero."""

    name: str
    parameter: int
    offset: int
    format: str
    """As in the `struct` module. "P" is a pointer to the buffer of this name, or null if there is none."""


@dataclass(frozen=True)
class Program:
    """One instantiation of a kernel."""

    entry: str
    ptx: str
    """Its module without the other entries."""
    cubin: bytes
    slots: tuple[Slot, ...]


class Fill(Enum):
    RANDOM = "random"
    INDICES = "indices"
    """Element `i` holds `i % INDEX_MODULUS`."""
    ZEROS = "zeros"


@dataclass(frozen=True)
class Data:
    """What a buffer holds at the start. Its size is measured by a run under instrumentation."""

    dtype: str
    """As torch names it."""
    fill: Fill = Fill.RANDOM


@dataclass(frozen=True)
class Launch:
    program: int
    """An index into `Job.programs`."""
    grid: Triple
    block: Triple
    shared_bytes: int
    scalars: Mapping[str, int | float]


@dataclass(frozen=True)
class Trial:
    """One launch, as each version of the host code makes it."""

    buffers: Mapping[str, Data]
    original: Launch
    patched: Launch
    others: tuple[Launch, ...] = ()
    """Further launches of the patch with the same results: with a lower cap on the grid."""
    wide: Launch | None = None
    """The arm for large inputs, where one is chosen at launch. It is timed too, but has no budget."""


@dataclass(frozen=True)
class Window:
    """A few blocks of a launch that is too large to run. They see its true `blockIdx` and `gridDim`."""

    launch: Launch
    first: Triple
    count: Triple
    added: Mapping[str, int] = field(default_factory=dict)
    """A number to add to every element of an index buffer."""


@dataclass(frozen=True)
class Witness:
    """Every address in `far` differs from its address in `near` by a multiple of PERIOD, unless it wraps."""

    description: str
    buffers: Mapping[str, Data]
    near: Window
    """Of the original. Its results are the right answer."""
    control: Window | None
    """The original, moved too little to wrap. If it agrees with `near`, results do not depend on position."""
    far_original: Window
    far_patched: Window
    still_wraps: bool = False
    """By its arithmetic, `far_patched` wraps an offset that the patch claims to cure."""

    @property
    def blames_patch(self) -> bool:
        """Whether a difference in `far_patched` can be told from results that rightly depend on position."""
        return self.control is not None or self.still_wraps


@dataclass(frozen=True)
class Race:
    """Set where the original is racy, and so is no reference."""

    serial: bool
    """Whether its blocks can run one at a time, because none waits for another."""
    stress: tuple[Trial, ...]


@dataclass(frozen=True)
class Job:
    programs: tuple[Program, ...]
    trials: tuple[Trial, ...]
    lines: tuple[Line, ...] = ()
    """The changed lines. `Result.ran` holds the indices of those that a conclusive trial ran."""
    timings: tuple[Trial, ...] = ()
    """At rising sizes. The first that fills the GPU and lasts long enough is timed, or else the last that runs."""
    witnesses: tuple[Witness, ...] = ()
    oversized: tuple[Trial, ...] = ()
    """Launches whose grid is too long for the original, one for each axis."""
    race: Race | None = None
    max_slowdown: float = 0.0
    """In percent."""
