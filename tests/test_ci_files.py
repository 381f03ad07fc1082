"""The commit hook, the action and the example workflows."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from pre_commit.clientlib import load_manifest
from typer.main import get_command

from codemods.cuda.files import SUFFIXES
from patcher.cli import app

ROOT = Path(__file__).parents[1]
ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
WORKFLOWS = sorted((ROOT / "examples/workflows").glob("*.yml"))


def test_the_hook_takes_the_files_that_kpatch_reads_and_heeds_exclude(repo, kpatch):
    (hook,) = load_manifest(str(ROOT / ".pre-commit-hooks.yaml"))
    assert set(re.findall(r"\w+", hook["files"])) == {"py", *(suffix[1:] for suffix in SUFFIXES)}
    assert not re.search(hook["files"], "stubs.pyi") and not hook["additional_dependencies"]
    arguments = [*shlex.split(hook["entry"])[1:], "ops/scale_rows.py"]
    assert kpatch(*arguments).returncode == 1
    (repo / "kpatch.toml").write_text('exclude = ["ops"]\n')
    assert kpatch(*arguments).returncode == 0


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint; see scripts/setup-tools")
def test_the_workflows_pass_actionlint(repo):
    """With the action as a local one, so that its metadata and the inputs it is given are checked too."""
    shutil.copy(ROOT / "action.yml", repo)
    folder = repo / ".github/workflows"
    folder.mkdir(parents=True)
    for path in WORKFLOWS:
        shutil.copy(path, folder)
        (folder / f"local-{path.name}").write_text(path.read_text().replace("uses: OWNER/kpatch@REVISION", "uses: ./"))
    done = subprocess.run(["actionlint"], cwd=repo, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")
    local = folder / "local-pull-request.yml"
    local.write_text(local.read_text().replace("since:", "snice:"))
    assert "snice" in subprocess.run(["actionlint"], cwd=repo, capture_output=True, text=True).stdout


def test_no_expression_is_written_into_a_script():
    jobs = [job for path in WORKFLOWS for job in yaml.safe_load(path.read_text())["jobs"].values()]
    scripts = [step["run"] for job in (ACTION["runs"], *jobs) for step in job["steps"] if "run" in step]
    assert scripts and not any("${{" in script for script in scripts)


def test_the_bot_has_the_options_that_its_workflow_passes():
    (line,) = re.findall(r'kpatch" pr (.*)', (ROOT / "examples/workflows/weekly-bot.yml").read_text())
    options = {name for parameter in get_command(app).commands["pr"].params for name in parameter.opts}
    assert options >= set(re.findall(r"--[\w-]+", line))


@pytest.fixture
def action(repo, environment, tmp_path):
    """Runs the action's last step as the runner would, with this environment in place of the one that it installs."""
    (tmp_path / "kpatch/bin").mkdir(parents=True)
    (tmp_path / "kpatch/bin/kpatch").write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m patcher "$@"\n')
    (tmp_path / "kpatch/bin/kpatch").chmod(0o755)
    step = ACTION["runs"]["steps"][-1]

    def run(inputs):
        values = {name: described["default"] for name, described in ACTION["inputs"].items()} | inputs
        return run_step(step, values, sys.executable, repo, environment | {"RUNNER_TEMP": str(tmp_path)})

    return run


def run_step(step, inputs, python, folder, environment):
    values = {f"inputs.{name}": value for name, value in inputs.items()} | {"steps.python.outputs.python-path": python}
    variables = {name: values[re.fullmatch(r"\${{ (\S+) }}", value)[1]] for name, value in step["env"].items()}
    command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]]
    return subprocess.run(command, cwd=folder, env=environment | variables, capture_output=True, text=True)


@pytest.mark.parametrize("callers", ["", "/callers/lib"])
def test_the_action_finds_libpython_and_leaves_the_callers_environment(tmp_path, environment, callers):
    programs = [tmp_path / name for name in ("tool cache/x64/bin/python", "kpatch/bin/python", "kpatch/bin/kpatch")]
    for program in programs:
        program.parent.mkdir(parents=True, exist_ok=True)
        program.write_text('#!/bin/sh\necho "$LD_LIBRARY_PATH"\n')
        program.chmod(0o755)
    setup, *steps = ACTION["runs"]["steps"]
    inputs = {name: described["default"] for name, described in ACTION["inputs"].items()}
    env = environment | {"RUNNER_TEMP": str(tmp_path), "LD_LIBRARY_PATH": callers}
    seen = "".join(run_step(step, inputs, str(programs[0]), tmp_path, env).stdout for step in steps)
    assert seen.splitlines() == [f"{tmp_path}/tool cache/x64/lib:{callers}".rstrip(":")] * 3
    assert setup["with"]["update-environment"] is False
    assert not any(re.search("GITHUB_(ENV|PATH)", step["run"]) for step in steps)


def test_the_action_annotates_and_fails(action):
    done = action({})
    assert done.returncode == 1 and done.stdout.startswith("::error file=ops/scale_rows.py,line=12,")


def test_the_action_passes_its_inputs_as_text(action, repo):
    name = "-a b $(touch ran) `touch ran` *.py"
    shutil.copy(repo / "ops/scale_rows.py", repo / name)
    inputs = {"paths": f"{name}\r\nops\n", "format": "sarif", "output": "a b.sarif", "fail-on-findings": "false"}
    done = action(inputs | {"select": "int64-offsets", "possible": "true"})
    assert (done.returncode, done.stdout) == (0, "")
    assert len(json.loads((repo / "a b.sarif").read_text())["runs"][0]["results"]) == 4
    assert not (repo / "ran").exists()


def test_an_error_fails_the_action_even_where_findings_do_not(action):
    done = action({"since": "no such; revision", "fail-on-findings": "false"})
    assert (done.returncode, done.stderr) == (2, "kpatch: no such; revision: no such revision\n")
    assert action({"possible": "yes"}).returncode == 2
