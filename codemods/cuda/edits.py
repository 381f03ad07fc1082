"""A patch's edits must not overlap, and must stay inside the given paths."""

from collections.abc import Iterable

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
