"""Finding where kernels are launched, and what each launch passes."""

import ast
import re
import sys
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from codemods.findings import Skipped
from codemods.groups import grouped
from codemods.limits import HOST_CALLS
from codemods.triton import tensors
from codemods.triton.folding import entries, give_name, is_spread, mapping
from codemods.triton.host import Arguments, Closure, Frame, Host
from codemods.triton.kernels import JitFunction, functions_named
from codemods.triton.modules import Module, Project, once_per_module
from codemods.triton.syntax import dotted
from codemods.triton.values import Condition, Op, Value, const

LAUNCH = re.compile(rb"\]\(|\.run\(|\[(?:\w*grid|\(|lambda)")
_GIVEN_GRID = re.compile(r" = [\w.]+\[(?:\w*grid|\(|lambda)")
_BOUND_TO_GRID = re.compile(r"(\w+)" + _GIVEN_GRID.pattern)
_DECORATOR = re.compile(rb"\n[ \t]*@[\w.]+")
_IMPORTED = re.compile(rb" import\b[ \t]*(\((?:#[^\r\n]*|[^)#])*\)|(?:\\\s*|[^\r\n\\]+)*)")


@dataclass(frozen=True, eq=False)
class Site:
    """A launch in the source."""

    module: Module
    scope: ast.AST
    call: ast.Call
    grid: ast.expr
    kernels: tuple[JitFunction, ...]
    """More than one where the kernel is picked at run time."""


@dataclass(eq=False)
class Launch:
    """What a kernel is given, in terms of the launching function's inputs."""

    kernel: JitFunction
    site: Site | None
    arguments: dict[str, Value]
    """Every parameter. One that the site does not show is a symbol."""
    grid: tuple[Value, ...] | None = None
    options: dict[str, Value] = field(default_factory=dict)
    """`num_warps` and its kin."""
    configs: list[dict[str, Value]] = field(default_factory=list)
    """Autotune configs. Each tuned parameter is a symbol in `arguments`."""
    conditions: list[Condition] = field(default_factory=list)
    variables: dict[str, Value] = field(default_factory=dict)
    """The names in scope at the site."""
    held: Value | None = None
    """What the site's grid comes to, before a function is called or missing axes are filled in."""


def mentioning(
    project: Project,
    pattern: re.Pattern[bytes],
    functions: Collection[JitFunction],
    may_use: Callable[[bytes, bytes], bool],
) -> list[Path]:
    """The files that match `pattern` and may mean one of `functions`. `may_use` can rule out any but its own."""
    found = set[Path]()
    holding = project.index.mentioning(pattern, {function.name for function in functions})
    for namesakes in grouped(list(functions), lambda function: [function.name]):
        paths, word = holding[namesakes[0].name], re.escape(namesakes[0].name.encode())
        found |= {function.module.path for function in namesakes}.intersection(paths)
        homes = [function.module.path for function in namesakes if not function.is_local]
        for path in (path for path in paths if path not in found):
            may_see, data = any(not _in_copies(project, home, path) for home in homes), project.files[path]
            if may_see and may_use(data, word):
                found.add(path)
    return sorted(found)


def _in_copies(project: Project, first: Path, second: Path) -> bool:
    """Whether two files lie in two packages of one name, each of which imports from itself."""
    one, other = project.index.package_of(first), project.index.package_of(second)
    return one is not None and other is not None and one.name == other.name and one != other


def _is_imported(data: bytes, word: bytes) -> bool:
    return any(map(re.compile(rb"\*|\b%s\b" % word).search, _IMPORTED.findall(data)))


def _as_member(word: bytes) -> bytes:
    return rb"\.(?<!\bself\.)(?<!\bcls\.)(?<!\)\.)%s\b(?! import|\.(?!run|fn))" % word


def may_import(data: bytes, word: bytes) -> bool:
    """Hundreds of files use a name such as `kernel` for something of their own, and need not be parsed."""
    return _is_imported(data, word) or re.search(_as_member(word), data) is not None


def _may_launch(data: bytes, word: bytes) -> bool:
    """Nor need those that only call it, as with `exp(x)` or `x.max()`, or that decorate with it."""
    is_imported = _is_imported(data, word)
    if is_imported and re.search(rb"%s\s+as\b" % word, data):
        return True
    held = (rb"%s\b(?<!\w%s)" % (word, word) if is_imported else _as_member(word)) + rb"(?!\()"
    return bool(re.search(held, data) and re.search(held, _DECORATOR.sub(b"", _IMPORTED.sub(b"", data))))


def find_sites(project: Project, kernels: Collection[JitFunction]) -> dict[JitFunction, list[Site]]:
    sites: dict[JitFunction, list[Site]] = {kernel: [] for kernel in kernels}
    for path in mentioning(project, LAUNCH, kernels, _may_launch):
        for site in _sites_in(project, path):
            for kernel in filter(sites.__contains__, site.kernels):
                sites[kernel].append(site)
    return sites


def _sites_in(project: Project, path: Path) -> list[Site]:
    if (module := project.module(path)) is None:
        project.skipped[path] = replace(project.skipped[path], unread=True)
        return []
    try:
        return [
            Site(module, scope, call, grid, tuple(functions_named(project, module, target, scope)))
            for call, scope, target, grid in _launch_calls(module)
        ]
    except Exception as error:
        project.skipped[path] = Skipped.after(error, path)
        return []


def _calls(module: Module, *hints: str) -> Iterator[tuple[ast.Call, ast.AST]]:
    """Each call that spans a line with one of `hints`, with its scope."""
    marked = [number for hint in hints for number, line in enumerate(module.source.lines, 1) if hint in line]
    marked = [*sorted(marked), sys.maxsize]
    pending: list[tuple[ast.AST, ast.AST]] = [(module.tree, module.tree)]
    while pending:
        node, scope = pending.pop()
        if isinstance(node, ast.Call):
            yield node, scope
        inner = node if isinstance(node, ast.FunctionDef) else scope
        for child in reversed(list(ast.iter_child_nodes(node))):
            if marked[bisect_left(marked, getattr(child, "lineno", 0))] <= getattr(child, "end_lineno", sys.maxsize):
                pending.append((child, inner))


@once_per_module
def _launch_calls(module: Module) -> list[tuple[ast.Call, ast.AST, ast.expr, ast.expr]]:
    """What looks like a launch, with its scope, its kernel and its grid."""
    found, text = [], module.source.text
    # A pattern that starts with a literal is found many times faster.
    launchers = {*_BOUND_TO_GRID.findall(text)} if _GIVEN_GRID.search(text) else set()
    for call, scope in _calls(module, "](", ".run(", *(f"{name}(" for name in launchers)):
        match call.func:
            case ast.Subscript(value=target, slice=grid):
                found.append((call, scope, target, grid))
            case ast.Name(id=name) if name in launchers and (bound := _bound_to_grid(module, scope, name)):
                found.append((call, scope, bound.value, bound.slice))
            case ast.Attribute(value=target, attr="run"):
                found += [(call, scope, target, keyword.value) for keyword in call.keywords if keyword.arg == "grid"]
    return found


def _bound_to_grid(module: Module, scope: ast.AST, name: str) -> ast.Subscript | None:
    """For `launcher = kernel[grid]`, if the launcher is only called, and its grid would come out the same then."""
    bindings = module.bindings(scope)
    match bindings.get(name):
        case [ast.Assign(targets=[ast.Name()], value=ast.Subscript() as bound)]:
            called = {node.func for node in ast.walk(scope) if isinstance(node, ast.Call)}
            reads = (
                n for n in ast.walk(scope) if isinstance(n, ast.Name) and n.id == name and isinstance(n.ctx, ast.Load)
            )
            inputs = (node.id for node in ast.walk(bound) if isinstance(node, ast.Name))
            is_rebound = any(own.lineno > bound.lineno for word in inputs for own in bindings.get(word, ()))
            return bound if called.issuperset(reads) and not is_rebound else None
    return None


def read_launches(project: Project, kernel: JitFunction, sites: Iterable[Site]) -> list[Launch]:
    """One launch for each site and each way it is reached; with no site, one of which nothing is known."""
    launches = [launch for site in sites for launch in _read_site(project, kernel, site)]
    return launches or [_bind(Host(project), kernel, None, ([], {}), Frame(kernel.module, kernel.module.tree))]


def _read_site(project: Project, kernel: JitFunction, site: Site) -> list[Launch]:
    found: list[Launch] = []

    def watch(call: ast.Call, frame: Frame) -> bool:
        if frame.depth:
            return False
        if call is site.call:
            found.append(_bind(host, kernel, site, host.arguments(call, frame), frame))
        elif call is caller:
            inner = host.enter(site.module, site.scope, host.arguments(call, frame))
            inner.conditions = list(frame.conditions)
            host.run(getattr(site.scope, "body", []), inner)
        return call in (site.call, caller) or isinstance(call.func, ast.Subscript)

    caller: ast.Call | None
    for caller, scope in _private_callers(site):  # noqa: B007 - `watch` reads it
        host = Host(project, watch)
        host.run(getattr(scope, "body", []), host.enter(site.module, scope))
    if not found:
        caller, host = None, Host(project, watch)
        frame = _enter_nested(host, site.module, site.scope)
        host.run(getattr(site.scope, "body", []), frame)
        if not found:
            # A launch in a lambda or a comprehension is never stepped through, and sees the names as they end up.
            watch(site.call, frame)
    return found


def _enter_nested(host: Host, module: Module, scope: ast.AST) -> Frame:
    """A frame for `scope` that also sees the variables of the function around it."""
    frame = host.enter(module, scope)
    outer = next((s for s in module.scopes.get(scope, ()) if isinstance(s, ast.FunctionDef)), None)
    if outer:
        around = host.enter(module, outer)
        around.depth = 1
        host.run(outer.body, around)
        frame.names = around.names | frame.names
    return frame


def _private_callers(site: Site) -> list[tuple[ast.Call, ast.AST]]:
    """The calls of a private launcher, which know more about its arguments than it does."""
    launcher = site.scope
    if not isinstance(launcher, ast.FunctionDef) or not launcher.name.startswith("_") or launcher.decorator_list:
        return []
    if site.module.scopes[launcher] != (site.module.tree,) or site.module.source.text.count(launcher.name + "(") < 2:
        return []
    calls = [
        (call, scope)
        for call, scope in _calls(site.module, launcher.name)
        if dotted(call.func) == launcher.name and scope is not launcher
    ]
    spread = any(isinstance(arg, ast.Starred) for call, _ in calls for arg in call.args)
    hidden = any(keyword.arg is None for call, _ in calls for keyword in call.keywords)
    return [] if spread or hidden else calls


def _bind(host: Host, kernel: JitFunction, site: Site | None, given: Arguments, frame: Frame) -> Launch:
    positional, keywords = given
    home = Frame(kernel.module, kernel.module.tree, depth=1)
    configs, heuristics = _tuning(host, kernel, home)
    tuned = {name for config in configs for name in config}
    open_names = [name for name in kernel.parameters if name not in {*keywords, *tuned, *heuristics}]
    arguments = _match_positions(open_names, positional, kernel)
    arguments |= {name: value for name, value in keywords.items() if name in kernel.parameters}
    spread = (
        site is None or any(keyword.arg is None for keyword in site.call.keywords) or any(map(is_spread, positional))
    )
    for name in kernel.parameters:
        if name not in arguments:
            default = host.value(kernel.defaults[name], home) if name in kernel.defaults and name not in tuned else None
            arguments[name] = default if default and not spread else host.symbol(name)
            if arguments[name] is not default:
                arguments[name].data.default = default
    options = {name: value for name, value in keywords.items() if name not in kernel.parameters}
    for name, rule in heuristics.items():
        if value := host.call(rule, ([mapping(arguments)], {}), Frame(frame.module, frame.scope)):
            (arguments if name in kernel.parameters else options)[name] = value
    for name, value in arguments.items():
        give_name(value, name)
    held = host.value(site.grid, frame) if site else None
    grid = _grid(host, held, arguments, frame) if held else None
    if host.is_exhausted:
        reason = f"{kernel.name} is read in part: the helpers of a launch make over {HOST_CALLS:,} calls"
        host.project.skipped[kernel.id] = Skipped(kernel.module.path, kernel.node.lineno, reason, kernel=kernel.name)
    return Launch(kernel, site, arguments, grid, options, configs, list(frame.conditions), dict(frame.names), held)


def _match_positions(names: list[str], values: list[Value], kernel: JitFunction) -> dict[str, Value]:
    """Pair positional arguments with parameters, working out how many each `*x.stride()` fills."""
    spreads = [value for value in values if is_spread(value)]
    required = [name for name in names if name not in kernel.defaults]
    count, extra = divmod(len(required) - len(values) + len(spreads), len(spreads) or 1)
    if spreads and not extra and count > 0 and all(s.args and s.args[0].op in (Op.STRIDES, Op.SHAPE) for s in spreads):
        for spread in spreads:
            tensors.set_rank(spread.args[0].args[0].data, count)
        values = [item for v in values for item in (tensors.sequence(v.args[0]) or [] if is_spread(v) else [v])]
    known = next((i for i, value in enumerate(values) if is_spread(value)), len(values))
    return dict(zip(names, values[:known], strict=False))


def _tuning(host: Host, kernel: JitFunction, home: Frame) -> tuple[list[dict[str, Value]], dict[str, Closure]]:
    """Autotune configs and heuristics, also behind a project's own wrappers that take the same arguments."""
    configs: list[dict[str, Value]] = []
    heuristics: dict[str, Closure] = {}
    for wrapper in reversed(kernel.wrappers):
        if not isinstance(wrapper, ast.Call):
            continue
        name, keywords = dotted(wrapper.func).lower(), {k.arg: k.value for k in wrapper.keywords}
        first = keywords.get("configs") or keywords.get("values") or next(iter(wrapper.args), None)
        if first and "heuristic" in name:
            rules = entries(host.value(first, home))
            heuristics = {k: v.data for k, v in rules.items() if isinstance(v.data, Closure)} | heuristics
        elif first and ("configs" in keywords or "tune" in name):
            configs = [found for item in tensors.sequence(host.value(first, home)) or () if (found := entries(item))]
    return configs, heuristics


def _grid(host: Host, value: Value, arguments: dict[str, Value], frame: Frame) -> tuple[Value, ...] | None:
    if isinstance(value.data, Closure):
        result = host.call(value.data, ([mapping(arguments)], {}), Frame(frame.module, frame.scope))
        return _grid(host, result, arguments, frame) if result and result.op is not Op.FUNCTION else None
    if value.op is Op.MERGE:
        first, second = (_grid(host, arm, arguments, frame) for arm in value.args[1:])
        if first and second:
            return tuple(Value(Op.MERGE, (value.args[0], a, b)) for a, b in zip(first, second, strict=True))
        return None
    axes = tensors.sequence(value)
    return (*axes, const(1), const(1))[:3] if axes and not any(map(is_spread, axes)) else None
