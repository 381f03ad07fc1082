"""How large each integer of a kernel gets in one launch, under the size model.

These are estimates that decide what to report. No rewrite is safe because of one.
"""

import math
from collections.abc import Iterable
from functools import cached_property, reduce

from codemods import names
from codemods.polynomial import Polynomial, Product, divides
from codemods.sizes import INT32_LIMIT, Dimension, Magnitude, Role, SizeModel
from codemods.triton import tensors
from codemods.triton.addresses import Addresses, arms, steps
from codemods.triton.launches import Launch
from codemods.triton.roles import Roles, compiled_in
from codemods.triton.stated import stated_limits
from codemods.triton.strides import stride_order, stride_source
from codemods.triton.tiles import splits_tiles, tile_starts
from codemods.triton.values import Condition, Op, Symbol, Value, ancestors, comparisons, is_uniform
from codemods.triton.widths import cast_target

_MAX_TERMS = 4
# A constant this large marks "none" or masks bits. It is no size.
_SENTINEL = INT32_LIMIT - 1
_NARROW_TYPES = {"bool": 1, "int8": 2**7, "uint8": 2**8, "int16": 2**15, "uint16": 2**16}
ZERO: Magnitude = Polynomial({})
ONE: Magnitude = Polynomial.number(1)


class Bounds:
    def __init__(self, addresses: Addresses, launch: Launch, wide: set[Value], model: SizeModel) -> None:
        self.addresses, self.launch, self.wide, self.model = addresses, launch, wide, model
        self.roles = Roles(launch)
        self._dimensions: dict[object, Dimension] = {}
        self._sizes: dict[Product[Dimension], float] = {}
        self._known: dict[Value, Magnitude] = {}
        self._strides: dict[str, Magnitude] = {}
        self._stated = stated_limits(launch, addresses.flow)
        self._tuned = {
            launch.arguments[name]: max(numbers)
            for name in launch.arguments
            if (numbers := [n for config in launch.configs if name in config and (n := config[name].number)])
        }
        self._laid_out = False

    def largest(self, value: Value) -> float:
        return self._size(self.of(value))

    def leading(self, magnitude: Magnitude) -> tuple[Product[Dimension], float]:
        return max(magnitude.terms.items(), key=self._term_size, default=(frozenset(), 1))

    def of(self, value: Value) -> Magnitude:
        if value not in self._known:
            # The sizes of a grid are host values, and need nothing of the kernel's addresses.
            if value.function and not self._laid_out:
                self._laid_out = True
                self._lay_out_strides()
            # A value that a loop computes from itself is as large as it starts, until that is worked out.
            self._known[value] = ZERO
            magnitude = self._compute(value)
            # What a name holds has been pruned already.
            magnitude = magnitude if value.op is Op.SAME else self._prune(magnitude)
            if value.function and value in self._tile_starts and self._size(magnitude) > self.model.limits[Role.ROWS]:
                magnitude = self._along_one_axis(value, magnitude)
            if value in self._stated and value.op is not Op.SYMBOL:
                magnitude = self._smaller(magnitude, Polynomial.number(self._stated[value]))
            self._known[value] = self.model.bounded(_names(value), magnitude) if self.model.named else magnitude
        return self._known[value]

    def _term_size(self, term: tuple[Product[Dimension], float]) -> float:
        product, factor = term
        if product not in self._sizes:
            self._sizes[product] = self.model.largest_product(product)
        return self._sizes[product] * factor

    def _size(self, magnitude: Magnitude) -> float:
        return sum(map(self._term_size, magnitude.terms.items()))

    def _smaller(self, *magnitudes: Magnitude) -> Magnitude:
        return min(magnitudes, key=self._size)

    def _larger(self, *magnitudes: Magnitude) -> Magnitude:
        if any(_strides_in(product) for magnitude in magnitudes for product in magnitude.terms):
            return reduce(Polynomial.join, magnitudes)
        return max(magnitudes, key=self._size)

    def _dimension(self, owner: object, role: Role, limit: float = math.inf) -> Magnitude:
        return Polynomial.of(self._dimensions.setdefault(owner, Dimension(role, limit)))

    def _prune(self, magnitude: Magnitude) -> Magnitude:
        """Drop the terms that only pick a place within a larger one, as `col` does in `row * cols + col`."""
        if len(magnitude.terms) < 2:
            return magnitude
        kept: dict[Product[Dimension], float] = {}
        for product, factor in sorted(magnitude.terms.items(), key=lambda t: (-self._term_size(t), -len(t[0]))):
            peers = [other for other in kept if _strides_in(other) == _strides_in(product)]
            inside = any(
                factor <= kept[other] and (divides(product, other) or _both_rows(product, other)) for other in peers
            )
            if not inside and len(peers) < _MAX_TERMS:
                kept[product] = factor
        return Polynomial(kept)

    def _compute(self, value: Value) -> Magnitude:
        args = value.args
        match value.op:
            case Op.SAME if value.guard and value.syntax and (limits := list(_guarded(value, value.guard))):
                return self._smaller(self.of(args[0]), *map(self.of, limits))
            case Op.SAME | Op.POW2 | Op.BLOCK | Op.BLOCK_INDEX:
                return self.of(args[0])
            case Op.CONST:
                return Polynomial.number(value.data if isinstance(value.data, int) else 0)
            case Op.PARAM:
                if value in self.addresses.pointers:
                    return ZERO
                return self._strides.get(value.data) or self.of(self.launch.arguments[value.data])
            case Op.SYMBOL:
                return self._symbol(value)
            case Op.STRIDE:
                dense = tensors.dense_stride(value)
                return self.of(dense) if dense else self._dimension(value, Role.OTHER)
            case Op.PID | Op.PROGRAMS:
                return self._programs(value.data, value.guard)
            case Op.ARANGE:
                return self._lanes(value)
            case Op.LOAD:
                return self._loaded(value)
            case Op.CAST:
                limit = max(_NARROW_TYPES.get(name, math.inf) for name in cast_target(value))
                return (
                    self.of(args[0]) if limit == math.inf else self._smaller(self.of(args[0]), Polynomial.number(limit))
                )
            case Op.ADD | Op.OR:
                return self.of(args[0]) + self.of(args[1])
            case Op.SUB if (args[0].number or 0) >= _SENTINEL:
                return self.of(args[1])
            case Op.SUB:
                return self.of(divisor) if (divisor := _remainder_of(value)) else self._larger(*map(self.of, args))
            case Op.MUL:
                return self._product(*args)
            case Op.DIV | Op.CDIV:
                return self._quotient(self.of(args[0]), args[1])
            case Op.AND if any((arg.number or 0) >= _SENTINEL for arg in args):
                return self._dimension(value, Role.ROWS)  # An index that was packed into half of a sort key.
            case Op.MOD | Op.MIN | Op.AND:
                # `x & ~15` and `x & -16` round down: a negative mask bounds nothing.
                usable = [arg for arg in args if (arg.number or 0) >= 0 and arg.origin.op is not Op.NOT]
                return self._smaller(*map(self.of, usable or args))
            case Op.MAX:
                return self._larger(*map(self.of, args))
            case Op.SHL | Op.SHR:
                bits = min(args[1].number or (8 if value.op is Op.SHL else 0), 64)
                return self.of(args[0]) * Polynomial.number(2.0 ** (bits if value.op is Op.SHL else -bits))
            case Op.COMPARE | Op.IS_NONE | Op.NOT:
                return ONE
            case Op.MERGE | Op.WHERE:
                narrow = [arm for arm in arms(value) if arm not in self.wide] if value.op is Op.MERGE else []
                real = [arm for arm in narrow or arms(value) if (arm.number or 0) < _SENTINEL]
                return self._larger(ZERO, *map(self.of, real))
            case Op.COUNTER:
                return self._larger(self.of(args[0]), self.of(args[1]))
            case Op.CARRIED:
                return self._carried(value)
            case Op.SUM:
                summed = self.of(args[0])
                return summed if self._size(summed) > 1 else self._dimension(value, Role.TILE)
        return self._dimension(value, self.roles.named(value.name) or Role.OTHER)

    def _symbol(self, value: Value) -> Magnitude:
        symbol: Symbol = value.data
        if value in self._tuned:
            return Polynomial.number(self._tuned[value])
        if symbol.equals:
            return self.of(symbol.equals)
        return self._dimension(symbol, self._role(value), self._stated.get(value, math.inf))

    def _role(self, size: Value) -> Role:
        role = self.roles.of(size.data)
        if role not in (Role.ROWS, Role.BATCH, Role.OTHER):
            return role
        return self._compiled_in.get(size.data, role)

    @cached_property
    def _compiled_in(self) -> dict[Symbol, Role]:
        return compiled_in(self.addresses.flow, self.launch)

    def _product(self, left: Value, right: Value) -> Magnitude:
        product = self.of(left) * self.of(right)
        if self._size(product) > INT32_LIMIT:
            for index, step in ((left, self.of(right)), (right, self.of(left))):
                if _roles(step) == [Role.PAGES]:
                    # A page table has a row for each request, however many tokens look it up.
                    return self._smaller(product, self._dimension((index, Role.PAGES), Role.REQUESTS) * step)
                if (
                    index.origin.op is Op.PID
                    and index.origin.data
                    and self._size(step) * self.model.grid_limit < INT32_LIMIT
                ):
                    return step * Polynomial.number(self.model.grid_limit)
        return product

    @cached_property
    def _tile_starts(self) -> dict[Value, Value | None]:
        if not splits_tiles(self.addresses.flow):
            return {}
        return tile_starts(self.addresses.flow, [(small, limits[0]) for small, limits in self._limits.items()])

    def _along_one_axis(self, value: Value, magnitude: Magnitude) -> Magnitude:
        rows, limit = self._dimension((value, Role.ROWS), Role.ROWS), self._tile_starts[value]
        if limit is None:
            return magnitude if Role.ELEMENTS in _roles(magnitude) else rows
        return self._smaller(magnitude, self._larger(self.of(limit), rows))

    def _quotient(self, dividend: Magnitude, divisor: Value) -> Magnitude:
        return dividend if divisor.origin.op is Op.LOAD else dividend.over(*self.leading(self.of(divisor)))

    @cached_property
    def _limits(self) -> dict[Value, list[Value]]:
        """What each value is tested to be below, anywhere in the kernel."""
        found: dict[Value, list[Value]] = {}
        for value in self.addresses.flow.values:
            if value.op is Op.COMPARE:
                for holds in (True, False):
                    for small, large, strictly in comparisons(value, holds):
                        if strictly and is_uniform(large):
                            found.setdefault(small, []).append(large)
        return found

    def _programs(self, axis: int, guard: Iterable[Condition]) -> Magnitude:
        size = self.launch.size_under(axis, guard)
        count = self.of(size) if size else self._programs_from_masks(axis)
        if axis == 0 or self.model.grid_limit == math.inf:
            return count
        product, factor = self.leading(count)
        giant = next((d for d, power in product if power == 1 and d.role in (Role.ROWS, Role.ELEMENTS)), None)
        if giant is None or any(power < 0 and d.role is not Role.TILE for d, power in product):
            return count
        # The hardware refuses a longer y or z, so no launch gets as far as the size model allows.
        tile = self.model.limits[Role.TILE] if any(power < 0 for _, power in product) else 1
        capped = self._dimension((giant, axis), giant.role, min(giant.limit, self.model.grid_limit * tile / factor))
        return Polynomial({product: factor}).over(frozenset({(giant, 1)}), 1) * capped

    def _programs_from_masks(self, axis: int) -> Magnitude:
        """With no grid to read, `pid * BLOCK + lanes < n` tells how far `pid` goes, and failing that its name."""
        for small, limits in self._limits.items():
            for term in ancestors(
                [small], lambda v: v.args if v.op in (Op.ADD, Op.SAME) else v.args[:1] * (v.op is Op.CAST)
            ):
                factors = [arg.origin for arg in term.args] if term.op is Op.MUL else [term]
                if any(factor.op is Op.PID and factor.data == axis for factor in factors):
                    tiles = [factor for factor in factors if factor.op is not Op.PID]
                    if all(map(is_uniform, tiles)):
                        limit = self._larger(*map(self.of, limits))
                        if axis == 0 and _roles(limit) == [Role.OTHER]:
                            limit = self._dimension((Op.PID, axis), Role.ROWS)
                        return reduce(self._quotient, tiles, limit)
        called = [v.name for v in self.addresses.flow.values if v.op is Op.PID and v.data == axis]
        role = next(filter(None, map(names.index_role, called)), Role.ROWS if axis == 0 else Role.OTHER)
        return self._dimension((Op.PID, axis), role)

    def _lanes(self, value: Value) -> Magnitude:
        count = self.of(value.args[1])
        if any(d.role is Role.TILE for product in count.terms for d, _ in product):
            # A tile of unknown size that is masked on its own covers a whole row.
            whole = [self.of(limit) for limit in self._limits.get(value, ()) if limit.op is Op.PARAM]
            return self._larger(count, *(m for m in whole if self._size(m) <= self.model.limits[Role.VOCABULARY]))
        return count

    def _loaded(self, value: Value) -> Magnitude:
        if limits := [self.of(limit) for limit in self._limits.get(value, ()) if not limit.constexpr]:
            limit = self._larger(*limits)
            if all(d.role is not Role.OTHER for product in limit.terms for d, _ in product) and self._size(limit) > 1:
                return self._smaller(limit, self._dimension((value, Role.ROWS), Role.ROWS))
        aliases = self.addresses.flow.aliases(value, (Op.SAME, Op.CAST, Op.MERGE))
        called = [*(alias.name for alias in aliases), *self.addresses.bases(value.args[0])]
        return self._dimension(value, next(filter(None, map(names.loaded_role, called)), Role.ROWS))

    def _carried(self, value: Value) -> Magnitude:
        first = self._known[value] = self.of(value.args[0])
        increments = steps(value)
        if increments is None:
            return self._larger(first, self.of(value.args[1]))
        if value.data.op is not Op.COUNTER:
            for small, large, _ in comparisons(value.data):
                if small is value:
                    return self.of(large)
        total = first
        for step, _, inner in increments:
            # Counts that were read or summed add up to a number of rows, not to that many times the trips.
            counted = step.origin.op in (Op.LOAD, Op.SUM) or (step.origin.op is Op.CAST and self._is_loaded(step))
            total += (
                self.of(step)
                if counted
                else reduce(lambda m, loop: m * self.trips(loop), (value.data, *inner), self.of(step))
            )
        return total

    def _is_loaded(self, value: Value) -> bool:
        return value.origin.args[0].origin.op in (Op.LOAD, Op.SUM)

    def trips(self, loop: Value) -> Magnitude:
        if loop.op is Op.COUNTER:
            return self._quotient(self.of(loop), loop.args[2])
        for small, large, _ in comparisons(loop):
            if small.op is Op.CARRIED and (increments := steps(small)):
                return self._quotient(self.of(large), increments[0][0])
        return self._dimension(loop, Role.TILE)

    def _lay_out_strides(self) -> None:
        """A stride is the product of the dimensions inside it. Where the host hides those, the kernel's own
        addresses show them: all that it adds to the same pointer at a finer step."""
        order = stride_order(self.addresses, self.launch)
        marks = {name: Dimension(Role.STRIDE) for name in order}
        self._strides = {name: Polynomial.of(mark) for name, mark in marks.items()}
        offsets = [self.of(access.address) for access in self.addresses.flow.accesses] if order else []
        solved: dict[Dimension, Magnitude] = {}
        for name in order:
            mark, source = marks[name], stride_source(self.launch.arguments[name])
            using = [offset for offset in offsets if any(mark in _strides_in(product) for product in offset.terms)]
            seen = self._larger(ONE, *(self._substitute(o, solved, set(marks.values()) - set(solved)) for o in using))
            alone = all(_strides_in(product) <= {mark} for offset in using for product in offset.terms)
            if alone and _roles(seen) == [Role.TILE]:
                seen = self._dimension((name, Role.TILE), Role.HIDDEN)  # One tile of unknown size covers the row.
            solved[mark] = self._stride(name, source, seen)
        self._known = {}
        self._strides = {name: solved[mark] + self._unusual(name) for name, mark in marks.items()}

    def _substitute(self, offset: Magnitude, solved: dict[Dimension, Magnitude], outer: set[Dimension]) -> Magnitude:
        total = ZERO
        for product, factor in offset.terms.items():
            if not _strides_in(product) & outer:
                rest: Magnitude = Polynomial({frozenset(item for item in product if item[0] not in solved): factor})
                total += reduce(lambda m, mark: m * solved[mark], _strides_in(product), rest)
        return self._prune(total)

    def _stride(self, name: str, source: Value | None, seen: Magnitude) -> Magnitude:
        tensor = source.args[0].data if source else None
        dense = tensors.dense_stride(source) if source else None
        sizes = [v.data for v in ancestors([dense] if dense else []) if v.op is Op.SYMBOL]
        if dense and all(size.names or size.equals for size in sizes):
            return self.of(dense)
        if any(map(names.is_page_table, [name, *(tensor.names if tensor else ())])) and self._size(seen) > 1:
            return self._smaller(seen, self._dimension(name, Role.PAGES))
        return self.of(dense) if dense and self._size(seen) <= 1 else seen

    def _unusual(self, name: str) -> Magnitude:
        """What a stride may be beyond its dense value: anything, for a tensor that may be a view."""
        is_free = self.model.limits[Role.STRIDE] > 1 and self.is_view_stride(name)
        return self._dimension(("view", name), Role.STRIDE) if is_free else ZERO

    def is_view_stride(self, name: str) -> bool:
        """Whether a parameter is a stride of a tensor that is not known to be dense."""
        source = stride_source(self.launch.arguments[name])
        return name in self._strides and not (source and (source.args[0].data.contiguous or source in self._stated))


def _names(value: Value) -> list[str]:
    return value.data.names if value.op is Op.SYMBOL else [value.data if value.op is Op.PARAM else value.name]


def _strides_in(product: Product[Dimension]) -> set[Dimension]:
    return {dimension for dimension, _ in product if dimension.role is Role.STRIDE}


def _roles(magnitude: Magnitude) -> list[Role]:
    return [dimension.role for product in magnitude.terms for dimension, _ in product]


def _both_rows(a: Product[Dimension], b: Product[Dimension]) -> bool:
    """A start plus a position is still a row."""
    return all([d.role for d, _ in product if d.role is not Role.BATCH] == [Role.ROWS] for product in (a, b))


def _guarded(read: Value, guard: Iterable[Condition]) -> Iterable[Value]:
    origin = read.origin
    if origin.op in (Op.PID, Op.LOAD, Op.COUNTER, Op.PARAM):
        for test, holds in guard:
            yield from (large for small, large, _ in comparisons(test, holds) if small is origin and is_uniform(large))


def _remainder_of(value: Value) -> Value | None:
    """`n` in `x - (x // n) * n`."""
    whole, product = (arg.origin for arg in value.args)
    if product.op is Op.MUL:
        for quotient, divisor in (product.args, product.args[::-1]):
            if quotient.origin.op is Op.DIV and [a.origin for a in quotient.origin.args] == [whole, divisor.origin]:
                return divisor
    return None
