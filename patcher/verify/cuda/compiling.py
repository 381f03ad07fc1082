"""The checks that need no GPU: both versions compile, on each `#if` branch in reach, and the code shows each order."""

import math
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace

from codemods.cuda.analysis import Kernel
from codemods.cuda.protocols import protocols_of
from patcher.report.paths import shown
from patcher.verify.cuda.building import Builder, BuildError, Built, Unit
from patcher.verify.cuda.changes import Change, instantiations
from patcher.verify.cuda.jobs import Line
from patcher.verify.cuda.orderings import read_protocol
from patcher.verify.cuda.ptx import normalized
from patcher.verify.cuda.units import unit_of, units_for, with_header
from patcher.verify.verdicts import Evidence, Verdict

HIP_TARGETS = ("gfx90a", "gfx1030")
_DEFAULT_TARGET = "sm_90"
_WARP_SIZE = 32
# Each with the values of `__CUDA_ARCH__` in an `#if` for which it is worth trying.
_OTHER_TARGETS = {"sm_90": range(1, 901), "sm_80": range(801, 2000), "sm_75": range(751, 801)}


class Settled(Exception):
    """The verdict, where no further check could change it."""

    def __init__(self, verdict: Verdict, reason: str) -> None:
        self.evidence = Evidence(verdict, reason)


@dataclass(frozen=True)
class Pair:
    unit: Unit
    original: Built
    patched: Built


class Compilation:
    """`lock` is held while the project is read."""

    def __init__(self, change: Change, builder: Builder, lock: AbstractContextManager[object]) -> None:
        self.change, self.builder, self.lock = change, builder, lock
        self.notes: list[str] = []

    def run(self, arch: str | None) -> Pair:
        target = arch or _DEFAULT_TARGET
        pair = self._first_with_the_kernel(target)
        unit = pair.unit
        self._launchers(unit, HIP_TARGETS[0] if unit.hip else target)
        others = [self._both(unit, amd) for amd in HIP_TARGETS[1:]] if unit.hip else self._other_branches(pair, target)
        self._read_orderings([pair, *others])
        self.notes += [f"{header} is not installed, and made-up declarations stood in" for header, _ in unit.stand_ins]
        if unit.text and self.change.original.function.template:
            self.notes.append("no file that compiles instantiates it, so its template arguments are made up")
        return pair

    def _both(self, unit: Unit, target: str) -> Pair:
        """Raises `BuildError` only for the original."""
        before, after = self.change.overlays
        original = self.builder.build(unit, before, target)
        try:
            return Pair(unit, original, self.builder.build(unit, after, target))
        except BuildError as error:
            verdict = Verdict.UNCHECKED if error.missing else Verdict.REJECTED
            raise Settled(verdict, f"it does not compile for {target}: {error}") from None

    def _completed(self, unit: Unit, target: str) -> Unit:
        """With the headers that the original needs. Where a stand-in is not enough, its header is the cause."""
        cause: BuildError | None = None
        while True:
            try:
                self.builder.build(unit, self.change.overlays[0], target)
                return unit
            except BuildError as error:
                if error.header is None:
                    raise cause or error from None
                with self.lock:
                    completed = with_header(self.change.before.cuda, self.change.original, unit, error.header)
                if completed is None:
                    raise
                cause, unit = error if completed.stand_ins != unit.stand_ins else cause, completed

    def _first_with_the_kernel(self, nvidia: str) -> Pair:
        kernel, reasons = self.change.original, list[str]()
        with self.lock:
            units = list(units_for(self.change.before.cuda, kernel))
        for unit in units:
            targets = HIP_TARGETS if unit.hip else (nvidia,)
            try:
                for overlay in self.change.overlays:
                    self.builder.start(unit, overlay, targets[0])
                unit = self._completed(unit, targets[0])
                code = self.builder.build(unit, self.change.overlays[0], targets[0]).ptx
                if (
                    (kernel.id.name in code or not kernel.function.is_kernel)
                    if unit.hip
                    else instantiations(code, kernel)
                ):
                    first, *_ = (self._both(unit, target) for target in targets)
                    return first
            except BuildError as error:
                reasons.append(f"the original does not compile: {error}")
        raise Settled(Verdict.UNCHECKED, reasons[0] if reasons else "no file that was tried instantiates it")

    def _launchers(self, done: Unit, target: str) -> None:
        """Other edited files, such as one that launches the kernel through a prototype."""
        with self.lock:
            paths = [path for path in self.change.edited if path not in done.headers]
            units = [replace(unit_of(self.change.before.cuda, path), hip=done.hip) for path in paths]
        for unit in units:
            try:
                self._both(self._completed(unit, target), target)
            except BuildError as error:
                raise Settled(Verdict.UNCHECKED, f"the original {shown(unit.path)} does not compile: {error}") from None

    def _other_branches(self, first: Pair, done: str) -> list[Pair]:
        pairs: list[Pair] = []
        for target in (target for target in _OTHER_TARGETS if target != done):
            limits = re.findall(r"__CUDA_ARCH__\s*[<>=]+\s*(\w+)", " ".join(self._uncoded([first, *pairs]).values()))
            if any(not limit.isdigit() or int(limit) in _OTHER_TARGETS[target] for limit in limits):
                with suppress(BuildError):
                    pairs.append(self._both(first.unit, target))
                    self.notes.append(f"compiled for {target} too")
        for path, line in list(self._uncoded([first, *pairs]))[:1]:
            self.notes.append(
                f"{shown(path)}:{line} is in an #if branch that gave no code in {self.change.patched.id.name}"
            )
        return pairs

    def _uncoded(self, pairs: Sequence[Pair]) -> dict[Line, str]:
        """Changed lines in `#if` branches that gave no code, each with the conditions of its `#if`."""
        coded = {
            line for p in pairs for entry in instantiations(p.patched.ptx, self.change.patched) for line in entry.lines
        }
        found = {}
        for path, number in self.change.lines:
            file = self.change.after.sources.file(path)
            for branch in file.branches_at(file.source.line_start(number))[-1:]:
                if coded.isdisjoint((path, n) for n in range(file.line(branch.start), file.line(branch.end))):
                    found[path, number] = " ".join(b.condition for b in file.branches if b.group == branch.group)
        return found

    def _read_orderings(self, pairs: Sequence[Pair]) -> None:
        """A stress run alone would prove nothing, so the order of each signal and wait is read in the compiled code."""
        if not self.change.orders:
            return
        change = self.change
        with self.lock:
            own = _mended([change.original], [change.patched], change.patched)
            protocols = own or _mended(*self._neighbours(), change.patched)
            one_warp = _is_one_warp(change.patched)
        readings = [read_protocol(pair.patched.ptx, lines, one_warp) for lines in protocols for pair in pairs]
        code = "assembly" if pairs[0].unit.hip else "PTX"
        for gap in (gap for reading in readings for gap in reading.gaps):
            raise Settled(Verdict.REJECTED, f"in the {code}, the access at {_shown(gap.line)} lacks {gap.lack}")
        found = {line for reading in readings for line in reading.lines}
        if unread := [line for lines in protocols for line in lines if line not in found]:
            self.notes.append(f"the {code} has no atomic at {_shown(min(unread))}, so its order was not read")
        elif found:
            self.notes.append(f"the {code} shows the order of each signal and wait")
        if not (own and found):
            raise Settled(Verdict.COMPILED, "it signals, or waits for, another kernel, and was not run")

    def _neighbours(self) -> tuple[list[Kernel], list[Kernel]]:
        """The kernels of its file, before and after."""
        paths = [self.change.original.function.syntax.file.path]
        return self.change.before.cuda.kernels_in(paths), self.change.after.cuda.kernels_in(paths)


def _mended(before: Sequence[Kernel], after: Sequence[Kernel], kernel: Kernel) -> list[frozenset[Line]]:
    """The lines of each protocol of the kernel that was faulty. What it lacked is for the check to work out."""
    places = (
        [step.event.syntax.place for step in new.steps]
        for old, new in zip(protocols_of(before), protocols_of(after), strict=False)
        if any(step.lacks for step in old.steps)
        if any(step.trace.function is kernel.function for step in new.steps)
    )
    return list(dict.fromkeys(frozenset((normalized(place[0]), place[1]) for place in own) for own in places))


def _is_one_warp(kernel: Kernel) -> bool:
    blocks = [math.prod(size.number or math.inf for size in launch.extents("block")) for launch in kernel.launches]
    return max(blocks, default=math.inf) <= _WARP_SIZE


def _shown(line: Line) -> str:
    return f"{shown(line[0])}:{line[1]}"
