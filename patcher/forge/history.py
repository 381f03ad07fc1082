"""What the bot's earlier pull requests mean for this run."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from patcher.forge import markers
from patcher.forge.branches import PREFIX
from patcher.forge.hosts import PullRequest, State
from patcher.forge.markers import Marker, Subject


@dataclass
class History:
    root: Path
    kept: list[tuple[PullRequest, Marker]] = field(default_factory=list)
    """The open ones that this run updates or closes, oldest first."""
    frozen: list[tuple[PullRequest, str]] = field(default_factory=list)
    """The other open ones, each with the reason to leave it alone."""
    claims: dict[tuple[str, str], list[tuple[Subject, str | None, PullRequest]]] = field(default_factory=dict)
    """What must not be proposed again, by rule and kernel. With a digest, that holds only for those very faults."""
    branches: dict[str, PullRequest] = field(default_factory=dict)
    """Where no new pull request may come from."""

    def claim_on(self, subjects: Mapping[Subject, str]) -> PullRequest | None:
        for subject, faults in subjects.items():
            for old, old_faults, request in self.claims.get((subject.rule, subject.kernel), ()):
                moved = not (self.root / old.path).exists()
                if (old == subject or moved) and old_faults in (None, faults):
                    return request
        return None

    def claim(self, request: PullRequest, marker: Marker | None) -> None:
        for subject, faults in marker.subjects.items() if marker else ():
            # The same faults after a merge mean a revert. New ones in that kernel are worth a new pull request.
            claim = subject, faults if request.state is State.MERGED else None, request
            self.claims.setdefault((subject.rule, subject.kernel), []).append(claim)


def read_history(
    requests: Iterable[PullRequest], base: str, root: Path, hands_off: Callable[[PullRequest, Marker], str | None]
) -> History:
    history = History(root)
    own = {request.number: request for request in requests if request.branch.startswith(PREFIX)}
    for _, request in sorted(own.items()):
        marker = markers.read(request.body)
        if request.state is State.CLOSED and marker and marker.withdrawn:
            continue
        if request.state is not State.MERGED:
            history.branches[request.branch] = request
        if request.base != base:
            continue
        if request.state is State.OPEN:
            reason = hands_off(request, marker) if marker else "its marker has been removed"
            if marker and not reason:
                history.kept.append((request, marker))
                continue
            history.frozen.append((request, reason or ""))
        history.claim(request, marker)
    return history
