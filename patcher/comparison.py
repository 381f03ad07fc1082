"""Checking the kernel changes that a person made since a git revision."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import filterfalse
from pathlib import Path

from codemods.cuda import ranked
from codemods.cuda.analysis import Kernel as NativeKernel
from codemods.cuda.protocols import protocols_of
from codemods.patches import KernelId
from codemods.project import Project, is_cpp
from codemods.request import Request
from codemods.triton.analysis import Kernel, kernel_named, kernels_in
from codemods.triton.ranked import find_overflows
from patcher.changes import has_changed, host_code
from patcher.git import commit_of, project_at
from patcher.runs.recordings import record
from patcher.survey import refuse_unmatched
from patcher.verify.cuda import changes as cuda
from patcher.verify.opening import open_checker
from patcher.verify.plan.planner import Change
from patcher.verify.policy import NOT_CHECKED, Policy, shortfall
from patcher.verify.verdicts import Evidence, Verdict


@dataclass(frozen=True)
class Judged:
    kernel: KernelId
    evidence: Evidence
    shortfall: str | None


def compare_with(revision: str, root: Path, now: Project, policy: Policy, request: Request) -> list[Judged]:
    sizes, possible, paths = request.model, request.possible, sorted(request.paths)
    then = project_at(commit_of(root, revision), root, now)
    in_triton, in_cpp = kernels_in(now, [*filterfalse(is_cpp, paths)]), now.cuda.kernels_in(filter(is_cpp, paths))
    refuse_unmatched(request.kernels, [*(k.function.name for k in in_triton), *(k.id.name for k in in_cpp)])
    pairs = [(kernel_named(then, k.function.id), k) for k in in_triton if request.names(k.function.name)]
    changed = [(old, new) for old, new in pairs if old and has_changed(new.function.id, then, now)]
    native = _native_changes(then, now, [k for k in in_cpp if request.names(k.id.name)], request)
    ids = [new.function.id for _, new in changed]
    if policy.bar is Verdict.UNCHECKED or not (changed or native):
        return [Judged(kernel, NOT_CHECKED, None) for kernel in (*ids, *(change.patched.id for change in native))]
    with ExitStack() as stack:
        recorded = stack.enter_context(record(policy.command, now, ids)) if policy.command else {}
        checker = stack.enter_context(open_checker(policy, len(changed) + len(native)))

        def judge(pair: tuple[Kernel, Kernel]) -> Judged:
            with checker.analysis:
                before, after = (find_overflows(kernel, sizes, possible) for kernel in pair)
            kernel = pair[1].function.id
            # The command ran today's host code, so its launches fit the old kernel only if that code is the same.
            replayable = (
                host_code(pair[0]) == host_code(pair[1])
                and pair[0].flow.parameters.keys() == pair[1].flow.parameters.keys()
            )
            launches = recorded.get(kernel, ()) if replayable else ()
            evidence = checker.check(Change(*pair, then, now, before, not after.risks, launches))
            return Judged(kernel, evidence, shortfall(evidence, checker.bar))

        def judge_native(change: cuda.Change) -> Judged:
            evidence, kernel = checker.check_native(change), change.patched.id
            return Judged(kernel, evidence, shortfall(evidence, checker.bar_for(now, kernel.path)))

        judged = checker.each("Checking kernels", changed, judge) if changed else []
        return judged + (checker.each("Checking C++ kernels", native, judge_native) if native else [])


def _native_changes(
    then: Project, now: Project, kernels: Sequence[NativeKernel], request: Request
) -> list[cuda.Change]:
    """The compiler reads the tree on disk, so each version is that tree with the files that it sees in their place."""
    model, possible, found = request.model, request.possible, []
    for new in kernels:
        old = then.cuda.named(new.id) if new.id.path in then.files else None
        if old and has_changed(new.id, then, now):
            seen = {*now.sources.closure(new.id.path), *now.sources.reach(new.function)} & then.files.keys()
            before = now.with_sources(then.source(path) for path in seen if then.files[path] != now.files[path])
            cured = not any(ranked.find_overflows(view, model, possible) for view in new.views)
            was_racy, is_racy = (any(s.lacks for p in protocols_of([k]) for s in p.steps) for k in (old, new))
            found.append(
                cuda.Change(before.cuda.named(new.id) or old, new, before, now, model, cured, was_racy and not is_racy)
            )
    return found
