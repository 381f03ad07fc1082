"""From a changed CUDA or HIP kernel to its evidence: compile both versions, then run them on made-up launches."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from codemods.cuda.protocols import find_protocols
from patcher.verify.cuda.arguments import NoLaunch
from patcher.verify.cuda.building import Builder
from patcher.verify.cuda.changes import Change, instantiations
from patcher.verify.cuda.compiling import HIP_TARGETS, Compilation, Pair, Settled
from patcher.verify.cuda.cubin import machine_code
from patcher.verify.cuda.jobs import Job, Line
from patcher.verify.cuda.planner import Planner
from patcher.verify.cuda.ptx import Entry
from patcher.verify.cuda.versions import Version, versions
from patcher.verify.cuda.witnesses import offset_witnesses, oversized_trials
from patcher.verify.messages import Machine, Result
from patcher.verify.verdicts import Evidence, Verdict, never_past_limit

_MAX_INSTANTIATIONS = 4
_NARROW = {"false", "int", "unsigned int"}
"""The template arguments of a gate's arm for small inputs."""
_WIDE_DIVISION = re.compile(r"\b(?:div|rem)\.[su]64\b")
_SAME_CODE = "it compiles to the original's machine code"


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
        same_code = False
        try:
            pair = compilation.run(self.machine.arch)
            same_code = self._keeps_code(pair)
            found = self._on_gpu(pair, math.inf if same_code else budget)
        except Settled as settled:
            found = settled.evidence
        except (NoLaunch, RecursionError) as reason:
            found = Evidence(Verdict.COMPILED, f"no launch could be made up: {reason}")
        ran = found.verdict > Verdict.COMPILED or found.time_ratio
        notes = tuple(dict.fromkeys((*compilation.notes, *found.notes, *[_SAME_CODE] * same_code)))
        return replace(found, notes=notes, device=self.machine.gpu if ran else None, same_code=same_code)

    def _keeps_code(self, pair: Pair) -> bool:
        """Whether the patch adds a gate, and each instantiation's narrow arm has the code that it had."""
        originals = instantiations(pair.original.ptx, self.change.original)
        patched = instantiations(pair.patched.ptx, self.change.patched)

        def is_kept(old: Entry) -> bool:
            narrow = [new for new in patched if (gate := _gate(old, new)) and _NARROW.issuperset(gate)]
            code = machine_code(pair.original.cubin, old.symbol)
            is_in_cubin = code is not None and any(machine_code(pair.patched.cubin, n.symbol) == code for n in narrow)
            # More instantiations move a module's constants, whose places are in the machine code but not in the PTX.
            return is_in_cubin or any(new.code == old.code for new in narrow)

        return bool(originals) and all(map(is_kept, originals))

    def _divides_wider(self, pair: Pair) -> bool:
        """A 64-bit division is a subroutine. Short of timing, it is the surest sign of a slower kernel."""
        sides = ((pair.original, self.change.original), (pair.patched, self.change.patched))
        before, after = (
            min((len(_WIDE_DIVISION.findall(entry.code)) for entry in instantiations(build.ptx, kernel)), default=0)
            for build, kernel in sides
        )
        return after > before

    def _on_gpu(self, pair: Pair, budget: float) -> Evidence:
        if pair.unit.hip:
            return Evidence(Verdict.COMPILED, f"HIP is compiled, for {' and '.join(HIP_TARGETS)}, but not run")
        if self.machine.arch is None:
            too_slow = budget < math.inf and self._divides_wider(pair)
            return Evidence(Verdict.COMPILED, "there is no NVIDIA GPU", too_slow=too_slow)
        coded = {line for entry in instantiations(pair.patched.ptx, self.change.patched) for line in entry.lines}
        lines = [line for line in self.change.lines if line in coded]
        best, unrun, jobs, reason = None, set(lines), 0, "no launch of it was found"
        for original, arms in self._versions(pair, unrun):
            try:
                job, loops = self._job(original, arms, lines, timed=best is None or best.verdict < Verdict.VERIFIED)
            except NoLaunch as lack:
                reason = str(lack)
                continue
            result, jobs = self.run(replace(job, max_slowdown=budget)), jobs + 1
            if result.evidence.verdict is Verdict.REJECTED:
                return result.evidence
            is_unforced = loops and not any(job.trials[index].others for index in result.compiled)
            evidence = never_past_limit(result.evidence) if is_unforced else result.evidence
            best = evidence if best is None or evidence.verdict > best.verdict else best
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

    def _job(self, original: Version, arms: Sequence[Version], lines: Sequence[Line], timed: bool) -> tuple[Job, bool]:
        """With whether the patch loops over the grid."""
        with self.lock:
            protocols = list(find_protocols([original.view.trace])) if self.change.orders else []
            planner = Planner(original, arms, protocols)
            job, loops = planner.job(lines, timed), bool(planner.looped_axes)
            if not timed or job.race:
                return job, loops
            if loops:
                return replace(job, oversized=oversized_trials(planner)), loops
            missed = {value for arm in arms for value in self.change.missed(original.view, arm.view)}
            return replace(job, witnesses=offset_witnesses(planner, missed)), loops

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
    return _gate(original.entry, patched.entry) is not None


def _gate(original: Entry, patched: Entry) -> tuple[str, ...] | None:
    """The template arguments that a patch has put in front, or None if the rest are not the original's."""
    before, after = original.template_arguments, patched.template_arguments
    added = len(after) - len(before)
    return after[:added] if added >= 0 and after[added:] == before else None
