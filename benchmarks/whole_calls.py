"""How many large calls of public functions are right, as `kpatch check --call` judges them. It needs no GPU.

python -m benchmarks.whole_calls FOLDER

FOLDER holds the packages `mamba_ssm`, `fla` and `liger_kernel`, before or after `kpatch apply`. A call is left out if
one of its tensors passes 32 GiB, or the library itself refuses it.
"""

import argparse
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from benchmarks.workloads import WORKLOADS, Shape
from codemods.limits import RECURSION
from patcher.calls.call import Call, opened
from patcher.calls.kernels import Kernels
from patcher.calls.script import Script
from patcher.discovery import open_workspace

_LARGEST_BYTES = 2**35
_SHAPES = (
    Shape(130, 8192),
    Shape(1, 2**20 + 256),
    Shape(1, 2**22 + 256, heads=2, head_size=64),
    Shape(4097, 128, head_size=64),
    Shape(65537, 64, heads=2, head_size=64),
    Shape(130, 8192, is_packed=True),
    Shape(4097, 128, head_size=64, is_packed=True),
)
_SCRIPT = f"""
import sys
sys.path.append({str(Path(__file__).parents[1])!r})
from benchmarks.workloads import WORKLOADS, Inputs, Shape, run
number, batch, length, heads, head_size, is_packed = 1, 1, 1, 1, 1, 1
run(list(WORKLOADS)[number], Inputs(Shape(batch, length, heads, head_size, is_packed)))
"""


def _outcomes(call: Call, only: str) -> Iterator[str]:
    for number, (name, workload) in enumerate(WORKLOADS.items()):
        shapes = (shape for shape in _SHAPES if only in name and (workload.packs or not shape.is_packed))
        for shape in shapes:
            result = call.result(number=number, **shape._asdict())
            ending = result.trace.ending
            if result.trace.largest_bytes > _LARGEST_BYTES or (ending and ending.is_refusal):
                outcome, reasons = "left out", [ending.cause if ending else "too large"]
            elif result.failing:
                faults = (launch.faults[0] for launch in result.failing)
                outcome, reasons = "broken", [f"{own.kernel}:{own.line}: {own.message}" for own in faults]
            else:
                outcome, reasons = "not followed" if result.skipped else "right", [own.reason for own in result.skipped]
            for reason in dict.fromkeys(reasons):
                print(f"{outcome}: {name} at {shape}: {reason}", flush=True)
            yield outcome
            call.forget()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("--only", default="", help="the functions whose names hold this")
    arguments = parser.parse_args()
    sys.setrecursionlimit(RECURSION)
    kernels = Kernels(open_workspace([arguments.folder]).project)
    script = arguments.folder / "kpatch_call.py"
    script.write_text(_SCRIPT)
    try:
        with opened(Script.read(script), kernels, arguments.folder, {}) as call:
            counts = Counter(_outcomes(call, arguments.only))
    finally:
        script.unlink()
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()))


if __name__ == "__main__":
    main()
