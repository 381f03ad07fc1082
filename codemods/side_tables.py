"""Offsets that stay small because a far larger tensor has to fit beside them.

A log-sum-exp has one value for each row and head, where the output has a head's worth. It would wrap only once the
output was past the largest tensor of the size model. The same goes for one scale for each group of values.
"""

import math
from collections import Counter

from codemods.polynomial import Product
from codemods.sizes import INT32_LIMIT, SMALLEST_TILE, Dimension, Role, SizeModel

Term = tuple[Product[Dimension], float]
"""The leading term of an offset."""

_NARROWEST = {Role.HEAD_SIZE: 32, Role.HIDDEN: 256, Role.VOCABULARY: 256}
_COUNTS = frozenset({Role.ROWS, Role.BATCH, Role.HEADS, Role.SPLITS, Role.TOP_K})


def is_narrow(term: Term) -> bool:
    """Whether an offset has a side table's shape. Estimates run high, so a ratio alone is not believed."""
    is_grouped = any(power < 0 for _, power in term[0]) or term[1] <= 1 / SMALLEST_TILE
    return _is_plain(term) and (is_grouped or not _widths(term))


def is_dwarfed(narrow: Term, large: Term, model: SizeModel, same_tensor: bool) -> bool:
    """Whether `large` is past the model's count of elements before `narrow` wraps."""
    if not (_is_plain(large) and _widths(large)) or (same_tensor and _widths(narrow)):
        return False
    return _least_ratio(large, narrow, model) * INT32_LIMIT > model.limits[Role.ELEMENTS]


def _widths(term: Term) -> int:
    return sum(dimension.role in _NARROWEST for dimension, _ in term[0])


def _is_plain(term: Term) -> bool:
    """Known dimensions, each once, which may be divided into tiles."""
    roles = [dimension.role for dimension, power in term[0] for _ in range(power)]
    divisors = {dimension.role for dimension, power in term[0] if power < 0}
    known = _COUNTS.union(_NARROWEST).issuperset(roles) and divisors <= {Role.TILE}
    return known and len(set(roles)) == len(roles) and _widths(term) <= 1


def _least_ratio(large: Term, small: Term, model: SizeModel) -> float:
    """Rows cancel whatever counts them. Any other dimension cancels only itself."""
    powers = Counter[Dimension | Role]()
    for product, sign in ((large[0], 1), (small[0], -1)):
        for dimension, power in product:
            powers[dimension.role if dimension.role in (Role.ROWS, Role.BATCH) else dimension] += sign * power
    if any(dimension.role is Role.ROWS for dimension, _ in large[0]):
        del powers[Role.BATCH]
    least = {**_NARROWEST, Role.TILE: SMALLEST_TILE}
    roles = ((key if isinstance(key, Role) else key.role, power) for key, power in powers.items())
    sizes = (float(least.get(role, 1) if power > 0 else model.limits[role]) ** power for role, power in roles)
    return math.prod(sizes) * large[1] / small[1]
