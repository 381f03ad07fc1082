"""Integers as a GPU computes them, each beside the value that it would have if nothing wrapped."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from codemods.triton.values import ARITHMETIC, Op, Value
from codemods.triton.widths import is_hash_step

_FOLDING = (Op.MOD, Op.AND, Op.OR, Op.SHR)


class Kind(NamedTuple):
    """An integer type. Of two operands, the result takes the greater."""

    bits: int
    unsigned: bool = False

    def fit(self, number: int) -> int:
        shift = 0 if self.unsigned else (1 << self.bits) // 2
        return (number + shift) % (1 << self.bits) - shift if self.bits else number


CONSTEXPR, BOOL, INT32, INT64 = Kind(0), Kind(1, True), Kind(32), Kind(64)
KINDS = {f"{'u' * u}int{bits}": Kind(bits, bool(u)) for bits in (8, 16, 32, 64) for u in (0, 1)}
KINDS |= {"int1": BOOL, "bool": BOOL}


class Wrap(NamedTuple):
    value: Value
    reached: int
    became: int
    folded: bool = False
    """It has since gone through `%` or a mask of bits, as a hash that is meant to wrap does."""


class Read(NamedTuple):
    load: Value
    tensor: str
    offset: int
    value: int


@dataclass(frozen=True, slots=True)
class Number:
    """An integer, or a pointer as an offset into a tensor."""

    actual: int
    exact: int
    kind: Kind = CONSTEXPR
    tensor: str | None = None
    wrap: Wrap | None = None
    """Why `actual` is not `exact`."""
    reads: tuple[Read, ...] = ()
    block: bool = False


@dataclass(frozen=True)
class Constant:
    """None, a float, a string or a dtype."""

    data: Any


Result = Number | Constant | None
TRUE, FALSE = Number(1, 1, BOOL), Number(0, 0, BOOL)


def plain(number: int, kind: Kind) -> Number:
    return Number(number, number, kind)


def constant(data: Any) -> Number | Constant:
    return plain(int(data), BOOL if isinstance(data, bool) else CONSTEXPR) if isinstance(data, int) else Constant(data)


def passed(data: Any) -> Number | Constant:
    if isinstance(data, int) and not isinstance(data, bool):
        return plain(data, next((kind for kind in (INT32, INT64) if kind.fit(data) == data), KINDS["uint64"]))
    return constant(data)


def derived(actual: int, exact: int, kind: Kind, operands: list[Number]) -> Number:
    wrap = next((operand.wrap for operand in operands if operand.wrap), None) if actual != exact else None
    reads = tuple(dict.fromkeys(read for operand in operands for read in operand.reads)) if kind != BOOL else ()
    return Number(int(actual), int(exact), kind, None, wrap, reads)


def negated(truth: Number | None) -> Number | None:
    return truth and replace(truth, actual=1 - truth.actual, exact=1 - truth.exact)


def all_of(truths: list[Number | None]) -> Number | None:
    known = [truth for truth in truths if truth]
    actual, exact = all(truth.actual for truth in known), all(truth.exact for truth in known)
    return derived(actual, exact, BOOL, known) if len(known) == len(truths) or not (actual or exact) else None


def fitted(value: Value, actual: int, exact: int, kind: Kind, operands: list[Number]) -> Number:
    kept = kind.fit(actual)
    if kept != actual and (kind.bits == 64 or is_hash_step(value) or (kind.unsigned and value.op is Op.SUB)):
        exact = kept
    found = derived(kept, exact, kind, operands)
    if found.wrap and value.op in _FOLDING:
        return replace(found, wrap=found.wrap._replace(folded=True))
    return replace(found, wrap=Wrap(value, exact, kept)) if kept != exact and not found.wrap else found


def arithmetic(value: Value, left: Number, right: Number) -> Number | None:
    op, kind = value.op, max(left.kind, right.kind)
    if left.tensor or right.tensor:
        # A block pointer that has moved may be outside its tensor, where it is masked.
        if op not in (Op.ADD, Op.SUB) or (right.tensor and (left.tensor or op is Op.SUB)):
            return None
        if left.block and right.actual:
            return None
        actual, exact = (ARITHMETIC[op](*pair) for pair in _pairs(left, right))
        moved = derived(actual, exact, INT64, [left, right])
        return replace(moved, tensor=left.tensor or right.tensor, block=left.block)
    if value.syntax is None and (op is Op.MOD or (op is Op.MIN and not 0 <= left.actual <= right.actual)):
        return None  # The graph's stand-ins for `swizzle2d` and for a block pointer's boundary check.
    if kind == BOOL:
        if CONSTEXPR not in (left.kind, right.kind):
            return None
        kind = INT32
    if op in (Op.DIV, Op.CDIV, Op.MOD) and not (right.actual and right.exact):
        return None
    if op in (Op.SHL, Op.SHR) and not all(0 <= count < (kind.bits or 64) for count in (right.actual, right.exact)):
        return None
    actual, exact = (_apply(op, a, b, bool(kind.bits)) for a, b in _pairs(left, right))
    return fitted(value, actual, exact, kind, [left, right])


def _pairs(left: Number, right: Number) -> list[tuple[int, int]]:
    return [(left.actual, right.actual), (left.exact, right.exact)]


def _apply(op: Op, a: int, b: int, on_device: bool) -> int:
    """On the device, division rounds towards zero."""
    if on_device and op in (Op.DIV, Op.CDIV, Op.MOD):
        a += b - 1 if op is Op.CDIV else 0
        quotient = abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
        return a - quotient * b if op is Op.MOD else quotient
    return int(ARITHMETIC[op](*((a,) if op is Op.POW2 else (a, b))))
