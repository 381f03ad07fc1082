"""Kernels whose source is rewritten at run time, as when a placeholder is replaced by an activation."""

import ast
import builtins
import re

from codemods.triton.analysis import Kernel
from codemods.triton.modules import Definition, Module, Project, once_per_module
from codemods.triton.syntax import dotted, walk

_TOUCHES_SOURCE = re.compile(r"_unsafe_update_src|\.src\s*=[^=]|\.src\.replace|getsource")


def is_template(project: Project, kernel: Kernel) -> bool:
    """Whether it has a name that nothing defines, or passes through a module that handles source."""
    function, module = kernel.function, kernel.function.module
    unbound = function.mentions.keys() - {*function.parameters, *dir(builtins), *module.bindings(function.node)}
    if any(not project.resolve(module, name, function.node) for name in unbound):
        return True
    modules = {module, *_homes(project, module, module.tree, list(function.wrappers))}
    for site in filter(None, (launch.site for launch in kernel.launches)):
        variables = site.module.bindings(site.scope).get(dotted(getattr(site.call.func, "value", site.call)), [])
        modules |= {site.module, *_homes(project, site.module, site.scope, [site.call.func, *variables])}
    return any(map(_touches_source, modules))


@once_per_module
def _touches_source(module: Module) -> bool:
    return _TOUCHES_SOURCE.search(module.source.text) is not None


def _homes(project: Project, module: Module, scope: ast.AST, nodes: list[ast.AST]) -> set[Module]:
    """Where the project defines the names in `nodes`."""
    names = {dotted(part) for node in nodes for part in walk(node) if isinstance(part, ast.Name | ast.Attribute)}
    referents = (referent for name in names for referent in project.resolve(module, name, scope))
    return {referent.module for referent in referents if isinstance(referent, Definition)}
