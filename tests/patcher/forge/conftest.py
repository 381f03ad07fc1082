import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from patcher import cli
from patcher.forge import api


class Clone:
    def __init__(self, folder):
        self.folder = folder

    def git(self, *arguments):
        return subprocess.run(["git", *arguments], cwd=self.folder, check=True, capture_output=True, text=True).stdout

    def commit(self, files, *options):
        for name, text in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_bytes(text.encode())
        self.git("add", "--all")
        self.git("commit", "--quiet", "--message", "Edit", *options)

    def tip(self, branch):
        self.git("fetch", "--quiet", "origin")
        return self.git("rev-parse", f"origin/{branch}").strip()

    def land(self, files, branch="main", *options):
        self.git("checkout", "--quiet", "--detach", self.tip(branch))
        self.commit(files, *options)
        self.git("push", "--quiet", "--force", "origin", f"HEAD:refs/heads/{branch}")


@pytest.fixture
def clones(tmp_path, monkeypatch, example):
    """A maintainer's clone, which can push, and the one that the bot runs in, which holds no credentials."""
    (tmp_path / "gitconfig").write_text("[user]\nname = Test\nemail = test@example.org\n")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))

    def make(push_url, public_url, files=None):
        person, checkout = Clone(tmp_path / "person"), Clone(tmp_path / "checkout")
        person.folder.mkdir()
        person.git("init", "--quiet", "-b", "main")
        person.commit(files or {"ops/scale.py": example("scale_rows")})
        person.git("remote", "add", "origin", str(push_url))
        person.git("push", "--quiet", "origin", "main")
        person.git("clone", "--quiet", ".", checkout.folder)
        checkout.git("remote", "set-url", "origin", public_url)
        monkeypatch.chdir(checkout.folder)
        return person, checkout

    return make


@pytest.fixture
def waits(monkeypatch):
    asked = []
    monkeypatch.setattr(api, "time", SimpleNamespace(sleep=asked.append, time=time.time))
    return asked


@pytest.fixture
def pr(monkeypatch, capfd, waits, environment):
    """Runs `kpatch pr` in this process, and gives all that it prints."""

    def run(*arguments, status=0, **variables):
        for name, value in ({"XDG_CACHE_HOME": environment["XDG_CACHE_HOME"]} | variables).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(sys, "argv", ["kpatch", "pr", *arguments])
        monkeypatch.setattr(cli.signal, "signal", lambda *_: None)
        with pytest.raises(SystemExit) as ending:
            cli.main()
        output = "".join(capfd.readouterr())
        assert (ending.value.code or 0) == status, output
        return output

    return run
