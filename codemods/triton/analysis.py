"""A project's kernels with their launches and value flow: what every Triton rule starts from."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from codemods.findings import Skipped
from codemods.patches import KernelId
from codemods.triton.addresses import Addresses
from codemods.triton.flow import Flow, trace
from codemods.triton.kernels import JitFunction, find_function, jit_functions
from codemods.triton.launches import Launch, find_sites, mentioning, read_launches
from codemods.triton.modules import Project

_JIT = re.compile(rb"\bjit\b")


@dataclass(frozen=True, eq=False)
class Kernel:
    flow: Flow
    launches: list[Launch]
    addresses: Addresses

    @property
    def function(self) -> JitFunction:
        return self.flow.kernel


def kernels_in(project: Project, paths: Collection[Path]) -> list[Kernel]:
    """The kernels in `paths`, and those elsewhere in the project that call a helper in `paths`."""
    modules = [project.module(path) for path in paths if b"triton" in project.files[path] or b"tl." in project.files[path]]
    inside = [function for module in modules if module for function in jit_functions(module).values()]
    flows = _trace_all(project, inside)
    reaching, fresh = set(inside), inside
    while fresh:
        others = (f for module in mentioning(project, _JIT, {f.name for f in fresh}) for f in jit_functions(module).values())
        flows |= _trace_all(project, [function for function in others if function not in flows])
        fresh = [f for f, flow in flows.items() if f not in reaching and not reaching.isdisjoint(flow.functions)]
        reaching.update(fresh)
    helpers = {helper for flow in flows.values() for helper in flow.functions if helper is not flow.kernel}
    sites = find_sites(project, reaching)
    roots = [f for f in flows if f in reaching and (sites[f] or f not in helpers)]
    return [_kernel(flows[function], read_launches(project, function, sites[function])) for function in roots]


def kernel_named(project: Project, kernel: KernelId) -> Kernel | None:
    function = find_function(project, kernel)
    if function is None:
        return None
    return _kernel(trace(project, function), read_launches(project, function, find_sites(project, [function])[function]))


def _kernel(flow: Flow, launches: list[Launch]) -> Kernel:
    return Kernel(flow, launches, Addresses(flow, launches))


def _trace_all(project: Project, functions: list[JitFunction]) -> dict[JitFunction, Flow]:
    flows = {}
    for function in functions:
        try:
            flows[function] = trace(project, function)
        except RecursionError:
            path = function.module.path
            project.skipped[path] = Skipped(path, function.node.lineno, f"{function.name} is too deeply nested")
    return flows
