"""Checking each change on every GPU model of a cluster."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from codemods.project import Project, is_cpp
from patcher.verify.checker import Checker
from patcher.verify.cluster.fleet import Fleet, NodeLost
from patcher.verify.cuda import changes as cuda
from patcher.verify.cuda.units import is_hip
from patcher.verify.jobs import Job, Lifted
from patcher.verify.messages import AnyJob, Result
from patcher.verify.plan.planner import Change
from patcher.verify.policy import Policy
from patcher.verify.verdicts import Evidence, Verdict, across_models

_LIFTED_ALONE = "a node gets the kernel without its project, so a name that cannot be lifted must be installed there"


class _ModelChecker(Checker):
    def __init__(self, fleet: Fleet, whole: Checker, name: str | None) -> None:
        super().__init__(fleet, whole.policy)
        self.builder, self.analysis, self.name = whole.builder, whole.analysis, name

    def run(self, job: AnyJob) -> Result:
        return super().run(_without_project(job) if isinstance(job, Job) else job)


class ClusterChecker(Checker):
    """Planning, the cache and the C++ compiler stay on this machine."""

    def __init__(self, fleets: Sequence[Fleet], policy: Policy) -> None:
        super().__init__(max(fleets, key=lambda fleet: fleet.size), policy)
        seen = Counter(fleet.machine.gpu for fleet in fleets)
        self._models = [
            _ModelChecker(
                fleet, self, gpu if seen[gpu] == 1 else f"{gpu} with {fleet.machine.toolchain or 'no triton'}"
            )
            for fleet in fleets
            for gpu in [fleet.machine.gpu]
        ]
        self._nvidia = [model for model in self._models if model.pool.machine.arch]

    def _interrupt(self) -> None:
        for model in self._models:
            model._interrupt()

    def check(self, change: Change, spent: float = 0) -> Evidence:
        evidence = _on_each(self._models, lambda model: model.check(change, spent))
        if evidence.verdict is Verdict.UNCHECKED and "is not defined" in (evidence.reason or ""):
            return replace(evidence, notes=(*evidence.notes, _LIFTED_ALONE))
        return evidence

    def check_native(self, change: cuda.Change, spent: float = 0) -> Evidence:
        """A GPU that cannot run the language has no say."""
        with self.analysis:
            hip = is_hip(change.before.sources, change.original.id.path)
        if hip or not self._nvidia:
            return self._models[0].check_native(change, spent)
        return _on_each(self._nvidia, lambda model: model.check_native(change, spent))

    def bar_for(self, project: Project, path: Path) -> Verdict:
        return ((is_cpp(path) and self._nvidia) or self._models)[0].bar_for(project, path)


def _on_each(models: Sequence[_ModelChecker], check: Callable[[Checker], Evidence]) -> Evidence:
    def on(model: _ModelChecker) -> Evidence:
        try:
            evidence = check(model)
        except NodeLost as cause:
            evidence = Evidence(Verdict.UNCHECKED, str(cause))
        return replace(evidence, device=model.name)

    with ThreadPoolExecutor(len(models)) as threads:
        found = list(threads.map(on, models))
    return across_models(found) if found[0].device else found[0]


def _without_project(job: Job) -> Job:
    """What a node has at the project's path is some other checkout, if anything."""

    def alone(lifted: Lifted) -> Lifted:
        return replace(lifted, import_root=os.devnull)

    oversized, protocol = job.oversized, job.protocol
    return replace(
        job,
        original=alone(job.original),
        patched=alone(job.patched),
        oversized=oversized and replace(oversized, flattened=alone(oversized.flattened)),
        protocol=protocol and replace(protocol, serial=protocol.serial and alone(protocol.serial)),
    )
