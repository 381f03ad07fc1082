"""Importing a lifted kernel."""

import hashlib
import importlib
import os
import sys
from pathlib import Path
from typing import Any

from patcher.verify.jobs import Call, DType, Lifted, Scalar

_TRITON_NAMES = {
    "bool": "int1",
    "float8_e4m3fn": "float8e4nv",
    "float8_e5m2": "float8e5",
    "float8_e4m3fnuz": "float8e4b8",
}


def load(lifted: Lifted) -> Any:
    """Both versions of a kernel use the same module names, so none stays in `sys.modules`."""
    folder = Path(f"{os.getpid()}-{hashlib.sha256(ascii(lifted).encode()).hexdigest()[:16]}").absolute()
    folder.mkdir(exist_ok=True)
    for name, text in lifted.modules.items():
        (folder / f"{name}.py").write_text(text, "utf-8")
    before = list(sys.path)
    sys.path[:] = [str(folder), *before, lifted.import_root]
    try:
        return getattr(importlib.import_module(lifted.entry), lifted.function)
    finally:
        sys.path[:] = before
        for name in lifted.modules:
            sys.modules.pop(name, None)


def triton_dtype(name: str) -> Any:
    import triton.language as tl  # CUDA jobs share this package, and need no triton.

    return getattr(tl, _TRITON_NAMES.get(name, name))


def scalar_arguments(call: Call) -> dict[str, object]:
    return {name: _argument(value) for name, value in call.scalars.items()}


def _argument(value: Scalar) -> object:
    if isinstance(value, tuple):
        return tuple(map(_argument, value))
    return triton_dtype(value.name) if isinstance(value, DType) else value
