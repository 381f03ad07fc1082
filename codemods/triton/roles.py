"""What each size that reaches a launch counts: by its names, its place in a shape, and its use."""

import ast
from functools import cached_property

from codemods.priors import names
from codemods.priors.model import Role
from codemods.triton.flow import Flow
from codemods.triton.launches import Launch
from codemods.triton.values import Op, Symbol, Value, ancestors


class Roles:
    def __init__(self, launch: Launch) -> None:
        self._launch = launch

    @cached_property
    def per_head(self) -> bool:
        known = [*self._launch.arguments, *self._launch.variables]
        sizes = ("K", "V", "D", "d")
        return any(names.size_role(name) is Role.HEADS for name in known) or (
            any(name in known for name in ("H", "h")) and any(name in known for name in sizes)
        )

    @cached_property
    def _on_grid_x(self) -> set[Symbol]:
        grid = self._launch.grid or ()
        counted = ancestors(grid[:1], lambda v: v.args[:1] if v.op in (Op.DIV, Op.CDIV) else v.args)
        return {value.data for value in counted if value.op is Op.SYMBOL}

    def named(self, name: str) -> Role | None:
        return names.size_role(name) or self._lettered(name)

    def _lettered(self, name: str) -> Role | None:
        if name == "M" and self.per_head and "T" in self._launch.arguments:
            return Role.HEAD_SIZE  # The tokens are already counted by T.
        return names.letter_role(name, self.per_head)

    def of(self, symbol: Symbol) -> Role:
        described = next(filter(None, map(names.size_role, symbol.names)), None)
        lettered = next(filter(None, map(self._lettered, symbol.names)), None)
        if symbol.axis_of is None:
            if lettered is Role.HIDDEN and not described and symbol in self._on_grid_x and self._is_flat(symbol):
                return Role.ROWS
            return described or lettered or (Role.ROWS if symbol in self._on_grid_x else Role.OTHER)
        tensor, axis = symbol.axis_of
        rank = tensor.shape.rank
        if axis is None:
            if described not in (None, Role.ELEMENTS):
                return described or Role.ROWS
            if any(map(names.is_per_sequence, tensor.names)):
                return Role.BATCH
            if lettered and {"K", "D"} & set(symbol.names):
                return lettered  # The length of a weight vector.
            return Role.ROWS if any(map(names.is_index_tensor, tensor.names)) else Role.ELEMENTS
        if described is Role.HIDDEN and self.per_head and (rank or 0) > 2 and "dim" in map(names.words, symbol.names):
            return Role.HEAD_SIZE
        if described and not (described is Role.TILE and (axis == 0 or lettered)):
            return described
        if axis == 0:
            if any(map(names.is_per_sequence, tensor.names)):
                return Role.BATCH
            if lettered in (Role.BATCH, Role.HEADS, Role.EXPERTS) and rank != 2:
                return lettered or Role.ROWS
            weight_rows = "N" in symbol.names and {"M", "N", "K"} <= self._launch.arguments.keys()
            return Role.HIDDEN if weight_rows or {"K", "D"} & set(symbol.names) else Role.ROWS
        if axis == -1 or axis + 1 == rank:
            if any(map(names.is_page_table, tensor.names)):
                return Role.PAGES
            if lettered in (Role.VOCABULARY, Role.HEAD_SIZE, Role.EXPERTS, Role.OTHER) or (
                lettered is Role.ROWS and rank != 2
            ):
                return lettered or Role.HIDDEN
            return Role.HEAD_SIZE if (rank or 0) > 2 and self.per_head else Role.HIDDEN
        if lettered is Role.HIDDEN and (rank or 0) > 3 and self.per_head:
            return Role.ROWS
        return lettered or Role.OTHER

    def _is_flat(self, symbol: Symbol) -> bool:
        """An `n` that alone makes up a one-dimensional grid counts data, not columns."""
        grid = self._launch.grid or ()
        sizes = [
            other for other in self._on_grid_x if other is not symbol and not any(map(names.size_role, other.names))
        ]
        return not sizes and all(axis.number == 1 for axis in grid[1:])


def compiled_in(flow: Flow, launch: Launch) -> dict[Symbol, Role]:
    """Constexpr sizes that one side of a tile spans, or that a loop is unrolled over: no name makes them data."""

    def passed(value: Value) -> list[Symbol]:
        def behind(part: Value) -> tuple[Value, ...]:
            if part.op is Op.PARAM:
                return (launch.arguments[part.data],)
            return part.args if part.op in (Op.SAME, Op.POW2, Op.MAX) else ()

        return [part.data for part in ancestors([value], behind) if part.op is Op.SYMBOL]

    # A tile of one dimension can be as long as a sequence.
    lanes = (value for value in flow.values if value.op is Op.ARANGE)
    tiles = (side for side in lanes if any(isinstance(read.syntax, ast.Subscript) for read in flow.aliases(side)))
    loops = (value for value in flow.values if value.op is Op.COUNTER and value.constexpr and value.args[2].number == 1)
    found = {size: Role.OTHER for tile in tiles for size in passed(tile.args[1])}
    found |= {size: Role.TILE for loop in loops for size in passed(loop.args[1])}
    constants = {launch.arguments[name].origin for name, parameter in flow.parameters.items() if parameter.constexpr}
    return {value.data: found[value.data] for value in constants if value.op is Op.SYMBOL and value.data in found}
