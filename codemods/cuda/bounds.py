"""How large each value gets under the size model. This is an estimate: it decides what is reported, and no more."""

import math
import re
from collections.abc import Iterable, Iterator
from functools import reduce

from codemods import names
from codemods.cuda import roles
from codemods.cuda.analysis import View
from codemods.cuda.dependence import is_variable
from codemods.cuda.launches import Launch
from codemods.cuda.state import orderings
from codemods.cuda.types import Kind
from codemods.cuda.values import PASSING, Op, Symbol, Value, Variable, ancestors
from codemods.polynomial import Polynomial, Product
from codemods.sizes import INT32_LIMIT, Dimension, Magnitude, Role, SizeModel

_FITS = INT32_LIMIT // 2
"""What a count stands for when it arrives in 32 bits, and so is known to fit."""
_MAX_THREADS = 1024
_MAX_TERMS = 6
_HASH_BITS = 24
_TILE_COUNT = re.compile(r"(?:total|num|n)_?tiles(?:_total)?|tile_count")
_ONE: Magnitude = Polynomial.number(1)


class Bounds:
    def __init__(self, model: SizeModel, launch: Launch | None, values: Iterable[Value] = ()) -> None:
        self.model = model
        self._known: dict[Value, Magnitude] = {}
        self._largest: dict[Value, float] = {}
        self._products: dict[Product[Dimension], float] = {}
        self._dimensions: dict[object, Magnitude] = {}
        self._used_as: dict[object, Role] = {}
        self._stated = _stated_limits(launch) if launch else {}
        if launch:
            self._read_grid(launch)
        values = list(values)
        for value in values:
            self._read_use(value)
        # In this order no value is far from those that are known already.
        for value in values:
            if value.type.kind is Kind.INTEGER:
                self.of(value)

    @classmethod
    def within(cls, view: View, model: SizeModel) -> "Bounds":
        return cls(model, view.launch, view.trace.values)

    def _read_grid(self, launch: Launch) -> None:
        x, *others = launch.extents("grid")
        counted = ancestors([x], lambda v: v.args[:1] if v.op in (Op.DIV, Op.CDIV, Op.SUB, Op.GUARD) else v.args)
        symbols = [v for v in counted if v.op in (Op.SYMBOL, Op.CALL) and not v.data.constant]
        unnamed = [v for v in symbols if roles.described(v) is None or "groups" in "".join(v.data.names)]
        is_flat = all(other.number == 1 for other in others)
        if unnamed and not any(roles.described(v) in roles.DATA for v in symbols):
            divided = x.origin.op is not Op.SYMBOL and len(symbols) == 1 and is_flat
            if is_flat or roles.guessed(unnamed[0]) is not Role.HIDDEN:
                self._used_as[unnamed[0].data] = Role.ELEMENTS if divided and unnamed[0].type.bits == 64 else Role.ROWS

    def _read_use(self, value: Value) -> None:
        if value.op is Op.ASSIGN and value.origin.op is Op.BUILTIN and value.origin.data[0] == "blockIdx":
            axis = value.origin.data[1]
            self._used_as.setdefault(axis, roles.block_role(value.data.name, axis))
        elif value.op is Op.GUARD and (limit := value.args[1].origin).op is Op.SYMBOL and not limit.data.constant:
            builtins = [v for v in ancestors(value.args[:1], _own_arithmetic) if v.op is Op.BUILTIN and not v.args]
            if ("blockIdx", 0) in (v.data for v in builtins) and roles.described(limit) is None:
                self._used_as.setdefault(limit.data, Role.ELEMENTS if limit.type.bits == 64 else Role.ROWS)

    def role(self, outside: Value) -> Role:
        return self._used_as.get(outside.data) or roles.described(outside) or roles.guessed(outside)

    def largest(self, value: Value) -> float:
        if value not in self._largest:
            self._largest[value] = self._size(self.of(value))
        return self._largest[value]

    def passes(self, value: Value, limit: int) -> bool:
        """An index stays below its size, so `row * 128 + col` over 2^24 rows just fits."""
        product, factor = self.leading(self.of(value))
        return bool(product) and factor * self._term(product) > limit

    def _term(self, product: Product[Dimension]) -> float:
        if product not in self._products:
            self._products[product] = self.model.largest_product(product)
        return self._products[product]

    def _size(self, magnitude: Magnitude) -> float:
        return sum(factor * self._term(product) for product, factor in magnitude.terms.items())

    def leading(self, magnitude: Magnitude) -> tuple[Product[Dimension], float]:
        terms = magnitude.terms.items()
        return max(terms, key=lambda term: term[1] * self._term(term[0]), default=(frozenset(), 1.0))

    def factors(self, value: Value) -> list[Dimension]:
        above = (dimension for dimension, power in self.leading(self.of(value))[0] for _ in range(power))
        return sorted(above, key=lambda dimension: list(Role).index(dimension.role))

    def of(self, value: Value) -> Magnitude:
        if value not in self._known:
            self._known[value] = self.of(value.args[0]) if value.op is Op.CARRY else _ONE
            found = self._compute(value)
            if len(found.terms) > _MAX_TERMS:
                terms = sorted(found.terms.items(), key=lambda term: -term[1] * self._term(term[0]))
                found = Polynomial(dict(terms[:_MAX_TERMS]))
            self._known[value] = self.model.bounded(_names(value), found) if self.model.named else found
        return self._known[value]

    def _dimension(self, key: object, role: Role, limit: float = math.inf) -> Magnitude:
        return self._dimensions.setdefault((key, role, limit), Polynomial.of(Dimension(role, limit)))

    def _capped(self, value: Value, magnitude: Magnitude, limit: float) -> Magnitude:
        if self._size(magnitude) <= limit:
            return magnitude
        found = {dimension.role for dimension, power in self.leading(magnitude)[0] if power > 0}
        role = Role.ROWS if limit <= self.model.limits[Role.ROWS] else Role.ELEMENTS
        return self._dimension(value.origin, role, limit) if found & {*roles.DATA} else Polynomial.number(limit)

    def _smaller(self, first: Value, second: Value) -> Magnitude:
        limit = self.of(second)
        if (limit.constant or 0) >= INT32_LIMIT - 1:
            return self._capped(first, self.of(first), _FITS)
        return min(self.of(first), limit, key=self._size)

    def _compute(self, value: Value) -> Magnitude:
        args = value.args
        match value.op:
            case Op.NUMBER:
                return Polynomial.number(value.data)
            case Op.SYMBOL | Op.CALL | Op.LOAD:
                stated = (self.of(limit) for limit in self._stated.get(value.data.key, ()))
                return min([self._outside(value), *stated], key=self._size)
            case Op.BUILTIN:
                return self._builtin(value)
            case Op.ASSIGN:
                return self._named(value)
            case Op.READ if isinstance(value.data, str) and value.type.is_narrow and not args[0].origin.on_device:
                return self._capped(value, self.of(args[0]), _FITS) if value.data not in "xyz" else self.of(args[0])
            case Op.MUL | Op.SHL if is_hash(value):
                return Polynomial.number(value.type.limit)
            case Op.AND if is_high_mask(args[1]):
                return self.of(args[0])
            case Op.MERGE if value.data and (ceiling := _clamped_to(value)):
                return min(self.of(args[1]), self.of(ceiling), key=self._size)
            case Op.SUB:
                return self._difference(*args)
            case Op.READ | Op.CAST | Op.NEG | Op.POWER_OF_TWO:
                small = value.type.kind is Kind.INTEGER and value.type.bits < 32
                return self._capped(value, self.of(args[0]), 2**value.type.bits) if small else self.of(args[0])
            case Op.GUARD | Op.MIN:
                return (
                    self._smaller(args[0], args[1]) if value.op is Op.GUARD else min(map(self.of, args), key=self._size)
                )
            case Op.MOD | Op.AND:
                return min(map(self.of, args), key=self._size)
            case Op.MERGE | Op.MAX | Op.BITS:
                return reduce(Polynomial.join, map(self.of, args))
            case Op.CARRY:
                return self._carried(value)
            case Op.ADD:
                return self.of(args[0]) + self.of(args[1])
            case Op.MUL:
                return self.of(args[0]) * self.of(args[1])
            case Op.DIV | Op.CDIV:
                return self._quotient(self.of(args[0]), self.of(args[1]))
            case Op.SHL | Op.SHR:
                shift = min(self.of(args[1]).constant or 2, 64)
                return self.of(args[0]) * Polynomial.number(2 ** (shift if value.op is Op.SHL else -shift))
        return _ONE

    def _difference(self, left: Value, right: Value) -> Magnitude:
        """`min(first + CHUNK, n) - first` is at most CHUNK, and `i - i / n * n` is below n."""
        origin = left.origin
        if left.number is not None:
            return self.of(left).join(self.of(right))
        if divisor := remainder_of(left, right):
            return min(self.of(left), self.of(divisor), key=self._size)
        if origin.op is Op.MIN:
            return min((self._difference(arm, right) for arm in origin.args), key=self._size)
        rest = [part for part in origin.args if part.origin is not right.origin]
        return self.of(rest[0] if origin.op is Op.ADD and len(rest) == 1 else left)

    def _quotient(self, dividend: Magnitude, divisor: Magnitude) -> Magnitude:
        product, factor = self.leading(divisor)
        # What is added to round up leaves a 1, which would multiply whatever comes next.
        kept = {term: own for term, own in dividend.terms.items() if term not in divisor.terms and term}
        return Polynomial(kept or dividend.terms).over(product, factor or 1)

    def _outside(self, value: Value) -> Magnitude:
        symbol: Symbol = value.data
        if value.op is Op.CALL and value.type.kind is Kind.FLOAT and len(value.args) == 1:
            return self.of(value.args[0])
        role = None if value.op is Op.LOAD else roles.described(value)
        role = self._used_as.get(symbol) or role
        sources = symbol.sources() if not symbol.constant else ()
        passed = reduce(Polynomial.join, map(self.of, sources)) if sources else None
        if passed and (passed.constant or self._says_more(passed, role)):
            return passed
        if role is Role.SMALL and (symbol.query or "size" in symbol.names[0]):
            return Polynomial.number(4)
        limit = _FITS if value.type.is_narrow else math.inf
        limit = 2**value.type.bits if value.type.is_narrow and value.type.bits < 32 else limit
        return self._dimension(symbol, role or roles.guessed(value), limit)

    def _says_more(self, passed: Magnitude, role: Role | None) -> bool:
        """Whether what the callers pass is a better guide than a parameter's name."""
        product = self.leading(passed)[0]
        found = {dimension.role for dimension, power in product if power > 0}
        if role is Role.ELEMENTS:
            return self._size(passed) >= INT32_LIMIT
        return (
            found != {Role.OTHER}
            if role is None
            else role is Role.ROWS and [power for _, power in product] == [1] and found == {Role.ELEMENTS}
        )

    def _builtin(self, value: Value) -> Magnitude:
        name, axis = value.data
        if name in ("threadIdx", "blockDim"):
            if not value.args:
                return self._dimension(("block", axis), Role.SMALL) if axis else Polynomial.number(_MAX_THREADS // 4)
            size = self.of(value.args[0])
            return size if name == "blockDim" else min(size, Polynomial.number(_MAX_THREADS), key=self._size)
        if value.args:
            size, holder = self.of(value.args[0]), value.args[0]
        else:
            size, holder = self._dimension(axis, self._used_as.get(axis) or roles.block_role("", axis)), value
        return self._capped(holder, size, self.model.grid_limit if axis else _FITS)

    def _named(self, value: Value) -> Magnitude:
        """A size that the host computes is believed to be what its name says."""
        variable: Variable = value.data
        found = self.of(value.args[0])
        if value.on_device and value.number in (2**31 - 1, 2**32 - 1):
            return _ONE  # Where a search for a minimum starts.
        if variable.declared and variable.declared.has("constexpr"):
            return self._capped(value, found, self.model.limits[Role.HIDDEN])
        if _TILE_COUNT.fullmatch(names.words(variable.name)):
            return self._capped(value, found, _FITS)
        if value.origin.on_device or value.origin.op in (Op.SYMBOL, Op.CALL) or found.constant is not None:
            return found
        role = Role.HIDDEN if roles.is_stride(variable.name) else roles.name_role(variable.name)
        if role is Role.ELEMENTS and "total" in variable.name and self._size(found) < _FITS:
            return self._dimension(value.origin, role, _FITS)
        believed = role in (Role.ROWS, Role.HIDDEN, Role.HEADS, Role.HEAD_SIZE, Role.BATCH, Role.EXPERTS, Role.TOP_K)
        believed |= role is Role.SPLITS and bool(re.search("(?i)split|partition", variable.name))
        counts_blocks = any(word in variable.name.lower() for word in ("block", "tile", "group"))
        if role and believed and not counts_blocks and self._size(found) > self.model.limits[role]:
            return self._dimension(value.origin, role)
        return found

    def _carried(self, carry: Value) -> Magnitude:
        first, limit = self.of(carry.args[0]), loop_limit(carry)
        if limit:
            return self.of(limit)
        steps = [self.of(step) for step in loop_steps(carry)]
        if not steps:
            return first
        condition = carry.data.condition
        counters = [smaller.origin for smaller, _ in orderings(condition, True)] if condition else []
        trips = self._dimension(carry.data, Role.SMALL)
        for counter in (counter for counter in counters[:1] if counter.op is Op.CARRY and counter is not carry):
            trips = self._quotient(self.of(counter), next(map(self.of, loop_steps(counter)), _ONE))
        return first + reduce(Polynomial.join, steps) * trips


def _stated_limits(launch: Launch) -> dict[str, list[Value]]:
    """The constants that checks before a launch hold sizes under, however often and wherever those are then read."""
    found: dict[str, list[Value]] = {}
    for check in (condition for condition in launch.call.conditions if not condition.encloses):
        for size, limit in orderings(check.value, check.holds):
            if size.origin.op in (Op.SYMBOL, Op.CALL) and is_variable(size) and not is_variable(limit):
                found.setdefault(size.origin.data.key, []).append(limit)
    return found


def _names(value: Value) -> list[str]:
    if value.op in (Op.SYMBOL, Op.CALL, Op.LOAD):
        return list(value.data.names)
    return [value.data.name] if value.op is Op.ASSIGN else [value.data] if isinstance(value.data, str) else []


def _own_arithmetic(value: Value) -> tuple[Value, ...]:
    return (
        value.args[:1]
        if value.op in PASSING or value.op is Op.CARRY
        else value.args
        if value.op in (Op.ADD, Op.MUL)
        else ()
    )


def _clamped_to(merge: Value) -> Value | None:
    """The c of `if (n > c) n = c`."""
    pairs = orderings(merge.data, False) if len(merge.args) == 2 else ()
    kept, chosen = merge.args[-1].origin, merge.args[0]
    return next((chosen for own, limit in pairs if own.origin is kept and limit.number and chosen.number), None)


def is_hash(value: Value) -> bool:
    """Arithmetic that is meant to wrap."""
    if value.op is Op.SHL:
        return (value.args[1].number or 0) >= _HASH_BITS and value.type.is_narrow and value.args[0].number is None
    return value.op is Op.MUL and value.type.is_narrow and any(abs(p.number or 0) > 2**_HASH_BITS for p in value.args)


def is_high_mask(value: Value) -> bool:
    origin = value.origin
    return (origin.op is Op.BITS and origin.data == "~") or 2**31 <= (value.number or 0) < 2**32


def remainder_of(left: Value, right: Value) -> Value | None:
    """The n of `i - i / n * n`."""
    for factor in ancestors([right.origin], lambda v: [part.origin for part in v.args] if v.op is Op.MUL else ()):
        if factor.op is Op.DIV and _is_same(factor.args[0], left):
            return factor.args[1]
    return None


def hidden_quotients(product: Value) -> list[Value]:
    """The factors of `q * d` that may be a division by other means: a shift, or a call."""
    factors = product.origin.args if product.origin.op is Op.MUL else ()
    return [factor for factor in factors if factor.origin.op in (Op.SHR, Op.CALL)]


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
