"""The bot against mocks of GitHub and GitLab."""

import base64
import json
import os
import re
import time
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest

from patcher.forge.bot import Bot
from patcher.verify.verdicts import Evidence, Verdict
from tests.patcher.forge.servers import GitHub, GitLab

both = pytest.mark.parametrize("site", [GitHub, GitLab], indirect=True)


@pytest.fixture
def site(request, tmp_path, clones, pr):
    mock = getattr(request, "param", GitHub)(tmp_path / "forge")
    person, checkout = clones(mock.folder / "owner/kernels.git", f"{mock.url}/owner/kernels.git")
    run = partial(pr, "--forge", mock.kind, "--require", "none", KPATCH_TOKEN=mock.token)
    yield SimpleNamespace(
        mock=mock, person=person, checkout=checkout, run=run, seen=lambda: [*map(mock.view, mock.items)]
    )
    mock.shutdown()
    mock.server_close()


def writes(mock):
    return [entry for entry in mock.log if entry[0] != "GET"]


@both
def test_open_update_and_close(site, example):
    site.run("--draft", "--label", "bug", "--label", "gpu")
    [request] = site.seen()
    assert request["draft"] and request["labels"] == ["bug", "gpu"]
    for number in range(230):
        site.mock.add(f"topic-{number}", "")
    site.mock.log.clear()
    assert "Up to date" in site.run()
    assert not writes(site.mock)

    site.person.land({"ops/scale.py": example("scale_rows") + example("scale_rows").replace("scale_rows", "twin")})
    site.run()
    assert site.seen()[0]["title"].endswith("in 2 kernels in ops/scale.py") and site.seen()[0]["draft"]
    site.mock.items[0]["title"] = "A better title"
    site.person.land({"ops/scale.py": example("scale_rows")})
    site.run()
    assert site.seen()[0]["title"] == "A better title" and "twin" not in site.seen()[0]["body"]

    site.person.land({"ops/scale.py": ""})
    site.run()
    assert not site.seen()[0]["is_open"] and len(site.seen()) == 231


@both
def test_a_fork_and_a_marker_copied_by_a_stranger(site):
    site.checkout.git("remote", "add", "mine", f"{site.mock.url}/forker/kernels.git")
    site.run("--fork", "mine")
    [request] = site.seen()
    assert site.mock.has_branch(2, request["branch"]) and not site.mock.has_branch(1, request["branch"])
    # To a bot that pushes to the repository itself, that pull request is anyone's.
    site.mock.items[0]["state"] = "closed"
    assert "turned down" in site.run("--fork", "mine")
    assert "Opened" in site.run()


@pytest.mark.parametrize("may_grant", [True, False])
def test_maintainers_may_edit_a_forks_branch_wherever_that_can_be_granted(site, may_grant):
    site.mock.may_grant_edits = may_grant
    site.checkout.git("remote", "add", "mine", f"{site.mock.url}/forker/kernels.git")
    assert "Opened" in site.run("--fork", "mine")
    [request] = site.seen()
    assert request.get("maintainer_can_modify", True) is may_grant


def test_a_push_that_needs_the_workflow_scope_says_so(site):
    refusal = "refusing to allow a GitHub App to create or update workflow `ci.yml` without `workflows` permission"
    hook = site.mock.folder / "forker/kernels.git/hooks/pre-receive"
    hook.write_text(f"#!/bin/sh\necho '{refusal}'\nexit 1\n")
    hook.chmod(0o755)
    site.checkout.git("remote", "add", "mine", f"{site.mock.url}/forker/kernels.git")
    output = site.run("--fork", "mine", status=2)
    assert "workflows have changed" in output and "`workflow` scope" in output and "sync the fork" in output
    assert not writes(site.mock)


@pytest.mark.parametrize("site", [GitLab], indirect=True)
def test_gitlab_under_a_sub_path(site):
    site.mock.sub_path = "/tools/gitlab"
    home = site.mock.url + site.mock.sub_path
    site.checkout.git("remote", "set-url", "origin", f"{home}/owner/kernels.git")
    site.checkout.git("remote", "add", "mine", f"{home}/forker/kernels.git")
    assert "--api-url" in site.run(status=2)
    assert "Opened" in site.run("--fork", "mine", "--api-url", f"{home}/api/v4")


@both
def test_a_reverted_patch_is_not_proposed_again_but_a_new_fault_is(site, example):
    site.run()
    site.person.land({"notes": "added before the merge"}, site.seen()[0]["branch"])
    site.mock.merged(site.mock.items[0])
    assert "merged and then undone" in site.run()
    site.person.land({"ops/scale.py": example("scale_rows").replace("x_stride", "x_pitch")})
    assert "Opened" in site.run()


@pytest.mark.parametrize(("fate", "said"), [("merged", "merged and then undone"), ("closed", "turned down")])
def test_a_marker_of_version_1_keeps_its_meaning_though_the_kernel_moves(site, fate, said):
    site.run()
    [item] = site.mock.items
    field = "body" if "body" in item else "description"
    item[field] = re.sub(r'kpatch:2 (.*_kernel":)"\w+"', r'kpatch:1 \1"5f0c1e"', item[field])
    assert '"5f0c1e"' in item[field]
    site.mock.merged(item) if fate == "merged" else item.update(state="closed")
    assert said in site.run()
    site.person.git("mv", "ops/scale.py", "ops/moved.py")
    site.person.commit({})
    site.person.git("push", "origin", "HEAD:main")
    assert said in site.run()


def test_a_fault_that_this_run_cannot_see_or_patch_is_not_gone(site, example):
    site.person.land({"other/empty.py": ""})
    site.checkout.git("pull", "--quiet", site.person.folder, "HEAD")
    site.run()
    site.mock.log.clear()
    assert "does not look for" in site.run("other")
    assert "does not look for" in site.run("--select", "grid-stride")
    site.person.land({"ops/scale.py": example("scale_rows") + "def ("})
    assert "one of its files could not be read" in site.run()
    site.person.land({"ops/scale.py": "", "ops/moved.py": example("scale_rows") + "def ("})
    assert "one of its files could not be read" in site.run()
    assert not writes(site.mock)


def test_nothing_is_opened_or_closed_without_a_gpu(site, pr):
    options = ("--forge", "github", "--report", "report.json")
    variables = {"GITHUB_TOKEN": site.mock.token, "CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
    assert "--require compiled would accept it" in pr(*options, **variables)
    [patch] = json.loads((site.checkout.folder / "report.json").read_text())["patches"]
    assert (patch["verdict"], patch["paths"]) == ("compiled", ["ops/scale.py"])
    assert not site.seen()
    site.run()
    assert "its faults remain" in pr(*options, **variables)
    assert site.seen()[0]["is_open"]


def test_a_plain_merge_of_the_base_is_no_takeover(site):
    site.run()
    branch = site.seen()[0]["branch"]
    site.person.land({"README": "moved"})
    site.person.git("checkout", "--quiet", site.person.tip(branch))
    site.person.git("merge", "--no-edit", "origin/main")
    site.person.git("push", "origin", f"HEAD:{branch}")
    merge = site.person.tip(branch)
    assert "Left alone" not in site.run()
    assert site.person.tip(branch) == merge
    site.person.land({"smuggled": "into the merge"}, branch, "--amend")
    assert "a person has changed its branch" in site.run()


def test_what_people_do_while_the_checks_run_stands(site, monkeypatch):
    site.run()
    branch, act = site.seen()[0]["branch"], Bot.act
    site.person.land({"README": "moved"})
    monkeypatch.setattr(Bot, "act", lambda *given: site.person.land({"mine": ""}, branch) or act(*given))
    assert "a person has changed its branch" in site.run()
    assert site.person.git("log", "-1", "--format=%s", site.person.tip(branch)) == "Edit\n"


def test_crlf_stays_and_a_sparse_checkout_hides_nothing(site, example):
    site.person.land({"ops/scale.py": example("scale_rows").replace("\n", "\r\n"), "docs/a": ""})
    site.person.land({".gitattributes": "* text=auto\n"})
    site.checkout.git("sparse-checkout", "set", "docs")
    site.run()
    tip = site.person.tip(site.seen()[0]["branch"])
    assert site.person.git("diff", "--numstat", f"{tip}^", tip) == "1\t1\tops/scale.py\n"


def test_a_moved_kernel_keeps_its_pull_request_and_a_namesake_does_not_inherit_a_no(site, example):
    site.run()
    site.person.git("mv", "ops/scale.py", "ops/moved.py")
    site.person.commit({})
    site.person.git("push", "origin", "HEAD:main")
    assert "Updated" in site.run()
    [request] = site.seen()
    assert request["is_open"] and "ops/moved.py" in request["body"]
    site.mock.items[0]["state"] = "closed"
    site.person.git("rm", "ops/moved.py")
    site.person.commit({"other.py": example("scale_rows").replace("x_stride", "x_pitch")})
    site.person.git("push", "origin", "HEAD:main")
    assert "Opened" in site.run()


def test_a_no_to_a_helper_holds_for_a_new_caller(site, example):
    text = example("scale_rows").replace("x_ptr + row * x_stride", "x_ptr + start(x_stride)")
    text = text.replace("out_ptr + row * out_stride", "out_ptr").replace("import torch", "from helper import start")
    helper = (
        "import triton\nimport triton.language as tl\n@triton.jit\ndef start(s):\n    return tl.program_id(0) * s\n"
    )
    site.person.land({"ops/scale.py": text, "ops/helper.py": helper})
    assert "Opened" in site.run()
    site.mock.items[0]["state"] = "closed"
    site.person.land({"ops/earlier.py": text.replace("scale_rows", "earlier")})
    assert "turned down" in site.run()
    assert len(site.seen()) == 1


def test_one_slow_timing_takes_no_patch_out(site, example, monkeypatch):
    site.person.land({"ops/bias.py": example("bias_add")})
    site.run()
    site.mock.log.clear()
    act, slow = Bot.act, {"evidence": Evidence(Verdict.REJECTED, too_slow=True), "held_back": "3% slower"}

    def with_one_slow(bot, proposer):
        first, *rest = proposer.outcomes
        act(bot, replace(proposer, outcomes=[replace(first, **slow), *rest]))

    monkeypatch.setattr(Bot, "act", with_one_slow)
    assert "Left alone" in site.run()
    assert not writes(site.mock)


def test_the_limit_on_open_pull_requests(site, example):
    site.person.land({f"{folder}/k{n}.py": example("scale_rows") for folder in "ab" for n in range(12)})
    assert "1 more pull request must wait" in site.run("--max-open", "2")
    site.run("--max-open", "2")
    assert len(site.seen()) == 2
    site.mock.items[0]["state"] = "closed"
    site.run("--max-open", "2")
    assert [item["is_open"] for item in site.seen()] == [False, True, True]


def test_a_long_body_is_cut_to_the_limit(site, example):
    head, kernel = example("scale_rows").split("@triton.jit")
    kernels = ("@triton.jit" + kernel.replace("scale_rows", f"{'long' * 150}{n}") for n in range(45))
    site.person.land({"ops/scale.py": head + "".join(kernels)})
    site.run()
    assert "over this forge's limit" in site.seen()[0]["body"] and "A tool wrote" in site.seen()[0]["body"]
    assert "Up to date" in site.run()


def test_rate_limits(site, waits):
    reset = int(time.time()) + 1000
    site.mock.script += [
        (429, {}, {"Retry-After": 7}),
        (403, {}, {"X-RateLimit-Remaining": 0, "X-RateLimit-Reset": reset}),
        (403, {"message": "You have exceeded a secondary rate limit"}),
        (502, {}),
    ]
    assert "Opened" in site.run()
    assert waits == [7, pytest.approx(1000, abs=100), 240, 8, 1]
    site.mock.script += [(429, {})] * 5
    assert "gave 429" in site.run(status=2)


def test_the_token_stays_out_of_logs_files_and_commands(site, pr, tmp_path):
    wrong = "wrong-token-0123456789abcdef"
    output = site.run(status=2, KPATCH_TOKEN=wrong)
    assert "Bad credentials" in output and wrong not in output
    # As a CI checkout leaves it.
    site.checkout.git("config", f"http.{site.mock.url}/.extraheader", "Authorization: Basic c3RhbGU=")
    hook = site.checkout.folder / ".git/hooks/pre-push"
    hook.write_text(f"#!/bin/sh\nenv >> {tmp_path}/seen\n")
    hook.chmod(0o755)
    # The arguments of every process between this one and the command. The machine's others are not ours to judge.
    parents = f"p=$$; while [ $p -ne {os.getpid()} ]; do cat /proc/$p/cmdline; p=$(cut -d' ' -f4 /proc/$p/stat); done"
    spy = f"(env; git config --list; {parents}) >> {tmp_path}/seen; touch litter"
    variables = {"KPATCH_TOKEN": site.mock.token, "COPY": f"https://x:{site.mock.token}@host", "GH_TOKEN": wrong}
    output = pr("--forge", "github", "--require", "compiled", "--run", spy, CUDA_VISIBLE_DEVICES="", **variables)
    seen = (tmp_path / "seen").read_text(errors="replace")
    assert "PATH=" in seen and "touch litter" in seen and "Opened" in output
    header = base64.b64encode(f"x-access-token:{site.mock.token}".encode()).decode()
    assert [secret for secret in (site.mock.token, wrong, header) if secret in seen + output] == []
    assert not any(site.mock.token.encode() in f.read_bytes() for f in site.checkout.folder.rglob("*") if f.is_file())
    assert site.person.git("diff", "--name-only", "main", site.person.tip(site.seen()[0]["branch"])) == "ops/scale.py\n"


def test_a_newer_marker_stops_the_run(site):
    site.mock.add("kpatch/future", "<!-- kpatch:3 {} -->")
    assert "upgrade kpatch" in site.run(status=2)
    assert not writes(site.mock)


def test_a_dry_run_needs_no_token_or_remote(site, pr):
    site.checkout.git("remote", "remove", "origin")
    (site.checkout.folder / "ops/new.py").touch()
    output = pr("--dry-run")
    assert output.startswith("# Fix 32-bit offset overflows in scale_rows_kernel\n")
    for part in ("neither compiled nor run", "+++ b/ops/scale.py", "Uncommitted changes", "Would open 1 pull request."):
        assert part in output
    assert not site.mock.log


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "pass --forge"),
        (("--forge", "gitlab"), "set KPATCH_TOKEN or GITLAB_TOKEN"),
        (("--forge", "github", "--remote", "nowhere"), "no git remote nowhere"),
        (("--forge", "github", "--base", "nowhere"), "nowhere"),
        (("--forge", "github", "untracked"), "untracked is not part of main"),
    ],
)
def test_errors_name_their_cause(site, pr, arguments, message):
    (site.checkout.folder / "untracked").mkdir()
    output = pr(*arguments, status=2, GITHUB_TOKEN=site.mock.token, KPATCH_TOKEN="", GITLAB_TOKEN="")
    assert message in output and output.count("\n") == 1
