"""What the caller wants from the rules."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path

from codemods.findings import Skipped
from codemods.patches import Candidate, KernelId
from codemods.priors.model import SizeModel
from codemods.triton.observed import Observed


class Form(str, Enum):
    """A gated fix chooses at launch, so that inputs which worked run the original's machine code."""

    AUTO = "auto"
    PLAIN = "plain"
    GATED = "gated"


class GridForm(str, Enum):
    AUTO = "auto"
    LOOP = "loop"
    FOLD = "fold"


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
    form: Form = Form.AUTO
    grid_form: GridForm = GridForm.AUTO
    whole: bool = False
    """Whether a kernel with a finding is also cured of all that only the `roomy` size model shows."""
    touched: frozenset[KernelId] = frozenset()
    """Kernels to cure whole, though an earlier rule's patch may have taken their findings away."""
    kernels: tuple[str, ...] = ()
    """Globs. With any, only the kernels that they name are asked about."""

    def names(self, kernel: str) -> bool:
        return not self.kernels or any(fnmatchcase(kernel, glob) for glob in self.kernels)

    def concerns(self, item: Skipped) -> bool:
        """A file that was skipped whole may hold any kernel."""
        return item.kernel is None or self.names(item.kernel)

    def wanted(self, candidates: Iterable[Candidate]) -> tuple[Candidate, ...]:
        """Those that are not wanted are never worked out. Where the wanted form has none, the other stands in."""
        if not self.fixes:
            return ()
        if self.form is not Form.GATED and not self.alternatives:
            return tuple(islice(candidates, 1))
        every = tuple(dict.fromkeys(candidates))
        fitting = (own for own in every if self.form is Form.AUTO or own.is_gated == (self.form is Form.GATED))
        return tuple(fitting) or every
