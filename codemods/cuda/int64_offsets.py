"""int64-offsets: an element offset is computed in 32 bits, and wraps on a large tensor.

`blockIdx` and its kin are unsigned and wrap at 2^32; `int` wraps at 2^31. The fix widens one operand before the
multiply, and then every place that the value passes through.
"""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

from codemods.cuda import spelling
from codemods.cuda.analysis import Analysis, Kernel
from codemods.cuda.edits import checked
from codemods.cuda.gate import gated_edits
from codemods.cuda.overflows import Overflow, shown_for, syntax_of
from codemods.cuda.ranked import Ranked, find_overflows
from codemods.cuda.repairs import Repairs
from codemods.cuda.touched import OFFSETS, is_cured_whole, is_ignored, overflows_in
from codemods.cuda.values import Op, Value
from codemods.cuda.widening import Plan, Widener
from codemods.findings import Confidence, Finding
from codemods.groups import grouped
from codemods.limits import OVERFLOWS, TooLarge
from codemods.messages import shortened, wrap_finding
from codemods.patches import Candidate, NoFix, Patch
from codemods.request import Request

RULE = OFFSETS


@dataclass(eq=False)
class _Fix:
    kernel: Kernel
    plan: Plan = field(default_factory=Plan)
    cured: list[Overflow] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    affected: list[Kernel] = field(default_factory=list)
    consulted: list[Kernel] = field(default_factory=list)
    """Those that any attempt would have changed. One of them may be why it failed."""
    partial: bool = False
    left: dict[str, str] = field(default_factory=dict)
    """The expressions that wrap within the size model and have no fix, each with the reason."""


def run(analysis: Analysis, kernels: Sequence[Kernel], request: Request) -> Iterator[Patch]:
    subjects = (kernel for kernel in kernels if kernel.id not in request.context)
    fixes = []
    for kernel in subjects:
        fix = _fix(analysis, kernel, kernels, request)
        lines = {finding.place[:2] for finding in fix.findings}
        fix.findings += [finding for finding in _if_narrow(analysis, kernel, request) if finding.place[:2] not in lines]
        fixes += [fix] if fix.findings else []
    for group in grouped(fixes, lambda fix: [fix.kernel, *fix.affected, *fix.plan.spans]):
        # The last kernel to meet a helper's finding gives it its name.
        named_last = sorted(group, key=lambda fix: request.names(fix.kernel.id.name))
        findings = {f.place: f for fix in named_last for f in sorted(fix.findings, key=lambda f: not f.fixable)}
        affected = dict.fromkeys(kernel.id for fix in group for kernel in (fix.kernel, *fix.affected))
        candidates = request.wanted(_candidates(analysis, group, request))
        listed = tuple(findings[place] for place in sorted(findings))
        changes = analysis.code_at(span for fix in group for span in fix.plan.spans)
        partial = any(fix.partial for fix in group)
        context = sorted({kernel.id for fix in group for kernel in fix.consulted}.difference(affected))
        yield Patch(RULE, listed, tuple(affected), candidates, tuple(context), partial, changes)


def wrapping(analysis: Analysis, kernel: Kernel, request: Request) -> set[str]:
    """The expressions that wrap."""
    return {_spelled(analysis, start) for overflow in overflows_in(kernel, request) for start in overflow.starts}


def casts_for(
    analysis: Analysis, group: Sequence[Kernel], others: Sequence[Kernel], request: Request
) -> tuple[Plan, dict[str, str]]:
    """For a rule whose own patch exposes offsets: the casts, and why each expression that is left has none."""
    plan, left = Plan(), dict[str, str]()
    request = replace(request, fixes=True, touched=frozenset(kernel.id for kernel in group))
    for kernel in group:
        fix = _fix(analysis, kernel, [*group, *others], request)
        if request.whole and any(other not in group for other in fix.affected):
            fix = _fix(analysis, kernel, [*group, *others], replace(request, whole=False))
        left |= fix.left
        if outside := [other for other in fix.affected if other not in group]:
            reason = f"its cast would change {outside[0].function.name} too"
            left |= {_spelled(analysis, start): reason for overflow in fix.cured for start in overflow.starts}
        else:
            plan.add(fix.plan)
    return plan, left


def widened(analysis: Analysis, group: Sequence[Kernel], names: Collection[str], request: Request) -> Plan:
    """Gives the unsigned variables of these names 64 bits, and mends what their values reach."""
    widener = Widener(analysis, Plan())
    traces = [view.trace for kernel in group for view in kernel.views]
    widener.widen_variables(traces, names)
    for view in (view for kernel in group for view in kernel.views):
        Repairs(widener, view.trace, Ranked(view, request.model)).run()
    return widener.plan


def _fix(analysis: Analysis, kernel: Kernel, kernels: Sequence[Kernel], request: Request) -> _Fix:
    fix = _Fix(kernel)
    found = overflows_in(kernel, request)
    if sum(len(overflow.starts) for overflow in found) > OVERFLOWS:
        raise TooLarge
    further = _further(kernel, found, request) if is_cured_whole(analysis, kernel, request, found) else []
    for overflow in (*further, *found):
        for start in list(overflow.starts):
            if is_ignored(RULE, analysis, kernel, syntax_of(start), request):
                del overflow.starts[start]
                fix.partial = True
    # With more room an offset wraps earlier, and a cast there makes the later ones needless.
    inside = [o for o in (*further, *found) if any(syntax_of(start).file.path in request.paths for start in o.starts)]
    reported = {syntax_of(start).place for overflow in found for start in overflow.starts}
    # Halving finds the overflows that have no fix without mending the whole kernel once for each.
    pending = [inside]
    while pending and (overflows := pending.pop()):
        plan, no_fix = fix.plan.copy(), None
        try:
            affected = _widen(analysis, plan, fix, overflows, kernels, request)
            fix.plan, fix.cured, fix.affected = plan, [*fix.cured, *overflows], affected
        except NoFix as reason:
            if len(overflows) > 1:
                pending += [overflows[len(overflows) // 2 :], overflows[: len(overflows) // 2]]
                continue
            no_fix = str(reason)
        for overflow in overflows:
            findings = [_finding(analysis, kernel, overflow, start, no_fix) for start in overflow.starts]
            if overflow in further:
                findings = [replace(f, confidence=Confidence.POSSIBLE) for f in findings if f.place not in reported]
            elif no_fix:
                fix.left |= {_spelled(analysis, start): no_fix for start in overflow.starts}
            fix.findings += [finding for finding in findings if finding.path in request.paths]
    if fix.cured and request.fixes and fix.affected == [kernel]:
        with contextlib.suppress(NoFix):
            widener = Widener(analysis, fix.plan.copy())
            widener.widen_at_definitions(fix.cured[0].view.trace)
            Repairs(widener, fix.cured[0].view.trace, fix.cured[0].bounds).run()
            fix.plan = widener.plan
    return fix


def _if_narrow(analysis: Analysis, kernel: Kernel, request: Request) -> Iterator[Finding]:
    """What wraps once a library's user picks a 32-bit index. No patch answers for these, so patched text has none."""
    if analysis.sources.is_edited or not (narrowed := analysis.narrowed(kernel)):
        return
    names, view = narrowed
    reason = f"it wraps where {' or '.join(names)} has 32 bits, and no code in sight chooses that type"
    for overflow in find_overflows(view, request.model, request.possible):
        for start in overflow.starts:
            syntax = syntax_of(start)
            if syntax.file.path in request.paths and not is_ignored(RULE, analysis, kernel, syntax, request):
                yield _finding(analysis, kernel, overflow, start, reason)


def _further(kernel: Kernel, found: list[Overflow], request: Request) -> list[Overflow]:
    """Those with a value that wraps only with more room."""
    known, roomy = {value for overflow in found for value in overflow.values}, request.model.roomy()
    try:
        overflows = [overflow for view in kernel.views for overflow in find_overflows(view, roomy, request.possible)]
    except TooLarge:
        return []
    return [overflow for overflow in overflows if not known.issuperset(overflow.values)]


def _widen(
    analysis: Analysis,
    plan: Plan,
    fix: _Fix,
    overflows: list[Overflow],
    kernels: Sequence[Kernel],
    request: Request,
) -> list[Kernel]:
    """Adds to `plan`, and returns the kernels whose code it changes."""
    widener = Widener(analysis, plan)
    for overflow in overflows:
        widener.widen(overflow)
    if not plan.spans:
        raise NoFix("nothing was found to widen")
    affected = list(dict.fromkeys((fix.kernel, *analysis.users(plan.spans, kernels, request.paths))))
    fix.consulted += affected
    own = {overflow.view: overflow.bounds for overflow in overflows}
    for view in (*own, *(other.views[0] for other in affected[1:])):
        Repairs(widener, view.trace, own.get(view) or Ranked(view, request.model)).run()
    hosts = {v.syntax for overflow in overflows for v in overflow.values if v.syntax and not v.on_device}
    for trace in {**plan.traces, **dict.fromkeys(analysis.traces_holding(hosts))}:
        Repairs(widener, trace, overflows[0].bounds).run()
    checked(plan.edits(analysis), request)
    return affected


def _candidates(analysis: Analysis, group: list[_Fix], request: Request) -> Iterator[Candidate]:
    plan = Plan()
    for fix in group:
        plan.add(fix.plan)
    counts = [(len(plan.casts), "cast"), (len(plan.retyped), "wider type")]
    summary = " and ".join(f"{count} {noun}{'s' * (count > 1)}" for count, noun in counts if count)
    with contextlib.suppress(NoFix):
        if summary:
            yield Candidate(summary, checked(plan.edits(analysis), request))
        cured = [fix for fix in group if fix.cured]
        if summary and len(cured) == 1:
            edits = gated_edits(analysis, cured[0].kernel, cured[0].cured, cured[0].plan)
            yield Candidate(f"{summary}, with the width chosen at launch", checked(edits, request), is_gated=True)


def _spelled(analysis: Analysis, start: Value) -> str:
    shown, syntax = shown_for(start), syntax_of(start)
    what: str = shown.data.name if shown.op is Op.ASSIGN and shown.data.name else " ".join(syntax.text.split())
    with contextlib.suppress(NoFix):
        what = what if shown.op is Op.ASSIGN else spelling.text_of(analysis.sources, syntax)
    return what


def _finding(analysis: Analysis, kernel: Kernel, overflow: Overflow, start: Value, no_fix: str | None) -> Finding:
    what, syntax = _spelled(analysis, start), syntax_of(start)
    finding = wrap_finding(RULE, syntax.place, kernel.function.name, shortened(what), overflow.starts[start])
    return replace(finding, no_fix=no_fix)
