"""Finding the files to work on, and the project around them."""

import codecs
import json
import mmap
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pathspec import GitIgnoreSpec

from codemods.cuda.analysis import DEVICE_CODE
from codemods.findings import Skipped
from codemods.parts import may_hold_kernels
from codemods.project import Project, is_cpp
from codemods.triton.modules import TRITON_CODE
from patcher.errors import KpatchError
from patcher.generated import sign_of_generation, stands_alone
from patcher.settings import Settings

MAX_FILE_BYTES = 16 * 2**20
"""Four times the largest generated kernel files of real projects."""

_EXCLUDED = re.compile(
    r"\.(?:bzr|direnv|eggs|git|git-rewrite|hg|ipynb_checkpoints|nox|pants\.d|pyenv|pytype|svn|tox|venv|vscode)"
    r"|\.(?:mypy|pytest|ruff)_cache|__pycache__|__pypackages__|_build|buck-out|dist|node_modules|site-packages|venv"
)
_MARKS = ("CMakeLists.txt", "pyproject.toml", "setup.py", "kpatch.toml", "compile_commands.json")
_CPP_CODE = re.compile(DEVICE_CODE.pattern.encode() + rb"|<<<")
_KERNEL_IN_CELL = re.compile(r"(?:triton|gluon)\.jit\b|tl\.program_id\b|__global__\b")
_Ignore = tuple[Path, GitIgnoreSpec]


@dataclass(frozen=True)
class Workspace:
    project: Project
    paths: frozenset[Path]
    """The files inside the paths that the user gave, less those in `left_out`."""
    left_out: Sequence[Skipped] = ()
    """Generated files, notebooks, and what could not be opened."""

    @property
    def skipped(self) -> list[Skipped]:
        return [*(item for item in self.project.unread if item.path in self.paths), *self.left_out]


def repository_root(path: Path) -> Path | None:
    return next((folder for folder in (path, *path.parents) if (folder / ".git").exists()), None)


def open_workspace(
    arguments: Sequence[Path], settings: Settings | None = None, force_exclude: bool = False
) -> Workspace:
    """Symbolic links are resolved, so each file is read, reported and written once, under its real path.

    Excluded and generated files are still read, for their helpers and launches.
    """
    for argument in arguments:
        if not argument.exists():
            raise KpatchError(f"{argument}: no such file or folder")
        if not argument.is_dir() and not (argument.is_file() and _is_listed(argument.resolve())):
            raise KpatchError(f"{argument}: not a Python file, nor a CUDA, HIP or C++ one")
    given = [argument.resolve() for argument in arguments]
    inside = {path: list(source_files(path)) for path in given}
    # Each with the nearest of the given paths that holds it.
    chosen = {found: p for p in sorted(given) for found in _unexcluded(p, inside[p], settings, force_exclude)}
    around = {found for files in inside.values() for found in files}
    for roots, wanted in ((_package_root, _is_python), (build_root, is_cpp)):
        for root in {roots(path) for path in given} - {*given} if any(map(wanted, chosen)) else ():
            around.update(filter(wanted, source_files(root)))
    files: dict[Path, bytes] = {}
    left_out: list[Skipped] = []
    for path in sorted(around):
        searched = chosen.get(path)
        is_named = searched == path and not force_exclude
        try:
            files[path] = data = _read(path)
        except (OSError, ValueError) as error:
            if chosen.pop(path, None):
                left_out += _unopened(path, error, None if is_named else searched)
            continue
        if not is_named and (sign := sign_of_generation(path, data, searched or path)):
            if chosen.pop(path, None) and may_hold_kernels(path, data):
                left_out.append(Skipped(path, 1, f"generated, as {sign}; name the file to check it", unread=False))
            if stands_alone(path, data):
                del files[path]
    return Workspace(Project(files), frozenset(chosen), left_out)


def _unopened(path: Path, error: Exception, searched: Path | None) -> list[Skipped]:
    """`searched` is None for a file that is checked even if it is generated."""
    reason = getattr(error, "strerror", None) or str(error)
    try:
        with path.open("rb") as file:
            head = _without_zeros(file.read(MAX_FILE_BYTES))
        may_hold = _notebook_holds_kernels(path) if _is_notebook(path) else _shows_kernels(path, head)
    except OSError:
        head, may_hold = b"", True
    if _is_notebook(path) and not may_hold:
        return []
    is_generated = searched is not None and sign_of_generation(path, head, searched) is not None
    return [Skipped(path, 1, reason, unread=may_hold and not is_generated)]


def _without_zeros(data: bytes) -> bytes:
    """ASCII words can then be searched for in UTF-16 and UTF-32."""
    return data.replace(b"\0", b"")


def _shows_kernels(path: Path, head: bytes) -> bool:
    signs = _CPP_CODE if is_cpp(path) else TRITON_CODE
    if path.suffix in (".cu", ".hip") or signs.search(head):
        return True
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as whole:
        return signs.search(whole) is not None


def _notebook_holds_kernels(path: Path) -> bool:
    text = path.read_text("utf-8", "replace")
    # Prose and outputs may speak of kernels. In a notebook that is broken, any sign has to count.
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        cells = json.loads(text)["cells"]
        text = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    return _KERNEL_IN_CELL.search(text) is not None


def _read(path: Path) -> bytes:
    if path.is_dir():
        raise ValueError("this folder cannot be listed")
    if _is_notebook(path):
        raise ValueError("notebooks are not read; move its kernels to a .py or .cu file")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
    data = path.read_bytes()
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in data[:2]:
        raise ValueError("saved as UTF-16 or UTF-32, or not text; save it as UTF-8")
    return data


def _unexcluded(given: Path, files: list[Path], settings: Settings | None, force: bool) -> list[Path]:
    if settings is None or settings.folder is None or not settings.exclude:
        return files
    ignores = [(settings.folder, GitIgnoreSpec.from_lines(settings.exclude))]
    if not force and given != settings.folder and _ignored(given, given.is_dir(), ignores):
        return files
    return [file for file in files if not _ignored(file, os.path.isdir(file), ignores)]


def _is_python(path: Path) -> bool:
    return path.suffix == ".py"


def _is_notebook(path: Path) -> bool:
    return path.suffix == ".ipynb"


def _is_listed(path: Path) -> bool:
    return is_source(path) or _is_notebook(path)


def is_source(path: Path) -> bool:
    return _is_python(path) or is_cpp(path)


def build_root(path: Path) -> Path:
    """Where C++ finds its headers: the repository; outside one, the outermost folder that looks like a project's."""
    folders = [folder for folder in (path, *path.parents[:-2]) if folder.is_dir() and folder != Path.home()]
    marked = [f for f in folders if any((f / name).exists() for name in _MARKS)]
    holding = [folder.parent for folder in folders if folder.name in ("csrc", "include")]
    holding += [folder.parent for folder in folders if folder.name == "src" and (folder.parent / "include").is_dir()]
    return repository_root(path) or (marked or holding or [path if path.is_dir() else path.parent])[-1]


def _package_root(path: Path) -> Path:
    """The repository; outside one, the outermost package, or else the folder itself."""
    packages = [folder for folder in (path, *path.parents) if (folder / "__init__.py").is_file()]
    return repository_root(path) or (packages[-1] if packages else path if path.is_dir() else path.parent / "*")


def source_files(path: Path) -> Iterator[Path]:
    """With notebooks, and each folder that cannot be listed in the place of its files."""
    if path.name == "*":
        return (sibling for sibling in path.parent.glob("*.py") if sibling.is_file() and not sibling.is_symlink())
    if path.is_file():
        return iter([path])
    root = repository_root(path)
    above = [folder for folder in reversed(path.parents) if root and folder.is_relative_to(root)]
    ignores = [*(_read_ignore(root, root / ".git/info/exclude") if root else ())]
    ignores += [ignore for folder in above for ignore in _read_ignore(folder, folder / ".gitignore")]
    # A folder that was asked for by name is searched even if it is ignored.
    return _walk(path, [ignore for ignore in ignores if not _ignored(path, True, [ignore])])


def _read_ignore(folder: Path, file: Path) -> list[_Ignore]:
    if not os.path.isfile(file):
        return []
    patterns: list[Any] = []
    for line in file.read_text("utf-8-sig", "surrogateescape").splitlines():
        # To git, a malformed pattern matches nothing.
        with suppress(ValueError, re.error):
            patterns += GitIgnoreSpec.from_lines([line]).patterns
    return [(folder, GitIgnoreSpec(patterns))]


def _ignored(path: Path, is_folder: bool, ignores: Sequence[_Ignore]) -> bool:
    for folder, spec in reversed(ignores):
        verdict = spec.check_file(path.relative_to(folder).as_posix() + "/" * is_folder).include
        if verdict is not None:
            return verdict
    return False


def _walk(folder: Path, ignores: list[_Ignore]) -> Iterator[Path]:
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError:
        yield folder
        return
    ignores = [*ignores, *_read_ignore(folder, folder / ".gitignore")]
    for entry in entries:
        path = folder / entry.name
        if entry.is_dir(follow_symlinks=False):
            environment = os.path.exists(path / "pyvenv.cfg") or os.path.exists(path / "conda-meta")
            if not _EXCLUDED.fullmatch(entry.name) and not environment and not _ignored(path, True, ignores):
                yield from _walk(path, ignores)
        elif _is_listed(path) and entry.is_file(follow_symlinks=False) and not _ignored(path, False, ignores):
            yield path
