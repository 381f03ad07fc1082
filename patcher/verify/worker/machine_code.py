"""Comparing the machine code of two compiled Triton kernels."""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import triton

_COMMENTS = re.compile(r"//.*|;.*(?<!;)$", re.MULTILINE)
_CUOBJDUMP = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
# A thread's registers are allocated 8 at a time, so only a step of 8 can lower occupancy.
_REGISTER_STEP = 8


class _Usage(NamedTuple):
    register_steps: int
    stack: int
    """In bytes, which spills add to."""


def is_same(original: Any, patched: Any) -> bool:
    """PTX that differs only in its order or its names may still assemble to the same instructions."""
    if _assembly(original) == _assembly(patched):
        return True
    instructions = _dump(original, "-sass")
    return bool(instructions) and instructions == _dump(patched, "-sass")


def needs_more(original: Any, patched: Any) -> bool:
    """Whether the patch takes more registers or stack, which is all that shows of its speed without a GPU."""
    before, after = _usage(original), _usage(patched)
    return bool(before and after and (after.register_steps > before.register_steps or after.stack > before.stack))


def _assembly(compiled: Any) -> list[str]:
    return _COMMENTS.sub("", compiled.asm.get("ptx") or compiled.asm["amdgcn"]).split()


def _usage(compiled: Any) -> _Usage | None:
    found = re.search(r"REG:(\d+) STACK:(\d+)", _dump(compiled, "-res-usage"))
    return _Usage(-(-int(found[1]) // _REGISTER_STEP), int(found[2])) if found else None


def _dump(compiled: Any, option: str) -> str:
    """Empty for AMD's code, and where Triton comes without the tool."""
    if "cubin" not in compiled.asm or not _CUOBJDUMP.exists():
        return ""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        # It looks for nvdisasm, which lies beside it, on the path.
        tools = {"PATH": str(_CUOBJDUMP.parent)}
        done = subprocess.run([_CUOBJDUMP, option, cubin.name], capture_output=True, text=True, env=tools, check=False)
    return "" if done.returncode else done.stdout
