"""What a launch gives a kernel, in the core's form."""

import operator
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Protocol

from codemods.core import form
from codemods.core.form import ONE, ZERO, Condition, Constant, Input, Node, arithmetic
from codemods.core.integers import BOOL, EXACT, GRID_YZ_LIMIT, Operator
from codemods.core.sizes import Measure, Origin, Size, Tensor
from codemods.triton import tensors
from codemods.triton.launches import Launch
from codemods.triton.values import Op, Shape, Symbol, Value, ancestors, without_conditions

_OPERATORS = {
    Op.ADD: Operator.ADD,
    Op.SUB: Operator.SUBTRACT,
    Op.MUL: Operator.MULTIPLY,
    Op.DIV: Operator.FLOOR_DIVIDE,
    Op.MOD: Operator.MODULO,
    Op.MIN: Operator.MINIMUM,
    Op.MAX: Operator.MAXIMUM,
    Op.SHL: Operator.SHIFT_LEFT,
    Op.SHR: Operator.SHIFT_RIGHT,
    Op.AND: Operator.AND,
    Op.OR: Operator.OR,
    Op.XOR: Operator.XOR,
}


class Binding(Protocol):
    """A launch in the source is one. So is a recorded launch, or the text at a launch site."""

    @property
    def grid(self) -> Sequence[Node]: ...

    def argument(self, name: str) -> Node:
        """An exact integer, or a node with no type for anything else."""

    def is_none(self, name: str) -> Node: ...

    def dtypes(self, name: str) -> set[str | None]:
        """What a parameter that is a dtype may be."""

    def tensor_dtype(self, name: str) -> str | None: ...


def operator_of(op: Op) -> Operator | None:
    """As Python computes it."""
    return _OPERATORS.get(op)


def comparison(function: object, left: Node, right: Node) -> Node:
    if function in (operator.gt, operator.ge):
        left, right = right, left
    if function in (operator.eq, operator.ne):
        equal = arithmetic(Operator.EQUAL, left, right)
        return equal if function is operator.eq else form.negation(equal)
    return arithmetic(Operator.LESS if function in (operator.lt, operator.gt) else Operator.AT_MOST, left, right)


def _tests_limit(value: Value) -> bool:
    """As `a if count > 65535 else b` does."""
    test = value.args[0].origin if value.op is Op.MERGE else value
    return test is not value and test.data is operator.gt and test.args[1].number == GRID_YZ_LIMIT


class HostBinding:
    """The host code before a launch, in terms of the launching function's inputs."""

    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self._nodes: dict[Value, Node] = {}
        self._inputs: dict[object, Input] = {}
        self.dense_strides: dict[Size, Node] = {}
        self._tensors: dict[Shape, Tensor] = {}
        self._places: dict[Value | None, int] = {
            launch.arguments[name]: place for place, name in enumerate(launch.kernel.parameters)
        }

    @cached_property
    def grid(self) -> Sequence[Node]:
        if self.launch.grid:
            return [self.node(extent) for extent in self.launch.grid]
        return [Input(Size(f"num_programs({axis})", [], Origin(Measure.PROGRAMS, axis=axis))) for axis in range(3)]

    @cached_property
    def folded(self) -> set[int]:
        """The axes that are given up once they pass their limit. The kernel is judged as if they had none."""
        merges = ((axis, extent) for axis, extent in enumerate(self.launch.grid or ()) if _tests_limit(extent))
        return {axis for axis, extent in merges if axis and extent.args[1].number == 1 and extent.args[2].number != 1}

    @property
    def guards(self) -> list[Condition]:
        return [Condition(self.node(test), holds) for test, holds in self.launch.conditions]

    def argument(self, name: str) -> Node:
        return self.node(self.launch.arguments[name])

    def is_none(self, name: str) -> Node:
        return self._is_none(self.launch.arguments[name])

    def dtypes(self, name: str) -> set[str | None]:
        options = ancestors([self.launch.arguments[name]], lambda v: v.args[1:] if v.op is Op.MERGE else ())
        return {option.data if option.op is Op.DTYPE else None for option in options if option.op is not Op.MERGE}

    def tensor_dtype(self, name: str) -> str | None:
        return tensors.dtype_of(self.launch.arguments[name])

    def tensor_names(self, name: str) -> Sequence[str]:
        symbol = tensors.symbol_of(self.launch.arguments[name])
        return symbol.names if symbol else [name]

    def node(self, value: Value) -> Node:
        if value not in self._nodes:
            node = self._nodes[value] = self._lowered(value)
            if value.name and not isinstance(node, Constant):
                node.names += (value.name,)
        return self._nodes[value]

    def _lowered(self, value: Value) -> Node:
        match value.op:
            case Op.CONST if isinstance(value.data, int | None):
                return Constant(int(value.data or 0))
            case Op.SYMBOL if value.data.equals:
                equal = self.node(value.data.equals)
                if isinstance(equal, Input):
                    equal.size.add_names(value.data.names)
                return equal
            case Op.SYMBOL:
                return self.size(value.data, value)
            case Op.MERGE if _tests_limit(value) and self.folded:
                return self.node(value.args[2])
            case Op.STRIDE:
                return self._stride(value)
            case Op.IS_NONE:
                return self._is_none(value.args[0])
            case Op.OPAQUE | Op.CONST | Op.DTYPE | Op.TUPLE | Op.DICT | Op.SHAPE | Op.STRIDES | Op.FUNCTION:
                is_integer = value.op is Op.OPAQUE and value.data not in ("float", "ratio", "dtype")
                return form.Unknown(EXACT if is_integer else None, "the host computes it out of sight", form.FIXED)
        operands = [self.node(arg) for arg in value.args]
        type_ = EXACT if all(operand.type for operand in operands[value.op is Op.MERGE :]) else None
        match value.op:
            case Op.MERGE:
                return form.selection(type_, *operands)
            case Op.COMPARE:
                return comparison(value.data, *operands)
            case Op.NOT:
                return form.negation(*operands)
            case Op.AND | Op.OR if BOOL in (operand.type for operand in operands) or not _has_number(value):
                return arithmetic(Operator.BOTH if value.op is Op.AND else Operator.EITHER, operands[0], operands[1])
            case Op.CDIV:
                return form.ceiling_quotient(operands[0], operands[1], type_)
            case Op.POW2:
                return form.PowerOfTwo(type_, *operands)
            case Op.COUNTER:
                return form.Index(EXACT, value, *operands)
        return arithmetic(_OPERATORS[value.op], operands[0], operands[1], type_)

    def size(self, symbol: Symbol, value: Value | None = None) -> Input:
        if symbol not in self._inputs:
            origin = Origin(choices=self._tuned.get(value, ()), place=self._places.get(value, 0))
            origin.is_attribute = symbol.key.startswith("self#")
            origin.is_compiled_in = value in self._constexprs
            if symbol.axis_of:
                owner, origin.axis = symbol.axis_of
                origin.measure = Measure.ELEMENTS if origin.axis is None else Measure.DIMENSION
                origin.tensor = self._tensor(owner)
            self._inputs[symbol] = Input(Size(_spelled(symbol), symbol.names, origin))
        return self._inputs[symbol]

    @cached_property
    def _constexprs(self) -> set[Value]:
        kernel = self.launch.kernel
        return {self.launch.arguments[name] for name in kernel.parameters if "constexpr" in kernel.annotation(name)}

    @cached_property
    def _tuned(self) -> dict[Value | None, list[int]]:
        found: dict[Value | None, list[int]] = {}
        for config in self.launch.configs:
            for name, value in config.items():
                if name in self.launch.arguments and value.number is not None:
                    found.setdefault(self.launch.arguments[name], []).append(value.number)
        return found

    def _tensor(self, symbol: Symbol) -> Tensor:
        shape = symbol.shape
        return self._tensors.setdefault(shape, Tensor(symbol.names, shape.rank, shape.unit_axis))

    def _stride(self, value: Value) -> Node:
        owner, axis, dense = value.args[0].data, value.data, tensors.dense_stride(value)
        if (owner, axis) not in self._inputs:
            place = next((place for given, place in self._places.items() if given and _passes(given, value)), 0)
            origin = Origin(
                Measure.STRIDE, self._tensor(owner), axis, place=place, is_sliced=owner.key.startswith("item#")
            )
            extent = self.node(dense) if dense else None
            label = f"{owner.names[0] if owner.names else _spelled(owner)}.stride({axis})"
            size = Size(label, list(self.launch.kernel.parameters)[place:][:1], origin)
            self._inputs[owner, axis] = Input(size)
            if extent:
                self.dense_strides[size] = extent
        return self._inputs[owner, axis]

    def _is_none(self, value: Value) -> Node:
        if _tests_limit(value) and self.folded:
            return self._is_none(value.args[2])
        if value.op is Op.MERGE:
            return form.selection(BOOL, self.node(value.args[0]), *map(self._is_none, value.args[1:]))
        if value.op is Op.SYMBOL and not value.data.contiguous and not value.data.axis_of:
            return self._inputs.setdefault((value.data, None), Input(Size(f"{_spelled(value.data)} is None", []), BOOL))
        return ONE if value.op is Op.CONST and value.data is None else ZERO


def _has_number(value: Value) -> bool:
    """`and` and `&` are read as one operation, and only bits are combined with a number."""
    return any((arg.number or 0) not in (0, 1) or arg.op is Op.SUB for arg in value.args)


def _passes(argument: Value, stride: Value) -> bool:
    return argument is stride or (argument.op is Op.MERGE and stride in ancestors([argument], without_conditions))


def _spelled(symbol: Symbol) -> str:
    return re.sub(r"#\d+", "", symbol.key)
