"""int64-offsets: an element offset is computed in 32 bits, and wraps on a large tensor.

`tl.program_id`, `tl.arange`, most loaded indices and every integer argument below 2^31 are 32 bits wide, and so is
their product. The fix widens one operand before the multiply.
"""

import ast
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from codemods.core.wraps import Risk
from codemods.findings import Confidence, Finding
from codemods.messages import shortened, wrap_finding
from codemods.patches import Candidate, KernelId, Patch
from codemods.request import Request
from codemods.triton.analysis import Kernel, sharing_code
from codemods.triton.casts import Cast, Plan, Planner
from codemods.triton.gate import gated_edits
from codemods.triton.kernels import JitFunction
from codemods.triton.modules import Project
from codemods.triton.overflows import Overflows
from codemods.triton.ranked import find_overflows
from codemods.triton.spelling import spell
from codemods.triton.values import Value, written
from codemods.triton.wanted import OFFSET_RULE, heeded, lifted_overflows, wanted_overflows
from codemods.triton.widths import is_declared

RULE = OFFSET_RULE


def run(project: Project, kernels: Sequence[Kernel], request: Request) -> Iterator[Patch]:
    everything = {kernel: wanted_overflows(kernel, request) for kernel in kernels}
    overflows = {kernel: heeded(found, request) for kernel, found in everything.items()}
    alone = {kernel: _Planned([found], request) for kernel, found in overflows.items() if found.risks}
    edited = {kernel: _edited(planned) for kernel, planned in alone.items()}
    for sharing in sharing_code(kernels, edited):
        group = [overflows[kernel] for kernel in sharing]
        planned = alone[sharing[0]] if len(sharing) == 1 else _Planned(group, request)
        if findings := _findings(group, planned.plan, request):
            changed = {function for kernel in sharing for function in edited.get(kernel, ())}
            candidates = request.wanted(_candidates(planned, changed, request))
            partial = bool(planned.plan.unfixed) or any(overflows[k] is not everything[k] for k in sharing)
            names, changes = tuple(k.function.id for k in sharing), frozenset(function.id for function in changed)
            yield Patch(RULE, findings, names, candidates, partial=partial, changes=changes)


class _Planned:
    def __init__(self, group: Sequence[Overflows], request: Request) -> None:
        self.group, self.planner = group, Planner(group, request.paths.__contains__)
        self.plan = self.planner.plan(shared=True)


def _edited(alone: _Planned) -> set[JitFunction]:
    """The functions that a kernel's casts lie in, or would if its helpers were inside the given paths."""
    [overflows] = alone.group
    own = overflows.kernel.function
    casts = list(alone.plan.casts)
    if alone.plan.unfixed or any(value.function is not own for value in overflows.risks):
        anywhere = Planner([overflows], lambda path: True)
        casts += (cast for shared in (True, False) for cast in anywhere.plan(shared).casts)
    return {cast.function for cast in casts}


def unfixed_once_lifted(kernel: Kernel, request: Request) -> str | None:
    """Why an offset that only the grid's limit keeps small cannot be widened."""
    lifted = find_overflows(kernel, replace(request.model, lifts_grid=True), request.possible)
    lifted = heeded(lifted, request)
    unfixed = Planner([lifted], request.paths.__contains__).plan(shared=True).unfixed if lifted.risks else {}
    reported = find_overflows(kernel, request.model, request.possible).risks if unfixed else {}
    return next((reason for value, reason in unfixed.items() if value not in reported), None)


def casts_once_lifted(kernel: Kernel, shared: Container[KernelId], request: Request, gated: bool) -> Candidate:
    """For the grid's patch, which exposes offsets. It has no edits if one would lie in a `shared` helper."""
    found = heeded(lifted_overflows(kernel, request), request)
    if not found.risks:
        return Candidate("", ())
    planner = Planner([found], request.paths.__contains__)
    plan = planner.plan(shared=True)
    if any(cast.function is not kernel.function and cast.function.id in shared for cast in plan.casts):
        return Candidate("", ())
    return (gated and _gated(planner, plan, request)) or Candidate("", tuple(spell(planner, plan.casts)))


def _gated(planner: Planner, plan: Plan, request: Request) -> Candidate | None:
    """Where it can, it widens each index once, on a line of its own."""
    generous = Planner(planner.kernels, request.paths.__contains__, generous=True)
    other, functions = generous.plan(shared=True), {cast.function for cast in plan.casts}
    is_neater = other.unfixed.keys() == plan.unfixed.keys() and len(other.casts) <= len(plan.casts)
    is_neater &= all(cast.function in functions and not cast.narrows for cast in other.casts)
    for own, casts in [(generous, other.casts)] * is_neater + [(planner, plan.casts)]:
        if edits := gated_edits(own, casts, request):
            return Candidate(f"{_count(casts)}, with the width chosen at launch", tuple(edits), is_gated=True)
    return None


def _candidates(planned: _Planned, changed: set[JitFunction], request: Request) -> Iterator[Candidate]:
    """The callers of `changed` are all in the group, so no other function may take a cast."""
    planner, plan = planned.planner, planned.plan
    if not plan.casts:
        return
    yield Candidate(_count(plan.casts), tuple(spell(planner, plan.casts)))
    local, allowed = planner.plan(shared=False), changed.union(cast.function for cast in plan.casts)
    differs = local.unfixed.keys() == plan.unfixed.keys() and set(local.casts) != set(plan.casts)
    if differs and all(cast.function in allowed for cast in local.casts):
        yield Candidate(f"{_count(local.casts)} at the multiply", tuple(spell(planner, local.casts)))
    yield from filter(None, [_gated(planner, plan, request)])


def _count(casts: Sequence[Cast]) -> str:
    return "1 cast" if len(casts) == 1 else f"{len(casts)} casts"


def _findings(group: Sequence[Overflows], plan: Plan, request: Request) -> tuple[Finding, ...]:
    found: dict[object, Finding] = {}
    for member in group:
        reasons = {
            cause: reason
            for value, reason in plan.unfixed.items()
            if value in member.risks
            for cause in (value, *member.wraps.causes(value))
        }
        for value in member.starts:
            finding = replace(
                finding_of(member.kernel.function.name, value, member.risks[value]), no_fix=reasons.get(value)
            )
            if finding.no_fix and finding.confidence is Confidence.POSSIBLE and not request.possible:
                continue  # Only curing the kernel whole brought it up.
            if finding.path in request.paths and (finding.place not in found or finding.no_fix):
                found[finding.place] = finding
    return tuple(sorted(found.values(), key=lambda finding: finding.place))


def place_of(value: Value) -> tuple[Path, int, int]:
    node, function = written(value)
    return function.module.source.place(node)


def finding_of(kernel: str, value: Value, risk: Risk) -> Finding:
    node, _ = written(value)
    what = f"{value.args[0].data}: {ast.unparse(node)}" if is_declared(value) else shortened(ast.unparse(node))
    return wrap_finding(RULE, place_of(value), kernel, what, risk)
