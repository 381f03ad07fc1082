import pickle
import subprocess
import sys

from codemods.triton.analysis import kernels_in
from patcher.discovery import open_workspace
from patcher.verify.lift import lift

PACKAGE = {
    "__init__.py": "import not_installed",
    "compat.py": "from not_installed import triton, tl",
    "shared.py": """
from house.compat import tl, triton
import not_installed

try:
    from not_installed import FAST
except ImportError:
    FAST = False
UNUSED = print("ran")
WIDTH = tl.constexpr(2 * 8)

if FAST:
    @triton.jit
    def first(row):
        return row * 1000
else:
    @triton.jit
    def first(row):
        return row * WIDTH
""",
    "ops.py": """
from house.compat import tl, triton
from . import shared
from .shared import WIDTH as W
from not_installed import tuned

class Op:
    @staticmethod
    @tuned(key="n")
    @triton.jit(do_not_specialize=["n"])
    def kernel(x, n, LIMIT: tl.constexpr = tuned.LIMIT):
        tl.store(x + shared.first(tl.program_id(0)), n + W)
""",
}
RUN = """
import pickle, sys, torch
from patcher.verify.worker.loading import load
x = torch.zeros(32, dtype=torch.int32)
load(pickle.load(sys.stdin.buffer))[(2,)](x, 3, 0)
print(x[::16].tolist())
"""


def test_a_kernel_runs_where_its_package_cannot_be_imported(tmp_path, environment):
    (tmp_path / "house").mkdir()
    for name, text in PACKAGE.items():
        (tmp_path / "house" / name).write_text(text)
    workspace = open_workspace([tmp_path / "house/ops.py"])
    (kernel,) = kernels_in(workspace.project, workspace.paths)
    lifted = lift(workspace.project, kernel.function)
    env = environment | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(
        [sys.executable, "-c", RUN], input=pickle.dumps(lifted), cwd=tmp_path, env=env, capture_output=True
    )
    assert done.stdout == b"[19, 19]\n", done.stderr.decode()
    assert "do_not_specialize=['n']" in lifted.modules[lifted.entry]
