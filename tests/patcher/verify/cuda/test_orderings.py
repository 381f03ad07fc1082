import shutil
import subprocess

import pytest

from patcher.verify.cuda.orderings import check_barrier, check_signal, check_wait, has_access

pytestmark = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")

HEADER = """\
__device__ void arrive(int* flag) { atomicAdd(flag, 1); }
__device__ __noinline__ void fence() { __threadfence(); }
__device__ __noinline__ void fill(int* data) { data[threadIdx.x] = 1; }
#define STORE data[threadIdx.x] = 1;
#define LOAD data[threadIdx.x] += 1;
#define RED(how) asm volatile("red." how ".global.add.u32 [%0], 1;" :: "l"(flag) : "memory");
#define PAUSE asm volatile("{ .reg .pred p; AGAIN: setp.eq.u32 p, %0, 9; @p bra AGAIN; }" :: "r"(n) : "memory");
"""
FIRST = "if (threadIdx.x == 0)"
POLL = "while (*(volatile int*)flag < n) {}"
POLL_IN_TABLE = 'while (*((volatile int**)flag)[n] < n) asm volatile("" ::: "memory");'
ACQUIRE = 'for (int v = 0; v < n;) asm volatile("ld.acquire.gpu.b32 %0, [%1];" : "=r"(v) : "l"(flag) : "memory");'
# The access is on the line between the bars.
SIGNALS = [
    ("STORE | arrive(flag); |", {}, "release"),
    ("STORE __threadfence(); | arrive(flag); |", {}, None),
    ("fill(data); fence(); | *(volatile int*)flag = 1; |", {}, None),
    ("fence(); fill(data); | arrive(flag); |", {}, "release"),
    ("STORE if (n) __threadfence(); | arrive(flag); |", {}, "release"),
    ("if (n) { STORE __threadfence(); } | arrive(flag); |", {}, None),
    ("__threadfence(); for (int i = 0; i < n; i++) { | arrive(flag); | STORE }", {}, "release"),
    ("STORE __threadfence(); | for (int i = 0; i < n; i++) arrive(flag + i); |", {}, None),
    ("PAUSE STORE __threadfence(); PAUSE | arrive(flag); | STORE PAUSE", {}, None),
    ("STORE __threadfence_block(); | arrive(flag); |", {}, "the scope of the GPU"),
    ('STORE | RED("release.gpu") |', {}, None),
    ('STORE | RED("release.cta") |', {}, "the scope of the GPU"),
    ('STORE | RED("release.gpu") |', {"system": True}, "the scope of the system"),
    ("STORE __threadfence_system(); | *(volatile int*)flag = 1; |", {"system": True}, None),
]
MISSING = "a barrier before it"
LANE = "if (threadIdx.x % 32 == 0)"
BARRIERS = [
    (f'STORE {FIRST} | RED("release.gpu") |', False, MISSING),
    (f'STORE __syncwarp(); {FIRST} | RED("release.gpu") |', False, MISSING),
    (f'__syncthreads(); STORE {FIRST} | RED("release.gpu") |', False, MISSING),
    (f'STORE asm volatile("bar.sync 1, 64;"); {FIRST} | arrive(flag); |', False, MISSING),
    (f"STORE if (n) __syncthreads(); {FIRST} | arrive(flag); |", False, MISSING),
    (f"STORE {FIRST} {{ data[99] = 2; if (n) | arrive(flag); | }}", False, MISSING),
    (f"for (int i = 0; i < n; i++) {{ STORE __syncwarp(); {FIRST} | arrive(flag); | }}", False, MISSING),
    (f"fill(data); {FIRST} | arrive(flag); |", False, MISSING),
    (f"STORE {LANE} | arrive(flag); |", True, MISSING),
    (f"STORE __syncwarp(); {LANE} | arrive(flag); |", True, None),
    (f"STORE __threadfence(); __syncthreads(); {FIRST} | arrive(flag); |", False, None),
    (f"STORE __syncthreads(); {FIRST} {{ data[99] = 2; __threadfence(); | arrive(flag); | }}", False, None),
    (f"{LANE} {{ STORE __threadfence(); | arrive(flag); | }}", False, None),
    ("STORE __threadfence(); if (n) | arrive(flag); |", False, None),
    ("for (int i = threadIdx.x; i < n; i += 256) data[i] = 1; __threadfence(); | arrive(flag); |", False, None),
]
WAITS = [
    (f"| {POLL} | LOAD", False, "acquire"),
    (f"| {POLL} | __threadfence(); LOAD", False, None),
    (f"{FIRST} {{ | {POLL} | fence(); }} __syncthreads(); LOAD", False, None),
    (f"| {POLL} | LOAD __threadfence();", False, "acquire"),
    (f"| {POLL} | __threadfence(); LOAD", True, "the scope of the system"),
    (f"| {POLL_IN_TABLE} | __threadfence(); LOAD", False, None),
    (f"| {POLL_IN_TABLE} LOAD | __threadfence();", False, "acquire"),
    (f"| {ACQUIRE} | LOAD", False, None),
    ("| if (atomicAdd(flag, 1) == n) | { __threadfence(); LOAD }", False, None),
    ("__threadfence(); | if (atomicAdd(flag, 1) == n) | { LOAD }", False, "acquire"),
]
PLAIN = "| STORE |"


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    """The PTX of all the cases, and the line of one."""
    bodies = list(dict.fromkeys([PLAIN, *(case[0] for case in (*SIGNALS, *BARRIERS, *WAITS))]))
    kernels = (f"__global__ void k{i}(int* data, int* flag, int n) {{ {body} }}\n" for i, body in enumerate(bodies))
    path = tmp_path_factory.mktemp("orderings") / "kernels.cu"
    path.write_text(HEADER + "".join(kernels).replace("|", "\n"))
    command = ["nvcc", "-arch=sm_80", "-lineinfo", "-ptx", "-o", "-", path]
    ptx = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return lambda body: (ptx, (path, HEADER.count("\n") + 3 * bodies.index(body) + 2))


@pytest.mark.parametrize(("body", "needs", "lack"), SIGNALS)
def test_signals(place, body, needs, lack):
    assert has_access(*place(body))
    assert check_signal(*place(body), **{"system": False} | needs) == lack


@pytest.mark.parametrize(("body", "in_warp", "lack"), BARRIERS)
def test_barriers(place, body, in_warp, lack):
    assert has_access(*place(body))
    assert check_barrier(*place(body), in_warp) == lack


@pytest.mark.parametrize(("body", "system", "lack"), WAITS)
def test_waits(place, body, system, lack):
    assert has_access(*place(body))
    assert check_wait(*place(body), system) == lack


def test_a_plain_store_is_no_access(place):
    assert not has_access(*place(PLAIN))
