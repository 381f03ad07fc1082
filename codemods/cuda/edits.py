"""A patch's edits must not overlap, and must stay inside the given paths. What they make is read again."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from codemods.cuda.analysis import Analysis
from codemods.patches import Edit, NoFix, apply_edits
from codemods.request import Request


def checked(edits: Iterable[Edit], request: Request) -> tuple[Edit, ...]:
    edits = tuple(edits)
    if outside := sorted({edit.path for edit in edits} - request.paths):
        raise NoFix(f"{outside[0].name} would have to change too, and is outside the given paths")
    try:
        for path in {edit.path for edit in edits}:
            apply_edits("", (edit for edit in edits if edit.path == path))
    except ValueError:
        raise NoFix("its edits would overlap each other") from None
    return edits


def read_again(analysis: Analysis, edits: Sequence[Edit]) -> tuple[Analysis, dict[Path, str]]:
    """The project under `edits`, and the texts that they change."""
    originals = [analysis.sources.file(path).source for path in {edit.path for edit in edits}]
    texts = {s.path: apply_edits(s.text, (edit for edit in edits if edit.path == s.path)) for s in originals}
    return Analysis(analysis.sources.replaced(replace(s, text=texts[s.path]) for s in originals)), texts
