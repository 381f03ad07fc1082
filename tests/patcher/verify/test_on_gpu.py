"""Each check can pass, and each can fail."""

import subprocess
import sys

import pytest

from patcher.verify.checker import Checker
from patcher.verify.policy import Policy
from patcher.verify.pool import Pool
from patcher.verify.verdicts import Verdict
from tests.codemods.snippets import module

pytestmark = pytest.mark.gpu
WIDE = "row = tl.program_id(0).to(tl.int64)"
SPIN = """import triton
import triton.language as tl


@triton.jit
def spin_kernel(x_ptr, n_cols, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * n_cols + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + offsets)
    for _ in range(100):
        x = tl.minimum(x.to(tl.float32) * 1.5 + 1, 2).to(x.dtype)
    tl.store(x_ptr + offsets, x)


def spin(x):
    n_rows, n_cols = x.shape
    spin_kernel[(n_rows,)](x, n_cols, BLOCK=n_cols)
"""


@pytest.fixture(scope="module")
def pool():
    with Pool(1) as pool:
        yield pool


@pytest.fixture
def check(pool, change):
    """Speed is left out of it unless a budget is given."""

    def run(before, after, max_slowdown=1000, cures_all=True):
        return Checker(pool, Policy(max_slowdown=max_slowdown, cache=False)).check(change(before, after, cures_all))

    return run


@pytest.mark.parametrize("name", ["scale_rows", "matmul", "bias_add"])
def test_every_candidate_of_each_example_is_proved(check, candidates, example, name):
    evidence = [check(example(name), text) for text in candidates(example(name))]
    assert [item.verdict for item in evidence] == [Verdict.PROVED] * len(evidence), evidence
    assert "the original is wrong" in evidence[0].witness
    assert evidence[-1].wide_time_ratio is not None


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("x * tl.load(scale_ptr + row)", "x * tl.load(scale_ptr + row + 1)", "changes the results in out_ptr"),
        ("row * x_stride", "row * BLOCK.to(tl.int64)", "does not compile"),
        ("x_ptr + row * x_stride", "x_ptr + row.to(tl.int32) * x_stride", "still wrong in out_ptr"),
        ("x_ptr + row * x_stride", "x_ptr + row * x_stride * 2**30", "illegal memory access"),
    ],
)
def test_a_wrong_patch_is_rejected(check, example, old, new, cause):
    source = example("scale_rows")
    evidence = check(source, source.replace("row = tl.program_id(0)", WIDE).replace(old, new))
    assert evidence.verdict is Verdict.REJECTED
    assert cause in evidence.reason


@pytest.mark.parametrize(("width", "verdict"), [("int64", Verdict.PROVED), ("int32", Verdict.REJECTED)])
def test_a_patch_that_leaves_one_finding_stands_or_falls_by_the_other(check, example, width, verdict):
    source = example("scale_rows")
    evidence = check(source, source.replace("row * x_stride", f"row.to(tl.{width}) * x_stride"), cures_all=False)
    assert evidence.verdict is verdict, evidence
    assert "x_stride =" in (evidence.witness or evidence.reason)


def test_a_patch_that_does_a_tenth_more_work_is_rejected(check):
    evidence = check(SPIN, SPIN.replace("range(100)", "range(110)"), max_slowdown=2)
    assert (evidence.verdict, evidence.too_slow) == (Verdict.REJECTED, True), evidence


def test_a_launch_that_writes_nothing_is_not_verified(check, example):
    source = example("scale_rows").replace("+ row), mask=cols < n_cols", "+ row), mask=cols > n_cols * BLOCK")
    evidence = check(source, source.replace("row = tl.program_id(0)", WIDE))
    assert evidence.verdict is Verdict.COMPILED
    assert "writes nothing" in evidence.reason


@pytest.mark.parametrize(("limit", "cause"), [("2**31 + 2**29", "chooses 32 bits"), ("2**40", "wrong")])
def test_a_gate_with_the_wrong_limit_is_rejected(check, candidates, example, limit, cause):
    source = example("scale_rows")
    evidence = check(source, candidates(source)[-1].replace(">= 2**31", f">= {limit}"))
    assert evidence.verdict is Verdict.REJECTED
    assert cause in evidence.reason


USE_GATES = """
import torch
from bias_add import bias_add
from gather import gather
from matmul import matmul

def ones(rows, cols):
    return torch.ones((rows, cols), dtype=torch.float16, device="cuda")

def captured(function):
    def replay(*tensors):
        function(*tensors)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = function(*tensors)
        graph.replay()
        return result
    return replay

wrappers = (lambda f: f, captured, lambda f: torch.compile(f, fullgraph=True), lambda f: torch.compile(f, fullgraph=True, dynamic=True))
for wrap in wrappers:
    torch.compiler.reset()
    add, multiply, pick = wrap(bias_add), wrap(matmul), wrap(gather)
    for rows in (100, 2**21 + 64):
        x = ones(rows, 1024)
        x[-1] = 2
        assert add(x, ones(1, 1024)[0])[-2:].tolist() == [[2] * 1024, [3] * 1024]
        assert multiply(x, ones(1024, 16))[-2:].tolist() == [[1024] * 16, [2048] * 16]
        assert pick(x, torch.tensor([0, rows - 1], dtype=torch.int32, device="cuda"), 3).tolist() == [4, 5]
print("right")
"""  # noqa: E501
GATHER = module("""
    @triton.jit
    def gather_kernel(x_ptr, ids_ptr, shift, out_ptr, stride, PER_ROW: tl.constexpr):
        row = tl.load(ids_ptr + tl.program_id(0)).to(tl.int32)
        added = tl.load(shift + row * stride + 1) if PER_ROW else shift
        tl.store(out_ptr + tl.program_id(0), tl.load(x_ptr + row * stride) + added)


    def gather(x, ids, shift):
        n_rows, n_cols = x.shape
        out = x.new_empty(len(ids))
        gather_kernel[(len(ids),)](x, ids, shift, out, n_cols, isinstance(shift, torch.Tensor))
        return out
""")


def test_a_gate_works_under_autotune_graph_capture_and_torch_compile(candidates, example, tmp_path):
    for name in ("bias_add", "matmul"):
        (tmp_path / f"{name}.py").write_text(candidates(example(name))[-1])
    (tmp_path / "gather.py").write_text(candidates(GATHER)[-1])
    assert "untyped_storage" in (tmp_path / "gather.py").read_text()
    (tmp_path / "use.py").write_text(USE_GATES)
    done = subprocess.run([sys.executable, "use.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "right\n", done.stderr[-3000:]
