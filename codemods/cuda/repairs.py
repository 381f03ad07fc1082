"""Mending the code that a widened value reaches, where a wider type would break or change it."""

import re
from collections.abc import Sequence

from codemods.core.integers import INT32_LIMIT
from codemods.cuda import intrinsics, spelling
from codemods.cuda.idioms import is_hash, is_high_mask
from codemods.cuda.launches import launches_in
from codemods.cuda.macros import Span
from codemods.cuda.overflows import Bounds
from codemods.cuda.spelling import span_of
from codemods.cuda.types import INT, UNSIGNED, Kind
from codemods.cuda.values import ARITHMETIC, Call, Op, Trace, Value, Variable
from codemods.cuda.widening import Widener, explicit_type, is_wrapped, may_be_negative, type_span
from codemods.patches import NoFix

_SCRAMBLING = 2**12
_CONVERSION = re.compile(r"%%|%[-+ #0]*\d*(?:\.\d+)?([a-zA-Z*]{1})")


class Repairs:
    def __init__(self, widener: Widener, trace: Trace, bounds: Bounds) -> None:
        self.widener, self.trace, self.bounds = widener, trace, bounds
        self.plan, self.widths, self.sources = widener.plan, widener.widths, widener.analysis.sources

    def run(self) -> None:
        """One repair can widen what calls for another, here or in the other users of a field or a helper."""
        size, types = None, len(self.plan.retyped)
        while size != len(self.plan.spans):
            size = len(self.plan.spans)
            self._pass()
            for trace in list(self.plan.traces) if len(self.plan.retyped) > types else ():
                Repairs(self.widener, trace, self.bounds)._pass()

    def _pass(self) -> None:
        for pair in self.trace.ties:
            if any(type_span(variable) in self.plan.retyped for variable in pair):
                for variable in pair:
                    self.widener.retype(variable)
        self._check_addresses()
        for value in self.trace.values:
            if value.op is Op.ASSIGN and value.syntax and value.syntax.kind == "gnu_asm_expression":
                if self.widths.grew(value):
                    raise NoFix(f"inline assembly writes {value.data.name} as 32 bits")
            elif value.op in (Op.ASSIGN, Op.CAST) and self.widths.grew(value) and is_wrapped(value.args[0]):
                self.widener.cast_within(value.args[0], True)
            elif any(map(self.widths.grew, value.args)):
                self._mend(value)
            holder = value.syntax.parent if value.syntax and value.type.is_narrow else None
            if holder and holder.kind == "gnu_asm_input_operand" and self.widths.grew(value):
                self._narrow(value, "is a 32-bit operand of inline assembly")
        for call in self.trace.calls:
            accessors = (argument.type.accessor for argument in call.arguments if argument.on_device)
            if not call.is_read and any(a and a.spelled.span in self.plan.retyped for a in accessors):
                raise NoFix("an accessor that would change is passed to a function that is not read")
            if any(map(self.widths.grew, call.arguments)):
                self._mend_call(call)

    def _check_addresses(self) -> None:
        """The address of what grows may only go to a launch, or to a helper whose parameter grows with it."""
        values, retyped = self.trace.values, self.plan.retyped
        taken = {v: v.data.name for v in values if v.op is Op.ADDRESS and type_span(v.data) in retyped}
        members = (v for v in values if v.op is Op.READ and v.args[0].op is Op.MEMBER and v.type.is_pointer)
        for member in members:
            if type_span(member.type.pointee) in retyped:
                raise NoFix(f"the address of {member.args[0].data} is taken")
        if not taken:
            return
        launched = {p.origin for launch in launches_in(self.trace) if launch.array for p in launch.array.args}
        lent = {argument for call in self.trace.calls if call.followed for argument in call.arguments}
        keeping = (v for v in values if v.op not in (Op.READ, Op.COMPARE, Op.LOGIC) and not _is_parameter(v))
        kept = {part.origin for value in keeping for part in value.args}
        for address, name in taken.items():
            holder = address.syntax.parent if address.syntax else None
            is_indexed = holder is not None and holder.kind == "subscript_expression"
            is_only_lent = address in lent and address not in kept
            if not (is_indexed or is_only_lent or address in launched):
                raise NoFix(f"the address of {name} is taken")

    def _mend(self, value: Value) -> None:
        kind = value.syntax.kind if value.syntax else ""
        if value.op in (Op.MIN, Op.MAX, Op.CDIV) and kind == "call_expression" and not explicit_type(value):
            self._match(value.args)
        elif _is_braced(value):
            self._mend_braces(value)
        elif self._relies_on_wrapping(value):
            for part in filter(self.widths.grew, value.args):
                self._cast_back(part)
        elif value.op is Op.AND and any(part.type == UNSIGNED and is_high_mask(part) for part in value.args):
            raise NoFix("the value meets an unsigned mask, which would cut it to 32 bits again")
        elif value.op in ARITHMETIC or (value.op is Op.MERGE and kind):
            for part in filter(is_wrapped, value.args[: 1 if value.op in (Op.SHL, Op.SHR) else 2]):
                self.widener.cast_within(part, True)
        elif value.op is Op.COMPARE and UNSIGNED in (p.type for p in value.args) and any(map(_is_sentinel, value.args)):
            raise NoFix("the value is compared with a constant that depends on its width")
        elif value.op is Op.COMPARE and _mixes_signs(value):
            raise NoFix("a value that may be negative is compared with an unsigned one, which a wider type changes")

    def _mend_braces(self, value: Value) -> None:
        """Braces refuse to narrow, and to change a sign."""
        wanted = self.widths.of(value)
        for part in filter(self.widths.grew, value.args):
            if value.op is Op.STRUCT and part.op is Op.ASSIGN:
                continue
            if wanted.kind is not Kind.INTEGER or wanted.is_narrow:
                self._narrow(part, "initialises a 32-bit field")
            elif wanted.signed != self.widths.of(part).signed:
                self.widener.cast(part, wanted.signed)

    def _relies_on_wrapping(self, value: Value) -> bool:
        """A hash, a seed or a complement, whose 32-bit result has to stay what it is."""
        if value.syntax in self.plan.exact or not value.type.is_narrow:
            return False
        scrambles = value.op is Op.MUL and any(abs(part.number or 0) > _SCRAMBLING for part in value.args)
        return scrambles or is_hash(value) or (value.op is Op.BITS and value.data == "~" and not value.type.signed)

    def _match(self, operands: Sequence[Value]) -> None:
        """Overloads and templates that want one type for all."""
        signed = next(self.widths.of(part) for part in operands if self.widths.grew(part)).signed
        for part in operands:
            now = self.widths.of(part)
            if now.kind is not Kind.FLOAT and (now.bits != 64 or now.signed != signed):
                self.widener.cast(part, signed)

    def _is_large(self, value: Value) -> bool:
        return self.bounds.largest(value) >= INT32_LIMIT

    def _narrow(self, value: Value, use: str) -> None:
        if self._is_large(value):
            raise NoFix(f"{spelling.text_of(self.sources, value.syntax)} {use}")
        self._cast_back(value)

    def _cast_back(self, value: Value) -> None:
        holder = value.syntax.parent if value.syntax else None
        if holder and holder.kind == "assignment_expression" and holder["left"] == value.syntax:
            raise NoFix(f"{holder['left'].text} is changed in place by arithmetic that relies on its width")
        name = "int" if value.type.signed else "unsigned"
        span = span_of(value.syntax)
        self.plan.others += [spelling.before(span, f"({name})("), spelling.after(span, ")")]

    def _mend_call(self, call: Call) -> None:
        function = call.syntax.get("function")
        name = function.last_name.text if function else ""
        if name.endswith("printf"):
            return self._mend_format(call)
        declared = call.followed or (call.callee.data.functions if call.callee.op is Op.FUNCTION else ())
        for callee in (f for f in declared if f.accepts(len(call.arguments))):
            by_type: dict[str, list[Value]] = {}
            for parameter, argument in zip(callee.parameters, call.arguments, strict=False):
                spelled = parameter.declaration.get("type")
                by_type.setdefault(spelled.text if spelled and len(parameter.layers) < 3 else "", []).append(argument)
            given = len(call.callee.data.template_arguments) if call.callee.op is Op.FUNCTION else 0
            for deduced in callee.template_parameters[given:]:
                operands = [part for part in by_type.get(deduced.name, ()) if not part.type.is_pointer]
                if any(map(self.widths.grew, operands)):
                    self._match(operands)
        if call.is_read or call.configuration or intrinsics.WIDTH_BLIND.fullmatch(name):
            return None
        for argument in filter(self.widths.grew, call.arguments):
            is_variable = isinstance(argument.data, Variable)
            if argument.on_device and (is_variable or self._is_large(argument)):
                what = spelling.text_of(self.sources, argument.syntax)
                raise NoFix(f"{what} is passed to {name}, which is not read and may want 32 bits")
            if argument.on_device:
                self._cast_back(argument)
        return None

    def _mend_format(self, call: Call) -> None:
        spelled = call.syntax["arguments"].children
        first = next((i for i, argument in enumerate(spelled) if "string" in argument.kind), None)
        if first is None:
            raise NoFix("the value is printed with a format that is not in sight")
        whole = span_of(spelled[first])
        found = _CONVERSION.finditer(self.sources.file(whole.path).bare, whole.start, whole.end)
        for conversion, argument in zip((m for m in found if m[1]), call.arguments[first + 1 :], strict=False):
            if self.widths.grew(argument) and conversion[1] in "diuxX":
                # int64_t is `long` on Linux and `long long` on Windows, and only a cast suits both.
                name = "long long" if conversion[1] in "di" else "unsigned long long"
                self.plan.others.append(spelling.before(Span(whole.path, conversion.start(1), whole.end), "ll"))
                self.plan.others += spelling.cast(
                    self.sources, span_of(argument.syntax), spelling.is_tight(argument.syntax), name
                )


def _is_parameter(value: Value) -> bool:
    return value.op is Op.ASSIGN and value.data.function is not None


def _is_braced(value: Value) -> bool:
    """A struct, a list, a field or a number that is initialised in braces."""
    syntax = value.syntax
    if syntax is None:
        return False
    if value.op is Op.ASSIGN:
        is_listed = syntax.parent is not None and syntax.parent.kind == "initializer_list"
        is_member = syntax.kind == "field_initializer" and syntax.text.endswith("}")
        return value.type.declared is not None and (is_listed or is_member)
    return value.op in (Op.STRUCT, Op.LIST, Op.CAST) and syntax.text.endswith("}")


def _is_sentinel(value: Value) -> bool:
    return value.origin.op is Op.NEG or is_high_mask(value) or (value.number or 0) < 0


def _mixes_signs(comparison: Value) -> bool:
    signed = [part for part in comparison.args if part.type == INT]
    return any(part.type == UNSIGNED for part in comparison.args) and any(map(may_be_negative, signed))
