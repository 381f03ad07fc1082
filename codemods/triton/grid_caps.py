"""The host's half of a loop or a fold: changing a launch's grid, and finding the true counts to pass."""

import ast
import copy
import itertools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from codemods.core.integers import GRID_YZ_LIMIT
from codemods.patches import Edit, NoFix
from codemods.triton.folding import is_spread
from codemods.triton.gate_site import spelled
from codemods.triton.launches import Launch, Site
from codemods.triton.passing import (
    argument_nodes,
    arguments_at,
    function_axes,
    grid_definitions,
    hidden_builtin,
    is_current,
)
from codemods.triton.syntax import dotted
from codemods.triton.values import Op, Value, ancestors, without_conditions

HOLE = "_count_"


@dataclass(frozen=True)
class Count:
    """How many programs an axis should have."""

    argument: str
    """What the launch passes."""
    formula: str
    """The count in the kernel's terms, with `HOLE` for the argument. More than that where tuned sizes divide it."""
    most: str
    """The count under whichever autotune config makes it largest."""


class Grid:
    def __init__(self, launch: Launch, axes: Sequence[int], alike: Collection[Site]) -> None:
        """`alike` holds the sites that get the same change, and so may share a grid with this one."""
        assert launch.site is not None
        self.site, self._axes, self._source = launch.site, axes, launch.site.module.source
        grid, definitions = self.site.grid, grid_definitions(self.site)
        if name := hidden_builtin(self.site, "min", "max", "int"):
            raise NoFix(f"its file gives `{name}` another meaning")
        found = function_axes(definitions[0]) if len(definitions) == 1 else None
        is_own = not isinstance(grid, ast.Name) or (
            found is not None and _is_unshared(self.site, grid.id, definitions[0], alike)
        )
        is_function = any(isinstance(own, ast.Lambda | ast.FunctionDef) for own in definitions)
        self._meta, self._made, self._rest = found[0] if found else None, None, list[str]()
        self._whole = self._source.segment(grid)
        self._preparing: list[Edit] = []
        """The edits that the launch's new grid rests on."""
        is_in_sight = found is not None and max(axes) < len(found[1])
        if found and is_in_sight and not is_function:
            is_repeatable = all(spelled(found[1][axis]) for axis in axes)
            is_in_sight = is_own and is_current(definitions[0], self.site) and is_repeatable
        if found and is_in_sight:
            self._nodes, self._made = found[1], _tuple_in(definitions[0]) if is_own else None
            self._texts = [self._source.segment(node) for node in self._nodes]
        elif not is_function:
            shortest, varies = self._length(launch, definitions, alike)
            if not isinstance(grid, ast.Name) and not _is_shape(grid):
                grid = self._named()
            self._nodes = [ast.Subscript(grid, ast.Constant(axis)) for axis in range(shortest)]
            self._texts, self._rest = [*map(ast.unparse, self._nodes)], [f"*{ast.unparse(grid)}[{shortest}:]"] * varies
        else:
            raise NoFix("its grid is a function that does more than return one tuple")
        self.counts = {axis: _as_int(_count(self._nodes[axis], self._meta, launch), launch, axis) for axis in axes}

    def _length(self, launch: Launch, definitions: list[ast.AST], alike: Collection[Site]) -> tuple[int, bool]:
        """The fewest axes that the grid has, and whether it may have more. A tuple that lacks an axis is given it."""
        needed, grid = max(self._axes) + 1, self.site.grid
        if _is_shape(grid):
            return needed, True
        arms = [arm for own in definitions for arm in _arms(own)]
        written = [arm for arm in arms if isinstance(arm, ast.Tuple | ast.List) and function_axes(arm)]
        if not arms or len(written) < len(arms):
            lengths = _held_lengths(launch.held)
        else:
            lengths = {len(arm.elts) for arm in written}
            short = [arm for arm in written if len(arm.elts) < needed]
            named = definitions if short and isinstance(grid, ast.Name) else ()
            readers = {read for own in named for read in _readers(self.site, dotted(grid), own)}
            if short and readers <= {other.grid for other in alike} and all(arm.elts for arm in short):
                self._preparing += map(partial(self._padding, needed), short)
                lengths = {max(length, needed) for length in lengths}
        if min(lengths) < needed:
            raise NoFix("its grid is not a tuple with that axis on every path")
        # A list may have been appended to.
        return min(lengths), len(lengths) > 1 or any(isinstance(arm, ast.List) for arm in arms)

    def _padding(self, length: int, short: ast.Tuple | ast.List) -> Edit:
        ones, end = ", 1" * (length - len(short.elts)), self._source.span(short)[1]
        inside = self._source.text[: end - 1] if _is_enclosed(self._source.segment(short)) else self._source.text[:end]
        if "#" in inside[self._source.span(short.elts[-1])[1] :]:
            raise NoFix("its grid lacks that axis on some path")
        return self._insertion(len(inside.rstrip().removesuffix(",")), ones)

    def _named(self) -> ast.Name:
        """A grid that must not be computed twice gets a variable, on the line above the launch."""
        call, source = self.site.call, self._source
        if source.prefix(call).strip() or self.site.grid not in ast.walk(call):
            raise NoFix("its grid would have to be computed twice")
        names = (f"grid{number or ''}" for number in itertools.count())
        taken = {node.id for node in ast.walk(self.site.scope) if isinstance(node, ast.Name)}
        name = next(name for name in names if name not in taken)
        line = f"{source.prefix(call)}{name} = {self._whole}{source.newline(call.lineno)}"
        self._preparing.append(self._insertion(source.line_start(call.lineno), line))
        self._whole = name
        return ast.Name(name)

    def capped(self) -> tuple[list[Edit], dict[int, str]]:
        """The edits, and what to pass for each axis."""
        passed = {axis: count.argument for axis, count in self.counts.items()}
        if not self._made:
            parts = [f"min({text}, {GRID_YZ_LIMIT})" if n in self._axes else text for n, text in enumerate(self._texts)]
            return [*self._preparing, self._at_site(self._tuple(parts))], passed
        spans = [self._source.span(self._nodes[axis]) for axis in self._axes]
        opens = [self._insertion(start, "min(") for start, _ in spans]
        return [*opens, *(self._insertion(end, f", {GRID_YZ_LIMIT})") for _, end in spans)], passed

    def folded(self) -> tuple[list[Edit], dict[int, str]]:
        mosts = [count.most for count in self.counts.values()]
        too_long = f"{_operand(mosts[0]) if len(mosts) == 1 else 'max(' + ', '.join(mosts) + ')'} > {GRID_YZ_LIMIT}"
        passed = {axis: f"{_operand(count.argument)} if {too_long} else None" for axis, count in self.counts.items()}
        factors = [_factor(self._texts[axis]) for axis in (0, *self._axes) if self._texts[axis] != "1"]
        parts = [" * ".join(factors), *("1" if n in self._axes else text for n, text in enumerate(self._texts) if n)]
        while parts[-1] == "1" and not self._rest:
            parts.pop()
        choice = f"{self._tuple(parts)} if {too_long} else "
        if not self._made:
            original = self._tuple(self._texts) if self._meta else self._whole
            return [*self._preparing, self._at_site(choice + original)], passed
        (start, end), text = self._source.span(self._made), self._source.segment(self._made)
        if start < self._source.span(self._nodes[0])[0] and text.endswith((")", "]")) and _is_enclosed(text):
            return [self._insertion(start, choice)], passed
        return [self._insertion(start, f"{choice}("), self._insertion(end, ")")], passed

    def _tuple(self, parts: Iterable[str]) -> str:
        items = [*parts, *self._rest]
        return f"({', '.join(items)}{',' * (len(items) == 1)})"

    def _at_site(self, text: str) -> Edit:
        """The variable keeps the true counts, for whatever else reads it."""
        own = f"lambda {self._meta}: {text}" if self._meta else text
        return Edit(self._source.path, *self._source.span(self.site.grid), own)

    def _insertion(self, offset: int, text: str) -> Edit:
        return Edit(self._source.path, offset, offset, text)


def _tuple_in(definition: ast.AST) -> ast.expr:
    return next(node for node in ast.walk(definition) if isinstance(node, ast.Tuple | ast.List))


def _is_enclosed(text: str) -> bool:
    """As `(a, b)` is, and `(a), (b)` is not."""
    return isinstance(ast.parse(f"(0 if 0 else {text})", mode="eval").body, ast.IfExp)


def _is_shape(grid: ast.expr) -> bool:
    return isinstance(grid, ast.Attribute) and grid.attr == "shape" and bool(dotted(grid))


def _operand(text: str) -> str:
    """For one side of a comparison or of a conditional."""
    node = ast.parse(f"({text})", mode="eval").body
    is_loose = isinstance(node, ast.IfExp | ast.BoolOp | ast.Compare | ast.NamedExpr)
    return f"({text})" if is_loose else text


def _factor(text: str) -> str:
    node = ast.parse(f"({text})", mode="eval").body
    while isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
        node = node.left
    return f"({text})" if isinstance(node, ast.BinOp) else _operand(text)


def _arms(definition: ast.AST) -> list[ast.AST]:
    if isinstance(definition, ast.IfExp):
        return [*_arms(definition.body), *_arms(definition.orelse)]
    return [definition]


def _held_lengths(held: Value | None) -> set[int]:
    """0 for what is not known to be a tuple."""
    arms = ancestors([held], lambda v: v.args[1:] if v.op is Op.MERGE else ()) if held else ()
    known = (arm for arm in arms if arm.op is not Op.MERGE)
    return {len(arm.args) * (arm.op is Op.TUPLE and not any(map(is_spread, arm.args))) for arm in known} or {0}


def _as_int(count: Count, launch: Launch, axis: int) -> Count:
    """A grid may hold a numpy integer or a tensor with one element, but a kernel's argument may not."""
    inputs = ancestors(launch.grid[axis : axis + 1] if launch.grid else (), without_conditions)
    unknown = [v for v in inputs if v.op is Op.SYMBOL and not v.data.axis_of and v not in launch.arguments.values()]
    return replace(count, argument=f"int({count.argument})") if unknown else count


def _is_unshared(site: Site, name: str, definition: ast.AST, alike: Collection[Site]) -> bool:
    """Whether a grid can be changed where it is made: all that read it are launches that want the same change."""
    readers = _readers(site, name, definition)
    sites = [other for other in alike if other.grid in readers]
    if len(sites) < len(readers) or any(grid_definitions(other) != [definition] for other in sites):
        return False
    if not isinstance(definition, ast.Lambda | ast.FunctionDef):
        return all(is_current(definition, other) for other in sites)
    # A function may give each launch another count, out of that launch's arguments.
    keys = {node.value for node in ast.walk(definition) if isinstance(node, ast.Constant)}
    passed = (arguments_at(other, kernel) for other in sites for kernel in other.kernels)
    return len({tuple((key, ast.dump(own[key])) for key in sorted(own) if key in keys) for own in passed}) == 1


def _readers(site: Site, name: str, definition: ast.AST) -> set[ast.expr]:
    """The reads of a variable that may see one definition of it."""
    start, body = getattr(definition, "lineno", 0), getattr(site.scope, "body", [])
    later = (s for s in site.module.bindings(site.scope)[name] if s.lineno > start and s in body)
    end = min((statement.end_lineno or 0 for statement in later), default=2**31)

    def reads(root: ast.AST) -> set[ast.expr]:
        return {n for n in ast.walk(root) if isinstance(n, ast.Name) and n.id == name and isinstance(n.ctx, ast.Load)}

    found = {read for read in reads(site.scope) if start <= read.lineno <= end}
    # A closure, or a loop's next trip, may read it from a line above.
    for node in ast.walk(site.scope):
        is_around = isinstance(node, ast.For | ast.While) and node.lineno <= start <= (node.end_lineno or 0)
        if is_around or (isinstance(node, ast.FunctionDef | ast.Lambda) and node is not site.scope):
            found |= reads(node)
    return found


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

    node = most = Inline().visit(copy.deepcopy(node))
    formula = HOLE
    match node:
        case ast.Call(func=function, args=[extent, tile]) if dotted(function).endswith("cdiv") and (name := key(tile)):
            if name not in launch.kernel.parameters:
                raise NoFix("its count depends on a launch option")
            node, formula = extent, f"{launch.kernel.language}.cdiv({HOLE}, {name})"
            tiles = [config[name].number or 1 if name in config else 1 for config in launch.configs]
            most = ast.Call(function, [extent, ast.Constant(min(tiles))], []) if min(tiles, default=1) > 1 else extent
    if any(isinstance(part, ast.Name) and part.id == meta for part in ast.walk(node)):
        raise NoFix("its count depends on tuned values other than as one tile size")
    if spelled(node) is None:
        raise NoFix("its count is computed by a call, which would then run twice")
    return Count(ast.unparse(node), formula, ast.unparse(most))
