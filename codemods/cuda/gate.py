"""Choosing the width of a kernel's offsets at each launch, from a bound on every value that was widened.

Unlike the estimates in bounds.py this goes into the patch. It holds as long as no integer argument is negative.
"""

import math
from collections.abc import Sequence
from functools import reduce

from codemods.cuda import spelling
from codemods.cuda.analysis import Analysis, Kernel
from codemods.cuda.bounds import loop_limit, loop_steps
from codemods.cuda.launches import Launch
from codemods.cuda.macros import Span
from codemods.cuda.overflows import Overflow
from codemods.cuda.spelling import span_of
from codemods.cuda.values import Op, Value, Variable
from codemods.cuda.variants import with_variants
from codemods.cuda.widening import Plan
from codemods.patches import Edit, NoFix
from codemods.polynomial import Polynomial, divides

Limit = Polynomial[str]
_MAX_CONDITION = 600


def gated_edits(analysis: Analysis, kernel: Kernel, overflows: Sequence[Overflow], plan: Plan) -> list[Edit]:
    function = kernel.function
    if plan.needs_unsigned or not function.is_kernel or not kernel.launches:
        raise NoFix("its width cannot be chosen at launch")
    whole = span_of(function.syntax)
    name = spelling.unused_name("offset_t", function.syntax.text)

    def in_kernel(span: Span) -> str | None:
        return name if whole.holds(span) else None

    widened = {(v.op, v.syntax) for overflow in overflows for v in overflow.values if v.on_device}
    widened |= {(v.op, v.data.declared) for o in overflows for v in o.values if v.op is Op.ASSIGN and v.on_device}
    conditions = {}
    for launch in kernel.launches:
        values = analysis.view(function, launch).trace.values
        wanted = [v for v in values if v.op is Op.ASSIGN and (v.op, v.data.declared) in widened]
        wanted += [v for v in values if v.syntax and v.op not in (Op.READ, Op.ASSIGN) and (v.op, v.syntax) in widened]
        conditions[launch] = _Limits(analysis, launch).condition(wanted)
    arguments = ("int", spelling.wide_name(analysis.sources, function.syntax.file, True))
    return with_variants(analysis, function, f"typename {name}", arguments, conditions, plan.edits(analysis, in_kernel))


class _Limits:
    def __init__(self, analysis: Analysis, launch: Launch) -> None:
        self.sources, self.launch = analysis.sources, launch
        self._positive: set[str] = set()
        self._known: dict[Value, Limit | None] = {}

    def condition(self, values: Sequence[Value]) -> str:
        limits: list[Limit] = []
        for limit in (self._collapsed(self.of(value)) for value in values):
            if not any(other.covers(limit, self._positive.__contains__) for other in limits):
                limits = [other for other in limits if not limit.covers(other, self._positive.__contains__)] + [limit]
        text = " && ".join(f"{_spelled(limit)} < INT_MAX" for limit in limits)
        if not text or len(text) > _MAX_CONDITION:
            raise NoFix("the condition would be too long to review")
        return text

    def _collapsed(self, limit: Limit) -> Limit:
        """`n * grid.x + n` is at most `2 * n * grid.x`, since a grid is never empty."""
        terms = dict(limit.terms)
        for small in sorted(terms, key=len):
            larger = (t for t in terms if t != small and divides(small, t, self._positive.__contains__))
            if (target := next(larger, None)) is not None:
                terms[target] += terms.pop(small)
        return Polynomial(terms)

    def _atom(self, value: Value) -> Limit:
        if value.number is not None:
            return Polynomial.number(value.number)
        spelled = self.launch.call.syntax
        if value.syntax is None or not spelled.holds(value.syntax) or not spelling.is_pure(value.syntax):
            raise NoFix("an argument cannot be repeated in a condition")
        if not span_of(spelled).holds(span_of(value.syntax)):
            raise NoFix("an argument is spelled in a macro")
        return Polynomial.of(spelling.operand(self.sources, value.syntax))

    def _extent(self, which: str, axis: int) -> Limit:
        whole = self.launch.grid if which == "grid" else self.launch.block
        size = self.launch.extents(which)[axis]
        if size.number is not None or size is whole or (size.syntax and self.launch.call.syntax.holds(size.syntax)):
            found = self._atom(size)
        elif whole.op is Op.READ and spelling.is_pure(whole.syntax):
            found = Polynomial.of(f"{spelling.operand(self.sources, whole.syntax)}.{'xyz'[axis]}")
        else:
            raise NoFix("the grid cannot be repeated in a condition")
        self._positive |= {name for product in found.terms for name, _ in product}
        return found

    def of(self, value: Value) -> Limit:
        if value not in self._known:
            self._known[value] = None
            self._known[value] = self._compute(value)
        if (found := self._known[value]) is None:
            raise NoFix("a value depends on itself")
        return found

    def _exact(self, value: Value) -> Limit | None:
        """A product of arguments and constants, which is no mere bound and so can be divided by."""
        if value.op is Op.BUILTIN:
            return self.of(value) if value.data[0].endswith("Dim") else None
        if not value.on_device or value.op is Op.NUMBER:
            return self.of(value)
        if value.op in (Op.READ, Op.ASSIGN, Op.CAST, Op.GUARD):
            return self._exact(value.args[0])
        parts = [self._exact(part) for part in value.args] if value.op is Op.MUL else [None]
        return parts[0] * parts[1] if parts[0] and parts[-1] and parts[1] else None

    def _compute(self, value: Value) -> Limit:
        args = value.args
        if not value.on_device or value.op is Op.NUMBER:
            return self._atom(value)
        match value.op:
            case Op.BUILTIN:
                return self._extent("block" if value.data[0] in ("threadIdx", "blockDim") else "grid", value.data[1])
            case Op.READ if not isinstance(value.data, Variable) and not args[0].on_device:
                raise NoFix("a field of an argument bounds it")
            case Op.READ | Op.ASSIGN | Op.CAST | Op.GUARD | Op.SUB | Op.NEG | Op.SHR | Op.MIN:
                return self.of(args[0])
            case Op.MOD | Op.AND:
                return self._exact(args[1]) or self.of(args[0])
            case Op.ADD:
                return self.of(args[0]) + self.of(args[1])
            case Op.MUL:
                return self.of(args[0]) * self.of(args[1])
            case Op.SHL if args[1].number is not None and args[1].number in range(64):
                return self.of(args[0]) * Polynomial.number(2 ** args[1].number)
            case Op.DIV:
                divisor = self._exact(args[1])
                return (
                    self.of(args[0]).over(*next(iter(divisor.terms.items())))
                    if divisor and divisor.terms
                    else self.of(args[0])
                )
            case Op.MERGE | Op.MAX:
                return reduce(Polynomial.join, map(self.of, args))
            case Op.CARRY if limit := loop_limit(value):
                return reduce(
                    Polynomial.__add__, map(self.of, loop_steps(value)), self.of(limit).join(self.of(args[0]))
                )
        raise NoFix("no bound is known at the launch")


def _spelled(limit: Limit) -> str:
    """In double arithmetic, which cannot wrap."""
    terms = []
    for product, factor in limit.terms.items():
        powers = sorted(product, key=lambda item: (item[1] < 0, item[0]))
        factors = "".join(f" {'*' if power > 0 else '/'} {name}" * abs(power) for name, power in powers)
        terms.append(f"{float(math.ceil(factor) if factor > 1 else factor)!r}{factors}")
    return " + ".join(terms) or "0"
