"""Launches whose grid can pass the hardware's limit on y or z."""

from collections.abc import Sequence
from dataclasses import dataclass

from codemods.cuda.bounds import Bounds
from codemods.cuda.launches import Launch
from codemods.cuda.roles import may_hold_tokens
from codemods.cuda.values import PASSING, Op, Value, ancestors
from codemods.findings import Confidence
from codemods.grids import AXES, too_long
from codemods.sizes import GRID_YZ_LIMIT, SizeModel


@dataclass(frozen=True)
class Oversize:
    axis: int
    confidence: Confidence
    factors: tuple[str, ...]
    """What it is the product of, in the size model's words."""


def oversized(launch: Launch, model: SizeModel) -> list[Oversize]:
    """A cooperative launch has to fit on the GPU at once, which is a far lower limit."""
    sizes = launch.extents("grid")
    if launch.is_cooperative or all(sizes[axis].number for axis in AXES):
        return []
    bounds, found = Bounds(model, launch), []
    for axis in (axis for axis in AXES if not _is_guarded(launch, sizes[axis])):
        dimensions, factor = bounds.factors(sizes[axis]), bounds.leading(bounds.of(sizes[axis]))[1]
        if confidence := too_long(dimensions, factor, bounds.largest(sizes[axis])):
            confidence = Confidence.LIKELY if _may_be_tokens(sizes[axis]) else confidence
            found.append(Oversize(axis, confidence, tuple(dimension.role.value for dimension in dimensions)))
    return found


def _may_be_tokens(size: Value) -> bool:
    def factors(value: Value) -> Sequence[Value]:
        if value.op is Op.SYMBOL:
            return value.data.sources()  # type: ignore[no-any-return]
        return value.args[:1] if value.op in PASSING else value.args if value.op is Op.MUL else ()

    return any(value.op is Op.SYMBOL and may_hold_tokens(value.data) for value in ancestors([size], factors))


def _is_guarded(launch: Launch, size: Value) -> bool:
    """Whether the launch is only reached after the project's own test of this size against the limit."""
    own = {value for value in ancestors([size]) if value.op in (Op.SYMBOL, Op.CALL) and not value.data.constant}
    tests = (test for test in ancestors(c.value for c in launch.call.conditions) if test.op is Op.COMPARE)
    return any(
        any(side.number in (GRID_YZ_LIMIT, GRID_YZ_LIMIT + 1) for side in test.args)
        and own <= set(ancestors(test.args))
        for test in tests
    )
