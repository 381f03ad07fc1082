"""grid-stride on HIP, where grid x times block x has to stay under 2^32."""

from tests.codemods.cuda.snippets import GRIDS, candidates, changed_lines, each, findings, reasons, row_kernel

STORE = "x[blockIdx.x] = 1;"
GIVEN = "(x, 0, hidden_size);"
ROWS = f"kernel<<<num_tokens, 1024>>>{GIVEN}"
INCLUDE = "#include <hip/hip_runtime.h>"
HEAD = "__global__ void kernel(float* x, int num_tokens, int hidden_size, const unsigned grid_x) {"
LOOP = "for (unsigned block_x = blockIdx.x; block_x < grid_x; block_x += gridDim.x) {"


def hip(launch=ROWS, body=STORE, above=""):
    return {"kernel.hip": row_kernel(body, above, launch=launch)}


def by_elements(type_, count="rows * 4096"):
    launch = f"{type_} rows = num_tokens;\n{type_} n = {count};\nkernel<<<(n + 255) / 256, 256>>>{GIVEN}"
    return hip(launch)


LEFT_ALONE = {
    "CUDA": row_kernel(STORE, launch=ROWS),
    "HIP only under an #if": row_kernel(STORE, f"#ifdef USE_ROCM\n{INCLUDE}\n#endif", launch=ROWS),
    "small blocks": hip(f"kernel<<<num_tokens, 128>>>{GIVEN}"),
    "a model's dimension": hip(f"kernel<<<hidden_size, 1024>>>{GIVEN}"),
    "an int count of elements": by_elements("int"),
    "an unsigned count of elements": by_elements("unsigned"),
    "a guard": hip(f"if (num_tokens > 1000000) return;\n{ROWS}"),
    "a guard on the product": hip(f"assert((int64_t)num_tokens * 1024 < INT_MAX);\n{ROWS}"),
    "a cap": hip(f"kernel<<<std::min(num_tokens, 65536), 1024>>>{GIVEN}"),
    "a size with no role": {
        "kernel.hip": row_kernel(STORE, extra="int waves", launch="kernel<<<num_tokens, waves * 32>>>(x, 0, 1, waves);")
    },
    "threads of unknown type": hip(f"kernel<<<num_tokens, pick_block()>>>{GIVEN}"),
}


@each(LEFT_ALONE)
def test_is_left_alone(case):
    assert findings(case, GRIDS, possible=True) == []


SPELLINGS = {
    "the suffix": hip(),
    "the runtime's header": row_kernel(STORE, INCLUDE, launch=ROWS),
    "the macro": row_kernel(STORE, launch="hipLaunchKernelGGL(kernel, dim3(num_tokens), 1024, 0, 0, x, 0, 1);"),
}


@each(SPELLINGS)
def test_is_reported_with_its_limit(case):
    (finding,) = findings(case, GRIDS)
    assert finding.message == (
        "the launch fails on HIP once grid x × block x (num_tokens × 1,024, such as 4,194,304 × 1,024) reaches 2^32"
    )
    assert [(limit.axis, limit.threshold.limit) for limit in finding.limits] == [("x", 2**32)]
    assert finding.fixable


CHANGED = {
    "a bare count": (hip(), "kernel<<<min(unsigned(num_tokens), 4194303u), 1024>>>(x, 0, hidden_size, num_tokens);"),
    "a dim3": (
        hip(f"dim3 grid(num_tokens);\nkernel<<<grid, 512>>>{GIVEN}"),
        "dim3 grid(min(unsigned(num_tokens), 8388607u));",
    ),
    "a dim3 whose x is read": (
        hip(f"dim3 grid(num_tokens);\nkernel<<<grid, 512>>>{GIVEN}\nx[0] = grid.x;"),
        "kernel<<<dim3(min(grid.x, 8388607u), grid.y, grid.z), 512>>>(x, 0, hidden_size, grid.x);",
    ),
    "a dim3 for two sizes of block": (
        hip(f"dim3 grid(num_tokens);\nkernel<<<grid, 512>>>{GIVEN}\nkernel<<<grid, 1024>>>{GIVEN}"),
        "dim3 grid(min(unsigned(num_tokens), 4194303u));",
    ),
    "threads chosen at run time": (
        hip(f"dim3 grid(num_tokens);\nkernel<<<grid, std::min(hidden_size, 1024)>>>{GIVEN}"),
        "dim3 grid(std::min<unsigned>(num_tokens, 4194303));",
    ),
    "a 64-bit count of elements": (by_elements("int64_t", "rows * 1024"), "x[block_x] = 1;"),
    "x and y": (
        hip(f"dim3 grid(num_tokens, num_tokens);\nkernel<<<grid, 512>>>{GIVEN}"),
        "dim3 grid(min(unsigned(num_tokens), 8388607u), min(unsigned(num_tokens), 65535u));",
    ),
    "HIP's own names": (hip(body="x[hipBlockIdx_x] = hipGridDim_x;"), "x[block_x] = grid_x;"),
    "a helper": (
        hip(body="x[row()] = 1;", above="__device__ int row() { return blockIdx.x; }"),
        "__device__ int row(const unsigned block_x = blockIdx.x) { return block_x; }",
    ),
}


@each(CHANGED)
def test_is_looped(case):
    files, line = case
    assert line in changed_lines(files, GRIDS)
    assert all(findings(patched, GRIDS) == [] for patched in candidates(files, GRIDS))


def test_the_kernel_strides_over_x_and_the_gate_tests_the_cap():
    assert changed_lines(hip(), GRIDS)[:3] == [HEAD, LOOP, "x[block_x] = 1;"]
    assert "num_tokens > 4194303" in "".join(changed_lines(hip(), GRIDS, 1))


NO_FIX = {
    "a read in a macro": (hip(body="x[ROW + 1] = 1;", above="#define ROW (2 * blockIdx.x)"), "in a macro"),
    "a read in a constructor": (
        hip(body="At at;\nx[at.i] = 1;", above="struct At { int i; __device__ At() { i = blockIdx.x; } };"),
        "reads the grid",
    ),
    "a read in a member's initialiser": (
        hip(body="At at;\nx[at.i] = 1;", above="struct At { int i = blockIdx.x; };"),
        "reads the grid",
    ),
    "a read in a macro's other definition": (
        hip(body="x[ROW] = 1;", above="#if TALL\n#define ROW blockIdx.x\n#else\n#define ROW 0\n#endif"),
        "several definitions",
    ),
    "more blocks than an int holds": (hip(f"kernel<<<(int64_t)num_tokens * 200, 64>>>{GIVEN}"), "2^31 blocks"),
}


@each(NO_FIX)
def test_has_no_automatic_fix(case):
    files, reason = case
    assert candidates(files, GRIDS) == []
    assert reason in str(reasons(files, GRIDS))


def test_a_loop_over_y_alone_leaves_a_macro_that_reads_x():
    files = hip(f"kernel<<<dim3(4, num_tokens), 256>>>{GIVEN}", "x[COL + blockIdx.y] = 1;", "#define COL blockIdx.x")
    assert reasons(files, GRIDS) == [None]
