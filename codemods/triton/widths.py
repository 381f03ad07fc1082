"""Which integers of a kernel are 64 bits wide."""

import ast
from collections.abc import Callable, Iterable

from codemods import names
from codemods.triton.addresses import Addresses
from codemods.triton.tensors import dtype_of, symbol_of
from codemods.triton.values import Op, Value, ancestors

_PROMOTING = frozenset(
    {Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.CDIV, Op.MOD, Op.MIN, Op.MAX, Op.SHL, Op.SHR, Op.AND, Op.OR, Op.NOT}
    | {Op.SAME, Op.SUM, Op.COUNTER, Op.CARRIED}
)
_MAY_START_WIDE = frozenset({Op.PARAM, Op.CAST, Op.BLOCK_INDEX, Op.LOAD})
_MAY_START_FLOAT = frozenset({Op.PARAM, Op.LOAD, Op.CONST, Op.OPAQUE})
_KEEP_TYPE = frozenset(
    {"bits", "item", "gather", "split", "join", "cat", "interleave", "broadcast", "clamp", "reduce", "associative_scan"}
)


def width_inputs(value: Value) -> tuple[Value, ...]:
    """The operands that `value` takes its type from."""
    if value.op in _PROMOTING:
        return value.args
    return value.args[1:] if value.op in (Op.MERGE, Op.WHERE) else ()


def must_agree(value: Value) -> bool:
    """Whether the compiler refuses inputs of different widths here, as it does across a run-time `if` or loop."""
    if value.op is Op.MERGE:
        return not value.args[0].constexpr
    return value.op is Op.CARRIED and not value.data.constexpr


def cast_target(value: Value) -> set[str]:
    """The dtypes that a cast may give; "?" for one that a parameter or another tensor decides."""
    options = ancestors(value.args[1:], lambda v: v.args[1:] if v.op is Op.MERGE else v.args if v.op is Op.SAME else ())
    return {v.data if v.op is Op.DTYPE else "?" for v in options if v.op not in (Op.MERGE, Op.SAME)}


def follows(value: Value, is_wide: Callable[[Value], bool]) -> bool:
    """Whether `value` is wide on every path, given its operands."""
    if value.op is Op.MERGE and value.data != "gate":
        return all(map(is_wide, value.args[1:]))
    return is_wide(value.args[0]) if value.op is Op.CARRIED else any(map(is_wide, width_inputs(value)))


def wide_values(addresses: Addresses, trust_names: bool) -> set[Value]:
    """The values that are wide in every launch. A loaded index is narrow unless its tensor is known not to be."""
    flow, wide = addresses.flow, set[Value]()
    for value in flow.values:
        if value.op not in _MAY_START_WIDE and wide.isdisjoint(value.args):
            continue
        match value.op:
            case Op.SAME | Op.ADD | Op.MUL:
                found = True
            case Op.PARAM:
                found = "int64" in flow.kernel.annotation(value.data) or flow.kernel.annotation(value.data) == "i64"
            case Op.CAST:
                found = bool(cast_target(value) & {"int64", "uint64", "?"})
            case Op.BLOCK_INDEX:
                found = True
            case Op.LOAD:
                found = _holds_int64(addresses, addresses.bases(value.args[0]), trust_names)
            case Op.OPAQUE:
                found = trust_names and value.data in _KEEP_TYPE and bool(value.args) and value.args[0] in wide
            case Op.MERGE if must_agree(value):
                found = any(arm in wide for arm in value.args[1:])
            case _:
                found = follows(value, wide.__contains__)
        if found:
            wide.add(value)
    return wide


def float_values(addresses: Addresses) -> set[Value]:
    """The values that are known to be floats on some path."""
    floats = set[Value]()
    for value in addresses.flow.values:
        if value.op not in _MAY_START_FLOAT and floats.isdisjoint(value.args):
            continue
        match value.op:
            case Op.PARAM:
                arguments = (launch.arguments[value.data] for launch in addresses.launches)
                found = value not in addresses.pointers and any(map(_is_host_float, arguments))
            case Op.LOAD:
                bases = addresses.bases(value.args[0])
                dtypes = (dtype_of(launch.arguments[name]) for name in bases for launch in addresses.launches)
                found = bool(bases) and all("float" in (dtype or "") for dtype in dtypes)
            case _:
                found = not floats.isdisjoint(width_inputs(value)) or _is_plain_float(value)
        if found:
            floats.add(value)
    return floats


def _is_plain_float(value: Value) -> bool:
    return isinstance(value.data, float) or (value.op is Op.OPAQUE and value.data in ("float", "ratio"))


def _is_host_float(argument: Value) -> bool:
    return any(map(_is_plain_float, ancestors([argument], width_inputs)))


def is_declared(value: Value) -> bool:
    """Whether this is an argument as its parameter's annotation cuts it."""
    return value.op is Op.CAST and value.data == "declared"


def is_hash_step(value: Value) -> bool:
    """A large odd multiplier is a hash, which is meant to wrap."""
    return value.op is Op.MUL and any(abs(arg.number or 0) > 2**20 and (arg.number or 0) % 2 for arg in value.args)


def is_tensor(value: Value) -> bool:
    """Whether `.to()` is sure to exist: an argument equal to 1, a constexpr and a loop's counter may be plain ints."""
    if value.op in (Op.PID, Op.PROGRAMS, Op.ARANGE, Op.LOAD, Op.CAST, Op.WHERE, Op.SUM):
        return True
    if value.op is Op.COUNTER or isinstance(value.syntax, ast.arg):
        return False
    inputs = value.args[:1] if value.op is Op.CARRIED else width_inputs(value)
    return (all if value.op in (Op.MERGE, Op.MIN, Op.MAX) else any)(map(is_tensor, inputs))


def _holds_int64(addresses: Addresses, bases: Iterable[str], trust_names: bool) -> bool:
    def holds(name: str, argument: Value) -> bool:
        if dtype := dtype_of(argument):
            return dtype in ("int64", "uint64")
        symbol = symbol_of(argument)
        return trust_names and any(map(names.usually_int64, symbol.names if symbol else [name]))

    verdicts = [holds(name, launch.arguments[name]) for name in bases for launch in addresses.launches]
    return bool(verdicts) and all(verdicts)
