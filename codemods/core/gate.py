"""The condition at a launch under which 32 bits give the same results as 64.

The program's sizes are what the launch site can spell. Each is taken not to be negative, and is tested for that unless
it is known. One with `choices` has no spelling, so its extremes stand for it.
"""

from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from codemods.core import form
from codemods.core.facts import conjuncts, orderings
from codemods.core.form import Access, Arithmetic, Carried, Condition, Input, Node, Select, ancestors, number, plain
from codemods.core.integers import INT32_LIMIT, Operator
from codemods.core.obligations import rising_inputs
from codemods.core.ranges import Bounds, Range, Ranges, Unbounded, point
from codemods.core.sizes import Amount, Measure, Origin, Size, amount_of, atoms_in, between, is_at_most
from codemods.core.terms import UNIT, Ceilings, NoCeiling, Terms, added, divides


class NoGate(Exception):
    """Why no condition at the launch is sure to be right."""


class Exit(NamedTuple):
    """A value whose width the gate chooses, and which has to be exact wherever its branches hold."""

    node: Node
    branches: Sequence[Condition] = ()
    is_position: bool = False
    """It is only compared with other values, so where memory decides it, it is a place in what those guard."""


@dataclass
class Gate:
    """32 bits are enough while each bound and span is below 2^31, and no signed size is negative."""

    bounds: list[Terms] = field(default_factory=list)
    spans: dict[str, list[Terms]] = field(default_factory=dict)
    """Tensors whose last offset, plus each of some margins, stands in for an address with no bound."""
    signed: list[Size] = field(default_factory=list)
    doubles_spans: bool = False
    """Some margin has no bound. No pointer is taken to stray from its tensor by more than that tensor's span."""


def unspelled() -> Size:
    """A size that is not negative, and that no condition can hold."""
    return Size("", [], Origin(Measure.LOADED), least=0)


def gate_for(
    grid: Sequence[Node],
    natural: Collection[Size],
    exits: Iterable[Exit],
    accesses: Sequence[Access] = (),
    offsets: Container[Node] = (),
    prefers_spans: bool = False,
) -> Gate:
    """`offsets` have to be exact only in the lanes where one of `accesses` takes place."""
    known = {*natural, *_launched(grid, natural)}
    prover = _Prover(prefers_spans)
    for own in exits:
        prover.exit(own, accesses)
    for access in accesses:
        prover.address(access, offsets)
    gate = prover.gate
    gate.signed = [size for size in prover.sizes if size not in known and not size.origin.choices]
    if any(terms.get(UNIT, 0) >= INT32_LIMIT for terms in gate.bounds):
        raise NoGate("32 bits may never be enough")
    gate.bounds = [terms for terms in gate.bounds if any(terms)]
    if not gate.bounds and not gate.spans:
        raise NoGate("no size at the launch decides it")
    return gate


def _launched(grid: Sequence[Node], natural: Collection[Size]) -> Iterator[Size]:
    """Nothing runs on an empty grid, so no factor of an extent is 0. Yields those whose sign follows too."""
    for extent in grid:
        factors = [node.size for node in ancestors([extent], _factors) if isinstance(node, Input)]
        for size in factors:
            size.least = max(size.least or 0, 1)
        unsure = [node for node in ancestors([extent]) if _may_be_negative(node, natural)]
        if len(unsure) == 1 and isinstance(unsure[0], Input) and _is_linear(extent, unsure[0]):
            yield unsure[0].size


def _factors(node: Node) -> Sequence[Node]:
    match node:
        case Arithmetic(operator=Operator.MULTIPLY):
            return node.operands
        case Arithmetic(operator=Operator.FLOOR_DIVIDE, left=Arithmetic(operator=Operator.ADD) as padded):
            padding = padded.right
            rounds_up = number(padding) == (number(node.right) or 0) - 1 or _is_one_below(padding, node.right)
            return (padded.left,) if rounds_up else ()
    return ()


def _is_one_below(node: Node, other: Node) -> bool:
    return form.is_difference(node) and node.operands == (other, form.ONE)


def _may_be_negative(node: Node, natural: Collection[Size]) -> bool:
    if isinstance(node, Input):
        return node.size not in natural and not node.size.origin.choices
    return isinstance(node, form.Unknown) or (number(node) or 0) < 0


def _is_linear(extent: Node, factor: Node) -> bool:
    """Whether it is a factor just once, and so cannot cancel its own sign."""

    def count(node: Node) -> int:
        return 1 if node is factor else sum(map(count, _factors(node)))

    return count(extent) == 1


class _SiteRanges(Ranges):
    def is_certain(self, small: Amount, large: Amount) -> bool:
        """The sign of a flag is not tested, so it decides nothing."""
        return isinstance(small, int) and isinstance(large, int) and small <= large

    def settled(self, node: Node, found: Bounds) -> Bounds:
        """`(n - 1) // 128 + 1` is not negative, which its terms no longer show once it is multiplied."""
        if isinstance(found, Range) and found.is_point and isinstance(node, Arithmetic):
            is_quotient = node.operator in (Operator.DIVIDE, Operator.FLOOR_DIVIDE)
            if is_quotient and any((atom.least or 0) < 0 for atom in atoms_in([found.low])):
                return point(between(None, *found))
        return super().settled(node, found)


class _IndexRanges(_SiteRanges):
    """For the parts of an address, where an index or a length `end - start` from memory is taken not to be negative."""

    def _compute(self, node: Node) -> Bounds:
        if all(isinstance(plain(part), form.Load) for part in (node.operands if form.is_difference(node) else [node])):
            return Range(0, amount_of(unspelled()))
        return super()._compute(node)


class _Part(NamedTuple):
    """Something that an address is computed from."""

    node: Node
    sign: int = 1
    is_repeated: bool = False
    """An earlier trip or another lane may have computed it."""
    is_later: bool = False
    """It has no part in the access's first trip."""


class _Prover:
    def __init__(self, prefers_spans: bool) -> None:
        self.gate, self._prefers_spans = Gate(), prefers_spans
        self.sizes: dict[Size, None] = {}
        """All whose sign a bound rests on."""
        self._exited: set[object] = set()
        self._ranges, self._indices, self._ceilings = _SiteRanges(), _IndexRanges(), Ceilings()

    def exit(self, own: Exit, accesses: Sequence[Access]) -> None:
        self._exited |= {own.node.source} - {None}
        try:
            self.bound(own.node, own.branches)
        except NoGate:
            is_loaded = own.is_position and any(isinstance(node, form.Load) for node in ancestors([own.node]))
            guarded = [access for access in accesses if is_loaded and self._depends_on(access, own.node)]
            if not is_loaded or not all(access.tensors for access in guarded):
                raise
            for tensor in (tensor for access in guarded for tensor in access.tensors):
                _keep(self.gate.spans.setdefault(tensor, []), {})

    def _depends_on(self, access: Access, node: Node) -> bool:
        """A value has a node for each way that it is broadcast, so it is known by its source."""
        return any(
            part.source is node.source for part in ancestors([access.address, *(c.test for c in access.conditions)])
        )

    def bound(self, node: Node, conditions: Sequence[Condition]) -> None:
        relevant = self._about(node, conditions)
        found = _known(self._ranges.under(relevant).of(node))
        if node.type is None or 0 < node.type.bits < 32:
            raise NoGate("a value is not a 32-bit integer")
        below = self._depth(found)
        if below and node.type.unsigned:
            raise NoGate("an unsigned value may be negative")
        above = self._ceiling(found.high)
        self._rest_on([node, *(side for ordering in orderings(relevant) for side in ordering[:2])], found)
        for terms in (above, below):
            _keep(self.gate.bounds, terms)

    def address(self, access: Access, offsets: Container[Node]) -> None:
        parts = list(_parts(access, offsets))
        for part in parts:
            for offset in _offsets_in(part.node, offsets):
                is_masked = offset is part.node and not part.is_repeated
                ways = [partial(self.bound, offset, access.conditions if is_masked else ())]
                if part.sign > 0 and access.tensors and self._is_within(offset, part.node):
                    ways.insert(0 if self._prefers_spans else 1, partial(self._span, access, part, parts))
                try:
                    ways[0]()
                except NoGate:
                    if len(ways) == 1:
                        raise
                    ways[1]()

    def _is_within(self, offset: Node, part: Node) -> bool:
        """Whether it is no larger than `part`, or is a position at which a loop over that starts or stops."""
        within = list(ancestors([part], _within))
        counters = (node for node in within if isinstance(node, form.Index))
        return offset in within or (offset.source in self._exited and offset in ancestors(counters))

    def _span(self, access: Access, own: _Part, parts: Sequence[_Part]) -> None:
        """An access is within its tensor, so a part passes the span by no more than the others take away."""
        margin: Terms = {}
        parts = [part for part in parts if own.is_later or not part.is_later]
        for part in parts if len(parts) > 1 or own.is_repeated else ():
            try:
                found = _known(self._indices.of(part.node))
                depth = self._depth(found if part.sign > 0 else Range(-found.high, -found.low))
            except NoGate:
                if part.sign < 0:
                    raise
                self.gate.doubles_spans = True
                continue
            if depth and part.is_repeated and part.sign < 0:
                raise NoGate("a loop may take a pointer outside its tensor and back")
            self.gate.doubles_spans |= bool(depth) and part.is_repeated
            self._rest_on([part.node], point(found.low))
            margin = added(margin, depth)
        if own.node.type is None or own.node.type.bits < 32:
            raise NoGate("an offset is not a 32-bit integer")
        for tensor in access.tensors:
            _keep(self.gate.spans.setdefault(tensor, []), margin)

    def _about(self, node: Node, conditions: Sequence[Condition]) -> list[Condition]:
        """The comparisons that share an index with `node`. Others would only bring more sizes to test."""

        def varying(root: Node) -> set[int]:
            return {self._ranges.identities.of(part) for part in ancestors([root]) if not part.is_uniform}

        own = varying(node)
        comparisons = (condition for condition in conjuncts(conditions) if any(orderings([condition])))
        return [condition for condition in comparisons if not own.isdisjoint(varying(condition.test))]

    def _rest_on(self, nodes: Iterable[Node], found: Range) -> None:
        sizes = [node.size for node in ancestors(nodes, _bounding_inputs) if isinstance(node, Input)]
        sizes += sorted((atom for atom in atoms_in(found) if isinstance(atom, Size)), key=lambda size: size.serial)
        self.sizes |= dict.fromkeys(size for size in sizes if size.origin.measure is not Measure.LOADED)

    def _depth(self, found: Range) -> Terms:
        """How far below 0 it can be."""
        return {} if is_at_most(0, found.low) else self._ceiling(-found.low)

    def _ceiling(self, amount: Amount) -> Terms:
        try:
            terms = self._ceilings.of(amount)
        except NoCeiling as reason:
            raise NoGate(str(reason)) from None
        total: Terms = {}
        for product, factor in terms.items():
            for size, power in product:
                assert isinstance(size, Size)
                if size.origin.measure is Measure.LOADED:
                    raise NoGate("the launch cannot spell a size")
                if choices := size.origin.choices:
                    factor *= (max(choices) if power > 0 else max(min(choices), 1)) ** power
                    product -= {(size, power)}
            total = added(total, {product: factor})
        return total


def _within(node: Node) -> Sequence[Node]:
    """The operands that are no larger than a node, in an address whose terms are not negative."""
    takes_constant = form.is_difference(node) and number(node.operands[1]) is not None
    return node.operands[:1] if takes_constant else rising_inputs(node)


def _known(found: Bounds) -> Range:
    if isinstance(found, Unbounded):
        raise NoGate(found.reason)
    return found


def _bounding_inputs(node: Node) -> Sequence[Node]:
    """A flag bounds nothing, and may be no number."""
    match node:
        case Select():
            return node.first, node.second, *_compared(node.condition)
        case Carried():
            driver = [node.loop.counter] if node.loop.counter else _compared(node.loop.condition or form.ONE)
            return *node.operands, *driver
        case Arithmetic(operator=Operator.EQUAL | Operator.BOTH | Operator.EITHER) | form.Not():
            return ()
    return node.operands


def _compared(test: Node) -> list[Node]:
    found = orderings([Condition(test), Condition(test, False)])
    return [side for ordering in found if ordering.gap for side in ordering[:2]]


def _parts(access: Access, offsets: Container[Node]) -> Iterator[_Part]:
    """The terms of the wide sum that an address is, on any path."""
    pending, seen = [_Part(access.address)], set[_Part]()
    while pending:
        part = pending.pop()
        if part in seen:
            continue
        seen.add(part)
        match node := part.node:
            case _ if node in offsets:
                yield part
            case Arithmetic(operator=Operator.ADD | Operator.SUBTRACT) if node.type and node.type.bits == 64:
                right_sign = part.sign if node.operator is Operator.ADD else -part.sign
                pending += part._replace(node=node.right, sign=right_sign), part._replace(node=node.left)
            case Select():
                pending += part._replace(node=node.second), part._replace(node=node.first)
            case Carried():
                again = part._replace(is_repeated=True, is_later=part.is_later or node.loop in access.steady_in)
                seen.add(again)
                pending += again._replace(node=node.following), part._replace(node=node.first)
            case form.Convert() if plain(node) in offsets or isinstance(plain(node), Arithmetic):
                pending.append(part._replace(node=node.operand))
            case _ if not isinstance(node, form.Pointer):
                yield part


def _offsets_in(part: Node, offsets: Container[Node]) -> list[Node]:
    behind = ancestors([part], lambda node: () if node in offsets else node.operands)
    return [node for node in behind if node in offsets]


def _keep(kept: list[Terms], new: Terms) -> None:
    if not any(_covers(other, new) for other in kept):
        kept[:] = [*(other for other in kept if not _covers(new, other)), new]


def _covers(large: Terms, small: Terms) -> bool:
    spare = dict(large)
    for product, factor in sorted(small.items(), key=lambda term: -len(term[0])):
        fitting = [own for own, room in spare.items() if room >= factor and divides(product, own)]
        if not fitting:
            return False
        spare[min(fitting, key=len)] -= factor
    return True
