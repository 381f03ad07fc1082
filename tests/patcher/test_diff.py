import subprocess

from hypothesis import given, settings
from hypothesis import strategies as st

from patcher.report.diff import size_of, unified_diff

lines = st.lists(st.sampled_from([b"a\n", b"b\r\n", b"\n", b"c"]), max_size=12).map(b"".join)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(lines, lines)
def test_git_applies_every_diff(tmp_path_factory, old, new):
    path = tmp_path_factory.mktemp("diff") / "k.py"
    path.write_bytes(old)
    diff = unified_diff({path: old}, {path: new})
    subprocess.run(["git", "apply", "--allow-empty"], cwd=path.parent, input=diff, check=True, capture_output=True)
    assert path.read_bytes() == new


def test_a_blank_line_between_two_changes_is_no_change(tmp_path):
    path, old = tmp_path / "k.py", b"".join(b"x%d = 1\n\n" % n for n in range(200))
    new = old.replace(b"x50 = 1", b"x50 = 2").replace(b"x51 = 1", b"x51 = 2")
    assert size_of(unified_diff({path: old}, {path: new})) == "+2 -2"
