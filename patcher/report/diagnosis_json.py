"""The diagnosis of a command as JSON. Keys are only ever added."""

import json
import math
from dataclasses import asdict
from typing import Any

from patcher.diagnose.journal import Launch, Tensor
from patcher.diagnose.results import Cause, Diagnosis, Place, Run
from patcher.report import schema
from patcher.report.paths import shown
from patcher.report.schema import Entry


def document(diagnosis: Diagnosis) -> str:
    runs, faults = len(diagnosis.counted), len(diagnosis.faulty)
    content = {
        "schema": schema.SCHEMA,
        "command": list(diagnosis.command),
        "faults": faults,
        "failure_rate": faults / runs if runs else None,
        "same_launch": diagnosis.same_launch,
        "interrupted": diagnosis.interrupted,
        "runs": [_run(run) for run in diagnosis.runs],
    }
    return json.dumps(content, indent=2) + "\n"


def _run(run: Run) -> Entry:
    return {
        "status": run.status,
        "ending": run.ending.value,
        "error": run.error,
        "kernel": run.kernel,
        "launch": _launch(run.launch),
        "last_launch": _launch(run.last_launch),
        "causes": [_cause(cause) for cause in run.causes],
        "ruled_out": {reason.value: why for reason, why in run.ruled_out.items()},
        "not_ruled_out": {reason.value: why for reason, why in run.not_ruled_out.items()},
        "findings": json.loads(schema.document(run.leads, ()))["findings"],
        "notes": run.notes,
        "launches_examined": run.examined,
        "sanitized": run.sanitized,
    }


def _cause(cause: Cause) -> Entry:
    return {
        "cause": cause.reason.value,
        "crashed": cause.crashed,
        "kernel": cause.kernel,
        **_place(cause.place),
        "message": cause.message,
        "evidence": dict(cause.evidence),
        "fix": cause.remedy.command,
        "no_fix": cause.remedy.no_fix,
        "launch": _launch(cause.launch),
    }


def _place(place: Place | None) -> Entry:
    return {"path": place and shown(place[0]), "line": place and place[1]}


def _launch(launch: Launch | None) -> Entry | None:
    if launch is None:
        return None
    return {
        "kernel": launch.kernel,
        "site": launch.site and _place(launch.site),
        "number": launch.number,
        "grid": launch.grid or None,
        "scalars": {name: _finite(value) for name, value in launch.scalars.items()},
        "tensors": {name: _tensor(tensor) for name, tensor in launch.tensors.items()},
    }


def _finite(value: Any) -> Any:
    """JSON has no infinity."""
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _tensor(tensor: Tensor) -> Entry:
    return {
        "dtype": tensor.dtype,
        "shape": tensor.shape,
        "strides": tensor.strides,
        "storage": [-tensor.before, tensor.after - 1],
        "least": tensor.least and asdict(tensor.least),
        "greatest": tensor.greatest and asdict(tensor.greatest),
    }
