"""A shadow of the file system in which some files are replaced, so that the user's tree is never written."""

import contextlib
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from urllib.parse import unquote

_TOP = "tree"
_SPECIAL = re.compile(r"[^\w./+\x80-\U0010ffff-]")


def shadowed(path: Path) -> str:
    """How a compiler in a shadow's folder names `path`. It is relative, so `__FILE__` is the same in every build.

    Compilers hand paths to a shell, and nvcc splits them at commas, so special characters are written as in a URL.
    """
    return _TOP + _SPECIAL.sub(lambda special: f"%{ord(special[0]):02X}", str(path))


def is_escaped(path: Path) -> bool:
    return bool(_SPECIAL.search(str(path)))


def needs_copy(file: Path) -> bool:
    """A link has no escaped name, and nvcc gives its target to a shell between double quotes."""
    return bool(_SPECIAL.search(file.name) or re.search(r'[$`"\\]', str(file)))


class Shadow:
    """`folders`, and those of `files`, are real with all their parents. Everything else is a link.

    `..` from a linked folder leads back into the user's tree, so every folder with a project header must be real.
    What is real has its escaped name, since nvcc resolves links, and a link with its own name, for `#include`.
    All paths given must be free of links.
    """

    def __init__(self, folder: Path, files: Mapping[Path, bytes], folders: Iterable[Path]) -> None:
        self.folder = folder.resolve()
        leaves = {*folders, *(path.parent for path in files)}
        real = {above for leaf in leaves for above in (leaf, *leaf.parents)}
        for path in sorted(real):
            self._inside(path).mkdir()
        for path, data in files.items():
            self._inside(path).write_bytes(data)
        for path in real:
            # A made-up file's folder may not exist, and one above the project may not be listable.
            with contextlib.suppress(FileNotFoundError, PermissionError):
                for entry in set(path.iterdir()) - real - files.keys():
                    # A link of the user's own may lead to a replaced file, so it stays inside the shadow.
                    target = self.folder / f"{_TOP}{os.path.realpath(entry)}" if os.path.islink(entry) else entry
                    self._link(entry, target)
        for path in filter(is_escaped, real | files.keys()):
            self._link(path, self._inside(path))

    def _link(self, path: Path, target: Path) -> None:
        # The name is taken where only a folder above it is escaped.
        with contextlib.suppress(FileExistsError):
            (self._inside(path.parent) / path.name).symlink_to(target)

    def _inside(self, path: Path) -> Path:
        return self.folder / shadowed(path)

    def opened(self, name: str) -> Path:
        """The file that the compiler gets under this name: a replacement, or one of the user's."""
        return Path(os.path.realpath(self.folder / name))

    def real(self, name: str) -> Path:
        """The user's file that this name stands for."""
        path, top = self.opened(name), self.folder / _TOP
        return Path("/", unquote(str(path.relative_to(top)))) if path.is_relative_to(top) else path
