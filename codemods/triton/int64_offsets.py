"""int64-offsets: an element offset is computed in 32 bits, and wraps on a large tensor.

`tl.program_id`, `tl.arange`, most loaded indices and every integer argument below 2^31 are 32 bits wide, and so is
their product. The fix widens one operand before the multiply.
"""

import ast
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

from codemods.core.wraps import Risk
from codemods.findings import Confidence, Finding
from codemods.limits import OVERFLOWS
from codemods.messages import shortened, wrap_finding
from codemods.patches import Candidate, KernelId, Patch, compose
from codemods.request import Request
from codemods.triton.analysis import Kernel, kernel_named, sharing_code
from codemods.triton.casts import Cast, Plan, Planner
from codemods.triton.gate import gated_edits
from codemods.triton.kernels import JitFunction
from codemods.triton.modules import Project
from codemods.triton.overflows import Overflows
from codemods.triton.ranked import find_overflows
from codemods.triton.rebasing import rebasing
from codemods.triton.spelling import spell
from codemods.triton.values import Op, Value, written
from codemods.triton.wanted import OFFSET_RULE, heeded, lifted_overflows, wanted_overflows
from codemods.triton.widths import is_declared

RULE = OFFSET_RULE


def run(project: Project, kernels: Sequence[Kernel], request: Request) -> Iterator[Patch]:
    everything = {kernel: wanted_overflows(kernel, request) for kernel in kernels}
    overflows = {kernel: heeded(found, request) for kernel, found in everything.items()}
    alone = {kernel: _Planned([found], request) for kernel, found in overflows.items() if found.risks}
    edited = {kernel: _edited(planned) for kernel, planned in alone.items()}
    for sharing in sharing_code(kernels, edited, or_launches=True):
        group = [overflows[kernel] for kernel in sharing]
        planned = alone[sharing[0]] if len(sharing) == 1 else _Planned(group, request)
        changed = {function for kernel in sharing for function in edited.get(kernel, ())}
        offered = _candidates(planned, changed, request)
        if len(sharing) == 1 and (rebased := _rebased(project, planned, request)):
            planned, offered = rebased
            changed.add(sharing[0].function)
        if findings := _findings(group, planned.plan, request):
            candidates = request.wanted(offered)
            partial = bool(planned.plan.unfixed) or any(overflows[k] is not everything[k] for k in sharing)
            names, changes = tuple(k.function.id for k in sharing), frozenset(function.id for function in changed)
            yield Patch(RULE, findings, names, candidates, partial=partial, changes=changes)


class _Planned:
    def __init__(self, group: Sequence[Overflows], request: Request) -> None:
        self.group, self.planner = group, Planner(group, request.paths.__contains__)
        self.plan = self.planner.plan(shared=True)


def _rebased(project: Project, planned: _Planned, request: Request) -> tuple[_Planned, Iterator[Candidate]] | None:
    """Where moving offsets into their block pointers' bases lets casts in the kernel itself cure all of it."""
    [overflows] = planned.group
    function = overflows.kernel.function
    stuck = {value for value in planned.plan.unfixed if overflows.risks[value].confidence is Confidence.LIKELY}
    if not stuck or not (moves := rebasing(overflows.kernel, stuck)):
        return None
    moved = project.replaced(project.edited_sources(moves))
    if (kernel := kernel_named(moved, function.id)) is None:
        return None
    request = replace(request, touched=request.touched | {function.id})
    again = _Planned([heeded(wanted_overflows(kernel, request), request)], request)
    if again.plan.unfixed or _edited(again) != {kernel.function}:
        return None
    texts = {function.module.path: kernel.function.module.source.text}
    casts = _candidates(again, {kernel.function}, request)
    # Even the narrow arm of a gate has its offsets moved, and so is not the original's code.
    plain = (own for own in casts if not own.is_gated)
    return again, (Candidate(f"{own.summary} and a moved base", compose(moves, own.edits, texts)) for own in plain)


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
    options = [(generous, other.casts)] * is_neater + [(planner, plan.casts)]
    for own, casts in chain(options, ((planner, casts) for casts in _at_the_multiply(planner, plan, functions))):
        if edits := gated_edits(own, casts, request):
            return Candidate(f"{_count(casts)}, with the width chosen at launch", tuple(edits), is_gated=True)
    return None


def _candidates(planned: _Planned, changed: set[JitFunction], request: Request) -> Iterator[Candidate]:
    """The callers of `changed` are all in the group, so no other function may take a cast."""
    planner, plan = planned.planner, planned.plan
    if not plan.casts:
        return
    yield _plain(_count(plan.casts), planner, plan.casts)
    for casts in _at_the_multiply(planner, plan, changed.union(cast.function for cast in plan.casts)):
        yield _plain(f"{_count(casts)} at the multiply", planner, casts)
    yield from filter(None, [_gated(planner, plan, request)])


def _at_the_multiply(planner: Planner, plan: Plan, allowed: Container[JitFunction]) -> Iterator[list[Cast]]:
    """Casts that cure as much as `plan` and keep more in 32 bits, if there are such."""
    if len(planner.risks) > OVERFLOWS:
        return  # Kernels that share helpers can pass the limit of one, and this plan takes the longest.
    local = planner.plan(shared=False)
    differs = local.unfixed.keys() == plan.unfixed.keys() and set(local.casts) != set(plan.casts)
    if differs and all(cast.function in allowed for cast in local.casts):
        yield local.casts


def _plain(summary: str, planner: Planner, casts: Sequence[Cast]) -> Candidate:
    guards = (test for value in planner.effect(casts).changed for test, _ in value.guard)
    while_tests = {test for member in planner.kernels for test in member.kernel.flow.while_tests}
    is_in_loop = any(test.op is Op.COUNTER or test in while_tests for test in guards)
    return Candidate(summary, tuple(spell(planner, casts)), is_in_loop=is_in_loop)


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
            if finding.path in request.paths:
                # `a * b` and `a * b * c` start at one place.
                found[finding.place] = max(found.get(finding.place, finding), finding, key=_weight)
    return tuple(sorted(found.values(), key=lambda finding: finding.place))


def _weight(finding: Finding) -> tuple[bool, bool]:
    return not finding.fixable, finding.confidence is Confidence.LIKELY


def place_of(value: Value) -> tuple[Path, int, int]:
    node, function = written(value)
    return function.module.source.place(node)


def finding_of(kernel: str, value: Value, risk: Risk) -> Finding:
    node, _ = written(value)
    what = f"{value.args[0].data}: {ast.unparse(node)}" if is_declared(value) else shortened(ast.unparse(node))
    return wrap_finding(RULE, place_of(value), kernel, what, risk)
