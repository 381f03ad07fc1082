"""release-atomics: one block signals another before its data is visible, or the other reads without acquiring.

The fix gives the signal release semantics and a barrier before it, and the wait acquire semantics.
"""

import ast
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from codemods.core.ordering import Lack, Scope
from codemods.findings import Confidence, Finding
from codemods.patches import Candidate, Edit, NoFix, Patch
from codemods.request import Request
from codemods.triton.analysis import Kernel, sharing_code
from codemods.triton.atomics import ONE_WAY, ORDERS, PLAIN, SCOPES, call_of, default_order, option
from codemods.triton.kernels import JitFunction
from codemods.triton.modules import Project
from codemods.triton.protocols import Step, passed_as, protocol_steps, spin_waits, widest_scopes
from codemods.triton.syntax import scope_statements
from codemods.triton.tensors import dtype_of
from codemods.triton.values import Access

RULE = "release-atomics"
_WORDS_ONLY = ("atomic_xchg", "atomic_and", "atomic_or", "atomic_xor", "atomic_max", "atomic_min")
_EFFECTS = {
    Lack.ACQUIRE: "without acquire, the loads after it can return stale data",
    Lack.RELEASE: "without release, another block can see it before the writes that it announces",
    Lack.BARRIER_BEFORE: "with no barrier before it, one thread signals while the others' writes are still in flight",
    Lack.BARRIER_AFTER: "with no barrier after it, one thread acquires while the others already read",
}


def run(project: Project, kernels: Sequence[Kernel], request: Request) -> Iterator[Patch]:
    shared = _shared_flags(kernels)
    faulty = {kernel: faults(kernel, shared[kernel]) for kernel in kernels}
    faulty = {
        k: inside
        for k, steps in faulty.items()
        if (inside := [s for s in steps if _function(s).module.path in request.paths])
    }
    for group in sharing_code(kernels, {kernel: set(map(_function, steps)) for kernel, steps in faulty.items()}):
        by_call: dict[ast.Call, tuple[Kernel, Step]] = {}
        for kernel in group:
            for step in faulty.get(kernel, ()):
                first, earlier = by_call.get(call_of(step.access), (kernel, step))
                by_call[call_of(step.access)] = first, _joined(earlier, step)
        try:
            edits, no_fix = [edit for kernel, step in by_call.values() for edit in _edits(kernel, step)], None
        except NoFix as reason:
            edits, no_fix = [], str(reason)
        findings = sorted((_finding(kernel, step, no_fix) for kernel, step in by_call.values()), key=lambda f: f.place)
        summary = "ordering for " + " and ".join(sorted({f"its {step.kind.value}" for _, step in by_call.values()}))
        modules = {kernel.function.module for kernel in group}
        context = tuple(
            k.function.id for k in kernels if k not in group and k.function.module in modules and spin_waits(k)
        )
        candidates = (Candidate(summary, tuple(dict.fromkeys(edits))),) if edits and request.fixes else ()
        own, changes = tuple(k.function.id for k in group), frozenset(_function(s).id for _, s in by_call.values())
        yield Patch(RULE, tuple(findings), own, candidates, context, changes=changes)


def faults(kernel: Kernel, shared: Mapping[str, Scope] | None = None) -> list[Step]:
    return [step for step in protocol_steps(kernel, shared) if step.is_faulty]


def _shared_flags(kernels: Sequence[Kernel]) -> dict[Kernel, dict[str, Scope]]:
    """Each kernel's parameters that some kernel spins on: by name within a module, or by the tensor that is passed."""

    def keys(kernel: Kernel, name: str) -> set[object]:
        return {(kernel.function.module, name), *passed_as(kernel, name)}

    polled = ((kernel, wait.polls[-1].address) for kernel in kernels for wait in spin_waits(kernel))
    awaited = {key for k, address in polled for name in k.addresses.bases(address) for key in keys(k, name)}
    scopes = dict.fromkeys(awaited, Scope.DEVICE)
    if not awaited:
        return {kernel: {} for kernel in kernels}
    flags = {k: {name: met for name in k.flow.parameters if (met := keys(k, name) & awaited)} for k in kernels}
    for kernel in filter(flags.__getitem__, kernels):
        for name, scope in widest_scopes(kernel).items():
            scopes |= {key: max(scopes[key], scope) for key in flags[kernel].get(name, ())}
    return {k: {name: max(scopes[key] for key in met) for name, met in flags[k].items()} for k in kernels}


def _joined(first: Step, second: Step) -> Step:
    """A helper's atomic has to serve each of its callers."""
    return replace(
        first,
        needs=first.needs | second.needs,
        lacks=first.lacks | second.lacks,
        scope=max(first.scope, second.scope),
        too_narrow=first.too_narrow or second.too_narrow,
    )


def _function(step: Step) -> JitFunction:
    assert step.access.result is not None and step.access.result.function is not None
    return step.access.result.function


def _finding(kernel: Kernel, step: Step, no_fix: str | None) -> Finding:
    effects = [effect for lack, effect in _EFFECTS.items() if lack in step.lacks]
    if step.too_narrow:
        effects.append("its scope may not reach the other side, and then it orders nothing there")
    message = f"{'signals' if Lack.RELEASE in step.needs else 'waits'} on a {step.kind.value}: {'; '.join(effects)}"
    place = _function(step).module.source.place(call_of(step.access))
    return Finding(RULE, *place, kernel.function.name, Confidence.LIKELY, message, no_fix, step.access.kind)


def _edits(kernel: Kernel, step: Step) -> Iterator[Edit]:
    source, call = _function(step).module.source, call_of(step.access)
    yield from (_barrier(step, side) for side in (Lack.BARRIER_BEFORE, Lack.BARRIER_AFTER) if side in step.lacks)
    is_weak = bool(step.lacks & ORDERS["acq_rel"])
    if step.access.kind in PLAIN:
        tensors = kernel.addresses.bases(step.access.address)
        one_way = any(a.kind in ONE_WAY and kernel.addresses.bases(a.address) == tensors for a in kernel.flow.accesses)
        if not (one_way or _takes_atomics(kernel, step.access)):
            raise NoFix("its flag is not known to have 32 or 64 bits, and smaller types have no atomics")
        yield Edit(source.path, *source.span(call), _as_atomic(step, one_way))
        return
    if is_weak and (sem := option(step.access, "sem")):
        yield Edit(source.path, *source.span(sem), _quoted(step, _stronger(step, sem)))
    scope = option(step.access, "scope")
    widens = step.too_narrow or (is_weak and step.scope is Scope.SYSTEM)
    if widens and scope:
        yield Edit(source.path, *source.span(scope), _quoted(step, _wider(step, scope)))
    elif widens:
        last = max([*call.args, *(keyword.value for keyword in call.keywords)], key=lambda node: source.span(node)[1])
        end, closing = source.span(last)[1], source.span(call)[1] - 1
        # Brackets around the last argument lie outside its span.
        end = closing if ")" in source.text[end:closing].partition(",")[0] else end
        if end == closing and source.text[:closing].rstrip().endswith(","):
            raise NoFix("there is no place for a scope among its arguments")
        yield Edit(source.path, end, end, f", scope={_quoted(step, _scope_name(step.scope))}")


def _barrier(step: Step, side: Lack) -> Edit:
    function, call = _function(step), call_of(step.access)
    source, tl = function.module.source, function.language
    holders = [s for s in scope_statements(function.node) if s.lineno <= call.lineno <= (s.end_lineno or 0)]
    statement, indent, before = holders[-1], source.prefix(holders[-1]), side is Lack.BARRIER_BEFORE
    if indent.strip() or source.segment(statement).startswith(("elif", "while")) or tl is None:
        raise NoFix(f"there is no place for a barrier just {'before' if before else 'after'} it")
    if not before and not isinstance(statement, ast.Expr | ast.Assign):
        raise NoFix("there is no place for a barrier just after it")
    barrier, newline = f"{indent}{tl}.debug_barrier()", source.newline(statement.lineno)
    if before:
        start = source.line_start(statement.lineno)
        return Edit(source.path, start, start, barrier + newline)
    last = statement.end_lineno or statement.lineno
    end = source.line_start(last) + len(source.lines[last - 1].rstrip("\r\n"))
    return Edit(source.path, end, end, newline + barrier)


def _stronger(step: Step, sem: ast.expr) -> str:
    """An order that gives what the step needs, and all that `sem` gave to any caller."""
    choices = [sem.body, sem.orelse] if isinstance(sem, ast.IfExp) else [sem]
    strongest = ORDERS[default_order(step.access)]
    given = (ORDERS.get(str(c.value), strongest) if isinstance(c, ast.Constant) else strongest for c in choices)
    return _order_name(step.needs.union(*given))


def _order_name(needs: frozenset[Lack]) -> str:
    return next(name for name, order in ORDERS.items() if order == needs & ORDERS["acq_rel"])


def _wider(step: Step, scope: ast.expr) -> str:
    """A scope that reaches the other side, and as far as `scope` did for any caller."""
    choices = [scope.body, scope.orelse] if isinstance(scope, ast.IfExp) else [scope]
    given = (SCOPES.get(str(c.value), Scope.DEVICE) if isinstance(c, ast.Constant) else Scope.SYSTEM for c in choices)
    return _scope_name(max(step.scope, *given))


def _scope_name(scope: Scope) -> str:
    return next(name for name in SCOPES if SCOPES[name] is scope)


def _quoted(step: Step, word: str) -> str:
    source = _function(step).module.source
    own = source.segment(call_of(step.access))
    text = own if "'" in own or '"' in own else source.text
    return f"'{word}'" if text.count("'") > text.count('"') else f'"{word}"'


def _takes_atomics(kernel: Kernel, access: Access) -> bool:
    """By the dtype that each launch passes, or by an atomic that the kernel already uses and small types lack."""
    tensors = kernel.addresses.bases(access.address)
    words = (other for other in kernel.flow.accesses if other.kind in _WORDS_ONLY)
    if tensors and any(kernel.addresses.bases(other.address) == tensors for other in words):
        return True
    dtypes = [dtype_of(launch.arguments[name]) or "" for name in tensors for launch in kernel.launches]
    return bool(dtypes) and all(dtype.endswith(("32", "64")) for dtype in dtypes)


def _as_atomic(step: Step, one_way: bool) -> str:
    """Triton's plain loads and stores cannot be ordered, so a flag's become atomics: 3.9's, if it has those."""
    function, call = _function(step), call_of(step.access)
    source, operands = function.module.source, 2 if step.access.writes else 1
    named = [keyword.value for keyword in call.keywords if keyword.arg in ("pointer", "value")]
    if len(given := [*call.args, *named][:operands]) < operands or (step.access.mask and not step.access.writes):
        raise NoFix("an atomic cannot stand in for this masked access")
    arguments = [*map(source.segment, given), *([] if one_way or step.access.writes else ["0"])]
    arguments += [
        f"mask={source.segment(mask)}" for mask in [option(step.access, "mask")] if isinstance(mask, ast.expr)
    ]
    options = {"sem": _order_name(step.needs)} | ({"scope": "sys"} if step.scope is Scope.SYSTEM else {})
    arguments += [f"{name}={_quoted(step, value)}" for name, value in options.items()]
    name = step.access.kind if one_way else "xchg" if step.access.writes else "add"
    return f"{function.language}.atomic_{name}({', '.join(arguments)})"
