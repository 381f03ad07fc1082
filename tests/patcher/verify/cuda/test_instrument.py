import re
import shutil
import subprocess

import pytest

from patcher.verify.cuda import instrument
from patcher.verify.cuda.jobs import PERIOD
from patcher.verify.cuda.ptx import alone, entries

pytestmark = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")

SOURCE = r"""#include <mma.h>
#include <cstdio>
using namespace nvcuda::wmma;
__device__ int total;
__device__ __noinline__ float called(const float* x) { return x[blockIdx.y * gridDim.z]; }
extern "C" __global__ void plain(const float* x, float* y) {
  __shared__ float kept[32];
  kept[threadIdx.x] = x[-1];
  __syncthreads();
  if (kept[1] > 9) printf("large");
  atomicAdd(y, called(x) + total);
}
extern "C" __global__ void assembly(int* y, int n) {
  asm volatile("{ .reg .pred p; .reg .b64 t; setp.eq.b32 p, %1, 0; add.s64 t, %0, 8; // }\n"
               "@!p st.global.u32 [ t + 4 ], %1; @p red.add.u32 [%0], 1;\n}" :: "l"(y), "r"(n));
  asm volatile("prefetch.global.L2 [%0];" :: "l"(y));
}
extern "C" __global__ void copies(int* x, int* y, unsigned shared) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: "r"(shared), "l"(x));
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 64;" :: "l"(y), "r"(shared));
}
extern "C" __global__ void tiles(const float* x, float* y, int stride) {
  fragment<accumulator, 16, 16, 16, float> tile;
  load_matrix_sync(tile, x, stride, mem_row_major);
  store_matrix_sync(y, tile, 16, mem_row_major);
}
extern "C" __global__ void narrow(int* y) { y[blockIdx.y] = (unsigned short)blockIdx.y / 7; }
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("instrument") / "kernels.cu"
    path.write_text(SOURCE)
    return path


@pytest.fixture(scope="module")
def modules(source):
    command = ["nvcc", "-arch=sm_90", "-lineinfo", "-ptx", "-o", "-", source]
    ptx = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {entry.name: alone(ptx, entry.symbol) for entry in entries(ptx)}


@pytest.mark.parametrize(("name", "accesses"), [("plain", 3), ("assembly", 3), ("copies", 2), ("tiles", 2)])
def test_each_global_access_is_folded_and_the_result_assembles(modules, source, tmp_path, name, accesses):
    folded = instrument.fold(modules[name], [(source, number) for number in range(30)])
    assert folded.count("[%kp_address]") == accesses
    for text in (folded, instrument.window(modules[name])):
        (tmp_path / "kernel.ptx").write_text(text)
        subprocess.run(["ptxas", "-arch=sm_90", "kernel.ptx"], cwd=tmp_path, check=True)


def test_a_copy_has_only_its_global_address_folded(modules):
    copies = re.findall(r"cp\.async\S* (\[.*?\]), (\[.*?\])", instrument.fold(modules["copies"]))
    assert [copy.index("[%kp_address]") for copy in copies] == [1, 0]


def test_a_window_reaches_called_functions_and_leaves_memory_alone(modules):
    text = instrument.window(modules["plain"])
    assert (text.count("%ctaid.y"), text.count("%nctaid"), text.count("[%kp_address]")) == (1, 0, 0)


def test_only_lines_with_code_are_flagged(modules, source):
    text = instrument.fold(modules["plain"], [(source, 4), (source, 5), (source, 14)])
    assert set(re.findall(r"st\.global\.u32 \[%kp_d0\+(\d+)\]", text)) == {"4"}


def test_a_block_index_in_16_bits_is_noticed(modules):
    assert [name for name, ptx in modules.items() if instrument.narrows_block_index(ptx)] == ["narrow"]


def test_a_pointer_starts_a_period_and_a_chunk():
    within = instrument.pointer(3) % 2**52
    assert (within % PERIOD, instrument.offset_of(within // instrument.CHUNK)) == (0, 0)
