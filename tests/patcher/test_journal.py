"""A run that is killed while it writes leaves a tree that the next one finishes or undoes."""

import errno
import hashlib
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from patcher.errors import KpatchError
from patcher.journal import NAME, interruptions, recover, replace_all

NAMES = ("a.py", "déjà vu/b.cu", "déjà vu/c.cuh")
OLD, NEW = (dict.fromkeys(NAMES, text) for text in ("old", "new"))
STEPS = ("open", "fsync", "replace", "unlink")
# Python 3.10's pathlib keeps its own references to the functions of `os`.
OWNERS = {"open": os, "fsync": os, "replace": Path, "unlink": Path}

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def contents(root):
    return {path.relative_to(root).as_posix(): path.read_text() for path in root.rglob("*") if path.is_file()}


def fill(root):
    for name in NAMES:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("old")
    return root


def patch(root):
    replace_all({root / name: b"new" for name in NAMES})


def is_killed(action, calls, steps=("replace",)):
    """Runs `action` in a child, which gets SIGKILL once it has made that many of these calls and begins another."""
    if pid := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert status in (0, -signal.SIGKILL)
        return status != 0
    count = itertools.count()

    def fatal(function):
        return lambda *a, **k: os.kill(os.getpid(), signal.SIGKILL) if next(count) == calls else function(*a, **k)

    try:
        for step in steps:
            setattr(OWNERS[step], step, fatal(getattr(OWNERS[step], step)))
        action()
        os._exit(0)
    finally:
        os._exit(1)


@pytest.fixture
def root(tmp_path):
    return fill(tmp_path / "project")


@pytest.fixture
def half(root):
    assert is_killed(lambda: patch(root), 1)
    assert [contents(root)[name] for name in NAMES] == ["new", "old", "old"]
    return root


def test_a_kill_at_any_step_leaves_all_or_nothing(root):
    ends = []
    while is_killed(lambda: patch(fill(root)), len(ends), STEPS):
        assert len(recover([root])) == 1
        ends.append(contents(root))
    assert ends == [OLD] * ends.count(OLD) + [NEW] * ends.count(NEW)
    assert (ends[0], ends[-1], contents(root)) == (OLD, NEW, NEW)


@pytest.mark.parametrize(("edits", "expected"), [({}, NEW), ({NAMES[2]: "mine"}, OLD)], ids=["finishing", "undoing"])
def test_a_recovery_can_be_killed_too(root, edits, expected):
    for calls in itertools.count():
        assert is_killed(lambda: patch(fill(root)), 1 + len(edits))
        for name, text in edits.items():
            (root / name).write_text(text)
        killed = is_killed(lambda: recover([root]), calls, ("replace", "unlink"))
        recover([root])
        assert contents(root) == expected | edits
        if not killed:
            break
    assert calls > len(NAMES)


def test_the_remark_writes_nothing_and_ends_with_the_recovery(half):
    before, files = contents(half), [half / NAMES[1]]
    (remark,) = interruptions(files)
    assert (remark.path, "interrupted" in remark.reason, contents(half)) == (half / NAME, True, before)
    assert recover(files)[0].startswith("Finished")
    assert (interruptions(files), recover(files), contents(half)) == ([], [], NEW)


@pytest.mark.parametrize(
    ("edits", "rest"),
    [({NAMES[0]: "mine"}, NEW), ({NAMES[1]: "mine"}, OLD), ({NAMES[0]: "old"}, OLD)],
    ids=["a patched file", "a file that was still to come", "reverted"],
)
def test_an_edit_since_is_kept_and_the_rest_agrees_with_it(half, edits, rest):
    for name, text in edits.items():
        (half / name).write_text(text)
    recover([half.parent])
    assert contents(half) == rest | edits


def test_a_deleted_folder_stays_deleted(half):
    shutil.rmtree(half / "déjà vu")
    recover([half])
    assert contents(half) == {"a.py": "old"}


def test_edits_on_both_sides_are_kept_and_named(half):
    edits = dict.fromkeys(NAMES[:2], "mine")
    for name, text in edits.items():
        (half / name).write_text(text)
    with pytest.raises(KpatchError, match=r"patched \S*a\.py but not .*b\.cu"):
        recover([half])
    assert contents(half) == OLD | edits


def test_a_damaged_copy_is_not_used(half):
    next(half.rglob("*.new")).write_text("ne")
    recover([half])
    assert contents(half) == OLD


def test_a_failed_rename_undoes_the_earlier_ones(root, monkeypatch):
    def replace(copy, path, replace=Path.replace):
        if path.suffix == ".cuh":
            raise OSError(errno.EBUSY, "Device or resource busy")
        replace(copy, path)

    monkeypatch.setattr(Path, "replace", replace)
    with pytest.raises(KpatchError, match=r"c\.cuh: Device or resource busy"):
        patch(root)
    assert contents(root) == OLD


def test_a_run_that_is_still_writing_is_waited_for(root, monkeypatch):
    remarks = []
    other = threading.Thread(target=lambda: remarks.append(recover([root])))

    def replace(copy, path, replace=Path.replace):
        if path.suffix == ".cu":
            other.start()
            other.join(0.3)
        replace(copy, path)

    monkeypatch.setattr(Path, "replace", replace)
    patch(root)
    other.join()
    assert (remarks, contents(root)) == ([[]], NEW)


def test_a_journal_is_never_written_over(half):
    before = contents(half)
    with pytest.raises(KpatchError, match="another run"):
        patch(half)
    assert contents(half) == before


def plant(root, name, **changes):
    """A version 1 journal, by hand, of a run that has patched a.py and has `name` still to do."""
    old, new = (hashlib.sha256(text).hexdigest() for text in (b"old", b"new"))
    files = [{"path": path, "before": old, "after": new} for path in ("a.py", name)]
    (root / NAME).write_text(json.dumps({"version": 1, "id": "0" * 16, "files": files} | changes) + "\n")
    (root / "a.py").write_text("new")
    (root / name).write_text("old")
    (root / name).with_name(f".kpatch-{'0' * 16}-1.new").write_text("new")


def test_a_journal_of_version_1_opens(root):
    plant(root, NAMES[1])
    recover([root])
    assert contents(root) == NEW | {NAMES[2]: "old"}


@pytest.mark.parametrize("name", ["../x.py", "{outside}/x.py", "up/x.py", "link.py", "Makefile"])
def test_a_journal_from_a_clone_reaches_only_its_own_sources(root, tmp_path, name):
    (root / "up").symlink_to(tmp_path)
    (root / "link.py").symlink_to(tmp_path / "x.py")
    plant(root, name.format(outside=tmp_path))
    before = contents(tmp_path)
    with pytest.raises(KpatchError, match="not a source file below its folder"):
        recover([root])
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"version": 2}, "another release"), ({"id": "/../x"}, "its id"), ({"files": 3}, "delete it")],
)
def test_a_journal_that_is_not_understood_is_left_alone(root, changes, cause):
    plant(root, NAMES[1], **changes)
    before = contents(root)
    with pytest.raises(KpatchError, match=cause):
        recover([root])
    assert contents(root) == before


KILLED_APPLY = """
import os, pathlib, signal
from patcher.cli import main
replace = pathlib.Path.replace
pathlib.Path.replace = lambda *paths: (replace(*paths), os.kill(os.getpid(), signal.SIGKILL))
main()
"""


def test_apply_killed_inside_a_patch_that_spans_files(tmp_path, environment):
    case = Path(__file__).parents[2] / "fixtures/cuda/grid-stride/prototype-and-two-launchers"
    root = shutil.copytree(case / "before", tmp_path / "case")
    command = [sys.executable, "-c", KILLED_APPLY, "apply", "--require", "none"]
    assert subprocess.run(command, cwd=root, env=environment).returncode == -signal.SIGKILL
    assert len(contents(root).items() & contents(case / "after").items()) == 1
    recover([root])
    assert contents(root) == contents(case / "after")
