"""`kpatch diagnose -- COMMAND`: the runs, and when compute-sanitizer joins them."""

import itertools
import shutil
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from patcher.diagnose.blame import judge
from patcher.diagnose.journal import read_journal
from patcher.diagnose.messages import faults_in
from patcher.diagnose.process import run_watched
from patcher.diagnose.results import Diagnosis, Ending, Remedy, Run
from patcher.diagnose.sanitizer import explain, find_sanitizer, is_cuda_program, run_sanitized
from patcher.errors import KpatchError

_MAX_FAULTS = 20
_MISSING = "compute-sanitizer, which could tell more, is neither on PATH nor in CUDA_HOME"


def diagnose_command(command: Sequence[str], repeat: int, sanitize: bool | None, repository: Path) -> Diagnosis:
    """With `sanitize` None, the sanitizer runs a CUDA program, and runs any other once more if its fault is unclear."""
    sanitizer = None if sanitize is False else find_sanitizer()
    if sanitize and not sanitizer:
        raise KpatchError("compute-sanitizer is neither on PATH nor in CUDA_HOME")
    if not shutil.which(command[0]):
        hint = "; for a shell's syntax, give sh -c '…'" * (" " in command[0] or "=" in command[0])
        raise KpatchError(f"cannot run {command[0]}: no such program, or it is not executable{hint}")
    session = _Session(command, repository, sanitizer, may_sanitize=sanitize is not False)
    from_start = bool(sanitize) or is_cuda_program(command[0])
    runs: list[Run] = []
    try:
        while len(runs) < repeat and not session.interrupted:
            if repeat > 1:
                _say(f"run {len(runs) + 1} of {repeat}")
            runs.append(session.run(from_start))
        if sanitizer and session.unclear and not (from_start or session.interrupted):
            session.look_again(session.unclear[0])
    except KeyboardInterrupt:
        session.interrupted = True
    return Diagnosis(command, runs, session.interrupted)


def _say(text: str) -> None:
    print(f"kpatch: {text}", file=sys.stderr, flush=True)


@dataclass
class _Session:
    command: Sequence[str]
    repository: Path
    sanitizer: str | None
    may_sanitize: bool
    interrupted: bool = False
    unclear: list[Run] = field(default_factory=list)
    """The runs that the sanitizer may be able to explain."""
    remedies: dict[object, Remedy] = field(default_factory=dict)

    def run(self, sanitize: bool) -> Run:
        if sanitize and self.sanitizer and (run := self._once(self.sanitizer)):
            return run
        run = self._once(None)
        assert run is not None
        if sanitize and self.sanitizer:
            run.notes.append("compute-sanitizer did not run the command, so it ran without")
        elif sanitize and self.may_sanitize and _MISSING not in run.notes:
            run.notes.append(_MISSING)
        return run

    def look_again(self, run: Run) -> None:
        _say("running the command once more, under compute-sanitizer")
        again = self._once(self.sanitizer)
        if not again or again.ending is not Ending.FAULT:
            finished = again and again.ending is not Ending.INTERRUPTED
            run.notes.append(
                f"a further run under compute-sanitizer {'showed no fault' if finished else 'did not get to the end'}"
            )
        elif run.launch and again.kernel != run.kernel:
            run.notes.append(f"a further run under compute-sanitizer failed in {again.kernel}: {again.error}")
        else:
            again.causes += [c for c in run.causes if c.identity not in {other.identity for other in again.causes}]
            again.notes.append("this is from a further run, under compute-sanitizer")
            vars(run).update(vars(again), status=run.status)

    def _once(self, sanitizer: str | None) -> Run | None:
        with tempfile.TemporaryDirectory(prefix="kpatch-") as name:
            folder = Path(name)
            result = (
                run_sanitized(sanitizer, self.command, folder) if sanitizer else (run_watched(self.command, folder), [])
            )
            if result is None:
                return None
            (ended, reported), journal = result, read_journal(folder)
            self.interrupted |= ended.status is None
            # A command that passes may well print such a message, as a test of its error handling does.
            if ended.status != 0:
                reported += itertools.islice(faults_in(ended.lines()), _MAX_FAULTS)
            run = judge(ended, journal, reported, self.remedies)
        run.sanitized = bool(sanitizer)
        if reported and not run.is_explained and (reported[0].kernel or not run.launch):
            explain(run, reported[0], self.repository)
        on_cpu = run.launch and run.launch.interpreted
        failed = run.ending is Ending.FAULT or (run.ending is Ending.OTHER_FAILURE and not journal.python)
        if failed and not (sanitizer or run.is_explained or on_cpu or any(fault.rocm for fault in reported)):
            self.unclear.append(run)
            if self.may_sanitize and not self.sanitizer and run.ending is Ending.FAULT:
                run.notes.append(_MISSING)
        if not journal.launches and not sanitizer:
            hint = "; for CUDA C++, use --sanitizer always" * (not is_cuda_program(self.command[0]))
            run.notes.append(f"no launch was watched{hint}")
        return run
