"""What one lane of one program computes in a recorded launch: as the GPU does, and as it would if nothing wrapped.

Whatever the graph only approximates is unknown here, so that a result is a fact about the launch.
"""

import ast
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from codemods.triton.flow import Flow
from codemods.triton.values import ARITHMETIC, Access, Condition, Op, Value, ancestors, before_loads
from patcher.diagnose.integers import (
    BOOL,
    CONSTEXPR,
    FALSE,
    INT32,
    INT64,
    KINDS,
    TRUE,
    Constant,
    Kind,
    Number,
    Read,
    Result,
    all_of,
    arithmetic,
    constant,
    derived,
    fitted,
    negated,
    passed,
    plain,
)
from patcher.diagnose.journal import Launch

_REARRANGING = frozenset({"reshape", "view", "expand_dims", "trans", "permute", "ravel", "flip", "sort", "abs", "T"})
_MAX_TRIPS_BACK = 3
Lane = tuple[int, ...]


def rearranges(value: Value) -> bool:
    """Whether a value that the graph calls the same holds other numbers, or holds them in other lanes."""
    match value.syntax:
        case ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name)) | ast.Attribute(attr=name):
            return name in _REARRANGING or value.data in ("max", "min")
    return False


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
        writes = (a for a in self.flow.accesses if a.writes and self.everywhere.holds(a.guard) != FALSE)
        return {self.launch.tensors[name].storage for access in writes for name in self.tensors(access.address)}

    @cached_property
    def stale(self) -> set[Access]:
        """The loads that may not see the recorded contents even if their program is the first to run."""
        stale, written = set[Access](), set[int]()
        waits = any(access.kind.startswith("atomic") for access in self.flow.accesses)
        for access in self.flow.accesses:
            storages = {self.launch.tensors[name].storage for name in self.tensors(access.address)}
            if access.writes:
                written |= storages & self.written
            elif storages & (self.written if waits or access.guard else written):
                stale.add(access)
        return stale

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
        self,
        bound: Bound,
        program: Lane | None,
        trips: Mapping[Value, int],
        instead: Read | None = None,
        depth: int = 0,
    ) -> None:
        """`instead` replaces one element of the data."""
        self.bound, self.program, self.trips, self._instead = bound, program, trips, instead
        self._depth = depth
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
            return TRUE if found.data else FALSE
        if found is None or found.tensor:
            return found and TRUE
        return derived(bool(found.actual), bool(found.exact), BOOL, [found])

    def holds(self, guard: Iterable[Condition]) -> Number | None:
        return all_of([self._condition(test, holds) for test, holds in guard])

    def performs(self, access: Access, lane: Lane) -> Number | None:
        returns = [negated(self.holds(guard)) for guard in self.bound.exits[access]]
        return all_of([self.holds(access.guard), *returns, self._unmasked(access, lane)])

    def trip_count(self, loop: Value) -> int | None:
        start, stop, step = (self.number(arg) for arg in loop.args)
        if not (start and stop and step and step.actual):
            return None
        return max(-((start.actual - stop.actual) // step.actual), 0)

    def _unmasked(self, access: Access, lane: Lane) -> Number | None:
        absent = access.mask is None or self.of(access.mask, lane) == Constant(None)
        return self.truth(access.mask, lane) if access.mask and not absent else TRUE

    def _condition(self, test: Value, holds: bool) -> Number | None:
        if test.op is not Op.COUNTER:
            return self.truth(test) if holds else negated(self.truth(test))
        count = self.trip_count(test)
        if count is None or (count and test not in self.trips):
            return None
        return TRUE if self.trips.get(test, 0) < count else FALSE

    def _compute(self, value: Value, lane: Lane) -> Result:
        args = value.args
        match value.op:
            case Op.CONST:
                return constant(value.data)
            case Op.DTYPE:
                return Constant({"dtype": value.data})
            case Op.PARAM:
                return self._argument(value)
            case Op.PID:
                return plain(self.program[value.data], INT32) if self.program else None
            case Op.PROGRAMS:
                return plain(self.bound.launch.grid[value.data], INT32)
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
                return TRUE if found == Constant(None) else FALSE
            case Op.NOT:
                inner = self.number(args[0], lane)
                if inner and inner.kind != BOOL and isinstance(getattr(value.syntax, "op", None), ast.Invert):
                    return derived(inner.kind.fit(~inner.actual), inner.kind.fit(~inner.exact), inner.kind, [inner])
                return negated(self.truth(args[0], lane))
            case Op.AND | Op.OR if self._is_logical(value, lane):
                sides = [self.truth(arg, lane) for arg in args]
                return all_of(sides) if value.op is Op.AND else negated(all_of([negated(side) for side in sides]))
            case Op.BLOCK if args[1].args and (first := self.number(args[0], lane)):
                return replace(first, block=True)
            case Op.BLOCK_INDEX if index := self.number(args[0], lane):
                return replace(index, kind=INT64)
            case Op.OPAQUE if value.data == "item" and isinstance(whole := self.of(args[0]), Constant):
                place = getattr(getattr(value.syntax, "slice", None), "value", None)
                if isinstance(whole.data, list) and isinstance(place, int) and place < len(whole.data):
                    return constant(whole.data[place]) if value.constexpr else passed(whole.data[place])
            case _ if value.op in ARITHMETIC:
                left, right = self.number(args[0], lane), self.number(args[-1], lane)
                return left and right and arithmetic(value, left, right)
        return None

    def _argument(self, parameter: Value) -> Result:
        launch, name = self.bound.launch, parameter.data
        if name in launch.tensors:
            return Number(0, 0, INT64, name)
        if name not in launch.scalars:
            return None
        found = (constant if parameter.constexpr else passed)(launch.scalars[name])
        annotated = self.bound.flow.kernel.annotation(name).rpartition(".")[2].replace("i64", "int64")
        if isinstance(found, Number) and annotated in KINDS and not launch.interpreted:
            return plain(KINDS[annotated].fit(found.actual), KINDS[annotated])
        return found

    def _lane(self, value: Value, lane: Lane) -> Number | None:
        """A block pointer's own range has no syntax. It stands for the block's first element."""
        start, shape = self.number(value.args[0]), self.bound.shape(value)
        if not start or not value.syntax or shape == (1,):
            return start and plain(start.actual, INT32)
        return plain(start.actual + lane[-1], INT32) if lane and shape and lane[-1] < shape[0] else None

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
            return other and plain(kind.fit(other.actual), kind)
        if self.program is None or access in self.bound.stale or address.actual not in tensor.elements:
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
        return fitted(value, inner.actual, kind.fit(inner.exact) if on_purpose else inner.exact, kind, [inner])

    def _choice(self, value: Value, lane: Lane) -> Result:
        condition = value.args[0]
        test = self.truth(condition, lane)
        # A helper's returns are merged on their innermost test alone.
        outer = [part for part in condition.guard if part not in value.guard] if value.op is Op.MERGE else []
        if not test or self.holds(outer) != TRUE:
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
        found = derived(actual, start.exact + trip * step.exact, kind, [start, step])
        return found if kind.fit(actual) == actual else None

    def _carried(self, value: Value, lane: Lane) -> Result:
        loop, first = value.data, self.of(value.args[0], lane)
        after = self.trip_count(loop) if loop.op is Op.COUNTER and not loop.constexpr and self.program else None
        trip = self.trips.get(loop, after)
        if trip == 0:
            return first
        if trip is None or self._depth >= _MAX_TRIPS_BACK:
            return None
        outer = {test: self.trips[test] for test, _ in value.guard if test in self.trips}
        earlier = Point(self.bound, self.program, outer | {loop: trip - 1}, self._instead, self._depth + 1)
        if not (increment := self.bound.increment(value)):
            return earlier.of(value.args[1], lane)
        step = earlier.number(increment[1], lane)
        if not (step and isinstance(first, Number)):
            return None
        return arithmetic(increment[0], first, replace(step, actual=step.actual * trip, exact=step.exact * trip))

    def _compare(self, value: Value, lane: Lane) -> Number | None:
        left, right = (self.of(arg, lane) for arg in value.args)
        if isinstance(left, Number) and isinstance(right, Number):
            kind = max(left.kind, right.kind)
            if left.tensor != right.tensor or any(kind.fit(side.actual) != side.actual for side in (left, right)):
                return None
            outcomes = value.data(left.actual, right.actual), value.data(left.exact, right.exact)
            return derived(*outcomes, BOOL, [left, right])
        if left is None or right is None:
            return None
        sides = [side.data if isinstance(side, Constant) else side.actual for side in (left, right)]
        if value.data in (operator.eq, operator.ne) or all(isinstance(side, int | float) for side in sides):
            return TRUE if value.data(*sides) else FALSE
        return None

    def _is_logical(self, value: Value, lane: Lane) -> bool:
        """Unlike an operation on bits, one side may settle it though the other is unknown."""
        known = [found for arg in value.args if (found := self.of(arg, lane))]
        are_flags = all(isinstance(side, Constant) or side.kind == BOOL for side in known)
        return are_flags or not isinstance(value.syntax, ast.BinOp | ast.AugAssign)
