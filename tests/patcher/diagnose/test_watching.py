"""What the hooks write down, and what is concluded from it, with no torch."""

import contextlib
import json
import os
import shlex
from dataclasses import replace
from pathlib import Path

import pytest

from patcher.cli import app
from patcher.diagnose.blame import judge
from patcher.diagnose.journal import read_journal
from patcher.diagnose.messages import faults_in
from patcher.diagnose.process import Ended
from patcher.diagnose.results import Diagnosis, Ending, Reason
from patcher.report import diagnosis_json
from patcher.verify.worker import watching

ILLEGAL = "Triton Error [CUDA]: an illegal memory access was encountered"
KERNEL = """import triton
import triton.language as tl


@triton.jit
def rows_kernel(x_ptr, x_stride):
    tl.store(x_ptr + tl.program_id(0) * x_stride, 0){}
"""


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "-it's rows.py"
    path.write_text(KERNEL.format(""))
    return path


def launch(source, rows, stride=2**20, line=9):
    tensor = {"dtype": "int8", "shape": [rows, 1], "strides": [stride, 1], "before": 0, "after": rows * stride}
    where = {"kernel": "rows_kernel", "path": str(source), "line": 5, "site": [str(source), line]}
    scalars = {"x_stride": stride, "cap": float("inf")}
    return {**where, "grid": [rows, 1, 1], "scalars": scalars, "tensors": {"x_ptr": tensor}}


def record(folder, launches, error=None):
    """The last launch raises `error`. One that is no Exception leaves it unfinished, as an abort does."""
    journal = watching.Journal(folder)
    for entry in launches:
        with contextlib.suppress(RuntimeError, SystemExit), journal.running(entry):
            if error and entry is launches[-1]:
                raise error


def judged(folder, status, output="", stopped=()):
    (folder / "output").write_text(output)
    ended = Ended(status, folder / "output", set(stopped))
    return judge(ended, read_journal(folder), list(faults_in(ended.lines())), {})


def test_a_long_run_keeps_a_short_journal_that_still_has_its_one_large_launch(source):
    sizes = [*[8] * 500, *range(1, 1000), 3000, *range(1, 100)]
    record(source.parent, [launch(source, rows) for rows in sizes])
    journal = read_journal(source.parent)
    kept = [entry.grid[0] for entry in journal.launches]
    assert kept.count(8) == 1 and 3000 in kept and len(kept) < watching.MAX_ENTRIES + 10
    assert journal.remarks and journal.last[0].number == len(sizes)


def test_the_fix_is_quoted_and_cures_the_launch(source):
    record(source.parent, [launch(source, 3000)], SystemExit)
    (cause,) = judged(source.parent, -6).causes
    assert cause.crashed and cause.place == (source, 7)
    assert app([*shlex.split(cause.remedy.command)[1:], "--require", "none"], standalone_mode=False) == 0
    after = judged(source.parent, -6)
    assert not after.causes and Reason.WRAP in after.ruled_out


def test_the_fix_asks_for_possible_findings_when_it_needs_them(source):
    source.write_text(KERNEL.format("").replace("tl.program_id(0) * x_stride", "tl.arange(0, 4) * x_stride"))
    source.write_text(source.read_text() + "\n\ndef f(x):\n    rows_kernel[(1,)](x, x.stride(-1))\n")
    record(source.parent, [launch(source, 4, 2**30)])
    (cause,) = judged(source.parent, 0).causes
    assert not cause.crashed and "--possible" in cause.remedy.command


def test_no_fix_is_offered_that_kpatch_would_not_make(source):
    source.write_text(KERNEL.format("  # kpatch: ignore[int64-offsets]"))
    record(source.parent, [launch(source, 3000)])
    (cause,) = judged(source.parent, 0).causes
    assert cause.remedy.command is None and "comment" in cause.remedy.no_fix


def test_a_fault_with_none_of_the_causes_says_what_was_ruled_out(source):
    record(source.parent, [launch(source, 8)], RuntimeError(ILLEGAL))
    run = judged(source.parent, 1)
    assert (run.ending, run.kernel, run.causes) == (Ending.FAULT, "rows_kernel", [])
    assert set(run.ruled_out) == {Reason.WRAP, Reason.GRID, Reason.INDEX}
    source.unlink()
    assert set(judged(source.parent, 1).not_ruled_out) == {Reason.WRAP, Reason.INDEX}


def test_a_fault_outside_the_watched_launches_is_not_put_down_to_the_last_one(source):
    record(source.parent, [launch(source, 8)])
    run = judged(source.parent, 1, "RuntimeError: CUDA error: an illegal memory access was encountered\n")
    assert (run.ending, run.launch, run.ruled_out) == (Ending.FAULT, None, {})
    assert run.last_launch.kernel == "rows_kernel"


def test_a_launch_that_did_not_compile_is_another_failure(source):
    record(source.parent, [launch(source, 3000)], RuntimeError("at 3:4: no such name"))
    run = judged(source.parent, 1, "CompilationError: at 3:4: no such name\n")
    assert (run.ending, run.causes) == (Ending.OTHER_FAILURE, [])


def test_a_refused_grid_counts_only_if_the_command_did_not_catch_it(source):
    refused = "Triton Error [CUDA]: invalid argument"
    record(source.parent, [launch(source, 1) | {"grid": [1, 1, 70_000]}], RuntimeError(refused))
    assert not judged(source.parent, 0).has_fault and not judged(source.parent, 1, "KeyError: 3\n").has_fault
    assert judged(source.parent, 1, f"RuntimeError: {refused}\n").causes[0].evidence["axis"] == "z"


def test_a_launch_that_was_stopped_from_outside_is_no_fault(source):
    record(source.parent, [launch(source, 8)], SystemExit)
    assert not judged(source.parent, 0, stopped=[os.getpid()]).has_fault
    assert not judged(source.parent, -9).has_fault
    assert judged(source.parent, None).launch.kernel == "rows_kernel"
    assert judged(source.parent, -11).has_fault


def test_runs_are_compared_by_the_launch_that_failed(source):
    record(source.parent, [launch(source, 8)], RuntimeError(ILLEGAL))
    run = judged(source.parent, 1)
    elsewhere = replace(run, launch=replace(run.launch, site=(Path("other.py"), 1)))
    unknown = replace(run, kernel=None, launch=None)
    answers = [Diagnosis(["x"], [run, other]).same_launch for other in (run, elsewhere, unknown)]
    assert answers == [True, False, None]
    json.loads(diagnosis_json.document(Diagnosis(["x"], [run])), parse_constant=pytest.fail)
