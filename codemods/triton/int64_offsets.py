"""int64-offsets: an element offset is computed in 32 bits, and wraps on a large tensor.

`tl.program_id`, `tl.arange`, most loaded indices and every integer argument below 2^31 are 32 bits wide, and so is
their product. The fix widens one operand before the multiply.
"""

import ast
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from codemods.core.wraps import Risk
from codemods.findings import Finding
from codemods.ignores import ignored_in_python
from codemods.messages import shortened, wrap_finding
from codemods.patches import Candidate, Edit, Patch
from codemods.request import Request
from codemods.source import Located
from codemods.triton.analysis import Kernel, sharing_code
from codemods.triton.casts import Cast, Plan, Planner
from codemods.triton.gate import gated_edits
from codemods.triton.kernels import JitFunction
from codemods.triton.modules import Project
from codemods.triton.overflows import Overflows
from codemods.triton.ranked import find_overflows, requested_overflows
from codemods.triton.spelling import spell
from codemods.triton.values import Value
from codemods.triton.widths import is_declared

RULE = "int64-offsets"


def run(project: Project, kernels: Sequence[Kernel], request: Request) -> Iterator[Patch]:
    everything = {kernel: requested_overflows(kernel, request) for kernel in kernels}
    overflows = {kernel: _heeded(found, request) for kernel, found in everything.items()}
    alone = {kernel: _Planned([found], request) for kernel, found in overflows.items() if found.risks}
    edited = {kernel: _edited(planned) for kernel, planned in alone.items()}
    for sharing in sharing_code(kernels, edited):
        group = [overflows[kernel] for kernel in sharing]
        planned = alone[sharing[0]] if len(sharing) == 1 else _Planned(group, request)
        if findings := _findings(group, planned.plan, request):
            changed = {function for kernel in sharing for function in edited.get(kernel, ())}
            candidates = request.wanted(_candidates(planned, changed, request))
            partial = any(overflows[kernel] is not everything[kernel] for kernel in sharing)
            names, changes = tuple(k.function.id for k in sharing), frozenset(function.id for function in changed)
            yield Patch(RULE, findings, names, candidates, partial=partial, changes=changes)


class _Planned:
    def __init__(self, group: Sequence[Overflows], request: Request) -> None:
        self.group, self.planner = group, Planner(group, request.paths.__contains__)
        self.plan = self.planner.plan(shared=True)


def _heeded(overflows: Overflows, request: Request) -> Overflows:
    """Without those that comments ignore."""

    def is_ignored(start: Value) -> bool:
        node, function = _shown(start)
        return ignored_in_python(RULE, overflows.kernel.function, function.module, node.lineno)

    ignored = list(filter(is_ignored, overflows.starts)) if request.ignores else []
    return overflows.without(ignored) if ignored else overflows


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
    lifted = _heeded(lifted, request)
    unfixed = Planner([lifted], request.paths.__contains__).plan(shared=True).unfixed if lifted.risks else {}
    reported = find_overflows(kernel, request.model, request.possible).risks if unfixed else {}
    return next((reason for value, reason in unfixed.items() if value not in reported), None)


def casts_within(kernel: Kernel, functions: Collection[JitFunction], request: Request) -> list[Edit]:
    """The fewest casts for one kernel, for a rule whose own patch exposes offsets. None if one lies elsewhere."""
    found = _heeded(find_overflows(kernel, request.model, request.possible), request)
    if not found.risks:
        return []
    planner = Planner([found], request.paths.__contains__)
    casts = planner.plan(shared=True).casts
    return spell(planner, casts) if all(cast.function in functions for cast in casts) else []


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
    if edits := gated_edits(planner, plan.casts, request):
        yield Candidate(f"{_count(plan.casts)}, with the width chosen at launch", tuple(edits))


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
            if finding.path in request.paths and (finding.place not in found or finding.no_fix):
                found[finding.place] = finding
    return tuple(sorted(found.values(), key=lambda finding: finding.place))


def _shown(value: Value) -> tuple[Located, JitFunction]:
    while value.syntax is None:
        value = value.args[-1]
    assert value.function is not None
    return value.syntax, value.function


def place_of(value: Value) -> tuple[Path, int, int]:
    node, function = _shown(value)
    return function.module.source.place(node)


def finding_of(kernel: str, value: Value, risk: Risk) -> Finding:
    node, _ = _shown(value)
    what = f"{value.args[0].data}: {ast.unparse(node)}" if is_declared(value) else shortened(ast.unparse(node))
    return wrap_finding(RULE, place_of(value), kernel, what, risk)
