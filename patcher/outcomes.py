"""What became of a patch."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path

from codemods.patches import Candidate, Edit, Patch, apply_edits
from codemods.project import Project
from codemods.rules import RULES
from codemods.source import Source
from patcher.verify.verdicts import Evidence

DECLINED = "you declined it"
NOT_REVIEWED = "you quit before taking it"


class Answer(Enum):
    """What a person says to a patch."""

    YES = "yes"
    NO = "no"
    ALL = "all"
    QUIT = "quit"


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
    taken = set[Edit]()
    spans: dict[Path, list[tuple[int, int]]] = {}
    settled = []
    for outcome in outcomes:
        edits = () if outcome.held_back else outcome.candidate.edits
        if any(edit in taken or _overlaps(edit, spans.get(edit.path, ())) for edit in edits):
            outcome, edits = replace(outcome, held_back="another patch changes the same text; run kpatch again"), ()
        taken.update(edits)
        for edit in edits:
            insort(spans.setdefault(edit.path, []), (edit.start, edit.end))
        settled.append(outcome)
    return settled


def _overlaps(edit: Edit, spans: Sequence[tuple[int, int]]) -> bool:
    """`spans` are sorted and disjoint, so the last that starts before the edit's end reaches furthest."""
    earlier = bisect_left(spans, (edit.end, 0))
    return earlier > 0 and edit.start < spans[earlier - 1][1]


def patched_sources(project: Project, outcomes: Sequence[Outcome]) -> dict[Path, Source]:
    """The new text of each file, with every patch that is not held back. A rule's edits follow the earlier rules'."""
    sources = {path: project.source(path) for path in dict.fromkeys(edit.path for edit in accepted_edits(outcomes))}
    for rule in RULES:
        by_path: dict[Path, list[Edit]] = {}
        for edit in accepted_edits(outcome for outcome in outcomes if outcome.patch.rule == rule):
            by_path.setdefault(edit.path, []).append(edit)
        for path, edits in by_path.items():
            sources[path] = replace(sources[path], text=apply_edits(sources[path].text, edits))
    return sources


def patched_files(project: Project, outcomes: Sequence[Outcome]) -> dict[Path, bytes]:
    """The bytes that were checked, before any formatter."""
    return {path: source.encode() for path, source in patched_sources(project, outcomes).items()}
