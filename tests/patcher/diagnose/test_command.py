"""`kpatch diagnose -- COMMAND`, end to end. Each scenario runs under the interpreter, and on a GPU if there is one."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from patcher.cli import app
from patcher.errors import KpatchError

HERE = Path(__file__).parent
SCENARIOS = (HERE / "scenarios.py").read_text().splitlines()
PYTHON = sys.executable
on_both = pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.gpu)], ids=["cpu", "gpu"])


def line_of(mark):
    return next(number for number, line in enumerate(SCENARIOS, 1) if line.endswith(f"# {mark}"))


@pytest.fixture
def diagnose(kpatch, repo):
    for name in ("scenarios.py", "fake_gpu.py", "add_bias.cu"):
        shutil.copy(HERE / name, repo)

    def run(*command, options=(), gpu=False, **variables):
        variables = {"TRITON_INTERPRET": "" if gpu else "1", **variables}
        done = kpatch("diagnose", "--format", "json", *options, "--", *command, gpu=gpu, **variables)
        report = json.loads(done.stdout)
        assert report["schema"] == 1 and done.returncode == bool(report["faults"]), done.stderr
        return report

    return run


@on_both
def test_a_healthy_run_blames_nothing(diagnose, gpu):
    (run,) = diagnose(PYTHON, "scenarios.py", "healthy", gpu=gpu)["runs"]
    assert (run["ending"], run["causes"], run["notes"], run["sanitized"]) == ("passed", [], [], False)
    assert run["launches_examined"] >= 5


@on_both
def test_a_bad_id_in_one_batch_of_many_and_an_earlier_wrap_into_mapped_memory(diagnose, gpu):
    (run,) = diagnose(PYTHON, "scenarios.py", "silent_wrap", "embedding", gpu=gpu)["runs"]
    crash, silent = run["causes"]
    assert (crash["cause"], crash["crashed"], crash["fix"]) == ("index-out-of-range", True, None)
    assert crash["evidence"] == {"argument": "indices", "position": [1, 2], "value": 50, "valid": [0, 49]}
    assert crash["line"] == line_of("embeds")
    assert (silent["cause"], silent["crashed"], silent["line"]) == ("offset-wrapped", False, line_of("wraps"))


@on_both
def test_a_bad_id_that_kills_a_triton_kernel(diagnose, gpu):
    (run,) = diagnose(PYTHON, "scenarios.py", "triton_embedding", gpu=gpu)["runs"]
    (cause,) = run["causes"]
    assert (cause["cause"], cause["kernel"], cause["launch"]["number"]) == ("index-out-of-range", "look_up", 38)
    assert [cause["evidence"][key] for key in ("argument", "position", "value")] == ["ids_ptr", [1, 2], 2**40]


@on_both
def test_a_child_process_that_crashes_in_one_run_of_five(diagnose, gpu):
    script = 'echo >> runs; if [ $(wc -l < runs) = 3 ]; then "$0" scenarios.py wrap || exit 7; fi'
    report = diagnose("sh", "-c", script, PYTHON, options=["--repeat", "5"], gpu=gpu)
    assert report["failure_rate"] == 0.2 and [run["status"] for run in report["runs"]] == [0, 0, 7, 0, 0]
    launch, (cause,) = report["runs"][2]["launch"], report["runs"][2]["causes"]
    assert (launch["site"], launch["grid"]) == ({"path": "scenarios.py", "line": line_of("launch")}, [3, 1, 1])
    assert launch["tensors"]["x_ptr"]["strides"] == [2**30, 1]
    assert (cause["crashed"], cause["line"], cause["evidence"]["value"]) == (True, line_of("wraps"), 2**31)
    assert cause["fix"] == "kpatch apply --select int64-offsets scenarios.py"


@on_both
def test_a_grid_of_70000_rows(diagnose, kpatch, gpu):
    """The interpreter takes any grid, so with no GPU a stand-in driver refuses it."""
    script = "import scenarios as s, torch" + ", fake_gpu" * (not gpu)
    script += f"; s.fill(torch.empty(70_000, device='{'cuda' if gpu else 'meta'}'))"
    done = kpatch("diagnose", "--", PYTHON, "-c", script, gpu=gpu, TRITON_INTERPRET="")
    assert done.returncode == 1 and "Traceback" in done.stderr
    assert "grid y is 70,000" in done.stdout and "Fix: kpatch apply --select grid-stride scenarios.py" in done.stdout


@pytest.mark.gpu
def test_liger_swiglu_past_2_to_the_31(diagnose):
    if not (folder := os.environ.get("LIGER_0_3_0")):
        pytest.skip("LIGER_0_3_0 does not name a folder that holds liger_kernel 0.3.0")
    script = f"import sys, torch; sys.path.insert(0, {folder!r}); from liger_kernel.ops import swiglu\n"
    script += "a = torch.ones({}, 14336, dtype=torch.bfloat16, device='cuda')\n"
    script += "swiglu.LigerSiLUMulFunction.apply(a, a)"
    healthy, wrapped = (diagnose(PYTHON, "-c", script.format(rows), gpu=True)["runs"][0] for rows in (4096, 160_000))
    assert (healthy["ending"], healthy["causes"]) == ("passed", [])
    assert [(c["kernel"], c["line"], c["evidence"]["value"]) for c in wrapped["causes"]] == [
        ("_swiglu_forward_kernel", 20, 159_999 * 14336)
    ]


@pytest.mark.gpu
def test_a_native_program_whose_offset_wraps(diagnose, repo):
    if not (shutil.which("nvcc") and shutil.which("compute-sanitizer")):
        pytest.skip("needs nvcc and compute-sanitizer")
    subprocess.run(["nvcc", "-lineinfo", "-arch=native", "add_bias.cu", "-o", "add_bias"], cwd=repo, check=True)
    (cause,) = diagnose("./add_bias", "140000", "16384", gpu=True)["runs"][0]["causes"]
    assert (cause["cause"], cause["path"], cause["line"]) == ("offset-wrapped", "add_bias.cu", 7)


@pytest.fixture
def sanitizer(tmp_path):
    """A stand-in, which logs one bad write at some distance before an allocation and then runs the command."""

    def install(distance):
        log = f"""========= Invalid __global__ write of size 4 bytes
=========     at add_bias_kernel(float *, float, int)+0x90 in /build/add_bias.cu:9
=========     by thread (0,0,0) in block (131072,0,0)
=========     Access to {0x7E0200000000 - distance:#x} is out of bounds
=========     and is {distance:,} bytes before the nearest allocation at 0x7e0200000000 of size 9,175,040,000 bytes"""
        program = tmp_path / "bin/compute-sanitizer"
        program.parent.mkdir()
        write = f'cat > "${{2%/*}}/1.sanitizer" <<END\n{log}\nEND'
        program.write_text(f'#!/bin/sh\nwhile [ "$1" != --log-file ]; do shift; done\n{write}\nshift 2\n"$@"\n')
        program.chmod(0o755)
        return {"PATH": f"{program.parent}{os.pathsep}{os.environ['PATH']}"}

    return install


def test_a_sanitizer_report_is_joined_to_a_finding_when_its_address_is_a_wrapped_one(diagnose, sanitizer):
    (run,) = diagnose("sh", "-c", "exit 3", **sanitizer(2**33))["runs"]
    (cause,) = run["causes"]
    assert (run["status"], run["sanitized"], cause["path"], cause["line"]) == (3, True, "add_bias.cu", 7)
    assert (cause["evidence"]["value"], cause["fix"]) == (2**31, "kpatch apply --select int64-offsets add_bias.cu")


def test_a_finding_that_the_address_does_not_bear_out_is_only_a_lead(diagnose, sanitizer):
    (run,) = diagnose("true", options=["--sanitizer", "always"], **sanitizer(4))["runs"]
    assert (run["ending"], run["kernel"], run["causes"]) == ("fault", "add_bias_kernel", [])
    assert run["findings"][0]["line"] == 7 and "offset-wrapped" in run["not_ruled_out"]


def test_a_sanitizer_that_starts_nothing_does_not_pass_for_a_clean_report(diagnose, sanitizer, tmp_path):
    variables = sanitizer(4)
    (tmp_path / "bin/compute-sanitizer").write_text("#!/bin/sh\n")
    (run,) = diagnose("sh", "-c", "exit 3", options=["--sanitizer", "always"], **variables)["runs"]
    assert (run["status"], run["sanitized"]) == (3, False) and "did not run" in run["notes"][-1]


def test_python_that_fails_for_another_reason_is_said_to_and_runs_once(kpatch, sanitizer):
    done = kpatch("diagnose", "--", PYTHON, "-c", "print('hello'); {}['\x1b[2J']", **sanitizer(2**33))
    assert (done.returncode, done.stderr.count("hello\n")) == (0, 1)
    assert "not with a GPU fault" in done.stdout and "KeyError" in done.stdout


def test_ctrl_c_still_reports_and_nothing_outlives_it(repo, environment):
    script = (
        "import subprocess as s, time; print(s.Popen(['sleep', '600'], start_new_session=True).pid); time.sleep(600)"
    )
    command = [PYTHON, "-m", "patcher", "diagnose", "--repeat", "3", "--", PYTHON, "-c", script]
    process = subprocess.Popen(command, cwd=repo, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    child = Path("/proc", next(line for line in process.stderr if line.strip().isdigit()).decode().strip())
    process.send_signal(signal.SIGINT)
    assert b"Interrupted" in process.communicate(timeout=60)[0] and process.returncode == 130
    deadline = time.monotonic() + 30
    while subprocess.run(["cat", child / "cmdline"], capture_output=True).stdout:
        assert time.monotonic() < deadline


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "nothing to diagnose"),
        (["--", "python train.py"], "sh -c"),
        (["--log", "a.log", "--repeat", "2"], "--repeat is for a command"),
    ],
)
def test_a_usage_error_names_its_cause(arguments, message):
    with pytest.raises(KpatchError, match=message):
        app(["diagnose", *arguments], standalone_mode=False)


def test_log_takes_several_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.log").write_text("all is well\n")
    Path("b.log").write_text("RuntimeError: CUDA error: an illegal memory access was encountered\n")
    assert app(["diagnose", "--log", "a.log", "b.log"], standalone_mode=False) == 1
