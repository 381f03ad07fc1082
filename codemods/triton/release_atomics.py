"""release-atomics: one block signals another before its data is visible, or the other reads without acquiring.

The fix gives the signal release semantics and a barrier before it, and the wait acquire semantics.
"""

import ast
from collections.abc import Collection, Iterator, Sequence

from codemods.findings import Confidence, Finding
from codemods.patches import Candidate, Edit, NoFix, Patch
from codemods.request import Request
from codemods.triton.analysis import Kernel, sharing_code
from codemods.triton.kernels import JitFunction
from codemods.triton.modules import Module, Project
from codemods.triton.protocols import Step, call_of, option, protocol_steps, spin_waits
from codemods.triton.syntax import scope_statements
from codemods.triton.tensors import dtype_of
from codemods.triton.values import Access

RULE = "release-atomics"
_PLAIN = ("load", "store")
_WORDS_ONLY = ("atomic_xchg", "atomic_and", "atomic_or", "atomic_xor", "atomic_max", "atomic_min")
_ORDERS = {(False, False): "relaxed", (True, False): "acquire", (False, True): "release", (True, True): "acq_rel"}


def run(project: Project, kernels: Sequence[Kernel], request: Request) -> Iterator[Patch]:
    awaited: dict[Module, set[str]] = {}
    for kernel in kernels:
        names = (name for wait in spin_waits(kernel) for name in kernel.addresses.bases(wait.polls[-1].address))
        awaited.setdefault(kernel.function.module, set()).update(names)
    faulty = {kernel: faults(kernel, awaited[kernel.function.module]) for kernel in kernels}
    faulty = {
        k: inside
        for k, steps in faulty.items()
        if (inside := [s for s in steps if _function(s).module.path in request.paths])
    }
    for group in sharing_code(kernels, {kernel: set(map(_function, steps)) for kernel, steps in faulty.items()}):
        by_call = {
            call_of(step.access): (kernel, step) for kernel in reversed(group) for step in faulty.get(kernel, ())
        }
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
        candidates = (Candidate(summary, tuple(edits)),) if edits and request.fixes else ()
        own, changes = tuple(k.function.id for k in group), frozenset(_function(s).id for _, s in by_call.values())
        yield Patch(RULE, tuple(findings), own, candidates, context, changes=changes)


def faults(kernel: Kernel, awaited_elsewhere: Collection[str] = ()) -> list[Step]:
    return [step for step in protocol_steps(kernel, awaited_elsewhere) if _missing(step)]


def _function(step: Step) -> JitFunction:
    assert step.access.result is not None and step.access.result.function is not None
    return step.access.result.function


def _ordering(step: Step) -> tuple[bool, bool]:
    """Whether the access acquires, and releases. Triton's default does both, and a computed `sem` is trusted."""
    sem = "relaxed" if step.access.kind in _PLAIN else getattr(option(step.access, "sem"), "value", None)
    return next((pair for pair, name in _ORDERS.items() if name == sem), (True, True))


def _missing(step: Step) -> list[str]:
    acquires, releases = _ordering(step)
    lacks = {"acquire": step.acquires > acquires, "release": step.releases > releases}
    return [name for name, absent in (lacks | {"barrier": step.covers_block > step.has_barrier}).items() if absent]


def _finding(kernel: Kernel, step: Step, no_fix: str | None) -> Finding:
    call, source, missing = call_of(step.access), _function(step).module.source, _missing(step)
    effects = {
        "acquire": "without acquire, the loads after it can return stale data",
        "release": "without release, another block can see it before the writes that it announces",
        "barrier": "with no barrier before it, one thread signals while the others' writes are still in flight",
    }
    message = f"{'signals' if step.releases else 'waits'} on a {step.kind.value}: "
    place = source.place(call)
    return Finding(
        RULE,
        *place,
        kernel.function.name,
        Confidence.LIKELY,
        message + "; ".join(map(effects.__getitem__, missing)),
        no_fix,
        step.access.kind,
    )


def _edits(kernel: Kernel, step: Step) -> Iterator[Edit]:
    function, call, missing = _function(step), call_of(step.access), _missing(step)
    source, tl = function.module.source, function.language
    if "barrier" in missing:
        holders = [s for s in scope_statements(function.node) if s.lineno <= call.lineno <= (s.end_lineno or 0)]
        statement, indent = holders[-1], source.prefix(holders[-1])
        if indent.strip() or source.segment(statement).startswith(("elif", "while")) or tl is None:
            raise NoFix("there is no place for a barrier just before it")
        start = source.line_start(statement.lineno)
        yield Edit(source.path, start, start, f"{indent}{tl}.debug_barrier(){source.newline(statement.lineno)}")
    if missing == ["barrier"]:
        return
    acquires, releases = _ordering(step)
    sem = _ORDERS[acquires or step.acquires, releases or step.releases]
    if written := option(step.access, "sem"):
        start, end = source.span(written)
        yield Edit(source.path, start + 1, end - 1, sem)
    elif _takes_atomics(kernel, step.access):
        yield Edit(source.path, *source.span(call), _as_atomic(step, sem))
    else:
        raise NoFix("its flag is not known to have 32 or 64 bits, and smaller types have no atomics")


def _takes_atomics(kernel: Kernel, access: Access) -> bool:
    """By the dtype that each launch passes, or by an atomic that the kernel already uses and small types lack."""
    tensors = kernel.addresses.bases(access.address)
    words = (other for other in kernel.flow.accesses if other.kind in _WORDS_ONLY)
    if tensors and any(kernel.addresses.bases(other.address) == tensors for other in words):
        return True
    dtypes = [dtype_of(launch.arguments[name]) or "" for name in tensors for launch in kernel.launches]
    return bool(dtypes) and all(dtype.endswith(("32", "64")) for dtype in dtypes)


def _as_atomic(step: Step, sem: str) -> str:
    """Triton's plain loads and stores cannot be ordered, so a flag's become atomics."""
    function, call = _function(step), call_of(step.access)
    source, operands = function.module.source, 2 if step.access.writes else 1
    named = [keyword.value for keyword in call.keywords if keyword.arg in ("pointer", "value")]
    if len(given := [*call.args, *named][:operands]) < operands or (step.access.mask and not step.access.writes):
        raise NoFix("an atomic cannot stand in for this masked access")
    quote = "'" if source.text.count("'") > source.text.count('"') else '"'
    arguments = [*map(source.segment, given), *["0"] * (not step.access.writes)]
    arguments += [
        f"mask={source.segment(mask)}" for mask in [option(step.access, "mask")] if isinstance(mask, ast.expr)
    ]
    # A volatile access is seen by the whole system, and a partner in another kernel may be on another GPU.
    options = {"sem": sem} | ({"scope": "sys"} if step.remote else {})
    arguments += [f"{name}={quote}{value}{quote}" for name, value in options.items()]
    return f"{function.language}.atomic_{'xchg' if step.access.writes else 'add'}({', '.join(arguments)})"
