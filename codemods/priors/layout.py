"""How a launch's tensors lie in memory if they are dense: what each stride comes to, and how much each tensor holds."""

from collections.abc import Sequence
from functools import cached_property

from codemods.core.form import Access, Condition, Program
from codemods.core.ranges import Range, Ranges
from codemods.core.sizes import Measure, Origin, Size, atoms_in
from codemods.core.terms import UNIT, Product, Terms, added, times
from codemods.priors import names
from codemods.priors.estimates import Estimates, sizes_in
from codemods.priors.model import Role

_MAX_RANK = 16


class Layout:
    def __init__(self, program: Program, ranges: Ranges, estimates: Estimates) -> None:
        self._program, self._ranges, self._estimates = program, ranges, estimates
        self._strides: dict[Size, Terms] = {}

    @cached_property
    def _addresses(self) -> dict[Access, Terms]:
        return {access: self._address(access) for access in self._program.accesses}

    def _address(self, access: Access, given: Sequence[Condition] = ()) -> Terms:
        """The largest offset that the launch can reach."""
        conditions = [*given, *access.conditions]
        if not self._ranges.allows(conditions):
            return {}
        reach = self._ranges.under(conditions).of(access.address)
        return self._estimates.of(reach.high) if isinstance(reach, Range) else {}

    def footprint(self, access: Access, given: Sequence[Condition]) -> Terms:
        return self.dense(self._address(access, given))

    def dense(self, terms: Terms) -> Terms:
        """With each stride as the product of the dimensions inside it."""
        if not any(map(self._estimates.strides_in, terms)):
            return terms
        total: Terms = {}
        for product, factor in terms.items():
            strides = self._estimates.strides_in(product)
            part: Terms = {frozenset(item for item in product if item[0] not in strides): factor}
            for stride, power in sizes_in(product):
                for _ in range(power if stride in strides else 0):
                    part = times(part, self.stride(stride))
            total = added(total, part)
        return self._estimates.kept(total)

    def stride(self, stride: Size) -> Terms:
        if stride not in self._strides:
            self._strides[stride] = {UNIT: 1}
            self._strides[stride] = self._from_shape(stride) or self._from_addresses(stride)
        return self._strides[stride]

    def _from_shape(self, stride: Size, needs_names: bool = True) -> Terms | None:
        """Dimensions that the host never names say less than the kernel's addresses do."""
        dense = self._program.dense_strides.get(stride)
        found = self._ranges.of(dense) if dense else None
        if not isinstance(found, Range):
            return None
        is_named = all(atom.names for atom in atoms_in([found.high]) if isinstance(atom, Size))
        return self.dense(self._estimates.of(found.high)) if is_named or not needs_names else None

    def _from_addresses(self, stride: Size) -> Terms:
        """All that the kernel adds to the same pointer at a finer step."""
        estimates, inner, is_alone, is_open = self._estimates, [Terms({UNIT: 1})], True, False
        for access, address in self._addresses.items():
            if any(stride in estimates.strides_in(product) for product in address):
                is_alone &= all(estimates.strides_in(product) <= {stride} for product in address)
                is_open |= access.escapes
                finer = self._finer(address, stride)
                inner.append(self._in_steps(self.dense(finer), address, stride))
        seen = max(inner, key=estimates.total)
        roles = [estimates.roles.of(size) for product in seen for size, _ in sizes_in(product)]
        called = [*stride.names, *(stride.origin.tensor.names if stride.origin.tensor else ())]
        is_open |= stride.origin.is_sliced and stride.origin.axis == 0
        is_hidden = (is_open or (not roles and stride.origin.bits is not None)) and not _is_innermost(stride)
        if any(map(names.is_page_table, called)) and (is_hidden or estimates.total(seen) > 1):
            return min([self._like(stride, Role.PAGES), *([] if is_hidden else [seen])], key=estimates.total)
        if is_alone and roles == [Role.TILE]:
            return self._like(stride, Role.HIDDEN)  # One tile of unknown size covers the row.
        if is_hidden:
            is_head = names.stride_depth(stride.names[0]) in (0, 1) if stride.names else False
            return max(seen, self._like(stride, Role.HEAD_SIZE if is_head else Role.HIDDEN), key=estimates.total)
        return seen if estimates.total(seen) > 1 else self._from_shape(stride, needs_names=False) or seen

    def _finer(self, address: Terms, stride: Size) -> Terms:
        def is_finer(product: Product) -> bool:
            return all(_depth(other) < _depth(stride) for other in self._estimates.strides_in(product))

        return {product: factor for product, factor in address.items() if is_finer(product)}

    def _in_steps(self, extent: Terms, address: Terms, stride: Size) -> Terms:
        """An address in bytes multiplies a stride in elements by their size, and its inner offsets too."""
        scale = min(factor for product, factor in address.items() if stride in self._estimates.strides_in(product))
        unit = min(scale, min(extent.values(), default=1))
        return times(extent, {UNIT: 1 / unit}) if unit > 1 else extent

    def _like(self, stride: Size, role: Role) -> Terms:
        size = Size(stride.spelling, stride.names, Origin(bits=stride.origin.bits))
        self._estimates.roles.assign(size, role)
        return {frozenset({(size, 1)}): 1}


def _is_innermost(stride: Size) -> bool:
    origin = stride.origin
    return origin.measure is Measure.STRIDE and _depth(stride)[0] == -(_MAX_RANK - 1)


def _depth(stride: Size) -> tuple[int, int]:
    """Greater for an outer axis: by the tensor's own order, or else by name, or else as listed, outer ones first."""
    axis, tensor = stride.origin.axis, stride.origin.tensor
    if axis is not None:
        rank = (tensor and tensor.rank) or _MAX_RANK
        is_unit = tensor is not None and axis == tensor.unit_axis
        return -(_MAX_RANK - 1) if is_unit else -(axis % rank + _MAX_RANK - rank), -stride.origin.place
    return 0, -stride.origin.place
