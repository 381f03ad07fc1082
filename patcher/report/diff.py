"""Unified diffs that `git apply` accepts."""

import difflib
import io
import os
import re
from collections.abc import Iterator, Mapping, Sequence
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
    before, after = (io.BytesIO(data).readlines() for data in (old, new))
    # The tab tells `patch` where a name with spaces ends.
    tab = b"\t" * (b" " in name)
    hunks = list(_Matcher(None, before, after).get_grouped_opcodes())
    yield b"--- %s%s\n+++ %s%s\n" % (labels[0], tab, labels[1], tab) if hunks else b""
    for hunk in hunks:
        yield b"@@ -%s +%s @@\n" % (_span(hunk[0][1], hunk[-1][2]), _span(hunk[0][3], hunk[-1][4]))
        for kind, start, end, new_start, new_end in hunk:
            lines = [(b" " if kind == "equal" else b"-") + line for line in before[start:end]]
            lines += [b"+" + line for line in after[new_start:new_end] if kind != "equal"]
            yield from (line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines)


def _span(start: int, end: int) -> bytes:
    return b"%d" % end if end - start == 1 else b"%d,%d" % (start + (end > start), end - start)


class _Matcher(difflib.SequenceMatcher[bytes]):
    """To stay fast, difflib matches no blank or other common line between two changes. Git does, and so does this."""

    a: Sequence[bytes]
    b: Sequence[bytes]

    def get_matching_blocks(self) -> list[difflib.Match]:
        blocks, start, new_start = [], 0, 0
        for block in super().get_matching_blocks():
            gap = difflib.SequenceMatcher(None, self.a[start : block.a], self.b[new_start : block.b], autojunk=False)
            blocks += [difflib.Match(start + a, new_start + b, size) for a, b, size in gap.get_matching_blocks()[:-1]]
            blocks.append(block)
            start, new_start = block.a + block.size, block.b + block.size
        return blocks


def _quoted(name: bytes) -> bytes:
    escaped = _NEEDS_QUOTES.sub(lambda match: b"\\%03o" % match[0][0], name)
    return name if escaped == name else b'"' + escaped + b'"'
