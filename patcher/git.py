"""Running git, and reading a project as it was at a revision."""

import contextlib
import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from codemods.cuda.files import SUFFIXES
from codemods.project import Project
from patcher.discovery import repository_root
from patcher.errors import KpatchError


def git(
    root: Path, *arguments: str, options: Sequence[str] = (), stdin: bytes = b"", variables: Mapping[str, str] = {}
) -> bytes:
    command = ["git", "-C", str(root), *options, *arguments]
    done = subprocess.run(command, input=stdin, env={**os.environ, **variables}, capture_output=True, check=False)
    if done.returncode:
        raise KpatchError(f"git {arguments[0]} failed: {' '.join(done.stderr.decode(errors='replace').split())}")
    return done.stdout


def repository_of(paths: Sequence[Path], option: str = "--against") -> Path:
    roots = {repository_root(path.resolve()) for path in paths}
    if len(roots) > 1 or (root := roots.pop()) is None:
        raise KpatchError(f"{option} needs paths that lie in one git repository")
    return root


def commit_of(root: Path, revision: str) -> str:
    git(root, "rev-parse", "--git-dir")
    try:
        return git(root, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}").decode().strip()
    except KpatchError:
        raise KpatchError(f"{revision}: no such revision") from None


def is_unborn(root: Path) -> bool:
    """Whether the branch has no commit yet."""
    return b"# branch.oid (initial)" in git(root, "status", "--porcelain=v2", "--branch", "--untracked-files=no")


def fork_point(root: Path, revision: str) -> str:
    """Where HEAD left `revision`, whose later commits are not this branch's changes. A shallow clone may not know."""
    commit = commit_of(root, revision)
    try:
        return git(root, "merge-base", commit, "HEAD").decode().strip()
    except KpatchError:
        return commit


def project_at(commit: str, root: Path, now: Project, follow_moves: bool = False) -> Project:
    """With `follow_moves`, a file that has been moved since is found under its new name too."""
    entries = (entry.split("\t", 1) for entry in _names(git(root, "ls-tree", "-r", "-z", commit)))
    kept = {root / name: header.split() for header, name in entries}
    files = {path: data for path, data in now.files.items() if path in kept}
    for folder, (_, kind, pinned) in kept.items():
        if kind == "commit" and any(path.is_relative_to(folder) for path in now.files):
            # A shallow submodule may lack that commit, and then all of it is new.
            with contextlib.suppress(KpatchError):
                files |= project_at(pinned, folder, now, follow_moves).files
    options = ("--name-status", "--find-renames" if follow_moves else "--no-renames", "--diff-filter=DMRT", "-z")
    listed = iter(_names(git(root, "diff", *options, commit, "--", *(f"*{suffix}" for suffix in (".py", *SUFFIXES)))))
    for status, name in zip(listed, listed, strict=True):
        files[root / name] = git(root, "cat-file", "blob", f"{commit}:{name}")
        if status.startswith("R"):
            files[root / next(listed)] = files[root / name]
    return Project(files)


def changed_among(paths: Sequence[Path], commit: str, root: Path) -> set[Path]:
    """Those of some files and folders that are new since `commit`, or differ from it."""
    if not paths:
        return set()
    kept = {root / name for name in _names(git(root, "ls-tree", "-r", "-t", "--name-only", "-z", commit))}
    edited = [root / name for name in _names(git(root, "diff", "--name-only", "--no-renames", "-z", commit))]
    touched = {holder for path in edited for holder in (path, *path.parents)}
    return {path for path in paths if path in touched or path not in kept}


def _names(listing: bytes) -> list[str]:
    return [os.fsdecode(name) for name in listing.split(b"\0") if name]
