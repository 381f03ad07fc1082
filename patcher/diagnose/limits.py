"""Limits that the integers of a recorded launch are sure to keep to, in every lane, masked or not.

Only these rule a cause out. They are too wide to blame anything.
"""

import ast
from typing import NamedTuple

from codemods.triton.values import ARITHMETIC, Access, Op, Value, ancestors
from codemods.triton.widths import is_hash_step
from patcher.diagnose.integers import BOOL, CONSTEXPR, INT32, INT64, KINDS, Kind
from patcher.diagnose.lanes import Bound, rearranges

_GROWING = (Op.ADD, Op.SUB, Op.MUL, Op.SHL, Op.CAST, Op.CARRIED)


class Span(NamedTuple):
    low: int
    high: int
    kind: Kind


class Limits:
    """A pointer's span is of offsets into its tensor."""

    def __init__(self, bound: Bound) -> None:
        self._bound = bound
        self._known: dict[Value, Span | None] = {}

    def may_wrap(self, access: Access) -> bool:
        """In its address, its mask or the tests that lead to it."""
        tests = [*filter(None, [access.mask]), *(test for test, _ in access.guard)]
        spans = [self.of(value) for value in ancestors([access.address, *tests], self.inputs) if value.op in _GROWING]
        overflows = any(s and s.kind.bits < 64 and not _fits(s) for s in spans)
        return overflows or self.of(access.address) is None

    def stays_inside(self, access: Access) -> bool:
        span, names = self.of(access.address), self._bound.tensors(access.address)
        tensors = [self._bound.launch.tensors[name] for name in names]
        return bool(span and tensors and all(t.holds(span.low) and t.holds(span.high) for t in tensors))

    def inputs(self, value: Value) -> tuple[Value, ...]:
        """Without the arm that this launch does not take, and without the address that a value was loaded from."""
        if value.op is Op.MERGE and (test := self._bound.everywhere.truth(value.args[0])):
            return (value.args[1 if test.actual else 2],)
        return () if value.op is Op.LOAD else value.args

    def of(self, value: Value) -> Span | None:
        if value not in self._known:
            self._known[value] = self._compute(value)
        return self._known[value]

    def _compute(self, value: Value) -> Span | None:
        bound, args = self._bound, value.args
        if value.op is Op.ARANGE:
            start, end = map(self.of, args)
            return start and end and Span(start.low, end.high - 1, INT32)
        if not value.vector and (number := bound.everywhere.number(value)):
            return Span(number.exact, number.exact, number.kind)
        match value.op:
            case Op.PID:
                return Span(0, bound.launch.grid[value.data] - 1, INT32)
            case Op.COMPARE:
                return Span(0, 1, BOOL)
            case Op.SAME | Op.BLOCK | Op.BLOCK_INDEX if span := self.of(args[0]):
                if rearranges(value) and isinstance(value.syntax, ast.Call) and span.low < 0:
                    span = Span(span.low, max(span.high, -span.low), span.kind)  # It may be `abs`.
                return span._replace(kind=INT64) if value.op is Op.BLOCK_INDEX else span
            case Op.CAST if (span := self.of(args[0])) and (kind := bound.everywhere.kind_named(args[1])):
                return span._replace(kind=kind)
            case Op.LOAD:
                return self._loaded(value.data)
            case Op.MERGE | Op.WHERE:
                return _hull([self.of(arm) for arm in self.inputs(value)[-2:]])
            case Op.COUNTER if (span := _hull([self.of(arg) for arg in args[:2]])) and (step := self.of(args[2])):
                return Span(span.low, max(span.high - (step.low > 0), span.low), max(span.kind, step.kind, INT32))
            case Op.CARRIED:
                return self._carried(value)
            case _ if value.op in ARITHMETIC and (left := self.of(args[0])) and (right := self.of(args[-1])):
                span = _arithmetic(value.op, left, right)
                if span and span.kind.bits and is_hash_step(value) and not _fits(span):
                    least = 0 if span.kind.unsigned else -(2 ** (span.kind.bits - 1))
                    return Span(least, least + 2**span.kind.bits - 1, span.kind)
                return span
        return None

    def _loaded(self, access: Access) -> Span | None:
        tensors = [self._bound.launch.tensors[name] for name in self._bound.tensors(access.address)]
        if len(tensors) != 1 or tensors[0].storage in self._bound.written:
            return None
        least, greatest = tensors[0].least, tensors[0].greatest
        span = Span(least.value, greatest.value, KINDS[tensors[0].dtype]) if least and greatest else None
        whole = _hull([span, *map(self.of, access.operands)])
        return span and whole and whole._replace(kind=span.kind)

    def _carried(self, value: Value) -> Span | None:
        increment = self._bound.increment(value)
        if not increment or value.data.op is not Op.COUNTER:
            return None
        first, step, counter, stride = map(self.of, (value.args[0], increment[1], value.data, value.data.args[2]))
        if not (first and step and counter and stride) or stride.low <= 0:
            return None
        trips = Span(0, (counter.high - counter.low) // stride.low + 1, CONSTEXPR)
        total = _arithmetic(Op.MUL, step, trips)
        return total and _arithmetic(increment[0].op, first, total)


def _fits(span: Span) -> bool:
    return (span.kind.fit(span.low), span.kind.fit(span.high)) == span[:2]


def _hull(spans: list[Span | None]) -> Span | None:
    known = [span for span in spans if span]
    if len(known) < len(spans):
        return None
    return Span(min(s.low for s in known), max(s.high for s in known), max(s.kind for s in known))


def _arithmetic(op: Op, left: Span, right: Span) -> Span | None:
    kind = max(left.kind, right.kind)
    if op is Op.AND:
        ceilings = [side.high for side in (left, right) if side.low >= 0]
        return Span(0, min(ceilings), kind) if ceilings else None
    if op is Op.OR:
        ceiling = (1 << max(left.high, right.high).bit_length()) - 1
        return Span(0, ceiling, kind) if min(left.low, right.low) >= 0 else None
    if op is Op.POW2 or (op in (Op.DIV, Op.CDIV, Op.MOD) and right.low <= 0):
        return None
    if op in (Op.SHL, Op.SHR) and not 0 <= right.low <= right.high < 64:
        return None
    if op is Op.MOD:
        return Span(min(max(left.low, 1 - right.high), 0), max(min(left.high, right.high - 1), 0), kind)
    corners = [ARITHMETIC[op](a, b) for a in left[:2] for b in right[:2]]
    # The device rounds a negative quotient the other way.
    return Span(min(corners), max(corners) + (op in (Op.DIV, Op.CDIV) and left.low < 0), kind)
