"""Loops and remainders."""

from collections.abc import Iterator

from codemods.cuda.state import orderings
from codemods.cuda.values import PASSING, Op, Value, ancestors


def remainder_of(left: Value, right: Value) -> Value | None:
    """The n of `i - i / n * n`."""
    for factor in ancestors([right.origin], lambda v: [part.origin for part in v.args] if v.op is Op.MUL else ()):
        if factor.op is Op.DIV and _is_same(factor.args[0], left):
            return factor.args[1]
    return None


def _is_same(first: Value, second: Value) -> bool:
    a, b = first.origin, second.origin
    return a is b or (a.op is b.op and a.op in (Op.SUB, Op.MUL) and all(map(_is_same, a.args, b.args)))


def loop_limit(carry: Value) -> Value | None:
    """What a loop's own condition keeps a variable below."""
    for smaller, larger in orderings(carry.data.condition, True) if carry.data.condition else ():
        origin = smaller.origin
        if origin is carry or (origin.op is Op.ADD and carry in (part.origin for part in origin.args)):
            return larger
    return None


def loop_steps(carry: Value) -> Iterator[Value]:
    """What a trip adds to a variable."""

    def earlier(value: Value) -> tuple[Value, ...]:
        if value.op in (Op.MERGE, Op.CARRY):
            return () if value is carry else value.args
        return value.args[:1] if value.op in PASSING or value.op in (Op.ADD, Op.OFFSET) else ()

    chain = list(ancestors(carry.args[1:], earlier))
    return (value.args[1] for value in chain if value.op in (Op.ADD, Op.OFFSET) and carry in chain)
