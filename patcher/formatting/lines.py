"""The lines that patches wrote, and replacing runs of them. Lines count from 0."""

import difflib
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, replace

from codemods.source import Source


@dataclass(frozen=True)
class Rewrap:
    """The formatter's version of some lines."""

    old: range
    new: Sequence[str]


def touched_lines(before: Source, after: Source) -> set[int]:
    """Those that a diff shows as added."""
    return set(range(len(after.lines))) - origins(before, after).keys()


def origins(before: Source, after: Source) -> dict[int, int]:
    """For each line that is not touched, its number in `before`."""
    blocks = difflib.SequenceMatcher(None, before.lines, after.lines).get_matching_blocks()
    return {new + step: old + step for old, new, size in blocks for step in range(size)}


def plain(source: Source) -> Source:
    """As a formatter gets it: no BOM, and every line ended by a line feed."""
    text = "".join(line.rstrip("\r\n") + "\n" for line in source.lines).removeprefix("\ufeff")
    return replace(source, text=text, encoding=source.encoding.removesuffix("-sig"))


def rewrapped(source: Source, rewraps: Iterable[Rewrap], frozen: Set[int]) -> Source:
    """New lines end as those did that they replace. A run with a frozen line stays."""
    lines = source.lines.copy()
    for rewrap in sorted(rewraps, key=lambda rewrap: rewrap.old.start, reverse=True):
        start, stop = rewrap.old.start, rewrap.old.stop
        new = [line.rstrip("\r\n") for line in rewrap.new]
        if not frozen.isdisjoint(rewrap.old) or new == [line.rstrip("\r\n") for line in lines[start:stop]]:
            continue
        first, last = (line[len(line.rstrip("\r\n")) :] for line in (lines[start], lines[stop - 1]))
        mark = "\ufeff" * lines[start].startswith("\ufeff")
        lines[start:stop] = [mark + (first or source.newline(start + 1)).join(new) + last * bool(new)]
    return replace(source, text="".join(lines))
