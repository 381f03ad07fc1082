import contextlib
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

SITE = Path(__file__).with_name("site")
# Without this, Ray finds its own address by way of a public one, and listens on every interface.
LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
TOKEN = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
# A lost node is noticed within two seconds.
SETTINGS = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 300, "health_check_failure_threshold": 5}
SETTINGS |= {"enable_worker_prestart": False}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Cluster:
    """Real Ray nodes on 127.0.0.1. Files on the desk steer their workers, as site/sitecustomize.py shows."""

    def __init__(self, desk):
        self.desk, self.nodes = desk, {}
        self.head, self.address = f"127.0.0.1:{free_port()}", f"ray://127.0.0.1:{free_port()}"

    def start(self, name, variables, **parameters):
        parameters |= {"node_ip_address": "127.0.0.1", "num_cpus": 1, "object_store_memory": 80_000_000}
        parameters |= {"min_worker_port": 0, "max_worker_port": 0, "node_manager_port": 0}
        parameters |= {"include_log_monitor": False, "dashboard_agent_listen_port": 0, "temp_dir": f"{self.desk}/ray"}
        # Nodes that start at once would choose the same names.
        parameters |= {f"{part}_socket_name": f"{self.desk}/{name}.{part}" for part in ("raylet", "plasma_store")}
        # Real nodes share no disk. These would unpack a job's code into one folder, where one may find it half there.
        parameters["runtime_env_dir_name"] = f"{name}_runtime"
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(self.desk),
            "TMPDIR": str(self.desk),
            **LOOPBACK,
            **TOKEN,
        }
        environment |= {"PYTHONPATH": str(SITE), "NODE_NAME": name, "NODE_DESK": str(self.desk), **variables}
        command = [sys.executable, SITE / "node.py", json.dumps(parameters)]
        with (self.desk / f"{name}.log").open("w") as log:
            self.nodes[name] = subprocess.Popen(
                command, cwd=self.desk, env=environment, stdout=log, stderr=log, start_new_session=True
            )

    def start_head(self):
        own, client = (int(address.rpartition(":")[2]) for address in (self.head, self.address))
        quiet = {"include_dashboard": False, "no_monitor": True, "_system_config": SETTINGS}
        self.start("head", {}, num_gpus=0, gcs_server_port=own, ray_client_server_port=client, **quiet)
        self.ready()
        self.until(lambda: listens(client))

    def add(self, name, gpu=None, ratio=1.0, arch="sm_90"):
        variables = {"NODE_GPU": gpu, "NODE_RATIO": str(ratio), "NODE_ARCH": arch} if gpu else {}
        resources = {f"accelerator_type:{gpu}": 1} if gpu else {}
        self.start(name, variables, gcs_address=self.head, num_gpus=len(resources), resources=resources)

    def ready(self):
        for name, process in self.nodes.items():
            log = self.desk / f"{name}.log"
            self.until(lambda: "The node is up" in log.read_text() or process.poll() is not None)  # noqa: B023
            assert process.poll() is None, log.read_text()

    def kill(self, name):
        process = self.nodes.pop(name)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    def state(self):
        """What an autoscaler would read."""
        from ray._raylet import GcsClient
        from ray.autoscaler.v2.sdk import get_cluster_resource_state

        return get_cluster_resource_state(GcsClient(self.head))

    def demands(self):
        return [dict(pending.request.resources_bundle) for pending in self.state().pending_resource_requests]

    def has_gpu(self):
        return any("GPU" in node.total_resources for node in self.state().node_states)

    def jobs(self):
        return [json.loads(line) for line in (self.desk / "jobs").read_text().split("\n")[:-1]]

    def clear(self):
        (self.desk / "jobs").write_text("")
        for pattern in ("hold-*", "unplug-*", "crash", "kill-fork"):
            for file in self.desk.glob(pattern):
                file.unlink()

    @staticmethod
    def until(condition):
        deadline = time.monotonic() + 120
        while not (found := condition()):
            assert time.monotonic() < deadline
            time.sleep(0.02)
        return found


@pytest.fixture(scope="module")
def nodes():
    """A head with one core. Its folder is short, since the path of a socket has to be."""
    cluster = Cluster(Path(tempfile.mkdtemp(prefix="ray", dir="/tmp")))
    try:
        with pytest.MonkeyPatch.context() as patch:
            for name, value in (LOOPBACK | TOKEN).items():
                patch.setenv(name, value)
            cluster.start_head()
            yield cluster
    finally:
        for name in reversed(list(cluster.nodes)):
            cluster.kill(name)
        shutil.rmtree(cluster.desk, ignore_errors=True)


@pytest.fixture
def cluster(nodes):
    nodes.clear()
    return nodes
