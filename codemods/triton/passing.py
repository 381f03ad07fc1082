"""What a launch site says, as syntax: its arguments, its grid, and what becomes of its result."""

import ast
import itertools
import re

from codemods.triton.kernels import JitFunction
from codemods.triton.launches import Launch, Site
from codemods.triton.syntax import dotted, scope_statements, walk

_MUTATORS = {"append", "clear", "extend", "insert", "pop", "remove", "reverse", "sort", "update"}


def argument_nodes(launch: Launch) -> dict[str, ast.expr]:
    assert launch.site is not None
    return arguments_at(launch.site, launch.kernel)


def arguments_at(site: Site, kernel: JitFunction) -> dict[str, ast.expr]:
    """Those given by keyword, and by position up to the first `*args`."""
    call, parameters = site.call, kernel.parameters
    positional = itertools.takewhile(lambda node: not isinstance(node, ast.Starred), call.args)
    keywords = {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg and keyword.arg in parameters}
    return dict(zip(parameters, positional, strict=False)) | keywords


def grid_definitions(site: Site) -> list[ast.AST]:
    """What the grid may be: the expression at the site, or all that its variable may hold. Empty if not known."""
    if not isinstance(site.grid, ast.Name):
        return [site.grid]
    name, body = site.grid.id, getattr(site.scope, "body", [])
    holder = next(s for s in body if s.lineno <= site.call.lineno <= (s.end_lineno or 0))
    earlier = [s for s in site.module.bindings(site.scope).get(name, []) if s.lineno <= (holder.end_lineno or 0)]
    # An assignment replaces all before it if it stands in a block around the site. A loop can bring back later ones.
    in_loop = any(isinstance(node, ast.For | ast.While) for node in walk(holder))
    blocks = [
        body,
        *(getattr(n, part, []) for n in walk(holder) if isinstance(n, ast.stmt) for part in ("body", "orelse")),
    ]
    around = [
        s
        for block in blocks
        if block and block[0].lineno <= site.call.lineno <= (block[-1].end_lineno or 0)
        for s in block
    ]
    earlier = [s for s in earlier if in_loop or s.lineno < site.call.lineno]
    start = max((i for i, s in enumerate(earlier) if s in around and s.lineno < site.call.lineno), default=None)
    parameters = (node.arg for node in walk(getattr(site.scope, "args", holder)) if isinstance(node, ast.arg))
    if start is None and name in parameters:
        return []
    return [s.value if isinstance(s, ast.Assign) and isinstance(s.targets[0], ast.Name) else s for s in earlier[start:]]


def function_axes(grid: ast.AST) -> tuple[str | None, list[ast.expr]] | None:
    """The axes of a tuple, or of a function that only returns one, with the name of that function's parameter."""
    meta: str | None = None
    match grid:
        case ast.Lambda(args=ast.arguments(args=[parameter]), body=result):
            meta, grid = parameter.arg, result
        case ast.FunctionDef(args=ast.arguments(args=[parameter]), body=[ast.Return(value=ast.expr() as result)]):
            meta, grid = parameter.arg, result
    if isinstance(grid, ast.Tuple | ast.List) and not any(isinstance(axis, ast.Starred) for axis in grid.elts):
        return meta, grid.elts
    return None


def is_current(grid: ast.AST, site: Site) -> bool:
    """Whether the names in a tuple that was made earlier still hold the same at the site."""
    if grid is site.grid or not isinstance(grid, ast.Tuple):
        return grid is site.grid
    bindings = site.module.bindings(site.scope)
    names = {part.id for part in ast.walk(grid) if isinstance(part, ast.Name)}
    loops = (node for node in walk(site.scope) if isinstance(node, ast.For | ast.While))
    around = (loop for loop in loops if loop.lineno <= site.call.lineno <= (loop.end_lineno or 0))
    last = max([site.call.lineno, *(loop.end_lineno or 0 for loop in around)])
    lines = [statement.lineno for name in names for statement in bindings.get(name, [])]
    lines += (node.lineno for node in walk(site.scope) if isinstance(node, ast.expr) and _mutated(node) in names)
    return not any(grid.lineno <= line <= last for line in lines)


def _mutated(node: ast.expr) -> str | None:
    """The variable whose object changes, as in `self.rows = 1`, `sizes.pop()` or `x.unsqueeze_(0)`."""
    match node:
        case ast.Attribute(ctx=ast.Store() | ast.Del()) | ast.Subscript(ctx=ast.Store() | ast.Del()):
            owner = node.value
        case ast.Call(func=ast.Attribute(value=owner, attr=method)) if method.endswith("_") or method in _MUTATORS:
            pass
        case _:
            return None
    while isinstance(owner, ast.Attribute | ast.Subscript):
        owner = owner.value
    return dotted(owner)


def names_all_its_kernels(site: Site) -> bool:
    """Whether all that a launch may pick is spelled out, as in `kernel = a if flag else b`."""

    def options(node: ast.expr) -> list[ast.expr]:
        return [*options(node.body), *options(node.orelse)] if isinstance(node, ast.IfExp) else [node]

    target: ast.expr = getattr(site.call.func, "value", site.call.func)
    names, statements = {kernel.name for kernel in site.kernels}, site.module.bindings(site.scope).get(dotted(target))
    # A `def`, an import or a loop has no value, and stands for itself.
    values = [getattr(statement, "value", None) or target for statement in statements or ()] or [target]
    picks = [option for value in values for option in options(value)]
    if len(site.kernels) > 1:
        parameters = {node.arg for node in walk(site.scope) if isinstance(node, ast.arg)}
        return dotted(target) not in parameters and all(dotted(pick) in names for pick in picks)
    # A lone kernel may go by an alias, or be wrapped, as in `kernel = triton.autotune(…)(kernel)`.
    known = {*names, dotted(target)}
    words = ({getattr(node, "id", None) or getattr(node, "attr", None) for node in ast.walk(pick)} for pick in picks)
    return len(picks) == 1 or all(own & known for own in words)


def hidden_builtin(site: Site, *names: str) -> str | None:
    """The first of `names` that a variable, a parameter or an import gives another meaning at the site."""
    scopes = (site.scope, *site.module.scopes.get(site.scope, ()))
    signatures = (scope.args for scope in scopes if isinstance(scope, ast.FunctionDef | ast.AsyncFunctionDef))
    bound = {node.arg for signature in signatures for node in walk(signature) if isinstance(node, ast.arg)}
    # A method does not see the names of its class.
    bound.update(*(site.module.bindings(scope) for scope in scopes if not isinstance(scope, ast.ClassDef)))
    return next((name for name in names if name in bound), None)


def keeps_compiled_kernel(site: Site) -> bool:
    """A compiled kernel that is kept gets launched again by position, just as it was compiled."""
    discarded = any(isinstance(s, ast.Expr) and s.value is site.call for s in scope_statements(site.scope))
    text = site.module.source.text
    return not discarded or (".warmup" in text and site.kernels[0].name in re.findall(r"(\w+)\.warmup\b", text))
