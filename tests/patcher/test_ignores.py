import itertools
import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from codemods.project import Project
from codemods.request import Request
from codemods.search import find_patches, unused_ignores

FIXTURES = Path(__file__).parents[2] / "fixtures"
OFFSETS = "kpatch: ignore[int64-offsets]"
TRITON = """\
import triton
import triton.language as tl

{above_decorator}
@triton.jit  {decorator}
def gather(x_ptr, ids_ptr, out_ptr, x_stride, out_stride, n_cols, BLOCK: tl.constexpr):  {header}
    row = tl.program_id(0)
    cols = tl.arange(0, BLOCK)
    token = tl.load(ids_ptr + row).to(tl.int32)
    {above}
    x = tl.load(x_ptr + token * x_stride + cols, mask=cols < n_cols)  {load}
    tl.store(
        out_ptr + row * out_stride + cols, x, mask=cols < n_cols
    )  {store}


def launch(x, ids, out):
    n_rows, n_cols = out.shape
    gather[(n_rows,)](x, ids, out, x.stride(0), out.stride(0), n_cols, BLOCK=triton.next_power_of_2(n_cols))
"""
CUDA = """\
#include <cstdint>
{above_decorator}
template <typename T>  {decorator}
__global__ void gather(const T* x, const int* ids, T* out,  {header}
                       int hidden_size) {{
  const int token = ids[blockIdx.x];
  const int row = blockIdx.x;
  {above}
  const T value = x[token * hidden_size + threadIdx.x];  {load}
  out[row * hidden_size + threadIdx.x] =
      value;  {store}
}}

void launch(const float* x, const int* ids, float* out, int num_tokens, int hidden_size) {{
  gather<<<num_tokens, 256>>>(x, ids, out, hidden_size);
}}
"""
PLACES = ("above_decorator", "decorator", "header", "above", "load", "store")
both_languages = pytest.mark.parametrize("name", ["k.py", "k.cu"])


def source(name, **comments):
    template, sign = (TRITON, "#") if name.endswith(".py") else (CUDA, "//")
    return template.format(**{place: f"{sign} {comments[place]}" if place in comments else "" for place in PLACES})


def read(name, text):
    path = Path("/project", name)
    project, request = Project({path: text.encode()}), Request(frozenset([path]))
    return project, find_patches(project, request), unused_ignores(project, request)


def reported(patches):
    return sorted(finding.message.split()[0] for patch in patches for finding in patch.findings)


@both_languages
@settings(max_examples=25, derandomize=True, deadline=None)
@given(places=st.sets(st.sampled_from(PLACES)), newline=st.sampled_from(["\n", "\r\n"]), bom=st.booleans())
def test_a_comment_covers_its_statement_or_its_kernel(name, places, newline, bom):
    text = source(name, **dict.fromkeys(places, f"{OFFSETS} a table of fixed size, café"))
    _, patches, unused = read(name, "\ufeff" * bom + text.replace("\n", newline))
    left = ["row"] * ("store" not in places) + ["token"] * places.isdisjoint({"above", "load"})
    assert reported(patches) == (left if places.isdisjoint(PLACES[:3]) else [])
    assert unused == []


@both_languages
def test_an_ignored_offset_gets_no_cast(name):
    text = source(name, load=OFFSETS)
    project, (patch,), _ = read(name, text)
    after = project.edited_sources(patch.candidates[0].edits)[0].text
    changed = [line for line in after.splitlines() if line not in text.splitlines()]
    assert changed and all("row" in line and "token" not in line for line in changed)
    assert not patch.cures_all
    assert read(name, after)[1:] == ([], [])


@both_languages
@pytest.mark.parametrize(
    ("comment", "rule"),
    [("kpatch: ignore[grid-stride]", "grid-stride"), ("kpatch: ignore[int64]", "int64"), ("kpatch: ignore", "")],
)
def test_another_rule_or_none_covers_nothing(name, comment, rule):
    _, patches, unused = read(name, source(name, load=comment))
    assert reported(patches) == ["row", "token"]
    assert [ignore.rule for ignore in unused] == [rule]


@both_languages
def test_each_rule_of_a_list_counts_on_its_own(name):
    _, patches, unused = read(name, source(name, load="kpatch:ignore[grid-stride, int64-offsets]"))
    assert (reported(patches), [ignore.rule for ignore in unused]) == (["row"], ["grid-stride"])


@pytest.mark.parametrize(("name", "statement"), [("k.py", f'"# {OFFSETS}"'), ("k.cu", f'printf("// {OFFSETS}");')])
def test_a_string_is_no_comment(name, statement):
    text = source(name, above="here").replace("# here", statement).replace("// here", statement)
    _, patches, unused = read(name, text)
    assert (reported(patches), unused) == (["row", "token"], [])


def test_a_comment_on_a_possible_finding_is_not_unused():
    text = source("k.py", load=OFFSETS).replace("tl.load(ids_ptr + row).to(tl.int32)", "row % 16")
    assert read("k.py", text)[2] == []
    assert len(read("k.py", text.replace("token * x_stride", "token"))[2]) == 1


def commented(text, findings, rule, sign):
    lines = text.split("\n")
    for line in {finding.line for finding in findings}:
        lines[line - 1] += f"  {sign} kpatch: ignore[{rule}]"
    return "\n".join(lines)


@pytest.mark.parametrize(
    ("language", "rule"), list(itertools.product(["triton", "cuda"], ["grid-stride", "release-atomics"]))
)
def test_grids_and_atomics_are_ignored_where_they_are_reported(language, rule):
    tried = 0
    for file in sorted(FIXTURES.glob(f"{language}/{rule}/*/before/*.{'py' if language == 'triton' else 'cu'}"))[-3:]:
        findings = [f for patch in read(file.name, file.read_text())[1] for f in patch.findings if f.rule == rule]
        if findings and "\\\n" not in file.read_text():
            text = commented(file.read_text(), findings, rule, "#" if language == "triton" else "//")
            _, patches, unused = read(file.name, text)
            assert ([patch for patch in patches if patch.rule == rule], unused) == ([], [])
            tried += 1
    assert tried


def test_half_a_protocol_is_not_patched():
    (file,) = FIXTURES.glob("triton/release-atomics/relaxed-flag/before/*.py")
    (patch,) = [patch for patch in read(file.name, file.read_text())[1] if patch.rule == "release-atomics"]
    (left,) = read(file.name, commented(file.read_text(), patch.findings[:1], patch.rule, "#"))[1]
    assert [finding.no_fix for finding in left.findings] == ["its fix includes a line that a comment ignores"]
    assert left.candidates == ()


def test_unused_comments_are_listed_and_leave_the_status_alone(kpatch, repo):
    shutil.rmtree(repo / "ops")
    (repo / "k.py").write_text(source("k.py", header=OFFSETS, load="kpatch: ignore[grid-stride]"))
    done = kpatch("check")
    assert (done.returncode, done.stdout.splitlines()[0]) == (
        0,
        "k.py:11: unused ignore: grid-stride finds nothing here",
    )
    listed = json.loads(kpatch("check", "--format", "json").stdout)["unused_ignores"]
    assert listed == [{"path": "k.py", "line": 11, "rule": "grid-stride"}]
    assert "unused" not in kpatch("check", "--select", "int64-offsets").stdout
    assert kpatch("apply", "--dry-run").stdout == ""
