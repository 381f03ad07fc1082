"""Choosing the width of a kernel's offsets at each launch.

Signed overflow is undefined, so every value whose width is chosen has to fit, and not only the last of a sum.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property

from codemods.core import form
from codemods.core.form import Constant, Input, Node, Unknown
from codemods.core.gate import Exit, NoGate, gate_for
from codemods.core.integers import BOOL, INT32, INT64, UINT32, Integer, Operator
from codemods.core.obligations import can_wrap
from codemods.core.sizes import Size
from codemods.core.terms import Terms, divides, spelled_powers
from codemods.cuda import spelling
from codemods.cuda.analysis import Analysis, Kernel
from codemods.cuda.launches import Launch
from codemods.cuda.lowering import Lowering, type_of
from codemods.cuda.macros import Span
from codemods.cuda.magnitudes import by_magnitude
from codemods.cuda.overflows import Overflow
from codemods.cuda.spelling import span_of
from codemods.cuda.types import Accessor, Kind
from codemods.cuda.values import ARITHMETIC, Op, Value, Variable
from codemods.cuda.variants import with_variants
from codemods.cuda.widening import Plan, Widths, type_span
from codemods.patches import Edit, NoFix

_MAX_CONDITION = 600
_FEW_BOUNDS = 3
_LIFTED = (form.GridAxis(1), form.GridAxis(2))
"""A grid loop may take these past any limit."""
_MEASURES = ("size", "stride", "numel")


def gated_edits(analysis: Analysis, kernel: Kernel, overflows: Sequence[Overflow], plan: Plan) -> list[Edit]:
    function = kernel.function
    if plan.needs_unsigned or not function.is_kernel or not kernel.launches:
        raise NoFix("its width cannot be chosen at launch")
    values = (value for overflow in overflows for value in (*overflow.values, *overflow.view.trace.values))
    if plan.splits or any(_is_retyped_member(value, plan) for value in values):
        raise NoFix("the type of a field or an accessor cannot be chosen at launch")
    traces = [view.trace for view in kernel.views] + [launch.trace for launch in kernel.launches]
    if any(trace.skips_cases for trace in traces):
        raise NoFix("not every mix of its dispatch macros' cases was read")
    whole = span_of(function.syntax)
    name = spelling.unused_name("offset_t", function.syntax.text)

    def in_kernel(span: Span) -> str | None:
        return name if whole.holds(span) else None

    try:
        conditions = {launch: _condition(analysis, kernel, launch, plan) for launch in kernel.launches}
    except NoGate as reason:
        raise NoFix(f"no bound is known at the launch: {reason}") from None
    arguments = ("int", spelling.wide_name(analysis.sources, function.syntax.file, True))
    return with_variants(analysis, function, f"typename {name}", arguments, conditions, plan.edits(analysis, in_kernel))


def _condition(analysis: Analysis, kernel: Kernel, launch: Launch, plan: Plan) -> str:
    try:
        return _GatedLaunch(analysis, kernel, launch, plan).condition()
    except NoGate:
        return _LooseLaunch(analysis, kernel, launch, plan).condition()


def _is_retyped_member(value: Value, plan: Plan) -> bool:
    if isinstance(value.data, Accessor):
        return value.data.spelled.span in plan.retyped
    holder = value.data if isinstance(value.data, Variable) else value.type
    return holder.declared is not None and holder.declared.is_field and type_span(holder) in plan.retyped


class _GatedLaunch(Lowering):
    """A kernel whose graph is cut at one launch, so that its sizes are the text of the arguments."""

    def __init__(self, analysis: Analysis, kernel: Kernel, launch: Launch, plan: Plan) -> None:
        super().__init__(analysis.view(kernel.function, launch))
        self.sources, self.launch, self.widths = analysis.sources, launch, Widths(plan)
        self._spelled: dict[str, Size] = {}
        self._natural: set[Size] = set()
        self._integers: set[Size] = set()
        self._ints: set[Size] = set()
        self._scales: dict[str, None] = {}
        """The floats that an index is divided by."""

    def condition(self) -> str:
        gate = gate_for([*self.grid, *self._block], self._natural, list(self._exits()))
        # One test serves for all that are known to be signed integers.
        joint = [size.spelling for size in gate.signed if size in self._integers]
        signed = [f"({' | '.join(joint)})"] if len(joint) > 1 else joint
        signed += [size.spelling for size in gate.signed if size not in self._integers]
        bounds = dict.fromkeys(f"{text} < INT_MAX" for text in self._shortened(gate.bounds))
        text = " && ".join([*bounds, *(f"{size} >= 0" for size in signed), *(f"{s} >= 1" for s in self._scales)])
        if len(text) > _MAX_CONDITION:
            raise NoFix("the condition would be too long to review")
        return text

    def _shortened(self, bounds: list[Terms]) -> list[str]:
        """An `int` fits as it is, and `a | b` is at least each of two integers that are not negative."""
        lone = [size for size in self._spelled.values() if size in self._integers and _alone(size) in bounds]
        wide = [size for size in lone if size not in self._ints]
        joint = wide if len(wide) > 1 and len(bounds) > _FEW_BOUNDS else []
        settled = [_alone(size) for size in lone if size in joint or size in self._ints]
        texts = [_text(_collapsed(terms)) for terms in bounds if terms not in settled]
        texts += [f"({' | '.join(size.spelling for size in joint)})"] if joint else []
        return texts or [_text(terms) for terms in bounds]

    def _exits(self) -> Iterator[Exit]:
        for value in self.view.trace.values:
            if not (value.on_device and self.widths.grew(value)):
                continue
            node, branches = self.node(value), self.conditions(value.conditions)
            if isinstance(index := form.plain(node), form.Index) and index.axis not in _LIFTED:
                continue  # The hardware keeps it within an `int`.
            is_copy = isinstance(node, form.Carried) or (isinstance(node, form.Convert) and node.operand.type == INT32)
            is_cut = node.source is value and can_wrap(node) and not is_copy
            # The narrow type is `int`, whatever the value was.
            becomes_signed = node.type == UINT32
            if is_cut or becomes_signed:
                yield Exit(node, branches)
            if value.op is Op.CDIV and isinstance(node, form.Arithmetic):
                yield Exit(node.left, branches)

    @cached_property
    def grid(self) -> Sequence[Node]:
        return self._extents("grid", self.launch.grid)

    @cached_property
    def _block(self) -> Sequence[Node]:
        return self._extents("block", self.launch.block)

    def _extents(self, which: str, whole: Value) -> list[Node]:
        extents = [self.node(extent) for extent in self.launch.extents(which)]
        text = self._repeated(whole) if whole.op is Op.READ and whole.type.kind is not Kind.INTEGER else None
        for axis, extent in enumerate(extents):
            if isinstance(extent, Unknown) and text:
                extents[axis] = field = self._size(f"{text}.{'xyz'[axis]}", UINT32)
                self._integers.add(field.size)
        return extents

    def _builtin(self, name: str, axis: int) -> Node:
        """The block's own size is a closer bound than the hardware's, and cancels."""
        if name == "threadIdx":
            return form.Index(UINT32, form.ThreadAxis(axis), form.ZERO, self._block[axis], form.ONE)
        return super()._builtin(name, axis)

    def _lowered(self, value: Value) -> Node:
        if value.type.is_pointer:
            return form.Pointer()
        if value.holder and value.holder.is_disturbed:
            return Unknown(type_of(value), "it may be set by a route that is not followed")
        is_field = value.op is Op.READ and not isinstance(value.data, Variable) and not value.args[0].on_device
        if value.on_device and value.op is not Op.SYMBOL and not (is_field and value.number is None):
            return super()._lowered(value)
        if value.number is not None:
            return Constant(value.number, INT32 if INT32.fit(value.number) == value.number else INT64)
        text = None if value.on_device else self._repeated(value)
        if text is None or value.type.kind not in (Kind.INTEGER, Kind.UNKNOWN):
            return Unknown(INT64, "the launch cannot spell it", form.FIXED)
        if not self._is_edited(value):
            return self._argument(value, text)
        if value.op in ARITHMETIC or value.op is Op.CAST:
            return super()._lowered(value)
        return Unknown(INT64, "the patch changes an argument", form.FIXED)

    def _argument(self, value: Value, text: str) -> Node:
        is_integer = value.type.kind is Kind.INTEGER
        type_ = Integer(value.type.bits, not value.type.signed) if is_integer else INT64
        node = self._size(text, INT64 if self.widths.grew(value) else type_)
        query = value.symbol.query if value.symbol and value.op in (Op.SYMBOL, Op.CALL) else None
        if type_.unsigned or (query and query[0] in _MEASURES):
            self._natural.add(node.size)
        if is_integer:
            self._integers.add(node.size)
        if node.type == INT32:
            self._ints.add(node.size)
        return node

    def _size(self, text: str, type_: Integer) -> Input:
        size = self._spelled.setdefault(text, Size(text, [], least=0))
        if type_.unsigned:
            self._natural.add(size)
        return Input(size, type_)

    def _repeated(self, value: Value) -> str | None:
        """Its text, if that stands in the launch and may be evaluated twice."""
        call, syntax = self.launch.call.syntax, value.syntax
        if syntax is None or not call.holds(syntax) or not spelling.is_pure(syntax):
            return None
        return spelling.operand(self.sources, syntax) if syntax.span and span_of(call).holds(syntax.span) else None

    def _is_edited(self, value: Value) -> bool:
        """The condition repeats the original text, which would still wrap."""
        own = span_of(value.syntax)
        return any(own.holds(span) and span != own for span in self.widths.plan.spans)


class _LooseLaunch(_GatedLaunch):
    """For a kernel that multiplies a difference whose sign no branch shows, or an index that a float scales down."""

    def _exits(self) -> Iterator[Exit]:
        exits = list(super()._exits())
        differences = (node for value, node in self.nodes.items() if value.op is Op.SUB and isinstance(node, Input))
        return iter(by_magnitude([*exits, *map(Exit, differences)]))

    def _arithmetic(self, value: Value, type_: Integer | None) -> Node:
        """The difference of two arguments is a size of its own, so the launch tests its sign."""
        operands = [form.plain(self.node(part)) for part in value.args]
        texts = [operand.size.spelling for operand in operands if isinstance(operand, Input)]
        if value.op is Op.SUB and value.on_device and type_ in (INT32, UINT32) and len(texts) == 2:
            return self._size(f"(1.0 * {texts[0]} - {texts[1]})", INT64)
        return super()._arithmetic(value, type_)

    def _converted(self, value: Value, operand: Node) -> Node:
        """`int(i / scale)` lies between 0 and `2 * i`, however it is rounded, if the scale is at least 1."""
        quotient = value.args[0]
        if type_of(value) == INT32 and quotient.op is Op.DIV and type_of(quotient.args[0]) == INT32:
            index, scale = quotient.args
            if text := self._float_argument(scale):
                self._scales[text] = None
                doubled = form.Arithmetic(INT32, Operator.MULTIPLY, self.node(index), Constant(2))
                return form.Select(INT32, Unknown(BOOL, "it is rounded"), form.ZERO, doubled)
        return super()._converted(value, operand)

    def _float_argument(self, value: Value) -> str | None:
        while value.on_device:
            is_copy = value.op in (Op.READ, Op.ASSIGN) and isinstance(value.data, Variable)
            if not is_copy or value.type.kind is not Kind.FLOAT or value.type.bits < 32:
                return None
            value = value.args[0]
        text = self._repeated(value)
        return text if text and not self._is_edited(value) else None


def _alone(size: Size) -> Terms:
    return {frozenset({(size, 1)}): 1}


def _collapsed(terms: Terms) -> Terms:
    """`n * grid.x + n` is at most `2 * n * grid.x`, since a grid is never empty."""
    terms = dict(terms)
    for small in sorted(terms, key=len):
        if large := next((other for other in terms if other != small and divides(small, other)), None):
            terms[large] += terms.pop(small)
    return terms


def _text(terms: Terms) -> str:
    """In double arithmetic, which cannot wrap. Dividing by 0 there makes the comparison false."""
    texts = []
    for product, factor in terms.items():
        above, below = spelled_powers(product)
        leading = repr(float(math.ceil(factor) if factor > 1 else factor))
        texts.append(" / ".join([" * ".join([leading, *above]), *below]))
    return " + ".join(texts)
