"""The bot's whole life, against a real Gitea."""

import os
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from types import SimpleNamespace

import httpx
import pytest

from tests.patcher.forge.servers import real_gitea

pytestmark = pytest.mark.skipif(not shutil.which("gitea"), reason="needs gitea; scripts/setup-tools installs it")
OPTIONS = ("--forge", "gitea", "--require", "none")


@pytest.fixture(scope="module")
def gitea():
    with real_gitea() as server:
        yield server


@pytest.fixture
def site(gitea, clones, pr, tmp_path):
    (url, tokens), name = gitea, tmp_path.name

    def call(method, path, user="owner", **content):
        headers = {"Authorization": f"token {tokens[user]}"}
        response = httpx.request(
            method, f"{url}/api/v1/{path.format(f'repos/owner/{name}')}", headers=headers, json=content
        )
        return response.raise_for_status().json() if response.content else response.raise_for_status()

    def requests():
        pages = (call("GET", f"{{}}/pulls?state=all&page={page}") for page in (1, 2, 3))
        return sorted((item for page in pages for item in page), key=lambda item: item["number"])

    call("POST", "user/repos", name=name, default_branch="main")
    public = f"{url}/owner/{name}.git"
    person, checkout = clones(public.replace("//", f"//owner:{tokens['owner']}@"), public)
    # Gitea takes in a push after it has answered it.
    while call("GET", "{}")["empty"]:
        time.sleep(0.1)
    run = partial(pr, *OPTIONS, KPATCH_TOKEN=tokens["owner"])
    return SimpleNamespace(**locals())


def test_open_run_again_move_the_base_and_fix_elsewhere(site, example):
    site.call("POST", "{}/labels", name="kernels", color="#000000")
    (site.checkout.folder / "ops/scale.py").write_text("unsaved = True\n")
    state = [("for-each-ref",), ("status", "--porcelain"), ("worktree", "list"), ("config", "--local", "--list")]
    before = [site.checkout.git(*command) for command in state]
    options = ("--signoff", "--title-prefix", "[Bugfix]", "--label", "kernels", "--label", "absent", "--draft")
    assert "may not exist: absent" in site.run(*options)
    assert [site.checkout.git(*command) for command in state] == before
    [request] = site.requests()
    branch = request["head"]["ref"]
    assert request["title"] == "WIP: [Bugfix] Fix 32-bit offset overflows in scale_rows_kernel"
    assert request["draft"] and [label["name"] for label in request["labels"]] == ["kernels"]
    first = site.person.tip(branch)
    assert "tl.program_id(0).to(tl.int64)" in site.person.git("show", f"{first}:ops/scale.py")
    assert "Test <test@example.org>" in site.person.git("log", "-1", "--format=%(trailers:key=Signed-off-by)", first)

    assert "Up to date" in site.run(*options)
    assert site.person.tip(branch) == first
    assert [item["body"] for item in site.requests()] == [request["body"]]

    site.call("PATCH", "{}/pulls/1", body=f"Seen on our cluster.\r\n\r\n{request['body']}\r\n\r\nShip it.")
    site.person.land({"ops/scale.py": "# A new first line.\n" + example("scale_rows")})
    assert "Updated" in site.run(*options)
    [updated] = site.requests()
    assert site.person.git("rev-parse", f"{site.person.tip(branch)}^").strip() == site.person.tip("main")
    assert updated["body"].startswith("Seen on our cluster.") and updated["body"].endswith("Ship it.")
    assert "Line 13" in updated["body"] and updated["body"].count("A tool wrote") == 1
    assert updated["title"] == request["title"]

    site.person.land({"ops/scale.py": example("scale_rows").replace("id(0)", "id(0).to(tl.int64)")})
    assert "Closed" in site.run()
    assert [item["state"] for item in site.requests()] == ["closed"]

    # Nobody turned it down, so a fault that comes back gets a new one.
    site.person.land({"ops/scale.py": example("scale_rows")})
    site.run()
    assert [item["state"] for item in site.requests()] == ["closed", "open"]


@pytest.mark.parametrize("how", [(), ("--amend", "--no-edit")], ids=["added", "amended"])
def test_a_persons_commit_is_never_overwritten(site, example, how):
    site.run()
    branch = site.requests()[0]["head"]["ref"]
    site.person.git("checkout", "--quiet", site.person.tip(branch))
    (site.person.folder / "ops/scale.py").write_text("mine = True\n")
    site.person.git("commit", "--all", *(how or ("--message", "Mine")))
    site.person.git("push", "--force", "origin", f"HEAD:{branch}")
    theirs = site.person.tip(branch)
    site.person.land({"README": "moved"})
    assert "a person has changed its branch" in site.run()
    assert site.person.tip(branch) == theirs
    assert [item["state"] for item in site.requests()] == ["open"]


def test_what_was_closed_stays_closed_on_any_page_and_in_any_group(site, example):
    site.run()
    site.call("PATCH", "{}/pulls/1", state="closed")
    site.person.git("push", "origin", "--delete", site.requests()[0]["head"]["ref"])
    for name in ("one", "two"):
        site.person.git("checkout", "--quiet", "main")
        site.person.commit({name: name})
        site.person.git("push", "origin", f"HEAD:refs/heads/{name}")
        site.call("POST", "{}/pulls", head=name, base="main", title=name)
    site.person.land({"ops/bias.py": example("bias_add")})
    assert "1 patch turned down in" in site.run()
    closed, _, _, new = site.requests()
    assert closed["state"] == "closed"
    assert "ops/bias.py" in new["body"] and "scale_rows_kernel" not in new["body"]


def test_killed_between_the_push_and_the_request(site, environment, tmp_path):
    killer = tmp_path / "bin/git"
    killer.parent.mkdir()
    killer.write_text(f'#!/bin/sh\n{shutil.which("git")} "$@" || exit\ncase "$*" in *" push "*) kill -9 $PPID;; esac\n')
    killer.chmod(0o755)
    env = environment | {"PATH": f"{killer.parent}:{os.environ['PATH']}", "KPATCH_TOKEN": site.tokens["owner"]}
    env |= {"GIT_CONFIG_GLOBAL": os.environ["GIT_CONFIG_GLOBAL"], "TMPDIR": str(tmp_path)}
    assert subprocess.run([sys.executable, "-m", "patcher", "pr", *OPTIONS], env=env).returncode == -signal.SIGKILL
    pushed = site.person.git("ls-remote", "origin", "refs/heads/kpatch/*")
    assert pushed and not site.requests()
    site.run()
    [request] = site.requests()
    assert pushed.split() == [request["head"]["sha"], f"refs/heads/{request['head']['ref']}"]
    assert site.person.git("ls-remote", "origin", "refs/heads/kpatch/*") == pushed


def test_from_a_fork(site):
    fork = site.call("POST", "{}/forks", user="forker")
    site.checkout.git("remote", "add", "mine", fork["clone_url"])
    assert "Opened" in site.run("--fork", "mine", KPATCH_TOKEN=site.tokens["forker"])
    assert "Up to date" in site.run("--fork", "mine", KPATCH_TOKEN=site.tokens["forker"])
    assert [item["head"]["repo"]["id"] for item in site.requests()] == [fork["id"]]
    assert not site.person.git("ls-remote", "origin", "refs/heads/kpatch/*")
