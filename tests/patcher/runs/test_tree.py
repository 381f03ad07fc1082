import shutil
import subprocess
import sys

import pytest

from patcher.errors import KpatchError
from patcher.runs.tree import Tree


def git(folder, *arguments):
    identity = ["-c", "user.name=t", "-c", "user.email=t@example.org"]
    subprocess.run(["git", *identity, *arguments], cwd=folder, check=True, capture_output=True)


@pytest.fixture
def root(tmp_path, monkeypatch):
    folder = tmp_path / "project"
    (folder / "src").mkdir(parents=True)
    (folder / "src/a.cpp").write_text("int a;")
    (folder / "src/b.cpp").write_text("int b;\n")
    monkeypatch.chdir(folder)
    return folder


def test_the_copy_holds_exactly_the_replacements(root):
    a, b = root / "src/a.cpp", root / "src/b.cpp"
    a.chmod(0o444)
    with Tree(root, "touch made; cat src/a.cpp src/b.cpp; exit 3") as tree:
        assert tree.run({a: b"A"}) == "status 3, after: Aint b;"
        assert tree.run({b: b"B"}) == "status 3, after: int a;B"
        assert tree.run({}) == "status 3, after: int a;int b;"
    assert a.read_text() == "int a;"
    assert not (root / "made").exists()


def test_only_files_that_change_are_touched(root):
    a, b = root / "src/a.cpp", root / "src/b.cpp"
    with Tree(root, "find src -type f -newer stamp; touch stamp; sleep 0.02; false") as tree:
        tree.run({a: b"A"})
        assert tree.run({a: b"A"}) == "status 1"
        assert tree.run({a: b"A", b: b"B"}) == "status 1, after: src/b.cpp"
        assert tree.run({b: b"B"}) == "status 1, after: src/a.cpp"


def test_a_repository_is_copied_without_what_it_ignores(root):
    for name in ("vendor/kept.h", "vendor/junk.o", "junk.o", "gone"):
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).touch()
    for folder in (root / "vendor", root):
        (folder / ".gitignore").write_text("*.o\n")
        git(folder, "init")
        git(folder, "add", ".")
        git(folder, "commit", "--message", "Start")
    (root / "gone").unlink()
    (root / "new.h").touch()
    with Tree(root, "echo * vendor/*; false") as tree:
        assert tree.run({}) == "status 1, after: new.h src vendor vendor/kept.h"


def test_a_cmake_build_folder_is_left_out(root):
    (root / "out").mkdir()
    (root / "out/CMakeCache.txt").touch()
    with Tree(root, "test -d src && ! test -e out") as tree:
        assert tree.run({}) is None


def test_modes_and_links_are_kept(root):
    (root.parent / "outside").write_text("C")
    (root / "relative").symlink_to("src/a.cpp")
    (root / "absolute").symlink_to(root / "src")
    (root / "leaving").symlink_to("../outside")
    (root / "go").write_text("#!/bin/sh\ncat relative absolute/a.cpp leaving; false\n")
    (root / "go").chmod(0o755)
    with Tree(root, "./go") as tree:
        assert tree.run({root / "src/a.cpp": b"A"}) == "status 1, after: AAC"


def test_the_working_directory_and_search_paths_move_to_the_copy(root, monkeypatch):
    (root / "mine.py").write_text("raise SystemExit(1)")
    monkeypatch.chdir(root / "src")
    monkeypatch.setenv("PYTHONPATH", str(root))
    with Tree(root, f"test -f a.cpp && {sys.executable} -c 'import mine'") as tree:
        assert tree.run({root / "mine.py": b""}) is None


def test_a_file_outside_the_project_is_never_written(root):
    outside = root.parent / "outside.h"
    outside.write_text("mine")
    with Tree(root, "true") as tree, pytest.raises(KpatchError, match=r"outside\.h is outside it"):
        tree.run({outside: b"patched"})
    assert outside.read_text() == "mine"


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_which_files_the_command_builds(root):
    with Tree(root, "c++ -c src/a.cpp") as tree:
        assert tree.builds(root / "src/a.cpp")
        assert not tree.builds(root / "src/b.cpp")
        assert tree.run({}) is None
