"""The types that a template is used with, as far as they can set the width of an index."""

from collections.abc import Sequence

from codemods.cuda.declarations import Function
from codemods.cuda.flow import Flow
from codemods.cuda.sources import Sources
from codemods.cuda.types import UNKNOWN, Kind, Resolver, Type
from codemods.cuda.values import Op, Trace, Value, ancestors

Instance = tuple[Type, ...]
"""A type for each template parameter, which is UNKNOWN where it does not matter."""


def called_as(sources: Sources, function: Function, given: Sequence[Value], passed: Sequence[Type]) -> Instance:
    bound = Flow(sources, function, None).deduced_types(given, passed)
    types = (bound.get(parameter.name, UNKNOWN) for parameter in function.template_parameters)
    return tuple(type_ if widths_in(type_) else UNKNOWN for type_ in types)


def instantiated(sources: Sources, function: Function) -> list[Instance]:
    """By its explicit instantiations."""
    found = []
    for path in sources.reach(function):
        for other in sources.declarations(path).names.get(function.name, ()):
            if isinstance(other, Function) and other.syntax.kind == "template_instantiation":
                resolver, listing = Resolver(sources, other.syntax), other.declared.layers[-1].template_arguments
                given = [resolver.spelled(argument, {}) for argument in listing.children] if listing else []
                passed = [resolver.of(parameter, {}) for parameter in other.parameters]
                found.append(called_as(sources, function, as_arguments(given), passed))
    return found


def open_indices(trace: Trace) -> list[str]:
    """The template's parameters that are not bound, and are the type of a variable that an offset is computed from."""
    offsets = (value.args[1] for value in trace.values if value.op is Op.OFFSET)
    parts = ancestors(offsets, lambda value: () if value.op in (Op.LOAD, Op.CALL) else value.args)
    variables = (part.data for part in parts if part.op is Op.ASSIGN and part.type.kind is Kind.UNKNOWN)
    items = (variable.declared for variable in variables if variable.declared)
    spelled = {type_.text for item in items if (type_ := item.declaration.get("type"))}
    return [parameter.name for parameter in trace.function.template_parameters if parameter.name in spelled]


def as_arguments(types: Sequence[Type]) -> list[Value]:
    return [Value(Op.TYPE, type=type_) for type_ in types]


def widths_in(type_: Type) -> tuple[object, ...]:
    """What tells two instances apart. It is empty for a type that can hold no index."""
    if type_.struct:
        return type_.struct, *map(widths_in, type_.arguments.values())
    return (type_.bits, type_.signed) if type_.kind is Kind.INTEGER and type_.bits >= 32 else ()
