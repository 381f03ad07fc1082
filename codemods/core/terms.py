"""An upper bound on an amount as a sum of products of sizes, so that `cdiv(n, 128) * 128` comes to about `n`."""

from collections.abc import Iterable
from typing import TypeAlias

from codemods.core.sizes import Amount, Atom, Between, Greatest, Least, Quotient, Size, lower_bound, terms_of

Product: TypeAlias = frozenset[tuple[Atom, int]]
"""Atoms with their powers, which may be negative."""
Terms: TypeAlias = dict[Product, float]
"""Each product with its factor, which is positive."""
UNIT: Product = frozenset()


class NoCeiling(Exception):
    """Why no sum of products is sure to be large enough."""


def multiplied(left: Product, right: Iterable[tuple[Atom, int]]) -> Product:
    powers = dict(left)
    for atom, power in right:
        powers[atom] = powers.get(atom, 0) + power
    return frozenset(item for item in powers.items() if item[1])


def inverse(product: Product) -> Product:
    return frozenset((atom, -power) for atom, power in product)


def added(total: Terms, terms: Terms) -> Terms:
    return total | {product: total.get(product, 0) + factor for product, factor in terms.items()}


def times(left: Terms, right: Terms) -> Terms:
    total: Terms = {}
    for first, a in left.items():
        for second, b in right.items():
            product = multiplied(first, second)
            total[product] = total.get(product, 0) + a * b
    return total


def joined(first: Terms, second: Terms) -> Terms:
    """At least as large as both."""
    return first | {product: max(first.get(product, 0), factor) for product, factor in second.items()}


def spelled_powers(product: Product) -> tuple[list[str], list[str]]:
    """The sizes that it multiplies, and those that it divides by."""
    powers = sorted((atom.spelling, power) for atom, power in product if isinstance(atom, Size))
    above = [text for text, power in powers for _ in range(power)]
    return above, [text for text, power in powers for _ in range(-power)]


def divides(small: Product, large: Product) -> bool:
    """Whether `large` is `small` times sizes that are at least 1."""
    return all(power > 0 and (atom.least or 0) >= 1 for atom, power in multiplied(large, inverse(small)))


class Ceilings:
    """Sound as it stands. A subclass may choose other arms, or drop what is small."""

    def __init__(self) -> None:
        self._known: dict[Amount, Terms] = {}
        self._places: dict[tuple[Atom, bool], Terms] = {}
        self._whole: dict[tuple[Atom, bool], Terms] = {}

    def of(self, amount: Amount) -> Terms:
        """Its products hold sizes only."""
        if amount not in self._known:
            self._known[amount] = self._expanded(self._positive(amount))
        return self._known[amount]

    def smallest(self, first: Amount, second: Amount) -> Amount:
        """Either is sound."""
        return first if isinstance(first, int) else second

    def floor(self, divisor: Amount) -> Terms:
        """One term that a positive divisor is never below."""
        terms = terms_of(divisor)
        if len(terms) == 1:
            return self._positive(divisor)
        return {UNIT: max(lower_bound(divisor) or 1, 1)}

    def kept(self, terms: Terms) -> Terms:
        return terms

    def require_natural(self, atom: Atom) -> None:
        if atom.least is None or atom.least < 0:
            raise NoCeiling("a factor may be negative")

    def _positive(self, amount: Amount) -> Terms:
        terms: Terms = {}
        for monomial, factor in terms_of(amount).items():
            # One factor of any sign does no harm: where it is negative, so is the term.
            unsure = [atom for atom in monomial if atom.least is None or atom.least < 0]
            for atom in monomial if factor < 0 or len(unsure) > 1 else ():
                self.require_natural(atom)
            if factor > 0:
                terms[frozenset((atom, monomial.count(atom)) for atom in monomial)] = factor
        return terms

    def _expanded(self, terms: Terms) -> Terms:
        """The newest atom goes first, so that all uses of an older one have met and cancelled before its turn."""
        while compound := {atom for product in terms for atom, _ in product if not isinstance(atom, Size)}:
            newest, expanded = max(compound, key=lambda atom: atom.serial), Terms()
            replacement = self._in_place_of if len(compound) > 1 else self._in_sizes
            for product, factor in terms.items():
                power = dict(product).get(newest, 0)
                part: Terms = {product - {(newest, power)} if power else product: factor}
                for _ in range(abs(power)):
                    part = times(part, replacement(newest, power > 0))
                for own, scale in part.items():
                    expanded[own] = expanded.get(own, 0) + scale
            terms = self.kept(expanded)
        return self.kept(terms)

    def _in_sizes(self, atom: Atom, is_above: bool) -> Terms:
        """For the last atom, which has no other to cancel against. A long chain is then expanded once."""
        if (atom, is_above) not in self._whole:
            self._whole[atom, is_above] = self._expanded(self._in_place_of(atom, is_above))
        return self._whole[atom, is_above]

    def _in_place_of(self, atom: Atom, is_above: bool) -> Terms:
        if (atom, is_above) not in self._places:
            self._places[atom, is_above] = self._above(atom) if is_above else _reciprocal(self._below(atom))
        return self._places[atom, is_above]

    def _above(self, atom: Atom) -> Terms:
        first, second = atom.parts
        match atom:
            case Quotient():
                return times(self._positive(first), _reciprocal(self.floor(second)))
            case Least():
                return self._positive(self.smallest(first, second))
            case Greatest():
                return joined(self._positive(first), self._positive(second))
        return self._positive(second)

    def _below(self, atom: Atom) -> Terms:
        """Of a factor of a divisor, which is at least 1."""
        if isinstance(atom, Between) and (lower_bound(atom.parts[0]) or 0) >= 1:
            return self.floor(atom.parts[0])
        return {UNIT: max(atom.least or 1, 1)}


def _reciprocal(term: Terms) -> Terms:
    [(product, factor)] = term.items()
    return {inverse(product): 1 / factor}
