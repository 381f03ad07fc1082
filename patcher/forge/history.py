"""What the bot's earlier pull requests mean for this run."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from patcher.forge import markers
from patcher.forge.branches import PREFIX
from patcher.forge.hosts import PullRequest, State
from patcher.forge.markers import Marker, Subject


@dataclass
class History:
    kept: list[tuple[PullRequest, Marker]] = field(default_factory=list)
    """The open ones that this run updates or closes, oldest first."""
    frozen: list[tuple[PullRequest, str]] = field(default_factory=list)
    """The other open ones, each with the reason to leave it alone."""
    claims: dict[tuple[Subject, str | None], PullRequest] = field(default_factory=dict)
    """What must not be proposed again. With a digest, that holds only for those very faults."""
    merged: set[str] = field(default_factory=set)
    """Branches that may still hold what people added before the merge."""
    branches: dict[str, PullRequest] = field(default_factory=dict)
    """Where no new pull request may come from."""

    def claim_on(self, subjects: Mapping[Subject, str]) -> PullRequest | None:
        keys = ((subject, digest) for subject, faults in subjects.items() for digest in (None, faults))
        return next(filter(None, map(self.claims.get, keys)), None)


def read_history(
    requests: Iterable[PullRequest],
    base: str,
    updated: Callable[[Marker], Marker],
    hands_off: Callable[[PullRequest, Marker], str | None],
) -> History:
    history = History()
    own = {request.number: request for request in requests if request.branch.startswith(PREFIX)}
    for _, request in sorted(own.items()):
        marker = updated(stored) if (stored := markers.read(request.body)) else None
        if request.state is State.CLOSED and marker and marker.withdrawn:
            continue
        if request.state is State.MERGED:
            history.merged.add(request.branch)
        else:
            history.branches[request.branch] = request
        if request.base != base:
            continue
        if request.state is State.OPEN:
            reason = hands_off(request, marker) if marker else "its marker has been removed"
            if marker and not reason:
                history.kept.append((request, marker))
                continue
            history.frozen.append((request, reason or ""))
        for subject, faults in marker.subjects.items() if marker else ():
            # The same faults after a merge mean a revert. New ones in that kernel are worth a new pull request.
            history.claims[subject, faults if request.state is State.MERGED else None] = request
    return history
