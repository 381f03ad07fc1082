"""Arithmetic that means something other than it spells."""

from codemods.core.integers import is_hash_factor
from codemods.cuda.values import Op, Value, ancestors

_HASH_BITS = 24


def is_hash(value: Value) -> bool:
    """Arithmetic that is meant to wrap."""
    if not value.type.is_narrow:
        return False
    if value.op is Op.SHL:
        return (value.args[1].number or 0) >= _HASH_BITS and value.args[0].number is None
    return value.op is Op.MUL and any(is_hash_factor(part.number) for part in value.args)


def is_high_mask(value: Value) -> bool:
    origin = value.origin
    return (origin.op is Op.BITS and origin.data == "~") or 2**31 <= (value.number or 0) < 2**32


def reciprocal_divisor(value: Value) -> Value | None:
    """The d of `n - q * d`, where `__umulhi` of n and a reciprocal gives q. That is taken to be `n % d`."""
    product = value.args[1].origin if value.op is Op.SUB else None
    for quotient, divisor in (product.args, product.args[::-1]) if product and product.op is Op.MUL else ():
        highs = (part for part in ancestors([quotient]) if part.op is Op.CALL and "__umulhi" in part.data.names)
        if any(factor.origin is value.args[0].origin for high in highs for factor in high.args):
            return divisor
    return None
