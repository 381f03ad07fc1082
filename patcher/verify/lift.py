"""Cutting a kernel out of its project, so that it compiles where the project is not installed.

Each module that the kernel needs is copied with only the statements that it needs. A statement that fails there, such
as an import of a missing package, is passed over, and only matters if the kernel really reads its result.
"""

import ast
import copy
import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from codemods.triton.kernels import JitFunction, is_language, jit_functions
from codemods.triton.modules import Module, Project
from codemods.triton.syntax import bound_names, children, dotted, scope_statements
from patcher.verify.jobs import Lifted

# Past this, a constant depends on so much of the project that importing the real module is the better bet.
_MAX_STATEMENTS = 300
_JIT_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "noinline", "debug")


@dataclass
class _Slice:
    module: Module
    name: str
    wanted: set[str] = field(default_factory=set)
    """Dotted names."""
    kept: set[ast.stmt] = field(default_factory=set)
    read_by_kernels: set[str] = field(default_factory=set)


def lift(project: Project, kernel: JitFunction) -> Lifted:
    lifter = _Lifter(project)
    entry = lifter.slice_of(kernel.module)
    # The variables of an enclosing function become globals.
    enclosing = [scope for scope in kernel.module.scopes[kernel.node] if isinstance(scope, ast.FunctionDef)]
    lifter.scopes[kernel.module] = [kernel.module.tree, *reversed(enclosing)]
    lifter.need(entry, kernel.node, is_entry=True)
    lifter.close()
    modules = {part.name: lifter.render(part, kernel if part is entry else None) for part in lifter.slices.values()}
    return Lifted(modules, entry.name, kernel.name, str(_import_root(project, kernel.module.path)))


def _import_root(project: Project, path: Path) -> Path:
    packages = [folder for folder in path.parents if folder / "__init__.py" in project.files]
    return packages[-1].parent if packages else path.parent


def _reads(node: ast.AST) -> Iterator[str]:
    """The dotted names that `node` reads from outside itself."""
    local: set[str] = set()
    if isinstance(node, ast.FunctionDef):
        local = {arg.arg for arg in ast.walk(node.args) if isinstance(arg, ast.arg)}
    for part in ast.walk(node):
        if isinstance(part, ast.Name | ast.Attribute) and isinstance(part.ctx, ast.Load):
            name = dotted(part)
            if name and name.partition(".")[0] not in local:
                yield name


def _guarded(code: str, fallback: str = "pass") -> list[ast.stmt]:
    return ast.parse(f"try:\n    {code}\nexcept Exception:\n    {fallback}").body


class _Lifter:
    def __init__(self, project: Project) -> None:
        self.project = project
        self.slices: dict[Module, _Slice] = {}
        self.scopes: dict[Module, list[ast.AST]] = {}
        self._pending: list[tuple[_Slice, str]] = []

    def slice_of(self, module: Module) -> _Slice:
        if module not in self.slices:
            digest = hashlib.sha256(bytes(module.path.relative_to(_import_root(self.project, module.path)))).hexdigest()
            self.slices[module] = _Slice(module, f"lifted_{digest[:10]}")
        return self.slices[module]

    def need(self, part: _Slice, node: ast.AST, is_entry: bool = False) -> None:
        function = jit_functions(part.module).get(node) if isinstance(node, ast.stmt) else None
        names = sorted(set(_reads(_bare(function, is_entry) if function else node)))
        if function:
            part.read_by_kernels.update(name.partition(".")[0] for name in names)
        self._pending += [(part, name) for name in names]

    def close(self) -> None:
        while self._pending:
            part, name = self._pending.pop(0)
            first, _, rest = name.partition(".")
            if name in part.wanted or first == "triton":
                continue
            part.wanted.add(name)
            if _is_triton_language(part.module, first):
                continue
            for scope in self.scopes.get(part.module, [part.module.tree]):
                bindings = part.module.bindings(scope)
                for statement in bindings.get(first) or bindings.get("*", []):
                    self._keep(part, scope, statement, first, rest)

    def _keep(self, part: _Slice, scope: ast.AST, statement: ast.stmt, first: str, rest: str) -> None:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            origin, member = self._origin(part.module, statement, first)
            if origin and (inner := ".".join(filter(None, (member, rest)))):
                self._pending.append((self.slice_of(origin), inner))
        elif statement in part.kept or _rewraps(part.module, statement):
            return
        elif (
            statement in jit_functions(part.module) or sum(len(s.kept) for s in self.slices.values()) < _MAX_STATEMENTS
        ):
            self.need(part, statement)
        else:
            return
        part.kept.add(statement)
        for outer in scope_statements(scope):
            if isinstance(outer, ast.If) and outer.lineno < statement.lineno <= (outer.end_lineno or 0):
                self.need(part, outer.test)

    def _origin(self, module: Module, statement: ast.Import | ast.ImportFrom, name: str) -> tuple[Module | None, str]:
        """The project's module that an import takes `name` from, and its name there; none if it is that module."""
        alias = next((alias for alias in statement.names if (alias.asname or alias.name) == name), None)
        if isinstance(statement, ast.Import):
            return (self.project.imported(module, alias.name) if alias else None), ""
        member, package = alias.name if alias else name, statement.module or ""
        owner = self.project.imported(module, package, statement.level)
        inner = self.project.imported(module, f"{package}.{member}", statement.level)
        if inner and (owner in (None, module) or self.project.resolve(owner, member)[:1] in ([], [inner])):
            return inner, ""
        return owner, member

    def render(self, part: _Slice, kernel: JitFunction | None) -> str:
        module = part.module
        roots = sorted({name.partition(".")[0] for name in part.wanted})
        future = [s for s in module.tree.body if isinstance(s, ast.ImportFrom) and s.module == "__future__"]
        body: list[ast.stmt] = [*future, *ast.parse("import triton\nimport triton.language").body]
        body += [ast.parse(f"{name} = triton.language").body[0] for name in roots if _is_triton_language(module, name)]
        for scope in self.scopes.get(module, [module.tree]):
            body += self._block(part, children(scope), roots)
        real = ".".join(module.path.relative_to(_import_root(self.project, module.path)).with_suffix("").parts)
        for name in sorted(part.read_by_kernels & module.bindings(module.tree).keys()):
            lookup = f"__import__('importlib').import_module({real.removesuffix('.__init__')!r}).{name}"
            body += _guarded(f"if {name!r} not in globals(): {name} = {lookup}")
        body += [_bare(kernel, is_entry=True)] if kernel else []
        return ast.unparse(ast.fix_missing_locations(ast.Module(body, []))) + "\n"

    def _block(self, part: _Slice, statements: Iterable[ast.stmt], roots: list[str]) -> list[ast.stmt]:
        return [copied for statement in statements for copied in self._statement(part, statement, roots)]

    def _statement(self, part: _Slice, statement: ast.stmt, roots: list[str]) -> list[ast.stmt]:
        match statement:
            case ast.If(test=test, body=body, orelse=orelse):
                arms = [self._block(part, arm, roots) for arm in (body, orelse)]
                choice = ast.If(ast.Name("_holds"), arms[0] or [ast.Pass()], arms[1])
                return [*_guarded(f"_holds = bool({ast.unparse(test)})", "_holds = False"), choice] if any(arms) else []
            case ast.Try(body=body, handlers=handlers, orelse=orelse):
                # Every statement is guarded on its own, so the fallbacks go first and whatever works replaces them.
                tried = {name for inner in (*body, *orelse) for name in bound_names(inner)}
                fallbacks = [s for handler in handlers for s in handler.body if tried.intersection(bound_names(s))]
                return self._block(part, [*fallbacks, *body, *orelse], roots)
            case ast.With(body=body):
                return self._block(part, body, roots)
            case _ if statement not in part.kept:
                return []
            case ast.Import() | ast.ImportFrom():
                bound = [name for name in roots if name in bound_names(statement) or "*" in bound_names(statement)]
                names = [name for name in bound if name != "triton" and not _is_triton_language(part.module, name)]
                return [line for name in names for line in _guarded(self._import(part.module, statement, name))]
        function = jit_functions(part.module).get(statement)
        guard = _guarded("pass")[0]
        assert isinstance(guard, ast.Try)
        guard.body = [_bare(function) if function else statement]
        return [guard]

    def _import(self, module: Module, statement: ast.Import | ast.ImportFrom, name: str) -> str:
        origin, member = self._origin(module, statement, name)
        if origin:
            lifted = self.slice_of(origin).name if origin in self.slices else "missing_"
            return f"from {lifted} import {member} as {name}" if member else f"import {lifted} as {name}"
        single = copy.copy(statement)
        single.names = [a for a in statement.names if (a.asname or a.name.partition(".")[0]) in (name, "*")]
        return ast.unparse(single)


def _is_triton_language(module: Module, name: str) -> bool:
    """Projects re-export `tl` from modules that need much else, so it is always taken from Triton itself."""
    bindings = module.bindings(module.tree).get(name, ())
    return is_language(module, name) and name != "gl" and not any("gluon" in ast.unparse(s) for s in bindings)


def _rewraps(module: Module, statement: ast.stmt) -> bool:
    """`k = triton.jit(k)`, which the lifted `def` has already done."""
    defined = {function.name for function in jit_functions(module).values()}
    return isinstance(statement, ast.Assign) and bool(defined & set(bound_names(statement)) & set(_reads(statement)))


def _bare(function: JitFunction, is_entry: bool = False) -> ast.FunctionDef:
    """The function under a plain `jit`: a launch spells out what autotuning and heuristics would supply."""
    calls = [wrapper for wrapper in function.wrappers if isinstance(wrapper, ast.Call)]
    options = [keyword for call in calls for keyword in call.keywords if keyword.arg in _JIT_OPTIONS]
    names = [dotted(w.func if isinstance(w, ast.Call) else w) for w in function.wrappers]
    jit = next((name for name in names if name.startswith("gluon.")), "triton.jit")
    node = copy.copy(function.node)
    if is_entry:
        # Every argument is given, and a computed default would need the project.
        node.args = copy.copy(node.args)
        node.args.defaults = [d if isinstance(d, ast.Constant) else ast.Constant(None) for d in node.args.defaults]
    node.decorator_list = [ast.Call(ast.parse(jit, mode="eval").body, [], options)]
    return node
