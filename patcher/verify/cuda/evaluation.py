"""The range that each value takes in one concrete launch, in exact arithmetic."""

import itertools
import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from codemods.cuda.bounds import loop_limit, loop_steps, remainder_of
from codemods.cuda.types import Kind
from codemods.cuda.values import Op, Value

Number = int | float


@dataclass(frozen=True)
class Range:
    low: Number
    high: Number

    @staticmethod
    def of(numbers: Iterable[Number]) -> "Range":
        numbers = list(numbers)
        return Range(min(numbers), max(numbers))

    @property
    def is_point(self) -> bool:
        return self.low == self.high


def _divide(a: Number, b: Number) -> Number:
    if not b:
        return 0
    return a / b if isinstance(a + b, float) else abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_CORNERS: dict[Op, Callable[[Number, Number], Number]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.DIV: _divide,
    Op.CDIV: lambda a, b: _divide(a + b - 1, b),
    Op.SHL: lambda a, b: int(a) << min(max(int(b), 0), 64),
    Op.SHR: lambda a, b: int(a) >> max(int(b), 0),
    Op.MIN: min,
    Op.MAX: max,
}
_TESTS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}
_EITHER = Range(0, 1)


class Evaluation:
    """`outside` gives symbols, loads and unread calls. `blocks` gives the range of `blockIdx` along an axis."""

    def __init__(self, outside: Callable[[Value, "Evaluation"], Range], blocks: dict[int, Range] | None = None) -> None:
        self._outside, self._blocks = outside, blocks or {}
        self._known: dict[Value, Range] = {}

    def number(self, value: Value) -> Number:
        """For host code, where every value is a point."""
        return self.of(value).high

    def of(self, value: Value) -> Range:
        if value not in self._known:
            self._known[value] = self.of(value.args[0]) if value.op is Op.CARRY else _EITHER
            found = self._compute(value)
            if value.type.kind is Kind.INTEGER and isinstance(found.low + found.high, float):
                found = Range(*(int(end) if math.isfinite(end) else 0 for end in (found.low, found.high)))
            self._known[value] = found
        return self._known[value]

    def _compute(self, value: Value) -> Range:
        args = value.args
        match value.op:
            case Op.NUMBER:
                return Range(value.data, value.data)
            case Op.SYMBOL | Op.LOAD | Op.CALL:
                return self._outside(value, self)
            case Op.BUILTIN:
                name, axis = value.data
                size = self.number(args[0]) if args else 1
                whole = Range(0, size - 1) if name.endswith("Idx") else Range(size, size)
                return self._blocks.get(axis, whole) if name == "blockIdx" else whole
            case Op.GUARD if value.on_device:
                own, limit = self.of(args[0]), self.of(args[1]).high
                return Range(min(own.low, limit), min(own.high, limit))
            case Op.READ | Op.ASSIGN | Op.CAST | Op.GUARD:
                own = self.of(args[0])
                return Range(float(own.low), float(own.high)) if value.type.kind is Kind.FLOAT else own
            case Op.MERGE:
                return self._merged(value)
            case Op.CARRY if value.on_device:
                return self._carried(value)
            case Op.CARRY:
                return self.of(args[0])
            case Op.NEG:
                return Range(-self.of(args[0]).high, -self.of(args[0]).low)
            case Op.POWER_OF_TWO:
                return Range.of([1 << (int(self.number(args[0])) - 1).bit_length()])
            case Op.COMPARE | Op.LOGIC:
                return self._truth(value)
            case Op.MOD | Op.AND | Op.BITS:
                return self._bits(value, self.of(args[0]), self.of(args[-1]))
            case op if op in _CORNERS:
                left, right = map(self.of, args)
                found = Range.of(
                    itertools.starmap(_CORNERS[op], itertools.product((left.low, left.high), (right.low, right.high)))
                )
                return self._remainder(value) or found
        return Range(0, 0)

    def _remainder(self, value: Value) -> Range | None:
        divisor = remainder_of(*value.args) if value.op is Op.SUB and value.on_device else None
        return Range(0, min(self.of(divisor).high - 1, self.of(value.args[0]).high)) if divisor else None

    def _merged(self, value: Value) -> Range:
        test = self.of(value.data) if value.data and len(value.args) == 2 else _EITHER
        if test.is_point or not value.on_device:
            return self.of(value.args[0 if test.high else 1])
        ranges = [self.of(arm) for arm in value.args]
        return Range(min(r.low for r in ranges), max(r.high for r in ranges))

    def _carried(self, carry: Value) -> Range:
        first, limit = self.of(carry.args[0]), loop_limit(carry)
        if limit:
            return Range(first.low, max(first.high, self.of(limit).high - 1))
        return Range(first.low, first.high + 4 * max((self.of(step).high for step in loop_steps(carry)), default=0))

    def _truth(self, value: Value) -> Range:
        ranges = [self.of(part) for part in value.args]
        if not all(part.is_point for part in ranges):
            return _EITHER
        numbers = [part.high for part in ranges]
        logic = {"!": not numbers[0], "&&": all(numbers), "||": any(numbers)}
        holds = logic[value.data] if value.op is Op.LOGIC else _TESTS.get(value.data, operator.eq)(*numbers)
        return Range.of([int(holds)])

    def _bits(self, value: Value, left: Range, right: Range) -> Range:
        a, b = int(left.high), int(right.high)
        if left.is_point and right.is_point:
            exact = {"%": a - _divide(a, b) * b, "&": a & b, "|": a | b, "^": a ^ b, "~": ~a}
            return Range.of([exact.get(value.data, a)])
        if value.op is Op.BITS:
            return Range(0, 2 * max(a, b))
        return Range(0, min(a, b - (value.op is Op.MOD)) if b > 0 else a)
