"""release-atomics: what is left alone, what changes, and what has no automatic fix."""

from codemods.findings import Confidence
from tests.codemods.cuda.snippets import ATOMICS, block, candidates, each, findings, flag_kernel, reasons, texts

SIGNAL, WAIT, FENCE = "atomicExch(flag, 1);", "while (atomicAdd(flag, 0) == 0) {}", "__threadfence();"
REF = "cuda::atomic_ref<int, cuda::thread_scope_device>(*flag)"
VOLATILE = "volatile int* flag"


def kernel(body, name="kernel"):
    return f"__global__ void {name}(int* out, int* data, int* flag) {{\n{block(body)}}}\n"


def ticket(before="", after=""):
    taken = f"data[blockIdx.x] = 1;\n{before}int ticket = atomicAdd(flag, 1);\n{after}"
    return kernel(taken + "if (ticket == gridDim.x - 1) out[0] = data[0] + data[1];")


def by_ref(store, load):
    return flag_kernel(f"{REF}.store(1{store});", f"while ({REF}.load({load}) == 0) {{}}")


def in_ptx(store, load):
    return flag_kernel(
        f'asm volatile("st.{store}.global.u32 [%0], 1;" :: "l"(flag) : "memory");',
        f'int seen;\ndo {{\n  asm volatile("ld.{load}.global.u32 %0, [%1];" : "=r"(seen) : "l"(flag) : "memory");\n'
        "} while (!seen);",
    )


LEFT_ALONE = {
    "fenced on both sides": flag_kernel(f"{FENCE}\n{SIGNAL}", f"{WAIT}\n{FENCE}"),
    "fenced in a helper": flag_kernel(
        f"flush();\n{SIGNAL}", f"{WAIT}\nflush();", f"__device__ void flush() {{ {FENCE} }}"
    ),
    "release and acquire": by_ref(", cuda::memory_order_release", "cuda::memory_order_acquire"),
    "the default order": by_ref("", ""),
    "ordered PTX": in_ptx("release.gpu", "acquire.gpu"),
    "a fenced ticket": ticket(f"{FENCE}\n", f"{FENCE}\n"),
    "a sum": kernel("out[blockIdx.x] = 1;\natomicAdd(flag, data[blockIdx.x]);"),
    "a work queue": kernel("for (int i = atomicAdd(flag, 1); i < 100; i = atomicAdd(flag, 1)) out[i] = data[i];"),
    "a maximum by compare-and-swap": kernel(
        "out[0] = 1;\nint old = *flag, seen;\n"
        "do { seen = old; old = atomicCAS(flag, seen, max(seen, data[0])); } while (old != seen);\nout[1] = data[1];"
    ),
    "a flag in shared memory": kernel(
        "__shared__ volatile int ready;\nif (threadIdx.x == 0) { data[0] = 1; ready = 1; }\n"
        "while (!ready) {}\nout[0] = data[0];"
    ),
    "a flag that is its own payload": kernel(
        "if (blockIdx.x == 0) atomicExch(flag, data[0]);\nint got;\n"
        "do { got = atomicAdd(flag, 0); } while (!got);\nout[blockIdx.x] = got;"
    ),
    "a packet that is polled as an integer": kernel(
        "float2 packet = {1, 2};\nauto* slot = (volatile long long*)flag;\ndata[0] = 1;\n"
        "slot[threadIdx.x] = *(long long*)&packet;\n"
        "do {\n  const long long bits = slot[blockIdx.x];\n  packet = *(const float2*)&bits;\n}\n"
        "while (packet.x == 0);\nout[0] = data[1];"
    ),
    "stores that are waited for by hand": ticket("__builtin_amdgcn_s_waitcnt(0);\n", f"{FENCE}\n"),
    "a count in the word beside the flag": kernel(
        "int* words = flag + blockIdx.y * 2;\ndata[0] = 1;\natomicAdd(words + 1, 1);\n"
        f"{FENCE}\natomicExch(words, 1);\nwhile (atomicAdd(words, 0) == 0) {{}}\n{FENCE}\nout[0] = data[1];"
    ),
    "a slot claimed elsewhere in the workspace": kernel(
        "int* own = flag + blockIdx.y;\ndata[0] = 1;\ndata[atomicAdd(flag + gridDim.y, 1)] = 2;\n"
        f"{FENCE}\natomicExch(own, 1);\nwhile (atomicAdd(own, 0) == 0) {{}}\n{FENCE}\nout[0] = data[1];"
    ),
    "a first look before the wait": kernel(
        f"data[0] = 1;\nint seen = atomicCAS(flag, 0, 0);\n{FENCE}\n{SIGNAL}\n"
        f"while (!seen) seen = atomicCAS(flag, 0, 0);\n{FENCE}\nout[0] = data[1];"
    ),
    "a count beside a row of flags": kernel(
        "int* flags = flag + 64;\ndata[0] = 1;\natomicAdd(flag + 1, 1);\n"
        f"{FENCE}\natomicExch(&flags[blockIdx.x], 1);\nwhile (!atomicAdd(&flags[blockIdx.x / 2], 0)) {{}}\n"
        f"{FENCE}\nout[0] = data[1];"
    ),
    "a ticket after another's count is cleared": ticket(f"{FENCE}\nflag[1] = 0;\n", f"{FENCE}\n"),
    "data sent as a volatile vector": kernel(
        'out[0] = 1;\nasm volatile("st.volatile.global.v2.b32 [%0], {%1, %1};" :: "l"(flag + blockIdx.x), "r"(1));\n'
        f"{FENCE}\n{SIGNAL}\n{WAIT}\n{FENCE}\nout[1] = data[0];"
    ),
    "flags of two scopes in one workspace": kernel(
        "data[0] = 1;\n"
        + "".join(
            f"cuda::atomic_ref<int, cuda::thread_scope_{scope}>(flag[{at}]).store(1);\n"
            f"while (!cuda::atomic_ref<int, cuda::thread_scope_{scope}>(flag[{at} ^ 1]).load()) {{}}\n"
            "out[0] = data[1];\n"
            for scope, at in (("device", "blockIdx.x"), ("system", "blockIdx.y"))
        )
    ),
    "a relaxed poll and then an acquire": flag_kernel(
        f"{REF}.store(1);", f"while ({REF}.load(cuda::memory_order_relaxed) == 0) {{}}\n{REF}.load();"
    ),
    "a counter beside flags that are released": kernel(
        "data[0] = 1;\natomicAdd(flag + out[1] + 32, 1);\n"
        "cuda::atomic_ref<int, cuda::thread_scope_device>(flag[out[2]]).store(1);\n"
        "while (!cuda::atomic_ref<int, cuda::thread_scope_device>((flag + 8)[out[3]]).load()) {}\nout[0] = data[1];"
    ),
    "an error flag that nothing waits for": kernel(f"out[0] = data[0];\nif (data[0] < 0) {SIGNAL}"),
}


@each(LEFT_ALONE)
def test_is_left_alone(case):
    assert findings(case, ATOMICS) == []


SYSTEM = "__threadfence_system();"
CHOSEN_SIGNAL = f"{REF}.store(1, SAFE ? cuda::memory_order_release : cuda::memory_order_relaxed);"
FOR_ALL = (
    "data[threadIdx.x] = 1;\n{}if (threadIdx.x == 0) {{\n  {}atomicAdd(flag, 1);\n  {}\n}}\n"
    "__syncthreads();\nout[0] = data[1];"
)


def two_rounds(before_signal="", after_wait=""):
    helpers = (
        "__device__ int peek(int* flag) { return *(volatile int*)flag; }\n"
        f"__device__ void post(int* flag) {{ {FENCE} atomicAdd(flag, 1); }}\n"
    )
    one = f"data[threadIdx.x] = 1;\n{before_signal}if (threadIdx.x == 0) {{\n  post(flag);\n"
    one += f"  while (peek(flag) < COUNT) {{}}\n{after_wait}}}\n__syncthreads();\nout[0] = data[1];\n"
    return helpers + kernel(one.replace("COUNT", "8") + one.replace("COUNT", "16"))


def with_fallback(after_load=""):
    load = 'asm volatile("ld.{}.global.u32 %0, [%1];" : "=r"(seen) : "l"(flag) : "memory");'
    arms = f"#if __CUDA_ARCH__ >= 700\n  {load.format('acquire.gpu')}\n#else\n  {load.format('volatile')}\n"
    helper = f"__device__ int peek(int* flag) {{\n  int seen;\n{arms}{after_load}#endif\n  return seen;\n}}"
    return flag_kernel(f"{FENCE}\n{SIGNAL}", "while (!peek(flag)) {}", helper)


CHANGED = {
    "only the #if arm that lacks it": (with_fallback(), with_fallback(f"  {FENCE}\n")),
    "each use of a helper": (two_rounds(), two_rounds("__syncthreads();\n", f"  {FENCE}\n")),
    "both halves": (flag_kernel(SIGNAL, WAIT), flag_kernel(f"{FENCE}\n{SIGNAL}", f"{WAIT}\n{FENCE}")),
    "only the wait": (flag_kernel(f"{FENCE}\n{SIGNAL}", WAIT), LEFT_ALONE["fenced on both sides"]),
    "only the signal": (flag_kernel(SIGNAL, f"{WAIT}\n{FENCE}"), LEFT_ALONE["fenced on both sides"]),
    "a fence before the data": (
        flag_kernel(f"{FENCE}\ndata[1] = 8;\n{SIGNAL}", f"{WAIT}\n{FENCE}"),
        flag_kernel(f"{FENCE}\ndata[1] = 8;\n{FENCE}\n{SIGNAL}", f"{WAIT}\n{FENCE}"),
    ),
    "a fence for the block only": (
        flag_kernel(f"__threadfence_block();\n{SIGNAL}", f"{WAIT}\n{FENCE}"),
        flag_kernel(f"__threadfence_block();\n{FENCE}\n{SIGNAL}", f"{WAIT}\n{FENCE}"),
    ),
    "a fence that is not always passed": (
        flag_kernel(f"if (out[0]) {FENCE}\n{SIGNAL}", f"{WAIT}\n{FENCE}"),
        flag_kernel(f"if (out[0]) {FENCE}\n{FENCE}\n{SIGNAL}", f"{WAIT}\n{FENCE}"),
    ),
    "a fence in one #if branch": (
        flag_kernel(f"#ifdef SAFE\n{FENCE}\n#endif\n{SIGNAL}", f"{WAIT}\n{FENCE}"),
        flag_kernel(f"#ifdef SAFE\n{FENCE}\n#endif\n{FENCE}\n{SIGNAL}", f"{WAIT}\n{FENCE}"),
    ),
    "a wait with no body": (
        flag_kernel("*flag = 1;", "while (!*flag);", flag=VOLATILE),
        flag_kernel(f"{FENCE}\n*flag = 1;", f"while (!*flag);\n{FENCE}", flag=VOLATILE),
    ),
    "a cast to volatile, and a break": (
        flag_kernel(SIGNAL, "for (;;) {\n  if (*(volatile int*)flag) break;\n}"),
        flag_kernel(f"{FENCE}\n{SIGNAL}", f"for (;;) {{\n  if (*(volatile int*)flag) break;\n}}\n{FENCE}"),
    ),
    "a signal alone under an if": (
        flag_kernel(f"if (out[0])\n  {SIGNAL}\nelse\n  out[1] = 0;", f"{WAIT}\n{FENCE}"),
        flag_kernel(f"if (out[0]) {{\n  {FENCE}\n  {SIGNAL}\n}}\nelse\n  out[1] = 0;", f"{WAIT}\n{FENCE}"),
    ),
    "system atomics": (
        flag_kernel("atomicExch_system(flag, 1);", f"{WAIT}\n{FENCE}"),
        flag_kernel(f"{SYSTEM}\natomicExch_system(flag, 1);", f"{WAIT}\n{SYSTEM}\n{FENCE}"),
    ),
    "a relaxed atomic_ref": (
        by_ref(", cuda::memory_order_relaxed", "cuda::memory_order_relaxed"),
        LEFT_ALONE["release and acquire"],
    ),
    "relaxed PTX": (in_ptx("relaxed.gpu", "relaxed.gpu"), LEFT_ALONE["ordered PTX"]),
    "an order that a macro gives to both halves": (
        "#define ORDER cuda::memory_order_relaxed\n" + by_ref(", ORDER", "ORDER"),
        "#define ORDER cuda::memory_order_relaxed\n"
        + flag_kernel(f"{FENCE}\n{REF}.store(1, ORDER);", f"while ({REF}.load(ORDER) == 0) {{}}\n{FENCE}"),
    ),
    "an order that is chosen": (
        flag_kernel(CHOSEN_SIGNAL, f"{WAIT}\n{FENCE}"),
        flag_kernel(f"{FENCE}\n{CHOSEN_SIGNAL}", f"{WAIT}\n{FENCE}"),
    ),
    "a fence for the system on the other side": (
        flag_kernel(f"{SYSTEM}\n{SIGNAL}", WAIT),
        flag_kernel(f"{SYSTEM}\n{SIGNAL}", f"{WAIT}\n{SYSTEM}"),
    ),
    "a value that is named like a scope": (
        flag_kernel("atomicExch(flag, scope_block);", f"{WAIT}\n{FENCE}"),
        flag_kernel(f"{FENCE}\natomicExch(flag, scope_block);", f"{WAIT}\n{FENCE}"),
    ),
    "a ticket": (ticket(), LEFT_ALONE["a fenced ticket"]),
    "one thread for its block": (
        kernel(FOR_ALL.format("", "", WAIT)),
        kernel(FOR_ALL.format("__syncthreads();\n", f"{FENCE}\n  ", f"{WAIT}\n  {FENCE}")),
    ),
    "two kernels": (
        kernel(f"data[0] = 1;\n{SIGNAL}", "produce") + kernel(f"{WAIT}\nout[0] = data[0];", "consume"),
        kernel(f"data[0] = 1;\n{FENCE}\n{SIGNAL}", "produce")
        + kernel(f"{WAIT}\n{FENCE}\nout[0] = data[0];", "consume"),
    ),
    "in macros": (
        flag_kernel(
            "POST(flag);", "AWAIT(flag);", "#define POST(f) atomicExch(f, 1)\n#define AWAIT(f) while (!atomicOr(f, 0))"
        ),
        flag_kernel(
            f"{FENCE}\nPOST(flag);",
            f"AWAIT(flag);\n{FENCE}",
            "#define POST(f) atomicExch(f, 1)\n#define AWAIT(f) while (!atomicOr(f, 0))",
        ),
    ),
}


@each(CHANGED)
def test_is_ordered(case):
    before, after = case
    assert texts(before, ATOMICS) == [after]


@each(CHANGED)
def test_a_second_run_finds_nothing(case):
    assert findings(texts(case[0], ATOMICS)[0], ATOMICS, possible=True) == []


FIRST, LANE = "threadIdx.x == 0", "threadIdx.x % 32 == 0"
STORE, BLOCK, WARP = "data[threadIdx.x] = 1;", "__syncthreads();", "__syncwarp();"
GROUP = "auto block = cg::this_thread_block();\n"
TILE = f"{GROUP}auto tile = cg::tiled_partition<32>(block);\n"


def for_others(before, test=FIRST, threads=(256,)):
    """Fenced on both sides, so that only a barrier can be lacking."""
    signal = f"if ({test}) {{\n  {FENCE}\n  atomicAdd(flag, 1);\n}}"
    launches = "".join(f"kernel<<<8, {count}>>>(p, p, p);" for count in threads)
    return kernel(f"{before}\n{signal}\n{WAIT}\n{FENCE}\nout[0] = data[1];") + f"void run(int* p) {{ {launches} }}\n"


COVERED = {
    "the block's barrier": for_others(f"{STORE}\n{BLOCK}"),
    "the block's group": for_others(f"{GROUP}{STORE}\nblock.sync();"),
    "the block's group as an argument": for_others(f"{GROUP}{STORE}\ncg::sync(block);"),
    "the block's barrier in PTX": for_others(f'{STORE}\nasm volatile("bar.sync 0;");'),
    "each warp for itself": for_others(f"{STORE}\n{WARP}", LANE),
    "each tile for itself": for_others(f"{TILE}{STORE}\ntile.sync();", "tile.thread_rank() == 0"),
    "writers in the first warp": for_others(f"if (threadIdx.x < 32) {STORE}\n{WARP}"),
    "a block of one warp": for_others(f"{STORE}\n{WARP}", threads=[32]),
    "the writer itself": for_others(f"const int t = threadIdx.x;\nif (!t) {STORE}"),
}
UNCOVERED = {
    "a warp's barrier": (f"{STORE}\n{WARP}", FIRST, BLOCK),
    "a shuffle": (f"{STORE}\nint v = __shfl_sync(~0u, 1, 0);", FIRST, BLOCK),
    "a tile's barrier": (f"{TILE}{STORE}\ntile.sync();", FIRST, BLOCK),
    "an unknown call": (f"{STORE}\nblock_barrier();", FIRST, BLOCK),
    "an unknown sync": (f"{STORE}\nteam.sync();", FIRST, BLOCK),
    "a barrier for some threads": (f'{STORE}\nasm volatile("bar.sync 1, 64;");', FIRST, BLOCK),
    "an arrival": (f'{STORE}\nasm volatile("bar.arrive 1, 256;");', FIRST, BLOCK),
    "a barrier that may be skipped": (f"{STORE}\nif (out[1]) {BLOCK}", FIRST, BLOCK),
    "a thread that is called a lane": (f"const int lane = threadIdx.x;\n{STORE}", "lane == 0", BLOCK),
    "one writer in each warp": (f"if ({LANE}) {STORE}\n{WARP}", FIRST, BLOCK),
    "writers in two warps": (f"if (threadIdx.x < 33) {STORE}\n{WARP}", FIRST, BLOCK),
    "a later write by the signaller": (f"{STORE}\nif ({FIRST}) data[999] = 1;", FIRST, BLOCK),
    "the first lane of the first warp": (f"{STORE}\n{WARP}", f"{LANE} && threadIdx.x / 32 == 0", BLOCK),
    "each warp for itself": (STORE, LANE, WARP),
    "a shuffle within a warp": (f"{STORE}\nint v = __shfl_sync(~0u, 1, 0);", LANE, WARP),
}


@each(COVERED)
def test_writers_are_covered(case):
    assert findings(case, ATOMICS) == []


@each(UNCOVERED)
def test_writers_get_a_barrier_that_holds_them_all(case):
    before, test, barrier = case
    assert texts(for_others(before, test), ATOMICS) == [for_others(f"{before}\n{barrier}", test)]


def test_a_warp_s_barrier_is_not_enough_if_any_launch_has_more_warps():
    assert len(findings(for_others(f"{STORE}\n{WARP}", threads=[32, 64]), ATOMICS)) == 1


def test_the_barrier_goes_before_a_return_that_leaves_one_thread():
    rest = f"if (threadIdx.x != 0) return;\n{FENCE}\n{SIGNAL}\n{WAIT}\n{FENCE}\nout[0] = data[1];"
    assert texts(kernel(f"{STORE}\n{rest}"), ATOMICS) == [kernel(f"{STORE}\n{BLOCK}\n{rest}")]


def test_a_wait_that_returns_from_its_loop_is_fenced_before_it_returns():
    helper = "__device__ void await(int* f) {\n  while (true) {\n    if (atomicAdd(f, 0)) return;\n  }\n}"
    for text in texts(flag_kernel(SIGNAL, "await(flag);", helper), ATOMICS):
        assert f"  }}\n  {FENCE}\n}}" not in text


def test_no_barrier_goes_where_only_some_threads_arrive():
    body = "if (threadIdx.x < 48) {\n  data[threadIdx.x] = 1;\n  if (threadIdx.x == 0) atomicAdd(flag, 1);\n}\n"
    after = texts(kernel(f"{body}{WAIT}\nout[0] = data[1];"), ATOMICS)
    assert [text for text in after if "    __syncthreads();" in text] == []


def test_a_ticket_that_only_lacks_its_acquire_is_only_possible():
    assert findings(ticket(f"{FENCE}\n"), ATOMICS) == []
    assert [f.confidence for f in findings(ticket(f"{FENCE}\n"), ATOMICS, possible=True)] == [Confidence.POSSIBLE]


NO_FIX = {
    "a signal in a loop's header": (flag_kernel("for (atomicExch(flag, 1); out[0];) {}", WAIT), "no place for a fence"),
    "a barrier that some threads skip": (
        kernel(
            "for (int i = 0; i < 4; ++i) {\n  if (threadIdx.x > i) continue;\n  data[threadIdx.x] = i;\n"
            f"  if (threadIdx.x == 0) atomicAdd(flag, 1);\n}}\n{WAIT}\nout[0] = data[1];"
        ),
        "not every thread",
    ),
}


@each(NO_FIX)
def test_has_no_automatic_fix(case):
    text, reason = case
    assert candidates(text, ATOMICS) == []
    assert all(reason in given for given in reasons(text, ATOMICS))


def test_half_a_protocol_is_not_mended():
    files = {
        "kernel.cu": flag_kernel(SIGNAL, "await(flag);", '#include "await.cuh"'),
        "await.cuh": f"__device__ void await(int* flag) {{\n  {WAIT}\n}}\n",
    }
    assert "await.cuh would have to change too" in reasons(files, ATOMICS, only=["kernel.cu"])[0]
    assert reasons(files, ATOMICS) == [None, None]


def test_an_address_read_out_of_a_local_struct_is_not_taken_for_the_flag():
    signal = "Table table{out};\natomicExch(reinterpret_cast<int**>(table)[out[0]], 1);"
    assert findings(flag_kernel(signal, WAIT, "struct Table { int* flags[8]; };"), ATOMICS) == []
