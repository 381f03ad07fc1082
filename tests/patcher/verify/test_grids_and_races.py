"""The checks of grid-stride and release-atomics patches."""

import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from patcher.verify.checker import Checker
from patcher.verify.messages import Machine, Result
from patcher.verify.plan.pairing import Pairing
from patcher.verify.plan.planner import Planner
from patcher.verify.policy import Policy
from patcher.verify.pool import Pool
from patcher.verify.verdicts import Evidence, Verdict

FIXTURES = Path(__file__).parents[3] / "fixtures/triton"
GRIDS, RACES = (
    sorted(f.parent.name for f in FIXTURES.glob(f"{rule}/*/after")) for rule in ("grid-stride", "release-atomics")
)


def text(case, stage="before"):
    return next(FIXTURES.glob(f"*/{case}/{stage}/kernel.py")).read_text()


@pytest.fixture(scope="module")
def check(change):
    with Pool(1) as pool:
        yield lambda before, after: Checker(pool, Policy(max_slowdown=1000, cache=False)).check(change(before, after))


def test_a_capped_grid_is_planned_with_many_trips_and_past_its_limit(change, candidates):
    after = candidates(text("inline-grid"))[0]
    job = next(Planner(change(text("inline-grid"), after), on_gpu=True).plans()).job
    (trial,), far = job.trials, job.witnesses[0].far.trial
    rows = trial.original.grid[1]
    assert [(call.grid[1], call.scalars.get("grid_y")) for call in trial.others] == [(1, rows), (2, rows), (rows, None)]
    assert far.patched.grid[1] == 65_535 < far.original.grid[1] == far.patched.scalars["grid_y"]


class Agreeing:
    """A pool with a GPU on which every trial agrees, and no witness runs."""

    machine = Machine("triton", "a GPU", 2**36)

    def run(self, job):
        trials = frozenset(range(len(job.trials)))
        return Result(Evidence(Verdict.VERIFIED), trials, trials)


def test_a_loop_that_no_launch_forces_is_not_verified(change, candidates, monkeypatch):
    capped = change(text("inline-grid"), candidates(text("inline-grid"))[0])
    checker = Checker(Agreeing(), Policy(cache=False))
    assert checker.check(capped).verdict is Verdict.VERIFIED
    monkeypatch.setattr(Pairing, "lowered", lambda *_: [])
    evidence = checker.check(capped)
    assert evidence.verdict is Verdict.COMPILED and "passes the grid's limit" in evidence.reason


CHUNKS = """import triton
import triton.language as tl


@triton.jit
def kernel(x, stride_b, stride_h, stride_t, BLOCK: tl.constexpr):
    h, b, t = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64), tl.program_id(2).to(tl.int64)
    tl.store(x + b * stride_b + h * stride_h + t * stride_t + tl.arange(0, BLOCK), 1.0)


def launch(x):
    batch, seq_len, n_heads, _ = x.shape
    kernel[(n_heads, batch, seq_len)](x, x.stride(0), x.stride(2), x.stride(1), BLOCK=16)
"""


def test_only_an_axis_that_the_patch_caps_is_taken_past_the_limit(change, candidates):
    job = next(Planner(change(CHUNKS, candidates(CHUNKS)[0]), on_gpu=True).plans()).job
    assert job.witnesses
    for trial in (job.oversized.trial, *(witness.far.trial for witness in job.witnesses)):
        assert trial.original.grid[1] < trial.patched.grid[2] == 65_535 < trial.original.grid[2]


def test_a_witness_marks_an_output_where_its_added_rows_write_among_the_data(change, candidates):
    heads_first = CHUNKS.replace("seq_len, n_heads, _", "n_heads, seq_len, _").replace(
        "x.stride(2), x.stride(1)", "x.stride(1), x.stride(2)"
    )
    for source, racing in ((CHUNKS, ()), (heads_first, ("x",))):
        job = next(Planner(change(source, candidates(source)[0]), on_gpu=True).plans()).job
        assert {witness.racing for witness in job.witnesses} == {racing}


FLAT = """
import pickle, sys, torch
from patcher.verify.worker.loading import load
x = torch.zeros(5 * 4, dtype=torch.int32)
load(pickle.load(sys.stdin.buffer))[(5,)](x, x, 4)
print(x[::4].tolist())
"""


def test_the_flattened_original_reads_the_grid_that_it_stands_for(change, environment, tmp_path):
    source = text("inline-grid").replace("+ row)", "+ row + 10 * tl.num_programs(1))")
    planner = Planner(change(source, text("inline-grid", "after")), on_gpu=True)
    oversized = next(planner.plans()).job.oversized
    rows = oversized.trial.original.grid[1]
    options = {"input": pickle.dumps(oversized.flattened), "env": environment | {"TRITON_INTERPRET": "1"}}
    done = subprocess.run([sys.executable, "-c", FLAT], cwd=tmp_path, capture_output=True, **options)
    assert rows > 65_535
    assert done.stdout.decode() == f"{[10 * rows + row for row in range(5)]}\n", done.stderr.decode()


@pytest.mark.parametrize("case", RACES)
def test_an_ordered_protocol_passes(check, case):
    evidence = check(text(case), text(case, "after"))
    assert evidence.verdict >= (Verdict.VERIFIED if evidence.device else Verdict.COMPILED), evidence


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('sem="acquire"', 'sem="relaxed"', "lacks acquire"),
        ('sem="release"', 'sem="relaxed"', "lacks release"),
        ('atomic_xchg(ready_ptr + row, 1, sem="release")', "store(ready_ptr + row, 1)", "is no atomic"),
        ("tl.debug_barrier()", "pass", "lacks a barrier"),
    ],
)
def test_half_an_ordering_is_rejected_from_the_ptx(check, old, new, cause):
    if "barrier" in old and pytest.importorskip("triton").__version__.split(".")[:2] > ["3", "6"]:
        pytest.skip("later releases of triton may add this barrier themselves")
    evidence = check(text("relaxed-flag"), text("relaxed-flag", "after").replace(old, new))
    assert evidence.verdict is Verdict.REJECTED
    assert cause in evidence.reason


def test_two_rules_compose_on_one_kernel(kpatch, repo):
    (repo / "ops/scale_rows.py").write_text(text("early-return").replace(".to(tl.int64)", ""))
    dry = kpatch("apply", "--dry-run")
    assert kpatch("apply", "--report", "report.json").returncode == 0
    patches = json.loads((repo / "report.json").read_text())["patches"]
    assert [(patch["rule"], patch["verdict"]) for patch in patches] == [
        ("int64-offsets", "compiled"),
        ("grid-stride", "compiled"),
    ]
    added = [line[1:] for line in dry.stdout.splitlines()[2:] if line.startswith("+")]
    assert set(added) <= set((repo / "ops/scale_rows.py").read_text().splitlines())
    assert kpatch("check").returncode == 0


@pytest.mark.gpu
def test_every_grid_fixture_is_proved_and_so_is_the_lock(kpatch, repo):
    for case in (*GRIDS, "lock-without-barrier"):
        shutil.copytree(next(FIXTURES.glob(f"*/{case}/before")), repo / "cases" / case)
    kpatch("apply", "cases", "--report", "report.json", "--max-slowdown", "1000", gpu=True)
    patches = json.loads((repo / "report.json").read_text())["patches"]
    assert sum(patch["rule"] != "int64-offsets" for patch in patches) == len(GRIDS) + 1
    # That cast matters only on a grid that the original cannot launch, so the loop's witness is its witness too.
    unproved = [(p["rule"], p["paths"], p["verdict"]) for p in patches if p["verdict"] != "proved"]
    assert unproved == [("int64-offsets", ["cases/exposed-offset/kernel.py"], "verified")]


@pytest.mark.gpu
def test_a_default_apply_writes_every_race_fix(kpatch, repo):
    for case in RACES:
        shutil.copytree(FIXTURES / "release-atomics" / case / "before", repo / "cases" / case)
    kpatch("apply", "cases", "--select", "release-atomics", gpu=True)
    assert [case for case in RACES if (repo / "cases" / case / "kernel.py").read_text() != text(case, "after")] == []


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("old", "new"),
    [("65535)", "70000)"), ("grid_y=n_rows", "grid_y=n_rows - 1"), ("grid_y=n_rows", "grid_y=min(n_rows, 65000)")],
)
def test_a_wrong_cap_or_count_is_rejected(check, old, new):
    evidence = check(text("inline-grid"), text("inline-grid", "after").replace(old, new))
    assert evidence.verdict is Verdict.REJECTED, evidence
