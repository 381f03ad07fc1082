"""The 32-bit arithmetic of a kernel that has to be widened, with what a fix has to know of the rest."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from codemods.core.facts import stated_limits
from codemods.core.form import PowerOfTwo, Program, number, plain
from codemods.core.integers import INT32_LIMIT
from codemods.core.wraps import Risk, Wraps
from codemods.triton.addresses import arms
from codemods.triton.analysis import Kernel
from codemods.triton.lowering import Lowering
from codemods.triton.values import Op, Value, ancestors


@dataclass(eq=False)
class Overflows:
    kernel: Kernel
    wraps: Wraps[Value] = field(default_factory=Wraps)
    launches: Sequence[tuple[Lowering, Program]] = ()

    @property
    def risks(self) -> dict[Value, Risk]:
        """Every value that can wrap, in the order they are computed."""
        return self.wraps.risks

    @cached_property
    def wide(self) -> set[Value]:
        """The integers that have 64 bits in every launch."""
        wide = set(self.kernel.flow.values) - self.kernel.addresses.pointers if self.launches else set()
        for lowering, _ in self.launches:
            wide = {value for value in wide if (type_ := lowering.node(value).type) and type_.bits == 64}
        return wide

    @cached_property
    def floats(self) -> set[Value]:
        """What is no integer in some launch."""
        values = self.kernel.flow.values
        return {value for lowering, _ in self.launches for value in values if lowering.node(value).type is None}

    @cached_property
    def starts(self) -> list[Value]:
        """A loop-carried variable has no place in the source, so its update stands for it."""
        shown = (self._updates(v)[:1] if v.op is Op.CARRIED else [v] for v in self.wraps.starts)
        return list(dict.fromkeys(value for values in shown for value in values))

    def without(self, starts: Collection[Value]) -> "Overflows":
        carried = [v for v in self.wraps.starts if v.op is Op.CARRIED and not set(self._updates(v)).isdisjoint(starts)]
        return replace(self, wraps=self.wraps.without([*starts, *carried]))

    def _updates(self, carried: Value) -> list[Value]:
        """The arithmetic at risk whose result a loop hands to its next trip."""
        return [
            value for value in ancestors(carried.args[1:], arms) if value in self.risks and value.op is not Op.CARRIED
        ]

    def arrives_narrow(self, parameter: Value) -> bool:
        """An argument has 64 bits from 2^31 on, unless a literal, a check or the length of a tile rules that out."""
        lanes = [value for value in self.kernel.flow.values if value.op is Op.ARANGE and not value.guard]
        for lowering, program in self.launches:
            argument, sides = plain(lowering.node(parameter)), (plain(lowering.node(v.args[1])) for v in lanes)
            in_a_tile = any(argument is plain(side.operand if isinstance(side, PowerOfTwo) else side) for side in sides)
            limits = [limit for node, limit in stated_limits(program.guards) if node is argument]
            literal = [abs(known)] if (known := number(argument)) is not None else []
            if not in_a_tile and min([*limits, *literal], default=INT32_LIMIT) >= INT32_LIMIT:
                return False
        return True
