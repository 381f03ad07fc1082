"""What became of a patch."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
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


def without_clashes(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Patches of one rule are made on the same text, so two that change one place cannot both be written."""
    taken: dict[Path, list[Edit]] = {}
    settled = []
    for outcome in outcomes:
        edits = () if outcome.held_back else outcome.candidate.edits
        if any(a == b or (a.start < b.end and b.start < a.end) for a in edits for b in taken.get(a.path, ())):
            outcome, edits = replace(outcome, held_back="another patch changes the same text; run kpatch again"), ()
        for edit in edits:
            taken.setdefault(edit.path, []).append(edit)
        settled.append(outcome)
    return settled


def patched_files(project: Project, outcomes: Sequence[Outcome]) -> dict[Path, bytes]:
    """The new bytes of each file, with every patch that is not held back. A rule's edits follow the earlier rules'."""
    for rule in RULES:
        project = project.edited(accepted_edits(outcome for outcome in outcomes if outcome.patch.rule == rule))
    sources = map(project.source, dict.fromkeys(edit.path for edit in accepted_edits(outcomes)))
    return {source.path: source.encode() for source in sources}
