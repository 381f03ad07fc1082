"""Running the rules on C++ text, with no files."""

import textwrap
from pathlib import Path

import pytest

from codemods.project import Project
from codemods.request import Request
from codemods.rules import RULES
from codemods.search import find_patches

ROOT = Path("/project")
INCLUDES = "#include <cstdint>\n"
OFFSETS, GRIDS, ATOMICS = "int64-offsets", "grid-stride", "release-atomics"


def each(cases):
    return pytest.mark.parametrize("case", cases.values(), ids=cases)


def by_name(files):
    """`files` is the text of `kernel.cu`, or texts or bytes by relative path."""
    named = files if isinstance(files, dict) else {"kernel.cu": files}
    return {name: text if isinstance(text, bytes) else text.encode() for name, text in named.items()}


def project_of(files):
    return Project({ROOT / name: data for name, data in by_name(files).items()})


def _patches(project, rule, only=None, possible=False):
    paths = frozenset(ROOT / name for name in only) if only else frozenset(project.files)
    found = find_patches(project, Request(paths, possible), [rule] if rule else RULES)
    assert project.unread == []
    return found


def patches(files, rule=None, **options):
    return _patches(project_of(files), rule, **options)


def findings(files, rule=None, **options):
    return [finding for patch in patches(files, rule, **options) for finding in patch.findings]


def reasons(files, rule, **options):
    """Why each finding has no automatic fix."""
    return [finding.no_fix for finding in findings(files, rule, **options)]


def candidates(files, rule, **options):
    """The bytes of every file by relative path, under each candidate of the only patch."""
    project = project_of(files)
    (patch,) = _patches(project, rule, **options)
    changes = (project.edited(candidate.edits).sources.changed for candidate in patch.candidates)
    return [by_name(files) | {path.relative_to(ROOT).as_posix(): data for path, data in c.items()} for c in changes]


def texts(text, rule):
    """`kernel.cu` under each candidate."""
    return [files["kernel.cu"].decode() for files in candidates(text, rule)]


def changed_lines(files, rule, candidate=0):
    """The lines that a patch rewrites or adds, apart from their indentation and from lone closing braces."""

    def lines(named):
        return [line.strip() for data in named.values() for line in data.decode().splitlines()]

    before = {*lines(by_name(files)), "}"}
    return [line for line in lines(candidates(files, rule)[candidate]) if line not in before]


def block(text):
    return textwrap.indent(textwrap.dedent(text).strip("\n"), "  ") + "\n"


def row_kernel(body, above="", extra="", launch=None):
    """A file whose kernel runs `body` in one block for each token. `extra` parameters are passed straight on."""
    passed = "".join(f", {parameter.split()[-1]}" for parameter in extra.split(",") if extra)
    extra = extra and f", {extra}"
    launch = launch or f"kernel<<<num_tokens, 256>>>(x, num_tokens, hidden_size{passed});"
    return (
        f"{INCLUDES}{textwrap.dedent(above)}\n"
        f"__global__ void kernel(float* x, int num_tokens, int hidden_size{extra}) {{\n{block(body)}}}\n\n"
        f"void launch(float* x, int num_tokens, int hidden_size{extra}) {{\n{block(launch)}}}\n"
    )


def tall_kernel(body="x[blockIdx.y] = 1;", above="", launch=None, extra=""):
    """The same with the tokens on grid y."""
    launch = launch or "kernel<<<dim3(1, num_tokens), 256>>>(x, num_tokens, hidden_size);"
    return row_kernel(body, above, extra, launch)


def flag_kernel(signal, wait, above="", flag="int* flag"):
    """A file whose first block writes data and signals, and whose others wait and read it."""
    first, others = block(f"data[0] = 7;\n{signal}"), block(f"{wait}\nout[blockIdx.x] = data[0];")
    body = f"if (blockIdx.x == 0) {{\n{first}}} else {{\n{others}}}"
    return (
        f"{INCLUDES}{textwrap.dedent(above)}\n"
        f"__global__ void kernel(int* out, int* data, {flag}) {{\n{block(body)}}}\n\n"
        f"void launch(int* out, int* data, {flag}) {{\n  kernel<<<8, 1>>>(out, data, {flag.split()[-1]});\n}}\n"
    )
