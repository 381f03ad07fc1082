"""The size model: how large each kind of dimension gets in practice."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum

from codemods.polynomial import Polynomial, Product

INT32_LIMIT = 2**31
GRID_YZ_LIMIT = 65_535


class Role(Enum):
    """What a dimension counts. The value is how messages name it."""

    __hash__ = object.__hash__  # Enum's own is written in Python.

    ELEMENTS = "elements"
    ROWS = "rows"
    BATCH = "batch"
    REQUESTS = "request slots"
    HEADS = "heads"
    HEAD_SIZE = "head size"
    HIDDEN = "hidden size"
    VOCABULARY = "vocabulary"
    EXPERTS = "experts"
    TOP_K = "top-k"
    SPLITS = "splits"
    TILE = "tile"
    PAGES = "pages per request"
    SMALL = "a small count"
    OTHER = "a size"
    STRIDE = "a stride"


ORDINARY: Mapping[Role, int] = {
    Role.ELEMENTS: 2**34,
    Role.ROWS: 2**24,
    Role.BATCH: 2**16,
    Role.REQUESTS: 2**16,
    Role.HEADS: 256,
    Role.HEAD_SIZE: 1024,
    Role.HIDDEN: 2**17,
    Role.VOCABULARY: 2**19,
    Role.EXPERTS: 1024,
    Role.TOP_K: 64,
    Role.SPLITS: 256,
    Role.TILE: 128,
    Role.PAGES: 2**14,
    Role.SMALL: 16,
    Role.OTHER: 2**12,
    Role.STRIDE: 1,
}

# Factors that share a limit: batch × sequence is a number of rows, heads × head size is a hidden size,
# and work is split only when there is too little of it to fill the GPU.
_SHARED = (
    (Role.HEADS, Role.HEADS, Role.HEADS),
    (Role.BATCH, Role.BATCH, Role.BATCH),
    (Role.SPLITS, Role.SPLITS, Role.SPLITS),
    (Role.BATCH, Role.SPLITS, Role.BATCH),
    (Role.ROWS, Role.SPLITS, Role.ROWS),
    (Role.ROWS, Role.BATCH, Role.ROWS),
    (Role.HEADS, Role.HEAD_SIZE, Role.HIDDEN),
    (Role.HIDDEN, Role.SMALL, Role.HIDDEN),
)
SMALLEST_TILE = 16


@dataclass(frozen=True, eq=False)
class Dimension:
    role: Role
    limit: float = math.inf
    """A bound that the code itself states, such as an assert."""
    named: bool = False
    """The limit is the settings' own for this value, and so stands even above that of its role."""


Magnitude = Polynomial[Dimension]


@dataclass(frozen=True)
class SizeModel:
    limits: Mapping[Role, int] = field(default_factory=lambda: ORDINARY)
    grid_limit: float = GRID_YZ_LIMIT
    """How far a program id on y or z gets. A strided loop lifts this."""
    named: Mapping[str, int] = field(default_factory=dict)
    """The bounds of variables and parameters, by name."""

    def bounded(self, names: Iterable[str], magnitude: Magnitude) -> Magnitude:
        """`magnitude`, unless one of the value's names has a bound and the code does not fix it to a number."""
        limit = min((self.named[name] for name in names if name in self.named), default=None)
        if limit is None or magnitude.constant is not None:
            return magnitude
        leading = max(magnitude.terms, key=self.largest_product)
        above = [dimension for dimension, power in leading if power > 0]
        if len(leading) == 1 and above and above[0].named and above[0].limit == limit:
            return magnitude
        role = min((dimension.role for dimension in above), key=list(Role).index, default=Role.OTHER)
        return Polynomial.of(Dimension(Role.OTHER if role is Role.STRIDE else role, limit, named=True))

    def stretched(self) -> "SizeModel":
        """The model behind `possible`: one giant dimension, or a layout with any stride."""
        giant = dict.fromkeys((Role.ROWS, Role.STRIDE), INT32_LIMIT - 1)
        return replace(self, limits={**self.limits, **giant, Role.BATCH: self.limits[Role.ROWS]})

    def largest(self, magnitude: Magnitude) -> float:
        return sum(factor * self.largest_product(product) for product, factor in magnitude.terms.items())

    def _limit(self, dimension: Dimension) -> float:
        return dimension.limit if dimension.named else min(dimension.limit, self.limits[dimension.role])

    def largest_product(self, product: Product[Dimension]) -> float:
        divisors: Counter[Role] = Counter()
        for dimension, power in product:
            if power < 0:
                divisors[dimension.role] -= power
        factors: list[tuple[Role, float]] = []
        above = [(self._limit(d), d.role.name) for d, power in product for _ in range(power)]
        for size, name in sorted(above):
            # Host and kernel often spell one dimension in two ways, so like cancels like.
            if divisors[Role[name]]:
                divisors[Role[name]] -= 1
            else:
                factors.append((Role[name], size))
        if any(count for role, count in divisors.items() if role is not Role.TILE):
            rows = (Role.ROWS, float(self.limits[Role.ROWS]))
            factors = [rows if role is Role.ELEMENTS else (role, size) for role, size in factors]
        for first, second, joint in _SHARED:
            while pair := _take_pair(factors, first, second):
                factors.append((joint, min(math.prod(pair), max(self.limits[joint], *pair))))
        # A tile may be thin along one axis, but not along two.
        tile = SMALLEST_TILE if divisors[Role.TILE] < 2 else self.limits[Role.TILE]
        return math.prod(size for _, size in factors) / float(tile ** divisors[Role.TILE])


def in_words(product: Product[Dimension], factor: float) -> str:
    """What an offset is the product of, to end a message with. Nothing where that would tell a reader nothing."""
    roles = Counter[Role]()
    for dimension, power in product:
        roles[dimension.role] += power
    factors = [(role, 1.0) for role in Role for _ in range(roles[role])]
    for first, second, joint in _SHARED:
        while joint is not Role.HIDDEN and _take_pair(factors, first, second):
            factors.append((joint, 1.0))
    left = sorted((role for role, _ in factors), key=list(Role).index)
    words = [role.value for role in left] + [f"{factor:,.0f}"] * (len(left) == 1 and factor >= 2)
    is_vague = any(role in (Role.ELEMENTS, Role.OTHER, Role.SMALL) for role in left)
    return f" ({' × '.join(words)})" if 1 < len(words) <= 3 and not is_vague else ""


def _take_pair(factors: list[tuple[Role, float]], first: Role, second: Role) -> tuple[float, float] | None:
    """Remove one factor of each role, if both are there, and return their sizes."""
    for i, (role, size) in enumerate(factors):
        for j, (other, other_size) in enumerate(factors):
            if i != j and role is first and other is second:
                del factors[max(i, j)], factors[min(i, j)]
                return size, other_size
    return None
