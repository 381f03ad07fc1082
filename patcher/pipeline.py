"""From candidate patches to the ones that may be written."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial

from codemods.patches import Candidate, KernelId, Patch
from codemods.triton.analysis import kernel_named
from codemods.triton.overflows import find_overflows
from patcher.outcomes import Outcome
from patcher.runs.gate import hold_back_failures
from patcher.runs.recordings import record
from patcher.survey import Survey
from patcher.verify.checker import Checker
from patcher.verify.jobs import Trial
from patcher.verify.plan.planner import Change
from patcher.verify.policy import NOT_CHECKED, Policy, shortfall
from patcher.verify.pool import Pool
from patcher.verify.verdicts import Evidence, Verdict, weakest

Recorded = Mapping[KernelId, Sequence[Trial]]


def decide(found: Survey, policy: Policy) -> list[Outcome]:
    patches = [patch for patch in found.patches if patch.candidates]
    if policy.bar is Verdict.UNCHECKED or not patches:
        return [Outcome(patch, patch.candidates[0], NOT_CHECKED) for patch in patches]
    kernels = [kernel for patch in patches for kernel in patch.kernels]
    with ExitStack() as stack:
        recorded = stack.enter_context(record(policy.command, found.project, kernels)) if policy.command else {}
        checker = Checker(stack.enter_context(Pool(len(patches))), policy)
        outcomes = checker.each("Checking patches", patches, partial(_first_that_passes, found, checker, recorded))
    return hold_back_failures(policy.command, found.project, outcomes) if policy.command else outcomes


def _first_that_passes(found: Survey, checker: Checker, recorded: Recorded, patch: Patch) -> Outcome:
    failed: list[Outcome] = []
    for candidate in patch.candidates:
        evidence = weakest(list(_evidence(found, checker, recorded, patch, candidate)))
        outcome = Outcome(patch, candidate, evidence, shortfall(evidence, checker.bar))
        # Only a rejection is about the candidate. Whatever else stopped this one stops the next too.
        if evidence.verdict is not Verdict.REJECTED:
            return outcome
        failed.append(outcome)
    slow = [outcome for outcome in failed if outcome.evidence.too_slow]
    return min(slow, key=lambda outcome: outcome.evidence.time_ratio or 0) if slow else failed[0]


def _evidence(
    found: Survey, checker: Checker, recorded: Recorded, patch: Patch, candidate: Candidate
) -> Iterator[tuple[str, Evidence]]:
    cures_all = all(finding.fixable for finding in patch.findings)
    with checker.analysis:
        after = found.project.edited(candidate.edits)
    for kernel in patch.kernels:
        with checker.analysis:
            original, patched = kernel_named(found.project, kernel), kernel_named(after, kernel)
            assert original is not None and patched is not None
            overflows = find_overflows(original, found.request.model, found.request.possible)
        change = Change(original, patched, found.project, after, overflows, cures_all, recorded.get(kernel, ()))
        evidence = checker.check(change)
        yield kernel.name, evidence
        if evidence.verdict is Verdict.REJECTED and not evidence.too_slow:
            return
