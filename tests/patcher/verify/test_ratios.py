import random

from hypothesis import given, settings
from hypothesis import strategies as st

from patcher.verify.ratios import allowed_ratio, estimate, is_settled


@settings(derandomize=True, database=None)
@given(st.lists(st.floats(0.5, 2), min_size=1, max_size=64))
def test_the_interval_holds_the_median(ratios):
    ratio = estimate(ratios)
    assert min(ratios) <= ratio.low <= ratio.middle <= ratio.high <= max(ratios)


def test_the_interval_holds_the_true_ratio_99_times_in_100():
    noise = random.Random(0)
    found = [estimate([noise.gauss(1, 0.01) for _ in range(24)]) for _ in range(1000)]
    assert sum(ratio.low <= 1 <= ratio.high for ratio in found) >= 990


def test_disturbed_rounds_do_not_decide():
    assert is_settled(estimate([1.0] * 22 + [3.0] * 2), 1.02)
    assert not is_settled(estimate([1.0, 1.04] * 12), 1.02)


def test_the_budget_is_the_larger_of_the_percentage_and_half_a_microsecond():
    assert (allowed_ratio(2, 1000), allowed_ratio(2, 5)) == (1.02, 1.1)
