"""Findings at a glance: one place for each kernel and rule, what kernels share said once, and a table by folder."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from rich.console import Console

from codemods.findings import Confidence, Finding
from codemods.patches import KernelId, Patch
from codemods.project import Project
from patcher.report.paths import shown
from patcher.report.text import counted, say, show_findings, some

_MARGIN = " " * 7
_LINES, _KERNELS, _FOLDERS = 8, 10, 15


@dataclass(frozen=True)
class Faults:
    """Those of one kernel under one rule."""

    kernel: KernelId
    findings: Sequence[Finding]

    @cached_property
    def lead(self) -> Finding:
        return first_to_break(self.findings)


def first_to_break(findings: Iterable[Finding]) -> Finding:
    def order(finding: Finding) -> tuple[bool, float, tuple[Path, int, int]]:
        growth = min((limit.threshold.growth for limit in finding.limits), default=0)
        return finding.confidence is Confidence.POSSIBLE, growth, finding.place

    return min(findings, key=order)


def by_kernel(patches: Iterable[Patch]) -> list[Faults]:
    """In the order of the source, with a kernel's rules together."""
    found: dict[KernelId, dict[str, list[Finding]]] = {}
    for patch in sorted(patches, key=lambda patch: patch.order):
        for finding in patch.findings:
            found.setdefault(patch.kernel_of(finding), {}).setdefault(finding.rule, []).append(finding)
    return [Faults(kernel, own) for kernel, by_rule in found.items() for own in by_rule.values()]


def show_overview(console: Console, project: Project, faults: Iterable[Faults]) -> None:
    alike: dict[object, list[Faults]] = {}
    for own in faults:
        reasons = frozenset(finding.no_fix for finding in own.findings)
        alike.setdefault((own.lead.rule, own.lead.message, own.lead.confidence, reasons), []).append(own)
    for first, *others in alike.values():
        show_findings(console, project, [first.lead])
        for line in _other_places(first):
            say(console, (_MARGIN + line, "dim"))
        if others:
            places = [f"{own.kernel.name} ({shown(own.lead.path)}:{own.lead.line})" for own in others]
            say(console, f"{_MARGIN}the same in {counted(len(others), 'more kernel')}: {some(places, _KERNELS)}")


def _other_places(faults: Faults) -> Iterator[str]:
    lead = faults.lead
    by_reason: dict[str | None, list[Finding]] = {}
    for finding in (finding for finding in faults.findings if finding is not lead):
        by_reason.setdefault(finding.no_fix, []).append(finding)
    for reason, findings in by_reason.items():
        here = [str(line) for line in sorted({f.line for f in findings if f.path == lead.path})]
        elsewhere = sorted({f"{shown(f.path)}:{f.line}" for f in findings if f.path != lead.path})
        label = "at" if not here else "on line" if len(here) == 1 else "on lines"
        lack = f"; no automatic fix: {reason}" if reason else ""
        yield f"and {counted(len(findings), 'more place')}, {label} {some([*here, *elsewhere], _LINES)}{lack}"


def show_folders(console: Console, faults: Sequence[Faults], root: Path) -> None:
    """Each row is a pattern that excludes it and no other, for settings that lie in `root`."""
    file_of = {own.kernel: Path(shown(own.kernel.path, root)) for own in faults}
    files = set(file_of.values())
    patterns = {folder: _pattern(folder, files) for folder in {file.parent for file in files}}
    if len(patterns) < 2:
        return
    rows: dict[str, list[Faults]] = {}
    for own in faults:
        rows.setdefault(patterns[file_of[own.kernel].parent], []).append(own)
    ordered = sorted(rows.items(), key=lambda row: -sum(len(own.findings) for own in row[1]))
    if len(ordered) > _FOLDERS:
        rest = [own for _, row in ordered[_FOLDERS - 1 :] for own in row]
        ordered[_FOLDERS - 1 :] = [(counted(len({own.kernel.path.parent for own in rest}), "other folder"), rest)]
    console.line()
    say(console, ("Findings  Kernels  Folder", "bold"))
    for name, row in ordered:
        say(console, f"{sum(len(own.findings) for own in row):>8}  {len({own.kernel for own in row}):>7}  {name}")
    console.line()


def _pattern(folder: Path, files: Collection[Path]) -> str:
    """Folders of one name share it, as a vendor's backends do, unless one lies inside another folder of that name."""
    folders = {file.parent for file in files}
    namesakes = {other for other in folders if other.name == folder.name}
    is_shared = len(namesakes) > 1 and not any(folder.name in other.parent.parts for other in namesakes)
    if is_shared:
        start = f"**/{_escaped(folder.name)}/"
        holds_others = any(folder.name in other.parts for other in folders - namesakes)
    else:
        # A pattern with no slash before its end matches at any depth.
        matches_deeper = len(folder.parts) == 1 and any(folder.name in other.parts[1:] for other in folders)
        start = "/" * (matches_deeper or not folder.parts) + "".join(f"{_escaped(part)}/" for part in folder.parts)
        holds_others = any(folder in other.parents for other in folders)
    if not holds_others:
        return start
    suffix, *more = {file.suffix for file in files if file.parent in (namesakes if is_shared else {folder})}
    return f"{start}*{'.*' if more else suffix}"


def _escaped(name: str) -> str:
    return re.sub(r"[][*?\\]|^[!#]", r"\\\g<0>", name)
