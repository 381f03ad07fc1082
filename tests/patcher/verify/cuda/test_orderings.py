import shutil
import subprocess

import pytest

from patcher.verify.cuda.orderings import read_protocol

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
ACQUIRE_ONCE = 'asm volatile("ld.acquire.gpu.b32 %0, [%1];" : "=r"(n) : "l"(flag) : "memory");'
# The access is on the line between the bars.
SIGNALS = [
    ("STORE | arrive(flag); |", "release"),
    ("STORE __threadfence(); | arrive(flag); |", None),
    ("fill(data); fence(); | *(volatile int*)flag = 1; |", None),
    ("fence(); fill(data); | arrive(flag); |", "release"),
    ("STORE if (n) __threadfence(); | arrive(flag); |", "release"),
    ("if (n) { STORE __threadfence(); } | arrive(flag); |", None),
    ("__threadfence(); for (int i = 0; i < n; i++) { | arrive(flag); | STORE }", "release"),
    ("STORE __threadfence(); | for (int i = 0; i < n; i++) arrive(flag + i); |", None),
    ("PAUSE STORE __threadfence(); PAUSE | arrive(flag); | STORE PAUSE", None),
    ("STORE __threadfence_block(); | arrive(flag); |", "the scope of the GPU"),
    ('STORE | RED("release.gpu") |', None),
    ('STORE | RED("release.cta") |', "the scope of the GPU"),
    ('STORE __threadfence(); | RED("relaxed.sys") |', "the scope of the system"),
    ('STORE __threadfence_system(); | RED("relaxed.sys") |', None),
    ('STORE | RED("release.cluster") |', None),
    ("| arrive(flag); | STORE", None),
]
MISSING = "a barrier before it"
LANE = "if (threadIdx.x % 32 == 0)"
BARRIERS = [
    (f'STORE {FIRST} | RED("release.gpu") |', MISSING),
    (f'STORE __syncwarp(); {FIRST} | RED("release.gpu") |', MISSING),
    (f'__syncthreads(); STORE {FIRST} | RED("release.gpu") |', MISSING),
    (f'STORE asm volatile("bar.sync 1, 64;"); {FIRST} | arrive(flag); |', MISSING),
    (f"STORE if (n) __syncthreads(); {FIRST} | arrive(flag); |", MISSING),
    (f"STORE {FIRST} {{ data[99] = 2; if (n) | arrive(flag); | }}", MISSING),
    (f"for (int i = 0; i < n; i++) {{ STORE __syncwarp(); {FIRST} | arrive(flag); | }}", MISSING),
    (f"fill(data); {FIRST} | arrive(flag); |", MISSING),
    (f"STORE {LANE} | arrive(flag); |", MISSING),
    (f"STORE __syncwarp(); {LANE} | arrive(flag); |", None),
    (f"STORE __threadfence(); __syncthreads(); {FIRST} | arrive(flag); |", None),
    (f"STORE __syncthreads(); {FIRST} {{ data[99] = 2; __threadfence(); | arrive(flag); | }}", None),
    (f"{LANE} {{ STORE __threadfence(); | arrive(flag); | }}", None),
    ("STORE __threadfence(); if (n) | arrive(flag); |", None),
    ("for (int i = threadIdx.x; i < n; i += 256) data[i] = 1; __threadfence(); | arrive(flag); |", None),
]
WAITS = [
    (f"| {POLL} | LOAD", "acquire"),
    (f"| {POLL} | __threadfence(); LOAD", None),
    (f"{FIRST} {{ | {POLL} | fence(); }} __syncthreads(); LOAD", None),
    (f"| {POLL} | LOAD __threadfence();", "acquire"),
    ("| while (!atomicAdd_system(flag, 0)) {} | __threadfence(); LOAD", "the scope of the system"),
    (f"| {POLL} | {ACQUIRE_ONCE} LOAD", None),
    ("STORE | while (atomicCAS(flag, 0, 1)) {} | __threadfence(); LOAD", None),
    ("| n = *(volatile int*)flag; | data[n] = 1;", None),
    (f"| {POLL_IN_TABLE} | __threadfence(); LOAD", None),
    (f"| {POLL_IN_TABLE} LOAD | __threadfence();", "acquire"),
    (f"| {ACQUIRE} | LOAD", None),
    ("| if (atomicAdd(flag, 1) == n) | { __threadfence(); LOAD }", None),
    ("__threadfence(); | if (atomicAdd(flag, 1) == n) | { LOAD }", "acquire"),
]
SENT = "STORE __threadfence(); __syncthreads();"
MEET = f"{FIRST} {{ | arrive(flag); {POLL} | __threadfence(); }}"
READERS = [
    (f"{SENT} {MEET} LOAD", "a barrier after it"),
    (f"{SENT} {MEET} __syncwarp(); LOAD", "a barrier after it"),
    (f"{SENT} {MEET} if (n) __syncthreads(); LOAD", "a barrier after it"),
    (f"{SENT} {MEET} __syncthreads(); LOAD", None),
    (f'{SENT} {MEET} asm volatile("bar.sync 1, 64;" ::: "memory"); LOAD', None),
    (f"{SENT} {MEET} n = other[n + threadIdx.x]; __syncthreads(); data[n] += 1;", None),
    (f"{SENT} {MEET} other[threadIdx.x] = 1; {FIRST} other[n] = data[n];", None),
    (f"{SENT} int i = n + threadIdx.x; if (i > 0) {{ | arrive(flag); {POLL} | fence(); }} if (i) LOAD", None),
]
TICKET = f"__shared__ bool last; {SENT} {FIRST} | last = atomicAdd(flag, 1) == n; |"
TICKETS = [
    (f"{TICKET} if (last) {{ __threadfence(); LOAD }}", "a barrier after it"),
    (f"{TICKET} __syncthreads(); if (last) {{ LOAD }}", "acquire"),
    (f"{TICKET} __syncthreads(); if (last) {{ __threadfence(); LOAD }} other[threadIdx.x] += 1;", None),
]
CASES = [*SIGNALS, *BARRIERS, *WAITS, *READERS, *TICKETS]
PLAIN = "| STORE |"


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    """The PTX of all the cases, and the line of one."""
    bodies = list(dict.fromkeys([PLAIN, *(case[0] for case in CASES)]))
    kernels = (
        f"__global__ void k{i}(int* data, int* flag, int* other, int n) {{ {body} }}\n" for i, body in enumerate(bodies)
    )
    path = tmp_path_factory.mktemp("orderings") / "kernels.cu"
    path.write_text(HEADER + "".join(kernels).replace("|", "\n"))
    command = ["nvcc", "-arch=sm_80", "-lineinfo", "-ptx", "-o", "-", path]
    ptx = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return lambda body: (ptx, [(path, HEADER.count("\n") + 3 * bodies.index(body) + 2)])


def lacks(ptx, lines):
    reading = read_protocol(ptx, lines)
    assert reading.lines == set(lines)
    return [gap.lack for gap in reading.gaps]


@pytest.mark.parametrize(("body", "lack"), [*SIGNALS, *WAITS, *READERS, *TICKETS])
def test_what_an_access_lacks(place, body, lack):
    assert lacks(*place(body)) == ([lack] if lack else [])


@pytest.mark.parametrize(("body", "lack"), BARRIERS)
def test_barriers_before_a_signal(place, body, lack):
    assert (MISSING in lacks(*place(body))) == bool(lack)


def test_a_warp_s_barrier_is_enough_in_a_block_of_one_warp(place):
    assert read_protocol(*place(f'STORE __syncwarp(); {FIRST} | RED("release.gpu") |'), one_warp=True).gaps == []


def test_a_plain_store_is_no_access(place):
    assert not read_protocol(*place(PLAIN)).lines
