import json
import os
import subprocess
import sys

import pytest

CAST = b"row = tl.program_id(0).to(tl.int64)"


def test_check_reports_the_line_and_when_it_goes_wrong(kpatch):
    done = kpatch("check")
    assert done.returncode == 1
    assert "ops/scale_rows.py:12:25: int64-offsets in scale_rows_kernel: row * x_stride wraps from" in done.stdout
    assert "12 | x = tl.load(x_ptr + row * x_stride" in done.stdout


def test_json_follows_the_schema_and_lists_a_file_that_does_not_parse(kpatch, repo):
    (repo / "ops/broken.py").write_text("import triton\n\ndef f(:\n")
    report = json.loads(kpatch("check", "--format", "json", cwd=repo / "ops").stdout)
    first = report["findings"][0]
    assert report["schema"] == 1
    assert [first[key] for key in ("rule", "path", "line", "column", "kernel", "confidence", "fixable")] == [
        *("int64-offsets", "scale_rows.py", 12, 25, "scale_rows_kernel", "likely", True)
    ]
    assert [(item["path"], item["line"]) for item in report["skipped"]] == [("broken.py", 3)]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["check", "missing"], "missing: no such file"),
        (["check", "--select", "int65"], "unknown rule 'int65'"),
        (["check", "--format", "xml"], "xml"),
        (["apply", "--max-slowdown", "-1"], "0 or more"),
        (["apply", "--report", "missing/report.json"], "no such folder"),
        (["apply", "--require", "none", "--run", "true"], "--require none"),
        (["verify", "--against", "nowhere"], "nowhere: no such revision"),
    ],
)
def test_bad_input_is_one_line_and_status_2(kpatch, arguments, cause):
    done = kpatch(*arguments)
    assert done.returncode == 2
    assert cause in done.stderr
    assert len(done.stderr.splitlines()) == 1


@pytest.mark.parametrize("command", [["check"], ["check", "--format", "json"], ["apply", "--dry-run"]])
def test_a_closed_pipe_is_quiet_and_a_full_disk_is_an_error(repo, environment, command):
    def run(output):
        env, arguments = environment | {"PYTHONUNBUFFERED": ""}, [sys.executable, "-m", "patcher", *command]
        done = subprocess.run(arguments, cwd=repo, env=env, stdout=output, stderr=subprocess.PIPE, text=True)
        return done.returncode, [line for line in done.stderr.splitlines() if "Errno" in line]

    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as closed, open("/dev/full", "w") as full:
        assert run(closed) == (1, [])
        assert run(full) == (2, ["kpatch: [Errno 28] No space left on device"])


def test_a_second_apply_changes_nothing(kpatch, repo):
    file = repo / "ops/scale_rows.py"
    assert kpatch("apply", "--require", "none").returncode == 0
    patched = file.read_bytes()
    assert CAST in patched
    assert [kpatch(*command).returncode for command in (["apply"], ["apply", "--dry-run"], ["check"])] == [0, 0, 0]
    assert file.read_bytes() == patched


SAVED_AS = {
    "plain": lambda text: text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "tabs": lambda text: text.replace("    ", "\t").encode(),
    "latin-1": lambda text: ("# coding: latin-1\n" + text.replace("id(0)", "id(0)  # é")).encode("latin-1"),
    "no last newline": lambda text: text[: text.index("\n\n\ndef scale_rows(")].encode(),
}


@pytest.mark.parametrize("saved_as", SAVED_AS)
def test_the_diff_goes_through_git_apply_and_matches_apply(kpatch, repo, saved_as):
    original = SAVED_AS[saved_as]((repo / "ops/scale_rows.py").read_text())
    file = (repo / "ops/scale_rows.py").rename(repo / 'ops/échelle "2".py')
    file.write_bytes(original)
    dry = kpatch("apply", "--dry-run", cwd=repo / "ops", text=False)
    assert (dry.returncode, file.read_bytes()) == (1, original)
    assert b"unchecked" in dry.stderr
    subprocess.run(["git", "apply"], input=dry.stdout, cwd=repo / "ops", check=True, capture_output=True)
    by_git = file.read_bytes()
    file.write_bytes(original)
    kpatch("apply", "--require", "none", cwd=repo / "ops")
    assert file.read_bytes() == by_git == original.replace(b"row = tl.program_id(0)", CAST)


@pytest.mark.parametrize("command", [["check"], ["apply", "--dry-run"], ["apply", "--require", "none"]])
def test_unchecked_work_imports_neither_torch_nor_triton_nor_the_repository(kpatch, repo, command):
    file = repo / "ops/scale_rows.py"
    file.write_text(file.read_text() + "\nopen('ran', 'w')\n")
    done = kpatch(*command, PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "codemods.rules" in imported
    assert not imported & {"torch", "triton"}
    assert not (repo / "ran").exists()


def test_without_a_gpu_a_patch_is_compiled_and_written(kpatch, repo):
    done = kpatch("apply", "--report", "report.json")
    (patch,) = json.loads((repo / "report.json").read_text())["patches"]
    assert done.returncode == 0
    assert [patch[key] for key in ("rule", "kernels", "paths", "verdict", "applied", "time_ratio")] == [
        *("int64-offsets", ["scale_rows_kernel"], ["ops/scale_rows.py"], "compiled", True, None)
    ]
    assert "sm_90" in patch["reason"]
    assert CAST in (repo / "ops/scale_rows.py").read_bytes()


def test_a_patch_below_the_bar_is_held_back_with_the_flag_that_would_pass_it(kpatch, repo):
    done = kpatch("apply", "--require", "verified")
    assert done.returncode == 1
    assert "there is no GPU; --require compiled would accept it" in done.stdout
    assert CAST not in (repo / "ops/scale_rows.py").read_bytes()


def test_without_triton_nothing_is_written(kpatch, repo, environment, tmp_path):
    (tmp_path / "triton.py").write_text("raise ImportError('not here')")
    done = kpatch("apply", PYTHONPATH=f"{tmp_path}{os.pathsep}{environment['PYTHONPATH']}")
    assert done.returncode == 1
    assert "install kpatch's `gpu` extra; --require none would accept it" in done.stdout
    assert CAST not in (repo / "ops/scale_rows.py").read_bytes()


def test_text_from_the_repository_stays_text(kpatch, repo):
    file = repo / "ops/scale_rows.py"
    file.write_text(file.read_text().replace("mask=cols < n_cols)", "mask=cols < n_cols)  # [red]\x1b[2J[/]", 1))
    assert "# [red]\\x1b[2J[/]" in kpatch("check").stdout


def test_verify_checks_only_what_changed_since_a_revision(kpatch, repo):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for command in (["add", "."], [*identity, "commit", "--quiet", "--message", "Start"]):
        subprocess.run(["git", *command], cwd=repo, check=True)
    file = repo / "ops/scale_rows.py"
    original = file.read_text()
    outcomes = []
    for new in ("tl.program_id(0)  # a comment", "tl.program_id(0).to(tl.int64)", "tl.program_id(0).to(tl.int65)"):
        file.write_text(original.replace("tl.program_id(0)", new))
        done = kpatch("verify", "--against", "HEAD")
        outcomes.append((done.returncode, done.stdout.split()[0]))
    assert outcomes == [(0, "0"), (0, "compiled"), (1, "rejected")]
