"""A copy of the project in which the user's command builds and tests patched C++."""

import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from patcher.discovery import repository_root
from patcher.errors import KpatchError
from patcher.report.paths import shown
from patcher.runs.command import run_command

_POISON = b"\n\n#error kpatch is checking that this file is compiled\n"
_SEARCH_PATHS = ("PYTHONPATH", "LD_LIBRARY_PATH", "CPATH", "CPLUS_INCLUDE_PATH")


class Tree:
    """The copy is made at the first run, and what the command builds in it is kept for the next."""

    def __init__(self, root: Path, command: str) -> None:
        self._root = root.resolve()
        self._command = command
        self._folder = tempfile.TemporaryDirectory(prefix="kpatch-", ignore_cleanup_errors=True)
        self._copy = Path(self._folder.name).resolve() / (self._root.name or "root")
        self._replaced: set[Path] = set()

    def __enter__(self) -> "Tree":
        return self

    def __exit__(self, *_: object) -> None:
        self._folder.cleanup()

    def run(self, files: Mapping[Path, bytes]) -> str | None:
        """None if the command passes with these replacements and no others; otherwise how it failed."""
        return self._run("Running the command in a copy of the project", files)

    def builds(self, path: Path) -> bool:
        """Whether an `#error` in the file fails the command. Ask only once `run({})` has passed."""
        # At the end it is outside any include guard, and clear of a byte order mark.
        poisoned = {path: path.read_bytes() + _POISON}
        return self._run(f"Checking that the command compiles {shown(path)}", poisoned) is not None

    def _run(self, label: str, files: Mapping[Path, bytes]) -> str | None:
        if not self._copy.exists():
            self._fill()
        self._hold({path.resolve(): data for path, data in files.items()})
        here = Path.cwd()
        cwd = self._counterpart(here) if here.is_relative_to(self._root) else self._copy
        cwd.mkdir(parents=True, exist_ok=True)
        variables = {name: self._moved(os.environ[name]) for name in _SEARCH_PATHS if name in os.environ}
        return run_command(label, self._command, {**variables, "PWD": str(cwd)}, cwd)

    def _counterpart(self, path: Path) -> Path:
        return self._copy / path.relative_to(self._root) if path.is_relative_to(self._root) else path

    def _moved(self, search_path: str) -> str:
        """Each of the project's folders gets its copy in front of it."""
        folders = []
        for folder in search_path.split(os.pathsep):
            copy = self._counterpart(Path(folder).resolve())
            folders += [str(copy), folder] if os.path.isabs(folder) and copy.is_relative_to(self._copy) else [folder]
        return os.pathsep.join(folders)

    def _fill(self) -> None:
        self._copy.mkdir()
        paths = list(_git_files(self._root) if repository_root(self._root) else self._root.rglob("*"))
        # A CMake build folder holds absolute paths, so building its copy would write to the user's own.
        left_out = {self._copy.parent, *(path.parent for path in paths if path.name == "CMakeCache.txt")} - {self._root}
        for path in paths:
            if not left_out.isdisjoint((path, *path.parents)):
                continue
            copy = self._counterpart(path)
            copy.parent.mkdir(parents=True, exist_ok=True)
            if path.is_symlink():
                copy.symlink_to(self._link_target(path))
            elif path.is_dir():
                copy.mkdir(exist_ok=True)
            elif path.is_file():
                shutil.copy2(path, copy)

    def _link_target(self, link: Path) -> Path:
        """A link within the project stays within the copy, and one that leaves it still leads to the same place."""
        real, written = Path(os.path.realpath(link)), link.readlink()
        inside = Path(os.path.normpath(link.parent / written)).is_relative_to(self._root)
        return written if inside and not written.is_absolute() else self._counterpart(real)

    def _hold(self, files: dict[Path, bytes]) -> None:
        restored = {path: path.read_bytes() for path in self._replaced - files.keys()}
        for path, data in (restored | files).items():
            copy = self._counterpart(path)
            if not copy.resolve().is_relative_to(self._copy):
                raise KpatchError(f"--run works on a copy of {shown(self._root)}, and {shown(path)} is outside it")
            if not copy.exists() or copy.read_bytes() != data:
                copy.parent.mkdir(parents=True, exist_ok=True)
                # A read-only file can be replaced, though not written.
                copy.unlink(missing_ok=True)
                copy.write_bytes(data)
                shutil.copymode(path, copy)
                # The file system's clock is coarse, and could give it the time of the last run's output.
                os.utime(copy, (time.time(), time.time()))
        self._replaced = set(files)


def _git_files(folder: Path) -> Iterator[Path]:
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    listing = subprocess.run(command, cwd=folder, capture_output=True)
    if listing.returncode:
        reason = os.fsdecode(listing.stderr).strip().partition("\n")[0]
        raise KpatchError(f"git cannot list the files of {shown(folder)}: {reason}")
    for name in sorted(set(listing.stdout.split(b"\0")) - {b""}):
        path = folder / os.fsdecode(name)
        # A tracked file may have been deleted, or its folder replaced by a link.
        if os.path.lexists(path) and path.parent.resolve() == path.parent:
            yield path
        if not path.is_symlink() and path.is_dir() and (path / ".git").exists():
            yield from _git_files(path)
