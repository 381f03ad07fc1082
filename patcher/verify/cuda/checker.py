"""From a changed CUDA or HIP kernel to its evidence: compile both versions, then run them on made-up launches."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from codemods.cuda.protocols import find_protocols
from patcher.verify.cuda.arguments import NoLaunch
from patcher.verify.cuda.building import Builder
from patcher.verify.cuda.changes import Change, instantiations
from patcher.verify.cuda.compiling import HIP_TARGETS, Compilation, Pair, Settled
from patcher.verify.cuda.jobs import Job, Line
from patcher.verify.cuda.planner import Planner
from patcher.verify.cuda.versions import Version, versions
from patcher.verify.cuda.witnesses import offset_witnesses, oversized_trials
from patcher.verify.messages import Machine, Result
from patcher.verify.verdicts import Evidence, Verdict

_MAX_INSTANTIATIONS = 4


@dataclass(frozen=True)
class Check:
    change: Change
    builder: Builder
    machine: Machine
    run: Callable[[Job], Result]
    lock: AbstractContextManager[object]
    """Held while the project is read."""

    def evidence(self, budget: float) -> Evidence:
        compilation = Compilation(self.change, self.builder, self.lock)
        try:
            found = self._on_gpu(compilation.run(self.machine.arch), budget)
        except Settled as settled:
            found = settled.evidence
        except (NoLaunch, RecursionError) as reason:
            found = Evidence(Verdict.COMPILED, f"no launch could be made up: {reason}")
        ran = found.verdict > Verdict.COMPILED or found.time_ratio
        return replace(found, notes=(*compilation.notes, *found.notes), device=self.machine.gpu if ran else None)

    def _on_gpu(self, pair: Pair, budget: float) -> Evidence:
        if pair.unit.hip:
            return Evidence(Verdict.COMPILED, f"HIP is compiled, for {' and '.join(HIP_TARGETS)}, but not run")
        if self.machine.arch is None:
            return Evidence(Verdict.COMPILED, "there is no NVIDIA GPU")
        coded = {line for entry in instantiations(pair.patched.ptx, self.change.patched) for line in entry.lines}
        lines = [line for line in self.change.lines if line in coded]
        best, unrun, jobs, reason = None, set(lines), 0, "no launch of it was found"
        for original, arms in self._versions(pair, unrun):
            try:
                job = self._job(original, arms, lines, timed=best is None or best.verdict < Verdict.VERIFIED)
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
            reason = f"no launch was found that runs `{self.change.after.source(path).lines[number - 1].strip()[:80]}`"
            return replace(best, verdict=Verdict.COMPILED, witness=None, reason=reason)
        return best

    def _job(self, original: Version, arms: Sequence[Version], lines: Sequence[Line], timed: bool) -> Job:
        with self.lock:
            protocols = list(find_protocols([original.view.trace])) if self.change.orders else []
            planner = Planner(original, arms, protocols)
            job = planner.job(lines, timed)
            if not timed or job.race:
                return job
            if planner.looped_axes:
                return replace(job, oversized=oversized_trials(planner))
            missed = {value for arm in arms for value in self.change.missed(original.view, arm.view)}
            return replace(job, witnesses=offset_witnesses(planner, missed))

    def _versions(self, pair: Pair, unrun: set[Line]) -> Iterator[tuple[Version, list[Version]]]:
        """Each instantiation with its patched ones, first those with the most changed lines that have not run yet."""
        change = self.change
        with self.lock:
            originals = list(versions(change.before.cuda, change.original, pair.original))
            patched = list(versions(change.after.cuda, change.patched, pair.patched))
        pending = [(old, arms) for old in originals if (arms := [new for new in patched if _is_arm(old, new)])]
        while pending:
            chosen = max(pending, key=lambda item: sum(len(unrun & arm.entry.lines) for arm in item[1]))
            pending.remove(chosen)
            yield chosen


def _is_arm(original: Version, patched: Version) -> bool:
    """A patch may put one template argument in front of the others."""
    before, after = original.entry.template_arguments, patched.entry.template_arguments
    return after == before or after[1:] == before
