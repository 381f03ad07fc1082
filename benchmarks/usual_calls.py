"""The time of each patched kernel over its original's, in real forward and backward calls on a GPU.

python -m benchmarks.usual_calls ORIGINAL PATCHED...

Each folder holds the packages `mamba_ssm`, `fla` and `liger_kernel`. Both versions of a kernel run on the same tensors,
from CUDA graphs in ABBA order, under the first, the middle and the last of its autotune configs. Whole calls are timed
on the host's clock too, under the first. The original is also timed against itself.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

import torch
from triton.runtime.jit import JITFunction

from benchmarks.configs import fix_config
from benchmarks.workloads import Inputs, Shape, run

_FUNCTIONS = (
    *("mamba_chunk_scan_combined", "chunk_gla", "chunk_delta_rule", "chunk_simple_gla", "fused_recurrent_gla"),
    *("chunk_hgrn", "rms_norm", "rotary_embedding", "causal_conv1d", "rmsnorm_fn", "layer_norm_fn"),
)
_SMALL, _USUAL = Shape(2, 512), Shape(8, 4096)
_LAUNCHES = {_SMALL: 16, _USUAL: 2}
_PLACES = (0, 0.5, 1)
_ROUNDS = 11
_PACKAGES = ("fla", "mamba_ssm", "liger_kernel")
_imported: dict[str, dict[str, ModuleType]] = defaultdict(dict)


class Launch(NamedTuple):
    kernel: JITFunction
    grid: tuple[int, ...]
    arguments: dict[str, object]
    ptx: list[str]


class Timing(NamedTuple):
    case: str
    microseconds: float
    ratio: float
    noise: float
    same_code: bool = False


@contextlib.contextmanager
def _importing_from(folder: str) -> Iterator[None]:
    sys.path.insert(0, folder)
    sys.modules.update(_imported[folder])
    try:
        yield
    finally:
        sys.path.pop(0)
        names = [name for name in sys.modules if name.partition(".")[0] in _PACKAGES]
        _imported[folder] = {name: sys.modules.pop(name) for name in names}


def _launches(folder: str, name: str, shape: Shape) -> list[Launch]:
    found, launch = [], JITFunction.run

    def recording(kernel: JITFunction, /, *args: object, grid: Any, warmup: bool, **keywords: object) -> object:
        arguments = dict(zip(kernel.arg_names, args, strict=False)) | keywords
        extents = grid(arguments) if callable(grid) else grid
        compiled = launch(kernel, grid=extents, warmup=warmup, **arguments)
        lines = (line.partition("//")[0].strip() for line in compiled.asm["ptx"].splitlines())
        found.append(Launch(kernel, extents, arguments, [line for line in lines if line]))
        return compiled

    JITFunction.run = recording
    try:
        with _importing_from(folder):
            run(name, Inputs(shape))
    finally:
        JITFunction.run = launch
    return found


def _compiles(folder: str, name: str, shape: Shape, place: float) -> bool:
    """Fills Triton's cache, so that nothing else runs beside the timing."""
    fix_config(place)
    try:
        return bool(_launches(folder, name, shape))
    except Exception as error:
        print(f"{name} at {shape}, config {place}, in {folder}: not timed: {type(error).__name__}", flush=True)
        return False
    finally:
        torch.cuda.empty_cache()


def _replayed(launch: Launch, like: Launch, count: int) -> Callable[[], None]:
    tensors = {name: value for name, value in like.arguments.items() if torch.is_tensor(value)}
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        for _ in range(count):
            launch.kernel.run(grid=launch.grid, warmup=False, **launch.arguments | tensors)
        graph.capture_end()
    return lambda: graph.replay()


def _on_gpu(order: list[Callable[[], None]]) -> list[float]:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(len(order) + 1)]
    order[0]()
    events[0].record()
    for replay, event in zip(order, events[1:], strict=True):
        replay()
        event.record()
    torch.cuda.synchronize()
    return [1000 * start.elapsed_time(end) for start, end in itertools.pairwise(events)]


def _ratio(clock: Callable[[list[Any]], list[float]], first: object, second: object) -> tuple[float, float]:
    """With the first's time in microseconds."""
    times = clock([first, second, second, first] * _ROUNDS)
    rounds = zip(*[iter(times)] * 4, strict=True)
    return statistics.median((b + c) / (a + d) for a, b, c, d in rounds), statistics.median(times[::4])


def _kernel_timings(original: str, patched: str, name: str, shape: Shape, place: float) -> Iterator[Timing]:
    fix_config(place)
    count = _LAUNCHES[shape]
    for before, after in zip(_launches(original, name, shape), _launches(patched, name, shape), strict=True):
        if before.kernel.src != after.kernel.src:
            first, again, second = (_replayed(own, before, count) for own in (before, before, after))
            (ratio, microseconds), (noise, _) = _ratio(_on_gpu, first, second), _ratio(_on_gpu, first, again)
            case = f"{before.kernel.__name__} in {name} at {shape}, config {place}"
            yield Timing(case, microseconds / count, ratio, noise, before.ptx == after.ptx)


def _call_timing(original: str, patched: str, name: str, shape: Shape) -> Timing:
    fix_config(0)
    made = Inputs(shape)
    with _importing_from(original):
        run(name, made)

    def least(folder: str) -> float:
        times = []
        with _importing_from(folder):
            for _ in range(2 if shape is _USUAL else 6):
                start = time.perf_counter()
                run(name, Inputs(shape, made.leaves))
                torch.cuda.synchronize()
                times.append(1e6 * (time.perf_counter() - start))
        return min(times)

    def on_host(order: list[str]) -> list[float]:
        return [*map(least, order)]

    (ratio, microseconds), (noise, _) = _ratio(on_host, original, patched), _ratio(on_host, original, original)
    return Timing(f"{name} at {shape}", microseconds, ratio, noise)


def _report(title: str, measured: Iterable[Timing]) -> None:
    print(title)
    timings = []
    for own in measured:
        timings.append(own)
        if own.ratio > 1.02 or not own.same_code:
            code = ", the same PTX" * own.same_code
            print(
                f"  {own.case}: {own.microseconds:.1f} µs, ×{own.ratio:.3f}, noise ×{own.noise:.3f}{code}", flush=True
            )
    print(f"  {len(timings)} timings, {sum(own.same_code for own in timings)} with the original's PTX")
    for label, ratios in (("patched", [t.ratio for t in timings]), ("against itself", [t.noise for t in timings])):
        if ratios:
            over = sum(ratio > 1.02 for ratio in ratios)
            print(f"  {label}: median {statistics.median(ratios):.3f}, worst {max(ratios):.3f}, {over} over 1.02")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("original")
    parser.add_argument("patched", nargs="+")
    parser.add_argument("--functions", nargs="+", default=_FUNCTIONS, help="of those in workloads.py")
    arguments = parser.parse_args()
    os.environ["TRITON_DISABLE_LINE_INFO"] = "1"
    original, cases = arguments.original, list(itertools.product(arguments.functions, _LAUNCHES, _PLACES))
    jobs = [(folder, *case) for case in cases for folder in (original, *arguments.patched)]
    with multiprocessing.get_context("spawn").Pool() as pool:
        compiled = set(itertools.compress(jobs, pool.starmap(_compiles, jobs, chunksize=1)))
    for patched in arguments.patched:
        ready = [case for case in cases if {(original, *case), (patched, *case)} <= compiled]
        _report(f"Kernels of {patched}", (own for case in ready for own in _kernel_timings(original, patched, *case)))
        calls = (_call_timing(original, patched, name, shape) for name, shape, place in ready if place == 0)
        _report(f"Whole calls of {patched}", calls)


if __name__ == "__main__":
    main()
