"""Which integers of a kernel are 64 bits wide."""

from collections.abc import Callable, Iterable

from codemods import names
from codemods.triton.addresses import Addresses
from codemods.triton.tensors import dtype_of, symbol_of
from codemods.triton.values import Op, Value, ancestors

_PROMOTING = frozenset(
    {Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.CDIV, Op.MOD, Op.MIN, Op.MAX, Op.SHL, Op.SHR, Op.AND, Op.OR, Op.NOT}
    | {Op.SAME, Op.SUM, Op.COUNTER, Op.CARRIED}
)


def width_inputs(value: Value) -> tuple[Value, ...]:
    """The operands that `value` takes its type from."""
    if value.op in (Op.MERGE, Op.WHERE):
        return value.args[1:]
    return value.args if value.op in _PROMOTING else ()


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
        match value.op:
            case Op.PARAM:
                found = "int64" in flow.kernel.annotation(value.data) or flow.kernel.annotation(value.data) == "i64"
            case Op.CAST:
                found = bool(cast_target(value) & {"int64", "uint64", "?"})
            case Op.BLOCK_INDEX:
                found = True
            case Op.LOAD:
                found = _holds_int64(addresses, addresses.bases(value.args[0]), trust_names)
            case Op.MERGE if must_agree(value):
                found = any(arm in wide for arm in value.args[1:])
            case _:
                found = follows(value, wide.__contains__)
        if found:
            wide.add(value)
    return wide


def _holds_int64(addresses: Addresses, bases: Iterable[str], trust_names: bool) -> bool:
    def holds(name: str, argument: Value) -> bool:
        if dtype := dtype_of(argument):
            return dtype in ("int64", "uint64")
        symbol = symbol_of(argument)
        return trust_names and any(map(names.usually_int64, symbol.names if symbol else [name]))

    verdicts = [holds(name, launch.arguments[name]) for name in bases for launch in addresses.launches]
    return bool(verdicts) and all(verdicts)
