"""Timing two versions of a kernel against each other."""

import itertools
import statistics
import timeit
from typing import Any

import torch

from patcher.verify import ratios
from patcher.verify.jobs import Call, HostCode, Trial
from patcher.verify.worker.memory import Memory, dispatch

_GRAPH_MICROSECONDS = 300
_MAX_LAUNCHES = 64
_ROUNDS_PER_BATCH = 8
_MAX_BATCHES = 8


class Stopwatch:
    """Replays CUDA graphs, which leaves out the host, in ABBA order, which cancels a drifting clock."""

    def __init__(self, memory: Memory, trial: Trial, original: Any) -> None:
        self.memory = memory
        # A counter that kept rising over thousands of launches would soon point outside its tensor.
        counters = [name for name, buffer in trial.buffers.items() if buffer.written and buffer.columns]
        rewound = [name for name in memory.regions if trial.recording and not memory.regions[name].is_floating_point()]
        self._initial = {name: memory.regions[name].clone() for name in (*counters, *rewound)}
        self._launches = 1
        self.microseconds = min(_replay([self._graph(original, trial.original)] * 2))
        self._launches = min(int(_GRAPH_MICROSECONDS / self.microseconds) + 1, _MAX_LAUNCHES)
        self._original = self._graph(original, trial.original)

    def _graph(self, kernel: Any, call: Call) -> Any:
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

    def ratio(self, kernel: Any, call: Call, max_slowdown: float | None) -> float:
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
        timeit.Timer(code.expression, globals=names),
        timeit.Timer(dispatch(patched, trial.patched, trial.buffers)),
        timeit.Timer(dispatch(original, trial.original, trial.buffers)),
    ]
    rounds = [[timer.timeit(20) / 20 * 1e6 for timer in timers] for _ in range(40)]
    expression, after, before = map(min, zip(*rounds, strict=True))
    return float(expression + max(after - before, 0))
