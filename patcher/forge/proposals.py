"""A group of patches as one pull request."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from codemods.callers import Callers
from codemods.patches import KernelId
from patcher.forge import markers
from patcher.forge.groups import Group, bundled
from patcher.forge.markers import Marker, Subject
from patcher.formatting import final_files
from patcher.outcomes import Outcome
from patcher.report import pull_request
from patcher.survey import Survey


@dataclass(frozen=True)
class Proposal:
    title: str
    message: str
    """For the commit."""
    facts: pull_request.Facts
    files: dict[Path, bytes]
    marker: Marker

    def body(self, limit: int, current: str = "") -> str:
        room = limit - len(markers.written(current, "", self.marker).encode())
        return markers.written(current, pull_request.body(self.facts, room), self.marker)


@dataclass(frozen=True)
class Proposer:
    found: Survey
    """With the patches that other pull requests hold."""
    outcomes: Sequence[Outcome]
    root: Path
    base: str
    """The commit that was checked."""
    title_prefix: str
    repairs: Sequence[pull_request.Repair] = ()

    def bundled(self, parts: Sequence[Group]) -> list[Group]:
        """A call works only once all of its patches are merged."""
        return [[outcome for part in parts for outcome in part]] if self.repairs and parts else bundled(parts)

    def subjects(self, group: Group) -> dict[Subject, str]:
        return {s: faults for outcome in group for s, faults in markers.subjects(outcome.patch, self.root).items()}

    def propose(self, group: Group) -> Proposal:
        files = final_files(self.found.project, group)
        held = [o for o in self.outcomes if o.held_back and any(f.path in files for f in o.patch.findings)]
        unfixed = [finding for finding in self.found.findings if finding.path in files and not finding.fixable]
        in_order = sorted(group, key=lambda outcome: outcome.patch.findings[0].place)
        facts = pull_request.Facts(
            in_order, held, unfixed, self.root, self.base, self.repairs, self._callers, self._faulty_after(group)
        )
        title = " ".join([*self.title_prefix.split(), pull_request.title(facts)])
        said = [(o.candidate.summary, o.evidence.verdict, [f.line for f in o.patch.findings]) for o in (*group, *held)]
        subjects = self.subjects(group)
        content = markers.digest(self.base, title, said, len(held), len(unfixed), sorted(subjects.values()))
        marker = Marker(
            subjects, markers.digest(title), content, self.found.request.possible, is_for_call=bool(self.repairs)
        )
        return Proposal(title, f"{title}\n\n{pull_request.commit_body(facts)}", facts, files, marker)

    @cached_property
    def _callers(self) -> dict[KernelId, list[str]]:
        callers = Callers(self.found.project)
        return {kernel: callers.of(kernel) for kernel in {k for patch in self.found.patches for k in patch.kernels}}

    def _faulty_after(self, group: Group) -> frozenset[KernelId]:
        cured = {(outcome.patch.rule, kernel) for outcome in group for kernel in outcome.patch.kernels}
        faults = ((patch.kernel_of(finding), finding) for patch in self.found.patches for finding in patch.findings)
        return frozenset(kernel for kernel, f in faults if not f.fixable or (f.rule, kernel) not in cured)
