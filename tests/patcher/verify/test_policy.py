import re

from hypothesis import given
from hypothesis import strategies as st

from patcher.verify.policy import shortfall
from patcher.verify.verdicts import Evidence, Verdict


def too_slow(percent):
    return Evidence(Verdict.REJECTED, f"it is {percent:.1f}% slower", 1 + percent / 100, too_slow=True)


@given(st.floats(0.5, 300))
def test_the_suggested_budget_is_just_enough(percent):
    suggested = re.search(r"--max-slowdown (\d+)", shortfall(too_slow(percent), Verdict.VERIFIED))
    assert percent < int(suggested[1]) < percent + 3
