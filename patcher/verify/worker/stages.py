"""Keeping the parent told of what a job is doing, and of its verdict should it get no further."""

import fcntl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

from patcher.verify.messages import Machine, Result, Stage
from patcher.verify.verdicts import Verdict

COMPILE_SECONDS = 60
RUN_SECONDS = 30

Job = TypeVar("Job")


class Rejected(Exception):
    """Why the patch is wrong."""


class Progress:
    def __init__(self, send: Callable[[Stage], None], known: Result) -> None:
        self._send = send
        self.result = known
        """What has been shown so far."""
        self._stage = Stage("starting", None, self.result)

    def note(self, **changes: object) -> None:
        self.result = replace(self.result, evidence=replace(self.result.evidence, **changes))  # type: ignore[arg-type]

    def remark(self, note: str) -> None:
        self.note(notes=tuple(dict.fromkeys((*self.result.evidence.notes, note))))

    def stage(self, doing: str, seconds: float | None, blames_patch: bool = False) -> None:
        self._stage = Stage(doing, seconds, self._rejected(None) if blames_patch else self.result)
        self._send(self._stage)

    def _rejected(self, reason: str | None) -> Result:
        return replace(self.result, evidence=replace(self.result.evidence, verdict=Verdict.REJECTED, reason=reason))

    def outcome(self, check: Callable[[Job, Machine, "Progress"], None], job: Job, machine: Machine) -> Result:
        try:
            check(job, machine, self)
        except Rejected as reason:
            return self._rejected(str(reason))
        except Exception as error:
            if "out of memory" in str(error) or isinstance(error, MemoryError):
                return replace(self._stage, if_failed=self.result).failed("out of memory")
            return self._stage.failed(summary(error))
        return self.result

    @contextmanager
    def gpu(self, alone: bool = False) -> Iterator[None]:
        """Workers share the GPU, except for timing. The turnstile keeps sharers from starving one that waits."""
        self.stage("waiting for the GPU", None)
        with open("turnstile.lock", "w") as turnstile, open("gpu.lock", "w") as room:
            fcntl.flock(turnstile, fcntl.LOCK_EX)
            fcntl.flock(room, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
            fcntl.flock(turnstile, fcntl.LOCK_UN)
            yield


def summary(error: BaseException) -> str:
    """One line. Triton wraps the cause of a compile error in an excerpt of the source, once for each call."""
    while error.__cause__:
        error = error.__cause__
    lines = str(getattr(error, "error_message", None) or error).strip().splitlines()
    return (lines[0] if lines else type(error).__name__)[:200]
