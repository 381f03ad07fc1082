"""release-atomics: an atomic or a flag tells another block that data is ready, before that data is visible.

`atomicAdd` and its kin, volatile accesses and PTX with no `.sem` order nothing. The fix releases the signal, acquires
after the wait, and puts a barrier first where one thread signals for many.
"""

import contextlib
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from codemods.core.ordering import Lack, Scope
from codemods.cuda import barriers, intrinsics, spelling
from codemods.cuda.analysis import Analysis, Kernel
from codemods.cuda.edits import checked, read_again
from codemods.cuda.macros import Span
from codemods.cuda.protocols import Protocol, Step, protocols_of
from codemods.cuda.sources import Sources
from codemods.cuda.spelling import span_of
from codemods.cuda.steps import location
from codemods.cuda.syntax import Syntax
from codemods.cuda.values import Condition, Effect, Op, Symbol, Trace, roots
from codemods.findings import Confidence, Finding
from codemods.groups import grouped
from codemods.messages import shortened
from codemods.patches import Candidate, Edit, NoFix, Patch
from codemods.request import Request

RULE = "release-atomics"
_OPCODE = re.compile(r"\b(?:red|atom|st|ld)((?:\.[\w:]+)+)")
_NARROW = re.compile(
    r"(?<=\.)(?:cta|cluster)\b|(?<=thread_scope_)(?:block|thread)\b|(?<=_SCOPE_)(?:WORKGROUP|WAVEFRONT|WRKGRP|BLOCK|CLUSTER)\b"
    r"|_block(?=\s*\()"
)
# Each narrow scope's spelling, with those of the device and the system in the same library.
_WIDER = {
    **dict.fromkeys(("cta", "cluster"), ("gpu", "sys")),
    **dict.fromkeys(("block", "thread"), ("device", "system")),
    **dict.fromkeys(("WORKGROUP", "WAVEFRONT"), ("AGENT", "SYSTEM")),
    **dict.fromkeys(("WRKGRP", "BLOCK", "CLUSTER"), ("DEVICE", "SYSTEM")),
    "_block": ("", "_system"),
}
_HOST_MEMORY = re.compile(rf"\b{intrinsics.HOST_ALLOCATORS}\s*\([^,;&]*&\s*(\w+)")
_FROM_VOLTA = re.compile(r"__CUDA_ARCH__\s*>=\s*(?:[7-9]\d\d|\d{4})")


def run(analysis: Analysis, kernels: Sequence[Kernel], request: Request) -> Iterator[Patch]:
    owners = {view.trace: kernel for kernel in kernels for view in kernel.views}
    faulty = _faulty(kernels, request)
    for group in grouped(
        faulty, lambda protocol: [part for step in protocol.steps for part in (step.event.syntax, step.trace)]
    ):
        steps = {_site(step): (step, protocol) for protocol in group for step in protocol.steps if step.lacks}
        involved = [owners[step.trace] for protocol in group for step in protocol.steps]
        accesses = {_reported_at(step): (step, protocol) for step, protocol in steps.values()}
        findings = sorted(
            (_finding(analysis.sources, *pair) for at, pair in accesses.items() if at.file.path in request.paths),
            key=lambda finding: finding.place,
        )
        candidates: tuple[Candidate, ...] = ()
        spans: list[Span] = []
        try:
            for step, _ in steps.values():
                _require_reached(step, owners)
            fixes = (_fix(analysis.sources, step, protocol) for step, protocol in steps.values())
            edits = checked(dict.fromkeys(edit for fix in fixes for edit in fix), request)
            _require_cured(analysis, edits, involved, request)
            spans = [Span(edit.path, edit.start, edit.end) for edit in edits]
            involved += analysis.users(spans, kernels, request.paths)
            lacking = (lack.value for lack in Lack if any(lack in step.lacks for step, _ in steps.values()))
            candidates = (Candidate(", ".join(lacking), edits),) if request.fixes else ()
        except NoFix as reason:
            findings = [replace(finding, no_fix=str(reason)) for finding in findings]
        if findings:
            names = tuple(dict.fromkeys(kernel.id for kernel in involved))
            yield Patch(RULE, tuple(findings), names, candidates, changes=analysis.code_at(spans))


def _faulty(kernels: Sequence[Kernel], request: Request) -> list[Protocol]:
    reported = (Confidence.LIKELY, Confidence.POSSIBLE) if request.possible else (Confidence.LIKELY,)
    return [protocol for protocol in protocols_of(kernels) if _confidence(protocol) in reported]


def _require_cured(analysis: Analysis, edits: Sequence[Edit], kernels: Sequence[Kernel], request: Request) -> None:
    after, _ = read_again(analysis, edits)
    patched = [after.named(kernel.id) for kernel in dict.fromkeys(kernels)]
    if None in patched or _faulty(list(filter(None, patched)), request):
        raise NoFix("the fences and barriers that can be placed would leave a path unordered")


def _site(step: Step) -> tuple[Syntax | None, ...]:
    """One access in a helper needs a fence after each loop that polls it, and a barrier before each `if` around it."""
    loop = None if step.signals or not step.event.loops else step.event.loops[-1].syntax
    return step.event.syntax, loop, *(test.statement for test in _unheld(step))


def _unheld(step: Step) -> list[Condition]:
    """The tests that need a barrier before or after their statement."""
    tests = {Lack.BARRIER_BEFORE: step.chooser, Lack.BARRIER_AFTER: step.waiter}
    return [test for lack, test in tests.items() if test and lack in step.lacks]


def _reported_at(step: Step) -> Syntax:
    """A helper that orders its access rightly is not at fault where its caller lacks a barrier."""
    tests = [] if step.lacks & {Lack.RELEASE, Lack.ACQUIRE} else _unheld(step)
    calls = (call for test in tests for call in step.event.calls if test.statement.holds(call))
    return next(calls, step.event.syntax)


def _require_reached(step: Step, traces: Iterable[Trace]) -> None:
    """A barrier in a helper is met by every one of its callers."""
    for statement in (test.statement for test in _unheld(step)):
        uses = (event for trace in traces for event in trace.events if event.syntax == step.event.syntax)
        behind = (event for event in uses if any(c.statement == statement for c in event.conditions))
        if not all(barriers.all_reach(statement, event) for event in behind):
            raise NoFix("it needs a barrier, and not every thread of the block would reach one")


def _confidence(protocol: Protocol) -> Confidence | None:
    lacking = {word for step in protocol.steps for word in step.lacks}
    if not lacking:
        return None
    # The last block of a ticket seldom holds the others' data in its cache, so a fence before it mostly suffices.
    is_fenced_ticket = protocol.is_ticket and lacking == {Lack.ACQUIRE}
    return Confidence.POSSIBLE if is_fenced_ticket else Confidence.LIKELY


def _finding(sources: Sources, step: Step, protocol: Protocol) -> Finding:
    syntax = _reported_at(step)
    what = " ".join(syntax.text.split())
    with contextlib.suppress(NoFix):
        what = spelling.text_of(sources, syntax)
    if syntax.kind == "gnu_asm_expression" and (opcode := _OPCODE.search(what)):
        what = opcode[0]
    order = step.event.order
    if step.narrow:
        why = "has a scope that leaves out the block on the other side, so it orders nothing for that block"
    elif order and order.acquires and step.skippable and Lack.ACQUIRE in step.lacks:
        why = "is skipped with no acquire when the load before its loop sees the signal, so what follows can be stale"
    elif order and ((Lack.RELEASE in step.lacks and order.releases) or (Lack.ACQUIRE in step.lacks and order.acquires)):
        why = "orders only this GPU's accesses, though its flag is shared with another"
    elif Lack.RELEASE in step.lacks:
        why = "signals with no release, so another block can see the signal before this block's earlier accesses"
    elif Lack.BARRIER_BEFORE in step.lacks:
        why = "signals for the whole block with no barrier before it, so other threads may not have written yet"
    elif Lack.ACQUIRE not in step.lacks:
        why = "waits for the whole block with no barrier after it, so other threads may read too early"
    else:
        why = "waits with no acquire, so what follows can see stale data"
    confidence = _confidence(protocol) or Confidence.LIKELY
    return Finding(RULE, *syntax.place, step.trace.function.name, confidence, why, subject=shortened(what))


def _fix(sources: Sources, step: Step, protocol: Protocol) -> list[Edit]:
    edits = [_widened(sources, step, protocol)] if step.narrow else []
    if step.chooser and Lack.BARRIER_BEFORE in step.lacks:
        barrier = "__syncwarp();" if step.in_warp else "__syncthreads();"
        edits += spelling.add_statements(sources, step.chooser.statement, [barrier], [])
    edits += [] if step.only_narrow else _ordered(sources, step, protocol)
    if step.waiter:
        edits += spelling.add_statements(sources, step.waiter.statement, [], ["__syncthreads();"])
    return edits


def _widened(sources: Sources, step: Step, protocol: Protocol) -> Edit:
    span = span_of(step.event.syntax)
    words = list(_NARROW.finditer(sources.file(span.path).bare, span.start, span.end))
    if len(words) != 1:
        raise NoFix("its scope has to be widened where it is declared")
    return Edit(span.path, *words[0].span(), _WIDER[words[0][0]][protocol.system])


def _ordered(sources: Sources, step: Step, protocol: Protocol) -> list[Edit]:
    edits: list[Edit] = []
    order = step.lacks & {Lack.RELEASE, Lack.ACQUIRE}
    if not order:
        return []
    if stronger := _strengthened(sources, step, order, protocol.system):
        return [stronger]
    # A fence is the one spelling that every target of both CUDA and HIP accepts.
    fence = ["__threadfence_system();" if _may_reach_a_peer(protocol) else "__threadfence();"]
    statement = _statement(step.event.syntax)
    if not step.signals:
        blocks = step.event.order and step.event.order.blocks
        if blocks and statement.kind != "expression_statement":
            raise NoFix("there is no place for a fence after it")
        if blocks or (statement.kind == "expression_statement" and _is_fallback(step) and not step.skippable):
            return spelling.add_statements(sources, statement, [], fence)
        return _after_wait(sources, step, fence)
    first, last = (fence * (lack in order) for lack in (Lack.RELEASE, Lack.ACQUIRE))
    if last and statement.kind == "if_statement" and statement["consequence"].holds(step.guarded[0].syntax):
        body = statement["consequence"]
        edits += spelling.add_statements(
            sources, body.children[0] if body.kind == "compound_statement" else body, last, []
        )
        last = []
    if statement.kind not in ("expression_statement", "declaration", "if_statement") and (
        last or statement.kind != "return_statement"
    ):
        raise NoFix("there is no place for a fence around it")
    return edits + spelling.add_statements(sources, statement, first, last)


def _may_reach_a_peer(protocol: Protocol) -> bool:
    """A fence for the system on either side, or a flag from a table of pointers, is how GPUs signal one another."""
    fences = (e.order for step in protocol.steps for e in step.trace.events if e.effect is Effect.FENCE and e.order)
    flags = (root for step in protocol.steps if step.event.value for root in roots(step.event.value))
    if protocol.system or any(map(_is_in_host_memory, protocol.steps)):
        return True
    return any(order.scope is Scope.SYSTEM for order in fences) or any(flag.op is Op.LOAD for flag in flags)


def _is_in_host_memory(step: Step) -> bool:
    """Whether the kernel's file allocates the flag where the host can watch it too."""
    names = {name for root in location(step.event).roots if isinstance(root, Symbol) for name in root.names}
    return not names.isdisjoint(_HOST_MEMORY.findall(step.trace.function.syntax.file.bare))


def _is_fallback(wait: Step) -> bool:
    """Whether another `#if` arm polls with acquire. A fence after the loop would slow that one for nothing."""
    own = wait.event
    peers = (e for e in wait.trace.events if e.loops == own.loops and e.syntax.file is own.syntax.file)
    arms = (arm for e in peers if e.order and e.order.acquires for arm in e.syntax.branches)
    return any(arm.group == mine.group and arm != mine for arm in arms for mine in own.syntax.branches)


def _after_wait(sources: Sources, step: Step, fence: list[str]) -> list[Edit]:
    """A fence on each way out of the loop."""
    loop = step.event.loops[-1]
    inside = [event for event in step.trace.events if loop in event.loops]
    returns = [e.syntax for e in inside if e.effect is Effect.RETURN and loop.syntax.holds(e.syntax)]
    if "goto" in loop.syntax.text:
        raise NoFix("its loop is left by a goto")
    endless = loop.condition is None or loop.condition.number
    edits = [edit for statement in returns for edit in spelling.add_statements(sources, statement, fence, [])]
    falls_out = not endless or any(event.effect is Effect.BREAK for event in inside)
    return edits + (spelling.add_statements(sources, loop.syntax, [], fence) if falls_out else [])


def _statement(syntax: Syntax) -> Syntax:
    return next(holder for holder in syntax.ancestors() if holder.kind.endswith(("_statement", "declaration", "_loop")))


def _strengthened(sources: Sources, step: Step, lacks: set[Lack], system: bool) -> Edit | None:
    """The access itself with a stronger order, where it can say one."""
    order = step.event.order
    if step.skippable or order is None or order.spelling is None or order.spelling.span is None:
        return None
    if system and order.scope is not Scope.SYSTEM and not step.narrow:
        return None
    acquires, releases = Lack.ACQUIRE in lacks or order.acquires, Lack.RELEASE in lacks or order.releases
    wanted, span = "acq_rel" if acquires and releases else "acquire" if acquires else "release", span_of(order.spelling)
    text = sources.file(span.path).bare
    is_assembly = step.event.syntax.kind == "gnu_asm_expression"
    if is_assembly and (
        '"memory"' not in step.event.syntax.text or len(_OPCODE.findall(text, span.start, span.end)) != 1
    ):
        return None
    if not is_assembly and not intrinsics.ORDER.fullmatch(order.spelling.compact):
        return None
    if word := re.compile(r"(?i)(?<=[._:])(?:relaxed|acquire|release)\b").search(text, span.start, span.end):
        return Edit(span.path, *word.span(), wanted.upper() if word[0].isupper() else wanted)
    opcode = _OPCODE.search(text, span.start, span.end) if is_assembly else None
    guarded = any(_FROM_VOLTA.search(b.condition) and "||" not in b.condition for b in step.event.syntax.branches)
    if opcode and guarded and opcode[0].startswith(("red", "atom")):
        return Edit(span.path, opcode.start(1), opcode.start(1), f".{wanted}")
    return None
