"""What one lane of one program computes in a recorded launch: as the GPU does, and as it would if nothing wrapped.

Whatever the graph only approximates is unknown here, so that a result is a fact about the launch.
"""

import ast
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from codemods.triton.flow import Flow
from codemods.triton.modules import dotted
from codemods.triton.values import ARITHMETIC, Access, Condition, Op, Value, ancestors, before_loads
from codemods.triton.widths import is_hash_step
from patcher.diagnose.journal import Launch


class Kind(NamedTuple):
    """An integer type. Of two operands, the result takes the greater."""

    bits: int
    unsigned: bool = False

    def fit(self, number: int) -> int:
        shift = 0 if self.unsigned else 1 << self.bits - 1
        return (number + shift) % (1 << self.bits) - shift if self.bits else number


CONSTEXPR, BOOL, INT32, INT64 = Kind(0), Kind(1, True), Kind(32), Kind(64)
KINDS = {f"{'u' * u}int{bits}": Kind(bits, bool(u)) for bits in (8, 16, 32, 64) for u in (0, 1)}
KINDS |= {"int1": BOOL, "bool": BOOL}
_REARRANGING = frozenset({"reshape", "view", "expand_dims", "trans", "permute", "ravel", "flip", "sort", "abs", "T"})
_FOLDING = (Op.MOD, Op.AND, Op.OR, Op.SHR)
Lane = tuple[int, ...]


class Wrap(NamedTuple):
    value: Value
    reached: int
    became: int
    folded: bool = False
    """It has since gone through `%` or a mask of bits, as a hash that is meant to wrap does."""


class Read(NamedTuple):
    load: Value
    tensor: str
    offset: int
    value: int


@dataclass(frozen=True, slots=True)
class Number:
    """An integer, or a pointer as an offset into a tensor."""

    actual: int
    exact: int
    kind: Kind = CONSTEXPR
    tensor: str | None = None
    wrap: Wrap | None = None
    """Why `actual` is not `exact`."""
    reads: tuple[Read, ...] = ()
    block: bool = False


@dataclass(frozen=True)
class Constant:
    """None, a float, a string or a dtype."""

    data: Any


Result = Number | Constant | None
_TRUE, _FALSE = Number(1, 1, BOOL), Number(0, 0, BOOL)


def rearranges(value: Value) -> bool:
    """Whether a value that the graph calls the same holds other numbers, or holds them in other lanes."""
    node = value.syntax.func if isinstance(value.syntax, ast.Call) else value.syntax
    name = node.attr if isinstance(node, ast.Attribute) else dotted(node) if node is not value.syntax else ""  # type: ignore[arg-type]
    return value.data in ("max", "min") or name in _REARRANGING


def _new_axes(value: Value) -> list[bool] | None:
    """For `x[:, None]`, which of its axes are new."""
    if value.op is Op.SAME and isinstance(value.syntax, ast.Subscript):
        parts = getattr(value.syntax.slice, "elts", [value.syntax.slice])
        new = [isinstance(part, ast.Constant) and part.value is None for part in parts]
        return new if any(new) else None
    return None


@dataclass(eq=False)
class Bound:
    """A kernel with the arguments of one launch."""

    flow: Flow
    launch: Launch
    _shapes: dict[Value, Lane] = field(default_factory=dict)

    @cached_property
    def everywhere(self) -> "Point":
        """It knows only what is the same in all programs."""
        return Point(self, None, {})

    def tensors(self, pointer: Value) -> list[str]:
        parameters = (value.data for value in ancestors([pointer], before_loads) if value.op is Op.PARAM)
        return [name for name in parameters if name in self.launch.tensors]

    @cached_property
    def written(self) -> set[int]:
        """The storages whose recorded contents the launch may change as it runs."""
        writes = (a for a in self.flow.accesses if a.writes and self.everywhere.holds(a.guard) != _FALSE)
        return {self.launch.tensors[name].storage for access in writes for name in self.tensors(access.address)}

    @cached_property
    def exits(self) -> dict[Access, list[tuple[Condition, ...]]]:
        """The guards of the returns that come before each access. Its own guard leaves out the nested ones."""
        returned = {
            node.value for f in self.flow.functions for node in ast.walk(f.node) if isinstance(node, ast.Return)
        }
        calls: dict[object, list[tuple[Condition, ...]]] = {}
        found = {}
        for value in self.flow.values:
            calls.setdefault(value.function, [])
            while next(reversed(calls)) is not value.function:
                calls.popitem()
            if value.op is Op.LOAD:
                found[value.data] = [guard for guards in calls.values() for guard in guards]
            if value.syntax in returned if value.syntax else value.op is Op.CONST and value.data is None:
                calls[value.function].append(value.guard)
        return found

    def shape(self, value: Value) -> Lane:
        if value not in self._shapes:
            self._shapes[value] = self._shape(value)
        return self._shapes[value]

    def _shape(self, value: Value) -> Lane:
        if value.op is Op.ARANGE:
            start, end = (self.everywhere.number(arg) for arg in value.args)
            return (max(end.actual - start.actual, 1),) if start and end and value.syntax else ()
        if value.op in (Op.OPAQUE, Op.SUM) or (value.op is Op.SAME and rearranges(value)):
            return ()
        if value.op is Op.MERGE and (test := self.everywhere.truth(value.args[0])):
            return self.shape(value.args[1 if test.actual else 2])
        shapes = [self.shape(arg) for arg in (value.args[:1] if value.op is Op.CARRIED else value.args)]
        if new := _new_axes(value):
            sizes = iter(shapes[0])
            return (*(1 if is_new else next(sizes, 1) for is_new in new), *sizes)
        rank = max(map(len, shapes), default=0)
        return tuple(max(shape[axis] for shape in shapes if len(shape) >= -axis) for axis in range(-rank, 0))

    def increment(self, carried: Value) -> tuple[Value, Value] | None:
        """The update and step of a variable to which every trip of its loop adds the same."""
        update = carried.args[1].origin
        if update.op not in (Op.ADD, Op.SUB) or update.args[0].origin is not carried:
            return None
        varies = any(carried.data in (v, v.data) for v in ancestors(update.args[1:]))
        return None if varies else (update, update.args[1])


class Point:
    """One program, at one trip of each loop around an access. `while` loops are at their first."""

    def __init__(
        self, bound: Bound, program: Lane | None, trips: Mapping[Value, int], instead: Read | None = None
    ) -> None:
        """`instead` replaces one element of the data."""
        self.bound, self.program, self.trips, self._instead = bound, program, trips, instead
        self._known: dict[tuple[Value, Lane], Result] = {}

    def of(self, value: Value, lane: Lane = ()) -> Result:
        if (value, lane) not in self._known:
            self._known[value, lane] = self._compute(value, lane)
        return self._known[value, lane]

    def number(self, value: Value, lane: Lane = ()) -> Number | None:
        found = self.of(value, lane)
        return found if isinstance(found, Number) else None

    def truth(self, value: Value, lane: Lane = ()) -> Number | None:
        found = self.of(value, lane)
        if isinstance(found, Constant):
            return _TRUE if found.data else _FALSE
        if found is None or found.tensor:
            return found and _TRUE
        return _number(bool(found.actual), bool(found.exact), BOOL, [found])

    def holds(self, guard: Iterable[Condition]) -> Number | None:
        return _all([self._condition(test, holds) for test, holds in guard])

    def performs(self, access: Access, lane: Lane) -> Number | None:
        returns = [_negated(self.holds(guard)) for guard in self.bound.exits[access]]
        return _all([self.holds(access.guard), *returns, self._unmasked(access, lane)])

    def trip_count(self, loop: Value) -> int | None:
        start, stop, step = (self.number(arg) for arg in loop.args)
        if not (start and stop and step and step.actual):
            return None
        return max(-((start.actual - stop.actual) // step.actual), 0)

    def _unmasked(self, access: Access, lane: Lane) -> Number | None:
        absent = access.mask is None or self.of(access.mask, lane) == Constant(None)
        return self.truth(access.mask, lane) if access.mask and not absent else _TRUE

    def _condition(self, test: Value, holds: bool) -> Number | None:
        if test.op is not Op.COUNTER:
            return self.truth(test) if holds else _negated(self.truth(test))
        count = self.trip_count(test)
        if count is None or (count and test not in self.trips):
            return None
        return _TRUE if self.trips.get(test, 0) < count else _FALSE

    def _compute(self, value: Value, lane: Lane) -> Result:
        args = value.args
        match value.op:
            case Op.CONST:
                return _constant(value.data)
            case Op.DTYPE:
                return Constant({"dtype": value.data})
            case Op.PARAM:
                return self._argument(value)
            case Op.PID:
                return self.program and _plain(self.program[value.data], INT32)  # type: ignore[return-value]
            case Op.PROGRAMS:
                return _plain(self.bound.launch.grid[value.data], INT32)
            case Op.ARANGE:
                return self._lane(value, lane)
            case Op.SAME:
                return self._same(value, lane)
            case Op.LOAD:
                return self._load(value, lane)
            case Op.CAST:
                return self._cast(value, lane)
            case Op.MERGE | Op.WHERE:
                return self._choice(value, lane)
            case Op.COUNTER:
                return self._counter(value)
            case Op.CARRIED:
                return self._carried(value, lane)
            case Op.COMPARE:
                return self._compare(value, lane)
            case Op.IS_NONE if (found := self.of(args[0], lane)) is not None:
                return _TRUE if found == Constant(None) else _FALSE
            case Op.NOT:
                inner = self.number(args[0], lane)
                if inner and inner.kind != BOOL and isinstance(getattr(value.syntax, "op", None), ast.Invert):
                    return _number(inner.kind.fit(~inner.actual), inner.kind.fit(~inner.exact), inner.kind, [inner])
                return _negated(self.truth(args[0], lane))
            case Op.AND | Op.OR if (logical := self._logical(value, lane)) is not False:
                return logical
            case Op.BLOCK if args[1].args and (first := self.number(args[0], lane)):
                return replace(first, block=True)
            case Op.BLOCK_INDEX if index := self.number(args[0], lane):
                return replace(index, kind=INT64)
            case Op.OPAQUE if value.data == "item" and isinstance(whole := self.of(args[0]), Constant):
                place = getattr(getattr(value.syntax, "slice", None), "value", None)
                if isinstance(whole.data, list) and isinstance(place, int) and place < len(whole.data):
                    return _constant(whole.data[place]) if value.constexpr else _passed(whole.data[place])
            case _ if value.op in ARITHMETIC:
                left, right = self.number(args[0], lane), self.number(args[-1], lane)
                return left and right and _arithmetic(value, left, right)
        return None

    def _argument(self, parameter: Value) -> Result:
        launch, name = self.bound.launch, parameter.data
        if name in launch.tensors:
            return Number(0, 0, INT64, name)
        if name not in launch.scalars:
            return None
        found = (_constant if parameter.constexpr else _passed)(launch.scalars[name])
        annotated = self.bound.flow.kernel.annotation(name).rpartition(".")[2].replace("i64", "int64")
        if isinstance(found, Number) and annotated in KINDS and not launch.interpreted:
            return _plain(KINDS[annotated].fit(found.actual), KINDS[annotated])
        return found

    def _lane(self, value: Value, lane: Lane) -> Number | None:
        """A block pointer's own range has no syntax. It stands for the block's first element."""
        start, shape = self.number(value.args[0]), self.bound.shape(value)
        if not start or not value.syntax or shape == (1,):
            return start and _plain(start.actual, INT32)
        return _plain(start.actual + lane[-1], INT32) if lane and shape and lane[-1] < shape[0] else None

    def _same(self, value: Value, lane: Lane) -> Result:
        if rearranges(value):
            return None
        if new := _new_axes(value):
            own = lane[-len(self.bound.shape(value)) :]
            lane = tuple(place for axis, place in enumerate(own) if axis >= len(new) or not new[axis])
        found = self.of(value.args[0], lane)
        assigned = value.name and value.syntax is None and not value.constexpr
        if assigned and isinstance(found, Number) and found.kind == CONSTEXPR:
            is_counter = self.bound.launch.interpreted and value.args[0].op is Op.COUNTER
            fitting = (kind for kind in (INT32, KINDS["uint32"]) if kind.fit(found.actual) == found.actual)
            return found if is_counter else replace(found, kind=next(fitting, INT64))
        return found

    def _load(self, value: Value, lane: Lane) -> Number | None:
        access: Access = value.data
        address, unmasked = self.number(access.address, lane), self._unmasked(access, lane)
        if access.writes or not (address and address.tensor and unmasked) or address.block or unmasked.wrap:
            return None
        tensor = self.bound.launch.tensors[address.tensor]
        if tensor.dtype not in KINDS or address.wrap:
            return None
        kind = KINDS[tensor.dtype]
        if not unmasked.actual:
            other = self.number(access.operands[0], lane) if access.operands else None
            return other and _plain(kind.fit(other.actual), kind)
        if self.program is None or tensor.storage in self.bound.written or address.actual not in tensor.elements:
            return None
        read = Read(value, address.tensor, address.actual, tensor.elements[address.actual])
        read = self._instead if self._instead and self._instead[1:3] == read[1:3] else read
        return Number(read.value, read.value, kind, reads=(read,))

    def kind_named(self, dtype: Value) -> Kind | None:
        found = self.of(dtype)
        return KINDS.get(found.data["dtype"]) if isinstance(found, Constant) and isinstance(found.data, dict) else None

    def _cast(self, value: Value, lane: Lane) -> Number | None:
        inner, kind = self.number(value.args[0], lane), self.kind_named(value.args[1])
        if not inner or not kind or inner.tensor:
            return None
        if kind == BOOL:
            return self.truth(value.args[0], lane)
        # Bits are cut on purpose by a cast to a small or an unsigned type, and when a packed word is taken apart.
        on_purpose = kind not in (INT32, INT64) or value.args[0].origin.op in (Op.AND, Op.OR, Op.SHR)
        return _fitted(value, inner.actual, kind.fit(inner.exact) if on_purpose else inner.exact, kind, [inner])

    def _choice(self, value: Value, lane: Lane) -> Result:
        condition = value.args[0]
        test = self.truth(condition, lane)
        # A helper's returns are merged on their innermost test alone.
        outer = [part for part in condition.guard if part not in value.guard] if value.op is Op.MERGE else []
        if not test or self.holds(outer) != _TRUE:
            return None
        taken, meant = (self.of(value.args[1 if truth else 2], lane) for truth in (test.actual, test.exact))
        if not isinstance(taken, Number) or not isinstance(meant, Number) or taken.tensor != meant.tensor:
            return None if test.wrap else taken
        kind = taken.kind
        if value.op is Op.WHERE:
            other = self.number(value.args[2 if test.actual else 1], lane)
            if not other:
                return None
            kind = max(kind, other.kind) if kind.bits or other.kind.bits else INT32
        wrap = (test.wrap or taken.wrap) if taken.actual != meant.exact else None
        return replace(taken, exact=meant.exact, kind=kind, wrap=wrap)

    def _counter(self, loop: Value) -> Number | None:
        start, stop, step = (self.number(arg) for arg in loop.args)
        if loop not in self.trips or not (start and stop and step):
            return None
        is_python = loop.constexpr or self.bound.launch.interpreted
        kind = CONSTEXPR if is_python else max(start.kind, stop.kind, step.kind, INT32)
        trip = self.trips[loop]
        actual = start.actual + trip * step.actual
        found = _number(actual, start.exact + trip * step.exact, kind, [start, step])
        return found if kind.fit(actual) == actual else None

    def _carried(self, value: Value, lane: Lane) -> Result:
        loop, first = value.data, self.of(value.args[0], lane)
        after = self.trip_count(loop) if loop.op is Op.COUNTER and not loop.constexpr and self.program else None
        trip = self.trips.get(loop, after)
        if trip == 0:
            return first
        increment = self.bound.increment(value)
        step = increment and self.number(increment[1], lane)
        if not (trip and increment and step and isinstance(first, Number)):
            return None
        return _arithmetic(increment[0], first, replace(step, actual=step.actual * trip, exact=step.exact * trip))

    def _compare(self, value: Value, lane: Lane) -> Number | None:
        left, right = (self.of(arg, lane) for arg in value.args)
        if isinstance(left, Number) and isinstance(right, Number):
            kind = max(left.kind, right.kind)
            if left.tensor != right.tensor or any(kind.fit(side.actual) != side.actual for side in (left, right)):
                return None
            outcomes = value.data(left.actual, right.actual), value.data(left.exact, right.exact)
            return _number(*outcomes, BOOL, [left, right])
        if left is None or right is None:
            return None
        sides = [side.data if isinstance(side, Constant) else side.actual for side in (left, right)]
        if value.data in (operator.eq, operator.ne) or all(isinstance(side, int | float) for side in sides):
            return _TRUE if value.data(*sides) else _FALSE
        return None

    def _logical(self, value: Value, lane: Lane) -> Any:
        """False where the operation is on bits. One side may settle it though the other is unknown."""
        known = [found for arg in value.args if (found := self.of(arg, lane))]
        are_flags = all(isinstance(side, Constant) or side.kind == BOOL for side in known)
        if not are_flags and isinstance(value.syntax, ast.BinOp | ast.AugAssign):
            return False
        sides = [self.truth(arg, lane) for arg in value.args]
        return _all(sides) if value.op is Op.AND else _negated(_all([_negated(side) for side in sides]))


def _plain(number: int, kind: Kind) -> Number:
    return Number(number, number, kind)


def _constant(data: Any) -> Number | Constant:
    return _plain(int(data), BOOL if isinstance(data, bool) else CONSTEXPR) if isinstance(data, int) else Constant(data)


def _passed(data: Any) -> Number | Constant:
    if isinstance(data, int) and not isinstance(data, bool):
        return _plain(data, next((kind for kind in (INT32, INT64) if kind.fit(data) == data), KINDS["uint64"]))
    return _constant(data)


def _number(actual: int, exact: int, kind: Kind, operands: list[Number]) -> Number:
    wrap = next((operand.wrap for operand in operands if operand.wrap), None) if actual != exact else None
    reads = tuple(dict.fromkeys(read for operand in operands for read in operand.reads)) if kind != BOOL else ()
    return Number(int(actual), int(exact), kind, None, wrap, reads)


def _negated(truth: Number | None) -> Number | None:
    return truth and replace(truth, actual=1 - truth.actual, exact=1 - truth.exact)


def _all(truths: list[Number | None]) -> Number | None:
    known = [truth for truth in truths if truth]
    actual, exact = all(truth.actual for truth in known), all(truth.exact for truth in known)
    return _number(actual, exact, BOOL, known) if len(known) == len(truths) or not (actual or exact) else None


def _fitted(value: Value, actual: int, exact: int, kind: Kind, operands: list[Number]) -> Number:
    fitted = kind.fit(actual)
    if fitted != actual and (kind.bits == 64 or is_hash_step(value) or (kind.unsigned and value.op is Op.SUB)):
        exact = fitted
    found = _number(fitted, exact, kind, operands)
    if found.wrap and value.op in _FOLDING:
        return replace(found, wrap=found.wrap._replace(folded=True))
    return replace(found, wrap=Wrap(value, exact, fitted)) if fitted != exact and not found.wrap else found


def _arithmetic(value: Value, left: Number, right: Number) -> Number | None:
    op, kind = value.op, max(left.kind, right.kind)
    if left.tensor or right.tensor:
        # A block pointer that has moved may be outside its tensor, where it is masked.
        if op not in (Op.ADD, Op.SUB) or (right.tensor and (left.tensor or op is Op.SUB)):
            return None
        if left.block and right.actual:
            return None
        moved = _number(*(ARITHMETIC[op](*pair) for pair in _pairs(left, right)), INT64, [left, right])  # type: ignore[call-arg]
        return replace(moved, tensor=left.tensor or right.tensor, block=left.block)
    if value.syntax is None and (op is Op.MOD or (op is Op.MIN and not 0 <= left.actual <= right.actual)):
        return None  # The graph's stand-ins for `swizzle2d` and for a block pointer's boundary check.
    if kind == BOOL:
        if CONSTEXPR not in (left.kind, right.kind):
            return None
        kind = INT32
    if op in (Op.DIV, Op.CDIV, Op.MOD) and not (right.actual and right.exact):
        return None
    if op in (Op.SHL, Op.SHR) and not all(0 <= count < (kind.bits or 64) for count in (right.actual, right.exact)):
        return None
    actual, exact = (_apply(op, a, b, bool(kind.bits)) for a, b in _pairs(left, right))
    return _fitted(value, actual, exact, kind, [left, right])


def _pairs(left: Number, right: Number) -> list[tuple[int, int]]:
    return [(left.actual, right.actual), (left.exact, right.exact)]


def _apply(op: Op, a: int, b: int, on_device: bool) -> int:
    """On the device, division rounds towards zero."""
    if on_device and op in (Op.DIV, Op.CDIV, Op.MOD):
        a += b - 1 if op is Op.CDIV else 0
        quotient = abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
        return a - quotient * b if op is Op.MOD else quotient
    return int(ARITHMETIC[op](*((a,) if op is Op.POW2 else (a, b))))
