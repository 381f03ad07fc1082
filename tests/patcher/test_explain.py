import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pexpect
import pytest

from codemods.rules import RULES
from patcher.report.pages import page

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("rule", RULES)
def test_a_page_is_the_docs_on_that_rule_and_no_other(rule):
    own, _, native = page(rule).partition("\n## In CUDA and HIP\n")
    assert own == (ROOT / f"docs/{rule}.md").read_text()
    assert f"## {rule}\n{native}\n## " in (ROOT / "docs/cuda.md").read_text() + "\n## "
    assert native.strip() and "\n## " not in native


def test_an_unknown_rule_is_an_error(kpatch):
    done = kpatch("explain", "cuda")
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == f"kpatch: unknown rule 'cuda'; the rules are: {', '.join(RULES)}\n"


def test_a_terminal_gets_it_rendered(environment):
    arguments = ["-m", "patcher", "explain", "grid-stride"]
    terminal = pexpect.spawn(sys.executable, arguments, env=environment | {"TERM": "xterm"}, encoding="utf-8")
    shown = terminal.read()
    assert terminal.wait() == 0
    assert "\x1b[" in shown and "What is reported" in shown and "## " not in shown and "```" not in shown


def test_the_wheel_holds_the_pages_and_a_pipe_gets_them_plain(tmp_path):
    source = tmp_path / "source"
    for name in ("codemods", "patcher", "docs"):
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools.build_meta import build_wheel; build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    shutil.rmtree(source)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert "patcher/docs/cuda.md" in wheel.namelist()
        wheel.extractall(tmp_path / "site")
    command = [sys.executable, "-m", "patcher", "explain", "int64-offsets"]
    done = subprocess.run(command, cwd=tmp_path / "site", env=os.environ | {"FORCE_COLOR": "1"}, capture_output=True)
    assert (done.returncode, done.stdout.decode()) == (0, page("int64-offsets"))
