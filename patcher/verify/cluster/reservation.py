"""Reserving a cluster's GPUs, or its cores where compiling is enough, and sorting them by model."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from rich.console import Console

from patcher.errors import KpatchError
from patcher.report.progress import progress
from patcher.report.text import say
from patcher.verify.cluster.connection import gist
from patcher.verify.cluster.fleet import Fleet, Lease, among, release
from patcher.verify.cluster.station import Station, this_node
from patcher.verify.messages import Machine

SCALE_UP_SECONDS = 600
"""For a node with a GPU to join a cluster that has none. It may have to boot and pull an image."""
WAIT_SECONDS = 300
"""For the first GPU of each kind."""
GRACE_SECONDS = 20
"""For the others, after that. Those that are busy or slower to start are left out."""
_KIND = "accelerator_type:"
_POLL_SECONDS = 0.5
_WITHOUT_GPU = "--require compiled would do without one, and run no patch"


@dataclass(frozen=True)
class Claim:
    """What one station asks for."""

    kind: str
    """Ray's name for the GPU, which can cover several models. One station of each kind has to start."""
    nodes: tuple[str, ...]
    """Any of these will do."""
    gpus: int
    workers: int


def claims(nodes: Sequence[Mapping[str, Any]], wanted: int) -> list[Claim]:
    """`nodes` is as `ray.nodes` gives it. Each kind of GPU gets at most `wanted` stations."""
    alive = {node["NodeID"]: node["Resources"] for node in nodes if node["Alive"]}
    kinds: dict[str, list[str]] = {}
    for node, has in alive.items():
        if has.get("GPU", 0) >= 1:
            kind = next((f"{name.removeprefix(_KIND)} GPU" for name in has if name.startswith(_KIND)), "GPU")
            kinds.setdefault(kind, []).append(node)
    found: list[Claim] = []
    for kind, members in kinds.items():
        gpus, cores = (int(sum(alive[node].get(name, 0) for node in members)) for name in ("GPU", "CPU"))
        found += [Claim(kind, tuple(members), 1, max(min(cores // gpus, wanted), 1))] * min(gpus, wanted)
    with_cores = {node: int(has["CPU"]) for node, has in alive.items() if has.get("CPU", 0) >= 1}
    return found or [Claim("node", (node,), 0, min(cores, wanted)) for node, cores in with_cores.items()]


@contextmanager
def reserved(wanted: int, needs_gpu: bool) -> Iterator[list[Fleet]]:
    """One fleet for each GPU model and toolchain, or a single one where no GPU is up and none is needed."""
    import ray

    nodes = ray.nodes()
    if needs_gpu and not _has_gpu(nodes):
        nodes = _scaled_up()
    if not (asked := claims(nodes, max(wanted, 1))):
        raise KpatchError("the Ray cluster has no node with a GPU or a CPU")
    with ExitStack() as stack:
        actors = [_start(claim) for claim in asked]
        try:
            leases = _leases(asked, actors)
        except BaseException:
            release(actors)
            raise
        alike: dict[Machine, list[Lease]] = {}
        for lease in leases:
            alike.setdefault(replace(lease.machine, free_memory=0), []).append(lease)
        groups = sorted(alike.values(), key=lambda group: ascii((group[0].machine.gpu, group[0].machine.toolchain)))
        if not asked[0].gpus:
            groups = [max(groups, key=lambda group: (bool(group[0].machine.toolchain), len(group)))]
        fleets = [Fleet(group) for group in groups]
        for fleet in fleets:
            stack.callback(fleet.close)
        used = [lease.actor for group in groups for lease in group]
        release([lease.actor for group in alike.values() if group not in groups for lease in group])
        release([actor for actor in actors if not any(actor is other for other in used)], started=False)
        yield fleets


def _has_gpu(nodes: Sequence[Mapping[str, Any]]) -> bool:
    return any(claim.gpus for claim in claims(nodes, 1))


def _scaled_up() -> Sequence[Mapping[str, Any]]:
    """The nodes, once one of them has a GPU."""
    import ray

    # The autoscaler adds a node for a task that fits nowhere. `request_resources` would replace the requests of other
    # users, and outlive kpatch.
    demand = ray.remote(this_node).options(num_gpus=1, num_cpus=0).remote()
    try:
        waiting = f"Waiting up to {SCALE_UP_SECONDS} s for its autoscaler to add one"
        say(Console(stderr=True), f"The Ray cluster has no GPU. {waiting}; {_WITHOUT_GPU}.")
        deadline = time.monotonic() + SCALE_UP_SECONDS
        while not _has_gpu(nodes := ray.nodes()):
            if time.monotonic() > deadline:
                raise KpatchError(f"no GPU joined the Ray cluster within {SCALE_UP_SECONDS} s; {_WITHOUT_GPU}")
            if ray.wait([demand], timeout=0)[0]:
                ray.get(demand)  # Ray can be set to fail a task that no type of node would fit.
            time.sleep(_POLL_SECONDS)
    except KpatchError:
        raise
    except Exception as error:  # Ray Client has no narrower class for a lost connection.
        raise KpatchError(f"the Ray cluster gave no GPU: {gist(error)}") from None
    finally:
        with suppress(Exception):
            ray.cancel(demand)
    return list(nodes)


def _start(claim: Claim) -> Any:
    import ray

    # A GPU is taken whole, so Ray runs nothing else on it. Its cores are not, so that a free GPU never waits for them.
    station = ray.remote(Station).options(
        num_gpus=claim.gpus,
        num_cpus=0 if claim.gpus else 1,
        label_selector=among(claim.nodes),
        max_concurrency=claim.workers + 1,
    )
    return station.remote(claim.workers)


def _leases(asked: Sequence[Claim], actors: Sequence[Any]) -> list[Lease]:
    import ray

    pending = {actor.open.remote(): (claim, actor) for claim, actor in zip(asked, actors, strict=True)}
    missing = {claim.kind: f"none was free within {WAIT_SECONDS} s" for claim in asked}
    leases, deadline = [], time.monotonic() + WAIT_SECONDS
    with progress("Reserving GPUs" if asked[0].gpus else "Reserving nodes", len(asked)) as advance:
        while pending and time.monotonic() < deadline:
            for answer in ray.wait(list(pending), timeout=_POLL_SECONDS)[0]:
                claim, actor = pending.pop(answer)
                try:
                    node, machine, size = ray.get(answer)
                    if claim.gpus and not machine.gpu:
                        release([actor])
                        raise KpatchError(f"on its node, {machine.lack}")
                    leases.append(Lease(actor, node, machine, size))
                    missing.pop(claim.kind, None)
                except (ray.exceptions.RayError, KpatchError) as error:
                    if claim.kind in missing:
                        missing[claim.kind] = gist(error)
                advance()
            if not missing:
                deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
    for kind, cause in missing.items():
        raise KpatchError(f"no {kind} of the Ray cluster can be used: {cause}")
    return leases
