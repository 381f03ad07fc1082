"""What each size counts: by how it was obtained, by its names, and by its use in the launch."""

from collections.abc import Iterable, Sequence
from functools import cached_property

from codemods.core import form
from codemods.core.facts import orderings
from codemods.core.form import Arithmetic, Index, Input, Node, Program, ancestors, number, plain
from codemods.core.integers import EXACT, Operator
from codemods.core.sizes import Measure, Size
from codemods.priors import names
from codemods.priors.model import Role

DATA = (Role.ELEMENTS, Role.ROWS)
_QUOTIENTS = (Operator.DIVIDE, Operator.FLOOR_DIVIDE, Operator.SUBTRACT, Operator.SHIFT_RIGHT)


def described(called: Iterable[str]) -> Role | None:
    return next(filter(None, map(names.size_role, called)), None)


class Roles:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._known: dict[Size, Role] = {}

    def of(self, size: Size) -> Role:
        if size not in self._known:
            self._known[size] = self._role(size)
        return self._known[size]

    def assign(self, size: Size, role: Role) -> None:
        self._known[size] = role

    def named(self, name: str) -> Role | None:
        return names.size_role(name) or self._lettered(name)

    @cached_property
    def _per_head(self) -> bool:
        known = self._program.names
        if not known.isdisjoint("Hh") and not known.isdisjoint("KVDd"):
            return True
        return any(names.size_role(name) is Role.HEADS for name in known)

    def _lettered(self, name: str) -> Role | None:
        if name == "M" and self._per_head and "T" in self._program.names:
            return Role.HEAD_SIZE  # The tokens are already counted by T.
        if self._per_head and names.counts_groups(name):
            return Role.HEADS
        return names.letter_role(name, self._per_head)

    def _role(self, size: Size) -> Role:
        origin = size.origin
        lettered = next(filter(None, map(self._lettered, size.names)), None)
        match origin.measure:
            case Measure.STRIDE:
                return Role.STRIDE
            case Measure.ELEMENT_BYTES:
                return Role.SMALL
            case Measure.PROGRAMS:
                return next(filter(None, map(names.index_role, size.names)), Role.OTHER if origin.axis else Role.ROWS)
            case Measure.LOADED:
                return next(filter(None, map(names.loaded_role, size.names)), Role.ROWS)
            case Measure.PRODUCT:
                return Role.ELEMENTS if described(size.names) is Role.ELEMENTS else Role.ROWS
            case Measure.ELEMENTS:
                return self._of_whole(size, lettered)
        role = (
            self._of_dimension(size, lettered)
            if origin.measure is Measure.DIMENSION
            else self._of_scalar(size, lettered)
        )
        return self._sides.get(size, role) if role in (Role.ROWS, Role.BATCH, Role.OTHER) else role

    def _of_scalar(self, size: Size, lettered: Role | None) -> Role:
        own = described(name for name in size.names if not names.is_stride(name))
        if size.origin.is_constant:
            role = own or lettered
            return Role.TILE if role in (*DATA, Role.BATCH, Role.OTHER, None) else role or Role.TILE
        if own is Role.TILE and size.origin.bits and any(map(names.is_chunk, size.names)):
            return Role.OTHER  # No register holds a chunk whose size comes at run time.
        if not own and any(names.is_stride(name) or names.abbreviates_stride(name) for name in size.names):
            return Role.STRIDE
        if not own and size in self._counts:
            if self._is_flat(size):
                return Role.ELEMENTS if size.origin.bits == 64 and self._counts[size] else Role.ROWS
            return lettered or Role.ROWS
        return own or lettered or (Role.SETTING if size.origin.is_attribute else Role.OTHER)

    def _of_whole(self, size: Size, lettered: Role | None) -> Role:
        tensor = size.origin.tensor.names if size.origin.tensor else ()
        if (own := described(size.names)) and own is not Role.ELEMENTS:
            return own
        if any(map(names.is_per_sequence, tensor)):
            return Role.BATCH
        if lettered and {"K", "D"} & set(size.names):
            return lettered  # The length of a weight vector.
        return Role.ROWS if any(map(names.is_index_tensor, tensor)) else Role.ELEMENTS

    def _of_dimension(self, size: Size, lettered: Role | None) -> Role:
        axis, tensor, own = size.origin.axis, size.origin.tensor, described(size.names)
        rank, tensor_names = (tensor.rank or 0, tensor.names) if tensor else (0, ())
        if own is Role.HIDDEN and self._per_head and rank > 2 and "dim" in map(names.words, size.names):
            return Role.HEAD_SIZE
        if own and not (own is Role.TILE and (axis == 0 or lettered)):
            return own
        if axis == 0:
            if any(map(names.is_per_sequence, tensor_names)):
                return Role.BATCH
            if lettered in (Role.BATCH, Role.HEADS, Role.EXPERTS) and rank != 2:
                return lettered or Role.ROWS
            is_weight = "N" in size.names and {"M", "N", "K"} <= self._program.names
            return Role.HIDDEN if is_weight or {"K", "D"} & set(size.names) else Role.ROWS
        if axis is not None and axis in (-1, rank - 1):
            if any(map(names.is_page_table, tensor_names)):
                return Role.PAGES
            if lettered in (Role.VOCABULARY, Role.HEAD_SIZE, Role.EXPERTS, Role.OTHER):
                return lettered or Role.HIDDEN
            if lettered is Role.ROWS and rank != 2:
                return Role.ROWS
            return Role.HEAD_SIZE if rank > 2 and self._per_head else Role.HIDDEN
        if lettered is Role.HIDDEN and rank > 3 and self._per_head:
            return Role.ROWS
        return lettered or (Role.ROWS if axis == -2 and not rank else Role.OTHER)

    @cached_property
    def _counts(self) -> dict[Size, bool]:
        """The sizes that the programs along x share out, each with whether a program takes several."""
        extent = self._program.grid[0]
        counts = [extent]
        if isinstance(extent, Input) and extent.size.origin.measure is Measure.PROGRAMS:
            tested = (ordering for access in self._program.accesses for ordering in orderings(access.conditions))
            counts = [large for small, large, _ in tested if large.is_uniform and _rises_with_x(small)]
        sizes = (node for node in ancestors(counts, _dividends) if isinstance(node, Input))
        return {node.size: node is not plain(extent) for node in sizes if not node.size.origin.is_constant}

    def _is_flat(self, size: Size) -> bool:
        """An `n` that alone makes up a one-dimensional grid counts data, not columns."""
        others = [other for other in self._counts if other is not size and described(other.names) in (*DATA, None)]
        return not others and all(number(extent) == 1 for extent in self._program.grid[1:])

    @cached_property
    def _sides(self) -> dict[Size, Role]:
        """What one side of a tile spans, or a loop is unrolled over: no name makes that data.

        A tile with one side may hold a whole sequence.
        """
        found: dict[Size, Role] = {}
        for index in self._program.indices:
            is_side = isinstance(index.axis, form.LaneAxis) and index.axis.number > 0
            is_unrolled = index.type == EXACT and number(index.step) == 1
            for node in (
                ancestors([index.stop], _rounded) if is_unrolled or isinstance(index.axis, form.LaneAxis) else ()
            ):
                if isinstance(node, Input) and node.size.origin.is_compiled_in:
                    if is_unrolled or (node is plain(index.stop) and not described(node.size.names)):
                        found[node.size] = Role.TILE
                    elif is_side:
                        found.setdefault(node.size, Role.SETTING)
        return found


def _dividends(node: Node) -> Sequence[Node]:
    if isinstance(node, form.Select):
        return node.first, node.second
    return node.operands[:1] if isinstance(node, Arithmetic) and node.operator in _QUOTIENTS else node.operands


def _rounded(node: Node) -> Sequence[Node]:
    is_maximum = isinstance(node, Arithmetic) and node.operator is Operator.MAXIMUM
    return node.operands if is_maximum or isinstance(node, form.Unary) else ()


def _rises_with_x(position: Node) -> bool:
    def terms(node: Node) -> Sequence[Node]:
        if isinstance(node, Arithmetic):
            return node.operands if node.operator in (Operator.ADD, Operator.MULTIPLY) else ()
        return node.operands[:1] if isinstance(node, form.Convert | form.Carried) else ()

    return any(isinstance(node, Index) and node.axis == form.GridAxis(0) for node in ancestors([position], terms))
