"""int64-offsets: what is left alone, what changes, and what has no automatic fix."""

import pytest

from codemods.findings import Confidence
from tests.codemods.cuda.snippets import (
    INCLUDES,
    OFFSETS,
    candidates,
    changed_lines,
    each,
    findings,
    reasons,
    row_kernel,
)

INDEX = "int i = blockIdx.x * hidden_size;\nx[i] = 0;\n"
WIDE_INDEX = "int64_t i = (int64_t)blockIdx.x * hidden_size;"
WRAPS = "x[blockIdx.x * hidden_size] = 0;"


def flat_kernel(launch, above=""):
    """A kernel with one thread for each element, whose launch truncates their count."""
    return (
        f"{INCLUDES}{above}\n__global__ void kernel(float* x, int numel) {{\n"
        "  int i = blockIdx.x * blockDim.x + threadIdx.x;\n  if (i < numel) x[i] = 0;\n}\n"
        f"void launch(float* x, int64_t numel) {{\n  int blocks = (numel + 255) / 256;\n  {launch}\n}}\n"
    )


LEFT_ALONE = {
    "a GPU's rank": row_kernel("x[rank * num_tokens] = 0;", extra="int rank"),
    "a request's draft tokens": row_kernel("x[blockIdx.x * num_draft_tokens] = 0;", extra="int num_draft_tokens"),
    "a page table's row for each request": row_kernel(
        "x[(batch - 1) * page_table_stride] = 0;", extra="int batch, int page_table_stride"
    ),
    "a wide right operand": row_kernel("x[blockIdx.x * size_t(hidden_size)] = 0;"),
    "a wide literal first": row_kernel("x[1LL * blockIdx.x * hidden_size] = 0;"),
    "sizeof first": row_kernel("((char*)x)[sizeof(float) * blockIdx.x * hidden_size] = 0;"),
    "a thread's index": row_kernel("x[threadIdx.x * hidden_size] = 0;"),
    "a small constant": row_kernel("x[blockIdx.x * 4 + 1] = 0;"),
    "a product that is only stored": row_kernel("x[blockIdx.x] = blockIdx.x * hidden_size;"),
    "a hash": row_kernel("x[(blockIdx.x * 2654435761u) >> 24] = 0;"),
    "a remainder by fast division": row_kernel(
        "unsigned n = blockIdx.x, high = __umulhi(n, magic);\nx[n - ((high + n) >> shift) * hidden_size] = 0;",
        extra="unsigned magic, unsigned shift",
    ),
    "a remainder by fast division of over 2^31": row_kernel(
        "unsigned n = blockIdx.x * 200, high = __umulhi(n, magic);\nx[n - ((high + n) >> shift) * hidden_size] = 0;",
        extra="unsigned magic, unsigned shift",
    ),
    "a count of indices": (
        "__global__ void kernel(int* ids, int64_t n) {\n"
        "  int i = blockIdx.x * 256 + threadIdx.x;\n  if (i < n) ids[i] = 0; }\n"
        "void launch(Tensor ids) { kernel<<<(ids.numel() + 255) / 256, 256>>>(ids.data_ptr<int>(), ids.numel()); }\n"
    ),
    "an extent that is named for heads": (
        "__global__ void kernel(float* x, int H) { x[blockIdx.x % H * 16384] = 0; }\n"
        "void launch(tensor* t) { int64_t H = t->ne[1]; kernel<<<t->ne[2] * H, 64>>>(t->data, H); }\n"
    ),
    "an extent that is also a stride": (
        "__global__ void kernel(float* x, int hidden, int block_size) {\n"
        "  int stride = block_size;\n  x[hidden * stride] = 0; }\n"
        "void launch(Tensor x) {\n"
        "  int block_size = x.size(3);\n  kernel<<<1, 64>>>(x.data_ptr(), x.size(1), block_size); }\n"
    ),
    "a count of tiles": row_kernel(
        "int total_tiles = num_tokens * (hidden_size / 128);\n"
        "for (int tile = blockIdx.x; tile < total_tiles; tile += gridDim.x) x[tile] = 0;"
    ),
    "a division by a ratio": (
        "__global__ void kernel(float* x, int size, int hidden_size) { x[blockIdx.x / (size / hidden_size)] = 0; }\n"
        "void launch(Tensor x, int num_tokens) { kernel<<<num_tokens, 64>>>(x.data_ptr(), f(), x.size(-1)); }\n"
    ),
    "a masked product": row_kernel("x[(blockIdx.x * hidden_size) & 1023] = 0;"),
    "a ring of few rows": row_kernel("x[blockIdx.x % 8 * hidden_size] = 0;"),
    "a clamped row": row_kernel("x[min(blockIdx.x, 15u) * hidden_size] = 0;"),
    "a guarded row": row_kernel(f"if (blockIdx.x < 64) {WRAPS}"),
    "dynamic shared memory": row_kernel(
        "extern __shared__ float s[];\nfloat* p = s;\np[blockIdx.x * hidden_size] = 0;"
    ),
    "a fixed grid": row_kernel(WRAPS, launch="kernel<<<32, 256>>>(x, num_tokens, hidden_size);"),
    "a launch that is checked to fit": row_kernel(
        WRAPS,
        launch="assert((int64_t)num_tokens * hidden_size <= INT_MAX);\n"
        "kernel<<<num_tokens, 256>>>(x, num_tokens, hidden_size);",
    ),
    "host code": "void fill(float* x, int num_tokens, int hidden_size) { x[num_tokens * hidden_size - 1] = 0; }",
}


@each(LEFT_ALONE)
def test_is_left_alone(case):
    assert findings(case, OFFSETS) == []


CHECKS = {
    "TORCH_CHECK(x.size(0) <= 16)": True,
    "CHECK_LE(x.size(0), 16)": True,
    "CHECK_GT(16, x.size(0))": True,
    'RuntimeCheck(x.size(0) < 16, "too many")': True,
    "CHECK_GE(x.size(0), 16)": False,
    "CHECK_LE(other.size(0), 16)": False,
    "CHECK_LE(x.size(0), other.size(0))": False,
    "if (x.size(1) == 1) CHECK_LE(x.size(0), 16)": False,
    "CHECK_LE(x.size(0), 16); x = other": False,
    "report(x.size(0) < 16)": False,
}


@pytest.mark.parametrize(("check", "bounds"), CHECKS.items(), ids=CHECKS)
def test_a_check_bounds_a_size_that_is_read_again(check, bounds):
    text = (
        f"__global__ void kernel(float* x, int hidden_size) {{ {WRAPS} }}\n"
        f"void launch(Tensor x, Tensor other) {{\n  {check};\n  int num_tokens = x.size(0);\n"
        "  kernel<<<num_tokens, 256>>>(x.data_ptr<float>(), x.size(1));\n}\n"
    )
    assert len(findings(text, OFFSETS)) == (0 if bounds else 1)


CHANGED = {
    "a moved pointer": (
        row_kernel("x += blockIdx.x * hidden_size;\n*x = 0;"),
        ["x += (int64_t)blockIdx.x * hidden_size;"],
    ),
    "an element's address": (
        row_kernel("float* row = &x[blockIdx.x * hidden_size];\nrow[0] = 0;"),
        ["float* row = &x[(int64_t)blockIdx.x * hidden_size];"],
    ),
    "a wide local of a narrow product": (
        row_kernel("size_t i = blockIdx.x * hidden_size;\nx[i] = 0;"),
        ["size_t i = (int64_t)blockIdx.x * hidden_size;"],
    ),
    "sizeof last": (
        row_kernel("((char*)x)[blockIdx.x * hidden_size * sizeof(float)] = 0;"),
        ["((char*)x)[(int64_t)blockIdx.x * hidden_size * sizeof(float)] = 0;"],
    ),
    "a shift": (row_kernel("x[blockIdx.x << 12] = 0;"), ["x[(int64_t)blockIdx.x << 12] = 0;"]),
    "multiplied in place": (
        row_kernel("int i = blockIdx.x;\ni *= hidden_size;\nx[i] = 0;"),
        ["int64_t i = blockIdx.x;"],
    ),
    "assigned later": (
        row_kernel("int i;\ni = blockIdx.x * hidden_size;\nx[i] = 0;"),
        ["int64_t i;", "i = (int64_t)blockIdx.x * hidden_size;"],
    ),
    "unsigned int": (
        row_kernel("const unsigned int i = blockIdx.x * hidden_size;\nx[i] = 0;"),
        ["const uint64_t i = (int64_t)blockIdx.x * hidden_size;"],
    ),
    "a narrowing cast": (
        row_kernel("x[(int)(blockIdx.x * hidden_size)] = 0;"),
        ["x[(int64_t)((int64_t)blockIdx.x * hidden_size)] = 0;"],
    ),
    "a conditional": (
        row_kernel("int i = threadIdx.x ? blockIdx.x * hidden_size : 0;\nx[i] = 0;"),
        ["int64_t i = threadIdx.x ? (int64_t)blockIdx.x * hidden_size : 0;"],
    ),
    "rounded down by a mask": (
        row_kernel("x[(blockIdx.x * hidden_size) & ~3] = 0;"),
        ["x[((int64_t)blockIdx.x * hidden_size) & ~3] = 0;"],
    ),
    "__ldg": (
        row_kernel("x[0] = __ldg(x + blockIdx.x * hidden_size);"),
        ["x[0] = __ldg(x + (int64_t)blockIdx.x * hidden_size);"],
    ),
    "a lambda's parameter": (
        row_kernel("auto clear = [&](int i) { x[i] = 0; };\nclear(blockIdx.x * hidden_size);"),
        ["auto clear = [&](int64_t i) { x[i] = 0; };", "clear((int64_t)blockIdx.x * hidden_size);"],
    ),
    "a reference parameter": (
        row_kernel(
            "int i;\nfind(i, hidden_size);\nx[i] = 0;", "__device__ void find(int& o, int n) { o = blockIdx.x * n; }"
        ),
        ["__device__ void find(int64_t& o, int n) { o = (int64_t)blockIdx.x * n; }", "int64_t i;"],
    ),
    "a helper's prototype": (
        row_kernel("clear(x, blockIdx.x * hidden_size);", "__device__ void clear(float*, int);")
        + "__device__ void clear(float* x, int i) { x[i] = 0; }\n",
        [
            "__device__ void clear(float*, int64_t);",
            "clear(x, (int64_t)blockIdx.x * hidden_size);",
            "__device__ void clear(float* x, int64_t i) { x[i] = 0; }",
        ],
    ),
    "the file's own kind of cast": (
        row_kernel("x[blockIdx.x * hidden_size] = static_cast<float>(num_tokens);"),
        ["x[static_cast<int64_t>(blockIdx.x) * hidden_size] = static_cast<float>(num_tokens);"],
    ),
    "no stdint": (row_kernel(WRAPS).replace(INCLUDES, ""), ["x[(long long)blockIdx.x * hidden_size] = 0;"]),
    "std::max": (
        row_kernel(INDEX + "x[std::max(i, 1)] = 1;"),
        [WIDE_INDEX, "x[std::max(i, (int64_t)1)] = 1;"],
    ),
    "a count passed by its address": (
        flat_kernel(
            "int n = numel;\n  void* args[] = {&x, &n};\n  cudaLaunchKernel((void*)kernel, blocks, 256, args);"
        ),
        [
            "__global__ void kernel(float* x, int64_t numel) {",
            "int64_t i = (int64_t)blockIdx.x * blockDim.x + threadIdx.x;",
            "int64_t n = numel;",
        ],
    ),
}


@each(CHANGED)
def test_is_widened(case):
    before, after = case
    assert changed_lines(before, OFFSETS) == after


@each(CHANGED)
def test_a_second_run_finds_nothing_after_any_candidate(case):
    after = candidates(case[0], OFFSETS)
    assert after
    assert [findings(files, OFFSETS) for files in after] == [[]] * len(after)


@pytest.mark.parametrize(
    ("quotient", "helper_changes"),
    [("(__umulhi(n, magic) + n) >> 3", False), ("(__umulhi(by, magic) + n) >> 3", True), ("n >> 3", True)],
)
def test_an_unsigned_difference_is_widened_at_its_source_unless_it_is_a_remainder(quotient, helper_changes):
    helper = f"__device__ unsigned rest(unsigned n, unsigned magic, unsigned by) {{ return n - ({quotient}) * by; }}"
    body = "unsigned row = rest(blockIdx.x, magic, by);\nx[row * hidden_size] = 0;"
    lines = changed_lines(row_kernel(body, helper, "unsigned magic, unsigned by"), OFFSETS)
    assert any("__device__" in line for line in lines) == helper_changes
    assert ("x[(int64_t)row * hidden_size] = 0;" in lines) != helper_changes


NO_FIX = {
    "shared memory": (row_kernel("__shared__ int i;\ni = blockIdx.x * hidden_size;\nx[i] = 0;"), "shared memory"),
    "declared with a pointer": (row_kernel("int i = blockIdx.x * hidden_size, *p;\nx[i] = 0;"), "with a pointer"),
    "its address": (row_kernel(INDEX + "keep(&i);"), "address of i"),
    "written by assembly": (row_kernel(INDEX + 'asm("add.s32 %0, %0, 1;" : "+r"(i));'), "assembly writes i"),
    "in braces": (row_kernel(INDEX + "int2 pair = {i, 0};"), "initialises a 32-bit field"),
    "an unread function": (row_kernel(INDEX + "library::note(i);"), "passed to note"),
    "an unseen format": (row_kernel(INDEX + "printf(format, i);", extra="const char* format"), "format"),
    "a signed difference against an unsigned": (
        row_kernel("int t = blockIdx.x;\nint i = t * hidden_size - 1;\nx[i] = i < limit;", extra="unsigned limit"),
        "compared with an unsigned",
    ),
    "a helper's address": (
        row_kernel(
            "clear(x, blockIdx.x * hidden_size);",
            "__device__ void clear(float* x, int i) { x[i] = 0; }\n__device__ auto table = clear;",
        ),
        "used as a pointer",
    ),
    "a prototype in other words": (
        flat_kernel("kernel<<<blocks, 256>>>(x, numel);", "__global__ void kernel(float*, int32_t);"),
        "another way",
    ),
    "a kernel in a table": (
        flat_kernel("kernel<<<blocks, 256>>>(x, numel);") + "void* table[] = {(void*)kernel};\n",
        "not read as a launch",
    ),
    "a typed pointer": (
        flat_kernel("void (*chosen)(float*, int) = kernel;\n  chosen<<<blocks, 256>>>(x, numel);"),
        "through a pointer",
    ),
    "a field passed by its address": (
        flat_kernel(
            "kernel<<<blocks, 256>>>(x, numel);\n  Sizes s;\n  void* args[] = {&x, &s.n};\n"
            "  cudaLaunchKernel((void*)kernel, 1, 256, args);",
            "struct Sizes { int n; };",
        ),
        "passed by its address",
    ),
    "pasted text": (
        row_kernel("TYPE(32) i = blockIdx.x * hidden_size;\nx[i] = 0;", "#define TYPE(n) int##n##_t i0; int##n##_t"),
        "macro puts together",
    ),
}


@each(NO_FIX)
def test_has_no_automatic_fix(case):
    text, reason = case
    assert reason in str(reasons(text, OFFSETS))
    assert candidates(text, OFFSETS) == []


def test_a_helper_outside_the_given_paths_is_not_changed():
    files = {
        "kernel.cu": row_kernel("clear(x, blockIdx.x * hidden_size);", '#include "clear.cuh"'),
        "clear.cuh": "__device__ void clear(float* x, int i) { x[i] = 0; }\n",
    }
    assert "clear.cuh would have to change too" in reasons(files, OFFSETS, only=["kernel.cu"])[0]
    assert reasons(files, OFFSETS) == [None]


def test_a_macro_that_is_used_outside_the_given_paths_is_not_changed():
    user = row_kernel("x[START] = 0;", '#include "start.h"')
    files = {"start.h": "#define START (blockIdx.x * hidden_size)\n", "kernel.cu": user, "other.cu": user}
    assert "other.cu uses it" in reasons(files, OFFSETS, only=["kernel.cu", "start.h"])[0]


def test_what_needs_a_giant_dimension_is_only_possible():
    text = row_kernel("int token = blockIdx.x;\nx[token * 4] = 0;")
    assert findings(text, OFFSETS) == []
    assert [finding.confidence for finding in findings(text, OFFSETS, possible=True)] == [Confidence.POSSIBLE]


CALL = "<<<num_tokens, 256>>>(x, num_tokens, hidden_size);"


def test_the_second_candidate_chooses_the_width_at_launch():
    assert changed_lines(row_kernel(INDEX), OFFSETS, 1) == [
        "template <typename offset_t>",
        "offset_t i = (offset_t)blockIdx.x * hidden_size;",
        "if (1.0 * hidden_size * num_tokens < INT_MAX && hidden_size >= 0) {",
        f"kernel<int>{CALL}",
        "} else {",
        f"kernel<int64_t>{CALL}",
    ]


def test_the_width_goes_before_a_template_s_own_parameters():
    lines = changed_lines(row_kernel(INDEX, "template <class T, int N = 2>", launch=f"kernel<float>{CALL}"), OFFSETS, 1)
    assert lines[0] == "template <typename offset_t, class T, int N = 2>"
    assert lines[-1] == f"kernel<int64_t, float>{CALL}"


ONLY_WIDE = {
    "a loaded index": row_kernel("x[token_ids[blockIdx.x] * hidden_size] = 0;", extra="int* token_ids"),
    "an argument with an effect": row_kernel(INDEX, launch="kernel<<<num_tokens, 256>>>(x, 0, hidden_size++);"),
    "a prototype": row_kernel(INDEX, "__global__ void kernel(float* x, int num_tokens, int hidden_size);"),
    "extern C": row_kernel(INDEX, 'extern "C"'),
    "in an extern C block": row_kernel(INDEX, 'extern "C" {') + "}\n",
    "an attribute set by name": row_kernel(INDEX, launch=f"cudaFuncSetAttribute(kernel, a, 1);\nkernel{CALL}"),
    "no launch": row_kernel(INDEX, launch="return;"),
}


@each(ONLY_WIDE)
def test_the_width_cannot_be_chosen_at_launch(case):
    assert len(candidates(case, OFFSETS)) == 1


def test_a_count_that_a_launcher_s_parameter_cuts_down_is_reported_there():
    text = """
__global__ void fill(float* x, int size) {
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < size; i += gridDim.x * blockDim.x) x[i] = 1;
}
void start(float* x, int size) {
  size /= 8;
  fill<<<36, 512>>>(x, size);
}
void run(torch::Tensor out) { start(out.data_ptr<float>(), out.numel()); }
"""
    assert (5, "size") in [(finding.line, finding.subject) for finding in findings(text, OFFSETS)]
