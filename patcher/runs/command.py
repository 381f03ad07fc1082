"""Running the user's command with kpatch's hooks in each Python process that it starts."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
from collections.abc import Mapping
from pathlib import Path

from patcher.report.progress import progress

_HOOKS = Path(__file__).parents[1] / "verify/worker/hooks.py"


def run_hooked(label: str, command: str, folder: Path, settings: Mapping[str, object]) -> str | None:
    """None if the command passes; otherwise how it failed. `folder` is for the hooks to work in."""
    shutil.copy(_HOOKS, folder / "sitecustomize.py")
    (folder / "settings.json").write_text(json.dumps(settings))
    path = os.pathsep.join(filter(None, (str(folder), os.environ.get("PYTHONPATH"))))
    with progress(label, 1), (folder / "output").open("w+", errors="replace") as output:
        process = subprocess.Popen(
            command,
            shell=True,
            env={**os.environ, "PYTHONPATH": path},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            status = process.wait()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        output.seek(0)
        last = output.read().strip().splitlines()[-1:]
    return f"status {status}" + "".join(f", after: {line[:200]}" for line in last) if status else None
