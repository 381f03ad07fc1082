"""The diff of a dry run does what `apply` would."""

import shutil
import subprocess

import pytest


def git(folder, *arguments, **options):
    subprocess.run(["git", *arguments], cwd=folder, check=True, capture_output=True, **options)


@pytest.mark.parametrize("here", ["repo", "repo/lib", "repo/lib/dep", "."])
def test_git_takes_the_diff_of_a_submodule_where_kpatch_ran(kpatch, repo, here):
    inner, outer, cwd = repo / "lib/dep/k.py", repo / "k.py", repo.parent / here
    inner.parent.mkdir(parents=True)
    for copy in (inner, outer):
        shutil.copy(repo / "ops/scale_rows.py", copy)
    git(inner.parent, "init")
    git(inner.parent, "add", "k.py")
    git(inner.parent, "-c", "user.name=A", "-c", "user.email=a@example.com", "commit", "-m", "Add a kernel")
    git(repo, "submodule", "add", "./lib/dep", "lib/dep")
    git(cwd, "apply", input=kpatch("apply", "--dry-run", str(inner), cwd=cwd, text=False).stdout)
    assert ("int64" in inner.read_text(), "int64" in outer.read_text()) == (True, False)


def test_a_read_only_file_is_not_in_the_diff(kpatch, repo):
    shutil.copy(repo / "ops/scale_rows.py", repo / "ops/locked.py").chmod(0o444)
    done = kpatch("apply", "--dry-run")
    assert [line for line in done.stdout.splitlines() if line.startswith("+++")] == ["+++ b/ops/scale_rows.py"]
    assert "ops/locked.py or its folder is read-only" in done.stderr
