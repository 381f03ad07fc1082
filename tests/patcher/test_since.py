import json
import subprocess

import pytest

CUDA = """\
__device__ int start(int row, int hidden_size) { return row * hidden_size; }
__global__ void fill(float* x, int hidden_size) { x[start(blockIdx.x, hidden_size) + threadIdx.x] = 1; }
__global__ void clear(float* x, int hidden_size) { x[blockIdx.x * hidden_size + threadIdx.x] = 0; }
void fill_all(float* x, int num_tokens, int hidden_size) { fill<<<num_tokens, 256>>>(x, hidden_size); }
void clear_all(float* x, int num_tokens, int hidden_size) { clear<<<num_tokens, 256>>>(x, hidden_size); }
"""


@pytest.fixture
def git(repo):
    def run(*arguments):
        identity = ("-c", "user.name=Test", "-c", "user.email=test@example.com")
        subprocess.run(["git", *identity, *arguments], cwd=repo, check=True, capture_output=True)

    (repo / "ops/fill.cu").write_text(CUDA)
    run("checkout", "-b", "trunk")
    run("add", ".")
    run("commit", "-m", "Start")
    return run


@pytest.fixture
def since(kpatch):
    def kernels(revision="HEAD"):
        done = kpatch("check", "--since", revision, "--format", "json")
        names = {finding["kernel"] for finding in json.loads(done.stdout)["findings"]}
        assert done.returncode == bool(names)
        return names

    return kernels


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("name", "old", "new", "changed"),
    [
        ("scale_rows.py", "    row =", "    # A comment.\n\n    row  =", set()),
        ("scale_rows.py", "x * tl.load", "x + tl.load", {"scale_rows_kernel"}),
        ("scale_rows.py", "BLOCK=block", "BLOCK=2 * block", {"scale_rows_kernel"}),
        ("fill.cu", "] = 0;", "]  =  0; /* A comment. */", set()),
        ("fill.cu", "] = 0;", "] = 2;", {"clear"}),
        ("fill.cu", "row * hidden_size;", "row * hidden_size + 1;", {"fill"}),
    ],
)
def test_a_kernel_changes_with_its_code_helpers_and_launch(git, repo, since, name, old, new, changed):
    edit(repo / "ops" / name, old, new)
    assert since() == changed


def test_a_new_kernel_counts_and_a_moved_one_does_not(git, repo, since):
    git("mv", "ops", "kernels")
    assert since() == set()
    (repo / "new.py").write_text((repo / "kernels/scale_rows.py").read_text().replace("scale_rows", "other"))
    assert since() == {"other_kernel"}


def test_what_the_base_branch_gained_since_is_not_this_branch_s_change(git, repo, since):
    git("branch", "topic")
    edit(repo / "ops/fill.cu", "] = 0;", "] = 2;")
    git("commit", "-am", "Change the base")
    git("checkout", "topic")
    edit(repo / "ops/fill.cu", "] = 1;", "] = 3;")
    git("commit", "-am", "Change the branch")
    assert since("trunk") == {"fill"}


def test_mistakes_are_named(git, kpatch, tmp_path):
    assert kpatch("check", "--since", "nowhere").stderr == "kpatch: nowhere: no such revision\n"
    (tmp_path / "elsewhere").mkdir()
    done = kpatch("check", "--since", "HEAD", cwd=tmp_path / "elsewhere")
    assert (done.returncode, done.stderr) == (2, "kpatch: --since needs paths that lie in one git repository\n")
