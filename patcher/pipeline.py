"""From findings to the patches that may be written."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

from codemods.patches import Candidate, KernelId, Patch
from codemods.project import Project, is_cpp
from codemods.request import Request
from codemods.rules import RULES
from codemods.search import prepare_to_replan, replanned
from codemods.triton.analysis import kernel_named
from codemods.triton.kernels import find_function
from codemods.triton.wanted import wanted_overflows
from patcher.outcomes import DECLINED, NOT_REVIEWED, Answer, Outcome, accepted_edits, without_clashes
from patcher.processes import BATCH, on_every_core
from patcher.rereading import reread
from patcher.runs.gate import hold_back_failures, tested_copy
from patcher.runs.recordings import record, record_if_it_runs
from patcher.survey import Survey
from patcher.verify.checker import Checker
from patcher.verify.cuda import changes as cuda
from patcher.verify.jobs import Trial
from patcher.verify.opening import open_checker
from patcher.verify.plan.planner import Change
from patcher.verify.policy import NOT_CHECKED, Policy, shortfall
from patcher.verify.verdicts import Evidence, Verdict, weakest

Ask = Callable[[Outcome, Sequence[Outcome], int, int], Answer]
"""Takes a patch that passed, those accepted so far, and its number out of how many."""


def decide(
    found: Survey, policy: Policy, *, ask: Ask | None = None, small_runs: Callable[[], Sequence[str]] = tuple
) -> list[Outcome]:
    """Rule after rule, each on the text that those before it leave, so what is checked is what gets written.

    With `ask`, a rule's patches are put to a person before the next rule's are planned. On a GPU, the launches of
    `small_runs` are recorded and checked too.
    """
    patches = [patch for patch in found.patches if patch.fixable]
    outcomes: list[Outcome] = []
    choices = _Choices(ask, len(patches))
    with ExitStack() as stack:
        checked = bool(patches) and policy.bar is not Verdict.UNCHECKED
        kernels = list(dict.fromkeys(k for patch in patches for k in patch.kernels if not is_cpp(k.path)))
        recording = checked and policy.command and kernels
        recorded = (
            stack.enter_context(record(policy.command, found.project, kernels)) if recording and policy.command else {}
        )
        native = [patch.kernels[0].path for patch in patches if is_cpp(patch.kernels[0].path)]
        tree = stack.enter_context(tested_copy(policy.command, native)) if native and policy.command else None
        checker = stack.enter_context(open_checker(policy, len(patches))) if checked else None
        for command in small_runs() if checker and checker.pool.machine.gpu and not policy.ray else ():
            more = stack.enter_context(record_if_it_runs(command, found.project, kernels))
            recorded = {kernel: [*recorded.get(kernel, ()), *more.get(kernel, ())] for kernel in kernels}
        project, decided = found.project, list[Outcome]()
        for rule in RULES:
            own = [patch for patch in patches if patch.rule == rule]
            if choices.quit or not own:
                outcomes += (Outcome(patch, Candidate("no edit", ()), NOT_CHECKED, NOT_REVIEWED) for patch in own)
                continue
            project = project.edited(accepted_edits(decided))
            stage = _Stage(project, found.request, recorded, outcomes)
            if checker:
                decided = checker.each(f"Checking {rule} patches", own, partial(stage.first_that_passes, checker))
            else:
                decided = stage.unchecked(own)
            decided = untested = reread(project, found.request, without_clashes(decided))
            if policy.command:
                decided = hold_back_failures(policy.command, found.project, outcomes, decided, tree)
            decided = choices.among(decided, outcomes)
            if policy.command and not choices.quit and any(outcome.held_back == DECLINED for outcome in decided):
                # The command has passed with all of the rule's patches, and not yet with these few.
                chosen = [now if now.held_back else then for then, now in zip(untested, decided, strict=True)]
                decided = hold_back_failures(policy.command, found.project, outcomes, chosen, tree)
            outcomes = [*outcomes, *decided]
    return outcomes


@dataclass
class _Choices:
    ask: Ask | None
    """None once there is nothing to ask."""
    total: int
    quit: bool = False

    def among(self, decided: Sequence[Outcome], earlier: Sequence[Outcome]) -> list[Outcome]:
        settled = list(earlier)
        for outcome in decided:
            if self.ask and not self.quit and not outcome.held_back:
                answer = self.ask(outcome, [o for o in settled if not o.held_back], len(settled) + 1, self.total)
                self.ask, self.quit = None if answer is Answer.ALL else self.ask, answer is Answer.QUIT
                outcome = replace(outcome, held_back=DECLINED if answer is Answer.NO else None)
            if self.quit and not outcome.held_back:
                outcome = replace(outcome, held_back=NOT_REVIEWED)
            settled.append(outcome)
        return settled[len(earlier) :]


@dataclass(frozen=True)
class _Stage:
    """The patches of one rule."""

    project: Project
    request: Request
    recorded: Mapping[KernelId, Sequence[Trial]]
    earlier: Sequence[Outcome]

    def _planned(self, patch: Patch, alternatives: bool = True) -> Patch:
        if patch.candidates and (self.request.alternatives or not alternatives):
            return patch
        return replanned(patch, self.project, replace(self.request, alternatives=alternatives))

    def unchecked(self, patches: Sequence[Patch]) -> list[Outcome]:
        def plan(patch: Patch) -> tuple[Candidate, ...]:
            return self._planned(patch, alternatives=False).candidates

        lacking = [patch for patch in patches if not patch.candidates]
        if len(lacking) >= BATCH / 2:
            prepare_to_replan(lacking)
        answers = iter(on_every_core(plan, lacking))
        # An error that a forked process lists is lost with it, so those patches are planned again here.
        planned = [patch.candidates or next(answers) or plan(patch) for patch in patches]
        return [
            Outcome(patch, candidates[0], NOT_CHECKED) if candidates else _without_candidate(patch)
            for patch, candidates in zip(patches, planned, strict=True)
        ]

    def first_that_passes(self, checker: Checker, patch: Patch) -> Outcome:
        """A plain candidate has to be shown to be free. Failing that the gated one is taken, or else the least slow."""
        with checker.analysis:
            planned = self._planned(patch).candidates
            is_tuned = self._is_tuned(patch)
        # One launch shows nothing of another config, or of another number of trips.
        candidates = sorted(planned, key=lambda own: 1 if own.is_gated else 2 * (is_tuned or own.is_in_loop))
        tried: list[Outcome] = []
        for candidate in candidates:
            # Only a rejection is about the candidate. Whatever else stopped one stops the next of its form too.
            if any(o.candidate.is_gated == candidate.is_gated and _is_undecided(o.evidence) for o in tried):
                continue
            # In C++ a type that reaches a helper may be wide in both arms of a gate.
            has_budget = len(candidates) > 1 and (not candidate.is_gated or is_cpp(patch.kernels[0].path))
            tried.append(self._outcome(checker, patch, candidate, has_budget))
            if not tried[-1].held_back and not (has_budget and tried[-1].evidence.too_slow):
                return tried[-1]
        if slow := [outcome for outcome in tried if outcome.evidence.too_slow]:
            least = min(slow, key=lambda outcome: outcome.evidence.time_ratio or 0)
            tried.insert(0, self._outcome(checker, patch, least.candidate, has_budget=False))
        best = max(tried, key=lambda outcome: (not outcome.held_back, outcome.evidence.verdict), default=None)
        return best or _without_candidate(patch)

    def _is_tuned(self, patch: Patch) -> bool:
        functions = (find_function(self.project, kernel) for kernel in patch.kernels if not is_cpp(kernel.path))
        return any(function and function.is_tuned for function in functions)

    def _outcome(self, checker: Checker, patch: Patch, candidate: Candidate, has_budget: bool) -> Outcome:
        with checker.analysis:
            [read] = reread(self.project, self.request, [Outcome(patch, candidate, NOT_CHECKED)])
        if read.held_back:
            return read
        evidence = weakest(list(self._evidence(checker, patch, candidate, has_budget)))
        bar = checker.bar_for(self.project, patch.kernels[0].path)
        # Neither a narrow arm with the original's code nor a stronger order can harm an input that worked.
        is_harmless = (candidate.is_gated and evidence.same_code) or RULES[patch.rule].cures_race
        if is_harmless and checker.policy.bar is None:
            bar = min(bar, Verdict.COMPILED)
        return Outcome(patch, candidate, evidence, shortfall(evidence, bar))

    def _evidence(
        self, checker: Checker, patch: Patch, candidate: Candidate, has_budget: bool
    ) -> Iterator[tuple[str, Evidence]]:
        with checker.analysis:
            after = self.project.edited(candidate.edits)
        for kernel in patch.kernels:
            check = self._check_native if is_cpp(kernel.path) else self._check_triton
            evidence = check(checker, patch, kernel, after, self._spent(kernel) if has_budget else -math.inf)
            yield kernel.name, evidence
            if evidence.verdict is Verdict.REJECTED and not evidence.too_slow:
                return

    def _check_triton(self, checker: Checker, patch: Patch, kernel: KernelId, after: Project, spent: float) -> Evidence:
        with checker.analysis:
            original, patched = kernel_named(self.project, kernel), kernel_named(after, kernel)
            assert original is not None and patched is not None
            overflows = wanted_overflows(original, self.request)
        recorded = self.recorded.get(kernel, ())
        change = Change(original, patched, self.project, after, overflows, patch.cures_all, recorded)
        return checker.check(change, spent)

    def _check_native(self, checker: Checker, patch: Patch, kernel: KernelId, after: Project, spent: float) -> Evidence:
        with checker.analysis:
            original, patched = self.project.cuda.named(kernel), after.cuda.named(kernel)
        if original is None or patched is None:
            return Evidence(Verdict.REJECTED, "the patched kernel does not parse")
        orders = RULES[patch.rule].cures_race
        change = cuda.Change(original, patched, self.project, after, self.request.model, patch.cures_all, orders)
        return checker.check_native(change, spent)

    def _spent(self, kernel: KernelId) -> float:
        """The percentage by which earlier patches have slowed a kernel, which this one's budget has to cover too."""
        earlier = (o for o in self.earlier if not o.held_back and kernel in o.patch.kernels)
        # Curing a race has a budget of its own.
        return sum(
            max(100 * ((o.evidence.time_ratio or 1) - 1), 0) for o in earlier if not RULES[o.patch.rule].cures_race
        )


def _is_undecided(evidence: Evidence) -> bool:
    return evidence.verdict is not Verdict.REJECTED and not evidence.too_slow


def _without_candidate(patch: Patch) -> Outcome:
    reason = "no edit could be planned on the text that earlier patches leave"
    return Outcome(patch, Candidate("no edit", ()), Evidence(Verdict.UNCHECKED, reason), reason)
