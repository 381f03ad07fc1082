from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from codemods.patches import Candidate, Edit
from patcher.outcomes import Outcome, without_clashes


@st.composite
def candidates(draw):
    path = draw(st.sampled_from([Path("a.cu"), Path("b.cu")]))
    ends = sorted(draw(st.lists(st.integers(0, 12), max_size=6)))
    spans = zip(ends[::2], ends[1::2], strict=False)
    return Candidate("", tuple(Edit(path, start, end, draw(st.sampled_from("xy"))) for start, end in spans))


def clash(first, second):
    return first == second or (first.path == second.path and first.start < second.end and second.start < first.end)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(candidates(), max_size=6))
def test_a_patch_is_held_back_only_if_it_touches_an_earlier_one_s_text(offered):
    taken = []
    for outcome in without_clashes([Outcome(None, candidate, None) for candidate in offered]):
        edits = outcome.candidate.edits
        assert bool(outcome.held_back) == any(clash(edit, other) for edit in edits for other in taken)
        taken += () if outcome.held_back else edits
