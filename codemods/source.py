"""A file's text, and for Python the way from `ast` positions to offsets in it."""

import ast
import io
import tokenize
from bisect import bisect_right
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from pathlib import Path

from codemods.saved_bytes import spelled_as_saved

Located = ast.expr | ast.stmt | ast.arg | ast.keyword


@dataclass(frozen=True)
class Source:
    path: Path
    text: str
    """With its line ends as they were saved."""
    encoding: str = "utf-8"
    saved: bytes = field(default=b"", repr=False, compare=False)
    """What `decode` was given, before any edit."""

    @classmethod
    def decode(cls, path: Path, data: bytes) -> "Source":
        encoding, _ = tokenize.detect_encoding(io.BytesIO(data).readline)
        return cls(path, data.decode(encoding), encoding, data)

    def encode(self) -> bytes:
        """C++ declares no encoding, so bytes that are not UTF-8 are carried through as they are."""
        return spelled_as_saved(self.text, self.saved, self.encoding)

    @cached_property
    def lines(self) -> list[str]:
        """Split as Python's parser does, which `str.splitlines` does not: a form feed ends no line."""
        return io.StringIO(self.text, newline="").readlines()

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *accumulate(map(len, self.lines))]

    def column(self, line: int, utf8_offset: int) -> int:
        text = self.lines[line - 1]
        return utf8_offset if text.isascii() else len(text.encode()[:utf8_offset].decode())

    def place(self, node: Located) -> tuple[Path, int, int]:
        """Where a finding on `node` is reported, counting from 1."""
        return self.path, node.lineno, self.column(node.lineno, node.col_offset) + 1

    def line_start(self, line: int) -> int:
        return self._starts[line - 1]

    def line_at(self, offset: int) -> int:
        return bisect_right(self._starts, offset)

    def span(self, node: Located) -> tuple[int, int]:
        assert node.end_lineno is not None and node.end_col_offset is not None
        return (
            self.line_start(node.lineno) + self.column(node.lineno, node.col_offset),
            self.line_start(node.end_lineno) + self.column(node.end_lineno, node.end_col_offset),
        )

    def segment(self, node: Located) -> str:
        start, end = self.span(node)
        return self.text[start:end]

    def prefix(self, node: Located) -> str:
        """What stands before `node` on its first line."""
        return self.text[self.indent_start(node.lineno) : self.span(node)[0]]

    def indent_start(self, line: int) -> int:
        """Python counts a line's indentation from its last leading form feed."""
        text = self.lines[line - 1]
        return self.line_start(line) + text.rfind("\f", 0, len(text) - len(text.lstrip())) + 1

    def newline(self, line: int) -> str:
        """The line end in use just above `line`."""
        above = self.lines[max(line - 2, 0)]
        return above[len(above.rstrip("\r\n")) :] or "\n"
