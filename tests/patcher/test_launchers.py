"""Host code that once hid a launch's faults, and what `apply` says of the faults that it leaves."""

from codemods.callers import Callers
from codemods.project import Project
from codemods.request import Form, Request
from codemods.search import find_patches

KERNEL = """
import triton
import triton.language as tl

@triton.jit
def fill(x, stride, WIDTH: tl.constexpr):
    tl.store(x + tl.program_id({axis}){cast} * stride + tl.arange(0, WIDTH), 0.0)

"""


def patched(tmp_path, host, axis=0, cast="", **options):
    path = tmp_path / "k.py"
    project = Project({path: (KERNEL.format(axis=axis, cast=cast) + host).encode()})
    [patch] = find_patches(project, Request(frozenset({path}), **options))
    return project.edited(patch.candidates[0].edits).source(path).text


def test_an_assert_in_one_branch_does_not_hide_the_others(tmp_path):
    host = """
def run(x, starts):
    rows, cols = x.shape
    if starts is not None:
        assert rows == 1
    fill[(rows,)](x, x.stride(0), WIDTH=cols)
"""
    assert "tl.int64" in patched(tmp_path, host)


def test_a_launcher_that_is_bound_to_its_grid_first(tmp_path):
    host = """
def run(x):
    rows, cols = x.shape
    launcher = fill[(1, rows)]
    launcher(x, x.stride(0), WIDTH=cols)
"""
    text = patched(tmp_path, host, axis=1, cast=".to(tl.int64)")
    assert "fill[(1, min(rows, 65535))]" in text and "WIDTH=cols, grid_y=rows)" in text


def test_no_gate_is_passed_to_a_kernel_that_is_not_in_sight(tmp_path):
    host = """
def run(x, other, own):
    rows, cols = x.shape
    picked = fill if own else other
    picked[(rows,)](x, x.stride(0), WIDTH=cols)
"""
    text = patched(tmp_path, host, form=Form.GATED)
    assert "tl.int64" in text and "INT64_OFFSETS" not in text


def test_callers_are_followed_into_other_folders_and_namesakes_are_not(tmp_path):
    files = {
        "lib/__init__.py": "",
        "lib/ops/__init__.py": "",
        "lib/ops/k.py": KERNEL.format(axis=0, cast="")
        + "def _run(x):\n    fill[(len(x),)](x, x.stride(0), x.shape[1])\n",
        "lib/layer.py": "from lib.ops.k import _run\nclass Layer:\n    def forward(self, x):\n        _run(x)\n",
        "lib/other.py": "def _run(x):\n    pass\ndef unrelated(x):\n    _run(x)\n",
    }
    project = Project({tmp_path / name: text.encode() for name, text in files.items()})
    [patch] = find_patches(project, Request(frozenset(project.files)))
    assert Callers(project).of(patch.kernels[0]) == ["Layer"]


def test_callers_end_at_what_a_package_exports_or_an_autograd_function_s_wrapper(tmp_path):
    host = """
def launch(x):
    fill[(len(x),)](x, x.stride(0), x.shape[1])
def clear(x):
    launch(x)
def model(x):
    clear(x), zero(x)
class Zero(torch.autograd.Function):
    def forward(ctx, x):
        launch(x)
def zero(x):
    return Zero.apply(x)
def test_zero():
    Zero.apply(None)
"""
    files = {"lib/__init__.py": "from .k import clear, model", "lib/k.py": KERNEL.format(axis=0, cast="") + host}
    project = Project({tmp_path / name: text.encode() for name, text in files.items()})
    [patch] = find_patches(project, Request(frozenset(project.files)))
    assert Callers(project).of(patch.kernels[0]) == ["clear", "zero"]


def test_an_optional_output_s_stride_counts(tmp_path):
    host = """
def run(x, weight=None):
    rows, cols = x.shape
    y = x if weight is not None else None
    fill[(rows,)](y, y.stride(0) if y is not None else 0, WIDTH=cols)
"""
    assert "tl.int64" in patched(tmp_path, host)
