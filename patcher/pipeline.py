"""From findings to the patches that may be written."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from codemods.patches import Candidate, KernelId, Patch
from codemods.request import Request
from codemods.rules import RULES, replanned
from codemods.triton import release_atomics
from codemods.triton.analysis import kernel_named
from codemods.project import Project
from codemods.triton.overflows import find_overflows
from patcher.outcomes import Outcome, accepted_edits
from patcher.runs.gate import hold_back_failures
from patcher.runs.recordings import record
from patcher.survey import Survey
from patcher.verify.checker import Checker
from patcher.verify.jobs import Trial
from patcher.verify.plan.planner import Change
from patcher.verify.policy import NOT_CHECKED, Policy, shortfall
from patcher.verify.pool import Pool
from patcher.verify.verdicts import Evidence, Verdict, weakest


def decide(found: Survey, policy: Policy) -> list[Outcome]:
    """Rule after rule, each on the text that those before it leave, so what is checked is what gets written."""
    patches = [patch for patch in found.patches if patch.fixable]
    outcomes: list[Outcome] = []
    with ExitStack() as stack:
        checked = bool(patches) and policy.bar is not Verdict.UNCHECKED
        kernels = list(dict.fromkeys(kernel for patch in patches for kernel in patch.kernels))
        recorded = (
            stack.enter_context(record(policy.command, found.project, kernels)) if checked and policy.command else {}
        )
        checker = Checker(stack.enter_context(Pool(len(patches))), policy) if checked else None
        project = found.project
        for rule in RULES:
            own = [patch for patch in patches if patch.rule == rule]
            stage = _Stage(project, found.request, recorded, outcomes)
            if own and checker:
                decided = checker.each(f"Checking {rule} patches", own, partial(stage.first_that_passes, checker))
            else:
                decided = [stage.unchecked(patch) for patch in own]
            if own and policy.command:
                decided = hold_back_failures(policy.command, found.project, outcomes, decided)
            outcomes, project = [*outcomes, *decided], project.edited(accepted_edits(decided))
    return outcomes


@dataclass(frozen=True)
class _Stage:
    """The patches of one rule."""

    project: Project
    request: Request
    recorded: Mapping[KernelId, Sequence[Trial]]
    earlier: Sequence[Outcome]

    def _planned(self, patch: Patch) -> Patch:
        return patch if patch.candidates else replanned(patch, self.project, self.request)

    def unchecked(self, patch: Patch) -> Outcome:
        candidates = self._planned(patch).candidates
        return Outcome(patch, candidates[0], NOT_CHECKED) if candidates else _without_candidate(patch)

    def first_that_passes(self, checker: Checker, patch: Patch) -> Outcome:
        with checker.analysis:
            candidates = self._planned(patch).candidates
        failed: list[Outcome] = []
        for candidate in candidates:
            evidence = weakest(list(self._evidence(checker, patch, candidate)))
            outcome = Outcome(patch, candidate, evidence, shortfall(evidence, checker.bar))
            # Only a rejection is about the candidate. Whatever else stopped this one stops the next too.
            if evidence.verdict is not Verdict.REJECTED:
                return outcome
            failed.append(outcome)
        slow = [outcome for outcome in failed if outcome.evidence.too_slow]
        return (
            min(slow, key=lambda o: o.evidence.time_ratio or 0, default=failed[0])
            if failed
            else _without_candidate(patch)
        )

    def _evidence(self, checker: Checker, patch: Patch, candidate: Candidate) -> Iterator[tuple[str, Evidence]]:
        cures_all = all(finding.fixable for finding in patch.findings)
        with checker.analysis:
            after = self.project.edited(candidate.edits)
        for kernel in patch.kernels:
            with checker.analysis:
                original, patched = kernel_named(self.project, kernel), kernel_named(after, kernel)
                assert original is not None and patched is not None
                overflows = find_overflows(original, self.request.model, self.request.possible)
            change = Change(original, patched, self.project, after, overflows, cures_all, self.recorded.get(kernel, ()))
            evidence = checker.check(change, self._spent(kernel))
            yield kernel.name, evidence
            if evidence.verdict is Verdict.REJECTED and not evidence.too_slow:
                return

    def _spent(self, kernel: KernelId) -> float:
        """The percentage by which earlier patches have slowed a kernel, which this one's budget has to cover too."""
        earlier = (o for o in self.earlier if not o.held_back and kernel in o.patch.kernels)
        # Curing a race has a budget of its own.
        return sum(
            max(100 * ((o.evidence.time_ratio or 1) - 1), 0) for o in earlier if o.patch.rule != release_atomics.RULE
        )


def _without_candidate(patch: Patch) -> Outcome:
    reason = "its edits would overlap each other, or an earlier patch"
    return Outcome(patch, Candidate("no edit", ()), Evidence(Verdict.UNCHECKED, reason), reason)
