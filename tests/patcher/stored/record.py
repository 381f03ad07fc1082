"""Run a release of kpatch, and keep what it leaves with its users in a folder beside this file.

    python -m tests.patcher.stored.record CHECKOUT VERSION

A folder is recorded once. A test that fails on it is mended in kpatch, since users cannot record theirs again.
Its settings.toml is written by hand, with every key that the release documents.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.patcher.forge.servers import GitLab

SOURCES = {
    "ops/addressing.py": "triton/int64-offsets/helper-in-another-module/before/addressing.py",
    "ops/sums.py": "triton/int64-offsets/helper-in-another-module/before/kernel.py",
    "ops/numbering.py": "triton/grid-stride/both-axes/before/kernel.py",
    "ops/differences.py": "triton/release-atomics/relaxed-flag/before/kernel.py",
    "csrc/helper.cu": "cuda/int64-offsets/helper-parameter-and-return/before/kernel.cu",
    "csrc/grid.cu": "cuda/grid-stride/dim3-constructor/before/kernel.cu",
    "csrc/flag.cu": "cuda/release-atomics/volatile-flag/before/kernel.cu",
}
OTHER_FILES = {
    "ops/twice.py": """\
import triton
import triton.language as tl


@triton.jit
def twice_kernel(x_ptr, y_ptr, x_stride, y_stride, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    cols = tl.arange(0, BLOCK)
    tl.store(y_ptr + row * y_stride + cols, 2 * tl.load(x_ptr + row * x_stride + cols))


def twice(x, y):
    n_rows, n_cols = x.shape
    twice_kernel[(n_rows,)](x, y, x.stride(0), y.stride(0), BLOCK=n_cols)
""",
    "other/broken.py": "import triton\n\n@triton.jit\ndef (\n",
    "other/unused.py": "x = 1  # kpatch: ignore[grid-stride]\n",
    "other/train.log": """\
[rank1]: Traceback (most recent call last):
[rank1]:   File "ops/sums.py", line 20, in row_sums
[rank1]:     row_sums_kernel[(n_rows,)](x, sums, x.stride(0), n_cols, BLOCK=triton.next_power_of_2(n_cols))
[rank1]: RuntimeError: Triton Error [CUDA]: an illegal memory access was encountered
""",
}
DIES_AFTER_ONE_FILE = """
import os, pathlib
from patcher.cli import main
replace = pathlib.Path.replace
pathlib.Path.replace = lambda *paths: replace(*paths) and os._exit(1)
main()
"""


def record(release, project, into):
    mock = GitLab(project.parent / "forge")
    environment = os.environ | {"PYTHONPATH": str(release), "GIT_CONFIG_GLOBAL": os.devnull, "KPATCH_TOKEN": mock.token}

    def run(*command, cwd=project):
        return subprocess.run(command, cwd=cwd, env=environment, stdout=subprocess.PIPE, text=True).stdout

    def kpatch(*arguments):
        return run(sys.executable, "-m", "patcher", *arguments)

    def keep(name, content):
        (into / name).write_text(json.dumps(content, indent=1, ensure_ascii=False) + "\n")

    files = {name: (release / "fixtures" / source).read_text() for name, source in SOURCES.items()} | OTHER_FILES
    for name, text in files.items():
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text(text)
    run("git", "init", "--quiet", "-b", "main")
    run("git", "add", "--all")
    run("git", "-c", "user.name=Test", "-c", "user.email=test@example.org", "commit", "--message", "Add kernels")

    results = json.loads(kpatch("check", "--format", "sarif"))["runs"][0]["results"]
    keep("alerts.json", [{key: r[key] for key in ("ruleId", "locations", "partialFingerprints")} for r in results])
    keep("log-report.json", json.loads(kpatch("diagnose", "--log", "other/train.log", "--format", "json")))
    kpatch("apply", "--dry-run", "--report", "../report.json")
    shutil.copy(project.parent / "report.json", into)

    forge = mock.folder / "owner/kernels.git"
    run("git", "push", "--quiet", forge, "main")
    run("git", "remote", "add", "origin", f"{mock.url}/owner/kernels.git")
    kpatch("pr", "--forge", "gitlab", "--require", "none", "--max-open", "9")
    views = map(mock.view, mock.items)
    keep("pull-requests.json", [{key: view[key] for key in ("branch", "title", "body")} for view in views])
    (into / "repository.fast-export").write_text(run("git", "fast-export", "--all", cwd=forge))

    run(sys.executable, "-c", DIES_AFTER_ONE_FILE, "apply", "--require", "none", "csrc/helper.cu", "ops/twice.py")
    left = run("git", "ls-files", "--modified", "--others").splitlines()
    keep("interrupted-apply.json", {name: (project / name).read_text() for name in left})


if __name__ == "__main__":
    checkout, version = sys.argv[1:]
    (folder := Path(__file__).parent / version).mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        record(Path(checkout).resolve(), Path(scratch, "project"), folder)
