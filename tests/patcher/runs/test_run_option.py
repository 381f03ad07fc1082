import json
import shlex
import sys

import pytest

PYTHON = shlex.quote(sys.executable)
READS_SOURCE = """
import inspect, pathlib, sys
from ops import copy, scale_rows
on_disk = pathlib.Path("ops/copy.py").read_text()
sys.exit("int64" in on_disk or "int64" in inspect.getsource(scale_rows.scale_rows_kernel.fn))
"""
LAUNCHES = """
import torch
from ops.scale_rows import scale_rows, scale_rows_kernel

whole = torch.randn(300, 1000, device="cuda")
x, scale = whole[5:, 7:207], torch.randn(295, device="cuda")
torch.testing.assert_close(scale_rows(x.contiguous(), scale), x * scale[:, None])
scale_rows_kernel[(295,)](x.half(), scale, whole[5:, 500:], 200, 1000, 200, BLOCK=256)
scale_rows_kernel[(295,)](x, scale.half(), x, 1000, 1000, 200, BLOCK=256)
"""


def patches(repo):
    return {patch["paths"][0]: patch for patch in json.loads((repo / "report.json").read_text())["patches"]}


def test_only_the_patch_that_breaks_the_command_is_held_back(kpatch, repo):
    # The command runs many times, and importing torch would take most of each.
    text = (repo / "ops/scale_rows.py").read_text().replace("import torch\n", "")
    for name in ("copy", "scale_rows", "unused"):
        (repo / f"ops/{name}.py").write_text(text.replace("torch.empty_like(x)", "x.clone()"))
    (repo / "test.py").write_text(READS_SOURCE)
    done = kpatch("apply", "--run", f"{PYTHON} test.py", "--report", "report.json")
    copy, blamed, unused = (patches(repo)[f"ops/{name}.py"] for name in ("copy", "scale_rows", "unused"))
    assert done.returncode == 1
    assert (blamed["verdict"], blamed["applied"]) == ("rejected", False)
    assert blamed["reason"].startswith("the --run command fails with it")
    assert (copy["applied"], copy["notes"]) == (True, ["the --run command passes with it"])
    assert unused["notes"] == ["the --run command does not import ops/unused.py"]
    assert "int64" not in (repo / "ops/scale_rows.py").read_text()


def test_a_command_that_already_fails_is_an_error(kpatch):
    done = kpatch("apply", "--run", "echo no tests; exit 3")
    assert done.returncode == 2
    assert "fails before any patch is made (status 3, after: no tests)" in done.stderr


@pytest.mark.gpu
def test_recorded_launches_are_replayed(kpatch, repo):
    (repo / "test.py").write_text(LAUNCHES)
    done = kpatch("apply", "--run", f"{PYTHON} test.py", "--report", "report.json", "--max-slowdown", "999", gpu=True)
    (patch,) = patches(repo).values()
    assert (done.returncode, patch["verdict"]) == (0, "proved"), done.stdout
    assert patch["notes"] == ["compared on recorded launches", "the --run command passes with it"]
