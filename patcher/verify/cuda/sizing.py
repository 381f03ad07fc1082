"""Made-up values for everything that reaches a launch from outside."""

import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from codemods.core.ranges import Range
from codemods.core.sizes import Measure, Size
from codemods.cuda.analysis import View
from codemods.cuda.dependence import is_index
from codemods.cuda.lowering import Lowering
from codemods.cuda.types import Kind
from codemods.cuda.values import PASSING, Op, Value, ancestors, is_global
from codemods.priors import names, seeds
from codemods.priors.model import Role
from codemods.priors.roles import Roles
from patcher.verify.cuda.evaluation import Evaluation, OpenLaunch
from patcher.verify.cuda.jobs import INDEX_MODULUS

RESIDENT_BLOCKS = 64
"""A GPU runs this many at once, which blocks that wait for one another rely on."""
_FIXED = {Role.HEADS: 4, Role.HEAD_SIZE: 128, Role.EXPERTS: 8, Role.TOP_K: 2, Role.SPLITS: 4, Role.TILE: 32}
_FIXED |= {Role.SMALL: 2, Role.PAGES: 4, Role.OTHER: 8, Role.BATCH: 2, Role.REQUESTS: 2, Role.SETTING: 32}
_ON_FLOATS = {Op.ADD: operator.add, Op.SUB: operator.sub, Op.MUL: operator.mul, Op.DIV: operator.truediv}
# How far out a stride lies if only its name tells: a column's, a head's, a row's or a batch's.
_OUTWARD = {0: 1, 1: 1, 2: 5, 3: 9, None: 5}


@dataclass(frozen=True)
class Sizes:
    """Symbols are named by their keys, which both versions of the code share."""

    rows: int
    columns: int
    variant: int = 0
    """From 2 on, each halves another choice of sizes, which takes other branches. Odd ones turn flags on."""
    chosen: Mapping[str, int] = field(default_factory=dict)
    added: int = 0
    """To every index that is loaded."""

    def with_values(self, values: Mapping[str, int]) -> "Sizes":
        return replace(self, chosen={**self.chosen, **values})


class Sizer:
    """Knows the role of each symbol from the original, and gives values to both versions."""

    def __init__(self, view: View) -> None:
        assert view.launch is not None
        self.view, self.launch, self.opened = view, view.launch, OpenLaunch(view)
        self._lowering = Lowering(view)
        self._roles = Roles(self._lowering.program())
        fields = (
            v for v in view.trace.values if v.op is Op.READ and isinstance(v.data, str) and not v.origin.on_device
        )
        passed = [*self.launch.arguments, *self.launch.extents("grid"), *self.launch.extents("block"), *fields]
        outside = [v for v in ancestors(passed, host_inputs) if v.op in (Op.SYMBOL, Op.CALL) and not _derived(v)]
        self.symbols = {value.data.key: value for value in outside if not value.type.is_pointer}

    def _size(self, value: Value) -> Size:
        return self._lowering.size_of(self.symbols.get(value.data.key, value))

    def role(self, value: Value) -> Role:
        size = self._size(value)
        role = self._roles.of(size)
        is_outside_rows = size.origin.measure is Measure.DIMENSION and (size.origin.axis or 0) < -2
        return Role.BATCH if role is Role.OTHER and is_outside_rows else role

    def _outward(self, value: Value) -> int | None:
        """For a stride, how far out its axis lies: 0 is the innermost."""
        size = self._size(value)
        if self.role(value) is not Role.STRIDE or value.type.kind is Kind.FLOAT:
            return None
        if (axis := size.origin.axis) is not None:
            return -axis - 1 if axis < 0 else 9 - axis
        return _OUTWARD[names.stride_depth(size.label)]

    @cached_property
    def strides(self) -> list[Value]:
        """Innermost first, without those of adjacent elements."""
        axes = {value: axis for value in reversed(self.symbols.values()) if (axis := self._outward(value))}
        return sorted(axes, key=axes.__getitem__)

    def evaluation(self, sizes: Sizes, blocks: Mapping[int, Range] | None = None) -> Evaluation:
        loaded = Range(sizes.added, sizes.added + min(sizes.rows, INDEX_MODULUS))
        return Evaluation(self.opened, partial(self._given, sizes), loaded, blocks or {})

    def _given(self, sizes: Sizes, value: Value) -> int | Value:
        number = sizes.chosen.get(value.data.key)
        return (_derived(value) or self._made_up(value, sizes)) if number is None else number

    def _made_up(self, value: Value, sizes: Sizes) -> int:
        symbol, role = self.symbols.get(value.data.key, value).data, self.role(value)
        if value.type.kind is Kind.FLOAT:
            return 1
        if value.type.name == "bool":
            return sizes.variant % 2
        if role is Role.SMALL and (symbol.query or "size" in names.words(symbol.names[0])):
            return 4
        if (outward := self._outward(value)) is not None:
            return self._contiguous(value, outward, sizes)
        if any(map(seeds.may_be_zero, symbol.names)) and role in (Role.OTHER, Role.HEAD_SIZE, Role.SMALL):
            return 0
        if role is Role.OTHER and symbol.key in self._paddings:
            return sizes.variant % 2
        if any(map(seeds.may_be_one, symbol.names)) and not symbol.query:
            return 1 + sizes.variant % 2
        if role is Role.ELEMENTS:
            return sizes.rows * sizes.columns * _FIXED[Role.BATCH] ** 2
        size = sizes.rows if role is Role.ROWS else _FIXED.get(role, sizes.columns)
        size = min(max(size, sizes.rows), RESIDENT_BLOCKS) if role is Role.SPLITS else size
        # Any two sizes of one role differ in some bit of their places, so some variant halves each without the other.
        peers = [key for key, other in self.symbols.items() if not other.data.constant and self.role(other) is role]
        place = peers.index(symbol.key) if sizes.variant and symbol.key in peers else None
        halved = place is not None and (place >> (sizes.variant // 2 - 1)) % 2 == sizes.variant % 2
        return size // 2 if halved else size

    @cached_property
    def _paddings(self) -> set[str]:
        """The symbols that are only ever taken from an index. A large one would move every window out of its tensor."""
        subtracted, others = list[Value](), [*self.launch.extents("grid"), *self.launch.extents("block")]
        for value in (v for v in self.view.trace.values if v.on_device and v.op not in PASSING):
            shifts = value.op is Op.SUB and is_index(value.args[0])
            for place, operand in enumerate(value.args):
                if not operand.origin.on_device:
                    (subtracted if shifts and place == 1 else others).append(operand)
        return _keys(subtracted) - _keys(others)

    def _contiguous(self, stride: Value, outward: int, sizes: Sizes) -> int:
        shape = [sizes.columns, sizes.rows, _FIXED[Role.BATCH]]
        size = self._size(stride)
        is_listed_in_bytes = size.origin.measure is Measure.STRIDE and not names.is_stride(stride.data.query[0])
        if is_listed_in_bytes or any(map(seeds.counts_bytes, size.names)):
            return 4 * math.prod(shape[:outward])
        return sizes.columns if outward else 1

    def laid_out(self, sizes: Sizes) -> Sizes:
        """With each stride long enough that the rows it separates do not overlap."""
        pending = [key for key in self._scaled if key not in sizes.chosen]
        while pending:
            key, uses = pending[0], self._scaled[pending[0]]
            flat, own = self.evaluation(sizes.with_values(dict.fromkeys(pending, 0))), {offset for offset, _ in uses}
            span = max(_span(o, flat) for o in self._offsets if not own.isdisjoint(ancestors([o], _pointer)))
            offset, factor = uses[0]
            options = (sizes.with_values({key: 2**bits}) for bits in range(4, 41))
            sizes = next((s for s in options if self.evaluation(s).number(factor) * _bytes(offset) >= span), sizes)
            pending = pending[1:]
        return sizes

    @cached_property
    def _offsets(self) -> list[Value]:
        return [value for value in self.view.trace.values if value.op is Op.OFFSET and is_global(value)]

    @cached_property
    def _scaled(self) -> dict[str, list[tuple[Value, Value]]]:
        """The strides that multiply an index, innermost first, each with its addresses and its factor in them."""
        uses: dict[str, list[tuple[Value, Value]]] = {value.data.key: [] for value in self.strides}
        for offset in self._offsets if uses else ():
            products = (v for v in ancestors(offset.args[1:], _terms) if v.op is Op.MUL and v.on_device)
            for factor in (part for product in products for part in product.args if not is_index(part)):
                for key in uses.keys() & _keys([factor]):
                    uses[key].append((offset, factor))
        return {key: found for key, found in uses.items() if found}

    def violations(self, sizes: Sizes) -> int:
        """How many of the tests on the way to the launch these sizes fail."""
        evaluation = self.evaluation(sizes)
        sized = (c for c in self.launch.call.conditions if c.value.op in (Op.COMPARE, Op.LOGIC))
        return sum(bool(evaluation.number(condition.value)) != condition.holds for condition in sized)


_INDICES = (Op.BUILTIN, Op.LOAD, Op.CARRY)


def _derived(value: Value) -> Value | None:
    """What a caller passes for a parameter, which keeps related parameters consistent."""
    if value.op is Op.CALL and value.type.kind is Kind.FLOAT and len(value.args) == 1:
        return value.args[0]
    sources = value.data.sources() if value.op is Op.SYMBOL and value.type.kind is not Kind.FLOAT else ()
    return sources[0] if sources else None


def float_of(value: Value, evaluation: Evaluation) -> float:
    """The core has only integers, so an argument that is a float is worked out here."""
    origin = value.origin
    if origin.op is Op.NUMBER:
        return float(origin.data)
    if origin.type.kind is Kind.INTEGER:
        return float(evaluation.number(origin))
    if origin.op in _ON_FLOATS:
        left, right = (float_of(operand, evaluation) for operand in origin.args)
        return 0.0 if origin.op is Op.DIV and not right else float(_ON_FLOATS[origin.op](left, right))
    is_tiny = origin.op in (Op.SYMBOL, Op.CALL) and any(map(seeds.is_tiny, origin.data.names))
    return 1e-5 if is_tiny else 0.75


def host_inputs(value: Value) -> list[Value]:
    if value.op in (Op.SYMBOL, Op.CALL):
        return list(filter(None, [_derived(value)]))
    return list(value.args[:1] if value.op is Op.GUARD else value.args)


def _keys(values: list[Value]) -> set[str]:
    return {value.data.key for value in ancestors(values, host_inputs) if value.op is Op.SYMBOL}


def _device(value: Value) -> tuple[Value, ...]:
    return value.args[: 1 if value.op is Op.GUARD else None] if value.on_device and value.op not in _INDICES else ()


def _terms(value: Value) -> tuple[Value, ...]:
    """The parts that add up to an offset."""
    if value.op in (Op.DIV, Op.MOD, Op.SUB):
        return value.args[:1] if value.op is Op.SUB or (value.op is Op.DIV and value.args[1].number) else ()
    return _device(value)


def _pointer(value: Value) -> tuple[Value, ...]:
    return value.args[:1] if value.op in PASSING or value.op in (Op.OFFSET, Op.MEMBER, Op.MERGE, Op.CARRY) else ()


def _bytes(offset: Value) -> int:
    target = offset.type.target
    bits = target and (target.lanes * target.target.bits if target.lanes and target.target else target.bits)
    return (bits or 32) // 8


def _span(address: Value, evaluation: Evaluation) -> int:
    there = evaluation.where_computed(address)
    offsets = (value for value in ancestors([address], _pointer) if value.op is Op.OFFSET)
    return _bytes(address) + sum(max(there.number(offset.args[1]), 0) * _bytes(offset) for offset in offsets)
