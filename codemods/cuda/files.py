"""A C++ file's text: its code without comments and directives, its includes, macros and `#if` branches."""

import bisect
import itertools
import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from codemods.limits import TABLE_CHARACTERS
from codemods.source import Source

UNITS = frozenset({".cu", ".hip", ".cc", ".cpp", ".cxx"})
SUFFIXES = UNITS | {".cuh", ".h", ".hh", ".hpp", ".hxx", ".inl", ".inc"}
LITERAL = (
    r'R"(?P<fence>[^\s()\\]*)\((?s:.*?)\)(?P=fence)"|"(?:\\(?s:.)|[^"\\\n])*"'
    r"|(?<![0-9a-fA-F])'(?:\\.[^'\n]*|[^'\\\n])'"
)
_COMMENT = re.compile(rf"(?=[R\"'/])(?:{LITERAL}|(?P<comment>//(?:[^\n\\]+|\\\r?\n|\\)*|/\*(?s:.*?)\*/))")
_LITERAL = re.compile(rf"(?=[R\"'])(?:{LITERAL})")
_DIRECTIVE = re.compile(r"^[ \t]*#[ \t]*(\w*)((?:\\[ \t\r]*\n|[^\n])*)", re.MULTILINE)
_INCLUDE = re.compile(r'\s*["<]([^">]+)[">]')
_DEFINE = re.compile(r"\s*(\w+)(?:\(([^)]*)\))?")
_WORDS_ONLY = re.sub(r"\W", " ", "".join(map(chr, range(128))))
_TABLE = re.compile(rf"(=\s*\{{)([-+\d\s,.{{}}a-fA-FxXuUlL]{{{TABLE_CHARACTERS},}})(?=\}}\s*;)")


def words_in(text: str) -> frozenset[str]:
    return frozenset(text.translate(_WORDS_ONLY).split())


def blank(text: str) -> str:
    return "\n".join(" " * len(line) for line in text.split("\n"))


@dataclass(frozen=True)
class Macro:
    file: "File"
    name: str
    parameters: tuple[str, ...] | None
    start: int
    end: int
    """Its body is `file.bare[start:end]`."""
    until: int | None = None
    """Where it is undefined again."""


@dataclass(frozen=True, order=True)
class Branch:
    """One arm of an `#if`."""

    start: int
    end: int
    condition: str
    """As written, and "" for `#else`."""
    group: int
    """Where its `#if` starts."""
    hidden: bool
    """Arms that are not whole statements cannot be parsed one after another, so only the first is read."""


class File:
    """Every derived text has the length of the original, so one offset serves them all."""

    def __init__(self, source: Source) -> None:
        self.source, self.path = source, source.path

    @cached_property
    def bare(self) -> str:
        """ASCII, with no comments."""
        text = re.sub(r"\r(?!\n)", "\n", self.source.text.replace("\ufeff", " ").encode("ascii", "replace").decode())
        return _COMMENT.sub(lambda match: blank(match[0]) if match["comment"] else match[0], text)

    @cached_property
    def words(self) -> frozenset[str]:
        return words_in(self.bare)

    @cached_property
    def _directives(self) -> list[re.Match[str]]:
        return list(_DIRECTIVE.finditer(self.bare))

    @cached_property
    def includes(self) -> list[str]:
        found = (_INCLUDE.match(match[2]) for match in self._directives if match[1] == "include")
        return [match[1] for match in found if match]

    @cached_property
    def macros(self) -> dict[str, list[Macro]]:
        found: dict[str, list[Macro]] = {}
        dead = [branch for branch in self.branches if branch.condition == "0"] if "if 0" in self.bare else []
        for directive in self._directives:
            head = _DEFINE.match(self.bare, directive.start(2), directive.end())
            if head is None or any(branch.start < directive.start() < branch.end for branch in dead):
                continue
            if directive[1] == "undef" and head[1] in found:
                found[head[1]][-1] = replace(found[head[1]][-1], until=directive.start())
            elif directive[1] == "define":
                parameters = None if head[2] is None else tuple(re.findall(r"\w+(?:\.\.\.)?|\.\.\.", head[2]))
                found.setdefault(head[1], []).append(Macro(self, head[1], parameters, head.end(), directive.end()))
        return {name: _for_gpus(definitions) for name, definitions in found.items()}

    @cached_property
    def macros_naming(self) -> dict[str, list[Macro]]:
        """For each word, the macros whose bodies hold it."""
        found: dict[str, list[Macro]] = {}
        for macro in itertools.chain(*self.macros.values()):
            for word in words_in(self.bare[macro.start : macro.end]):
                found.setdefault(word, []).append(macro)
        return found

    @cached_property
    def _undirected(self) -> str:
        return _DIRECTIVE.sub(lambda match: blank(match[0]), self.bare)

    @cached_property
    def branches(self) -> list[Branch]:
        found: list[Branch] = []
        open_groups: list[list[re.Match[str]]] = []
        for directive in self._directives:
            if directive[1] in ("if", "ifdef", "ifndef"):
                open_groups.append([directive])
            elif open_groups and directive[1] in ("elif", "else", "endif"):
                open_groups[-1].append(directive)
                if directive[1] == "endif":
                    found += self._arms(open_groups.pop(), found)
        return sorted(found, key=lambda branch: branch.start)

    def _arms(self, marks: list[re.Match[str]], inner: list[Branch]) -> list[Branch]:
        spans = [(mark.end(), following.start()) for mark, following in itertools.pairwise(marks)]
        conditions = [
            {"ifdef": "defined ", "ifndef": "!defined "}.get(mark[1], "") + " ".join(mark[2].replace("\\", " ").split())
            for mark in marks
        ]
        live = [index for index in range(len(spans)) if conditions[index] != "0"]
        if len(live) > 1:
            before = self._undirected[max(marks[0].start() - 400, 0) : marks[0].start()].rstrip()
            texts = (_without(self._undirected, *spans[index], inner) for index in live)
            if before[-1:] not in (";", "{", "}", ":", "") or not all(map(_is_whole, texts)):
                live = live[:1]
        return [Branch(*span, conditions[i], marks[0].start(), i not in live) for i, span in enumerate(spans)]

    @cached_property
    def code(self) -> str:
        """What is parsed: no directives, no hidden branches, and no items of a long table of numbers."""
        text = _without(self._undirected, 0, len(self.bare), self.branches)
        return _TABLE.sub(lambda match: match[1] + blank(match[2]), text)

    def macros_at(self, offset: int) -> list[str]:
        """The names of the macros in whose body an offset lies."""
        return [macro.name for found in self.macros.values() for macro in found if macro.start <= offset < macro.end]

    def branches_at(self, offset: int) -> tuple[Branch, ...]:
        edges, around = self._branch_edges
        return around[bisect.bisect_right(edges, offset)]

    @cached_property
    def _branch_edges(self) -> tuple[list[int], list[tuple[Branch, ...]]]:
        """Where branches start and end, and those that are open before, between and after these offsets."""
        edges = sorted((offset, b) for b in self.branches for offset in (b.start, b.end))
        around: list[tuple[Branch, ...]] = [()]
        for offset, branch in edges:
            around.append((*around[-1], branch) if offset == branch.start else around[-1][:-1])
        return [offset for offset, _ in edges], around

    def mentions(self, name: str) -> list[int]:
        """The offsets at which a name stands outside comments and strings."""
        found = re.finditer(rf"{re.escape(name)}\b(?<!\w{re.escape(name)})", self._unquoted)
        return [match.start() for match in found]

    def in_string(self, offset: int) -> bool:
        return any(start < offset < end for start, end in self._long_strings)

    @cached_property
    def _long_strings(self) -> list[tuple[int, int]]:
        return [match.span() for match in _LITERAL.finditer(self.bare) if "\n" in match[0]]

    @cached_property
    def _unquoted(self) -> str:
        return _LITERAL.sub(lambda match: blank(match[0]), self.bare)

    @cached_property
    def _line_starts(self) -> list[int]:
        return [0, *(match.end() for match in re.finditer("\n", self.bare))]

    def line(self, offset: int) -> int:
        return bisect.bisect_right(self._line_starts, offset)

    def line_start(self, offset: int) -> int:
        return self._line_starts[self.line(offset) - 1]

    def place(self, offset: int) -> tuple[Path, int, int]:
        before = self.source.text[self.line_start(offset) : offset]
        return self.path, self.line(offset), len(before.lstrip("\ufeff")) + 1

    @cached_property
    def width(self) -> int:
        """The line length that the file seems to keep to."""
        longest = max((len(line.rstrip()) for line in self.bare.split("\n")), default=0)
        return next(
            (width for width in (80, 100, 120) if longest <= width and len(self._line_starts) > 100), max(longest, 120)
        )

    def indentation(self, offset: int) -> str:
        line = self.source.text[self.line_start(offset) : offset + 1]
        return line[: len(line) - len(line.lstrip(" \t"))]

    def newline(self, offset: int) -> str:
        """The way to end a line at `offset`, which inside a `#define` takes a backslash."""
        inside = any(match.start() <= offset <= match.end() for match in self._directives)
        return " \\" * inside + self.source.newline(self.line(offset))


def _for_gpus(definitions: list[Macro]) -> list[Macro]:
    """A macro that marks kernels often has a last arm for compilers that know none."""
    marking = [macro for macro in definitions if "__global__" in macro.file.bare[macro.start : macro.end]]
    return marking if marking and all(macro.until is None for macro in definitions) else definitions


def _without(text: str, start: int, end: int, branches: list[Branch]) -> str:
    pieces = []
    for branch in sorted((b for b in branches if b.hidden and start <= b.start < end), key=lambda b: b.start):
        if branch.start >= start:
            pieces += [text[start : branch.start], blank(text[branch.start : branch.end])]
            start = branch.end
    return "".join([*pieces, text[start:end]])


def _is_whole(text: str) -> bool:
    text = _LITERAL.sub("", text).strip()
    balanced = all(text.count(opening) == text.count(closing) for opening, closing in ("{}", "()"))
    return not text or (balanced and text[-1] in ";}" and not re.match(r"\}|else\b", text))
