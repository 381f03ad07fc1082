"""A script at sizes where the original works, and where its launches are small enough to record on a GPU."""

import json
import shlex
import sys
from pathlib import Path

from patcher.calls.call import Call, Result
from patcher.verify.worker.hooks import MAX_LAUNCH_BYTES

_MAIN = "import sys; sys.path.append(sys.argv.pop(1)); from patcher.verify.worker.rehearsal import main; main()"
_SMALLEST = 2
"""Triton compiles other code for an argument of 1."""


def shrunk_command(call: Call, root: Path) -> str | None:
    """Integers are halved in the order of the script, each as far as the library allows. None if that is not enough."""
    values = dict(call.script.integers)
    for name in values:
        while not _fits(call.result(**values)) and values[name] >= 2 * _SMALLEST:
            if call.result(**values | {name: values[name] // 2}).trace.ending:
                break
            values[name] //= 2
    if not _fits(call.result(**values)):
        return None
    settings = json.dumps({"script": str(call.script.path), "root": str(root), "values": values})
    return shlex.join([sys.executable, "-c", _MAIN, str(Path(__file__).parents[2]), settings])


def _fits(result: Result) -> bool:
    sizes = (sum({t.storage: t.bytes for t in own.traced.launch.tensors.values()}.values()) for own in result.launches)
    return not result.trace.ending and max(sizes, default=0) <= MAX_LAUNCH_BYTES and not result.failing
