"""Polynomials agree with plain arithmetic at any point where every unknown is at least 1."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from codemods.polynomial import Polynomial
from codemods.sizes import Dimension, Role, in_words

PRODUCTS = st.dictionaries(st.sampled_from("xyz"), st.sampled_from([-1, 1, 2])).map(lambda d: frozenset(d.items()))
POLYNOMIALS = st.dictionaries(PRODUCTS, st.integers(1, 9), max_size=3).map(Polynomial)
POINTS = st.fixed_dictionaries(dict.fromkeys("xyz", st.integers(1, 50)))
seeded = settings(derandomize=True, database=None, deadline=None)


def at(point, polynomial):
    terms = polynomial.terms.items()
    return sum(factor * math.prod(point[name] ** power for name, power in product) for product, factor in terms)


@seeded
@given(POLYNOMIALS, POLYNOMIALS, POINTS)
def test_sum_and_product(a, b, point):
    assert at(point, a + b) == pytest.approx(at(point, a) + at(point, b))
    assert at(point, a * b) == pytest.approx(at(point, a) * at(point, b))


@seeded
@given(POLYNOMIALS, PRODUCTS)
def test_division_cancels_multiplication(a, product):
    assert (a * Polynomial({product: 4})).over(product, 4) == a


@seeded
@given(POLYNOMIALS, POLYNOMIALS, POINTS)
def test_join_is_at_least_both(a, b, point):
    assert at(point, a.join(b)) * (1 + 1e-9) >= max(at(point, a), at(point, b))


@pytest.mark.parametrize(
    ("roles", "factor", "words"),
    [
        ([Role.HEAD_SIZE, Role.BATCH, Role.HEADS, Role.ROWS], 1, " (rows × heads × head size)"),
        ([Role.ROWS], 4096, " (rows × 4,096)"),
        ([Role.ROWS, Role.HIDDEN], 3, " (rows × hidden size)"),
        ([Role.ROWS, Role.OTHER], 1, ""),
        ([Role.ELEMENTS], 1, ""),
    ],
)
def test_a_product_is_put_in_words_where_they_tell_something(roles, factor, words):
    assert in_words(frozenset((Dimension(role), 1) for role in roles), factor) == words
