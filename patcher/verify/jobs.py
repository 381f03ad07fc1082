"""What a worker is sent. A job is plain data, and needs nothing of the analysis that planned it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

ENDLESS = 2**40
TURN = "kpatch_turn"
"""The parameter that a serial kernel adds: a counter, from zero, of whose turn it is."""


@dataclass(frozen=True)
class Lifted:
    """A kernel with the helpers and constants that it uses, cut out of its project."""

    modules: Mapping[str, str]
    entry: str
    function: str
    import_root: str
    """Where the real package is found, for a name that could not be lifted."""


@dataclass(frozen=True)
class DType:
    name: str


Scalar = int | float | str | DType | tuple["Scalar", ...] | None


@dataclass(frozen=True)
class Column:
    """Row `i` of an index tensor holds `start + step * (i // divisor % modulus)`."""

    start: int = 0
    step: int = 1
    divisor: int = 1
    modulus: int = ENDLESS
    sentinel: int | None = None
    """What every other row holds instead."""


@dataclass(frozen=True)
class Buffer:
    dtype: str
    size: int = 1
    """Elements from the pointer on."""
    before: int = 0
    """Elements below the pointer."""
    columns: tuple[Column, ...] = ()
    """With none, it holds seeded random data."""
    written: bool = False
    positive: bool = False


@dataclass(frozen=True)
class Call:
    grid: tuple[int, ...]
    scalars: Mapping[str, Scalar]
    options: Mapping[str, Scalar] = field(default_factory=dict)


@dataclass(frozen=True)
class Trial:
    """One launch, as each version of the host code makes it."""

    buffers: Mapping[str, Buffer]
    original: Call
    patched: Call
    unseen: Call | None = None
    """The patched kernel as an unpatched launch calls it, where that differs: its added parameters take defaults."""
    recording: str | None = None
    """The file that holds the buffers of a recorded launch."""
    others: tuple[Call, ...] = ()
    """Further calls of the patched kernel with the same results: with a lower cap on the grid, and with none."""

    @property
    def patched_calls(self) -> list[Call]:
        return [call for call in (self.patched, self.unseen, *self.others) if call]

    @property
    def is_as_before(self) -> bool:
        """Whether the patched launch is the original's, with any added flag off."""
        before, after = self.original, self.patched
        shared = all(after.scalars.get(name) == value for name, value in before.scalars.items())
        widens = any(value is True for name, value in after.scalars.items() if name not in before.scalars)
        return shared and not widens and (before.grid, before.options) == (after.grid, after.options)


@dataclass(frozen=True)
class Placement:
    """Where a buffer's data lies, in elements from its pointer: at `shift + k * period` for each `k` in `copies`."""

    shift: int = 0
    period: int = 0
    copies: range = range(1)


@dataclass(frozen=True)
class Spread:
    """A small launch's data, laid out over a large range of addresses."""

    trial: Trial
    placements: Mapping[str, Placement]


@dataclass(frozen=True)
class Witness:
    description: str
    compact: Trial
    """The original's results here are the right answer for each spread."""
    control: Spread
    """Too small to wrap. Only results that the original gets right here are compared."""
    far: Spread
    edge: Spread | None
    """The largest spread for which the launch still chooses 32 bits."""
    racing: tuple[str, ...] = ()
    """Outputs that may depend on the order of programs there, which a loop changes. They cannot reject a patch."""


@dataclass(frozen=True)
class Oversized:
    """A launch whose grid is too long for the original."""

    trial: Trial
    flattened: Lifted
    """The original with all its programs laid along x, which gives the right answer."""


@dataclass(frozen=True)
class HostCode:
    """Expressions that the patch adds to a launch, over names that stand for numbers, tuples or (None) tensors."""

    expression: str
    names: Mapping[str, Scalar]


@dataclass(frozen=True)
class Ordering:
    """What the machine code of one atomic has to show."""

    call: str
    """Its text in the lifted source."""
    acquires: bool
    releases: bool
    barrier: bool


@dataclass(frozen=True)
class Protocol:
    orderings: tuple[Ordering, ...]
    runnable: bool
    """False where it waits for, or signals, another kernel."""
    serial: Lifted | None
    """The patched kernel with its blocks taking turns, where no block waits for a later one."""
    stress: tuple[Trial, ...] = ()


@dataclass(frozen=True)
class Job:
    original: Lifted
    patched: Lifted
    trials: tuple[Trial, ...]
    timings: tuple[tuple[Trial, ...], ...] = ()
    """Variants of the kernel, each at rising sizes. The first that compiles is timed, at a size that fills the GPU."""
    witnesses: tuple[Witness, ...] = ()
    oversized: Oversized | None = None
    host_code: HostCode | None = None
    protocol: Protocol | None = None
    """Set where the original is racy, and so is no reference."""
    max_slowdown: float = 0.0
    """In percent."""
    always_time: bool = False
    """Time even identical machine code, which is how the noise of the timing is measured."""
