"""What a launch site says, as syntax: its arguments, its grid, and what becomes of its result."""

import ast
import itertools
import re

from codemods.triton.launches import Launch, Site
from codemods.triton.syntax import scope_statements, walk


def argument_nodes(launch: Launch) -> dict[str, ast.expr]:
    """Those given by keyword, and by position up to the first `*args`."""
    assert launch.site is not None
    call, parameters = launch.site.call, launch.kernel.parameters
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


def keeps_compiled_kernel(site: Site) -> bool:
    """A compiled kernel that is kept gets launched again by position, just as it was compiled."""
    discarded = any(isinstance(s, ast.Expr) and s.value is site.call for s in scope_statements(site.scope))
    text = site.module.source.text
    return not discarded or (".warmup" in text and site.kernels[0].name in re.findall(r"(\w+)\.warmup\b", text))
