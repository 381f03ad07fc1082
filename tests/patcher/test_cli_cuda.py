"""The commands on CUDA and HIP, as a user runs them on a machine with no GPU."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.codemods.cuda.snippets import flag_kernel, row_kernel, tall_kernel

PATH = os.pathsep.join([*os.get_exec_path(), str(Path(__file__).parents[2] / ".hip/bin")])
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
needs_hipcc = pytest.mark.skipif(not shutil.which("hipcc", path=PATH), reason="needs hipcc")
BODY = "x[blockIdx.x * hidden_size] = 0;"
WRAPS, CAST = row_kernel(BODY), "(int64_t)blockIdx.x"


@pytest.fixture
def write(repo):
    """Puts texts in the repository's csrc folder, and returns the folder."""

    def files(named):
        for name, text in named.items():
            (repo / "csrc" / name).parent.mkdir(parents=True, exist_ok=True)
            (repo / "csrc" / name).write_bytes(text.encode())
        return repo / "csrc"

    return files


@pytest.fixture
def apply(kpatch, tmp_path):
    """The exit status of `kpatch apply csrc`, and the patches in its report."""

    def run(*options, **variables):
        done = kpatch("apply", "csrc", "--report", tmp_path / "report.json", *options, **variables)
        assert done.returncode in (0, 1), done.stderr
        assert "Traceback" not in done.stderr
        return done.returncode, json.loads((tmp_path / "report.json").read_text())["patches"]

    return run


def test_check_reports_the_line_and_when_it_goes_wrong(kpatch, write):
    write({"rows.cu": WRAPS})
    done = kpatch("check", "csrc")
    assert done.returncode == 1
    assert "csrc/rows.cu:4:5: int64-offsets in kernel: blockIdx.x * hidden_size wraps from" in done.stdout
    assert f"4 | {BODY}" in done.stdout


def test_check_passes_a_sound_file(kpatch, write):
    write({"rows.cu": WRAPS.replace("blockIdx.x", CAST)})
    assert kpatch("check", "csrc").returncode == 0


def test_json_has_each_rule_and_the_kernel_that_does_not_parse(kpatch, write):
    flags = flag_kernel("atomicExch(flag, 1);", "while (!atomicAdd(flag, 0)) {}\n__threadfence();")
    write({"a.cu": WRAPS, "b.hip": tall_kernel(), "c.cuh": flags, "d.cu": row_kernel("x[0] = ) 1 +;")})
    done = kpatch("check", "csrc", "--format", "json")
    report = json.loads(done.stdout)
    assert done.returncode == 1
    assert [(item["path"], item["line"], item["rule"], item["fixable"]) for item in report["findings"]] == [
        ("csrc/a.cu", 4, "int64-offsets", True),
        ("csrc/b.hip", 8, "grid-stride", True),
        ("csrc/c.cuh", 6, "release-atomics", True),
    ]
    assert [(item["path"], item["line"]) for item in report["skipped"]] == [("csrc/d.cu", 4)]


@needs_nvcc
def test_a_missing_header_is_unchecked_until_its_folder_is_set(apply, write, repo, tmp_path):
    text = row_kernel(BODY, "#include <vendor/config.h>")
    file = write({"rows.cu": text}) / "rows.cu"
    status, (patch,) = apply()
    assert (status, patch["verdict"], file.read_text()) == (1, "unchecked", text)
    assert "cannot find vendor/config.h; set include-dirs in kpatch.toml" in patch["reason"]

    (tmp_path / "sdk/vendor").mkdir(parents=True)
    (tmp_path / "sdk/vendor/config.h").write_text("#pragma once\n")
    (repo / "kpatch.toml").write_text('include-dirs = ["../sdk"]\n')
    status, (patch,) = apply()
    assert (status, patch["verdict"], CAST in file.read_text()) == (0, "compiled", True)


@needs_hipcc
@pytest.mark.slow
def test_hip_stops_at_compiled(apply, write):
    text = tall_kernel(above="#include <hip/hip_runtime.h>")
    file = write({"rows.hip": text}) / "rows.hip"
    status, (patch,) = apply("--require", "verified", PATH=PATH)
    assert (status, patch["verdict"], file.read_text()) == (1, "compiled", text)
    assert re.search("HIP is compiled, for .* but not run; --require compiled would accept it", patch["reason"])


def test_a_patch_that_needs_a_file_outside_the_paths_is_not_made(kpatch, write):
    prototype = "__global__ void kernel(float* x, int num_tokens, int hidden_size);\n"
    # No parameter holds this count, so the kernel needs a new one.
    launch = "kernel<<<dim3(1, num_tokens + 1), 256>>>(x, num_tokens, hidden_size);"
    files = {"rows.cu": tall_kernel(above='#include "rows.h"', launch=launch), "rows.h": prototype}
    folder = write(files)
    done = kpatch("apply", "csrc/rows.cu", "--require", "none")
    assert done.returncode == 1
    assert "rows.h would have to change too, and is outside the given paths" in " ".join(done.stdout.split())
    assert {name: (folder / name).read_text() for name in files} == files
    assert kpatch("apply", "csrc", "--require", "none").returncode == 0
    assert "grid_y" in (folder / "rows.h").read_text()


def test_the_diff_for_both_languages_passes_git_apply(kpatch, write, repo):
    both_rules = tall_kernel("x[blockIdx.y * hidden_size] = 0;")
    folder = write({"crlf.cu": both_rules.replace("\n", "\r\n"), "no newline.cu": WRAPS.rstrip()})
    done = kpatch("apply", "--dry-run", text=False)
    assert (done.returncode, (folder / "no newline.cu").read_text()) == (1, WRAPS.rstrip())
    subprocess.run(["git", "apply"], cwd=repo, input=done.stdout, check=True, capture_output=True)
    assert b"x[(int64_t)block_y * hidden_size] = 0;\r\n" in (folder / "crlf.cu").read_bytes()
    assert ".to(tl.int64)" in (repo / "ops/scale_rows.py").read_text()
    assert kpatch("check").returncode == 0


@needs_nvcc
def test_apply_compiles_and_writes_python_and_a_header_s_template(kpatch, write, repo):
    text = row_kernel(BODY, "template <class T, int kSize>").partition("void launch")[0].replace("float", "T")
    file = write({"rows.cuh": text}) / "rows.cuh"
    done = kpatch("apply", "--report", "report.json")
    assert done.returncode == 0, done.stdout + done.stderr
    header, module = sorted(json.loads((repo / "report.json").read_text())["patches"], key=lambda p: p["paths"])
    assert [(*patch["paths"], patch["verdict"], patch["applied"], patch["device"]) for patch in (header, module)] == [
        ("csrc/rows.cuh", "compiled", True, None),
        ("ops/scale_rows.py", "compiled", True, None),
    ]
    assert header["notes"] == ["no file that compiles instantiates it, so its template arguments are made up"]
    assert (file.read_text(), [*file.parent.iterdir()]) == (text.replace("blockIdx.x", CAST), [file])
    assert kpatch("apply").returncode == 0


@needs_nvcc
@pytest.mark.slow
def test_run_passes_one_patch_rejects_another_and_notes_what_it_does_not_build(apply, write):
    # The preprocessor stands in for a build, and grep for a test that one patch breaks.
    command = "g++ -E -x c++ csrc/built.cu csrc/pinned.cu > built.txt && ! grep -q int64_t csrc/pinned.cu"
    folder = write(dict.fromkeys(("built.cu", "pinned.cu", "unbuilt.cu"), WRAPS))
    status, patches = apply("--run", command)
    built, pinned, unbuilt = sorted(patches, key=lambda patch: patch["paths"])
    assert status == 1
    assert (built["applied"], built["notes"]) == (True, ["the --run command passes with it"])
    assert (pinned["verdict"], (folder / "pinned.cu").read_text()) == ("rejected", WRAPS)
    assert "the --run command fails with it" in pinned["reason"]
    assert (unbuilt["applied"], unbuilt["notes"]) == (True, ["the --run command does not build csrc/unbuilt.cu"])
    assert not (folder.parent / "built.txt").exists()


def test_a_run_command_that_fails_before_any_patch_is_an_error(kpatch, write):
    file = write({"rows.cu": WRAPS}) / "rows.cu"
    done = kpatch("apply", "csrc", "--run", "false")
    assert (done.returncode, file.read_text()) == (2, WRAPS)
    assert "before any patch is made" in done.stderr


SIGNAL = """\
#if __CUDA_ARCH__ >= 900
asm volatile("red.global.gpu.add.u32 [%0], 1;" :: "l"(flag) : "memory");
#else
atomicAdd(flag, 1);
#endif"""


@needs_nvcc
@pytest.mark.slow
def test_the_ptx_of_each_branch_shows_the_order(apply, write):
    file = write({"flag.cu": flag_kernel(SIGNAL, "while (*(volatile int*)flag == 0) {}")}) / "flag.cu"
    status, (patch,) = apply()
    assert (status, patch["notes"]) == (
        0,
        ["compiled for sm_80 too", "the PTX shows the order of each signal and wait"],
    )
    signals = {"sm_90": r"red\.release", "sm_80": r"(?:membar\.gl|fence\.\S*gpu);[^$]*(?:atom|red)\.global"}
    for target, signal in signals.items():
        command = ["nvcc", "--ptx", f"-arch={target}", file, "-o", file.with_suffix(".ptx")]
        subprocess.run(command, check=True, capture_output=True)
        ptx = file.with_suffix(".ptx").read_text()
        assert re.search(rf"st\.global[^$]*{signal}", ptx), ptx
        assert re.search(r"ld\.volatile[^$]*\$\w+;\s*(?:membar\.gl|fence\.\S*gpu);[^$]*ld\.global", ptx), ptx


@needs_nvcc
@pytest.mark.parametrize(("cast", "status", "verdict"), [(CAST, 0, "compiled"), ("(int65_t)blockIdx.x", 1, "rejected")])
def test_verify_checks_a_kernel_that_a_person_changed(kpatch, repo, write, cast, status, verdict):
    write({"rows.cu": WRAPS, "same.cu": WRAPS.replace("kernel", "other")})
    subprocess.run(["git", "add", "."], cwd=repo, check=True)
    subprocess.run(["git", "-c", "user.name=a", "-c", "user.email=a@b", "commit", "-qm", "."], cwd=repo, check=True)
    write({"rows.cu": WRAPS.replace("blockIdx.x", cast)})
    done = kpatch("verify", "--against", "HEAD")
    assert done.returncode == status, done.stderr
    assert f"{verdict} kernel in csrc/rows.cu" in done.stdout
    assert "1 kernel changed" in done.stdout


@needs_nvcc
def test_without_a_gpu_a_wide_division_gives_way_to_the_gate(apply, write):
    body = "int at = blockIdx.x * hidden_size + threadIdx.x;\nx[at] = at / num_tokens;"
    write({"rows.cu": row_kernel(body)})
    _, (patch,) = apply(CUDA_VISIBLE_DEVICES="")
    assert (patch["applied"], patch["change"].endswith("chosen at launch")) == (True, True)
