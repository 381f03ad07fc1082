"""Running the command with its launches synchronised and watched, and its output in view."""

import contextlib
import os
import signal
import subprocess
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from patcher.errors import KpatchError
from patcher.runs.command import hook_variables

_VARIABLES = {
    "CUDA_LAUNCH_BLOCKING": "1",
    "HIP_LAUNCH_BLOCKING": "1",
    "AMD_SERIALIZE_KERNEL": "3",
    "AMD_SERIALIZE_COPY": "3",
    "PYTHONUNBUFFERED": "1",
}
_MARK = "KPATCH_DIAGNOSE"
_GRACE_SECONDS = 2


@dataclass(frozen=True)
class Ended:
    status: int | None
    """None after Ctrl-C."""
    output: Path
    stopped: set[int]
    """The processes that it left running."""

    def lines(self) -> Iterator[str]:
        with self.output.open(errors="replace") as file:
            yield from iter(lambda: file.readline(2**16), "")


def run_watched(command: Sequence[str], folder: Path) -> Ended:
    variables = {**os.environ, **_VARIABLES, **hook_variables(folder, {"watch": True}), _MARK: str(folder)}
    try:
        process = subprocess.Popen(
            command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, bufsize=0, start_new_session=True
        )
    except OSError as error:
        raise KpatchError(f"cannot run {command[0]}: {error.strerror}") from None
    (folder / "output").touch()
    relay = threading.Thread(target=_relay, args=(process.stdout, folder / "output"), daemon=True)
    status = None
    try:
        relay.start()
        status = process.wait()
    except KeyboardInterrupt:
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired, KeyboardInterrupt):
            os.killpg(process.pid, signal.SIGINT)
            process.wait(_GRACE_SECONDS)
    finally:
        stopped = _stop(process.pid, folder)
        process.wait()
    # The pipe stays open if the command handed it to a server that was already running.
    relay.join(5 * _GRACE_SECONDS)
    return Ended(status, folder / "output", stopped)


def _relay(source: IO[bytes], copy: Path) -> None:
    with source, copy.open("wb", 0) as file:
        while data := source.read(2**16):
            file.write(data)
            with contextlib.suppress(OSError):
                while data:
                    data = data[os.write(2, data) :]


def _stop(group: int, folder: Path) -> set[int]:
    """Launchers such as torchrun give each worker a session of its own, so those are found by their environment."""
    mark, stopped = os.fsencode(f"{_MARK}={folder}"), set[int]()
    while fresh := {int(path.name) for path in Path("/proc").glob("[0-9]*") if _has(path / "environ", mark)} - stopped:
        for process in fresh:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(process, signal.SIGKILL)
        stopped |= fresh
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)
    return stopped


def _has(environment: Path, mark: bytes) -> bool:
    try:
        return mark in environment.read_bytes().split(b"\0")
    except OSError:
        return False
