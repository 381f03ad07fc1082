"""The smallest launch that breaks an obligation, and whether anyone would run it."""

import copy
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from codemods.core import form
from codemods.core.facts import conjuncts, stated_limits
from codemods.core.form import Condition, Node, Program, is_difference, plain
from codemods.core.integers import GRID_YZ_LIMIT, INT32_LIMIT, Operator
from codemods.core.obligations import AxisFits, ValueFits, rising_inputs
from codemods.core.ranges import Range
from codemods.core.sizes import Amount, Size, Tensor, atoms_in, evaluated
from codemods.core.terms import Terms
from codemods.core.wraps import Risk
from codemods.findings import Confidence, Factor, Threshold
from codemods.limits import OVERFLOWS, TooLarge
from codemods.priors import names
from codemods.priors.estimates import Cap, Estimates, Values, sizes_in, value_of
from codemods.priors.footprints import Footprints
from codemods.priors.layout import Layout
from codemods.priors.model import ELEMENT_BYTES, GPU_BYTES, Role, SizeModel
from codemods.priors.roles import DATA, Roles
from codemods.priors.supposed import Supposed

_MAX_ATOMS = 64
"""Of a bound whose threshold is worked out exactly."""
_BATCHES = (Role.BATCH, Role.REQUESTS)
_OUTWARDS = {role: place for place, role in enumerate((*_BATCHES, Role.EXPERTS, *DATA, Role.OTHER, Role.HEADS))}
_MODEL_DIMENSIONS = frozenset(Role) - {*DATA, *_BATCHES, Role.OTHER}


class Rank(NamedTuple):
    confidence: Confidence
    threshold: Threshold


@dataclass(frozen=True)
class _Break:
    """Sizes at which a sum of products passes its limit. `grown` was the last to grow."""

    terms: Terms
    values: Values
    grown: Size | None


def risks_in(ranking: "Ranking", obligations: Sequence[ValueFits], possible: bool) -> dict[Node, Risk]:
    ranked = ((own, rank) for own in obligations if (rank := ranking.of_value(own, possible)))
    ranks = dict(islice(ranked, OVERFLOWS + 1))
    if len(ranks) > OVERFLOWS:
        raise TooLarge
    # What a wrapping value is computed from is no side table, and has to be widened with it.
    likely = (own.node for own, rank in ranks.items() if rank.confidence is Confidence.LIKELY)
    risks = {own.node: Risk(*rank, own) for own, rank in ranks.items()}

    def add_feeding(roots: Iterable[Node]) -> None:
        feeding = set(form.ancestors(roots, rising_inputs)) - risks.keys()
        for own in obligations:
            if own.node in feeding and (alone := ranking.of_value(own, possible, beside_others=False)):
                risks[own.node] = Risk(*alone, own, only_feeds=True)

    add_feeding(likely)
    # In `end - start` two wraps cancel. Widening one side alone would spoil a difference that was right.
    differences = (own.node for own in obligations if is_difference(own.node))
    uneven = [node for node in differences if any(own in risks for own in form.ancestors(node.operands, rising_inputs))]
    add_feeding(side for node in uneven for side in node.operands)
    return {own.node: risks[own.node] for own in obligations if own.node in risks}


class Ranking:
    def __init__(self, program: Program, model: SizeModel) -> None:
        self._program = program
        self.estimates = Estimates(Roles(program), model)
        self._note_stated_sizes()
        self.ranges = Supposed(program, self.estimates)
        self.layout = Layout(program, self.ranges, self.estimates)
        self._footprints = Footprints(program, self.ranges, self.estimates, self.layout)
        self._lifts_grid = model.lifts_grid
        self._grids: dict[bool, list[Cap]] = {}
        self._breaks: dict[object, _Break | None] = {}
        self._thresholds: dict[object, Threshold] = {}

    def with_grid(self, lifted: bool) -> "Ranking":
        """It shares all that has been worked out, which the grid's limit does not bear on."""
        other = copy.copy(self)
        other._lifts_grid = lifted
        return other

    def largest(self, node: Node) -> float:
        return self.estimates.total(self.layout.dense(self.estimates.of(self._reach(self.ranges.of(node)))))

    def of_value(self, obligation: ValueFits, possible: bool, beside_others: bool = True) -> Rank | None:
        if obligation.node.source in self._program.gated or _counts_programs(obligation.node):
            return None
        everywhere = self._reach(self.ranges.of(obligation.node))
        if isinstance(everywhere, int) and everywhere < obligation.limit:
            return None
        if self._may_pass(everywhere, obligation.limit) and not self._is_excused(obligation):
            for reach in self._reaches(obligation):
                if self._may_pass(reach, obligation.limit) and (
                    found := self._ordinary_break(reach, obligation, beside_others)
                ):
                    return Rank(
                        Confidence.LIKELY, self._threshold(found, reach, obligation.limit, obligation.step_bytes)
                    )
        for reach in self._reaches(obligation) if possible else ():
            if not self._is_checked(reach) and (found := self._stretched_break(reach, obligation)):
                return Rank(Confidence.POSSIBLE, self._threshold(found, reach, obligation.limit, obligation.step_bytes))
        return None

    def of_axis(self, obligation: AxisFits, possible: bool = True) -> Rank | None:
        reach = self._reach(self.ranges.of(obligation.node))
        terms = self.estimates.simplified(self.layout.dense(self.estimates.of(reach)))
        most = obligation.limit - 1
        if self.estimates.total(terms) <= most:
            return None
        caps = [*self._guards, *(cap for node, limit in obligation.held for cap in self._caps_on(node, limit))]
        if obligation.axis == 0:
            caps += self._unknown_as_one(terms)
        is_ordinary = self._grows_with_data(terms) and not self._program.is_unused
        found = self._search(self.estimates, terms, most, caps) if is_ordinary or possible else None
        if found is None:
            return None
        fits = self._search(self.estimates, terms, most, [*caps, *self._footprints.caps(terms)])
        is_likely = fits is not None and is_ordinary
        threshold = self._threshold(fits or found, reach, obligation.limit, None)
        return Rank(Confidence.LIKELY if is_likely else Confidence.POSSIBLE, threshold)

    def _unknown_as_one(self, terms: Terms) -> list[Cap]:
        """Any two sizes of unknown meaning could reach 2^32 together, which shows nothing."""
        sizes = dict.fromkeys(size for product in terms for size, power in sizes_in(product) if power > 0)
        return [Cap(frozenset({(size, 1)}), 1) for size in sizes if self.estimates.roles.of(size) is Role.OTHER]

    def _grows_with_data(self, terms: Terms) -> bool:
        """A model's own dimensions are tried long before it ships. A batch on its own is not quite enough."""
        for product, factor in terms.items():
            roles = [self.estimates.roles.of(size) for size, power in sizes_in(product) if power > 0]
            largest = self.estimates.term_size((product, factor))
            if largest > GRID_YZ_LIMIT and (not roles or Role.OTHER in roles):
                return True
            if largest > 2 * (GRID_YZ_LIMIT + 1) and not _MODEL_DIMENSIONS.issuperset(roles):
                return True
        return False

    # How large a value gets

    def _reach(self, found: object) -> Amount:
        assert isinstance(found, Range)
        return -found.low if not self.ranges.is_natural(found.high) or found.high == 0 else found.high

    def _reaches(self, obligation: ValueFits) -> Iterator[Amount]:
        """In each access that needs it. A grid is taken not to overshoot its masks by far."""
        narrow_if, seen = obligation.narrow_if, set[Amount]()
        for access in obligation.accesses or obligation.tested_by:
            conditions = [*narrow_if, *access.conditions]
            if self.ranges.allows(conditions) and not _picks_narrow(conditions):
                reach = self._reach(self.ranges.under(conditions).of(obligation.node))
                if reach not in seen:
                    seen.add(reach)
                    yield reach

    def _may_pass(self, reach: Amount, limit: int) -> bool:
        if isinstance(reach, int):
            return reach >= limit
        terms = self.estimates.of(reach)
        return self.estimates.total(self.layout.dense(terms)) > limit

    def _is_excused(self, obligation: ValueFits) -> bool:
        program = self._program
        if program.is_unused or _picks_narrow(program.guards):
            return True
        tensors = (tensor for load in obligation.guessed_loads for tensor in load.tensors)
        return any(names.usually_int64(alias) for tensor in tensors for alias in program.aliases(tensor))

    # What holds it back

    def _ordinary_break(self, reach: Amount, obligation: ValueFits, beside_others: bool) -> _Break | None:
        if self._is_checked(reach):
            return None
        terms = self.estimates.simplified(self.layout.dense(self.estimates.of(reach)))
        arguments = self._argument_caps(obligation, dense=True)
        key = (frozenset(terms.items()), obligation.limit, frozenset(arguments), beside_others, self._lifts_grid)
        if key not in self._breaks:
            given = obligation.narrow_if
            tensors = self._footprints.caps(terms, given) if beside_others else []
            found = self._search(
                self.estimates, terms, obligation.limit, [*self._guards, *self._grid, *arguments, *tensors]
            )
            is_too_large = found and tensors and self._footprints.bytes_at(found.terms, found.values, given) > GPU_BYTES
            self._breaks[key] = None if is_too_large else found
        return self._breaks[key]

    def _stretched_break(self, reach: Amount, obligation: ValueFits) -> _Break | None:
        terms = self.estimates.of(reach)
        caps = [*self._guards, *self._grid, *self._argument_caps(obligation, dense=False)]
        for shown in (self.layout.dense(terms), terms) if any(map(self.estimates.strides_in, terms)) else (terms,):
            if found := self._search(self._stretched, self.estimates.simplified(shown), obligation.limit, caps):
                return found
        return None

    @cached_property
    def _stretched(self) -> Estimates:
        return self.estimates.under(self.estimates.model.stretched())

    def _caps_on(self, node: Node, limit: float, dense: bool = True) -> Iterator[Cap]:
        reach = self._reach(self.ranges.of(node))
        terms = {} if isinstance(reach, int) else self.estimates.of(reach)
        for product, factor in (self.layout.dense(terms) if dense else terms).items():
            if product:
                yield Cap(self.estimates.cancelled(product), limit / factor)

    def _argument_caps(self, obligation: ValueFits, dense: bool) -> list[Cap]:
        large = (node for node in obligation.arguments if not isinstance(node, form.Constant))
        caps = (cap for node in large for cap in self._caps_on(node, INT32_LIMIT - 1, dense))
        return [cap for cap in caps if len(cap.product) > 1 or self.estimates.term_size((cap.product, 1)) > cap.limit]

    @cached_property
    def _stated(self) -> list[tuple[Node, int]]:
        return list(stated_limits(self._program.guards))

    def _note_stated_sizes(self) -> None:
        stated = self.estimates.stated
        for node, limit in self._stated:
            if isinstance(node, form.Input):
                stated[node.size] = min(limit, stated.get(node.size, limit))

    @cached_property
    def _guards(self) -> list[Cap]:
        return [cap for node, limit in self._stated for cap in self._caps_on(node, limit)]

    @property
    def _grid(self) -> list[Cap]:
        """No launch gets past the hardware's limits."""
        if self._lifts_grid not in self._grids:
            limits = (INT32_LIMIT - 1, *(() if self._lifts_grid else (GRID_YZ_LIMIT, GRID_YZ_LIMIT)))
            axes = zip(self._program.grid, limits, strict=False)
            self._grids[self._lifts_grid] = [cap for extent, limit in axes for cap in self._caps_on(extent, limit)]
        return self._grids[self._lifts_grid]

    @cached_property
    def _checked(self) -> set[Tensor | None]:
        """The tensors whose count of elements a guard holds within 32 bits."""
        limited = (node for node, limit in self._stated if limit <= 2**32)
        sizes = (part.size for part in form.ancestors(limited) if isinstance(part, form.Input))
        return {size.origin.tensor for size in sizes if self.estimates.roles.of(size) is Role.ELEMENTS} - {None}

    def _is_checked(self, reach: Amount) -> bool:
        sizes = (atom for atom in atoms_in([reach]) if isinstance(atom, Size)) if self._checked else ()
        tensors = {size.origin.tensor for size in sizes} - {None}
        return bool(tensors) and tensors <= self._checked

    # The smallest launch

    def _search(self, estimates: Estimates, terms: Terms, limit: int, caps: Sequence[Cap]) -> _Break | None:
        """From usual sizes, growing the data first. Failing that from nothing, growing first what holds back least."""
        if not any(terms):
            return _Break(terms, {}, None) if sum(terms.values()) >= limit else None
        if estimates.total(terms) <= limit:
            return None
        ranked = sorted(terms.items(), key=estimates.term_size, reverse=True)
        tries = [dict([term]) for term in ranked if estimates.term_size(term) > limit] or [terms]
        for some in tries:
            limits = [*caps, *(cap for product in some for cap in estimates.shared_limits(product))]
            sizes = estimates.in_order(
                iter({size for product in some for size, power in sizes_in(product) if power > 0})
            )
            limits = [cap for cap in limits if any(power > 0 and size in sizes for size, power in cap.product)]
            bound = Counter(size for cap in limits for size, _ in cap.product)
            freest = sorted(sizes, key=lambda size: (bound[size], -sizes.index(size)))
            for order, start in (
                (sizes, {size: estimates.usual(size) for size in sizes}),
                (freest, dict.fromkeys(sizes, 1.0)),
            ):
                if found := _grown(estimates, some, limit, limits, order, start):
                    return found
        return None

    def _threshold(self, found: _Break, reach: Amount, limit: int, step_bytes: int | None) -> Threshold:
        key = (reach, limit, step_bytes, found.grown, self._lifts_grid)
        if key not in self._thresholds:
            values = {size: max(round(value), 1) for size, value in found.values.items()}
            if found.grown:
                values[found.grown] = self._first_failing(reach, limit, values, found.grown)
            [(product, scale)] = self.estimates.leading(found.terms).items()
            powers = dict(sizes_in(product))
            outermost_first = sorted(
                powers, key=lambda size: (_OUTWARDS.get(self.estimates.roles.of(size), 9), size.serial)
            )
            factors = tuple(Factor(size.label, values[size], powers[size]) for size in outermost_first)
            growth = limit / (scale * value_of(product, {size: self.estimates.usual(size) for size in powers}))
            offset = limit * (step_bytes or ELEMENT_BYTES)
            self._thresholds[key] = Threshold(limit, factors, float(scale), offset, growth=growth)
        return self._thresholds[key]

    def _first_failing(self, reach: Amount, limit: int, values: dict[Size, int], grown: Size) -> int:
        """Exactly, by bisection. The estimate stands where the exact bound does not cross the limit near it."""

        def fails(candidate: int) -> bool:
            given = values | {grown: candidate}

            def value(size: Size) -> int:
                if size not in given and self.estimates.roles.of(size) is Role.STRIDE:
                    [(product, factor)] = self.estimates.leading(self.layout.stride(size)).items()
                    return round(factor * math.prod(value(inner) ** power for inner, power in sizes_in(product)))
                return given.get(size) or round(self.estimates.usual(size))

            return evaluated(reach, value) >= limit

        if next(islice(atoms_in([reach]), _MAX_ATOMS, None), None):
            return values[grown]
        low, high = values[grown] - 1, values[grown] + 1
        if fails(low) or not fails(high):
            low, high = values[grown] // 2, values[grown] * 2 + 1
            if fails(low) or not fails(high):
                return values[grown]
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if fails(middle) else (middle, high)
        return high


def _grown(
    estimates: Estimates, terms: Terms, limit: int, caps: list[Cap], order: Sequence[Size], start: Values
) -> _Break | None:
    def total() -> float:
        return sum(factor * value_of(product, values) for product, factor in terms.items())

    values: Values = {}
    for cap in caps:
        values |= estimates.favourable(cap.product)
    for product in terms:
        values |= estimates.divisors(product)
    values |= start
    if any(value_of(cap.product, values) > cap.limit for cap in caps) and any(value > 1 for value in start.values()):
        return None
    for size in order:
        room = estimates.room(size, values, caps)
        if total() <= limit or room > values[size]:
            values[size] = room
        if total() > limit * (1 + 1e-9):
            power = max(dict(product).get(size, 0) for product in terms)
            values[size] = max(values[size] * (limit / total()) ** (1 / power), 1)
            own = {size: values[size] for product in terms for size, _ in sizes_in(product)}
            return _Break(terms, own, size)
    return None


def _counts_programs(node: Node) -> bool:
    """Whether this strides over grid y or z. No launch has 2^31 programs on those."""
    counter = plain(node.left) if isinstance(node, form.Arithmetic) and node.operator is Operator.ADD else node
    first = plain(counter.first) if isinstance(counter, form.Carried) else None
    is_update = isinstance(counter, form.Carried) and node in (counter, plain(counter.following))
    return is_update and isinstance(first, form.Index) and first.axis in (form.GridAxis(1), form.GridAxis(2))


def _picks_narrow(conditions: Sequence[Condition]) -> bool:
    """Whether the project's own flag, such as `LONG_INDEXING`, says that 32 bits are enough."""
    flags = (*conditions, *(part for part in conjuncts(conditions) if part.test.is_uniform))
    return any(names.flag_means_wide(name) is (not holds) for test, holds in flags for name in test.names)
