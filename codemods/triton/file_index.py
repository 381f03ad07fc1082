"""What can be told of a project's Python files without parsing one: where a name stands, and what an import means."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path

_DEFINED = re.compile(rb"def[ \t]+([\w\x80-\xff]+)")
_INDENTED = re.compile(rb"def(?<=[ \t]def)[ \t]+([\w\x80-\xff]+)")
_ONLY_WORDS = re.sub(rb"[^\w\x80-\xff]", b" ", bytes(range(256)))
_NEVER_LOCAL = ("triton", "torch")


class FileIndex:
    def __init__(self, files: Mapping[Path, bytes]) -> None:
        self.files = files
        self._words: dict[re.Pattern[bytes], dict[bytes, list[Path]]] = {}
        self._indexed: set[re.Pattern[bytes]] = set()
        self._packages: dict[Path, Path | None] = {}
        self._by_ending: dict[tuple[str, ...], list[Path]] = {}
        self._imports: dict[tuple[Path, str, int], Path | None] = {}

    def _matching(self, pattern: re.Pattern[bytes], paths: Iterable[Path]) -> Iterator[Path]:
        return (path for path in paths if path.suffix == ".py" and pattern.search(self.files[path]))

    def _holding(self, names: set[bytes], paths: Iterable[Path]) -> dict[bytes, list[Path]]:
        found: dict[bytes, list[Path]] = {}
        for path in paths:
            for name in names.intersection(self.files[path].translate(_ONLY_WORDS).split()):
                found.setdefault(name, []).append(path)
        return found

    def mentioning(self, pattern: re.Pattern[bytes], names: Collection[str]) -> dict[str, list[Path]]:
        """For the name of each function, the files that match `pattern` and hold it, found without parsing."""
        wanted = {name.encode() for name in names}
        found = self._words.setdefault(pattern, {})
        if (new := wanted - found.keys()) and pattern not in self._indexed:
            holding = (path for path, data in self.files.items() if any(map(data.__contains__, new)))
            found |= {name: [] for name in new} | self._holding(new, self._matching(pattern, holding))
        return {name: found.get(name.encode(), []) for name in names}

    def prepare(self, pattern: re.Pattern[bytes], defining: re.Pattern[bytes]) -> None:
        """Make `mentioning` quick for the functions of the files that match `defining`."""
        names = {name for path in self._matching(defining, self.files) for name in _DEFINED.findall(self.files[path])}
        self._words[pattern] = self._holding(names, self._matching(pattern, self.files))
        self._indexed.add(pattern)
        self._index_imports()

    @cached_property
    def grid_methods(self) -> dict[str, list[Path]]:
        """For each name, the files that read the grid somewhere, and may define a method of that name."""
        found: dict[str, list[Path]] = {}
        for path, data in self.files.items():
            if (b"program_id" in data or b"num_programs" in data) and path.suffix == ".py":
                for name in set(_INDENTED.findall(data)):
                    found.setdefault(name.decode(errors="replace"), []).append(path)
        return found

    def package_of(self, path: Path) -> Path | None:
        """The outermost one that holds a file."""
        folder = path.parent
        if folder not in self._packages:
            is_package = folder / "__init__.py" in self.files
            self._packages[folder] = (self.package_of(folder) or folder) if is_package else None
        return self._packages[folder]

    def _index_imports(self) -> None:
        for path in () if self._by_ending else (path for path in self.files if path.suffix == ".py"):
            for length in (1, 2):
                self._by_ending.setdefault(_import_path(path)[-length:], []).append(path)

    def imported(self, importer: Path, name: str, level: int) -> Path | None:
        key = (importer, name, level)
        if key not in self._imports:
            self._imports[key] = self._find_import(*key)
        return self._imports[key]

    def _find_import(self, importer: Path, name: str, level: int) -> Path | None:
        parts = tuple(filter(None, name.split(".")))
        if level:
            wanted = importer.parents[min(level, len(importer.parents)) - 1].joinpath(*parts)
            nearby = (wanted / "__init__.py", wanted.parent / f"{wanted.name}.py")
            return next((path for path in nearby if path in self.files), None)
        if parts[0] in _NEVER_LOCAL:
            return None
        self._index_imports()
        found = (path for path in self._by_ending.get(parts[-2:], ()) if self._importable_as(path, parts, importer))
        return max(found, key=lambda path: len(os.path.commonpath([path.parent, importer])), default=None)

    def _importable_as(self, path: Path, parts: tuple[str, ...], importer: Path) -> bool:
        location = _import_path(path)
        if location[-len(parts) :] != parts:
            return False
        root = Path(*location[: -len(parts)])
        return root / "__init__.py" not in self.files and (len(parts) > 1 or importer.is_relative_to(root))


def _import_path(path: Path) -> tuple[str, ...]:
    return path.parts[:-1] if path.stem == "__init__" else (*path.parts[:-1], path.stem)
