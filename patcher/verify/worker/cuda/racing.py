"""Checking a patch whose original is racy, and so is no reference for results."""

import math

from patcher.verify.cuda.jobs import Race, Trial
from patcher.verify.worker import racing
from patcher.verify.worker.cuda.buffers import Call, pieces
from patcher.verify.worker.cuda.kernels import Form
from patcher.verify.worker.cuda.trials import LARGE, SMALL, Bench
from patcher.verify.worker.results import Inconclusive
from patcher.verify.worker.stages import RUN_SECONDS

_MAX_SERIAL_BLOCKS = 2**17


def agree(trial: Trial, race: Race, bench: Bench) -> frozenset[int]:
    """The lines that the patch ran."""
    return _compare(trial, race, bench, stress=False)[0]


def stress(race: Race, bench: Bench) -> None:
    for trial in race.stress:
        try:
            _, wrong = _compare(trial, race, bench, stress=True)
        except Inconclusive:
            continue
        if wrong:
            sizes = [("blocks", math.prod(trial.original.grid)), *trial.original.scalars.items()]
            return racing.note_stress(bench.progress, wrong, sizes)
    return bench.progress.note(reason=racing.UNSHAKEN)


def _compare(trial: Trial, race: Race, bench: Bench, stress: bool) -> tuple[frozenset[int], int]:
    """The patch has to agree with itself, and with one block at a time. Under stress, how often the original fails."""
    kernels, runs = bench.kernels, racing.STRESS_RUNS if stress else racing.SMALL_RUNS
    folded, lines = bench.measure(trial, LARGE if stress else SMALL)
    first: Call = trial.patched
    if race.serial:
        if math.prod(trial.patched.grid) > _MAX_SERIAL_BLOCKS:
            raise Inconclusive("the launch has too many blocks to run them one at a time")
        kernels.load(Form.WINDOWED, trial.patched)
        first = list(pieces(trial.patched, (1, 1, 1)))
    bench.progress.stage("running the protocol", RUN_SECONDS)
    memory = folded.unfolded(only_written=True)
    initial = memory.snapshot()
    expected = memory.run(kernels, first, initial)
    racing.require_agreement(memory, kernels, trial.patched, initial, expected, runs)
    return lines, racing.wrong_runs(memory, kernels, trial.original, initial, expected, runs) if stress else 0
