"""Whether a script's launches are right."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from codemods.findings import Finding, Skipped
from codemods.limits import TOO_LARGE
from codemods.messages import grid_finding
from codemods.triton import grid_stride, int64_offsets
from codemods.triton.flow import Flow
from codemods.triton.observed import Judgement, Observed, judge
from patcher.calls.kernels import Kernels
from patcher.calls.script import Script
from patcher.calls.tracer import Trace, Traced, Tracer
from patcher.report.paths import shown


@dataclass(frozen=True, eq=False)
class Judged:
    """One launch, under one autotune config. It is judged when that is first asked for."""

    traced: Traced
    observed: Observed
    flow: Flow | None

    @cached_property
    def judgement(self) -> Judgement | None:
        with contextlib.suppress(*TOO_LARGE):
            return judge(self.flow, self.observed.arguments) if self.flow else None
        return None

    @property
    def kernel(self) -> tuple[Path | None, str]:
        return self.traced.launch.path, self.traced.launch.kernel

    @cached_property
    def faults(self) -> list[Finding]:
        """A grid comes first, since it stops the launch."""
        name, (path, line), axes = self.traced.launch.kernel, self.observed.site, self.observed.oversized
        found = [grid_finding(grid_stride.RULE, (path, line, 1), name, axes)] if axes else []
        wraps = self.judgement and self.judgement.wraps
        return found + [int64_offsets.finding_of(name, v, wraps.risks[v]) for v in wraps.starts] if wraps else found

    @property
    def refusal(self) -> str | None:
        return self.judgement.refusal if self.judgement else None

    @property
    def unfollowed(self) -> Skipped | None:
        launch = self.traced.launch
        assert launch.path is not None
        place, reason = (launch.path, launch.line), self.refusal
        if not self.judgement:
            reason = "its source cannot be read"
        elif self.traced.nested:
            reason = f"{self.traced.nested[0]} is a tuple of tensors"
        elif self.judgement.doubts and not reason:
            value, doubt = next(iter(self.judgement.doubts.items()))
            place, reason = int64_offsets.place_of(value)[:2], doubt
        return Skipped(*place, f"{launch.kernel} is not followed: {reason}", kernel=launch.kernel) if reason else None


@dataclass(frozen=True)
class Result:
    script: Script
    trace: Trace
    launches: list[Judged]

    @property
    def failing(self) -> list[Judged]:
        return [launch for launch in self.launches if launch.faults]

    @property
    def assumed(self) -> list[str]:
        return sorted({name for launch in self.launches if launch.judgement for name in launch.judgement.assumed})

    @property
    def stopped(self) -> Skipped | None:
        if ending := self.trace.ending:
            is_elsewhere = ending.origin and ending.origin[0] != self.script.path
            origin = f" (at {shown(ending.origin[0])}:{ending.origin[1]})" if ending.origin and is_elsewhere else ""
            return Skipped(self.script.path, ending.line, f"the script did not finish: {ending.cause}{origin}")
        return None if self.launches else Skipped(self.script.path, 1, "the script launches no Triton kernel")

    @cached_property
    def skipped(self) -> list[Skipped]:
        """A kernel that fails is not listed for what else might."""
        failing = {launch.kernel for launch in self.failing}
        others = {own.kernel: item for own in self.launches if own.kernel not in failing and (item := own.unfollowed)}
        return [*filter(None, [self.stopped]), *others.values()]

    @property
    def is_right(self) -> bool:
        return not self.failing and not self.skipped


class Call:
    def __init__(self, script: Script, kernels: Kernels, tracer: Tracer) -> None:
        self.script, self.kernels, self._tracer = script, kernels, tracer
        self._judged: dict[str, Judged] = {}
        self._results: dict[object, Result] = {}

    def result(self, **values: int) -> Result:
        """With other `values` for some of the script's integers."""
        key = frozenset(values.items() - self.script.integers.items())
        if key not in self._results:
            trace = self._tracer.run(values)
            self._results[key] = Result(self.script, trace, [self._judge(traced) for traced in trace.launches])
        return self._results[key]

    def forget(self) -> None:
        """All but the script's own values."""
        self._judged.clear()
        self._results = {key: result for key, result in self._results.items() if not key}

    def _judge(self, traced: Traced) -> Judged:
        if traced.key not in self._judged:
            launch = traced.launch
            self._judged[traced.key] = Judged(traced, self.kernels.observed(launch), self.kernels.flow(launch))
        return self._judged[traced.key]


@contextlib.contextmanager
def opened(script: Script, kernels: Kernels, root: Path, overlay: Mapping[Path, bytes]) -> Iterator[Call]:
    with contextlib.closing(Tracer(script, root, kernels.imported(overlay), kernels.written)) as tracer:
        yield Call(script, kernels, tracer)
