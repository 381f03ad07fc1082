"""The 32-bit values on the way to an address that can pass their limit."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from codemods.cuda.analysis import View
from codemods.cuda.bounds import Bounds, hidden_quotients, is_hash, is_high_mask
from codemods.cuda.dependence import is_index, is_variable
from codemods.cuda.expressions import CONSTANT
from codemods.cuda.launches import Launch
from codemods.cuda.state import orderings
from codemods.cuda.types import Kind
from codemods.cuda.values import Op, Trace, Value, ancestors, is_global
from codemods.findings import Confidence
from codemods.sizes import INT32_LIMIT, SizeModel

_OPAQUE = (Op.LOAD, Op.CALL, Op.BITS, Op.AND, Op.COMPARE, Op.LOGIC, Op.OFFSET, Op.STRUCT, Op.ADDRESS, Op.LIST)


@dataclass(eq=False)
class Overflow:
    """Values that depend on one another, and so are widened together or not at all."""

    view: View
    bounds: Bounds
    values: list[Value]
    starts: dict[Value, str]
    """Where it begins in device code, each with the name of the tensor that it indexes."""
    confidence: Confidence


def find_overflows(view: View, model: SizeModel, possible: bool) -> list[Overflow]:
    likely = _Search(view, model).run(Confidence.LIKELY)
    if not possible:
        return likely
    seen = {start for overflow in likely for start in overflow.starts}
    further = _Search(view, model.stretched()).run(Confidence.POSSIBLE)
    for overflow in further:
        overflow.starts = {start: tensor for start, tensor in overflow.starts.items() if start not in seen}
    return [*likely, *(overflow for overflow in further if overflow.starts)]


class _Search:
    def __init__(self, view: View, model: SizeModel) -> None:
        self.view, self.bounds = view, Bounds.within(view, model)

    def wraps(self, value: Value) -> bool:
        if not value.type.is_narrow or value.type.bits < 32 or value.op in (Op.NUMBER, Op.BUILTIN, Op.LOAD, Op.CALL):
            return False
        return self.bounds.passes(value, value.type.limit) or self._wraps_as_launched(value)

    def _wraps_as_launched(self, value: Value) -> bool:
        """A program that launches with literal sizes leaves nothing to the size model."""
        if value.op is not Op.MUL or self.bounds.largest(value) <= value.type.limit:
            return False
        parts = list(ancestors([value]))
        by_block = any(part.op is Op.BUILTIN and part.data[0] == "blockIdx" for part in parts)
        # Larger numbers are hashes and markers.
        sizes = all(abs(part.number or 0) < 2**24 for part in parts if part.op is Op.NUMBER)
        return by_block and sizes and not is_variable(value)

    def _is_large(self, value: Value) -> bool:
        return self.bounds.largest(value) >= INT32_LIMIT

    def inputs(self, value: Value) -> Sequence[Value]:
        """What has to be exact for `value` to be."""
        if value.op is Op.AND and is_high_mask(value.args[1]):
            return value.args[:1]
        if value.op is Op.SUB and value.args[0].type.is_narrow and _is_fast_remainder(*value.args):
            return value.args[:1]
        if (
            value.op in _OPAQUE
            or value.data is CONSTANT
            or value.type.kind in (Kind.FLOAT, Kind.POINTER)
            or is_hash(value)
        ):
            return ()
        if value.op in (Op.GUARD, Op.CARRY, Op.SYMBOL) or (value.op is Op.READ and isinstance(value.data, str)):
            # A launch does not overshoot by far what its threads are tested against.
            if not self._is_large(value) and (value.op is Op.SYMBOL or self._is_large(value.args[0])):
                return ()
            return value.data.sources() if value.op is Op.SYMBOL else value.args[: 1 if value.op is Op.GUARD else 2]
        if value.op is Op.ASSIGN and not self._is_large(value) and self._is_large(value.args[0]):
            return ()
        return () if value.op is Op.BUILTIN else value.args

    def run(self, confidence: Confidence) -> list[Overflow]:
        if self.view.launch and is_checked_to_fit(self.view.launch, self.bounds):
            return []
        tensors = self._indexed()
        wrapping = [value for value in tensors if self.wraps(value)]
        links = self._links(wrapping)
        tainted = set(ancestors([v for v in wrapping if _can_start(v)], self._users(tensors).__getitem__))
        found, placed = [], set[Value]()
        for first in (value for value in wrapping if value not in placed):
            values = list(ancestors([first], links.__getitem__))
            placed.update(values)
            starts = [v for v in values if v in tensors and self.wraps(v) and _can_start(v)]
            starts = [v for v in starts if tainted.isdisjoint(self._causes(v))]
            if starts:
                own = [value for value in values if self.wraps(value)]
                found.append(Overflow(self.view, self.bounds, own, {v: tensors[v] for v in starts}, confidence))
        return found

    def _indexed(self) -> dict[Value, str]:
        """Each value behind a global address, with the first tensor that it indexes."""
        tensors: dict[Value, str] = {}

        def unseen(value: Value) -> Sequence[Value]:
            return () if value in tensors else self.inputs(value)

        for offset in (value for value in self.view.trace.values if value.op is Op.OFFSET):
            new = [value for value in ancestors(offset.args[1:], unseen) if value not in tensors]
            if new and is_global(offset):
                tensors |= dict.fromkeys(new, _tensor_name(offset))
        return tensors

    def _causes(self, value: Value) -> Sequence[Value]:
        """An index times a stride is an overflow of its own, even if the stride can overflow too."""
        if value.op is Op.MUL and any(part.op is Op.READ and not is_index(part) for part in value.args):
            return [part for part in value.args if is_index(part)] or value.args
        return value.args[:1] if value.op is Op.CARRY else self.inputs(value)

    def _users(self, values: Iterable[Value]) -> dict[Value, list[Value]]:
        users = defaultdict(list)
        for value in filter(self._is_large, values):
            for used in value.args[:1] if value.op is Op.CARRY else self.inputs(value):
                users[used].append(value)
        return users

    def _links(self, wrapping: list[Value]) -> dict[Value, list[Value]]:
        """Large values that feed one another, or are compared: a widened index is no use under a wrapped limit."""
        links: dict[Value, list[Value]] = defaultdict(list)
        launch = self.view.launch
        tests = [v for v in self.view.trace.values if v.op is Op.COMPARE and any(map(self._is_large, v.args))]
        grid = launch.extents("grid") if launch else []

        def large_inputs(value: Value) -> list[Value]:
            if value.op is Op.COMPARE:
                return list(value.args)
            # The grid has to cover the whole count too.
            behind = ancestors(self.inputs(value), lambda v: () if self._is_large(v) else self._behind(v, grid))
            return [v for v in behind if self._is_large(v)]

        for value in ancestors([*wrapping, *tests], large_inputs):
            for other in large_inputs(value):
                links[value].append(other)
                links[other].append(value)
        return links

    def _behind(self, value: Value, grid: list[Value]) -> Sequence[Value]:
        if value.op is Op.BUILTIN and value.data[0] in ("blockIdx", "gridDim"):
            return grid[value.data[1] :][:1]
        return () if value.on_device and value.op not in (Op.READ, Op.ASSIGN, Op.CAST) else self.inputs(value)


def offset_parts(trace: Trace) -> list[Value]:
    """All the device's arithmetic behind its global addresses, and the limits that it is tested against."""
    offsets = [value.args[1] for value in trace.values if value.op is Op.OFFSET and is_global(value)]
    return list(ancestors(offsets, lambda v: [p for p in v.args if p.on_device] if v.op not in _OPAQUE else ()))


def _is_fast_remainder(whole: Value, product: Value) -> bool:
    """`n - fastdiv(n, d) * d`, whose product is at most n though no division shows it."""
    return whole.origin in ancestors(hidden_quotients(product))


def _can_start(value: Value) -> bool:
    """A parameter that the launch truncates is mended along with the offsets that it limits, and is not reported."""
    origin = value.origin
    # A quotient is at most its dividend, whatever the estimate says.
    is_quotient = origin.op is Op.DIV and origin.type.is_narrow
    return value.on_device and origin.on_device and origin.op is not Op.SYMBOL and not is_quotient


def is_checked_to_fit(launch: Launch, bounds: Bounds) -> bool:
    """Whether the launch is only reached once a count of elements is known to fit in 32 bits."""
    tested = (pair for condition in launch.call.conditions for pair in orderings(condition.value, condition.holds))
    return any(
        INT32_LIMIT - 1 <= (limit.number or 0) <= 2**32 and bounds.largest(count) >= INT32_LIMIT
        for count, limit in tested
    )


def _tensor_name(address: Value) -> str:
    chain = ancestors([address], lambda value: value.args[:1] if value.on_device else ())
    held = (v.data.name if v.op is Op.ASSIGN else v.data for v in chain if v.on_device and _is_named(v))
    return [*filter(None, ("its tensor", *held))][-1]


def _is_named(value: Value) -> bool:
    is_field = value.op is Op.READ and isinstance(value.data, str) and value.data.isidentifier()
    return is_field or (value.op is Op.ASSIGN and value.type.kind is not Kind.STRUCT)
