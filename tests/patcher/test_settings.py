import pytest

from patcher.errors import KpatchError
from patcher.settings import Settings, load


def test_defaults(tmp_path):
    assert load(tmp_path) == Settings()
    (tmp_path / "pyproject.toml").write_text("[tool.ruff]\nline-length = 1\n")
    assert load(tmp_path) == Settings()


def test_paths_are_relative_to_the_file(tmp_path):
    text = '\ufeff[tool.kpatch]\r\ninclude-dirs = ["a", "/b"]\r\ncompiler-flags = ["-DX"]\r\ncompile-commands = "c"\r\n'
    (tmp_path / "pyproject.toml").write_bytes(text.encode())
    assert load(tmp_path) == Settings((tmp_path / "a", tmp_path / "/b"), ("-DX",), tmp_path / "c")


def test_kpatch_toml_is_read_instead_of_pyproject(tmp_path):
    (tmp_path / "pyproject.toml").write_text('[tool.kpatch]\ninclude-dirs = ["a"]\n')
    (tmp_path / "kpatch.toml").write_text('compiler-flags = ["-DX"]\n')
    assert load(tmp_path) == Settings(compiler_flags=("-DX",))


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("kpatch.toml", b"include_dirs = []", "unknown setting include_dirs; did you mean include-dirs"),
        ("kpatch.toml", b'include-dirs = "a"', "include-dirs must be a list of strings"),
        ("kpatch.toml", b"compiler-flags = [1]", "compiler-flags must be a list of strings"),
        ("kpatch.toml", b"compile-commands = true", "compile-commands must be a string"),
        ("kpatch.toml", b"a = = 1", ".*line 1"),
        ("kpatch.toml", b"\xff", ".*decode"),
        ("pyproject.toml", b"[tool]\nkpatch = 1", "kpatch must be a table"),
    ],
)
def test_mistakes_are_named(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(KpatchError, match=f"{name}: {message}"):
        load(tmp_path)
