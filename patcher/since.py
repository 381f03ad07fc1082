"""`--since`: the findings that a base revision does not have."""

import os
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import combinations
from pathlib import Path

from codemods.findings import Finding
from patcher import git

_Trait = Callable[[Finding], Hashable]


def base_commit(revision: str, root: Path, paths: Sequence[Path]) -> str | None:
    """None where every finding is new.

    pre-commit passes one set of arguments to a commit, to a range of commits and to `--files`. HEAD is the base of
    only the first.
    """
    if revision == "HEAD" and git.is_unborn(root):
        return None
    if revision == "HEAD" and os.environ.get("PRE_COMMIT"):
        revision = os.environ.get("PRE_COMMIT_FROM_REF") or revision
        named = [path.resolve() for path in paths if path.is_file()]
        if revision == "HEAD" and not git.changed_among(named, revision, root).issuperset(named):
            return None
    return git.fork_point(root, revision)


def new_among(now: Sequence[Finding], then: Sequence[Finding]) -> set[Finding]:
    """Each old finding excuses one of today's. The closest pairs are made first, so a copy of an old fault is new."""
    left, unpaired = list(now), set(range(len(then)))
    for trait in _TRAITS:
        waiting: dict[Hashable, list[int]] = {}
        for index in sorted(unpaired, reverse=True):
            old = then[index]
            for axes in _subsets(_axes(old)):
                waiting.setdefault((old.rule, axes, trait(old)), []).append(index)
        left = [new for new in left if not _takes_one(waiting.get((new.rule, _axes(new), trait(new)), []), unpaired)]
    return set(left)


def _takes_one(candidates: list[int], unpaired: set[int]) -> bool:
    while candidates:
        if (index := candidates.pop()) in unpaired:
            unpaired.remove(index)
            return True
    return False


def _axes(finding: Finding) -> tuple[str, ...]:
    return tuple(limit.axis for limit in finding.limits if limit.axis)


def _subsets(axes: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """A launch that has lost one of its long axes has no new fault."""
    return (subset for size in range(len(axes) + 1) for subset in combinations(axes, size))


def _tensors(finding: Finding) -> Hashable:
    return tuple(limit.tensor for limit in finding.limits if limit.tensor) or finding.subject


def _shape(finding: Finding) -> str:
    """Its expression, with the names left out."""
    return re.sub(r"\w+", "_", finding.subject)


_TRAITS: tuple[_Trait, ...] = (
    lambda f: (f.path, f.kernel, f.subject, _tensors(f)),
    lambda f: (f.kernel, f.subject),
    # The offset was rewritten, or its variables were renamed.
    lambda f: (f.kernel, _tensors(f)),
    lambda f: (f.kernel, _shape(f)),
    # The kernel was renamed, or the finding lies in a helper that bears another caller's name.
    lambda f: (f.path, f.subject),
    lambda f: (f.subject, _tensors(f)),
)
