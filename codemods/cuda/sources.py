"""A project's C++ files, parsed on demand, and what their names refer to."""

import copy
import os
import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path

from codemods.cuda.declarations import Declarations, Declared, Function, Struct
from codemods.cuda.files import SUFFIXES, File, Macro
from codemods.cuda.syntax import Parsed
from codemods.findings import Skipped
from codemods.source import Source

# A name that more headers than this declare belongs to a library, and which one is meant is the compiler's secret.
MAX_DECLARING = 12
_DECLARED = re.compile(
    r"(?:\b|(?<=[>*&]))(?:(?:struct|class|union)\s+(?:\w+\s*\([^{;]*\)\s*)?(\w+)|(\w+)\s*(?:=[^=]|;|\[\w*\];)"
    r"|(?<!return)(?<!else)(?<=[\w>*&])(?:\s+|(?<=[*&]))(?:\w+::)*(\w+)\s*(?:<[^<>;]*>\s*)?\()"
)
# A project may have its own `string.h`, but a build that searched that folder would hide the C library's.
_SYSTEM_HEADER = re.compile(
    r"(?:assert|complex|ctype|dirent|dlfcn|endian|errno|fcntl|features|fenv|float|inttypes|limits|locale|malloc|math|memory"
    r"|pthread|sched|setjmp|signal|std(?:align|arg|atomic|bool|def|int|io|lib)|strings?|threads|time|unistd|wchar|wctype"
    r"|sys/\w+)\.h"
)
# Libraries define these away for compilers older than C++11, and no such compiler builds a kernel today.
_KEYWORDS = frozenset(("constexpr", "noexcept", "nullptr", "static_assert"))
_SEARCHES = 40
"""An index of every word costs about as much as this many searches."""
_WORDS_ONLY = re.sub(rb"\W", b" ", bytes(range(256)))


class Sources:
    """`files` may hold other languages too."""

    def __init__(self, files: Mapping[Path, bytes]) -> None:
        self._data = files
        self.skipped: dict[tuple[Path, int, str | None], Skipped] = {}
        self.crowded: set[tuple[Path, str]] = set()
        """The names that too many of a file's headers declare, so that only those in its own folder were read."""
        self._files: dict[Path, File] = {}
        self._edited: dict[Path, File] = {}
        self._closures: dict[Path, dict[Path, Path | None]] = {}
        self._declarations: dict[tuple[File, ...], Declarations] = {}
        self._declared: dict[File, frozenset[str]] = {}
        self._mentioning: dict[str, list[Path]] = {}
        self._holding: dict[bytes, list[Path]] = {}
        self._reached: dict[tuple[Path, str, bool], list[Path]] = {}
        self._includes: dict[Path, list[tuple[Path, Path | None]]] = {}
        self._macro_names: dict[Path, set[str]] = {}
        self._own: dict[Path, Declarations] = {}
        self._found: dict[tuple[Path, str], list[Declarations]] = {}

    def replaced(self, sources: Iterable[Source]) -> "Sources":
        other = copy.copy(self)
        other._edited = {**self._edited, **{source.path: File(source) for source in sources}}
        other._own, other._found, other.skipped = {}, {}, {}
        return other

    @cached_property
    def paths(self) -> list[Path]:
        return [path for path in self._data if path.suffix in SUFFIXES]

    @property
    def is_edited(self) -> bool:
        return bool(self._edited)

    @property
    def changed(self) -> dict[Path, bytes]:
        return {path: file.source.encode() for path, file in self._edited.items()}

    def file(self, path: Path) -> File:
        if path not in self._files:
            self._files[path] = File(Source(path, self._data[path].decode("utf-8", "surrogateescape")))
        return self._edited.get(path) or self._files[path]

    def mentioning(self, word: str) -> list[Path]:
        holding = word.encode()
        if len(self._mentioning) > _SEARCHES:
            self.prepare_for_many()
        if self._holding:
            return self._holding.get(holding, [])
        if word not in self._mentioning:
            needle = re.escape(holding)
            whole = re.compile(rb"%s\b(?<!\w%s)" % (needle, needle))
            texts = ((path, self._data[path]) for path in self.paths)
            self._mentioning[word] = [path for path, text in texts if holding in text and whole.search(text)]
        return self._mentioning[word]

    def prepare_for_many(self) -> None:
        for path in () if self._holding else self.paths:
            for word in set(self._data[path].translate(_WORDS_ONLY).split()):
                self._holding.setdefault(word, []).append(path)

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        index: dict[str, list[Path]] = {}
        for path in self.paths:
            index.setdefault(path.name, []).append(path)
        return index

    def _include(self, includer: Path, name: str) -> tuple[Path, Path | None] | None:
        """The file, and the folder that has to be on the include path for it to be found."""
        beside = Path(os.path.normpath(includer.parent / name))
        if beside in self._data:
            return beside, None
        if _SYSTEM_HEADER.fullmatch(name):
            return None
        parts = tuple(part for part in Path(name).parts if part != "..")
        matches = [path for path in self._by_name.get(Path(name).name, ()) if path.parts[-len(parts) :] == parts]
        nearest = max(matches, key=lambda p: (len(os.path.commonpath([p, includer])), -len(p.parts)), default=None)
        return (nearest, nearest.parents[len(parts) - 1]) if nearest else None

    def closure(self, path: Path) -> dict[Path, Path | None]:
        """A file and all that it includes, nearest first, each with the include folder that it needs."""
        if path not in self._closures:
            found: dict[Path, Path | None] = {path: None}
            pending = [path]
            for includer in pending:
                if includer not in self._includes:
                    named = (self._include(includer, name) for name in self.file(includer).includes)
                    self._includes[includer] = list(filter(None, named))
                for header, folder in self._includes[includer]:
                    pending += [] if header in found else [header]
                    found[header] = found.get(header) or folder
            self._closures[path] = found
        return self._closures[path]

    def are_joined(self, first: Path, second: Path) -> bool:
        """Whether either includes the other."""
        return first in self.closure(second) or second in self.closure(first)

    def macro_names(self, path: Path) -> set[str]:
        if path not in self._macro_names:
            self._macro_names[path] = {name for header in self.closure(path) for name in self.file(header).macros}
        return self._macro_names[path]

    def declarations(self, path: Path) -> Declarations:
        if path not in self._own:
            file, headers = self.file(path), [self.file(header) for header in self.closure(path)]
            key = (file, *(header for header in headers if header.path in self._edited and header.macros))
            if key not in self._declarations:
                # The last arm of an `#if` is usually the default.
                inherited = {name: all_[-1] for header in reversed(headers[1:]) for name, all_ in header.macros.items()}

                def macro(name: str, offset: int) -> Macro | None:
                    own = file.macros.get(name)
                    found = next((m for m in reversed(own) if m.start < offset), None) if own else inherited.get(name)
                    ended = found and found.until is not None and (found.file is not file or found.until < offset)
                    return None if ended or name in _KEYWORDS else found

                self._declarations[key] = Declarations(Parsed(file, macro))
            self._own[path] = self._declarations[key]
        return self._own[path]

    def _may_declare(self, path: Path, name: str) -> bool:
        file = self.file(path)
        if name not in file.words:
            return False
        if file not in self._declared:
            self._declared[file] = frozenset(word for match in _DECLARED.findall(file.code) for word in match)
        return name in self._declared[file]

    def lookup(self, path: Path, name: str) -> list[Function | Struct | Declared]:
        """What `name` may mean in a file, nearest first."""
        return [item for file in self._declaring(path, name) for item in file.names.get(name, ())]

    def structs_with(self, path: Path, field: str) -> list[Struct]:
        return [struct for file in self._declaring(path, field) for struct in file.structs if field in struct.fields]

    def _declaring(self, path: Path, name: str) -> list[Declarations]:
        if (path, name) not in self._found:
            headers = [header for header in list(self.closure(path))[1:] if self._may_declare(header, name)]
            if len(headers) > MAX_DECLARING:
                self.crowded.add((path, name))
                headers = [header for header in headers if header.parent == path.parent]
            self._found[path, name] = [self.declarations(file) for file in (path, *headers)]
        return self._found[path, name]

    def functions(self, path: Path, name: str) -> list[Function]:
        return [item for item in self.lookup(path, name) if isinstance(item, Function)]

    def reach(self, function: Function) -> list[Path]:
        """The files whose mentions of a function's name may mean that function."""
        local = function.declared.has("static") or "" in function.namespaces
        key = (function.syntax.file.path, function.name, local)
        if key not in self._reached:
            self._reached[key] = self._reach(*key)
        return self._reached[key]

    def _reach(self, home: Path, name: str, local: bool) -> list[Path]:
        found, rivals, unsure = list[Path](), list[Path](), list[Path]()
        for path in self.mentioning(name):
            if self.are_joined(home, path):
                found.append(path)
            elif not local and self.file(path).mentions(name) and (seen := self.functions(path, name)):
                (rivals if any(other.body for other in seen) else unsure).append(path)

        def nearness(first: Path, second: Path) -> int:
            return len(os.path.commonpath([first, second]))

        # A prototype belongs to the nearest definition, where a tree holds copies of a file.
        return found + [p for p in unsure if all(nearness(p, home) >= nearness(p, rival) for rival in rivals)]

    def skip(self, file: File, offset: int, reason: str, kernel: str | None = None) -> None:
        self.note(Skipped(file.path, file.line(offset), reason, kernel=kernel))

    def note(self, item: Skipped) -> None:
        self.skipped[item.path, item.line, item.kernel] = item
