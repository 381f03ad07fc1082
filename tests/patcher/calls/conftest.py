import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from patcher import cli

LIBRARY = Path(__file__).with_name("library")
TRAIN = """\
import torch
from layer import double

rows = 3_000_000
x = torch.randn(rows, 1024, device="cuda", requires_grad=True)
double(x).sum().backward()
"""


@pytest.fixture
def project(repo, monkeypatch):
    """The current folder, with the library and train.py."""
    shutil.copytree(LIBRARY, repo, dirs_exist_ok=True)
    (repo / "train.py").write_text(TRAIN)
    monkeypatch.chdir(repo)
    return repo


@pytest.fixture
def script(project):
    def write(*lines):
        (project / "call.py").write_text("\n".join(["import torch; from others import *", *lines, ""]))
        return "call.py"

    return write


@pytest.fixture
def run(project, monkeypatch, capfd, environment):
    """Runs kpatch in this process."""

    def main(*arguments, status):
        monkeypatch.setenv("XDG_CACHE_HOME", environment["XDG_CACHE_HOME"])
        monkeypatch.setattr(sys, "argv", ["kpatch", *arguments])
        monkeypatch.setattr(cli.signal, "signal", lambda *_: None)
        with pytest.raises(SystemExit) as ending:
            cli.main()
        out, err = capfd.readouterr()
        assert (ending.value.code or 0) == status, out + err
        return SimpleNamespace(out=out, err=err)

    return main
