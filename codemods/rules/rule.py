"""All that the rest of kpatch knows of a rule."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from codemods.cuda import analysis as cuda
from codemods.patches import Patch
from codemods.request import Request
from codemods.triton import analysis as triton
from codemods.triton.modules import Project


class Symptom(Enum):
    """How a fault shows in a crash."""

    BAD_ADDRESS = auto()
    BAD_INDEX = auto()
    REFUSED_LAUNCH = auto()


@dataclass(frozen=True)
class Rule:
    """Its page is `docs/<name>.md`."""

    name: str
    faults: str
    """What it finds, in the plural, for a pull request's title."""
    explanation: str
    symptoms: frozenset[Symptom]
    in_triton: Callable[[Project, Sequence[triton.Kernel], Request], Iterator[Patch]] | None = None
    in_cuda: Callable[[cuda.Analysis, Sequence[cuda.Kernel], Request], Iterator[Patch]] | None = None
    """Each yields patches with their findings, the functions they change, and their candidates, simplest first."""
    cures_race: bool = False
    """The original is then no reference for results or time, and the patch is checked by its ordering."""
