"""Running a witness: the patch has to be right where the original goes wrong."""

import math
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

from patcher.verify.jobs import Call, Oversized, Spread, Witness
from patcher.verify.worker.loading import load
from patcher.verify.worker.memory import Memory, allocate, filled, prepare
from patcher.verify.worker.results import Inconclusive, Reference
from patcher.verify.worker.sparse import AddressSpace
from patcher.verify.worker.stages import COMPILE_SECONDS, RUN_SECONDS, Progress, Rejected, summary

_REFUSED = "invalid argument"


def run_witness(witness: Witness, original: Any, patched: Any, progress: Progress) -> str:
    """One line on what the witness showed."""
    progress.stage("compiling a witness", COMPILE_SECONDS)
    spreads = [witness.control, witness.far, *filter(None, [witness.edge])]
    try:
        for trial in (witness.compact, *(spread.trial for spread in spreads)):
            prepare(original, trial.original, trial.buffers)
    except Exception as error:
        raise Inconclusive(f"the original does not compile for it: {summary(error)}") from None
    for trial in (spread.trial for spread in spreads[1:]):
        prepare(patched, trial.patched, trial.buffers)
    with progress.gpu(), AddressSpace() as space:
        return _Run(witness, original, patched, progress, space).prove()


def run_oversized(oversized: Oversized, original: Any, patched: Any, progress: Progress) -> str:
    trial, grid = oversized.trial, " × ".join(f"{count:,}" for count in oversized.trial.original.grid)
    flat = replace(trial.original, grid=(math.prod(trial.original.grid), 1, 1))
    progress.stage("compiling a witness", COMPILE_SECONDS)
    try:
        flattened = load(oversized.flattened)
        for kernel, call in ((flattened, flat), (original, trial.original), (patched, trial.patched)):
            prepare(kernel, call, trial.buffers)
    except Exception as error:
        raise Inconclusive(f"it does not compile for a grid of {grid}: {summary(error)}") from None
    with progress.gpu():
        progress.stage("running the original for a witness", RUN_SECONDS)
        memory = allocate(trial, "cuda")
        memory.regions = {name: region for name, region in memory.regions.items() if trial.buffers[name].written}
        reference = Reference(memory, flattened, flat)
        progress.stage(f"running the patch on a grid of {grid}", RUN_SECONDS, blames_patch=True)
        if wrong := reference.differences(memory.run(patched, trial.patched, reference.initial)):
            raise Rejected(f"the patch is wrong in {wrong[0]} on a grid of {grid}")
        progress.stage("running the original on a witness", RUN_SECONDS)
        try:
            memory.launch(original, trial.original)
        except RuntimeError as error:
            if _REFUSED in str(error):
                return f"on a grid of {grid} the original cannot be launched and the patch is right"
            raise
    raise Inconclusive(f"this GPU accepts a grid of {grid}")


class _Run:
    def __init__(self, witness: Witness, original: Any, patched: Any, progress: Progress, space: AddressSpace) -> None:
        self.witness, self.original, self.patched, self.progress, self.space = (
            witness,
            original,
            patched,
            progress,
            space,
        )
        progress.stage("running the original for a witness", RUN_SECONDS)
        self.reference = Reference(allocate(witness.compact, "cuda"), original, witness.compact.original)
        self.compared = self.reference.written

    def _wrong(self, kernel: Any, call: Call, spread: Spread, memory: Memory) -> list[str]:
        buffers = spread.trial.buffers
        moved = {name: filled(name, buffer, "cuda") for name, buffer in buffers.items() if buffer.columns}
        # The rows before the data write just below it.
        skip = {name: buffer.before for name, buffer in buffers.items()}
        return self.reference.wrong(memory.run(kernel, call, self.reference.initial | moved), self.compared, skip)

    def _blamed(self, wrong: list[str]) -> list[str]:
        return [name for name in wrong if name not in self.witness.racing]

    def _leave_out(self, names: list[str]) -> None:
        self.compared = [name for name in self.compared if name not in names]
        if not self.compared:
            raise Inconclusive("the kernel's results depend on where its data lies")

    def prove(self) -> str:
        witness = self.witness
        with ExitStack() as scope:
            memory = self.space.lay_out(witness.control, False, scope)
            self._leave_out(self._wrong(self.original, witness.control.trial.original, witness.control, memory))
        right_at_edge = witness.edge is None or self._check_edge(witness.edge)
        with ExitStack() as scope:
            far, memory = witness.far, self.space.lay_out(witness.far, True, scope)
            self.progress.stage(f"running the patch on {witness.description}", RUN_SECONDS, blames_patch=True)
            wrong = self._wrong(self.patched, far.trial.patched, far, memory)
            if blamed := self._blamed(wrong):
                raise Rejected(f"the patch is still wrong in {blamed[0]} on {witness.description}")
            if not right_at_edge:
                raise Inconclusive("the kernel's results depend on where its data lies")
            self._leave_out(wrong)
            fault = self._original_fault(far, memory)
        left_out = [name for name in self.reference.written if name not in self.compared]
        caveat = f" (not compared: {', '.join(left_out)}, which that changes)" if left_out else ""
        return f"on {witness.description} the original {fault} and the patch is right{caveat}"

    def _check_edge(self, edge: Spread) -> bool:
        """Just under its limit, the 32-bit arm has to be right wherever the 64-bit one is. False if that is not."""
        assert edge.trial.unseen is not None
        self.progress.stage("running the patch just under its 32-bit limit", RUN_SECONDS)
        with ExitStack() as scope:
            memory = self.space.lay_out(edge, True, scope)
            if self._blamed(self._wrong(self.patched, edge.trial.unseen, edge, memory)):
                return False
            self.progress.stage("running the patch just under its 32-bit limit", RUN_SECONDS, blames_patch=True)
            if wrong := self._blamed(self._wrong(self.patched, edge.trial.patched, edge, memory)):
                raise Rejected(f"the launch chooses 32 bits at a size where {wrong[0]} comes out wrong")
        return True

    def _original_fault(self, far: Spread, memory: Memory) -> str:
        self.progress.stage("running the original on a witness", RUN_SECONDS)
        try:
            wrong = self._wrong(self.original, far.trial.original, far, memory)
        except RuntimeError as error:
            if _REFUSED in str(error):
                return "cannot be launched"
            if "illegal memory access" not in str(error):
                raise
            self.progress.result = replace(self.progress.result, broken=True)
            return "faults"
        if not wrong:
            raise Inconclusive(f"the original is right on {self.witness.description}")
        torch.cuda.synchronize()
        return f"is wrong in {wrong[0]}"
