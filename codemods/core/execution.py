"""What one lane of one program computes on concrete sizes: as the GPU does, and as it would if nothing wrapped.

Whatever the form only approximates is unknown here, so that a result is a fact about the launch.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from codemods.core import form
from codemods.core.form import Access, Arithmetic, Carried, Condition, Index, Load, Loop, Node, ancestors, plain
from codemods.core.integers import EXACT, SHIFTS, TESTS, Operator, applied

_SUMS = frozenset({Operator.ADD, Operator.SUBTRACT})
_MODULAR = _SUMS | SHIFTS | {Operator.MULTIPLY, Operator.AND, Operator.OR, Operator.XOR}
_FOLDING = frozenset({Operator.REMAINDER, Operator.AND, Operator.OR, Operator.SHIFT_RIGHT})
_MAX_TRIPS_BACK = 3

Place = Mapping[object, int]
"""How far along each `Index.axis` a lane is, from 0. Loops come last, from the outermost."""
Reader = Callable[[Load, str, int], int | None]
"""What a load finds at an offset of a tensor."""


class Wrap(NamedTuple):
    node: Node
    operands: tuple[int, ...]
    reached: int
    became: int
    folded: bool = False
    """It has since gone through `%` or a mask of bits, as a hash that is meant to wrap does."""


class Read(NamedTuple):
    load: Load
    tensor: str
    offset: int
    value: int


class Number(NamedTuple):
    """An integer, or a pointer as an offset into a tensor."""

    actual: int
    exact: int
    tensor: str | None = None
    wrap: Wrap | None = None
    """Why `actual` is not `exact`."""
    reads: tuple[Read, ...] = ()


TRUE, FALSE = Number(1, 1), Number(0, 0)


def axis_of(loop: Loop) -> object:
    """A loop with no counter is its own axis."""
    return loop.counter.axis if loop.counter else loop


def lane_inputs(node: Node) -> Sequence[Node]:
    """All that decides a node's value in its own lane."""
    if isinstance(node, Load) and node.access:
        return parts_of(node.access())
    return () if isinstance(node, form.AnyLane | form.Total) else node.operands


def parts_of(access: Access) -> list[Node]:
    counters = (loop.counter for loop in access.loops if loop.counter)
    return [access.address, *(test for test, _ in access.conditions), *counters]


class Execution:
    """With no place and no reader, it knows only what is the same in all lanes. None stands for unknown."""

    def __init__(self, place: Place, read: Reader | None = None, depth: int = 0) -> None:
        self.place, self._read, self._depth = place, read, depth
        self._known: dict[Node, Number | None] = {}

    def of(self, node: Node) -> Number | None:
        if node not in self._known:
            self._known[node] = self._compute(node)
        return self._known[node]

    def holds(self, conditions: Iterable[Condition]) -> Number | None:
        return _all_of([self._truth(test, holds) for test, holds in conditions])

    def performs(self, access: Access) -> Number | None:
        trips = [self._takes_trip(loop.counter) for loop in access.loops if loop.counter]
        return _all_of([*trips, self.holds(access.conditions)])

    def _truth(self, test: Node, holds: bool = True) -> Number | None:
        found = self.of(test)
        if found and found.tensor:
            return TRUE if holds else FALSE
        return found and _outcome(bool(found.actual) == holds, bool(found.exact) == holds, [found])

    def _count(self, index: Index) -> Number | None:
        start, stop, step = map(self.of, index.operands)
        if not (start and stop and step and step.actual and step.exact):
            return None
        actual = -((start.actual - stop.actual) // step.actual)
        exact = -((start.exact - stop.exact) // step.exact)
        return _derived(max(actual, 0), max(exact, 0), [start, stop, step])

    def _takes_trip(self, counter: Index) -> Number | None:
        count, trip = self._count(counter), self.place.get(counter.axis)
        if count is None or trip is None:
            return FALSE if count == FALSE else None
        return _outcome(trip < count.actual, trip < count.exact, [count])

    def _compute(self, node: Node) -> Number | None:
        match node:
            case form.Constant():
                return Number(node.value, node.value)
            case form.Pointer() if node.tensor:
                return Number(0, 0, node.tensor)
            case Arithmetic(operator=Operator.BOTH):
                return self.holds(map(Condition, node.operands))
            case Arithmetic(operator=Operator.EITHER):
                neither = self.holds(Condition(side, False) for side in node.operands)
                return neither and _outcome(not neither.actual, not neither.exact, [neither])
            case Arithmetic():
                left, right = self.of(node.left), self.of(node.right)
                return left and right and _arithmetic(node, left, right)
            case form.Not():
                return self._truth(node.operand, False)
            case form.Convert() | form.Argument() | form.Wrapped() | form.PowerOfTwo():
                operand = self.of(node.operand)
                return _unary(node, operand) if operand and not operand.tensor else None
            case Index():
                return self._index(node)
            case Load():
                return self._load(node)
            case form.Select():
                return self._select(node)
            case Carried():
                return self._carried(node)
        return None

    def _index(self, node: Index) -> Number | None:
        start, step, place = self.of(node.start), self.of(node.step), self.place.get(node.axis)
        if isinstance(node.axis, form.LaneAxis) and self._count(node) == TRUE:
            return start  # A tile of one lane is broadcast.
        if not (start and step and node.type) or place is None:
            return None
        found = _derived(start.actual + place * step.actual, start.exact + place * step.exact, [start, step])
        return found if node.type.fit(found.actual) == found.actual else None

    def _load(self, node: Load) -> Number | None:
        if not (self._read and node.access and node.type):
            return None
        access = node.access()
        address = self.of(access.address)
        if not (address and address.tensor) or address.wrap or self.holds(access.conditions) != TRUE:
            return None
        value = self._read(node, address.tensor, address.actual)
        if value is None:
            return None
        return Number(value, value, reads=(Read(node, address.tensor, address.actual, value),))

    def _select(self, node: form.Select) -> Number | None:
        if (test := self._truth(node.condition)) is None:
            return None
        taken, meant = (self.of(node.first if truth else node.second) for truth in (test.actual, test.exact))
        if not (taken and meant) or taken.tensor != meant.tensor:
            return None
        wrap = (test.wrap or taken.wrap) if taken.actual != meant.exact else None
        return taken._replace(exact=meant.exact, wrap=wrap)

    def _carried(self, node: Carried) -> Number | None:
        """Outside its loop, it is what the last trip leaves."""
        axis, first = axis_of(node.loop), self.of(node.first)
        trip = self.place.get(axis)
        if trip is None and node.loop.counter and (count := self._count(node.loop.counter)) and not count.wrap:
            trip = count.actual
        if trip == 0:
            return first
        # An unrolled loop may change a variable's type, and the form has only the first.
        if trip is None or self._depth >= _MAX_TRIPS_BACK or node.following.type != node.type:
            return None
        outer = dict(itertools.takewhile(lambda item: item[0] is not axis, self.place.items()))
        earlier = Execution(outer | {axis: trip - 1}, self._read, self._depth + 1)
        if (update := _steady_update(node)) is None:
            return earlier.of(node.following)
        step = earlier.of(update.right)
        total = step and step._replace(actual=step.actual * trip, exact=step.exact * trip)
        return first and total and _arithmetic(update, first, total)


def _is_of(node: Node, loop: Loop) -> bool:
    return node is loop.counter or (isinstance(node, Carried) and node.loop is loop)


def _steady_update(node: Carried) -> Arithmetic | None:
    """The sum by which every trip adds the same."""
    update = plain(node.following)
    if not isinstance(update, Arithmetic) or update.operator not in _SUMS or update.type != node.type:
        return None
    varies = any(_is_of(part, node.loop) for part in ancestors([update.right], lane_inputs))
    return update if plain(update.left) is node and not varies else None


def _derived(actual: int, exact: int, operands: Sequence[Number]) -> Number:
    reads = tuple(dict.fromkeys(read for operand in operands for read in operand.reads))
    return Number(actual, exact, None, _cause(operands) if actual != exact else None, reads)


def _outcome(actual: int, exact: int, operands: Sequence[Number]) -> Number:
    return Number(int(actual), int(exact), None, _cause(operands) if actual != exact else None)


def _cause(operands: Sequence[Number]) -> Wrap | None:
    return next((operand.wrap for operand in operands if operand.wrap), None)


def _all_of(truths: Sequence[Number | None]) -> Number | None:
    known = [truth for truth in truths if truth]
    actual, exact = all(truth.actual for truth in known), all(truth.exact for truth in known)
    is_settled = len(known) == len(truths) or not (actual or exact)
    return _outcome(actual, exact, known) if is_settled else None


def _unary(node: form.Unary, operand: Number) -> Number | None:
    actual, exact = operand.actual, operand.exact
    if isinstance(node, form.PowerOfTwo):
        actual, exact = (1 << max(own - 1, 0).bit_length() for own in (actual, exact))
    if node.type is None or (isinstance(node, form.Argument) and node.type.fit(actual) != actual):
        return None
    is_cut_on_purpose = isinstance(node, form.Wrapped) or node.type.unsigned
    return _fitted(node, actual, node.type.fit(exact) if is_cut_on_purpose else exact, [operand])


def _arithmetic(node: Arithmetic, left: Number, right: Number) -> Number | None:
    operator, sides = node.operator, [left, right]
    actual, exact = applied(operator, left.actual, right.actual), applied(operator, left.exact, right.exact)
    if actual is None or exact is None or not (node.type and node.left.type and node.right.type):
        return None
    common = max(node.left.type, node.right.type) if operator in TESTS else node.type
    changes_an_operand = any(common.fit(side.actual) != side.actual for side in sides)
    shifts_too_far = operator in SHIFTS and common != EXACT and right.actual >= common.bits
    if shifts_too_far or (changes_an_operand and operator not in _MODULAR):
        return None
    if operator in TESTS:
        return _outcome(actual, exact, sides) if left.tensor == right.tensor else None
    if left.tensor or right.tensor:
        moves_one = operator in _SUMS if not right.tensor else operator is Operator.ADD and not left.tensor
        return _derived(actual, exact, sides)._replace(tensor=left.tensor or right.tensor) if moves_one else None
    found = _fitted(node, actual, exact, sides)
    return found._replace(wrap=found.wrap._replace(folded=True)) if found.wrap and operator in _FOLDING else found


def _fitted(node: Node, actual: int, exact: int, operands: Sequence[Number]) -> Number:
    assert node.type is not None
    kept = node.type.fit(actual)
    borrows = node.type.unsigned and form.is_difference(node)
    is_no_fault = node.type.bits == 64 or node.source is None or borrows
    if is_no_fault and kept != actual:
        exact = kept
    found = _derived(kept, exact, operands)
    if kept == exact or found.wrap:
        return found
    return found._replace(wrap=Wrap(node, tuple(operand.exact for operand in operands), exact, kept))
