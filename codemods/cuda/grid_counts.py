"""The parameters that already hold a grid's true size, so that a loop needs no new one."""

import re
from collections.abc import Sequence

from codemods.cuda import spelling
from codemods.cuda.analysis import Analysis, Kernel
from codemods.cuda.grid_loop import changed_parameters
from codemods.cuda.launches import Launch, Passing
from codemods.cuda.references import namesakes
from codemods.cuda.syntax import Syntax
from codemods.cuda.types import Kind, Type
from codemods.cuda.values import Op, Value, Variable


def holders(analysis: Analysis, kernel: Kernel, axes: Sequence[int]) -> dict[int, str]:
    """By axis. None stands in for `gridDim` itself, since it may have another type."""
    trace, launches = kernel.views[0].trace, analysis.launches_of(kernel.function)
    is_overloaded = sum(bool(other.body) for other in namesakes(analysis, kernel.function)) > 1
    if is_overloaded or kernel.function.is_variadic or any(own.site.is_from_macro for own in launches):
        return {}
    changed, held = changed_parameters(trace), dict[int, str]()
    texts = [
        function.syntax.file.bare if _has_unread(function.syntax) else function.syntax.text
        for function in trace.functions
    ]
    for axis in axes:
        if any(re.search(rf"gridDim\s*\.\s*{'xyz'[axis]}|hipGridDim_", text) for text in texts):
            continue
        for index, parameter in enumerate(trace.parameters):
            is_fixed = parameter.name and not parameter.deduced and parameter not in changed
            if is_fixed and all(_passes(launch, index, axis, parameter.type) for launch in launches):
                held.setdefault(axis, parameter.name)
    return held


def _has_unread(syntax: Syntax) -> bool:
    span = syntax.span
    return any(branch.hidden and span and span.start < branch.start < span.end for branch in syntax.file.branches)


def _passes(launch: Launch, index: int, axis: int, type_: Type) -> bool:
    if launch.passing is not Passing.LISTED or index >= len(launch.arguments):
        return False
    size, argument = launch.extents("grid")[axis], launch.arguments[index]
    are_integers = type_.kind is Kind.INTEGER and size.type.kind is Kind.INTEGER
    is_kept = type_.bits > size.type.bits or (type_.bits, type_.signed) == (size.type.bits, size.type.signed)
    return are_integers and is_kept and type_.bits >= 32 and spelling.is_pure(size.syntax) and _same(size, argument)


def _same(first: Value, second: Value) -> bool:
    """Whether both read one variable, with no assignment between them."""
    are_reads = first.op is Op.READ and second.op is Op.READ and isinstance(first.data, Variable)
    return are_reads and first.data is second.data and _unguarded(first) is _unguarded(second)


def _unguarded(read: Value) -> Value:
    value = read.args[0]
    while value.op is Op.GUARD:
        value = value.args[0]
    return value
