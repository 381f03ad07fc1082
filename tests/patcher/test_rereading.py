"""Whatever a rule proposes, the patched text is read again before anything is offered."""

import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from codemods.patches import Candidate, Edit, apply_edits
from codemods.rereading import _offset_before
from patcher.pipeline import decide
from patcher.report import sarif
from patcher.survey import survey
from patcher.verify.policy import Policy
from patcher.verify.verdicts import Verdict

CAST = "tl.program_id(0).to(tl.int64)"


def proposing(repo, replacements):
    """A survey of two copies of a kernel, in which the first one's patch is these replacements."""
    path = repo / "ops/scale_rows.py"
    text = path.read_text()
    (repo / "ops/twin.py").write_text(text)
    found = survey([repo], None, possible=False, fixes=True)
    edits = tuple(Edit(path, text.index(old), text.index(old) + len(old), new) for old, new in replacements)
    first, second = found.patches
    return replace(found, patches=[replace(first, candidates=(Candidate("a patch", edits),)), second])


@pytest.mark.parametrize(
    ("replacements", "reason"),
    [
        ([("tl.program_id(0)", CAST)], None),
        ([], "it leaves its finding at scale_rows.py:12"),
        ([("import torch", "import os\nimport torch")], "it leaves its finding at scale_rows.py:12"),
        ([("tl.program_id(0)", f"{CAST}\n    tl.load(x_ptr + tl.program_id(0) * x_stride)")], "a new int64-offsets"),
        ([("tl.program_id(0)", CAST), ("(n_rows,)", "(n_rows, n_rows)")], "a new grid-stride"),
        ([("tl.program_id(0)", "tl.program_id(0")], "does not parse"),
        ([("def scale_rows_kernel", "def renamed")], "cannot be read"),
    ],
)
def test_only_a_patch_that_cures_and_does_no_harm_is_offered(repo, replacements, reason):
    found = proposing(repo, replacements)
    outcome, twin = decide(found, Policy(Verdict.UNCHECKED))
    assert twin.held_back is None
    assert outcome.held_back is None if reason is None else reason in outcome.held_back
    results = json.loads(sarif.document(found, repo))["runs"][0]["results"]
    assert [bool(result.get("fixes")) for result in results] == [reason is None] * 2 + [True] * 2


@settings(derandomize=True, max_examples=200)
@given(st.lists(st.integers(0, 26), max_size=8), st.lists(st.integers(0, 4), min_size=4, max_size=4))
def test_a_kept_character_is_traced_to_where_it_was(cuts, lengths):
    before, cuts = "abcdefghijklmnopqrstuvwxyz", sorted(cuts)
    edits = [Edit(None, start, end, "#" * n) for start, end, n in zip(cuts[::2], cuts[1::2], lengths, strict=False)]
    for offset, letter in enumerate(apply_edits(before, edits)):
        traced = _offset_before(offset, edits)
        assert traced in {edit.start for edit in edits} if letter == "#" else before[traced] == letter
