"""How a width passes from one value of a kernel to the next."""

import ast
from collections.abc import Callable
from functools import cache

from codemods.core.integers import is_hash_factor
from codemods.triton.values import Op, Value, ancestors

_PROMOTING = frozenset(
    {Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.CDIV, Op.MOD, Op.MIN, Op.MAX, Op.SHL, Op.SHR, Op.AND, Op.OR, Op.XOR, Op.NOT}
    | {Op.SAME, Op.SUM, Op.COUNTER, Op.CARRIED}
)


def width_inputs(value: Value) -> tuple[Value, ...]:
    """The operands that `value` takes its type from."""
    if value.op in _PROMOTING:
        return value.args
    return value.args[1:] if value.op in (Op.MERGE, Op.WHERE) else ()


def must_agree(value: Value) -> bool:
    """Whether the compiler refuses inputs of different widths here, as it does across a run-time `if` or loop."""
    if value.op is Op.MERGE:
        return not value.args[0].constexpr
    return value.op is Op.CARRIED and not value.data.constexpr


def cast_target(value: Value) -> set[str]:
    """The dtypes that a cast may give; "?" for one that a parameter or another tensor decides."""
    options = ancestors(value.args[1:], lambda v: v.args[1:] if v.op is Op.MERGE else v.args if v.op is Op.SAME else ())
    return {v.data if v.op is Op.DTYPE else "?" for v in options if v.op not in (Op.MERGE, Op.SAME)}


def follows(value: Value, is_wide: Callable[[Value], bool]) -> bool:
    """Whether `value` is wide on every path, given its operands."""
    if value.op is Op.MERGE and value.data != "gate":
        return all(map(is_wide, value.args[1:]))
    return is_wide(value.args[0]) if value.op is Op.CARRIED else any(map(is_wide, width_inputs(value)))


def is_declared(value: Value) -> bool:
    """Whether this is an argument as its parameter's annotation cuts it."""
    return value.op is Op.CAST and value.data == "declared"


def is_hash_step(value: Value) -> bool:
    """A large odd multiplier is a hash, which is meant to wrap."""
    return value.op is Op.MUL and any(is_hash_factor(arg.number) for arg in value.args)


def is_tensor(value: Value) -> bool:
    """Whether `.to()` is sure to exist: an argument equal to 1, a constexpr and a loop's counter may be plain ints."""

    @cache
    def check(part: Value) -> bool:
        if part.op in (Op.PID, Op.PROGRAMS, Op.ARANGE, Op.LOAD, Op.CAST, Op.WHERE, Op.SUM):
            return not is_declared(part)
        if part.op is Op.COUNTER or isinstance(part.syntax, ast.arg):
            return False
        inputs = part.args[:1] if part.op is Op.CARRIED else width_inputs(part)
        return (all if part.op in (Op.MERGE, Op.MIN, Op.MAX) else any)(map(check, inputs))

    return check(value)
