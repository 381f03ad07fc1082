"""What a rule proposes: edits that stand or fall together."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from codemods.findings import Finding


class NoFix(Exception):
    """Why a finding cannot be rewritten safely."""


@dataclass(frozen=True)
class Edit:
    """Replace `text[start:end]` of a file. Insertions at one offset keep the order they are listed in."""

    path: Path
    start: int
    end: int
    text: str


@dataclass(frozen=True, order=True)
class KernelId:
    """Names one function in both the original and the patched text, where its line may differ."""

    path: Path
    name: str
    ordinal: int = 0
    """How many jit functions of the same name come before it in the file."""


@dataclass(frozen=True)
class Candidate:
    """One way to cure all of a patch's findings."""

    summary: str
    edits: tuple[Edit, ...]
    is_gated: bool = False
    """Launches that worked before compile to the original's machine code."""
    is_in_loop: bool = False
    """It adds work to each trip of a loop, so what it costs depends on the launch."""

    @property
    def paths(self) -> tuple[Path, ...]:
        return tuple(sorted({edit.path for edit in self.edits}))


@dataclass(frozen=True)
class Patch:
    rule: str
    findings: tuple[Finding, ...]
    kernels: tuple[KernelId, ...]
    """Every kernel whose code changes; a changed helper brings in all its callers."""
    candidates: tuple[Candidate, ...]
    """Plain ones first, from the simplest."""
    context: tuple[KernelId, ...] = ()
    """Other kernels that its plan depends on, such as one that waits for its signal."""
    partial: bool = False
    """Its kernels have further findings of the rule, which comments tell it to leave, or which have no fix."""
    changes: frozenset[object] = frozenset()
    """The functions, and the C++ macros and places, whose text it may change."""

    @property
    def order(self) -> tuple[tuple[Path, int, int], str, tuple[KernelId, ...]]:
        return self.findings[0].place, self.rule, self.kernels

    def kernel_of(self, finding: Finding) -> KernelId:
        """The one whose name it bears, though it may lie in a helper or at a launch."""
        named = [kernel for kernel in self.kernels if kernel.name == finding.kernel] or self.kernels
        return next((kernel for kernel in named if kernel.path == finding.path), named[0])

    def keeping(self, wanted: Callable[[Finding], bool]) -> "Patch":
        return replace(self, findings=tuple(filter(wanted, self.findings)))

    @property
    def cures_all(self) -> bool:
        return not self.partial and all(finding.fixable for finding in self.findings)

    @property
    def fixable(self) -> bool:
        return any(finding.fixable for finding in self.findings)


def apply_edits(text: str, edits: Iterable[Edit]) -> str:
    pieces, done = [], 0
    for edit in sorted(edits, key=lambda edit: (edit.start, edit.end)):
        if edit.start < done:
            raise ValueError(f"overlapping edits in {edit.path}")
        pieces += [text[done : edit.start], edit.text]
        done = edit.end
    return "".join([*pieces, text[done:]])


def compose(first: Sequence[Edit], second: Sequence[Edit], between: Mapping[Path, str]) -> tuple[Edit, ...]:
    """Edits that do `first` and then `second`. `between` gives a file's text after `first`."""
    composed: list[Edit] = []
    for path in dict.fromkeys(edit.path for edit in (*first, *second)):
        spans: list[tuple[int, int, int, Edit | None]] = [(e.start, e.end, 0, e) for e in second if e.path == path]
        growth = 0
        for edit in sorted((edit for edit in first if edit.path == path), key=lambda edit: (edit.start, edit.end)):
            grows = len(edit.text) - (edit.end - edit.start)
            spans.append((edit.start + growth, edit.start + growth + len(edit.text), grows, None))
            growth += grows
        spans.sort(key=lambda span: span[:2])
        growth = 0
        while spans:
            # Edits of either kind that touch become one.
            start, end, count = spans[0][0], spans[0][1], 1
            while count < len(spans) and spans[count][0] <= end:
                end, count = max(end, spans[count][1]), count + 1
            touching, spans = spans[:count], spans[count:]
            inner = [Edit(path, e.start - start, e.end - start, e.text) for *_, e in touching if e]
            grows = sum(span[2] for span in touching)
            composed.append(
                Edit(path, start - growth, end - growth - grows, apply_edits(between[path][start:end], inner))
            )
            growth += grows
    return tuple(composed)
