"""The range that each integer of a kernel takes in one made-up launch.

Buffers are sized from these. A range that is too small costs a check, through a fault or an unsteady result.
"""

import math
import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from codemods.core import form
from codemods.core.form import Input, Node
from codemods.core.integers import BOOL, EXACT, INT64, Integer
from codemods.core.obligations import ValueFits, value_obligations
from codemods.core.ranges import TRUTHS, Bounds, Range, Unbounded, point
from codemods.core.sizes import Size
from codemods.priors import names
from codemods.priors.model import Role
from codemods.priors.roles import Roles
from codemods.triton.lowering import Lowering, View
from codemods.triton.ranked import Lowered
from codemods.triton.values import Access, Op, Symbol, Value
from patcher.verify.concrete import ConcreteRanges, Span, hull, span_of
from patcher.verify.jobs import Column, DType, Scalar
from patcher.verify.plan.uses import REARRANGING, Uses

_UNKNOWN_INDEX = Range(0, 15)
_GIVEN = (Op.CONST, Op.DTYPE, Op.PARAM)


@dataclass(frozen=True)
class Inputs:
    grid: Sequence[int]
    scalars: Mapping[str, Scalar]
    """Every parameter that is not a tensor."""
    columns: Mapping[str, tuple[Column, ...]]
    open_flags: Collection[Value] = ()
    """Parameters, and tests for None, that may go either way."""


class OpenLaunch(Lowering):
    """A kernel with its grid and arguments as leaves, so that one lowering serves every made-up launch.

    It is its own binding, and takes only dtypes and roles from the launch in the source.
    """

    def __init__(self, uses: Uses, site: Lowered) -> None:
        super().__init__(uses.addresses, self)
        self.uses, self.site = uses, site
        self.grid: list[Node] = [_leaf(axis, EXACT) for axis in range(3)]
        self.in_addresses: set[Node] = set()
        self._tests: dict[Value, Node] = {}

    def argument(self, name: str) -> Node:
        return _leaf(self.uses.flow.parameters[name], EXACT)

    def is_none(self, name: str) -> Node:
        return self.site.binding.is_none(name)

    def dtypes(self, name: str) -> set[str | None]:
        return self.site.binding.dtypes(name)

    def tensor_dtype(self, name: str) -> str | None:
        is_wide = any(map(names.usually_int64, self.site.binding.tensor_names(name)))
        return self.site.binding.tensor_dtype(name) or ("int64" if is_wide else None)

    def node(self, value: Value, view: View | None = None) -> Node:
        # Only the launch can settle a test of a string, a float or a dtype, or say that a table is a number.
        if value.op is Op.IS_NONE or (value.op is Op.COMPARE and all(arg.origin.op in _GIVEN for arg in value.args)):
            return self._given(value, BOOL)
        if value.op is Op.PARAM and value in self.addresses.pointers:
            return self._given(value, INT64)
        is_rearranged = value.op is Op.OPAQUE and value.data in REARRANGING and value.args
        kept = value.args[0] if is_rearranged else value
        node = super().node(kept, view) if view else super().node(kept)
        if value in self.addresses.indices:
            self.in_addresses.add(node)
        return node

    def _given(self, value: Value, type_: Integer) -> Node:
        return self._tests.get(value) or self._tests.setdefault(value, _leaf(value, type_))

    @cached_property
    def lowered(self) -> form.Program:
        return self.program()

    @cached_property
    def obligations(self) -> list[ValueFits]:
        return value_obligations(self.lowered)

    @cached_property
    def roles(self) -> Roles:
        return Roles(self.site.program)

    def role(self, symbol: Symbol) -> Role:
        return self.roles.of(self.site.binding.size(symbol).size)


def _leaf(source: Value | int, type_: Integer) -> Node:
    node = Input(Size("", []), type_)
    node.source = source
    return node


class Ranges:
    """By the reader's values. A pointer's range is in elements from the parameter that it starts at."""

    def __init__(self, launch: OpenLaunch, inputs: Inputs) -> None:
        self.launch, self.uses, self.inputs = launch, launch.uses, inputs
        self._core = _MadeUp(launch, inputs)

    def of(self, value: Value) -> Span | None:
        """None for a float, and for an integer that cannot be followed."""
        return span_of(self._core.of(self.launch.node(value)))

    def truth(self, test: Value) -> bool | None:
        """None where it may go either way."""
        return self.trips(test) > 0 if test.op is Op.COUNTER else self._core.truth(self.launch.node(test))

    def trips(self, counter: Value) -> int:
        index = self.launch.node(counter)
        count = self._core.trips(form.Loop(index if isinstance(index, form.Index) else None))
        assert isinstance(count, int)
        return count

    def reaches(self, value: Value | Access) -> bool:
        return all(self.truth(test) in (holds, None) for test, holds in value.guard)

    @cached_property
    def accesses(self) -> list[Access]:
        return [access for access in self.uses.flow.accesses if self.reaches(access)]

    def footprints(self, masked: bool = True, only: Collection[str] | None = None) -> dict[str, Span]:
        """The offsets at which each tensor is touched."""
        found: dict[str, Span] = {}
        for source, access in zip(self.uses.flow.accesses, self.launch.lowered.accesses, strict=True):
            tensors = [n for n in access.tensors if n not in self.inputs.scalars and (only is None or n in only)]
            if tensors and self.reaches(source) and (span := self._core.places(access, masked)):
                found |= {name: hull([span, found.get(name, span)]) for name in tensors}
        return found

    def wrapping(self) -> set[Value]:
        """The 32-bit values that do not fit."""
        sources = (obligation.node.source for obligation in self._core.broken(self.launch.obligations))
        return {source for source in sources if isinstance(source, Value) and self.reaches(source)}


class _MadeUp(ConcreteRanges):
    unknown_trips = 16

    def __init__(self, launch: OpenLaunch, inputs: Inputs) -> None:
        super().__init__()
        self.launch, self.inputs = launch, inputs

    def places(self, access: form.Access, masked: bool = True) -> Span | None:
        limits = [condition for condition in access.conditions if masked and not condition.test.is_uniform]
        return span_of(self.everywhere.under(limits).of(access.address))

    def stand_in(self, node: Node, unknown: Unbounded) -> Bounds:
        return _UNKNOWN_INDEX if node in self.launch.in_addresses else unknown

    def leaf(self, node: Input | form.Load | form.Unknown) -> Bounds:
        if isinstance(node, form.Load) and (span := self._loaded(node)):
            return Range(*span)
        if not isinstance(node, Input):
            return self.stand_in(node, Unbounded("it is not made up"))
        source = node.source
        if not isinstance(source, Value):
            assert isinstance(source, int)
            return point(self.inputs.grid[source])
        if source in self.inputs.open_flags:
            return TRUTHS[None]
        given = self._given(source.args or [source])
        if source.op is Op.IS_NONE:
            return TRUTHS[given == [None]]
        if source.op is Op.COMPARE:
            is_ordered = all(isinstance(side, int | float) for side in given)
            is_settled = len(given) == 2 and (is_ordered or source.data in (operator.eq, operator.ne))
            return TRUTHS[bool(source.data(*given)) if is_settled else None]
        if not given:
            return point(0) if node.type == INT64 else Unbounded("it is a tensor")
        return point(int(given[0])) if isinstance(given[0], int) else TRUTHS[bool(given[0])]

    def _given(self, values: Iterable[Value]) -> list[Scalar]:
        """Those that are constants or scalar arguments, of any type."""
        found: list[Scalar] = []
        for value in (value.origin for value in values):
            if value.op in (Op.CONST, Op.DTYPE):
                found.append(DType(value.data) if value.op is Op.DTYPE else value.data)
            elif value.op is Op.PARAM and value.data in self.inputs.scalars and value not in self.inputs.open_flags:
                found.append(self.inputs.scalars[value.data])
        return found

    def _columns(self, load: form.Load) -> tuple[Column, ...]:
        return next((self.inputs.columns[name] for name in load.tensors if name in self.inputs.columns), ())

    def _loaded(self, load: form.Load) -> Span | None:
        columns = self._columns(load)
        places = self.places(load.access()) if columns and load.access else None
        if not places:
            return None
        column = columns[places.low % len(columns)]
        first, last = (max(place, 0) // len(columns) // column.divisor for place in places)
        first, last = (first, last) if last < column.modulus else (0, column.modulus - 1)
        span = Span(column.start + column.step * first, column.start + column.step * last)
        if column.sentinel is not None and places.high > 0:
            span = hull([span, Span(column.sentinel, column.sentinel)])
        is_ticket = isinstance(load.source, Value) and load.source.data.writes
        return Span(span.low, span.high + math.prod(self.inputs.grid) * self.unknown_trips) if is_ticket else span

    def difference(self, left: Node, right: Node) -> Range | None:
        """Two entries of one table are taken to be neighbours."""
        end, start = self._taken(left), self._taken(right)
        if isinstance(end, form.Load) and isinstance(start, form.Load) and end.tensors == start.tensors:
            return point(columns[0].step) if len(columns := self._columns(end)) == 1 else None
        return super().difference(end, start) or super().difference(end, right)

    def _taken(self, node: Node) -> Node:
        node = form.plain(node)
        if isinstance(node, form.Select) and (truth := self.truth(node.condition)) is not None:
            return self._taken(node.first if truth else node.second)
        return node
