"""grid-stride: a launch fails once its grid passes 65,535 on y or z.

The fix loops over the axis inside the kernel, or folds it into x. Either stays one launch, as a CUDA graph needs.
"""

import ast
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache

from codemods.findings import Finding, Oversize
from codemods.groups import grouped
from codemods.messages import AXES, grid_finding
from codemods.patches import Candidate, Edit, KernelId, NoFix, Patch, compose
from codemods.request import Form, GridForm, Request
from codemods.triton import int64_offsets
from codemods.triton.analysis import Kernel, kernel_named
from codemods.triton.grid_axes import name_axes
from codemods.triton.grid_caps import HOLE, Grid
from codemods.triton.grid_fold import Fold
from codemods.triton.grid_loop import Loop, can_loop, is_short
from codemods.triton.grid_reads import Redirect
from codemods.triton.kernels import JitFunction
from codemods.triton.launches import Site
from codemods.triton.modules import Project
from codemods.triton.passing import keeps_compiled_kernel, names_all_its_kernels
from codemods.triton.protocols import may_wait
from codemods.triton.signatures import add_arguments, add_parameters, leave_unspecialized
from codemods.triton.values import Op
from codemods.triton.wanted import GRID_RULE, wanted_axes

RULE = GRID_RULE
_SPECIAL_REGISTERS = re.compile(r"%n?(?:ctaid|clusterid)")
Axes = Mapping[Site, Sequence[Oversize]]


class _Rewrite:
    """One kernel with its launches, in one form."""

    def __init__(self, project: Project, kernel: Kernel, sites: Mapping[Site, list[int]], folds: bool) -> None:
        launches = {launch.site: launch for launch in kernel.launches}
        self.kernel, self._folds = kernel, folds
        self.grids = [Grid(launches[s], own, [o for o in sites if sites[o] == own]) for s, own in sites.items()]
        formulas = {axis: count.formula for grid in self.grids for axis, count in grid.counts.items()}
        if any(count.formula != formulas[axis] for grid in self.grids for axis, count in grid.counts.items()):
            raise NoFix("its launches divide that axis by different tile sizes")
        # Kernels that one launch picks from are passed the same names.
        peers = [peer for site in sites for peer in site.kernels]
        axes = name_axes([*kernel.flow.functions, *peers], formulas | ({0: HOLE} if folds else {}))
        names = {("program_id", a.number): a.pid for a in axes} | {("num_programs", a.number): a.count for a in axes}
        redirect = Redirect(project, kernel.function, names)
        reads = (value for value in kernel.flow.values if value.op in (Op.PID, Op.PROGRAMS))
        if not redirect.replaced and any(value.data in formulas for value in reads):
            raise NoFix("it reads the grid in a way that cannot be followed")
        together = all(len(own) == len(formulas) for own in sites.values())
        self.body = Fold(redirect, axes, together) if folds else Loop(redirect, axes)
        self.functions = {kernel.function, *(helper for helper, needs in redirect.helpers.items() if needs)}

    def edits(self) -> Iterator[Edit]:
        names = {axis.number: axis.parameter for axis in self.body.axes}
        # A launch that kpatch cannot see passes no count, and works as it did.
        yield add_parameters(self.kernel.function, dict.fromkeys(names.values(), "None"))
        yield from leave_unspecialized(self.kernel.function, names.values())
        yield from self.body.edits()
        for grid in self.grids:
            edits, counts = grid.folded() if self._folds else grid.capped()
            yield from edits
            yield add_arguments(grid.site.module.source, grid.site.call, {names[a]: counts[a] for a in counts})


def run(project: Project, kernels: Sequence[Kernel], request: Request) -> Iterator[Patch]:
    found = {kernel: axes for kernel in kernels if (axes := wanted_axes(kernel, request))}
    changed: dict[Kernel, set[JitFunction]] = {}

    @cache
    def plans_for(*together: Kernel) -> list[list[_Rewrite]]:
        return _plan(project, together, _sites(together, found), request)

    for together in _launched_together(kernels, found):
        try:
            changed |= {own.kernel: own.functions for own in plans_for(*together)[-1]}
        except NoFix as reason:
            yield _refused(together, found, reason)
    edited = set[JitFunction]().union(*changed.values())

    def ties(kernel: Kernel) -> set[object]:
        sites = (launch.site.call for launch in kernel.launches if launch.site and kernel in changed)
        return {*edited.intersection(kernel.flow.functions), *sites}

    for group in grouped(kernels, ties):
        if own := [kernel for kernel in group if kernel in changed]:
            try:
                plans = plans_for(*own)
            except NoFix as reason:
                yield _refused(own, found, reason)
                continue
            shared = request.shared.union(f.id for k in kernels if k not in own for f in k.flow.functions)
            candidates = request.wanted(_candidates(project, plans, _sites(own, found), shared, request))
            listed = (finding for kernel in own for finding in _findings(kernel, found.get(kernel, {})))
            changes = frozenset(function.id for kernel in own for function in changed[kernel])
            yield Patch(RULE, tuple(listed), tuple(k.function.id for k in group), candidates, changes=changes)


def _refused(kernels: Sequence[Kernel], found: Mapping[Kernel, Axes], reason: NoFix) -> Patch:
    listed = (replace(own, no_fix=str(reason)) for k in kernels for own in _findings(k, found.get(k, {})))
    return Patch(RULE, tuple(listed), tuple(kernel.function.id for kernel in kernels), ())


def _launched_together(kernels: Sequence[Kernel], found: Mapping[Kernel, Axes]) -> list[list[Kernel]]:
    """The kernels that one oversized launch picks from at run time. Nearly always that is one."""
    calls = {site.call for axes in found.values() for site in axes}
    groups = grouped(kernels, lambda k: {own.site.call for own in k.launches if own.site and own.site.call in calls})
    return [group for group in groups if any(kernel in found for kernel in group)]


def _sites(kernels: Sequence[Kernel], found: Mapping[Kernel, Axes]) -> dict[KernelId, list[list[int]]]:
    """For each launch of each kernel, the axes to cure. Unlike a site, its place in the list outlasts an edit."""
    by_call: dict[object, set[int]] = {}
    for site, axes in (pair for kernel in kernels for pair in found.get(kernel, {}).items()):
        by_call.setdefault(site.call, set()).update(own.axis for own in axes)
    return {k.function.id: [sorted(by_call.get(o.site and o.site.call, ())) for o in k.launches] for k in kernels}


def _findings(kernel: Kernel, found: Axes) -> list[Finding]:
    places = ((site.module.source.place(site.call), axes) for site, axes in found.items())
    return [grid_finding(RULE, place, kernel.function.name, axes) for place, axes in places]


def _rewrites(
    project: Project, kernels: Sequence[Kernel], sites: Mapping[KernelId, list[list[int]]], folds: bool
) -> list[_Rewrite]:
    def own(kernel: Kernel) -> dict[Site, list[int]]:
        pairs = zip(kernel.launches, sites[kernel.function.id], strict=True)
        return {launch.site: axes for launch, axes in pairs if launch.site and axes}

    rewrites = [_Rewrite(project, kernel, own(kernel), folds) for kernel in kernels]
    _refuse_clashes(rewrites, folds)
    return rewrites


def _refuse_clashes(rewrites: Sequence[_Rewrite], folds: bool) -> None:
    """A launch or a helper that kernels share is edited once, so they have to ask the same of it."""
    counts: dict[ast.Call, dict[int, str]] = {}
    needs: dict[JitFunction, list[str]] = {}
    for rewrite in rewrites:
        for grid in rewrite.grids:
            _, passed = grid.folded() if folds else grid.capped()
            if counts.setdefault(grid.site.call, passed) != passed:
                raise NoFix("the kernels that the launch picks from count that axis in different ways")
        for helper, names in rewrite.body.redirect.helpers.items():
            if names and needs.setdefault(helper, names) != names:
                raise NoFix(f"kernels that share {helper.name} need different axes changed")


def _plan(
    project: Project, kernels: Sequence[Kernel], sites: Mapping[KernelId, list[list[int]]], request: Request
) -> list[list[_Rewrite]]:
    """In each form that is wanted and can be written, the loop first."""
    for kernel in kernels:
        _refuse_unsafe(kernel, kernels, sites[kernel.function.id], request)
    plans, failure = [], None
    for folds in (False, True)[not all(_takes_loop(kernel, request) for kernel in kernels) :]:
        try:
            plans.append(_within_paths(_rewrites(project, kernels, sites, folds), request))
        except NoFix as reason:
            failure = reason
    if failure and not plans:
        raise failure
    return plans[:1] if request.grid_form is GridForm.LOOP and request.form is not Form.GATED else plans


def _takes_loop(kernel: Kernel, request: Request) -> bool:
    """A loop would signal a dependent launch before its work is done. Under tuning it is not shown to be free."""
    signals = any(value.op is Op.OPAQUE and "launch_dependents" in str(value.data) for value in kernel.flow.values)
    if request.grid_form is GridForm.FOLD or signals or not can_loop(kernel.function):
        return False
    return request.grid_form is GridForm.LOOP or (is_short(kernel.function) and not kernel.function.is_tuned)


def _within_paths(rewrites: list[_Rewrite], request: Request) -> list[_Rewrite]:
    for function in (function for rewrite in rewrites for function in rewrite.functions):
        if function.module.path not in request.paths:
            raise NoFix(f"{function.name} in {function.module.path.name} has to change, and is outside the given paths")
    return rewrites


def _refuse_unsafe(kernel: Kernel, peers: Sequence[Kernel], axes: Sequence[Sequence[int]], request: Request) -> None:
    sites = [launch.site for launch, own in zip(kernel.launches, axes, strict=True) if launch.site and own]
    known = {peer.function for peer in peers}
    if may_wait(kernel):
        raise NoFix("its blocks wait for one another, which could deadlock if they ran in another order")
    if any(isinstance(v.data, str) and _SPECIAL_REGISTERS.search(v.data) for v in kernel.flow.values):
        raise NoFix("it reads the grid in inline assembly")
    if not all(known.issuperset(site.kernels) and names_all_its_kernels(site) for site in sites):
        raise NoFix("the launch picks its kernel at run time, and not all that it may pick are in sight")
    if any(launch.site and keeps_compiled_kernel(launch.site) for launch in kernel.launches):
        raise NoFix("the compiled kernel is kept for later launches, which an added parameter would break")
    if kernel.function.language is None:
        raise NoFix("its file does not import triton.language under a name")
    if reason := int64_offsets.unfixed_once_lifted(kernel, request):
        raise NoFix(f"a longer grid would make an offset wrap that has no fix: {reason}")


def _candidates(
    project: Project,
    plans: Sequence[list[_Rewrite]],
    sites: Mapping[KernelId, list[list[int]]],
    shared: Collection[KernelId],
    request: Request,
) -> Iterator[Candidate]:
    """The casts that a longer grid calls for come first, so that their gate reads the grid as it is meant."""
    axes = " and ".join(AXES[a] for a in sorted({a for own in sites.values() for launch in own for a in launch}))
    kernels = [own.kernel for own in plans[0]]
    by_folding = {isinstance(plan[0].body, Fold): plan for plan in plans}
    gating = [True] if request.form is Form.GATED else [False] if request.form is Form.PLAIN else [False, True]
    for folds, gated in [(own, gates) for own in by_folding for gates in (gating if own else [False])]:
        widenings = [int64_offsets.casts_once_lifted(kernel, shared, request, gated) for kernel in kernels]
        casts = [edit for own in widenings for edit in own.edits]
        with suppress(NoFix, ValueError):
            widened, rewrites = project, by_folding[folds]
            if casts:
                widened = project.replaced(project.edited_sources(casts))
                again = [*filter(None, (kernel_named(widened, kernel.function.id) for kernel in kernels))]
                rewrites = _rewrites(widened, again, sites, folds)
            # Kernels that share a helper or a launch each ask for the same edit to it.
            edits = [*dict.fromkeys(edit for own in rewrites for edit in own.edits())]
            widened.edited_sources(edits)
            summary = f"{axes} folded into x where it is too long" if folds else f"a loop over {axes}"
            is_gated = folds and all(own.is_gated or not own.edits for own in widenings)
            texts = {edit.path: widened.source(edit.path).text for edit in (*casts, *edits)}
            yield Candidate(summary + ", and casts" * bool(casts), compose(casts, edits, texts), is_gated)
