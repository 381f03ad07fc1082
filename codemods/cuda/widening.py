"""Choosing what to widen: an operand before each multiply, and each variable and cast on the way from there."""

import copy
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from codemods.cuda import spelling
from codemods.cuda.accessors import accessors_of
from codemods.cuda.analysis import Analysis
from codemods.cuda.declarations import Declared, Function, declared
from codemods.cuda.expressions import CONSTANT
from codemods.cuda.idioms import reciprocal_divisor
from codemods.cuda.known_calls import ACCUMULATE, step_types
from codemods.cuda.launches import Passing
from codemods.cuda.layouts import layout_at
from codemods.cuda.macros import Span
from codemods.cuda.overflows import Overflow
from codemods.cuda.references import namesakes, require_known_launches, require_only_calls
from codemods.cuda.sources import Sources
from codemods.cuda.spelling import span_of
from codemods.cuda.syntax import Syntax
from codemods.cuda.types import INT64, SIZE, UNSIGNED, Accessor, Kind, Type, builtin, common
from codemods.cuda.values import ARITHMETIC, PASSING, Op, Trace, Value, Variable, ancestors, field_variable
from codemods.patches import Edit, NoFix

_SIGN_SENSITIVE = (Op.COMPARE, Op.DIV, Op.MOD, Op.SHR, Op.MIN, Op.MAX)
_FOLLOWS_OPERANDS = (ARITHMETIC | {Op.AND, Op.BITS, Op.MIN, Op.MAX, Op.CDIV, Op.MERGE}) - {Op.SHL, Op.SHR}


@dataclass
class Plan:
    retyped: dict[Span, bool] = field(default_factory=dict)
    """Spelled types, each with whether the new one is signed. A field that shares its type is there by its name."""
    splits: dict[Syntax, None] = field(default_factory=dict)
    """The declarations of such fields."""
    casts: dict[Span, tuple[bool, bool]] = field(default_factory=dict)
    """Operands, each with whether the cast is signed, and whether it needs no parentheses."""
    others: list[Edit] = field(default_factory=list)
    traces: dict[Trace, None] = field(default_factory=dict)
    """The host functions that it changes, and all that use a field or an accessor that it widens."""
    needs_unsigned: bool = False
    exact: frozenset[Syntax | None] = frozenset()
    """The arithmetic that is meant to grow."""

    def copy(self) -> "Plan":
        return replace(self, **{name: copy.copy(value) for name, value in vars(self).items()})

    def add(self, other: "Plan") -> None:
        self.retyped |= other.retyped
        self.splits |= other.splits
        self.casts |= other.casts
        self.others += other.others

    @property
    def spans(self) -> list[Span]:
        return [*self.retyped, *self.casts]

    def edits(self, analysis: Analysis, name: Callable[[Span], str | None] = lambda _: None) -> list[Edit]:
        """`name` may give another type than the 64-bit one."""
        sources = analysis.sources

        def spelled(span: Span, signed: bool) -> str:
            return name(span) or spelling.wide_name(sources, sources.file(span.path), signed)

        edits, types = [], {span: spelled(span, signed) for span, signed in self.retyped.items()}
        for declaration in self.splits:
            wide = [types.pop(span_of(item.declarator), None) for item in declared(declaration)]
            edits += _split(sources, declaration, wide)
        for span, type_name in types.items():
            old = sources.file(span.path).bare[span.start : span.end]
            edits.append(spelling.replacing(span, f"{old[:-2]}64" if old.endswith("ccessor32") else type_name))
        for span, (signed, tight) in sorted(self.casts.items(), key=lambda item: (item[0].start, -item[0].end)):
            edits += spelling.cast(sources, span, tight, spelled(span, signed))
        return [*dict.fromkeys(self.others), *edits]


def _split(sources: Sources, declaration: Syntax, wide: list[str | None]) -> list[Edit]:
    """`int a, b, c;` as `int a; int64_t b; int c;`. `wide` has the new type of each name that gets one."""
    qualifiers = "".join(f"{child.text} " for child in declaration.children if child.kind == "type_qualifier")
    edits = [spelling.replacing(span_of(declaration["type"]), wide[0])] if wide[0] else []
    commas = (token for token in declaration.tokens if token.kind == ",")
    for comma, before, after in zip(commas, wide, wide[1:], strict=False):
        if before != after:
            span, type_name = span_of(comma), after or spelling.text_of(sources, declaration["type"])
            gap = "" if sources.file(span.path).bare[span.end].isspace() else " "
            edits.append(spelling.replacing(span, f"; {qualifiers}{type_name}{gap}"))
    return edits


def _shares_type(item: Declared) -> bool:
    return item.is_field and len(declared(item.declaration)) > 1


def type_span(variable: object) -> Span | None:
    """Its key in `Plan.retyped`."""
    item = variable.declared if isinstance(variable, Variable | Type) else None
    if item is None:
        return None
    spelled = item.declarator if _shares_type(item) else item.declaration.get("type")
    return spelled.span if spelled else None


def may_be_negative(value: Value) -> bool:
    """Whether it holds a subtraction, which in unsigned arithmetic only comes right again in the same width."""

    def inputs(part: Value) -> Iterable[Value]:
        if not part.on_device and value.on_device:
            return ()
        return part.args[:1] if part.op in PASSING else part.args if part.op in (Op.ADD, Op.MUL, Op.MERGE) else ()

    parts = (part for part in ancestors([value], inputs) if part.on_device == value.on_device)
    parts = (part for part in parts if not reciprocal_divisor(part))
    return any(part.op in (Op.SUB, Op.NEG) or (part.number or 0) < 0 for part in parts)


def is_wrapped(value: Value) -> bool:
    return value.type == UNSIGNED and may_be_negative(value)


class Widths:
    """The types that values have under a plan."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._known: dict[Value, Type] = {}

    def forget(self) -> None:
        self._known.clear()

    def grew(self, value: Value) -> bool:
        return value.type.is_narrow and not self.of(value).is_narrow

    def of(self, value: Value) -> Type:
        if not value.type.is_narrow:
            return value.type
        if value not in self._known:
            self._known[value] = value.type
            self._known[value] = self._compute(value)
        return self._known[value]

    def _compute(self, value: Value) -> Type:
        if (accessor := _accessor_behind(value)) and accessor.spelled.span in self.plan.retyped:
            return INT64
        if value.data is ACCUMULATE and value.syntax:
            return INT64 if value.syntax["arguments"].children[2].span in self.plan.casts else value.type
        span = value.syntax.span if value.syntax and value.op is not Op.ASSIGN else None
        if span and (cast := self.plan.casts.get(span)):
            return INT64 if cast[0] else SIZE
        if isinstance(variable := value.data, Variable):
            if (span := type_span(variable)) in self.plan.retyped:
                return INT64 if self.plan.retyped[span] else SIZE
            deduced = variable.deduced and variable.assignments
            return self.of(variable.assignments[0].args[0]) if deduced else value.type
        if value.op in (Op.READ, Op.LOAD) and (span := type_span(value.type)) in self.plan.retyped:
            return INT64 if self.plan.retyped[span] else SIZE
        if value.op is Op.CAST:
            spelled = cast_type(value)
            signed = self.plan.retyped.get(spelled.span) if spelled and spelled.span else None
            return value.type if signed is None else INT64 if signed else SIZE
        if value.op in (Op.SHL, Op.SHR, Op.GUARD, Op.CARRY) or (value.op is Op.READ and value.data in (None, "+")):
            return self.of(value.args[0])
        wide = [t for t in map(self.of, value.args) if t.bits == 64] if value.op in _FOLLOWS_OPERANDS else []
        return common(wide[0], wide[-1]) if wide and not explicit_type(value) else value.type


def _accessor_behind(value: Value) -> Accessor | None:
    """The accessor in whose own code a conversion or a product is made."""
    cast = value.args[0] if value.op is Op.MUL and value.args[0].syntax == value.syntax else value
    return cast.data if isinstance(cast.data, Accessor) else None


def cast_type(value: Value) -> Syntax | None:
    syntax = value.syntax
    if syntax is None or value.data or syntax.kind in ("argument_list", "initializer_list", "parameter_list"):
        return None
    return syntax.get("type") or explicit_type(value) or syntax.get("function")


def explicit_type(value: Value) -> Syntax | None:
    """The `int` of `static_cast<int>(x)` or `std::min<int>(a, b)`."""
    function = value.syntax.get("function") if value.syntax and value.op not in ARITHMETIC else None
    given = function and function.template_arguments
    return given.children[0] if given and given.children else None


class Widener:
    def __init__(self, analysis: Analysis, plan: Plan) -> None:
        self.analysis, self.plan, self.widths = analysis, plan, Widths(plan)

    def widen(self, overflow: Overflow) -> None:
        for value in overflow.values:
            if value.op is Op.ASSIGN and not value.data.deduced:
                self.retype(value.data)
            elif accessor := _accessor_behind(value):
                self._widen_accessor(accessor, overflow.view.trace.function)
            elif value.data is ACCUMULATE and value.syntax:
                self._widen_accumulation(value.syntax)
            elif value.op is Op.CAST and value.data:
                raise NoFix(f"the value passes through {value.data}, which is 32 bits wide")
            elif value.op in (Op.CAST, Op.MIN, Op.MAX) and (
                spelled := cast_type(value) if value.op is Op.CAST else explicit_type(value)
            ):
                self.plan.needs_unsigned |= not value.type.signed and may_be_negative(value)
                self._retype_at(spelled, value.type.signed)
            elif value.op is Op.READ and isinstance(value.data, str) and value.type.declared:
                self.retype(field_variable(value.type))
            elif value.op is Op.READ and isinstance(value.data, str) and value.data not in ("+", "x", "y", "z"):
                raise NoFix(f"the value passes through the 32-bit field {value.data}, whose struct is not known")
        self.plan.exact |= {value.syntax for value in overflow.values}
        trace, wrapping = overflow.view.trace, set(overflow.values)
        sensitive = {part for v in trace.values if _is_sign_sensitive(v) for part in ancestors(v.args, _operands)}
        for value in _inputs_first(overflow.values):
            if value.op in ARITHMETIC and not self.widths.grew(value):
                unsigned = value.type == UNSIGNED and value in sensitive and may_be_negative(value)
                self.plan.needs_unsigned |= unsigned
                self.cast_within(value, not unsigned)
            elif value.op is Op.ASSIGN and value in wrapping and not self.widths.grew(value):
                self.retype(value.data)

    def _widen_accessor(self, accessor: Accessor, function: Function) -> None:
        kernel = self.analysis.kernel(function)
        if kernel is None or accessor.spelled.span in self.plan.retyped:
            return
        spellings, traces = accessors_of(self.analysis, kernel)
        for spelled in sorted(spellings, key=lambda syntax: syntax.place):
            if not spelled.text.endswith("ccessor32") and not builtin(spelled.last_name.text):
                raise NoFix(f"an accessor's index type is {spelled.text}, which is chosen elsewhere")
            self._retype_at(spelled, True)
        self.plan.traces |= dict.fromkeys(traces)

    def _widen_accumulation(self, call: Syntax) -> None:
        first = call["arguments"].children[2]
        self.plan.casts[span_of(first)] = (True, spelling.is_tight(first))
        for spelled in step_types(call):
            if (builtin(spelled.text) or INT64).is_narrow:
                self._retype_at(spelled, True)
        self.widths.forget()

    def widen_variables(self, traces: Sequence[Trace], names: Collection[str]) -> None:
        """They become signed, unless a test or a quotient relies on an unsigned difference wrapping."""
        values = [value for trace in traces for value in trace.values]
        for variable in dict.fromkeys(v.data for v in values if v.op is Op.ASSIGN and v.data.name in names):
            self.retype(variable)
        ordering = (v for v in values if v.op in _SIGN_SENSITIVE and v.data not in ("==", "!="))
        if not any(is_wrapped(part) and self.widths.grew(part) for value in ordering for part in value.args):
            self.plan.retyped = dict.fromkeys(self.plan.retyped, True)
            self.widths.forget()

    def _retype_at(self, spelled: Syntax, signed: bool) -> None:
        self.plan.retyped[span_of(spelled)] = signed
        self.widths.forget()

    def retype(self, variable: Variable) -> None:
        item = variable.declared
        if item is None:
            raise NoFix(f"the type of {variable.name or 'a result'} is not spelled out anywhere")
        if type_span(variable) in self.plan.retyped:
            return
        if variable.shared:
            raise NoFix(f"the value passes through shared memory, in {variable.name}")
        siblings = [] if item.is_field or variable.function else declared(item.declaration)
        if any(other.layer("pointer") for other in siblings):
            raise NoFix(f"{variable.name} is declared together with a pointer")
        signed = (variable.type.target or variable.type).signed
        self.plan.needs_unsigned |= not signed and any(may_be_negative(value) for value in variable.assignments)
        if item.is_field:
            self._retype_field(item, signed)
        else:
            self._retype_at(item.declaration["type"], signed)
        for alias in variable.aliases:
            self.retype(alias)
        if variable.function:
            self._retype_signature(variable.function, item, signed)

    def _retype_field(self, item: Declared, signed: bool) -> None:
        analysis, spelled = self.analysis, item.declaration["type"]
        if item.layer("array"):
            raise NoFix(f"the field {item.name} is an array, which may be read through a pointer")
        layout = layout_at(analysis.sources, span_of(spelled))
        if layout is None:
            raise NoFix(f"a macro declares the field {item.name}")
        if any(parameter.name == spelled.text for parameter in layout.struct.template_parameters):
            raise NoFix(f"the type of the field {item.name} is a template's parameter")
        layout.require_free(analysis.sources)
        for trace in self._traces_using(layout.names | {item.name}, layout.paths):
            layout.require_typed_uses(trace)
            reads = (value for value in trace.values if value.op in (Op.READ, Op.MEMBER) and value.data == item.name)
            if any(_is_untraced(read.type.pointee) for read in reads if item.name not in "xyzw"):
                raise NoFix(f"{trace.function.name} reads a field {item.name} of a struct that is not known")
            self.plan.traces[trace] = None
        if _shares_type(item):
            self.plan.splits[item.declaration] = None
        self._retype_at(item.declarator if item.declarator and _shares_type(item) else spelled, signed)

    def _traces_using(self, words: set[str], paths: Sequence[Path]) -> list[Trace]:
        """Readings that between them cover every function with one of these words."""
        analysis, pattern = self.analysis, re.compile(rf"\b(?:{'|'.join(words)})\b")
        functions = (function for path in paths for function in analysis.sources.declarations(path).functions)
        using = [function for function in functions if function.body and pattern.search(function.syntax.text)]
        views = (view.trace for kernel in analysis.kernels_in(paths) for view in kernel.views)
        traces = [trace for trace in views if not trace.functions.keys().isdisjoint(using)]
        covered = {function for trace in traces for function in trace.functions}
        for function in using:
            if function.on_device and function in covered:
                continue
            kernel = analysis.kernel(function) if function.on_device else None
            trace = kernel.views[0].trace if kernel else None if function.on_device else analysis.host(function)
            if trace is None:
                raise NoFix(f"{function.name} uses a struct that would change, and cannot be read")
            traces.append(trace)
        return traces

    def _retype_signature(self, function: Function, item: Declared, signed: bool) -> None:
        index = function.parameters.index(item) if item in function.parameters else None
        for other in namesakes(self.analysis, function):
            if len(other.parameters) == len(function.parameters):
                spelled = (other.declared if index is None else other.parameters[index]).declaration["type"]
                if spelled.compact == item.declaration["type"].compact:
                    self._retype_at(spelled, signed)
                elif other.body is None:
                    raise NoFix(f"a prototype of {function.name} spells its types in another way")
        if not function.is_kernel:
            require_only_calls(self.analysis, function)
            if not function.on_device and (trace := self.analysis.host(function)):
                self.plan.traces[trace] = None
            if item.may_change_argument:
                callers = self._traces_using({function.name}, self.analysis.sources.reach(function))
                self.plan.traces |= dict.fromkeys(callers)
            return
        for launch in require_known_launches(self.analysis, function):
            self.plan.traces[launch.trace] = None
            if launch.passing is Passing.ARRAY and index is not None and launch.may_start(function):
                held = launch.arguments[index] if launch.arguments else None
                if held is None or (held.type.bits != 64 and not isinstance(held.data, Variable)):
                    raise NoFix("an argument that has to grow is passed by its address, and is not a variable")
                if held.type.bits != 64:
                    self.retype(held.data)

    def cast_within(self, value: Value, signed: bool) -> None:
        """Make `value` 64 bits wide by a cast as far in as is needed."""
        if self.widths.grew(value):
            return None
        if is_wrapped(value) and value.op not in ARITHMETIC:
            return self._unwrap(value)
        if value.op not in ARITHMETIC:
            return self.cast(value, signed)
        left, right = value.args[0], value.args[-1]
        compound = value.syntax is not None and value.syntax.kind != "binary_expression" and value.op is not Op.NEG
        if compound and isinstance(left.data, Variable):
            return self.retype(left.data)

        def cost(part: Value) -> int:
            if is_wrapped(part):
                return 0
            if part.op is Op.NUMBER or part.data is CONSTANT or part.syntax is None or part.syntax.span is None:
                return 4
            return 1 if part.op not in ARITHMETIC or (part is left and part.op is value.op is Op.MUL) else 3

        chosen = left if value.op in (Op.SHL, Op.SHR) else right if compound else min((left, right), key=cost)
        if chosen.op in (Op.DIV, Op.MOD, Op.SHR):
            return self.cast(chosen, signed)
        return self.cast_within(chosen, signed)

    def _unwrap(self, value: Value) -> None:
        """A cast would keep a negative number that is held unsigned as four billion, so its source is widened."""
        if isinstance(value.data, Variable):
            self.retype(value.data)
        elif value.op is Op.CAST and (spelled := cast_type(value)):
            self._retype_at(spelled, False)
        elif value.op is not Op.MERGE and (value.op is not Op.READ or value.data is not None):
            raise NoFix("an unsigned operand may stand for a negative number")
        self.plan.needs_unsigned = True
        for part in filter(is_wrapped, value.args if value.op is Op.MERGE or not value.data else ()):
            self.cast_within(part, True)

    def cast(self, value: Value, signed: bool) -> None:
        self.plan.casts[span_of(value.syntax)] = (signed, spelling.is_tight(value.syntax))
        self.widths.forget()

    def widen_at_definitions(self, trace: Trace) -> None:
        """A name that would be cast again and again is widened once, where it only feeds sums and products."""
        reads: dict[Span, list[Value]] = {}
        for value in trace.values:
            if value.op is Op.READ and (span := type_span(value.data)) and value.syntax and value.type.is_narrow:
                reads.setdefault(span, []).append(value)
        for found in reads.values():
            variable: Variable = found[0].data
            cast = {span for read in found if read.syntax and (span := read.syntax.span) in self.plan.casts}
            assert variable.declared is not None
            alone = len(declared(variable.declared.declaration)) == 1 and not variable.aliases
            plain = alone and variable.function is None and len(variable.assignments) == 1 and not variable.shared
            plain = plain and variable.type.signed and not is_wrapped(variable.assignments[0].args[0])
            if len(cast) > 1 and plain and all(map(_feeds_only_offsets, found)):
                self.plan.casts = {span: how for span, how in self.plan.casts.items() if span not in cast}
                self.retype(variable)


def _feeds_only_offsets(read: Value) -> bool:
    assert read.syntax is not None
    for holder in read.syntax.ancestors():
        if holder.kind == "binary_expression" and holder["operator"].text in "<=>=":
            return True
        if holder.kind != "parenthesized_expression" and not (
            holder.kind == "binary_expression" and holder["operator"].text in "+*"
        ):
            return holder.kind in ("subscript_argument_list", "init_declarator", "assignment_expression")
    return False


def _is_untraced(field_type: Type) -> bool:
    return field_type.declared is None and (field_type.kind is Kind.UNKNOWN or field_type.is_narrow)


def _operands(value: Value) -> Iterable[Value]:
    return value.args if value.op in ARITHMETIC else ()


def _is_sign_sensitive(value: Value) -> bool:
    return value.op in _SIGN_SENSITIVE or (value.op is Op.ASSIGN and value.data.deduced)


def _inputs_first(values: list[Value]) -> list[Value]:
    wanted, done = set(values), dict[Value, None]()

    def visit(value: Value) -> None:
        if value in wanted:
            wanted.remove(value)
            for part in value.args:
                visit(part)
            done[value] = None

    for value in values:
        visit(value)
    return list(done)
