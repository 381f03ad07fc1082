"""Generated code past a limit is listed as skipped, and costs its neighbours nothing."""

from pathlib import Path

import pytest

from codemods.project import Project
from codemods.request import Request
from codemods.rules import find_patches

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
