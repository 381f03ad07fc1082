"""The time of each patched kernel over its original's, in real forward and backward calls on a GPU.

python -m benchmarks.usual_calls ORIGINAL PATCHED

Each folder holds the packages `mamba_ssm` and `fla`. Both versions of a kernel run on the same tensors, from CUDA
graphs in ABBA order, under the first, the middle and the last of its autotune configs. The original is also timed
against itself.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import statistics
import sys
from typing import NamedTuple

from benchmarks.large_calls import fix_config, gpu_alone

_SIZES = ((2, 512), (8, 4096))
_PLACES = (0, 0.5, 1)
_ROUNDS, _LAUNCHES = 9, 8


class Timing(NamedTuple):
    case: str
    microseconds: float
    ratio: float
    noise: float
    same_code: bool


class Launch(NamedTuple):
    name: str
    compiled: object
    run: object
    arguments: dict


def launches_of(workload, folder: str, size: tuple[int, int]) -> list[Launch]:
    from triton.runtime.jit import JITFunction

    for name in [name for name in sys.modules if name.partition(".")[0] in ("fla", "mamba_ssm")]:
        del sys.modules[name]
    sys.path.insert(0, folder)
    found, run = [], JITFunction.run

    def recording(kernel, *args, grid, warmup, **keywords):
        arguments = dict(zip(kernel.arg_names, args, strict=False)) | keywords
        extents = grid(arguments) if callable(grid) else grid
        compiled = run(kernel, grid=extents, warmup=warmup, **arguments)
        found.append(
            Launch(kernel.__name__, compiled, lambda own: run(kernel, grid=extents, warmup=False, **own), arguments)
        )
        return compiled

    JITFunction.run = recording
    try:
        workload.run(workload.inputs(*size))
    finally:
        JITFunction.run = run
        sys.path.pop(0)
    return found


def _graph(launch: Launch, tensors: dict):
    import torch

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        for _ in range(_LAUNCHES):
            launch.run(launch.arguments | tensors)
        graph.capture_end()
    return graph


def _ratio(first, second) -> tuple[float, float]:
    import torch

    order = [first, second, second, first] * _ROUNDS
    events = [torch.cuda.Event(enable_timing=True) for _ in range(len(order) + 1)]
    first.replay()
    events[0].record()
    for graph, event in zip(order, events[1:], strict=True):
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    times = [start.elapsed_time(end) for start, end in itertools.pairwise(events)]
    rounds = zip(*[iter(times)] * 4, strict=True)
    return statistics.median((b + c) / (a + d) for a, b, c, d in rounds), 1000 * min(times) / _LAUNCHES


def timings(name: str, folders: list[str], place: float) -> list[Timing]:
    import torch

    from benchmarks.workloads import USUAL

    fix_config(place)
    found = []
    for size in _SIZES:
        original, patched = (launches_of(USUAL[name], folder, size) for folder in folders)
        with gpu_alone():
            for before, after in zip(original, patched, strict=True):
                tensors = {key: value for key, value in before.arguments.items() if torch.is_tensor(value)}
                first, again, second = (_graph(own, tensors) for own in (before, before, after))
                (ratio, microseconds), (noise, _) = _ratio(first, second), _ratio(first, again)
                same = _code(before) == _code(after)
                found.append(Timing(f"{name} {size} config {place} {before.name}", microseconds, ratio, noise, same))
    return found


def _code(launch: Launch) -> list[str]:
    lines = (line.partition("//")[0].strip() for line in launch.compiled.asm["ptx"].splitlines())
    return [line for line in lines if line]


def attempt(job: tuple) -> list[Timing]:
    try:
        return timings(*job)
    except Exception as error:
        print(f"{job[0]}, config {job[2]}: not timed: {str(error).splitlines()[0][:100]}", flush=True)
        return []


def main() -> None:
    import os

    from benchmarks.workloads import USUAL

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs=2)
    parser.add_argument("--places", type=float, nargs="+", default=_PLACES, help="fractions of each list of configs")
    parser.add_argument("--only", default="", help="the functions whose names start so")
    arguments = parser.parse_args()
    os.environ["TRITON_DISABLE_LINE_INFO"] = "1"
    names = [name for name in USUAL if name.startswith(arguments.only)]
    jobs, found = [(name, arguments.folders, place) for place in arguments.places for name in names], []
    with multiprocessing.get_context("spawn").Pool(maxtasksperchild=1) as pool, contextlib.suppress(KeyboardInterrupt):
        for own in pool.imap_unordered(attempt, jobs):
            found += own
    for timing in (timing for timing in found if timing.ratio > 1.02 or not timing.same_code):
        code = "the same" if timing.same_code else "other"
        print(
            f"{timing.case}: {timing.microseconds:.1f} µs, ×{timing.ratio:.3f}, noise ×{timing.noise:.3f}, {code} PTX"
        )
    print(f"{len(found)} timings of {len({timing.case.partition(' (')[0] for timing in found})} functions")
    print(f"{sum(timing.same_code for timing in found)} have the original's PTX")
    for label, ratios in (("patched", [t.ratio for t in found]), ("original against itself", [t.noise for t in found])):
        over = sum(ratio > 1.02 for ratio in ratios)
        print(f"{label}: median {statistics.median(ratios):.3f}, worst {max(ratios):.3f}, {over} over 1.02")


if __name__ == "__main__":
    main()
