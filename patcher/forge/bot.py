"""Bringing the bot's pull requests in line with what a run finds."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from codemods.findings import Skipped
from patcher.discovery import is_source
from patcher.forge import markers
from patcher.forge.api import Refused
from patcher.forge.branches import Branches, Overtaken, branch_for
from patcher.forge.groups import Group, inseparable
from patcher.forge.history import History, read_history
from patcher.forge.hosts import Forge, PullRequest, State
from patcher.forge.markers import Marker, Subject
from patcher.forge.proposals import Proposer
from patcher.report.text import counted
from patcher.survey import Survey
from patcher.verify.verdicts import Verdict

_CLAIMS = {State.OPEN: "already in", State.CLOSED: "turned down in", State.MERGED: "merged and then undone, from"}


@dataclass(frozen=True)
class Manners:
    max_open: int
    labels: Sequence[str]
    draft: bool


@dataclass(frozen=True)
class Scope:
    """What a run looks at. It knows nothing of the faults elsewhere."""

    root: Path
    path: Path
    rules: Collection[str]


@dataclass(frozen=True)
class Bot:
    forge: Forge
    branches: Branches
    base: str
    manners: Manners
    scope: Scope
    found: Survey
    tell: Callable[[str], None]

    @cached_property
    def _history(self) -> History:
        return read_history(self.forge.pull_requests(), self.base, self._following_moves, self._hands_off)

    def _following_moves(self, marker: Marker) -> Marker:
        """A kernel whose file is gone has moved if one of its name has the very same faults."""
        homes = {(s.rule, s.kernel, digest): s for s, faults in self._faulty.items() for digest in (faults, None)}
        moved = {
            old if (self.scope.root / old.path).exists() else homes.get((old.rule, old.kernel, faults), old): faults
            for old, faults in marker.subjects.items()
        }
        return replace(marker, subjects=moved)

    def _hands_off(self, request: PullRequest, marker: Marker) -> str | None:
        if marker.withdrawn:
            return "a person has reopened it"
        if self.branches.is_taken_over(request.branch):
            return "a person has changed its branch" + ", as far as this shallow clone shows" * self.branches.is_shallow
        paths = {self.scope.root / subject.path for subject in marker.subjects}
        if (
            not all(path.is_relative_to(self.scope.path) for path in paths)
            or any(subject.rule not in self.scope.rules for subject in marker.subjects)
            or not all(self.found.request.names(subject.kernel) for subject in marker.subjects)
            or marker.possible > self.found.request.possible
        ):
            return "it has patches that this run does not look for"
        if marker.is_for_call != self._is_for_call:
            return "it has patches that this run does not look for"
        if marker.is_for_call and self._faulty.keys().isdisjoint(marker.subjects):
            return "it may be for another call"
        if any(map(self._is_unread, marker.subjects.keys() - self._faulty.keys())):
            return "one of its files could not be read"
        return None

    @property
    def _is_for_call(self) -> bool:
        return self.found.request.launches is not None

    def _is_unread(self, subject: Subject) -> bool:
        home = self.scope.root / subject.path
        return any(self._may_hide(item, subject.kernel, home) for item in self.found.skipped)

    def _may_hide(self, item: Skipped, kernel: str, home: Path) -> bool:
        """Another file may hold the kernel's launch, or the kernel itself after a move."""
        if item.kernel:
            return item.kernel == kernel
        if home.is_relative_to(item.path):
            return True
        data = self.found.project.files.get(item.path)
        may_name_it = is_source(item.path) if data is None else kernel.encode() in data
        return item.unread and may_name_it

    @cached_property
    def _faulty(self) -> dict[Subject, str]:
        return {s: d for patch in self.found.patches for s, d in markers.subjects(patch, self.scope.root).items()}

    def unclaimed(self) -> Survey:
        """The patches that are the bot's to propose. The rest go before any check, so that nothing builds on them."""
        claims = [self._history.claim_on(markers.subjects(patch, self.scope.root)) for patch in self.found.patches]
        for request, count in Counter(filter(None, claims)).items():
            self.tell(f"Leaving out {counted(count, 'patch')} {_CLAIMS[request.state]} {request.url}")
        return replace(
            self.found, patches=[p for p, claim in zip(self.found.patches, claims, strict=True) if not claim]
        )

    def act(self, proposer: Proposer) -> None:
        parts = inseparable([outcome for outcome in proposer.outcomes if not outcome.held_back])
        # One noisy timing, or a runner with no GPU, is no reason to take a patch out.
        doubted = [
            o
            for o in proposer.outcomes
            if o.held_back and (o.evidence.verdict is not Verdict.REJECTED or o.evidence.too_slow)
        ]
        in_doubt = set(proposer.subjects(doubted))
        # Checks take minutes, in which people close, merge and edit.
        now = {request.number: request for request in self.forge.pull_requests()} if self._history.kept else {}
        still_open = len(self._history.frozen)
        for request, reason in self._history.frozen:
            self.tell(f"Left alone, since {reason}: {request.url}")
        for request, marker in self._history.kept:
            own = [part for part in parts if proposer.subjects(part).keys() & marker.subjects.keys()]
            parts = [part for part in parts if part not in own]
            request = now.get(request.number, request)
            if request.state is not State.OPEN:
                continue
            if own and in_doubt.isdisjoint(marker.subjects):
                self._update(request, marker, [outcome for part in own for outcome in part], proposer)
            elif self._faulty.keys().isdisjoint(marker.subjects):
                self._withdraw(request, marker, proposer.base)
                continue
            else:
                self.tell(
                    f"Left alone, since its faults remain and not all of its patches passed this time: {request.url}"
                )
            still_open += 1
        waiting = 0
        for group in proposer.bundled(parts):
            if still_open >= self.manners.max_open:
                waiting += 1
            elif self._open(group, proposer):
                still_open += 1
        if waiting:
            self.tell(f"{counted(waiting, 'more pull request')} must wait, under --max-open {self.manners.max_open}.")

    def _open(self, group: Group, proposer: Proposer) -> bool:
        branch = branch_for(self.base, proposer.subjects(group))
        while branch in self._history.merged:
            branch += "-again"
        if earlier := self._history.branches.get(branch):
            self.tell(f"Leaving out {counted(len(group), 'patch')} {_CLAIMS[earlier.state]} {earlier.url}")
            return False
        proposal = proposer.propose(group)
        try:
            if self.branches.is_taken_over(branch):
                raise Overtaken
            self.branches.publish(branch, proposal.files, proposal.message)
        except Overtaken:
            self.tell(f"Not opened, since a person has changed the branch {branch}: {proposal.title}")
            return False
        body = proposal.body(self.forge.body_limit)
        request = self.forge.open(branch, self.base, proposal.title, body, self.manners.draft)
        self.tell(f"Opened {request.url}: {proposal.title}")
        self._label(request)
        return True

    def _label(self, request: PullRequest) -> None:
        """Only once, so that a label which a person removes stays off. From a fork, the forge may not allow it."""
        try:
            given = self.forge.label(request, self.manners.labels) if self.manners.labels else []
        except Refused as refusal:
            self.tell(f"It could not be labelled: {refusal}")
            return
        if missing := [name for name in self.manners.labels if name.lower() not in map(str.lower, given)]:
            self.tell(f"The forge did not add these labels, which may not exist: {', '.join(missing)}")

    def _update(self, request: PullRequest, marker: Marker, group: Group, proposer: Proposer) -> None:
        proposal = proposer.propose(group)
        try:
            pushed = self.branches.publish(request.branch, proposal.files, proposal.message)
        except Overtaken:
            self.tell(f"Left alone, since a person has changed its branch: {request.url}")
            return
        if not pushed and proposal.marker == marker:
            self.tell(f"Up to date: {request.url}")
            return
        own_title = marker.title in map(
            markers.digest, (request.title, request.title.removeprefix(request.draft_prefix))
        )
        prefix = "" if proposal.title.startswith(request.draft_prefix) else request.draft_prefix
        title = prefix + proposal.title if own_title else request.title
        self.forge.edit(request, title, proposal.body(self.forge.body_limit, request.body))
        self.tell(f"Updated {request.url}")

    def _withdraw(self, request: PullRequest, marker: Marker, commit: str) -> None:
        remark = f"**kpatch has closed this, since it finds none of these faults at {commit[:12]}.**"
        withdrawn = replace(marker, withdrawn=True)
        body = markers.remarked(request.body, remark, withdrawn)
        if len(body.encode()) > self.forge.body_limit:
            body = markers.written(request.body, remark, withdrawn)
        self.forge.edit(request, request.title, body, close=True)
        self.tell(f"Closed, since its faults are gone: {request.url}")
