"""Runs as `sitecustomize` inside the user's own command, whose Python may not have kpatch installed.

It records the launches of chosen kernels, watches every launch, or shows the command patched files in place of the
real ones.
"""

import hashlib
import importlib.util
import json
import linecache
import os
import sys
from collections.abc import Callable
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

FOLDER = Path(__file__).parent
MAX_LAUNCH_BYTES = 2**28
MAX_TOTAL_BYTES = 2**32
MAX_LAUNCHES = 4
_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg", "enable_fp_fusion")
_DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}


def overlay(copies: dict[str, str]) -> None:
    get_code = SourceFileLoader.get_code

    def patched_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        copy = copies.get(os.path.realpath(loader.path))
        if copy is None:
            return get_code(loader, name)
        data = (FOLDER / copy).read_bytes()
        (FOLDER / f"{copy}.used").touch()
        # Triton reads a kernel's source through linecache, which never reloads an entry that has no time stamp.
        lines = [f"{line}\n" for line in importlib.util.decode_source(data).split("\n")]
        linecache.cache[loader.path] = (len(data), None, lines, loader.path)
        return compile(data, loader.path, "exec", dont_inherit=True)

    SourceFileLoader.get_code = patched_code  # type: ignore[method-assign, assignment]


def after_import(name: str, action: Callable[[ModuleType], None]) -> None:
    exec_module = SourceFileLoader.exec_module

    def execute(loader: SourceFileLoader, module: ModuleType) -> None:
        exec_module(loader, module)
        if module.__name__ == name:
            action(module)

    SourceFileLoader.exec_module = execute  # type: ignore[method-assign, assignment]


class Recorder:
    def __init__(self, kernels: list[list[Any]]) -> None:
        self._wanted = {tuple(place): index for index, place in enumerate(kernels)}
        self._indices: dict[CodeType, int | None] = {}
        self._largest: dict[str, int] = {}

    def install(self, jit: ModuleType) -> None:
        """`JITFunction.run` sits below autotuning and heuristics, so it sees the arguments that they add."""
        run = jit.JITFunction.run

        def recording(kernel: Any, *args: Any, grid: Any, warmup: bool, **keywords: Any) -> Any:
            code = kernel.fn.__code__
            if code not in self._indices:
                self._indices[code] = self._wanted.get(
                    (os.path.realpath(code.co_filename), code.co_name, code.co_firstlineno)
                )
            if self._indices[code] is not None and not warmup:
                self._record(f"launch-{self._indices[code]}", kernel, args, keywords, grid)
            return run(kernel, *args, grid=grid, warmup=warmup, **keywords)

        jit.JITFunction.run = recording

    def _record(self, prefix: str, kernel: Any, args: tuple[Any, ...], keywords: dict[str, Any], grid: Any) -> None:
        """Keeps the largest launch within the limits for each of the first few sets of flags and dtypes."""
        import torch

        bound = kernel.signature.bind(*args, **{k: v for k, v in keywords.items() if k in kernel.arg_names})
        bound.apply_defaults()
        tensors = {name: value.detach() for name, value in bound.arguments.items() if isinstance(value, torch.Tensor)}
        try:
            scalars = {name: plain(value) for name, value in bound.arguments.items() if name not in tensors}
        except TypeError:
            return
        size = sum(
            {s.data_ptr(): s.nbytes() for s in (tensor.untyped_storage() for tensor in tensors.values())}.values()
        )
        flags = [(name, value) for name, value in scalars.items() if isinstance(value, bool | str | None)]
        kind = hashlib.sha256(repr((flags, [tensor.dtype for tensor in tensors.values()])).encode()).hexdigest()[:12]
        name = f"{prefix}-{kind}"
        known = name in self._largest or sum(other.startswith(f"{prefix}-") for other in self._largest) < MAX_LAUNCHES
        if not known or not 2 * self._largest.get(name, 0) < size <= MAX_LAUNCH_BYTES:
            return
        if (
            torch.cuda.is_current_stream_capturing()
            or size + sum(f.stat().st_size for f in FOLDER.glob("*.pt")) > MAX_TOTAL_BYTES
        ):
            return
        self._largest[name] = size
        launch = {
            "grid": [*map(int, grid(bound.arguments) if callable(grid) else grid), 1, 1][:3],
            "scalars": scalars,
            "options": {o: keywords[o] for o in _OPTIONS if keywords.get(o) is not None and o not in scalars},
            "tensors": {n: (str(t.dtype).removeprefix("torch."), t.numel()) for n, t in tensors.items()},
        }
        # The description is written last, so a launch is either whole or not listed.
        path = FOLDER / f"{name}-{os.getpid()}.json"
        path.unlink(missing_ok=True)
        torch.save(_as_bytes(torch, tensors), path.with_suffix(".pt"))
        path.write_text(json.dumps(launch))


def _as_bytes(torch: Any, tensors: dict[str, Any]) -> dict[str, Any]:
    """Each storage once, and each tensor as a view of one, since tensors of different dtypes may share it."""
    storages = {tensor.untyped_storage().data_ptr(): tensor for tensor in tensors.values()}
    return {
        "storages": [t.new_empty(0, dtype=torch.uint8).set_(t.untyped_storage()) for t in storages.values()],
        "views": {
            n: (list(storages).index(t.untyped_storage().data_ptr()), t.storage_offset()) for n, t in tensors.items()
        },
    }


def plain(value: Any) -> Any:
    if isinstance(value, int | float | str | None):
        return value
    if isinstance(value, tuple):
        return [plain(item) for item in value]
    if type(value).__name__ == "constexpr":
        return plain(value.value)
    if type(value).__name__ == "dtype" and hasattr(value, "name"):
        return {"dtype": _DTYPES.get(value.name, value.name.replace("fp8", "float8"))}
    raise TypeError(type(value))


def _install() -> None:
    settings = json.loads((FOLDER / "settings.json").read_bytes())
    if "overlay" in settings:
        overlay(settings["overlay"])
    elif "watch" in settings:
        importlib.import_module("kpatch_watching").install(FOLDER, after_import, plain)
    else:
        after_import("triton.runtime.jit", Recorder(settings["record"]).install)
    hidden = PathFinder.find_spec("sitecustomize", [entry for entry in sys.path if Path(entry) != FOLDER])
    if hidden and hidden.loader:
        hidden.loader.exec_module(importlib.util.module_from_spec(hidden))


if __name__ == "sitecustomize":
    _install()
