"""A kernel's parameters and grid as expressions that are valid at one launch site.

These come from the site's own text, not from a reading of the code before it, so they hold however it is reached.
"""

import ast
from collections.abc import Collection
from dataclasses import dataclass

from codemods.polynomial import Polynomial
from codemods.triton.launches import Launch
from codemods.triton.passing import argument_nodes, function_axes, grid_definitions
from codemods.triton.strides import stride_source
from codemods.triton.syntax import dotted
from codemods.triton.values import Op, ancestors, without_conditions

# Configs can be built in ways that are not read, so a tuned size is taken to be at least this large.
_LARGEST_TILE = 1024
_PURE_CALLS = frozenset({"stride", "size", "numel", "cdiv", "next_power_of_2", "len", "min", "max", "int"})
_IMPURE = (
    ast.NamedExpr,
    ast.Lambda,
    ast.Await,
    ast.Yield,
    ast.YieldFrom,
    ast.Starred,
    ast.JoinedStr,
    ast.comprehension,
)
_TIGHT = (ast.Name, ast.Attribute, ast.Subscript, ast.Call)


@dataclass(frozen=True, order=True)
class Term:
    text: str
    may_be_zero: bool = False
    """A stride is 0 in a broadcast."""
    at_most: int | None = None
    """Set for a tuned parameter, which has no text at the site."""


@dataclass(frozen=True)
class Ceiling:
    """At least as large as a value."""

    polynomial: Polynomial[Term]
    exact: bool = False

    @staticmethod
    def number(value: int) -> "Ceiling":
        return Ceiling(Polynomial.number(value), value >= 0)

    def __add__(self, other: "Ceiling") -> "Ceiling":
        return Ceiling(self.polynomial + other.polynomial, self.exact and other.exact)

    def __mul__(self, other: "Ceiling") -> "Ceiling":
        return Ceiling(self.polynomial * other.polynomial, self.exact and other.exact)

    def join(self, other: "Ceiling") -> "Ceiling":
        return Ceiling(self.polynomial.join(other.polynomial))

    def over(self, divisor: "Ceiling | None", round_up: bool = False) -> "Ceiling":
        """A divisor that is not known exactly is only known to be at least 1."""
        if divisor is None or not divisor.exact or len(divisor.polynomial.terms) != 1:
            return Ceiling(self.polynomial)
        ((product, factor),) = divisor.polynomial.terms.items()
        return Ceiling(self.polynomial.over(product, factor) + Polynomial.number(round_up))


class Unbounded(Exception):
    """No expression at the launch site is sure to be large enough."""


def term(node: ast.expr, may_be_zero: bool = False) -> Term:
    calls = (part.func for part in ast.walk(node) if isinstance(part, ast.Call))
    names = (call.attr if isinstance(call, ast.Attribute) else dotted(call) for call in calls)
    if not _PURE_CALLS.issuperset(names) or any(isinstance(part, _IMPURE) for part in ast.walk(node)):
        raise Unbounded
    return Term(ast.unparse(node) if isinstance(node, _TIGHT) else f"({ast.unparse(node)})", may_be_zero)


class SiteTerms:
    def __init__(self, launch: Launch, optional: Collection[str]) -> None:
        """`optional` holds the parameters that only some variants of the kernel read."""
        assert launch.site is not None
        self.optional = optional
        self.launch, self.site, self.nodes = launch, launch.site, argument_nodes(launch)

    def parameter(self, name: str) -> Ceiling:
        if name not in self.launch.arguments:
            raise Unbounded
        if rule := self._heuristic(name):
            return self._expression(rule.body, rule.args.args[0].arg, in_scope=False)
        if tuned := [config[name].number for config in self.launch.configs if name in config]:
            largest = max(_LARGEST_TILE, *filter(None, tuned), 1)
            return Ceiling(Polynomial.of(Term(name, at_most=largest)), exact=True)
        behind = ancestors([self.launch.arguments[name]], without_conditions)
        node = self.nodes.get(name) or self._spread_entry(name)
        if any(v.op is Op.CONST and not isinstance(v.data, int) for v in behind):
            raise Unbounded
        # What the launching function only passes on may be None in the variants of the kernel that do not read it.
        if behind[0].op is Op.SYMBOL and not behind[0].data.axis_of and name in self.optional:
            raise Unbounded
        if any(v.op is Op.SUB or (v.number or 0) < 0 for v in behind):
            return Ceiling(Polynomial.of(Term(f"abs({term(node).text})", may_be_zero=True)))
        if stride_source(self.launch.arguments[name]):
            return Ceiling(Polynomial.of(term(node, may_be_zero=True)), exact=True)
        return self._expression(node)

    def _spread_entry(self, name: str) -> ast.expr:
        """`config["BLOCK"]`, for a parameter that can only have come from `**config`."""
        spread = [keyword.value for keyword in self.site.call.keywords if keyword.arg is None]
        starred = any(isinstance(argument, ast.Starred) for argument in self.site.call.args)
        kernel = self.launch.kernel
        if len(spread) != 1 or starred or name in kernel.defaults or len(kernel.wrappers) > 1:
            raise Unbounded
        return ast.Subscript(spread[0], ast.Constant(name))

    def _heuristic(self, name: str) -> ast.Lambda | None:
        tables = (
            node for wrapper in self.launch.kernel.wrappers for node in ast.walk(wrapper) if isinstance(node, ast.Dict)
        )
        rules = (
            rule
            for table in tables
            for key, rule in zip(table.keys, table.values, strict=True)
            if getattr(key, "value", None) == name
        )
        return next((rule for rule in rules if isinstance(rule, ast.Lambda) and rule.args.args), None)

    def programs(self, axis: int) -> Ceiling:
        grid = self.site.grid
        options = grid_definitions(self.site)
        lengths = {len(option.elts) if isinstance(option, ast.Tuple | ast.List) else None for option in options}
        if isinstance(grid, ast.Name) and len(lengths) == 1 and (length := lengths.pop()):
            return self._expression(ast.Subscript(grid, ast.Constant(axis))) if axis < length else Ceiling.number(1)
        if len(options) != 1 or (found := function_axes(options[0])) is None:
            raise Unbounded
        meta, axes = found
        return self._expression(axes[axis], meta) if axis < len(axes) else Ceiling.number(1)

    def _expression(self, node: ast.expr, meta: str | None = None, in_scope: bool = True) -> Ceiling:
        """`meta` names the dictionary of arguments that a grid function or a heuristic is given."""

        def read(part: ast.expr) -> Ceiling:
            return self._expression(part, meta, in_scope)

        match node:
            case ast.Constant(value=int(number)):
                return Ceiling.number(number)
            case ast.Subscript(value=ast.Name(id=owner), slice=ast.Constant(value=str(name))) if owner == meta:
                return self.parameter(name)
            case ast.BinOp(left=left, op=ast.Mult(), right=right):
                return read(left) * read(right)
            case ast.Call(func=function, args=[dividend, divisor]) if dotted(function).endswith("cdiv"):
                return read(dividend).over(read(divisor), round_up=True)
        if in_scope and not any(isinstance(part, ast.Name) and part.id == meta for part in ast.walk(node)):
            return Ceiling(Polynomial.of(term(node)), exact=True)
        match node:
            case ast.BinOp(left=left, op=ast.Add() | ast.Sub(), right=right):
                return Ceiling((read(left) + read(right)).polynomial)
            case ast.BinOp(left=left, op=ast.FloorDiv(), right=right):
                return read(left).over(read(right))
            case ast.Call(func=function, args=[size]) if dotted(function).endswith("next_power_of_2"):
                return Ceiling((read(size) * Ceiling.number(2)).polynomial)
        raise Unbounded
