"""How many large calls of public functions are right, as `kpatch check --call` judges them. It needs no GPU.

python -m benchmarks.whole_calls ORIGINAL PATCHED

Each folder holds the packages `mamba_ssm`, `fla` and `liger_kernel`. A call is left out if one of its tensors passes
32 GiB, or if the original raises an error or cannot be followed to its end.
"""

import argparse
import contextlib
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from benchmarks.workloads import WORKLOADS, Shape
from codemods.limits import RECURSION
from patcher.calls.call import Call, Result, opened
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


@contextlib.contextmanager
def _calling(folder: Path) -> Iterator[Call]:
    with tempfile.TemporaryDirectory() as scratch:
        (script := Path(scratch, "call.py")).write_text(_SCRIPT)
        with opened(Script.read(script), Kernels(open_workspace([folder]).project), folder, {}) as call:
            yield call


def _outcome(result: Result) -> str:
    if result.failing or result.stopped:
        return "broken"
    return "in doubt" if result.skipped else "right"


def _outcomes(original: Call, patched: Call) -> Iterator[tuple[str, str]]:
    for number, (name, workload) in enumerate(WORKLOADS.items()):
        for shape in (shape for shape in _SHAPES if workload.packs or not shape.is_packed):
            before = original.result(number=number, **shape._asdict())
            if before.trace.largest_bytes <= _LARGEST_BYTES and not before.stopped:
                after = patched.result(number=number, **shape._asdict())
                faults = (f"{own.kernel}: {own.message}" for launch in after.failing for own in launch.faults[:1])
                for reason in dict.fromkeys([*faults, *(own.reason for own in after.skipped)]):
                    print(f"{name} at {shape}: {reason}", flush=True)
                yield _outcome(before), _outcome(after)
            original.forget()
            patched.forget()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs=2, type=lambda text: Path(text).resolve())
    original, patched = parser.parse_args().folders
    sys.setrecursionlimit(RECURSION)
    with _calling(original) as before, _calling(patched) as after:
        counts = Counter(_outcomes(before, after))
    for (was, now), count in counts.most_common():
        print(f"{count} were {was} and are {now}")


if __name__ == "__main__":
    main()
