import os

import pytest

from codemods import parts
from patcher import survey
from patcher.discovery import MAX_FILE_BYTES, open_workspace
from patcher.errors import KpatchError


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


@pytest.mark.parametrize("name", ["wide.py", "wide.cu"])
@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_wide_encoding_is_skipped_with_the_reason(repo, name, encoding):
    (repo / name).write_text("import triton\n", encoding)
    assert [(item.path.name, "UTF-16" in item.reason) for item in open_workspace([repo]).skipped] == [(name, True)]


def test_a_file_past_the_limit_is_not_read_and_is_listed_only_inside_the_paths(repo):
    for name, size in [("ops/at.py", MAX_FILE_BYTES), ("ops/past.cu", MAX_FILE_BYTES + 1), ("outside.py", 2**40)]:
        (repo / name).write_text("\n\n")
        os.truncate(repo / name, size)
    workspace = open_workspace([repo / "ops"])
    assert [(item.path.name, item.reason) for item in workspace.skipped] == [
        ("past.cu", "larger than the limit of 16 MiB")
    ]
    assert [path.name for path in workspace.project.files] == ["at.py", "scale_rows.py"]


def test_a_pipe_is_not_read(tmp_path):
    os.mkfifo(tmp_path / "pipe.py")
    (tmp_path / "a.py").touch()
    assert list(open_workspace([tmp_path / "a.py"]).project.files) == [tmp_path / "a.py"]
    with pytest.raises(KpatchError, match="not a Python file"):
        open_workspace([tmp_path / "pipe.py"])


def test_a_line_that_git_cannot_use_does_not_stop_the_others(found, repo):
    (repo / ".gitignore").write_text("!\nbuild\\\n[z-a]\nout/\ngen_*.py\n")
    assert found(".") == ["ops/gen_keep.py", "ops/scale_rows.py", "top.py"]


def test_a_huge_tree_gets_a_warning_and_the_same_findings(repo, monkeypatch, capfd):
    (repo / "ops/copy.py").write_bytes((repo / "ops/scale_rows.py").read_bytes())
    monkeypatch.chdir(repo)
    whole = survey.survey([repo], None, False, False).findings
    assert not capfd.readouterr().err
    monkeypatch.setattr(parts, "PART_BYTES", 500)
    monkeypatch.setattr(survey, "_MANY_PARTS", 1)
    assert survey.survey([repo], None, False, False).findings == whole
    assert "Most are in ops (0 MiB)" in capfd.readouterr().err
