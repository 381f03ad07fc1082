"""What a rewrite takes to be the same for all threads, or all blocks, is so when the kernel runs on the CPU."""

import random
import shutil
import subprocess

import pytest

from codemods.cuda.dependence import diverging_axes, varies_with_block
from codemods.cuda.values import Effect
from tests.codemods.cuda.snippets import (
    ATOMICS,
    GRIDS,
    OFFSETS,
    changed_lines,
    each,
    flag_kernel,
    project_of,
    reasons,
    row_kernel,
    tall_kernel,
    texts,
)

THREADS, BLOCKS = 6, 4
UNREAD = """
#include <cstdio>
#define __global__
#define __device__
struct { int x, y; } threadIdx, blockIdx;
struct int2 { int x, y; };
int2 make_int2(int x, int y) { return {x, y}; }
int2 unread_pair(int v) { return {v, threadIdx.x}; }
int unread_lane(int v) { return v + threadIdx.x; }
void unread_set(int& v) { v = threadIdx.x + blockIdx.y; }
void unread_fill(int* v) { *v = threadIdx.x + blockIdx.y; }
"""
HELPERS = """
struct Box { int n; int list[2]; };
__device__ int pick(int p, int q) { if (p > 1) { if (q > 1) return 1; } return 2; }
__device__ int pick_else(int p, int q) { if (p > 1) {} else return q; return 2; }
__device__ void set_late(int& v, int p, int q) { if (p > 1) { if (q > 1) return; } v = 3; }
__device__ void set_early(int* v, int p) { if (p > 1) { *v = 5; return; } }
"""
START = "int a = 0, b = 1, row[2] = {0, 2}; int2 two = {0, 1}; Box box; box.n = 1; box.list[0] = 0; box.list[1] = 3;"
PLACES = ["a", "a", "b", "two.x", "box.n", "row[{e} & 1]", "box.list[{e} & 1]", "*(row + ({e} & 1))"]
LEAVES = [
    "0",
    "1",
    "2",
    "3",
    "n",
    "a",
    "a",
    "b",
    "two.x",
    "box.n",
    "row[0]",
    "box.list[0]",
    "threadIdx.x",
    "blockIdx.y",
]
EXPRESSIONS = [
    "({e} + {e})",
    "({e} > {e})",
    "({e} ? {e} : {e})",
    "row[{e} & 1]",
    "box.list[{e} & 1]",
    "make_int2({e}, {e}).x",
    "((int2*)row)->x",
    "pick({e}, {e})",
    "pick_else({e}, {e})",
    "unread_pair({e}).y",
    "unread_lane({e})",
]
STATEMENTS = [
    "{p} = {e};",
    "{p} += {e};",
    "if ({e} > 1) {{ {s} }}",
    "if ({e} > 1) {{ {s} }} else {{ {s} }}",
    "switch ({e}) {{ case 1: {{ {s} }} break; default: {{ {s} }} }}",
    "switch ({e}) {{ case 1: {{ {s} }} case 2: {{ {s} }} }}",
    "switch (n) {{ case 2: if ({e} > 1) break; {{ {s} }} }}",
    "for (int i = 0; i < {e} && i < 3; ++i) {{ {s} }}",
    "for (int i = 0; i < 3; ++i) {{ if ({e} > 1) {{ {s} break; }} }}",
    "for (int i = 0; i < 2; ++i) {{ if ({e} > 1) continue; {s} }}",
    "for (int i = 0; i < 2; ++i) {{ {s} {s} }}",
    "do {{ if ({e} > 1) break; {s} }} while (0);",
    "{{ int i = 0; do {{ {s} }} while (++i < {e} && i < 3); }}",
    "{e} > 1 && ({p} = 3);",
    "{e} > 1 || ({p} = 3);",
    "((int2*)row)->y = {e};",
    "{e} > 1 ? ({p} = 3) : 0;",
    "[&] {{ if ({e} > 1) return; {s} }}();",
    "{{ int& same = {p}; same = {e}; }}",
    "{{ int* at = &{p}; *at = {e}; }}",
    "{{ int* at = {e} > 1 ? &a : &b; *at = 3; }}",
    "set_late({p}, {e}, {e});",
    "set_early(&{p}, {e});",
    "unread_set({p});",
    "unread_fill(&{p});",
    "unread_fill(row);",
]


class Part:
    """Formats as a new random choice each time."""

    def __init__(self, chance, nested, plain, depth):
        self.chance, self.choices, self.depth = chance, nested if depth and chance.random() < 0.6 else plain, depth

    def __format__(self, _):
        return filled(self.chance, self.chance.choice(self.choices), max(self.depth - 1, 0))


def filled(chance, template, depth):
    expression = Part(chance, EXPRESSIONS, LEAVES, min(depth, 1))
    statement = Part(chance, STATEMENTS, STATEMENTS[:2], depth)
    return template.format(e=expression, s=statement, p=Part(chance, PLACES, PLACES, 0))


def bodies(seed, count):
    chance = random.Random(seed)
    ends = ["a", "b", "two.x", "box.n", "row[0]", "row[1]", "box.list[0]"]
    for _ in range(count):
        statements = [filled(chance, chance.choice(STATEMENTS), 1) for _ in range(chance.randint(1, 2))]
        yield f"{' '.join(statements)} *out = {chance.choice(ends)};"


def results(text, count, folder):
    """For each kernel, block and thread, what it stores."""
    kernels = ", ".join(f"kernel{index}" for index in range(count))
    (folder / "all.cpp").write_text(
        f"{UNREAD}{text}int main() {{ void (*kernels[])(int*, int) = {{{kernels}}}; int out;\n"
        f"for (auto kernel : kernels) for (blockIdx.y = 0; blockIdx.y < {BLOCKS}; ++blockIdx.y) {{\n"
        f'for (threadIdx.x = 0; threadIdx.x < {THREADS}; ++threadIdx.x) {{ kernel(&out, 2); printf("%d ", out); }}\n'
        'puts(""); } }\n'
    )
    subprocess.run(["g++", "-w", "all.cpp", "-o", "all"], cwd=folder, check=True)
    rows = [line.split() for line in subprocess.check_output([folder / "all"], text=True).splitlines()]
    return [rows[start : start + BLOCKS] for start in range(0, len(rows), BLOCKS)]


def misjudged(seed, count, folder):
    """The bodies that vary where they are said not to, and how many are rightly said not to."""
    made = list(bodies(seed, count))
    text = HELPERS + "".join(
        f"__global__ void kernel{i}(int* out, int n) {{ {START} {b} }}\n" for i, b in enumerate(made)
    )
    project = project_of(text)
    wrong, uniform = [], 0
    for body, kernel, blocks in zip(
        made, project.cuda.kernels_in(project.files), results(text, count, folder), strict=True
    ):
        stored = [[event for event in kernel.views[0].trace.events if event.effect is Effect.STORE][-1].result]
        if not diverging_axes(stored):
            uniform += 1
            wrong += [f"by thread: {body}"] * any(len(set(threads)) > 1 for threads in blocks)
        if not varies_with_block(stored, [1]):
            wrong += [f"by block: {body}"] * any(threads != blocks[0] for threads in blocks)
    return wrong, uniform


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_what_is_said_not_to_vary_does_not(tmp_path):
    wrong, uniform = misjudged(0, 1500, tmp_path)
    assert wrong == []
    assert uniform > 500


def meeting(declaration):
    """A kernel that returns before a barrier, depending on `n`."""
    return tall_kernel(f"{declaration}\nif (n > blockIdx.y) return;\nx[blockIdx.y] = 1;\n__syncthreads();")


def signalling(declaration):
    """A kernel whose signal needs a barrier, in a branch on `n`."""
    branch = "if (n < 7) {\n  data[threadIdx.x] = 1;\n  if (threadIdx.x == 0) {\n    atomicExch(flag, 1);\n  }\n}"
    text = flag_kernel(f"{declaration}\n{branch}", "while (atomicAdd(flag, 0) == 0) {}\n__threadfence();")
    return text.replace("<<<8, 1>>>", "<<<8, 256>>>")


PER_THREAD = {
    "a vector's field": "int2 at = make_int2(threadIdx.x, 0);\nint n = at.x;",
    "an element": "int table[2] = {0, 9};\nint n = table[threadIdx.x & 1];",
    "an atomic's result": "__shared__ int count;\nint n = atomicAdd(&count, 1);",
    "assembly": 'int n;\nasm("add.u32 %0, %%laneid, %1;" : "=r"(n) : "r"(1));',
    "a library's output": "int n = 0;\ncub::WarpScan<int>(storage).InclusiveSum(1, n);",
}
SHARED_BY_ALL = {
    "a vector's field": "int2 at = make_int2(blockDim.x, 0);\nint n = at.x;",
    "an element": "int table[2] = {0, 9};\nint n = table[blockIdx.x & 1];",
    "shared memory": "__shared__ int n;\nif (threadIdx.x == 0) n = 3;\n__syncthreads();",
}


@each(PER_THREAD)
def test_no_barrier_is_left_to_some_threads(case):
    assert "return before a barrier" in str(reasons(meeting(case), GRIDS))
    assert "not every thread" in str(reasons(signalling(case), ATOMICS))


@each(SHARED_BY_ALL)
def test_a_branch_that_all_threads_take_stops_no_fix(case):
    assert reasons(meeting(case), GRIDS) == [None]
    assert set(reasons(signalling(case), ATOMICS)) == {None}


@pytest.mark.parametrize("row", ["make_int2(blockIdx.y, 0).x", "table[blockIdx.y & 1]"])
def test_a_return_that_depends_on_the_block_ends_only_its_trip(row):
    body = f"int table[2] = {{0, 9}};\nif ({row} == 9) return;\nx[blockIdx.y] = 1;"
    assert f"if ({row.replace('blockIdx.y', 'block_y')} == 9) continue;" in changed_lines(tall_kernel(body), GRIDS)


@each(
    {
        "a break": "for (int i = 0; i < 4; ++i) if (x[i] > 0) { row = blockIdx.x; break; }",
        "a continue": "for (int i = 0; i < 4; ++i) { if (x[i] > 0) { row = blockIdx.x; continue; } x[i] = 0; }",
        "a break in a switch": "switch (hidden_size) { default: if (x[0] > 0) { row = blockIdx.x; break; } }",
        "a case's end": "int last = 0;\nswitch (num_tokens) { default: last = blockIdx.x; case 1: row = last; }",
        "a conditional expression": "x[0] > 0 ? (row = blockIdx.x) : 0;",
        "two tests that look like a template": "row = blockIdx.x;\nx[0] = (row < num_tokens || row >= 7) ? 0 : 1;",
        "a test that is cut short": "row = blockIdx.x;\nx[0] > 0 && (row = 0);",
    }
)
def test_a_value_is_followed_past(case):
    text = row_kernel(f"int row = 0;\n{case}\nx[row * hidden_size] = 1;")
    assert any("(int64_t)row * hidden_size" in line for line in changed_lines(text, OFFSETS))


@pytest.mark.parametrize(
    ("change", "has_gate"),
    [
        ("", True),
        ("atomicAdd(&step, 1);", False),
        ("cub::Scan(1, step);", False),
        ("int other;\n*(x[0] > 0 ? &step : &other) = 9;", False),
    ],
)
def test_no_gate_rests_on_a_variable_that_may_have_changed(change, has_gate):
    text = row_kernel(f"int step = 1;\n{change}\nx[blockIdx.x * hidden_size * step] = 1;")
    assert len(texts(text, OFFSETS)) == 1 + has_gate


@pytest.mark.parametrize(
    ("change", "copied"),
    [
        ("box.list[0] += 1;", ["box"]),
        ("box.rows[0] += blockIdx.y;", ["box"]),
        ("cub::WarpScan<int>(storage).InclusiveSum(1, hidden_size);", ["hidden_size"]),
        ("box.rows[0][1] = 1;", []),
        ('printf("%d %f", hidden_size, __builtin_nontemporal_load(x));', []),
    ],
)
def test_each_trip_starts_with_the_launch_s_own_arguments(change, copied):
    body = f"{change}\nbox.rows[0][blockIdx.y] = box.list[0] + hidden_size;"
    launch = "kernel<<<dim3(1, num_tokens), 256>>>(x, num_tokens, hidden_size, box);"
    text = tall_kernel(body, "struct Box { int list[2]; float* rows[2]; };", launch, "Box box")
    copies = [line for line in changed_lines(text, GRIDS) if line.startswith("auto ")]
    assert copies == [f"auto {name} = {name}_start;" for name in copied]
