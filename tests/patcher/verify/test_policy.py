import re

from hypothesis import given
from hypothesis import strategies as st

from patcher.verify.policy import shortfall
from patcher.verify.verdicts import Evidence, Verdict


def too_slow(percent):
    return Evidence(Verdict.REJECTED, f"it is {percent:.1f}% slower", 1 + percent / 100, too_slow=True)


def test_a_patch_within_the_budget_on_its_own_says_what_used_up_the_rest():
    assert shortfall(too_slow(0.9), Verdict.VERIFIED, spent=1.2) == (
        "it is 0.9% slower, on top of 1.2% from an earlier patch; --max-slowdown 4 would accept it"
    )


@given(st.floats(0.5, 300), st.floats(0, 20))
def test_the_suggested_budget_covers_every_patch_to_the_kernel(percent, spent):
    suggested = re.search(r"--max-slowdown (\d+)", shortfall(too_slow(percent), Verdict.VERIFIED, spent))
    assert percent + spent < int(suggested[1]) < percent + spent + 3
