"""Progress of long work, on standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

_SECONDS_BETWEEN_LINES = 5


@contextmanager
def progress(label: str, total: int | None = None) -> Iterator[Callable[[], None]]:
    """Yields the function to call after each step. A terminal gets a bar, and a log a line now and then."""
    console = Console(stderr=True, highlight=False)
    if console.is_terminal:
        columns = (*Progress.get_default_columns()[:2], *([MofNCompleteColumn()] if total else []))
        with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(label, total=total)
            yield lambda: None if bar.finished else bar.advance(task)
        return
    done, last = 0, time.monotonic()

    def advance() -> None:
        nonlocal done, last
        done += 1
        if total and done <= total and time.monotonic() - last > _SECONDS_BETWEEN_LINES:
            last = time.monotonic()
            console.print(f"{label}: {done}/{total}")

    if total:
        console.print(f"{label}: 0/{total}")
    yield advance
