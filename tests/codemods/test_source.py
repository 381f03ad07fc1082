"""A patch changes nothing in a file but its casts, however the file was saved."""

import ast
import codecs
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from codemods.source import Source
from tests.codemods.snippets import ROOT, patched, patches, project_of, row_kernel

BEFORE = row_kernel("""
    rangée = tl.program_id(0)  # déjà vu
    tl.store(ids_ptr + rangée % 3, 0)
    # Où la rangée commence.
    tl.store(x_ptr + rangée * stride, tl.load(ids_ptr + rangée * n_cols))
    tl.store(x_ptr + rangée + tl.load(ids_ptr) * stride, 0)
""")
AFTER = BEFORE.replace("    # Où", "    rangée = rangée.to(tl.int64)\n    # Où").replace(
    "(ids_ptr) *", "(ids_ptr).to(tl.int64) *"
)
SAVED = {
    "plain": str.encode,
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "BOM": lambda text: codecs.BOM_UTF8 + text.encode(),
    "tabs": lambda text: text.replace("    ", "\t").encode(),
    "coding line": lambda text: f"# -*- coding: latin-1 -*-\n{text}".encode("latin-1"),
    "no final newline": lambda text: text.rstrip().encode(),
    "form feed and line separator": lambda text: f"\f\n# \u2028\n{text}".encode(),
}


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_file_keeps_its_form(save):
    assert patched(save(BEFORE)) == {"kernel.py": save(AFTER)}


@pytest.mark.parametrize(
    ("data", "line"),
    [(b"import triton\ndef broken(:\n", 2), (b"import triton\n\n# \xe9\n", 3), (b"# coding: nonsense\ntriton", 1)],
    ids=["syntax", "encoding", "coding line"],
)
def test_unreadable_file_is_skipped_and_stops_nothing(data, line):
    files = {"bad.py": data, "kernel.py": BEFORE}
    project = project_of(files)
    assert project.module(ROOT / "bad.py") is None
    assert project.skipped[ROOT / "bad.py"].line == line
    assert len(patches(files)) == 1


@settings(derandomize=True, database=None, deadline=None)
@given(
    st.lists(
        st.tuples(
            st.text("aé漢🙂\f\u2028 ", max_size=5),
            st.text("xéж漢", min_size=1, max_size=4),
            st.sampled_from(["\n", "\r\n", "\r"]),
        ),
        min_size=1,
        max_size=5,
    )
)
def test_span_of_a_node_is_its_text(lines):
    source = Source(Path("a.py"), "".join(f"f('{string}', {name}){end}" for string, name, end in lines))
    nodes = [statement.value.args[1] for statement in ast.parse(source.text).body]
    assert [source.segment(node) for node in nodes] == [name for _, name, _ in lines]
