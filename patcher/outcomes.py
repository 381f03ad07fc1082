"""What became of a patch."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from codemods.patches import Candidate, Patch
from codemods.triton.modules import Project
from patcher.verify.verdicts import Evidence


@dataclass(frozen=True)
class Outcome:
    patch: Patch
    candidate: Candidate
    """The one that passed, or else the one that came closest."""
    evidence: Evidence
    held_back: str | None = None
    """Why it is not written, and what would get it through."""


def patched_files(project: Project, outcomes: Iterable[Outcome]) -> dict[Path, bytes]:
    """The new bytes of each file, with every patch that is not held back."""
    edits = [edit for outcome in outcomes if not outcome.held_back for edit in outcome.candidate.edits]
    return {source.path: source.text.encode(source.encoding) for source in project.edited_sources(edits)}
