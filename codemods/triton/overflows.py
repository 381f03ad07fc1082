"""The 32-bit arithmetic in a kernel's addresses that the size model lets wrap."""

import ast
from collections.abc import Callable, Collection, Container, Iterable
from dataclasses import dataclass, field, replace
from functools import cache, cached_property

from codemods import names
from codemods.findings import Confidence
from codemods.limits import OVERFLOWS, TooLarge
from codemods.side_tables import is_dwarfed, is_narrow
from codemods.sizes import INT32_LIMIT, SizeModel, in_words
from codemods.triton.addresses import arms, magnitude_inputs
from codemods.triton.analysis import Kernel
from codemods.triton.bounds import Bounds
from codemods.triton.launches import Launch
from codemods.triton.tiles import block_positions, strided_programs, tile_numbers
from codemods.triton.values import Op, Value, ancestors
from codemods.triton.widths import float_values, is_declared, is_hash_step, wide_values, width_inputs

_GROWING = frozenset({Op.ADD, Op.SUB, Op.MUL, Op.SHL, Op.CAST, Op.CARRIED})
# Bounds are counts, not last indices, so 2^24 rows of 128 still fit.
_WRAPS = INT32_LIMIT * 1.05


@dataclass(frozen=True)
class Risk:
    confidence: Confidence
    factors: str


@dataclass(eq=False)
class Overflows:
    kernel: Kernel
    wide: set[Value]
    risks: dict[Value, Risk] = field(default_factory=dict)
    """Every value that can wrap, in the order they are computed."""
    pointers: dict[Value, Value] = field(default_factory=dict)
    """For each value at risk, an address that depends on it."""
    floats: Callable[[], set[Value]] = set

    @cached_property
    def _order(self) -> dict[Value, int]:
        return {value: position for position, value in enumerate(self.risks)}

    def causes(self, value: Value, across_statements: bool = True) -> list[Value]:
        """Earlier values whose wrapping `value` inherits."""

        def inputs(part: Value) -> tuple[Value, ...]:
            stops = part.op is Op.MIN or (isinstance(part.syntax, ast.Name) and not across_statements)
            return () if stops else part.args[:1] if part is value and part.op is Op.CARRIED else magnitude_inputs(part)

        found = (cause for cause in ancestors([value], inputs) if cause in self.risks and cause is not value)
        return [cause for cause in found if cause.op is Op.CARRIED or self._order[cause] < self._order[value]]

    @property
    def starts(self) -> list[Value]:
        """Where an overflow begins.

        A product wraps before a factor from an earlier statement does, so it is a start of its own. So is a likely
        overflow that follows a merely possible one.
        """
        first = (
            value
            for value, risk in self.risks.items()
            if not any(
                self.risks[cause].confidence in (risk.confidence, Confidence.LIKELY)
                for cause in self.causes(value, across_statements=value.op is not Op.MUL)
            )
        )
        # A loop-carried variable has no place in the source, so its update stands for it.
        shown = (_updates(value, self.risks)[0] if value.op is Op.CARRIED else value for value in first)
        return list(dict.fromkeys(shown))

    def without(self, starts: Collection[Value]) -> "Overflows":
        """Less these starts, and the values that are at risk only through them."""
        kept = set(self.starts).difference(starts)
        gone = {v for v in self.risks if not (behind := {v, *self.causes(v)}).isdisjoint(starts) and not behind & kept}
        return replace(self, risks={value: risk for value, risk in self.risks.items() if value not in gone})


def _updates(carried: Value, risks: Container[Value]) -> list[Value]:
    """The arithmetic at risk whose result a loop hands to its next trip."""
    return [value for value in ancestors(carried.args[1:], arms) if value in risks and value.op is not Op.CARRIED]


def find_overflows(kernel: Kernel, model: SizeModel, possible: bool) -> Overflows:
    tiers = [(Confidence.LIKELY, model), *([(Confidence.POSSIBLE, model.stretched())] if possible else [])]
    found: dict[Value, Risk] = {}
    addresses, pointers = kernel.addresses, dict(kernel.addresses.offsets)
    floats = cache(lambda: float_values(addresses))
    harmless = cache(lambda: floats() | tile_numbers(kernel.flow) | strided_programs(kernel.flow))
    offsets = [v for v in kernel.flow.values if v.op in _GROWING and (v in pointers or is_declared(v))]
    for confidence, sizes in tiers:
        likely = confidence is Confidence.LIKELY
        wide = wide_values(addresses, trust_names=likely)
        suspects = [value for value in offsets if _may_wrap(kernel, value, wide)]
        if not likely:
            positions = block_positions(kernel.flow)
            suspects = [value for value in suspects if value not in positions]
        launches = [] if not suspects or (likely and any(map(_checks_size, kernel.launches))) else kernel.launches
        for launch in launches:
            bounds = Bounds(kernel.addresses, launch, wide, sizes)
            earlier = set(found)
            _examine(suspects, bounds, confidence, harmless, found)
            for value in _in_side_tables(found.keys() - earlier, bounds) if likely else ():
                del found[value]
            # A 64-bit offset is no use beside a mask's limit, or a divisor, that has wrapped.
            limits = _limits(kernel, found) if found else {}
            pointers |= {
                v: pointers[limited] for v, limited in limits.items() if v not in pointers and limited in pointers
            }
            _examine([v for v in limits if _may_wrap(kernel, v, wide)], bounds, confidence, harmless, found)
    risks = {v: found[v] for v in kernel.flow.values if v in found and (v.op is not Op.CARRIED or _updates(v, found))}
    return Overflows(kernel, wide, risks, pointers, floats)


def _examine(
    suspects: Iterable[Value],
    bounds: Bounds,
    confidence: Confidence,
    harmless: Callable[[], set[Value]],
    found: dict[Value, Risk],
) -> None:
    for value in suspects:
        if value in found or bounds.largest(value) <= _WRAPS or value in harmless() or _widens_itself(value, bounds):
            continue
        if _can_start(value, bounds.wide) or not found.keys().isdisjoint(ancestors([value], magnitude_inputs)):
            found[value] = Risk(confidence, in_words(*bounds.leading(bounds.of(value))))
            if len(found) > OVERFLOWS:
                raise TooLarge


def _in_side_tables(risks: set[Value], bounds: Bounds) -> set[Value]:
    """Those that a larger tensor keeps small, and that no other overflow is computed from."""
    addresses = bounds.addresses

    def without_causes(small: set[Value]) -> set[Value]:
        return small.difference(ancestors(risks - small, magnitude_inputs)) if small else small

    def is_small(value: Value) -> bool:
        # Gates are often a slice of one wide projection, and then have its stride.
        if any(v.op is Op.PARAM and bounds.is_view_stride(v.data) for v in ancestors([value], magnitude_inputs)):
            return False
        if value not in addresses.offsets:
            return False
        term, own = bounds.leading(bounds.of(value)), set(addresses.bases(addresses.offsets[value]))
        return any(
            is_dwarfed(term, bounds.leading(bounds.of(other)), bounds.model, not own.isdisjoint(addresses.bases(other)))
            for other in (access.address for access in addresses.flow.accesses)
        )

    narrow = without_causes({value for value in risks if is_narrow(bounds.leading(bounds.of(value)))})
    return without_causes(set(filter(is_small, narrow)))


def _limits(kernel: Kernel, risks: Container[Value]) -> dict[Value, Value]:
    """The products of sizes that a value at risk is compared with or divided by, each with that value."""
    found: dict[Value, Value] = {}
    for value in kernel.flow.values:
        if value.op in (Op.COMPARE, Op.DIV, Op.MOD):
            for own, other in (value.args, value.args[::-1])[: 2 if value.op is Op.COMPARE else 1]:
                parts = ancestors([other], magnitude_inputs) if own.origin in risks else []
                if not any(part.op in (Op.PID, Op.LOAD, Op.ARANGE, Op.COUNTER, Op.CARRIED) for part in parts):
                    found |= dict.fromkeys(parts, own.origin)
    return {value: found[value] for value in kernel.flow.values if value in found}


def _may_wrap(kernel: Kernel, value: Value, wide: set[Value]) -> bool:
    if value.op not in _GROWING or value.constexpr or value in wide or value in kernel.flow.gated:
        return False
    return value not in kernel.addresses.pointers and not is_hash_step(value)


def _can_start(value: Value, wide: set[Value]) -> bool:
    """Whether `value` can wrap though its operands have not. A difference cannot, and bit fields are cut on purpose."""
    if value.op is Op.CAST:
        return is_declared(value) or (value.args[0] in wide and value.args[0].origin.op not in (Op.AND, Op.OR, Op.SHR))
    return value.op is not Op.SUB


def _widens_itself(value: Value, bounds: Bounds) -> bool:
    """An argument of 2^31 or more arrives as 64 bits, so what stays below it and takes its type cannot wrap."""
    product, factor = bounds.leading(bounds.of(value))
    arguments = (v for v in ancestors([value], width_inputs) if v.op is Op.PARAM and not v.constexpr)
    return any(bounds.of(argument).terms.get(product, 0) >= factor for argument in arguments)


def _checks_size(launch: Launch) -> bool:
    """Whether the launch is only reached after the project's own test for 32 bits."""
    tested = ancestors((test for test, _ in launch.conditions), lambda v: () if v.op is Op.MERGE else v.args)
    return any(
        (value.op is Op.COMPARE and any(2**30 <= (arg.number or 0) <= 2**32 for arg in value.args))
        or (bool(value.name) and value.op is not Op.CONST and names.flag_means_wide(value.name) is not None)
        for value in tested
    )
