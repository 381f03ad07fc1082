"""Running a witness: the patch has to be right where the original goes wrong."""

from collections.abc import Sequence

from patcher.verify.cuda.instrument import narrows_block_index
from patcher.verify.cuda.jobs import PERIOD, Trial, Window, Witness
from patcher.verify.worker.cuda.buffers import GRID_LIMITS, Folded, pieces
from patcher.verify.worker.cuda.kernels import Form, Refused, spelled
from patcher.verify.worker.cuda.trials import LARGE, Bench
from patcher.verify.worker.results import Inconclusive, Reference
from patcher.verify.worker.stages import RUN_SECONDS, Rejected


def run_oversized(trials: Sequence[Trial], bench: Bench) -> str:
    """Every axis is tried, since a patch can be right on one and wrong on another."""
    grids, reasons = [], []
    for trial in trials:
        try:
            grids.append(_oversized(trial, bench))
        except Inconclusive as reason:
            reasons.append(str(reason))
    if not grids:
        raise Inconclusive(reasons[0])
    return f"on a grid of {' or '.join(grids)} the original cannot be launched and the patch is right"


def _oversized(trial: Trial, bench: Bench) -> str:
    kernels, grid = bench.kernels, spelled(trial.original.grid)
    folded, _ = bench.measure(trial, LARGE, oversized=True)
    kernels.load(Form.WINDOWED, trial.original)
    bench.progress.stage("running the original for a witness", RUN_SECONDS)
    memory = folded.unfolded(only_written=True)
    try:
        memory.launch(kernels, trial.original)
    except Refused:
        reference = Reference(memory, kernels, list(pieces(trial.original, GRID_LIMITS)))
    else:
        raise Inconclusive(f"this GPU accepts a grid of {grid}")
    if wrong := bench.differences(trial, memory, reference, f"running the patch on a grid of {grid}"):
        if narrows_block_index(kernels.job.programs[trial.original.program].ptx):
            raise Inconclusive(
                f"the original keeps a block's index in 16 bits, so it is no reference on a grid of {grid}"
            )
        raise Rejected(f"the patch is wrong in {wrong[0]} on a grid of {grid}")
    return grid


def run_witness(witness: Witness, bench: Bench) -> str:
    """One line on what the witness showed."""
    kernels, progress, description = bench.kernels, bench.progress, witness.description
    windows = filter(None, [witness.near, witness.control, witness.far_original, witness.far_patched])
    kernels.load(Form.FOLDED, *(window.launch for window in windows))
    progress.stage("running the original for a witness", RUN_SECONDS)
    memory = Folded(witness.buffers, len(kernels.job.lines))
    reference = Reference(memory, kernels, [witness.near])
    for name, footprint in memory.footprints().items():
        if footprint.written and footprint.size > PERIOD:
            raise Inconclusive(f"its blocks write too far apart in {name}")

    def differences(window: Window) -> list[str]:
        return reference.differences(memory.run(kernels, [window], reference.initial))

    try:
        moves = witness.control is not None and bool(differences(witness.control))
        binding = witness.blames_patch and not moves
    except Inconclusive:
        moves = binding = False
    with bench.running_patch(f"running the patch on {description}", binding):
        wrong = differences(witness.far_patched)
    if wrong and moves:
        raise Inconclusive("the kernel's results depend on where its data lies")
    if wrong and binding:
        raise Rejected(f"the patch is still wrong in {wrong[0]} on {description}")
    if wrong:
        raise Inconclusive(f"the results on {description} differ from a small launch's, which may be right")
    progress.stage("running the original on a witness", RUN_SECONDS)
    if not (wrong := differences(witness.far_original)):
        raise Inconclusive(f"the original is right on {description}")
    return f"on {description} the original is wrong in {wrong[0]} and the patch is right"
