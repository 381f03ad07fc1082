import io
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pexpect
import pytest
from rich.console import Console

from patcher import pipeline
from patcher.outcomes import DECLINED, NOT_REVIEWED, Answer, patched_files
from patcher.pipeline import decide
from patcher.report import text
from patcher.survey import survey
from patcher.verify.policy import Policy
from patcher.verify.verdicts import Verdict

PROMPT = "[q]uit: "
ODD = "`x` @name | [red]:smile: \x1b]0;title\x07\x9b"
ESCAPED = r"`x` @name | [red]:smile: \x1b]0;title\x07\x9b"
UNCHECKED = Policy(Verdict.UNCHECKED)


@pytest.fixture
def files(repo):
    return [*(shutil.copy(repo / "ops/scale_rows.py", repo / f"ops/{n}.py") for n in "ab"), repo / "ops/scale_rows.py"]


@pytest.fixture
def terminal(repo, environment):
    """Runs `apply` on a terminal, and gives its status and all that it showed."""

    def run(*arguments, keys=(), **variables):
        env = {k: v for k, v in environment.items() if k != "NO_COLOR"} | {"TERM": "xterm"} | variables
        command = ["-m", "patcher", "apply", "--require", "none", *arguments]
        with pexpect.spawn(sys.executable, command, cwd=repo, env=env, encoding="utf-8", timeout=30) as child:
            child.logfile_read = screen = io.StringIO()
            for key in keys:
                child.expect_exact(PROMPT)
                child.send(key)
            child.expect(pexpect.EOF)
        return child.exitstatus, screen.getvalue()

    return run


@pytest.fixture
def two_rules(repo):
    """One kernel with a patch of each of two rules, the second in several files."""
    case = Path(__file__).parents[2] / "fixtures/triton/grid-stride/helper-and-two-modules/before"
    shutil.copytree(case, repo / "case")
    kernel = repo / "case/rows.py"
    kernel.write_text(kernel.read_text().replace("row.to(tl.int64)", "row"))
    return survey([repo / "case"], None, possible=False, fixes=True)


def answering(*answers):
    left = iter(answers)
    return lambda *_: next(left)


@pytest.mark.parametrize(
    ("keys", "status", "written", "summary"),
    [
        (["what\n", "n\n", "ALL\n"], 1, [False, True, True], "Wrote 2 patches (2 unchecked); 1 declined."),
        (["y\n", "yes\n", "y\n"], 0, [True, True, True], "Wrote 3 patches (3 unchecked)."),
        (["y\n", "q\n"], 1, [True, False, False], "Wrote 1 patch (1 unchecked); 2 not reviewed."),
        (["y\n", "\x04"], 1, [True, False, False], "Wrote 1 patch (1 unchecked); 2 not reviewed."),
        (["y\n", "\x03"], 130, [False, False, False], "Patch 2 of 3"),
    ],
    ids=["no and all", "yes", "quit", "end of input", "ctrl-c"],
)
def test_answers(terminal, files, keys, status, written, summary):
    ended, screen = terminal("--interactive", keys=keys)
    assert (ended, ["int64" in file.read_text() for file in files]) == (status, written)
    assert summary in screen
    first = screen.partition(PROMPT)[0]
    assert re.search(r"(?s)Patch 1 of 3.*ops/a.py:12.*wraps from.*\+    row = .*int64.*unchecked", first)
    assert "ops/b.py" not in first


def test_no_terminal_is_an_error(kpatch):
    done = kpatch("apply", "--interactive")
    assert (done.returncode, done.stderr.count("\n"), "needs a terminal" in done.stderr) == (2, 1, True)


@pytest.fixture
def odd(repo):
    file = (repo / "ops/scale_rows.py").rename(repo / f"ops/{ODD}.py")
    file.write_bytes(file.read_text().replace("n_cols)\n", f"n_cols)  # {ODD}\n").replace("\n", "\r\n").encode())
    return file


def test_the_prompt_and_the_coloured_diff_keep_text_as_text(terminal, odd):
    before = odd.read_bytes()
    status, screen = terminal("--dry-run", "--interactive", keys=["y\n"])
    assert (status, odd.read_bytes()) == (1, before)
    for part in screen.split(PROMPT):
        assert "\x1b[32m+    row = tl.program_id(0).to(tl.int64)\x1b[0m" in part
        assert f"# {ESCAPED}" in part and "b/ops/`x` @name | [red]:smile: \\033" in part
    assert f"ops/{ESCAPED}.py:12" in screen
    assert not re.search("\x1b]|\x07|\x9b", screen)


def test_no_color(terminal):
    _, screen = terminal("--dry-run", NO_COLOR="1")
    assert "\n+    row = " in screen
    assert not re.search(r"\x1b\[(\d+;)*3\d[;m]", screen)


def test_a_pipe_gets_the_bytes(kpatch, odd):
    done = kpatch("apply", "--dry-run", text=False, FORCE_COLOR="1")
    assert done.stdout.startswith(b'--- "a/ops/') and f"# {ODD}\r\n".encode() in done.stdout
    assert b"\x1b[" not in done.stdout and b"Would write 1 patch" in done.stderr


def test_a_kernel_name_stays_text(repo):
    found = survey([repo], None, possible=False, fixes=True)
    (outcome,) = decide(found, UNCHECKED)
    console = Console(file=(screen := io.StringIO()))
    text.show_findings(console, found.project, [replace(found.findings[0], kernel=ODD)])
    patch = replace(outcome.patch, kernels=(replace(outcome.patch.kernels[0], name=ODD),))
    text.show_outcome(console, replace(outcome, patch=patch))
    assert screen.getvalue().count(ESCAPED) == 2


def test_a_later_rule_is_planned_on_what_was_accepted(two_rules, repo):
    first, second = outcomes = decide(two_rules, UNCHECKED, ask=answering(Answer.NO, Answer.YES))
    assert (first.held_back, second.held_back, len(second.candidate.paths) > 1) == (DECLINED, None, True)
    alone = survey([repo / "case"], "grid-stride", possible=False, fixes=True)
    assert patched_files(two_rules.project, outcomes) == patched_files(alone.project, decide(alone, UNCHECKED))


def test_all_covers_later_rules(two_rules):
    assert decide(two_rules, UNCHECKED, ask=answering(Answer.ALL)) == decide(two_rules, UNCHECKED)


def test_quit_plans_nothing_more(two_rules, monkeypatch):
    monkeypatch.delattr(pipeline, "replanned")
    assert [o.held_back for o in decide(two_rules, UNCHECKED, ask=answering(Answer.QUIT))] == [NOT_REVIEWED] * 2


def test_the_command_runs_again_with_the_chosen_patches(repo, files, monkeypatch):
    runs = []

    def gate(command, project, earlier, outcomes, tree):
        runs.append([not outcome.held_back for outcome in outcomes])
        return outcomes

    monkeypatch.setattr(pipeline, "hold_back_failures", gate)
    found = survey([repo], None, possible=False, fixes=True)
    policy = SimpleNamespace(bar=Verdict.UNCHECKED, command="true")  # A real one would start the compilers too.
    decide(found, policy, ask=answering(Answer.NO, Answer.ALL))
    assert runs == [[True, True, True], [False, True, True]]
