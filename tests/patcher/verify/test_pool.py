import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from patcher.verify import pool as pool_module
from patcher.verify.checker import Checker
from patcher.verify.plan.planner import Planner
from patcher.verify.policy import Policy
from patcher.verify.pool import Pool
from patcher.verify.verdicts import Verdict


def with_constant(source, expression):
    """Lifting runs `expression`, since the kernel reads its result."""
    header = f"import os, signal, time\nONE = tl.constexpr({expression} or 1)\n\n\n@triton.jit"
    return source.replace("@triton.jit", header).replace("x * tl.load", "ONE * x * tl.load")


@pytest.fixture(scope="module")
def checker():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        with Pool(1) as pool:
            yield Checker(pool, Policy(cache=False))


@pytest.fixture
def first_job(change, example):
    def job(expression):
        source = with_constant(example("scale_rows"), expression)
        return next(Planner(change(source, source), on_gpu=False).plans()).job

    return job


@pytest.mark.parametrize(
    ("expression", "cause"),
    [("os.abort()", "the worker died (Aborted)"), ("os.kill(os.getpid(), signal.SIGKILL)", "memory runs out")],
)
def test_a_worker_that_dies_costs_one_check(checker, first_job, expression, cause):
    evidence = checker.run(first_job(expression)).evidence
    assert evidence.verdict is Verdict.UNCHECKED
    assert cause in evidence.reason
    assert checker.run(first_job("0")).evidence.verdict is Verdict.COMPILED


def test_a_worker_that_hangs_is_stopped(checker, first_job, monkeypatch):
    checker.run(first_job("0"))
    receive = pool_module._Worker.receive
    monkeypatch.setattr(pool_module._Worker, "receive", lambda worker, seconds: receive(worker, 3))
    assert "loading the kernel: it hung" in checker.run(first_job("time.sleep(999)")).evidence.reason


def test_a_patch_that_does_not_compile_is_rejected(checker, change, example):
    source = example("scale_rows")
    evidence = checker.check(change(source, source.replace("row * x_stride", "row * BLOCK.to(tl.int64)")))
    assert evidence.verdict is Verdict.REJECTED
    assert "does not compile for sm_90" in evidence.reason


def test_a_changed_line_that_no_launch_compiles_is_not_called_compiled(checker, change, example):
    source = example("scale_rows").replace("    cols =", "    if BLOCK < 0:\n        row += 1\n    cols =")
    evidence = checker.check(change(source, source.replace("row += 1", "row += 2")))
    assert (evidence.verdict, evidence.reason) == (Verdict.UNCHECKED, "no launch was found that compiles `row += 2`")


def test_a_result_is_reused_until_the_kernel_changes(checker, first_job, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    caching, sent, run = Checker(checker.pool, Policy()), [], checker.pool.run
    monkeypatch.setattr(checker.pool, "run", lambda job: sent.append(job) or run(job))
    results = [caching.run(first_job(expression)) for expression in ("0", "0", "2")]
    assert results[0] == results[1]
    assert len(sent) == 2


def is_running(pid):
    status = Path(f"/proc/{pid}/stat")
    return status.exists() and status.read_text().rpartition(")")[2].split()[0] != "Z"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interruption_leaves_no_worker_and_no_change(repo, environment, tmp_path, number):
    file, marker = repo / "ops/scale_rows.py", tmp_path / "pid"
    source = with_constant(file.read_text(), f"os.symlink(str(os.getpid()), {str(marker)!r}) or time.sleep(999)")
    file.write_text(source)
    command = [sys.executable, "-m", "patcher", "apply"]
    process = subprocess.Popen(command, cwd=repo, env=environment | {"TMPDIR": str(tmp_path)}, stderr=subprocess.PIPE)
    while not marker.is_symlink() and process.poll() is None:
        time.sleep(0.05)
    process.send_signal(number)
    assert b"Traceback" not in process.communicate(timeout=120)[1]
    deadline = time.monotonic() + 60
    while is_running(os.readlink(marker)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not is_running(os.readlink(marker))
    assert (process.returncode != 0, file.read_text(), list(file.parent.iterdir())) == (True, source, [file])
