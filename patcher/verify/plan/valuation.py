"""Giving numbers to the sizes and flags that reach a launch, and working the host code out from them."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from codemods.core.integers import GRID_YZ_LIMIT
from codemods.priors import names, seeds
from codemods.priors.model import Role
from codemods.triton import tensors
from codemods.triton.values import ARITHMETIC, Op, Symbol, Value, ancestors
from patcher.verify.jobs import DType, Scalar
from patcher.verify.plan.ranges import OpenLaunch
from patcher.verify.plan.uses import Kind

# Rows and elements end in a partial tile, but stay multiples of 16: Triton compiles other code for other numbers.
SMALL: Mapping[Role, int] = {
    Role.ELEMENTS: 2**16 - 48,
    Role.ROWS: 112,
    Role.BATCH: 4,
    Role.REQUESTS: 4,
    Role.HEADS: 4,
    Role.HEAD_SIZE: 64,
    Role.HIDDEN: 1024,
    Role.VOCABULARY: 2048,
    Role.EXPERTS: 8,
    Role.TOP_K: 2,
    Role.SPLITS: 2,
    Role.TILE: 64,
    Role.PAGES: 16,
    Role.SMALL: 1,
    Role.OTHER: 16,
    Role.SETTING: 64,
    Role.STRIDE: 16,
}
_FLOAT = 0.5
_LAUNCH_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg", "enable_fp_fusion")


class Unknown(Exception):
    """The host code computes this in a way that was not read."""


@dataclass(frozen=True)
class Scenario:
    """The inputs of one made-up call of a launching function."""

    launch: int = 0
    sizes: Mapping[Role, int] = field(default_factory=lambda: SMALL)
    choices: Mapping[str, Scalar] = field(default_factory=dict)
    """By a symbol's key, by `absence(symbol)`, or by a kernel parameter's name."""
    dtype: str = "bfloat16"
    config: int = 0
    processors: int = 4
    cap: int = GRID_YZ_LIMIT
    """What the host code's 65,535 is read as. A low one makes a strided loop take many trips."""
    queries_per_key: int = 1
    sequence: int = SMALL[Role.ROWS]
    """The length of each sequence in a packed batch."""

    def choosing(self, choices: Mapping[str, Scalar]) -> "Scenario":
        return replace(self, choices={**self.choices, **choices})

    def sized(self, sizes: Mapping[Role, int]) -> "Scenario":
        return replace(self, sizes={**self.sizes, **sizes})


def absence(symbol: Symbol) -> str:
    return f"{symbol.key} is None"


class Valuation:
    def __init__(self, opened: OpenLaunch, scenario: Scenario) -> None:
        self.opened, self.launch, self.scenario = opened, opened.site.launch, scenario
        self.sizes_read: dict[str, tuple[Role, int]] = {}
        self._known: dict[tuple[Value, Kind], Any] = {}

    @cached_property
    def _config(self) -> dict[str, Value]:
        usual = sorted(
            self.launch.configs, key=lambda config: "num_warps" in config and config["num_warps"].number != 4
        )
        return usual[self.scenario.config % len(usual)] if usual else {}

    @cached_property
    def _tuned(self) -> dict[Value, Value]:
        return {
            self.launch.arguments[name]: value for name, value in self._config.items() if name in self.launch.arguments
        }

    def argument(self, name: str, kind: Kind) -> Any:
        """A `Symbol` stands for a tensor."""
        if name in self.scenario.choices:
            return self.scenario.choices[name]
        try:
            return self.of(self.launch.arguments[name], kind)
        except Unknown:
            return self._symbol(Symbol(f"({name})", [name]), kind)

    def options(self) -> dict[str, Scalar]:
        given = {name: value for name, value in (self.launch.options | self._config).items() if name in _LAUNCH_OPTIONS}
        return {name: found for name, value in given.items() if (found := self.number(value)) is not None}

    def grid(self) -> tuple[int, ...] | None:
        axes = [self.number(axis) for axis in self.launch.grid or ()]
        return tuple(axis for axis in axes if axis is not None) if axes and None not in axes else None

    def number(self, value: Value) -> int | None:
        try:
            found = self.of(value, Kind.INTEGER)
        except Unknown:
            return None
        return found if isinstance(found, int) else None

    def holds(self, value: Value) -> bool | None:
        try:
            return bool(self.of(value, Kind.FLAG))
        except Unknown:
            return None

    def of(self, value: Value, kind: Kind) -> Any:
        """`kind` says what to make up where the host code does not tell."""
        if (value, kind) not in self._known:
            try:
                self._known[value, kind] = self._compute(self._tuned.get(value, value), kind)
            except (TypeError, ValueError, ArithmeticError) as error:
                raise Unknown from error
        return self._known[value, kind]

    def _compute(self, value: Value, kind: Kind) -> Any:
        args = value.args
        match value.op:
            case Op.SYMBOL | Op.MERGE if kind is Kind.INTEGER and _counts_processors(value):
                return self.scenario.processors
            case Op.CONST if value.data == GRID_YZ_LIMIT:
                return self.scenario.cap
            case Op.CONST if isinstance(value.data, int | float | str | None):
                return value.data
            case Op.DTYPE:
                return DType(value.data)
            case Op.SYMBOL:
                return self._symbol(value.data, kind)
            case Op.STRIDE:
                dense = tensors.dense_stride(value)
                return self.of(dense, Kind.INTEGER) if dense else self.scenario.sizes[Role.HIDDEN]
            case Op.SAME | Op.COUNTER:
                return self.of(args[0], kind)
            case Op.MERGE:
                return self.of(args[1] if self.holds(args[0]) else args[2], kind)
            case Op.IS_NONE:
                return self.of(args[0], Kind.POINTER) is None
            case Op.NOT:
                return not self.of(args[0], Kind.FLAG)
            case Op.AND | Op.OR if kind is not Kind.INTEGER:
                return (all if value.op is Op.AND else any)(self.of(arg, Kind.FLAG) for arg in args)
            case Op.COMPARE:
                return self._compare(value)
            case Op.TUPLE:
                return tuple(self.of(arg, kind) for arg in args)
            case Op.OPAQUE if value.data == "dtype":
                return DType(self.scenario.dtype)
            case Op.OPAQUE if value.data == "ndim" and args[0].data.shape.rank:
                return args[0].data.shape.rank
            case _ if value.op in ARITHMETIC and kind is not Kind.POINTER:
                return ARITHMETIC[value.op](*(self.of(arg, Kind.INTEGER) for arg in args))
        raise Unknown

    def _compare(self, value: Value) -> bool:
        constants = [arg.data for arg in value.args if arg.op is Op.CONST]
        if devices := [constant for constant in constants if constant in ("cuda", "cpu")]:
            return bool(value.data("cuda", devices[0]))
        dtypes = any(arg.op is Op.DTYPE for arg in value.args)
        kind = Kind.DTYPE if dtypes else Kind.FLOAT if any(isinstance(c, float) for c in constants) else Kind.INTEGER
        left, right = (self.of(arg, kind) for arg in value.args)
        if isinstance(left, Symbol) or (value.data not in (operator.eq, operator.ne) and None in (left, right)):
            raise Unknown
        return bool(value.data(left, right))

    def _symbol(self, symbol: Symbol, kind: Kind) -> Any:
        choices = self.scenario.choices
        if choices.get(absence(symbol), symbol.optional and kind is not Kind.FLAG):
            return None
        if symbol.key in choices:
            return choices[symbol.key]
        if symbol.equals or (symbol.default and not symbol.tensor):
            return self.of(symbol.equals or symbol.default, kind)  # type: ignore[arg-type]
        sized = any(map(names.size_role, symbol.names)) and not any(map(seeds.is_fraction, symbol.names))
        if symbol.axis_of or kind is Kind.INTEGER or (kind is Kind.FLOAT and sized):
            return self._size(symbol)
        if kind is Kind.POINTER or symbol.tensor:
            return symbol
        return {Kind.FLAG: False, Kind.DTYPE: DType(self.scenario.dtype), Kind.OPTION: None}.get(kind, _FLOAT)

    def _size(self, symbol: Symbol) -> int:
        role = self._role(symbol)
        size = self.scenario.sizes[role]
        if role is Role.HEADS and any(map(seeds.counts_query_heads, symbol.names)):
            size *= self.scenario.queries_per_key
        self.sizes_read[symbol.key] = role, size
        return size

    def _role(self, symbol: Symbol) -> Role:
        """Where the host's names for a size disagree, the parameter that it is passed for decides."""
        role, named = self.opened.role(symbol), set(filter(None, map(self.opened.roles.named, symbol.names)))
        if role is Role.HIDDEN and self._only_counts_programs(symbol):
            return Role.BATCH
        if len(named) > 1 or (role is Role.ELEMENTS and Role.HEADS in named):
            for name, value in self.launch.arguments.items():
                while value.op is Op.MERGE and not any(v.op is Op.COMPARE for v in ancestors(value.args[:1])):
                    value = value.args[1 if self.holds(value.args[0]) else 2]
                if value.data is symbol and self.opened.roles.named(name) in (Role.HEADS, Role.ROWS, Role.HIDDEN):
                    return self.opened.roles.named(name) or role
        return role

    def _only_counts_programs(self, symbol: Symbol) -> bool:
        """Whether a size is a whole axis of the grid, and is passed for nothing but a fold's or a loop's count."""
        passed = (value for name, value in self.launch.arguments.items() if not name.startswith("grid_"))
        is_passed = any(value.data is symbol for value in ancestors(passed, _arms))
        return not is_passed and any(value.data is symbol for value in ancestors(self.launch.grid or (), _arms))


def _arms(value: Value) -> tuple[Value, ...]:
    return value.args[1:] if value.op is Op.MERGE else value.args[:1] if value.op is Op.SAME else ()


def _counts_processors(value: Value) -> bool:
    """Whether this is the GPU's number of processors, or else a fallback for it."""
    options = ancestors([value], lambda v: v.args[1:] if v.op is Op.MERGE else ())
    called = (name for v in options if v.op is Op.SYMBOL and not v.data.axis_of for name in v.data.names)
    return any(names.counts_processors(name) and not seeds.is_fraction(name) for name in called)
