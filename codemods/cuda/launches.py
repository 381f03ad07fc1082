"""The launches that host code makes, in any of their spellings."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from codemods.core.integers import BLOCK_THREADS, GRID_LIMITS, HIP_THREADS_LIMIT
from codemods.cuda.declarations import Function
from codemods.cuda.files import File
from codemods.cuda.macros import Span
from codemods.cuda.state import field_of
from codemods.cuda.syntax import Syntax
from codemods.cuda.types import INT
from codemods.cuda.values import Call, Callee, Effect, Op, Trace, Value, ancestors

_WITH_ARRAY = ("cudaLaunchKernel", "hipLaunchKernel", "cudaLaunchCooperativeKernel", "hipLaunchCooperativeKernel")
_INCLUDE_GUARD = re.compile(r"!defined \w*_(?:H|HPP|CUH)_*")
_ONE = Value(Op.NUMBER, type=INT, data=1)


class Passing(Enum):
    LISTED = auto()
    """The kernel's arguments end the call."""
    ARRAY = auto()
    """Through `void* args[]`, which the compiler does not check."""
    UNSEEN = auto()
    """Through a function that is not read: one that is handed a kernel and then a grid, or asks a functor for it."""


@dataclass(eq=False)
class Launch:
    trace: Trace
    call: Call
    kernel: Value
    """As it is handed to the call."""
    named: Value
    """Where the kernel's name stands, with its template arguments."""
    grid: Value
    block: Value
    shared_bytes: Value | None
    arguments: Sequence[Value]
    passing: Passing
    array: Value | None = None

    @property
    def callee(self) -> Callee:
        return self.named.data  # type: ignore[no-any-return]

    @property
    def site(self) -> Syntax:
        """The call in the function that names the kernel, which may be a call of a wrapper."""
        own = self.trace.function.syntax
        return [call for call in (*self.call.calls, self.call.syntax) if own.holds(call)][-1]

    @property
    def spelled(self) -> Span | None:
        """Where the site's arguments are written. In the body of a macro, that serves many launches."""
        return (self.site.get("arguments") or self.site).span

    @property
    def shown(self) -> Syntax:
        """The launch itself, unless it is in a wrapper that is handed its grid, or is one of a macro's many."""
        built = self.grid.origin.syntax
        if built and self.site.is_from_macro and not built.is_from_macro and self.trace.function.syntax.holds(built):
            return built.parent or built
        return self.call.syntax if built and self.call.caller.syntax.holds(built) else self.site

    @property
    def is_cooperative(self) -> bool:
        function = self.call.syntax.get("function")
        return function is not None and "Cooperative" in function.text

    @property
    def is_hip(self) -> bool:
        function = self.call.syntax.get("function")
        is_named = function is not None and function.text.startswith("hipLaunch")
        return is_named or builds_as_hip(self.trace.function.syntax.file)

    def extents(self, which: str) -> list[Value]:
        whole = self.grid if which == "grid" else self.block
        if whole.origin.op is Op.LIST and whole.origin.args:
            return [*whole.origin.args, _ONE, _ONE][:3]
        if whole.type.lanes or whole.origin.type.lanes or whole.origin.op is Op.STRUCT:
            return [field_of(whole, axis) or _ONE for axis in "xyz"]
        return [whole, _ONE, _ONE]

    def may_start(self, kernel: Function) -> bool:
        return not self.arguments or kernel.accepts(len(self.arguments))


def builds_as_hip(file: File) -> bool:
    """A file that includes HIP only under an `#if` builds as CUDA too. An include guard is no such `#if`."""
    includes = (file.branches_at(match.start()) for match in re.finditer(r"#\s*include\s*<hip/", file.bare))
    is_included = any(all(_INCLUDE_GUARD.fullmatch(b.condition) for b in around) for around in includes)
    return file.path.suffix == ".hip" or is_included


def most_blocks(axis: int, launches: Iterable[Launch]) -> int:
    """The cap of a looped axis. It is one for all launches, since they may share a grid."""
    if axis:
        return GRID_LIMITS[axis]
    threads = max(launch.extents("block")[0].number or BLOCK_THREADS for launch in launches)
    return min((HIP_THREADS_LIMIT - 1) // threads, GRID_LIMITS[0])


def launches_in(trace: Trace) -> Iterator[Launch]:
    for call in trace.calls:
        name, given = (
            call.syntax["function"].last_name.text if call.syntax.get("function") else "",
            list(call.arguments),
        )
        if len(call.configuration) >= 2:
            yield from _launches(trace, call, call.callee, call.configuration, given)
        elif name == "hipLaunchKernelGGL" and len(given) >= 5:
            yield from _launches(trace, call, given[0], given[1:4], given[5:])
        elif name in _WITH_ARRAY and len(given) >= 4:
            yield from _launches(trace, call, given[0], [*given[1:3], *given[4:5]], given[3])
        elif name in ("cudaLaunchKernelEx", "hipLaunchKernelEx", "cudaLaunchKernelExC") and len(given) >= 2:
            parts = [field_of(given[0], field) or _ONE for field in ("gridDim", "blockDim", "dynamicSmemBytes")]
            yield from _launches(trace, call, given[1], parts, given[-1] if name.endswith("C") else given[2:])
        elif not call.is_read and (place := _kernel_before_grid(given)) is not None:
            for launch in _launches(trace, call, given[place], given[place + 1 : place + 3], []):
                count = len(launch.callee.functions[0].parameters)
                last = given[len(given) - count :] if count <= len(given) - place - 3 else []
                yield replace(launch, arguments=last, passing=Passing.UNSEEN)


def launches_shaped(trace: Trace, functor: Function) -> Iterator[Launch]:
    """One for each grid that a functor's own method returns, made where that grid is built."""
    named = Value(Op.FUNCTION, data=Callee(functor.name, [functor]))
    for event in trace.events:
        if event.effect is Effect.RETURN and event.value and not event.calls:
            built = event.value.origin.syntax
            site = built if built and trace.function.syntax.holds(built) else event.syntax
            call = Call(named, (), site, trace.function, event.conditions)
            yield Launch(trace, call, named, named, event.value, Value(Op.LIST), None, (), Passing.UNSEEN)


def _kernel_before_grid(given: Sequence[Value]) -> int | None:
    triples = enumerate(zip(given, given[1:], given[2:], strict=False))
    return next((n for n, (k, grid, _) in triples if k.origin.op is Op.FUNCTION and grid.type.name == "dim3"), None)


def _launches(
    trace: Trace, call: Call, kernel: Value, configuration: Sequence[Value], passed: Sequence[Value] | Value
) -> Iterator[Launch]:
    grid, block, shared = (*configuration, None)[:3]
    assert grid is not None and block is not None
    array = next((v for v in ancestors([passed]) if v.op is Op.LIST), None) if isinstance(passed, Value) else None
    if isinstance(passed, Value):
        pointers = (pointer.origin for pointer in (array.args if array else ()))
        arguments = [pointer.args[0] if pointer.op is Op.ADDRESS and pointer.args else pointer for pointer in pointers]
    else:
        arguments = list(passed)
    passing = Passing.ARRAY if isinstance(passed, Value) else Passing.LISTED
    for named in ancestors([kernel]):
        if named.op is Op.FUNCTION and any(function.is_kernel for function in named.data.functions):
            yield Launch(trace, call, kernel, named, grid, block, shared, arguments, passing, array)
