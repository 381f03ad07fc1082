"""What has to hold for a launch to be right: each narrow value fits its type, and each grid axis its limit."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

from codemods.core import form
from codemods.core.facts import orderings
from codemods.core.form import Access, Arithmetic, Condition, Node, Program, Select, ancestors, number
from codemods.core.integers import BLOCK_THREADS, GRID_YZ_LIMIT, HIP_THREADS_LIMIT, INT32_LIMIT, TESTS, Operator
from codemods.core.ranges import Bounds, Range, Ranges, Unbounded
from codemods.core.sizes import is_at_most

GROWING = frozenset({Operator.ADD, Operator.SUBTRACT, Operator.MULTIPLY, Operator.SHIFT_LEFT})
_UNDIMINISHED = frozenset({Operator.ADD, Operator.MULTIPLY, Operator.SHIFT_LEFT})


@dataclass(eq=False)
class Obligation:
    """`node` stays below `limit`."""

    node: Node
    limit: int

    def bounds(self, ranges: Ranges) -> Bounds:
        return ranges.of(self.node)

    def holds(self, ranges: Ranges) -> bool | Unbounded:
        """False where it is not shown to. With every size a number, the bound is then a number too."""
        found = self.bounds(ranges)
        if isinstance(found, Unbounded):
            return found
        return is_at_most(found.high, self.limit - 1) and is_at_most(-self.limit, found.low)


@dataclass(eq=False)
class AxisFits(Obligation):
    axis: int
    held: Sequence[tuple[Node, int]] = ()
    """Parts of it, each with the most that it can be."""


@dataclass(eq=False)
class ValueFits(Obligation):
    """Its limit is 2^31 though it is unsigned, if it goes on into an `int`."""

    accesses: list[Access] = field(default_factory=list)
    """Those whose address is computed from it."""
    tested_by: list[Access] = field(default_factory=list)
    """Those whose mask, branch or grid is."""
    branches: Callable[[], Sequence[Condition]] = tuple
    """Those around the value itself."""
    step_bytes: int | None = None
    """How far the first address moves when it grows by 1."""

    @cached_property
    def _widths(self) -> list[Node]:
        return list(ancestors([self.node], width_inputs))

    @property
    def arguments(self) -> list[Node]:
        """It is 64 bits wide, and so holds, once one of these reaches 2^31."""
        return [node.operand for node in self._widths if isinstance(node, form.Argument)]

    @property
    def guessed_loads(self) -> list[form.Load]:
        """It holds if one of these is 64 bits wide."""
        return [node for node in self._widths if isinstance(node, form.Load) and node.is_guessed]

    @property
    def narrow_if(self) -> list[Condition]:
        """Otherwise it is not computed at all, or is computed from a wide arm."""
        selects = (node for node in self._widths if isinstance(node, Select) and node.condition.is_uniform)
        mixed = (select for select in selects if _is_wide(select.first) != _is_wide(select.second))
        return [*self.branches(), *(Condition(select.condition, _is_wide(select.second)) for select in mixed)]

    def contexts(self, ranges: Ranges) -> Iterator[Ranges]:
        """Wherever its value matters. A mask does not bound the values that it is itself computed from."""
        narrow_if = self.narrow_if
        for access in self.tested_by:
            settled = [condition for condition in access.conditions if condition.test.is_uniform]
            if ranges.allows([*narrow_if, *settled]):
                yield ranges.under([*narrow_if, *settled])
        for access in self.accesses:
            if ranges.allows([*narrow_if, *access.conditions]):
                yield ranges.under([*narrow_if, *access.conditions])

    def bounds(self, ranges: Ranges) -> Bounds:
        arguments = [ranges.of(argument) for argument in self.arguments]
        if any(isinstance(found, Range) and is_at_most(INT32_LIMIT, found.low) for found in arguments):
            return Range(0, 0)
        return ranges.joined(
            [Range(0, 0), *(context.of(self.node) for context in dict.fromkeys(self.contexts(ranges)))]
        )


def _is_wide(node: Node) -> bool:
    return node.type is not None and node.type.bits > 32


def width_inputs(node: Node) -> Sequence[Node]:
    """The narrow operands that a node takes its type from."""
    if isinstance(node, form.Convert | form.Argument | form.Wrapped) or node.type is None or not node.type.bits:
        return ()
    if isinstance(node, form.Index) and isinstance(node.axis, form.GridAxis | form.ThreadAxis | form.LaneAxis):
        return ()
    return [operand for operand in exact_inputs(node) if not _is_wide(operand)]


def exact_inputs(node: Node) -> Sequence[Node]:
    """The operands that must not have wrapped for a node to be right."""
    match node:
        case Arithmetic(operator=Operator.AND):
            # The low bits of a sum or a product are right though it wrapped.
            return () if any((number(side) or 0) > 0 for side in node.operands) else node.operands
        case Arithmetic():
            return () if node.operator in TESTS or node.type is None else node.operands
        case Select():
            return node.first, node.second
        case form.Index():
            return () if isinstance(node.axis, form.GridAxis | form.ThreadAxis | form.LaneAxis) else node.operands
        case form.Total():
            return (node.term,)
        case form.Wrapped() | form.Not():
            return ()
    return node.operands


def rising_inputs(node: Node) -> Sequence[Node]:
    """The operands that a node is at least as large as."""
    diminishes = isinstance(node, Arithmetic) and node.operator not in _UNDIMINISHED
    return () if diminishes or isinstance(node, form.Index) else exact_inputs(node)


def can_wrap(node: Node) -> bool:
    """Whether it is computed in 32 bits, from operands that may fit where it does not."""
    if node.type is None or node.type.bits != 32 or node.source is None:
        return False
    if isinstance(node, Arithmetic):
        return node.operator in GROWING
    return isinstance(node, form.Convert | form.Carried | form.Total)


def value_obligations(program: Program) -> list[ValueFits]:
    """For all that an address, a mask or a branch around an access is computed from."""
    found: dict[Node, ValueFits] = {}
    narrow = _NarrowParts()

    def obliged(node: Node, limit: int, step_bytes: int | None = None) -> ValueFits:
        if node not in found:
            found[node] = ValueFits(node, limit, [], [], partial(program.conditions_at, node.source), step_bytes)
        found[node].limit = min(found[node].limit, limit)
        return found[node]

    for access in program.accesses:
        unit = 1 if access.in_bytes else access.element_bytes
        for node, limit, scale in narrow.behind(access.address):
            obliged(node, limit, unit and unit * scale).accesses.append(access)
        sides = dict.fromkeys(side for ordering in orderings(access.conditions) for side in ordering[:2])
        for node, limit, _ in (part for side in sides for part in narrow.behind(side)):
            obliged(node, limit).tested_by.append(access)
    for node, limit, _ in (part for extent in program.grid for part in narrow.behind(extent)):
        obliged(node, limit).tested_by += program.accesses[:1]
    return list(found.values())


class _NarrowParts:
    def __init__(self) -> None:
        self._known: dict[Node, list[tuple[Node, int, int]]] = {}
        self._leading: dict[Node, Sequence[Node]] = {}

    def behind(self, root: Node) -> list[tuple[Node, int, int]]:
        """Each node that can wrap, with its limit, and with the wide constants that it is later multiplied by."""
        if root not in self._known:
            self._known[root] = list(self._walk(root))
        return self._known[root]

    def _walk(self, root: Node) -> Iterator[tuple[Node, int, int]]:
        pending, seen = [(root, 2**32, 1)], set[Node]()
        while pending:
            node, limit, scale = pending.pop()
            if node in seen or node.type is None or not (node.type.bits or node.variation == form.VARYING):
                continue
            seen.add(node)
            if can_wrap(node):
                limit = min(limit, node.type.limit)
                yield node, limit, scale
            if isinstance(node, Arithmetic):
                limit = limit if node.operator in _UNDIMINISHED else 2**32
                if node.operator is Operator.MULTIPLY and node.source is None:
                    scale *= number(node.right) or 1
            for operand in self._inputs(node):
                pending.append((operand, limit, scale))

    def _inputs(self, node: Node) -> Sequence[Node]:
        """From the last, and without the leaves, which cannot wrap."""
        if node not in self._leading:
            self._leading[node] = [operand for operand in reversed(exact_inputs(node)) if operand.operands]
        return self._leading[node]


def axis_obligations(grid: Sequence[Node]) -> list[AxisFits]:
    """For y and z, unless they are constants that fit."""
    unsure = (axis for axis in (1, 2) if (number(grid[axis]) or GRID_YZ_LIMIT + 1) > GRID_YZ_LIMIT)
    return [AxisFits(grid[axis], GRID_YZ_LIMIT + 1, axis) for axis in unsure]


def threads_obligation(blocks: Node, threads: Node) -> AxisFits:
    """For x on HIP. On y and z, 65,535 full blocks fit."""
    parts = ancestors([blocks], exact_inputs)
    narrow = [(node, node.type.limit - 1) for node in parts if node.type and node.type.bits == 32]
    total = form.arithmetic(Operator.MULTIPLY, blocks, threads)
    return AxisFits(total, HIP_THREADS_LIMIT, 0, [*narrow, (threads, BLOCK_THREADS)])
