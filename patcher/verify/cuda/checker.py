"""From a changed CUDA or HIP kernel to its evidence: compile both versions, then run what differs."""

import difflib
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path

from codemods.cuda.analysis import Kernel
from codemods.cuda.protocols import find_protocols
from codemods.project import Project
from codemods.sizes import SizeModel
from patcher.report.paths import shown
from patcher.verify.cuda import orderings
from patcher.verify.cuda.arguments import NoLaunch
from patcher.verify.cuda.building import Builder, BuildError, Built, Unit
from patcher.verify.cuda.jobs import Job, Line
from patcher.verify.cuda.planner import Planner
from patcher.verify.cuda.ptx import Entry, entries
from patcher.verify.cuda.units import unit_of, units_for
from patcher.verify.cuda.versions import Version, versions
from patcher.verify.cuda.witnesses import offset_witnesses, oversized_trials
from patcher.verify.messages import Machine, Result
from patcher.verify.verdicts import Evidence, Verdict

_DEFAULT_TARGET = "sm_90"
_HIP_TARGETS = ("gfx90a", "gfx1030")
# Each with the values of `__CUDA_ARCH__` in an `#if` for which it is worth trying.
_OTHER_TARGETS = {"sm_90": range(1, 901), "sm_80": range(801, 2000), "sm_75": range(751, 801)}
_MAX_INSTANTIATIONS = 4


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


class _Stop(Exception):
    def __init__(self, verdict: Verdict, reason: str) -> None:
        self.evidence = Evidence(verdict, reason)


@dataclass(frozen=True)
class _Pair:
    unit: Unit
    original: Built
    patched: Built


class Check:
    """`lock` is held while the project is read."""

    def __init__(
        self,
        change: Change,
        builder: Builder,
        machine: Machine,
        run: Callable[[Job], Result],
        lock: AbstractContextManager[object],
    ) -> None:
        self.change, self.builder, self.machine, self.run, self.lock = change, builder, machine, run, lock
        self.notes: list[str] = []
        with lock:
            self.overlays = [project.sources.changed for project in (change.before, change.after)]
            self.edited = [path for path, data in self.overlays[1].items() if self.overlays[0].get(path) != data]
            self.lines = [line for path in self.edited for line in _changed_lines(change, path) if self._is_own(line)]

    def _is_own(self, line: Line) -> bool:
        file = self.change.after.sources.file(line[0])
        spans = (f.syntax.span for f in self.change.patched.views[0].trace.functions)
        return any(s and s.path == line[0] and file.line(s.start) <= line[1] <= file.line(s.end) for s in spans)

    def evidence(self, budget: float) -> Evidence:
        try:
            pair = self._compile()
            found = self._on_gpu(pair, budget)
        except _Stop as stop:
            found = stop.evidence
        except (NoLaunch, RecursionError) as reason:
            found = Evidence(Verdict.COMPILED, f"no launch could be made up: {reason}")
        ran = found.verdict > Verdict.COMPILED or found.time_ratio
        return replace(found, notes=(*self.notes, *found.notes), device=self.machine.gpu if ran else None)

    def _both(self, unit: Unit, target: str) -> _Pair:
        """Raises `BuildError` only for the original."""
        original = self.builder.build(unit, self.overlays[0], target)
        try:
            return _Pair(unit, original, self.builder.build(unit, self.overlays[1], target))
        except BuildError as error:
            verdict = Verdict.UNCHECKED if error.missing else Verdict.REJECTED
            raise _Stop(verdict, f"it does not compile for {target}: {error}") from None

    def _entries(self, built: Built, kernel: Kernel) -> list[Entry]:
        span, file = kernel.function.syntax.span, kernel.function.syntax.file
        own = {(span.path, line) for line in range(file.line(span.start), file.line(span.end) + 1)} if span else None
        named = [e for e in entries(built.ptx) if e.name == kernel.id.name or not kernel.function.is_kernel]
        return [entry for entry in named if own is None or not own.isdisjoint(entry.lines)]

    def _compile(self) -> _Pair:
        change, reasons = self.change, list[str]()
        with self.lock:
            units = list(units_for(change.before.cuda, change.original))
        for unit in units:
            targets = _HIP_TARGETS if unit.hip else (self.machine.arch or _DEFAULT_TARGET,)
            try:
                built = self.builder.build(unit, self.overlays[0], targets[0])
                if change.original.id.name in built.ptx if unit.hip else self._entries(built, change.original):
                    pairs = [self._both(unit, target) for target in targets]
                    break
            except BuildError as error:
                reasons.append(f"the original does not compile: {error}")
        else:
            raise _Stop(Verdict.UNCHECKED, reasons[0] if reasons else "no file that was tried instantiates it")
        self._compile_launchers(unit, targets[0])
        if not unit.hip:
            pairs += self._other_branches(unit, targets[0], pairs[0])
            self._read_orderings(pairs)
        self.notes += ["its template arguments are made up"] if unit.text and change.original.function.template else []
        return pairs[0]

    def _compile_launchers(self, done: Unit, target: str) -> None:
        """Other edited files, such as one that launches the kernel through a prototype."""
        for path in (path for path in self.edited if path not in done.headers):
            with self.lock:
                unit = unit_of(self.change.before.cuda, path)
            try:
                self._both(replace(unit, hip=done.hip), target)
            except BuildError as error:
                raise _Stop(Verdict.UNCHECKED, f"the original {shown(path)} does not compile: {error}") from None

    def _other_branches(self, unit: Unit, done: str, first: _Pair) -> list[_Pair]:
        pairs: list[_Pair] = []
        for target in (target for target in _OTHER_TARGETS if target != done):
            tests = " ".join(self._uncompiled([first, *pairs]).values())
            limits = re.findall(r"__CUDA_ARCH__\s*[<>=]+\s*(\w+)", tests)
            if any(not limit.isdigit() or int(limit) in _OTHER_TARGETS[target] for limit in limits):
                try:
                    pairs.append(self._both(unit, target))
                    self.notes.append(f"compiled for {target} too")
                except BuildError:
                    continue
        for path, line in list(self._uncompiled([first, *pairs]))[:1]:
            self.notes.append(f"{shown(path)}:{line} is in an #if branch that gave no code in {self.change.patched.id.name}")
        return pairs

    def _uncompiled(self, pairs: Sequence[_Pair]) -> dict[Line, str]:
        """Changed lines in `#if` branches that gave no code, each with the conditions of its `#if`."""
        coded = {line for pair in pairs for e in self._entries(pair.patched, self.change.patched) for line in e.lines}
        found = {}
        for path, number in self.lines:
            file = self.change.after.sources.file(path)
            for branch in file.branches_at(file.source.line_start(number))[-1:]:
                if coded.isdisjoint((path, n) for n in range(file.line(branch.start), file.line(branch.end))):
                    found[path, number] = " ".join(b.condition for b in file.branches if b.group == branch.group)
        return found

    def _read_orderings(self, pairs: Sequence[_Pair]) -> None:
        """A stress run alone would prove nothing, so the order of each signal and wait is read in the PTX."""
        if not self.change.orders:
            return
        with self.lock:
            before, after = (
                list(find_protocols([k.views[0].trace])) for k in (self.change.original, self.change.patched)
            )
        seen = False
        for was, protocol in zip(before, after, strict=False):
            for old, step in zip(was.steps, protocol.steps, strict=False):
                line = step.event.syntax.place[:2]
                for ptx in (
                    pair.patched.ptx for pair in pairs if old.lacks and orderings.has_access(pair.patched.ptx, line)
                ):
                    seen = True
                    lack = step.signals and orderings.check_signal(ptx, line, protocol.system, "barrier" in old.lacks)
                    lack = lack or ("acquire" in old.lacks and orderings.check_wait(ptx, line, protocol.system))
                    if lack:
                        raise _Stop(
                            Verdict.REJECTED, f"in the PTX, the access at {shown(line[0])}:{line[1]} lacks {lack}"
                        )
        if not seen:
            raise _Stop(Verdict.COMPILED, "it signals, or waits for, another kernel, and was not run")
        self.notes.append("the PTX shows the order of each signal and wait")

    def _on_gpu(self, pair: _Pair, budget: float) -> Evidence:
        if pair.unit.hip:
            return Evidence(Verdict.COMPILED, f"HIP is compiled, for {' and '.join(_HIP_TARGETS)}, but not run")
        if self.machine.arch is None:
            return Evidence(Verdict.COMPILED, "there is no NVIDIA GPU")
        coded = {line for entry in self._entries(pair.patched, self.change.patched) for line in entry.lines}
        lines = [line for line in self.lines if line in coded]
        best, unrun, jobs, reason = None, set(lines), 0, "no launch of it was found"
        for planner in self._planners(pair, unrun):
            try:
                with self.lock:
                    job = self._job(planner(), lines, timed=best is None or best.verdict < Verdict.VERIFIED)
            except NoLaunch as lack:
                reason = str(lack)
                continue
            result, jobs = self.run(replace(job, max_slowdown=budget)), jobs + 1
            if result.evidence.verdict is Verdict.REJECTED:
                return result.evidence
            best = result.evidence if best is None or result.evidence.verdict > best.verdict else best
            unrun -= {lines[index] for index in result.ran}
            if (best.verdict >= Verdict.VERIFIED and not unrun) or jobs == _MAX_INSTANTIATIONS:
                break
        if best is None:
            raise NoLaunch(reason)
        if unrun and best.verdict > Verdict.COMPILED:
            path, number = min(unrun)
            code = self.change.after.source(path).lines[number - 1].strip()
            return replace(
                best, verdict=Verdict.COMPILED, witness=None, reason=f"no launch was found that runs `{code[:80]}`"
            )
        return best

    def _job(self, planner: Planner, lines: Sequence[Line], timed: bool) -> Job:
        job = planner.job(lines, timed)
        if not timed or job.race:
            return job
        if planner.looped_axes:
            return replace(job, oversized=oversized_trials(planner))
        return replace(job, witnesses=offset_witnesses(planner, self.change.cures_all))

    def _planners(self, pair: _Pair, unrun: set[Line]) -> Iterator[Callable[[], Planner]]:
        """One for each instantiation, first those with the most changed lines that have not run yet."""
        change = self.change
        with self.lock:
            originals = list(
                versions(
                    change.before.cuda, change.original, self._entries(pair.original, change.original), pair.original
                )
            )
            patched = list(
                versions(change.after.cuda, change.patched, self._entries(pair.patched, change.patched), pair.patched)
            )
        pending = [(old, arms) for old in originals if (arms := [new for new in patched if _is_arm(old, new)])]
        while pending:
            old, arms = max(pending, key=lambda item: sum(len(unrun & arm.entry.lines) for arm in item[1]))
            pending.remove((old, arms))

            def planner(old: Version = old, arms: list[Version] = arms) -> Planner:
                protocols = list(find_protocols([old.view.trace])) if change.orders else []
                return Planner(old, arms, change.model, protocols)

            yield planner


def _is_arm(original: Version, patched: Version) -> bool:
    """A patch may put one template argument in front of the others."""
    before, after = original.entry.template_arguments, patched.entry.template_arguments
    return after == before or after[1:] == before


def _changed_lines(change: Change, path: Path) -> Iterator[Line]:
    before, after = ([re.sub(r"\s", "", line) for line in p.source(path).lines] for p in (change.before, change.after))
    for kind, _, _, start, end in difflib.SequenceMatcher(None, before, after, autojunk=False).get_opcodes():
        changed = range(start, end) if kind != "equal" else ()
        yield from ((path, index + 1) for index in changed if re.search(r"\w", after[index]))
