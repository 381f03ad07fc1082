"""Sums of products of unknowns, so that `cdiv(n, BLOCK) * BLOCK` can cancel to `n`."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

Unknown = TypeVar("Unknown", bound=Hashable)
Product = frozenset[tuple[Unknown, int]]
"""Unknowns with their powers, which may be negative."""


def _multiply(left: Product[Unknown], right: Iterable[tuple[Unknown, int]]) -> Product[Unknown]:
    powers = dict(left)
    for unknown, power in right:
        powers[unknown] = powers.get(unknown, 0) + power
    return frozenset(item for item in powers.items() if item[1])


def divides(
    small: Product[Unknown], large: Product[Unknown], allowed: Callable[[Unknown], bool] = lambda _: True
) -> bool:
    """Whether `large` is `small` times further unknowns, all of them `allowed`."""
    rest = _multiply(large, ((unknown, -power) for unknown, power in small))
    return all(power > 0 and allowed(unknown) for unknown, power in rest)


@dataclass(frozen=True)
class Polynomial(Generic[Unknown]):
    """Coefficients are positive: this describes how large a value gets, not what it is."""

    terms: Mapping[Product[Unknown], float]

    @staticmethod
    def number(value: float) -> "Polynomial[Unknown]":
        return Polynomial({frozenset(): abs(value)} if value else {})

    @staticmethod
    def of(unknown: Unknown) -> "Polynomial[Unknown]":
        return Polynomial({frozenset({(unknown, 1)}): 1})

    @property
    def constant(self) -> float | None:
        return None if any(self.terms) else sum(self.terms.values())

    def __add__(self, other: "Polynomial[Unknown]") -> "Polynomial[Unknown]":
        terms = dict(self.terms)
        for product, factor in other.terms.items():
            terms[product] = terms.get(product, 0) + factor
        return Polynomial(terms)

    def __mul__(self, other: "Polynomial[Unknown]") -> "Polynomial[Unknown]":
        terms: dict[Product[Unknown], float] = {}
        for left, a in self.terms.items():
            for right, b in other.terms.items():
                product = _multiply(left, right)
                terms[product] = terms.get(product, 0) + a * b
        return Polynomial(terms)

    def over(self, product: Product[Unknown], factor: float) -> "Polynomial[Unknown]":
        return self * Polynomial({frozenset((unknown, -power) for unknown, power in product): 1 / factor})

    def join(self, other: "Polynomial[Unknown]") -> "Polynomial[Unknown]":
        """At least as large as both."""
        return Polynomial({p: max(self.terms.get(p, 0), other.terms.get(p, 0)) for p in {**self.terms, **other.terms}})

    def covers(self, other: "Polynomial[Unknown]", positive: Callable[[Unknown], bool] = lambda _: True) -> bool:
        """Whether this is at least `other` whenever the `positive` unknowns are at least 1, and the rest at least 0."""
        spare = dict(self.terms)
        for product, factor in sorted(other.terms.items(), key=lambda term: -len(term[0])):
            fitting = [mine for mine, room in spare.items() if room >= factor and divides(product, mine, positive)]
            if not fitting:
                return False
            spare[min(fitting, key=len)] -= factor
        return True
