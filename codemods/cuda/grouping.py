"""From the fixes of single kernels to patches, which must not overlap and must stay inside the given paths."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from codemods.patches import Edit, NoFix, apply_edits
from codemods.request import Request

Item = TypeVar("Item")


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


def grouped(items: Sequence[Item], keys: Callable[[Item], Iterable[object]]) -> list[list[Item]]:
    """Items that share a key, directly or through others."""
    groups: list[tuple[set[object], list[int]]] = []
    for index, item in enumerate(items):
        own = set(keys(item))
        joined = [group for group in groups if not own.isdisjoint(group[0])]
        groups = [group for group in groups if own.isdisjoint(group[0])]
        groups.append((own.union(*(keys_ for keys_, _ in joined)), [index, *(i for _, held in joined for i in held)]))
    return [[items[index] for index in sorted(held)] for _, held in groups]
