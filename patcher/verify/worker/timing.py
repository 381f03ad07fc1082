"""Timing two versions of a kernel against each other."""

import itertools
import statistics
import timeit
from collections.abc import Iterable
from typing import Any

import torch
import triton

from patcher.verify import ratios
from patcher.verify.jobs import HostCode, Trial
from patcher.verify.worker.memory import Memory, dispatch
from patcher.verify.worker.stages import Progress, Rejected

LONG_ENOUGH = 150  # microseconds
_GRAPH_MICROSECONDS = 300
_MAX_LAUNCHES = 64
_ROUNDS_PER_BATCH = 8
_MAX_BATCHES = 8


class Stopwatch:
    """Replays CUDA graphs, which leaves out the host, in ABBA order, which cancels a drifting clock."""

    def __init__(self, memory: Memory, original: Any, call: Any, restored: Iterable[str]) -> None:
        """The `restored` buffers get their first contents back before each launch."""
        self.memory = memory
        self._initial = {name: memory.regions[name].clone() for name in restored}
        self._launches = 1
        self.microseconds = min(_replay([self._graph(original, call)] * 2))
        self._launches = min(int(_GRAPH_MICROSECONDS / self.microseconds) + 1, _MAX_LAUNCHES)
        self._original = self._graph(original, call)

    def _graph(self, kernel: Any, call: Any) -> Any:
        def launch() -> None:
            for name, initial in self._initial.items():
                self.memory.regions[name].copy_(initial)
            self.memory.launch(kernel, call)

        launch()
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()
            for _ in range(self._launches):
                launch()
            graph.capture_end()
        return graph

    def ratio(self, kernel: Any, call: Any, max_slowdown: float | None) -> float:
        """Patched over original. With a budget, rounds are added until the interval is on one side of it."""
        patched, found = self._graph(kernel, call), list[float]()
        order = [self._original, patched, patched, self._original]
        for _ in range(_MAX_BATCHES):
            times = _replay(order * (_ROUNDS_PER_BATCH + 1))[len(order) :]
            found += [(b1 + b2) / (a1 + a2) for a1, b1, b2, a2 in zip(*[iter(times)] * 4, strict=True)]
            self.microseconds = statistics.median(times[::4]) / self._launches
            ratio = ratios.estimate(found)
            if max_slowdown is None or ratios.is_settled(ratio, ratios.allowed_ratio(max_slowdown, self.microseconds)):
                break
        return ratio.middle


def processors() -> int:
    return int(torch.cuda.get_device_properties(0).multi_processor_count)


def counters(memory: Memory, trial: Trial) -> list[str]:
    """A counter that kept rising over thousands of launches would soon point outside its tensor."""
    made_up = [name for name, buffer in trial.buffers.items() if buffer.written and buffer.columns]
    recorded = [name for name in memory.regions if trial.recording and not memory.regions[name].is_floating_point()]
    return [*made_up, *recorded]


def note_same_code(progress: Progress) -> None:
    progress.note(time_ratio=1.0)
    progress.remark("it compiles to the original's machine code")


def judge(progress: Progress, ratio: float, wide: float | None, microseconds: float, max_slowdown: float) -> None:
    progress.note(time_ratio=round(ratio, 4), wide_time_ratio=wide and round(wide, 4))
    if ratio > ratios.allowed_ratio(max_slowdown, microseconds):
        progress.note(too_slow=True)
        raise Rejected(f"it is {ratio - 1:.1%} slower, on a launch of {microseconds:,.0f} µs")


def _replay(graphs: list[Any]) -> list[float]:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(len(graphs) + 1)]
    graphs[0].replay()
    events[0].record()
    for graph, event in zip(graphs, events[1:], strict=True):
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return [max(1000 * start.elapsed_time(end), 0.1) for start, end in itertools.pairwise(events)]


def host_microseconds(code: HostCode, original: Any, patched: Any, trial: Trial) -> float:
    """What the patch adds to a launch on the host: its expressions, and Triton's work on the added arguments."""
    tensor = torch.empty((1,) * 8)
    names = {name: tensor if value is None else value for name, value in code.names.items()}
    timers = [
        timeit.Timer(code.expression, globals={**names, "torch": torch, "triton": triton}),
        timeit.Timer(dispatch(patched, trial.patched, trial.buffers)),
        timeit.Timer(dispatch(original, trial.original, trial.buffers)),
    ]
    rounds = [[timer.timeit(20) / 20 * 1e6 for timer in timers] for _ in range(40)]
    expression, after, before = map(min, zip(*rounds, strict=True))
    return float(expression + max(after - before, 0))
