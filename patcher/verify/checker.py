"""From a changed kernel to its evidence."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from codemods.project import Project, is_cpp
from patcher.report.progress import progress
from patcher.verify import cache
from patcher.verify.cuda import changes as cuda
from patcher.verify.cuda.building import Builder
from patcher.verify.cuda.checker import Check
from patcher.verify.cuda.units import is_hip
from patcher.verify.jobs import Job
from patcher.verify.messages import AnyJob, Result
from patcher.verify.plan.pairing import Unplannable
from patcher.verify.plan.planner import Change, Line, Plan, Planner
from patcher.verify.policy import RACE_SLOWDOWN, Policy
from patcher.verify.pool import Workers
from patcher.verify.verdicts import Evidence, Verdict, never_past_limit

Item = TypeVar("Item")
Answer = TypeVar("Answer")


class Checker:
    def __init__(self, pool: Workers, policy: Policy) -> None:
        self.pool, self.policy = pool, policy
        self.builder = Builder()
        usual = Verdict.VERIFIED if pool.machine.gpu else Verdict.COMPILED
        self.bar = usual if policy.bar is None else policy.bar
        self.analysis = threading.RLock()
        """Held while reading the project, whose caches are not safe across threads."""

    def close(self) -> None:
        self.builder.close()

    def _interrupt(self) -> None:
        self.pool.close()
        self.builder.close()

    def each(self, label: str, items: Sequence[Item], work: Callable[[Item], Answer]) -> list[Answer]:
        """`work` for every item, as many at a time as there are workers."""
        with progress(label, len(items)) as advance:
            threads = ThreadPoolExecutor(self.pool.size)
            try:
                futures = [threads.submit(work, item) for item in items]
                for future in futures:
                    future.add_done_callback(lambda done: done.cancelled() or advance())
                return [future.result() for future in futures]
            except BaseException:
                self._interrupt()
                raise
            finally:
                threads.shutdown(cancel_futures=True)

    def check(self, change: Change, spent: float = 0) -> Evidence:
        """`spent` is the part of the time budget, in percent, that earlier patches to the kernel have used."""
        machine = self.pool.machine
        if machine.toolchain is None:
            return Evidence(Verdict.UNCHECKED, machine.lack)
        try:
            with self.analysis:
                planner = Planner(change, on_gpu=machine.gpu is not None)
            return replace(self._follow(planner, spent), device=machine.gpu)
        except (Unplannable, RecursionError) as reason:
            return Evidence(Verdict.UNCHECKED, f"no launch could be made up: {reason}")

    def check_native(self, change: cuda.Change, spent: float = 0) -> Evidence:
        check = Check(change, self.builder, self.pool.machine, self.run, self.analysis)
        return check.evidence(self._budget(change.orders, spent))

    def bar_for(self, project: Project, path: Path) -> Verdict:
        """`verified` where a GPU can run that file's language, unless the user has set the bar."""
        machine = self.pool.machine
        with self.analysis:
            if not is_cpp(path):
                return self.bar
            runs = machine.arch and not is_hip(project.sources, path)
        return (Verdict.VERIFIED if runs else Verdict.COMPILED) if self.policy.bar is None else self.policy.bar

    def _budget(self, is_race: bool, spent: float) -> float:
        budget = max(self.policy.max_slowdown, RACE_SLOWDOWN if is_race else 0)
        return max(budget - spent, budget / 4)

    def _plans(self, planner: Planner) -> Iterator[Plan]:
        plans = planner.plans()
        while True:
            with self.analysis:
                plan = next(plans, None)
            if plan is None:
                return
            yield plan

    def _follow(self, planner: Planner, spent: float) -> Evidence:
        """Try plan after plan until every changed line has been through the strongest check there is."""
        goal = Verdict.VERIFIED if self.pool.machine.gpu else Verdict.COMPILED
        uncompiled, unrun = set(planner.changed_lines), set(planner.changed_lines)
        best: Evidence | None = None
        with self.analysis:
            unforced = planner.pairing.caps_grid
        for plan in self._plans(planner):
            job = replace(plan.job, max_slowdown=self._budget(plan.job.protocol is not None, spent))
            if best and best.verdict >= goal:
                if not any(lines & (unrun if goal is Verdict.VERIFIED else uncompiled) for lines in plan.reached):
                    continue
                job = replace(job, timings=(), witnesses=(), oversized=None)
            result = self.run(job)
            if result.evidence.verdict is Verdict.REJECTED:
                return result.evidence
            unforced &= not any(job.trials[index].others for index in result.ran)
            evidence = never_past_limit(result.evidence) if unforced else result.evidence
            best = evidence if best is None else _better(best, evidence)
            uncompiled.difference_update(*(plan.reached[index] for index in result.compiled))
            unrun.difference_update(*(plan.reached[index] for index in result.ran))
            if best.verdict >= goal and not (unrun if goal is Verdict.VERIFIED else uncompiled):
                return best
        assert best is not None
        if uncompiled and best.verdict > Verdict.UNCHECKED:
            return _capped(best, Verdict.UNCHECKED, "compiles", uncompiled)
        return _capped(best, Verdict.COMPILED, "runs", unrun) if best.verdict > Verdict.COMPILED else best

    def run(self, job: AnyJob) -> Result:
        recorded = isinstance(job, Job) and any(trial.recording for trial in job.trials)
        entry = cache.entry_for(job, self.pool.machine) if self.policy.cache and not recorded else None
        if entry and (stored := cache.load(entry)):
            return stored
        result = self.pool.run(job)
        # What could not be checked may be down to a package that is installed later.
        if entry and not result.broken and result.evidence.verdict is not Verdict.UNCHECKED:
            cache.store(entry, result)
        return result


def _better(first: Evidence, second: Evidence) -> Evidence:
    """The stronger verdict, with what every launch that compiled showed of the machine code."""
    compiled = [evidence for evidence in (first, second) if evidence.verdict >= Verdict.COMPILED]
    same_code = bool(compiled) and all(evidence.same_code for evidence in compiled)
    best = second if second.verdict > first.verdict else first
    return replace(best, same_code=same_code, too_slow=first.too_slow or second.too_slow)


def _capped(evidence: Evidence, verdict: Verdict, verb: str, missed: set[Line]) -> Evidence:
    function, line = min(missed, key=lambda line: (line[0].id, line[1]))
    code = function.module.source.lines[line - 1].strip()
    return replace(evidence, verdict=verdict, witness=None, reason=f"no launch was found that {verb} `{code[:80]}`")
