import errno
import os
import shutil
import signal
from pathlib import Path

import pytest

from patcher.errors import KpatchError
from patcher.pipeline import decide
from patcher.survey import survey
from patcher.verify.policy import Policy
from patcher.verify.verdicts import Verdict
from patcher.writing import write_patches


@pytest.fixture
def files(repo):
    return [shutil.copy(repo / "ops/scale_rows.py", repo / "ops/copy.py"), repo / "ops/scale_rows.py"]


@pytest.fixture
def write(repo, files):
    found = survey([repo], None, possible=False, fixes=True)
    outcomes = decide(found, Policy(Verdict.UNCHECKED))
    return lambda: write_patches(found.project, outcomes)


def patched(files):
    return ["int64" in file.read_text() for file in files]


def test_the_mode_is_kept(files, write):
    files[0].chmod(0o751)
    write()
    assert (patched(files), files[0].stat().st_mode & 0o777) == ([True, True], 0o751)


def test_a_file_that_changed_meanwhile_is_left_alone(files, write):
    files[0].write_text("mine = 1\n")
    first, second = write()
    assert "changed while kpatch ran" in first.held_back
    assert (files[0].read_text(), second.held_back, patched(files)) == ("mine = 1\n", None, [False, True])


def test_a_read_only_file_is_held_back(files, write):
    files[0].chmod(0o444)
    assert "read-only" in write()[0].held_back
    assert patched(files) == [False, True]


def test_a_full_disk_changes_nothing(files, write, monkeypatch):
    room = [None]

    def fsync(descriptor):
        if not room:
            raise OSError(errno.ENOSPC, "No space left on device")
        room.pop()

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(KpatchError, match="No space left"):
        write()
    assert (patched(files), sorted(files[0].parent.iterdir())) == ([False, False], files)


def test_ctrl_c_waits_for_the_last_file(files, write, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        write()
    assert (patched(files), sorted(files[0].parent.iterdir())) == ([True, True], files)


def test_a_patch_made_on_top_of_a_held_back_one_is_held_back_too(repo):
    case = Path(__file__).parents[2] / "fixtures/triton/grid-stride/helper-and-two-modules/before"
    shutil.copytree(case, repo / "case")
    kernel = repo / "case/rows.py"
    kernel.write_text(kernel.read_text().replace("row.to(tl.int64)", "row"))
    found = survey([repo / "case"], None, possible=False, fixes=True)
    outcomes = decide(found, Policy(Verdict.UNCHECKED))
    kernel.chmod(0o444)
    settled = write_patches(found.project, outcomes)
    assert [(o.patch.rule, bool(o.held_back)) for o in settled] == [("int64-offsets", True), ("grid-stride", True)]
    assert (repo / "case/kernel.py").read_bytes() == (case / "kernel.py").read_bytes()
