"""Unified diffs that `git apply` accepts."""

import difflib
import io
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from rich.console import Console
from unidiff import PatchSet

from patcher.discovery import repository_root
from patcher.report.checkout import checkout_of
from patcher.report.paths import shown
from patcher.report.text import say

_NEEDS_QUOTES = re.compile(rb'[\x00-\x1f"\\\x7f]')
_STYLES = {"+": "green", "-": "red", "@": "cyan", "\\": "dim"}


def unified_diff(before: Mapping[Path, bytes], after: Mapping[Path, bytes]) -> bytes:
    """Paths start where `git apply` expects them to in the working directory, since it silently skips any others."""
    root = repository_root(Path.cwd()) or Path.cwd()
    if not all(path.is_relative_to(root) for path in after):
        root = checkout_of(list(after))
    diffs = (_file_diff(os.fsencode(shown(path, root)), before[path], after[path]) for path in sorted(after))
    return b"".join(line for diff in diffs for line in diff)


def show_diff(console: Console, diff: bytes) -> None:
    """For reading, not for `git apply`: in colour, with control characters escaped and tabs as spaces."""
    lines = [line.removesuffix("\r") for line in diff.decode(errors="backslashreplace").split("\n")[:-1]]
    starts = [line[:4] for line in lines]
    names = {n + side for n in range(len(lines)) if starts[n : n + 3] == ["--- ", "+++ ", "@@ -"] for side in (0, 1)}
    for number, line in enumerate(lines):
        style = "bold" if number in names else _STYLES.get(line[0], "")
        say(console, (line[0] + line[1:].expandtabs(4), style))


def size_of(diff: bytes) -> str:
    patches = PatchSet(io.StringIO(diff.decode("latin-1"), newline="\n"))
    return f"+{patches.added} -{patches.removed}"


def _file_diff(name: bytes, old: bytes, new: bytes) -> Iterator[bytes]:
    labels = [_quoted(side + name) for side in (b"a/", b"b/")]
    lines = (io.BytesIO(data).readlines() for data in (old, new))
    # The tab tells `patch` where a name with spaces ends.
    tab = b"\t" * (b" " in name)
    for line in difflib.diff_bytes(difflib.unified_diff, next(lines), next(lines), labels[0] + tab, labels[1] + tab):
        yield line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"


def _quoted(name: bytes) -> bytes:
    escaped = _NEEDS_QUOTES.sub(lambda match: b"\\%03o" % match[0][0], name)
    return name if escaped == name else b'"' + escaped + b'"'
