"""The host's half of a strided loop: capping a launch's grid, and finding the true count to pass instead."""

import ast
import copy
from collections.abc import Collection
from dataclasses import dataclass, replace

from codemods.core.integers import GRID_YZ_LIMIT
from codemods.patches import Edit, NoFix
from codemods.triton.gate_site import spelled
from codemods.triton.launches import Launch, Site
from codemods.triton.passing import argument_nodes, function_axes, grid_definitions
from codemods.triton.syntax import dotted
from codemods.triton.values import Op, ancestors, without_conditions

HOLE = "_count_"


@dataclass(frozen=True)
class Count:
    """How many programs an axis should have."""

    argument: str
    """What the launch passes."""
    formula: str
    """The count in the kernel's terms, with `HOLE` for the argument. More than that where tuned sizes divide it."""


@dataclass(frozen=True)
class Cap:
    site: Site
    counts: dict[int, Count]
    edits: tuple[Edit, ...]


def cap_grid(launch: Launch, axes: Collection[int], alike: Collection[Site]) -> Cap:
    """`alike` holds the sites that get the same cap, and so may share a grid function with this one."""
    site = launch.site
    assert site is not None
    source, grid = site.module.source, site.grid
    if any("min" in site.module.bindings(scope) for scope in (site.scope, site.module.tree)):
        raise NoFix("its file gives `min` another meaning")
    definitions = grid_definitions(site)
    if isinstance(grid, ast.Name) and not any(isinstance(d, ast.Lambda | ast.FunctionDef) for d in definitions):
        return _cap_variable(launch, grid, definitions, axes)
    if len(definitions) != 1 or (found := function_axes(definitions[0])) is None or max(axes) >= len(found[1]):
        raise NoFix("its grid is not a tuple, a variable, or a function that returns one tuple")
    meta, nodes = found
    counts = {axis: _as_int(_count(nodes[axis], meta, launch), launch, axis) for axis in axes}
    if isinstance(grid, ast.Name) and not _readers(site, grid.id, definitions[0]) <= {other.grid for other in alike}:
        parts = [
            f"min({source.segment(n)}, {GRID_YZ_LIMIT})" if i in axes else source.segment(n)
            for i, n in enumerate(nodes)
        ]
        return Cap(site, counts, (Edit(source.path, *source.span(grid), f"lambda {meta}: ({', '.join(parts)})"),))
    spans = [source.span(nodes[axis]) for axis in axes]
    opens = (Edit(source.path, start, start, "min(") for start, _ in spans)
    return Cap(site, counts, (*opens, *(Edit(source.path, end, end, f", {GRID_YZ_LIMIT})") for _, end in spans)))


def _cap_variable(launch: Launch, grid: ast.Name, definitions: list[ast.AST], axes: Collection[int]) -> Cap:
    """The variable keeps the true counts, for whatever else reads it."""
    assert launch.site is not None
    arms = [arm for d in definitions for arm in ((d.body, d.orelse) if isinstance(d, ast.IfExp) else (d,))]
    lengths = {len(arm.elts) if isinstance(arm, ast.Tuple | ast.List) else None for arm in arms}
    held = launch.variables.get(grid.id)
    if lengths <= {None} and held and held.op is Op.TUPLE:
        lengths = {len(held.args)}
    if not lengths or any(length is None or length <= max(axes) for length in lengths):
        raise NoFix("its grid does not have that axis on every path")
    shortest = min(filter(None, lengths))
    parts = [f"min({grid.id}[{i}], {GRID_YZ_LIMIT})" if i in axes else f"{grid.id}[{i}]" for i in range(shortest)]
    text = f"({', '.join([*parts, *[f'*{grid.id}[{shortest}:]'] * (len(lengths) > 1)])})"
    source = launch.site.module.source
    counts = {axis: _as_int(Count(f"{grid.id}[{axis}]", HOLE), launch, axis) for axis in axes}
    return Cap(launch.site, counts, (Edit(source.path, *source.span(grid), text),))


def _as_int(count: Count, launch: Launch, axis: int) -> Count:
    """A grid may hold a numpy integer or a tensor with one element, but a kernel's argument may not."""
    assert launch.grid is not None
    inputs = ancestors([launch.grid[axis]], without_conditions)
    unknown = [v for v in inputs if v.op is Op.SYMBOL and not v.data.axis_of and v not in launch.arguments.values()]
    return replace(count, argument=f"int({count.argument})") if unknown else count


def _readers(site: Site, name: str, definition: ast.AST) -> set[ast.expr]:
    """The reads of a variable that may see one definition of it."""
    start = getattr(definition, "lineno", 0)
    body = getattr(site.scope, "body", [])
    end = min(
        (s.lineno for s in site.module.bindings(site.scope)[name] if s.lineno > start and s in body), default=2**31
    )
    reads = (
        n for n in ast.walk(site.scope) if isinstance(n, ast.Name) and n.id == name and isinstance(n.ctx, ast.Load)
    )
    return {read for read in reads if start <= read.lineno < end}


def _count(node: ast.expr, meta: str | None, launch: Launch) -> Count:
    passed = argument_nodes(launch)

    def key(part: ast.AST) -> str | None:
        match part:
            case ast.Subscript(value=ast.Name(id=owner), slice=ast.Constant(value=str(name))) if owner == meta:
                return name
        return None

    class Inline(ast.NodeTransformer):
        def visit_Subscript(self, part: ast.Subscript) -> ast.AST:
            return passed.get(key(part) or "") or self.generic_visit(part)

    node, formula = Inline().visit(copy.deepcopy(node)), HOLE
    match node:
        case ast.Call(func=function, args=[extent, tile]) if dotted(function).endswith("cdiv") and key(tile):
            node, formula = extent, f"{launch.kernel.language}.cdiv({HOLE}, {key(tile)})"
            if key(tile) not in launch.kernel.parameters:
                raise NoFix("its count depends on a launch option")
    if any(isinstance(part, ast.Name) and part.id == meta for part in ast.walk(node)):
        raise NoFix("its count depends on tuned values other than as one tile size")
    if spelled(node) is None:
        raise NoFix("its count is computed by a call, which would then run twice")
    return Count(ast.unparse(node), formula)
