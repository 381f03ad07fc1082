"""A kernel before and after a change, and the lines of it that differ."""

import difflib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from codemods.cuda.analysis import Kernel, View
from codemods.cuda.ranked import find_overflows
from codemods.cuda.values import Value
from codemods.priors.model import SizeModel
from codemods.project import Project
from patcher.verify.cuda.jobs import Line
from patcher.verify.cuda.ptx import Entry, entries


@dataclass(frozen=True)
class Change:
    original: Kernel
    patched: Kernel
    before: Project
    after: Project
    model: SizeModel
    cures_all: bool
    orders: bool
    """Whether it orders a protocol, so that the original is no reference."""

    @cached_property
    def overlays(self) -> tuple[dict[Path, bytes], dict[Path, bytes]]:
        """What each version has in place of the files on disk."""
        return self.before.sources.changed, self.after.sources.changed

    @cached_property
    def edited(self) -> list[Path]:
        before, after = self.overlays
        return [path for path in sorted({*before, *after}) if before.get(path) != after.get(path)]

    @cached_property
    def lines(self) -> list[Line]:
        """Those of the kernel and its helpers that differ in more than their spacing."""
        own = {line for function in self.patched.views[0].trace.functions for line in function.syntax.lines}
        return [line for path in self.edited for line in self._differing(path) if line in own]

    def missed(self, original: View, patched: View) -> Iterator[Value]:
        """Where the patched kernel can still wrap, though the change rewrote that offset or claims every finding."""
        old, new = (
            [start for overflow in find_overflows(view, self.model, possible=False) for start in overflow.starts]
            for view in (original, patched)
        )
        spellings = {start.syntax.compact for start in old if start.syntax}
        for start in new:
            if start.syntax is None or start.syntax.file.path not in self.edited:
                continue
            if self.cures_all or start.syntax.compact not in spellings:
                yield start

    def _differing(self, path: Path) -> Iterator[Line]:
        before, after = (["".join(line.split()) for line in p.source(path).lines] for p in (self.before, self.after))
        for kind, _, _, start, end in difflib.SequenceMatcher(None, before, after, autojunk=False).get_opcodes():
            changed = range(start, end) if kind != "equal" else ()
            yield from ((path, index + 1) for index in changed if re.search(r"\w", after[index]))


def instantiations(ptx: str, kernel: Kernel) -> list[Entry]:
    """For a helper, those of the kernels that call it. Overloads are told apart by their lines."""
    own = set(kernel.function.syntax.lines)
    named = [entry for entry in entries(ptx) if entry.name == kernel.id.name or not kernel.function.is_kernel]
    return [entry for entry in named if not own or not own.isdisjoint(entry.lines)]
