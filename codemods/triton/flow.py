"""A kernel and its helpers as one graph of values."""

import math
from collections.abc import Container
from dataclasses import dataclass, field
from functools import cached_property

from codemods.triton.kernels import JitFunction
from codemods.triton.values import Access, Condition, Op, Value, ancestors, compute

_ALWAYS_RUNTIME = frozenset({Op.PID, Op.PROGRAMS, Op.ARANGE, Op.LOAD, Op.CAST, Op.WHERE, Op.BLOCK, Op.BLOCK_INDEX})


@dataclass(eq=False)
class Flow:
    kernel: JitFunction
    parameters: dict[str, Value] = field(default_factory=dict)
    values: list[Value] = field(default_factory=list)
    """Operands come before their users, except around a loop."""
    accesses: list[Access] = field(default_factory=list)
    functions: dict[JitFunction, None] = field(default_factory=dict)
    asserts: list[Value] = field(default_factory=list)
    while_tests: list[Value] = field(default_factory=list)
    gated: set[Value] = field(default_factory=set)
    """Computed only when the project's own flag says that 32 bits are enough."""
    max_values: float = math.inf

    @cached_property
    def users(self) -> dict[Value, list[Value]]:
        users: dict[Value, list[Value]] = {value: [] for value in self.values}
        for value in self.values:
            for arg in value.args:
                if not (found := users[arg]) or found[-1] is not value:
                    found.append(value)
        return users

    def aliases(self, value: Value, through: Container[Op] = (Op.SAME,)) -> list[Value]:
        """`value` and its later reads, bindings and reshapes."""
        return ancestors([value], lambda v: [user for user in self.users[v] if user.op in through])


class Builder:
    """Adds the values of one function to a flow."""

    def __init__(self, flow: Flow, function: JitFunction, guard: tuple[Condition, ...]) -> None:
        self.flow, self.function, self.guard = flow, function, guard

    def make(self, op: Op, *args: Value, data: object = None, constexpr: bool | None = None) -> Value:
        folds, vector = op not in _ALWAYS_RUNTIME, op is Op.ARANGE
        for arg in args:
            folds, vector = folds and arg.constexpr, vector or arg.vector
        folds = folds if constexpr is None else constexpr
        value = Value(op, args, data, None, self.function, self.guard, "", folds, vector)
        self.flow.values.append(value)
        return value

    def constant(self, data: object) -> Value:
        return self.make(Op.CONST, data=data)

    def arithmetic(self, op: Op, *args: Value) -> Value:
        folded = compute(op, *args) if args[0].constexpr and args[-1].constexpr else None
        return self.constant(folded.data) if folded and folded.op is Op.CONST else self.make(op, *args)
