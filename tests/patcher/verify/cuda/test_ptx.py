import shutil
import subprocess

import pytest

from patcher.verify.cuda.ptx import alone, entries

pytestmark = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")

SOURCE = """\
struct Shape { int rows; float* data; };
enum Kind { PLAIN, PACKED };
template <class A, class B> struct Pair {};
template <bool> struct Only { using type = void; };
__device__ __noinline__ float called(const float* x) { return x[blockIdx.y]; }
__device__ __forceinline__ float inner(const float* x, int i) { return x[i]; }
__device__ __forceinline__ float outer(const float* x, int i) { return inner(x, i) * 3; }
namespace ops { namespace {
template <int N, Kind K, class T> __global__ typename Only<(N > 2)>::type __launch_bounds__(256)
gather(const float* x, float* y, Shape shape, short pick, float scale) {
  extern __shared__ float dynamic[];
  __shared__ float fixed[32];
  float local[16];
  for (int i = 0; i < shape.rows; i++) local[i] = x[i];
  dynamic[threadIdx.x] = fixed[threadIdx.x] = outer(x, threadIdx.x);
  __syncthreads();
  y[0] = called(x) + dynamic[1] + fixed[2] + local[pick] * scale * N;
}
} }
void launch() { ops::gather<3, PACKED, Pair<int, float>><<<1, 1>>>(0, 0, {}, 0, 0); }
extern "C" __global__ void plain(int* y) { asm volatile("{\\n.reg .b32 t;\\n}\\n"); y[0] = 1; }
"""


def compiled(folder, source, name="kernels.cu"):
    (folder / name).write_text(source)
    command = ["nvcc", "-std=c++17", "-arch=sm_80", "-lineinfo", "-ptx", "-o", "-", folder / name]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def named(ptx, name):
    return next(entry for entry in entries(ptx) if entry.name == name)


@pytest.fixture(scope="module")
def ptx(tmp_path_factory):
    return compiled(tmp_path_factory.mktemp("ptx"), SOURCE)


def test_a_template_is_described(ptx):
    entry = named(ptx, "gather")
    assert entry.qualified == "ops::(anonymous namespace)::gather"
    assert entry.template_arguments == ("3", "(Kind)1", "Pair<int, float>")
    assert entry.parameter_types == ("float const*", "float*", "Shape", "short", "float")
    assert entry.parameter_sizes == (8, 8, 16, 2, 4)
    assert entry.parameter_kinds == ("u64", "u64", "b8", "u16", "f32")
    assert (entry.max_threads, entry.dynamic_shared) == (256, True)


def test_a_c_kernel_has_sizes_but_no_types(ptx):
    entry = named(ptx, "plain")
    assert (entry.parameter_types, entry.parameter_sizes) == ((), (8,))
    assert (entry.max_threads, entry.dynamic_shared) == (None, False)


def test_lines_include_called_and_inlined_functions(ptx):
    assert {5, 6, 7, 15, 17} <= {number for path, number in named(ptx, "gather").lines if path.name == "kernels.cu"}
    assert {number for _, number in named(ptx, "plain").lines} == {21}


def test_code_is_equal_across_builds_until_an_instruction_changes(ptx, tmp_path):
    before = "\n__global__ void first(int* y, int n) { int a[9]; while (n--) a[n] = y[n]; *y = a[*y]; }\n"
    other = compiled(tmp_path, before + SOURCE.replace("y[0] = 1", "y[0] = 2"), "renamed_kernels.cu")
    assert named(other, "gather").code == named(ptx, "gather").code
    assert named(other, "plain").code != named(ptx, "plain").code


@pytest.mark.parametrize("name", ["gather", "plain"])
def test_an_entry_assembles_alone(ptx, tmp_path, name):
    text = alone(ptx, named(ptx, name).symbol)
    assert [entry.code for entry in entries(text)] == [named(ptx, name).code]
    (tmp_path / "alone.ptx").write_text(text)
    subprocess.run(["ptxas", "-arch=sm_80", "alone.ptx"], cwd=tmp_path, check=True)


def test_a_symbol_too_long_to_demangle_keeps_its_name():
    symbol = "_ZN3ops4wideIJ" + "i" * 2000 + "EEEvv"
    assert entries(f"\n.entry {symbol}()\n{{\nret;\n}}\n")[0].qualified == "ops::wide"
