"""Worker processes. A fault poisons a CUDA context and a compiler can abort, so no check runs in kpatch's own."""

import contextlib
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import Protocol

from patcher.errors import KpatchError
from patcher.processes import cores
from patcher.verify.messages import AnyJob, Machine, Result, Stage, at_first

_START_SECONDS = 300
_MEMORY_PER_WORKER = 2**31
_MAIN = "import sys; sys.path.append(sys.argv[1]); from patcher.verify.worker.serve import main; main()"


class Workers(Protocol):
    """Whatever runs jobs, `size` at a time, on machines that are all alike."""

    size: int
    machine: Machine

    def run(self, job: AnyJob) -> Result: ...

    def close(self) -> None: ...


class _Lost(Exception):
    """How a worker ended."""


class _Worker:
    def __init__(self, folder: str) -> None:
        self.connection, theirs = Pipe()
        self.machine: Machine | None = None
        self._log = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 - closed by stop()
        # Under the interpreter nothing would be compiled, and line tables make equal machine code look different.
        environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1", "OMP_NUM_THREADS": "1"}
        environment |= {"PYTHONDONTWRITEBYTECODE": "1", "TMPDIR": folder}
        command = [sys.executable, "-c", _MAIN, str(Path(__file__).parents[2]), str(theirs.fileno())]
        with theirs:
            self.process = subprocess.Popen(
                command,
                cwd=folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def receive(self, seconds: float | None) -> object:
        if not self.connection.poll(seconds):
            raise _Lost(f"it hung, and was stopped after {seconds:g} s")
        try:
            return self.connection.recv()
        except (EOFError, OSError):
            raise _Lost(self._last_words()) from None

    def ready(self) -> Machine:
        if self.machine is None:
            greeting = self.receive(_START_SECONDS)
            assert isinstance(greeting, Machine)
            self.machine = greeting
        return self.machine

    def _last_words(self) -> str:
        status = self.process.wait()
        if status == -signal.SIGKILL:
            return "the worker was killed, as happens when memory runs out"
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        how = signal.strsignal(-status) if status < 0 else f"status {status}"
        return f"the worker died ({how})" + "".join(f": {line[:200]}" for line in lines[-1:])

    def kill(self) -> None:
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)

    def stop(self) -> None:
        self.kill()
        self.process.wait()
        self._log.close()


class Pool:
    """Workers are reused until one breaks. `run` may be called from `size` threads at once."""

    def __init__(self, wanted: int) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="kpatch-", ignore_cleanup_errors=True)
        self.folder = self._folder.name
        self._lock = threading.Lock()
        self._workers: list[_Worker] = []
        self._idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        self._closed = False
        self.size = max(min(wanted, cores(), 16), 1)

    def __enter__(self) -> "Pool":
        try:
            self.machine = self.add_worker()
        except BaseException:
            self.close()
            raise
        if self.machine.gpu:
            self.size = max(min(self.size, self.machine.free_memory // _MEMORY_PER_WORKER), 1)
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for worker in self._workers:
                worker.kill()
            for worker in self._workers:
                worker.process.wait()
        self._folder.cleanup()

    def add_worker(self) -> Machine:
        """Start one ahead of its first job, and return the machine as it finds it."""
        worker = self._start()
        try:
            machine = worker.ready()
        except _Lost as error:
            raise KpatchError(f"cannot start a worker: {error}") from None
        self._idle.put(worker)
        return machine

    def _start(self) -> _Worker:
        with self._lock:
            if self._closed:
                raise KpatchError("interrupted")
            self._workers.append(_Worker(self.folder))
            return self._workers[-1]

    def run(self, job: AnyJob) -> Result:
        try:
            worker = self._idle.get_nowait()
        except queue.Empty:
            worker = self._start()
        message: object = Stage("starting a worker", _START_SECONDS, at_first(job))
        try:
            worker.ready()
            worker.connection.send(job)
            while isinstance(message, Stage):
                stage = message
                message = worker.receive(stage.seconds)
        except (_Lost, OSError) as cause:
            assert isinstance(message, Stage)
            message = message.failed(str(cause))
        assert isinstance(message, Result)
        if message.broken:
            worker.stop()
        else:
            self._idle.put(worker)
        return message
