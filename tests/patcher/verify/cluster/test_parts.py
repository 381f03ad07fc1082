"""What needs no cluster."""

import contextlib
import socket
import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from patcher.cli import app
from patcher.errors import KpatchError
from patcher.verify import cache
from patcher.verify.cluster import connection, reservation
from patcher.verify.cluster.checker import ClusterChecker
from patcher.verify.cluster.reservation import claims
from patcher.verify.cuda.jobs import Job
from patcher.verify.messages import Machine, Result
from patcher.verify.policy import Policy
from patcher.verify.verdicts import Evidence, Verdict, across_models, weakest

seeded = settings(derandomize=True, max_examples=50, deadline=None)


def refusal(repo, *arguments):
    source = (repo / "ops/scale_rows.py").read_text()
    with pytest.raises(KpatchError) as error:
        CliRunner().invoke(app, ["apply", str(repo), *arguments], catch_exceptions=False)
    assert (repo / "ops/scale_rows.py").read_text() == source
    return str(error.value)


@pytest.mark.parametrize("address", ["", "local", "127.0.0.1", "http://127.0.0.1:8265", "ray://127.0.0.1:70000"])
def test_a_bad_address_is_refused(repo, address):
    assert refusal(repo, "--ray", address).startswith("--ray takes ray://HOST:PORT")


@pytest.mark.parametrize("package", ["ray", "grpc"])
def test_a_missing_package_is_named(repo, monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    expected = f"--ray needs {package}, which is not installed; install kpatch's `ray` extra"
    assert refusal(repo, "--ray", "ray://127.0.0.1:1") == expected


def test_a_cluster_that_is_down_is_named(repo):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = f"ray://127.0.0.1:{unheard.getsockname()[1]}"
        assert refusal(repo, "--ray", address).startswith(f"cannot reach the Ray cluster at {address}: ")
        assert "--require none rules out" in refusal(repo, "--ray", address, "--require", "none")


@pytest.fixture
def scaled_to_zero(monkeypatch):
    """Stands in for Ray, on a cluster whose only GPU node is gone."""
    ray = Mock()
    ray.nodes.return_value = [
        {"NodeID": "head", "Alive": True, "Resources": {"CPU": 4}},
        {"NodeID": "gone", "Alive": False, "Resources": {"CPU": 4, "GPU": 1}},
    ]
    ray.wait.return_value = [], []
    monkeypatch.setitem(sys.modules, "ray", ray)
    monkeypatch.setattr(connection, "find_spec", lambda package: package)
    monkeypatch.setattr(connection, "connected", contextlib.nullcontext)
    monkeypatch.setattr(reservation, "_POLL_SECONDS", 0.01)
    return ray


@pytest.mark.parametrize("options", [(), ("--dry-run",), ("--require", "verified"), ("--require", "proved")])
def test_nothing_is_written_if_no_gpu_comes(repo, scaled_to_zero, monkeypatch, options):
    monkeypatch.setattr(reservation, "SCALE_UP_SECONDS", 0.05)
    error = refusal(repo, "--ray", "127.0.0.1:1", *options)
    assert error.startswith("no GPU joined the Ray cluster within 0.05 s; --require compiled")
    task = scaled_to_zero.remote.return_value.options
    task.assert_called_once_with(num_gpus=1, num_cpus=0)
    scaled_to_zero.cancel.assert_called_once_with(task.return_value.remote.return_value)


def test_a_refused_demand_ends_the_wait(repo, scaled_to_zero):
    scaled_to_zero.wait.return_value = ["demand"], []
    scaled_to_zero.get.side_effect = RuntimeError("no type of node fits")
    assert refusal(repo, "--ray", "127.0.0.1:1") == "the Ray cluster gave no GPU: no type of node fits"


def test_a_lost_connection_ends_the_wait(repo, scaled_to_zero):
    scaled_to_zero.nodes.side_effect = [[], ConnectionError("the head is gone")]
    assert refusal(repo, "--ray", "127.0.0.1:1") == "the Ray cluster gave no GPU: the head is gone"


@seeded
@given(
    st.lists(st.tuples(st.booleans(), st.integers(0, 8), st.integers(0, 4), st.sampled_from("AB"))), st.integers(1, 9)
)
def test_every_kind_of_gpu_is_claimed_and_none_twice(layout, wanted):
    nodes = [
        {"NodeID": str(index), "Alive": alive, "Resources": {"CPU": cores, "GPU": gpus, f"accelerator_type:{kind}": 1}}
        for index, (alive, cores, gpus, kind) in enumerate(layout)
    ]
    asked = claims(nodes, wanted)
    for kind in "AB":
        own = [claim for claim in asked if claim.kind == f"{kind} GPU"]
        assert len(own) == min(sum(gpus for alive, _, gpus, has in layout if alive and has == kind), wanted)
        assert all(layout[int(node)][3] == kind for claim in own for node in claim.nodes)
    assert len({claim.gpus for claim in asked}) <= 1
    assert all(1 <= claim.workers <= wanted and all(layout[int(n)][0] for n in claim.nodes) for claim in asked)


shown = st.builds(Evidence, st.sampled_from(Verdict), time_ratio=st.floats(0.5, 2))


@seeded
@given(st.lists(st.tuples(shown, shown), min_size=1, max_size=4))
def test_a_patch_gets_the_worst_of_its_kernels_and_models(table):
    rows = [[replace(cell, device=device) for device, cell in zip("AB", row, strict=True)] for row in table]
    whole = weakest([(f"kernel{index}", across_models(row)) for index, row in enumerate(rows)])
    assert [model.device for model in whole.models] == ["A", "B"]
    for evidence, cells in [*zip(whole.models, zip(*rows, strict=True), strict=True), (whole, whole.models)]:
        assert evidence.verdict == min(cell.verdict for cell in cells)
        assert evidence.time_ratio == max(cell.time_ratio for cell in cells)


def test_a_note_of_one_model_is_not_claimed_for_all():
    models = [
        Evidence(Verdict.VERIFIED, device=name, notes=notes) for name, notes in [("A", ("x", "y")), ("B", ("x",))]
    ]
    assert across_models(models).notes == ("x", "A: y")


def test_a_cache_entry_belongs_to_one_kind_of_machine():
    machine, job = Machine("triton 3.6", "H100", 1, arch="sm_90"), Job((), ())
    others = [replace(machine, **change) for change in ({"gpu": "H200"}, {"toolchain": "triton 3.9"}, {"arch": None})]
    assert len({cache.entry_for(job, one) for one in (machine, *others)}) == 4
    assert cache.entry_for(job, replace(machine, free_memory=2)) == cache.entry_for(job, machine)


def test_one_gpu_with_two_toolchains_is_two_models(change, example, candidates):
    result = Result(Evidence(Verdict.REJECTED, "it does not compile"))
    fleets = [SimpleNamespace(size=1, machine=Machine(name, "H100"), run=lambda job: result) for name in ("old", "new")]
    source = example("scale_rows")
    evidence = ClusterChecker(fleets, Policy(cache=False)).check(change(source, candidates(source)[0]))
    assert [model.device for model in evidence.models] == ["H100 with old", "H100 with new"]
