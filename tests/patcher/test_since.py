import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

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
        names = sorted(finding["kernel"] for finding in json.loads(done.stdout)["findings"])
        assert done.returncode == bool(names)
        return names

    return kernels


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


CLEAR = "x[blockIdx.x * hidden_size + threadIdx.x] = 0;"


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("scale_rows.py", "    row =", "    # A comment.\n\n    row  ="),
        ("scale_rows.py", "x * tl.load", "x + tl.load"),
        ("scale_rows.py", "    block =", "    assert x.is_cuda\n    block ="),
        ("scale_rows.py", "x_stride", "pitch"),
        ("scale_rows.py", "scale_rows_kernel", "renamed_kernel"),
        ("fill.cu", "] = 0;", "] = 2;"),
        ("fill.cu", "row * hidden_size;", "row * hidden_size + 1;"),
    ],
)
def test_touching_a_kernel_or_its_launcher_blames_nobody_for_old_faults(git, repo, since, name, old, new):
    edit(repo / "ops" / name, old, new)
    assert since() == []


def test_a_copy_of_an_old_fault_in_the_same_kernel_is_new(git, repo, since):
    edit(repo / "ops/fill.cu", CLEAR, CLEAR + "\n" + CLEAR.replace("= 0", "+= 1"))
    assert since() == ["clear"]


def test_a_fault_that_a_launcher_in_another_file_brings_out_is_new(git, repo, since):
    kernel = "__global__ void mark(char* x) { x[blockIdx.y] = 1; }\n"
    host = '#include "mark.cuh"\nvoid mark_all(char* x, int num_tokens) { mark<<<dim3(1, 8), 1>>>(x); }\n'
    (repo / "ops/mark.cuh").write_text(kernel)
    (repo / "ops/host.cu").write_text(host)
    git("add", ".")
    git("commit", "-m", "Add a sound kernel")
    edit(repo / "ops/host.cu", "dim3(1, 8)", "dim3(1, num_tokens)")
    assert since() == ["mark"]


def test_a_new_kernel_counts_and_a_moved_one_does_not(git, repo, since):
    git("mv", "ops", "kernels")
    assert since() == []
    (repo / "new.py").write_text((repo / "kernels/scale_rows.py").read_text().replace("scale_rows", "other"))
    assert since() == ["other_kernel"] * 2


def test_mending_one_kernel_excuses_no_fault_in_another(git, repo, since):
    wipe = "".join(line.replace("clear", "wipe") for line in CUDA.splitlines(keepends=True) if "clear" in line)
    mended = CUDA.replace("x[blockIdx.x", "x[(int64_t)blockIdx.x")
    (repo / "ops/fill.cu").write_text(mended + wipe)
    assert since() == ["wipe"]
    git("commit", "-am", "Mend one kernel and add another")
    (repo / "ops/fill.cu").write_text(CUDA + wipe.replace("x[blockIdx.x", "x[(int64_t)blockIdx.x"))
    assert since() == ["clear"]


def test_mending_a_kernel_excuses_no_fault_in_its_namesake(git, repo, since):
    shutil.copy(repo / "ops/scale_rows.py", repo / "ops/vendor.py")
    edit(repo / "ops/scale_rows.py", "program_id(0)", "program_id(0).to(tl.int64)")
    assert since() == ["scale_rows_kernel"] * 2


def test_mending_one_offset_excuses_none_into_another_tensor(git, repo, since):
    path = repo / "ops/scale_rows.py"
    edit(path, "row * out_stride", "row.to(tl.int64) * out_stride")
    git("commit", "-am", "Mend the store")
    edit(path, "row.to(tl.int64) * out_stride", "row * out_stride")
    edit(path, "row * x_stride", "row.to(tl.int64) * x_stride")
    assert since() == ["scale_rows_kernel"]


@pytest.mark.parametrize("names", ["row scale_rows_kernel", "row x_ptr", "row x_ptr scale_rows_kernel"])
def test_several_renamings_at_once_make_no_new_finding(git, repo, since, names):
    path = repo / "ops/scale_rows.py"
    path.write_text(re.sub(rf"\b({names.replace(' ', '|')})\b", r"\1_2", path.read_text()))
    assert since() == []


def test_a_kernel_may_move_to_another_file(git, repo, since):
    lines = CUDA.splitlines(keepends=True)
    (repo / "ops/fill.cu").write_text("".join(line for line in lines if "clear" not in line))
    (repo / "ops/clear.cu").write_text("".join(line for line in lines if "clear" in line))
    assert since() == []


@pytest.mark.parametrize("follower", ["__global__ void fill", "__global__ void clear"])
def test_a_new_caller_of_a_faulty_helper_is_not_blamed(git, repo, since, follower):
    caller = "".join(line.replace("fill", "add") for line in CUDA.splitlines(keepends=True) if "fill" in line)
    edit(repo / "ops/fill.cu", follower, caller + follower)
    assert since() == []


def test_what_the_base_branch_mended_since_is_not_this_branch_s_fault(git, repo, since):
    git("branch", "topic")
    edit(repo / "ops/fill.cu", "x[blockIdx.x", "x[(int64_t)blockIdx.x")
    git("commit", "-am", "Mend the base")
    git("checkout", "topic")
    assert since("trunk") == []
    git("checkout", "trunk")
    edit(repo / "ops/fill.cu", "(int64_t)", "")
    assert since() == ["clear"]


def test_a_submodule_is_compared_with_its_pinned_commit(git, repo, since):
    git("-c", "protocol.file.allow=always", "submodule", "add", str(repo), "third")
    git("commit", "-m", "Add a submodule")
    assert since() == []
    edit(repo / "third/ops/fill.cu", CLEAR, CLEAR + "\n" + CLEAR.replace("= 0", "+= 1"))
    assert since() == ["clear"]


@pytest.fixture
def pre_commit(repo, environment, tmp_path):
    """The real pre-commit, with the published hook and its documented arguments, on this checkout's kpatch."""
    root = Path(__file__).parents[2]
    (hook,) = yaml.safe_load((root / ".pre-commit-hooks.yaml").read_text())
    documented = yaml.safe_load((root / "docs/ci.md").read_text().split("```yaml")[1].split("```")[0])
    entry = hook["entry"].replace("kpatch", f"{shlex.quote(sys.executable)} -m patcher")
    hook |= documented["repos"][0]["hooks"][0] | {"language": "system", "entry": entry}
    config = tmp_path / "hooks.yaml"
    config.write_text(yaml.dump({"repos": [{"repo": "local", "hooks": [hook]}]}))

    def passes(*arguments):
        command = [sys.executable, "-m", "pre_commit", "run", "--config", config, *arguments]
        done = subprocess.run(command, cwd=repo, env=environment, capture_output=True, text=True)
        assert "Passed" in done.stdout or "exit code: 1" in done.stdout, done.stdout + done.stderr
        return done.returncode == 0

    return passes


def test_the_hook_works_before_the_first_commit(repo, pre_commit):
    subprocess.run(["git", "add", "."], cwd=repo, check=True)
    assert not pre_commit()


def test_the_hook_takes_the_base_that_each_way_of_running_it_has(git, repo, pre_commit):
    edit(repo / "ops/fill.cu", "] = 0;", "] = 2;")
    git("add", ".")
    assert pre_commit()
    git("commit", "-m", "Touch an old fault")
    assert pre_commit("--from-ref", "HEAD~", "--to-ref", "HEAD")
    assert not pre_commit("--files", "ops/fill.cu")
    assert not pre_commit("--all-files")
    (repo / "ops/more.cu").write_text(CUDA.replace("fill", "paint").replace("clear", "wipe"))
    git("add", ".")
    assert not pre_commit()
    git("commit", "-m", "Add a fault")
    assert not pre_commit("--from-ref", "HEAD~", "--to-ref", "HEAD")


def test_mistakes_are_named(git, kpatch, tmp_path):
    assert kpatch("check", "--since", "nowhere").stderr == "kpatch: nowhere: no such revision\n"
    (tmp_path / "elsewhere").mkdir()
    done = kpatch("check", "--since", "HEAD", cwd=tmp_path / "elsewhere")
    assert (done.returncode, done.stderr) == (2, "kpatch: --since needs paths that lie in one git repository\n")
