import itertools
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from patcher.verify.plan.planner import Planner
from patcher.verify.plan.valuation import Scenario

HEADER = "import triton\nimport triton.language as tl\n\n\n@triton.jit\n"
PACKED = f"""{HEADER}def kernel(x, bias, cu_seqlens, T, H: tl.constexpr, D: tl.constexpr, HAS_BIAS: tl.constexpr, PACKED: tl.constexpr):
    i_b = tl.program_id(0)
    if PACKED:
        start = tl.load(cu_seqlens + i_b)
        T = tl.load(cu_seqlens + i_b + 1) - start
    else:
        start = i_b * T
    for t in range(T):
        value = 1.0
        if HAS_BIAS:
            value = tl.load(bias + (start + t) * H * D)
        tl.store(x + (start + t) * H * D + tl.arange(0, D), value)


def launch(x, bias=None, cu_seqlens=None):
    B, T, H, D = x.shape
    kernel[(B,)](x, bias, cu_seqlens, T, H, D, HAS_BIAS=bias is not None, PACKED=cu_seqlens is not None)
"""  # noqa: E501


def first_plan(change):
    planner = Planner(change, on_gpu=True)
    return planner, next(planner.plans())


def test_launches_cover_each_branch_that_holds_an_overflow(change, candidates):
    planner, plan = first_plan(change(PACKED, candidates(PACKED)[1]))
    assert planner.changed_lines == frozenset().union(*plan.reached)
    assert {trial.original.scalars["HAS_BIAS"] for trial in plan.job.trials} == {False, True}
    assert all(("bias" in trial.buffers) == trial.original.scalars["HAS_BIAS"] for trial in plan.job.trials)


def test_a_table_of_offsets_rises_and_its_tensor_holds_every_sequence(change):
    _, plan = first_plan(change(PACKED, PACKED.replace("i_b + 1) - start", "1 + i_b) - start")))
    trial = next(trial for trial in plan.job.trials if trial.original.scalars["PACKED"])
    (column,), scalars = trial.buffers["cu_seqlens"].columns, trial.original.scalars
    tokens = column.step * trial.original.grid[0]
    assert column.step > 1
    assert 0.9 < trial.buffers["x"].size / (tokens * scalars["H"] * scalars["D"]) < 1.1


@pytest.mark.parametrize("name", ["scale_rows", "matmul", "bias_add"])
def test_a_gate_is_off_for_small_launches_and_on_for_its_witness(change, candidates, example, name):
    job = first_plan(change(example(name), candidates(example(name))[-1]))[1].job
    witness = job.witnesses[0]
    flags = [t.patched.scalars["INT64_OFFSETS"] for t in (*job.timings[0], witness.edge.trial, witness.far.trial)]
    assert flags == [False] * (len(flags) - 1) + [True]
    assert "INT64_OFFSETS" not in job.trials[0].unseen.scalars
    assert max(p.shift + p.period * p.copies[-1] for p in witness.far.placements.values()) >= 2**31
    assert math.prod(job.timings[0][-1].original.grid) > 1000


def stretched(change):
    """The strides that the witnesses make huge."""
    witnesses = first_plan(change)[1].job.witnesses
    scalars = [(w.compact.original.scalars, w.far.trial.original.scalars) for w in witnesses]
    return [{name for name in ("x_stride", "out_stride") if near[name] != far[name]} for near, far in scalars]


@pytest.mark.parametrize("cast", ["row.to(tl.int64) * x_stride", "row.to(tl.int32) * x_stride"])
def test_no_witness_wraps_a_finding_that_the_patch_leaves(change, example, cast):
    source = example("scale_rows")
    assert stretched(change(source, source.replace("row * x_stride", cast), cures_all=False)) == [{"x_stride"}]


def test_a_patch_that_claims_every_finding_is_tried_on_one_that_it_missed(change, example):
    source = example("scale_rows")
    missed = source.replace("row * x_stride", "row.to(tl.int64) * x_stride")
    assert stretched(change(source, missed))[0] == {"x_stride", "out_stride"}


def test_the_patched_launch_is_read_from_its_own_text(change, example):
    source = example("bias_add")
    (trial,) = first_plan(change(source, source.replace("1024", "512")))[1].job.trials
    assert (trial.patched.scalars["BLOCK"], trial.patched.grid[0]) == (512, 2 * trial.original.grid[0])


LEAVES = st.sampled_from(["pid", "lane", "step", "n", "3", "7"])
INDICES = st.recursive(
    LEAVES,
    lambda inner: (
        st.tuples(inner, st.sampled_from("+-*"), inner).map(lambda parts: "({} {} {})".format(*parts))
        | st.tuples(inner, st.sampled_from(["//", "%"])).map(lambda parts: f"({parts[0]} * {parts[0]} {parts[1]} 5)")
    ),
    max_leaves=4,
)


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(INDICES)
def test_a_buffer_holds_every_offset_that_the_kernel_reaches(change, index):
    source = f"""{HEADER}def kernel(x_ptr, n):
    pid, lane = tl.program_id(0), tl.arange(0, 4)
    for step in range(1, n, 2):
        tl.store(x_ptr + {index}, 1.0)


def launch(x):
    kernel[(3,)](x, 6)
"""
    planner = Planner(change(source, source), on_gpu=False)
    span = planner.sketcher.sketch(Scenario()).footprints["x_ptr"]
    points = itertools.product(range(3), range(4), range(1, 6, 2))
    offsets = [eval(index, {"pid": pid, "lane": lane, "step": step, "n": 6}) for pid, lane, step in points]
    assert span.low <= min(offsets) <= max(offsets) <= span.high


def test_a_parameter_that_is_declared_int_gets_an_integer(change):
    source = f"""{HEADER}def kernel(x, kept: int):
    tl.store(x + tl.program_id(0) * 4096, 1.0 / kept)


def launch(x, labels):
    kernel[(x.shape[0],)](x, labels.sum().item())
"""
    _, plan = first_plan(change(source, source.replace("(0) *", "(0).to(tl.int64) *")))
    assert type(plan.job.trials[0].original.scalars["kept"]) is int
