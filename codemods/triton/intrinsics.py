"""What the functions of `triton.language` do to integers and pointers."""

from collections.abc import Sequence
from functools import reduce

from codemods.triton.flow import Builder
from codemods.triton.values import Access, Op, Value, ancestors

_UNCHANGED = frozenset(
    {"multiple_of", "max_contiguous", "max_constancy", "reshape", "view", "expand_dims", "broadcast_to", "trans"}
    | {"permute", "squeeze", "unsqueeze", "ravel", "flip", "sort", "constexpr", "int", "abs", "convert_layout"}
)
_BINARY = {"cdiv": Op.CDIV, "minimum": Op.MIN, "maximum": Op.MAX, "add": Op.ADD, "sub": Op.SUB, "mul": Op.MUL}
FLOAT_MATH = frozenset(
    {"exp", "exp2", "log", "log2", "sqrt", "sqrt_rn", "rsqrt", "sin"}
    | {"cos", "erf", "sigmoid", "softmax", "tanh", "floor", "ceil", "fast_expf", "log1p"}
)
FLOATS = FLOAT_MATH | {"float", "dot", "fma", "div_rn", "fdiv", "pow"}
_BLOCKS = {
    "make_block_ptr": ("base", "shape", "strides", "offsets", "block_shape"),
    "make_tensor_descriptor": ("base", "shape", "strides", "block_shape"),
    "_experimental_make_tensor_descriptor": ("base", "shape", "strides", "block_shape"),
}


def call(builder: Builder, name: str, args: list[Value], keywords: dict[str, Value]) -> Value:
    """The result of `tl.<name>(...)`, or of the method of that name with its receiver as the first argument."""

    def named(*parameters: str) -> dict[str, Value]:
        return dict(zip(parameters, args, strict=False)) | keywords

    everything = [*args, *keywords.values()]
    if not everything:
        return builder.make(Op.OPAQUE, data=name, constexpr=False)
    first = everything[0]
    match name:
        case "program_id" | "num_programs":
            return builder.make(Op.PID if name == "program_id" else Op.PROGRAMS, data=first.number or 0)
        case "arange" if len(everything) > 1:
            return builder.make(Op.ARANGE, *everything[:2])
        case "to" | "cast" if len(everything) > 1:
            given = named("input", "dtype")
            return _cast(builder, first, given.get("dtype", everything[1]), "bitcast" in given)
        case "load" | "store" | "gather" | "scatter" if len(args) > 1 and args[1].origin.op is Op.TUPLE:
            return _descriptor_access(builder, name, first, args[1].origin.args, everything[2:])
        case "load":
            given = named("pointer", "mask", "other")
            return _access(builder, name, first, given.get("mask"), [given["other"]] if "other" in given else [])
        case _ if name.startswith(("buffer_load", "buffer_store")):
            return _buffer_access(builder, name, args, keywords)
        case "atomic_load":
            return _access(builder, name, first, named("pointer", "mask").get("mask"), [])
        case "atomic_poll":
            return _access(builder, name, first, None, everything[1:2])
        case "atomic_cas":
            return _access(builder, name, first, None, everything[1:3])
        case _ if (name == "store" or name.startswith("atomic_")) and len(everything) > 1:
            given = named("pointer", "value" if name == "store" else "val", "mask")
            return _access(builder, name, first, given.get("mask"), [given.get("value") or given.get("val") or first])
        case _ if name in _BLOCKS and all(part in named(*_BLOCKS[name]) for part in _BLOCKS[name]):
            return _block(builder, named(*_BLOCKS[name]))
        case "advance" if len(everything) > 1:
            return _moved(builder, first, _items(builder, everything[1]))
        case "where" if len(everything) == 3:
            return builder.make(Op.WHERE, *everything)
        case "zeros" | "full" if len(everything) > (name == "full") + 1:
            filler = everything[1] if name == "full" else builder.constant(0)
            filled = _cast(
                builder, filler, named("shape", *(["value"] * (name == "full")), "dtype").get("dtype", first), False
            )
            filled.vector = bool(first.origin.args)
            return filled
        case "swizzle2d" if len(everything) == 5:
            place = builder.make(Op.ADD, *everything[:2])
            return builder.make(Op.TUPLE, *(builder.make(Op.MOD, place, size) for size in everything[2:4]))
        case "zeros_like":
            return builder.make(Op.MUL, first, builder.constant(0))
        case "next_power_of_2":
            return builder.arithmetic(Op.POW2, first)
        case "sum" | "cumsum" | "max" | "min":
            first = _cast(builder, first, keywords["dtype"], False) if "dtype" in keywords else first
            reduced = builder.make(Op.SUM if name.endswith("sum") else Op.SAME, first, data=name)
            reduced.vector = name == "cumsum"
            return reduced
        case "static_assert" | "device_assert" | "assume":
            builder.flow.asserts.append(first)
            return builder.constant(None)
        case _ if name in _BINARY and len(args) > 1:
            return reduce(lambda a, b: builder.arithmetic(_BINARY[name], a, b), args)
        case _ if name in _UNCHANGED:
            return builder.make(Op.SAME, first, data=name)
    is_type = name in ("pointer_type", "get_int_dtype") or name.startswith("is_")
    result = builder.make(Op.OPAQUE, *everything, data="dtype" if is_type else name, constexpr=is_type)
    return builder.make(Op.OPAQUE, result, data="float") if name in FLOATS else result


def _cast(builder: Builder, value: Value, dtype: Value, bitcast: bool) -> Value:
    if bitcast:
        return builder.make(Op.OPAQUE, value, dtype, data="bitcast", constexpr=False)
    if dtype.origin.op is Op.DTYPE and "float" in dtype.origin.data:
        return builder.make(Op.OPAQUE, value, data="float", constexpr=False)
    return builder.make(Op.CAST, value, dtype)


def _access(builder: Builder, kind: str, address: Value, mask: Value | None, operands: Sequence[Value]) -> Value:
    mask = None if mask and mask.origin.op is Op.CONST else mask
    access = Access(kind, address, mask, tuple(operands), builder.guard)
    access.result = builder.make(Op.LOAD, address, *filter(None, [mask]), *operands, data=access)
    builder.flow.accesses.append(access)
    return access.result


def _buffer_access(builder: Builder, name: str, args: Sequence[Value], keywords: dict[str, Value]) -> Value:
    """AMD's instructions take a base and 32-bit offsets. All but a plain load name their data first."""
    given = dict(zip(("data", "ptr", "offsets", "mask")[name == "buffer_load" :], args, strict=False)) | keywords
    if "ptr" not in given or "offsets" not in given:
        return builder.make(Op.OPAQUE, *args, *keywords.values(), data=name, constexpr=False)
    address = builder.make(Op.ADD, given["ptr"], builder.make(Op.BLOCK_INDEX, given["offsets"]))
    is_store = name.startswith("buffer_store")
    stored = [given.get("data") or given.get("stored_value") or address] if is_store else []
    return _access(builder, "store" if is_store else "load", address, given.get("mask"), stored)


def _items(builder: Builder, value: Value) -> Sequence[Value]:
    return value.origin.args if value.origin.op is Op.TUPLE else [value]


def _block(builder: Builder, given: dict[str, Value]) -> Value:
    """A block pointer or descriptor, spelled out as the address arithmetic that Triton does for it in 64 bits."""
    shape, strides, tile = (_items(builder, given[part]) for part in ("shape", "strides", "block_shape"))
    offsets = _items(builder, given["offsets"]) if "offsets" in given else [builder.constant(0)] * len(shape)
    address = given["base"]
    for size, stride, offset, length in zip(shape, strides, offsets, tile, strict=False):
        index = builder.make(
            Op.ADD, builder.make(Op.BLOCK_INDEX, offset), builder.make(Op.ARANGE, builder.constant(0), length)
        )
        last = builder.make(
            Op.SUB, builder.make(Op.CAST, size, builder.make(Op.DTYPE, data="int64")), builder.constant(1)
        )
        address = builder.make(Op.ADD, address, builder.make(Op.MUL, builder.make(Op.MIN, index, last), stride))
    return builder.make(Op.BLOCK, address, builder.make(Op.TUPLE, *strides))


def _moved(builder: Builder, block: Value, offsets: Sequence[Value]) -> Value:
    behind = ancestors([block], lambda v: v.args[1:] if v.op is Op.MERGE else v.args[:1])
    strides = next((value.args[1].args for value in behind if value.op is Op.BLOCK), ())
    indices = [builder.make(Op.BLOCK_INDEX, offset) for offset in offsets]
    for index, stride in zip(indices, strides, strict=False):
        block = builder.make(Op.ADD, block, builder.make(Op.MUL, index, stride))
    # A descriptor made on the host keeps its strides to itself.
    return block if strides else builder.make(Op.BLOCK, block, builder.make(Op.TUPLE), *indices, data="host")


def _descriptor_access(
    builder: Builder, name: str, descriptor: Value, offsets: Sequence[Value], rest: Sequence[Value]
) -> Value:
    return _access(
        builder,
        "store" if name in ("store", "scatter") else "load",
        _moved(builder, descriptor, offsets),
        None,
        rest[:1],
    )
