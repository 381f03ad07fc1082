"""One real cluster, which changes as the tests go: first two nodes with no GPU, then nodes with made-up ones."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
from typer.testing import CliRunner

from patcher.cli import app
from patcher.verify.cluster import connection, reservation
from patcher.verify.cluster.checker import ClusterChecker
from patcher.verify.plan.planner import Planner
from patcher.verify.policy import Policy
from patcher.verify.verdicts import Verdict


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


@pytest.fixture
def laptop(repo, environment, tmp_path):
    """Starts kpatch where neither torch nor triton can be imported."""
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules.update(torch=None, triton=None)\n")
    environment["PYTHONPATH"] += f"{os.pathsep}{tmp_path}"
    environment |= {"HF_TOKEN": "hunter2", "RAY_RUNTIME_ENV": json.dumps({"env_vars": {"FORWARDED": "hunter2"}})}
    started = []

    def start(*arguments):
        command = [sys.executable, "-m", "patcher", *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen(command, cwd=repo, env=environment, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def test_compiling_spreads_over_nodes_and_outlives_one(cluster, laptop, repo, tmp_path):
    cluster.add("second")
    cluster.ready()
    source = (repo / "ops/scale_rows.py").read_text()
    (repo / "ops/other.py").write_text(source.replace("scale_rows", "other"))
    for node in cluster.nodes:
        (cluster.desk / f"hold-{node}").touch()
    process = laptop("apply", "--ray", cluster.address, "--require", "compiled", "--report", tmp_path / "report.json")
    cluster.until(lambda: len(cluster.jobs()) == 2 or process.poll() is not None)
    assert {job["node"] for job in cluster.jobs()} == {"head", "second"}, process.communicate()
    cluster.kill("second")
    (cluster.desk / "hold-head").unlink()
    output, errors = process.communicate(timeout=120)
    assert (process.returncode, output.splitlines()[-1]) == (0, "Wrote 2 patches (2 compiled)."), errors
    assert all(line.startswith(("Reserving nodes", "Checking")) for line in errors.splitlines()), errors
    assert [job["node"] for job in cluster.jobs()][2:] == ["head"]
    for patch in json.loads((tmp_path / "report.json").read_text())["patches"]:
        assert (patch["device"], patch["models"]) == (None, [])
        assert patch["reason"].startswith("compiled for sm_90")
    for job in cluster.jobs():
        assert Path(job["code"]).is_relative_to(cluster.desk)
        assert "hunter2" not in str(job["environment"])
        assert job["root"] == os.devnull


@pytest.mark.slow
def test_a_client_server_that_dies_as_it_starts_is_asked_for_again(cluster, laptop):
    (cluster.desk / "kill-fork").touch()
    process = laptop("apply", "--ray", cluster.address, "--require", "compiled")
    output, errors = process.communicate(timeout=300)
    assert (process.returncode, output.splitlines()[-1:]) == (0, ["Wrote 1 patch (1 compiled)."]), errors
    assert all(line.startswith(("Reserving nodes", "Checking")) for line in errors.splitlines()), errors
    assert not (cluster.desk / "kill-fork").exists()


@pytest.mark.slow
def test_ctrl_c_withdraws_the_demand_for_a_gpu(cluster, laptop):
    process = laptop("apply", "--ray", cluster.address)
    cluster.until(lambda: {"GPU": 1} in cluster.demands() or process.poll() is not None)
    process.send_signal(signal.SIGINT)
    errors = process.communicate(timeout=120)[1]
    assert (process.returncode, "Traceback" in errors, cluster.jobs()) == (130, False, []), errors
    cluster.until(lambda: not cluster.demands())


def test_a_cluster_that_has_scaled_to_zero_is_asked_for_a_gpu(cluster, laptop):
    """The test plays the autoscaler."""
    process = laptop("apply", "--ray", cluster.address)
    cluster.until(lambda: {"GPU": 1} in cluster.demands() or process.poll() is not None)
    assert process.poll() is None, process.communicate()
    cluster.add("late", "Late")
    try:
        output, errors = process.communicate(timeout=120)
    finally:
        cluster.kill("late")
        cluster.until(lambda: not cluster.has_gpu())
    assert (process.returncode, output.splitlines()[-1:]) == (0, ["Wrote 1 patch (1 verified)."]), errors
    assert errors.startswith("The Ray cluster has no GPU. Waiting up to 600 s for its autoscaler")
    assert {job["node"] for job in cluster.jobs()} == {"late"}


@pytest.fixture(scope="module")
def gpus(nodes):
    """A patch costs 1% on the model Fast, and 30% on Slow."""
    nodes.add("fast", "Fast", 1.01)
    nodes.add("slow", "Slow", 1.3, "sm_80")
    nodes.ready()


@pytest.mark.slow
def test_ctrl_c_frees_the_gpus(cluster, gpus, laptop, repo):
    file = repo / "ops/scale_rows.py"
    source = file.read_text()
    (cluster.desk / "hold-slow").touch()
    process = laptop("apply", "--ray", cluster.address)
    cluster.until(lambda: len(cluster.jobs()) == 2 or process.poll() is not None)
    process.send_signal(signal.SIGINT)
    errors = process.communicate(timeout=120)[1]
    assert (process.returncode, "Traceback" in errors, file.read_text()) == (130, False, source), errors
    assert [has_ended(job["pid"]) for job in cluster.jobs()] == [True, True]
    assert not [folder for folder in cluster.desk.glob("kpatch-*") if str(folder) in str(cluster.jobs())]


@pytest.fixture(scope="module")
def fleets(nodes, gpus):
    """Connected as on a node of the cluster. There is one Slow GPU, so an earlier run has to have given it back."""
    with connection.connected(nodes.head), reservation.reserved(2, needs_gpu=True) as fleets:
        yield fleets


@pytest.fixture
def checker(fleets):
    """With a budget that both models meet."""
    with contextlib.closing(ClusterChecker(fleets, Policy(max_slowdown=50))) as checker:
        yield checker


@pytest.fixture
def command(cluster, fleets, repo, tmp_path, monkeypatch):
    """Runs kpatch in this process, on the GPUs that are reserved already. Gives its status, output and patches."""
    monkeypatch.setattr(connection, "connected", contextlib.nullcontext)
    monkeypatch.setattr(reservation, "reserved", lambda wanted, needs_gpu: contextlib.nullcontext(fleets))
    monkeypatch.chdir(repo)

    def run(*arguments):
        report = tmp_path / "report.json"
        options = ["--ray", cluster.head, "--no-cache", "--report", str(report)]
        result = CliRunner().invoke(app, [*arguments, *options], catch_exceptions=False)
        return result.exit_code, result.output, json.loads(report.read_text())["patches"]

    return run


def test_the_worst_model_decides_the_form_and_fails_verify(command, repo):
    subprocess.run(["git", "add", "."], check=True)
    subprocess.run(["git", "-c", "user.name=a", "-c", "user.email=a@example.com", "commit", "-qm", "a"], check=True)
    source = (repo / "ops/scale_rows.py").read_text()
    status, output, [patch] = command("apply")
    assert status == 0 and "if INT64_OFFSETS:" in (repo / "ops/scale_rows.py").read_text()
    assert "  verified on Fast, time ×1.010\n  verified on Slow, time ×1.300\n" in output
    assert (patch["verdict"], patch["time_ratio"]) == ("verified", 1.3)

    body = command("pr", "--dry-run", "--max-slowdown", "32")[1]
    assert "- GPU: Fast and Slow." in body
    assert "  - On Fast: verified, ×1.010.\n  - On Slow: verified, ×1.300.\n" in body
    (repo / "ops/scale_rows.py").write_text(source)
    assert command("apply", "--max-slowdown", "32")[0] == 0
    assert "INT64_OFFSETS" not in (repo / "ops/scale_rows.py").read_text()
    status, _, [change] = command("verify", "--against", "HEAD")
    assert (status, [model["verdict"] for model in change["models"]]) == (1, ["verified", "rejected"])


@pytest.fixture
def patch(change, example, candidates, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return change(example("scale_rows"), candidates(example("scale_rows"))[0])


def verdicts(evidence):
    return {model.device: model.verdict for model in evidence.models}


def test_each_model_has_its_own_cache_entries(cluster, checker, patch):
    first, second = checker.check(patch), checker.check(patch)
    assert first == second
    assert [(model.device, model.time_ratio) for model in second.models] == [("Fast", 1.01), ("Slow", 1.3)]
    assert len(cluster.jobs()) == 2


def test_recorded_launches_travel_with_their_job(cluster, checker, patch, tmp_path):
    (file := tmp_path / "launch.pt").write_text("tensors")
    trial = next(Planner(patch, on_gpu=False).plans()).job.trials[0]
    assert checker.check(replace(patch, recorded=[replace(trial, recording=str(file))])).verdict is Verdict.VERIFIED
    copies = [item for job in cluster.jobs() for item in job["recordings"].items()]
    assert [(Path(path).is_relative_to(cluster.desk), Path(path).exists(), data) for path, data in copies] == [
        (True, False, "tensors")
    ] * 2


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.slow
def test_cuda_is_compiled_here_for_each_model(cluster, command, repo):
    source = "__global__ void fill(float* x, int n) { x[blockIdx.x * n + threadIdx.x] = 1; }\n"
    (repo / "fill.cu").write_text(source + "void run(float* x, int rows, int n) { fill<<<rows, 128>>>(x, n); }\n")
    status, output, [patch] = command("apply", "fill.cu", "--max-slowdown", "50")
    assert (status, [model["verdict"] for model in patch["models"]]) == (0, ["verified", "verified"]), output
    targets = {(job["node"], *set(job["targets"])) for job in cluster.jobs()}
    assert targets == {("fast", "sm_90a"), ("slow", "sm_80")}


def test_a_patch_that_crashes_its_worker_is_rejected_and_not_retried(cluster, checker, patch):
    (cluster.desk / "crash").touch()
    evidence = checker.check(patch)
    assert verdicts(evidence) == {"Fast": Verdict.REJECTED, "Slow": Verdict.REJECTED}
    assert evidence.reason.startswith("running the patch: the worker died (Aborted)")
    assert len(cluster.jobs()) == 2


def test_a_failing_node_is_not_blamed_on_the_patch(cluster, checker, patch):
    """Both workers die first. Then Fast turns out to have lost its GPU, and Slow's node goes down."""
    for node in cluster.nodes:
        (cluster.desk / f"hold-{node}").touch()
    with ThreadPoolExecutor(1) as threads:
        checking = threads.submit(checker.check, patch)
        cluster.until(lambda: len(cluster.jobs()) == 2)
        (cluster.desk / "unplug-fast").touch()
        for job in cluster.jobs():
            os.kill(job["pid"], signal.SIGKILL)
        cluster.kill("slow")
        evidence = checking.result()
    assert verdicts(evidence) == {"Fast": Verdict.UNCHECKED, "Slow": Verdict.UNCHECKED}
    assert evidence.reason == "Fast: every node that could check it was lost (its GPU is gone)"
