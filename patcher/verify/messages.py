"""What a worker is sent, and what it sends back."""

from dataclasses import dataclass, replace

from patcher.verify import jobs
from patcher.verify.cuda import jobs as cuda_jobs
from patcher.verify.verdicts import Evidence, Verdict

AnyJob = jobs.Job | cuda_jobs.Job


@dataclass(frozen=True)
class Machine:
    """A worker's first message."""

    toolchain: str | None
    gpu: str | None = None
    free_memory: int = 0
    lack: str | None = None
    """Why there is no toolchain, or no GPU."""
    arch: str | None = None
    """Such as "sm_90". Only an NVIDIA GPU has one, and it runs CUDA jobs even with no toolchain for Triton."""


@dataclass(frozen=True)
class Result:
    evidence: Evidence
    compiled: frozenset[int] = frozenset()
    """The trials for which both versions compiled. For a CUDA job, those that were conclusive."""
    ran: frozenset[int] = frozenset()
    """The trials that wrote something, and the same in both versions. For a CUDA job, the lines that they ran."""
    broken: bool = False
    """The worker failed or died, so it is not used again and the result is not stored."""


def at_first(job: AnyJob) -> Result:
    """What is known before a worker starts. A CUDA job holds code that has compiled."""
    return Result(Evidence(Verdict.COMPILED if isinstance(job, cuda_jobs.Job) else Verdict.UNCHECKED))


@dataclass(frozen=True)
class Stage:
    """Sent before each step, so that a step that never returns still ends in a verdict with a reason."""

    doing: str
    seconds: float | None
    if_failed: Result

    def failed(self, cause: str) -> Result:
        evidence = replace(self.if_failed.evidence, reason=f"{self.doing}: {cause}")
        return replace(self.if_failed, evidence=evidence, broken=True)
