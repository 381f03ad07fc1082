"""A project's kernels with their launches and value flow: what every Triton rule starts from."""

import ast
import re
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from codemods.findings import Skipped
from codemods.groups import grouped
from codemods.limits import TRITON_VALUES
from codemods.patches import KernelId
from codemods.triton.addresses import Addresses
from codemods.triton.flow import Flow
from codemods.triton.kernels import JitFunction, find_function, functions_named, is_language, jit_functions
from codemods.triton.launches import LAUNCH, Launch, Site, find_sites, may_import, mentioning, read_launches
from codemods.triton.modules import Project
from codemods.triton.syntax import dotted
from codemods.triton.tracer import trace

_Reading = TypeVar("_Reading")
_JIT = re.compile(rb"jit\b")


@dataclass(frozen=True, eq=False)
class Kernel:
    flow: Flow
    launches: list[Launch]
    addresses: Addresses
    is_unused: bool
    """Every launch of it is in a private function that nothing calls."""

    @property
    def function(self) -> JitFunction:
        return self.flow.kernel


def may_hold_kernels(data: bytes) -> bool:
    return b"triton" in data or b"tl." in data


def prepare_for_many(project: Project) -> None:
    for pattern in (_JIT, LAUNCH):
        project.index.prepare(pattern, _JIT)


def kernels_in(project: Project, paths: Collection[Path], elsewhere: Container[Path] = ()) -> list[Kernel]:
    """The kernels in `paths`, and those in the rest of the project, less `elsewhere`, that call a helper in `paths`."""
    modules = [project.module(path) for path in paths if may_hold_kernels(project.files[path])]
    inside = [function for module in modules if module for function in jit_functions(module).values()]
    reaching, fresh = dict.fromkeys(inside), set(inside)
    while fresh:
        naming = mentioning(project, _JIT, fresh, may_import)
        nearby = (project.module(path) for path in naming if path not in elsewhere)
        others = (f for module in nearby if module for f in jit_functions(module).values() if f not in reaching)
        fresh = {function for function in others if _names_any(project, function, fresh)}
        reaching |= dict.fromkeys(sorted(fresh, key=lambda function: function.id))
    sites = find_sites(project, reaching)
    flows: dict[JitFunction, Flow] = {}
    failed, uncalled = list[JitFunction](), set(reaching)
    # Callers mostly stand below their helpers. A helper is traced on its own only if that could reach further ones.
    for function in sorted(reaching, key=lambda function: bool(sites[function]))[::-1]:
        if sites[function] or function in uncalled or _names_any(project, function, uncalled):
            flows |= _each(project, [function], lambda f: trace(project, f, TRITON_VALUES))
            if function in flows:
                uncalled.difference_update(f for f in flows[function].functions if f is not function)
            else:
                failed.append(function)
    for function in failed:
        # A helper that cannot be read is listed through its caller.
        if not sites[function] and any(_names_any(project, f, {function}) for f in failed if f is not function):
            del project.skipped[function.id]
    roots = [f for f in reaching if f in flows and (sites[f] or f in uncalled)]
    return list(
        _each(project, roots, lambda f: _kernel(project, flows[f], read_launches(project, f, sites[f]))).values()
    )


def _names_any(project: Project, function: JitFunction, wanted: set[JitFunction]) -> bool:
    named = (node for node in function.nodes if isinstance(node, ast.Call))
    callees = {
        dotted(call.func): call.func
        for call in named
        if not is_language(function.module, dotted(call.func).partition(".")[0])
    }
    return any(
        not wanted.isdisjoint(functions_named(project, function.module, callee, function.node))
        for callee in callees.values()
    )


def kernel_named(project: Project, kernel: KernelId) -> Kernel | None:
    """None if it is gone, or cannot be read."""

    def read(function: JitFunction) -> Kernel:
        # A patch adds to a kernel, which must not take it past the limit.
        flow = trace(project, function, 2 * TRITON_VALUES)
        return _kernel(project, flow, read_launches(project, function, find_sites(project, [function])[function]))

    function = find_function(project, kernel)
    return _each(project, [function], read).get(function) if function else None


def sharing_code(
    kernels: Sequence[Kernel], edited: Mapping[Kernel, set[JitFunction]], or_launches: bool = False
) -> list[list[Kernel]]:
    """The keys of `edited`, each grouped with every kernel that calls a function whose text its fix changes.

    With `or_launches`, those that one launch picks from are grouped too.
    """
    changed = set[JitFunction]().union(*edited.values())

    def ties(kernel: Kernel) -> set[object]:
        launches = kernel.launches if or_launches and kernel in edited else ()
        return {*changed.intersection(kernel.flow.functions), *(own.site.call for own in launches if own.site)}

    groups = grouped(kernels, ties)
    return [group for group in groups if any(kernel in edited for kernel in group)]


def _kernel(project: Project, flow: Flow, launches: list[Launch]) -> Kernel:
    is_unused = all(launch.site and _is_never_called(project, launch.site) for launch in launches)
    return Kernel(flow, launches, Addresses(flow, launches), is_unused)


def _is_never_called(project: Project, site: Site) -> bool:
    """Whether a launch is in a private function that nothing else names."""
    launcher, module = site.scope, site.module
    if not isinstance(launcher, ast.FunctionDef) or not launcher.name.startswith("_") or launcher.decorator_list:
        return False
    if module.scopes[launcher] != (module.tree,) or len(re.findall(rf"\b{launcher.name}\b", module.source.text)) > 1:
        return False
    word = re.compile(rb"\b%s\b" % launcher.name.encode())
    others = (data for path, data in project.files.items() if path != module.path and launcher.name.encode() in data)
    return not any(map(word.search, others))


def _each(
    project: Project, functions: Iterable[JitFunction], read: Callable[[JitFunction], _Reading]
) -> dict[JitFunction, _Reading]:
    readings = {}
    for function in functions:
        try:
            readings[function] = read(function)
        except Exception as error:
            give_up_on(project, function, error)
    return readings


def give_up_on(project: Project, function: JitFunction, error: Exception) -> None:
    project.skipped[function.id] = Skipped.after(error, function.module.path, function.node.lineno, function.name)
