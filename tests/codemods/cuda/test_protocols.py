"""release-atomics on the shapes of all-reduce, barrier and top-k kernels."""

from tests.codemods.cuda.snippets import ATOMICS, findings, flag_kernel, texts
from tests.codemods.cuda.test_atomics import (
    BLOCK,
    FENCE,
    FIRST,
    REF,
    SIGNAL,
    STORE,
    SYSTEM,
    VOLATILE,
    WAIT,
    each,
    for_others,
    kernel,
)

RELAXED, RELEASE, ACQUIRE = (f"cuda::memory_order_{order}" for order in ("relaxed", "release", "acquire"))
ARRIVE, HOLD = "__cluster_barrier_arrive();", "__cluster_barrier_wait();"
POST = 'asm volatile("st.release.gpu.global.b32 [%0], %1;" :: "l"(p), "r"(v) : "memory");'


def named_barrier(count):
    sync, arrive = (f'asm volatile("barrier.cta.{half} 1, %0;" :: "r"({count}));' for half in ("sync", "arrive"))
    return for_others(f"{STORE}\nif (threadIdx.x < 32) {sync}\nelse {arrive}")


def in_role(barrier):
    role = f"{STORE}\n{barrier}\nif ({FIRST}) {{ {FENCE} atomicAdd(flag, 1); }}"
    return kernel(f"if (threadIdx.x < 96) {{\n{role}\n}}\n{WAIT}\n{FENCE}\nout[0] = data[1];")


def cleared_by(statement):
    """A barrier of the grid, whose count one thread clears for the next launch."""
    body = (
        f"{STORE}\n{BLOCK}\nif ({FIRST}) {{\n  {FENCE}\n  atomicAdd(flag, 1);\n}}\n"
        f"while (*(volatile int*)flag < gridDim.x) {{}}\n{FENCE}\nout[0] = data[1];\n"
        f"data[threadIdx.x] = 0;\nif ({FIRST}) put(flag, 0);"
    )
    return f"__device__ void put(int* p, int v) {{ {statement} }}\n" + kernel(body)


def across_gpus(release, acquire):
    """Each GPU's allocation holds its flags and then its data. Only the second meeting passes any."""
    return f"""
struct Flags {{ int enter[8], leave[8], turns[8]; }};
struct Table {{ Flags* of[8]; }};
template <bool last = false>
__device__ void meet(const Table& all, Flags* own, int rank) {{
  __syncthreads();
  if (threadIdx.x < 8) {{
    const int turn = own->turns[threadIdx.x] += 1;
    if constexpr (!last) {{
      {release}
      *(volatile int*)&all.of[threadIdx.x]->leave[rank] = turn;
      while (*(volatile int*)&own->leave[threadIdx.x] != turn) {{}}
      {acquire}
    }} else {{
      *(volatile int*)&all.of[threadIdx.x]->leave[rank] = turn;
      while (*(volatile int*)&own->leave[threadIdx.x] != turn) {{}}
    }}
  }}
  __syncthreads();
}}
__global__ void kernel(Table all, Flags* own, int* out, int rank) {{
  if (threadIdx.x < 8) {{
    *(volatile int*)&all.of[threadIdx.x]->enter[rank] = 1;
    while (*(volatile int*)&own->enter[threadIdx.x] != 1) {{}}
  }}
  __syncthreads();
  ((int*)(all.of[rank] + 1))[threadIdx.x] = out[threadIdx.x];
  meet(all, own, rank);
  out[threadIdx.x] = ((int*)(all.of[rank ^ 1] + 1))[threadIdx.x];
  meet<true>(all, own, rank);
}}
"""


def looks_first(order, after=""):
    wait = f"int seen = {REF}.load({RELAXED});\nwhile (!seen) {{\n  seen = {REF}.load({order});\n}}{after}"
    return flag_kernel(f"{FENCE}\n{SIGNAL}", wait)


def epoch(then):
    """The first thread moves an epoch on, once every block has read it."""
    arrive = f"const int now = data[0];\nout[blockIdx.x] = now;\n{BLOCK}\nif ({FIRST}) atomicAdd(flag, 1);\n"
    wait = "while (*(volatile int*)flag != gridDim.x) {}"
    return kernel(f"{arrive}if (blockIdx.x == 0 && {FIRST}) {{\n  {wait}\n  {then}\n  *flag = 0;\n}}")


def until_zero(release="", acquire=""):
    return flag_kernel(f"{release}*flag = 0;", f"while (*flag != 0) {{}}{acquire}", flag=VOLATILE)


def by_object(flag, parameter, store, load, above=""):
    return flag_kernel(f"{flag}store(1{store});", f"while ({flag}load({load}) == 0) {{}}", above, parameter)


def in_trips(top="", release="", bottom=""):
    """The first block signals each trip's data at the top of the next."""
    trip = f"{top}if ({FIRST}) {{\n      {release}atomicExch(flag, i);\n    }}\n    {STORE}\n{bottom}"
    producer = f"  for (int i = 0; i < 4; ++i) {{\n    {trip}  }}\n"
    return kernel(f"if (blockIdx.x == 0) {{\n{producer}}} else {{\n  {WAIT}\n  {FENCE}\n  out[0] = data[1];\n}}")


def allocated_by(allocator, fence=""):
    body = (
        f"if (blockIdx.x == 0) {{\n  data[0] = 1;\n{fence}  {SIGNAL}\n  return;\n}}\n{WAIT}\n{FENCE}\nout[0] = data[0];"
    )
    launch = f"int* ready;\n  {allocator};\n  kernel<<<2, 1>>>(out, data, ready);"
    return kernel(body) + f"void run(int* out, int* data, int* host) {{\n  {launch}\n}}\n"


ATOMIC = "cuda::atomic<int, cuda::thread_scope_device>"
OBJECTS = {
    "a pointer": ("flag->", f"{ATOMIC}* flag", ""),
    "an element": ("flag[1].", f"{ATOMIC}* flag", ""),
    "a field": ("flag->ready.", "State* flag", f"struct State {{ int size; {ATOMIC} ready; }};"),
    "an alias": ("flag->", "Flag* flag", f"using Flag = {ATOMIC};"),
    "a global": ("ready.", "int* flag", f"__device__ {ATOMIC} ready;"),
}
ALLOCATORS = {
    "device": ("cudaMalloc(&ready, 4)", FENCE),
    "device, through a cast": ("cudaMalloc((void**)&ready, 4)", FENCE),
    "managed": ("cudaMallocManaged(&ready, 4)", SYSTEM),
    "pinned": ("cudaHostAlloc((void**)&ready, 4, cudaHostAllocMapped)", SYSTEM),
    "mapped": ("cudaHostGetDevicePointer(&ready, host, 0)", SYSTEM),
}
TWO_FLAGS = f"""
struct Flags {{ volatile int full, empty; }};
__global__ void kernel(Flags* own, Flags* next, int* data, int* out) {{
  data[0] = 1;
  {FENCE}
  next->full = 1;
  own->empty = 1;
  while (!own->full) {{}}
  while (!own->empty) {{}}
  {FENCE}
  out[0] = data[1];
}}
"""
LEFT_ALONE = {
    "a named barrier for the warps of one role": in_role('asm volatile("bar.sync 3, 96;");'),
    "two flags after one fence": TWO_FLAGS,
    "a trip that ends in a fence and a barrier": in_trips(bottom=f"    {FENCE}\n    {BLOCK}\n"),
    "a write that leaves the loop": in_trips(bottom="    break;\n"),
    "a named barrier for the whole block": named_barrier("blockDim.x"),
    "a named barrier rounded up to warps": named_barrier("(blockDim.x + 31) / 32 * 32"),
    "a cluster's barrier in two halves": for_others(f"{STORE}\n{ARRIVE}\n{HOLD}"),
    "a reset in assembly": cleared_by(POST),
    "a reset by exchange": cleared_by("atomicExch(p, v);"),
    "a reset by an atomic store": cleared_by(
        f"cuda::atomic_ref<int, cuda::thread_scope_device>(*p).store(v, {RELAXED});"
    ),
    "meetings of GPUs that pass no data": across_gpus(SYSTEM, SYSTEM),
    "stores that are waited for on gfx12": flag_kernel(
        f'asm volatile("s_wait_storecnt 0x0" ::: "memory");\n{SIGNAL}', f"{WAIT}\n{FENCE}"
    ),
}
REPORTED = {
    "an arrival by the warps of one role": in_role('asm volatile("bar.arrive 3, 96;");'),
    "a named barrier for half the block": named_barrier("blockDim.x / 2"),
    "a write between the halves of a cluster's barrier": for_others(f"{ARRIVE}\n{STORE}\n{HOLD}"),
    "a cluster's barrier that is not waited for": for_others(f"{STORE}\n{ARRIVE}"),
    "a waiter that overwrites what the others have read": epoch("data[0] = now + 1;"),
    "a waiter that reads": epoch("data[0] = out[1];"),
    "a waiter that overwrites the others' writes": epoch("out[1] = 0;"),
    "a wait for stores as an acquire": flag_kernel(
        f"{FENCE}\n{SIGNAL}", f'{WAIT}\nasm volatile("s_wait_storecnt 0x0" ::: "memory");'
    ),
}
CHANGED = {
    "the last trip's write": (in_trips(), in_trips(f"{BLOCK}\n    ", f"{FENCE}\n      ")),
    "a peer's flag with no release": (across_gpus("", SYSTEM), across_gpus(f"\n      {SYSTEM}", SYSTEM)),
    "a relaxed look before a relaxed loop": (looks_first(RELAXED), looks_first(RELAXED, f"\n{FENCE}")),
    "a relaxed look before an acquiring loop": (looks_first(ACQUIRE), looks_first(ACQUIRE, f"\n{FENCE}")),
    "a zero that is waited for": (until_zero(), until_zero(f"{FENCE}\n", f"\n{FENCE}")),
}


@each(LEFT_ALONE)
def test_is_left_alone(case):
    assert findings(case, ATOMICS, possible=True) == []


@each(REPORTED)
def test_is_reported(case):
    assert findings(case, ATOMICS)


@each(CHANGED)
def test_is_ordered(case):
    before, after = case
    assert texts(before, ATOMICS) == [after]


def many_rounds(flush):
    helpers = f"__device__ void flush(int* out) {{ {flush} }}\n__device__ void publish(int* out) {{ flush(out); }}\n"
    rounds = f"data[0] = 1;\npublish(out);\n{SIGNAL}\n" * 12
    return flag_kernel(rounds, f"{WAIT}\n{FENCE}", helpers)


def test_a_helper_s_fence_counts_at_more_calls_than_are_read():
    assert findings(many_rounds(FENCE), ATOMICS) == []
    assert len(findings(many_rounds(f"if (out[0]) {FENCE}"), ATOMICS)) == 12


@each(OBJECTS)
def test_an_atomic_object_is_strengthened(case):
    flag, parameter, above = case
    ordered = by_object(flag, parameter, f", {RELEASE}", ACQUIRE, above)
    assert texts(by_object(flag, parameter, f", {RELAXED}", RELAXED, above), ATOMICS) == [ordered]
    assert findings(by_object(flag, parameter, "", "", above), ATOMICS) == []


def test_an_atomic_object_counts_and_waits():
    def counted(add, wait):
        return flag_kernel(f"flag->fetch_add(1, {add});", f"flag->wait(0, {wait});", flag=f"{ATOMIC}* flag")

    assert texts(counted(RELAXED, RELAXED), ATOMICS) == [counted(RELEASE, ACQUIRE)]


def test_an_atomic_object_of_block_scope_has_no_automatic_fix():
    text = by_object("flag->", "cuda::atomic<int, cuda::thread_scope_block>* flag", "", "")
    assert {finding.no_fix for finding in findings(text, ATOMICS)} == {
        "its scope has to be widened where it is declared"
    }


@each(ALLOCATORS)
def test_a_flag_in_host_memory_is_fenced_for_the_system(case):
    allocator, fence = case
    assert texts(allocated_by(allocator), ATOMICS) == [allocated_by(allocator, f"  {fence}\n")]
