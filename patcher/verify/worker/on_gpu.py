"""The checks of one job on a GPU: compile, compare, time, witness."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import triton

from patcher.verify.jobs import Job, Trial
from patcher.verify.messages import Machine
from patcher.verify.verdicts import Verdict
from patcher.verify.worker import timing
from patcher.verify.worker.compiling import compile_both, keeps_code
from patcher.verify.worker.loading import load
from patcher.verify.worker.memory import allocate, prepare
from patcher.verify.worker.racing import Race
from patcher.verify.worker.results import Inconclusive, Reference
from patcher.verify.worker.stages import COMPILE_SECONDS, RUN_SECONDS, Progress, Rejected
from patcher.verify.worker.witnessing import run_oversized, run_witness

_LONG_ENOUGH_WITH_HOST = 1000  # microseconds

if hasattr(triton, "set_allocator"):
    # Descriptors that a kernel makes itself need scratch memory.
    triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device="cuda"))


def check(job: Job, machine: Machine, progress: Progress) -> None:
    progress.stage("loading the kernel", COMPILE_SECONDS)
    run = _Checks(job, load(job.original), load(job.patched), progress)
    if job.protocol:
        race = Race(job.protocol, run.original, run.patched, progress)
        if run.compile() and race.is_ordered(job) and race.agrees(job.trials) and run.time():
            race.stress()
    elif run.compile() and run.compare() and run.time():
        run.witness()
    if not progress.result.broken:
        torch.cuda.empty_cache()


class _Checks:
    def __init__(self, job: Job, original: Any, patched: Any, progress: Progress) -> None:
        self.job, self.original, self.patched, self.progress = job, original, patched, progress

    def _compiles(self, trial: Trial) -> bool:
        return compile_both(prepare, self.original, self.patched, trial, self.progress)

    def compile(self) -> bool:
        compiled = frozenset(index for index, trial in enumerate(self.job.trials) if self._compiles(trial))
        if compiled:
            self.progress.result = replace(self.progress.result, compiled=compiled)
            self.progress.note(verdict=Verdict.COMPILED, reason=None)
            self.progress.stage("comparing machine code", COMPILE_SECONDS)
            self.progress.note(same_code=self._keeps_code(*(self.job.trials[index] for index in compiled)))
        return bool(compiled)

    def compare(self) -> bool:
        progress = self.progress
        with progress.gpu():
            for index in sorted(progress.result.compiled):
                try:
                    self._compare(self.job.trials[index])
                    progress.result = replace(progress.result, ran=progress.result.ran | {index})
                except Inconclusive as reason:
                    progress.note(reason=str(reason))
        return bool(progress.result.ran)

    def _compare(self, trial: Trial) -> None:
        self.progress.stage("running the original", RUN_SECONDS)
        memory = allocate(trial, "cuda")
        reference = Reference(memory, self.original, trial.original)
        for call in trial.patched_calls:
            self.progress.stage("running the patch", RUN_SECONDS, blames_patch=True)
            got = memory.run(self.patched, call, reference.initial)
            if wrong := reference.differences(got):
                difference = reference.described(got, wrong)
                if call in trial.others and reference.may_be_rounding(got, wrong):
                    raise Inconclusive(f"its form for long grids differs, as rounding would, in {difference}")
                raise Rejected(f"it changes the results in {difference}")
        for remark in reference.remarks():
            self.progress.remark(remark)
        if trial.recording:
            self.progress.remark("compared on recorded launches")

    def _keeps_code(self, *trials: Trial) -> bool:
        return keeps_code(prepare, self.original, self.patched, trials)

    def time(self) -> bool:
        job = self.job
        ladder = next((ladder for ladder in job.timings if self._compiles(ladder[0])), ())
        if not ladder:
            self.progress.note(reason="its results match, but there is no launch to time it on")
            return False
        rungs = [trial for trial in ladder[:-1] if math.prod(trial.original.grid) >= 2 * timing.processors()]
        # Host time is a fixed cost, which is weighed against a launch of about a millisecond and reported in full.
        long_enough = _LONG_ENOUGH_WITH_HOST if job.host_code else timing.LONG_ENOUGH
        if not any(self._time(trial, long_enough) for trial in rungs) and not self._time(ladder[-1], 0):
            self._time(ladder[0], 0)
        self.progress.note(verdict=Verdict.VERIFIED, reason=None)
        return True

    def _time(self, trial: Trial, at_least: float) -> bool:
        """False if the launch does not compile, or takes fewer microseconds than that."""
        progress, job = self.progress, self.job
        if not self._compiles(trial):
            return False
        same = not job.always_time and self._keeps_code(trial)
        if same and not job.host_code:
            timing.note_same_code(progress)
            return True
        host = timing.host_microseconds(job.host_code, self.original, self.patched, trial) if job.host_code else 0
        with progress.gpu(alone=True):
            progress.stage("timing", 2 * RUN_SECONDS)
            memory = allocate(trial, "cuda")
            stopwatch = timing.Stopwatch(memory, self.original, trial.original, timing.counters(memory, trial))
            if stopwatch.microseconds < at_least:
                return False
            wide = stopwatch.ratio(self.patched, trial.unseen, None) if trial.unseen else None
            ratio = 1.0 if same else stopwatch.ratio(self.patched, trial.patched, job.max_slowdown)
            microseconds = stopwatch.microseconds
            del stopwatch, memory
            torch.cuda.empty_cache()
        ratio += host / microseconds
        if job.host_code:
            self.progress.remark(
                f"it adds {host:.1f} µs to each launch on the host, timed beside {microseconds:,.0f} µs"
            )
        if (programs := math.prod(trial.original.grid)) < timing.processors():
            self.progress.remark(f"timed on {programs} programs, too few to fill the GPU")
        timing.judge(progress, ratio, wide, microseconds, job.max_slowdown)
        return True

    def witness(self) -> None:
        if torch.version.hip:
            return self.progress.note(reason="no witness: they need CUDA's virtual memory calls")
        reasons = []
        attempts = [partial(run_oversized, self.job.oversized)] if self.job.oversized else []
        for attempt in (*attempts, *(partial(run_witness, witness) for witness in self.job.witnesses)):
            try:
                shown = attempt(self.original, self.patched, self.progress)
                return self.progress.note(verdict=Verdict.PROVED, witness=shown)
            except Inconclusive as reason:
                reasons.append(str(reason))
        return self.progress.note(reason="no witness: " + (reasons[0] if reasons else "none could be made up"))
