"""Results of earlier checks. A key covers all that a result depends on, so an entry is never stale, only unused."""

import contextlib
import hashlib
import json
import os
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path

from patcher.verify.messages import AnyJob, Machine, Result
from patcher.verify.verdicts import Evidence, Verdict


@cache
def _own_code() -> bytes:
    here = Path(__file__).parent
    paths = [*here.glob("*.py"), *here.glob("cuda/*.py"), *here.glob("worker/**/*.py")]
    return b"".join(path.read_bytes() for path in sorted(paths))


def entry_for(job: AnyJob, machine: Machine) -> Path:
    key = hashlib.sha256(_own_code() + ascii((job, replace(machine, free_memory=0))).encode()).hexdigest()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kpatch", f"{key}.json")


def load(entry: Path) -> Result | None:
    try:
        fields, compiled, ran = json.loads(entry.read_bytes())
    except (OSError, ValueError):
        return None
    # A job runs on one machine, so its evidence has no models.
    evidence = Evidence(
        **fields | {"verdict": Verdict(fields["verdict"]), "notes": tuple(fields["notes"]), "models": ()}
    )
    return Result(evidence, frozenset(compiled), frozenset(ran))


def store(entry: Path, result: Result) -> None:
    """A cache that cannot be written only costs time."""
    with contextlib.suppress(OSError):
        entry.parent.mkdir(parents=True, exist_ok=True)
        entry.write_text(json.dumps([asdict(result.evidence), sorted(result.compiled), sorted(result.ran)]))
