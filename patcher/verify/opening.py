"""Opening a checker on this machine, or on a cluster."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from patcher.verify.checker import Checker
from patcher.verify.policy import Policy
from patcher.verify.pool import Pool
from patcher.verify.verdicts import Verdict


@contextmanager
def open_checker(policy: Policy, wanted: int) -> Iterator[Checker]:
    """With at most `wanted` workers, or as many for each GPU model of a cluster."""
    if policy.ray:
        from patcher.verify.cluster.checker import ClusterChecker
        from patcher.verify.cluster.connection import connected
        from patcher.verify.cluster.reservation import reserved

        # A cluster's GPUs may have scaled to zero, so their absence must not lower the bar as it does on one machine.
        needs_gpu = policy.bar is None or policy.bar > Verdict.COMPILED
        with (
            connected(policy.ray),
            reserved(wanted, needs_gpu) as fleets,
            closing(ClusterChecker(fleets, policy)) as spread,
        ):
            yield spread
        return
    with Pool(wanted) as pool, closing(Checker(pool, policy)) as checker:
        yield checker
