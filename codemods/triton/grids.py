"""Launches whose grid can pass the hardware's limit on y or z."""

from dataclasses import dataclass

from codemods.findings import Confidence
from codemods.grids import AXES, too_long
from codemods.sizes import GRID_YZ_LIMIT, Role, SizeModel
from codemods.triton.analysis import Kernel
from codemods.triton.bounds import Bounds
from codemods.triton.launches import Launch, Site
from codemods.triton.values import Op, ancestors


@dataclass(frozen=True)
class Oversize:
    site: Site
    axis: int
    confidence: Confidence
    factors: tuple[str, ...]
    """What it is the product of, in the size model's words."""


def oversized(kernel: Kernel, model: SizeModel, possible: bool) -> list[Oversize]:
    found: dict[tuple[Site, int], Oversize] = {}
    for launch in kernel.launches:
        if launch.site is None or launch.grid is None or _is_guarded(launch):
            continue
        axes = [axis for axis in AXES if launch.grid[axis].number is None]
        bounds = Bounds(kernel.addresses, launch, set(), model) if axes else None
        for axis in axes:
            assert bounds is not None
            magnitude = bounds.of(launch.grid[axis])
            product, factor = bounds.leading(magnitude)
            above = sorted((d for d, power in product for _ in range(power)), key=lambda d: list(Role).index(d.role))
            confidence = too_long(above, factor, bounds.largest(launch.grid[axis]))
            earlier = found.get((launch.site, axis))
            if confidence is Confidence.LIKELY or (confidence and possible and not earlier):
                found[launch.site, axis] = Oversize(launch.site, axis, confidence, tuple(d.role.value for d in above))
    return list(found.values())


def _is_guarded(launch: Launch) -> bool:
    """Whether the launch is only reached after the project's own test against the limit."""
    tested = ancestors(test for test, _ in launch.conditions)
    return any(
        v.op is Op.COMPARE and any(arg.number in (GRID_YZ_LIMIT, GRID_YZ_LIMIT + 1) for arg in v.args) for v in tested
    )
