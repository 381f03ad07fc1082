"""Which of a kernel's values a gate has to bound.

Sums and products are exact modulo 2^32, so a value has to fit only where it leaves them: at a pointer, a 64-bit
operand, a division, a comparison or any other use.
"""

from collections.abc import Collection, Iterator

from codemods.core import form
from codemods.core.gate import Exit, Gate, gate_for
from codemods.core.integers import INT32, Operator
from codemods.triton.addresses import Addresses, arms
from codemods.triton.effects import Effects
from codemods.triton.gate_site import SiteBinding
from codemods.triton.gate_tensors import picks_variant
from codemods.triton.launches import Launch
from codemods.triton.lowering import Lowering, View
from codemods.triton.twins import Twins
from codemods.triton.values import Access, Op, Value, ancestors, before_loads

_GROWING = frozenset({Op.ADD, Op.SUB, Op.MUL, Op.SHL, Op.SUM})
_MODULAR = frozenset({Op.ADD, Op.SUB, Op.MUL, Op.SAME, Op.CARRIED})
_COMPARING = frozenset({Op.COMPARE, Op.MIN, Op.MAX, Op.COUNTER, Op.BLOCK_INDEX})
_READS = frozenset({Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.CDIV, Op.MOD, Op.ARANGE, Op.COUNTER, Op.LOAD, Op.BLOCK})


class GatedLaunch(Lowering):
    """A kernel under the text of one launch site. The gate chooses the width of the `changed` values."""

    def __init__(self, addresses: Addresses, launch: Launch, effects: Effects, changed: Collection[Value]) -> None:
        self.flow, self.effects, self.changed = addresses.flow, effects, changed
        always = [value for value in self.flow.values if value.op in _READS and not picks_variant(value.guard)]
        read = set(ancestors(always, lambda v: v.args if v.op in _READS or v.op is Op.SAME else ()))
        optional = {name for name, parameter in self.flow.parameters.items() if parameter not in read}
        lengths = (v.args[1].origin for v in always if v.op is Op.ARANGE and v.args[0].origin.number == 0)
        self.site = SiteBinding(launch, optional, [length.data for length in lengths if length.op is Op.PARAM])
        super().__init__(addresses, self.site)
        grown = [value for value in self.flow.values if value in changed and self._can_wrap(value)]
        self._wrapping = set(ancestors(grown, lambda v: [u for u in effects.users[v] if self._carries(v, u)]))
        self._twins = Twins(addresses, self._wrapping)
        self._offsets: set[form.Node] = set()

    def gate(self, prefers_spans: bool) -> Gate:
        accesses = [self.access(access) for access in self.flow.accesses]
        exits = [Exit(node, self.conditions(value.guard), self._is_position(value)) for value, node in self._exits()]
        return gate_for(self.site.grid, self.site.natural, exits, accesses, self._offsets, prefers_spans)

    def _is_position(self, value: Value) -> bool:
        uses = (user for user in self.effects.users[value] if not self._carries(value, user))
        return value.op is Op.COUNTER or all(user.op in _COMPARING or self._only_addresses(user) for user in uses)

    def node(self, value: Value, view: View = View()) -> form.Node:  # noqa: B008
        node = super().node(value, view)
        if value in self._wrapping:
            self._offsets.add(node)
        return node

    def access(self, access: Access, view: View = View()) -> form.Access:  # noqa: B008
        """One tensor's size speaks for its twins. A pointer that was cast or loaded does not count in elements."""
        lowered, behind = super().access(access, view), ancestors([access.address], before_loads)
        if (twin := self._twins.first(access)) is not access:
            lowered.tensors = self.addresses.bases(twin.address)
        if any(value.op in (Op.CAST, Op.OPAQUE, Op.LOAD) and value in self.addresses.pointers for value in behind):
            lowered.tensors = ()
        lowered.steady_in = [self._loops[counter] for counter in _steady_loops(access) if counter in self._loops]
        return lowered

    def _arithmetic(self, value: Value, left: form.Node, right: form.Node) -> form.Node:
        """A block pointer's shape only leaves lanes out, so it takes no address lower."""
        is_boundary = value.op is Op.MIN and value.syntax is None
        return left if is_boundary else super()._arithmetic(value, left, right)

    def _can_wrap(self, value: Value) -> bool:
        is_cut_down = value.op is Op.CAST and value.args[0] not in self.changed
        return value.op in _GROWING or is_cut_down

    def _carries(self, value: Value, user: Value) -> bool:
        return user in self.changed and (user.op in _MODULAR or value in arms(user))

    def _exits(self) -> Iterator[tuple[Value, form.Node]]:
        addressed = set(ancestors([access.address for access in self.flow.accesses], before_loads))
        for value in (value for value in self.flow.values if value in self.changed):
            node = self.node(value)
            if value.op is Op.CDIV and isinstance(node, form.Arithmetic):
                yield value, node.left
            elif value.op is Op.COUNTER and isinstance(node, form.Index):
                yield value, form.Arithmetic(INT32, Operator.ADD, node, node.step)
            if value in self._wrapping:
                uses = (user for user in self.effects.users[value] if not self._carries(value, user))
                if not all(user in addressed and self._only_addresses(user) for user in uses):
                    yield value, node

    def _only_addresses(self, user: Value) -> bool:
        pointers = self.addresses.pointers
        later = ancestors([user], lambda v: () if v in pointers else self.effects.users[v])
        return all(v.op in _MODULAR or v.op in (Op.CAST, Op.MERGE, Op.BLOCK) for v in later)


def _steady_loops(access: Access) -> Iterator[Value]:
    """The counters of the loops whose trips do not decide whether it takes place. A block pointer masks itself."""
    if any(value.op is Op.BLOCK for value in ancestors([access.address], before_loads)):
        return
    for depth, (counter, _) in enumerate(access.guard):
        deciding = ancestors([*(test for test, _ in access.guard[depth + 1 :]), *filter(None, [access.mask])])
        if counter.op is Op.COUNTER and not any(_changes_with(counter, value) for value in deciding):
            yield counter


def _changes_with(counter: Value, value: Value) -> bool:
    is_read_anew = value.op in (Op.LOAD, Op.OPAQUE) and (counter, True) in value.guard
    return value is counter or is_read_anew or (value.op is Op.CARRIED and value.data is counter)
