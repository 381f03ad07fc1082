"""Checking a patch whose original is racy, and so is no reference for results."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from patcher.verify.jobs import TURN, Buffer, Job, Protocol, Trial
from patcher.verify.verdicts import Verdict
from patcher.verify.worker.loading import load
from patcher.verify.worker.memory import Contents, Memory, allocate, prepare
from patcher.verify.worker.orderings import check_orderings
from patcher.verify.worker.results import Inconclusive, shows_something
from patcher.verify.worker.stages import COMPILE_SECONDS, Progress, Rejected

WAIT_SECONDS = 10
SMALL_RUNS = 20
STRESS_RUNS = 200
UNSHAKEN = "no witness: the original did not go wrong under stress on this GPU"
# Blocks add in any order, so sums differ in their last bits. A lost update is far larger.
_TOLERANCE = 1e-4


class Race:
    def __init__(self, protocol: Protocol, original: Any, patched: Any, progress: Progress) -> None:
        self.protocol, self.original, self.patched, self.progress = protocol, original, patched, progress
        self.serial = load(protocol.serial) if protocol.serial else None

    def is_ordered(self, job: Job) -> bool:
        if torch.version.hip:
            self.progress.note(reason="ordering is read in PTX, which needs an NVIDIA GPU")
            return False
        trials = [job.trials[index] for index in self.progress.result.compiled]
        check_orderings(self.protocol, job.patched, prepare, trials, self.progress)
        self.progress.note(notes=("order and scope were read in the PTX",))
        if not self.protocol.runnable:
            self.progress.note(reason="it signals, or waits for, another kernel, so it cannot be run alone")
        return self.protocol.runnable

    def agrees(self, trials: Sequence[Trial]) -> bool:
        progress = self.progress
        for index in sorted(progress.result.compiled):
            try:
                self._compare(trials[index], SMALL_RUNS, with_original=False)
                progress.result = replace(progress.result, ran=progress.result.ran | {index})
            except Inconclusive as reason:
                progress.note(reason=str(reason))
        return bool(progress.result.ran)

    def stress(self) -> None:
        for trial in self.protocol.stress:
            try:
                wrong = self._compare(trial, STRESS_RUNS, with_original=True)
            except Inconclusive:
                continue
            if wrong:
                return note_stress(
                    self.progress, wrong, [*trial.original.scalars.items(), *trial.original.options.items()]
                )
        return self.progress.note(reason=UNSHAKEN)

    def _compare(self, trial: Trial, runs: int, with_original: bool) -> int:
        """How often the original goes wrong. The patch has to agree with itself, and with one block at a time."""
        self.progress.stage("compiling a stress run", COMPILE_SECONDS)
        try:
            prepare(self.original, trial.original, trial.buffers)
            prepare(self.patched, trial.patched, trial.buffers)
            if self.serial:
                prepare(self.serial, trial.patched, {**trial.buffers, TURN: Buffer("int32")})
        except Exception as error:
            raise Inconclusive("it does not compile for a stress run") from error
        with self.progress.gpu(alone=True):
            self.progress.stage("running the protocol", WAIT_SECONDS)
            memory = allocate(trial, "cuda")
            written = {n: r for n, r in memory.regions.items() if trial.recording or trial.buffers[n].written}
            memory = Memory(memory.arguments, written)
            initial, turn = memory.snapshot(), torch.zeros(1, dtype=torch.int32, device="cuda")
            first = Memory({**memory.arguments, TURN: turn}, written) if self.serial else memory
            expected = first.run(self.serial or self.patched, trial.patched, initial)
            require_agreement(memory, self.patched, trial.patched, initial, expected, runs)
            return wrong_runs(memory, self.original, trial.original, initial, expected, runs) if with_original else 0


def note_stress(progress: Progress, wrong: int, arguments: Iterable[tuple[str, object]]) -> None:
    sizes = ", ".join(f"{name} = {value}" for name, value in arguments if type(value) is int)
    shown = f"the original is wrong in {wrong} of {STRESS_RUNS} runs and the patch in none, with {sizes[:200]}"
    progress.note(verdict=Verdict.PROVED, witness=shown)


def require_agreement(memory: Memory, kernel: Any, call: Any, initial: Contents, expected: Contents, runs: int) -> None:
    if not any(shows_something(initial[name], expected[name]) for name in expected):
        raise Inconclusive("the launch writes nothing, or only NaN and infinity")
    wrong = wrong_runs(memory, kernel, call, initial, expected, runs)
    if wrong > runs // 2:
        raise Inconclusive("its results depend on the order of its blocks")
    if wrong:
        raise Rejected(f"it still goes wrong in {wrong} of {runs} runs")


def wrong_runs(memory: Memory, kernel: Any, call: Any, initial: Contents, expected: Contents, runs: int) -> int:
    limits = {name: _limit(wanted) for name, wanted in expected.items()}
    wrong = torch.zeros(runs, dtype=torch.bool, device="cuda")
    for run in range(runs):
        for name, region in memory.regions.items():
            region.copy_(initial[name])
        memory.launch(kernel, call)
        for name, region in memory.regions.items():
            close = torch.isclose(region.float(), expected[name].float(), 0, limits[name], equal_nan=True)
            wrong[run] |= ~close.all()
    return int(wrong.sum())


def _limit(expected: Any) -> float:
    if not expected.is_floating_point():
        return 0
    scale = float(expected.float().nan_to_num(0, 0, 0).abs().max())
    return scale * max(_TOLERANCE, 8 * float(torch.finfo(expected.dtype).eps))
