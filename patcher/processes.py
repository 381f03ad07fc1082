"""Running tasks on every core, each in a forked process that ends with it."""

import contextlib
import gc
import math
import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

from patcher.errors import KpatchError

Item = TypeVar("Item")
Answer = TypeVar("Answer")
BATCH = 20
"""How many patches one process takes."""


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run_all(tasks: Sequence[Callable[[], Answer]], done: Callable[[], None] = lambda: None) -> list[Answer]:
    """A pool would keep the memory of every task, and would need their arguments to be pickled."""
    context, waiting = multiprocessing.get_context("fork"), list(enumerate(tasks))[::-1]
    running: dict[Any, tuple[int, BaseProcess]] = {}
    answers: dict[int, Answer] = {}
    try:
        while waiting or running:
            while waiting and len(running) < cores():
                index, task = waiting.pop()
                ours, theirs = context.Pipe(duplex=False)
                with theirs:
                    process = context.Process(target=_answer, args=(task, theirs, [ours, *running]), daemon=True)
                    process.start()
                running[ours] = index, process
            for connection in wait(running):
                answers[running[connection][0]] = _received(connection)
                running.pop(connection)[1].join()
                done()
    finally:
        for _, unfinished in running.values():
            unfinished.kill()
            unfinished.join()
    return [answers[index] for index in range(len(tasks))]


def on_every_core(task: Callable[[Item], Answer], items: Sequence[Item]) -> list[Answer]:
    def run(batch: Sequence[Item]) -> list[Answer]:
        return list(map(task, batch))

    if len(items) < BATCH / 2:
        return run(items)
    size = math.ceil(len(items) / max(cores(), len(items) // BATCH))
    batches = run_all([partial(run, items[start : start + size]) for start in range(0, len(items), size)])
    return [answer for batch in batches for answer in batch]


def _received(connection: Any) -> Any:
    try:
        with connection:
            answer, failure = connection.recv()
    except EOFError:
        raise KpatchError("a process that read kernels was killed, as happens when memory runs out") from None
    if failure:
        raise RuntimeError(answer) from RuntimeError(failure)
    return answer


def _answer(task: Callable[[], object], connection: Connection, inherited: Sequence[Connection]) -> None:
    # The parent stops it. If that is killed outright, the broken pipe does.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    gc.disable()
    for other in inherited:
        other.close()
    with contextlib.suppress(BrokenPipeError):
        try:
            connection.send((task(), None))
        except Exception as error:
            connection.send((f"{type(error).__name__}: {error}", traceback.format_exc()))
