"""The offsets and grid axes of a kernel that a request is about."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from codemods.core.wraps import Wraps
from codemods.findings import Oversize
from codemods.ignores import ignored_in_python
from codemods.request import Request
from codemods.triton.analysis import Kernel
from codemods.triton.launches import Site
from codemods.triton.observed import Observed, judge
from codemods.triton.overflows import Overflows
from codemods.triton.ranked import find_overflows, in_order, oversized, widths_of
from codemods.triton.values import Value, written

OFFSET_RULE, GRID_RULE = "int64-offsets", "grid-stride"


def wanted_overflows(kernel: Kernel, request: Request) -> Overflows:
    """With those that comments ignore."""
    if request.launches is not None:
        return _observed_overflows(kernel, request.launches.get(kernel.function.id, ()))
    return find_overflows(kernel, request.model, request.possible, _is_cured_whole(kernel, request))


def lifted_overflows(kernel: Kernel, request: Request) -> Overflows:
    """Once its grid has no limit."""
    return find_overflows(kernel, replace(request.model, lifts_grid=True), request.possible, request.whole)


def wanted_axes(kernel: Kernel, request: Request) -> dict[Site, list[Oversize]]:
    if request.launches is not None:
        found = _observed_axes(kernel, request.launches.get(kernel.function.id, ()))
    else:
        found = oversized(kernel, request.model, request.possible or _is_cured_whole(kernel, request))
    return _heeded_sites(kernel, found, request)


def heeded(overflows: Overflows, request: Request) -> Overflows:
    """Without those that comments ignore."""

    def is_ignored(start: Value) -> bool:
        node, function = written(start)
        return ignored_in_python(OFFSET_RULE, overflows.kernel.function, function.module, node.lineno)

    ignored = list(filter(is_ignored, overflows.starts)) if request.ignores else []
    return overflows.without(ignored) if ignored else overflows


def _is_cured_whole(kernel: Kernel, request: Request) -> bool:
    if not request.whole or kernel.function.id in request.touched:
        return request.whole
    starts = heeded(find_overflows(kernel, request.model, request.possible), request).starts
    if any(written(start)[1].module.path in request.paths for start in starts):
        return True
    return bool(_heeded_sites(kernel, oversized(kernel, request.model, request.possible), request))


def _heeded_sites(kernel: Kernel, found: Mapping[Site, list[Oversize]], request: Request) -> dict[Site, list[Oversize]]:
    def is_wanted(site: Site) -> bool:
        ignored = request.ignores and ignored_in_python(GRID_RULE, kernel.function, site.module, site.call.lineno)
        return site.module.path in request.paths and not ignored

    return {site: axes for site, axes in found.items() if is_wanted(site)}


def _observed_overflows(kernel: Kernel, launches: Sequence[Observed]) -> Overflows:
    wraps, widths = Wraps[Value](), widths_of(kernel)
    for observed in launches:
        found = judge(kernel.flow, observed.arguments)
        wraps.add(found.risks)
        widths = replace(widths, launches=[*widths.launches, (found.launch, found.launch.search.program)])
    return in_order(widths, wraps)


def launch_number(kernel: Kernel, observed: Observed) -> int | None:
    """Which of the kernel's launches it is. Unlike a line, that outlasts an edit."""
    path, line = observed.site
    for number, launch in enumerate(kernel.launches):
        site = launch.site
        if site and site.module.path == path and site.call.lineno <= line <= (site.call.end_lineno or 0):
            return number
    return None


def _observed_axes(kernel: Kernel, launches: Sequence[Observed]) -> dict[Site, list[Oversize]]:
    found: dict[Site, dict[int, Oversize]] = {}
    for observed in launches:
        if observed.number is not None and (site := kernel.launches[observed.number].site):
            found.setdefault(site, {}).update((own.axis, own) for own in observed.oversized if own.axis)
    return {site: [axes[axis] for axis in sorted(axes)] for site, axes in found.items() if axes}
