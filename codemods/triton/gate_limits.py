"""Expressions at a launch site that, while below 2^31, make 32-bit offsets give the 64-bit results.

Unlike the estimates behind findings, these are upper bounds. They assume only that the indices of active lanes are not
negative and, where an index comes from memory, that it lies within the tensor that it addresses.

Sums and products are exact modulo 2^32, so a value has to fit only where it leaves them: at a pointer, a 64-bit
operand, a division or a comparison.
"""

from collections.abc import Iterable, Iterator, Mapping
from functools import reduce

from codemods.polynomial import Polynomial
from codemods.priors import names
from codemods.priors.model import Role
from codemods.triton.addresses import arms, steps
from codemods.triton.gate_terms import Ceiling, SiteTerms, Term, Unbounded, term
from codemods.triton.launches import Launch
from codemods.triton.overflows import Overflows
from codemods.triton.strides import stride_source
from codemods.triton.tensors import symbol_of
from codemods.triton.values import (
    Access,
    Condition,
    Op,
    Value,
    ancestors,
    before_loads,
    comparisons,
    is_uniform,
    without_conditions,
)

_MODULAR = frozenset({Op.ADD, Op.SUB, Op.MUL, Op.SAME, Op.CARRIED})
_READS = frozenset({Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.CDIV, Op.MOD, Op.ARANGE, Op.COUNTER, Op.LOAD, Op.BLOCK})


def limits(overflows: Overflows, launch: Launch) -> list[Polynomial[Term]]:
    """Raises `Unbounded` unless every value that can wrap has one."""
    flow = overflows.kernel.flow
    always = [value for value in flow.values if value.op in _READS and not _picks_variant(value.guard)]
    read = set(ancestors(always, lambda v: v.args if v.op in _READS or v.op is Op.SAME else ()))
    optional = {name for name, parameter in flow.parameters.items() if parameter not in read}
    return list(_Limits(overflows, SiteTerms(launch, optional)).all())


class _Limits:
    def __init__(self, overflows: Overflows, terms: SiteTerms) -> None:
        self.overflows, self.terms = overflows, terms
        self.flow, self.addresses = overflows.kernel.flow, overflows.kernel.addresses
        self.wrapping = set(
            ancestors(overflows.risks, lambda v: [u for u in self.flow.users[v] if self._carries(v, u)])
        )

    def _carries(self, value: Value, user: Value) -> bool:
        if user in self.addresses.pointers or user in self.overflows.wide:
            return False
        return user.op in _MODULAR or value in arms(user) or (user in self.overflows.risks and user.op is Op.CAST)

    def _reach_only_addresses(self, value: Value) -> bool:
        """For a value that is already 64 bits wide."""
        later = ancestors([value], lambda v: () if v in self.addresses.pointers else self.flow.users[v])
        return all(v.op in _MODULAR or v.op in (Op.CAST, Op.MERGE) for v in later)

    def all(self) -> Iterator[Polynomial[Term]]:
        addressing: set[Value] = set()
        for value in (v for v in self.flow.values if v in self.wrapping):
            for user in self.flow.users[value]:
                if self._carries(value, user) or (user.op is Op.TUPLE and not self.flow.users[user]):
                    continue
                if user in self.addresses.pointers or (
                    user in self.overflows.wide and self._reach_only_addresses(user)
                ):
                    addressing.add(value)
                else:
                    yield _Ceilings(self.terms, {}).of(value).polynomial
        for access in self.flow.accesses:
            behind = ancestors([access.address], before_loads)
            if offsets := [value for value in behind if value in addressing]:
                try:
                    ceilings = _Ceilings(self.terms, _upper_limits(access))
                    yield from [ceilings.of(offset).polynomial for offset in offsets]
                except Unbounded:
                    yield from self._extents(access, behind)

    def _extents(self, access: Access, behind: list[Value]) -> Iterator[Polynomial[Term]]:
        """The size of the addressed tensor, if the address is built from nothing but that tensor's own layout."""
        pointers = [value for value in behind if value in self.addresses.pointers]
        subtracted = [p.args[1] for p in pointers if p.op is Op.SUB]
        if any(p.op in (Op.CAST, Op.OPAQUE, Op.LOAD) for p in pointers) or not self.wrapping.isdisjoint(subtracted):
            raise Unbounded
        # Where something is subtracted, a term can exceed the address that it is part of.
        margin: Polynomial[Term] = Polynomial.number(2 if any(value.op is Op.SUB for value in behind) else 1)
        scalars = [
            v.data
            for v in behind
            if v.op is Op.PARAM and v not in self.addresses.pointers and v in self.addresses.offsets
        ]
        for name in self.addresses.bases(access.address):
            if name not in self.terms.nodes:
                raise Unbounded
            tensor = term(self.terms.nodes[name]).text
            axes = sorted({axis for scalar in scalars if (axis := self._own_axis(scalar, name)) is not None})
            strided = " + ".join(f"{tensor}.size({axis}) * {tensor}.stride({axis})" for axis in axes)
            # Without the outermost stride, the kernel takes the outer dimensions to be dense.
            sizes = [*filter(None, [strided]), *([] if 0 in axes else [f"{tensor}.numel()"])]
            for size in sizes if tensor != "(None)" else ():
                text = f"0 if {tensor} is None else {size}" if name in self.terms.optional else size
                yield Polynomial.of(Term(f"({text})" if " " in text else text, may_be_zero=True)) * margin

    def _own_axis(self, scalar: str, tensor: str) -> int | None:
        """The axis of `tensor` whose stride `scalar` is, or None for a size. Other values may be any pitch."""
        arguments = self.terms.launch.arguments
        if source := stride_source(arguments[scalar]):
            if source.args[0].data is not symbol_of(arguments[tensor]):
                raise Unbounded
            return int(source.data)
        inputs = ancestors([arguments[scalar]], without_conditions)
        loose = [v.data for v in inputs if v.op is Op.SYMBOL and not (v.data.axis_of or v.data.tensor)]
        tuned = any(scalar in config for config in self.terms.launch.configs)
        counts = tuned or all(any(map(names.size_role, symbol.names)) for symbol in loose)
        if (loose and names.is_stride(scalar)) or any(v.op is Op.STRIDE for v in inputs) or not counts:
            raise Unbounded
        if (arguments[scalar].number or 0) > 2**20 and names.size_role(scalar) is not Role.TILE:
            raise Unbounded
        return None


def _picks_variant(guard: Iterable[Condition]) -> bool:
    """Whether some constexpr may keep the guarded code from being compiled at all."""
    tests = [test for test, _ in guard if test.op is not Op.COUNTER]
    return any(
        v.constexpr for v in ancestors(tests, lambda v: v.args if v.op in (Op.AND, Op.OR, Op.NOT, Op.SAME) else ())
    )


def _upper_limits(access: Access) -> dict[Value, Value]:
    conditions = [*access.guard, *([(access.mask, True)] if access.mask else [])]
    facts = (fact for test, holds in conditions for fact in comparisons(test, holds))
    return {small: large for small, large, _ in facts if is_uniform(large) and not is_uniform(small)}


class _Ceilings:
    """Bounds on the magnitude of values, in the lanes where each key of `below` is at most its value."""

    def __init__(self, terms: SiteTerms, below: Mapping[Value, Value]) -> None:
        self.terms, self.below = terms, below
        self._known: dict[Value, Ceiling | None] = {}

    def of(self, value: Value) -> Ceiling:
        if value not in self._known:
            self._known[value] = None  # What depends on itself has no bound.
            limit = self._maybe(self.below[value]) if value in self.below else None
            self._known[value] = Ceiling(limit.polynomial) if limit else self._compute(value)
        if (found := self._known[value]) is None:
            raise Unbounded
        return found

    def _maybe(self, value: Value) -> Ceiling | None:
        try:
            return self.of(value)
        except Unbounded:
            return None

    def _compute(self, value: Value) -> Ceiling:
        args = value.args
        match value.op:
            case Op.CONST if isinstance(value.data, int):
                return Ceiling.number(value.data)
            case Op.PARAM:
                return self.terms.parameter(value.data)
            case Op.PID | Op.PROGRAMS:
                return Ceiling(self.terms.programs(value.data).polynomial)
            case Op.SAME | Op.CAST | Op.BLOCK_INDEX:
                return self.of(args[0])
            case Op.ARANGE | Op.MOD:
                return Ceiling(self.of(args[1]).polynomial)
            case Op.ADD:
                return self.of(args[0]) + self.of(args[1])
            case Op.SUB:
                return Ceiling((self.of(args[0]) + self.of(args[1])).polynomial)
            case Op.MUL:
                return self.of(args[0]) * self.of(args[1])
            case Op.DIV | Op.CDIV:
                return self.of(args[0]).over(self._maybe(args[1]), round_up=value.op is Op.CDIV)
            case Op.SHL | Op.SHR if args[1].number in range(32):
                scale = Ceiling.number(2 ** (args[1].number or 0))
                return self.of(args[0]) * scale if value.op is Op.SHL else self.of(args[0]).over(scale)
            case Op.MIN if known := [found for arg in sorted(args, key=is_uniform) if (found := self._maybe(arg))]:
                return Ceiling(known[-1].polynomial)
            case Op.MAX | Op.COUNTER:
                return self.of(args[0]).join(self.of(args[1]))
            case Op.MERGE | Op.WHERE:
                return reduce(Ceiling.join, map(self.of, arms(value)))
            case Op.COMPARE | Op.IS_NONE:
                return Ceiling(Polynomial.number(1))
            case Op.CARRIED if (increments := steps(value)) is not None:
                total = self.of(args[0])
                for step, _, inner in increments:
                    total += reduce(lambda size, loop: size * self._trips(loop), (value.data, *inner), self.of(step))
                return Ceiling(total.polynomial)
        raise Unbounded

    def _trips(self, loop: Value) -> Ceiling:
        if loop.op is not Op.COUNTER:
            raise Unbounded
        return (self.of(loop.args[0]) + self.of(loop.args[1])).over(self._maybe(loop.args[2]), round_up=True)
