"""Macros, `#if` branches, types and launches are read as the compiler reads them, or else listed as skipped."""

import pytest

from codemods.cuda.launches import Passing
from codemods.cuda.values import Op
from tests.codemods.cuda.snippets import (
    GRIDS,
    OFFSETS,
    ROOT,
    changed_lines,
    each,
    findings,
    project_of,
    reasons,
    row_kernel,
    tall_kernel,
)

FILE = ROOT / "kernel.cu"
WRAPS = "x[blockIdx.x * hidden_size] = 0;"


EXPANSIONS = {
    "a constant": ("#define N 4\nint a = N;", "int a = 4;"),
    "arguments": ("#define AT(r, n) ((r) * (n))\nint a = AT(i, f(j, k));", "int a = ((i) * (f(j, k)));"),
    "nested": ("#define TWICE(v) (v + v)\n#define N 4\nint a = TWICE(TWICE(N));", "int a = ((4 + 4) + (4 + 4));"),
    "pasted": ("#define NAME(t) load_##t\nint a = NAME(half)(p);", "int a = load_half(p);"),
    "variadic": ("#define CALL(f, ...) f(__VA_ARGS__)\nint a = CALL(g, 1, 2);", "int a = g(1, 2);"),
    "a swallowed comma": ("#define CALL(f, ...) f(0, ##__VA_ARGS__)\nint a = CALL(g);", "int a = g(0);"),
    "continued lines": ("#define SUM(a, b) \\\n  a + \\\n  b\nint s = SUM(1, 2);", "int s = 1 + 2;"),
    "its own name": ("#define size size + 1\nint a = size;", "int a = size + 1;"),
    "not called": ("#define F(v) v\nint a = F;", "int a = F;"),
    "used before it is defined": ("int a = N;\n#define N 4\n", "int a = N;"),
    "defined again": ("#define N 4\nint a = N;\n#undef N\n#define N 8\nint b = N;", "int a = 4; int b = 8;"),
    "undefined": ("#define N 4\nint a = N;\n#undef N\nint N = 2;", "int a = 4; int N = 2;"),
    "defined under #if 0": ("#define N 4\n#if 0\n#define N 8\n#endif\nint a = N;", "int a = 4;"),
    "in strings and comments": ('#define N 4\nauto a = "N"; // N\n/* N */', 'auto a = "N";'),
    "a comment in its body": ("#define N 4 // four\nint a = N;", "int a = 4;"),
    "digit separators": ("#define N 4\nint a = 1'000 + N + 2'000;", "int a = 1'000 + 4 + 2'000;"),
}


def expansion_of(files):
    return project_of(files).sources.declarations(FILE).parsed.expansion


@each(EXPANSIONS)
def test_a_macro_is_expanded(case):
    text, expected = case
    assert "".join(expansion_of(text).text.split()) == "".join(expected.split())


MAPPED = {
    "at.h": "#define AT(r, n) base + r * n + 1\n",
    "kernel.cu": '#include "at.h"\nint a = 2 + AT(row - 3, width);',
}


@pytest.mark.parametrize(
    ("first", "last", "spelled"),
    [
        ("int", "2", ("kernel.cu", "int a = 2")),
        ("row", "3", ("kernel.cu", "row - 3")),
        ("base", "1", ("kernel.cu", "AT(row - 3, width)")),
        ("2", "1", ("kernel.cu", "2 + AT(row - 3, width)")),
        ("base", "base", ("at.h", "base")),
        ("row", "width", ("at.h", "r * n")),
        ("3", "width", None),
    ],
)
def test_expanded_text_maps_back_to_where_it_is_spelled(first, last, spelled):
    expansion = expansion_of(MAPPED)
    span = expansion.span(expansion.text.index(first), expansion.text.index(last) + len(last))
    assert (span and (span.path.name, MAPPED[span.path.name][span.start : span.end])) == spelled


def test_a_finding_in_a_macro_is_shown_where_it_is_used_and_mended_where_it_is_spelled():
    text = row_kernel("x[START] = 0;", above="#define START (blockIdx.x * hidden_size)")
    (finding,) = findings(text)
    assert text.splitlines()[finding.line - 1][finding.column - 1 :].startswith("START]")
    assert changed_lines(text, OFFSETS) == ["#define START ((int64_t)blockIdx.x * hidden_size)"]


BRANCHES = {
    "every arm": (f"#if A\n{WRAPS}\n#elif B\n{WRAPS}\n#else\n{WRAPS}\n#endif", 3),
    "nested": (f"#ifdef A\n#ifndef B\n{WRAPS}\n#endif\n#else\n{WRAPS}\n#endif", 2),
    "not #if 0": (f"#if 0\n{WRAPS} this is prose\n#else\n{WRAPS}\n#endif", 1),
    "arms that open one block": (f"#if A\nif (x) {{\n#else\nif (!x) {{\n#endif\n{WRAPS}\n}}", 1),
    "narrow in the first arm": (
        "#if A\nint t = blockIdx.x;\n#else\nlong t = blockIdx.x;\n#endif\nx[t * hidden_size] = 0;",
        1,
    ),
    "narrow in the last arm": (
        "#if A\nlong t = blockIdx.x;\n#else\nint t = blockIdx.x;\n#endif\nx[t * hidden_size] = 0;",
        1,
    ),
    "after a return in one arm": (f"#if A\nreturn;\n#endif\n{WRAPS}", 1),
}


@each(BRANCHES)
def test_if_branches_are_read(case):
    body, count = case
    assert len(findings(row_kernel(body))) == count


TYPED = "{} token = blockIdx.x;\nx[token * hidden_size] = 0;"
TYPES = {
    "typedef": row_kernel(TYPED.format("index_t"), "typedef WIDTH index_t;"),
    "a chain of aliases": row_kernel(TYPED.format("b_t"), "using a_t = WIDTH;\nusing b_t = a_t;"),
    "a local alias": row_kernel("using index_t = WIDTH;\n" + TYPED.format("index_t")),
    "a local alias over a global one": row_kernel("using i_t = WIDTH;\n" + TYPED.format("i_t"), "using i_t = long;"),
    "in a namespace": row_kernel(TYPED.format("ops::index_t"), "namespace ops { using index_t = WIDTH; }"),
    "in a struct": row_kernel(TYPED.format("Traits::index_t"), "struct Traits { using index_t = WIDTH; };"),
    "a template's member": row_kernel(
        TYPED.format("Of<WIDTH>::type"), "template <class T> struct Of { using type = T; };"
    ),
    "a macro": row_kernel(TYPED.format("INDEX"), "#define INDEX WIDTH"),
    "auto": row_kernel("const WIDTH first = blockIdx.x;\nauto token = first;\nx[token * hidden_size] = 0;"),
    "a result": row_kernel("x[token() * hidden_size] = 0;", "__device__ WIDTH token() { return blockIdx.x; }"),
    "a field": row_kernel("x[blockIdx.x * p.row_stride] = 0;", "struct P { WIDTH row_stride; };", "P p"),
    "a field through a pointer": row_kernel("x[blockIdx.x * p->stride] = 0;", "struct P { WIDTH stride; };", "P* p"),
    "a base's field": row_kernel(
        "x[blockIdx.x * p.row_stride] = 0;", "struct B { WIDTH row_stride; };\nstruct P : B { int other; };", "P p"
    ),
    "a nested field": row_kernel(
        "x[blockIdx.x * p.q.row_stride] = 0;", "struct Q { WIDTH row_stride; };\nstruct P { Q q; };", "P p"
    ),
    "a template's field": row_kernel(
        "x[blockIdx.x * p.row_stride] = 0;", "template <class I> struct P { I row_stride; };", "P<WIDTH> p"
    ),
    "a kernel's template argument": row_kernel(
        TYPED.format("I"),
        "template <class I>",
        launch="kernel<WIDTH><<<num_tokens, 256>>>(x, num_tokens, hidden_size);",
    ),
    "a header of a header": {
        "kernel.cu": row_kernel(TYPED.format("index_t"), "#include <ops/all.h>"),
        "include/ops/all.h": '#include "../types.h"\n',
        "include/types.h": "using index_t = WIDTH;\n",
        "unrelated/types.h": "using index_t = short;\n",
    },
}


@pytest.mark.parametrize(("width", "count"), [("int", 1), ("uint32_t", 1), ("int64_t", 0), ("unsigned long long", 0)])
@each(TYPES)
def test_a_width_is_followed_through(case, width, count):
    files = case if isinstance(case, dict) else {"kernel.cu": case}
    assert len(findings({name: text.replace("WIDTH", width) for name, text in files.items()})) == count


def test_a_type_from_a_missing_header_is_not_guessed_at():
    assert findings(row_kernel(TYPED.format("library_index"), "#include <library.h>")) == []


@pytest.mark.parametrize(
    ("name", "is_own"), [("string.h", False), ("sys/time.h", False), ("text/string.h", True), ("substring.h", True)]
)
def test_a_project_s_header_does_not_stand_in_for_the_c_library_s(name, is_own):
    project = project_of({"kernel.cu": f"#include <{name}>\n", f"common/{name}": ""})
    assert (ROOT / "common" in project.sources.closure(FILE).values()) == is_own


GIVEN = "x, num_tokens, hidden_size"
GRID = "dim3 grid(2, num_tokens);\n"
ARRAY = f"{GRID}void* args[] = {{&x, &num_tokens, &hidden_size}};\n"
CONFIG = f"{GRID}cudaLaunchConfig_t config = {{}};\nconfig.gridDim = grid;\nconfig.blockDim = 256;\n"
LAUNCHES = {
    "chevrons": f"{GRID}kernel<<<grid, 256>>>({GIVEN});",
    "with a stream": f"{GRID}kernel<<<grid, 256, 0, at::cuda::getCurrentCUDAStream()>>>({GIVEN});",
    "chevrons with spaces": f"{GRID}kernel << <grid, 256>> > ({GIVEN});",
    "over several lines": f"{GRID}kernel\n<<<grid,\n256>>>\n({GIVEN});",
    "qualified": f"{GRID}::kernel<<<grid, 256>>>({GIVEN});",
    "dim3 in place": f"kernel<<<dim3(2, num_tokens), 256>>>({GIVEN});",
    "dim3 with braces in place": f"kernel<<<dim3{{2, num_tokens}}, 256>>>({GIVEN});",
    "dim3 assigned": f"dim3 grid;\ngrid = dim3(2, num_tokens);\nkernel<<<grid, 256>>>({GIVEN});",
    "dim3 by auto": f"const auto grid = dim3(2, num_tokens);\nkernel<<<grid, 256>>>({GIVEN});",
    "two dim3 at once": f"dim3 threads(256), grid(2, num_tokens);\nkernel<<<grid, threads>>>({GIVEN});",
    "through auto": f"{GRID}auto chosen = &kernel;\nchosen<<<grid, 256>>>({GIVEN});",
    "in a lambda": f"{GRID}auto go = [&] {{ kernel<<<grid, 256>>>({GIVEN}); }};\ngo();",
    "in a dispatch": f'{GRID}AT_DISPATCH_FLOATING_TYPES(type, "op", [&] {{ kernel<<<grid, 256>>>({GIVEN}); }});',
    "in a macro": f"#define GO(k) k<<<grid, 256>>>({GIVEN})\n{GRID}GO(kernel);",
    "hipLaunchKernelGGL": f"{GRID}hipLaunchKernelGGL(kernel, grid, dim3(256), 0, 0, {GIVEN});",
    "in parentheses": f"{GRID}hipLaunchKernelGGL((kernel), grid, dim3(256), 0, 0, {GIVEN});",
    "HIP_KERNEL_NAME": f"{GRID}hipLaunchKernelGGL(HIP_KERNEL_NAME(kernel), grid, dim3(256), 0, 0, {GIVEN});",
    "cudaLaunchKernel": f"{ARRAY}cudaLaunchKernel((const void*)kernel, grid, dim3(256), args, 0, nullptr);",
    "hipLaunchKernel": f"{ARRAY}hipLaunchKernel(reinterpret_cast<void*>(&kernel), grid, dim3(256), args, 0, 0);",
    "cudaLaunchKernelEx": f"{CONFIG}CUDA_CHECK(cudaLaunchKernelEx(&config, kernel, {GIVEN}));",
    "a config in braces": (
        f"{GRID}cudaLaunchConfig_t config{{grid, dim3(256)}};\ncudaLaunchKernelEx(&config, kernel, {GIVEN});"
    ),
    "cudaLaunchKernelExC": f"{CONFIG}void* args[] = {{&x, &num_tokens, &hidden_size}};\n"
    "cudaLaunchKernelExC(&config, (void*)kernel, args);",
}


@each(LAUNCHES)
def test_a_launch_is_read_with_its_grid_and_arguments(case):
    text = tall_kernel(launch=case)
    (kernel,) = project_of(text).cuda.kernels_in([FILE])
    (launch,) = kernel.launches
    x, y, z = launch.extents("grid")
    assert (x.number, z.number, launch.extents("block")[0].number) == (2, 1, 256)
    assert y.origin.data.names[0] == "num_tokens"
    assert [argument.origin.data.names[0] for argument in launch.arguments] == GIVEN.split(", ")
    assert (launch.passing is Passing.ARRAY) == ("args" in case)
    assert [finding.rule for finding in findings(text)] == [GRIDS]


HEADS = {
    "static": "static __global__ void",
    "void first": "void __global__",
    "launch bounds": "__global__ void __launch_bounds__(256, 2)",
    "launch bounds first": "__launch_bounds__(256) static __global__ void",
    "extern C": 'extern "C" __global__ void',
    "a macro": "#define KERNEL __global__ void\nKERNEL",
    "an attribute": "[[maybe_unused]] __global__ void",
}


@each(HEADS)
def test_a_kernel_is_found_however_it_is_declared(case):
    assert [finding.kernel for finding in findings(row_kernel(WRAPS).replace("__global__ void", case))] == ["kernel"]


UNREADABLE = {
    "a broken expression": "__global__ void broken(float* x, int n) {\n  x[blockIdx.x * n] = ) 3 +;\n}\n",
    "broken parameters": "__global__ void broken(float* x, , int n = ) {\n  x[blockIdx.x * n] = 0;\n}\n",
    "an unknown macro as a loop": "__global__ void broken(float* x, int n) {\n  EACH(i, n) x[blockIdx.x * n] = @;\n}\n",
}


@each(UNREADABLE)
def test_a_kernel_that_does_not_parse_is_skipped_and_its_neighbour_is_read(case):
    project = project_of(case + row_kernel(WRAPS))
    assert [kernel.id.name for kernel in project.cuda.kernels_in([FILE])] == ["kernel"]
    assert [item.line <= 3 and "parse" in item.reason for item in project.unread] == [True]


def test_a_branch_that_cannot_be_read_is_listed_as_skipped():
    project = project_of(row_kernel("x[\n#if A\n0\n#else\nblockIdx.x * hidden_size\n#endif\n] = 0;"))
    assert len(project.cuda.kernels_in([FILE])) == 1
    assert ["#if branch" in item.reason for item in project.unread] == [True]


HARD_TO_PARSE = {
    "several unknown macros": "_LIB_DEVICE _LIB_FORCEINLINE void step(int n) {}",
    "a braced default": "__device__ void step(int n, Token token = {Status::Again}) {}",
    "a value of another's type": "__device__ void step(int n) { size(decltype(n){}); }",
    "a continued string": '__device__ void step(int n) { asm volatile("{\\n\\\n  nop;\\n\\\r\n}" :: "r"(n)); }',
}


@each(HARD_TO_PARSE)
def test_a_helper_that_trips_the_grammar_is_read(case):
    project = project_of(f"{case}\n__global__ void kernel() {{ step(1); }}\n")
    [kernel] = project.cuda.kernels_in([FILE])
    assert [function.name for function in kernel.views[0].trace.functions] == ["kernel", "step"]
    assert project.unread == []


def test_a_constant_stays_one_where_constexpr_is_defined_away_for_old_compilers():
    old = "#if _MSC_VER < 1900\n#define constexpr\n#endif\n"
    traits = "template <int kRows_> struct Traits { static constexpr int kRows = kRows_; };"
    text = row_kernel("x[blockIdx.x * T::kRows] = 0;", f"{old}{traits}\ntemplate <class T>")
    [kernel] = project_of(text).cuda.kernels_in([FILE])
    assert Op.LOAD not in {value.op for value in kernel.views[0].trace.values}


@pytest.mark.parametrize("mark", ["LIB_KERNEL void", "LIB_GLOBAL void"])
def test_a_kernel_is_known_by_a_macro_that_is_not_in_the_project(mark):
    text = tall_kernel().replace("__global__ void", mark)
    assert reasons(text, GRIDS) == [None]


def test_a_function_that_reads_its_place_in_the_grid_is_device_code():
    text = f"LIB_INLINE void step(float* x, int hidden_size) {{ {WRAPS} }}\n"
    assert [finding.kernel for finding in findings(text, OFFSETS, possible=True)] == ["step"]


def test_a_launch_by_a_wrapper_that_is_not_read_is_reported_with_no_fix():
    text = tall_kernel(launch="start(kernel, dim3(1, num_tokens), dim3(256), 0, x, num_tokens, hidden_size);")
    [kernel] = project_of(text).cuda.kernels_in([FILE])
    assert [launch.passing for launch in kernel.launches] == [Passing.UNSEEN]
    assert reasons(text, GRIDS) == ["it is launched by a function that is not read"]
