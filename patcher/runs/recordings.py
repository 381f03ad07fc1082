"""Recording the launches that the user's command makes."""

import json
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from rich.console import Console

from codemods.patches import KernelId
from codemods.triton.kernels import find_function
from codemods.triton.modules import Project
from patcher.errors import KpatchError
from patcher.report.text import say
from patcher.runs.command import run_hooked
from patcher.verify.jobs import Buffer, Call, DType, Scalar, Trial

_MAX_TRIALS = 4


@contextmanager
def record(command: str, project: Project, kernels: Sequence[KernelId]) -> Iterator[dict[KernelId, list[Trial]]]:
    """The trials refer to files that last as long as the context."""
    wanted = [_locate(project, kernel) for kernel in kernels]
    with tempfile.TemporaryDirectory(prefix="kpatch-") as name:
        folder = Path(name)
        if failure := run_hooked("Recording launches", command, folder, {"record": wanted}):
            raise KpatchError(f"the --run command fails before any patch is made ({failure})")
        found = {kernel: sorted(folder.glob(f"launch-{index}-*.json")) for index, kernel in enumerate(kernels)}
        yield {kernel: [_trial(path) for path in paths[:_MAX_TRIALS]] for kernel, paths in found.items()}


@contextmanager
def record_if_it_runs(
    command: str, project: Project, kernels: Sequence[KernelId]
) -> Iterator[dict[KernelId, list[Trial]]]:
    with ExitStack() as stack:
        try:
            recorded = stack.enter_context(record(command, project, kernels))
        except KpatchError:
            say(
                Console(stderr=True),
                ("The script fails on the GPU at a smaller size, so launches are made up.", "yellow"),
            )
            recorded = {}
        yield recorded


def _locate(project: Project, kernel: KernelId) -> tuple[str, str, int]:
    """Python gives a function's line as that of its first decorator."""
    function = find_function(project, kernel)
    assert function is not None
    return str(kernel.path), kernel.name, min([function.node.lineno, *(d.lineno for d in function.node.decorator_list)])


def _trial(path: Path) -> Trial:
    launch = json.loads(path.read_bytes())
    call = Call(
        tuple(launch["grid"]), {name: _scalar(value) for name, value in launch["scalars"].items()}, launch["options"]
    )
    buffers = {name: Buffer(dtype, size) for name, (dtype, size) in launch["tensors"].items()}
    return Trial(buffers, call, call, recording=str(path.with_suffix(".pt")))


def _scalar(value: Any) -> Scalar:
    if isinstance(value, list):
        return tuple(map(_scalar, value))
    return DType(value["dtype"]) if isinstance(value, dict) else value
