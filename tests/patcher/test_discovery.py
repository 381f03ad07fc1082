import pytest

from patcher.discovery import open_workspace


@pytest.fixture
def found(repo):
    for name in ("ops/gen_a.py", "ops/gen_keep.py", "out/b.py", ".venv/c.py", "env/d.py", "env/pyvenv.cfg", "top.py"):
        (repo / name).parent.mkdir(exist_ok=True)
        (repo / name).touch()
    (repo / ".gitignore").write_text("out/\r\ngen_*.py\r\n")
    (repo / "ops/.gitignore").write_text("!gen_keep.py\n")
    (repo / "ops/link.py").symlink_to(repo / "top.py")
    return lambda name: sorted(path.relative_to(repo).as_posix() for path in open_workspace([repo / name]).paths)


def test_ignored_files_and_environments_are_left_out(found):
    assert found(".") == ["ops/gen_keep.py", "ops/scale_rows.py", "top.py"]


def test_ignore_files_above_a_folder_count(found):
    assert found("ops") == ["ops/gen_keep.py", "ops/scale_rows.py"]


def test_what_is_named_is_read_even_if_ignored(found):
    assert (found("ops/gen_a.py"), found("out")) == (["ops/gen_a.py"], ["out/b.py"])


def test_the_project_around_a_path_is_read_but_not_edited(found, repo):
    workspace = open_workspace([repo / "ops"])
    assert repo / "top.py" in workspace.project.files.keys() - workspace.paths
