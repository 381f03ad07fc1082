"""Running the user's command."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

from patcher.report.progress import progress

_HOOKS = Path(__file__).parents[1] / "verify/worker/hooks.py"


def run_hooked(label: str, command: str, folder: Path, settings: Mapping[str, object]) -> str | None:
    """With kpatch's hooks in each Python process that it starts. `folder` is for the hooks to work in."""
    shutil.copy(_HOOKS, folder / "sitecustomize.py")
    (folder / "settings.json").write_text(json.dumps(settings))
    path = os.pathsep.join(filter(None, (str(folder), os.environ.get("PYTHONPATH"))))
    return run_command(label, command, {"PYTHONPATH": path})


def run_command(label: str, command: str, variables: Mapping[str, str], cwd: Path | None = None) -> str | None:
    """None if the command passes; otherwise how it failed. Nothing that it starts outlives it."""
    with progress(label, 1), tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            command,
            shell=True,
            cwd=cwd,
            env={**os.environ, **variables},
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
