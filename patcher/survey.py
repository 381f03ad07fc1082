"""From paths to findings and candidate patches. Nothing here runs the repository's code."""

import gc
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from rich.console import Console

from codemods.findings import Finding, Skipped
from codemods.ignores import Ignore
from codemods.limits import RECURSION
from codemods.parts import Reading, read_parts, shared_helpers, split
from codemods.patches import KernelId, Patch
from codemods.project import Project
from codemods.request import Form, Request
from codemods.rules import RULES
from codemods.search import unused_ignores, written_ignores
from patcher import git
from patcher.discovery import open_workspace
from patcher.errors import KpatchError
from patcher.journal import interruptions
from patcher.processes import cores, run_all
from patcher.report.paths import shown
from patcher.report.progress import progress
from patcher.report.text import say
from patcher.settings import Settings, nearest
from patcher.since import Version, base_commit, new_among

_FEW_PARTS = 16
_MANY_PARTS = 100


@dataclass(frozen=True)
class Survey:
    project: Project
    request: Request
    patches: list[Patch]
    skipped: list[Skipped]
    unused: list[Ignore] = field(default_factory=list)
    """The ignore comments that cover no finding."""
    settings: Settings = field(default_factory=Settings)
    kernels: Mapping[KernelId, frozenset[Path]] = field(default_factory=dict)
    """All that were read, each with the files of its code and its launches."""
    hidden: int = 0
    """How many `possible` findings were not asked for. Counted only where there is no other finding."""

    @property
    def all_skipped(self) -> list[Skipped]:
        """With the kernels whose patches have failed to be planned since."""
        return [*self.skipped, *dict.fromkeys(self.project.unplanned)]

    @property
    def unread(self) -> list[Skipped]:
        return [item for item in self.all_skipped if item.unread]

    @property
    def findings(self) -> list[Finding]:
        return sorted((finding for patch in self.patches for finding in patch.findings), key=lambda f: f.place)


def selected_rules(select: str | None, default: Sequence[str] = tuple(RULES)) -> list[str]:
    rules = list(default) if select is None else list(dict.fromkeys(name.strip() for name in select.split(",")))
    if unknown := [name for name in rules if name not in RULES]:
        raise KpatchError(f"unknown rule {unknown[0]!r}; the rules are: {', '.join(RULES)}")
    return rules


def survey(
    paths: Sequence[Path],
    select: str | None,
    possible: bool,
    fixes: bool,
    *,
    since: str | None = None,
    force_exclude: bool = False,
    count_hidden: bool = False,
    whole: bool = False,
    form: Form | None = None,
    kernels: Sequence[str] = (),
) -> Survey:
    settings = nearest(paths)
    rules = selected_rules(select, settings.select)
    root = git.repository_of(paths, "--since") if since is not None else None
    commit = base_commit(since, root, paths) if root and since is not None else None
    # Syntax trees are millions of objects that all stay alive, and scanning them for cycles doubles the time.
    gc.disable()
    sys.setrecursionlimit(max(RECURSION, sys.getrecursionlimit()))
    try:
        workspace = open_workspace(paths, settings, force_exclude)
        request = Request(workspace.paths, possible, fixes, settings.model, whole=whole, kernels=tuple(kernels))
        # A dry run takes each patch's first candidate, and beside a check it costs little to plan the others.
        request = replace(request, alternatives=False, form=form or settings.form, grid_form=settings.grid_form)
        found = _read(workspace.project, request, rules, settings)
        found = replace(found, skipped=[*found.skipped, *workspace.left_out])
        then = git.project_at(commit, root, found.project, True) if root and commit else None
        if root and commit and then:
            left_out = git.changed_among([item.path for item in workspace.left_out], commit, root)
            found = _new_since(found, rules, then, left_out)
        found = only_named(found)
        if count_hidden and not possible and found.kernels and not found.findings:
            found = replace(found, hidden=_count_possible(found, rules, then))
        return replace(found, skipped=[*found.skipped, *interruptions(workspace.paths)])
    finally:
        gc.freeze()
        gc.set_threshold(200_000)
        gc.enable()


def _read(project: Project, request: Request, rules: Collection[str], settings: Settings) -> Survey:
    def near(request: Request, rules: Collection[str], paths: Collection[Path]) -> list[Patch]:
        homes = {kernel.path for kernel, files in reading.files.items() if not files.isdisjoint(paths)}
        return _read_in_parts(project, request, rules, homes).patches

    reading = _read_in_parts(project, request, rules, request.paths)
    unused = unused_ignores(project, request, rules, near)
    skipped = _each_once(item for item in (*reading.skipped, *project.unread) if item.path in request.paths)
    # What a comment would cover in an unread kernel is not known.
    unused = [ignore for ignore in unused if not any(_excuses(ignore, item) for item in skipped)]
    request = replace(request, shared=shared_helpers(reading))
    kernels = {kernel: reading.files[kernel] for kernel in reading.runs}
    return Survey(project, request, reading.patches, excused(skipped, project), unused, settings, kernels)


def only_named(found: Survey) -> Survey:
    """Under `--kernel`. A patch keeps all of its edits, since they stand or fall together."""
    request = found.request
    if not request.kernels:
        return found
    skipped = [*filter(request.concerns, found.skipped)]
    if request.launches is None and not any(item.unread for item in skipped):
        refuse_unmatched(request.kernels, [*(k.name for k in found.kernels), *(s.kernel or "" for s in skipped)])
    patches = _keeping(found.patches, lambda finding: request.names(finding.kernel))
    return replace(found, patches=patches, skipped=skipped, unused=[])


def refuse_unmatched(globs: Iterable[str], names: Collection[str], among: str = "in the given paths") -> None:
    """A misspelled name must not pass for a clean kernel."""
    for glob in globs:
        if not any(fnmatchcase(name, glob) for name in names):
            raise KpatchError(f"--kernel {glob}: no kernel {among} has such a name")


def _keeping(patches: Iterable[Patch], wanted: Callable[[Finding], bool]) -> list[Patch]:
    return [kept for patch in patches if (kept := patch.keeping(wanted)).findings]


def _read_in_parts(project: Project, request: Request, rules: Collection[str], paths: Iterable[Path]) -> Reading:
    parts = split(project, paths, cores())
    if len(parts) > _MANY_PARTS:
        _warn_of_size(project, [path for part in parts for path in part])
    with progress("Reading kernels", len(parts) if len(parts) > _FEW_PARTS else None) as advance:
        return read_parts(project, request, rules, parts, partial(run_all, done=advance))


def _each_once(skipped: Iterable[Skipped]) -> list[Skipped]:
    """Only one part may have seen that a file holds a launch, and so is unread."""
    ordered = sorted(skipped, key=lambda item: (item.path, item.line, item.reason, item.unread))
    return list({(item.path, item.line, item.reason): item for item in ordered}.values())


def excused(skipped: Sequence[Skipped], project: Project) -> list[Skipped]:
    """A kernel with an ignore comment stays listed, and does not count as unread."""
    ignores = written_ignores(project, {item.path for item in skipped})
    return [replace(item, unread=False) if any(_excuses(i, item) for i in ignores) else item for item in skipped]


def _excuses(ignore: Ignore, item: Skipped) -> bool:
    return ignore.rule in RULES and ignore.path == item.path and item.line in ignore.lines


def _count_possible(found: Survey, rules: Collection[str], then: Project | None) -> int:
    request = replace(found.request, possible=True, fixes=False, shared=frozenset())
    patches = _read_in_parts(found.project, request, rules, request.paths).patches
    found = replace(found, request=request, patches=patches)
    return len(only_named(_new_since(found, rules, then, set()) if then else found).findings)


def _warn_of_size(project: Project, paths: Sequence[Path]) -> None:
    sizes: Counter[Path] = Counter()
    for path in paths:
        sizes[path.parent] += len(project.files[path])
    largest = ", ".join(f"{shown(folder)} ({size >> 20} MiB)" for folder, size in sizes.most_common(3))
    advice = "If they are generated, leave them out with the `exclude` setting."
    say(Console(stderr=True), f"{sizes.total() >> 20} MiB of kernels can take hours. Most are in {largest}. {advice}")


def _new_since(found: Survey, rules: Collection[str], then: Project, left_out: set[Path]) -> Survey:
    """Only the findings that `then` lacks, and the remarks on files that have changed. `left_out` are such too."""
    now = found.project
    changed = {path for path in (*now.files, *then.files) if then.files.get(path) != now.files.get(path)}
    homes = {kernel.path for kernel, files in found.kernels.items() if not files.isdisjoint(changed)}
    patches = _with_a_kernel_in(found.patches, homes)
    new: set[Finding] = set()
    if patches:
        # A kernel may have come from a file that is gone. One that was moved stands in `then` under both names.
        kept = {then.files[path] for path in then.files.keys() & now.files.keys()}
        gone = {path for path in then.files.keys() - now.files.keys() if then.files[path] not in kept}
        homes |= {kernel.path for patch in patches for kernel in patch.kernels} | (changed & found.request.paths) | gone
        request = replace(found.request, paths=frozenset(then.files.keys() & (found.request.paths | gone)), fixes=False)
        old = _read_in_parts(then, request, rules, homes & request.paths)
        current = _with_a_kernel_in(found.patches, homes)
        new = new_among(Version(now, current, found.kernels), Version(then, old.patches, old.runs))
    touched = left_out | changed
    return replace(
        found,
        patches=_keeping(patches, new.__contains__),
        skipped=[item for item in found.skipped if item.path in touched],
        unused=[ignore for ignore in found.unused if ignore.path in touched],
    )


def _with_a_kernel_in(patches: Iterable[Patch], paths: Collection[Path]) -> list[Patch]:
    return [patch for patch in patches if any(kernel.path in paths for kernel in patch.kernels)]
