"""Generated code past a limit is listed as skipped, and costs its neighbours nothing."""

from pathlib import Path

import pytest

from codemods.project import Project
from codemods.request import Request
from codemods.search import find_patches

TRITON = """
import triton
import triton.language as tl

@triton.jit
def {name}(x_ptr, stride):
    o = tl.program_id(0) + stride
    {body}

def launch_{name}(x):
    {name}[(x.shape[0]{grid},)](x, x.stride(0))
"""
CUDA = """
#define D(a) (a + a)
__global__ void {name}(float* x, int hidden_size) {{ int o = blockIdx.x + hidden_size; {body} }}
void launch_{name}(float* x, int num_tokens, int hidden_size) {{ {name}<<<num_tokens{grid}, 1>>>(x, hidden_size); }}
"""
STORE = "tl.store(x_ptr + tl.program_id(0) * stride + tl.arange(0, 4096), 0)"
ORDINARY = {
    ".py": (TRITON, STORE),
    ".cu": (CUDA, "x[blockIdx.x * hidden_size] = 0;"),
}
CASES = {
    "long chain": (".py", "o = o + 1; " * 4000 + "tl.store(x_ptr + o * stride, 0)", ""),
    "squaring": (".py", "o = o * o; " * 40 + "tl.store(x_ptr + o, 0)", ""),
    "many overflows": (".py", f"{STORE}; " * 1001, ""),
    "long grid": (".py", "pass", " + 1" * 6000),
    "squaring in C++": (".cu", "o = o * o; " * 40 + "x[o] = 0;", ""),
    "nested loops in C++": (".cu", "for (int i = 0; i < hidden_size; i++) " * 40 + "o += i; x[o] = 0;", ""),
    "brackets in C++": (".cu", f"x[{'(' * 5000}o{')' * 5000}] = 0;", ""),
}


def read(texts):
    project = Project({Path("/project", name): text.encode() for name, text in texts.items()})
    return project, find_patches(project, Request(frozenset(project.files)))


@pytest.mark.parametrize(("suffix", "body", "grid"), CASES.values(), ids=CASES)
def test_is_skipped_alone(suffix, body, grid):
    template, ordinary = ORDINARY[suffix]
    texts = {"huge": template.format(name="huge", body=body, grid=grid)}
    texts["usual"] = template.format(name="usual", body=ordinary, grid="")
    project, patches = read({name + suffix: text for name, text in texts.items()})
    assert [patch.kernels[0].name for patch in patches] == ["usual"]
    assert [(item.path.stem, "too " in item.reason) for item in project.unread] == [("huge", True)]


@pytest.mark.parametrize(("rows", "wraps"), [(280_000, True), (1000, False)])
def test_a_launch_with_literal_sizes_is_taken_at_its_word(rows, wraps):
    kernel = "__global__ void add(float* x, int cols) { x[blockIdx.x * cols + threadIdx.x] += 1; }"
    _, patches = read({"main.cu": f"{kernel}\nvoid run(float* x) {{ add<<<{rows}, 256>>>(x, 16384); }}"})
    assert [bool(patch.candidates) for patch in patches] == [True] * wraps


def chain(link, last, length=12):
    """Functions `f0` to `fN`, last first. Each but the last calls the next."""
    return last.format(length) + "".join(link.format(i, i + 1) for i in reversed(range(length)))


def triton(body="pass", grid="(1,)", before=""):
    text = TRITON.format(name="kernel", body=body, grid="").replace("(x.shape[0],)", grid)
    return text.replace("@triton.jit", before + "@triton.jit")


def cuda(body, before=""):
    return before + CUDA.format(name="kernel", body=body, grid="")


TALL = "(1, x.shape[0])"
JIT = "@triton.jit\ndef f{}(x_ptr, stride):\n    "
DEVICE = "__device__ void f{}(float* x, int hidden_size) "
LIFTED = {
    "Triton helpers": {
        "k.py": triton("f0(x_ptr, stride)", "(x.shape[0],)", chain(JIT + "f{}(x_ptr, stride)\n", JIT + STORE + "\n"))
    },
    "host helpers": {
        "k.py": triton(grid="f0(x)", before=chain("def f{}(x): return f{}(x)\n", f"def f{{}}(x): return {TALL}\n"))
    },
    "a long host helper": {
        "k.py": triton(grid="f(x)", before="def f(x):\n" + "    y = 1\n" * 90 + f"    return {TALL}\n")
    },
    "many callers": {
        "k.py": triton()
        + "def _go(x, grid): kernel[grid](x, 1)\n"
        + "".join(f"def use{i}(x): _go(x, {TALL})\n" for i in range(6))
    },
    "aliases": {"k.py": triton() + chain("f{} = wrap(f{})\n", "f{} = kernel\n") + f"def go(x): f0[{TALL}](x, 1)\n"},
    "re-exports": {
        "k.py": triton("f0(x_ptr, stride)", "(x.shape[0],)", "from m0 import f0\n"),
        **{f"m{i}.py": f"from m0 import *\nfrom m{i + 1} import *\n" for i in range(6)},
        "m6.py": "import triton\nimport triton.language as tl\n" + JIT.format(0) + STORE,
    },
    "C++ helpers": {
        "k.cu": cuda(
            "f0(x, hidden_size);",
            chain(DEVICE + "{{ f{}(x, hidden_size); }}\n", DEVICE + "{{ x[blockIdx.x * hidden_size] = 0; }}\n"),
        )
    },
    "C++ launches": {
        "k.cu": "__global__ void kernel(float* x, int cols) { x[blockIdx.x * cols] = 0; }\n"
        + "".join(
            f"void run{n}(float* x) {{ kernel<<<{n}, 1>>>(x, 16384); }}\n" for n in (1, 2, 3, 4, 280_000, 5, 6, 7, 8)
        )
    },
}


@pytest.mark.parametrize("texts", LIFTED.values(), ids=LIFTED)
def test_a_fault_is_found_however_far_away(texts):
    project, patches = read(texts)
    assert ([patch.kernels[0].name for patch in patches], project.unread) == (["kernel"], [])


def overloads(body):
    return "".join(f"struct S{i};\n__device__ void put(S{i}* x, int i) {{ {body} }}\n" for i in range(5))


PUT = "__device__ void put(float* x, int i) { x[i] = 0; }\n"
OUTER = "__device__ void outer(float* x, int i) { put(x, i); }\n"
LIBRARY = PUT + OUTER + "__device__ void top(float* x, int i) { outer(x, i); }\n"
CUT = {
    "4 overloads": lambda index: {"k.cu": cuda(f"put(x, {index}); put(x, {index});", overloads("x[i] = 0;"))},
    "8 times": lambda index: {"k.cu": cuda(f"outer(x, {index}); " * 10, PUT + OUTER)},
    "include path": lambda index: {"k.cu": cuda(f"top(x, {index});", "#include <lib.h>\n"), "include/lib.h": LIBRARY},
    "12 headers": lambda index: {
        "k.cu": cuda(f"put(x, {index});", "".join(f'#include "lib/h{i}.h"\n' for i in range(13))),
        **{f"lib/h{i}.h": PUT for i in range(13)},
    },
}


@pytest.mark.parametrize("limit", CUT)
def test_a_limit_is_named_once_if_it_may_hide_an_access(limit):
    project, _ = read(CUT[limit]("o"))
    assert [(item.kernel, item.unread, limit in item.reason) for item in project.unread] == [("kernel", True, True)]
    assert read(CUT[limit]("threadIdx.x"))[0].unread == []


def test_host_helpers_that_multiply_are_cut_short_aloud():
    helpers = chain("def f{0}(x): return f{1}(x) + f{1}(x)\n", "def f{}(x): return 1\n", length=30)
    project, _ = read({"k.py": triton(grid="(f0(x),)", before=helpers)})
    assert [(item.kernel, "2,000 calls" in item.reason) for item in project.unread] == [("kernel", True)]


def test_a_helper_that_does_not_parse_is_listed_with_the_kernel():
    project, _ = read({"k.cu": cuda("put(x, o);", '#include "h.h"\n'), "h.h": PUT.replace("= 0", "= ) 3 +")})
    assert [(item.path.name, "put does not parse, at h.h:1" in item.reason) for item in project.unread] == [
        ("k.cu", True)
    ]
