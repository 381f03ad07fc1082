"""What a rule reports."""

from dataclasses import dataclass
from enum import Enum
from pathlib import Path


class Confidence(Enum):
    LIKELY = "likely"
    """Sizes within the size model trigger it."""
    POSSIBLE = "possible"
    """It needs an unusual layout or one giant dimension."""


@dataclass(frozen=True)
class Finding:
    rule: str
    path: Path
    line: int
    column: int
    kernel: str
    confidence: Confidence
    message: str
    no_fix: str | None = None
    """Why there is no automatic fix."""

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
