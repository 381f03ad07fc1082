"""Rejecting the patches whose kernels read wrong in the text that all of them leave."""

from collections.abc import Sequence
from dataclasses import replace

from codemods.patches import Edit
from codemods.project import Project
from codemods.request import Request
from codemods.rereading import objection
from patcher.outcomes import Outcome, accepted_edits
from patcher.processes import on_every_core
from patcher.verify.verdicts import Evidence, Verdict


def reread(project: Project, request: Request, outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Taking a patch out changes the text of its files, so the others in them are read once more."""
    outcomes, changed = list(outcomes), {edit.path for edit in accepted_edits(outcomes)}
    suspects = [index for index, outcome in enumerate(outcomes) if not outcome.held_back]
    while suspects:
        edits = accepted_edits(outcomes)
        if after := _edited(project, edits):
            reasons = _objections([outcomes[index] for index in suspects], edits, project, after, request)
            changed = set()
        else:
            broken = [_edited(project, outcomes[index].candidate.edits) is None for index in suspects]
            reasons = ["the patched text does not parse" if own or not any(broken) else None for own in broken]
        for index, reason in zip(suspects, reasons, strict=True):
            if reason:
                changed.update(outcomes[index].candidate.paths)
                outcomes[index] = replace(
                    outcomes[index], evidence=Evidence(Verdict.REJECTED, reason), held_back=reason
                )
        standing = (index for index, outcome in enumerate(outcomes) if not outcome.held_back)
        suspects = [index for index in standing if not changed.isdisjoint(outcomes[index].candidate.paths)]
    return outcomes


def _objections(
    outcomes: Sequence[Outcome], edits: Sequence[Edit], before: Project, after: Project, request: Request
) -> list[str | None]:
    if request.launches is not None:
        return [None] * len(outcomes)  # A patch changes their arguments, so the script is run again in its place.
    return on_every_core(lambda outcome: objection(outcome.patch, edits, before, after, request), outcomes)


def _edited(project: Project, edits: Sequence[Edit]) -> Project | None:
    try:
        return project.edited(edits)
    except SyntaxError:
        return None
