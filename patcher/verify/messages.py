"""What a worker sends back."""

from dataclasses import dataclass, replace

from patcher.verify.verdicts import Evidence


@dataclass(frozen=True)
class Machine:
    """A worker's first message."""

    toolchain: str | None
    gpu: str | None = None
    free_memory: int = 0
    lack: str | None = None
    """Why there is no toolchain, or no GPU."""


@dataclass(frozen=True)
class Result:
    evidence: Evidence
    compiled: frozenset[int] = frozenset()
    """The trials for which both versions compiled."""
    ran: frozenset[int] = frozenset()
    """The trials that wrote something, and the same in both versions."""
    broken: bool = False
    """The worker failed or died, so it is not used again and the result is not stored."""


@dataclass(frozen=True)
class Stage:
    """Sent before each step, so that a step that never returns still ends in a verdict with a reason."""

    doing: str
    seconds: float | None
    if_failed: Result

    def failed(self, cause: str) -> Result:
        evidence = replace(self.if_failed.evidence, reason=f"{self.doing}: {cause}")
        return replace(self.if_failed, evidence=evidence, broken=True)
