"""How much a patch has to show."""

from dataclasses import dataclass

from patcher.errors import KpatchError
from patcher.verify.verdicts import Evidence, Verdict

DEFAULT_SLOWDOWN = 2.0
# A racy kernel is wrong at every size, so its cure may cost more.
RACE_SLOWDOWN = 5.0
NOT_CHECKED = Evidence(Verdict.UNCHECKED, "neither compiled nor run, under --require none")


@dataclass(frozen=True)
class Policy:
    bar: Verdict | None = None
    """None stands for `verified` with a GPU and `compiled` without one. A cluster then has to give a GPU."""
    max_slowdown: float = DEFAULT_SLOWDOWN
    """In percent."""
    command: str | None = None
    cache: bool = True
    ray: str | None = None
    """The address of the cluster that runs the jobs."""

    def __post_init__(self) -> None:
        if self.command is not None and self.bar is Verdict.UNCHECKED:
            raise KpatchError("--run runs the repository's code, which --require none rules out")
        if self.ray is not None and self.bar is Verdict.UNCHECKED:
            raise KpatchError("--ray checks patches on a cluster, which --require none rules out")


def shortfall(evidence: Evidence, bar: Verdict) -> str | None:
    """Why `evidence` does not reach the bar, and the flag that would get it through."""
    if evidence.verdict >= bar:
        return None
    if evidence.too_slow and evidence.time_ratio:
        return f"{evidence.reason}; --max-slowdown {int(evidence.time_ratio * 100) - 98} would accept it"
    if evidence.verdict is Verdict.REJECTED:
        return evidence.reason
    flag = "none" if evidence.verdict is Verdict.UNCHECKED else str(evidence.verdict)
    return f"{evidence.reason}; --require {flag} would accept it"
