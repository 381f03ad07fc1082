"""How a loop changes the variables that it carries."""

from dataclasses import dataclass, field
from typing import NamedTuple

from codemods.core.facts import orderings
from codemods.core.form import Arithmetic, Carried, Condition, Loop, Node, Select, ancestors, number, plain
from codemods.core.integers import Operator
from codemods.limits import LOOP_DEPTH, TooLarge


class Step(NamedTuple):
    amount: Node
    sign: int
    loops: tuple[Loop, ...]
    """The inner loops that repeat it."""
    is_certain: bool
    """Whether every trip takes it."""


@dataclass
class Changes:
    """All that one trip may do to a variable."""

    steps: list[Step] = field(default_factory=list)
    resets: list[Node] = field(default_factory=list)
    """Values that replace it."""
    shrinks: bool = False
    """It is divided by a positive constant."""


def changes(carried: Carried) -> Changes | None:
    """None if a trip does anything else, such as multiplying it."""
    dependents = _dependents(carried)
    found, seen = Changes(), set[Node]()

    def follow(node: Node, loops: tuple[Loop, ...], is_certain: bool) -> bool:
        node = plain(node)
        if node is carried or node in seen:
            return True
        if len(loops) >= LOOP_DEPTH:
            raise TooLarge
        seen.add(node)
        if node not in dependents:
            found.resets.append(node)
            return True
        match node:
            case Select():
                return follow(node.first, loops, False) and follow(node.second, loops, False)
            case Carried():
                return follow(node.first, loops, is_certain) and follow(node.following, (*loops, node.loop), False)
            case Arithmetic(operator=Operator.ADD | Operator.SUBTRACT):
                is_swapped = node.operator is Operator.ADD and plain(node.left) not in dependents
                own, amount = (node.right, node.left) if is_swapped else (node.left, node.right)
                found.steps.append(Step(amount, 1 if node.operator is Operator.ADD else -1, loops, is_certain))
                return plain(amount) not in dependents and follow(own, loops, is_certain)
            case Arithmetic(operator=Operator.DIVIDE | Operator.FLOOR_DIVIDE | Operator.SHIFT_RIGHT):
                found.shrinks = True
                return (number(node.right) or 0) > 0 and follow(node.left, loops, False)
        return False

    return found if follow(carried.following, (), True) else None


def _dependents(carried: Carried) -> set[Node]:
    """The nodes of a trip whose value, and not just whose choice of value, is computed from `carried`."""

    def inputs(node: Node) -> tuple[Node, ...]:
        if isinstance(node, Carried) and node.loop is carried.loop:
            return ()
        return (node.first, node.second) if isinstance(node, Select) else node.operands

    users: dict[Node, list[Node]] = {}
    for node in ancestors([carried.following], inputs):
        for operand in inputs(node):
            users.setdefault(operand, []).append(node)
    return set(ancestors([carried], lambda node: users.get(node, ())))


def stop_of(carried: Carried) -> tuple[Node, int, Node | None] | None:
    """From a condition `carried + ahead + gap <= stop`: the stop, the gap, and what is ahead."""
    condition = carried.loop.condition
    for small, large, gap in orderings([Condition(condition)] if condition else []):
        small = plain(small)
        if small is carried:
            return large, gap, None
        if isinstance(small, Arithmetic) and small.operator is Operator.ADD:
            for own, ahead in ((small.left, small.right), (small.right, small.left)):
                if plain(own) is carried:
                    return large, gap, ahead
    return None
