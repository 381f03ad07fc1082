"""The kernels of a project, each read once for every distinct way in which it is launched."""

import re
from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from itertools import islice
from pathlib import Path

from codemods.cuda.declarations import Function
from codemods.cuda.files import UNITS, words_in
from codemods.cuda.flow import Flow
from codemods.cuda.instances import Instance, as_arguments, called_as, instantiated, open_indices, widths_in
from codemods.cuda.launches import Launch, launches_in, launches_shaped
from codemods.cuda.layouts import layout_at
from codemods.cuda.macros import Span
from codemods.cuda.sources import Sources
from codemods.cuda.state import orderings
from codemods.cuda.syntax import Syntax, Unreadable
from codemods.cuda.types import INT, UNKNOWN, Kind
from codemods.cuda.values import Call, Op, Trace, Value, ancestors
from codemods.findings import Skipped
from codemods.patches import KernelId, NoFix

_ORDERS = re.compile(r"threadfence|memory_order|__ATOMIC_|\.(?:acquire|release)\.")
_VALUES = 60_000
"""A kernel is read for further launches until it has this many."""
_MAX_CALLING_FILES = 30
_MAX_INSTANCES = 4
DEVICE_CODE = re.compile(r"__global__|blockIdx")
_PAGE = 1024
_Pages = dict[tuple[Path, int], list[tuple[Span, Function]]]
"""The functions that are spelled in each `_PAGE` characters of a file."""


@dataclass(eq=False)
class View:
    """A kernel with its parameters and grid bound to those of one launch, if any is known."""

    trace: Trace
    launch: Launch | None


@dataclass(eq=False)
class Kernel:
    """Or a device function that no known kernel calls."""

    function: Function
    id: KernelId
    launches: list[Launch]
    views: list[View]


class Analysis:
    def __init__(self, sources: Sources) -> None:
        self.sources = sources
        self.host = cache(self._host)
        self.kernel = cache(self._kernel)
        self._launches = cache(lambda trace: list(launches_in(trace)))
        self._named_launches = cache(self._launches_of)
        self._shaped_launches = cache(self._launches_shaped)
        self._spelled = cache(self._spelling)
        self._code = cache(self._code_in)
        self.code_of = cache(self._code_of)
        self._defined_in = cache(lambda path: self._by_page(sources.declarations(path).definitions.values()))
        self._callers = lru_cache(maxsize=1)(self._callers_among)
        self._calling = cache(self._traces_calling)
        self._instances: dict[Function, list[Trace]] = {}

    def kernels_in(self, paths: Iterable[Path]) -> list[Kernel]:
        files = [path for path in paths if DEVICE_CODE.search(self.sources.file(path).source.text)]
        # Ascend's kernels are `__global__` too.
        files = [path for path in files if "__aicore__" not in self.sources.file(path).bare]
        defined = [function for path in files for function in self._definitions(path)]
        kernels = [kernel for function in defined if function.is_kernel and (kernel := self.kernel(function))]
        reached = {function for kernel in kernels for view in kernel.views for function in view.trace.functions}
        for function in reversed(defined):
            unreached = function.on_device and not function.is_kernel and function not in reached
            is_entry = unreached and (re.search(r"\bblockIdx\b", function.syntax.text) or self.launches_of(function))
            if is_entry and (kernel := self.kernel(function)):
                kernels.append(kernel)
                reached |= kernel.views[0].trace.functions.keys()
        return kernels

    def _definitions(self, path: Path) -> list[Function]:
        declarations = self.sources.declarations(path)
        parsed, text = declarations.parsed, declarations.parsed.expansion.text
        starts = sorted(f.parameter_list.node.start_byte for f in declarations.functions if f.is_kernel)
        for match in re.finditer(r"__global__[^;{}\"]*\{", text):
            if bisect_left(starts, match.start()) == bisect_left(starts, match.end()):
                self.sources.skip(parsed.file, parsed.expansion.site(match.start()), "a kernel here does not parse")
        for offset in parsed.expansion.abandoned:
            self.sources.skip(parsed.file, offset, "the macros here expand to too much text")
        if declarations.too_deep:
            self.sources.skip(parsed.file, 0, "its declarations are too deeply nested")
        for branch in parsed.file.branches:
            unread = branch.hidden and branch.condition != "0"
            if unread and re.search(r"<<<|\batomic[A-Z]|\bblockIdx\b", parsed.file.bare[branch.start : branch.end]):
                self.sources.skip(
                    parsed.file, branch.start, "this #if branch is not whole statements, and was not read"
                )
        return list(declarations.definitions.values())

    def named(self, name: KernelId) -> Kernel | None:
        function = next(iter(self._namesakes(name.path, name.name)[name.ordinal :]), None)
        return self.kernel(function) if function else None

    def _namesakes(self, path: Path, name: str) -> list[Function]:
        return [f for f in self.sources.declarations(path).names.get(name, ()) if isinstance(f, Function) and f.body]

    def _kernel(self, function: Function) -> Kernel | None:
        try:
            launches = [launch for launch in self.launches_of(function) if launch.may_start(function)]
            return Kernel(function, self.id_of(function), launches, self._views(function, launches))
        except Exception as error:
            self._give_up(function, error)
            return None

    def _views(self, function: Function, launches: Sequence[Launch]) -> list[View]:
        hosts = dict.fromkeys(launch.trace.function for launch in launches)
        bound = (launch for host in hosts for trace in self.instances(host) for launch in self._launches(trace))
        named = {launch.named.syntax for launch in launches}
        launches = [launch for launch in bound if launch.named.syntax in named and launch.may_start(function)]
        alike: dict[object, list[Launch]] = {}
        for launch in reversed(launches):
            alike.setdefault(_shape(launch), []).insert(0, launch)
        others = [min(same, key=_limits) for same in reversed(alike.values())]
        views = [self.view(function, others.pop(0) if others else None)]
        room = _VALUES // (len(views[0].trace.values) + 1)
        views += [self.view(function, other) for other in others[:room]]
        gaps = [gap for view in views for gap in view.trace.unfollowed]
        if len(others) > room:
            gaps.append(f"only {len(views)} of its {len(others) + 1} launches fit in {_VALUES:,} operations")
        if gaps:
            reason = f"{function.name} is read in part: {gaps[0]}"
            self.sources.skip(function.syntax.file, function.syntax.site, reason, function.name)
        flagged = _with_other_flags(function, launches, views)
        views += [self.view(function, other) for other in islice(flagged, max(room - len(others), 0))]
        return views

    def give_up_on(self, kernel: Kernel, error: Exception) -> None:
        self._give_up(kernel.function, error)

    def _give_up(self, function: Function, error: Exception) -> None:
        """It is listed inside the function, since a helper's file may lie outside the paths that are reported on."""
        syntax, kernel = function.syntax, function.name if function.on_device else None
        if isinstance(error, Unreadable):
            site = error.syntax.site if syntax.holds(error.syntax) else syntax.site
            self.sources.skip(syntax.file, site, f"{function.name} is not read: {error}", kernel)
        else:
            item = Skipped.after(error, syntax.file.path, syntax.file.line(syntax.site), function.name)
            self.sources.note(replace(item, kernel=kernel))

    def id_of(self, function: Function) -> KernelId:
        path = function.syntax.file.path
        namesakes = self._namesakes(path, function.name)
        return KernelId(path, function.name, namesakes.index(function) if function in namesakes else -1)

    def _code_of(self, kernel: Kernel) -> frozenset[object]:
        """Its functions, and the macros that they name."""
        functions = (kernel.function, *kernel.views[0].trace.functions)
        return frozenset(part for function in functions for part in self._code(function))

    def _code_in(self, function: Function) -> list[object]:
        words = words_in(self._spelled(function)[1])
        return [self.id_of(function), *words & self.sources.macro_names(function.syntax.file.path)]

    def code_at(self, spans: Iterable[Span]) -> frozenset[object]:
        """`spans`, and the functions and macros that hold them."""
        found: set[object] = set()
        for span in spans:
            found |= {span, *self.sources.file(span.path).macros_at(span.start)}
            found.update(map(self.id_of, self._holding(span, self._defined_in(span.path))))
        return frozenset(found)

    def _by_page(self, functions: Iterable[Function]) -> _Pages:
        pages: _Pages = {}
        for function in functions:
            if where := self._spelled(function)[0]:
                for page in range(where.start // _PAGE, where.end // _PAGE + 1):
                    pages.setdefault((where.path, page), []).append((where, function))
        return pages

    @staticmethod
    def _holding(span: Span, pages: _Pages) -> list[Function]:
        return [function for where, function in pages.get((span.path, span.start // _PAGE), ()) if where.holds(span)]

    def view(self, function: Function, launch: Launch | None) -> View:
        if launch is None:
            instances = instantiated(self.sources, function) if function.template_parameters else []
            narrowest = min(instances, key=lambda instance: sum(type_.bits for type_ in instance), default=())
            return View(Flow(self.sources, function, {}).read_function(as_arguments(narrowest), ()), None)
        extents = {which: launch.extents(which) for which in ("grid", "block")}
        flow = Flow(self.sources, function, extents)
        return View(flow.read_function(launch.callee.template_arguments, launch.arguments), launch)

    def narrowed(self, kernel: Kernel) -> tuple[list[str], View] | None:
        """A library's template that leaves its index types to its users: their names, and the kernel with `int`."""
        function = kernel.function
        names = open_indices(kernel.views[0].trace) if function.is_kernel else []
        is_public = function.syntax.file.path.suffix not in UNITS
        hosts = (launch.trace.function for launch in kernel.launches)
        if not (names and is_public) or any(map(self._may_be_bound, (function, *self._callers_above(hosts)))):
            return None
        instance = [INT if parameter.name in names else UNKNOWN for parameter in function.template_parameters]
        return names, View(Flow(self.sources, function, {}).read_function(as_arguments(instance), ()), None)

    def _callers_above(self, functions: Iterable[Function]) -> list[Function]:
        """`functions`, and those that lead to them up to the first that may choose a type."""
        found = list(dict.fromkeys(functions))
        for function in found:
            if self._may_be_bound(function):
                break
            found += [trace.function for trace in self._calling(function) if trace.function not in found]
        return found

    def _may_be_bound(self, function: Function) -> bool:
        is_generic = any(parameter.is_type for parameter in function.template_parameters)
        is_common = len(self.sources.mentioning(function.name)) > _MAX_CALLING_FILES
        return not is_generic or is_common or bool(instantiated(self.sources, function))

    def launches_of(self, function: Function) -> list[Launch]:
        """Of a kernel and of its overloads."""
        if function.is_kernel:
            return self._named_launches(function.name, tuple(self.sources.reach(function)))
        return self._shaped_launches(function)

    def _launches_shaped(self, function: Function) -> list[Launch]:
        """CUTLASS's launchers run a struct's `operator()` on the grid that its `get_grid_shape` gives."""
        if function.name != "operator()":
            return []
        shapes = self._namesakes(function.syntax.file.path, "get_grid_shape")
        traces = (self.host(shape) for shape in shapes if shape.owner == function.owner)
        return [launch for trace in filter(None, traces) for launch in launches_shaped(trace, function)]

    def _launches_of(self, name: str, paths: tuple[Path, ...]) -> list[Launch]:
        traces = self.traces_naming(name, paths)
        return [launch for trace in traces for launch in self._launches(trace) if launch.callee.name == name]

    def traces_naming(self, name: str, paths: Sequence[Path]) -> list[Trace]:
        """The host functions that use a name, which they may do through a macro from another file."""
        sources = self.sources
        naming = [macro for path in paths for macro in sources.file(path).macros_naming.get(name, ())]
        # An unrelated file may have a macro of the same name, and a kernel too.
        users = [p for m in naming for p in sources.mentioning(m.name) if sources.are_joined(p, m.file.path)]
        using = (f for path in dict.fromkeys((*paths, *users)) for f in sources.declarations(path).naming.get(name, ()))
        return [trace for function in using if (trace := self.host(function))]

    def launched_at(self, site: Span) -> set[str]:
        """The kernels of a launch in the body of a macro, which may be handed a different one at each use."""
        sources, names = self.sources, self.sources.file(site.path).macros_at(site.start)
        paths = {path for name in names for path in sources.mentioning(name) if sources.are_joined(path, site.path)}
        functions = (function for path in sorted(paths) for function in sources.declarations(path).functions)
        launching = (f for f in functions if f.body and not f.is_kernel and re.search("<<<|[lL]aunch", f.body.text))
        launches = (launch for trace in filter(None, map(self.host, launching)) for launch in self._launches(trace))
        return {launch.callee.name for launch in launches if launch.spelled == site}

    def traces_holding(self, pieces: Iterable[Syntax]) -> list[Trace]:
        holders = (holder for piece in pieces for holder in (piece, *piece.ancestors()))
        owners = (self.sources.declarations(holder.file.path).definitions.get(holder) for holder in holders)
        return [trace for function in dict.fromkeys(owners) if function and (trace := self.host(function))]

    def users(self, spans: Iterable[Span], kernels: Sequence[Kernel], paths: Collection[Path]) -> list[Kernel]:
        """The kernels that reach the helpers, macros or fields in which `spans` lie."""
        found: dict[Kernel, None] = {}
        callers, pages = self._callers(tuple(kernels))
        for span in spans:
            macros = self.sources.file(span.path).macros_at(span.start)
            layout = layout_at(self.sources, span)
            if layout and (outside := [path for path in layout.paths if path not in paths]):
                name = layout.struct.name
                raise NoFix(f"{name} would change, and {outside[0].name} uses it from outside the given paths")
            found |= {k: None for k in kernels if layout and any(map(layout.is_held, k.views[0].trace.values))}
            for name in macros:
                seeing = (path for path in self.sources.mentioning(name) if span.path in self.sources.closure(path))
                if outside := [path for path in seeing if path not in paths]:
                    raise NoFix(f"{name} would change, and {outside[0].name} uses it from outside the given paths")
            naming = [f for name in macros for f in callers if re.search(rf"\b{name}\b", self._spelled(f)[1])]
            positions = {position for f in (*self._holding(span, pages), *naming) for position in callers[f]}
            found |= dict.fromkeys(kernels[position] for position in sorted(positions))
        return list(found)

    def _callers_among(self, kernels: Sequence[Kernel]) -> tuple[dict[Function, list[int]], _Pages]:
        """For each function, the positions of the kernels that run it."""
        callers: dict[Function, list[int]] = {}
        for position, kernel in enumerate(kernels):
            for function in kernel.views[0].trace.functions:
                callers.setdefault(function, []).append(position)
        return callers, self._by_page(callers)

    def _spelling(self, function: Function) -> tuple[Span | None, str]:
        span = function.syntax.span
        return span, self.sources.file(span.path).bare[span.start : span.end] if span else ""

    def instances(self, function: Function) -> list[Trace]:
        """A host function, read once for each choice of index types and structs that it is a template of."""
        if function not in self._instances:
            self._instances[function] = list(filter(None, [self.host(function)]))
            uses = self._uses(function) if any(p.is_type for p in function.template_parameters) else []
            if len(uses) <= _MAX_INSTANCES and any(widths_in(type_) for instance, _ in uses for type_ in instance):
                traces = (self._host(function, instance, calls) for instance, calls in uses)
                self._instances[function] = list(filter(None, traces))
        return self._instances[function]

    def _uses(self, function: Function) -> list[tuple[Instance, list[Call]]]:
        uses: dict[object, tuple[Instance, list[Call]]] = {}
        traces = (trace for caller in self._calling(function) for trace in self.instances(caller.function))
        for call in _calls_of(function, traces):
            passed = [argument.type for argument in call.arguments]
            instance = called_as(self.sources, function, call.callee.data.template_arguments, passed)
            uses.setdefault(tuple(map(widths_in, instance)), (instance, []))[1].append(call)
        for instance in instantiated(self.sources, function):
            uses.setdefault(tuple(map(widths_in, instance)), (instance, []))
        return list(uses.values())

    def _host(self, function: Function, instance: Instance = (), calls: list[Call] | None = None) -> Trace | None:
        """`calls` are those that make this instance."""

        @cache
        def callers(index: int) -> list[Call]:
            found = _calls_of(function, self._calling(function)) if calls is None else calls
            return [call for call in found if index < len(call.arguments)]

        def passed(index: int) -> list[Value]:
            return [call.arguments[index] for call in callers(index)]

        try:
            trace = Flow(self.sources, function, None).read_function(as_arguments(instance), ())
        except Exception as error:
            if not isinstance(error, Unreadable) or re.search("<<<|Launch", function.syntax.text):
                self._give_up(function, error)
            return None
        for index, parameter in enumerate(trace.parameters):
            for assigned in parameter.assignments[:1]:
                if assigned.origin.op is Op.SYMBOL:
                    assigned.origin.data.callers = partial(callers, index)
                    assigned.origin.data.sources = partial(passed, index)
        return trace

    def _traces_calling(self, function: Function) -> list[Trace]:
        """All of its callers. With too many to read, nothing is known: a few would pass for all."""
        is_common = len(self.sources.mentioning(function.name)) > _MAX_CALLING_FILES
        if is_common and not function.declared.has("static"):
            return []
        if len(paths := self.sources.reach(function)) > _MAX_CALLING_FILES:
            return []
        return self.traces_naming(function.name, paths)


def _calls_of(function: Function, traces: Iterable[Trace]) -> list[Call]:
    return [
        call
        for trace in traces
        for call in trace.calls
        if call.callee.op is Op.FUNCTION
        and call.callee.data.name == function.name
        and call.caller is not function
        and function.accepts(len(call.arguments))
    ]


def _shape(launch: Launch) -> tuple[object, ...]:
    """Launches that differ only in a constant or an element type are read once, unless a size's test parts them."""
    given = [*launch.callee.template_arguments, *launch.arguments]
    widths = tuple(widths_in(value.type) for value in given if value.op is Op.TYPE or value.type.struct)
    indices = tuple(value.type.bits for value in launch.arguments if value.type.kind is Kind.INTEGER)
    tests = tuple((c.statement, c.holds) for c in launch.call.conditions if _tests_width(c.value))
    grid = launch.grid.origin.syntax
    return launch.trace, grid and grid.compact, widths, indices, tests, _cuts(launch)


def _cuts(launch: Launch) -> frozenset[Span | None]:
    """Where the host may wrap an argument. Each such place needs an edit of its own."""

    def may_wrap(value: Value) -> bool:
        if value.op is Op.CAST:
            return value.args[0].type.kind is Kind.INTEGER and value.args[0].type.bits > 32
        return value.op is Op.MUL and all(factor.number is None for factor in value.args)

    integers = (value for value in launch.arguments if value.type.is_narrow)
    behind = ancestors(integers, lambda value: value.args if value.type.is_narrow else ())
    return frozenset(value.syntax.span for value in behind if value.type.is_narrow and value.syntax and may_wrap(value))


def _limits(launch: Launch) -> int:
    """How many sizes its branches keep small. `if (n < 1024)` hides what the launch in its `else` shows."""
    limits = (limit for c in launch.call.conditions for _, limit in orderings(c.value, c.holds))
    return sum((limit.number or 0) > 1 for limit in limits)


def _with_other_flags(kernel: Function, launches: Iterable[Launch], views: Iterable[View]) -> Iterator[Launch]:
    """A template's flag turns code on or off. Each value is read, and each mix of them where a fence may hang on it."""
    has_orders = _ORDERS.search(kernel.syntax.file.bare)

    def settings(launch: Launch) -> set[object]:
        given = zip(kernel.template_parameters, launch.callee.template_arguments, strict=False)
        flags = {parameter.syntax: value.number for parameter, value in given if value.number in (0, 1)}
        if has_orders:
            return {frozenset(flags.items())}
        return {(flag, value) for flag, value in flags.items() if re.search(r"\bbool\b", flag.text)}

    read = {setting for view in views if view.launch for setting in settings(view.launch)}
    for launch in launches:
        if not settings(launch) <= read:
            read |= settings(launch)
            yield launch


def _tests_width(test: Value) -> bool:
    limits = (limit for holds in (True, False) for _, limit in orderings(test, holds))
    return any((limit.number or 0) >= 2**30 for limit in limits)
