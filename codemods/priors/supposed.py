"""Ranges as they are in a launch that makes sense: no index is negative, and each stays within what it indexes."""

from codemods.core import form
from codemods.core.form import Arithmetic, Index, Loop, Node, Program, plain
from codemods.core.integers import INT32_LIMIT, Operator
from codemods.core.ranges import Bounds, Range, Ranges, Unbounded, point
from codemods.core.sizes import Amount, Measure, Origin, Size, amount_of, atoms_in
from codemods.priors import names
from codemods.priors.estimates import Estimates, sizes_in
from codemods.priors.model import ELEMENT_BYTES, Role
from codemods.priors.roles import DATA, described

_SENTINEL = INT32_LIMIT - 1
"""A constant this large marks "none" or masks bits. It is no size."""
_BELIEVED = frozenset({*DATA, Role.HIDDEN, Role.HEADS, Role.HEAD_SIZE, Role.BATCH, Role.EXPERTS, Role.TOP_K})


class Supposed(Ranges):
    """Where a sound range gives up, this makes up a size, whose names then say how large it gets."""

    def __init__(self, program: Program, estimates: Estimates) -> None:
        super().__init__(program.guards)
        self._estimates = estimates
        self._made_up: dict[object, Amount] = {}
        for index in program.indices:
            if isinstance(index.stop, form.Input) and _is_unseen(index.stop):
                index.stop.size.add_names(index.names)
        if any(map(_is_unseen, program.grid)):
            self._fit_grid_to_masks(program)

    def _fit_grid_to_masks(self, program: Program) -> None:
        """With no grid to read, `pid * BLOCK + lanes < n` tells how far `pid` goes."""
        unseen = [self.identities.of(index) for index in program.indices if _is_unseen(index.stop)]
        contexts = [self.under(access.conditions) for access in program.accesses]
        for identity in unseen:
            stated = [context.ceilings[identity] for context in contexts if identity in context.ceilings]
            if stated:
                self.ceilings[identity] = max(stated, key=self._estimates.largest)
        self.forget()

    def _size_for(self, node: Node | Loop, role: Role | None = None, measure: Measure = Measure.SCALAR) -> Amount:
        if node not in self._made_up:
            called = node.names if isinstance(node, Node) else ()
            bits = node.type.bits or None if isinstance(node, form.Convert) and node.type and node.is_uniform else None
            called += tuple(node.tensors) if isinstance(node, form.Load) else ()
            size = Size(f"max({called[0]})" if called else "a count", called, Origin(measure, bits=bits))
            self._made_up[node] = amount_of(size)
            if role:
                self._estimates.roles.assign(size, role)
        return self._made_up[node]

    def _any(self, node: Node, role: Role | None = None, measure: Measure = Measure.SCALAR) -> Range:
        size = self._size_for(node, role, measure)
        return point(size) if node.is_uniform else Range(0, size - 1)

    def leaf(self, node: form.Input | form.Load | form.Unknown) -> Bounds:
        if isinstance(node, form.Load):
            is_small = node.type is not None and 0 < node.type.bits < 32
            return Range(0, node.type.limit - 1) if node.type and is_small else self._any(node, None, Measure.LOADED)
        if isinstance(node, form.Input) and (choices := node.size.origin.choices):
            return Range(min(choices), max(choices))
        if isinstance(node, form.Input) and node.size.origin.measure is Measure.ELEMENT_BYTES:
            return point(ELEMENT_BYTES)
        return super().leaf(node)

    def power_of_two(self, found: Range) -> Range:
        return super().power_of_two(found) if isinstance(found.high, int) else found

    def is_natural(self, low: Amount) -> bool:
        return (
            low >= 0 if isinstance(low, int) else any(factor > 0 for monomial, factor in low.terms.items() if monomial)
        )

    def truth(self, test: Node) -> bool | None:
        """A size is supposed to be at least 1, which must not decide a flag such as `causal if masked else True`."""
        found = self.of(test) if isinstance(plain(test), form.Select) else None
        is_open = isinstance(found, Range) and not isinstance(found.high, int) and self.stated_truth(test) is None
        return None if is_open else super().truth(test)

    def is_certain(self, small: Amount, large: Amount) -> bool:
        return isinstance(small, int) and isinstance(large, int) and small <= large

    def tighter(self, node: Node, own: Amount, stated: Amount) -> Amount:
        if own is stated or (isinstance(own, int) and isinstance(stated, int)):
            return min(own, stated, key=self._estimates.largest)
        if isinstance(node, Index) and _is_unseen(node.stop):
            return stated
        if isinstance(node, Index) and isinstance(node.axis, form.LaneAxis) and self._covers_row(own, stated):
            return stated
        return self._estimates.smallest(own, stated)

    def _covers_row(self, lanes: Amount, stated: Amount) -> bool:
        """A tile of unknown size that is masked on its own covers a whole row."""
        estimates = self._estimates
        if isinstance(lanes, int) or isinstance(stated, int):
            return False
        roles = [estimates.roles.of(size) for product in estimates.of(lanes) for size, _ in sizes_in(product)]
        is_plain = all(isinstance(atom, Size) for atom in atoms_in([stated])) and len(stated.terms) <= 2
        return (
            roles == [Role.TILE] and is_plain and estimates.largest(stated) <= estimates.model.limits[Role.VOCABULARY]
        )

    def repeated(self, node: Node, amount: Amount, times: Amount) -> Amount:
        """Counts that were read or summed add up to a number of rows, not to that many times the trips."""
        inner = plain(node)
        if isinstance(inner, form.Load | form.Total) or (isinstance(inner, form.Select) and amount != 1):
            return amount
        return amount * times

    def trips(self, loop: Loop) -> Amount | None:
        found = super().trips(loop)
        return self._size_for(loop, Role.TILE) if found is None else found

    def joined(self, arms: list[Bounds]) -> Bounds:
        real = [
            arm for arm in arms if not (isinstance(arm, Range) and isinstance(arm.low, int) and _is_marker(arm.low))
        ]
        return super().joined(real or arms)

    def settled(self, node: Node, found: Bounds) -> Bounds:
        if isinstance(found, Unbounded):
            return self._any(node, None if node.is_uniform or described(node.names) else Role.OTHER)
        if node.names and not isinstance(node, form.Input | form.Load) and (believed := self._by_name(node, found)):
            return believed
        if not found.is_point:
            if isinstance(found.high, int) and found.high >= _SENTINEL and _takes_bits_apart(node):
                return self._any(node, Role.ROWS)  # An index that was packed into half of a sort key.
            if not self.is_natural(found.low) and self.is_natural(found.high) and found.high != 0:
                found = Range(0, found.high)
        return super().settled(node, found)

    def _by_name(self, node: Node, found: Range) -> Range | None:
        """The settings' bound on a variable. Failing that, what the host chooses, divides or makes of unknown sizes
        is what its name says.
        """
        model = self._estimates.model
        if isinstance(found.high, int) and found.is_point:
            return None
        if not model.named.keys().isdisjoint(node.names):
            return self._any(node)
        role = described(name for name in node.names if not names.counts_blocks(name)) if node.is_uniform else None
        if role is None or role not in _BELIEVED or isinstance(found.high, int):
            return None
        terms = self._estimates.of(found.high)
        roles = {self._estimates.roles.of(size) for product in terms for size, power in sizes_in(product) if power > 0}
        largest, limit = self._estimates.total(terms), model.limits[role]
        match node:
            case form.Select() if all(isinstance(plain(arm), form.Input) for arm in (node.first, node.second)):
                is_believed = not found.is_point and largest != limit
            case Arithmetic(operator=Operator.DIVIDE | Operator.FLOOR_DIVIDE) if largest > limit:
                is_believed = True
            case _ if role is Role.ELEMENTS and role in roles:
                is_believed = largest <= model.limits[Role.ROWS]
            case _ if any(map(names.counts_tiles, node.names)):
                is_believed = largest > INT32_LIMIT
            case _:
                is_believed = roles == {Role.OTHER} if largest > limit else Role.OTHER in roles and role in DATA
        return self._any(node, role) if is_believed else None


def _is_unseen(extent: Node) -> bool:
    return isinstance(extent, form.Input) and extent.size.origin.measure is Measure.PROGRAMS


def _is_marker(constant: int) -> bool:
    return constant >= _SENTINEL or constant < 0


def _takes_bits_apart(node: Node) -> bool:
    is_bits = isinstance(node, Arithmetic) and node.operator in (Operator.AND, Operator.SUBTRACT, Operator.XOR)
    is_hash = isinstance(node, form.Wrapped) and isinstance(node.operand, Arithmetic) and node.operand.type == node.type
    return is_bits or (isinstance(node, form.Wrapped) and not is_hash)
