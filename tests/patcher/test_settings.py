import json
import shutil

import pytest

from patcher.cli.options import Bar, policy
from patcher.errors import KpatchError
from patcher.settings import Settings, load, nearest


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
        ("kpatch.toml", b'select = ["int64-offset"]', "select has the unknown rule int64-offset; did you mean int64-"),
        ("kpatch.toml", b"select = []", "select must name at least one rule"),
        ("kpatch.toml", b'exclude = ["!"]', "exclude has a wrong pattern"),
        ("kpatch.toml", b"sizes.row = 1", "sizes has the unknown size row; did you mean rows"),
        ("kpatch.toml", b"sizes.rows = 1e6", "sizes has rows = 1000000.0, which must be a whole number"),
        ("kpatch.toml", b"bounds.n = 0", "bounds has n = 0, which must be"),
        ("kpatch.toml", b"bounds.n = true", "bounds has n = True, which must be"),
        ("kpatch.toml", b'bounds."a b" = 1', "bounds has 'a b', which is not the name"),
        ("kpatch.toml", b"max-slowdown = nan", "max-slowdown must be a percentage"),
        ("kpatch.toml", b'run = ["pytest"]', "run must be a string"),
        ("kpatch.toml", b"a = = 1", ".*line 1"),
        ("kpatch.toml", b"\xff", ".*decode"),
        ("pyproject.toml", "[tool.kpatch]".encode("utf-16"), ".*decode"),
        ("pyproject.toml", "[tool.kpatch]".encode("utf-16-le"), ".*line 1"),
        ("pyproject.toml", b"[project", ".*table declaration"),
        ("pyproject.toml", b"[tool]\nkpatch = 1", "kpatch must be a table"),
    ],
)
def test_mistakes_are_named(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(KpatchError, match=f"{name}: {message}"):
        load(tmp_path)


def test_settings_that_cannot_be_decoded_stop_the_run(kpatch, repo):
    (repo / "pyproject.toml").write_text('[tool.kpatch]\nexclude = ["ops"]\n', "utf-16")
    done = kpatch("apply", "--require", "none")
    assert (done.returncode, "int64" in (repo / "ops/scale_rows.py").read_text()) == (2, False)
    assert "pyproject.toml: 'utf-8' codec can't decode" in done.stderr


def test_the_nearest_file_with_settings_wins_within_the_repository(repo):
    (repo.parent / "kpatch.toml").write_text('run = "outside"')
    assert nearest([repo / "ops"]).run is None
    (repo / "kpatch.toml").write_text('run = "root"\nmax-slowdown = 9')
    (repo / "ops/pyproject.toml").write_text('[project]\ndependencies = ["kpatch"]')
    assert nearest([repo / "ops/scale_rows.py"]).run == "root"
    (repo / "ops/pyproject.toml").write_text('[tool.kpatch]\nrun = "inner"')
    assert nearest([repo / "ops"]) == Settings(run="inner")
    assert nearest([repo / "ops", repo]).run == "root"


@pytest.mark.parametrize(
    ("require", "run", "dry_run", "command"),
    [
        (None, None, False, "set"),
        (None, "given", False, "given"),
        (None, "", False, None),
        (Bar.NONE, None, False, None),
        (None, None, True, None),
        (Bar.COMPILED, None, True, "set"),
    ],
)
def test_the_command_of_the_settings_runs_only_where_checks_do(require, run, dry_run, command):
    assert policy(Settings(run="set"), require, None, run, False, dry_run).command == command


def test_the_option_overrides_the_time_budget_of_the_settings():
    pairs = [(None, None), (7.0, None), (7.0, 0.0)]
    assert [policy(Settings(max_slowdown=s), None, o, None, False, False).max_slowdown for s, o in pairs] == [2, 7, 0]


@pytest.fixture
def reported(kpatch, repo):
    def paths(settings, *arguments):
        (repo / "kpatch.toml").write_text(settings)
        return {f["path"] for f in json.loads(kpatch("check", "--format", "json", *arguments).stdout)["findings"]}

    return paths


def test_select(reported):
    assert reported('select = ["grid-stride"]') == set()
    assert reported('select = ["grid-stride"]', "--select", "int64-offsets") == {"ops/scale_rows.py"}


def test_an_excluded_path_is_reported_only_when_named(reported, repo):
    shutil.copytree(repo / "ops", repo / "vendor/ops")
    assert reported('exclude = ["./vendor"]') == {"ops/scale_rows.py"}
    assert reported('exclude = ["vendor/"]', "vendor/ops") == {"vendor/ops/scale_rows.py"}
    assert reported('exclude = ["vendor/"]', "--force-exclude", "vendor/ops/scale_rows.py") == set()


CUDA = """\
__global__ void fill(float* x, int n_cols) { x[blockIdx.x * n_cols + threadIdx.x] = 1; }
void launch(float* x, int n_rows, int n_cols) { fill<<<n_rows, 256>>>(x, n_cols); }
"""


@pytest.mark.parametrize(
    ("settings", "wraps"),
    [
        ("", True),
        ("sizes.rows = 4096", False),
        ("bounds.n_rows = 4096", False),
        ("bounds.n_cols = 64", False),
        ("bounds.n_cols = 4096", True),
        ("bounds = {n_rows = 4096, n_cols = 16_000_000}", True),
        ("bounds.unrelated = 1", True),
    ],
)
def test_sizes_and_bounds_decide_what_wraps_in_both_languages(reported, repo, settings, wraps):
    (repo / "fill.cu").write_text(CUDA)
    assert reported(settings) == ({"fill.cu", "ops/scale_rows.py"} if wraps else set())
