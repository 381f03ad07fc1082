import errno
import os
import re
import shutil
import signal
import stat
from pathlib import Path

import pytest

from patcher.errors import KpatchError
from patcher.pipeline import decide
from patcher.survey import survey
from patcher.verify.policy import Policy
from patcher.verify.verdicts import Verdict
from patcher.writing import write_patches

FIXTURES = Path(__file__).parents[2] / "fixtures"
SAMPLES = [
    FIXTURES / "triton/grid-stride/early-return/before/kernel.py",
    FIXTURES / "cuda/grid-stride/dim3-braces-early-return/before/kernel.cu",
]
SAVED = {
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "tabs": lambda text: re.sub(
        r"(?m)^ {1,12}(?! )", lambda spaces: "\t" * (len(spaces[0]) // step(text)), text
    ).encode(),
    "latin-1": lambda text: (
        ("// é\n" if "#include" in text else "# coding: latin-1\n# é\n").encode("latin-1") + text.encode()
    ),
    # Python would write this character as 81 E0.
    "cp932": lambda text: (b"// " if "#include" in text else b"# coding: cp932\n# ") + b"\x87\x90\n" + text.encode(),
    "no last newline": lambda text: text.rstrip().encode(),
}


def step(text):
    return 2 if "#include" in text else 4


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


def test_a_save_while_the_copies_are_written_is_kept(files, write, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: files[1].write_text("mine = 1\n"))
    with pytest.raises(KpatchError, match="changed while kpatch ran"):
        write()
    assert (files[1].read_text(), patched(files)) == ("mine = 1\n", [False, False])


def test_a_read_only_file_is_held_back(files, write):
    files[0].chmod(0o444)
    assert "read-only" in write()[0].held_back
    assert patched(files) == [False, True]


@pytest.mark.parametrize("writes", range(5))
def test_a_full_disk_changes_nothing(files, write, monkeypatch, writes):
    room = [None] * writes

    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            return
        if not room:
            raise OSError(errno.ENOSPC, "No space left on device")
        room.pop()

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(KpatchError, match="No space left"):
        write()
    assert (patched(files), sorted(files[0].parent.iterdir())) == ([False, False], files)


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.suffix)
@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_a_file_keeps_its_form_and_its_links(repo, tmp_path, sample, save):
    before, after = (save((sample.parents[1] / stage / sample.name).read_text()) for stage in ("before", "after"))
    file, symbolic, hard = (
        folder / f"{name}{sample.suffix}" for folder, name in [(repo, "é è"), (repo, "l"), (tmp_path, "h")]
    )
    file.write_bytes(before)
    symbolic.symlink_to(file.name)
    hard.hardlink_to(file)
    found = survey([symbolic], None, possible=False, fixes=True)
    write_patches(found.project, decide(found, Policy(Verdict.UNCHECKED)))
    assert (file.read_bytes(), symbolic.is_symlink(), hard.read_bytes()) == (after, True, before)


def test_ctrl_c_waits_for_the_last_file(files, write, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        write()
    assert (patched(files), sorted(files[0].parent.iterdir())) == ([True, True], files)


@pytest.fixture
def on_hangup():
    before = signal.getsignal(signal.SIGHUP)
    yield lambda handler: signal.signal(signal.SIGHUP, handler)
    signal.signal(signal.SIGHUP, before)


def test_a_hangup_waits_for_the_last_file(files, write, monkeypatch, on_hangup):
    on_hangup(signal.default_int_handler)
    monkeypatch.setattr(os, "fsync", lambda descriptor: signal.raise_signal(signal.SIGHUP))
    with pytest.raises(KeyboardInterrupt):
        write()
    assert patched(files) == [True, True]


def test_an_ignored_hangup_does_not_swallow_ctrl_c(files, write, monkeypatch, on_hangup):
    on_hangup(signal.SIG_IGN)
    monkeypatch.setattr(os, "fsync", lambda _: [signal.raise_signal(n) for n in (signal.SIGHUP, signal.SIGINT)])
    with pytest.raises(KeyboardInterrupt):
        write()
    assert (patched(files), signal.getsignal(signal.SIGHUP)) == ([True, True], signal.SIG_IGN)


def test_a_patch_made_on_top_of_a_held_back_one_is_held_back_too(repo):
    case = FIXTURES / "triton/grid-stride/helper-and-two-modules/before"
    shutil.copytree(case, repo / "case")
    kernel = repo / "case/rows.py"
    kernel.write_text(kernel.read_text().replace("row.to(tl.int64)", "row"))
    found = survey([repo / "case"], None, possible=False, fixes=True)
    outcomes = decide(found, Policy(Verdict.UNCHECKED))
    kernel.chmod(0o444)
    settled = write_patches(found.project, outcomes)
    assert [(o.patch.rule, bool(o.held_back)) for o in settled] == [("int64-offsets", True), ("grid-stride", True)]
    assert (repo / "case/kernel.py").read_bytes() == (case / "kernel.py").read_bytes()
