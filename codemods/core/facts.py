"""What masks, branches and asserts say. A fact binds just the value that it is about."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from codemods.core.form import (
    AnyLane,
    Argument,
    Arithmetic,
    Carried,
    Condition,
    Constant,
    Convert,
    Index,
    Input,
    Node,
    Not,
    number,
    plain,
)
from codemods.core.integers import Operator

_COMMUTATIVE = frozenset({Operator.ADD, Operator.MULTIPLY, Operator.MINIMUM, Operator.MAXIMUM, Operator.EQUAL})
_BITS = 1024


class Ordering(NamedTuple):
    """`small + gap <= large`."""

    small: Node
    large: Node
    gap: int


class Identities:
    """One number for all the nodes that spell the same value."""

    def __init__(self) -> None:
        self._known: dict[Node, int] = {}
        self._numbers: dict[object, int] = {}
        self._behind: dict[Node, int] = {}

    def of(self, node: Node) -> int:
        found = self._known.get(node)
        if found is None:
            if isinstance(node, Convert | Argument):
                found = self.of(node.operand)
            else:
                found = self._numbers.setdefault(self._structure(node), len(self._numbers))
            self._known[node] = found
        return found

    def behind(self, node: Node) -> int:
        """The `bits` of the values whose facts could narrow `node`. No fact holds in another lane or trip."""
        found = self._behind.get(node)
        if found is None:
            found = 1 << self.of(node) % _BITS
            for operand in () if isinstance(node, Carried | AnyLane) else node.operands:
                found |= self.behind(operand)
            self._behind[node] = found
        return found

    def _structure(self, node: Node) -> object:
        if isinstance(node, Arithmetic):
            left, right = self.of(node.left), self.of(node.right)
            is_swapped = node.operator in _COMMUTATIVE and right < left
            return (node.operator, right, left) if is_swapped else (node.operator, left, right)
        if isinstance(node, Constant):
            return node.value
        if isinstance(node, Input):
            return node.size
        if isinstance(node, Index):
            return node.axis, self.of(node.start), self.of(node.step)
        return node


def bits(identities: Iterable[int]) -> int:
    """A set of bounded size. Identities may share a bit, so it only shows that two sets are apart."""
    return sum({1 << identity % _BITS for identity in identities})


def conjuncts(conditions: Iterable[Condition]) -> Iterator[Condition]:
    """The simplest conditions that all follow."""
    pending, seen = list(conditions)[::-1], set[Condition]()
    while pending:
        test, holds = pending.pop()
        test = plain(test)
        if (condition := Condition(test, holds)) in seen:
            continue
        seen.add(condition)
        if isinstance(test, Not):
            pending.append(Condition(test.operand, not holds))
        elif isinstance(test, Arithmetic) and test.operator is (Operator.BOTH if holds else Operator.EITHER):
            pending += Condition(test.right, holds), Condition(test.left, holds)
        else:
            yield condition


def orderings(conditions: Iterable[Condition]) -> Iterator[Ordering]:
    for test, holds in conjuncts(conditions):
        if not isinstance(test, Arithmetic):
            continue
        if test.operator in (Operator.LESS, Operator.AT_MOST):
            is_strict = (test.operator is Operator.LESS) == holds
            small, large = (test.left, test.right) if holds else (test.right, test.left)
            yield Ordering(small, large, int(is_strict))
        elif test.operator is Operator.EQUAL and holds:
            yield from (Ordering(test.left, test.right, 0), Ordering(test.right, test.left, 0))


def stated_limits(guards: Iterable[Condition]) -> Iterator[tuple[Node, int]]:
    """The numbers that guards hold sizes under. `n in (1, 2, 4)` holds it under the largest."""
    for test, holds in conjuncts(guards):
        opposites = conjuncts([Condition(test, not holds)])
        cases = [dict(_limits_in(Condition(part, not is_true))) for part, is_true in opposites]
        yield from ((node, max(case[node] for case in cases)) for node in cases[0] if all(node in c for c in cases))


def _limits_in(condition: Condition) -> Iterator[tuple[Node, int]]:
    for small, large, gap in orderings([condition]):
        if small.is_uniform and (limit := number(large)) is not None and limit > gap:
            yield plain(small), limit - gap
