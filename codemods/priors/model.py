"""The size model: how large each kind of dimension gets in practice."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import NamedTuple

from codemods.core.integers import INT32_LIMIT

GPU_BYTES = 192 * 10**9
ELEMENT_BYTES = 2
"""Of a tensor whose dtype is not known."""


class Role(Enum):
    """What a size counts. An example grows the earlier ones first."""

    __hash__ = object.__hash__  # Enum's own is written in Python.

    ELEMENTS = "elements"
    ROWS = "rows"
    BATCH = "batch"
    REQUESTS = "request slots"
    OTHER = "a size"
    VOCABULARY = "vocabulary"
    EXPERTS = "experts"
    HIDDEN = "hidden size"
    HEADS = "heads"
    PAGES = "pages per request"
    HEAD_SIZE = "head size"
    TOP_K = "top-k"
    SPLITS = "splits"
    SETTING = "a setting"
    """It is fixed with the model, and not by the data."""
    TILE = "tile"
    SMALL = "a small count"
    STRIDE = "a stride"


class Extent(NamedTuple):
    least: int
    usual: int
    most: int


EXTENTS: Mapping[Role, Extent] = {
    Role.ELEMENTS: Extent(1, 2**24, 2**34),
    Role.ROWS: Extent(1, 4096, 2**24),
    Role.BATCH: Extent(1, 8, 2**16),
    Role.REQUESTS: Extent(1, 256, 2**16),
    Role.OTHER: Extent(1, 1024, 2**16),
    Role.VOCABULARY: Extent(256, 2**17, 2**19),
    Role.EXPERTS: Extent(1, 64, 1024),
    Role.HIDDEN: Extent(256, 4096, 2**17),
    Role.HEADS: Extent(8, 32, 256),
    Role.PAGES: Extent(1, 256, 2**14),
    Role.HEAD_SIZE: Extent(32, 128, 1024),
    Role.TOP_K: Extent(1, 8, 64),
    Role.SPLITS: Extent(1, 8, 256),
    Role.SETTING: Extent(16, 128, 2**12),
    Role.TILE: Extent(16, 64, 128),
    Role.SMALL: Extent(1, 2, 16),
    Role.STRIDE: Extent(1, 1, 1),
}
ORDINARY: Mapping[Role, int] = {role: extent.most for role, extent in EXTENTS.items()}
_ROOMY = {Role.ELEMENTS: 2**36, Role.ROWS: 2**30, Role.BATCH: 2**24, Role.OTHER: 2**20, Role.SPLITS: 2**16}

SHARED_LIMITS = (
    (Role.ROWS, (Role.BATCH, Role.SPLITS), Role.ROWS),
    (None, (Role.BATCH, Role.SPLITS), Role.BATCH),
    (None, (Role.SPLITS,), Role.SPLITS),
    (None, (Role.HEADS,), Role.HEADS),
    (Role.HEAD_SIZE, (Role.HEADS, Role.SMALL), Role.HIDDEN),
    (Role.HIDDEN, (Role.SMALL,), Role.HIDDEN),
)
"""One size of the first role, times all of the second roles, stays within the third.

Batch × sequence is a number of rows, heads × head size is a hidden size, and work is split only when there is too
little of it to fill the GPU.
"""


@dataclass(frozen=True)
class SizeModel:
    limits: Mapping[Role, int] = field(default_factory=lambda: ORDINARY)
    lifts_grid: bool = False
    """Whether y and z may pass their limit, as they do once a loop strides over them."""
    named: Mapping[str, int] = field(default_factory=dict)
    """The bounds of variables and parameters, by name."""

    def roomy(self) -> "SizeModel":
        """Whatever dense tensors fit on one large GPU, with no limit on the grid. Patches cure a kernel for this."""
        limits = {
            role: max(most, _ROOMY.get(role, 0)) if most == ORDINARY[role] else most
            for role, most in self.limits.items()
        }
        return replace(self, limits=limits, lifts_grid=True)

    def stretched(self) -> "SizeModel":
        """The model behind `possible`: one giant dimension, or a layout with any stride."""
        giant = dict.fromkeys((Role.ROWS, Role.STRIDE), INT32_LIMIT - 1)
        return replace(self, limits={**self.limits, **giant, Role.BATCH: self.limits[Role.ROWS]})

    @property
    def is_stretched(self) -> bool:
        return self.limits[Role.STRIDE] > 1
