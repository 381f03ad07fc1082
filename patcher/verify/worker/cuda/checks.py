"""The checks of one CUDA job: compare, time, witness."""

import math
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch

from patcher.verify.cuda.jobs import Fill, Job, Launch, Trial
from patcher.verify.messages import Machine
from patcher.verify.verdicts import Verdict
from patcher.verify.worker import timing
from patcher.verify.worker.cuda import racing
from patcher.verify.worker.cuda.kernels import Kernels
from patcher.verify.worker.cuda.trials import LARGE, Bench
from patcher.verify.worker.cuda.witnessing import run_oversized, run_witness
from patcher.verify.worker.results import Inconclusive
from patcher.verify.worker.stages import RUN_SECONDS, Progress

# Restoring a larger buffer before each launch would water down the ratio.
_COUNTER_BYTES = 2**20


def check(job: Job, machine: Machine, progress: Progress) -> None:
    assert machine.arch is not None
    progress.stage("starting CUDA", RUN_SECONDS)
    try:
        with Kernels(job, machine.arch, progress) as kernels:
            _check(job, Bench(kernels, progress, machine.free_memory))
    finally:
        # Other workers need the memory. After a fault this fails too, and would hide the cause.
        with suppress(RuntimeError):
            torch.cuda.empty_cache()


def _check(job: Job, bench: Bench) -> None:
    progress = bench.progress
    with progress.gpu(alone=job.race is not None):
        _compare(job, bench)
    if not progress.result.compiled or (job.timings and not _time(job, bench)):
        return
    progress.note(verdict=Verdict.VERIFIED, reason=None)
    if not job.timings:
        return
    with progress.gpu(alone=job.race is not None or bool(job.oversized)):
        if job.race:
            racing.stress(job.race, bench)
        else:
            _witness(job, bench)


def _compare(job: Job, bench: Bench) -> None:
    progress = bench.progress
    progress.note(reason=None if job.trials else "there is no launch to run it on")
    for index, trial in enumerate(job.trials):
        try:
            lines = racing.agree(trial, job.race, bench) if job.race else bench.compare(trial)
        except Inconclusive as reason:
            progress.note(reason=str(reason))
        else:
            known = progress.result
            progress.result = replace(known, compiled=known.compiled | {index}, ran=known.ran | lines)


def _time(job: Job, bench: Bench) -> bool:
    """False if no launch could be timed."""
    if all(_same(bench.kernels, trial.original, trial.patched) and not trial.wide for trial in job.timings):
        timing.note_same_code(bench.progress)
        return True
    filling = [trial for trial in job.timings[:-1] if math.prod(trial.original.grid) >= 2 * timing.processors()]
    # Where no grid fills the GPU, larger sizes only make each block's loop longer.
    rising = filling or (job.timings[:-1] if math.prod(job.timings[-1].original.grid) < 2 * timing.processors() else ())
    attempts = [*((trial, timing.LONG_ENOUGH) for trial in rising), *((trial, 0) for trial in reversed(job.timings))]
    reason, failed = "", list[Trial]()
    for trial, at_least in attempts:
        try:
            if trial not in failed and _time_one(trial, at_least, bench):
                return True
        except Inconclusive as why:
            reason = str(why)
            failed.append(trial)
    bench.progress.note(reason=f"its results match, but there is no launch to time it on: {reason}")
    return False


def _same(kernels: Kernels, original: Launch, patched: Launch) -> bool:
    slots = [kernels.job.programs[launch.program].slots for launch in (original, patched)]
    if slots[0] != slots[1] or replace(patched, program=original.program) != original:
        return False
    return kernels.entry(original).code == kernels.entry(patched).code


def _time_one(trial: Trial, at_least: float, bench: Bench) -> bool:
    """False if the launch takes fewer microseconds than that."""
    kernels, progress, job = bench.kernels, bench.progress, bench.kernels.job
    with progress.gpu(alone=True):
        folded, _ = bench.measure(replace(trial, others=()), LARGE)
        progress.stage("timing", 2 * RUN_SECONDS)
        memory, footprints = folded.unfolded(only_written=True), folded.footprints()
        counters = [
            name
            for name, region in memory.regions.items()
            if (job.race and trial.buffers[name].fill is Fill.ZEROS)
            or (not region.is_floating_point() and footprints[name].size <= _COUNTER_BYTES)
        ]
        stopwatch = timing.Stopwatch(memory, kernels, trial.original, counters)
        if stopwatch.microseconds < at_least:
            return False
        wide = stopwatch.ratio(kernels, trial.wide, None) if trial.wide else None
        same = _same(kernels, trial.original, trial.patched)
        ratio = 1.0 if same else stopwatch.ratio(kernels, trial.patched, job.max_slowdown)
        microseconds = stopwatch.microseconds
        del stopwatch, memory
        torch.cuda.empty_cache()
    if same:
        timing.note_same_code(progress)
    elif (blocks := math.prod(trial.original.grid)) < timing.processors():
        progress.remark(f"timed on {blocks} blocks, too few to fill the GPU")
    timing.judge(progress, ratio, wide, microseconds, job.max_slowdown)
    return True


def _witness(job: Job, bench: Bench) -> None:
    reasons = []
    attempts = [partial(run_oversized, job.oversized)] if job.oversized else []
    for attempt in (*attempts, *(partial(run_witness, witness) for witness in job.witnesses)):
        try:
            return bench.progress.note(verdict=Verdict.PROVED, witness=attempt(bench))
        except Inconclusive as reason:
            reasons.append(str(reason))
    return bench.progress.note(reason="no witness: " + (reasons[0] if reasons else "none could be made up"))
