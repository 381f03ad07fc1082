"""The process in which a script runs, and the launches that it reports."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from patcher.calls.script import Script
from patcher.diagnose.journal import Launch, launch_of
from patcher.errors import KpatchError

SECONDS = 120
MAX_LAUNCHES = 5_000
"""That differ from one another, in one run of a script."""
_MAIN = "import sys; sys.path.append(sys.argv.pop(1)); from patcher.verify.worker.tracing.serve import main; main()"
_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0", "OMP_NUM_THREADS": "1"}


@dataclass(frozen=True)
class Caller:
    """A line of the script, and the library's function that it calls."""

    line: int
    function: str


@dataclass(frozen=True, eq=False)
class Traced:
    launch: Launch
    caller: Caller
    nested: list[str]
    """The parameters that are tuples with tensors in them."""
    key: str
    """The same for launches that cannot be told apart."""


@dataclass(frozen=True)
class Ending:
    """Why a script did not run to its end."""

    cause: str
    line: int = 1
    is_refusal: bool = False
    """The script or its library raised an error, as it would with a GPU."""
    origin: tuple[Path, int] | None = None


@dataclass
class Trace:
    launches: list[Traced] = field(default_factory=list)
    ending: Ending | None = None

    @property
    def largest_bytes(self) -> int:
        return max((tensor.bytes for own in self.launches for tensor in own.launch.tensors.values()), default=0)


class Tracer:
    """One process serves many runs, so that the libraries are imported once."""

    def __init__(
        self, script: Script, root: Path, overlay: Mapping[Path, bytes], written: Callable[[Launch], Collection[str]]
    ) -> None:
        """The script sees `overlay` in place of those files. `written` gives the tensors that a launch may change."""
        if missing := [name for name in ("torch", "triton") if not find_spec(name)]:
            raise KpatchError(f"following a script needs {missing[0]} in the Python that runs kpatch")
        self._script, self._root, self._overlay, self._written = script, root, overlay, written
        self._running: tuple[subprocess.Popen[bytes], socket.socket, Any] | None = None
        self._stack = contextlib.ExitStack()

    def close(self) -> None:
        self._running = None
        self._stack.close()

    def _start(self) -> tuple[subprocess.Popen[bytes], socket.socket, Any]:
        folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="kpatch-")))
        copies = {str(path): str(folder / f"{number}.py") for number, path in enumerate(self._overlay)}
        for path, data in self._overlay.items():
            Path(copies[str(path)]).write_bytes(data)
        ours, theirs = socket.socketpair()
        settings = {"script": self._script.path, "root": self._root, "overlay": copies, "channel": theirs.fileno()}
        output = None if os.environ.get("KPATCH_DEBUG") else subprocess.DEVNULL
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-c", _MAIN, str(Path(__file__).parents[2]), json.dumps(settings, default=str)],
                env=os.environ | _ENVIRONMENT | {"PATH": _with_nvidia_smi(folder)},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._stack.callback(_kill, process)
        return process, self._stack.enter_context(ours), self._stack.enter_context(ours.makefile("rb"))

    def run(self, values: Mapping[str, int]) -> Trace:
        """With other `values` for some of the script's integers."""
        process, channel, lines = self._running = self._running or self._start()
        found: dict[str, Traced] = {}
        line, deadline = 1, time.monotonic() + SECONDS
        try:
            for message in _exchange(channel, lines, values, deadline):
                if "end" in message:
                    return Trace(list(found.values()), message["end"] and _ending(**message["end"]))
                if "alive" in message:
                    line = message["alive"]
                    continue
                traced = _traced(message)
                line, _ = traced.caller.line, found.setdefault(traced.key, traced)
                if len(found) > MAX_LAUNCHES:
                    cause = f"it makes over {MAX_LAUNCHES:,} different launches"
                    break
                channel.sendall(json.dumps(sorted(self._written(traced.launch))).encode() + b"\n")
            else:
                cause = f"its process ended with status {process.wait()}"
        except TimeoutError:
            cause = f"it was stopped after {SECONDS} s"
        except ConnectionError:
            cause = f"its process ended with status {process.wait()}"
        self.close()
        return Trace(list(found.values()), Ending(cause, line))


def _with_nvidia_smi(folder: Path) -> str:
    """A search path that has one, since some libraries tell the vendor by whether it runs."""
    (folder / "nvidia-smi").write_text("#!/bin/sh\n")
    (folder / "nvidia-smi").chmod(0o700)
    return os.pathsep.join([*os.get_exec_path(), str(folder)])


def _exchange(channel: socket.socket, lines: Any, request: object, deadline: float) -> Iterator[dict[str, Any]]:
    channel.settimeout(SECONDS)
    channel.sendall(json.dumps(request).encode() + b"\n")
    while line := lines.readline():
        yield json.loads(line)
        channel.settimeout(max(deadline - time.monotonic(), 1e-3))
        if time.monotonic() > deadline:
            raise TimeoutError


def _kill(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _ending(cause: str, line: int, is_refusal: bool, origin: tuple[str, int] | None) -> Ending:
    return Ending(cause, line, is_refusal, origin and (Path(origin[0]), origin[1]))


def _traced(message: dict[str, Any]) -> Traced:
    entry, storages = message["launch"], dict[int, int]()
    for tensor in entry["tensors"].values():
        tensor["storage"] = storages.setdefault(tensor["storage"], len(storages))
    return Traced(launch_of(entry), Caller(message["line"], message["function"]), message["nested"], json.dumps(entry))
