"""Connecting to a Ray cluster, and sending it kpatch's own code."""

import logging
import os
import re
import shutil
import signal
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path

from patcher.errors import KpatchError

_CONNECT_SECONDS = 10
_ATTEMPTS = 4
# Under `uv run`, Ray would upload the working directory.
_SWITCHES = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
# Through these, Ray would pass variables and files of this machine on to the nodes.
_FORWARDING = ("RAY_RUNTIME_ENV", "RAY_RUNTIME_ENV_HOOK", "RAY_JOB_CONFIG_JSON_ENV_VAR")
_ADDRESS = re.compile(r"(?:ray://)?(?:([A-Za-z0-9][\w.-]*)|\[([0-9A-Fa-f:]+)\]):([0-9]{1,5})")


def endpoint(address: str) -> tuple[str, int]:
    """Ray takes other forms too, and for some of them starts a cluster of its own."""
    if not (match := _ADDRESS.fullmatch(address)) or not 0 < int(match[3]) < 2**16:
        raise KpatchError("--ray takes ray://HOST:PORT, or HOST:PORT on a node of the cluster")
    return match[1] or match[2], int(match[3])


def need_ray(address: str) -> None:
    for package in ("ray", "grpc") if address.startswith("ray://") else ("ray",):
        if find_spec(package) is None:
            raise KpatchError(f"--ray needs {package}, which is not installed; install kpatch's `ray` extra")


@contextmanager
def connected(address: str) -> Iterator[None]:
    try:
        # Ray would go on trying for minutes.
        socket.create_connection(endpoint(address), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise KpatchError(f"cannot reach the Ray cluster at {address}: {error}") from None
    with ExitStack() as stack:
        code = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kpatch-")))
        for package in ("codemods", "patcher"):
            unneeded = shutil.ignore_patterns("__pycache__", "docs")
            shutil.copytree(Path(__file__).parents[3] / package, code / package, ignore=unneeded)
        with _shielded():
            import ray

            logging.getLogger("ray.util.client.logsclient").disabled = True
            stack.callback(ray.shutdown)
            try:
                _join(address, code)
            except Exception as error:
                raise KpatchError(f"cannot use the Ray cluster at {address}: {gist(error)}") from None
        yield


def _join(address: str, code: Path) -> None:
    """Ray's proxy forks a server for each `ray://` client, and a race in gRPC now and then kills the fork."""
    import ray

    environment = {"working_dir": str(code)}
    for attempt in range(1, _ATTEMPTS + 1):
        try:
            ray.init(address, runtime_env=environment, logging_level=logging.CRITICAL, log_to_driver=False)
            return
        except ConnectionAbortedError:
            if attempt == _ATTEMPTS:
                raise
            ray.shutdown()


@contextmanager
def _shielded() -> Iterator[None]:
    """Ray gets its switches, and neither they nor its own changes reach a later `--run` command or `kill`."""
    environment, on_kill = dict(os.environ), signal.getsignal(signal.SIGTERM)
    os.environ.update(_SWITCHES)
    for name in _FORWARDING:
        os.environ.pop(name, None)
    try:
        yield
    finally:
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
        signal.signal(signal.SIGTERM, on_kill)


def gist(error: BaseException) -> str:
    """One line. Ray wraps a cause in the tracebacks of each process that it came through."""
    text = str(getattr(error, "cause", None) or error)
    return " ".join(re.split(r"^[\w.]+Error: ", text, flags=re.MULTILINE)[-1].split())[:600] or type(error).__name__
