"""What is known at one point of a function while it is read: names, their values, and the path to here."""

import re
from collections import ChainMap, Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from codemods.cuda.declarations import Function
from codemods.cuda.sources import Sources
from codemods.cuda.syntax import Syntax, Unreadable
from codemods.cuda.types import INT, INT64, UNKNOWN, Kind, Resolver, Type
from codemods.cuda.values import (
    Call,
    Condition,
    Effect,
    Event,
    Loop,
    Op,
    Order,
    Symbol,
    Trace,
    Value,
    Variable,
    ancestors,
    field_variable,
    reached_through,
)
from codemods.limits import CUDA_VALUES

LISTS: dict[object, str] = {("sizes", None): "size", ("strides", None): "stride"}
"""The queries that give a list, each with the query for one element of it."""
_ELEMENTS = 8
"""So many elements of an array field are told apart."""


@dataclass(frozen=True)
class Place:
    """What can be assigned to: a variable or a field of one, or else memory."""

    variable: Variable | None = None
    fields: tuple[str, ...] = ()
    address: Value | None = None
    partial: bool = False
    """One element of an array, so the variable may still hold what it held."""
    type: Type = UNKNOWN

    @property
    def is_integer_array_field(self) -> bool:
        """Of a struct that is held by value. What a pointer leads to may be changed by any code."""
        is_held = self.variable is not None and not self.variable.type.is_pointer
        return is_held and bool(self.fields and self.type.array) and self.type.pointee.kind is Kind.INTEGER

    def element(self, index: int | None) -> "Place":
        """Of an array field, as a field of its own: `a[1]`, or `a[]` for all that is put at an unknown index."""
        name = f"{self.fields[-1]}[{index if index in range(_ELEMENTS) else ''}]"
        type_ = replace(self.type.pointee, declared=self.type.declared)
        return replace(self, fields=(*self.fields[:-1], name), type=type_)

    @property
    def lent(self) -> "Place":
        """Set once an array field is used as a pointer, through which any element may change."""
        return replace(self, fields=(*self.fields[:-1], f"&{self.fields[-1]}"), type=UNKNOWN)


Exit = tuple[dict[Variable, Value], tuple[Condition, ...]]
"""The variables as a `return`, a `break` or a `continue` leaves them, and the path to it."""


@dataclass(eq=False)
class Frame:
    function: Function
    names: ChainMap[str, Variable | Place] = field(default_factory=ChainMap)
    types: dict[str, Type] = field(default_factory=dict)
    deduced: set[str] = field(default_factory=set)
    this: Place | None = None
    returned: list[tuple[Value, tuple[Condition, ...]]] = field(default_factory=list)
    exits: list[Exit] = field(default_factory=list)


class State:
    def __init__(self, sources: Sources, function: Function, on_device: bool) -> None:
        self.sources, self.on_device = sources, on_device
        self.types = Resolver(sources, function.syntax)
        self.trace = Trace(function)
        self.frame = Frame(function)
        self.current: dict[Variable, Value] = {}
        self.conditions: tuple[Condition, ...] = ()
        self.loops: tuple[Loop, ...] = ()
        self.calls: tuple[Syntax, ...] = ()
        self.branched = False
        """Inside one arm of an `#if`, whose assignments may not happen."""
        self.visits: Counter[Syntax] = Counter()
        self.written: list[Place] = []
        self.pointees: dict[Value, Place] = {}
        """What each ADDRESS is of."""
        self._symbols: dict[object, Value] = {}

    def new(self, op: Op, args: Sequence[Value], type_: Type, syntax: Syntax | None, data: Any = None) -> Value:
        if len(self.trace.values) > CUDA_VALUES:
            raise Unreadable(self.trace.function.syntax, "it is too large to follow")
        self.trace.values.append(Value(op, tuple(args), type_, syntax, data, self.on_device, self.conditions))
        return self.trace.values[-1]

    def number(self, number: float, syntax: Syntax | None = None) -> Value:
        return self.new(Op.NUMBER, (), INT if abs(number) < 2**31 else INT64, syntax, number)

    def symbol(self, key: str, name: str, type_: Type, syntax: Syntax | None, **details: Any) -> Value:
        """One value for each key, so that two reads of `x.size(0)` are known to be equal."""
        if key not in self._symbols:
            self._symbols[key] = self.new(Op.SYMBOL, (), type_, syntax, Symbol(key, [name], **details))
        return self.new(Op.READ, [self._symbols[key]], self._symbols[key].type, syntax)

    def query(self, tensor: Value, name: str, axis: Value | None, syntax: Syntax, type_: Type = INT64) -> Value:
        """`x.size(0)` and its kin: one SYMBOL however it is spelled, on the host and in the kernel."""
        owner, origin = tensor.symbol, tensor.origin
        if owner and owner.query in LISTS and axis:
            owner, name = owner.owner or owner, LISTS[owner.query]
        number = axis.number if axis else None
        spelled = number if number is not None else axis.syntax.compact if axis and axis.syntax else ""
        key = f"{owner.key}.{name}({spelled})" if owner else f"{self.frame.function.name}:{syntax.compact}"
        if owner and key in owner.fields:
            self._symbols[key] = owner.fields[key]
        is_new = key not in self._symbols
        read = self.symbol(key, name, type_, syntax, query=(name, number), owner=owner)
        if is_new and self.on_device and not origin.on_device:
            read.args[0].on_device, read.args[0].conditions = False, origin.conditions
        if owner:
            owner.fields[key] = read.args[0]
        return read

    def tie(self, variable: Variable, place: Place | None) -> None:
        """Note that a variable and a place can only be widened together."""
        other = self.variable_at(place) if place else Variable("", variable.type, None)
        if variable.type.pointee.is_narrow:
            other.aliases.append(variable)
            self.trace.ties.append((variable, other))

    def variable_at(self, place: Place) -> Variable:
        return place.variable if place.variable and not place.fields else field_variable(place.type)

    def emit(self, effect: Effect, syntax: Syntax, value: Value | None = None, order: Order | None = None) -> Event:
        self.trace.events.append(Event(effect, syntax, value, self.conditions, self.loops, self.calls, order))
        return self.trace.events[-1]

    @contextmanager
    def scope(self) -> Iterator[None]:
        frame, names = self.frame, self.frame.names
        frame.names = names.new_child()
        try:
            yield
        finally:
            for variable in frame.names.maps[0].values():
                self.current.pop(variable, None)  # type: ignore[arg-type]
            frame.names = names

    def assign(self, variable: Variable, value: Value, syntax: Syntax | None, partial: bool = False) -> Value:
        if variable.type.kind is Kind.AUTO:
            variable.type, variable.deduced = value.type, True
        if (symbol := value.symbol) and variable.name not in ("", *symbol.names):
            symbol.names.append(variable.name)
        type_ = variable.type.target if partial and variable.type.array and variable.type.target else variable.type
        assigned = self.new(Op.ASSIGN, [value], type_, syntax, variable)
        variable.assignments.append(assigned)
        earlier = self.current.get(variable) if partial or self.branched or variable.shared else None
        self.current[variable] = self.new(Op.MERGE, [assigned, earlier], type_, None) if earlier else assigned
        return assigned

    def read(self, place: Place, syntax: Syntax) -> Value:
        variable = place.variable
        if variable is None:
            assert place.address is not None
            return place.address if place.type.array else self.load(place.address, place.type, syntax)
        if variable.type.array and not place.partial and not place.fields:
            held = [self.current[variable]] if variable in self.current else []
            address = self.new(Op.ADDRESS, held, variable.type, syntax, variable)
            address.holder = variable
            return address
        if variable not in self.current:
            unset = self.new(Op.LIST, (), place.type if place.partial else variable.type, None)
            self.current[variable] = unset
        value = self.new(Op.READ, [self.current[variable]], self.current[variable].type, syntax, variable)
        for name in place.fields:
            value = self.field(value, name, syntax)
        value.holder = variable
        return value

    def load(self, address: Value, type_: Type, syntax: Syntax, order: Order | None = None) -> Value:
        holder = re.findall(r"\w+", re.sub(r"\[.*|<.*?>|\+.*", "", syntax.compact))[-1:]
        order = order or (Order() if type_.volatile else None)
        value = self.new(Op.LOAD, [address], type_, syntax, Symbol(syntax.compact, holder, per_thread=bool(order)))
        self.emit(Effect.LOAD, syntax, address, order).result = value
        return value

    def write(self, place: Place, value: Value, syntax: Syntax) -> Value:
        if place.fields or place.variable is None:
            value = self.into_field(place.type, value, syntax)
        if place.variable is None:
            self.emit(Effect.STORE, syntax, place.address, Order() if place.type.volatile else None).result = value
            if place.address and self.on_device:
                self.disturb(reached_through(place.address), place.address, value)
            return value
        self.written.append(place)
        earlier = self._stored(place) if place.fields and place.fields[-1].endswith("[]") else None
        kept = self.new(Op.MERGE, [value, earlier], place.type, None) if earlier else value
        assigned = self.assign(place.variable, self.holding(place, kept, syntax), syntax, place.partial)
        return value if place.fields else assigned

    def disturb(self, variables: Iterable[Variable], *causes: Value) -> None:
        """Each gets a new value, so that a jump past this place is seen to bear on it."""
        for variable in variables:
            variable.is_disturbed = True
            variable.deciders += causes
            if held := self.current.get(variable):
                self.current[variable] = self.new(Op.READ, [held], held.type, None)

    def into_field(self, type_: Type, value: Value, syntax: Syntax) -> Value:
        """A narrow field cuts a value down, as a variable does."""
        if not (type_.is_narrow and type_.declared):
            return value
        variable = field_variable(type_)
        variable.assignments.append(self.new(Op.ASSIGN, [value], type_, syntax, variable))
        return variable.assignments[0]

    def holding(self, place: Place, value: Value, syntax: Syntax) -> Value:
        """The whole of a place's variable, once the place holds `value`."""
        for depth, name in reversed(list(enumerate(place.fields))):
            old = self.read(Place(place.variable, place.fields[:depth], partial=place.partial), syntax)
            value = self.struct(old.type, {name: value}, syntax, old)
        return value

    def held(self, place: Place) -> Value | None:
        """What a variable or a field of one holds, without a read of it."""
        value = self.current.get(place.variable) if place.variable else None
        for name in place.fields:
            value = value and field_of(value, name)
        return value

    def element(self, array: Place, index: int | None, syntax: Syntax) -> Value | None:
        """None unless code in sight has set it."""
        indices = [index] if index in range(_ELEMENTS) else range(_ELEMENTS)
        options = [held for own in (*indices, None) if (held := self._stored(array.element(own)))]
        if not options or self._stored(array.lent):
            return None
        place = array.element(index)
        if self._stored(array.element(None)):
            # One value stands for many elements, which must not pass for equal.
            options.append(self.number(0))
        held = self.new(Op.MERGE, options, place.type, None) if options[1:] else options[0]
        value = self.new(Op.READ, [held], place.type, syntax, place.fields[-1])
        value.holder = array.variable
        return value

    def _stored(self, element: Place) -> Value | None:
        """A launcher's callers are asked only by its kernel, since they may still be being read before that."""

        def is_unset(value: Value) -> bool:
            return isinstance(value.data, Symbol) and value.data.names[0] == element.fields[-1]

        def passed(value: Value) -> Sequence[Value]:
            return value.data.sources() if self.on_device and is_unset(value) else ()

        held = self.held(element)
        return held if held and not all(map(is_unset, ancestors([held], passed))) else None

    def struct(self, type_: Type, fields: dict[str, Value], syntax: Syntax, rest: Value | None = None) -> Value:
        for key, value in fields.items():
            name = key.partition("[")[0]
            if (symbol := value.symbol) and len(name) > 1 and name not in symbol.names:
                symbol.names.append(name)
        return self.new(Op.STRUCT, [*filter(None, [rest]), *fields.values()], type_, syntax, fields)

    def field(self, owner: Value, name: str, syntax: Syntax) -> Value:
        holder = owner.type.pointee
        type_ = holder if name.isdigit() else self.types.field(holder, name, syntax)
        held = field_of(owner, name, type_)
        if held is None and owner.origin.on_device:
            held = self.new(Op.SYMBOL, [owner], type_, syntax, Symbol(syntax.compact, [name]))
        if held is None:
            return self.symbol(f"{self.frame.function.name}:{syntax.compact}", name, type_, syntax)
        return self.new(Op.READ, [held], held.type if type_.kind is Kind.UNKNOWN else type_, syntax, name)

    def under(self, condition: Condition | None, action: Callable[[], object]) -> dict[Variable, Value]:
        """The variables as `action` leaves them. The state itself is put back."""
        before, conditions = self.current, self.conditions
        self.current = dict(before)
        try:
            if condition:
                self.assume(condition)
            action()
            return self.current
        finally:
            self.current, self.conditions = before, conditions

    def assume(self, condition: Condition) -> None:
        self.conditions += (condition,)
        for smaller, larger in orderings(condition.value, condition.holds):
            variable = smaller.data
            if (
                smaller.op is Op.READ
                and isinstance(variable, Variable)
                and self.current.get(variable) is smaller.args[0]
            ):
                self.current[variable] = self.new(Op.GUARD, [smaller.args[0], larger], smaller.type, None)

    def join(self, condition: Value | None, first: dict[Variable, Value], second: dict[Variable, Value]) -> None:
        self.current = {**second, **first}
        for variable, value in first.items():
            other = second.get(variable, value)
            if other is not value:
                one, two = _unguarded(value), _unguarded(other)
                merged = one if one is two else self.new(Op.MERGE, [value, other], value.type, None, condition)
                self.current[variable] = merged

    def rejoin(self, exits: Sequence[Exit], depth: int, is_tested: bool = False) -> None:
        """Where jumps from past the first `depth` conditions land. `is_tested` if every way here passed their tests."""
        for left, path in reversed(exits):
            own = path[depth:]
            changed = {v: left[v] for v, now in self.current.items() if left.get(v, now) is not now}
            for variable, value in changed.items():
                if _unguarded(value) is not _unguarded(self.current[variable]):
                    variable.deciders += (condition.value for condition in own)
            is_chosen = is_tested and len(own) == 1 and own[0].holds
            self.join(own[0].value if is_chosen else None, changed, self.current)


def _unguarded(value: Value) -> Value:
    while value.op is Op.GUARD:
        value = value.args[0]
    return value


def orderings(condition: Value, holds: bool) -> Iterator[tuple[Value, Value]]:
    """Each (a, b) for which the condition says that a is at most b."""
    origin = condition.origin
    if origin.op is Op.LOGIC and origin.data == "!":
        yield from orderings(origin.args[0], not holds)
    elif origin.op is Op.LOGIC and holds == (origin.data == "&&"):
        for part in origin.args:
            yield from orderings(part, holds)
    elif origin.op is Op.COMPARE and origin.data in ("<", "<=", ">", ">="):
        left, right = origin.args
        yield (left, right) if holds == (origin.data[0] == "<") else (right, left)
    elif origin.op is Op.COMPARE and holds == (origin.data == "==") and origin.args[1].number:
        yield origin.args[0], origin.args[1]


def field_of(owner: Value, name: str, type_: Type = UNKNOWN) -> Value | None:
    """None where nothing is known of it."""
    seen: set[Value] = set()

    def find(value: Value) -> Value | None:
        value = value.origin
        if value in seen:
            return None
        seen.add(value)
        if value.op is Op.STRUCT:
            return value.data.get(name) or (find(value.args[0]) if len(value.args) > len(value.data) else None)
        if value.op in (Op.MERGE, Op.CARRY, Op.ADDRESS):
            options = list(dict.fromkeys(filter(None, map(find, value.args))))
            if len(options) < 2:
                return next(iter(options), None)
            condition = value.data if value.op is Op.MERGE else None
            return Value(Op.MERGE, tuple(options), options[0].type, None, condition, value.on_device, value.conditions)
        return _symbol_field(value, name, type_) if isinstance(value.data, Symbol) else None

    return find(owner)


def _symbol_field(owner: Value, name: str, type_: Type) -> Value:
    symbol: Symbol = owner.data
    if name not in symbol.fields:

        def sources() -> list[Value]:
            return [held for source in symbol.sources() if (held := field_of(source, name, type_))]

        def callers() -> list[Call]:
            passed = zip(symbol.callers(), symbol.sources(), strict=True)
            return [call for call, source in passed if field_of(source, name, type_)]

        own = Symbol(f"{symbol.key}.{name}", [name], sources=sources, callers=callers, owner=symbol)
        if owner.op is Op.LOAD:
            op, args, own.per_thread = Op.LOAD, owner.args, symbol.per_thread
        else:
            op, args = Op.SYMBOL, (owner,) if owner.is_unread_on_device else ()
        symbol.fields[name] = Value(op, args, type_, None, own, owner.on_device, owner.conditions)
    return symbol.fields[name]
