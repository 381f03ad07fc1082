"""What a person reads first, in `check` and in a pull request, and `--kernel`."""

import json
import subprocess

import pytest
from pathspec import GitIgnoreSpec

from patcher.report.markdown import prose

KERNEL = """
import triton
import triton.language as tl

@triton.jit
def {name}(side, x, y, n_heads, head_dim, BLOCK: tl.constexpr):
    token, cols = tl.program_id(0), tl.arange(0, BLOCK)
    gate = tl.load(side + token * head_dim + cols)
    value = tl.load(x + token * n_heads * head_dim + cols)
    tl.store(y + token * n_heads * head_dim + cols, gate * value)

def run_{name}(side, x, y):
    n_tokens, n_heads, head_dim = x.shape
    {name}[(n_tokens,)](side, x, y, n_heads, head_dim, BLOCK=128)
"""


def write(repo, **folders):
    (repo / "ops/scale_rows.py").unlink()
    for name, folder in folders.items():
        (repo / folder).mkdir(parents=True, exist_ok=True)
        (repo / folder / f"{name}.py").write_text(KERNEL.format(name=name))


def test_a_kernel_leads_with_what_breaks_first_and_its_twins_are_folded(repo, kpatch):
    write(repo, first="ops", second="ops", third="ops")
    lead, _, others, twins, summary = kpatch("check", "--possible").stdout.splitlines()
    assert lead.startswith("ops/first.py:9:") and "token * n_heads * head_dim wraps" in lead
    assert others.strip() == "and 2 more places, on lines 8 and 10"
    assert twins.strip() == "the same in 2 more kernels: second (ops/second.py:9) and third (ops/third.py:9)"
    assert summary.startswith("9 findings in 3 kernels") and "--verbose" in summary
    assert kpatch("check", "--possible", "--verbose").stdout.count("int64-offsets") == 9
    assert len(json.loads(kpatch("check", "--possible", "--format", "json").stdout)["findings"]) == 9


def test_a_row_of_the_table_is_a_pattern_that_excludes_it(repo, kpatch):
    write(repo, first="ops", second="ops/norm/_npu", third="ops/loss/_npu")
    table = kpatch("check", "--possible").stdout.split("Findings  Kernels  Folder\n")[1].split("\n\n")[0]
    assert [row.split() for row in table.splitlines()] == [["6", "2", "**/_npu/"], ["3", "1", "ops/*.py"]]
    (repo / "kpatch.toml").write_text('exclude = ["**/_npu/"]')
    assert "3 findings in 1 kernel" in kpatch("check", "--possible").stdout


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        (["lib/ops", "lib/ops/backends/_npu/ops"], ["lib/ops/*.py", "lib/ops/backends/_npu/ops/"]),
        ([".", "ops", "lib/ops/norm"], ["/*.py", "/ops/", "lib/ops/norm/"]),
        (["a/_npu", "b/_npu", "b/_npu/old"], ["**/_npu/*.py", "b/_npu/old/"]),
        (["ops", "[old]"], ["\\[old\\]/", "ops/"]),
    ],
)
def test_a_row_excludes_no_other_row_from_wherever_it_is_printed(repo, kpatch, folders, expected):
    write(repo, **{f"kernel{number}": folder for number, folder in enumerate(folders)})
    table = kpatch("check", "..", cwd=repo / "ops").stdout.split("Folder\n")[1].split("\n\n")[0]
    rows = {pattern: int(kernels) for _, kernels, pattern in map(str.split, table.splitlines())}
    assert sorted(rows) == expected
    files = [path.relative_to(repo) for path in repo.rglob("*.py")]
    assert rows == {row: len([*GitIgnoreSpec.from_lines([row]).match_files(files)]) for row in rows}


def test_a_kernel_with_findings_in_two_files_is_counted_once(repo, kpatch):
    kernel, launcher = KERNEL.format(name="first").replace("program_id(0)", "program_id(1)").split("def run_first")
    write(repo)
    (repo / "ops/first.py").write_text(kernel)
    (repo / "ops/host.py").write_text(
        "from first import first\ndef run" + launcher.replace("(n_tokens,)", "(1, n_tokens)")
    )
    text = kpatch("check").stdout
    assert "ops/first.py:" in text and "ops/host.py:" in text and " findings in 1 kernel;" in text


def test_a_quotient_of_numbers_stays_prose():
    assert prose("such as 8 × 128 / 64 (4 GiB)") == "such as 8 × 128 / 64 (4 GiB)"
    assert prose("/close 1 /close") == "`/close` 1 `/close`"


def test_kernel_picks_what_is_reported_and_written(repo, kpatch):
    write(repo, first="ops", second="ops", third="ops")
    found = json.loads(kpatch("check", "--kernel", "fir*", "--kernel", "third", "--format", "json").stdout)
    assert {finding["kernel"] for finding in found["findings"]} == {"first", "third"}
    assert kpatch("apply", "--kernel", "second", "--require", "none").returncode == 0
    assert [path.stem for path in repo.glob("ops/*.py") if "int64" in path.read_text()] == ["second"]
    assert kpatch("check", "--kernel", "second").returncode == 0


def test_a_misspelled_kernel_does_not_pass_for_a_clean_one(kpatch):
    done = kpatch("check", "--kernel", "scale_row_kernel")
    assert done.returncode == 2 and "scale_row_kernel: no kernel" in done.stderr


def test_a_pull_request_leads_with_the_public_functions_and_their_limit(repo, kpatch):
    write(repo, first="ops")
    (repo / "ops/__init__.py").write_text("from .first import run_first\n")
    subprocess.run(["git", "add", "."], cwd=repo, check=True)
    subprocess.run(["git", "-c", "user.name=T", "-c", "user.email=t@example.com", "commit", "-qm", "Start"], cwd=repo)
    _, opening, function, *_ = kpatch("pr", "--dry-run").stdout.split("\n\n")
    assert opening == "This repairs kernels that these launch:"
    assert function.startswith("- `run_first`: in `first`, `token * n_heads * head_dim` wraps")
    assert "from `n_tokens × n_heads × head_dim = 2^31`, such as 524,289 × 32 × 128" in function


def test_a_pull_request_for_a_call_names_what_it_patches_and_no_local_folder(repo, kpatch, example):
    (repo / "ops/bias_add.py").write_text(example("bias_add"))
    limited = example("scale_rows").replace("    out = ", "    assert n_rows < 10**6\n    out = ")
    (repo / "ops/scale_rows.py").write_text(limited)
    (repo / "ops/one.py").write_text(example("long_batch"))
    (repo / "ops/two.py").write_text(example("long_batch") + "from bias_add import bias_add\nbias_add(x, x[0])\n")
    subprocess.run(["git", "add", "."], cwd=repo, check=True)
    subprocess.run(["git", "-c", "user.name=T", "-c", "user.email=t@example.com", "commit", "-qm", "Start"], cwd=repo)
    done = kpatch("pr", "--dry-run", "--call", "ops/one.py")
    assert "refuses it at `ops/scale_rows.py:18`" in done.stdout and "\nops/one.py: " in done.stderr
    done = kpatch("pr", "--dry-run", "--call", "ops/two.py", "--kernel", "bias*")
    assert done.stdout.startswith("# Fix 32-bit offset overflows in bias_add\n")


def test_kernel_finds_a_shared_helper_s_fault_under_either_name(repo, kpatch):
    helper = "__device__ int start(int row, int hidden_size) { return row * hidden_size; }\n"
    user = """__global__ void NAME(float* x, int hidden_size) { x[start(blockIdx.x, hidden_size)] = 1; }
void run_NAME(float* x, int num_tokens, int hidden_size) { NAME<<<num_tokens, 1>>>(x, hidden_size); }
"""
    (repo / "k.cu").write_text(helper + user.replace("NAME", "fill") + user.replace("NAME", "paint"))
    for name in ("fill", "paint"):
        assert f"int64-offsets in {name}:" in kpatch("check", "--kernel", name).stdout
