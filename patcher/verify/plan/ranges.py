"""The range that each integer of a kernel takes in one concrete launch.

Buffers are sized from these. A range that is too small costs a check, through a fault or an unsteady result.
"""

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from codemods.triton.addresses import steps
from codemods.triton.values import ARITHMETIC, Access, Condition, Op, Value, ancestors, comparisons
from patcher.verify.jobs import Column, DType, Scalar
from patcher.verify.plan.uses import REARRANGING, Uses, loaded

_UNKNOWN_TRIPS = 16
_MAX_DEPTH = 2
_MONOTONIC = frozenset({Op.ADD, Op.SUB, Op.MUL, Op.MIN, Op.MAX, Op.SHL, Op.SHR, Op.DIV, Op.CDIV, Op.POW2})


class Span(NamedTuple):
    low: int
    high: int


_UNKNOWN_INDEX = Span(0, 15)
_TRUTHS = {True: Span(1, 1), False: Span(0, 0), None: Span(0, 1)}


def hull(spans: Iterable[Span]) -> Span:
    lows, highs = zip(*spans, strict=True)
    return Span(min(lows), max(highs))


@dataclass(frozen=True)
class Inputs:
    grid: Sequence[int]
    scalars: Mapping[str, Scalar]
    """Every parameter that is not a tensor."""
    columns: Mapping[str, tuple[Column, ...]]


class Ranges:
    """A pointer's range is in elements from the parameter that it starts at."""

    def __init__(self, uses: Uses, inputs: Inputs, fixed: Mapping[Value, Span] | None = None, depth: int = 0) -> None:
        self.uses, self.inputs, self._fixed, self._depth = uses, inputs, fixed or {}, depth
        self._known: dict[Value, Span | None] = dict(self._fixed)
        self._narrowed: dict[frozenset[tuple[Value, Span]], Ranges] = {}

    def of(self, value: Value) -> Span | None:
        """None for a float, and for an integer that cannot be followed."""
        if value not in self._known:
            found = self._compute(value)
            self._known[value] = _UNKNOWN_INDEX if found is None and value in self.uses.addresses.indices else found
        return self._known[value]

    def truth(self, value: Value) -> bool | None:
        """None where it may go either way."""
        if value.op is Op.COUNTER:
            return self.trips(value) > 0
        if isinstance(exact := self._exact(value), tuple):
            return bool(exact[0])
        span = self.of(value)
        return None if span is None or span.low <= 0 <= span.high != span.low else span != (0, 0)

    def blocked_by(self, guard: Iterable[Condition]) -> Condition | None:
        return next(((test, holds) for test, holds in guard if self.truth(test) is (not holds)), None)

    def reaches(self, value: Value | Access) -> bool:
        return self.blocked_by(value.guard) is None

    @cached_property
    def accesses(self) -> list[Access]:
        return [access for access in self.uses.flow.accesses if self.reaches(access)]

    def tensors(self, pointer: Value) -> list[str]:
        return [name for name in self.uses.addresses.bases(pointer) if name not in self.inputs.scalars]

    def footprints(self, masked: bool = True, only: Iterable[str] | None = None) -> dict[str, Span]:
        """The offsets at which each tensor is touched."""
        found: dict[str, Span] = {}
        for access in self.accesses:
            tensors = [name for name in self.tensors(access.address) if only is None or name in only]
            if tensors and (span := (self._under(access) if masked else self).of(access.address)):
                found |= {name: hull([span, found.get(name, span)]) for name in tensors}
        return found

    def _under(self, access: Access) -> "Ranges":
        """The ranges in those lanes where `access` takes place."""
        limits: dict[Value, Span] = {}
        for test, holds in (*access.guard, *([(access.mask, True)] if access.mask else [])):
            for small, large, strictly in comparisons(test, holds):
                below, above = limits.get(small) or self.of(small), limits.get(large) or self.of(large)
                if below and above and below.low <= above.high - strictly < below.high:
                    limits[small] = Span(below.low, above.high - strictly)
                if below and above and above.low < below.low + strictly <= above.high:
                    limits[large] = Span(below.low + strictly, above.high)
        key = frozenset(limits.items())
        if limits and key not in self._narrowed and self._depth < _MAX_DEPTH:
            self._narrowed[key] = Ranges(self.uses, self.inputs, {**self._fixed, **limits}, self._depth + 1)
        return self._narrowed.get(key, self)

    def _exact(self, value: Value) -> tuple[Scalar] | None:
        """A constant or an argument of any type, boxed so that it may be None."""
        value = value.origin
        if value.op in (Op.CONST, Op.DTYPE):
            return (DType(value.data) if value.op is Op.DTYPE else value.data,)
        if value.op is Op.PARAM and value.data in self.inputs.scalars and value not in self._fixed:
            return (self.inputs.scalars[value.data],)
        return None

    def _compute(self, value: Value) -> Span | None:
        args = value.args
        match value.op:
            case Op.PARAM if value in self.uses.addresses.pointers and self.inputs.scalars.get(value.data) is None:
                return Span(0, 0)
            case Op.CONST | Op.PARAM:
                (number,) = self._exact(value) or (None,)
                return Span(int(number), int(number)) if isinstance(number, int) else None
            case Op.PID | Op.PROGRAMS:
                count = self.inputs.grid[value.data]
                return Span(0, count - 1) if value.op is Op.PID else Span(count, count)
            case Op.ARANGE:
                start, end = map(self.of, args)
                return Span(start.low, max(end.high - 1, start.low)) if start and end else None
            case Op.SAME | Op.CAST | Op.BLOCK | Op.BLOCK_INDEX:
                return self.of(args[0])
            case Op.OPAQUE if value.data in REARRANGING and args:
                return self.of(args[0])
            case Op.LOAD:
                return self._loaded(value)
            case Op.MERGE | Op.WHERE:
                taken = {True: args[1:2], False: args[2:], None: args[1:]}[self.truth(args[0])]
                spans = [span for arm in taken if (span := self.of(arm))]
                return hull(spans) if len(spans) == len(taken) else None
            case Op.COUNTER:
                return self._counter(value)
            case Op.CARRIED:
                return self._carried(value)
            case Op.SUM if span := self.of(args[0]):
                lanes = max((s.high + 1 for v in ancestors(args) if v.op is Op.ARANGE and (s := self.of(v))), default=1)
                return Span(min(span.low * lanes, 0), max(span.high * lanes, 0))
            case Op.IS_NONE:
                return _TRUTHS[self._exact(args[0]) == (None,)]
            case Op.NOT:
                truth = self.truth(args[0])
                return _TRUTHS[None if truth is None else not truth]
            case Op.COMPARE:
                return _TRUTHS[self._compare(value)]
            case Op.AND | Op.OR:
                return self._bits(value)
            case Op.MOD:
                return self._remainder(*args)
            case Op.SUB if span := self._difference(value):
                return span
            case _ if value.op in _MONOTONIC:
                return _corners(value.op, [self.of(arg) for arg in args])
        return None

    def _compare(self, value: Value) -> bool | None:
        exact = [self._exact(arg) for arg in value.args]
        if exact[0] and exact[1]:
            ordered = all(isinstance(side[0], int | float) for side in exact if side)
            equality = value.data in (operator.eq, operator.ne)
            return bool(value.data(exact[0][0], exact[1][0])) if ordered or equality else None
        left, right = map(self.of, value.args)
        if not left or not right:
            return None
        outcomes = {value.data(a, b) for a in left for b in right}
        if max(left.low, right.low) <= min(left.high, right.high):
            outcomes.add(value.data(0, 0))
        return bool(outcomes.pop()) if len(outcomes) == 1 else None

    def _bits(self, value: Value) -> Span | None:
        spans = [self.of(arg) or (None if self._exact(arg) is None else _TRUTHS[self.truth(arg)]) for arg in value.args]
        left, right = (span or _TRUTHS[None] for span in spans)
        if left.low == left.high and right.low == right.high:
            result = ARITHMETIC[value.op](left.low, right.low) if min(left.low, right.low) >= 0 else left.low
            return Span(result, result)
        if value.op is Op.OR:
            return Span(max(left.low, right.low), (1 << max(left.high, right.high, 0).bit_length()) - 1)
        rounds_down = right.high < 0 or (value.args[1].origin.op is Op.NOT and left.high > 1)
        return Span(0, max(left.high if rounds_down else min(left.high, right.high), 0))

    def _remainder(self, dividend: Value, divisor: Value) -> Span | None:
        whole, size = self.of(dividend), self.of(divisor)
        if not size or size.high <= 0:
            return None
        if whole and size.low == size.high and whole.low >= 0 and whole.low // size.low == whole.high // size.low:
            return Span(whole.low % size.low, whole.high % size.low)
        return Span(0, min(size.high - 1, whole.high) if whole and whole.low >= 0 else size.high - 1)

    def _difference(self, value: Value) -> Span | None:
        """A subtraction whose sides move together, which their two ranges cannot show."""
        left, right = (self._taken(arg) for arg in value.args)
        if left.op is Op.LOAD and right.op is Op.LOAD:
            tables = [self.tensors(side.args[0]) for side in (left, right)]
            columns = self.inputs.columns.get(tables[0][0], ()) if tables[0] and tables[0] == tables[1] else ()
            return Span(columns[0].step, columns[0].step) if len(columns) == 1 else None
        if left.op is Op.ADD and right in (terms := [self._taken(arg) for arg in left.args]):
            return self.of(left.args[1 - terms.index(right)])
        if right.op is Op.MUL:
            for quotient, divisor in (right.args, right.args[::-1]):
                if quotient.origin.op is Op.DIV and [*map(loaded, quotient.origin.args)] == [left, loaded(divisor)]:
                    return self._remainder(left, divisor)
        return None

    def _taken(self, value: Value) -> Value:
        value = loaded(value)
        if value.op is Op.MERGE and (truth := self.truth(value.args[0])) is not None:
            return self._taken(value.args[1 if truth else 2])
        return value

    def _loaded(self, value: Value) -> Span | None:
        columns = next(
            (self.inputs.columns[name] for name in self.tensors(value.args[0]) if name in self.inputs.columns), ()
        )
        places = self._under(value.data).of(value.args[0]) if columns else None
        if not places:
            return None
        column = columns[places.low % len(columns)]
        first, last = (max(place, 0) // len(columns) // column.divisor for place in places)
        first, last = (first, last) if last < column.modulus else (0, column.modulus - 1)
        span = Span(column.start + column.step * first, column.start + column.step * last)
        if column.sentinel is not None and places.high > 0:
            span = hull([span, Span(column.sentinel, column.sentinel)])
        if value.data.writes:
            tickets = self.inputs.grid[0] * self.inputs.grid[1] * self.inputs.grid[2]
            return Span(span.low, span.high + tickets * _UNKNOWN_TRIPS)
        return span

    def _counter(self, value: Value) -> Span | None:
        start, stop, step = map(self.of, value.args)
        if not (start and stop and step):
            return None
        if step.high < 0:
            return Span(min(stop.low + 1, start.high), start.high)
        last = max(stop.high - 1, start.low)
        if start.low == start.high and 0 < step.low == step.high:
            last -= (last - start.low) % step.low
        return Span(start.low, last)

    def trips(self, loop: Value) -> int:
        if loop.op is not Op.COUNTER:
            return _UNKNOWN_TRIPS
        start, stop, step = map(self.of, loop.args)
        if not (start and stop and step):
            return _UNKNOWN_TRIPS
        distance = start.high - stop.low if step.high < 0 else stop.high - start.low
        return max(-(-distance // max(min(abs(step.low), abs(step.high)), 1)), 0)

    def _carried(self, value: Value) -> Span | None:
        span = self._known[value] = self.of(value.args[0])
        if span is None:
            return None
        if value.data.op is not Op.COUNTER:
            for small, large, _ in comparisons(value.data):
                if small is value and (limit := self.of(large)):
                    return Span(span.low, max(span.high, limit.high))
        increments = steps(value)
        if increments is None:
            for _ in range(2):
                trip = Ranges(self.uses, self.inputs, {**self._fixed, value: span}, _MAX_DEPTH)
                span = hull([span, trip.of(value.args[1]) or span])
            return span
        low, high = span
        for step, sign, inner in increments:
            if self.reaches(step) and (size := self.of(step)):
                trips = self.trips(value.data)
                for loop in inner:
                    trips *= self.trips(loop)
                low += min(0, *(sign * end * trips for end in size))
                high += max(0, *(sign * end * trips for end in size))
        return Span(low, high)


def _corners(op: Op, spans: Sequence[Span | None]) -> Span | None:
    """An operation that rises or falls with each operand takes its extremes at their ends."""
    first, second = spans[0], spans[-1]
    if not first or not second:
        return None
    if op in (Op.DIV, Op.CDIV) and second.low <= 0 <= second.high:
        second = Span(1, max(second.high, 1))
    elif op in (Op.SHL, Op.SHR):
        second = Span(max(second.low, 0), max(second.high, 0))
    results = [ARITHMETIC[op](*(a, b)[: len(spans)]) for a in first for b in second]
    return Span(min(results), max(results))
