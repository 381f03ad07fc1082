"""A kernel and the host code that launches it, in the core's form."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, reduce

from codemods.core import form
from codemods.core.form import ONE, ZERO, Constant, Input, Node, Unknown, arithmetic
from codemods.core.integers import BOOL, EXACT, INT64, UINT32, Integer, Operator
from codemods.core.loops import changes
from codemods.core.sizes import Measure, Origin, Size, Tensor
from codemods.cuda.analysis import View
from codemods.cuda.expressions import CONSTANT
from codemods.cuda.idioms import is_hash, reciprocal_divisor
from codemods.cuda.types import Kind, Type
from codemods.cuda.values import Call, Condition, Effect, Loop, Op, Symbol, Value, Variable, ancestors, is_global

_MAX_THREADS = 1024
_OPERATORS = {
    Op.ADD: Operator.ADD,
    Op.SUB: Operator.SUBTRACT,
    Op.MUL: Operator.MULTIPLY,
    Op.DIV: Operator.DIVIDE,
    Op.MOD: Operator.REMAINDER,
    Op.SHL: Operator.SHIFT_LEFT,
    Op.SHR: Operator.SHIFT_RIGHT,
    Op.AND: Operator.AND,
    Op.MIN: Operator.MINIMUM,
    Op.MAX: Operator.MAXIMUM,
}
_SPELLED = {"|": Operator.OR, "^": Operator.XOR, "&&": Operator.BOTH, "||": Operator.EITHER, "==": Operator.EQUAL}
_SPELLED |= {"<": Operator.LESS, "<=": Operator.AT_MOST}
_QUERIES = (
    (Measure.ELEMENT_BYTES, re.compile(r"sizeof|element_size|itemsize")),
    (Measure.ELEMENTS, re.compile(r"numel|nbytes")),
    (Measure.PRODUCT, re.compile(r"product")),
    (Measure.STRIDE, re.compile(r"(?i).*strides?_?")),
    (Measure.DIMENSION, re.compile(r"(?i).*(?:sizes?|shape|dims|extents?)_?")),
)
_LANES = ("x", "y", "z", "w")
_FUNCTION_PREFIX = re.compile(r"^[^:]*:(?!:)")
_ACCESSES = (Effect.LOAD, Effect.STORE, Effect.ATOMIC)


class Lowering:
    def __init__(self, view: View) -> None:
        self.view = view
        self.indices: list[form.Index] = []
        self.nodes: dict[Value, Node] = {}
        """Operands come before their users, except around a loop."""
        self._inputs: dict[str, Node] = {}
        self._nulls: dict[Value, Node] = {}
        self._sizes: dict[str, Size] = {}
        self._tensors: dict[Symbol, Tensor] = {}
        self._loops: dict[Loop, form.Loop] = {}
        self._callers: dict[Call, Sequence[Condition]] = {}

    @cached_property
    def grid(self) -> Sequence[Node]:
        if self.view.launch:
            return [self.node(extent) for extent in self.view.launch.extents("grid")]
        return [Input(Size(f"gridDim.{'xyz'[axis]}", [], Origin(Measure.PROGRAMS, axis=axis))) for axis in range(3)]

    @cached_property
    def _block(self) -> Sequence[Node]:
        if self.view.launch:
            return [self.node(extent) for extent in self.view.launch.extents("block")]
        choices = ((32, 256), (1, 16), (1, 4))
        return [
            Input(Size(f"blockDim.{axis}", [], Origin(choices=own))) for axis, own in zip("xyz", choices, strict=True)
        ]

    def program(self) -> form.Program:
        accesses, launch = list(self._accesses()), self.view.launch
        names = frozenset(variable.name for variable in self.view.trace.parameters)
        guards = self.conditions(launch.call.conditions if launch else ())
        grid, read = self.grid, set[Call]()
        while unread := [call for call in self._callers if call not in read]:
            read.update(unread)
            guards += self.conditions(c for call in unread for c in self._callers[call] if _tests_a_number(c))
        for carried in (carried for loop in self._loops.values() for carried in loop.carried):
            if (found := changes(carried)) and not found.steps:
                carried.source = None  # It only holds what is assigned to it, and each assignment is judged itself.
        return form.Program(accesses, grid, guards, self.indices, self._around, names=names)

    def _accesses(self) -> Iterator[form.Access]:
        """An address that no load or store uses goes to code that is not read."""
        trace = self.view.trace
        events = [event for event in trace.events if event.effect in _ACCESSES and event.value]
        used = set(ancestors((event.value for event in events if event.value), _bases))
        loose = [value for value in trace.values if value.op is Op.OFFSET and value not in used]
        inner = set(ancestors((value.args[0] for value in loose), _bases))
        places = [(event.value, event.conditions, False) for event in events if event.value]
        places += [(value, value.conditions, True) for value in loose if value not in inner]
        for address, conditions, escapes in dict.fromkeys(places):
            if is_global(address):
                node, own = self.node(address), self.conditions(conditions)
                yield form.Access(node, own, _tensor_names(address), _bytes(address.type), True, escapes, address)

    def conditions(self, conditions: Iterable[Condition]) -> list[form.Condition]:
        return [form.Condition(self._truth(condition.value), condition.holds) for condition in conditions]

    def _around(self, source: object) -> list[form.Condition]:
        assert isinstance(source, Value)
        return self.conditions(source.conditions if source.on_device else ())

    def node(self, value: Value) -> Node:
        node = self.nodes.get(value)
        if node is None:
            node = self.nodes[value] = self._lowered(value)
        return node

    def _lowered(self, value: Value) -> Node:
        args, type_ = value.args, type_of(value)
        match value.op:
            case Op.READ | Op.GUARD | Op.MEMBER:
                operand = self.node(args[0])
                is_field = value.op is Op.READ and isinstance(value.data, str) and value.data not in ("x", "y", "z")
                return self._converted(value, operand) if is_field and _narrows(operand.type, type_) else operand
            case Op.ASSIGN:
                return _named(self._converted(value, self.node(args[0])), value.data)
            case Op.CAST:
                return self._converted(value, self.node(args[0]))
            case Op.NUMBER:
                return Constant(math.ceil(value.data), type_ or EXACT) if math.isfinite(value.data) else Constant(0)
            case Op.SYMBOL | Op.CALL:
                return self._outside(value)
            case Op.BUILTIN:
                return self._builtin(*value.data)
            case Op.LOAD if not value.type.is_pointer:
                load = form.Load(type_, (), None, is_guessed=False)
                load.source, load.names = value, tuple(value.data.names[1::-1] + value.data.names[2:])
                return load
            case Op.LOAD | Op.ADDRESS:
                return form.Pointer()
            case Op.OFFSET:
                steps = arithmetic(Operator.MULTIPLY, self.node(args[1]), Constant(_bytes(value.type) or 2), INT64)
                return arithmetic(
                    Operator.SUBTRACT if value.data == "-" else Operator.ADD, self.node(args[0]), steps, INT64
                )
            case Op.MERGE:
                return self._merged(value)
            case Op.CARRY:
                return self._carried(value)
            case Op.COMPARE | Op.LOGIC:
                return self._test(value)
            case Op.POWER_OF_TWO:
                return form.PowerOfTwo(type_, self.node(args[0]))
            case Op.STRUCT | Op.LIST | Op.FUNCTION | Op.TYPE:
                return Unknown(type_, "it has not been set", form.VARYING if value.on_device else form.FIXED)
        return self._arithmetic(value, type_)

    def _converted(self, value: Value, operand: Node) -> Node:
        type_ = type_of(value) if value.type.kind is not Kind.UNKNOWN else operand.type
        if value.type.is_pointer or type_ in (EXACT, None):
            return operand if type_ else Unknown(None, "it is no integer", operand.variation)
        assert type_ is not None
        if operand.type is None:
            return Unknown(type_, "it is converted from a float", operand.variation)
        if type_ == BOOL:
            return operand if operand.type == BOOL else form.negation(form.negation(self._truth(value.args[0])))
        if isinstance(operand, Constant) and type_.fit(operand.value) == operand.value:
            return Constant(operand.value, type_)
        if type_.bits < 32 and _narrows(operand.type, type_):
            return form.Wrapped(type_, operand)
        node = form.Convert(type_, operand)
        node.source = None if value.data is CONSTANT else value
        return node

    def _arithmetic(self, value: Value, type_: Integer | None) -> Node:
        operands = [self.node(arg) for arg in value.args]
        if value.op is Op.NEG or value.data == "~":
            operator, operands = Operator.SUBTRACT, [ZERO if value.op is Op.NEG else Constant(-1), operands[0]]
        elif value.op is Op.CDIV or (value.op is Op.DIV and type_ == EXACT):
            return form.ceiling_quotient(operands[0], operands[1], type_)
        elif divisor := reciprocal_divisor(value):
            operator, operands = Operator.REMAINDER, [operands[0], self.node(divisor)]
        else:
            operator = _OPERATORS.get(value.op) or _SPELLED[value.data]
        if all(isinstance(operand, Constant) for operand in operands):
            folded = arithmetic(operator, operands[0], operands[1])
            if isinstance(folded, Constant) and (
                type_ is None or type_.fit(folded.value) == folded.value or not value.on_device
            ):
                return Constant(folded.value, type_ or EXACT)
        node = arithmetic(operator, operands[0], operands[1], type_)
        if type_ and is_hash(value):
            return form.Wrapped(type_, node)
        node.source = value
        return node

    def _truth(self, value: Value) -> Node:
        """An address is a distance from its tensor's start, which says nothing of whether the pointer is null."""
        node = self.node(value)
        if not (value.type.is_pointer or value.origin.type.is_pointer):
            return node
        return self._nulls.setdefault(value.origin, Unknown(BOOL, "it tests a pointer", node.variation))

    def _test(self, value: Value) -> Node:
        operands = [self._truth(arg) for arg in value.args]
        if value.data == "!":
            return form.negation(operands[0])
        if (value.op is Op.COMPARE and any(arg.type.is_pointer for arg in value.args)) or value.data == "<=>":
            return Unknown(BOOL, "it tests a pointer", max(operand.variation for operand in operands))
        left, right = reversed(operands) if value.data[0] == ">" else operands
        test = arithmetic(_SPELLED[value.data.replace(">", "<").replace("!", "=")], left, right)
        return form.negation(test) if value.data == "!=" else test

    def _builtin(self, name: str, axis: int) -> Node:
        extent = (self._block if name in ("threadIdx", "blockDim") else self.grid)[axis]
        if name.endswith("Dim"):
            return form.Convert(UINT32, extent)
        if name == "blockIdx":
            self.indices.append(form.Index(UINT32, form.GridAxis(axis), ZERO, extent, ONE))
            return self.indices[-1]
        return form.Index(
            UINT32, form.ThreadAxis(axis), ZERO, arithmetic(Operator.MINIMUM, extent, Constant(_MAX_THREADS)), ONE
        )

    def _merged(self, value: Value) -> Node:
        arms = [self.node(arm) for arm in value.args if arm.origin.op is not Op.LIST] or [self.node(value.args[0])]
        if value.data and len(arms) == len(value.args) == 2:
            return form.selection(type_of(value), self._truth(value.data), *arms)
        return _any_of(type_of(value), arms)

    def _carried(self, value: Value) -> Node:
        if not value.on_device and any(
            part.op is Op.MUL and value in _operands(part) for part in ancestors(value.args[1:], _operands)
        ):
            return Input(Size("a product", [], Origin(Measure.PRODUCT)), type_of(value))
        is_new, is_set = value.data not in self._loops, value.args[0].origin.op is not Op.LIST
        loop = self._loops.setdefault(value.data, form.Loop())
        node = self.nodes[value] = form.Carried(type_of(value), self.node(value.args[0]) if is_set else ZERO, loop)
        node.source = value
        if is_new and value.data.condition:
            loop.condition = self._truth(value.data.condition)
        node.close(self.node(value.args[-1]))
        return node

    # What comes from outside

    def _outside(self, value: Value) -> Node:
        symbol: Symbol = value.data
        if value.type.is_pointer:
            return form.Pointer()
        if value.op is Op.CALL and value.type.kind is Kind.FLOAT and len(value.args) == 1:
            return self.node(value.args[0])
        if value.is_unread_on_device:
            node = Unknown(type_of(value), f"it comes from {symbol.names[0] or 'code'}, which is not read")
            node.names = tuple(symbol.names[::-1])
            return node
        if symbol.key not in self._inputs:
            self._inputs[symbol.key] = self._input(value)
            self._inputs[symbol.key] = self._passed(value) or self._inputs[symbol.key]
        return self._inputs[symbol.key]

    def _input(self, value: Value) -> Node:
        if value.type.kind is Kind.FLOAT:
            return Unknown(type_of(value), "it is a float", form.FIXED)
        node = Input(self.size_of(value), type_of(value))
        node.names = tuple(node.size.names)
        return node

    def size_of(self, value: Value) -> Size:
        """Of a symbol or a call of the host's."""
        symbol: Symbol = value.data
        if symbol.key in self._sizes:
            return self._sizes[symbol.key]
        origin = Origin(is_constant=symbol.constant, bits=value.type.bits or None, place=self._places.get(value, 0))
        origin.is_result = value.op is Op.CALL or (symbol.owner is not None and symbol.names[0] in _LANES)
        if symbol.owner:
            origin.tensor = self._tensors.setdefault(symbol.owner, Tensor(symbol.owner.names))
        if symbol.query:
            origin.measure, origin.axis = _measured(*symbol.query, value.type)
        names = symbol.names[1:] if symbol.query else symbol.names
        return self._sizes.setdefault(symbol.key, Size(_FUNCTION_PREFIX.sub("", symbol.key), names, origin))

    def _passed(self, value: Value) -> Node | None:
        """A parameter is what its function's callers pass, and is reached only past their guards."""
        symbol: Symbol = value.data
        sources, callers = ((), ()) if symbol.constant else (symbol.sources(), symbol.callers())
        for call in callers:
            alike = [set(other.conditions) for other in callers if other.caller is call.caller]
            self._callers.setdefault(call, [c for c in call.conditions if all(c in other for other in alike)])
        arms = list(dict.fromkeys(map(self.node, sources)))
        for inner in (arm for arm in map(form.plain, arms) if isinstance(arm, Input)):
            inner.size.add_names(symbol.names)
        if not arms:
            return None
        node = _any_of(type_of(value), arms) if len(arms) > 1 else arms[0]
        if not isinstance(form.plain(node), Constant):
            form.plain(node).names += tuple(symbol.names)
        return node

    @cached_property
    def _places(self) -> dict[Value, int]:
        arguments = (
            self.view.launch.arguments
            if self.view.launch
            else [p.assignments[0] for p in self.view.trace.parameters if p.assignments]
        )
        return {argument.origin: place for place, argument in enumerate(arguments)}


def _measured(query: str, axis: int | None, type_: Type) -> tuple[Measure, int | None]:
    """Any other array of integers in a struct lists a tensor's axes from the innermost: in bytes, if it is unsigned."""
    if measure := next((measure for measure, pattern in _QUERIES if pattern.fullmatch(query)), None):
        return measure, axis
    if axis is None or type_.bits != 64:
        return Measure.SCALAR, None
    return Measure.DIMENSION if type_.signed else Measure.STRIDE, -1 - axis


def type_of(value: Value) -> Integer | None:
    """A type that is not known counts as wide. The host's floats, as in `ceil(n / 256.0)`, count as integers."""
    type_ = value.type
    if type_.kind is Kind.INTEGER:
        return BOOL if type_.name == "bool" else Integer(type_.bits, not type_.signed)
    if type_.kind is Kind.FLOAT:
        return None if value.on_device else EXACT
    return None if type_.kind is Kind.STRUCT else INT64


def _narrows(source: Integer | None, target: Integer | None) -> bool:
    return source is not None and target is not None and (source == EXACT or source.bits > target.bits > 0)


def _named(node: Node, variable: Variable) -> Node:
    if variable.name and not isinstance(inner := form.plain(node), Constant):
        inner.names += (variable.name,) * (variable.name not in inner.names)
        node.names = inner.names
    return node


def _any_of(type_: Integer | None, arms: Sequence[Node]) -> Node:
    return reduce(lambda a, b: form.Select(type_, Unknown(BOOL, "the path is not known", form.FIXED), a, b), arms)


def _operands(value: Value) -> Sequence[Value]:
    if value.op is Op.MUL:
        return [part.origin for part in value.args]
    return value.args if value.op in (Op.READ, Op.ASSIGN, Op.MERGE, Op.CAST) else ()


def _tests_a_number(condition: Condition) -> bool:
    parts = ancestors([condition.value.origin], lambda v: [part.origin for part in v.args] if v.op is Op.LOGIC else ())
    return any(part.op is Op.COMPARE and any((side.number or 0) > 1 for side in part.args) for part in parts)


def _bases(value: Value) -> Sequence[Value]:
    if value.op in (Op.MERGE, Op.CARRY):
        return value.args
    return value.args[:1] if value.op in (Op.READ, Op.ASSIGN, Op.CAST, Op.GUARD, Op.OFFSET, Op.MEMBER) else ()


def _bytes(pointer: Type) -> int | None:
    target = pointer.target
    bits = target and (target.lanes * target.target.bits if target.lanes and target.target else target.bits)
    return bits // 8 if bits else None


def _tensor_names(address: Value) -> list[str]:
    """The parameter or field that an address starts from."""
    chain = ancestors([address], lambda value: value.args[:1] if value.on_device else ())
    held = (v.data.name if v.op is Op.ASSIGN else v.data for v in chain if v.on_device and _is_named(v))
    return [*filter(None, held)][-1:]


def _is_named(value: Value) -> bool:
    is_field = value.op is Op.READ and isinstance(value.data, str) and value.data.isidentifier()
    return is_field or (value.op is Op.ASSIGN and value.type.kind is not Kind.STRUCT)
