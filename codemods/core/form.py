"""The typed form that kernels and their host code are lowered to, in either language.

A node means what it would compute if nothing wrapped. Its type says what it is computed in.
"""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from codemods.core.integers import BOOL, EXACT, INT64, TESTS, Integer, Operator, applied
from codemods.core.sizes import Size

FIXED, CHOSEN, VARYING = range(3)
"""A node follows from sizes alone, or from sizes and flags, or differs between programs, lanes or trips."""


class Node:
    """`source` is the reader's own value. `type` is None for what is not known to be an integer."""

    __slots__ = ("is_uniform", "names", "operands", "source", "type", "variation")

    def __init__(self, type_: Integer | None, *operands: "Node", variation: int = FIXED) -> None:
        self.type, self.operands = type_, operands
        self.source: object = None
        self.names: tuple[str, ...] = ()
        for operand in operands:
            if operand.variation > variation:
                variation = operand.variation
        self.variation: int = variation
        self.is_uniform = variation < VARYING


class Constant(Node):
    __slots__ = ("value",)

    def __init__(self, value: int, type_: Integer = EXACT) -> None:
        super().__init__(type_)
        self.value = value


class Input(Node):
    """A size, or a flag, that reaches the launch from outside."""

    __slots__ = ("size",)

    def __init__(self, size: Size, type_: Integer | None = EXACT) -> None:
        super().__init__(type_)
        self.size = size


class Pointer(Node):
    """The start of a tensor. An address is its distance from there, so this is 0."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: str | None = None) -> None:
        super().__init__(INT64)
        self.tensor = tensor


class Index(Node):
    """Any of `range(start, stop, step)`: a program, a thread, a lane or a loop's counter."""

    __slots__ = ("axis", "start", "step", "stop")

    def __init__(self, type_: Integer | None, axis: object, start: Node, stop: Node, step: Node) -> None:
        """Two indices with one `axis` are at the same place in their ranges."""
        super().__init__(type_, start, stop, step, variation=VARYING)
        self.axis, self.start, self.stop, self.step = axis, start, stop, step


@dataclass(frozen=True)
class GridAxis:
    number: int


@dataclass(frozen=True)
class ThreadAxis:
    number: int


@dataclass(frozen=True)
class LaneAxis:
    """An axis of a tile, counted from the last. Lanes that a reshape or a reduction hides have a scope of their own."""

    number: int
    scope: object = None


class Load(Node):
    __slots__ = ("access", "is_guessed", "tensors")

    def __init__(
        self, type_: Integer | None, tensors: Sequence[str], access: Callable[[], "Access"] | None, is_guessed: bool
    ) -> None:
        """`is_guessed` says that the tensor's dtype is not known, and that it was taken to be narrow."""
        super().__init__(type_, variation=VARYING)
        self.tensors, self.access, self.is_guessed = tensors, access, is_guessed


class Unknown(Node):
    __slots__ = ("reason",)

    def __init__(self, type_: Integer | None, reason: str, variation: int = VARYING) -> None:
        super().__init__(type_, variation=variation)
        self.reason = reason


class Arithmetic(Node):
    __slots__ = ("left", "operator", "right")

    def __init__(self, type_: Integer | None, operator: Operator, left: Node, right: Node) -> None:
        super().__init__(type_, left, right)
        self.operator, self.left, self.right = operator, left, right


class Unary(Node):
    __slots__ = ("operand",)

    def __init__(self, type_: Integer | None, operand: Node) -> None:
        super().__init__(type_, operand)
        self.operand = operand


class Not(Unary):
    __slots__ = ()


class PowerOfTwo(Unary):
    """The first that is at least its operand."""

    __slots__ = ()


class Convert(Unary):
    """A cast or an assignment that is meant to keep the value."""

    __slots__ = ()


class Argument(Unary):
    """An exact integer as Triton hands it to a kernel: in 32 bits if it fits, and else in 64."""

    __slots__ = ()


class Wrapped(Unary):
    """Cut to its type on purpose, as a hash or a byte is."""

    __slots__ = ()


class AnyLane(Unary):
    """What its operand is in some lane, as after a reshape, a shuffle or a maximum."""

    __slots__ = ()


class Total(Node):
    """The sum of `term` over at most `count` lanes."""

    __slots__ = ("count", "term")

    def __init__(self, type_: Integer | None, term: Node, count: Node) -> None:
        super().__init__(type_, term, count, variation=VARYING)
        self.term, self.count = term, count


class Select(Node):
    __slots__ = ("condition", "first", "second")

    def __init__(self, type_: Integer | None, condition: Node, first: Node, second: Node) -> None:
        super().__init__(type_, condition, first, second, variation=CHOSEN)
        self.condition, self.first, self.second = condition, first, second


@dataclass(eq=False)
class Loop:
    """It runs once for each value of its counter, or else while its condition holds."""

    counter: Index | None = None
    condition: Node | None = None
    carried: list["Carried"] = field(default_factory=list)


class Carried(Node):
    """A variable at the top of a loop, or after it."""

    __slots__ = ("first", "following", "loop")

    def __init__(self, type_: Integer | None, first: Node, loop: Loop) -> None:
        super().__init__(type_, first, variation=VARYING)
        self.first, self.loop = first, loop
        self.following: Node = self
        loop.carried.append(self)

    def close(self, following: Node) -> None:
        """Give it what a trip leaves, which may be computed from it."""
        self.following, self.operands = following, (self.first, following)


class Condition(NamedTuple):
    test: Node
    holds: bool = True


@dataclass(eq=False)
class Access:
    """A load, a store or an atomic, with the branches and the mask under which it takes place."""

    address: Node
    conditions: Sequence[Condition]
    tensors: Sequence[str]
    element_bytes: int | None
    in_bytes: bool = False
    """Whether the address counts bytes, or elements."""
    escapes: bool = False
    """The address goes to code that is not read, which may reach further."""
    source: object = None
    loops: Sequence[Loop] = ()
    """Those around it, from the outermost. Only execution needs them."""
    steady_in: Sequence[Loop] = ()
    """The loops in which a lane that takes part in any trip takes part in the first. Only a gate needs them."""


@dataclass(eq=False)
class Program:
    """A kernel as one launch starts it."""

    accesses: Sequence[Access]
    grid: Sequence[Node]
    guards: Sequence[Condition] = ()
    """What the host code and the kernel's asserts have checked."""
    indices: Sequence[Index] = ()
    conditions_at: Callable[[object], Sequence[Condition]] = lambda source: ()
    """The branches around a node's source."""
    gated: Container[object] = ()
    """The sources that are computed only when the project's own flag says that 32 bits are enough."""
    names: frozenset[str] = frozenset()
    """Of all parameters and host variables."""
    aliases: Callable[[str], Sequence[str]] = lambda tensor: (tensor,)
    """What the host calls a tensor."""
    dense_strides: Mapping[Size, Node] = field(default_factory=dict)
    """What each stride is if its tensor is dense."""
    is_unused: bool = False
    """Its launcher is private, and nothing calls that."""


ZERO, ONE = Constant(0), Constant(1)


def arithmetic(operator: Operator, left: Node, right: Node, type_: Integer | None = EXACT) -> Node:
    """Exact operations on constants are folded."""
    is_test = operator in TESTS
    if is_test or type_ == EXACT:
        a, b = number(left), number(right)
        if a is not None and b is not None and (folded := applied(operator, a, b)) is not None:
            return Constant(folded, BOOL if is_test else EXACT)
    return Arithmetic(BOOL if is_test else type_, operator, left, right)


def negation(test: Node) -> Node:
    known = number(test)
    return Not(BOOL, test) if known is None else Constant(not known, BOOL)


def selection(type_: Integer | None, condition: Node, first: Node, second: Node) -> Node:
    """For a branch, whose other arm is not even compiled if its condition is a constant."""
    known = number(condition)
    return Select(type_, condition, first, second) if known is None else first if known else second


def ceiling_quotient(dividend: Node, divisor: Node, type_: Integer | None = EXACT) -> Node:
    """Its inner sum has no source, and so is no obligation."""
    padded = arithmetic(Operator.ADD, dividend, arithmetic(Operator.SUBTRACT, divisor, ONE))
    return arithmetic(Operator.FLOOR_DIVIDE if type_ == EXACT else Operator.DIVIDE, padded, divisor, type_)


def is_difference(node: Node) -> bool:
    return isinstance(node, Arithmetic) and node.operator is Operator.SUBTRACT


def plain(node: Node) -> Node:
    """The same value, behind any changes of type."""
    while isinstance(node, Convert | Argument):
        node = node.operand
    return node


def number(node: Node) -> int | None:
    inner = plain(node)
    return inner.value if isinstance(inner, Constant) else None


def _all_operands(node: Node) -> Iterable[Node]:
    return node.operands


def ancestors(nodes: Iterable[Node], inputs: Callable[[Node], Iterable[Node]] = _all_operands) -> Iterator[Node]:
    """`nodes` and all that they are computed from, each once."""
    pending, seen = list(nodes)[::-1], set[Node]()
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            yield node
            pending += inputs(node)
