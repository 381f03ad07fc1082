"""Status 0 and "No findings" mean that everything asked for was read and is clean."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from codemods import parts, rules, search
from codemods.cuda.analysis import Analysis
from codemods.triton import analysis
from patcher import cli
from patcher.discovery import MAX_FILE_BYTES, open_workspace

BROKEN = "import triton\n\n@triton.jit\ndef kernel(:\n"
BROKEN_CUDA = "__global__ void {name}(float* x, int n) {{\n  x[blockIdx.x * n] = ) 3 +;\n}}\n"
CLEAN = "import triton\nimport triton.language as tl\n\n@triton.jit\ndef fill(x):\n    tl.store(x, 0)\n"
COMMANDS = [
    ["check"],
    *(["check", "--format", name] for name in ("json", "sarif", "github")),
    ["apply", "--require", "none"],
    ["apply", "--dry-run"],
    ["verify", "--against", "HEAD", "--require", "none"],
]


def notebook(kind, text):
    return json.dumps({"cells": [{"cell_type": kind, "source": text.splitlines(keepends=True)}]})


def commit(repo):
    subprocess.run(["git", "add", "."], cwd=repo, check=True)
    subprocess.run(["git", "-c", "user.name=A", "-c", "user.email=a@b.c", "commit", "-qm", "m"], cwd=repo, check=True)


@pytest.fixture
def clean(repo):
    (repo / "ops/scale_rows.py").write_text(CLEAN)
    commit(repo)
    return repo


@pytest.fixture
def run(repo, monkeypatch):
    """In this process, so that a test can make a reader fail."""
    monkeypatch.chdir(repo)
    monkeypatch.delenv("KPATCH_DEBUG", raising=False)
    return lambda *arguments: CliRunner().invoke(cli.app, arguments, catch_exceptions=False)


@pytest.fixture
def unread(run):
    def listed(*arguments):
        done = run("check", "--format", "json", *arguments)
        report = json.loads(done.stdout)
        found = [(item["path"], item["reason"]) for item in report["skipped"] if item["unread"]]
        assert done.exit_code == bool(found or report["findings"])
        return found

    return listed


@pytest.mark.parametrize("command", COMMANDS, ids=" ".join)
@pytest.mark.parametrize("data", [BROKEN.encode(), CLEAN.encode("utf-16")], ids=["broken", "utf-16"])
def test_an_unread_file_gives_status_1(clean, run, command, data):
    assert run(*command).exit_code == 0
    (clean / "ops/new.py").write_bytes(data)
    done = run(*command)
    assert done.exit_code == 1
    assert "ops/new.py" in done.output
    assert "No findings" not in done.output


HARMLESS = {
    "Python 2": {"old.py": 'print "sysctl.conf needs tritonclient"\n'},
    "a template": {"setup.py": "name = {{ name }}%}\n"},
    "UTF-16 with no kernel": {"resource.h": "#define ICON 1\n".encode("utf-16")},
    "generated": {"made.py": "# @generated\n" + BROKEN},
    "generated, in UTF-16": {"generated/made.py": BROKEN.encode("utf-16")},
    "ignored by git": {"bad.py": BROKEN, ".gitignore": "bad.py\n"},
    "excluded": {"bad.py": BROKEN, "kpatch.toml": 'exclude = ["bad.py"]\n'},
    "an ignore comment": {"bad.cu": "// kpatch: ignore[int64-offsets]\n" + BROKEN_CUDA.format(name="bad")},
    "prose in a notebook": {"talk.ipynb": notebook("markdown", CLEAN)},
}


@pytest.mark.parametrize("files", HARMLESS.values(), ids=HARMLESS)
def test_what_was_not_asked_for_or_holds_no_kernel_fails_nothing(clean, run, files):
    for name, data in files.items():
        (clean / name).parent.mkdir(exist_ok=True)
        (clean / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    done = run("check")
    assert (done.exit_code, done.stdout.splitlines()[-1]) == (0, "No findings.")
    assert "unused ignore" not in done.stdout


def test_a_broken_file_that_only_launches_counts(clean, unread):
    (clean / "ops/use.py").write_text("from scale_rows import fill\nfill[1,](x)\nprint 1\n")
    assert [path for path, _ in unread()] == ["ops/use.py"]


@pytest.mark.parametrize(("end", "counts"), [("", False), ("__global__ void k() {}", True)])
def test_a_huge_header_counts_if_it_holds_a_kernel(clean, unread, end, counts):
    (clean / "table.h").write_text("\n" * (MAX_FILE_BYTES + 1) + end)
    assert len(unread()) == counts


def test_a_folder_that_cannot_be_listed_counts_unless_excluded(clean, unread, monkeypatch):
    def scandir(path, real=os.scandir):
        if str(path).endswith("locked"):
            raise PermissionError
        return real(path)

    (clean / "locked").mkdir()
    monkeypatch.setattr(os, "scandir", scandir)
    assert unread() == [("locked", "this folder cannot be listed")]
    (clean / "kpatch.toml").write_text('exclude = ["locked/"]\n')
    assert unread() == []


def test_two_unread_kernels_in_one_file_are_both_listed(clean, unread):
    kernel = (
        "@triton.jit\ndef {}(x):\n    o = tl.program_id(0)\n    " + "o = o + 1; " * 4000 + "tl.store(x + o * o, 0)\n"
    )
    (clean / "two.py").write_text(CLEAN + kernel.format("first") + kernel.format("second"))
    (clean / "two.cu").write_text(BROKEN_CUDA.format(name="third") + BROKEN_CUDA.format(name="fourth"))
    assert [reason.split()[0] for _, reason in unread()] == ["third", "fourth", "first", "second"]


def test_since_and_verify_count_only_unread_files_that_changed(clean, run, unread):
    files = {"a.py": BROKEN.encode(), "b.py": CLEAN.encode("utf-16"), "c.ipynb": notebook("code", CLEAN).encode()}
    for name, data in files.items():
        (clean / name).write_bytes(data)
    assert [path for path, _ in unread("--since", "HEAD")] == [*files]
    commit(clean)
    assert unread("--since", "HEAD") == []
    assert run(*COMMANDS[-1]).exit_code == 0
    for name, data in files.items():
        (clean / name).write_bytes(data + b"  ")
    assert [path for path, _ in unread("--since", "HEAD")] == [*files]


NEWER = {
    "type Size = int": (3, 12),
    "def first[T](items: list[T]): ...": (3, 12),
    'name = f"{sizes["rows"]}"': (3, 12),
    'name = t"{rows}"': (3, 14),
}


@pytest.mark.parametrize(("line", "version"), NEWER.items())
def test_syntax_of_a_newer_python_says_so(clean, unread, line, version):
    (clean / "new.py").write_text(f"{CLEAN}{line}\n")
    assert ["newer Python" in reason for _, reason in unread()] == [True] * (sys.version_info < version)


def test_a_plain_mistake_is_not_blamed_on_the_version(clean, unread):
    (clean / "new.py").write_text(BROKEN)
    assert ["newer Python" in reason for _, reason in unread()] == [False]


@pytest.mark.parametrize("arguments", [[], ["try.ipynb"]])
@pytest.mark.parametrize("text", [notebook("code", CLEAN), notebook("code", CLEAN)[:-5]], ids=["whole", "cut short"])
def test_a_notebook_with_kernels_is_unread(clean, unread, arguments, text):
    (clean / "try.ipynb").write_text(text)
    assert [(path, "notebook" in reason) for path, reason in unread(*arguments)] == [("try.ipynb", True)]
    assert clean / "try.ipynb" not in open_workspace([clean]).paths


@pytest.mark.parametrize("command", [["check"], ["check", "--format", "github"], ["apply", "--dry-run"]], ids=" ".join)
def test_no_findings_gives_the_count_of_possible_ones(clean, run, command):
    assert "--possible" not in run(*command).output
    body = "tl.store(x + tl.arange(0, 64) * stride, 0)\n\ndef go(x):\n    fill[(1,)](x, x.stride(-1))"
    (clean / "ops/scale_rows.py").write_text(CLEAN.replace("(x):", "(x, stride):").replace("tl.store(x, 0)", body))
    assert len(json.loads(run("check", "--possible", "--format", "json").stdout)["findings"]) == 1
    done = run(*command)
    assert (done.exit_code, done.output.splitlines()[-1]) == (
        0,
        "No findings. Add --possible to see 1 possible finding.",
    )


def failing(real, is_odd):
    def call(*arguments):
        if is_odd(*arguments):
            raise KeyError("surprise")
        return real(*arguments)

    return call


@pytest.fixture
def odd(repo):
    """A faulty kernel beside the one in ops/scale_rows.py, and a C++ one."""
    (repo / "ops/odd.py").write_text((repo / "ops/scale_rows.py").read_text().replace("scale_rows", "odd"))
    (repo / "ops/odd.cu").write_text("__global__ void fill(float* x) { x[blockIdx.x] = 1; }\n")


FAILURES = {
    "file": (analysis, "jit_functions", lambda module: module.path.stem == "odd", "ops/odd.py"),
    "kernel": (analysis, "trace", lambda project, kernel, limit: kernel.name == "odd_kernel", "ops/odd.py"),
    "C++ file": (Analysis, "_definitions", lambda self, path: True, "ops/odd.cu"),
    "C++ kernel": (Analysis, "view", lambda *arguments: True, "ops/odd.cu"),
}


@pytest.mark.parametrize("part_bytes", [parts.PART_BYTES, 100], ids=["whole", "forked"])
@pytest.mark.parametrize(("owner", "name", "is_odd", "path"), FAILURES.values(), ids=FAILURES)
def test_an_error_costs_one_file(odd, run, unread, monkeypatch, part_bytes, owner, name, is_odd, path):
    monkeypatch.setattr(parts, "PART_BYTES", part_bytes)
    monkeypatch.setattr(owner, name, failing(getattr(owner, name), is_odd))
    assert [(own, "KeyError: 'surprise'" in reason) for own, reason in unread()] == [(path, True)]
    assert "in scale_rows_kernel" in run("check", "--verbose").output
    assert "Traceback" not in run("check").output
    monkeypatch.setenv("KPATCH_DEBUG", "1")
    assert 'raise KeyError("surprise")' in run("check").output


def test_an_error_in_a_rule_costs_one_kernel(odd, run, unread, monkeypatch):
    def is_odd(project, kernels, request):
        return any(kernel.function.name == "odd_kernel" for kernel in kernels)

    rule = rules.RULES["int64-offsets"]
    monkeypatch.setitem(rules.RULES, rule.name, replace(rule, in_triton=failing(rule.in_triton, is_odd)))
    assert [path for path, _ in unread()] == ["ops/odd.py"]
    assert "in scale_rows_kernel" in run("check", "--verbose").output


def test_an_error_in_planning_costs_one_patch(odd, repo, run, monkeypatch):
    monkeypatch.setattr(parts, "PART_BYTES", 100)
    planning = failing(search._planned, lambda patch, *_: patch.kernels[0].name == "odd_kernel")
    monkeypatch.setattr(search, "_planned", planning)
    done = run("apply", "--require", "none")
    assert done.exit_code == 1
    assert "skipped: internal error on odd_kernel, KeyError" in done.output
    assert ["int64" in (repo / "ops" / name).read_text() for name in ("scale_rows.py", "odd.py")] == [True, False]
