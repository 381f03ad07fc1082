"""The jobs that a GPU would be sent hold what their checks need."""

import contextlib
import math
import re
import shutil
import struct
import subprocess

import pytest

from codemods.core.integers import GRID_YZ_LIMIT
from codemods.patches import Edit
from codemods.priors.model import SizeModel
from codemods.project import Project
from patcher.verify.cuda.arguments import NoLaunch, arguments_of
from patcher.verify.cuda.building import Builder
from patcher.verify.cuda.changes import Change
from patcher.verify.cuda.checker import Check
from patcher.verify.cuda.jobs import PERIOD, Fill
from patcher.verify.cuda.ptx import entries
from patcher.verify.cuda.units import unit_of
from patcher.verify.messages import Machine, Result
from patcher.verify.verdicts import Evidence, Verdict
from tests.codemods.cuda.snippets import ATOMICS, GRIDS, OFFSETS, flag_kernel, row_kernel, tall_kernel, texts

pytestmark = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")

DECLARED = """\
#include <cstddef>
#include <cstdint>
#include <cstdio>
constexpr int kRank = 3;
enum Mode { kSum };
enum class Small : uint8_t { kOne };
struct Inner { short a; double b; };
struct Pair { int a, b; };
struct alignas(16) Aligned { int a; };
template <class I> struct Strides { I row; char tag; };
"""
# The members of each struct, and what follows its name.
STRUCTS = {
    "padding": "{ char a; int64_t b; short c; float* d; bool e; }",
    "several names at once": "{ int a, *b, c; float d; }",
    "nested": "{ char a; Inner b; char c; }",
    "a base": ": Pair { char c; double d; }",
    "arrays": "{ char a; int b[3]; int64_t c[2]; }",
    "an array of structs": "{ char a; Inner b[2]; }",
    "vectors": "{ char a; float4 b; int2 c; float3 d; dim3 e; }",
    "a template": "{ Strides<int> a; Strides<int64_t> b; }",
    "methods and constants": "{ static constexpr int k = 1; using T = short; T a; int f() { return 0; } int b = 2; }",
    "an enum": "{ char a; Mode b; char c; }",
}
# These may be declined, but must not be laid out wrongly.
HARDER = {
    "an array with a named length": "{ int a[kRank]; int b; int64_t c; }",
    "a short array with a named length": "{ char a[kRank]; char b; int64_t c; }",
    "a small enum": "{ Small a; char b; int64_t c; }",
    "an aligned member": "{ int a; alignas(8) int b; int64_t c; }",
    "an aligned struct": "{ int a; Aligned b; }",
    "a union": "{ union { int a; float b; }; int c; int64_t d; }",
    "bit fields": "{ int a : 4; int b : 4; int64_t c; }",
    "a field in an #if": "{\n#ifdef ABSENT\n  short a;\n#endif\n  short b;\n  int64_t c;\n}",
}


@pytest.fixture(scope="module")
def builder():
    with Builder() as builder:
        yield builder


@pytest.fixture(scope="module")
def layouts(builder, tmp_path_factory):
    """For each struct, the offset and size of its members as planned and as compiled. None where there is no plan."""
    file, cases = tmp_path_factory.mktemp("layouts") / "kernel.cu", STRUCTS | HARDER
    types = DECLARED + "".join(f"struct S{index} {body};\n" for index, body in enumerate(cases.values()))
    file.write_text(types + "".join(f"__global__ void k{index}(S{index} s) {{}}\n" for index in range(len(cases))))
    analysis = Project({file: file.read_bytes()}).cuda
    compiled = {entry.name: entry for entry in entries(builder.build(unit_of(analysis, file), {}, "sm_90").ptx)}
    found, queries = dict.fromkeys(cases), []
    for index, (name, kernel) in enumerate(zip(cases, analysis.kernels_in([file]), strict=True)):
        with contextlib.suppress(NoLaunch):
            slots = [a.slot for a in arguments_of(analysis.sources, kernel.views[0], compiled[kernel.id.name])]
            found[name] = {slot.name: (slot.offset, struct.calcsize(slot.format)) for slot in slots}, {}
            queries += [(name, f"S{index}", slot.name) for slot in slots]
    # A member that does not exist, or has no address, comes out as -1.
    probe = """\
#define SHOW(S, MEMBER) [](auto s) { \\
  if constexpr (requires { &MEMBER; }) printf("%td %zu\\n", (char*)&MEMBER - (char*)&s, sizeof MEMBER); \\
  else puts("-1 -1"); }(S());
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(8) int2 { int x, y; };
struct float3 { float x, y, z; };
struct dim3 { unsigned x, y, z; };
"""
    shows = "".join(
        f"SHOW({owner}, {re.sub(r'[.]([0-9]+)', lambda m: f'[{m[1]}]', path)})\n" for _, owner, path in queries
    )
    file.with_name("probe.cpp").write_text(f"{probe}{types}int main() {{\n{shows}}}\n")
    subprocess.run(["g++", "-std=c++20", "-w", "probe.cpp", "-o", "probe"], cwd=file.parent, check=True)
    lines = subprocess.run([file.with_name("probe")], capture_output=True, text=True, check=True).stdout.splitlines()
    for (name, _, path), line in zip(queries, lines, strict=True):
        found[name][1][path] = tuple(map(int, line.split()))
    return found


@pytest.mark.parametrize("name", STRUCTS)
def test_a_struct_is_laid_out_as_the_compiler_does(layouts, name):
    planned, compiled = layouts[name]
    assert len(planned) > 1
    assert planned == compiled


@pytest.mark.parametrize("name", HARDER)
def test_a_harder_struct_is_laid_out_rightly_or_not_at_all(layouts, name):
    planned, compiled = layouts[name] or ({}, {})
    assert planned == compiled


@pytest.fixture(scope="module")
def plan(builder, tmp_path_factory):
    """The evidence for a candidate, and the jobs that were sent to a worker that passes them all."""
    files = {}

    def jobs(text, rule, candidate=0, runs_all=True, patched=None, cures_all=True):
        if text not in files:
            files[text] = tmp_path_factory.mktemp("plan") / "kernel.cu"
            files[text].write_text(text)
        before, sent = Project({files[text]: text.encode()}), []
        after = before.edited([Edit(files[text], 0, len(text), patched or texts(text, rule)[candidate])])
        (kernel,) = before.cuda.kernels_in([files[text]])

        def run(job):
            sent.append(job)
            return Result(Evidence(Verdict.VERIFIED), ran=frozenset(range(len(job.lines) * runs_all)))

        change = Change(kernel, after.cuda.named(kernel.id), before, after, SizeModel(), cures_all, rule == ATOMICS)
        machine = Machine(None, "a GPU", arch="sm_90")
        return Check(change, builder, machine, run, contextlib.nullcontext()).evidence(2.0), sent

    return jobs


ROWS = row_kernel("int i = blockIdx.x * hidden_size + threadIdx.x;\nif (threadIdx.x < hidden_size) x[i] = 1;")
TALL = tall_kernel(
    "x[((int64_t)blockIdx.z * gridDim.y + blockIdx.y) * 32 + threadIdx.x] = 1;",
    launch="kernel<<<dim3(1, num_tokens, num_rows), 32>>>(x, num_tokens, hidden_size, num_rows);",
    extra="int num_rows",
)


def test_trials_fit_the_original_and_give_both_versions_the_same(plan):
    evidence, (job,) = plan(ROWS, OFFSETS)
    assert (evidence.verdict, job.max_slowdown, job.race, job.oversized) == (Verdict.VERIFIED, 2.0, None, ())
    assert [line for _, line in job.lines] == [4]
    assert len(job.trials) > 1
    for trial in (*job.trials, *job.timings):
        sizes = trial.original.scalars
        assert sizes["num_tokens"] * sizes["hidden_size"] < 2**31
        assert (trial.patched.scalars, trial.patched.grid) == (sizes, (sizes["num_tokens"], 1, 1))
    blocks = [math.prod(trial.original.grid) for trial in job.timings]
    assert blocks == sorted(blocks)
    assert blocks[-1] > 10_000


def first_scalars(plan, body, extra):
    _, (job,) = plan(row_kernel(f"int i = blockIdx.x * hidden_size + threadIdx.x;\n{body}", extra=extra), OFFSETS)
    return job.trials[0].original.scalars


def test_a_size_that_is_also_a_subscript_is_not_zero(plan):
    body = "const int own[2] = {1, num_tokens};\nx[dim] = 0;\nif (threadIdx.x < dim / 2) x[i] = own[axis];"
    scalars = first_scalars(plan, body, "int dim, int axis")
    assert scalars["dim"] > 1
    assert scalars["axis"] == 0


def test_a_padding_leaves_its_window_inside_the_tensor(plan):
    body = "int from = (int)threadIdx.x - p;\nif (from >= 0 && from < q) x[i] = (int)blockIdx.x - q;"
    scalars = first_scalars(plan, body, "int p, int q")
    assert scalars["p"] == 0
    assert scalars["q"] > 1


def test_a_witness_wraps_by_whole_periods_and_its_control_does_not_wrap(plan):
    def last_offset(window):
        return (window.first[0] + window.count[0] - 1) * window.launch.scalars["hidden_size"]

    _, (job,) = plan(ROWS, OFFSETS)
    assert job.witnesses
    for witness in job.witnesses:
        assert last_offset(witness.far_original) == last_offset(witness.far_patched) > 2**32
        assert (last_offset(witness.far_original) - last_offset(witness.near)) % PERIOD == 0
        assert witness.control is None or last_offset(witness.control) < 2**31
        assert (witness.far_original.launch.program, witness.far_patched.launch.program) == (0, 1)


@pytest.mark.parametrize(
    ("old", "new", "cures_all", "tried"),
    [
        ("blockIdx.x * hidden_size", "(int)blockIdx.x * hidden_size", False, True),
        ("x[i] = 1", "x[(int64_t)i] = 1", True, True),
        ("x[i] = 1", "x[(int64_t)i] = 1", False, False),
    ],
    ids=["rewritten", "claimed", "left"],
)
def test_an_offset_that_still_wraps_gets_a_witness_unless_the_patch_leaves_it(plan, old, new, cures_all, tried):
    _, (job,) = plan(ROWS, OFFSETS, patched=ROWS.replace(old, new), cures_all=cures_all)
    assert {witness.blames_patch for witness in job.witnesses} == ({True} if tried else set())


def test_a_width_chosen_at_launch_is_narrow_in_trials_and_wide_in_witnesses(plan):
    def argument(launch):
        return re.search(r"kernelI(\w)E", job.programs[launch.program].entry)[1]

    _, (job,) = plan(ROWS, OFFSETS, candidate=1)
    # In a mangled name, i is int and l is long.
    assert {(argument(trial.patched), argument(trial.wide)) for trial in job.trials} == {("i", "l")}
    assert {argument(witness.far_patched.launch) for witness in job.witnesses} == {"l"}


def test_a_changed_line_that_never_runs_is_not_verified(plan):
    evidence, _ = plan(ROWS, OFFSETS, runs_all=False)
    assert evidence.verdict is Verdict.COMPILED
    assert "no launch was found that runs `int64_t i" in evidence.reason


@pytest.mark.parametrize("candidate", [0, 1], ids=["always looped", "chosen at launch"])
def test_a_loop_is_tried_under_low_caps_and_past_the_limit_on_each_axis(plan, candidate):
    _, (job,) = plan(TALL, GRIDS, candidate)
    looping = {trial.patched.program for trial in job.oversized}
    assert job.trials
    for trial in job.trials:
        assert trial.patched.grid == trial.original.grid
        assert [launch.grid for launch in trial.others] == [(1, 1, 1), (1, 2, 2)]
        assert all(launch.scalars == trial.patched.scalars and {launch.program} == looping for launch in trial.others)
        assert (trial.patched.program in looping) == (candidate == 0)
    for axis, trial in zip((1, 2), job.oversized, strict=True):
        assert trial.original.grid[axis] > trial.patched.grid[axis] == GRID_YZ_LIMIT
        assert (trial.patched.scalars["grid_y"], trial.patched.scalars["num_rows"]) == trial.original.grid[1:]


def test_a_flag_starts_at_zero_and_its_blocks_run_together(plan):
    _, (job,) = plan(flag_kernel("*flag = 1;", "while (!*flag) {}", flag="volatile int* flag"), ATOMICS)
    assert not job.race.serial
    assert job.race.stress
    assert [name for name, data in job.trials[0].buffers.items() if data.fill is Fill.ZEROS] == ["flag"]


LONG = tall_kernel(
    "x[(int64_t)blockIdx.y * hidden_size] = gridDim.y;",
    launch="kernel<<<dim3(1, num_rows), 1>>>(x, num_tokens, hidden_size, 0);",
    extra="int64_t num_rows",
)


@pytest.mark.parametrize(("text", "rule"), [(ROWS, OFFSETS), (LONG, GRIDS)], ids=["offsets", "grid"])
def test_a_narrow_arm_with_the_original_s_code_has_no_time_budget(plan, text, rule):
    evidence, jobs = plan(text, rule, candidate=1)
    assert evidence.same_code
    assert {job.max_slowdown for job in jobs} == {math.inf}


def test_a_narrow_arm_with_other_code_is_held_to_its_budget(plan):
    evidence, jobs = plan(ROWS, OFFSETS, patched=texts(ROWS, OFFSETS)[1].replace("x[i] = 1", "x[i] = 2"))
    assert not evidence.same_code
    assert {job.max_slowdown for job in jobs} == {2.0}


def test_a_loop_whose_counter_is_chosen_at_launch_gets_an_oversized_grid(plan):
    _, (job,) = plan(LONG, GRIDS, candidate=1)
    assert {"ILb0Ej" in job.programs[trial.patched.program].entry for trial in job.trials} == {True}
    assert {"ILb1El" in job.programs[trial.patched.program].entry for trial in job.oversized} == {True}


def test_a_named_condition_picks_the_narrow_arm_in_trials(plan):
    text = row_kernel("int row = blockIdx.x;\nx[row * (2 * hidden_size + 1) + row * num_tokens] = 1;")
    named = texts(text, OFFSETS)[1]
    assert "fits_int32" in named
    _, (job,) = plan(text, OFFSETS, patched=named)
    assert {"kernelIiE" in job.programs[trial.patched.program].entry for trial in job.trials} == {True}
    assert {"kernelIlE" in job.programs[own.far_patched.launch.program].entry for own in job.witnesses} == {True}
