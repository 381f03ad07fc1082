"""Integer polynomials over the sizes that reach a launch.

What is no sum or product, such as a quotient or a minimum, is an atom. `(n - 1) // 128 * 128` has one.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import TypeAlias, TypeVar
from weakref import WeakValueDictionary

from codemods.limits import TooLarge
from codemods.tags import Tag, auto

_MAX_FACTORS = 256
"""Of one product. Each squaring doubles them."""
_SERIALS = itertools.count()
_BY_AGE = attrgetter("serial")


class Atom:
    """It is computed from older atoms only. `least` and `most` are numbers that bound it, where any are known."""

    __slots__ = ("__weakref__", "least", "most", "parts", "serial")

    def __init__(self, least: int | None, *parts: "Amount") -> None:
        self.least, self.parts, self.serial = least, parts, next(_SERIALS)
        self.most: int | None = None


class Measure(Tag):
    SCALAR = auto()
    DIMENSION = auto()
    STRIDE = auto()
    ELEMENTS = auto()  # a whole tensor's, or its bytes
    ELEMENT_BYTES = auto()
    PROGRAMS = auto()  # an axis of a grid that was not found
    LOADED = auto()  # the largest value in a tensor
    PRODUCT = auto()  # of some sizes, by a loop


@dataclass(eq=False)
class Tensor:
    """What the host code shows of the tensor that a size was read from. Tensors of one shape share it."""

    names: Sequence[str] = ()
    rank: int | None = None
    unit_axis: int | None = None


@dataclass(eq=False)
class Origin:
    """Where a size comes from, as far as the code shows."""

    measure: Measure = Measure.SCALAR
    tensor: Tensor | None = None
    axis: int | None = None
    is_constant: bool = False
    """It is fixed when the project is built."""
    is_compiled_in: bool = False
    """The kernel is compiled anew for each of its values."""
    is_attribute: bool = False
    """The object that launches the kernel holds it."""
    is_result: bool = False
    """Its first name is of the unread code or the vector's lane that it comes from, the others of what holds it."""
    bits: int | None = None
    is_sliced: bool = False
    """Its tensor was cut from another, whose rows may be far wider."""
    place: int = 0
    """Among the kernel's parameters."""
    choices: Sequence[int] = ()
    """The values of a tuned parameter, in the configs that were read."""


class Size(Atom):
    __slots__ = ("names", "origin", "spelling")

    def __init__(
        self, spelling: str, names: Sequence[str], origin: Origin | None = None, least: int | None = 1
    ) -> None:
        super().__init__(least)
        self.spelling, self.names, self.origin = spelling, list(names), origin or Origin()

    @property
    def label(self) -> str:
        """As its author would call it."""
        holders = [name for name in (self.names[1:] if self.origin.is_result else self.names) if name != "_"]
        is_named = holders and self.origin.measure not in (Measure.STRIDE, Measure.PROGRAMS, Measure.LOADED)
        return holders[0] if is_named else self.spelling

    def add_names(self, names: Iterable[str]) -> None:
        self.names += [name for name in names if name not in self.names]


class Quotient(Atom):
    """Its first part over its second, which is positive, rounded down."""

    __slots__ = ()


class Least(Atom):
    __slots__ = ()


class Greatest(Atom):
    __slots__ = ()


class Between(Atom):
    """One number for the whole launch, of which only its two bounds are known."""

    __slots__ = ()


Monomial = tuple[Atom, ...]
"""Oldest first, and each as often as its power."""


@dataclass(eq=False, slots=True)
class Polynomial:
    """Never a constant: that is an `int`."""

    terms: dict[Monomial, int]
    _hash: int | None = field(default=None, repr=False)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.terms == other.terms

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(frozenset(self.terms.items()))
        return self._hash

    def __add__(self, other: "Amount") -> "Amount":
        return self._plus(other, 1)

    def _plus(self, other: "Amount", sign: int) -> "Amount":
        if not other:
            return self
        terms = self.terms.copy()
        for monomial, factor in terms_of(other).items():
            if total := terms.get(monomial, 0) + sign * factor:
                terms[monomial] = total
            else:
                del terms[monomial]
        return Polynomial(terms) if any(terms) else terms.get((), 0)

    def __mul__(self, other: "Amount") -> "Amount":
        if isinstance(other, int):
            if other == 1:
                return self
            return Polynomial({monomial: factor * other for monomial, factor in self.terms.items()}) if other else 0
        terms: dict[Monomial, int] = {}
        for left, a in self.terms.items():
            for right, b in other.terms.items():
                monomial = tuple(sorted(left + right, key=_BY_AGE)) if left and right else left or right
                if len(monomial) > _MAX_FACTORS:
                    raise TooLarge
                terms[monomial] = terms.get(monomial, 0) + a * b
        return _normal(terms)

    def __neg__(self) -> "Amount":
        return self * -1

    def __sub__(self, other: "Amount") -> "Amount":
        return self._plus(other, -1)

    def __rsub__(self, other: int) -> "Amount":
        return -self + other

    __radd__, __rmul__ = __add__, __mul__


Amount: TypeAlias = int | Polynomial
_Kind = TypeVar("_Kind", bound=Atom)
_ATOMS: WeakValueDictionary[object, Atom] = WeakValueDictionary()


def terms_of(amount: Amount) -> dict[Monomial, int]:
    return {(): amount} if isinstance(amount, int) else amount.terms


def _normal(terms: dict[Monomial, int]) -> Amount:
    terms = {monomial: factor for monomial, factor in terms.items() if factor}
    return Polynomial(terms) if any(terms) else terms.get((), 0)


def amount_of(atom: Atom) -> Polynomial:
    return Polynomial({(atom,): 1})


def _atom(kind: type[_Kind], least: int | None, *parts: Amount, identity: object = None) -> Polynomial:
    """The same parts give the same atom, so that it can cancel."""
    key = (kind, identity, *parts)
    if (atom := _ATOMS.get(key)) is None:
        atom = _ATOMS[key] = kind(least, *parts)
        atom.most = _most(atom)
    return amount_of(atom)


def _most(atom: Atom) -> int | None:
    first, second = (None if (least := lower_bound(-part)) is None else -least for part in atom.parts)
    match atom:
        case Least():
            return min((most for most in (first, second) if most is not None), default=None)
        case Greatest():
            return None if first is None or second is None else max(first, second)
        case Quotient():
            return None if first is None else max(first, 0) // max(lower_bound(atom.parts[1]) or 1, 1)
    return second


def _without(monomial: Monomial, divisor: Monomial) -> Monomial | None:
    rest = list(monomial)
    for atom in divisor:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def _least_product(monomial: Monomial) -> int | None:
    if len(monomial) == 1:
        return monomial[0].least
    factors = [atom.least for atom in monomial if atom.least is not None and atom.least >= 0]
    return math.prod(factors) if len(factors) == len(monomial) else None


def lower_bound(amount: Amount) -> int | None:
    """A number that it is never below. A negative term has to be paid for by a number, or by a multiple of it."""
    if isinstance(amount, int):
        return amount
    spare = {monomial: factor for monomial, factor in amount.terms.items() if factor > 0 or not monomial}
    for debt, factor in amount.terms.items():
        if debt not in spare and not _pay(spare, debt, -factor):
            return None
    total = 0
    for monomial, factor in spare.items():
        if (least := _least_product(monomial)) is None:
            return None
        total += factor * least
    return total


def _pay(spare: dict[Monomial, int], debt: Monomial, owed: int) -> bool:
    if len(debt) == 1 and debt[0].most is not None:
        spare[()] = spare.get((), 0) - owed * debt[0].most
        return True
    if (least := _least_product(debt)) is None or least < 0:
        return False
    for monomial, factor in spare.items():
        rest = _without(monomial, debt)
        worth = _least_product(rest) if rest else None
        if worth and worth > 0 and factor * worth >= owed:
            spare[monomial] -= -(-owed // worth)
            return True
    return False


def is_at_most(small: Amount, large: Amount) -> bool:
    """False where that cannot be shown."""
    least = lower_bound(large - small)
    return least is not None and least >= 0


def quotient(dividend: Amount, divisor: Amount) -> Amount:
    """Rounded down. The divisor is positive."""
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend // divisor
    if dividend == divisor:
        return 1
    whole, rest = _divided(dividend, divisor)
    if is_at_most(0, rest) and is_at_most(rest + 1, divisor):
        return whole
    if is_at_most(rest, -1) and (rest == -1 or is_at_most(-divisor, rest)):
        return whole - 1
    least = lower_bound(rest)
    return whole + _atom(Quotient, least and min(least, 0), rest, divisor)


def _divided(dividend: Amount, divisor: Amount) -> tuple[Amount, Amount]:
    """The terms that are multiples of the divisor, divided, and the others."""
    if len(terms_of(divisor)) > 1:
        return (1, dividend - divisor) if dividend - divisor == -1 else (0, dividend)
    [(atoms, factor)] = terms_of(divisor).items()
    whole: dict[Monomial, int] = {}
    for monomial, own in terms_of(dividend).items():
        rest = _without(monomial, atoms)
        if rest is not None and (own % factor == 0 or not monomial):
            # A constant is left between -divisor and 0, so that `(n + 127) // 128` is `(n - 1) // 128 + 1`.
            whole[rest] = -(-own // factor)
    multiple = _normal(whole)
    return multiple, dividend - multiple * divisor


def smaller(first: Amount, second: Amount) -> Amount:
    if is_at_most(first, second):
        return first
    if is_at_most(second, first):
        return second
    a, b = lower_bound(first), lower_bound(second)
    return _atom(Least, None if a is None or b is None else min(a, b), first, second)


def larger(first: Amount, second: Amount) -> Amount:
    if is_at_most(first, second):
        return second
    if is_at_most(second, first):
        return first
    known = [least for least in map(lower_bound, (first, second)) if least is not None]
    return _atom(Greatest, max(known, default=None), first, second)


def between(identity: object, low: Amount, high: Amount) -> Amount:
    return _atom(Between, lower_bound(low), low, high, identity=identity)


def atoms_in(amounts: Iterable[Amount]) -> Iterator[Atom]:
    """Each once, inner ones too."""
    pending, seen = list(amounts), set[Atom]()
    while pending:
        for monomial in terms_of(pending.pop()):
            for atom in monomial:
                if atom not in seen:
                    seen.add(atom)
                    pending += atom.parts
                    yield atom


def evaluated(amount: Amount, value: Callable[[Size], int], known: dict[Atom, int] | None = None) -> int:
    """`known` gives some atoms their values. Any other `Between` is at its upper bound."""
    known = {} if known is None else known
    total = 0
    for monomial, factor in terms_of(amount).items():
        for atom in monomial:
            if atom not in known:
                parts = [evaluated(part, value, known) for part in atom.parts]
                known[atom] = value(atom) if isinstance(atom, Size) else _combined(atom, *parts)
            factor *= known[atom]
        total += factor
    return total


def _combined(atom: Atom, first: int, second: int) -> int:
    if isinstance(atom, Quotient):
        return first // max(second, 1)
    if isinstance(atom, Between):
        return second
    return min(first, second) if isinstance(atom, Least) else max(first, second)
