"""How much memory the tensors of a launch take. A side table stays small, since a far larger one fits beside it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from codemods.core.form import Access, Condition, Program
from codemods.core.ranges import Ranges
from codemods.core.terms import Product, Terms
from codemods.priors.estimates import Cap, Estimates, Values, sizes_in, value_of
from codemods.priors.layout import Layout
from codemods.priors.model import ELEMENT_BYTES, Role

_WELL_KNOWN = frozenset(Role) - {Role.ELEMENTS, Role.OTHER, Role.SMALL, Role.STRIDE, Role.PAGES}


class _Footprint(NamedTuple):
    """One term of the number of elements that an access spans."""

    access: Access
    product: Product
    factor: float


class Footprints:
    def __init__(self, program: Program, ranges: Ranges, estimates: Estimates, layout: Layout) -> None:
        self._program, self._ranges, self._estimates, self._layout = program, ranges, estimates, layout
        self._known: dict[tuple[Condition, ...], list[_Footprint]] = {}

    def caps(self, terms: Terms, given: Sequence[Condition] = ()) -> list[Cap]:
        """No tensor that grows with `terms` has more elements than the model allows."""
        most = self._estimates.model.limits[Role.ELEMENTS]
        return list(dict.fromkeys(Cap(product, most / factor) for _, product, factor in self._siblings(terms, given)))

    def bytes_at(self, terms: Terms, values: Values, given: Sequence[Condition]) -> float:
        """Of all the tensors that grow with `terms`."""
        by_tensor: dict[object, float] = {}
        for access, product, factor in self._siblings(terms, given):
            sizes = self._estimates.favourable(product) | values
            size = factor * value_of(product, sizes) * (access.element_bytes or ELEMENT_BYTES)
            by_tensor[tuple(access.tensors)] = max(size, by_tensor.get(tuple(access.tensors), 0))
        return sum(by_tensor.values())

    def _footprints(self, given: tuple[Condition, ...]) -> list[_Footprint]:
        """For the accesses that no flag turns off."""
        if given not in self._known:
            found = self._known[given] = []
            for access in self._program.accesses:
                if not any(test.is_uniform and self._ranges.truth(test) is None for test, _ in access.conditions):
                    terms = self._estimates.simplified(self._layout.footprint(access, given))
                    found += [_Footprint(access, product, factor / _unit(access)) for product, factor in terms.items()]
        return self._known[given]

    def _siblings(self, terms: Terms, given: Sequence[Condition]) -> list[_Footprint]:
        """The sizes of one arm of a flag may show only under that arm."""
        flags = tuple(condition for condition in given if condition.test.is_uniform)
        seen = {size for footprint in self._footprints(()) for size, _ in footprint.product} if flags else set()
        shows_all = all(size in seen for product in terms for size, _ in product)
        return list(self._growing(terms, self._footprints(() if shows_all else flags)))

    def _growing(self, terms: Terms, footprints: Sequence[_Footprint]) -> Iterator[_Footprint]:
        """Estimates run high, so beyond the sizes of `terms` only well-known dimensions are believed, each once."""
        own = {size: power for product in terms for size, power in sizes_in(product)}
        role = self._estimates.roles.of
        for footprint in footprints:
            powers = sizes_in(footprint.product)
            if not any(size in own for size, power in powers if power > 0):
                continue
            further = [role(size) for size, power in powers for _ in range(power - max(own.get(size, 0), 0))]
            is_tiled = all(role(size) is Role.TILE or size in own for size, power in powers if power < 0)
            if is_tiled and _WELL_KNOWN.issuperset(further) and len(set(further)) == len(further):
                yield footprint


def _unit(access: Access) -> int:
    """The steps of its address in one element. A pointer to bytes mostly points to floats."""
    if not access.in_bytes:
        return 1
    return 4 if access.element_bytes == 1 else access.element_bytes or ELEMENT_BYTES
