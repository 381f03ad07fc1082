from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from codemods.patches import Edit, apply_edits, compose

PATH = Path("a.py")


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(st.text(min_size=1), st.text(), st.text()), max_size=6), st.randoms())
def test_edits_apply_in_any_order(pieces, random):
    text, expected, edits = "", "", []
    for kept, old, new in pieces:
        edits.append(Edit(PATH, len(text + kept), len(text + kept + old), new))
        text, expected = text + kept + old, expected + kept + new
    random.shuffle(edits)
    assert apply_edits(text, edits) == expected


def test_insertions_at_one_offset_keep_their_order():
    assert apply_edits("ad", [Edit(PATH, 1, 1, "c"), Edit(PATH, 1, 1, "b")]) == "acbd"


def test_overlapping_edits_are_refused():
    with pytest.raises(ValueError, match="overlapping"):
        apply_edits("abcd", [Edit(PATH, 0, 2, ""), Edit(PATH, 1, 3, "")])


def drawn_edits(data, text):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=8)))
    return [
        Edit(Path("a"), start, end, data.draw(st.text("XY", max_size=3)))
        for start, end in zip(cuts[::2], cuts[1::2], strict=False)
    ]


@settings(derandomize=True, database=None)
@given(st.data())
def test_composed_edits_do_what_the_two_rounds_do(data):
    text = "abcdefghijkl"
    between = apply_edits(text, first := drawn_edits(data, text))
    second = drawn_edits(data, between)
    assert apply_edits(text, compose(first, second, {Path("a"): between})) == apply_edits(between, second)
