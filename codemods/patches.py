"""What a rule proposes: edits that stand or fall together."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from codemods.findings import Finding


@dataclass(frozen=True)
class Edit:
    """Replace `text[start:end]` of a file. Insertions at one offset keep the order they are listed in."""

    path: Path
    start: int
    end: int
    text: str


@dataclass(frozen=True, order=True)
class KernelId:
    """Names one function in both the original and the patched text, where its line may differ."""

    path: Path
    name: str
    ordinal: int = 0
    """How many jit functions of the same name come before it in the file."""


@dataclass(frozen=True)
class Candidate:
    """One way to cure all of a patch's findings."""

    summary: str
    edits: tuple[Edit, ...]

    @property
    def paths(self) -> tuple[Path, ...]:
        return tuple(sorted({edit.path for edit in self.edits}))


@dataclass(frozen=True)
class Patch:
    rule: str
    findings: tuple[Finding, ...]
    kernels: tuple[KernelId, ...]
    """Every kernel whose code changes; a changed helper brings in all its callers."""
    candidates: tuple[Candidate, ...]
    """Simplest first."""


def apply_edits(text: str, edits: Iterable[Edit]) -> str:
    pieces, done = [], 0
    for edit in sorted(edits, key=lambda edit: (edit.start, edit.end)):
        if edit.start < done:
            raise ValueError(f"overlapping edits in {edit.path}")
        pieces += [text[done : edit.start], edit.text]
        done = edit.end
    return "".join([*pieces, text[done:]])
