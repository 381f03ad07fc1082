"""About how large an amount gets under the size model: its leading products, and the largest that each can be."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import cast

from codemods.core.integers import INT32_LIMIT
from codemods.core.sizes import Amount, Atom, Between, Greatest, Least, Measure, Size, amount_of
from codemods.core.terms import UNIT, Ceilings, Product, Terms, inverse, multiplied
from codemods.priors import names
from codemods.priors.model import EXTENTS, SHARED_LIMITS, Role, SizeModel
from codemods.priors.roles import Roles

_MAX_TERMS = 8
_GROWTH_ORDER = {role: place for place, role in enumerate(Role)}
Values = dict[Size, float]


@dataclass(frozen=True)
class Cap:
    """A product that stays within a limit."""

    product: Product
    limit: float


@lru_cache(maxsize=4096)
def sizes_in(product: Product) -> tuple[tuple[Size, int], ...]:
    """For a product that has been expanded. Oldest first, since a set's order changes from run to run."""
    return tuple(sorted(cast("frozenset[tuple[Size, int]]", product), key=lambda item: item[0].serial))


def value_of(product: Product, values: Mapping[Size, float]) -> float:
    total = 1.0
    for size, power in sizes_in(product):
        total *= values[size] ** power
    return total


def _called(size: Size) -> list[str]:
    return [*size.names, *(size.origin.tensor.names if size.origin.tensor else ())]


def _numbers_rows(size: Size) -> bool:
    """An entry of a table, or the length of one."""
    tensor = size.origin.tensor.names if size.origin.tensor else ()
    return size.origin.measure is Measure.LOADED or any(map(names.is_index_tensor, tensor))


class Estimates(Ceilings):
    def __init__(self, roles: Roles, model: SizeModel) -> None:
        super().__init__()
        self.roles, self.model = roles, model
        self.stated: dict[Size, float] = {}
        """What guards hold single sizes under."""
        self._largest: dict[Product, float] = {}
        self._most: dict[Size, float] = {}
        self._strides: dict[Product, frozenset[Size]] = {}

    def under(self, model: SizeModel) -> "Estimates":
        other = Estimates(self.roles, model)
        other.stated = self.stated
        return other

    def most(self, size: Size) -> float:
        if size not in self._most:
            self._most[size] = self._limit(size)
        return self._most[size]

    def _limit(self, size: Size) -> float:
        if named := [self.model.named[name] for name in size.names if name in self.model.named]:
            return min(named)
        role, bits = self.roles.of(size), size.origin.bits or 64
        # A stride has no limit of its own until the layout is known.
        usual = self.model.limits[Role.HIDDEN if role is Role.STRIDE and not self.model.is_stretched else role]
        return min(usual, self.stated.get(size, math.inf), INT32_LIMIT - 1 if bits == 32 else 2**bits)

    def least(self, size: Size) -> float:
        return min(EXTENTS[self.roles.of(size)].least, self.most(size))

    def usual(self, size: Size) -> float:
        return min(EXTENTS[self.roles.of(size)].usual, self.most(size))

    def largest(self, amount: Amount) -> float:
        return amount if isinstance(amount, int) else self.total(self.of(amount))

    def total(self, terms: Terms) -> float:
        return sum(map(self.term_size, terms.items()))

    def term_size(self, term: tuple[Product, float]) -> float:
        product, factor = term
        if product not in self._largest:
            self._largest[product] = self._largest_product(self.cancelled(product))
        return self._largest[product] * factor

    def leading(self, terms: Terms) -> Terms:
        return dict([max(terms.items(), key=self.term_size)]) if terms else {UNIT: 1}

    def in_order(self, sizes: Iterator[Size]) -> list[Size]:
        return sorted(sizes, key=lambda size: (_GROWTH_ORDER[self.roles.of(size)], size.serial))

    def cancelled(self, product: Product) -> Product:
        """Host and kernel often spell one dimension in two ways, so like cancels like."""
        powers = dict(sizes_in(product))
        if min(powers.values(), default=1) > 0:
            return product
        for divisor in self.in_order(size for size in powers if powers[size] < 0):
            alike = (size for size in powers if self.roles.of(size) is self.roles.of(divisor))
            for size in sorted(alike, key=lambda size: (self.most(size), -size.serial)):
                common = max(min(powers[size], -powers[divisor]), 0)
                powers[size] -= common
                powers[divisor] += common
        return frozenset(item for item in powers.items() if item[1])

    def simplified(self, terms: Terms) -> Terms:
        total: Terms = {}
        for product, factor in terms.items():
            simple = self.cancelled(product)
            total[simple] = total.get(simple, 0) + factor
        return total

    def favourable(self, product: Product) -> Values:
        """The sizes at which it is smallest."""
        return {size: self.least(size) if power > 0 else self.most(size) for size, power in sizes_in(product)}

    def divisors(self, product: Product) -> Values:
        """At their least. A tile may be thin along one axis, but not along two."""
        below = {size: power for size, power in sizes_in(product) if power < 0}
        tiles = -sum(power for size, power in below.items() if self.roles.of(size) is Role.TILE)
        return {s: self.most(s) if tiles > 1 and self.roles.of(s) is Role.TILE else self.least(s) for s in below}

    def shared_limits(self, product: Product) -> Iterator[Cap]:
        above = {size: power for size, power in sizes_in(product) if power > 0}
        by_role: dict[Role | None, list[Size]] = {}
        for size in self.in_order(iter(above)):
            by_role.setdefault(self.roles.of(size), []).append(size)
        for single, many, joint in SHARED_LIMITS:
            members = {size: above[size] for role in many for size in by_role.get(role, ())}
            # A length that is read from memory is no dimension of the batch.
            first = [size for size in by_role.get(single, ()) if size.origin.measure is not Measure.LOADED][:1]
            members |= dict.fromkeys(first, 1)
            if sum(members.values()) > 1 and (single is None or first):
                yield Cap(frozenset(members.items()), max(self.model.limits[joint], *map(self.most, members)))
        chunked = [size for size in above if any(map(names.is_chunk, _called(size)))]
        for count in (size for size in chunked if self.roles.of(size) is Role.ROWS):
            # The number of a chunk times its length is a row.
            lengths = (size for size in chunked if self.roles.of(size) is not Role.ROWS)
            yield from (Cap(frozenset({(count, 1), (length, 1)}), self.model.limits[Role.ROWS]) for length in lengths)
        if len(above) == 2 and Role.TILE in by_role and any(map(_numbers_rows, by_role.get(Role.ROWS, ()))):
            # So is an entry of a table of tiles times the tile's length.
            yield Cap(frozenset(above.items()), self.model.limits[Role.ROWS])
        if Role.PAGES in by_role and Role.ROWS in by_role and not self.model.is_stretched:
            # A page table has a row for each request, however many tokens look it up.
            yield Cap(frozenset({(by_role[Role.ROWS][0], 1)}), self.model.limits[Role.REQUESTS])
        widths = frozenset(
            item for item in sizes_in(product) if item[1] < 0 and self.roles.of(item[0]) is not Role.TILE
        )
        if Role.ELEMENTS in by_role and widths:
            yield Cap(widths | {(by_role[Role.ELEMENTS][0], 1)}, self.model.limits[Role.ROWS])

    def room(self, size: Size, values: Values, caps: list[Cap]) -> float:
        """The largest value that one size can take while the others stay as they are."""
        most = self.most(size)
        for cap in caps:
            power = next((power for own, power in cap.product if own is size), 0)
            if power > 0:
                most = min(most, values[size] * (cap.limit / value_of(cap.product, values)) ** (1 / power))
        return max(most, values[size])

    def _largest_product(self, product: Product) -> float:
        values = {size: 1.0 for size, _ in sizes_in(product)} | self.divisors(product)
        caps = list(self.shared_limits(product)) if len(product) > 1 or any(p > 1 for _, p in product) else []
        for size in reversed(self.in_order(size for size, power in sizes_in(product) if power > 0)):
            values[size] = self.room(size, values, caps)
        return value_of(product, values)

    # How it differs from a sound ceiling

    def require_natural(self, atom: Atom) -> None:
        pass

    def smallest(self, first: Amount, second: Amount) -> Amount:
        return first if self.largest(first) < self.largest(second) else second

    def floor(self, divisor: Amount) -> Terms:
        """Its leading term, with atoms left as they are so that they can cancel."""
        terms = self._positive(divisor)
        if len(terms) < 2:
            return terms or {UNIT: 1}
        return dict([max(terms.items(), key=lambda term: self.total(self._expanded(dict([term]))))])

    def _above(self, atom: Atom) -> Terms:
        """Two arms that are each capped must not add up to twice the cap."""
        is_capped = isinstance(atom, Greatest) and atom.most is not None
        return self._positive(max(atom.parts, key=self.largest)) if is_capped else super()._above(atom)

    def _below(self, atom: Atom) -> Terms:
        if isinstance(atom, Between):
            low, high = atom.parts
            return self.floor(high if isinstance(low, int) and low < 1 else low)
        if isinstance(atom, Least | Greatest):
            pick = min if isinstance(atom, Least) else max
            return self.floor(pick(atom.parts, key=self.largest))
        terms = self._above(atom)
        return (
            dict([max(terms.items(), key=lambda term: self.total(self._expanded(dict([term]))))])
            if terms
            else {UNIT: 1}
        )

    def kept(self, terms: Terms) -> Terms:
        """Without those that only pick a place within a larger one, as `col` does in `row * cols + col`."""
        if len(terms) < 2:
            return terms
        if not all(isinstance(atom, Size) for product in terms for atom, _ in product):
            return terms if len(terms) <= _MAX_TERMS**2 else self._expanded_apart(terms)
        kept: Terms = {}
        for product, factor in sorted(terms.items(), key=lambda term: (-self.term_size(term), -len(term[0]))):
            peers = [other for other in kept if self.strides_in(other) == self.strides_in(product)]
            if len(peers) < _MAX_TERMS and not any(
                self._is_inside(product, factor, peer, kept[peer]) for peer in peers
            ):
                kept[product] = factor
        return kept

    def _expanded_apart(self, terms: Terms) -> Terms:
        """Each atom by itself, which loses some cancelling and keeps the work in bounds."""
        total: Terms = {}
        for product, factor in terms.items():
            own, scale = UNIT, factor
            for atom, power in product:
                [(lead, times)] = self.leading(self.of(amount_of(atom))).items()
                own = multiplied(own, ((size, inner * power) for size, inner in lead))
                scale *= times**power
            total[own] = total.get(own, 0) + scale
        return self.kept(total)

    def strides_in(self, product: Product) -> frozenset[Size]:
        if product not in self._strides:
            self._strides[product] = frozenset(s for s, _ in sizes_in(product) if self.roles.of(s) is Role.STRIDE)
        return self._strides[product]

    def _is_inside(self, product: Product, factor: float, other: Product, other_factor: float) -> bool:
        rest = multiplied(other, inverse(product))
        if all(power > 0 for _, power in rest):
            return True
        if {(size.label, power) for size, power in sizes_in(product)} == {(s.label, p) for s, p in sizes_in(other)}:
            return True  # Each caller of a launcher brings sizes of its own.
        # A start plus a position is still a row.
        roles = {(self.roles.of(size), power) for size, power in sizes_in(rest)} - {(Role.BATCH, 1)}
        return factor <= other_factor and roles == {(Role.ROWS, 1), (Role.ROWS, -1)}
