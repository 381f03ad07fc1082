"""When a grid counts as too long, in either language."""

from collections.abc import Sequence

from codemods.findings import Confidence
from codemods.sizes import GRID_YZ_LIMIT, Dimension, Role

AXES = {1: "y", 2: "z"}
_DATA = (Role.ROWS, Role.ELEMENTS)
_BATCHES = (Role.BATCH, Role.REQUESTS)


def too_long(dimensions: Sequence[Dimension], factor: float, largest: float) -> Confidence | None:
    """Only data makes a grid likely to be too long. A batch on its own is not quite enough."""
    if largest <= GRID_YZ_LIMIT:
        return None
    roles = [dimension.role for dimension in dimensions]
    times_batch = any(role in _BATCHES for role in roles) and (Role.HEADS in roles or factor >= 8)
    return Confidence.LIKELY if any(role in _DATA for role in roles) or times_batch else Confidence.POSSIBLE


def grid_message(factors: Sequence[tuple[int, Sequence[str]]]) -> str:
    counts = " or ".join(f"{AXES[axis]} ({' × '.join(words)})" for axis, words in factors)
    return f"the launch fails once grid {counts} passes {GRID_YZ_LIMIT:,}"
