"""Replacing files so that none is ever half-written, and none that changed meanwhile is lost."""

import os
import signal
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from codemods.project import Project
from patcher.formatting import final_files
from patcher.journal import replace_all
from patcher.outcomes import Outcome
from patcher.report.paths import shown


def write_patches(project: Project, outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Write the patches that are not held back, and whose files can be replaced."""
    settled = hold_back_unwritable(project, outcomes)
    files = final_files(project, settled)
    # A formatter takes long enough for an editor to save in between.
    if any(_obstacle(path, project.files[path]) for path in files):
        return write_patches(project, settled)
    with _uninterrupted():
        replace_all(files)
    return settled


def hold_back_unwritable(project: Project, outcomes: Sequence[Outcome]) -> list[Outcome]:
    """A patch that touches a file which cannot be replaced is held back whole."""
    paths = {path for outcome in outcomes for path in outcome.candidate.paths}
    obstacles = {path: _obstacle(path, project.files[path]) for path in paths}
    settled: list[Outcome] = []
    for outcome in outcomes:
        obstacle = next(filter(None, map(obstacles.get, outcome.candidate.paths)), None)
        if obstacle and not outcome.held_back:
            # The patches of later rules were made on the text that this one would have left.
            later = (o for o in outcomes[len(settled) :] if o.patch.rule != outcome.patch.rule)
            obstacles |= {
                p: obstacles[p] or obstacle for o in later for p in o.candidate.paths if p in outcome.candidate.paths
            }
            outcome = replace(outcome, held_back=obstacle)
        settled.append(outcome)
    return settled


def _obstacle(path: Path, expected: bytes) -> str | None:
    if not path.is_file() or path.read_bytes() != expected:
        return f"{shown(path)} changed while kpatch ran; run it again"
    if not (path.stat().st_mode & stat.S_IWUSR and os.access(path.parent, os.W_OK)):
        return f"{shown(path)} or its folder is read-only"
    return None


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C, `kill` and a hangup back until the block ends."""
    received: list[int] = []
    numbers = [n for n in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) is not signal.SIG_IGN]
    handlers = [signal.signal(number, lambda number, _: received.append(number)) for number in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, handlers, strict=True):
            signal.signal(number, handler)
        for pending in received[:1]:
            signal.raise_signal(pending)
