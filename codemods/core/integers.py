"""Integer types, and the operations on them in exact arithmetic."""

import operator
from collections.abc import Callable
from typing import NamedTuple

from codemods.tags import Tag, auto

INT32_LIMIT = 2**31
GRID_YZ_LIMIT = 65_535
HIP_THREADS_LIMIT = 2**32
"""On HIP, an axis's blocks times its threads stay below this."""
BLOCK_THREADS = 1024
"""The most that a block has."""
GRID_LIMITS = (INT32_LIMIT - 1, GRID_YZ_LIMIT, GRID_YZ_LIMIT)


class Integer(NamedTuple):
    """An integer type. Of two operands, the result takes the greater."""

    bits: int
    unsigned: bool = False

    @property
    def least(self) -> int:
        return 0 if self.unsigned else -self.limit

    @property
    def limit(self) -> int:
        """The first value that does not fit."""
        return 1 << (self.bits - (not self.unsigned))

    def fit(self, number: int) -> int:
        """What is left of a number that wraps."""
        return (number - self.least) % (1 << self.bits) + self.least if self.bits else number


EXACT = Integer(0)
"""Python's own integers, and so Triton's constexprs."""
BOOL, INT32, UINT32, INT64 = Integer(1, True), Integer(32), Integer(32, True), Integer(64)
INTEGERS = {
    f"{'u' * unsigned}int{bits}": Integer(bits, unsigned) for bits in (8, 16, 32, 64) for unsigned in (False, True)
}
INTEGERS |= {"int1": BOOL, "bool": BOOL}


class Operator(Tag):
    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()  # towards zero, as on a GPU
    REMAINDER = auto()
    FLOOR_DIVIDE = auto()  # as in Python
    MODULO = auto()
    MINIMUM = auto()
    MAXIMUM = auto()
    SHIFT_LEFT = auto()
    SHIFT_RIGHT = auto()
    AND = auto()
    OR = auto()
    XOR = auto()
    LESS = auto()
    AT_MOST = auto()
    EQUAL = auto()
    BOTH = auto()
    EITHER = auto()


def _divide(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_APPLIED: dict[Operator, Callable[[int, int], int]] = {
    Operator.ADD: operator.add,
    Operator.SUBTRACT: operator.sub,
    Operator.MULTIPLY: operator.mul,
    Operator.DIVIDE: _divide,
    Operator.REMAINDER: lambda a, b: a - _divide(a, b) * b,
    Operator.FLOOR_DIVIDE: operator.floordiv,
    Operator.MODULO: operator.mod,
    Operator.MINIMUM: min,
    Operator.MAXIMUM: max,
    Operator.SHIFT_LEFT: operator.lshift,
    Operator.SHIFT_RIGHT: operator.rshift,
    Operator.AND: operator.and_,
    Operator.OR: operator.or_,
    Operator.XOR: operator.xor,
    Operator.LESS: operator.lt,
    Operator.AT_MOST: operator.le,
    Operator.EQUAL: operator.eq,
    Operator.BOTH: lambda a, b: bool(a and b),
    Operator.EITHER: lambda a, b: bool(a or b),
}
DIVISIONS = frozenset({Operator.DIVIDE, Operator.REMAINDER, Operator.FLOOR_DIVIDE, Operator.MODULO})
SHIFTS = frozenset({Operator.SHIFT_LEFT, Operator.SHIFT_RIGHT})
TESTS = frozenset({Operator.LESS, Operator.AT_MOST, Operator.EQUAL, Operator.BOTH, Operator.EITHER})


def applied(operation: Operator, left: int, right: int) -> int | None:
    """None where the result is undefined."""
    if (operation in DIVISIONS and not right) or (operation in SHIFTS and not 0 <= right < 64):
        return None
    return int(_APPLIED[operation](left, right))


def is_hash_factor(number: int | None) -> bool:
    """A product with a large odd literal is a hash, which is meant to wrap."""
    return number is not None and abs(number) > 2**20 and number % 2 == 1
