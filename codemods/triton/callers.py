"""The functions and classes of a project from which a kernel is launched."""

import ast
from collections.abc import Iterator

from codemods.patches import KernelId
from codemods.triton.kernels import find_function
from codemods.triton.launches import find_sites
from codemods.triton.modules import Definition, Module, Project
from codemods.triton.syntax import dotted, walk

_MOST = 12
_Owner = ast.FunctionDef | ast.ClassDef


def callers_of(project: Project, kernel: KernelId) -> list[str]:
    """The nearest few that are public, from its launchers outwards."""
    function = find_function(project, kernel)
    sites = find_sites(project, [function])[function] if function else []
    found = [(s.module, own) for s in sites for own in _owners(s.module) if _holds(own, s.call)]
    for _, owner in found:
        if len(found) < _MOST:
            found += [pair for pair in _naming(project, owner) if pair not in found]
    names = list(dict.fromkeys(owner.name for _, owner in found))
    return [name for name in names if not name.startswith("_")] or names


def _owners(module: Module) -> list[_Owner]:
    return [statement for statement in module.tree.body if isinstance(statement, ast.FunctionDef | ast.ClassDef)]


def _holds(owner: _Owner, call: ast.Call) -> bool:
    return owner.lineno <= call.lineno <= (owner.end_lineno or 0)


def _naming(project: Project, callee: _Owner) -> Iterator[tuple[Module, _Owner]]:
    word = callee.name.encode()
    paths = (path for path, data in project.files.items() if path.suffix == ".py" and word in data)
    for module in filter(None, map(project.module, paths)):
        for owner in _owners(module):
            names = {dotted(node) for node in walk(owner) if isinstance(node, ast.Name | ast.Attribute)}
            referents = (own for n in names if n.endswith(callee.name) for own in project.resolve(module, n, owner))
            if any(isinstance(own, Definition) and own.statement is callee for own in referents):
                yield module, owner
