"""Reading patched text again. A patch must remove its own findings, and bring no others."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from codemods.findings import Finding
from codemods.patches import Edit, Patch
from codemods.project import Project, is_cpp
from codemods.request import Request
from codemods.rules import RULES
from codemods.search import patches_for
from codemods.triton.analysis import kernel_named

_Line = tuple[str, Path, int]
"""A rule, and a line of the text before the patch."""


def objection(patch: Patch, edits: Sequence[Edit], before: Project, after: Project, request: Request) -> str | None:
    """Why `patch` may not be offered. `edits` are all that make `after` of `before`, other patches' too."""
    remaining = _findings(patch, after, request)
    if remaining is None:
        return "the patched kernel cannot be read"
    earlier = (_findings(patch, before, request) or ()) if remaining else ()
    claimed = {_line(finding) for finding in earlier if finding.rule == patch.rule and finding.fixable}
    left_alone = {_line(finding) for finding in earlier if finding.rule != patch.rule or not finding.fixable}
    for finding in remaining:
        line = _line_before(finding, edits, before, after)
        if line not in left_alone:
            harm = "leaves its finding" if line in claimed else f"brings a new {finding.rule} finding"
            return f"it {harm} at {finding.path.name}:{line[2]}: {finding.message}"
    return None


def _findings(patch: Patch, project: Project, request: Request) -> list[Finding] | None:
    """Under every rule, whichever were selected. None if a kernel is gone."""
    names = (*patch.kernels, *patch.context)
    kernels = [kernel for name in names if not is_cpp(name.path) and (kernel := kernel_named(project, name))]
    native = [found for name in names if is_cpp(name.path) and (found := project.cuda.named(name))]
    if len(kernels) + len(native) < len(names):
        return None
    request = replace(request, fixes=False, whole=False, context=frozenset(patch.context))
    patches = patches_for(project, kernels, native, request, RULES)
    own = (other for other in patches if not set(other.kernels).isdisjoint(patch.kernels))
    return [finding for other in own for finding in other.findings]


def _line(finding: Finding) -> _Line:
    return finding.rule, finding.path, finding.line


def _line_before(finding: Finding, edits: Sequence[Edit], before: Project, after: Project) -> _Line:
    offset = after.source(finding.path).line_start(finding.line) + finding.column - 1
    offset = _offset_before(offset, (edit for edit in edits if edit.path == finding.path))
    return finding.rule, finding.path, before.source(finding.path).line_at(offset)


def _offset_before(offset: int, edits: Iterable[Edit]) -> int:
    """Text that an edit wrote counts as the place where that edit starts."""
    for edit in sorted(edits, key=lambda edit: (edit.start, edit.end)):
        if offset < edit.start:
            break
        if offset < edit.start + len(edit.text):
            return edit.start
        offset -= len(edit.text) - (edit.end - edit.start)
    return offset
