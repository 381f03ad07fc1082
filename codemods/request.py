"""What the caller wants from the rules."""

from dataclasses import dataclass, field
from pathlib import Path

from codemods.sizes import SizeModel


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
