import bz2
import gzip
import json
import lzma
import re
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest

from patcher.diagnose import logs
from patcher.diagnose.log_groups import MAX_GROUPS
from patcher.diagnose.log_lines import PIECE
from patcher.errors import KpatchError

HSA = "Memory access fault by GPU node-1 (Agent handle: 0x55aa) on address 0x7f3000. Reason: Page not present."
TESTS = ["test_conv", "test_pool", "test_norm", "test_rnn", "test_softmax"]


def jenkins(gpu, test, fails=True):
    lines = [f"[Pipeline] {{ (Half precision {gpu})", "+ make check", f"  Start 7: {test}"]
    lines += [f"1/1 Test #7: {test} ....***Failed 9 sec", HSA] if fails else [f"1/1 Test #7: {test} .... Passed 9 sec"]
    return "".join(f"[2026-03-01T10:20:30.726Z] {line}\r\n" for line in lines)


@pytest.fixture
def diagnose(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*contents, as_json=False, suffix=".log"):
        paths = [Path(f"{number}{suffix}") for number in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        status = logs.diagnose_logs(paths, Path(), as_json)
        out = capsys.readouterr().out
        return status, json.loads(out) if as_json else out

    return run


def test_five_tests_on_one_model_share_the_model(diagnose, monkeypatch):
    monkeypatch.setattr(logs, "survey", lambda *_, **__: pytest.fail("no kernel is named"))
    five = [jenkins("gfx1030", test) for test in TESTS]
    status, text = diagnose(*five)
    assert status == 1
    assert "All 5 faults share the GPU model (gfx1030)." in text
    assert f"They differ in test: {', '.join(TESTS)}." in text
    assert "No clean log of another model was given" in text
    assert text.count("AMD_SERIALIZE_KERNEL=3") == 1
    report = diagnose(*five, as_json=True)[1]
    assert (report["schema"], report["faults"], report["shared"]) == (1, 5, {"gpu": "gfx1030"})
    assert (report["groups"][0]["address"], report["groups"][0]["line_number"]) == ("0x7f3000", 5)


def test_clean_logs_are_the_contrast(diagnose):
    faulty = [jenkins("gfx1030", test) for test in TESTS[:2]]
    text = diagnose(*faulty, jenkins("gfx90a", TESTS[0], False), jenkins("gfx1030", TESTS[0], False))[1]
    assert "1 log from gfx90a, which points at the model" in text
    assert "not every run on it fails" in text
    assert "weak evidence" in diagnose(*faulty, jenkins("gfx90a", "test_other", False))[1]


def test_only_what_every_fault_has_is_shared(diagnose):
    report = diagnose(jenkins("gfx1030", "test_a"), jenkins("gfx90a", "test_a"), as_json=True)[1]
    assert report["shared"] == {"command": "test_a", "test": "test_a"}
    assert report["differs"] == {"gpu": {"gfx1030": 1, "gfx90a": 1}}
    assert diagnose(jenkins("gfx1030", "test_a"), HSA, as_json=True)[1]["shared"] == {}
    assert diagnose(jenkins("gfx1030", "test_a"), as_json=True)[1]["shared"] == {}


def test_no_fault(diagnose):
    assert diagnose("CUDA out of memory\n", "") == (0, "No GPU fault is reported in 2 logs (1 line).\n")


def test_a_named_kernel_gets_a_lead(diagnose, example):
    source = example("scale_rows")
    Path("ops.py").write_text(source)
    kernel = re.search(r"@triton.jit\ndef (\w+)", source)[1]
    log = f"========= Invalid __global__ read of size 4 bytes\n=========     at {kernel}+0x10\n"
    text = diagnose(log)[1]
    assert "A lead, not a proven cause: ops.py:" in text
    assert "kpatch apply --dry-run ops.py" in text
    assert diagnose(log, as_json=True)[1]["groups"][0]["leads"][0]["kernel"] == kernel
    assert "No finding in this repository links other" in diagnose(log.replace(kernel, "other"))[1]


def test_text_stays_text(diagnose):
    text = diagnose(b"+ ./run [bold]x[/bold] \x1bc\x07\xff\xe2\x80\xae\n" + HSA.encode() + b"\x1b]0;title\x07\x08")[1]
    assert "./run [bold]x[/bold] \\x1bc\\x07\ufffd\\u202e" in text
    assert text.replace("\n", "").isprintable()


def test_gzip(diagnose):
    packed = gzip.compress(HSA.encode())
    assert diagnose(packed, suffix=".log.gz")[0] == 1
    for broken in (packed[:-12], b"plain"):
        with pytest.raises(KpatchError, match=r"0\.gz: "):
            diagnose(broken, suffix=".gz")


def test_a_truncated_archive_loses_only_its_own_end(diagnose, capsys):
    def cut(text):
        return gzip.compress((text + "".join(f"step {n}\n" for n in range(500))).encode())[:-100]

    whole = gzip.compress(jenkins("gfx1030", "test_a").encode())
    contents = cut(jenkins("gfx1030", "test_b")), cut(jenkins("gfx90a", "test_a", False)), whole
    with pytest.raises(KpatchError, match=r"^0\.gz: .*; 1\.gz: "):
        diagnose(*contents, suffix=".gz")
    text = capsys.readouterr().out
    assert "2 faults in 2 of 3 logs, 2 not read to the end." in text
    assert "No clean log of another model was given" in text
    with pytest.raises(KpatchError):
        diagnose(*contents, suffix=".gz", as_json=True)
    listed = json.loads(capsys.readouterr().out)["logs"]
    assert [(log["faults"], bool(log["error"])) for log in listed] == [(1, True), (0, True), (1, False)]


PACKED = {
    "gzip": gzip.compress(HSA.encode()),
    "bzip2": bz2.compress(HSA.encode()),
    "xz": lzma.compress(HSA.encode()),
    "lzma": lzma.compress(HSA.encode(), lzma.FORMAT_ALONE),
    "zstd": b"\x28\xb5\x2f\xfd\x04\x58",
    "lz4": b"\x04\x22\x4d\x18\x64\x40",
    "zip": b"PK\x03\x04\x14\x00",
    "7z": b"7z\xbc\xaf\x27\x1c",
}


@pytest.mark.parametrize("packed", PACKED.values(), ids=PACKED)
def test_compressed_data_under_another_name_is_refused(diagnose, packed):
    with pytest.raises(KpatchError, match=r"0\.log: compressed"):
        diagnose(packed)
    with pytest.raises(KpatchError, match=r"0\.gz: compressed"):
        diagnose(gzip.compress(packed), suffix=".gz")


def test_compressed_data_on_a_pipe_is_refused(repo, environment):
    command = [sys.executable, "-m", "patcher", "diagnose", "--log", "-"]
    done = subprocess.run(command, input=PACKED["gzip"], cwd=repo, env=environment, capture_output=True)
    assert (done.returncode, done.stdout) == (2, b"")
    assert b"-: compressed" in done.stderr


def test_an_invalid_argument_is_a_launch_that_was_perhaps_refused(diagnose):
    status, text = diagnose(
        "RuntimeError: CUDA error: invalid argument\nSearch for `cudaErrorInvalidValue' in a book.\n"
    )
    assert (status, text.splitlines()[0]) == (1, "0.log:1: launch-perhaps-refused")
    assert "65,535" in text
    assert "other calls give the same error" in text


@pytest.mark.parametrize(
    "line",
    [
        "mount: invalid argument",
        "OSError: [Errno 22] Invalid argument",
        '========= Program hit cudaErrorInvalidValue due to "invalid argument" on CUDA API call to cudaMemcpy.',
    ],
)
def test_an_invalid_argument_of_something_else_is_no_fault(diagnose, line):
    assert diagnose(line)[0] == 0


def test_unreadable_files(diagnose):
    with pytest.raises(KpatchError, match="unpack"):
        diagnose(b"PK", suffix=".zip")
    with pytest.raises(KpatchError, match=r"absent\.log: No such file"):
        logs.diagnose_logs([Path("absent.log")], Path(), False)


def test_standard_input(tmp_path, monkeypatch, capsys):
    (tmp_path / "log").write_text(HSA)
    with (tmp_path / "log").open() as stream:
        monkeypatch.setattr("sys.stdin", stream)
        assert logs.diagnose_logs([Path("-")], tmp_path, False) == 1
    assert capsys.readouterr().out.startswith("-:1: illegal-address")


@pytest.mark.parametrize("filler", [".", ".......\r"])
@pytest.mark.parametrize("short", [8, 40, 72, 200])
def test_a_message_across_the_pieces_of_a_long_line(diagnose, filler, short):
    line = filler * ((PIECE - short) // len(filler)) + HSA + "." * PIECE
    report = diagnose(f"first\n{line}\nlast\n", as_json=True)[1]
    (group,) = report["groups"]
    assert (group["count"], group["line_number"], group["address"], report["logs"][0]["lines"]) == (1, 2, "0x7f3000", 3)


def test_a_long_line_is_never_held_whole(diagnose):
    Path("long.log").write_text("." * 8_000_000 + HSA)
    tracemalloc.start()
    status = logs.diagnose_logs([Path("long.log")], Path(), True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (status, peak < 1_000_000) == (1, True)


def test_faults_past_the_last_group_still_count(diagnose):
    log = (
        "GPU 0: gfx90a\n"
        + "".join(f"+ ./run {n}\n{HSA}\n" for n in range(MAX_GROUPS + 5))
        + f"GPU 0: gfx942\n+ ./x\n{HSA}"
    )
    report = diagnose(log, as_json=True)[1]
    assert (len(report["groups"]), report["ungrouped"], report["shared"]) == (MAX_GROUPS, 6, {})
    assert f"Not shown: {MAX_GROUPS - 4} more faults" in diagnose(log)[1]
