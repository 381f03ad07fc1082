"""A closed terminal ends the user's command, and leaves no folder behind."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import pytest

WAITS = 'echo $$ > "$FLAGS/new"; mv "$FLAGS/new" "$FLAGS/pid"; until [ -e "$FLAGS/go" ]; do sleep 0.05; done; exit 3'
COMMANDS = {"apply": ["apply", "--run", WAITS], "diagnose": ["diagnose", "--", "sh", "-c", WAITS]}


@pytest.fixture
def started(repo, environment, tmp_path):
    """kpatch with its command under way, and that command's process id."""
    (tmp_path / "scratch").mkdir()
    with contextlib.ExitStack() as stack:

        def start(arguments, disposition):
            process = subprocess.Popen(
                [sys.executable, "-m", "patcher", *arguments],
                cwd=repo,
                env=environment | {"FLAGS": str(tmp_path), "TMPDIR": str(tmp_path / "scratch")},
                preexec_fn=lambda: signal.signal(signal.SIGHUP, disposition),
            )
            stack.enter_context(process)
            stack.callback((tmp_path / "go").touch)
            while not (tmp_path / "pid").exists():
                assert process.poll() is None
                time.sleep(0.02)
            return process, int((tmp_path / "pid").read_text())

        yield start


@pytest.mark.parametrize("arguments", COMMANDS.values(), ids=COMMANDS)
def test_hangups_end_the_command_and_remove_its_folder(started, tmp_path, arguments):
    process, command = started(arguments, signal.SIG_DFL)
    # The shell and the terminal each send one, so another can come during the clean-up.
    while process.poll() is None:
        process.send_signal(signal.SIGHUP)
        time.sleep(0.001)
    assert (process.returncode, list((tmp_path / "scratch").iterdir())) == (130, [])
    with pytest.raises(ProcessLookupError):
        os.kill(command, 0)


@pytest.mark.parametrize(("name", "status"), [("apply", 2), ("diagnose", 0)])
def test_under_nohup_the_command_runs_to_its_end(started, tmp_path, name, status):
    process, _ = started(COMMANDS[name], signal.SIG_IGN)
    process.send_signal(signal.SIGHUP)
    (tmp_path / "go").touch()
    assert process.wait() == status
