"""grid-stride: what is left alone, what changes, and what has no automatic fix."""

from pathlib import Path

import pytest

from codemods.project import Project
from codemods.request import Request
from codemods.search import find_patches
from tests.codemods.cuda.snippets import (
    GRIDS,
    candidates,
    changed_lines,
    each,
    findings,
    project_of,
    reasons,
    row_kernel,
    texts,
)

GIVEN = "x, 0, hidden_size"
"""No argument holds the count."""
GRID = "dim3 grid(1, num_tokens);\n"
LAUNCH = f"kernel<<<grid, 256>>>({GIVEN});"
HEAD = "__global__ void kernel(float* x, int num_tokens, int hidden_size, const unsigned grid_y) {"
LOOP = "for (unsigned block_y = blockIdx.y; block_y < grid_y; block_y += gridDim.y) {"
STORE = "x[block_y] = 1;"
CAPPED = f"kernel<<<dim3(1, min(unsigned(num_tokens), 65535u)), 256>>>({GIVEN}, num_tokens);"
AT_USE = f"kernel<<<dim3(grid.x, min(grid.y, 65535u), grid.z), 256>>>({GIVEN}, grid.y);"
ARRAY = "void* args[] = {&x, &num_tokens, &hidden_size};\n"
BY_ARRAY = "cudaLaunchKernel((void*)kernel, grid, dim3(256), args);"


def checked_only(project):
    patches = find_patches(project, Request(frozenset(project.files), fixes=False), [GRIDS])
    return [finding for patch in patches for finding in patch.findings]


def tall_kernel(body="x[blockIdx.y] = 1;", above="", launch=f"kernel<<<dim3(1, num_tokens), 256>>>({GIVEN});"):
    return row_kernel(body, above, launch=launch)


def launched(launch, above=""):
    return tall_kernel(launch=launch, above=above)


def counted(body="x[blockIdx.y] = 1;", above="", launch=f"dim3 grid(1, num_tokens * hidden_size);\n{LAUNCH}"):
    """The host's count has 64 bits."""
    return tall_kernel(body, above, launch).replace("launch(float* x, int ", "launch(float* x, int64_t ")


WIDE = [HEAD.replace("unsigned", "int64_t"), LOOP.replace("unsigned", "int64_t")]
COUNT = "num_tokens * hidden_size"
WIDE_CAP = f"{COUNT} < 65535 ? {COUNT} : 65535"
WIDE_LAUNCH = [f"dim3 grid(1, {WIDE_CAP});", f"kernel<<<grid, 256>>>({GIVEN}, {COUNT});"]
NAMED = f"kernel<<<kernel_grid, 256>>>({GIVEN}, {COUNT});"
HOLDING = "kernel<<<grid, 256>>>(x, num_tokens, hidden_size);"
CAPPED_GRID = "dim3 grid(1, min(unsigned(num_tokens), 65535u));"
LAUNCHER = """
    struct Launcher {
      Launcher(dim3 grid, dim3 block) : config(configured(grid, block)) {}
      static auto configured(dim3 grid, dim3 block) -> cudaLaunchConfig_t {
        auto made = cudaLaunchConfig_t{};
        made.gridDim = grid;
        made.blockDim = block;
        return made;
      }
      auto on(cudaStream_t stream) -> Launcher& { config.stream = stream; return *this; }
      auto in_clusters_of(unsigned blocks) -> Launcher&;
      template <typename Kernel, typename... Given>
      void operator()(Kernel run, Given... given) const { cudaLaunchKernelEx(&config, run, given...); }
      cudaLaunchConfig_t config;
    };
"""
LEFT_ALONE = {
    "tokens on x, by a launcher object": launched(f"Launcher(num_tokens, 256).on(0)(kernel, {GIVEN});", LAUNCHER),
    "tokens on x": launched(f"dim3 grid(num_tokens, 4);\n{LAUNCH}"),
    "a constant": launched(f"dim3 grid(1, 65535);\n{LAUNCH}"),
    "tiles of a hidden size": launched(f"dim3 grid(num_tokens, (hidden_size + 255) / 256);\n{LAUNCH}"),
    "large tiles of tokens": launched(f"dim3 grid(1, (num_tokens + 1023) / 1024);\n{LAUNCH}"),
    "capped by a conditional": launched(f"dim3 grid(1, num_tokens < 65535 ? num_tokens : 65535);\n{LAUNCH}"),
    "capped afterwards": launched(f"{GRID}if (grid.y > 65535) grid.y = 65535;\n{LAUNCH}"),
    "asserted": launched(f"TORCH_CHECK(num_tokens <= 65535);\n{GRID}{LAUNCH}"),
    "after an early return": launched(f"if (num_tokens >= 65536) return;\n{GRID}{LAUNCH}"),
    "replaced before the launch": launched(f"{GRID}grid = dim3(num_tokens);\n{LAUNCH}"),
    "cooperative": launched(f"{GRID}{ARRAY}cudaLaunchCooperativeKernel((void*)kernel, grid, dim3(256), args);"),
}


@each(LEFT_ALONE)
def test_is_left_alone(case):
    assert findings(case, GRIDS) == []


def test_a_test_of_another_size_against_the_limit_is_no_guard():
    assert len(findings(launched(f"assert(hidden_size <= 65535);\n{GRID}{LAUNCH}"), GRIDS)) == 1


CHANGED = {
    "a launcher object": (
        launched(f"{GRID}Launcher(grid, 256).on(0)(kernel, {GIVEN});", LAUNCHER),
        [
            HEAD,
            LOOP,
            STORE,
            "dim3 grid(1, min(unsigned(num_tokens), 65535u));",
            f"Launcher(grid, 256).on(0)(kernel, {GIVEN}, num_tokens);",
        ],
    ),
    "z": (
        tall_kernel("x[blockIdx.z] = 1;", launch=f"dim3 grid(1, 2, num_tokens);\n{LAUNCH}"),
        [
            HEAD.replace("_y", "_z"),
            "for (unsigned block_z = blockIdx.z; block_z < grid_z; block_z += gridDim.z) {",
            "x[block_z] = 1;",
            "dim3 grid(1, 2, min(unsigned(num_tokens), 65535u));",
            f"kernel<<<grid, 256>>>({GIVEN}, num_tokens);",
        ],
    ),
    "std::min where it is included": (
        tall_kernel(above="#include <algorithm>"),
        [HEAD, LOOP, STORE, f"kernel<<<dim3(1, std::min<unsigned>(num_tokens, 65535)), 256>>>({GIVEN}, num_tokens);"],
    ),
    "a size that changes before the launch": (
        launched(f"{GRID}num_tokens = 0;\n{LAUNCH}"),
        [HEAD, LOOP, STORE, AT_USE],
    ),
    "a grid that the host reads": (launched(f"{GRID}reserve(grid.y);\n{LAUNCH}"), [HEAD, LOOP, STORE, AT_USE]),
    "a grid from a function": (
        launched(f"dim3 grid = grid_for(num_tokens);\n{LAUNCH}", "dim3 grid_for(int n) { return dim3(1, n); }"),
        [HEAD, LOOP, STORE, AT_USE],
    ),
    "a second, short launch": (
        launched(f"kernel<<<dim3(1, num_tokens), 256>>>({GIVEN});\nkernel<<<4, 256>>>({GIVEN});"),
        [HEAD, LOOP, STORE, CAPPED, f"kernel<<<4, 256>>>({GIVEN}, 1);"],
    ),
    "names that are taken": (
        tall_kernel("int block_y = blockIdx.y;\nx[block_y] = 1;"),
        [HEAD, LOOP.replace("block_y", "block_y_"), "int block_y = block_y_;", CAPPED],
    ),
    "a return that depends on the block": (
        tall_kernel("if (blockIdx.y % 2) return;\nx[blockIdx.y] = 1;"),
        [HEAD, LOOP, "if (block_y % 2) continue;", STORE, CAPPED],
    ),
    "a parameter that holds the count": (
        launched(GRID + HOLDING),
        [LOOP.replace("grid_y", "num_tokens"), STORE, CAPPED_GRID],
    ),
    "a parameter that held the count": (
        launched(f"{GRID}num_tokens -= 1;\n{HOLDING}"),
        [HEAD, LOOP, STORE, AT_USE.replace("x, 0,", "x, num_tokens,")],
    ),
    "a count that the body changes": (
        tall_kernel("x[blockIdx.y] = --num_tokens;", launch=GRID + HOLDING),
        [
            *(HEAD, "const auto num_tokens_start = num_tokens;", LOOP, "auto num_tokens = num_tokens_start;"),
            *("x[block_y] = --num_tokens;", CAPPED_GRID, HOLDING.replace(");", ", num_tokens);")),
        ],
    ),
    "a return in an inner loop": (
        tall_kernel("for (int i = 0; i < 4; ++i) if (x[i] > 0) return;\nx[blockIdx.y] = 1;"),
        [HEAD, LOOP, "{", "for (int i = 0; i < 4; ++i) if (x[i] > 0) goto next_block;", STORE, "next_block:;", CAPPED],
    ),
    "an attribute that only one definition of a macro sets": (
        launched(
            f"{GRID}ALLOW(kernel, 9);\n{LAUNCH}",
            "#if A\n#define ALLOW(k, n) cudaFuncSetAttribute(k, size, n)\n#else\n#define ALLOW(k, n) (void)n\n#endif",
        ),
        [HEAD, LOOP, STORE, CAPPED_GRID, LAUNCH.replace(");", ", num_tokens);")],
    ),
    "a return of a call": (
        tall_kernel("if (blockIdx.y) return clear(x);", "__device__ void clear(float* x) { *x = 0; }"),
        [HEAD, LOOP, "if (block_y) { clear(x); continue; }", CAPPED],
    ),
    "a barrier that no continue skips": (
        tall_kernel("__shared__ float s;\nif (blockIdx.y % 2) return;\ns = 1;\n__syncthreads();\nx[blockIdx.y] = s;"),
        [
            *(HEAD, LOOP, "__syncthreads();  // Each trip reuses shared memory."),
            *("if (block_y % 2) continue;", "x[block_y] = s;", CAPPED),
        ],
    ),
    "a helper of a helper": (
        tall_kernel(
            "x[outer()] = 1;",
            "__device__ int inner() { return blockIdx.y; }\n__device__ int outer(void) { return inner(); }",
        ),
        [
            "__device__ int inner(const unsigned block_y = blockIdx.y) { return block_y; }",
            "__device__ int outer(const unsigned block_y = blockIdx.y) { return inner(block_y); }",
            *(HEAD, LOOP, "x[outer(block_y)] = 1;", CAPPED),
        ],
    ),
    "HIP's old names": (tall_kernel("x[hipBlockIdx_y] = 1;"), [HEAD, LOOP, STORE, CAPPED]),
    "an offset that the longer grid makes wrap": (
        tall_kernel("x[blockIdx.y * 4096] = 1;"),
        [HEAD, LOOP, "x[(int64_t)block_y * 4096] = 1;", CAPPED],
    ),
    "an offset that wraps in a helper": (
        tall_kernel("x[start(blockIdx.y)] = 1;", "__device__ int start(int row) { return row * 4096; }"),
        [
            "__device__ int64_t start(int row) { return (int64_t)row * 4096; }",
            *(HEAD, LOOP, "x[start(block_y)] = 1;", CAPPED),
        ],
    ),
    "a macro that is not expanded": (
        tall_kernel("UNUSED(hidden_size);\nx[blockIdx.y] = 1;", "#define UNUSED(v) (void)(v)"),
        [HEAD, LOOP, STORE, CAPPED],
    ),
    "an unknown call in an overload that is not meant": (
        tall_kernel(
            "x[blockIdx.y] = total(x[0]);",
            "__device__ float total(float v) { return __shfl_sync(~0u, v, 0); }\n"
            "__device__ float total(float2 v) { return unknown(v); }",
        ),
        [HEAD, LOOP, "x[block_y] = total(x[0]);", CAPPED],
    ),
    "CUB through aliases that name each other": (
        tall_kernel(
            "using one = typename Traits::two;\none v;\nTraits::Loader().Load(x + blockIdx.y, v);",
            "struct Traits { using two = typename Traits::one; using Loader = cub::BlockLoad<float, 256, 1>; };",
        ),
        [HEAD, LOOP, "Traits::Loader().Load(x + block_y, v);", CAPPED],
    ),
    "known intrinsics": (
        tall_kernel("atomicAdd(x + blockIdx.y, __shfl_sync(~0u, __expf(std::sqrt(__int2float_rn(__popc(3)))), 0));"),
        [
            *(HEAD, LOOP),
            "atomicAdd(x + block_y, __shfl_sync(~0u, __expf(std::sqrt(__int2float_rn(__popc(3)))), 0));",
            CAPPED,
        ],
    ),
    "the block's own group": (
        tall_kernel("auto block = cg::this_thread_block();\nblock.sync();\nx[block.group_index().y] = 1;"),
        [HEAD, LOOP, STORE, CAPPED],
    ),
    "a 64-bit count": (counted(), [*WIDE, STORE, *WIDE_LAUNCH]),
    "a 64-bit count at the launch": (
        counted(launch=f"kernel<<<dim3(1, {COUNT}), 256>>>({GIVEN});"),
        [*WIDE, STORE, f"const dim3 kernel_grid(1, {WIDE_CAP});", NAMED],
    ),
    "a 64-bit count in a grid that the host reads": (
        counted(above="#include <algorithm>", launch=f"dim3 grid(1, {COUNT});\nreserve(grid.y);\n{LAUNCH}"),
        [*WIDE, STORE, f"const dim3 kernel_grid(grid.x, std::min<int64_t>({COUNT}, 65535), grid.z);", NAMED],
    ),
    "a 64-bit count in a helper, a local and a minimum": (
        counted("int at = row();\nx[at] = min(blockIdx.y, 7u);", "__device__ unsigned row() { return blockIdx.y; }"),
        [
            "__device__ uint64_t row(const int64_t block_y = blockIdx.y) { return block_y; }",
            *(*WIDE, "int64_t at = row(block_y);", "x[at] = min(block_y, (int64_t)7u);", *WIDE_LAUNCH),
        ],
    ),
    "a 64-bit count whose index is tested by wrapping": (
        counted("if (blockIdx.y - 1 < 7) x[0] = 1;"),
        [*(line.replace("int64_t", "uint64_t") for line in WIDE), "if (block_y - 1 < 7) x[0] = 1;", *WIDE_LAUNCH],
    ),
    "an explicit instantiation": (
        tall_kernel(above="template <int N>", launch=f"kernel<1><<<dim3(1, num_tokens), 256>>>({GIVEN});")
        + "template __global__ void kernel<2>(float*, int, int);\n",
        [
            *(HEAD, LOOP, STORE, CAPPED.replace("kernel", "kernel<1>")),
            "template __global__ void kernel<2>(float*, int, int, unsigned);",
        ],
    ),
}


@each(CHANGED)
def test_is_looped(case):
    before, after = case
    assert changed_lines(before, GRIDS) == after


@each(CHANGED)
def test_a_second_run_finds_nothing_after_any_candidate(case):
    after = candidates(case[0], GRIDS)
    assert after
    assert [findings(files) for files in after] == [[]] * len(after)


ROW = "__device__ int row() { return blockIdx.y; }"
NO_FIX = {
    "a launcher object that starts another kernel too": (
        launched(
            f"{GRID}Launcher start(grid, 256);\nstart(kernel, {GIVEN});\nstart(other);",
            f"{LAUNCHER}\n    __global__ void other();",
        ),
        "its grid is not a dim3 that only this kernel's launches use",
    ),
    "a launcher object that is told of clusters": (
        launched(f"{GRID}Launcher start(grid, 256);\nstart.in_clusters_of(2);\nstart(kernel, {GIVEN});", LAUNCHER),
        "its blocks run together, in a cluster or a cooperative launch",
    ),
    "a default parameter": (tall_kernel().replace("int hidden_size)", "int hidden_size = 1)", 1), "default"),
    "a shuffle after a return": (
        tall_kernel("if (threadIdx.x > blockIdx.y) return;\nx[blockIdx.y] = __shfl_down_sync(~0u, x[0], 1);"),
        "before a shuffle",
    ),
    "a barrier in a helper after a return": (
        tall_kernel("if (threadIdx.x > blockIdx.y) return;\nmeet();", "__device__ void meet() { __syncthreads(); }"),
        "before a barrier",
    ),
    "a return in a macro": (
        tall_kernel("SKIP(blockIdx.y % 2);\nx[blockIdx.y] = 1;", "#define SKIP(odd) if (odd) return"),
        "returns inside a macro",
    ),
    "blocks that wait": (tall_kernel("while (atomicAdd((int*)x, 0) < blockIdx.y) {}"), "wait for one another"),
    "the index in assembly": (tall_kernel('int y;\nasm("mov.u32 %0, %%ctaid.y;" : "=r"(y));\nx[y] = 1;'), "%ctaid"),
    "cooperative groups": (tall_kernel("x[cg::this_grid().block_rank()] = 1;"), "this_grid"),
    "blockIdx as a whole": (tall_kernel("const uint3 at = blockIdx;\nx[at.y] = 1;"), "as a whole"),
    "blockIdx in a reference": (tall_kernel("const auto& at = blockIdx;\nx[at.y] = 1;"), "as a whole"),
    "gridDim passed on": (
        tall_kernel("x[blockIdx.y] = rows(gridDim);", "__device__ int rows(dim3 grid) { return grid.y; }"),
        "as a whole",
    ),
    **{
        call: (tall_kernel(f"x[{call}] = 1;"), "may read the grid")
        for call in (
            "cuda::ptx::get_sreg_ctaid_y()",
            "__nvvm_read_ptx_sreg_nctaid_y()",
            "__builtin_amdgcn_workgroup_id_y()",
            "__builtin_amdgcn_grid_size_y()",
            "__builtin_amdgcn_dispatch_ptr()",
            "__builtin_amdgcn_implicitarg_ptr()",
            "__builtin_amdgcn_s_getreg(1)",
            "__builtin_ptx_read_ctaid_y()",
            "__ockl_get_group_id(1)",
            "row_of(1.0f)",
            "tiles::min(1, 2)",
            "ceil_div(1, 2)",
            "LOGICAL_ROW(1)",
            "scheduler.size()",
        )
    },
    "a method that is named like one of the project's": (
        tall_kernel("tiles::Cursor* at = 0;\nx[at->row()] = 1;", "struct Own { __device__ int row() { return 0; } };"),
        "uses Cursor",
    ),
    "a local struct with a field of unknown type": (
        tall_kernel("struct At { tiles::Cursor in; };\nAt at;\nx[at.in.row] = 1;"),
        "constructs Cursor",
    ),
    "a local struct with a base": (
        tall_kernel("struct At : Cursor { int i; };\nAt at;\nx[at.i] = 1;"),
        "constructs At",
    ),
    "a signal to the next launch": (
        tall_kernel("x[blockIdx.y] = 1;\ncudaTriggerProgrammaticLaunchCompletion();"),
        "would signal before its work is done",
    ),
    "that signal in assembly": (
        tall_kernel('x[blockIdx.y] = 1;\nasm volatile("griddepcontrol.launch_dependents;");'),
        "would signal before its work is done",
    ),
    "an unknown constructor": (tall_kernel("tiles::Cursor at;\nx[at.row] = 1;"), "constructs Cursor"),
    "a register in two strings": (
        tall_kernel('int y;\nasm("mov.u32 %0, %%cta" "id.y;" : "=r"(y));\nx[y] = 1;'),
        "ctaid",
    ),
    "an unknown call in a helper of floats": (
        tall_kernel("x[0] = scaled(1.0f);", "__device__ float scaled(float v) { return v * row_of(); }"),
        "calls row_of",
    ),
    "a read in a helper that is named like arithmetic": (
        tall_kernel("x[cdiv(1, 2)] = 1;", "__device__ int cdiv(int a, int b) { return a / b + blockIdx.y; }"),
        "reads the grid",
    ),
    "a read in the function that another launch hands in": (
        tall_kernel(
            "x[blockIdx.y] = pick();",
            "__device__ int one() { return 1; }\n__device__ int row() { return blockIdx.y; }\ntemplate <int (*pick)()>",
            f"{GRID}kernel<one><<<grid, 256>>>({GIVEN});\nkernel<row><<<grid, 256>>>({GIVEN});",
        ),
        "may reach row",
    ),
    "a read in a macro that is not expanded": (
        tall_kernel("CHECK_ROW(x);", "#define CHECK_ROW(p) if (blockIdx.y == 0) *p = 0"),
        "a macro that is not expanded",
    ),
    "a read in a macro's other definition": (
        tall_kernel("x[ROW] = 1;", "#if TALL\n#define ROW blockIdx.y\n#else\n#define ROW 0\n#endif"),
        "several definitions",
    ),
    "a call in an unread branch": (
        tall_kernel("#if A\nif (x) {\n#else\nif (row_of()) {\n#endif\nx[blockIdx.y] = 1;\n}"),
        "#if branch",
    ),
    "an offset that would wrap and has no cast": (
        tall_kernel('int at = blockIdx.y * 4096;\nasm("" :: "r"(at));\nx[at] = 1;'),
        "would wrap on a longer grid",
    ),
    "a 64-bit count that is lost in its dim3": (
        counted(launch=f"dim3 grid(1, num_tokens * hidden_size);\nnum_tokens = 0;\n{LAUNCH}"),
        "can pass 2^32",
    ),
    "a read in a macro": (tall_kernel("x[ROW + 1] = 1;", "#define ROW (2 * blockIdx.y)"), "in a macro"),
    "a read in a default argument": (
        tall_kernel("x[row()] = 1;", "__device__ int row(int y = blockIdx.y) { return y; }"),
        "default argument",
    ),
    "a read in a constructor": (
        tall_kernel("At at;\nx[at.y] = 1;", "struct At { int y; __device__ At() { y = blockIdx.y; } };"),
        "reads the grid",
    ),
    "a read in a member's initialiser": (
        tall_kernel("At at;\nx[at.y] = 1;", "struct At { int y = blockIdx.y; };"),
        "reads the grid",
    ),
    "a read in an operator": (
        tall_kernel("Row row;\nx[row()] = 1;", "struct Row { __device__ int operator()() { return blockIdx.y; } };"),
        "reads the grid",
    ),
    "a read in a subscript": (
        tall_kernel(
            "Rows rows{x};\nrows[0] = 1;",
            "struct Rows { float* p; __device__ float& operator[](int i) { return p[blockIdx.y + i]; } };",
        ),
        "reads the grid",
    ),
    "a helper with a prototype": (tall_kernel("x[row()] = 1;", f"__device__ int row();\n{ROW}"), "other declarations"),
    "a helper called with defaults": (
        tall_kernel("x[row()] = 1;", "__device__ int row(int by = 1) { return blockIdx.y * by; }"),
        "default arguments",
    ),
    "a helper in another file": (
        {
            "kernel.cu": tall_kernel("x[row()] = 1;", "extern __device__ int row();"),
            "row.cu": ROW,
        },
        "row",
    ),
    "a return in an unread branch": (
        tall_kernel("#if A\nif (x) {\n#else\nif (!x) { return;\n#endif\nx[blockIdx.y] = 1;\n}"),
        "#if branch",
    ),
    "an #if among the parameters": (
        tall_kernel().replace("int hidden_size)", "int hidden_size\n#if 0\n, int more\n#endif\n)", 1),
        "an #if stands inside",
    ),
    "a cluster": (launched(f"{GRID}attribute.id = cudaLaunchAttributeClusterDimension;\n{LAUNCH}"), "cluster"),
    "a size with an effect": (launched(f"kernel<<<dim3(1, num_tokens++), 256>>>({GIVEN});"), "not a dim3"),
    "an array of fixed length": (launched(GRID + ARRAY.replace("[]", "[3]") + BY_ARRAY), "array that can grow"),
    "an array before its grid": (launched(ARRAY + GRID + BY_ARRAY), "before its grid"),
    "its address is kept": (
        launched(f"{GRID}{LAUNCH}\nkeep((void*)kernel);"),
        "not read as a launch",
    ),
}


@each(NO_FIX)
def test_has_no_automatic_fix(case):
    text, reason = case
    assert candidates(text, GRIDS) == []
    assert reason in str(reasons(text, GRIDS))


@each(NO_FIX)
def test_check_gives_the_same_reason_without_planning(case):
    assert [f.no_fix for f in checked_only(project_of(case[0]))] == reasons(case[0], GRIDS)


@pytest.mark.parametrize(
    "code",
    [
        "x[0] = __builtin_amdgcn_exp2f(x[1]) + __builtin_isnan(x[2]);",
        "x[0] = __builtin_amdgcn_fdot2(x[1], x[2], 0, false);",
        "_Float16 low;\n__half_raw raw;\nauto two = Int<2>{};",
        "struct Pos { int start, end; };\nPos at{1, 2};\nx[0] = Pos{3, 4}.end;",
        "union Bits { float f[2]; uint32_t u[2]; };\nBits bits;",
        "cudaGridDependencySynchronize();",
    ],
)
def test_code_that_cannot_read_the_grid_does_not_stop_the_fix(code):
    assert reasons(tall_kernel(f"{code}\nx[blockIdx.y] = 1;"), GRIDS) == [None]


def test_check_parses_a_file_of_many_kernels_once(monkeypatch):
    monkeypatch.setattr("codemods.cuda.grid_stride.read_again", None)
    text = tall_kernel("x[blockIdx.y * hidden_size] = 1;")
    project = project_of("".join(text.replace("kernel", f"kernel{n}") for n in range(3)))
    assert [finding.no_fix for finding in checked_only(project)] == [None] * 3


def test_another_launcher_s_grid_does_not_hide_a_read_of_this_one():
    other = f"void again(float* x, int num_tokens, int hidden_size) {{\n{GRID}{LAUNCH}\n}}\n"
    assert AT_USE in changed_lines(launched(f"{GRID}{LAUNCH}\nx[0] = grid.y;") + other, GRIDS)


def test_a_launch_outside_the_given_paths_stops_the_fix():
    other = '#include "kernel.cuh"\nvoid again(float* x) { kernel<<<1, 1>>>(x, 1, 1); }\n'
    files = {"kernel.cuh": tall_kernel(), "other.cu": other}
    assert "other.cu would have to change too" in reasons(files, GRIDS, only=["kernel.cuh"])[0]
    assert reasons(files, GRIDS) == [None]


def test_the_second_candidate_loops_only_in_launches_that_need_it():
    assert changed_lines(tall_kernel(), GRIDS, 1) == [
        "template <bool strided>",
        HEAD.replace("const ", ""),
        "for (unsigned block_y = blockIdx.y; strided ? block_y < grid_y : block_y == blockIdx.y;",
        "block_y += strided ? gridDim.y : 1) {",
        STORE,
        "if (num_tokens > 65535) {",
        CAPPED.replace("kernel", "kernel<true>"),
        "} else {",
        CAPPED.replace("kernel", "kernel<false>"),
    ]


def test_its_barrier_is_only_in_the_arm_that_loops():
    looped, chosen = texts(tall_kernel("__shared__ float s;\ns = 1;\n__syncthreads();\nx[blockIdx.y] = s;"), GRIDS)
    assert looped.count("__syncthreads();") == 2
    assert chosen.count("if (strided) __syncthreads();") == 1


def test_a_launch_macro_of_another_file_is_not_this_kernel_s():
    text = """
        __global__ void kernel(float* x) { x[blockIdx.y] = 0; }
        #define LAUNCH kernel<<<grid, 1>>>(x)
        void launch(float* x, int num_tokens) { dim3 grid(1, num_tokens); LAUNCH; }
    """
    files = {Path(f"/project/{name}.cu"): f"namespace {name} {{{text}}}".encode() for name in ("one", "two")}
    patches = find_patches(Project(files), Request(frozenset(files)))
    assert [patch.candidates[0].paths for patch in patches] == [(path,) for path in files]


@pytest.mark.parametrize(("rows", "patched"), [("num_tokens", ["first", "second"]), ("2", [])])
def test_kernels_that_one_macro_launches_change_together_or_not_at_all(rows, patched):
    text = f"""
        __global__ void first(float* x) {{ x[blockIdx.y] = 0; }}
        __global__ void second(float* x) {{ x[blockIdx.y] = 1; }}
        #define LAUNCH(kernel) kernel<<<grid, 1>>>(x)
        void one(float* x, int num_tokens) {{ dim3 grid(1, num_tokens); LAUNCH(first); }}
        void two(float* x, int num_tokens) {{ dim3 grid(1, {rows}); LAUNCH(second); }}
    """
    files = {Path("/project/ops.cu"): text.encode()}
    [patch] = find_patches(Project(files), Request(frozenset(files)))
    assert [kernel.name for kernel in patch.kernels if patch.candidates] == patched
    assert patched or "launches second too" in patch.findings[0].no_fix


def test_a_macro_s_launch_is_reported_once_for_a_function():
    text = (
        "template <int N> __global__ void kernel(float* x) { x[blockIdx.y] = N; }\n"
        "#define RUN(N) if (n == N) kernel<N><<<dim3(1, num_tokens), 64>>>(x);\n"
        "void launch(float* x, int n, int num_tokens) {\n  RUN(1)\n  RUN(2)\n  RUN(3)\n}\n"
    )
    assert [finding.line for finding in findings(text, GRIDS)] == [4]
    assert findings(texts(text, GRIDS)[0], GRIDS) == []
