"""The checks of gates and folds, alone and on top of each other."""

import math
import pickle
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from codemods.project import Project
from codemods.request import Form, Request
from codemods.search import find_patches
from patcher.verify.checker import Checker
from patcher.verify.plan.planner import Planner
from patcher.verify.policy import Policy
from patcher.verify.pool import Pool
from patcher.verify.verdicts import Verdict
from tests.codemods.snippets import module

PLAIN = """import triton
import triton.language as tl


@triton.jit
def kernel(x, bias, out, stride_b, stride_t, BLOCK: tl.constexpr):
    t, b = tl.program_id(0), tl.program_id(1)
    offsets = b * stride_b + t * stride_t + tl.arange(0, BLOCK)
    value = tl.load(x + offsets)
    if bias is not None:
        value += tl.load(bias + offsets)
    tl.store(out + offsets, value + b)


def launch(x, out, bias=None):
    batch, seq_len, _ = x.shape
    kernel[(seq_len, batch)](x, bias, out, x.stride(0), x.stride(1), BLOCK=16)
"""
STORAGE = "{0}.untyped_storage().size() // {0}.element_size()"
SPANS = [
    STORAGE.format("x"),
    f"max({STORAGE.format('t')} for t in (x, bias, out) if isinstance(t, torch.Tensor))",
    "max(x.numel(), out.numel())",
    "max([0, *(t.numel() for t in (bias, x) if isinstance(t, torch.Tensor))])",
]


def gated(span):
    return (
        PLAIN.replace("tl.constexpr)", "tl.constexpr, INT64_OFFSETS: tl.constexpr = True)")
        .replace("    offsets =", "    if INT64_OFFSETS:\n        t, b = t.to(tl.int64), b.to(tl.int64)\n    offsets =")
        .replace("BLOCK=16", f"BLOCK=16, INT64_OFFSETS={span} >= 2**31")
    )


def folded(source):
    path = Path("/project/kernel.py")
    project = Project({path: source.encode()})
    request = Request(frozenset([path]), possible=True, form=Form.GATED)
    (patch,) = find_patches(project, request, ["grid-stride"])
    return project.edited_sources(patch.candidates[0].edits)[0].text


def job_for(change):
    return next(Planner(change, on_gpu=True).plans()).job


def arm(call):
    return call.scalars.get("INT64_OFFSETS", True), call.scalars.get("grid_y") is not None


@pytest.mark.parametrize("span", SPANS)
def test_a_gate_that_asks_its_tensors_is_worked_out(change, span):
    torch = pytest.importorskip("torch")
    job = job_for(change(PLAIN, gated(span)))
    witness, code = job.witnesses[0], job.host_code
    assert all(trial.is_as_before for trial in (*job.timings[0], witness.edge.trial))
    assert witness.far.trial.patched.scalars["INT64_OFFSETS"] is True
    assert eval(code.expression, dict.fromkeys(code.names, torch.empty(1)) | {"torch": torch}) == (False,)


@pytest.mark.parametrize("before", [PLAIN, gated(SPANS[1])], ids=["with casts", "on a gate"])
def test_a_fold_runs_in_both_widths_and_is_timed_in_neither(change, before):
    job = job_for(change(before, folded(before)))
    assert set(map(arm, job.trials[0].patched_calls)) == {(a, b) for a in (False, True) for b in (False, True)}
    assert {arm(trial.patched) for trial in job.timings[0]} == {(False, False)}
    far = job.oversized.trial
    assert far.patched.grid == (math.prod(far.original.grid), 1, 1)
    assert far.patched.scalars["grid_y"] == far.original.grid[1] > 65_535


def test_an_axis_that_a_flag_turns_on_gets_its_size(change):
    before = PLAIN.replace("bias=None", "bias=None, batched=False").replace(
        "len, batch)", "len, batch if batched else 1)"
    )
    assert job_for(change(before, folded(before))).trials[0].original.grid[1] > 1


INTERPRET = """
import pickle, sys, torch
from patcher.verify.worker.loading import load
from patcher.verify.worker.memory import allocate
job = pickle.load(sys.stdin.buffer)
trial = job.trials[0]
memory = allocate(trial, "cpu")
initial = memory.snapshot()
right = memory.run(load(job.original), trial.original, initial)["out"]
assert not torch.equal(right, initial["out"])
for call in trial.patched_calls:
    assert torch.equal(right, memory.run(load(job.patched), call, initial)["out"]), call
"""


def test_every_arm_gives_the_results_of_the_original(change, environment, tmp_path):
    job = job_for(change(PLAIN, folded(PLAIN)))
    buffers = {name: replace(buffer, dtype="float32") for name, buffer in job.trials[0].buffers.items()}
    job = replace(job, trials=(replace(job.trials[0], buffers=buffers),))
    options = {"input": pickle.dumps(job), "env": environment | {"TRITON_INTERPRET": "1"}}
    done = subprocess.run([sys.executable, "-c", INTERPRET], cwd=tmp_path, capture_output=True, **options)
    assert done.returncode == 0, done.stderr.decode()


def test_the_machine_code_is_the_same_only_for_a_gated_form(change):
    always = PLAIN.replace("tl.program_id(1)", "tl.program_id(1).to(tl.int64)")
    with Pool(1) as pool:
        checker = Checker(pool, Policy(max_slowdown=1000, cache=False))
        found = [checker.check(change(PLAIN, after)) for after in (folded(PLAIN), always)]
    assert [(evidence.verdict >= Verdict.COMPILED, evidence.same_code) for evidence in found] == [
        (True, True),
        (True, False),
    ]


def test_with_no_gpu_more_registers_are_too_slow_unless_there_is_no_budget(change):
    with Pool(1) as pool:
        if pool.machine.gpu:
            pytest.skip("a GPU times the patch")
        checker, heavy = Checker(pool, Policy(cache=False)), change(PLAIN, PLAIN.replace("BLOCK=16", "BLOCK=8192"))
        found = [checker.check(heavy, spent) for spent in (0, -math.inf)]
    assert [(e.verdict, e.too_slow) for e in found] == [(Verdict.COMPILED, True), (Verdict.COMPILED, False)]


def test_a_gate_that_doubles_one_tensor_is_worked_out(change, candidates):
    source = module("""
        @triton.jit
        def kernel(x_ptr, ids_ptr, n_cols):
            row = tl.load(ids_ptr + tl.program_id(0)).to(tl.int32)
            tl.store(x_ptr + row * n_cols + (tl.load(ids_ptr) - 1) * tl.load(ids_ptr + 1), 0)


        def launch(x, ids):
            n_rows, n_cols = x.shape
            kernel[(n_rows,)](x, ids, n_cols)
    """)
    text = candidates(source)[-1]
    assert "x.element_size() * 2" in text
    assert job_for(change(source, text)).trials[0].patched.scalars["INT64_OFFSETS"] is False
