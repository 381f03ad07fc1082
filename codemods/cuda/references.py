"""Whether a function's signature can change: every use of its name has to be one that is understood."""

import re
from collections.abc import Collection

from codemods.cuda.analysis import Analysis
from codemods.cuda.declarations import Function
from codemods.cuda.files import File
from codemods.cuda.launches import Launch, Passing
from codemods.cuda.values import Op, Value, ancestors
from codemods.patches import NoFix

_QUERIES = re.compile(r"FuncSet|FuncGet|Occupancy|SHARED_MEMORY_LIMIT")


def namesakes(analysis: Analysis, function: Function) -> list[Function]:
    """Its prototypes, instantiations, specialisations and overloads, and itself."""
    sources, home = analysis.sources, function.syntax.file.path
    is_operator = not function.name.isidentifier()
    paths = [p for p in sources.mentioning("operator") if sources.are_joined(home, p)] if is_operator else []
    files = map(sources.declarations, paths or sources.reach(function))
    found = (other for file in files for other in file.names.get(function.name, ()) if isinstance(other, Function))
    return [other for other in found if (other.owner, other.is_kernel) == (function.owner, function.is_kernel)]


def require_only_calls(analysis: Analysis, function: Function) -> None:
    is_constructor = function.name == function.owner
    for path in [] if is_constructor else analysis.sources.reach(function):
        file = analysis.sources.file(path)
        for offset in file.mentions(function.name):
            if not re.compile(r"\s*(?:<[^;(){}]*>\s*)?\(").match(file.bare, offset + len(function.name)):
                raise NoFix(f"{function.name} is also used as a pointer, at {path.name}:{file.line(offset)}")


def require_known_launches(analysis: Analysis, kernel: Function, together: Collection[str] = ()) -> list[Launch]:
    """All the launches of a kernel and its overloads. `together` names the kernels that change in the same way."""
    launches, sources = analysis.launches_of(kernel), analysis.sources
    if any(launch.passing is Passing.UNSEEN for launch in launches):
        raise NoFix("it is launched by a function that is not read")
    for site in {launch.spelled for launch in launches}:
        if others := sorted(analysis.launched_at(site) - {kernel.name, *together}) if site else []:
            raise NoFix(f"it is launched by a macro that launches {others[0]} too")
    paths = sources.reach(kernel)
    calls = (call for trace in analysis.traces_naming(kernel.name, paths) for call in trace.calls)
    asked = (v for call in calls if _QUERIES.search(call.syntax.text[:80]) for v in ancestors(call.arguments))
    named = [*(launch.named for launch in launches), *(value for value in asked if value.op is Op.FUNCTION)]
    known = [value.syntax and value.syntax.last_name for value in named]
    known += [other.declared.identifier for other in namesakes(analysis, kernel)]
    understood = {(span.path, span.start) for syntax in known if syntax and (span := syntax.span)}
    for path in paths:
        for offset in sources.file(path).mentions(kernel.name):
            file = sources.file(path)
            if (path, offset) in understood or _only_queried(analysis, file, offset):
                continue
            if not _only_identifies(analysis, file, offset):
                place = f"{path.name}:{file.line(offset)}"
                raise NoFix(f"{kernel.name} is used at {place} in a way that is not read as a launch")
    held = [value for launch in launches for value in ancestors([launch.kernel])]
    if any(_is_typed_pointer(v) or (v.op is Op.FUNCTION and v.data.name != kernel.name) for v in held):
        raise NoFix("it is launched through a pointer, whose type other kernels may share")
    return launches


def _only_queried(analysis: Analysis, file: File, offset: int) -> bool:
    """A kernel is the first argument of a macro, and each definition at most sets or gets an attribute with it."""
    use = re.search(r"\b(\w+)\s*\([\s(]*$", file.bare[max(offset - 120, 0) : offset])
    files = map(analysis.sources.file, analysis.sources.closure(file.path))
    macros = [macro for header in files for macro in header.macros.get(use[1], ())] if use else []
    for macro in macros:
        if not macro.parameters or not macro.parameters[0].isidentifier():
            return False
        name, body = macro.parameters[0], macro.file.bare[macro.start : macro.end]
        queries = re.findall(rf"Func[SG]etAttribute\s*\(\s*{name}\s*,", body)
        if len(re.findall(rf"\b{name}\b", body)) > len(queries):
            return False
    return bool(macros)


def _only_identifies(analysis: Analysis, file: File, offset: int) -> bool:
    """A kernel's address is returned as `void*` to find its node in a graph, by code that launches nothing with it."""
    if not re.search(r"return\s*\(\s*(?:const\s+)?void\s*\*\s*\)\s*&?$", file.bare[max(offset - 60, 0) : offset]):
        return False
    functions = analysis.sources.declarations(file.path).functions
    holders = [f for f in functions if (span := f.syntax.span) and span.start <= offset < span.end]
    users = [analysis.sources.file(path) for holder in holders for path in analysis.sources.mentioning(holder.name)]
    return bool(users) and not any(re.search(r"Launch\w*Kernel|AddKernelNode", user.bare) for user in users)


def _is_typed_pointer(value: Value) -> bool:
    if value.op is not Op.ASSIGN or not value.data.declared or value.data.deduced:
        return False
    return "void" not in value.data.declared.declaration["type"].text or bool(value.data.declared.layer("function"))
