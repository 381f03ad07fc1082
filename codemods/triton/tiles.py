"""The bookkeeping that turns a program id into a tile, as in a grouped or persistent matmul.

Host and kernel seldom spell a count of tiles so alike that dividing by it cancels, so these steps are recognised.
"""

from collections.abc import Iterable

from codemods import names
from codemods.sizes import Role
from codemods.triton.addresses import arms, magnitude_inputs
from codemods.triton.flow import Flow
from codemods.triton.values import Op, Value, ancestors, is_uniform

_DIVISIONS = (Op.DIV, Op.MOD)


def tile_numbers(flow: Flow) -> set[Value]:
    """What is split into a tile's coordinates, and all that adds up to it. No memory holds 2^31 such tiles."""
    return set(
        ancestors(
            (value.args[0] for value in flow.values if value.op in _DIVISIONS and _splits(value)), magnitude_inputs
        )
    )


def strided_programs(flow: Flow) -> set[Value]:
    """The counters of loops that stride over grid y or z, and their steps. No grid has 2^31 programs on those."""
    found = set[Value]()
    for value in (value for value in flow.values if value.op is Op.CARRIED):
        first, step = (arg.origin for arg in value.args)
        if first.op is Op.PID and first.data and step.op is Op.ADD and step.args[1].origin.op is Op.PROGRAMS:
            found |= {value, step}
    return found


def splits_tiles(flow: Flow) -> bool:
    return any(_splits(value) for value in flow.values if value.op in _DIVISIONS)


def tile_starts(flow: Flow, limits: Iterable[tuple[Value, Value]]) -> dict[Value, Value | None]:
    """The steps from a split to a position along one axis, each with the size that masks it if there is one."""
    scaled = [(value, None) for value in flow.values if value.op is Op.MUL and _tile_inputs(value)]
    wrapped = [(v.args[0], v.args[1]) for v in flow.values if v.op is Op.MOD and v.vector and is_uniform(v.args[1])]
    found: dict[Value, Value | None] = {}
    for position, limit in (*scaled, *wrapped, *limits):
        parts = ancestors([position], _tile_inputs)
        if any(map(_splits, parts)):
            found |= {part: limit for part in parts if part.op in (Op.ADD, Op.MUL, Op.DIV) and not is_uniform(part)}
    return found


def block_positions(flow: Flow) -> set[Value]:
    """The tile starts that block pointers take as offsets. Each stays within one dimension, however giant."""
    return set(ancestors((value.args[0] for value in flow.values if value.op is Op.BLOCK_INDEX), _tile_inputs))


def _splits(value: Value) -> bool:
    """Whether this divides a program id, or a persistent kernel's tile number, by a count of tiles."""
    if value.op not in _DIVISIONS or value.vector:
        return False
    index, count = ({v.op for v in ancestors([arg])} for arg in value.args)
    return Op.PID in index and Op.CDIV in count


def _tile_inputs(value: Value) -> tuple[Value, ...]:
    if value.op is Op.MUL:
        return value.args if any(map(_is_tile_size, value.args)) else ()
    if value.op is Op.CAST:
        return value.args[:1]
    return value.args if value.op is Op.ADD else arms(value)


def _is_tile_size(value: Value) -> bool:
    origin = value.origin
    return origin.op is Op.PARAM and origin.constexpr and names.size_role(origin.data) is Role.TILE
