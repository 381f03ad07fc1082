"""What the caller wants from the rules."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from codemods.patches import Candidate, KernelId
from codemods.priors.model import SizeModel
from codemods.triton.observed import Observed


@dataclass(frozen=True)
class Request:
    paths: frozenset[Path]
    """Findings and edits stay inside these files."""
    possible: bool = False
    fixes: bool = True
    """Whether patches need their candidates, or only their findings."""
    model: SizeModel = field(default_factory=SizeModel)
    ignores: bool = True
    """Whether `kpatch: ignore` comments count."""
    alternatives: bool = True
    """Whether a patch needs more candidates than its first."""
    shared: frozenset[KernelId] = frozenset()
    """The functions that several kernels run, if some of those kernels are not given to the rule."""
    context: frozenset[KernelId] = frozenset()
    """Kernels that are given only because another's plan depends on them."""
    launches: Mapping[KernelId, Sequence[Observed]] | None = None
    """Real launches, which then take the place of the size model."""

    def wanted(self, candidates: Iterable[Candidate]) -> tuple[Candidate, ...]:
        """Those that are not wanted are never worked out."""
        return tuple(dict.fromkeys(islice(candidates, (None if self.alternatives else 1) if self.fixes else 0)))
