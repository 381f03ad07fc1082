"""Measuring a trial, and comparing its two versions on real buffers."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from patcher.verify.cuda.jobs import Launch, Trial
from patcher.verify.worker.cuda.buffers import GRID_LIMITS, Folded, Real, pieces, whole
from patcher.verify.worker.cuda.kernels import Form, Kernels, Refused
from patcher.verify.worker.results import Inconclusive, Reference, same_bits
from patcher.verify.worker.stages import RUN_SECONDS, Progress, Rejected

SMALL, LARGE = 2**30, 6 * 2**30
# A comparison holds several copies of every buffer.
_COPIES = 8
_PIECES_PER_AXIS = 16
_MAY_WAIT = re.compile(r"\batom\.|\bld\.[\w.:]*(volatile|relaxed|acquire)")


def patched_launches(trial: Trial) -> list[Launch]:
    return [trial.patched, *trial.others, *filter(None, [trial.wide])]


@dataclass(frozen=True)
class Bench:
    kernels: Kernels
    progress: Progress
    free_memory: int

    @contextmanager
    def running_patch(self, doing: str = "running the patch", blames: bool = True) -> Iterator[None]:
        self.progress.stage(doing, RUN_SECONDS, blames)
        try:
            yield
        except Refused as refusal:
            if blames:
                raise Rejected(f"{doing}: {refusal}") from None
            raise

    def measure(self, trial: Trial, limit: int, oversized: bool = False) -> tuple[Folded, frozenset[int]]:
        """What both versions touch, and the lines that the patch runs. Both are then ready to run as built."""
        kernels, launches = self.kernels, patched_launches(trial)
        for form in (Form.FOLDED, Form.REAL):
            kernels.load(form, trial.original, *launches)
        self.progress.stage("running the original", RUN_SECONDS)
        memory = Folded(trial.buffers, len(kernels.job.lines))
        memory.measure(kernels, list(pieces(trial.original, GRID_LIMITS)) if oversized else whole(trial.original))
        room = min(limit, self.free_memory // _COPIES)
        too_large = Inconclusive(f"the launch needs more than {room / 2**30:.2g} GiB of buffers")
        if memory.extent() > room:
            raise too_large
        # A protocol can hang on made-up arguments, whichever version runs it.
        with self.running_patch(blames=kernels.job.race is None):
            lines = frozenset[int]().union(*(memory.measure(kernels, whole(launch)) for launch in launches))
        # In a large launch that may be the cure for an offset that wraps.
        if limit == SMALL and memory.extent() > 2 * SMALL:
            raise Rejected("it reaches memory far from any that the original does")
        if memory.extent() > room:
            raise too_large
        return memory, lines

    def compare(self, trial: Trial) -> frozenset[int]:
        """The lines that the patch ran."""
        folded, lines = self.measure(trial, SMALL)
        self.progress.stage("running the original", RUN_SECONDS)
        memory = folded.unfolded()
        reference = Reference(memory, self.kernels, trial.original)
        if wrong := self.differences(trial, memory, reference, "running the patch"):
            raise Rejected(f"it changes the results in {', '.join(wrong)}")
        for remark in reference.remarks():
            self.progress.remark(remark)
        return lines

    def differences(self, trial: Trial, memory: Real, reference: Reference, doing: str) -> list[str]:
        for launch in patched_launches(trial):
            with self.running_patch(doing):
                wrong = reference.differences(memory.run(self.kernels, launch, reference.initial))
            if wrong:
                self._require_any_order(trial.original, memory, reference, wrong)
                return wrong
        return []

    def _require_any_order(self, original: Launch, memory: Real, reference: Reference, wrong: list[str]) -> None:
        """Made-up strides can send two blocks to one place. The same block may then win in every run of a version."""
        if _MAY_WAIT.search(self.kernels.entry(original).code):
            return
        self.kernels.load(Form.WINDOWED, original)
        self.progress.stage("running the original with its blocks in another order", RUN_SECONDS)
        x, y, z = (
            min(math.ceil(n / _PIECES_PER_AXIS), most) for n, most in zip(original.grid, GRID_LIMITS, strict=True)
        )
        windows = list(pieces(original, (x, y, z)))
        forward, backward = (memory.run(self.kernels, order, reference.initial) for order in (windows, windows[::-1]))
        if not any(same_bits(forward[name], backward[name]) for name in wrong):
            raise Inconclusive(f"the original's own results in {wrong[0]} depend on the order of its blocks")
