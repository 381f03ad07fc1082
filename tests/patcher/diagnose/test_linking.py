import pytest

from patcher.diagnose.linking import findings_for
from patcher.diagnose.messages import Fault, Kind
from patcher.survey import survey

TRITON = """\
import triton
import triton.language as tl


@triton.jit
def copy_rows(x, y, x_row_stride, y_row_stride, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    values = tl.load(x + row * x_row_stride + tl.arange(0, BLOCK))
    tl.store(y + row * y_row_stride + tl.arange(0, BLOCK), values)
"""
CUDA = """\
namespace ops {
template <typename T> __global__ void fill(T* x, int hidden_size) {
  x[blockIdx.x * hidden_size + threadIdx.x] = 0;
}
}
void run(float* x, int num_tokens, int hidden_size) { ops::fill<float><<<num_tokens, 256>>>(x, hidden_size); }
"""


@pytest.fixture(scope="module")
def leads(tmp_path_factory):
    root = tmp_path_factory.mktemp("repository")
    mended = TRITON.replace("program_id(0)", "program_id(0).to(tl.int64)")
    for name, text in {"a/ops.py": TRITON, "b/ops.py": TRITON, "c/ops.py": mended, "c/fill.cu": CUDA}.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(text)
    found = survey([root], None, possible=True, fixes=False)

    def link(kernel, file=None, line=None, kind=Kind.ILLEGAL_ADDRESS):
        fault = Fault(kind, "", 1, kernel=kernel, file=file, line=line)
        return [f"{f.path.relative_to(root).as_posix()}:{f.line}" for f in findings_for(fault, found)]

    return link


@pytest.mark.parametrize("name", ["fill", "_ZN3ops4fillIfEEvPT_i", "void ops::fill<float>(float*, int)"])
def test_any_spelling_of_a_cuda_kernel(leads, name):
    assert leads(name) == ["c/fill.cu:3"]


@pytest.mark.parametrize("name", ["copy_rows", "copy_rows_0d1d2de3de"])
def test_a_name_alone_links_every_kernel_of_that_name(leads, name):
    assert leads(name) == ["a/ops.py:8", "a/ops.py:9", "b/ops.py:8", "b/ops.py:9"]


def test_file_and_line_narrow_it(leads):
    assert leads("copy_rows", "/ci/site-packages/b/ops.py", 9) == ["b/ops.py:9"]
    assert leads("copy_rows", "C:\\ci\\a\\ops.py", 11) == ["a/ops.py:9", "a/ops.py:8"]
    assert leads(None, "/ci/fill.cu", 3) == ["c/fill.cu:3"]
    assert leads("fill", "/ci/helpers.cuh", 40) == ["c/fill.cu:3"]


def test_left_unlinked(leads):
    assert leads("copy_rows", "/ci/c/ops.py", 9) == []
    assert leads("copy") == leads("fill_2") == leads(None) == []
    assert leads("fill", kind=Kind.LAUNCH) == leads("fill", kind=Kind.HARDWARE) == []
