"""Checking the kernel changes that a person made since a git revision."""

import ast
import os
import subprocess
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from codemods.cuda import analysis, overflows
from codemods.cuda.files import SUFFIXES
from codemods.cuda.protocols import find_protocols
from codemods.patches import KernelId
from codemods.project import Project, is_cpp
from codemods.sizes import SizeModel
from codemods.triton.analysis import Kernel, kernel_named, kernels_in
from codemods.triton.overflows import find_overflows
from patcher.discovery import Workspace, repository_root
from patcher.errors import KpatchError
from patcher.report.paths import shown
from patcher.runs.recordings import record
from patcher.verify.checker import Checker
from patcher.verify.cuda import changes as cuda
from patcher.verify.lift import lift
from patcher.verify.plan.planner import Change
from patcher.verify.policy import NOT_CHECKED, Policy, shortfall
from patcher.verify.pool import Pool
from patcher.verify.verdicts import Evidence, Verdict


@dataclass(frozen=True)
class Judged:
    kernel: KernelId
    evidence: Evidence
    shortfall: str | None


def compare_with(revision: str, root: Path, workspace: Workspace, policy: Policy, possible: bool) -> list[Judged]:
    now = workspace.project
    then = _project_at(revision, root, now)
    pairs = [
        (kernel_named(then, kernel.function.id), kernel)
        for kernel in kernels_in(now, sorted(p for p in workspace.paths if not is_cpp(p)))
    ]
    changed = [(old, new) for old, new in pairs if old and _code(then, old) != _code(now, new)]
    native = _native_changes(then, workspace, possible)
    ids = [new.function.id for _, new in changed]
    if policy.bar is Verdict.UNCHECKED or not (changed or native):
        return [Judged(kernel, NOT_CHECKED, None) for kernel in (*ids, *(change.patched.id for change in native))]
    with ExitStack() as stack:
        recorded = stack.enter_context(record(policy.command, now, ids)) if policy.command else {}
        checker = stack.enter_context(closing(Checker(stack.enter_context(Pool(len(changed) + len(native))), policy)))

        def judge(pair: tuple[Kernel, Kernel]) -> Judged:
            with checker.analysis:
                before, after = (find_overflows(kernel, SizeModel(), possible) for kernel in pair)
            kernel = pair[1].function.id
            # The command ran today's host code, so its launches fit the old kernel only if that code is the same.
            replayable = (
                _host_code(pair[0]) == _host_code(pair[1])
                and pair[0].flow.parameters.keys() == pair[1].flow.parameters.keys()
            )
            launches = recorded.get(kernel, ()) if replayable else ()
            evidence = checker.check(Change(*pair, then, now, before, not after.risks, launches))
            return Judged(kernel, evidence, shortfall(evidence, checker.bar))

        def judge_native(change: cuda.Change) -> Judged:
            evidence, kernel = checker.check_native(change), change.patched.id
            return Judged(kernel, evidence, shortfall(evidence, checker.bar_for(now, kernel.path)))

        judged = checker.each("Checking kernels", changed, judge) if changed else []
        return judged + (checker.each("Checking C++ kernels", native, judge_native) if native else [])


def _native_changes(then: Project, workspace: Workspace, possible: bool) -> list[cuda.Change]:
    """The compiler reads the tree on disk, so each version is that tree with the files that it sees in their place."""
    now, found = workspace.project, []
    for new in now.cuda.kernels_in(sorted(filter(is_cpp, workspace.paths))):
        old = then.cuda.named(new.id) if new.id.path in then.files else None
        if old and _native_code(old) != _native_code(new):
            seen = {*now.sources.closure(new.id.path), *now.sources.reach(new.function)} & then.files.keys()
            before = now.with_sources(then.source(path) for path in seen if then.files[path] != now.files[path])
            cured = not any(overflows.find_overflows(view, SizeModel(), possible) for view in new.views)
            was_racy, is_racy = (
                any(s.lacks for p in find_protocols([k.views[0].trace]) for s in p.steps) for k in (old, new)
            )
            found.append(
                cuda.Change(
                    before.cuda.named(new.id) or old, new, before, now, SizeModel(), cured, was_racy and not is_racy
                )
            )
    return found


def _native_code(kernel: analysis.Kernel) -> list[str]:
    functions = (*kernel.views[0].trace.functions, *(launch.trace.function for launch in kernel.launches))
    return [function.syntax.compact for function in functions]


def repository_of(paths: Sequence[Path]) -> Path:
    roots = {repository_root(path.resolve()) for path in paths}
    if len(roots) > 1 or (root := roots.pop()) is None:
        raise KpatchError("--against needs paths that lie in one git repository")
    return root


def _code(project: Project, kernel: Kernel) -> tuple[object, ...]:
    """All that decides what a kernel does, without comments and layout: its helpers, constants and launches too."""
    return lift(project, kernel.function).modules, _host_code(kernel)


def _host_code(kernel: Kernel) -> list[str]:
    sites = dict.fromkeys(launch.site for launch in kernel.launches if launch.site)
    launchers = (site.scope if isinstance(site.scope, ast.FunctionDef) else site.call for site in sites)
    return [ast.dump(node) for node in (*kernel.function.wrappers, *launchers)]


def _git(root: Path, *arguments: str) -> bytes:
    done = subprocess.run(["git", "-C", root, *arguments], capture_output=True, check=False)
    if done.returncode:
        raise KpatchError(f"git {arguments[0]} failed in {shown(root)}: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout


def _project_at(revision: str, root: Path, now: Project) -> Project:
    try:
        commit = _git(root, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}").decode().strip()
    except KpatchError:
        raise KpatchError(f"{revision}: no such revision") from None
    listed = _git(
        root,
        "diff",
        "--name-only",
        "--no-renames",
        "--diff-filter=DMT",
        "-z",
        commit,
        "--",
        *(f"*{s}" for s in (".py", *SUFFIXES)),
    )
    kept = {root / os.fsdecode(name) for name in _git(root, "ls-tree", "-r", "--name-only", "-z", commit).split(b"\0")}
    files = {path: data for path, data in now.files.items() if path in kept}
    for name in map(os.fsdecode, filter(None, listed.split(b"\0"))):
        files[root / name] = _git(root, "cat-file", "blob", f"{commit}:{name}")
    return Project(files)
