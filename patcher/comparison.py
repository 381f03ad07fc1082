"""Checking the kernel changes that a person made since a git revision."""

import ast
import os
import subprocess
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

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
    if policy.bar is Verdict.UNCHECKED or not changed:
        return [Judged(new.function.id, NOT_CHECKED, None) for _, new in changed]
    with ExitStack() as stack:
        ids = [new.function.id for _, new in changed]
        recorded = stack.enter_context(record(policy.command, now, ids)) if policy.command else {}
        checker = Checker(stack.enter_context(Pool(len(changed))), policy)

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

        return checker.each("Checking kernels", changed, judge)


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
    listed = _git(root, "diff", "--name-only", "--no-renames", "--diff-filter=DMT", "-z", commit, "--", "*.py")
    kept = {root / os.fsdecode(name) for name in _git(root, "ls-tree", "-r", "--name-only", "-z", commit).split(b"\0")}
    files = {path: data for path, data in now.files.items() if path in kept}
    for name in map(os.fsdecode, filter(None, listed.split(b"\0"))):
        files[root / name] = _git(root, "cat-file", "blob", f"{commit}:{name}")
    return Project(files)
