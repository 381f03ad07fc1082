"""grid-stride: a launch fails once its grid passes 65,535 on y or z.

The fix caps the grid and loops inside the kernel, so that it stays one launch, as a CUDA graph needs.
"""

import ast
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from codemods.core.integers import GRID_YZ_LIMIT
from codemods.findings import Finding, Oversize
from codemods.ignores import ignored_in_python
from codemods.messages import AXES, grid_finding
from codemods.patches import Candidate, Edit, NoFix, Patch, compose
from codemods.request import Request
from codemods.triton import int64_offsets
from codemods.triton.analysis import Kernel, kernel_named, sharing_code
from codemods.triton.grid_caps import Cap, cap_grid
from codemods.triton.grid_loop import Loop, name_axes
from codemods.triton.grid_reads import Redirect
from codemods.triton.kernels import JitFunction
from codemods.triton.launches import Site
from codemods.triton.modules import Project
from codemods.triton.passing import keeps_compiled_kernel
from codemods.triton.protocols import may_wait
from codemods.triton.ranked import find_overflows, requested_oversized
from codemods.triton.signatures import add_arguments, add_parameters
from codemods.triton.templates import is_template
from codemods.triton.values import Op

RULE = "grid-stride"
_SPECIAL_REGISTERS = re.compile(r"%n?(?:ctaid|clusterid)")


@dataclass(frozen=True)
class _Rewrite:
    kernel: Kernel
    caps: list[Cap]
    loop: Loop
    redirect: Redirect

    @property
    def functions(self) -> set[JitFunction]:
        return {self.kernel.function, *(helper for helper, needs in self.redirect.helpers.items() if needs)}


def run(project: Project, kernels: Sequence[Kernel], request: Request) -> Iterator[Patch]:
    findings: dict[Kernel, list[Finding]] = {}
    rewrites: dict[Kernel, _Rewrite] = {}
    for kernel in kernels:
        everywhere = requested_oversized(kernel, request)
        found = {site: axes for site, axes in everywhere.items() if _is_wanted(kernel, site, request)}
        if not found:
            continue
        try:
            rewrites[kernel] = _plan(project, kernel, found, request)
            findings[kernel] = _findings(kernel, found, None)
        except NoFix as reason:
            yield Patch(RULE, tuple(_findings(kernel, found, str(reason))), (kernel.function.id,), ())
    for group in sharing_code(kernels, {kernel: rewrite.functions for kernel, rewrite in rewrites.items()}):
        own = [rewrites[kernel] for kernel in group if kernel in rewrites]
        candidates = request.wanted(_candidates(project, own, kernels, request))
        listed = tuple(finding for kernel in group for finding in findings.get(kernel, ()))
        changes = frozenset(function.id for rewrite in own for function in rewrite.functions)
        yield Patch(RULE, listed, tuple(k.function.id for k in group), candidates, changes=changes)


def _is_wanted(kernel: Kernel, site: Site, request: Request) -> bool:
    ignored = request.ignores and ignored_in_python(RULE, kernel.function, site.module, site.call.lineno)
    return site.module.path in request.paths and not ignored


def _findings(kernel: Kernel, found: Mapping[Site, Sequence[Oversize]], no_fix: str | None) -> list[Finding]:
    places = ((site.module.source.place(site.call), axes) for site, axes in found.items())
    return [replace(grid_finding(RULE, place, kernel.function.name, axes), no_fix=no_fix) for place, axes in places]


def _refuse_unsafe(kernel: Kernel, sites: Sequence[Site]) -> None:
    calls = [value for value in kernel.flow.values if value.op is Op.OPAQUE]
    if may_wait(kernel):
        raise NoFix("its blocks wait for one another, which could deadlock if one ran several in turn")
    if any("launch_dependents" in str(value.data) for value in calls):
        raise NoFix("it signals a dependent launch, which a loop would do before its work is done")
    if any(isinstance(v.data, str) and _SPECIAL_REGISTERS.search(v.data) for v in kernel.flow.values):
        raise NoFix("it reads the grid in inline assembly")
    if any(len(site.kernels) > 1 for site in sites):
        raise NoFix("the launch picks its kernel at run time")
    if any(launch.site and keeps_compiled_kernel(launch.site) for launch in kernel.launches):
        raise NoFix("the compiled kernel is kept for later launches, which an added parameter would break")
    if kernel.function.language is None:
        raise NoFix("its file does not import triton.language under a name")


def _plan(project: Project, kernel: Kernel, found: Mapping[Site, Sequence[Oversize]], request: Request) -> _Rewrite:
    sites = {site: [item.axis for item in axes] for site, axes in found.items()}
    _refuse_unsafe(kernel, list(sites))
    launches = {launch.site: launch for launch in kernel.launches}
    caps = [cap_grid(launches[site], axes, [s for s in sites if sites[s] == axes]) for site, axes in sites.items()]
    formulas = {axis: count.formula for cap in caps for axis, count in cap.counts.items()}
    if any(count.formula != formulas[axis] for cap in caps for axis, count in cap.counts.items()):
        raise NoFix("its launches divide that axis by different tile sizes")
    axes = name_axes(list(kernel.flow.functions), formulas)
    names = {("program_id", a.number): a.pid for a in axes} | {("num_programs", a.number): a.count for a in axes}
    redirect = Redirect(project, names)
    used = redirect.visit(kernel.function, is_kernel=True)
    rewrite = _Rewrite(kernel, caps, Loop(kernel.function, axes, used, is_template(project, kernel)), redirect)
    reads = {
        value.syntax for value in kernel.flow.values if value.op in (Op.PID, Op.PROGRAMS) and value.data in formulas
    }
    if reads and not redirect.replaced:
        raise NoFix("it reads the grid in a way that cannot be followed")
    if outside := [function for function in rewrite.functions if function.module.path not in request.paths]:
        raise NoFix(f"{outside[0].name} in {outside[0].module.path.name} has to change, and is outside the given paths")
    if not rewrite.loop.fits_in_place and not rewrite.loop.allows_helper:
        obstacle = "its source is rewritten at run time" if rewrite.loop.is_template else "it is nested too deep"
        raise NoFix(f"it returns early or reassigns a parameter, and cannot be given a helper, since {obstacle}")
    if reason := int64_offsets.unfixed_once_lifted(kernel, request):
        raise NoFix(f"a longer grid would make an offset wrap that has no fix: {reason}")
    return rewrite


def _candidates(
    project: Project, rewrites: Sequence[_Rewrite], kernels: Sequence[Kernel], request: Request
) -> Iterator[Candidate]:
    axes = " and ".join(AXES[axis] for axis in sorted({a.number for rewrite in rewrites for a in rewrite.loop.axes}))
    unlimited = replace(request.model, lifts_grid=True)
    at_risk = [r.kernel for r in rewrites if find_overflows(r.kernel, unlimited, request.possible).risks]
    for only_if_needed in (False, True)[: 1 + all(rewrite.loop.allows_helper for rewrite in rewrites)]:
        # Kernels that share a helper or a grid function each ask for the same edit to it.
        edits = list(dict.fromkeys(edit for rewrite in rewrites for edit in _edits(rewrite, only_if_needed)))
        try:
            sources = project.edited_sources(edits)
        except ValueError:
            return
        looped = project.replaced(sources) if at_risk else project
        casts = [edit for kernel in at_risk for edit in _exposed(looped, kernel, kernels, request)]
        summary = (
            f"a loop over {axes}" + ", only in launches that need it" * only_if_needed + ", and casts" * bool(casts)
        )
        texts = {edit.path: looped.source(edit.path).text for edit in casts} | {s.path: s.text for s in sources}
        yield Candidate(summary, compose(edits, casts, texts))


def _edits(rewrite: _Rewrite, only_if_needed: bool) -> Iterator[Edit]:
    loop = rewrite.loop
    # A launch that kpatch cannot see passes no count, and gets one trip.
    yield add_parameters(rewrite.kernel.function, {axis.parameter: "None" for axis in loop.axes})
    in_place = loop.fits_in_place and not only_if_needed and (loop.is_short or not loop.allows_helper)
    opening, *rest = loop.in_place() if in_place else loop.through_helper(only_if_needed)
    yield from (opening, *rest[:-1], *rewrite.redirect.edits(), *rest[-1:])
    for cap in rewrite.caps:
        counts = {axis.parameter: cap.counts[axis.number].argument for axis in loop.axes if axis.number in cap.counts}
        if only_if_needed:
            counts = {
                name: f"{_tight(text)} if {_tight(text)} > {GRID_YZ_LIMIT} else None" for name, text in counts.items()
            }
        yield from (*cap.edits, add_arguments(cap.site.module.source, cap.site.call, counts))


def _tight(text: str) -> str:
    return f"({text})" if isinstance(ast.parse(text, mode="eval").body, ast.IfExp | ast.BoolOp | ast.Compare) else text


def _exposed(looped: Project, kernel: Kernel, kernels: Sequence[Kernel], request: Request) -> Sequence[Edit]:
    """Casts for the offsets that only wrap now that the grid's limit no longer holds them down."""
    patched = kernel_named(looped, kernel.function.id)
    assert patched is not None
    shared = request.shared.union(f.id for other in kernels if other is not kernel for f in other.flow.functions)
    return int64_offsets.casts_within(patched, {f for f in patched.flow.functions if f.id not in shared}, request)
