"""What a person reads first, in `check` and in a pull request, and `--kernel`."""

import json
import subprocess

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
    assert [row.split() for row in table.splitlines()] == [["6", "2", "**/_npu/"], ["3", "1", "ops/"]]
    (repo / "kpatch.toml").write_text('exclude = ["**/_npu/"]')
    assert "3 findings in 1 kernel" in kpatch("check", "--possible").stdout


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
    assert opening == "This repairs:"
    assert function.startswith("- `run_first`: in `first`, `token * n_heads * head_dim` wraps")
    assert "from `n_tokens × n_heads × head_dim = 2^31`, such as 524,289 × 32 × 128" in function
