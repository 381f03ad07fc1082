"""Bundling patches so that one person can review each pull request."""

from collections.abc import Sequence
from pathlib import Path

from codemods.groups import grouped
from codemods.project import is_cpp
from patcher.outcomes import Outcome

MAX_PATCHES = 12
Group = list[Outcome]


def inseparable(outcomes: Sequence[Outcome]) -> list[Group]:
    """Patches that share a file or a kernel were made and checked on top of each other."""
    return sorted(grouped(outcomes, lambda o: (*o.candidate.paths, *o.patch.kernels)), key=_first_path)


def bundled(parts: Sequence[Group]) -> list[Group]:
    """Parts with the same rules and language go together. A folder is split only if it is too large by itself."""
    kinds: dict[object, dict[Path, list[Group]]] = {}
    for part in sorted(parts, key=lambda part: _first_path(part).parent):
        kind = frozenset(outcome.patch.rule for outcome in part), is_cpp(_first_path(part))
        kinds.setdefault(kind, {}).setdefault(_first_path(part).parent, []).append(part)
    groups: list[Group] = []
    for folders in kinds.values():
        groups.append([])
        for folder in folders.values():
            for index, part in enumerate(folder):
                needed = len(part) if index else sum(map(len, folder))
                if groups[-1] and len(groups[-1]) + needed > MAX_PATCHES:
                    groups.append([])
                groups[-1] += part
    return groups


def _first_path(group: Group) -> Path:
    return min(path for outcome in group for path in outcome.candidate.paths)
