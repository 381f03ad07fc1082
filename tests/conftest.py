import functools
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# A shell ignores Ctrl-C in a job that it runs in the background, and so would every process that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)


@functools.cache
def has_gpu():
    # Asking torch takes seconds. These are the devices of NVIDIA, AMD and WSL.
    if not any(map(os.path.exists, ["/dev/nvidiactl", "/dev/kfd", "/dev/dxg"])):
        return False
    probe = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    return subprocess.run([sys.executable, "-c", probe], capture_output=True).returncode == 0


def pytest_collection_modifyitems(items):
    """The longest files start first, so that none is left to run alone at the end."""
    longest = ("test_loopback.py", "test_gitea.py", "test_fixtures.py", "test_cli_cuda.py", "test_cli.py")
    items.sort(key=lambda item: item.path.name not in longest)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a GPU, and there is none")


@pytest.fixture
def repo(tmp_path):
    """A git repository that holds ops/scale_rows.py."""
    folder = tmp_path / "repo"
    (folder / "ops").mkdir(parents=True)
    shutil.copy(ROOT / "examples/scale_rows.py", folder / "ops")
    subprocess.run(["git", "init", "--quiet"], cwd=folder, check=True)
    return folder


@pytest.fixture
def environment(tmp_path):
    """For a kpatch process. It sees no GPU, so that results are the same on every machine."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    hidden = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "", "KPATCH_DEBUG": ""}
    return {**os.environ, **hidden, "PYTHONPATH": path, "XDG_CACHE_HOME": str(tmp_path / "cache")}


@pytest.fixture
def kpatch(repo, environment):
    def run(*arguments, cwd=repo, gpu=False, text=True, **variables):
        env = {name: value for name, value in environment.items() if not (gpu and "VISIBLE_DEVICES" in name)}
        command = [sys.executable, "-m", "patcher", *arguments]
        return subprocess.run(command, cwd=cwd, env=env | variables, capture_output=True, text=text)

    return run
