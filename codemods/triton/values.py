"""The graph that kernels and their launching code are both read into.

A value says how it is computed and nothing more. Widths, bounds and concrete ranges are separate readings of it.
"""

import ast
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from codemods.source import Located
from codemods.tags import Tag, auto
from codemods.triton.kernels import JitFunction

LARGEST_TILE = 2**20
"""Triton's own limit."""


class Op(Tag):
    CONST = auto()  # data: the Python value
    DTYPE = auto()  # data: its name, such as "int64"
    PARAM = auto()  # a kernel's parameter; data: its name
    SYMBOL = auto()  # something the host code does not compute itself; data: a Symbol
    STRIDE = auto()  # (tensor); data: the axis
    PID = auto()  # data: the axis
    PROGRAMS = auto()  # data: the axis
    ARANGE = auto()  # (start, end)
    LOAD = auto()  # data: the Access
    SAME = auto()  # (value): read from a name, bound to one, reshaped or hinted
    CAST = auto()  # (value, dtype)
    ADD = auto()
    SUB = auto()
    MUL = auto()
    DIV = auto()  # rounds down
    CDIV = auto()  # rounds up
    MOD = auto()
    MIN = auto()
    MAX = auto()
    SHL = auto()
    SHR = auto()
    AND = auto()
    OR = auto()
    XOR = auto()
    NOT = auto()
    POW2 = auto()  # the next power of two
    COMPARE = auto()  # (left, right); data: a function from `operator`
    IS_NONE = auto()
    WHERE = auto()  # (condition, a, b): promotes its arms
    MERGE = auto()  # (condition, a, b): an `if`, whose arms must agree in type unless the condition is constexpr
    COUNTER = auto()  # (start, stop, step): a loop's variable
    CARRIED = auto()  # (first, next): reassigned in a loop; data: the loop's counter or `while` condition
    SUM = auto()  # a sum or running sum over a tile
    BLOCK = auto()  # (pointer, strides): a block pointer or descriptor
    BLOCK_INDEX = auto()  # (index): must arrive as 32 bits, and is widened by Triton itself
    TUPLE = auto()
    DICT = auto()  # data: the keys
    SHAPE = auto()  # (tensor), of unknown rank
    STRIDES = auto()  # (tensor), of unknown rank
    FUNCTION = auto()  # data: a closure or a jit function
    OPAQUE = auto()  # anything else; data: what made it


Condition = tuple["Value", bool]


@dataclass(eq=False, slots=True, repr=False)
class Value:
    op: Op
    args: tuple["Value", ...] = ()
    data: Any = None
    syntax: ast.expr | ast.AugAssign | ast.arg | None = None
    """The source that yields exactly this value."""
    function: JitFunction | None = None
    guard: tuple[Condition, ...] = ()
    """What holds wherever this is computed. A loop counter in it stands for "the loop is entered"."""
    name: str = ""
    constexpr: bool = False
    vector: bool = False

    @property
    def origin(self) -> "Value":
        """The value behind any reads, bindings and reshapes."""
        value = self
        while value.op is Op.SAME:
            value = value.args[0]
        return value

    @property
    def number(self) -> int | None:
        origin = self.origin
        return int(origin.data) if origin.op is Op.CONST and isinstance(origin.data, int) else None


@dataclass(eq=False)
class Access:
    """A load, store or atomic."""

    kind: str
    address: Value
    mask: Value | None
    operands: tuple[Value, ...]
    """What it writes, or what a masked load gives instead."""
    guard: tuple[Condition, ...]
    result: Value | None = None

    @property
    def writes(self) -> bool:
        return self.kind not in ("load", "atomic_load", "atomic_poll")


@dataclass(eq=False, slots=True)
class Shape:
    """What is known of a tensor's dimensions. Tensors made by `empty_like` share one."""

    rank: int | None = None
    dims: dict[int, Value] = field(default_factory=dict)
    numel: Value | None = None
    strided_axes: set[int] = field(default_factory=set)
    """The axes whose stride is read."""
    unit_axis: int | None = None
    """An axis other than the last whose stride is asserted to be 1."""


@dataclass(eq=False, slots=True)
class Symbol:
    """A size, flag or tensor that reaches the host code from outside, or a tensor made there."""

    key: str
    """The same in the original and the patched text."""
    names: list[str] = field(default_factory=list)
    tensor: bool = False
    shape: Shape = field(default_factory=Shape)
    dtype: Value | None = None
    contiguous: bool = False
    axis_of: "tuple[Symbol, int | None] | None" = None
    """The tensor and axis that this is the size of; no axis for its `numel()`."""
    default: Value | None = None
    equals: Value | None = None
    optional: bool = False


BINARY: dict[type[ast.operator], Op] = {
    ast.Add: Op.ADD,
    ast.Sub: Op.SUB,
    ast.Mult: Op.MUL,
    ast.FloorDiv: Op.DIV,
    ast.Mod: Op.MOD,
    ast.LShift: Op.SHL,
    ast.RShift: Op.SHR,
    ast.BitAnd: Op.AND,
    ast.BitOr: Op.OR,
    ast.BitXor: Op.XOR,
}
COMPARISONS: dict[type[ast.cmpop], Callable[[Any, Any], Any]] = {
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Is: operator.eq,
    ast.IsNot: operator.ne,
}
ARITHMETIC: dict[Op, Callable[..., Any]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.DIV: operator.floordiv,
    Op.CDIV: lambda a, b: -(-a // b),
    Op.MOD: operator.mod,
    Op.MIN: min,
    Op.MAX: max,
    Op.SHL: lambda a, b: a << min(b, 64),
    Op.SHR: operator.rshift,
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.XOR: operator.xor,
    Op.POW2: lambda a: 1 << max(a - 1, 0).bit_length(),
}


def const(data: object) -> Value:
    return Value(Op.CONST, (), data, None, None, (), "", True)


def compute(op: Op, *args: Value) -> Value:
    """Apply an integer operation, folding it when every operand is a number."""
    numbers = [arg.number for arg in args]
    if None not in numbers:
        try:
            return const(ARITHMETIC[op](*numbers))
        except (ZeroDivisionError, ValueError):
            pass
    return Value(op, args)


def before_loads(value: Value) -> tuple[Value, ...]:
    """For `ancestors`: a loaded value counts, but not the address that it came from."""
    return () if value.op is Op.LOAD else value.args


def without_conditions(value: Value) -> tuple[Value, ...]:
    """For `ancestors`: both arms of an `if` count, but not its test."""
    return value.args[1:] if value.op is Op.MERGE else value.args


def ancestors(
    values: Iterable[Value], inputs: Callable[[Value], Iterable[Value]] = operator.attrgetter("args")
) -> list[Value]:
    """`values` and all that they are computed from."""
    found = dict.fromkeys(values)
    pending = list(found)
    while pending:
        for arg in inputs(pending.pop()):
            if arg not in found:
                found[arg] = None
                pending.append(arg)
    return list(found)


def is_uniform(value: Value) -> bool:
    """Whether a value is the same in every program, and so may be a dimension."""
    return not any(v.op in (Op.PID, Op.LOAD, Op.ARANGE, Op.COUNTER, Op.CARRIED) for v in ancestors([value]))


def comparisons(condition: Value, holds: bool = True) -> Iterator[tuple[Value, Value, bool]]:
    """Each `(small, large, strictly)` that follows from a condition being true, or false."""
    condition = condition.origin
    if condition.op is Op.NOT:
        yield from comparisons(condition.args[0], not holds)
    elif condition.op is (Op.AND if holds else Op.OR):
        for arg in condition.args:
            yield from comparisons(arg, holds)
    elif condition.op is Op.COMPARE:
        left, right = (arg.origin for arg in condition.args)
        if condition.data in (operator.lt, operator.le, operator.gt, operator.ge):
            ascending = (condition.data in (operator.lt, operator.le)) == holds
            strictly = (condition.data in (operator.lt, operator.gt)) == holds
            yield (left, right, strictly) if ascending else (right, left, strictly)
        elif (condition.data is operator.eq) == holds:
            yield from ((left, right, False), (right, left, False))


def written(value: Value) -> tuple[Located, JitFunction]:
    """Where a value stands. One with no syntax of its own is shown as its last operand."""
    while value.syntax is None:
        value = value.args[-1]
    assert value.function is not None
    return value.syntax, value.function
