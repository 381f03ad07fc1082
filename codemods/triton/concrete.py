"""A kernel with the real arguments of one launch, in the core's form."""

import ast
import operator
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, Protocol

from codemods.core import form
from codemods.core.execution import FALSE, Execution
from codemods.core.form import ONE, ZERO, AnyLane, Condition, Constant, Load, Node, Select, Unknown, arithmetic
from codemods.core.integers import BOOL, EXACT, INT64, Operator
from codemods.core.obligations import width_inputs
from codemods.core.ranges import Range
from codemods.core.search import Search
from codemods.triton.addresses import Addresses
from codemods.triton.flow import Flow
from codemods.triton.lowering import WHOLE, Lowering, View, passed
from codemods.triton.values import Access, Op, Value, ancestors, before_loads
from codemods.triton.values import Condition as Test

_UNKNOWN = object()


class Tensor(Protocol):
    @property
    def dtype(self) -> str: ...
    @property
    def shape(self) -> Sequence[int]: ...
    @property
    def strides(self) -> Sequence[int]: ...
    @property
    def storage(self) -> int: ...
    @property
    def span(self) -> tuple[int, int] | None: ...
    @property
    def elements(self) -> Mapping[int, int]: ...
    @property
    def outliers(self) -> Sequence[int]: ...
    def holds(self, offset: int) -> bool: ...


@dataclass(frozen=True)
class Arguments:
    """The `Binding` of a real launch. Among the scalars, a dtype is `{"dtype": name}`, and a tuple a list."""

    extents: Sequence[int]
    scalars: Mapping[str, Any]
    tensors: Mapping[str, Tensor]
    interpreted: bool = False

    @cached_property
    def grid(self) -> Sequence[Node]:
        return [Constant(extent) for extent in (*self.extents, 1, 1)[:3]]

    def argument(self, name: str) -> Node:
        return form.Pointer(name) if name in self.tensors else _constant(self.scalars.get(name, _UNKNOWN))

    def is_none(self, name: str) -> Node:
        if name in self.scalars or name in self.tensors:
            return Constant(self.scalars.get(name, _UNKNOWN) is None, BOOL)
        return Unknown(BOOL, "it was not recorded", form.FIXED)

    def dtypes(self, name: str) -> set[str | None]:
        given = self.scalars.get(name)
        return {given["dtype"] if isinstance(given, dict) else None}

    def tensor_dtype(self, name: str) -> str | None:
        return self.tensors[name].dtype if name in self.tensors else None


def _constant(data: object) -> Node:
    if isinstance(data, int | None):
        return Constant(int(data or 0), BOOL if isinstance(data, bool) else EXACT)
    return Unknown(None, "it is no integer", form.FIXED)


def written_tensors(flow: Flow, tensors: Container[str]) -> set[str]:
    """Those that a store, an atomic or code that is not read may change."""
    handed = (value for value in flow.values if value.op is Op.OPAQUE and value.data != "dtype")
    behind = ancestors([*(access.address for access in flow.accesses if access.writes), *handed], before_loads)
    return {value.data for value in behind if value.op is Op.PARAM and value.data in tensors}


def _bound_bisection(loop: form.Loop) -> None:
    """The ends of a binary search stay between their first values, give or take one, whatever it compares."""
    match loop.condition and form.plain(loop.condition):
        case form.Arithmetic(operator=Operator.LESS | Operator.AT_MOST) as test:
            low, high = form.plain(test.left), form.plain(test.right)
        case _:
            return
    if not (isinstance(low, form.Carried) and isinstance(high, form.Carried) and low.loop is high.loop is loop):
        return

    def is_inside(node: Node, end: Node, inward: Operator) -> bool:
        match form.plain(node):
            case Select() as choice:
                return is_inside(choice.first, end, inward) and is_inside(choice.second, end, inward)
            case form.Arithmetic() as step if step.operator is inward and form.number(step.right) == 1:
                return _is_midpoint(step.left, low, high)
        return form.plain(node) is end or _is_midpoint(node, low, high)

    if is_inside(low.following, low, Operator.ADD) and is_inside(high.following, high, Operator.SUBTRACT):
        limits = arithmetic(Operator.SUBTRACT, low.first, ONE), arithmetic(Operator.ADD, high.first, ONE)
        for end in (low, high):
            end.close(AnyLane(end.type, Select(end.type, Unknown(BOOL, "it is searched for"), *limits)))


def _is_midpoint(node: Node, low: Node, high: Node) -> bool:
    halvings = ((Operator.DIVIDE, 2), (Operator.FLOOR_DIVIDE, 2), (Operator.SHIFT_RIGHT, 1))
    half = form.plain(node)
    if not isinstance(half, form.Arithmetic) or (half.operator, form.number(half.right)) not in halvings:
        return False
    total = form.plain(half.left)
    is_sum = isinstance(total, form.Arithmetic) and total.operator is Operator.ADD
    return is_sum and set(map(form.plain, total.operands)) == {low, high}


class _Addresses(Addresses):
    """Nothing is guessed to be a pointer: the launch says which arguments are."""

    def __init__(self, flow: Flow, tensors: Container[str]) -> None:
        super().__init__(flow, ())
        self._tensors, self.pointers = tensors, set()

    def _parameter_likelihood(self, parameter: Value) -> int:
        return 3 if parameter.data in self._tensors else 0


class ConcreteLaunch(Lowering):
    """It marks what the reader only approximates, and is the launch's `Memory`."""

    def __init__(self, flow: Flow, arguments: Arguments) -> None:
        super().__init__(_Addresses(flow, arguments.tensors), arguments)
        self.flow, self.arguments = flow, arguments
        self._accesses: dict[tuple[Access, View], form.Access] = {}

    @cached_property
    def search(self) -> Search:
        return Search(self.program(), self)

    @cached_property
    def unread(self) -> list[Value]:
        """The calls that hand a pointer to code that was not read, whose accesses no obligation covers."""

        def inputs(value: Value) -> Sequence[Value]:
            return () if value.op in (Op.LOAD, Op.OPAQUE, Op.COMPARE, Op.IS_NONE) else value.args

        calls = (value for value in self.flow.values if value.op is Op.OPAQUE and value.data != "dtype")
        given = (call for call in calls if any(map(self._is_tensor, ancestors(call.args, inputs))))
        return [call for call in given if self.may_hold(call.guard)]

    # Memory

    def contains(self, tensor: str, offset: int) -> bool:
        return tensor in self.arguments.tensors and self.arguments.tensors[tensor].holds(offset)

    def outliers(self, tensor: str) -> Sequence[int]:
        return self.arguments.tensors[tensor].outliers if tensor in self.arguments.tensors else ()

    def span(self, load: Load) -> Range | None:
        tensor = self.arguments.tensors.get(load.tensors[0]) if len(load.tensors) == 1 else None
        return Range(*tensor.span) if tensor and tensor.span and tensor.storage not in self._written else None

    def read(self, load: Load, tensor: str, offset: int) -> int | None:
        return self.arguments.tensors[tensor].elements.get(offset) if load.source in self._fresh else None

    def _storages(self, access: Access) -> set[int]:
        tensors = filter(self._is_tensor, ancestors([access.address], before_loads))
        return {self.arguments.tensors[tensor.data].storage for tensor in tensors}

    @cached_property
    def _written(self) -> set[int]:
        """The storages whose recorded contents the launch may change as it runs."""
        writes = (access for access in self.flow.accesses if access.writes and self.may_hold(access.guard))
        return {storage for access in writes for storage in self._storages(access)}

    @cached_property
    def _fresh(self) -> set[object]:
        """The loads that see the recorded contents if their program is the first to run. Block pointers hide theirs."""
        fresh, written = set[object](), set[int]()
        waits = any(access.kind.startswith("atomic") for access in self.flow.accesses)
        for access in self.flow.accesses:
            is_stale = self._storages(access) & (self._written if waits or access.guard else written)
            if access.writes:
                written |= self._storages(access) & self._written
            elif not is_stale and not any(v.op is Op.BLOCK for v in ancestors([access.address], before_loads)):
                fresh.add(access.result)
        return fresh

    def _is_tensor(self, value: Value) -> bool:
        return value.op is Op.PARAM and value.data in self.arguments.tensors

    def may_hold(self, guard: tuple[Test, ...]) -> bool:
        return Execution({}).holds(self.conditions(guard)) != FALSE

    # When an access takes place

    def access(self, access: Access, view: View = WHOLE) -> form.Access:
        if (access, view) not in self._accesses:
            lowered = self._accesses[access, view] = super().access(access, view)
            returns = [Condition(self._all_of(guard), False) for guard in self._exits[access]]
            lowered.conditions = [*self.conditions(access.guard), *returns, Condition(self._mask(access, view))]
            lowered.loops = [loop for test, _ in access.guard if (loop := self._loop(test))]
        return self._accesses[access, view]

    def conditions(self, guard: tuple[Test, ...]) -> list[Condition]:
        return [Condition(self.node(test), holds) for test, holds in guard if test.op is not Op.COUNTER]

    def _all_of(self, guard: Sequence[Test]) -> Node:
        tests = [self.node(test) if holds else form.negation(self.node(test)) for test, holds in guard]
        return reduce(lambda a, b: arithmetic(Operator.BOTH, a, b), tests) if tests else ONE

    def _mask(self, access: Access, view: View) -> Node:
        return self.node(access.mask, view) if access.mask and self._data(access.mask) is not None else ONE

    def _loop(self, test: Value) -> form.Loop | None:
        counter = self.node(test) if test.op is Op.COUNTER else None
        return form.Loop(counter) if isinstance(counter, form.Index) else self._loops.get(test)

    @cached_property
    def _exits(self) -> dict[Access, list[tuple[Test, ...]]]:
        """The guards of the returns that come before each access. Its own guard leaves out the nested ones."""
        nodes = (node for function in self.flow.functions for node in ast.walk(function.node))
        returned = {node.value for node in nodes if isinstance(node, ast.Return)}
        calls: dict[object, list[tuple[Test, ...]]] = {}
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

    # Values

    def _data(self, value: Value) -> Any:
        """As Python holds it, for what the form has no node for: None, a float, a string, a dtype or a tuple."""
        origin = value.origin
        match origin.op:
            case Op.CONST:
                return origin.data
            case Op.DTYPE:
                return {"dtype": origin.data}
            case Op.PARAM:
                return self.arguments.scalars.get(origin.data, _UNKNOWN)
            case Op.MERGE if (chosen := form.number(self.node(origin.args[0]))) is not None:
                return self._data(origin.args[1 if chosen else 2])
            case Op.OPAQUE if origin.data == "item" and isinstance(whole := self._data(origin.args[0]), list):
                place = getattr(getattr(origin.syntax, "slice", None), "value", None)
                return whole[place] if isinstance(place, int) and place < len(whole) else _UNKNOWN
        return _UNKNOWN

    def _lowered(self, value: Value, view: View) -> Node:
        match value.op:
            case Op.COMPARE if _UNKNOWN not in (sides := [self._data(arg) for arg in value.args]):
                if value.data in (operator.eq, operator.ne) or all(isinstance(side, int | float) for side in sides):
                    return Constant(value.data(*sides), BOOL)
            case Op.IS_NONE if (data := self._data(value.args[0])) is not _UNKNOWN:
                return Constant(data is None, BOOL)
            case Op.IS_NONE if self._is_tensor(value.args[0].origin) or self._is_computed(value.args[0]):
                return Constant(False, BOOL)
            case Op.OPAQUE if isinstance(data := self._data(value), int):
                return _constant(data) if value.constexpr else passed(_constant(data))
            case Op.CAST if not self._is_plain_cast(value):
                return Unknown(INT64, "it is cast to a pointer, or to a type that is not known")
        node = super()._lowered(value, view)
        return self._marked(value, self._as_interpreted(value, node) if self.arguments.interpreted else node, view)

    def _carried(self, value: Value, view: View, key: object) -> Node:
        is_first = value.data not in self._loops
        node = super()._carried(value, view, key)
        if is_first:
            _bound_bisection(self._loops[value.data])
        return node

    def _is_computed(self, value: Value) -> bool:
        return isinstance(form.plain(self.node(value)), form.Arithmetic | form.Pointer | form.Index | Load)

    def _is_plain_cast(self, cast: Value) -> bool:
        dtype = cast.args[1].origin
        is_named = getattr(dtype.syntax, "attr", None) in ("dtype", "element_ty") or self._data(dtype) is not _UNKNOWN
        return is_named and self.arguments.tensors.keys().isdisjoint(self.addresses.bases(cast.args[0]))

    def _marked(self, value: Value, node: Node, view: View) -> Node:
        """`AnyLane` has its operand's range, and no value."""
        rough, is_stand_in = AnyLane(node.type, node), value.syntax is None
        match value.op:
            case Op.LOAD if value.data.mask and not value.data.writes and value.data.operands and node.type:
                other = form.Wrapped(node.type, self.node(value.data.operands[0], view))
                return Select(node.type, self._mask(value.data, view), node, other)
            case Op.MOD if is_stand_in:  # for `swizzle2d`
                return rough
            case Op.MIN if is_stand_in and node.operands:  # for a block pointer's boundary check
                index, last = node.operands
                limits = arithmetic(Operator.AT_MOST, ZERO, index), arithmetic(Operator.AT_MOST, index, last)
                return Select(node.type, arithmetic(Operator.BOTH, *limits), node, rough)
            case Op.MUL if value.args[0].op is Op.BLOCK_INDEX:  # A block that has moved may be outside its tensor.
                return Select(node.type, node, rough, node)
            case Op.BLOCK if not value.args[1].args:
                return rough
            case Op.WHERE if any(isinstance(part, Unknown) for part in form.ancestors([node], width_inputs)):
                return rough  # Its type is a guess.
            case Op.MERGE if outer := [test for test in value.args[0].guard if test not in value.guard]:
                # A helper's returns are merged on their innermost test alone.
                arms = (self.node(arm, view) for arm in value.args[1:])
                either = Select(node.type, Unknown(BOOL, "a helper has nested returns"), *arms)
                return form.selection(node.type, self._all_of(outer), node, either)
        return node

    # Triton's interpreter ignores annotations, and counts a loop in Python's integers.

    def _as_interpreted(self, value: Value, node: Node) -> Node:
        if value.op is Op.PARAM and isinstance(node, form.Convert):
            return passed(node.operand)
        is_python = (
            isinstance(node, form.Arithmetic) and node.type != BOOL and node.left.type == node.right.type == EXACT
        )
        if value.op is Op.COUNTER or is_python:
            node.type = EXACT
        return node

    def _bound(self, binding: Value, node: Node) -> Node:
        is_python = self.arguments.interpreted and binding.args[0].op is Op.COUNTER
        return node if is_python else super()._bound(binding, node)
