"""What reading a function gives: a graph of values, and the events that touch memory or other threads."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from codemods.core.ordering import Scope
from codemods.cuda.declarations import Declared, Function
from codemods.cuda.syntax import Syntax
from codemods.cuda.types import UNKNOWN, Kind, Type
from codemods.tags import Tag, auto


class Op(Tag):
    NUMBER = auto()
    SYMBOL = auto()
    """A value from outside: data is a `Symbol`. An argument is the struct, made on the device, whose field it is."""
    BUILTIN = auto()
    """data is ("blockIdx", 1) for `blockIdx.y`; the argument, if the launch is known, is that axis's size."""
    READ = auto()
    ASSIGN = auto()
    """Both have a `Variable` as data, but a READ of a field has its name. A parameter is assigned its argument."""
    MERGE = auto()
    """Any of its arguments. data, if known, is the condition for the first."""
    CARRY = auto()
    """A variable at the top of a loop: its first value, and then the one that a trip leaves. data is the `Loop`."""
    GUARD = auto()
    """The first argument, where it is known to be no larger than the second."""
    CAST = auto()
    """data is set where no cast is spelled: the `Accessor`, or the name of the function, that converts."""
    ADD = auto()
    SUB = auto()
    MUL = auto()
    DIV = auto()
    CDIV = auto()
    MOD = auto()
    SHL = auto()
    SHR = auto()
    AND = auto()
    BITS = auto()
    NEG = auto()
    MIN = auto()
    MAX = auto()
    POWER_OF_TWO = auto()
    COMPARE = auto()
    LOGIC = auto()
    """BITS, COMPARE and LOGIC have their operator as data."""
    OFFSET = auto()
    MEMBER = auto()
    ADDRESS = auto()
    """Of a variable, which is data."""
    LOAD = auto()
    """data is a `Symbol`."""
    STRUCT = auto()
    """data maps fields to values, which are also its last arguments. Other fields are those of the first."""
    LIST = auto()
    CALL = auto()
    """Of something that is not followed. data is a `Symbol`."""
    FUNCTION = auto()
    """data is a `Callee`."""
    TYPE = auto()


ARITHMETIC = frozenset({Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.MOD, Op.SHL, Op.SHR, Op.NEG})
PASSING = frozenset({Op.READ, Op.ASSIGN, Op.GUARD, Op.CAST})


@dataclass(eq=False, slots=True)
class Value:
    op: Op
    args: tuple["Value", ...] = ()
    type: Type = UNKNOWN
    syntax: Syntax | None = None
    data: Any = None
    on_device: bool = False
    conditions: tuple["Condition", ...] = ()
    """What holds where it is computed. A SYMBOL is shared, so it has those of its first use."""
    holder: "Variable | None" = None
    """For a READ or an ADDRESS, the variable that it is of, or of a part of."""

    @property
    def origin(self) -> "Value":
        """What it is, under the names and casts that it has passed through."""
        value = self
        while value.op in PASSING and value.args:
            value = value.args[0]
        return value

    @property
    def symbol(self) -> "Symbol | None":
        data = self.origin.data
        return data if isinstance(data, Symbol) else None

    @property
    def is_unread_on_device(self) -> bool:
        """Whether it is what device code that is not read gives, or a field of that."""
        return self.on_device and (self.op is Op.CALL or (self.op is Op.SYMBOL and bool(self.args)))

    @property
    def number(self) -> int | None:
        origin = self.origin
        return int(origin.data) if origin.op is Op.NUMBER and isinstance(origin.data, int) else None


@dataclass(eq=False)
class Symbol:
    key: str
    """The same in the original and the patched text."""
    names: list[str]
    """Its own name, and those of the variables that hold it."""
    constant: bool = False
    query: tuple[str, int | None] | None = None
    """("size", 0) for `x.size(0)`."""
    sources: Callable[[], Sequence[Value]] = tuple
    """What the callers of its function pass for it."""
    callers: Callable[[], Sequence["Call"]] = tuple
    """The call that passes each of `sources`, in the same order."""
    owner: "Symbol | None" = None
    """The tensor or struct that it was read from."""
    fields: dict[str, Value] = field(default_factory=dict)
    per_thread: bool = False
    """Threads that ask alike may get different answers, as from an atomic or from code that is not read."""


@dataclass(eq=False)
class Variable:
    name: str
    type: Type
    declared: Declared | None
    function: Function | None = None
    """Set for a parameter or, with no name, for the returned value."""
    deduced: bool = False
    """Its type follows its first value: `auto`, or a template's parameter."""
    shared: bool = False
    assignments: list[Value] = field(default_factory=list)
    aliases: list["Variable"] = field(default_factory=list)
    """References to it, and its twins in other arms of an `#if`: all must have the same type."""
    deciders: list[Value] = field(default_factory=list)
    """What bears on it besides `assignments`, anywhere in the function: stores through a pointer, the indices of its
    elements, the tests of jumps past its assignments, and the unread calls that may set it."""
    is_disturbed: bool = False
    """It may be set by a route that is not followed, so it need not hold what was last assigned."""

    @property
    def is_const(self) -> bool:
        if self.declared is None:
            return self.type.kind is not Kind.STRUCT  # A template's parameter, as against `this`.
        return self.declared.has("const", "constexpr") and not self.type.is_pointer


def field_variable(type_: Type) -> Variable:
    """The field that has this type, in every object of its struct."""
    return Variable(type_.declared.name if type_.declared else "", type_, type_.declared)


@dataclass(eq=False)
class Callee:
    name: str
    functions: Sequence[Function]
    template_arguments: Sequence[Value] = ()
    closure: Any = None
    """For a lambda, the frame and the scopes that it was written in."""


@dataclass(eq=False)
class Loop:
    syntax: Syntax
    condition: Value | None = None
    exits: list[Value] = field(default_factory=list)
    """The tests that lead to a `break` or a `continue`."""


@dataclass(frozen=True)
class Condition:
    value: Value
    holds: bool
    statement: Syntax
    encloses: bool = True
    """False for an assertion or an early exit, which holds for whatever comes after it."""


class Effect(Tag):
    LOAD = auto()
    STORE = auto()
    ATOMIC = auto()
    FENCE = auto()
    BARRIER = auto()
    WARP = auto()
    """An exchange or a barrier within a warp."""
    RETURN = auto()
    BREAK = auto()
    UNKNOWN_CALL = auto()


@dataclass(frozen=True)
class Order:
    """Of an access that other blocks can watch, or of a fence."""

    acquires: bool = False
    releases: bool = False
    scope: Scope = Scope.DEVICE
    spelling: Syntax | None = None
    """The `memory_order_relaxed`, or the assembly, that says so."""
    blocks: bool = False
    """Whether the access itself waits for a change, as `atomic_ref::wait` does."""


@dataclass(eq=False)
class Event:
    effect: Effect
    syntax: Syntax
    value: Value | None
    """The address, the call, or what is returned."""
    conditions: tuple[Condition, ...]
    loops: tuple[Loop, ...]
    calls: tuple[Syntax, ...]
    """The calls that lead to it, outermost first."""
    order: Order | None = None
    result: Value | None = None


@dataclass(eq=False)
class Call:
    callee: Value
    arguments: Sequence[Value]
    syntax: Syntax
    caller: Function
    conditions: tuple[Condition, ...]
    followed: Sequence[Function] = ()
    configuration: Sequence[Value] = ()
    """What stands between `<<<` and `>>>`."""
    calls: tuple[Syntax, ...] = ()

    @property
    def is_read(self) -> bool:
        origin = self.callee.origin
        return bool(self.followed) or (origin.op is Op.FUNCTION and origin.data.closure is not None)


@dataclass(eq=False)
class Trace:
    """One function, with the helpers that it calls read in place."""

    function: Function
    values: list[Value] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    parameters: list[Variable] = field(default_factory=list)
    template_parameters: dict[str, Value] = field(default_factory=dict)
    functions: dict[Function, None] = field(default_factory=dict)
    ties: list[tuple[Variable, Variable]] = field(default_factory=list)
    """Pairs that must have one type: a reference or a pointer and what it refers to, or two that are swapped."""
    unfollowed: list[str] = field(default_factory=list)
    """The calls that were not read though they may hide a fault, each with the reason."""
    skips_cases: bool = False
    """Not every mix of its dispatch macros' cases was read."""


def ancestors(
    values: Iterable[Value], parents: Callable[[Value], Iterable[Value]] = lambda v: v.args
) -> Iterator[Value]:
    """`values` and all that they are computed from, each once."""
    pending, seen = list(values)[::-1], set[Value]()
    while pending:
        value = pending.pop()
        if value not in seen:
            seen.add(value)
            yield value
            pending += parents(value)


def _bases(value: Value) -> Sequence[Value]:
    if value.op in (Op.MERGE, Op.CARRY):
        return value.args
    return value.args[:1] if value.op in PASSING or value.op in (Op.OFFSET, Op.MEMBER, Op.ADD) else ()


def roots(address: Value) -> list[Value]:
    """The pointers that an address is an offset from."""
    return [value for value in ancestors([address], _bases) if not _bases(value) and value.op is not Op.NUMBER]


def reached_through(address: Value) -> list[Variable]:
    """The variables that it may point into."""
    parts = ancestors([address], _bases)
    return [part.holder for part in parts if part.holder and (part.op is Op.ADDRESS or part.type.array)]


def is_global(address: Value) -> bool:
    """False for shared memory and registers."""

    def handed(value: Value) -> list[Value]:
        """A function that is not read, such as an alignment helper, is taken to return its first argument's memory."""
        return [root for part in value.args[:1] for root in roots(part)] if value.op is Op.CALL else []

    origins = ancestors(roots(address), handed)
    return any(root.op in (Op.SYMBOL, Op.LOAD) or (root.op is Op.CALL and not root.on_device) for root in origins)
