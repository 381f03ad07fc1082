"""Amounts against Python's own integers."""

import math
import operator
import random

import pytest

from codemods.core.sizes import Size, amount_of, evaluated, is_at_most, larger, lower_bound, quotient, smaller
from codemods.core.terms import Ceilings, NoCeiling

SIZES = [Size("a", []), Size("b", []), Size("c", [], least=0)]
OPERATIONS = [(own, own) for own in (operator.add, operator.sub, operator.mul)]
OPERATIONS += [(smaller, min), (larger, max), (quotient, operator.floordiv)]


def generated(rng, launches, depth):
    """An amount, and its value in each launch."""
    if not depth or rng.random() < 0.15:
        leaf = rng.choice([*SIZES, *SIZES, -7, -1, 0, 1, 2, 3, 16])
        if isinstance(leaf, int):
            return leaf, [leaf] * len(launches)
        return amount_of(leaf), [launch[leaf] for launch in launches]
    (left, lefts), (right, rights) = (generated(rng, launches, depth - 1) for _ in range(2))
    symbolic, plain = rng.choice(OPERATIONS if min(rights) > 0 and is_at_most(1, right) else OPERATIONS[:-1])
    return symbolic(left, right), list(map(plain, lefts, rights))


def cases(seed):
    rng = random.Random(seed)
    launches = [{size: size.least + rng.choice([0, 0, 1, 2, 15, 16, 999]) for size in SIZES} for _ in range(12)]
    for _ in range(500):
        amount, values = generated(rng, launches, rng.randint(1, 4))
        yield amount, list(zip(launches, values, strict=True))


@pytest.mark.parametrize("seed", range(4))
def test_an_amount_has_its_value_and_keeps_to_its_lower_bound(seed):
    for amount, values in cases(seed):
        least, negated_most = lower_bound(amount), lower_bound(-amount)
        for launch, value in values:
            assert evaluated(amount, launch.get) == value
            assert least is None or least <= value
            assert negated_most is None or value <= -negated_most


@pytest.mark.parametrize("seed", range(4))
def test_a_ceiling_is_never_below_its_amount(seed):
    for amount, values in cases(seed):
        try:
            terms = Ceilings().of(amount).items()
        except NoCeiling:
            continue
        for launch, value in values:
            total = sum(factor * math.prod(launch[size] ** power for size, power in own) for own, factor in terms)
            assert value <= total * (1 + 1e-9)
