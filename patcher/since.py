"""`--since`: the findings that a base revision does not have."""

import os
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

from codemods.findings import Finding
from codemods.patches import KernelId, Patch
from codemods.project import Project, is_cpp
from codemods.triton.kernels import find_function
from patcher import git

_Name = tuple[Path, str]
"""A kernel's file and name. Its place among its overloads changes when one is added."""


@dataclass(frozen=True)
class Version:
    project: Project
    patches: Sequence[Patch]
    kernels: Collection[KernelId]
    """With those that have no finding."""


@dataclass(frozen=True, eq=False)
class _Fault:
    finding: Finding
    kernel: KernelId
    sharers: frozenset[_Name]
    """The kernels that its patch changes, such as all callers of the helper that it lies in."""
    has_counterpart: bool
    """Whether the other version has its kernel too."""


_Trait = Callable[[Finding], Hashable]
_Kinship = Callable[[_Fault, _Fault], bool]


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


def new_among(now: Version, then: Version) -> set[Finding]:
    """Each old finding excuses one of today's. The closest pairs are made first, so a copy of an old fault is new."""
    left, unpaired = _faults(now, then.kernels), dict.fromkeys(_faults(then, now.kernels))
    for trait, are_kin in _pairings(now.project):
        waiting: dict[Hashable, list[_Fault]] = {}
        for old in unpaired:
            for axes in _subsets(_axes(old.finding)):
                waiting.setdefault((old.finding.rule, axes, trait(old.finding)), []).append(old)
        for new in list(left):
            alike = waiting.get((new.finding.rule, _axes(new.finding), trait(new.finding)), ())
            if excuse := next((old for old in alike if old in unpaired and are_kin(old, new)), None):
                del unpaired[excuse]
                left.remove(new)
    return {new.finding for new in left}


def _faults(version: Version, others: Iterable[KernelId]) -> list[_Fault]:
    known, faults = {*map(_name, others)}, []
    for patch in version.patches:
        sharers = frozenset(map(_name, patch.kernels))
        for finding in patch.findings:
            kernel = patch.kernel_of(finding)
            faults.append(_Fault(finding, kernel, sharers, _name(kernel) in known))
    return faults


def _pairings(now: Project) -> Iterator[tuple[_Trait, _Kinship]]:
    """What two findings have in common, and how their kernels must be related. The closest come first."""

    def has_renamed_tensors(old: _Fault, new: _Fault) -> bool:
        """While its tensor is still there, an offset of that shape into another one is another fault."""
        related = _is_same_kernel(old, new) or _is_successor(old, new)
        return related and _words(now, new.kernel).isdisjoint(limit.tensor for limit in old.finding.limits)

    yield (lambda f: (f.kernel, f.subject, _tensors(f))), _is_same_kernel
    yield (lambda f: (f.kernel, f.subject)), _is_same_kernel
    # The offset was rewritten, or its variables were renamed.
    yield (lambda f: (f.kernel, _tensors(f))), _is_same_kernel
    # The kernel was moved.
    yield (lambda f: (f.kernel, f.subject)), _is_successor
    yield (lambda f: (f.kernel, _tensors(f))), _is_successor
    yield (lambda f: (f.kernel, _shape(f))), has_renamed_tensors
    # A finding in a helper bears the name of its first caller, which may be another now.
    yield (lambda f: (f.path, f.subject)), _share_code
    # The kernel was renamed.
    yield (lambda f: (f.path, f.subject)), _is_successor
    yield (lambda f: (f.subject, _tensors(f))), _is_successor
    yield (lambda f: (f.path, _shape(f), _tensors(f))), _is_successor
    yield (lambda f: (f.path, _shape(f))), has_renamed_tensors


def _is_same_kernel(old: _Fault, new: _Fault) -> bool:
    return _name(old.kernel) == _name(new.kernel)


def _is_successor(old: _Fault, new: _Fault) -> bool:
    """One kernel has gone and the other has come. Mending a kernel that stays earns no fault in another."""
    return not old.has_counterpart and not new.has_counterpart


def _share_code(old: _Fault, new: _Fault) -> bool:
    return not old.sharers.isdisjoint(new.sharers)


def _name(kernel: KernelId) -> _Name:
    return kernel.path, kernel.name


def _words(project: Project, kernel: KernelId) -> set[str]:
    if is_cpp(kernel.path):
        native = project.cuda.named(kernel)
        return set(re.findall(r"\w+", native.function.syntax.text)) if native else set()
    function = find_function(project, kernel)
    return set(function.parameters) if function else set()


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
