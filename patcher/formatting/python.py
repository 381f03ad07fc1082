"""Taking the patched statements, and no others, from a Python formatter's output.

ruff and black lay a statement out from its own text and its depth. So they get an excerpt, in which statements far from
a patch are `pass`, and their output is matched to it statement by statement.
"""

import ast
import re
import warnings
from collections.abc import Iterator, Sequence, Set
from dataclasses import replace

from codemods.source import Source
from codemods.triton.syntax import children
from patcher.formatting.lines import Rewrap, plain, rewrapped

_SWITCH = re.compile(r"#\s*(?:fmt|yapf):")
# Where no version of Python is set, black takes these as leave to put a comma after *args.
_VERSION_HINTS = (re.compile(r"""\bf["']"""), re.compile(r"^\s*\*\*?\w+,$"))
# Blank lines depend on the statements on either side.
_MARGIN = 3


class Excerpt:
    def __init__(self, source: Source, touched: set[int]) -> None:
        self._source, self._touched, self._tree = source, touched, _parse(source.text)
        whole = plain(source)
        lines = dict(enumerate(whole.lines))
        kept = {line + step for line in touched for step in range(-_MARGIN, _MARGIN + 1)}
        kept |= {number for number, line in lines.items() if "#" in line and _SWITCH.search(line)}
        kept |= {next((n for n, line in lines.items() if hint.search(line)), -1) for hint in _VERSION_HINTS}
        for span in _far_from(kept, self._tree, whole.lines):
            lines[span.start] = _indentation(lines[span.start]) + "pass\n"
            for number in span[1:]:
                del lines[number]
        self._origins = list(lines)
        self.source = replace(whole, text="".join(lines.values()))

    def merged(self, output: str, frozen: Set[int] = frozenset()) -> Source | None:
        """The file with its patched statements as in `output`, or None if that would be another program."""
        if output == self.source.text:
            return self._source
        try:
            merged = rewrapped(self._source, self._rewraps(replace(self.source, text=output)), frozen)
            merged.encode()
            return merged if merged == self._source or self._same_tree(merged) else None
        except (SyntaxError, ValueError):
            return None

    def _rewraps(self, output: Source) -> Iterator[Rewrap]:
        ours, theirs = self.source.lines, output.lines
        above = (0, 0)
        pairs = zip(_heads(_parse(self.source.text), ours), _heads(_parse(output.text), theirs), strict=True)
        for (old, free), (new, _) in pairs:
            # A line indented otherwise than its neighbours would be another program, or none.
            if free and _indentation(ours[old.start]) == _indentation(theirs[new.start]):
                gap, spaced = self._origins[above[0] : old.start], theirs[above[1] : new.start]
                same = "".join(ours[above[0] : old.start]).split() == "".join(spaced).split()
                if gap and same and self._touched.issuperset(gap):
                    yield Rewrap(range(gap[0], gap[-1] + 1), spaced)
                if not self._touched.isdisjoint(own := self._origins[old.start : old.stop]):
                    yield Rewrap(range(own[0], own[-1] + 1), theirs[new.start : new.stop])
            above = (old.stop, new.stop)

    def _same_tree(self, merged: Source) -> bool:
        def text(source: Source, statement: ast.stmt) -> list[str]:
            return source.lines[_span(statement).start : _span(statement).stop]

        pairs = zip(self._tree.body, _parse(merged.text).body, strict=True)
        return all(text(self._source, a) == text(merged, b) or ast.dump(a) == ast.dump(b) for a, b in pairs)


def _parse(text: str) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(text)


def _span(statement: ast.stmt) -> range:
    first = min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))
    return range(first - 1, statement.end_lineno or first)


def _indentation(line: str) -> str:
    return line[: len(line) - len(line.lstrip())]


def _inside(node: ast.AST) -> list[ast.stmt]:
    return sorted(children(node), key=lambda statement: (statement.lineno, statement.col_offset))


def _has_own_lines(statement: ast.stmt, lines: Sequence[str]) -> bool:
    after = lines[_span(statement)[-1]].encode()[statement.end_col_offset :].strip()
    return not lines[statement.lineno - 1].encode()[: statement.col_offset].strip() and after[:1] in (b"", b"#")


def _far_from(kept: Set[int], node: ast.AST, lines: Sequence[str]) -> Iterator[range]:
    for statement in _inside(node):
        if not kept.isdisjoint(span := _span(statement)):
            yield from _far_from(kept, statement, lines)
        elif _has_own_lines(statement, lines):
            yield span


def _heads(node: ast.AST, lines: Sequence[str]) -> Iterator[tuple[range, bool]]:
    """Each decorator, header and simple statement in order, and whether its lines can be replaced by themselves."""
    for statement in _inside(node):
        start, inner = statement.lineno - 1, _inside(statement)
        for decorator in getattr(statement, "decorator_list", ()):
            yield range(decorator.lineno - 1, decorator.end_lineno), lines[decorator.lineno - 1].lstrip()[:1] == "@"
        if not inner:
            # Formatters change the white space inside a docstring, which is part of the tree.
            docstring = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
            yield _span(statement), _has_own_lines(statement, lines) and not docstring
            continue
        stop = max(_span(inner[0]).start, start + 1)
        while lines[stop - 1].lstrip()[:1] in ("", "#"):
            stop -= 1
        yield range(start, stop), _has_own_lines(inner[0], lines)
        yield from _heads(statement, lines)
