"""The public functions and classes of a project from which a kernel is launched."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from codemods.patches import KernelId
from codemods.triton.kernels import find_function
from codemods.triton.launches import find_sites
from codemods.triton.modules import Definition, Module, Project
from codemods.triton.syntax import dotted, walk

_MOST = 200
"""How many functions are followed from one kernel."""


class _Owner(NamedTuple):
    """A function or a class at the top of its module."""

    module: Module
    node: ast.FunctionDef | ast.ClassDef


@dataclass
class Callers:
    project: Project
    _users: dict[_Owner, list[_Owner]] = field(default_factory=dict)

    def of(self, kernel: KernelId) -> list[str]:
        """Nearest first. Where none is public, all that lead to it and are not private."""
        function = find_function(self.project, kernel)
        sites = find_sites(self.project, [function])[function] if function else []
        found = [*dict.fromkeys(own for site in sites for own in _owners(site.module) if _holds(own, site.call))]
        public = []
        for owner in found:
            users = self._users_of(owner)
            # An autograd function is a class, which people call through a function around it.
            wrappers = [user for user in users if _is_wrapper(user)] if _is_autograd(owner) else []
            if wrappers or self._is_exported(owner):
                public += wrappers or [owner]
            elif len(found) < _MOST:
                found += [user for user in users if user not in found]
        names = list(dict.fromkeys(owner.node.name for owner in public or found))
        return [name for name in names if not name.startswith("_")] or names

    @cached_property
    def _packages(self) -> list[Module]:
        paths = (path for path in self.project.files if path.name == "__init__.py")
        return [*filter(None, map(self.project.module, paths))]

    def _is_exported(self, owner: _Owner) -> bool:
        name = owner.node.name
        naming = (package for package in self._packages if name in package.bindings(package.tree))
        return not name.startswith("_") and any(self._means(package, name, None, owner) for package in naming)

    def _users_of(self, callee: _Owner) -> list[_Owner]:
        if callee not in self._users:
            self._users[callee] = list(self._naming(callee))
        return self._users[callee]

    def _naming(self, callee: _Owner) -> Iterator[_Owner]:
        name = callee.node.name
        paths = (path for path, data in self.project.files.items() if path.suffix == ".py" and name.encode() in data)
        for module in filter(None, map(self.project.module, paths)):
            for owner in _owners(module):
                names = {dotted(node) for node in walk(owner.node) if isinstance(node, ast.Name | ast.Attribute)}
                if any(self._means(module, own, owner.node, callee) for own in names if own.endswith(name)):
                    yield owner

    def _means(self, module: Module, name: str, scope: ast.AST | None, owner: _Owner) -> bool:
        referents = self.project.resolve(module, name, scope)
        return any(isinstance(own, Definition) and own.statement is owner.node for own in referents)


def _owners(module: Module) -> list[_Owner]:
    """Tests call a function, and are no part of what a library offers."""
    tops = (node for node in module.tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef))
    return [_Owner(module, node) for node in tops if not node.name.startswith(("test_", "Test"))]


def _holds(owner: _Owner, call: ast.Call) -> bool:
    return owner.node.lineno <= call.lineno <= (owner.node.end_lineno or 0)


def _is_autograd(owner: _Owner) -> bool:
    bases = owner.node.bases if isinstance(owner.node, ast.ClassDef) else []
    return any(dotted(base).endswith("Function") for base in bases)


def _is_wrapper(owner: _Owner) -> bool:
    return not owner.node.name.startswith("_") and not _is_autograd(owner)
