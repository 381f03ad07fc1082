"""A bound on the size of a value whose sign is not known, as in `(i - offset) / n * n`."""

from functools import cache

from codemods.core import form
from codemods.core.form import Arithmetic, Constant, Convert, Index, Input, Node
from codemods.core.gate import Exit
from codemods.core.integers import Operator

_RISING = (Operator.ADD, Operator.MULTIPLY, Operator.MAXIMUM)
_FALLING = (Operator.SUBTRACT, Operator.MINIMUM, Operator.DIVIDE, Operator.REMAINDER)


def by_magnitude(exits: list[Exit]) -> list[Exit]:
    """Each with a node that is at least its absolute value, where one is known."""

    @cache
    def magnitude(node: Node) -> Node | None:
        """The node itself, if it is not negative. The gate tests the sign of each input."""
        match node:
            case Input() | Index(axis=form.GridAxis() | form.ThreadAxis()):
                return node
            case Constant():
                return node if node.value >= 0 else Constant(-node.value)
            case Convert() | Arithmetic():
                parts = [part for part in map(magnitude, node.operands) if part]
                return _combined(node, parts) if len(parts) == len(node.operands) else None
        return None

    return [own._replace(node=magnitude(own.node) or own.node) for own in exits]


def _combined(node: Node, parts: list[Node]) -> Node | None:
    operator = node.operator if isinstance(node, Arithmetic) else None
    if operator not in (None, *_RISING, *_FALLING):
        return None
    if operator is not Operator.SUBTRACT and tuple(parts) == node.operands:
        return node
    if node.type is None or node.type.unsigned:
        return None  # A negative number would wrap here.
    match operator:
        case None:
            return Convert(node.type, parts[0])
        case Operator.SUBTRACT:
            operator = Operator.ADD
        case Operator.MINIMUM:
            operator = Operator.MAXIMUM
        case Operator.DIVIDE | Operator.REMAINDER if operator is Operator.REMAINDER or parts[1] is not node.operands[1]:
            return Convert(node.type, parts[0])
    return Arithmetic(node.type, operator, *parts)
