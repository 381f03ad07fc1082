"""Choosing the fewest casts that make every overflowing value 64 bits wide and keep the kernel's meaning."""

import ast
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from codemods.patches import NoFix
from codemods.triton.addresses import arms, magnitude_inputs
from codemods.triton.effects import Cast, Effects
from codemods.triton.overflows import Overflows
from codemods.triton.repairs import Repairs
from codemods.triton.syntax import bound_names
from codemods.triton.values import Op, Value, ancestors
from codemods.triton.widths import is_tensor, must_agree, width_inputs

__all__ = ["Cast", "Plan", "Planner", "is_tensor"]

_ADDRESS_ARITHMETIC = frozenset({Op.SAME, Op.ADD, Op.SUB, Op.MUL})
_CAN_TAKE_A_CAST = frozenset({Op.PID, Op.LOAD, Op.CAST, Op.DIV, Op.MOD, Op.MERGE}) | _ADDRESS_ARITHMETIC
_INTEGERS_ONLY = frozenset({Op.DIV, Op.CDIV, Op.MOD, Op.COUNTER, Op.ARANGE})
_CHEAP_FOR_SCALARS = frozenset({Op.COUNTER, Op.MIN, Op.MAX})
_MAX_UPSTREAM = 64


@dataclass
class Plan:
    casts: list[Cast] = field(default_factory=list)
    unfixed: dict[Value, str] = field(default_factory=dict)


class Planner(Effects):
    def __init__(self, kernels: Sequence[Overflows], editable: Callable[[Path], bool], generous: bool = False) -> None:
        """With `generous`, 64 bits may reach masks and loops too. Behind a gate that costs the usual inputs nothing."""
        super().__init__(kernels)
        self._editable, self._generous = editable, generous
        self._repairs = Repairs(self)
        self._block_offsets = set(filter(self._feeds_block_index, self.risks))
        self._needed = self.spread(self.risks.keys() - self._block_offsets, set()).changed
        offsets = (offset for k in kernels for _, offset in k.kernel.addresses.additions())
        # Anything else reaches its address through a cast, and may be a float.
        self._integers = set(ancestors(offsets, width_inputs))

    def is_sound(self, casts: Sequence[Cast]) -> bool:
        return self._repairs.is_sound(casts)

    def plan(self, shared: bool) -> Plan:
        """With `shared`, one cast may serve several places; without it each multiply gets its own."""
        plan = self._plan(shared, {})
        return self._plan(shared, plan.unfixed | idle) if (idle := self._idle(plan.unfixed)) else plan

    def _idle(self, unfixed: Mapping[Value, str]) -> dict[Value, str]:
        """The risks that reach an address only through an unfixed one. Casts there would hide it, and cure nothing."""
        stranded = {
            cause: reason for value, reason in unfixed.items() for cause in self.risks[value].wraps.causes(value)
        }
        if stranded.keys() <= unfixed.keys():
            return {}
        offsets = (offset for k in self.kernels for _, offset in k.kernel.addresses.additions())
        roots = [*offsets, *(self.risks.keys() - stranded.keys())]
        useful = set(ancestors(roots, lambda v: () if v in unfixed else magnitude_inputs(v)))
        return {value: reason for value, reason in stranded.items() if value not in useful and value not in unfixed}

    def _plan(self, shared: bool, unfixed: dict[Value, str]) -> Plan:
        plan = Plan(unfixed=unfixed)
        cured = set[Value]()
        for value, overflows in self.risks.items():
            if value in self._block_offsets:
                plan.unfixed[value] = "it is a block pointer's or descriptor's offset, which Triton keeps to 32 bits"
            if value in cured or value in plan.unfixed:
                continue
            try:
                if reason := next(filter(None, map(plan.unfixed.get, overflows.wraps.causes(value))), None):
                    raise NoFix(reason)
                plan.casts = self._cure(value, plan.casts, cured, shared)
                cured = self.cured(plan.casts)
            except NoFix as reason:
                plan.unfixed[value] = str(reason)
        wanted = self.risks.keys() - plan.unfixed.keys()
        for cast in reversed(plan.casts):
            rest = [other for other in plan.casts if other is not cast]
            if wanted <= self.cured(rest) and self.is_sound(rest):
                plan.casts = rest
        return plan

    def _cure(self, value: Value, casts: list[Cast], cured: set[Value], shared: bool) -> list[Cast]:
        wanted = (cured & self.risks.keys() - self._block_offsets) | {value}
        if value.op is Op.CARRIED:
            return self._settle([*casts, *self._repairs.definitions(value.args[0], cured)], wanted)
        if value.op is Op.CAST:
            return self._settle([*casts, self._repairs.wrap(value)], wanted)
        local = self._operands(value)
        options = [Cast(v.function, (v.syntax,)) for v in local if v.function and isinstance(v.syntax, ast.expr)]
        plain = len(options)
        if shared:
            options += [cast for operand in local if (cast := self._rebinding(operand))]
            options += self._upstream(local)
        ranked = []
        for order, cast in enumerate([*options[:plain], *dict.fromkeys(options[plain:])]):
            effect = self.effect([cast])
            extra = effect.changed - self._needed
            gained = len((effect.wide & self.risks.keys()) - cured) if shared else 0
            if value not in effect.wide or (order >= plain and not self._only_addresses(extra)):
                continue
            if (
                cast.before
                and not self._generous
                and gained <= len((self.spread([value], set()).wide & self.risks.keys()) - cured)
            ):
                continue
            site = self.values_at(cast)[0]
            is_source = site.op in (Op.PID, Op.LOAD, Op.CAST)
            style = (order >= plain and not is_source, not is_tensor(site), site.constexpr, not is_source)
            is_inline = self._generous and not cast.before
            ranked.append(
                ((not self._is_integer(site), -gained, is_inline, any(v.vector for v in extra), *style, order), cast)
            )
        failure = NoFix("no operand of it can take a cast")
        for _, cast in sorted(ranked, key=lambda option: option[0]):
            try:
                return self._settle([*casts, cast], wanted)
            except NoFix as reason:
                failure = reason
        raise failure

    def _settle(self, casts: list[Cast], wanted: set[Value]) -> list[Cast]:
        casts = self._repairs.settle(casts)
        if not wanted <= self.cured(casts):
            raise NoFix("the same code must stay 32 bits for another use")
        for cast in casts:
            if not self._editable(cast.function.module.path):
                raise NoFix(f"the cast belongs in {cast.function.module.path.name}, which is outside the given paths")
            if cast.function.language is None:
                raise NoFix("its file does not import triton.language under a name")
        return casts

    def _is_integer(self, value: Value) -> bool:
        return all(
            source in self._integers
            or source.op in (Op.PID, Op.PROGRAMS, Op.ARANGE, Op.CAST, Op.CONST)
            or (source.op is Op.PARAM and any(user.op in _INTEGERS_ONLY for user in self._reads(source)))
            for source in ancestors([value], width_inputs)
            if not width_inputs(source)
        )

    def _reads(self, value: Value) -> Iterator[Value]:
        for alias in ancestors([value], lambda v: [user for user in self.users[v] if user.op is Op.SAME]):
            yield from self.users[alias]

    def _feeds_block_index(self, value: Value) -> bool:
        def grown(part: Value) -> list[Value]:
            # Arithmetic with no source is Triton's own, inside a block pointer.
            return [u for u in self.users[part] if u.op is Op.SAME or (u.op in (Op.ADD, Op.MUL) and u.syntax)]

        sums = ancestors([value], grown)
        return any(user.op is Op.BLOCK_INDEX for v in sums for user in self.users[v] if v not in self.pointers)

    def _operands(self, value: Value) -> list[Value]:
        """The names and calls in the expression of `value`, left to right; failing those, its direct operands."""
        leaves: list[Value] = []

        def visit(part: Value) -> None:
            if part.op in (Op.ADD, Op.SUB, Op.MUL, Op.SHL) and part.function is value.function:
                for arg in part.args[:1] if part.op is Op.SHL else part.args:
                    visit(arg)
            elif part.op is Op.SAME and isinstance(part.syntax, ast.Subscript):
                visit(part.args[0])
            elif part.op is not Op.CONST or isinstance(part.syntax, ast.Name):
                leaves.append(part)

        visit(value)
        return leaves or list(value.args)

    def _upstream(self, operands: list[Value]) -> Iterator[Cast]:
        """Casts in the definitions that the operands come from."""
        behind = ancestors(operands, lambda v: v.args if v.op in _ADDRESS_ARITHMETIC and not v.constexpr else ())
        upstream = behind[len(operands) :]
        # Each option costs a walk over the kernel. The best lie near the operands, or at their sources.
        del upstream[_MAX_UPSTREAM:-_MAX_UPSTREAM]
        for value in upstream:
            whole = any(user.op is Op.SAME and not isinstance(user.syntax, ast.expr) for user in self.users[value])
            named = isinstance(value.syntax, ast.Name) and is_tensor(value)
            usable = (whole and not value.constexpr) or value.op is Op.PID or named
            if usable and value.function and isinstance(value.syntax, ast.expr):
                yield Cast(value.function, (value.syntax,))

    def _rebinding(self, read: Value) -> Cast | None:
        """`name = name.to(tl.int64)` above the top-level statement of this read, if the name keeps its value after."""
        node, function = read.syntax, read.function
        if not isinstance(node, ast.Name) or function is None or read.constexpr:
            return None
        body = function.node.body
        at = next(i for i, statement in enumerate(body) if _end(statement) >= (node.lineno, node.col_offset))
        reads = [name for name in function.mentions[node.id] if name.lineno >= body[at].lineno]
        always_bound = node.id in function.parameters or any(_always_binds(s, node.id) for s in body[:at])
        # What is only read under a constexpr `if` may be None, which cannot be cast.
        optional = any(test.constexpr and test.op is not Op.COUNTER for test, _ in read.guard)
        maybe_none = optional and _may_be_none(read)
        if any(isinstance(name.ctx, ast.Store) for name in reads) or not always_bound or maybe_none:
            return None
        if function.module.source.prefix(body[at]).strip():
            return None
        return Cast(function, tuple(reads), body[at]) if all(n in self.at for n in reads) else None

    def _only_addresses(self, extra: set[Value]) -> bool:
        """Whether 64 bits would reach nothing but address arithmetic, and at most scalar comparisons and loops."""
        for value in extra:
            cheap = value.op in _CAN_TAKE_A_CAST or (
                value.op in _CHEAP_FOR_SCALARS and (self._generous or not value.vector)
            )
            if not cheap or must_agree(value):
                return False
            if value.op in (Op.DIV, Op.MOD) and any(arg in extra for arg in value.args) and not self._generous:
                return False
            for user in self.users[value]:
                compared = user.op is Op.COMPARE and (self._generous or not user.vector)
                widened = user in self.already_wide and user.op is not Op.BLOCK_INDEX
                if not (user in extra or user in self._needed or user in self.pointers or compared or widened):
                    return False
            if next(self._repairs.refusals(value), None):
                return False
        return True


def _may_be_none(value: Value) -> bool:
    return any(v.op in (Op.PARAM, Op.CONST) and v.number is None for v in ancestors([value], arms))


def _always_binds(statement: ast.stmt, name: str) -> bool:
    if isinstance(statement, ast.If):
        return all(any(_always_binds(s, name) for s in arm) for arm in (statement.body, statement.orelse))
    return not isinstance(statement, ast.For) and name in bound_names(statement)


def _end(statement: ast.stmt) -> tuple[int, int]:
    return statement.end_lineno or 0, statement.end_col_offset or 0
