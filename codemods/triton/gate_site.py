"""A kernel's parameters and grid as the text of one launch site, which holds however the site is reached."""

import ast
from collections.abc import Collection, Sequence
from functools import cached_property

from codemods.core import form
from codemods.core.form import ONE, Constant, Input, Node, Unknown, arithmetic
from codemods.core.gate import unspelled
from codemods.core.integers import BOOL, EXACT
from codemods.core.sizes import Origin, Size
from codemods.triton.binding import HostBinding, operator_of
from codemods.triton.folding import is_spread
from codemods.triton.launches import Launch
from codemods.triton.passing import argument_nodes, function_axes, grid_definitions, is_current
from codemods.triton.syntax import dotted
from codemods.triton.values import BINARY, LARGEST_TILE, Op, Value, ancestors, without_conditions

_MEASURES = frozenset({"stride", "size", "numel", "len"})
_PURE_CALLS = _MEASURES | {"cdiv", "next_power_of_2", "min", "max", "int"}
_IMPURE = ast.NamedExpr | ast.Lambda | ast.Await | ast.Yield | ast.YieldFrom | ast.Starred | ast.JoinedStr
_KEEPS_SIGN = frozenset({Op.ADD, Op.MUL, Op.DIV, Op.CDIV, Op.MOD, Op.MIN, Op.MAX, Op.POW2, Op.MERGE})
_UNSPELLED = "the launch site cannot spell it"


def spelled(node: ast.expr) -> str | None:
    """As an operand. None unless it may be evaluated twice."""
    for part in ast.walk(node):
        is_unknown_call = isinstance(part, ast.Call) and _called(part) not in _PURE_CALLS
        if is_unknown_call or isinstance(part, _IMPURE | ast.comprehension):
            return None
    is_tight = isinstance(node, ast.Name | ast.Attribute | ast.Subscript | ast.Call)
    return ast.unparse(node) if is_tight else f"({ast.unparse(node)})"


def _called(call: ast.Call) -> str:
    return call.func.attr if isinstance(call.func, ast.Attribute) else dotted(call.func)


class SiteBinding(HostBinding):
    def __init__(self, launch: Launch, optional: Collection[str], tiles: Collection[str]) -> None:
        """Only some variants of the kernel read the `optional` parameters. `tiles` are lengths of tiles."""
        super().__init__(launch)
        assert launch.site is not None
        self.site, self.passed, self.optional, self._tiles = launch.site, _passed(launch), optional, tiles
        self.natural: set[Size] = set()
        self._spelled: dict[str, Input] = {}
        self._arguments: dict[str, Node] = {}
        for name in tiles:
            self.argument(name)

    @cached_property
    def grid(self) -> Sequence[Node]:
        grid, options = self.site.grid, grid_definitions(self.site)
        found = function_axes(options[0]) if len(options) == 1 else None
        if found and (found[0] or (is_current(options[0], self.site) and spelled(ast.Tuple(found[1])))):
            return [*(self._expression(axis, found[0]) for axis in found[1]), ONE, ONE, ONE][:3]
        lengths = {len(own[1]) if (own := function_axes(option)) and not own[0] else 0 for option in options}
        if len(lengths) == 1 and (length := lengths.pop()):
            axes = (ast.Subscript(grid, ast.Constant(axis)) for axis in range(length))
            return [*map(self._expression, axes), ONE, ONE][:3]
        return [_unknown()] * 3

    def is_none(self, name: str) -> Node:
        return Unknown(BOOL, _UNSPELLED, form.FIXED)

    def argument(self, name: str) -> Node:
        if name not in self._arguments:
            self._arguments[name] = _unknown()  # A heuristic may read its own name.
            node = self._arguments[name] = self._argument(name) if name in self.launch.arguments else _unknown()
            if isinstance(node, Input) and name in self._tiles:
                node.size.least = 1
                self.natural.add(node.size)
        return self._arguments[name]

    def _argument(self, name: str) -> Node:
        value = self.launch.arguments[name]
        if rule := self._heuristic(name):
            is_read = isinstance(rule, ast.Lambda) and rule.args.args
            return self._expression(rule.body, rule.args.args[0].arg, in_scope=False) if is_read else _unknown()
        if name not in self.passed and (node := self._tuned_size(name)):
            return node
        given = self.passed.get(name) or self._spread_entry(name)
        if given is None:
            if value.number is not None and name in self.launch.kernel.defaults:
                return Constant(value.number)
            return Input(unspelled()) if is_natural(value) else _unknown()
        behind = ancestors([value], without_conditions)
        is_no_number = any(part.op is Op.CONST and not isinstance(part.data, int) for part in behind)
        # What the launching function only passes on may be None in the variants of the kernel that do not read it.
        may_be_none = name in self.optional and value.op is Op.SYMBOL and not value.data.axis_of
        if is_no_number or may_be_none:
            return _unknown()
        node = self._expression(given)
        if isinstance(node, Input) and is_natural(value):
            self.natural.add(node.size)
        return node

    def _tuned_size(self, name: str) -> Node | None:
        calls = (wrapper for wrapper in self.launch.kernel.wrappers if isinstance(wrapper, ast.Call))
        tuners = [call for call in calls if "heuristic" not in dotted(call.func).lower()]
        if not tuners:
            return None
        choices = _choices(tuners[0], name) if len(tuners) == 1 else []
        if not choices and name in self._tiles:
            choices = [1, LARGEST_TILE]
        return Input(Size(name, [], Origin(choices=choices), min(choices))) if choices else _unknown()

    def _spread_entry(self, name: str) -> ast.expr | None:
        """`config["BLOCK"]`, for a parameter that can only have come from `**config`."""
        spread = [keyword.value for keyword in self.site.call.keywords if keyword.arg is None]
        starred = any(isinstance(argument, ast.Starred) for argument in self.site.call.args)
        kernel = self.launch.kernel
        if len(spread) != 1 or starred or name in kernel.defaults or len(kernel.wrappers) > 1:
            return None
        return ast.Subscript(spread[0], ast.Constant(name))

    def _heuristic(self, name: str) -> ast.Lambda | None:
        tables = (node for wrapper in self.launch.kernel.wrappers for node in ast.walk(wrapper))
        rules = (_entry(table, name) for table in tables)
        return next((rule for rule in rules if isinstance(rule, ast.Lambda)), None)

    def _expression(self, node: ast.expr, meta: str | None = None, in_scope: bool = True) -> Node:
        """`meta` names the dictionary of arguments that a grid function or a heuristic is given."""

        def read(part: ast.expr) -> Node:
            return self._expression(part, meta, in_scope)

        reads_meta = any(isinstance(part, ast.Name) and part.id == meta for part in ast.walk(node))
        can_repeat = in_scope and not reads_meta
        match node:
            case ast.Constant(value=int(number)):
                return Constant(int(number))
            case ast.Subscript(value=ast.Name(id=owner), slice=ast.Constant(value=str(name))) if owner == meta:
                return self.argument(name)
            case ast.Call(args=[dividend, divisor]) if _called(node) == "cdiv":
                return form.ceiling_quotient(read(dividend), read(divisor))
            case ast.Call(args=[size]) if _called(node) == "next_power_of_2":
                return form.PowerOfTwo(EXACT, read(size))
            case ast.BinOp(op=op) if type(op) in BINARY and (isinstance(op, ast.Mult) or not can_repeat):
                if operator := operator_of(BINARY[type(op)]):
                    return arithmetic(operator, read(node.left), read(node.right))
        if not can_repeat or (text := spelled(node)) is None:
            return _unknown()
        found = self._spelled.setdefault(text, Input(Size(text, [], least=0)))
        if self._is_measure(node):
            self.natural.add(found.size)
        return found

    def _is_measure(self, node: ast.expr) -> bool:
        match node:
            case ast.Name(id=name):
                return name in self.launch.variables and is_natural(self.launch.variables[name])
            case ast.Call():
                return _called(node) in _MEASURES
            case ast.IfExp():
                return self._is_measure(node.body) and self._is_measure(node.orelse)
            case ast.Constant(value=int()):
                return True
            case ast.Subscript(value=ast.Attribute(attr="shape")):
                return True
        return False


def _passed(launch: Launch) -> dict[str, ast.expr]:
    """With the items of `*(a, b)` and `*((a, b) if c else (0, 0))`, and the arguments after those."""
    assert launch.site is not None
    positional: list[ast.expr] = []
    for argument in launch.site.call.args:
        items = _items(argument.value, launch) if isinstance(argument, ast.Starred) else [argument]
        if items is None:
            break
        positional += items
    return dict(zip(launch.kernel.parameters, positional, strict=False)) | argument_nodes(launch)


def _items(node: ast.expr, launch: Launch) -> list[ast.expr] | None:
    match node:
        case ast.Tuple(elts=items) if not any(isinstance(item, ast.Starred) for item in items):
            return items
        case ast.IfExp():
            first, second = _items(node.body, launch), _items(node.orelse, launch)
            if first and second and len(first) == len(second):
                return [ast.IfExp(node.test, a, b) for a, b in zip(first, second, strict=True)]
        case ast.Name(id=name) if held := launch.variables.get(name):
            arms = [arm for arm in ancestors([held], _arms) if arm.op is not Op.MERGE]
            is_plain = all(arm.op is Op.TUPLE and not any(map(is_spread, arm.args)) for arm in arms)
            if is_plain and len({len(arm.args) for arm in arms}) == 1:
                return [ast.Subscript(node, ast.Constant(place)) for place in range(len(arms[0].args))]
    return None


def _arms(value: Value) -> Sequence[Value]:
    return value.args[1:] if value.op is Op.MERGE else ()


def _unknown() -> Node:
    return Unknown(EXACT, _UNSPELLED, form.FIXED)


def is_natural(value: Value) -> bool:
    """Whether it is made of dimensions, strides and literals, with no subtraction."""
    if value.op in _KEEPS_SIGN:
        return all(map(is_natural, without_conditions(value)))
    if value.op is Op.SYMBOL:
        return value.data.axis_of is not None
    return value.op is Op.STRIDE or (value.number is not None and value.number >= 0)


def _entry(table: ast.AST, name: str) -> ast.expr | None:
    pairs = zip(table.keys, table.values, strict=True) if isinstance(table, ast.Dict) else ()
    return next((value for key, value in pairs if getattr(key, "value", None) == name), None)


def _choices(tuner: ast.Call, name: str) -> list[int]:
    """A tuned parameter's values. Empty unless the decorator itself spells out every one."""
    configs = next((k.value for k in tuner.keywords if k.arg == "configs"), next(iter(tuner.args), None))
    loops = {dotted(own.target): own.iter for own in configs.generators} if isinstance(configs, ast.ListComp) else {}
    found: list[ast.expr | None] = []
    for config in [configs.elt] if isinstance(configs, ast.ListComp) else getattr(configs, "elts", []):
        given = config.args if isinstance(config, ast.Call) and _called(config) == "Config" else []
        entry = _entry(given[0], name) if given else None
        found += getattr(loops.get(entry.id), "elts", [None]) if isinstance(entry, ast.Name) else [entry]
    numbers = [entry.value for entry in found if isinstance(entry, ast.Constant) and isinstance(entry.value, int)]
    return numbers if len(numbers) == len(found) else []
