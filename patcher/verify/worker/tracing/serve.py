"""Runs a script once for each request, and sends each Triton launch in place of making it.

A message is a line of JSON. Each launch is answered with the names of the tensors that its kernel writes.
"""

import inspect
import json
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from patcher.calls.script import Script
from patcher.verify.worker import hooks, watching
from patcher.verify.worker.tracing import device, tensors
from patcher.verify.worker.tracing.stops import NeedsData, Stop
from patcher.verify.worker.tracing.unknown import Unknown
from patcher.verify.worker.tracing.values import Values, unobserved

_PLUMBING = ("torch", "triton", "patcher", "contextlib", "importlib")


@dataclass(frozen=True)
class _Compiled:
    """What a launch returns. Launchers keep it, and launch it again with less overhead."""

    kernel: Any
    constants: dict[str, object]

    def __getitem__(self, grid: object) -> Callable[..., object]:
        def launch(*args: object, stream: object = None) -> object:
            names = self.kernel.arg_names
            if len(args) < len(names):  # Older Tritons leave the constants out.
                names = [name for name in names if name not in self.constants]
            return self.kernel.run(grid=grid, warmup=False, **self.constants | dict(zip(names, args, strict=False)))

        return launch


class Tracer:
    def __init__(self, script: Script, channel: socket.socket) -> None:
        self._script, self._requests, self._channel = script, channel.makefile("r"), channel.makefile("w")
        self._sending = threading.Lock()
        self._values = Values()
        self._mode = tensors.install(self._values)
        self._written: list[torch.Tensor] | None = None
        """While a kernel is launched under each of its configs, all of which see the same data."""
        JITFunction.run = lambda *args, **keywords: self._launch(*args, **keywords)
        Autotuner.run = lambda *args, **keywords: self._every_config(*args, **keywords)
        # A subclass's own search would time nothing, and may save its winner on disk.
        Autotuner.__init_subclass__ = classmethod(lambda subclass: setattr(subclass, "run", Autotuner.run))
        device.install()

    def _send(self, message: watching.Entry) -> None:
        with self._sending:
            self._channel.write(json.dumps(message) + "\n")
            self._channel.flush()

    def _report_line(self) -> None:
        """So that a script that hangs or crashes is placed."""
        while True:
            time.sleep(0.5)
            frames = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident or 0])
            lines = [line for frame, line in frames if frame.f_code.co_filename == str(self._script.path)]
            if lines:
                self._send({"alive": lines[0]})

    def serve(self) -> None:
        threading.Thread(target=self._report_line, daemon=True).start()
        while line := self._requests.readline():
            self._send({"end": self._run(json.loads(line))})

    def _run(self, values: dict[str, int]) -> watching.Entry | None:
        torch.manual_seed(0)
        try:
            with self._mode, self._values, torch.enable_grad():
                self._script.run(values)
        except (Exception, Stop, SystemExit) as error:
            return None if isinstance(error, SystemExit) and not error.code else self._ending(error)
        return None

    def _ending(self, error: BaseException) -> watching.Entry:
        traceback.print_exception(error)  # KPATCH_DEBUG shows it.
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        lines = dict(traceback.walk_tb(error.__traceback__))
        places = [(os.path.realpath(f.f_code.co_filename), lines[f]) for f in frames if not _is_plumbing(f)]
        text = str(error).strip().partition("\n")[0][:300]
        return {
            "cause": text if isinstance(error, Stop) else ": ".join(filter(None, (type(error).__name__, text))),
            "is_refusal": isinstance(error, Exception) and not isinstance(error, ImportError),
            "line": next((line for path, line in reversed(places) if path == str(self._script.path)), 1),
            "origin": places[-1] if places else None,
        }

    def _every_config(self, tuner: Any, /, *args: Any, **keywords: Any) -> object:
        """Any may win on the user's GPU. Launchers that read `best_config` get the first."""
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        configs = tuner.prune_configs(keywords) if len(tuner.configs) > 1 else tuner.configs
        written: list[torch.Tensor] = []
        compiled = []
        self._written = written
        try:
            for config in {repr(config.kwargs): config for config in configs}.values():
                if config.pre_hook:
                    config.pre_hook({**tuner.nargs, **keywords, **config.all_kwargs()})
                compiled.append(tuner.fn.run(*args, **keywords, **config.all_kwargs()))
        finally:
            self._written, tuner.nargs = None, None
        tuner.best_config = configs[0]
        for tensor in written:
            self._values.forget(tensor)
        return compiled[0]

    def _launch(self, kernel: Any, /, *args: Any, grid: Any, warmup: bool, **keywords: Any) -> "_Compiled":
        if warmup:
            raise Stop(f"it compiles {kernel.fn.__name__} ahead of its launch, which needs a GPU")
        given = watching.arguments(kernel.fn, args, keywords)
        given = {
            name: getattr(value, "base", value) if _is_reinterpreted(value) else value for name, value in given.items()
        }
        if any(type(value) is Unknown for value in given.values()):
            raise NeedsData(f"an argument of {kernel.fn.__name__}")
        extents = watching.extents(grid, given)
        with unobserved():
            entry = watching.launch_entry(kernel.fn, extents, given, hooks.plain, self._contents)
        entry["scalars"] = {name: own for name, own in entry["scalars"].items() if not isinstance(given[name], Unknown)}
        nested = [name for name, value in given.items() if isinstance(value, tuple) and name not in entry["scalars"]]
        self._send({"launch": entry | {"site": next(_places())}, "nested": nested, **self._caller()})
        written = [given[name] for name in json.loads(self._requests.readline())]
        written += [value.base for value in given.values() if type(value).__name__ == "TensorDescriptor"]
        for tensor in written:
            self._values.forget(tensor) if self._written is None else self._written.append(tensor)
        return _Compiled(kernel, {own.name: given.get(own.name) for own in kernel.params if own.is_constexpr})

    def _contents(self, tensor: torch.Tensor) -> watching.Entry:
        real = self._values.real(tensor)
        return {} if real is None else watching.contents(torch, real)

    def _caller(self) -> watching.Entry:
        """The script's line, and the library's function that it calls. Decorators' nested wrappers do not count."""
        function = None
        for frame in _frames():
            code = frame.f_code
            if code.co_filename == str(self._script.path):
                return {"line": frame.f_lineno, "function": function or code.co_name.strip("<>")}
            if not code.co_flags & inspect.CO_NESTED:
                function = getattr(code, "co_qualname", code.co_name)
        return {"line": 1, "function": function or "a thread"}


def _is_reinterpreted(value: object) -> bool:
    return type(value).__name__ == "TensorWrapper"


def _is_plumbing(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in _PLUMBING


def _frames() -> Iterator[FrameType]:
    """The user's, from the innermost."""
    return (frame for frame, _ in traceback.walk_stack(None) if not _is_plumbing(frame))


def _places() -> Iterator[tuple[str, int]]:
    return ((os.path.realpath(frame.f_code.co_filename), frame.f_lineno) for frame in _frames())


def main() -> None:
    settings = json.loads(sys.argv[1])
    script = Script.read(Path(settings["script"]))
    script.enter(settings["root"])
    hooks.overlay(settings["overlay"])
    Tracer(script, socket.socket(fileno=settings["channel"])).serve()
