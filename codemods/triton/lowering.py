"""A kernel in the core's form, with the types that Triton gives its integers in one launch."""

import ast
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

from codemods.core import form
from codemods.core.form import ONE, ZERO, Condition, Constant, LaneAxis, Node, Unknown, arithmetic
from codemods.core.integers import BOOL, EXACT, INT32, INT64, INTEGERS, UINT32, Integer, Operator, is_hash_factor
from codemods.triton.addresses import Addresses
from codemods.triton.binding import Binding, comparison, operator_of
from codemods.triton.values import Access, Op, Value, ancestors
from codemods.triton.values import Condition as Test

_REARRANGING = frozenset({"reshape", "view", "expand_dims", "unsqueeze", "squeeze", "trans", "permute", "ravel"})
_REARRANGING |= {"flip", "sort", "T", "max", "min"}
_PICKING = frozenset({"gather", "split", "join", "cat", "interleave", "broadcast"})
_KEEPING_TYPE = _PICKING | {"item", "clamp", "reduce", "associative_scan"}
_ON_DEVICE = {Operator.FLOOR_DIVIDE: Operator.DIVIDE, Operator.MODULO: Operator.REMAINDER}
_POINTER_ARITHMETIC = frozenset({Op.SAME, Op.ADD, Op.SUB, Op.MERGE, Op.WHERE, Op.CARRIED, Op.BLOCK, Op.CAST})
_ANNOTATIONS = {"i64": INT64, "u64": INTEGERS["uint64"], "u32": UINT32}
_MAX_RANK = 8


class View(NamedTuple):
    """Where a tile's axes, from the last, end up in the access that uses it."""

    axes: tuple[int, ...] = tuple(range(_MAX_RANK))
    scope: object = None


WHOLE = View()


class Lowering:
    def __init__(self, addresses: Addresses, binding: Binding) -> None:
        self.addresses, self.binding = addresses, binding
        self.indices: list[form.Index] = []
        self._nodes: dict[object, Node] = {}
        self._loops: dict[Value, form.Loop] = {}
        self._guards: dict[tuple[Test, ...], list[Condition]] = {}

    def program(self, guards: Iterable[Condition] = ()) -> form.Program:
        flow = self.addresses.flow
        asserts = [Condition(self.node(test)) for test in flow.asserts if not test.guard]
        accesses = [self.access(access) for access in flow.accesses]
        return form.Program(accesses, self.binding.grid, [*guards, *asserts], self.indices, self._around, flow.gated)

    def access(self, access: Access, view: View = WHOLE) -> form.Access:
        masks = [Condition(self.node(access.mask, view))] if access.mask else []
        if access.mask and access.mask.origin.op is Op.PARAM:
            masks = []  # It may be None, which masks nothing.
        tensors = self.addresses.bases(access.address)
        dtype = next(map(self.binding.tensor_dtype, tensors), None)
        conditions = [*self.conditions(access.guard), *masks]
        return form.Access(self.node(access.address, view), conditions, tensors, _bytes(dtype), source=access)

    def conditions(self, guard: tuple[Test, ...]) -> list[Condition]:
        if guard not in self._guards:
            tests = ((test, holds) for test, holds in guard if test.op is not Op.COUNTER and test.data != "item")
            self._guards[guard] = [Condition(self.node(test), holds) for test, holds in tests]
        return self._guards[guard]

    def _around(self, source: object) -> list[Condition]:
        assert isinstance(source, Value)
        return self.conditions(source.guard)

    def node(self, value: Value, view: View = WHOLE) -> Node:
        key = (value, view) if value.vector and view is not WHOLE else value
        node = self._nodes.get(key)
        if node is None:
            if value.op is Op.SAME:
                node = self._same(value, view)
            elif value.op is Op.CARRIED:
                return self._carried(value, view, key)
            elif value.op not in _POINTER_ARITHMETIC and value in self.addresses.pointers:
                node = form.Pointer()
            else:
                node = self._lowered(value, view)
            self._nodes[key] = node
        return node

    def _same(self, value: Value, view: View) -> Node:
        syntax, inner = value.syntax, value.args[0]
        if type(syntax) is ast.Name:
            return self.node(inner, view)
        if syntax is None or type(syntax) is ast.arg:
            return self._bound(value, self.node(inner, view))
        match syntax:
            case ast.Subscript(slice=ast.Tuple(elts=parts)):
                kept = [axis for axis, part in zip(view.axes, reversed(parts), strict=False) if not _is_none(part)]
                axes = (*kept, *view.axes[len(parts) :])
                return self.node(inner, view if axes[: len(kept)] == view.axes[: len(kept)] else View(axes, view.scope))
            case ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name)) | ast.Attribute(attr=name):
                is_own = value.data == name or isinstance(syntax, ast.Attribute)
                if is_own and name in _REARRANGING:
                    return self._any_lane(inner, value)
                if is_own and name == "abs":
                    node = self.node(inner, view)
                    return arithmetic(
                        Operator.MAXIMUM, node, arithmetic(Operator.SUBTRACT, ZERO, node, node.type), node.type
                    )
        return self.node(inner, view)

    def _bound(self, binding: Value, node: Node) -> Node:
        """Assignment turns a constexpr into a tensor."""
        if node.type == EXACT and not binding.constexpr:
            is_unsigned = INT32.limit <= (form.number(node) or 0) < UINT32.limit
            node = form.Convert(UINT32, node) if is_unsigned else passed(node)
        inner = form.plain(node)
        if binding.name and not isinstance(inner, Constant) and binding.name not in inner.names:
            inner.names += (binding.name,)
            node.names = inner.names
        return node

    def _any_lane(self, inner: Value, scope: Value) -> Node:
        node = self.node(inner, View(scope=scope))
        return form.AnyLane(node.type, node) if inner.vector else node

    def _lowered(self, value: Value, view: View) -> Node:
        args = value.args
        match value.op:
            case Op.CONST if isinstance(value.data, int):
                return Constant(int(value.data))
            case Op.PARAM:
                return self._parameter(value)
            case Op.PID:
                return self._index(form.GridAxis(value.data), ZERO, self._extent(value))
            case Op.PROGRAMS:
                return form.Convert(INT32, self._extent(value))
            case Op.ARANGE:
                axis = LaneAxis(view.axes[0], view.scope if value.syntax else value)
                return self._index(axis, self.node(args[0]), self.node(args[1]))
            case Op.COUNTER:
                start, stop, step = map(self.node, args)
                type_ = EXACT if value.constexpr else _promoted(start, stop, step, at_least=INT32)
                self.indices.append(form.Index(type_, value, start, stop, step))
                return self.indices[-1]
            case Op.LOAD:
                return self._load(value, view)
            case Op.CAST:
                return self._cast(value, view)
            case Op.MERGE | Op.WHERE:
                return self._choice(value, view)
            case Op.COMPARE:
                return comparison(value.data, self.node(args[0], view), self.node(args[1], view))
            case Op.IS_NONE if args[0].origin.op is Op.PARAM:
                return self.binding.is_none(args[0].origin.data)
            case Op.NOT:
                operand = self.node(args[0], view)
                inverts = isinstance(getattr(value.syntax, "op", None), ast.Invert) and operand.type != BOOL
                return (
                    arithmetic(Operator.SUBTRACT, Constant(-1), operand, operand.type)
                    if inverts
                    else form.negation(operand)
                )
            case Op.POW2:
                return form.PowerOfTwo(EXACT, self.node(args[0]))
            case Op.SUM:
                return self._total(value)
            case Op.BLOCK:
                return self._block(value, view)
            case Op.BLOCK_INDEX:
                return form.Convert(INT64, self.node(args[0], view))
            case Op.OPAQUE:
                return self._opaque(value)
            case op if op is Op.CDIV or operator_of(op):
                return self._arithmetic(value, self.node(args[0], view), self.node(args[1], view))
        return Unknown(BOOL if value.op is Op.IS_NONE else None, "it is no integer", form.FIXED)

    def _extent(self, read: Value) -> Node:
        """A flag that chooses between two grids often tells the kernel which it got."""
        extent: Node = self.binding.grid[read.data]
        for test, holds in self.conditions(read.guard) if isinstance(extent, form.Select) else ():
            if isinstance(extent, form.Select) and form.plain(test) is extent.condition:
                extent = extent.first if holds else extent.second
        return extent

    def _index(self, axis: object, start: Node, stop: Node) -> Node:
        self.indices.append(form.Index(INT32, axis, start, stop, ONE))
        return self.indices[-1]

    def _parameter(self, value: Value) -> Node:
        node = self.binding.argument(value.data)
        if value.constexpr or node.type not in (EXACT, BOOL):
            return node
        declared = self.addresses.flow.kernel.declared_type(value.data)
        type_ = _ANNOTATIONS.get(declared) or INTEGERS.get(declared)
        return form.Convert(type_, node) if type_ and type_.bits == 64 else passed(node)

    def _arithmetic(self, value: Value, left: Node, right: Node) -> Node:
        joins_masks = BOOL in (left.type, right.type) and not (_is_counted(left) or _is_counted(right))
        is_logical = joins_masks or not isinstance(value.syntax, ast.BinOp | ast.AugAssign)
        if value.op in (Op.AND, Op.OR) and is_logical:
            return arithmetic(Operator.BOTH if value.op is Op.AND else Operator.EITHER, left, right)
        type_ = _promoted(left, right, at_least=EXACT if value.constexpr else None)
        operator = operator_of(value.op)
        if operator is None:
            return form.ceiling_quotient(left, right, type_)
        node = arithmetic(_ON_DEVICE.get(operator, operator) if type_ != EXACT else operator, left, right, type_)
        if (
            type_
            and type_.bits
            and operator is Operator.MULTIPLY
            and any(is_hash_factor(arg.number) for arg in value.args)
        ):
            return form.Wrapped(type_, node)
        node.source = value
        return node

    def _load(self, value: Value, view: View) -> Node:
        tensors = self.addresses.bases(value.args[0])
        dtypes = {self.binding.tensor_dtype(name) for name in tensors} or {None}
        types = [INTEGERS.get(dtype) if dtype else INT32 for dtype in dtypes]
        type_ = None if None in types else min(filter(None, types))
        node = form.Load(type_, tensors, partial(self.access, value.data, view), is_guessed=None in dtypes)
        node.source = value
        return node

    def _cast(self, value: Value, view: View) -> Node:
        operand, type_ = self.node(value.args[0], view), self._type_named(value.args[1])
        if operand.type is None or type_ is None:
            if value in self.addresses.pointers:
                return form.Pointer()
            return Unknown(type_, "it is converted from a float", operand.variation)
        if type_ == BOOL:
            return form.negation(form.negation(operand))
        takes_word_apart = operand.type.bits == 64 and value.args[0].origin.op in (Op.AND, Op.OR, Op.SHR)
        if type_.bits < 32 or (type_.bits == 32 and takes_word_apart):
            return form.Wrapped(type_, operand)
        node = form.Convert(type_, operand)
        node.source = value
        return node

    def _type_named(self, dtype: Value) -> Integer | None:
        """A dtype that the launch may choose, or that is not known, counts as the widest."""
        origin = dtype.origin
        match origin.op:
            case Op.DTYPE:
                return INTEGERS.get(origin.data)
            case Op.PARAM:
                types = [INTEGERS.get(name) if name else INT64 for name in self.binding.dtypes(origin.data)]
            case Op.MERGE:
                chosen = form.number(self.node(origin.args[0]))
                types = list(
                    map(self._type_named, origin.args[1:] if chosen is None else [origin.args[2 - bool(chosen)]])
                )
            case Op.OPAQUE if getattr(origin.syntax, "attr", None) in ("dtype", "type") and origin.args:
                types = [self.node(origin.args[0]).type]
            case Op.OPAQUE if getattr(origin.syntax, "attr", None) == "element_ty" and origin.args[0].origin.args:
                tensors = self.addresses.bases(origin.args[0].origin.args[0])
                types = [INTEGERS.get(name) if name else INT64 for name in map(self.binding.tensor_dtype, tensors)]
            case _:
                types = []
        return None if None in types else max(filter(None, types), default=INT64)

    def _choice(self, value: Value, view: View) -> Node:
        test, first, second = (self.node(arg, view) for arg in value.args)
        if value.op is Op.WHERE:
            return form.Select(_promoted(first, second, at_least=None), test, first, second)
        types = [arm.type for arm in (first, second) if arm.type != EXACT] or [EXACT]
        is_narrow_on_some_path = value.args[0].constexpr and value.data != "gate"
        pick = min if is_narrow_on_some_path else max
        return form.selection(None if None in types else pick(filter(None, types)), test, first, second)

    def _carried(self, value: Value, view: View, key: object) -> Node:
        is_new = value.data not in self._loops
        loop = self._loops.setdefault(value.data, form.Loop())
        first = self.node(value.args[0], view)
        node = self._nodes[key] = form.Carried(first.type, first, loop)
        node.source, node.names = value, (value.name,)
        if is_new:
            driver = self.node(value.data)
            is_while = value.data in self.addresses.flow.while_tests
            loop.counter = driver if isinstance(driver, form.Index) and not is_while else None
            loop.condition = driver if is_while else None
        node.close(self.node(value.args[1], view))
        return node

    def _total(self, value: Value) -> Node:
        term = self.node(value.args[0], View(scope=value))
        count: Node = ONE
        for stop in {v.args[1].origin: None for v in ancestors(value.args, _tile_inputs) if v.op is Op.ARANGE}:
            count = arithmetic(Operator.MULTIPLY, count, self.node(stop))
        node = form.Total(term.type and max(term.type, INT32), term, count)
        node.source = value
        return node

    def _block(self, value: Value, view: View) -> Node:
        """A descriptor that was made on the host keeps its strides to itself, so its indices are only added up."""
        address = self.node(value.args[0], view)
        for index in value.args[2:]:
            address = arithmetic(Operator.ADD, address, self.node(index), INT64)
        return address

    def _opaque(self, value: Value) -> Node:
        variation = form.FIXED if value.constexpr else form.VARYING
        if value.data in ("float", "dtype"):
            return Unknown(None, "it is no integer", variation)
        if value.data in ("gather", "split") and value.args:
            return self._any_lane(value.args[0], value)
        kept = self.node(value.args[0]).type if value.data in _KEEPING_TYPE and value.args else None
        if value.data == "bitcast":
            return Unknown(self._type_named(value.args[1]), "it is the bits of another type", variation)
        node = Unknown(EXACT if value.constexpr else kept or INT32, f"it comes from {value.data}", variation)
        is_field = not value.args
        node.names = (value.name,) if value.name else (value.data,) if is_field else ()
        return node


def passed(node: Node) -> Node:
    number = form.number(node)
    return form.Argument(INT32 if number is None or INT32.fit(number) == number else INT64, node)


def _promoted(*operands: Node, at_least: Integer | None) -> Integer | None:
    """A constexpr takes the type of the tensor beside it, however small that is."""
    widest = EXACT
    for operand in operands:
        if operand.type is None:
            return None
        widest = max(widest, operand.type)
    if at_least == EXACT:
        return EXACT
    return max(widest, at_least) if at_least else INT32 if widest in (EXACT, BOOL) else widest


def _is_counted(node: Node) -> bool:
    """Whether it is surely a number. A flag, a load or a call's result may be a mask."""
    return node.type != BOOL and isinstance(form.plain(node), form.Arithmetic | form.Index)


def _tile_inputs(value: Value) -> Sequence[Value]:
    return [arg for arg in value.args if arg.vector]


def _is_none(part: ast.expr) -> bool:
    return isinstance(part, ast.Constant) and part.value is None


def _bytes(dtype: str | None) -> int | None:
    digits = "".join(filter(str.isdigit, (dtype or "").partition("_")[0]))
    return max(int(digits) // 8, 1) if digits else 1 if dtype == "bool" else None
