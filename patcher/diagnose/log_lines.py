"""From a log as CI keeps it to what each process printed."""

import gzip
import re
import sys
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TextIO

from patcher.errors import KpatchError

PIECE = 16384
"""The most that is read of a line at a time."""
_OVERLAP = 1024
_ARCHIVES = (".zip", ".tar", ".tgz", ".xz", ".bz2", ".zst", ".7z")
# How gzip and compress, bzip2, xz, lzma, zstd, lz4, zip and 7z begin, once decoded with replacement.
_COMPRESSED = re.compile(
    r"\x1f\ufffd|BZh\d1AY&SY|\ufffd7zXZ\x00|\]\x00\x00|\(\ufffd/\ufffd|\x04\x22M\x18|PK\x03\x04|7z\ufffd\ufffd'\x1c"
)

# Colours and cursor moves, then Buildkite's timestamps and hyperlinks.
_CODES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|[]_][^\x07\x1b]*(?:\x07|\x1b\\)|\(B)")
_TIME = r"(?:\d{4}-)?(?:\d\d-\d\d[T ])?\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?"
_PREFIX = re.compile(
    rf"""\s*(?:
        \[{_TIME}\] | {_TIME}(?:\ \d\d[OE][ +])? | \[\s*\d+\.\d+\]
      | ^[^\t]{{1,200}}\t[^\t]{{1,200}}\t\ufeff?{_TIME}  # the job and step that `gh run view --log` adds
      | (?:ERROR|WARNING|INFO|CRITICAL)\ {_TIME}\ \[[\w./]+:\d+\]
      | (?P<rank>\[(?:rank|default)?\d+\]:|\[\d+,\d+\]\ ?<std(?:out|err)>:|\[\d+\](?=\ ))
      | (?P<worker>\([^()]{{0,80}}pid=\d+[^()]{{0,80}}\))
      | (?P<label>\d{{1,9}}):(?=\s|$)
    )""",
    re.VERBOSE | re.ASCII,
)
_RANK = re.compile(r"(\d{1,9})\]")
_WORKER_RANK = re.compile(r"(?:rank=|_TP)(\d{1,9})")


@dataclass(frozen=True)
class Line:
    number: int
    text: str
    process: str = ""
    """The prefixes that tell its writer from others."""
    rank: int | None = None
    label: int | None = None
    """A bare `12: `, which is a test under ctest and a rank under srun."""


def plain(text: str) -> str:
    return (_CODES.sub("", text) if "\x1b" in text else text).replace("\x00", "")


def _unprefixed(number: int, text: str) -> Line:
    start, process, rank, label = 0, "", None, None
    while prefix := _PREFIX.match(text, start):
        start = prefix.end()
        if prefix["label"]:
            label = int(prefix["label"])
        elif found := _RANK.search(prefix["rank"] or "") or _WORKER_RANK.search(prefix["worker"] or ""):
            rank = int(found[1])
        elif prefix["worker"]:
            process = prefix["worker"]
    return Line(number, text[start:].strip(), f"{label} {process if rank is None else rank}", rank, label)


def redrawn(number: int, text: str) -> Iterator[Line]:
    """Each text that carriage returns put on one line. Only the first has the line's prefixes."""
    first, *rest = text.split("\r")
    yield (line := _unprefixed(number, first))
    for part in rest:
        later = _unprefixed(number, part)
        yield replace(line, text=later.text) if later.rank is None and later.label is None else later


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Numbered as `grep -n` does. A long line comes in pieces, all under its number."""
    if path.suffix in _ARCHIVES:
        raise KpatchError(f"{path}: an archive; unpack it and give the logs inside")
    try:
        with _opened(path) as stream:
            number, carried = 1, ""
            while piece := stream.readline(PIECE):
                if number == 1 and _COMPRESSED.match(piece):
                    raise KpatchError(f"{path}: compressed data; unpack it and give the text")
                if piece[-1] == "\n":
                    yield number, carried + piece
                    number, carried = number + 1, ""
                    continue
                text = carried + piece
                # A message that the cut divides is whole in the next piece.
                cut = text.rfind("\r", -_OVERLAP)
                yield number, text if cut < 0 else text[:cut]
                carried = text[-_OVERLAP:] if cut < 0 else text[cut:]
            if carried.startswith("\r"):
                yield number, carried
    except (OSError, EOFError, zlib.error) as error:
        raise KpatchError(f"{path}: {getattr(error, 'strerror', None) or error}") from error


def _opened(path: Path) -> TextIO:
    if path.suffix == ".gz":
        return gzip.open(path, "rt", encoding="utf-8-sig", errors="replace", newline="\n")
    piped = str(path) == "-"
    source = sys.stdin.fileno() if piped else path
    return open(source, encoding="utf-8-sig", errors="replace", newline="\n", closefd=not piped)
