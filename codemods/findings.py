"""What a rule reports."""

from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from traceback import format_exception
from typing import NamedTuple

from codemods.limits import TOO_LARGE


class Confidence(Enum):
    LIKELY = "likely"
    """Sizes within the size model trigger it."""
    POSSIBLE = "possible"
    """It needs an unusual layout or one giant dimension."""


class Factor(NamedTuple):
    name: str
    example: int
    power: int = 1


class Reached(NamedTuple):
    """What a value comes to in a real launch."""

    operands: tuple[int, ...]
    sign: str
    value: int
    is_assumed: bool = False
    """It rests on an index that is not known, and that is taken to reach its tensor's end."""
    is_earlier: bool = False
    """These are of a value that it is computed from, which wraps first."""


@dataclass(frozen=True)
class Threshold:
    """A value passes `limit` where `scale` times its factors does. The examples are the first sizes that do."""

    limit: int
    factors: tuple[Factor, ...]
    scale: float
    bytes: int
    """How far into its tensor an offset of that size lies."""
    reached: Reached | None = None
    growth: float = 1
    """How many times a launch of usual sizes has to grow to get there."""


class Oversize(NamedTuple):
    """A grid's axis that can pass its limit."""

    axis: int
    confidence: Confidence
    threshold: Threshold
    counts_threads: bool = False
    """The limit is HIP's, on the axis's blocks times its threads."""


@dataclass(frozen=True)
class Limit:
    """Where an expression wraps, or where a grid's axis is refused."""

    threshold: Threshold
    tensor: str | None = None
    axis: str | None = None


@dataclass(frozen=True)
class Finding:
    rule: str
    path: Path
    line: int
    column: int
    kernel: str
    confidence: Confidence
    predicate: str
    no_fix: str | None = None
    """Why there is no automatic fix."""
    subject: str = ""
    """The code that the predicate is about, as the source spells it."""
    limits: tuple[Limit, ...] = ()

    @property
    def message(self) -> str:
        return f"{self.subject} {self.predicate}" if self.subject else self.predicate

    @property
    def identity(self) -> str:
        """What is at fault, in words that outlast a change to the wording or to the size model."""
        return " ".join([self.subject, *(limit.axis or limit.tensor or "" for limit in self.limits)])

    @property
    def fixable(self) -> bool:
        return self.no_fix is None

    @property
    def place(self) -> tuple[Path, int, int]:
        return self.path, self.line, self.column


@dataclass(frozen=True)
class Skipped:
    path: Path
    line: int
    reason: str
    unread: bool = True
    """Whether it may hide a fault that was asked about. A generated file does not, nor does one with no kernels."""
    kernel: str | None = None
    """The name of the one kernel that it is about, if there is one."""
    traceback: str = field(default="", compare=False)

    @classmethod
    def after(cls, error: Exception, path: Path, line: int = 1, kernel: str | None = None) -> "Skipped":
        """What an exception costs: one kernel if that is named, or else one file."""
        subject = kernel or "this file"
        if isinstance(error, TOO_LARGE):
            return cls(path, line, f"{subject} is too large to follow", kernel=kernel)
        cause = f"{type(error).__name__}: {error}"
        reason = f"internal error on {subject}, {cause}. Set KPATCH_DEBUG=1 for a traceback"
        return cls(path, line, reason, kernel=kernel, traceback="".join(format_exception(error)))
