"""Finding jit functions, in every spelling, and the function that a name means."""

import ast
from collections import Counter
from dataclasses import dataclass
from functools import cache, cached_property

from codemods.patches import KernelId
from codemods.triton.modules import Definition, Module, Project, once_per_module
from codemods.triton.syntax import dotted, scope_statements, walk

_LANGUAGE_CALLS = frozenset({"program_id", "load", "store", "arange", "make_block_ptr", "atomic_add", "constexpr"})


@dataclass(eq=False)
class JitFunction:
    module: Module
    node: ast.FunctionDef
    wrappers: tuple[ast.expr, ...]
    """Its decorators, and the calls that wrap it after the `def`, such as `triton.autotune(...)`."""
    ordinal: int

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def is_local(self) -> bool:
        return isinstance(self.module.scopes[self.node][0], ast.FunctionDef)

    @property
    def is_tuned(self) -> bool:
        """Any wrapper that is given a list of configs counts, whatever a project calls it."""
        calls = [wrapper for wrapper in self.wrappers if isinstance(wrapper, ast.Call)]
        return any("tune" in dotted(call.func) or any(k.arg == "configs" for k in call.keywords) for call in calls)

    @cached_property
    def id(self) -> KernelId:
        return KernelId(self.module.path, self.name, self.ordinal)

    @cached_property
    def parameters(self) -> dict[str, ast.arg]:
        signature = self.node.args
        return {arg.arg: arg for arg in (*signature.posonlyargs, *signature.args, *signature.kwonlyargs)}

    @cached_property
    def defaults(self) -> dict[str, ast.expr]:
        return defaults(self.node.args)

    @cached_property
    def nodes(self) -> list[ast.AST]:
        """All of its body."""
        return [node for statement in self.node.body for node in walk(statement)]

    @cached_property
    def mentions(self) -> dict[str, list[ast.Name]]:
        """Where its body reads or binds each name."""
        found: dict[str, list[ast.Name]] = {}
        for node in self.nodes:
            if isinstance(node, ast.Name):
                found.setdefault(node.id, []).append(node)
        return found

    def annotation(self, parameter: str) -> str:
        node = self.parameters[parameter].annotation
        return dotted(node) or ast.unparse(node).strip("'") if node else ""

    def declared_type(self, parameter: str) -> str:
        """As in `int64`. Triton ignores another library's, such as `torch.int64`."""
        owner, _, name = self.annotation(parameter).rpartition(".")
        return name if not owner or is_language(self.module, owner) else ""

    @cached_property
    def language(self) -> str | None:
        """How this code spells `triton.language`: by its own calls, or else by its module's calls or imports."""
        if only := _only_language(self.module):
            return only
        for scope in (self.node, self.module.tree):
            owners = [
                owner
                for node in walk(scope)
                if isinstance(node, ast.Attribute) and node.attr in _LANGUAGE_CALLS and (owner := dotted(node.value))
                if is_language(self.module, owner)
            ]
            if owners:
                return max(owners, key=owners.count)
        return next((name for name in self.module.bindings(self.module.tree) if is_language(self.module, name)), None)


@once_per_module
def _only_language(module: Module) -> str | None:
    """Most files import it under one name and use no other, and then no tree has to be walked."""
    imported = [name for name in module.bindings(module.tree) if is_language(module, name)]
    others = {"tl", "gl", "ttgl", "triton.language"}.difference(imported)
    return imported[0] if len(imported) == 1 and not any(f"{name}." in module.source.text for name in others) else None


def defaults(signature: ast.arguments) -> dict[str, ast.expr]:
    positional = zip(reversed([*signature.posonlyargs, *signature.args]), reversed(signature.defaults), strict=False)
    keyword = zip(signature.kwonlyargs, signature.kw_defaults, strict=True)
    return {arg.arg: value for arg, value in (*positional, *keyword) if value}


def is_language(module: Module, name: str) -> bool:
    """Whether a dotted name is `triton.language` or Gluon's, directly or through the project's own re-export."""
    if name in ("tl", "gl", "ttgl", "triton.language"):
        return True
    for statement in module.bindings(module.tree).get(name, ()):
        if isinstance(statement, ast.Import | ast.ImportFrom):
            origins = (alias.name for alias in statement.names if (alias.asname or alias.name) == name)
            return any(origin.rpartition(".")[2] in ("language", "tl") for origin in origins)
    return False


def is_jit(module: Module, wrapper: ast.expr) -> bool:
    name = dotted(wrapper.func if isinstance(wrapper, ast.Call) else wrapper)
    owner, _, last = name.rpartition(".")
    for statement in module.bindings(module.tree).get(name.partition(".")[0], ()):
        if isinstance(statement, ast.Import | ast.ImportFrom):
            alias = next(
                a for a in statement.names if (a.asname or a.name.partition(".")[0]) == (owner or last).split(".")[0]
            )
            origin = f"{getattr(statement, 'module', '')}.{alias.name}"
            return "triton" in origin.lower() and (last if owner else alias.name).endswith("jit")
    return last == "jit" and owner in ("triton", "gluon")


@once_per_module
def jit_functions(module: Module) -> dict[ast.stmt, JitFunction]:
    """The module's jit functions in source order, by their `def`."""
    found: dict[ast.stmt, JitFunction] = {}
    nodes = [node for node in module.scopes if isinstance(node, ast.FunctionDef)] if "jit" in module.source.text else []
    later, namesakes = cache(_later_wrappers), Counter[str]()
    for node in sorted(nodes, key=lambda node: node.lineno):
        wrappers = (*node.decorator_list, *later(module.scopes[node][0]).get(node, ()))
        if any(is_jit(module, wrapper) for wrapper in wrappers):
            found[node] = JitFunction(module, node, wrappers, namesakes[node.name])
            namesakes[node.name] += 1
    return found


def _later_wrappers(scope: ast.AST) -> dict[ast.stmt, list[ast.expr]]:
    """For each `def`, `triton.jit` and `triton.autotune(...)` in `k = triton.autotune(...)(triton.jit(k))`."""
    meant: dict[str, set[ast.stmt]] = {}
    wrappers: dict[ast.stmt, list[ast.expr]] = {}
    for statement in sorted(scope_statements(scope), key=lambda statement: statement.lineno):
        match statement:
            case ast.FunctionDef(name=name):
                meant.setdefault(name, set()).add(statement)
            case ast.Assign(targets=[ast.Name(id=target)], value=ast.Call() as call):
                layers, inner = _unwrap(call)
                for function in meant.get(dotted(inner), ()):
                    meant.setdefault(target, set()).add(function)
                    wrappers.setdefault(function, []).extend(layers)
    return wrappers


def _unwrap(node: ast.expr) -> tuple[list[ast.expr], ast.expr]:
    layers: list[ast.expr] = []
    while isinstance(node, ast.Call) and len(node.args) == 1:
        layers.append(node.func if isinstance(node.func, ast.Call) else node)
        node = node.args[0]
    return layers, node


def functions_named(
    project: Project, module: Module, node: ast.expr, scope: ast.AST | None, followed: set[ast.expr] | None = None
) -> list[JitFunction]:
    """The jit functions that an expression may mean, through imports, variables and wrappers."""
    followed = set() if followed is None else followed
    match node:
        case ast.Call(args=[inner, *_]):
            return functions_named(project, module, inner, scope, followed)
        case ast.IfExp(body=first, orelse=second):
            return [f for arm in (first, second) for f in functions_named(project, module, arm, scope, followed)]
        case ast.Attribute(value=inner, attr="fn"):
            return functions_named(project, module, inner, scope, followed)
    found: list[JitFunction] = []
    for referent in project.resolve(module, dotted(node), scope):
        match referent:
            case Definition(owner, ast.FunctionDef() as definition) if definition in jit_functions(owner):
                found.append(jit_functions(owner)[definition])
            case Definition(owner, ast.Assign(value=value)) if value not in followed:
                followed.add(value)
                found += functions_named(project, owner, value, scope if owner is module else None, followed)
    return list(dict.fromkeys(found))


def function_at(module: Module, name: str, line: int) -> JitFunction | None:
    """Python gives a function's line as that of its first decorator."""
    named = [function for function in jit_functions(module).values() if function.name == name]
    nearest = min(named, key=lambda function: abs(function.node.lineno - line), default=None)
    return next((function for function in named if line <= function.node.lineno + 1), nearest)


def find_function(project: Project, kernel: KernelId) -> JitFunction | None:
    module = project.module(kernel.path)
    return _by_id(module).get(kernel) if module else None


@once_per_module
def _by_id(module: Module) -> dict[KernelId, JitFunction]:
    return {function.id: function for function in jit_functions(module).values()}
