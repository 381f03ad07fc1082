"""What became of a patch."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from codemods.patches import Candidate, Edit, Patch
from codemods.project import Project
from codemods.rules import RULES
from patcher.verify.verdicts import Evidence


@dataclass(frozen=True)
class Outcome:
    patch: Patch
    candidate: Candidate
    """The one that passed, or else the one that came closest."""
    evidence: Evidence
    held_back: str | None = None
    """Why it is not written, and what would get it through."""


def accepted_edits(outcomes: Iterable[Outcome]) -> list[Edit]:
    return [edit for outcome in outcomes if not outcome.held_back for edit in outcome.candidate.edits]


def patched_files(project: Project, outcomes: Sequence[Outcome]) -> dict[Path, bytes]:
    """The new bytes of each file, with every patch that is not held back. A rule's edits follow the earlier rules'."""
    for rule in RULES:
        project = project.edited(accepted_edits(outcome for outcome in outcomes if outcome.patch.rule == rule))
    sources = map(project.source, dict.fromkeys(edit.path for edit in accepted_edits(outcomes)))
    return {source.path: source.encode() for source in sources}
