"""What `kpatch diagnose` concludes about a command."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

from codemods.findings import Finding
from patcher.diagnose.journal import Launch

Place = tuple[Path, int]


class Reason(str, Enum):
    WRAP = "offset-wrapped"
    GRID = "grid-too-large"
    INDEX = "index-out-of-range"
    BOUNDS = "out-of-bounds"
    """None of the three above, but a lane is seen to leave its tensor."""


class Ending(str, Enum):
    PASSED = "passed"
    FAULT = "fault"
    OTHER_FAILURE = "other-failure"
    INTERRUPTED = "interrupted"


@dataclass(frozen=True)
class Remedy:
    command: str | None = None
    no_fix: str | None = None


@dataclass(frozen=True)
class Cause:
    reason: Reason
    kernel: str
    message: str
    place: Place | None
    evidence: Mapping[str, object]
    remedy: Remedy
    launch: Launch | None = None
    crashed: bool = False

    @property
    def identity(self) -> tuple[object, ...]:
        return self.reason, self.kernel, self.place


@dataclass
class Run:
    status: int | None
    """Negative for a signal. None where it was interrupted."""
    ending: Ending
    error: str | None = None
    kernel: str | None = None
    launch: Launch | None = None
    """The launch that failed, or that was running at an interrupt."""
    last_launch: Launch | None = None
    causes: list[Cause] = field(default_factory=list)
    """That of the crash comes first."""
    ruled_out: dict[Reason, str] = field(default_factory=dict)
    not_ruled_out: dict[Reason, str] = field(default_factory=dict)
    leads: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    examined: int = 0
    sanitized: bool = False

    @property
    def has_fault(self) -> bool:
        return self.ending is Ending.FAULT or bool(self.causes)

    @property
    def is_explained(self) -> bool:
        return any(cause.crashed for cause in self.causes)

    @property
    def culprit(self) -> tuple[object, ...] | None:
        """Equal for two runs in which the same launch is to blame. None if no launch is known to be."""
        if self.kernel:
            return self.kernel, self.launch and self.launch.site
        if self.causes and self.ending is not Ending.FAULT:
            return self.causes[0].kernel, self.causes[0].launch and self.causes[0].launch.site
        return None


@dataclass(frozen=True)
class Diagnosis:
    command: Sequence[str]
    runs: Sequence[Run]
    interrupted: bool = False

    @property
    def faulty(self) -> list[Run]:
        return [run for run in self.runs if run.has_fault]

    @property
    def counted(self) -> list[Run]:
        """A run that was cut short before any fault says nothing about the rate."""
        return [run for run in self.runs if run.has_fault or run.ending is not Ending.INTERRUPTED]

    @property
    def same_launch(self) -> bool | None:
        """None with fewer than two faults, or where one of them has no launch to compare."""
        culprits = [run.culprit for run in self.faulty]
        if len(set(culprits) - {None}) > 1:
            return False
        return True if len(culprits) > 1 and None not in culprits else None
