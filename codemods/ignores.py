"""Comments that tell a rule to leave a statement, or a whole kernel, alone."""

import io
import re
import tokenize
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakKeyDictionary

from codemods.cuda.files import File
from codemods.cuda.sources import Sources
from codemods.patches import KernelId
from codemods.triton.kernels import JitFunction, jit_functions
from codemods.triton.modules import Module, once_per_module

MARK = "kpatch:"
_WORDS = r"[ \t]*kpatch:[ \t]*ignore\b[ \t]*(?:\[(?P<rules>[^\]\r\n]*)\])?"
_IN_PYTHON = re.compile("#" + _WORDS)
_IN_CPP = re.compile(r"(?://|/\*)" + _WORDS)
_LAYOUT = (tokenize.NL, tokenize.INDENT, tokenize.DEDENT, tokenize.ENDMARKER)


@dataclass(frozen=True)
class Ignore:
    """One rule named in one comment."""

    path: Path
    line: int
    rule: str
    """As written, and empty if the comment names none."""
    lines: range
    kernel: KernelId | None = None
    """Set on a function's first line, where it also covers that kernel's helpers and launches."""

    def covers(self, path: Path, line: int, kernel: KernelId) -> bool:
        return kernel == self.kernel or (path == self.path and line in self.lines)


_FOUND: WeakKeyDictionary[File, list[Ignore]] = WeakKeyDictionary()


def ignored_in_python(rule: str, kernel: JitFunction, module: Module, line: int) -> bool:
    ignores = (*in_python(module), *in_python(kernel.module))
    return any(ignore.rule == rule and ignore.covers(module.path, line, kernel.id) for ignore in ignores)


def ignored_in_cpp(rule: str, sources: Sources, kernel: KernelId, path: Path, line: int) -> bool:
    ignores = (*in_cpp(sources, path), *in_cpp(sources, kernel.path))
    return any(ignore.rule == rule and ignore.covers(path, line, kernel) for ignore in ignores)


@once_per_module
def in_python(module: Module) -> list[Ignore]:
    return list(_read_python(module)) if MARK in module.source.text else []


def in_cpp(sources: Sources, path: Path) -> list[Ignore]:
    if (file := sources.file(path)) not in _FOUND:
        _FOUND[file] = list(_read_cpp(sources, path)) if MARK in file.source.text else []
    return _FOUND[file]


def _read_python(module: Module) -> Iterator[Ignore]:
    for line, match, lines in _python_comments(module):
        kernel = None
        for function in jit_functions(module).values():
            node = function.node
            first = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
            if first <= lines.start <= node.lineno:
                kernel, lines = function.id, range(first, (node.end_lineno or first) + 1)
        yield from (Ignore(module.path, line, rule, lines, kernel) for rule in _rules(match))


def _python_comments(module: Module) -> Iterator[tuple[int, re.Match[str], range]]:
    """Each with the statement that it stands in or above, since a formatter moves a comment to a statement's end."""
    waiting: list[tuple[int, re.Match[str]]] = []
    first = None
    for token in tokenize.generate_tokens(io.StringIO(module.source.text, newline=None).readline):
        line = token.start[0]
        if token.type == tokenize.COMMENT:
            waiting += [(line, match) for match in _IN_PYTHON.finditer(token.string)]
        elif token.type == tokenize.NEWLINE and first:
            yield from ((own, match, range(first, line + 1)) for own, match in waiting)
            waiting, first = [], None
        elif token.type not in _LAYOUT:
            first = first or line
    yield from ((own, match, range(0)) for own, match in waiting)


def _read_cpp(sources: Sources, path: Path) -> Iterator[Ignore]:
    file = sources.file(path)
    code = [line.rstrip(" \t\r\\").lstrip() for line in file.bare.split("\n")]
    functions = [function for function in sources.declarations(path).functions if function.body]
    for match in _IN_CPP.finditer(file.source.text):
        if file.bare[match.start()] != " ":
            continue  # It is inside a string.
        line = file.line(match.start())
        lines, kernel = _statement(code, line), None
        for index, function in enumerate(functions):
            if function.body and function.on_device and (own := function.body.lines) and own[0][1] in lines:
                ordinal = sum(other.name == function.name for other in functions[:index])
                kernel, lines = KernelId(path, function.name, ordinal), range(lines.start, own[-1][1] + 1)
                break
        yield from (Ignore(path, line, rule, lines, kernel) for rule in _rules(match))


def _statement(code: list[str], line: int) -> range:
    """The lines of the statement that a comment on `line` stands in or above."""

    def goes_on(number: int) -> bool:
        return not (code[number - 1].endswith((";", "{", "}")) or code[number - 1].startswith("#"))

    first = last = next((number for number in range(line, len(code) + 1) if code[number - 1]), line)
    while first > 1 and goes_on(first - 1):
        first -= 1
    while last < len(code) and goes_on(last):
        last += 1
    return range(first, last + 1)


def _rules(match: re.Match[str]) -> list[str]:
    return re.findall(r"[^,\s]+", match["rules"] or "") or [""]
