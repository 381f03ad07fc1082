"""The 32-bit values on the way to an address that have to be widened."""

from dataclasses import dataclass
from typing import Protocol

from codemods.core.wraps import Risk
from codemods.cuda.analysis import View
from codemods.cuda.syntax import Syntax
from codemods.cuda.values import Op, Trace, Value, ancestors, is_global

_OPAQUE = (Op.LOAD, Op.CALL, Op.BITS, Op.AND, Op.COMPARE, Op.LOGIC, Op.OFFSET, Op.STRUCT, Op.ADDRESS, Op.LIST)


class Bounds(Protocol):
    def largest(self, value: Value) -> float:
        """An estimate. It can make a patch give up, and never makes one safe."""


@dataclass(eq=False)
class Overflow:
    """Values that depend on one another, and so are widened together or not at all."""

    view: View
    bounds: Bounds
    values: list[Value]
    """Operands come before their users."""
    starts: dict[Value, Risk]


def shown_for(start: Value) -> Value:
    """The nearest that is spelled. A launcher's parameter has no expression, and stands for itself."""
    shown = start
    while shown.syntax is None or shown.op is Op.CARRY:
        if not shown.args:
            return next(value for value in ancestors([start]) if value.op is Op.ASSIGN and value.data.declared)
        shown = shown.args[0]
    return shown


def syntax_of(start: Value) -> Syntax:
    shown = shown_for(start)
    return shown.syntax or shown.data.declared.identifier


def offset_parts(trace: Trace) -> list[Value]:
    """All the device's arithmetic behind its global addresses, and the limits that it is tested against."""
    offsets = [value.args[1] for value in trace.values if value.op is Op.OFFSET and is_global(value)]
    return list(ancestors(offsets, lambda v: [p for p in v.args if p.on_device] if v.op not in _OPAQUE else ()))
