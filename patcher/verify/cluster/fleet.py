"""Spreading jobs over the stations of one GPU model, and trying again when one is lost."""

import contextlib
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from patcher.errors import KpatchError
from patcher.verify.cluster.connection import gist
from patcher.verify.cluster.station import Parcel, this_node
from patcher.verify.messages import AnyJob, Machine, Result

# Few, since it may be the job that brings nodes down.
_ATTEMPTS = 3
_CLOSE_SECONDS = 5
_ANSWER_SECONDS = 60


class NodeLost(Exception):
    """Why a job has no result. It says nothing about the patch."""


@dataclass(eq=False)
class Lease:
    """A station, as seen from here."""

    actor: Any
    node: str
    machine: Machine
    size: int
    busy: int = 0


class Fleet:
    """`run` may be called from any number of threads."""

    def __init__(self, leases: Sequence[Lease]) -> None:
        self.machine, self.size = leases[0].machine, sum(lease.size for lease in leases)
        self._leases = list(leases)
        self._change = threading.Condition()
        self._closed = False
        self._last_loss = ""

    def run(self, job: AnyJob) -> Result:
        import ray

        for _ in range(_ATTEMPTS):
            lease = self._take()
            try:
                parcel = Parcel.of(job)
                try:
                    result: Result = ray.get(lease.actor.run.remote(parcel))
                    if not result.broken or self._is_up(lease.node):
                        return result
                    self._drop(lease, "")
                except Exception as error:  # Ray Client has no narrower class for a lost connection.
                    self._drop(lease, "" if isinstance(error, ray.exceptions.RayActorError) else gist(error))
            finally:
                with self._change:
                    lease.busy -= 1
                    self._change.notify_all()
        raise NodeLost(f"{_ATTEMPTS} nodes were lost while they checked it{self._last_loss}")

    def _is_up(self, node: str) -> bool:
        """A station outlives its node by a moment, and Ray's list lags. Only a node that is up starts a new task."""
        import ray

        answer = ray.remote(this_node).options(num_cpus=0, label_selector=among([node])).remote()
        deadline = time.monotonic() + _ANSWER_SECONDS
        while not ray.wait([answer], timeout=0.5)[0]:
            listed = any(entry["Alive"] and entry["NodeID"] == node for entry in ray.nodes())
            if self._closed or not listed or time.monotonic() > deadline:
                return False
        return bool(ray.get(answer) == node)

    def _take(self) -> Lease:
        with self._change:
            self._change.wait_for(lambda: not self._leases or any(one.busy < one.size for one in self._leases))
            if self._closed:
                raise KpatchError("interrupted")
            if not self._leases:
                raise NodeLost(f"every node that could check it was lost{self._last_loss}")
            lease = min(self._leases, key=lambda one: one.busy / one.size)
            lease.busy += 1
            return lease

    def _drop(self, lease: Lease, cause: str) -> None:
        with self._change:
            if lease not in self._leases:
                return
            self._leases.remove(lease)
            self._last_loss = cause and f" ({cause})"
        release([lease.actor])

    def close(self) -> None:
        with self._change:
            leases, self._leases, self._closed = self._leases, [], True
            self._change.notify_all()
        release([lease.actor for lease in leases])


def among(nodes: Sequence[str]) -> dict[str, str]:
    return {"ray.io/node-id": f"in({','.join(nodes)})"}


def release(actors: Sequence[Any], started: bool = True) -> None:
    """A station gets a moment to remove its files. If the connection is gone, Ray frees the GPUs by itself."""
    import ray

    with contextlib.suppress(Exception):
        if actors and started:
            ray.wait([actor.close.remote() for actor in actors], num_returns=len(actors), timeout=_CLOSE_SECONDS)
        for actor in actors:
            ray.kill(actor)
