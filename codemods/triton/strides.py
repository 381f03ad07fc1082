"""Which of a kernel's parameters are strides, and which lie inside which."""

from codemods.priors import names
from codemods.triton.addresses import Addresses, arms
from codemods.triton.launches import Launch
from codemods.triton.values import Op, Value, ancestors

_MAX_RANK = 16


def stride_source(argument: Value) -> Value | None:
    """The `x.stride(i)` behind an argument, also in `x.stride(i) if x is not None else 0`."""
    return next((value for value in ancestors([argument], arms) if value.op is Op.STRIDE), None)


def stride_order(addresses: Addresses, launch: Launch) -> list[str]:
    """The stride parameters, innermost first: by the tensor's axes, or else as listed, outer ones first."""
    ranked: dict[str, tuple[int, int]] = {}
    first_seen: dict[object, int] = {}
    for position, (name, parameter) in enumerate(addresses.flow.parameters.items()):
        argument = launch.arguments[name]
        if parameter not in addresses.offsets:
            continue
        if source := stride_source(argument):
            shape = source.args[0].data.shape
            axis = _MAX_RANK if source.data == shape.unit_axis else source.data % (shape.rank or _MAX_RANK)
            ranked[name] = (first_seen.setdefault(shape, position), axis)
        elif argument.op is Op.SYMBOL and not argument.data.axis_of and _reads_as_stride(addresses, parameter):
            if any(names.size_role(alias) and not names.is_stride(alias) for alias in argument.data.names):
                continue  # The host passes a size, such as `n_cols`, which says more than the kernel can.
            ranked[name] = (position, 0)
    return sorted(ranked, key=ranked.__getitem__, reverse=True)


def _reads_as_stride(addresses: Addresses, parameter: Value) -> bool:
    if names.abbreviates_stride(parameter.data):
        aliases = addresses.flow.aliases(parameter, (Op.SAME, Op.CAST))
        return all(user.op is Op.MUL or user in aliases for alias in aliases for user in addresses.flow.users[alias])
    return names.is_stride(parameter.data)
