"""What has to change with one of PyTorch's 32-bit accessors, since no accessor converts to a wider one."""

from collections.abc import Iterable, Iterator

from codemods.cuda.analysis import Analysis, Kernel
from codemods.cuda.declarations import Function
from codemods.cuda.references import namesakes, require_known_launches, require_only_calls
from codemods.cuda.syntax import Syntax
from codemods.cuda.types import Resolver
from codemods.cuda.values import PASSING, Op, Trace, Value, ancestors
from codemods.patches import NoFix


def accessors_of(analysis: Analysis, kernel: Kernel) -> tuple[set[Syntax], list[Trace]]:
    """Where their widths are spelled, for a kernel and those that share one with it, and the code that uses them."""
    group, spelled, traces = [kernel], set[Syntax](), list[Trace]()
    for member in group:
        if not member.function.is_kernel or not (launches := require_known_launches(analysis, member.function)):
            raise NoFix(f"{member.function.name} takes a 32-bit accessor, and no launch of it is in sight")
        views = [analysis.view(member.function, launch).trace for launch in launches]
        values = _narrow_accessors(views)
        spelled.update(_spellings(analysis, values))
        traces += [*views, *(launch.trace for launch in launches)]
        homes = {syntax.file.path for syntax in spelled}
        files = analysis.sources.mentioning("__global__")
        seeing = [path for path in files if not homes.isdisjoint(analysis.sources.closure(path))]
        for other in analysis.kernels_in(seeing):
            held = _narrow_accessors(view.trace for view in other.views) if other not in group else []
            if any(value.type.accessor and value.type.accessor.spelled in spelled for value in held):
                group.append(other)
    return spelled, traces


def _narrow_accessors(traces: Iterable[Trace]) -> list[Value]:
    def behind(value: Value) -> Iterable[Value]:
        return value.data.sources() if value.op is Op.SYMBOL and value.type.accessor else value.args

    values = ancestors((value for trace in traces for value in trace.values), behind)
    return [value for value in values if value.type.accessor and value.type.accessor.index.is_narrow]


def _spellings(analysis: Analysis, values: list[Value]) -> Iterator[Syntax]:
    functions: set[Function] = set()
    for value in values:
        assert value.type.accessor is not None
        is_copied = value.op is Op.ASSIGN and not value.args[0].type.accessor
        is_passed_in = value.op is Op.SYMBOL and not value.data.sources()
        if is_copied or is_passed_in or value.op not in (*PASSING, Op.OFFSET, Op.MERGE, Op.SYMBOL):
            raise NoFix("a 32-bit accessor is made in a place that is not read")
        yield value.type.accessor.spelled
        if value.op is Op.ASSIGN and value.data.function:
            functions.add(value.data.function)
    for function in functions:
        if not function.is_kernel:
            require_only_calls(analysis, function)
        for prototype in (other for other in namesakes(analysis, function) if other.body is None):
            resolver = Resolver(analysis.sources, prototype.syntax)
            accessors = (resolver.of(item, {}).accessor for item in (prototype.declared, *prototype.parameters))
            yield from (accessor.spelled for accessor in accessors if accessor and accessor.index.is_narrow)
