import ast
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from codemods.patches import Candidate, Edit, Patch
from codemods.project import Project
from codemods.source import Source
from patcher import formatting
from patcher.formatting import cpp, final_files
from patcher.formatting.python import Excerpt
from patcher.formatting.setups import Setups
from patcher.outcomes import Outcome
from patcher.verify.policy import NOT_CHECKED

RUFF = {"ruff.toml": "line-length = 40\n"}
BLACK = {"pyproject.toml": "[tool.black]\nline-length = 40\n"}
CLANG = {".clang-format": "ColumnLimit: 40\nIndentWidth: 4\nAlignConsecutiveAssignments: true\n"}
PYTHON = "a  =  'é'\ndef f( x ):\n    b=1\n    y = load(pointer + ROW * stride)\n    c=2 ;d=3\n"
PATCHED = PYTHON.replace("ROW", "row.to(int64)")
WRAPPED = PATCHED.replace("load(", "load(\n        ").replace("stride)", "stride\n    )")
CPP = "void f( int x ) {\n    int b=1; // é\n    y = pointer[ROW * stride + column];\n    int longer=2;\n}\n"
CPP_WRAPPED = CPP.replace("ROW * stride + ", "row.to(int64) * stride +\n" + " " * 16)


def hooks(*entries):
    return {".pre-commit-config.yaml": f"repos:\n- repo: local\n  hooks: [{', '.join(entries)}]\n"}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture
def final(repo):
    """The bytes of a file in which a patch has replaced ROW."""
    formatting._remark.cache_clear()

    def run(configs, data=PYTHON, name="ops/k.py", new="row.to(int64)"):
        write(repo, configs)
        path = repo / name
        project = Project({path: data.encode() if isinstance(data, str) else data})
        start = project.source(path).text.index("ROW")
        candidate = Candidate("cast", (Edit(path, start, start + 3, new),))
        return final_files(project, [Outcome(Patch("int64-offsets", (), (), ()), candidate, NOT_CHECKED)])[path]

    return run


@pytest.mark.parametrize(
    "configs",
    [
        RUFF,
        BLACK,
        {"ops/ruff.toml": 'extend = "../base.toml"', "base.toml": "line-length = 40", "ruff.toml": ""},
        hooks("{id: ruff-format, args: [--line-length, 40, --check]}"),
    ],
)
def test_only_the_patched_statement_is_formatted(final, capsys, configs):
    assert (final(configs).decode(), capsys.readouterr().err) == (WRAPPED, "")


@pytest.mark.parametrize(
    "configs",
    [
        {},
        {"ruff.toml": 'line-length = 40\n[format]\nexclude = ["ops/*.py"]'},
        {"pyproject.toml": BLACK["pyproject.toml"] + "force-exclude = '^/ops/'"},
        RUFF | hooks("{id: ruff-format, exclude: ^ops/}"),
    ],
)
def test_a_file_with_no_formatter_is_left_as_patched(final, capsys, configs):
    assert (final(configs).decode(), capsys.readouterr().err) == (PATCHED, "")


@pytest.mark.parametrize(
    ("configs", "name", "program"),
    [
        ({"pyproject.toml": "[tool.ruff]\n[tool.black]"}, "k.py", "black"),
        ({"pyproject.toml": "[tool.ruff.format]\n[tool.black]"}, "k.py", "ruff"),
        ({"pyproject.toml": "[tool.ruff]\n[tool.yapf]"}, "k.py", None),
        (RUFF | hooks("{id: ruff}"), "k.py", None),
        (RUFF | hooks("{id: autopep8}"), "k.py", None),
        (RUFF | hooks("{id: ruff}", "{id: black}"), "k.py", "black"),
        ({"../ruff.toml": ""}, "k.py", None),
        (RUFF, "k.cu", None),
        (hooks("{id: clang-format}"), "k.cu", "clang-format"),
        (CLANG | hooks("{id: clang-format, files: ^csrc/}"), "k.cu", None),
    ],
)
def test_which_formatter_is_set_up(repo, configs, name, program):
    write(repo, configs)
    setup = Setups().of(repo / name)
    assert (setup and setup.program) == program


SAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "latin-1": lambda text: ("# coding: latin-1\n" + text).encode("latin-1"),
    "cut short": lambda text: text.removesuffix("    c=2 ;d=3\n").rstrip().encode(),
}


@pytest.mark.parametrize("saved", SAVED.values(), ids=SAVED)
def test_a_file_stays_as_it_was_saved(final, saved):
    assert final(RUFF, saved(PYTHON)) == saved(WRAPPED)


# Each has a spelling that Python reads and does not write. The cp932 one has both spellings of one character.
SPELLINGS = {
    "cp932": b"\x87\x90\x81\xe0\xfb\xfc",
    "big5": b"\xa2\x40",
    "euc_jp": b"\x8f\xa2\xb7",
    "iso2022_jp": b"\x1b$@0!\x1b(J",
    "utf-7": b"+AGEA6Q-",
}


@pytest.mark.parametrize("configs", [{}, RUFF, BLACK], ids=["no formatter", "ruff", "black"])
@pytest.mark.parametrize("encoding", SPELLINGS)
def test_comments_keep_their_bytes_on_and_off_the_patched_line(final, configs, encoding):
    def saved(text):
        lines = text.replace("é", "e").replace(" + ", " - ").encode().splitlines()
        commented = [line + (b"  # " + SPELLINGS[encoding]) * line.endswith((b")", b"1", b"3")) for line in lines]
        return b"\n".join([f"# coding: {encoding}".encode(), *commented, b""])

    assert final(configs, saved(PYTHON)) == saved(WRAPPED if configs else PATCHED)


def test_lines_that_read_alike_keep_their_own_bytes(final):
    data = b"# coding: cp932\nx = ROW  # \x87\x90\nx = ROW  # \x81\xe0\nx = ROW  # \x87\x90\n"
    assert final({}, data, new="row") == data.replace(b"ROW", b"row", 1)


def test_cpp_keeps_its_neighbours_and_its_bytes(final):
    def saved(text):
        return b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode("latin-1")

    assert final(CLANG, saved(CPP), "k.cu").replace(b"y          =", b"y =") == saved(CPP_WRAPPED)


@pytest.mark.parametrize(
    ("configs", "name", "text"),
    [(RUFF, "k.py", "f(a,\n  b,   c,\n  ROW)\n"), (CLANG, "k.cu", "int f(int   a,\n      float ROW);\n")],
)
def test_lines_laid_out_by_hand_stay(final, configs, name, text):
    assert final(configs, text, name, "row").decode() == text.replace("ROW", "row")


def test_a_formatted_statement_stays_formatted(final):
    text = "y = load(\n    pointer + offset + ROW * stride\n)\n"
    assert final(RUFF, text).decode() == "y = load(\n    pointer\n    + offset\n    + row.to(int64) * stride\n)\n"
    text = "y = load(\n    pointer_to_the_input\n    + ROW * stride_of_the_input\n)\n"
    assert final(RUFF, text, new="(r  )").decode() == text.replace("ROW", "(r)")


def test_its_other_lines_move_if_they_were_formatted(final):
    text = "y = load(\n    pointer_to_it + an_offset + stride\n) + other(ROW)\n"
    result = final(RUFF, text, new="a_name_that_is_far_too_long_for_it")
    command = [sys.executable, "-m", "ruff", "format", "--isolated", "--line-length=40", "-"]
    assert subprocess.run(command, input=result, capture_output=True, check=True).stdout == result


def test_cpp_gains_no_braces(final):
    text = "void f() {\n    if (ROW)\n        return;\n}\n"
    configs = {".clang-format": "IndentWidth: 4\nInsertBraces: true\n"}
    assert final(configs, text, "k.cu", "row").decode() == text.replace("ROW", "row")


def test_a_distant_fmt_off_holds(final):
    def guarded(text):
        return text.replace("    b=1\n", "    if x:\n        pass\n    # fmt: off\n" + "    b=1\n" * 9)

    assert final(RUFF, guarded(PYTHON)).decode() == guarded(PATCHED)


def test_a_new_function_gets_its_blank_lines(final):
    result = final(RUFF, "a=1\nROW\nb=2\n", new="\ndef f( x ):\n    return x\n")
    assert result == b"a=1\n\n\ndef f(x):\n    return x\n\n\nb=2\n"


@pytest.mark.parametrize("output", ["x = a - b\n", "x = (\n", "", "x = a + b\ny = 1\n"])
def test_another_tree_is_refused(output):
    assert Excerpt(Source(Path("k.py"), "x = a+b\n"), {0}).merged(output) is None


@pytest.mark.parametrize(
    ("text", "output"),
    [
        ("x = a+ ++b;\n", "x = a++ + b;\n"),
        ('f("a b");\n', 'f("ab");\n'),
        ("#define F (x)\n", "#define F(x)\n"),
        ("#define F a; \\\n  b;\n", "#define F a;\n  b;\n"),
    ],
)
def test_other_tokens_are_refused(text, output):
    assert cpp.merged(Source(Path("k.cu"), text), {0, 1}, output) is None


@pytest.mark.parametrize(
    ("configs", "remark"),
    [
        ({"ruff.toml": "line-length = 'wide'"}, "ruff failed"),
        ({"ruff.toml": "= ="}, "ruff.toml"),
        ({".pre-commit-config.yaml": "repos: 3"}, "not a valid pre-commit configuration"),
    ],
)
def test_trouble_is_one_remark(final, capsys, configs, remark):
    assert [final(configs).decode() for _ in range(2)] == [PATCHED] * 2
    (line,) = capsys.readouterr().err.splitlines()
    assert remark in line


def test_a_program_in_the_repository_is_not_run(final, repo, monkeypatch, capsys):
    write(repo, {"bin/ruff": f"#!/bin/sh\n: > {repo}/ran\n"})
    (repo / "bin/ruff").chmod(0o755)
    (outside := repo.parent / "bin").mkdir()
    (outside / "ruff").symlink_to(repo / "bin/ruff")
    monkeypatch.chdir(repo)
    monkeypatch.setenv("PATH", os.pathsep.join(["bin", str(repo / "bin"), str(outside)]))
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(repo.parent))
    assert (final(RUFF).decode(), (repo / "ran").exists()) == (PATCHED, False)
    assert "not installed outside the repository" in capsys.readouterr().err


def test_black_imports_nothing_from_the_repository(final, repo, monkeypatch):
    monkeypatch.chdir(repo)
    monkeypatch.setenv("PYTHONPATH", str(repo))
    assert final(BLACK | {"black.py": "raise SystemExit(1)"}).decode() == WRAPPED


def test_a_dry_run_shows_what_apply_writes(repo, kpatch):
    write(repo, {"ruff.toml": "line-length = 100"})
    file = repo / "ops/scale_rows.py"
    file.write_text(original := file.read_text().replace("program_id(0)", "program_id( 0 )").replace("(0, B", "(0,B"))
    diff = kpatch("apply", "--dry-run", text=False).stdout
    kpatch("apply", "--require", "none")
    written = file.read_text()
    file.write_text(original)
    subprocess.run(["git", "apply"], input=diff, cwd=repo, check=True)
    assert file.read_text() == written == original.replace("( 0 )", "(0).to(tl.int64)")


STATEMENTS = ["x=1", "f( a,\n b )", "a=1;b=2", "if x: y=1", "# é", "", "s='''\n a'''", "@d\ndef g( ): pass"]
STATEMENTS += ["if a:\n  b=1\nelif  c:\n  d=1\nelse: e=1", "try:\n    a( )\nexcept E:\n    b( )\nfinally:\n    c( )"]


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(STATEMENTS), st.booleans()), min_size=1, max_size=12))
def test_any_layout_keeps_the_tree_and_the_untouched_statements(parts):
    """ast.unparse stands for a formatter that moves everything."""
    lines = [(line, touched) for text, touched in parts for line in text.split("\n")]
    source = Source(Path("k.py"), "".join(f"{line}\n" for line, _ in lines))
    excerpt = Excerpt(source, {number for number, (_, touched) in enumerate(lines) if touched})
    merged = excerpt.merged(ast.unparse(ast.parse(excerpt.source.text)) + "\n")
    assert ast.dump(ast.parse(merged.text)) == ast.dump(ast.parse(source.text))
    left = iter(merged.lines)
    assert all(f"{line}\n" in left for line, touched in lines if not touched)
    assert merged.lines.count("x = 1\n") == parts.count(("x=1", True))
