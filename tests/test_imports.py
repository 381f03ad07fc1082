import ast
import graphlib
from pathlib import Path

ROOT = Path(__file__).parent.parent
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in ("codemods", "patcher")
    for path in (ROOT / package).rglob("*.py")
}


def imported_by(path):
    """Imports inside functions and for type checkers count too."""
    statements = (node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.ImportFrom))
    pairs = ((node.module, f"{node.module}.{alias.name}") for node in statements for alias in node.names)
    return {member if member in MODULES else module for module, member in pairs} & MODULES.keys()


IMPORTS = {name: imported_by(path) for name, path in MODULES.items()}


def test_there_is_no_import_cycle():
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) == len(MODULES)


def test_codemods_import_nothing_with_an_effect():
    used = {other for name, others in IMPORTS.items() if name.startswith("codemods") for other in others}
    assert not {name for name in used if name.startswith("patcher")}


def test_the_core_knows_no_language_and_no_names():
    used = {other for name, others in IMPORTS.items() if name.startswith("codemods.core") for other in others}
    assert not {name for name in used if name.startswith(("codemods.triton", "codemods.cuda", "codemods.priors"))}
