"""Patched kernels are run on the CPU, where they touch the addresses that exact arithmetic gives.

A shim stands in for CUDA and records addresses, so no size needs memory. One program holds a whole batch of kernels.
"""

import re
import shutil
import subprocess
from dataclasses import dataclass

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.codemods.cuda.snippets import GRIDS, INCLUDES, OFFSETS, findings, row_kernel, tall_kernel, texts

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")

SHIM = r"""
#include <cstddef>
#include <cstdint>
#include <climits>
#include <cstdio>
#define __global__
#define __device__
struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
dim3 blockIdx, threadIdx, gridDim, blockDim;
namespace exact { struct { long x, y, z; } blockIdx, threadIdx, gridDim, blockDim; }

// CUDA has these overloads and no others, so a mix of widths does not compile.
#define MIN(A, B) auto min(A a, B b) { return a < b ? a : b; }
#define MINS(T) MIN(T, T) MIN(T, unsigned T) MIN(unsigned T, T) MIN(unsigned T, unsigned T)
MINS(int) MINS(long) MINS(long long)

struct Runaway {};
int accesses;
struct Element { void operator=(long value) { printf("=%ld", value); } };
struct Tensor {
  long start = 0;
  Tensor operator+(long by) const { return {start + by}; }
  void operator+=(long by) { start += by; }
  Element operator[](long index) const {
    if (++accesses > 400) throw Runaway();
    printf(" %ld", start + index);
    return {};
  }
};

// Along x, only the ends and the middle are run.
unsigned next(unsigned at, unsigned count) {
  return at < 2 || at + 2 >= count ? at + 1 : at < count / 2 ? count / 2 : count - 2;
}
template <class Kernel> void run(dim3 grid, dim3 block, unsigned cap, Kernel kernel) {
  if (grid.y > cap || grid.z > cap) return (void)printf(" invalid");
  gridDim = grid, blockDim = block;
  for (unsigned z = 0; z < grid.z; ++z)
    for (unsigned y = 0; y < grid.y; ++y)
      for (unsigned x = 0; x < grid.x; x = next(x, grid.x))
        for (unsigned thread = 0; thread < block.x; thread += block.x > 1 ? block.x - 1 : 1) {
          blockIdx = dim3(x, y, z), threadIdx = dim3(thread, 0, 0), accesses = 0;
          exact::blockIdx = {x, y, z}, exact::threadIdx = {thread, 0, 0};
          exact::gridDim = {grid.x, grid.y, grid.z}, exact::blockDim = {block.x, 1, 1};
          try { kernel(); } catch (Runaway) { printf(" runaway"); }
        }
}
"""
LOW_CAP = 3


def for_cpu(text, cap=65535):
    text = text.replace(INCLUDES, "").replace("float*", "Tensor").replace("65535", str(cap))
    return re.sub(
        r"(kernel(?:<[\w, ]+>)?)<<<(.*?)>>>(\(.*?\));", rf"run(\2, {cap}, [&] {{ \1\3; }});", text, flags=re.S
    )


def with_exact_integers(text):
    builtins = "".join(f"using exact::{name};\n" for name in ("blockIdx", "threadIdx", "gridDim", "blockDim"))
    return builtins + re.sub(r"\b(?:int|unsigned)\b", "long", re.sub(r"(?<=\d)u\b", "", text))


def accesses_of(programs, sizes, folder):
    """For each program and then each size, its accesses in sorted order."""
    spaces = "".join(f"namespace n{index} {{\n{text}}}\n" for index, text in enumerate(programs))
    launches = ", ".join(f"[](int a, int b) {{ n{index}::launch({{}}, a, b); }}" for index in range(len(programs)))
    calls = "".join(f'launch({rows}, {columns}); puts("");' for rows, columns in sizes)
    main = (
        f"void (*launches[])(int, int) = {{{launches}}};\nint main() {{ for (auto launch : launches) {{ {calls} }} }}"
    )
    (folder / "batch.cpp").write_text(SHIM + spaces + main)
    command = ["g++", "-std=c++17", "-fwrapv", "-w", "batch.cpp", "-o", "batch"]
    built = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    output = subprocess.run([folder / "batch"], capture_output=True, text=True, check=True, timeout=60).stdout
    lines = iter(output.splitlines())
    return [{size: sorted(next(lines).split()) for size in sizes} for _ in programs]


def drawn(strategy, count):
    """The same examples each time. They are collected first, since compiling one at a time is too slow."""
    found = {}

    @settings(
        max_examples=count,
        derandomize=True,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=[*HealthCheck],
    )
    @given(strategy)
    def collect(text):
        found[text] = None

    collect()
    return sorted(found, key=len)


@dataclass(frozen=True)
class Run:
    text: str
    candidates: list[str]
    right: dict
    original: dict
    patched: list[dict]

    def faults(self, candidate, sizes):
        """Where a candidate goes wrong, as text to read."""
        chosen = list(zip(self.candidates, self.patched, strict=True))[candidate : candidate + 1]
        wrong = ((text, size) for text, got in chosen for size in sizes if got[size] != self.right[size])
        return [f"wrong at {size}:\n{text}" for text, size in wrong][:1]


def run_all(originals, rule, sizes, folder):
    patched = [texts(text, rule) if findings(text, rule) else [] for text in originals]
    cap, programs = LOW_CAP if rule == GRIDS else 65535, []
    for text, candidates in zip(originals, patched, strict=True):
        right = for_cpu(with_exact_integers(text) if rule == OFFSETS else text)
        programs += [right, *(for_cpu(version, cap) for version in (text, *candidates))]
    results = iter(accesses_of(programs, sizes, folder))
    return {
        text: Run(text, candidates, next(results), next(results), [next(results) for _ in candidates])
        for text, candidates in zip(originals, patched, strict=True)
    }


def assert_none(faults):
    assert not faults, f"{len(faults)} kernels, of which the shortest are\n" + "\n".join(faults[:3])


SMALL = [(1, 300), (5, 256), (1000, 4099)]
# On either side of where 31 and 32 bits run out, for offsets of up to a few times the tensor's size.
BORDER = [(2**shift + step, 2**16 - 1) for shift in range(12, 17) for step in (-1, 0, 3)]
SIZES = [*SMALL, *BORDER, (2**24 - 3, 2**17 - 5)]
TYPES = st.sampled_from(["int", "unsigned", "auto", "const int"])
ROWS = [
    "blockIdx.x",
    "(int)blockIdx.x",
    "num_tokens - 1 - blockIdx.x",
    "blockIdx.x / 2",
    "min((int)blockIdx.x, num_tokens)",
]
PRODUCTS = [
    "row * hidden_size",
    "hidden_size * row + col",
    "(row + 1) * hidden_size - 1 - col",
    "(row - 1) * hidden_size + hidden_size",
    "col - 1 + row * hidden_size + 1",
    "(row * 2 + 1) * (hidden_size / 2)",
    "row * (hidden_size - col)",
    "row * 4096 + col",
]
# None of these makes a value negative, though a part of one may be.
STEPS = [
    "{} + col",
    "{} / 2",
    "{} / hidden_size * hidden_size",
    "{} % hidden_size + row * hidden_size",
    "{0} - {0} % 4",
    "{} + (col - 3) + 3",
    "{} + (threadIdx.x - 3) + 3",
    "({} - 1) + 1",
    "min({0}, {0} + 1)",
    "{} >> 1",
    "{} * 2",
    "(col ? {} : 0)",
    "same({})",
    "plus({}, col)",
]
USES = [
    "x[{}] = 1;",
    "(x + {})[col] = 1;",
    "x += {};\nx[0] = 1;",
    "put(x, {});",
    "for (int k = 0; k < 3; ++k) x[{} + k] = 1;",
    "for (int i = {0}; i < {0} + hidden_size; i += hidden_size / 2) x[i] = 1;",
    "int at = {};\nfor (int k = 0; k < 3; ++k, at += hidden_size) x[at] = 1;",
]
HELPERS = {
    "same": "template <class T> __device__ T same(T value) { return value; }\n",
    "plus": "__device__ int plus(int a, int b) { return a + b; }\n",
    "put": "__device__ void put(float* p, unsigned at) { p[at] = 1; }\n",
}


@st.composite
def offset_kernels(draw):
    lines = [f"{draw(TYPES)} row = {draw(st.sampled_from(ROWS))};", f"{draw(TYPES)} col = threadIdx.x;"]
    value = draw(st.sampled_from(PRODUCTS))
    for index, step in enumerate([*draw(st.lists(st.sampled_from(STEPS), max_size=3)), draw(st.sampled_from(USES))]):
        if draw(st.booleans()):
            lines.append(f"{draw(TYPES)} v{index} = {value};")
            value = step.format(f"v{index}")
        else:
            value = step.format(f"({value})")
    body = "\n".join([*lines, value])
    return row_kernel(body, "".join(text for name, text in HELPERS.items() if f"{name}(" in body))


INDEX = "unsigned i = blockIdx.x * hidden_size + threadIdx.x;\n"
# These rely on unsigned arithmetic, so the original is the only reference, and only at small sizes.
MODULAR = {
    "an index that also seeds a hash": INDEX + "x[i] = (i * 2654435761u) >> 24;",
    "an index that is also shifted out": INDEX + "x[i] = (i << 28) >> 28;",
    "a complement": INDEX + "x[i] = ~i / 2;",
    "a range test by one comparison": INDEX + "if (i - 2 < 600u) x[i] = 1;",
    "a range test by a cast": (
        "int i = blockIdx.x * hidden_size;\nif ((unsigned)(i - 2) < num_tokens * hidden_size) x[i] = 1;"
    ),
    "a marker of all ones": INDEX + "if (threadIdx.x) i = -1;\nif (i != 0xffffffffu) x[i] = 1;",
    "a step back that is held unsigned": "unsigned back = -1;\nx[blockIdx.x * hidden_size + 1 + back] = 1;",
    "a difference that is held unsigned": "unsigned d = threadIdx.x - 1;\nx[blockIdx.x * hidden_size + d + 1] = 1;",
    "a row before the first": "auto before = blockIdx.x - 1;\nx[before * hidden_size + hidden_size] = 1;",
    "a difference that is read as signed": INDEX + "int before = i - 1;\nif (before >= 0) x[before] = 1;",
    "a signed half of a difference": INDEX + "int d = i - 8;\nx[i] = d / 2;",
}
EXACT = {
    "an unsigned mask": INDEX + "x[i] = 1;\nx[i & ~3u] = 2;",
    "a flat index": (
        "int i = blockIdx.x * hidden_size + threadIdx.x;\nx[i % hidden_size * num_tokens + i / hidden_size] = 1;"
    ),
    "backwards from the end": "int row = blockIdx.x;\nx[-row * hidden_size] = 1;",
    "a limit that is reached": (
        "int end = (blockIdx.x + 1) * hidden_size;\nfor (int i = end - 2; i <= end; ++i) x[i] = 1;"
    ),
    "a loop that counts down": (
        "int first = blockIdx.x * hidden_size;\nfor (int i = first + 2; i >= first; --i) x[i] = 1;"
    ),
    "two names at once": "int a = blockIdx.x * hidden_size, b = a + 1;\nx[a] = 1;\nx[b] = 2;",
    "an array of offsets": (
        "int at[2];\nat[0] = blockIdx.x * hidden_size;\nx[at[0]] = 1;\nx[blockIdx.x * hidden_size] = 2;"
    ),
}


@pytest.fixture(scope="module")
def offsets(tmp_path_factory):
    return run_all(drawn(offset_kernels(), 200), OFFSETS, SIZES, tmp_path_factory.mktemp("offsets")).values()


@pytest.fixture(scope="module")
def named_offsets(tmp_path_factory):
    bodies = [*MODULAR.values(), *EXACT.values()]
    return run_all([row_kernel(body) for body in bodies], OFFSETS, SIZES, tmp_path_factory.mktemp("named"))


def test_what_wraps_is_patched(offsets):
    wrapping = [run for run in offsets if run.original != run.right]
    assert len(wrapping) > len(offsets) / 2
    assert_none([run.text for run in wrapping if not findings(run.text, OFFSETS)])
    assert sum(bool(run.candidates) for run in wrapping) > 0.9 * len(wrapping)


@pytest.mark.parametrize("candidate", [0, 1], ids=["wide", "chosen at launch"])
def test_a_patch_changes_nothing_where_nothing_wraps(offsets, candidate):
    fitting = ((run, [size for size in SIZES if run.original[size] == run.right[size]]) for run in offsets)
    assert_none([fault for run, sizes in fitting for fault in run.faults(candidate, sizes)])


def test_a_patch_is_exact_where_the_original_wraps(offsets):
    assert_none([fault for run in offsets for fault in run.faults(0, SIZES)])


def test_the_narrow_arm_is_exact_whenever_it_is_chosen(offsets):
    gated = [run for run in offsets if len(run.candidates) == 2 and run.patched[0] == run.right]
    assert len(gated) > len(offsets) / 4
    assert_none([fault for run in gated for fault in run.faults(1, SIZES)])


def test_the_narrow_arm_is_exact_for_negative_arguments(tmp_path):
    products = [
        "row * hidden_size",
        "(row + 1) * hidden_size - col",
        "row * hidden_size / 2",
        "col - row * hidden_size",
        "(row - hidden_size) / 3 * hidden_size",
        "(row - 7 * hidden_size) % (col + 1000) * row * 4096",
        "row * (hidden_size - num_tokens)",
    ]
    kernels = [row_kernel(f"int row = blockIdx.x, col = threadIdx.x;\nx[{product}] = 1;") for product in products]
    sizes = [(rows, sign * columns) for rows, columns in SIZES for sign in (1, -1)]
    runs = run_all(kernels, OFFSETS, sizes, tmp_path).values()
    assert all(len(run.candidates) == 2 for run in runs)
    assert_none([fault for run in runs for fault in run.faults(1, sizes)])


def test_renaming_changes_neither_the_edits_nor_the_condition():
    names = {"row": "token", "col": "lane", "num_tokens": "n_rows", "hidden_size": "d_model"}

    def renamed(text):
        return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), text)

    def places(text):
        return [(finding.line, finding.confidence) for finding in findings(text, OFFSETS)]

    alike = [text for text in drawn(offset_kernels(), 20) if places(text) == places(renamed(text)) != []]
    assert len(alike) > 10
    for text in alike:
        assert texts(renamed(text), OFFSETS) == [*map(renamed, texts(text, OFFSETS))]


@pytest.mark.parametrize("body", MODULAR.values(), ids=MODULAR)
def test_a_patch_keeps_what_relies_on_unsigned_arithmetic(named_offsets, body):
    run = named_offsets[row_kernel(body)]
    assert findings(run.text, OFFSETS)
    changed = (any(got[size] != run.original[size] for size in SMALL) for got in run.patched)
    assert_none([text for text, differs in zip(run.candidates, changed, strict=True) if differs])


@pytest.mark.parametrize("body", EXACT.values(), ids=EXACT)
def test_a_named_shape_is_exact_once_patched(named_offsets, body):
    run = named_offsets[row_kernel(body)]
    assert findings(run.text, OFFSETS)
    assert_none(run.faults(0, SIZES) + run.faults(1, SIZES))


GRID_SIZES = [(1, 4), (LOW_CAP, 4), (LOW_CAP + 1, 4), (11, 5)]
GIVEN = "(x, num_tokens, hidden_size);"
LAUNCH = f"kernel<<<grid, 2>>>{GIVEN}"
HOSTS = {
    "in place": f"kernel<<<dim3(2, num_tokens), 2>>>{GIVEN}",
    "z": f"dim3 grid(1, 2, num_tokens);\n{LAUNCH}",
    "both axes": f"const dim3 grid(1, num_tokens, num_tokens + 1);\n{LAUNCH}",
    "members": f"dim3 grid;\ngrid.y = num_tokens;\n{LAUNCH}",
    "a member that grows": f"dim3 grid(1, num_tokens);\ngrid.y *= 2;\n{LAUNCH}",
    "a member that is set under an if": f"dim3 grid(1, 2);\nif (hidden_size > 4) grid.y = num_tokens;\n{LAUNCH}",
    "a copy": f"dim3 first(1, num_tokens);\ndim3 grid = first;\n{LAUNCH}",
    "a size that changes": f"int rows = num_tokens;\ndim3 grid(1, rows);\nrows = 1;\n{LAUNCH}",
    "a size that is hidden": f"int rows = num_tokens;\ndim3 grid(1, rows);\n{{\n  int rows = 1;\n  {LAUNCH}\n}}",
    "the grid as an argument": "dim3 grid(1, num_tokens);\nkernel<<<grid, 2>>>(x, grid.y, hidden_size);",
    "twice": f"dim3 grid(1, num_tokens);\n{LAUNCH}\ngrid.y = 2;\n{LAUNCH}",
    "under an if": f"dim3 grid(1, num_tokens);\nif (hidden_size > 4)\n  {LAUNCH}\nelse\n  x[-1] = 0;",
}
RARE_HOSTS = {
    "a size that changes after each launch": f"dim3 grid(1, num_tokens);\nfor (int i = 0; i < 2; ++i) {{\n  {LAUNCH}\n"
    "  num_tokens += 1;\n}",
    "a masked size": f"dim3 grid(1, num_tokens & (num_tokens + 16));\n{LAUNCH}",
    "a conditional size": f"dim3 grid(1, hidden_size > 4 ? num_tokens : 1, num_tokens);\n{LAUNCH}",
    "a field that changes": (
        f"struct {{ int rows; }} p;\np.rows = num_tokens;\ndim3 grid(1, p.rows);\np.rows = 1;\n{LAUNCH}"
    ),
    "a copy that is read": f"dim3 grid(1, num_tokens);\ndim3 copy = grid;\nx[-1] = copy.y;\n{LAUNCH}",
    "a grid that is read through a pointer": f"dim3 grid(1, num_tokens);\ndim3* p = &grid;\nx[-1] = p->y;\n{LAUNCH}",
}
STATEMENTS = {
    "a size": "x[block] = gridDim.y * 100 + gridDim.z;",
    "a return for some blocks": "if (block % 3 == 1) return;",
    "a return for some threads": "if (threadIdx.x == 1) return;",
    "a return after a store": "x[block] = 2;\nif (threadIdx.x == 0) return;",
    "a return in an else": "if (block % 4) {\n  x[block] = 3;\n} else {\n  return;\n}",
    "a return in a loop": "for (int k = 0; k < 3; ++k) {\n  if (k == block % 5) return;\n  x[block] = k;\n}",
    "a return in a switch": "switch (block % 4) {\n  case 1: return;\n  default: break;\n}",
    "a return in a lambda": "[&] {\n  if (block % 2) return;\n  x[blockIdx.y] = 4;\n}();",
    "a flag that a branch sets": "bool skip = false;\nif (block % 4 == 2) skip = true;\nif (skip) return;",
    "a moved pointer": "x += blockIdx.y;",
    "a changed count": "hidden_size -= 1;",
    "a count that is stepped": "++hidden_size;",
    "a helper": "x[row() + 1] = 5;",
    "a parameter that a helper changes": "bump(hidden_size);",
}
RARE_STATEMENTS = {
    "a parameter changed through a reference": "int& size = hidden_size;\nsize += 1;",
    "a parameter that a lambda changes": "auto grow = [&] { hidden_size += 1; };\ngrow();",
    "a flag that a switch sets": "int skip = 0;\nswitch (block % 4) {\n  case 1: skip = 1;\n}\nif (skip) return;",
    "a count of trips": "int trips = 0;\nfor (int k = 0; k < block % 4; ++k) ++trips;\nif (trips == 1) return;",
    "a flag in an array": "int at[1];\nat[0] = block % 4;\nif (at[0] == 1) return;",
    "a flag that a helper returns": "if (odd(block)) return;",
    "a flag through a pointer": "int at;\nint* p = &at;\n*p = block % 4;\nif (at == 1) return;",
    "a return that a goto skips": "if (block % 4 != 1) goto work;\nreturn;\nwork:;",
    "a return after a loop with a break": (
        "int k = 0;\nfor (; k < 3; ++k) if (k == block % 4) break;\nif (k == 1) return;"
    ),
    "its own loop over y": "for (int r = blockIdx.y; r < 2 * num_tokens; r += gridDim.y) x[r] = 6;",
}
GRID_HELPERS = {
    "row": "__device__ int row() { return blockIdx.y + gridDim.y; }\n",
    "bump": "__device__ void bump(int& n) { n += 1; }\n",
    "odd": "__device__ bool odd(int n) {\n  if (n % 2) return true;\n  return false;\n}\n",
}


def grid_kernel(statements, host):
    first = "const int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;"
    body = "\n".join([first, *statements, "x[block] = num_tokens * 100 + hidden_size;"])
    return tall_kernel(body, "".join(text for name, text in GRID_HELPERS.items() if f"{name}(" in body), host)


LOOPED = {name: grid_kernel([], host) for name, host in (HOSTS | RARE_HOSTS).items()}
LOOPED |= {name: grid_kernel([text], HOSTS["in place"]) for name, text in (STATEMENTS | RARE_STATEMENTS).items()}


@pytest.fixture(scope="module")
def named_grids(tmp_path_factory):
    return run_all(list(LOOPED.values()), GRIDS, GRID_SIZES, tmp_path_factory.mktemp("grids"))


@pytest.mark.parametrize("text", LOOPED.values(), ids=LOOPED)
def test_a_looped_kernel_visits_each_block_once(named_grids, text):
    run = named_grids[text]
    assert "invalid" in run.original[GRID_SIZES[-1]]
    assert findings(text, GRIDS)
    assert_none(run.faults(0, GRID_SIZES) + run.faults(1, GRID_SIZES))


def test_a_generated_looped_kernel_visits_each_block_once(tmp_path):
    statements = st.lists(st.sampled_from([*STATEMENTS.values()]), min_size=2, max_size=4, unique=True)
    kernels = drawn(st.builds(grid_kernel, statements, st.sampled_from([*HOSTS.values()])), 60)
    runs = run_all(kernels, GRIDS, GRID_SIZES, tmp_path).values()
    assert sum(len(run.candidates) == 2 for run in runs) > len(runs) / 2
    assert_none([fault for run in runs for candidate in (0, 1) for fault in run.faults(candidate, GRID_SIZES)])
