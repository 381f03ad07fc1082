"""A long table of numbers is not parsed, and the code around it keeps its place."""

import ast
from pathlib import Path

from codemods.limits import TABLE_CHARACTERS
from codemods.project import Project

ROWS = TABLE_CHARACTERS // 8


def test_python_table_has_unknown_items() -> None:
    path, text = Path("/k.py"), "T = [\n" + "    (1, -2),\n" * ROWS + "]\n\n\ndef f():\n    pass\n"
    module = Project({path: text.encode()}).module(path)
    assert module is not None
    table, function = module.tree.body
    assert ast.unparse(table) == "T = [*...]"
    assert function.lineno == ROWS + 5


def test_cpp_table_has_no_items() -> None:
    path, text = Path("/k.cu"), "int T[][2] = {\n" + "    {1, 0xF},\n" * ROWS + "};\nvoid f() {}\n"
    declarations = Project({path: text.encode()}).sources.declarations(path)
    assert declarations.parsed.root.compact == "intT[][2]={};voidf(){}"
    assert declarations.functions[0].syntax.place == (path, ROWS + 3, 1)
