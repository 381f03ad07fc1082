"""What users stored under 0.2.1 still means the same. record.py made the data by running that release."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from patcher.settings import load
from tests.patcher.forge.servers import GitLab

STORED = Path(__file__).parent / "0.2.1"


def stored(name):
    return json.loads((STORED / name).read_text())


def git(folder, *arguments, stdin=None):
    return subprocess.run(["git", *arguments], cwd=folder, input=stdin, check=True, stdout=subprocess.PIPE).stdout


def restore(folder):
    """The kernels on main, and the bot's branches. Every commit gets the id that it had."""
    git(folder, "fast-import", "--quiet", stdin=(STORED / "repository.fast-export").read_bytes())


@pytest.fixture
def repo(tmp_path):
    git(tmp_path, "init", "--quiet", "-b", "main", "repo")
    restore(tmp_path / "repo")
    git(tmp_path / "repo", "reset", "--quiet", "--hard")
    return tmp_path / "repo"


@pytest.mark.parametrize("name", ["pyproject.toml", "kpatch.toml"])
def test_every_setting(tmp_path, name):
    text = (STORED / "settings.toml").read_text()
    (tmp_path / name).write_text(text if name == "pyproject.toml" else re.sub(r"\[tool.kpatch]|tool.kpatch.", "", text))
    settings = load(tmp_path)
    assert settings.select == ("int64-offsets", "grid-stride", "release-atomics")
    assert settings.exclude == ("third_party/", "benchmarks/*.py")
    assert (settings.max_slowdown, settings.run) == (3, "pytest tests/kernels")
    assert (settings.include_dirs, settings.compile_commands) == ((tmp_path / "include",), tmp_path / "build")
    assert (settings.compiler_flags, settings.bounds) == (("-DNDEBUG",), {"num_slots": 65_536})
    assert {role.name: size for role, size in settings.sizes.items()} == {
        "ELEMENTS": 2**30,
        "ROWS": 2**20,
        "BATCH": 512,
        "REQUESTS": 2048,
        "VOCABULARY": 32_000,
        "HIDDEN": 8192,
        "PAGES": 1024,
        "OTHER": 100,
        "HEAD_SIZE": 128,
        "EXPERTS": 8,
        "HEADS": 32,
        "SPLITS": 4,
        "TILE": 64,
        "TOP_K": 2,
    }


def statement(repo, finding):
    return repo / finding["path"], finding["line"]


def signature(repo, finding):
    """A finding in a helper is covered from its kernel, in another file."""
    path = repo / finding["path"].replace("addressing.py", "sums.py")
    before = re.split(rf"(?:def|void) {finding['kernel']}\(", path.read_text())[0]
    return path, before.count("\n") + 1


def decorator(repo, finding):
    path, line = signature(repo, finding)
    return path, line - (path.suffix == ".py")


@pytest.mark.parametrize(
    ("place", "form"),
    [
        (statement, "{code}  {sign} kpatch: ignore[{rule}]"),
        (statement, "{sign} kpatch: ignore[{rule}] it cannot happen\n{code}"),
        (signature, "{code}  {sign} kpatch: ignore[{rule}] it cannot happen"),
        (decorator, "{code}  {sign} kpatch: ignore[{rule}]"),
        (decorator, "{sign} kpatch: ignore[int64-offsets, grid-stride, release-atomics] only tests launch it\n{code}"),
    ],
)
def test_ignore_comments_cover_what_was_reported(kpatch, repo, place, form):
    places = {(*place(repo, finding), finding["rule"]) for finding in stored("report.json")["findings"]}
    for path, line, rule in sorted(places, reverse=True):
        lines = path.read_text().split("\n")
        lines[line - 1] = form.format(code=lines[line - 1], sign="#" if path.suffix == ".py" else "//", rule=rule)
        path.write_text("\n".join(lines))
    done = kpatch("check", "--format", "json", "ops", "csrc")
    report = json.loads(done.stdout)
    assert (done.returncode, report["findings"]) == (0, [])
    unused = {(repo / ignore["path"], ignore["rule"]) for ignore in report["unused_ignores"]}
    assert unused.isdisjoint((path, rule) for path, _, rule in places)


def test_each_alert_keeps_its_identity(kpatch):
    alerts = stored("alerts.json")
    results = json.loads(kpatch("check", "--format", "sarif").stdout)["runs"][0]["results"]
    assert [{key: result[key] for key in alerts[0]} for result in results] == alerts


def shape(value, name=""):
    """The path and type of each key at any depth. What was null could be of any type."""
    if isinstance(value, dict):
        return {(name, dict)}.union(*(shape(inner, f"{name}.{key}") for key, inner in value.items()))
    if isinstance(value, list):
        return {(name, list)}.union(*(shape(inner, f"{name}[]") for inner in value))
    return {(name, None)} if value is None else {(name, None), (name, type(value))}


def test_reports_keep_their_keys(kpatch, tmp_path):
    before = stored("report.json")
    kpatch("apply", "--dry-run", "--report", tmp_path / "report.json")
    after = json.loads((tmp_path / "report.json").read_text())
    assert (after["schema"], shape(before) - shape(after)) == (1, set())
    del before["patches"]
    assert shape(before) - shape(json.loads(kpatch("check", "--format", "json").stdout)) == set()


def test_the_report_on_a_log_keeps_its_keys(kpatch):
    after = json.loads(kpatch("diagnose", "--log", "other/train.log", "--format", "json").stdout)
    assert (after["schema"], shape(stored("log-report.json")) - shape(after)) == (1, set())


@pytest.mark.parametrize("can_finish", [True, False])
def test_an_interrupted_apply_is_finished_or_undone(kpatch, repo, can_finish):
    left = stored("interrupted-apply.json")
    [pending] = (name for name in left if name.endswith(".new"))
    patched = {"csrc/helper.cu": left["csrc/helper.cu"], "ops/twice.py": left[pending]}
    for name in left.keys() if can_finish else left.keys() - {pending}:
        (repo / name).write_text(left[name])
    assert kpatch("apply", "--require", "none", "--select", "grid-stride", *patched).returncode == 0
    changed = git(repo, "ls-files", "--modified", "--others").decode().splitlines()
    assert {name: (repo / name).read_text() for name in changed} == (patched if can_finish else {})


@pytest.fixture
def forge(tmp_path, repo):
    mock = GitLab(tmp_path / "forge")
    restore(mock.folder / "owner/kernels.git")
    git(repo, "remote", "add", "origin", f"{mock.url}/owner/kernels.git")
    yield mock
    mock.shutdown()
    mock.server_close()


@pytest.fixture
def bot(kpatch, forge):
    def run():
        options = ("--forge", "gitlab", "--require", "none", "--max-open", "20")
        done = kpatch("pr", *options, KPATCH_TOKEN=forge.token, GIT_CONFIG_GLOBAL=os.devnull)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def test_open_pull_requests_are_kept_up(forge, bot):
    requests = stored("pull-requests.json")
    for request in requests:
        forge.add(**request | {"body": f"A maintainer's note\n\n{request['body']}"})
    assert len(re.findall("^(?:Updated|Up to date)", bot(), re.MULTILINE)) == len(requests)
    assert [item["state"] for item in forge.items] == ["opened"] * len(requests)
    for item in forge.items:
        assert item["description"].startswith("A maintainer's note")
        assert len(re.findall(r"<!-- kpatch:\d", item["description"])) == 1


def test_declined_pull_requests_do_not_return(forge, bot):
    requests = stored("pull-requests.json")
    for request in requests:
        # Under another name, the marker alone has to hold the patches back.
        forge.add(**request | {"branch": request["branch"] + "-again"}, state="closed")
    assert bot().count("turned down") == len(requests)
    assert {method for method, _ in forge.log} == {"GET"}


def test_branches_that_were_pushed_before_a_kill_get_their_pull_requests(forge, bot):
    bot()
    assert {item["source_branch"] for item in forge.items} == {item["branch"] for item in stored("pull-requests.json")}
