"""The range of each node, in terms of the launch's sizes. It is sound, or says why there is none."""

import copy
import itertools
from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

from codemods.core import form, loops
from codemods.core.facts import Identities, bits, conjuncts, orderings
from codemods.core.form import Arithmetic, Carried, Condition, Index, Loop, Node, Select, plain
from codemods.core.integers import BOOL, TESTS, Operator, applied
from codemods.core.sizes import Amount, amount_of, between, is_at_most, larger, quotient, smaller, terms_of

_MAX_TERMS = 24
"""A longer polynomial becomes one atom, so that a product of sums does not grow by a power."""
_MAX_SHIFT = 64


class Range(NamedTuple):
    low: Amount
    high: Amount

    @property
    def is_point(self) -> bool:
        return self.low is self.high or self.low == self.high


class Unbounded(NamedTuple):
    reason: str


Bounds = Range | Unbounded
TRUTHS = {True: Range(1, 1), False: Range(0, 0), None: Range(0, 1)}


def point(amount: Amount) -> Range:
    return Range(amount, amount)


class Ranges:
    """Ranges wherever some conditions hold. A subclass may know more of the leaves, or suppose more."""

    def __init__(self, guards: Iterable[Condition] = ()) -> None:
        self.identities = Identities()
        self.everywhere = self
        self._contexts: dict[frozenset[tuple[int, bool]], Ranges] = {}
        self._spelled: dict[tuple[Condition, ...], Ranges] = {}
        self._known: dict[Node, Bounds] = {}
        self._truths: dict[int, bool] = {}
        self.ceilings: dict[int, Amount] = {}
        self._floors: dict[int, Amount] = {}
        self._narrowed = 0
        """The `bits` of the values of which more is known here than everywhere."""
        self._truths |= {(self.identities.of(test)): holds for test, holds in conjuncts(guards)}

    def under(self, conditions: Iterable[Condition]) -> "Ranges":
        given = tuple(conditions)
        if given not in self._spelled:
            self._spelled[given] = self._context(list(conjuncts(given)))
        return self._spelled[given]

    def _context(self, simple: list[Condition]) -> "Ranges":
        key = frozenset((self.identities.of(test), holds) for test, holds in simple)
        if key and key not in self._contexts:
            context = self._contexts[key] = copy.copy(self)
            context._contexts, context._spelled, context._known = {}, {}, {}
            context._truths = self._truths | dict(key)
            context.ceilings, context._floors = dict(self.ceilings), dict(self._floors)
            for small, large, gap in orderings(simple):
                context._order(small, large, gap, self)
            capped = (own for own, high in context.ceilings.items() if high is not self.ceilings.get(own))
            context._narrowed |= bits([*dict(key), *capped, *context._floors])
        return self._contexts[key] if key else self

    def forget(self) -> None:
        """For when a ceiling has been added."""
        self._contexts.clear()
        self._spelled.clear()
        self._known.clear()

    def _order(self, small: Node, large: Node, gap: int, outside: "Ranges") -> None:
        if not small.is_uniform and isinstance(limit := outside.of(large), Range):
            self._cap(small, limit.high - gap, outside)
        if not large.is_uniform and isinstance(limit := outside.of(small), Range):
            identity = self.identities.of(large)
            self._floors[identity] = larger(limit.low + gap, self._floors.get(identity, limit.low + gap))

    def _cap(self, node: Node, ceiling: Amount, outside: "Ranges") -> None:
        """`block * 128 + lane < n` bounds the product too, and the block."""
        node = plain(node)
        identity = self.identities.of(node)
        if identity in self.ceilings and is_at_most(self.ceilings[identity], ceiling):
            return
        self.ceilings[identity] = self.tighter(node, self.ceilings.get(identity, ceiling), ceiling)
        if not isinstance(node, Arithmetic) or node.operator not in (Operator.ADD, Operator.MULTIPLY):
            return
        for own, other in ((node.left, node.right), (node.right, node.left)):
            known = outside.of(other) if not own.is_uniform else None
            if isinstance(known, Range) and node.operator is Operator.ADD:
                self._cap(own, ceiling - known.low, outside)
            elif isinstance(known, Range) and is_at_most(1, known.low) and self.is_natural(ceiling):
                self._cap(own, quotient(ceiling, known.low), outside)

    def of(self, node: Node) -> Bounds:
        context = self if node.variation else self.everywhere
        found = context._known.get(node)
        if found is None:
            if context._narrowed and not context._narrowed & self.identities.behind(node):
                return self.everywhere.of(node)
            context._known[node] = Unbounded("it is computed from itself")
            try:
                found = context.settled(node, context._refined(node, context._compute(node)))
            finally:
                del context._known[node]  # After an error, a second try must meet it again.
            context._known[node] = found
        return found

    def truth(self, test: Node) -> bool | None:
        """None where it may go either way."""
        if (stated := self.stated_truth(test)) is not None:
            return stated
        found = self.of(test)
        if isinstance(found, Unbounded) or isinstance(test, form.Pointer):
            return None
        if self.is_certain(1, found.low) or self.is_certain(found.high, -1):
            return True
        return False if found == (0, 0) else None

    def stated_truth(self, test: Node) -> bool | None:
        return self._truths.get(self.identities.of(test)) if self._truths else None

    def allows(self, conditions: Iterable[Condition]) -> bool:
        return all(self.truth(test) in (holds, None) for test, holds in conditions)

    def trips(self, loop: Loop) -> Amount | None:
        """At most."""
        if counter := loop.counter:
            start, stop, step = map(self.of, counter.operands)
            if isinstance(start, Range) and isinstance(stop, Range) and isinstance(step, Range):
                if is_at_most(step.high, -1):
                    return _steps(start.high - stop.low, -step.high)
                return _steps(stop.high - start.low, larger(step.low, 1)) if self.is_natural(step.low) else None
            return None
        return next((count for carried in loop.carried if (count := self._trips_by(carried)) is not None), None)

    # What a subclass may change

    def leaf(self, node: form.Input | form.Load | form.Unknown) -> Bounds:
        if isinstance(node, form.Input):
            return point(amount_of(node.size))
        return Unbounded(node.reason if isinstance(node, form.Unknown) else "it is read from memory")

    def is_natural(self, low: Amount) -> bool:
        return is_at_most(0, low)

    def is_certain(self, small: Amount, large: Amount) -> bool:
        """Whether a test is decided by `small <= large`."""
        return is_at_most(small, large)

    def tighter(self, node: Node, own: Amount, stated: Amount) -> Amount:
        """One upper bound on `node` from two. Either alone would be sound."""
        return smaller(own, stated)

    def repeated(self, node: Node, amount: Amount, times: Amount) -> Amount:
        """The total of `node`, which is at most `amount`, over many lanes or trips."""
        return amount * times

    def power_of_two(self, found: Range) -> Range:
        if isinstance(found.low, int) and isinstance(found.high, int):
            return Range(*(1 << max(end - 1, 0).bit_length() for end in (found.low, found.high)))
        return Range(found.low, larger(2 * found.high, 1))

    def settled(self, node: Node, found: Bounds) -> Bounds:
        if isinstance(found, Unbounded) or (
            isinstance(found.low, int) and isinstance(found.high, int) and found.is_point
        ):
            return found
        # What is one number for the whole launch has to cancel against itself, as a tile's size does.
        if node.is_uniform and not found.is_point and node.type != BOOL:
            return point(between(self.identities.of(node), *found))
        if len(terms_of(found.high)) > _MAX_TERMS or len(terms_of(found.low)) > _MAX_TERMS:
            return Range(*(end if len(terms_of(end)) <= _MAX_TERMS else between(None, end, end) for end in found))
        return found

    # Each kind of node

    def _refined(self, node: Node, found: Bounds) -> Bounds:
        if node.is_uniform or not (self.ceilings or self._floors):
            return found
        identity = self.identities.of(node)
        ceiling, floor = self.ceilings.get(identity), self._floors.get(identity)
        if isinstance(found, Unbounded):
            if floor is None and isinstance(node, form.Load) and node.type and not node.is_guessed:
                floor = node.type.least
            return found if ceiling is None or floor is None else Range(floor, ceiling)
        low = found.low if floor is None or not is_at_most(found.low, floor) else floor
        return Range(low, found.high if ceiling is None else self.tighter(node, found.high, ceiling))

    def _compute(self, node: Node) -> Bounds:
        match node:
            case Arithmetic():
                return TRUTHS[self._test(node)] if node.operator in TESTS else self._arithmetic(node)
            case form.Convert() | form.Argument():
                return self.of(node.operand)
            case form.Constant():
                return point(node.value)
            case form.Input() | form.Load() | form.Unknown():
                return self.leaf(node)
            case Index():
                return self._index(node)
            case Select():
                return self._select(node)
            case Carried():
                # A condition on this trip says nothing of the earlier ones.
                return self._carried(node) if self is self.everywhere else self.everywhere.of(node)
            case form.AnyLane():
                return self.everywhere.of(node.operand)
            case form.Total():
                return self._total(node)
            case form.Not():
                truth = self.truth(node.operand)
                return TRUTHS[None if truth is None else not truth]
            case form.PowerOfTwo():
                operand = self.of(node.operand)
                return self.power_of_two(operand) if isinstance(operand, Range) else operand
            case form.Wrapped():
                return self._wrapped(node)
        return point(0)

    def _test(self, node: Arithmetic) -> bool | None:
        if node.operator in (Operator.BOTH, Operator.EITHER):
            deciding, truths = node.operator is Operator.EITHER, (self.truth(node.left), self.truth(node.right))
            return deciding if deciding in truths else None if None in truths else not deciding
        left, right = self.of(node.left), self.of(node.right)
        if isinstance(left, Unbounded) or isinstance(right, Unbounded):
            return None
        if node.operator is Operator.EQUAL:
            is_apart = self.is_certain(left.high + 1, right.low) or self.is_certain(right.high + 1, left.low)
            return False if is_apart else (left.is_point and left == right) or None
        gap = int(node.operator is Operator.LESS)
        if self.is_certain(left.high + gap, right.low):
            return True
        return False if self.is_certain(right.high + 1 - gap, left.low) else None

    def _arithmetic(self, node: Arithmetic) -> Bounds:
        if node.type is None:
            return Unbounded("it is no integer")
        left, right, operator = self.of(node.left), self.of(node.right), node.operator
        if isinstance(left, Range) and isinstance(right, Range) and left.is_point and right.is_point:
            a, b = left.low, right.low
            if isinstance(a, int) and isinstance(b, int):
                folded = applied(operator, a, b)
                return Unbounded("it is undefined") if folded is None else point(folded)
        if operator is Operator.AND:
            return self._masked(node, left, right)
        if isinstance(right, Unbounded):
            return right
        if operator in (Operator.REMAINDER, Operator.MODULO):
            return self._remainder(node, left, right)
        if isinstance(left, Unbounded):
            return left
        match operator:
            case Operator.ADD:
                return _sum(left, right)
            case Operator.SUBTRACT:
                return self.difference(node.left, node.right) or _sum(left, _negated(right))
            case Operator.MULTIPLY:
                return self._product(left, right)
            case Operator.DIVIDE | Operator.FLOOR_DIVIDE:
                return self._quotient(left, right, rounds_down=operator is Operator.FLOOR_DIVIDE)
            case Operator.MINIMUM:
                high = smaller(left.high, right.high) if node.is_uniform else self.tighter(node, left.high, right.high)
                return Range(smaller(left.low, right.low), high)
            case Operator.MAXIMUM:
                return Range(larger(left.low, right.low), larger(left.high, right.high))
            case Operator.SHIFT_LEFT | Operator.SHIFT_RIGHT:
                if not (isinstance(right.low, int) and isinstance(right.high, int) and 0 <= right.high < _MAX_SHIFT):
                    is_smaller = operator is Operator.SHIFT_RIGHT and self.is_natural(left.low)
                    return Range(0, left.high) if is_smaller else Unbounded("it is shifted by an unknown count")
                scale = Range(1 << max(min(right.low, right.high), 0), 1 << right.high)
                return (
                    self._product(left, scale) if operator is Operator.SHIFT_LEFT else self._quotient(left, scale, True)
                )
        if self.is_natural(left.low) and self.is_natural(right.low):
            return Range(0, left.high + right.high)
        return Unbounded("it combines the bits of a value that may be negative")

    def _product(self, left: Range, right: Range) -> Range:
        if left.is_point and right.is_point:
            return point(left.low * right.low)
        if self.is_natural(left.low) and self.is_natural(right.low):
            return Range(left.low * right.low, left.high * right.high)
        for own, scale in ((left, right), (right, left)):
            if scale.is_point and self.is_natural(scale.low):
                return Range(own.low * scale.low, own.high * scale.low)
        corners = [a * b for a, b in itertools.product(left, right)]
        return Range(reduce(smaller, corners), reduce(larger, corners))

    def _quotient(self, dividend: Range, divisor: Range, rounds_down: bool) -> Range:
        if not self.is_natural(divisor.low) or divisor.high == 0:
            size = larger(dividend.high, -dividend.low)
            return Range(-size, size)
        # Nothing is computed where the divisor is 0.
        least, most = (end if divisor.is_point else larger(end, 1) for end in divisor)
        if self.is_natural(dividend.low):
            high = quotient(dividend.high, least)
            return point(high) if dividend.is_point and divisor.is_point else Range(quotient(dividend.low, most), high)
        if rounds_down and divisor.is_point:
            return Range(quotient(dividend.low, least), quotient(dividend.high, least))
        return Range(quotient(smaller(dividend.low, 0), least), quotient(larger(dividend.high, 0), least))

    def _remainder(self, node: Arithmetic, dividend: Bounds, divisor: Range) -> Range:
        is_positive = self.is_natural(divisor.low)
        last = (divisor.high if is_positive else larger(divisor.high, -divisor.low)) - 1
        if not (isinstance(dividend, Range) and self.is_natural(dividend.low)):
            return Range(0 if is_positive and node.operator is Operator.MODULO else -last, last)
        if not is_positive and node.operator is Operator.MODULO:
            return Range(-last, last)
        low, high, size = dividend.low, dividend.high, divisor.low
        is_fixed = divisor.is_point and is_positive and size != 0
        if isinstance(low, int) and isinstance(high, int) and isinstance(size, int) and is_fixed:
            return Range(low % size, high % size) if low // size == high // size else Range(0, min(high, size - 1))
        return Range(0, self.tighter(node, high, last))

    def _masked(self, node: Arithmetic, left: Bounds, right: Bounds) -> Bounds:
        natural = [side for side in (left, right) if isinstance(side, Range) and self.is_natural(side.low)]
        if not natural:
            return Unbounded("it combines the bits of values that may be negative")
        return Range(0, self.tighter(node, natural[0].high, natural[-1].high))

    def difference(self, left: Node, right: Node) -> Range | None:
        """Where both sides move together: `min(first + n, end) - first`, or `i - i // n * n`."""
        left, right, same = plain(left), plain(right), self.identities.of
        if left.is_uniform:
            return None
        if isinstance(right, Arithmetic) and right.operator is Operator.MULTIPLY:
            for factor, size in itertools.permutations(map(plain, right.operands)):
                is_quotient = isinstance(factor, Arithmetic) and factor.operator is Operator.DIVIDE
                if is_quotient and tuple(map(same, factor.operands)) == (same(left), same(size)):
                    found = self.of(Arithmetic(left.type, Operator.REMAINDER, left, size))
                    return found if isinstance(found, Range) else None
        if isinstance(left, Arithmetic) and left.operator is Operator.ADD:
            for own, rest in itertools.permutations(left.operands):
                if same(own) == same(right) and isinstance(found := self.of(rest), Range):
                    return found
        if isinstance(left, Arithmetic) and left.operator is Operator.MINIMUM:
            whole, taken = self.of(left), self.of(right)
            for arm in left.operands:
                if (part := self.difference(arm, right)) and isinstance(whole, Range) and isinstance(taken, Range):
                    return Range(whole.low - taken.high, self.tighter(left, whole.high - taken.low, part.high))
        return None

    def _index(self, node: Index) -> Bounds:
        ends = [self.of(operand) for operand in node.operands]
        if unbounded := next((end for end in ends[:2] if isinstance(end, Unbounded)), None):
            return unbounded
        start, stop, step = ends
        assert isinstance(start, Range) and isinstance(stop, Range)
        if isinstance(step, Range) and is_at_most(step.high, -1):
            return Range(stop.low + 1, start.high)
        if isinstance(step, Unbounded) or not self.is_natural(step.low):
            return Range(smaller(start.low, stop.low), larger(start.high, stop.high))
        last = stop.high - 1
        if isinstance(last, int) and isinstance(start.low, int) and isinstance(step.low, int):
            aligned = start.is_point and step.is_point and step.low
            last = max(last - (last - start.low) % step.low if aligned else last, start.low)
        return Range(start.low, last)

    def _select(self, node: Select) -> Bounds:
        truth = self.truth(node.condition)
        if truth is not None:
            return self.of(node.first if truth else node.second)
        arms = [
            self._arm(node.first, Condition(node.condition)),
            self._arm(node.second, Condition(node.condition, False)),
        ]
        return self.joined(arms)

    def joined(self, arms: list[Bounds]) -> Bounds:
        known = [arm for arm in arms if isinstance(arm, Range)]
        if len(known) < len(arms):
            return next(arm for arm in arms if isinstance(arm, Unbounded))
        return Range(reduce(smaller, (arm.low for arm in known)), reduce(larger, (arm.high for arm in known)))

    def _arm(self, arm: Node, condition: Condition) -> Bounds:
        """As in `n if n < 64 else 64`."""
        found, identity = self.of(arm), self.identities.of(arm)
        for small, large, gap in orderings([condition]) if isinstance(found, Range) else ():
            if self.identities.of(small) == identity and isinstance(limit := self.of(large), Range):
                assert isinstance(found, Range)
                found = Range(found.low, smaller(found.high, limit.high - gap))
        return found

    def _total(self, node: form.Total) -> Bounds:
        term, count = self.everywhere.of(node.term), self.of(node.count)
        if isinstance(term, Unbounded) or isinstance(count, Unbounded):
            return term if isinstance(term, Unbounded) else count
        return self._accumulated(node.term, term, count.high)

    def _accumulated(self, node: Node, each: Range, times: Amount) -> Range:
        if self.is_natural(each.low):
            return Range(0, self.repeated(node, each.high, times))
        return Range(smaller(each.low, 0) * times, self.repeated(node, larger(each.high, 0), times))

    def _wrapped(self, node: form.Wrapped) -> Bounds:
        assert node.type is not None
        found, whole = self.of(node.operand), Range(node.type.least, node.type.limit - 1)
        if isinstance(found, Range) and self.is_natural(found.low):
            fits = is_at_most(found.high, whole.high)
            if node.type.unsigned or fits:
                return Range(found.low if fits else 0, self.tighter(node, found.high, whole.high))
        return whole

    # Loops

    def _carried(self, node: Carried) -> Bounds:
        changes = loops.changes(node)
        if changes is None:
            return Unbounded("a loop changes it in a way that is not followed")
        start = self.joined([self.of(value) for value in (node.first, *changes.resets)])
        if changes.shrinks:
            start = self.joined([start, point(0)])
        trip = self._one_trip(changes)
        if isinstance(start, Unbounded) or isinstance(trip, Unbounded) or trip == (0, 0):
            return start if isinstance(start, Unbounded) or trip == (0, 0) else trip
        if self.is_natural(trip.low) and (last := self._last_allowed(node)) is not None:
            return Range(start.low, larger(start.high + (trip.high if changes.resets else 0), last + trip.high))
        if (count := self.trips(node.loop)) is None:
            return Unbounded("its loop has no known end")
        return _sum(start, self._accumulated(changes.steps[0].amount, trip, count))

    def _one_trip(self, changes: loops.Changes) -> Bounds:
        """What the steps of one trip add."""
        total = point(0)
        for step in changes.steps:
            each = self.of(step.amount)
            if isinstance(each, Unbounded):
                return each
            each = each if step.sign > 0 else _negated(each)
            for count in [*map(self.trips, step.loops), *([] if step.is_certain else [1])]:
                if count is None:
                    return Unbounded("an inner loop has no known end")
                each = self._accumulated(step.amount, each, count)
            total = _sum(total, each)
        return total

    def _last_allowed(self, node: Carried) -> Amount | None:
        """The largest value with which the loop's condition starts a trip."""
        if (found := loops.stop_of(node)) is None:
            return None
        stop, ahead = self.of(found[0]), self.of(found[2] or form.ZERO)
        return stop.high - found[1] - ahead.low if isinstance(stop, Range) and isinstance(ahead, Range) else None

    def _trips_by(self, counter: Carried) -> Amount | None:
        changes, last = loops.changes(counter), self._last_allowed(counter)
        if changes is None or changes.resets or changes.shrinks or last is None:
            return None
        first, trip = self.of(counter.first), self._one_trip(changes)
        if isinstance(first, Unbounded) or isinstance(trip, Unbounded) or not is_at_most(1, trip.low):
            return None
        return _steps(last + 1 - first.low, trip.low)


def _sum(left: Range, right: Range) -> Range:
    high = left.high + right.high
    return point(high) if left.low is left.high and right.low is right.high else Range(left.low + right.low, high)


def _negated(found: Range) -> Range:
    return point(-found.low) if found.low is found.high else Range(-found.high, -found.low)


def _steps(distance: Amount, step: Amount) -> Amount:
    return larger(quotient(distance + step - 1, step), 0)
