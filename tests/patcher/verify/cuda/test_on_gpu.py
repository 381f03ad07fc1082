"""Right patches to CUDA kernels are proved, and wrong ones are rejected."""

import json
import shutil
import threading
from pathlib import Path

import pytest

from codemods.patches import Edit
from codemods.priors.model import SizeModel
from codemods.project import Project
from patcher.verify.cuda.building import Builder
from patcher.verify.cuda.changes import Change
from patcher.verify.cuda.checker import Check
from patcher.verify.pool import Pool
from patcher.verify.verdicts import Verdict
from tests.codemods.cuda.snippets import GRIDS, OFFSETS, texts

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")]
FIXTURES = Path(__file__).parents[4] / "fixtures/cuda"
# In percent. Speed is left out of it.
ANY_SLOWDOWN = 100_000


@pytest.mark.parametrize(
    "case",
    ["int64-offsets/alias-and-struct-field", "grid-stride/shared-memory-reused", "release-atomics/volatile-flag"],
)
def test_apply_proves_a_fixture(kpatch, repo, case):
    shutil.copytree(FIXTURES / case / "before", repo / "csrc")
    done = kpatch("apply", "csrc", "--max-slowdown", str(ANY_SLOWDOWN), "--report", "report.json", gpu=True)
    assert done.returncode == 0, done.stdout + done.stderr
    (patch,) = json.loads((repo / "report.json").read_text())["patches"]
    assert (patch["verdict"], patch["applied"]) == ("proved", True), patch
    assert patch["witness"]
    assert (repo / "csrc/kernel.cu").read_bytes() == (FIXTURES / case / "after/kernel.cu").read_bytes()


@pytest.fixture(scope="module")
def check():
    """The evidence for a fixture's candidate, with one piece of its text replaced."""
    with Pool(1) as pool, Builder() as builder:

        def evidence(rule, case, candidate=0, old="", new="", cures_all=True):
            file = FIXTURES / rule / case / "before/kernel.cu"
            text = file.read_text()
            patched = texts(text, rule)[candidate]
            assert old in patched
            before = Project({file: text.encode()})
            after = before.edited([Edit(file, 0, len(text), patched.replace(old, new))])
            (kernel,) = before.cuda.kernels_in([file])
            change = Change(kernel, after.cuda.named(kernel.id), before, after, SizeModel(), cures_all, False)
            return Check(change, builder, pool.machine, pool.run, threading.RLock()).evidence(ANY_SLOWDOWN)

        yield evidence


@pytest.mark.parametrize(("rule", "case"), [(OFFSETS, "flat-index-division"), (GRIDS, "dim3-constructor")])
def test_a_choice_at_launch_is_proved_and_both_arms_are_timed(check, rule, case):
    evidence = check(rule, case, candidate=1)
    assert evidence.verdict is Verdict.PROVED, evidence
    assert evidence.time_ratio and evidence.wide_time_ratio


BROKEN = {
    "a wrong count": (GRIDS, "dim3-constructor", "hidden_size, num_tokens);", "hidden_size, grid.y);"),
    "a cap past the limit": (GRIDS, "dim3-constructor", "65535u", "70000u"),
    "no barrier between trips": (GRIDS, "shared-memory-reused", "__syncthreads();  // Each trip", "// Each trip"),
    "a changed result": (OFFSETS, "row-times-size", "+= bias[col]", "-= bias[col]"),
}


@pytest.mark.parametrize(("rule", "case", "old", "new"), BROKEN.values(), ids=BROKEN)
def test_a_broken_patch_is_rejected(check, rule, case, old, new):
    evidence = check(rule, case, old=old, new=new)
    assert (evidence.verdict, evidence.too_slow) == (Verdict.REJECTED, False), evidence
    assert "does not compile" not in evidence.reason


@pytest.mark.parametrize("cures_all", [True, False])
def test_a_patch_that_still_wraps_is_rejected_whatever_else_it_leaves(check, cures_all):
    evidence = check(OFFSETS, "row-times-size", old="(int64_t)token", new="(int)token", cures_all=cures_all)
    assert evidence.verdict is Verdict.REJECTED, evidence
    assert "still wrong" in evidence.reason
