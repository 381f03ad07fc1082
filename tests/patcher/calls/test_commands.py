"""`check --call` and `apply --call`."""

import codecs
import json
import subprocess
import sys

import pytest

from patcher.calls import tracer


def test_a_call_is_reported_and_cured(run, project):
    said = run("check", "--call", "train.py", status=1).out
    assert "train.py:6: double: 1 of 2 kernels wraps" in said and "train.py: 2 of 3 kernels wrap." in said
    assert "double_kernel" in said and "double_bwd_kernel" in said and "2,999,999 × 1,024" in said
    assert "clear_kernel" not in said and "scale_rows" not in said

    before = {path: path.read_text().splitlines() for path in project.rglob("*.py")}
    said = run("apply", "--call", "train.py", "--require", "none", status=0).out
    assert "this call is right now; " in said
    changed = [(p.name, line) for p, old in before.items() for line in p.read_text().splitlines() if line not in old]
    assert sorted(changed) == [
        (name, "    row = tl.program_id(0).to(tl.int64)") for name in ("gradient.py", "layer.py")
    ]


def test_a_grid_is_cured_and_the_next_limit_is_given(run, script):
    call = script(
        "heads = 70_000",
        "clear_heads(torch.empty(2, heads, device='cuda'))",
        "assert heads <= 100_000",
    )
    said = run("apply", "--call", call, "--require", "none", status=0).out
    assert "right now; the next limit is heads = 100,000, past which the library refuses it at call.py:4" in said


def test_select_and_github_annotations(run, script):
    call = script("clear_heads(torch.empty(2, 70_000, device='cuda'))", "import train")
    said = run("check", "--call", call, "--select", "grid-stride", "--format", "github", status=1).out
    [annotation] = [line for line in said.splitlines() if line.startswith("::")]
    assert "file=others.py" in annotation and "70,000" in annotation


def test_sarif_with_an_ignored_kernel_and_one_outside_the_project(run, project, tmp_path, monkeypatch):
    (installed := tmp_path / "site-packages").mkdir()
    (project / "gradient.py").rename(installed / "gradient.py")
    monkeypatch.setenv("PYTHONPATH", str(installed), prepend=":")
    said = run("check", "--call", "train.py", "--format", "sarif", status=1).out
    fixable = {
        "gradient.py" in json.dumps(r["locations"]): "fixes" in r for r in json.loads(said)["runs"][0]["results"]
    }
    assert fixable == {True: False, False: True}

    layer = project / "layer.py"
    layer.write_text(layer.read_text().replace("tl.constexpr):", "tl.constexpr):  # kpatch: ignore[int64-offsets]"))
    before = [path.read_bytes() for path in (layer, installed / "gradient.py")]
    said = run("apply", "--call", "train.py", "--require", "none", status=1).out
    assert "outside the project" in said and "a comment ignores it" in said and "2 of 3 kernels wrap" in said
    assert [path.read_bytes() for path in (layer, installed / "gradient.py")] == before


def test_an_assumption_is_said_of_a_script_saved_on_windows(run, script, project):
    path = project / script("clear_routed(torch.empty(64, 64, device='cuda'))")
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    said = run("check", "--call", "call.py", status=0).out
    assert "this call is right" in said and "cu_seqlens_ptr" in said and "within bounds" in said


def test_a_script_that_hangs_is_stopped(run, script, monkeypatch):
    monkeypatch.setattr(tracer, "SECONDS", 1)
    said = run("check", "--call", script("import time; time.sleep(600)"), status=1).out
    assert "it was stopped after 1 s" in said and "is right" not in said


@pytest.mark.parametrize(
    ("line", "arguments", "said"),
    [
        ("def broken(", ["check", "--call", "call.py"], "call.py is not valid Python"),
        ("", ["apply", "--call", "missing.py"], "missing.py: no such script"),
        ("", ["check", "--call", "call.py", "--possible"], "--possible does not apply"),
        ("", ["limits", "call.py"], "no top-level integer to vary"),
        ("n = 4", ["limits", "call.py", "--vary", "m"], "no top-level integer m; it has: n"),
    ],
)
def test_bad_input_is_one_line(run, script, line, arguments, said):
    script(line)
    [message] = run(*arguments, status=2).err.splitlines()
    assert said in message


def test_an_ordinary_check_does_not_import_the_tracer():
    probe = "import sys, patcher.cli.check; sys.exit('patcher.calls.tracer' in sys.modules)"
    subprocess.run([sys.executable, "-c", probe], check=True)


def test_a_launch_that_an_earlier_patch_moves_still_gets_its_grid(run, script, project):
    (project / script("clear_heads(torch.empty(60_000, 60_000, device='cuda'))")).rename(project / "wraps.py")
    call = script("clear_heads(torch.empty(2, 70_000, device='cuda'))")
    calls = ("--call", "wraps.py", "--call", call)
    run("apply", *calls, "--form", "gated", "--require", "none", status=0)
    after = (project / "others.py").read_text()
    assert "if INT64_OFFSETS:" in after and "grid_y=" in after
    run("check", *calls, status=0)


def test_a_parameter_may_have_any_name(run, script):
    call = script("x = torch.empty(1, device='cuda')", "smooth_kernel[(1,)](kernel=x, tuner=x)")
    assert "did not finish" not in run("check", "--call", call, status=0).out


@pytest.mark.parametrize(
    "command",
    [["apply", "--require", "none"], *(["check", "--format", own] for own in ("text", "json", "sarif", "github"))],
)
def test_a_script_outside_the_project_may_launch_a_kernel_itself(run, script, project, tmp_path_factory, command):
    inside = project / script("heads_kernel[(2, 70_000)](torch.empty(140_000, device='cuda'), 70_000)")
    outside = inside.rename(tmp_path_factory.mktemp("report") / "call.py")
    assert "70,000" in run(*command, "--call", str(outside), status=1).out
