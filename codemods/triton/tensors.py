"""What host code tells about torch tensors: shapes, strides and dtypes."""

import operator
from collections.abc import Mapping, Sequence
from functools import reduce

from codemods.triton.values import Op, Shape, Symbol, Value, ancestors, compute, const

_SIZED = frozenset({"empty", "zeros", "ones", "full", "rand", "randn", "empty_strided"})
_SAME_SHAPE = frozenset({"contiguous", "detach", "clone", "cuda", "zero_", "fill_", "requires_grad_", "to", "type"})
_CONVERSIONS = {"long": "int64", "int": "int32", "float": "float32", "half": "float16", "bool": "bool"}
_INT64_RESULTS = frozenset({"argsort", "argmax", "argmin", "nonzero", "randperm", "searchsorted", "multinomial"})
_DTYPE_ALIASES = {**_CONVERSIONS, "double": "float64", "short": "int16", "int1": "bool"}
_DTYPE_PREFIXES = ("int", "uint", "float", "bfloat")


def dtype_named(name: str) -> Value | None:
    """The dtype that `torch.<name>` or `tl.<name>` is, if it is one."""
    if name in _DTYPE_ALIASES or (
        name.startswith(_DTYPE_PREFIXES) and any(c.isdigit() for c in name) and "_as_" not in name
    ):
        return Value(Op.DTYPE, data=_DTYPE_ALIASES.get(name, name), constexpr=True)
    return None


def symbol_of(value: Value) -> Symbol | None:
    """The symbol behind a value; where it is `x if wanted else None`, that of `x`."""
    value = value.origin
    if value.op is Op.MERGE:
        return symbol_of(value.args[1]) or symbol_of(value.args[2])
    return value.data if value.op is Op.SYMBOL else None


def dtype_of(value: Value) -> str | None:
    """A tensor's dtype, if it is the same on every path."""
    value = value.origin
    if value.op is Op.MERGE:
        found = {dtype_of(arm) for arm in value.args[1:] if arm.origin.op is not Op.CONST}
        return found.pop() if len(found) == 1 else None
    dtype = value.data.dtype if value.op is Op.SYMBOL else None
    return str(dtype.data) if dtype and dtype.op is Op.DTYPE else None


def is_dense(value: Value) -> bool:
    """Whether it is known to have no gaps, on every path where it is not a literal."""
    arms = ancestors([value.origin], lambda v: [arm.origin for arm in v.args[1:]] if v.op is Op.MERGE else ())
    return all(arm.op in (Op.MERGE, Op.CONST) or (arm.op is Op.SYMBOL and arm.data.contiguous) for arm in arms)


def dim(tensor: Symbol, axis: int) -> Value:
    tensor.tensor, shape = True, tensor.shape
    axis = axis % shape.rank if shape.rank else axis
    if axis not in shape.dims:
        shape.dims[axis] = Value(Op.SYMBOL, data=Symbol(f"{tensor.key}.shape[{axis}]", axis_of=(tensor, axis)))
    return shape.dims[axis]


def set_rank(tensor: Symbol, rank: int) -> None:
    tensor.tensor, shape = True, tensor.shape
    if shape.rank is None and rank:
        shape.rank, shape.dims = rank, {axis % rank: size for axis, size in shape.dims.items()}


def dims(tensor: Symbol) -> list[Value] | None:
    return [dim(tensor, axis) for axis in range(tensor.shape.rank)] if tensor.shape.rank else None


def product(sizes: Sequence[Value]) -> Value:
    return reduce(lambda a, b: compute(Op.MUL, a, b), sizes) if sizes else const(1)


def numel(tensor: Symbol) -> Value:
    tensor.tensor, shape = True, tensor.shape
    if shape.numel is None:
        known = dims(tensor)
        shape.numel = (
            product(known) if known else Value(Op.SYMBOL, data=Symbol(f"{tensor.key}.numel()", axis_of=(tensor, None)))
        )
    return shape.numel


def stride(tensor: Symbol, axis: int) -> Value:
    tensor.tensor = True
    tensor.shape.strided_axes.add(axis)
    return Value(Op.STRIDE, (Value(Op.SYMBOL, data=tensor),), axis)


def stride_source(argument: Value) -> Value | None:
    """The `x.stride(i)` behind an argument, also in `x.stride(i) if x is not None else 0`."""
    options = ancestors([argument], lambda value: value.args[1:] if value.op is Op.MERGE else ())
    return next((value for value in options if value.op is Op.STRIDE), None)


def dense_stride(value: Value) -> Value | None:
    """A stride as the product of the inner dimensions, when the tensor's rank tells which those are."""
    tensor, axis = value.args[0].data, value.data
    if tensor.shape.unit_axis is not None:
        return const(1) if axis == tensor.shape.unit_axis else None
    if axis < 0:
        return product([dim(tensor, inner) for inner in range(axis + 1, 0)])
    known = dims(tensor)
    return product(known[axis + 1 :]) if known and axis < len(known) else None


def sequence(value: Value) -> list[Value] | None:
    """The items of a tuple, or of a shape whose rank is known."""
    value = value.origin
    match value.op:
        case Op.TUPLE:
            return list(value.args)
        case Op.SHAPE:
            return dims(value.args[0].data)
        case Op.STRIDES if rank := value.args[0].data.shape.rank:
            return [stride(value.args[0].data, axis) for axis in range(rank)]
        case Op.MERGE:
            first, second = sequence(value.args[1]), sequence(value.args[2])
            if first is not None and second is not None and len(first) == len(second):
                return [Value(Op.MERGE, (value.args[0], a, b)) for a, b in zip(first, second, strict=True)]
            return first or second
    return None


def _shape_from(sizes: Sequence[Value], source: Symbol | None, result: Symbol) -> Shape:
    if len(sizes) == 1 and sizes[0].op is Op.SHAPE:
        shape: Shape = sizes[0].args[0].data.shape
        return shape
    flat = (sequence(sizes[0]) if len(sizes) == 1 else None) or list(sizes)
    if len(sizes) == 1 and flat[0].op is Op.SYMBOL and flat[0].data.axis_of is None and "shape" in flat[0].data.key:
        return Shape()
    if any(size.op in (Op.OPAQUE, Op.SHAPE) for size in flat):
        return Shape(dims={-1: flat[-1]} if flat[-1].op is not Op.OPAQUE and len(flat) > 1 else {})
    result.shape = Shape(len(flat) or None, {axis: size for axis, size in enumerate(flat) if size.number != -1})
    if source and len(flat) == 1 and flat[0].number == -1:
        result.shape.dims[0] = numel(source)
    return result.shape


def _is_dtype(value: Value) -> bool:
    if value.op is Op.MERGE and any(map(_is_dtype, value.args[1:])):
        return True
    return value.op is Op.DTYPE or value.name.endswith("dtype") or (value.op is Op.OPAQUE and value.data == "dtype")


def made_by(
    name: str, receiver: Symbol | None, args: Sequence[Value], keywords: Mapping[str, Value], result: Symbol
) -> bool:
    """Fill in `result` if `torch.<name>(...)` or `receiver.<name>(...)` makes a tensor that we know about."""
    given = keywords.get("dtype") or next(filter(_is_dtype, args), None)
    sizes = [keywords["size"]] if "size" in keywords else [arg for arg in args if not _is_dtype(arg)]
    source = receiver or (symbol_of(args[0]) if args else None)
    inherited = source.dtype if source else None
    if name.removeprefix("new_") in _SIZED:
        result.shape = _shape_from(sizes[:1] if name.endswith(("full", "strided")) else sizes, None, result)
        result.dtype, result.contiguous = given or (inherited if receiver else None), not name.endswith("strided")
    elif source and (name.endswith("_like") or name in _SAME_SHAPE or name in _CONVERSIONS):
        result.shape, result.contiguous = source.shape, source.contiguous or name == "contiguous"
        result.dtype = dtype_named(name) or given or (inherited if name != "to" or "dtype" not in keywords else None)
        result.names = list(source.names)
    elif receiver and name in ("view", "reshape", "expand"):
        result.shape = _shape_from(sizes, receiver, result) if sizes else receiver.shape
        result.dtype, result.names = given or inherited, list(receiver.names)
    elif receiver and name == "flatten" and not args and not keywords:
        result.shape, result.dtype = Shape(1, {0: numel(receiver)}), inherited
    elif receiver and name in ("flatten", "unsqueeze", "squeeze", "t", "transpose", "permute", "narrow"):
        result.dtype, result.names = inherited, list(receiver.names)
    elif name in _INT64_RESULTS or (name == "arange" and not receiver):
        result.dtype = given or dtype_named("int64")
    elif given:
        result.dtype = given
    else:
        return False
    result.tensor = True
    return True


def learn(fact: Value, on_every_path: bool) -> None:
    """Take in what an assert says about a tensor or a size. A number that holds in one branch is only a condition."""
    fact = fact.origin
    if fact.op is Op.AND:
        for part in fact.args:
            learn(part, on_every_path)
    elif fact.op is Op.COMPARE and fact.data is operator.eq:
        left, right = fact.args
        if on_every_path or left.op is not Op.SYMBOL or right.number is None:
            _equate(left, right)


def _equate(left: Value, right: Value) -> None:
    if left.op is Op.OPAQUE and left.data == "ndim" and right.number:
        set_rank(left.args[0].data, right.number)
    elif left.op is Op.OPAQUE and left.data == "dtype" and right.op is Op.DTYPE:
        left.args[0].data.dtype = right
    elif left.op is Op.STRIDE and right.number == 1 and left.data >= 0:
        shape = left.args[0].data.shape
        if max(*shape.strided_axes, (shape.rank or 0) - 1) > left.data:
            shape.unit_axis = left.data
        else:
            set_rank(left.args[0].data, left.data + 1)
    elif left.op is Op.SHAPE and (sizes := sequence(right)):
        set_rank(left.args[0].data, len(sizes))
        for mine, theirs in zip(sequence(left) or (), sizes, strict=False):
            _equate(mine, theirs)
    elif left.op is Op.SYMBOL and right.number is not None:
        left.data.equals = left.data.equals or right
    elif left.op is Op.SYMBOL and right.op is Op.SYMBOL:
        # The size with no name of its own follows the one that has one.
        follower, leader = (right, left) if left.data.names and not right.data.names else (left, right)
        if follower is not leader and not follower.data.equals and not leader.data.equals:
            follower.data.equals = leader
            leader.data.names += follower.data.names
