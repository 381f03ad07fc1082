"""Reading a project in parts gives what reading it whole does."""

import os
import pickle
import signal
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from codemods import parts
from codemods.project import Project
from codemods.request import Request
from codemods.rules import RULES
from codemods.search import find_patches, replanned
from patcher.errors import KpatchError
from patcher.processes import run_all

PID = os.getpid()
HEAD = "import triton\nimport triton.language as tl\n"
HELPERS = f"""{HEAD}
@triton.jit
def start(stride):
    return tl.program_id(0) * stride

@triton.jit
def head():
    return tl.program_id(1) + 0

@triton.jit
def twice(x):
    return x + x
"""
KERNEL = f"""{HEAD}from helpers import head, start, twice

@triton.jit
def kernel{{0}}(x_ptr, stride, BLOCK: tl.constexpr):
    tl.store(x_ptr + {{1}} + tl.arange(0, BLOCK), twice(1.0))

def launch(x):
    n_rows, hidden_size = x.shape
    kernel{{0}}[{{2}}](x, x.stride(0), BLOCK=4096)
"""
RACE = """
@triton.jit
def hand_over(data_ptr, flag_ptr):
    if tl.program_id(0) == 0:
        tl.store(data_ptr, 1.0)
        tl.atomic_xchg(flag_ptr, 1, sem="relaxed")
    else:
        while tl.atomic_add(flag_ptr, 0, sem="relaxed") == 0:
            pass
        tl.store(data_ptr + 1, tl.load(data_ptr))
"""
HEADER = """
#define START (blockIdx.x * hidden_size)
__device__ int start(int hidden_size) { return blockIdx.x * hidden_size; }
__device__ int head() { return blockIdx.y; }
"""
NATIVE = """#include "helpers.cuh"
__global__ void kernel{0}(float* x, int hidden_size) {{ x[{1} + threadIdx.x] = 0; }}
void launch{0}(float* x, int num_tokens, int hidden_size) {{ kernel{0}<<<dim3({2}), 64>>>(x, hidden_size); }}
"""
SHAPES = [
    (".py", KERNEL, "start(stride)", "n_rows,"),
    (".py", KERNEL, "start(stride)", "1,"),
    (".py", KERNEL, "tl.program_id(0) * stride", "n_rows,"),
    (".py", KERNEL, "head()", "1, n_rows"),
    (".py", KERNEL, "head()", "1, 2"),
    (".cu", NATIVE, "start(hidden_size)", "num_tokens"),
    (".cu", NATIVE, "start(hidden_size)", "1"),
    (".cu", NATIVE, "START", "num_tokens"),
    (".cu", NATIVE, "START", "1"),
    (".cu", NATIVE, "head()", "1, num_tokens"),
]


def in_turn(tasks):
    return [pickle.loads(pickle.dumps(task())) for task in tasks]


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.sampled_from(SHAPES), min_size=2, max_size=5))
def test_parts_find_what_the_whole_does(shapes):
    texts = {"helpers.py": HELPERS, "helpers.cuh": HEADER}
    texts |= {f"ops{n}{suffix}": text.format(n, *rest) for n, (suffix, text, *rest) in enumerate(shapes)}
    files = {Path("/project", name): text.encode() for name, text in texts.items()}
    request = Request(frozenset(files), fixes=False)
    apart = parts.read_parts(Project(files), request, RULES, [[path] for path in sorted(files)], in_turn)
    whole = find_patches(Project(files), request)
    assert [replace(patch, kernels=set(patch.kernels)) for patch in apart.patches] == [
        replace(patch, kernels=set(patch.kernels)) for patch in whole
    ]


def test_offsets_are_planned_in_their_part_unless_a_race_moves_their_text():
    own = KERNEL.format(0, "tl.program_id(0) * stride", "n_rows,")
    texts = {"helpers.py": HELPERS, "a.py": own, "b.py": own + RACE, "c.py": KERNEL.format(0, "head()", "1, n_rows")}
    files = {Path("/project", name): text.encode() for name, text in texts.items()}
    request = Request(frozenset(files))
    apart = parts.read_parts(Project(files), request, RULES, [[path] for path in sorted(files)], in_turn)
    assert {patch.rule for patch in apart.patches} == set(RULES)
    [planned] = [patch for patch in apart.patches if patch.candidates]
    assert planned.kernels[0].path.name == "a.py"
    assert planned == replanned(planned, Project(files), request)


def test_a_helper_that_another_kernel_needs_narrow_stays_so_when_a_patch_is_planned_again():
    own = NATIVE.format(0, "start(hidden_size)] = x[blockIdx.x * hidden_size + 1", "num_tokens")
    other = NATIVE.format(1, "0", "num_tokens").replace("x[", "library::note(start(hidden_size)); x[")
    texts = {"helpers.cuh": HEADER, "a.cu": own, "b.cu": other}
    files = {Path("/project", name): text.encode() for name, text in texts.items()}
    request = Request(frozenset(files))
    [patch] = find_patches(Project(files), request)
    assert sorted(finding.fixable for finding in patch.findings) == [False, True]
    [candidate, *_] = replanned(patch, Project(files), request).candidates
    assert [path.name for path in candidate.paths] == ["a.cu"]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 400), max_size=30), st.integers(1, 8))
def test_every_file_with_kernels_is_in_one_part(sizes, cores):
    files = {Path(f"/project/{n}.cu"): b"__global__" + b" " * (size * 1000) for n, size in enumerate(sizes)}
    split = parts.split(Project(files), files, cores)
    assert [path for part in split for path in part] == sorted(files)
    assert all(sum(len(files[path]) for path in part[:-1]) <= parts.PART_BYTES for part in split)


@pytest.mark.parametrize(
    ("statement", "name"),
    [
        ("from ..ops import kernel0", "kernel0"),
        ("from pkg import (  # (sorted)\n    kernel0,\n)", "kernel0"),
        ("from pkg import *", "kernel0"),
        ("from pkg import launch, \\\n    kernel0 as other", "other"),
        ("import pkg.ops", "pkg.ops.kernel0"),
        ("from pkg import ops\nheld = ops.kernel0\n@ops.kernel0\ndef other(): ...", "held"),
    ],
)
def test_a_launch_is_found_however_its_kernel_is_imported(statement, name):
    texts = {"pkg/__init__.py": "from .ops import *", "pkg/ops.py": KERNEL.format(0, "tl.program_id(1)", "1,")}
    texts["pkg/sub/user.py"] = f"{statement}\ndef run(x, n_rows):\n    {name}[1, n_rows](x, 1, BLOCK=64)\n"
    files = {Path("/project", name): text.encode() for name, text in texts.items()}
    [patch] = find_patches(Project(files), Request(frozenset(files)))
    assert patch.findings[0].path.name == "user.py"


@pytest.mark.parametrize("use", ["@cute.kernel0\ndef other(): ...", "x.kernel0(kernel0=1)", "limits(x).kernel0"])
def test_a_file_that_cannot_launch_a_kernel_is_not_parsed_for_it(use):
    texts = {"ops.py": KERNEL.format(0, "0", "1,"), "user.py": f"\n{use}\ntable[0](\n"}
    project = Project({Path("/project", name): text.encode() for name, text in texts.items()})
    assert find_patches(project, Request(frozenset(project.files))) == project.unread == []


def test_answers_come_back_in_order_and_failures_are_named():
    assert run_all([lambda n=n: (n, os.getpid() != PID) for n in range(5)]) == [(n, True) for n in range(5)]
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        run_all([lambda: 1 / 0, signal.pause])
    with pytest.raises(KpatchError, match="memory runs out"):
        run_all([lambda: os.kill(os.getpid(), signal.SIGKILL)])
