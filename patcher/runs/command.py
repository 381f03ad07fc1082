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

_WORKER = Path(__file__).parents[1] / "verify/worker"


def run_hooked(label: str, command: str, folder: Path, settings: Mapping[str, object]) -> str | None:
    return run_command(label, command, hook_variables(folder, settings))


def hook_variables(folder: Path, settings: Mapping[str, object]) -> dict[str, str]:
    """They put kpatch's hooks in each Python process that a command starts. `folder` is for the hooks to work in."""
    shutil.copy(_WORKER / "hooks.py", folder / "sitecustomize.py")
    shutil.copy(_WORKER / "watching.py", folder / "kpatch_watching.py")
    (folder / "settings.json").write_text(json.dumps(settings))
    return {"PYTHONPATH": os.pathsep.join(filter(None, (str(folder), os.environ.get("PYTHONPATH"))))}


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
