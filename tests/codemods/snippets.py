"""Running the rules on text, with no files."""

import textwrap
from pathlib import Path

from codemods.request import Request
from codemods.search import find_patches
from codemods.triton.analysis import kernels_in
from codemods.triton.modules import Project

ROOT = Path("/project")
IMPORTS = "import torch\nimport triton\nimport triton.language as tl\n\n"


def project_of(files):
    """`files` is the text of `kernel.py`, or texts or bytes by relative path."""
    named = files if isinstance(files, dict) else {"kernel.py": files}
    return Project({ROOT / name: text if isinstance(text, bytes) else text.encode() for name, text in named.items()})


def patches(files, only=None, possible=False, rules=("int64-offsets",), **wanted):
    project = project_of(files)
    paths = frozenset(ROOT / name for name in only) if only else frozenset(project.files)
    return find_patches(project, Request(paths, possible, **wanted), rules)


def findings(files, **options):
    return [finding for patch in patches(files, **options) for finding in patch.findings]


def patched(files, candidate=0, **options):
    """The bytes of each file that changes, by relative path."""
    edits = [
        edit for patch in patches(files, **options) if patch.candidates for edit in patch.candidates[candidate].edits
    ]
    sources = project_of(files).edited_sources(edits)
    return {source.path.relative_to(ROOT).as_posix(): source.text.encode(source.encoding) for source in sources}


def changed_lines(text, **options):
    """The lines that patching `text` rewrites or adds."""
    after = patched(text, **options).get("kernel.py", b"").decode()
    return [line.strip() for line in after.splitlines() if line not in text.splitlines()]


def kernels(files):
    project = project_of(files)
    return kernels_in(project, sorted(project.files))


def module(text):
    return IMPORTS + textwrap.dedent(text)


def row_kernel(body, helpers="", extra=""):
    """A module whose kernel runs `body` in one program for each row of `x`. The launch hides `extra` parameters."""
    return (
        module(helpers)
        + f"\n@triton.jit\ndef kernel(x_ptr, ids_ptr, stride, n_rows, n_cols, BLOCK: tl.constexpr, {extra}):\n"
        + textwrap.indent(textwrap.dedent(body).strip("\n"), "    ")
        + "\n\ndef launch(x, ids, **rest):\n    n_rows, n_cols = x.shape\n"
        + "    kernel[(n_rows,)](x, ids, x.stride(0), n_rows, n_cols, BLOCK=64, **rest)\n"
    )
