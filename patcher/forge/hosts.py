"""The pull requests of GitHub, Gitea and GitLab, in one shape."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Protocol
from urllib.parse import quote

from patcher.forge.api import Api, Refused
from patcher.forge.remotes import Kind, Remote, Token

_FIRST_RELEASE = "2026-12"
"""No pull request of kpatch's is older, which spares a large project hundreds of pages."""
_DRAFT = re.compile(r"(?:(?:wip:|\[wip\]|draft:|\[draft\]|\(draft\)) *)*", re.IGNORECASE)


class State(Enum):
    OPEN = auto()
    CLOSED = auto()
    MERGED = auto()


@dataclass(frozen=True)
class PullRequest:
    number: int
    url: str
    state: State
    branch: str
    base: str
    title: str
    body: str

    @property
    def draft_prefix(self) -> str:
        """How Gitea and GitLab mark a draft."""
        match = _DRAFT.match(self.title)
        return match[0] if match else ""


class Forge(Protocol):
    body_limit: int
    default_branch: str

    def pull_requests(self) -> Iterator[PullRequest]:
        """Open and closed. Only those from the repository that the bot pushes to, since anyone can copy a marker."""

    def open(self, branch: str, base: str, title: str, body: str, draft: bool) -> PullRequest: ...

    def edit(self, request: PullRequest, title: str, body: str, close: bool = False) -> None: ...

    def label(self, request: PullRequest, labels: Sequence[str]) -> list[str]:
        """Gives all the labels that it has afterwards."""


def connect(kind: Kind, url: str, token: Token, target: Remote, source: Remote, tell: Callable[[str], None]) -> Forge:
    api = Api(url, token, tell, write_gap=1 if kind is Kind.GITHUB else 0)
    forges: dict[Kind, Callable[[Api, Remote, Remote], Forge]] = {
        Kind.GITHUB: GitHub,
        Kind.GITEA: Gitea,
        Kind.GITLAB: GitLab,
    }
    return forges[kind](api, target, source)


def _recent(pages: Iterator[list[Any]]) -> Iterator[Any]:
    """`pages` has the newest first."""
    for page in pages:
        yield from page
        if all(item["created_at"] < _FIRST_RELEASE for item in page):
            return


class GitHub:
    body_limit = 65_536
    _listing: Mapping[str, str | int] = {"state": "all", "sort": "created", "direction": "desc", "per_page": 100}

    def __init__(self, api: Api, target: Remote, source: Remote) -> None:
        self._api = api
        found = {r: api.get("repos/" + quote("/".join(r.path.split("/")[-2:]))) for r in {target, source}}
        self._target, self._source = found[target], found[source]
        # A repository that was renamed still answers reads under its old name.
        self._path = f"repos/{quote(self._target['full_name'])}"
        self.default_branch: str = self._target["default_branch"]

    def pull_requests(self) -> Iterator[PullRequest]:
        listed = _recent(self._api.pages(f"{self._path}/pulls", self._listing))
        return (self._request(item) for item in listed if self._is_ours(item["head"]))

    def _is_ours(self, head: Any) -> bool:
        if head["repo"]:
            return bool(head["repo"]["id"] == self._source["id"])
        # The fork has been deleted, and perhaps made again.
        return bool((head.get("user") or {}).get("id") == self._source["owner"]["id"])

    def _request(self, item: Any) -> PullRequest:
        state = State.OPEN if item["state"] == "open" else State.MERGED if item["merged_at"] else State.CLOSED
        # Gitea changes `ref` once the branch is deleted. The label keeps its name.
        branch, base = (item["head"]["label"] or item["head"]["ref"]).rpartition(":")[2], item["base"]["ref"]
        return PullRequest(item["number"], item["html_url"], state, branch, base, item["title"], item["body"] or "")

    def open(self, branch: str, base: str, title: str, body: str, draft: bool) -> PullRequest:
        content: dict[str, object] = {"head": branch, "base": base, "body": body, **self._titled(title, draft)}
        if self._source["id"] == self._target["id"]:
            return self._create(content)
        content["head"] = f"{self._source['owner']['login']}:{branch}"
        if self._source["owner"]["id"] == self._target["owner"]["id"]:
            content["head_repo"] = self._source["full_name"]
        try:
            return self._create(content)
        except Refused as refusal:
            if refusal.status != 422:
                raise
        # By default maintainers may push to the branch, which an app or a private organisation's fork cannot grant.
        return self._create(content | {"maintainer_can_modify": False})

    def _create(self, content: Mapping[str, object]) -> PullRequest:
        return self._request(self._api.write("POST", f"{self._path}/pulls", content))

    def _titled(self, title: str, draft: bool) -> dict[str, object]:
        return {"title": title, "draft": draft}

    def edit(self, request: PullRequest, title: str, body: str, close: bool = False) -> None:
        content = {"title": title, "body": body} | ({"state": "closed"} if close else {})
        self._api.write("PATCH", f"{self._path}/pulls/{request.number}", content)

    def label(self, request: PullRequest, labels: Sequence[str]) -> list[str]:
        answer = self._api.write("POST", f"{self._path}/issues/{request.number}/labels", {"labels": labels})
        return [label["name"] for label in answer]


class Gitea(GitHub):
    """Its API follows GitHub's."""

    _listing: Mapping[str, str | int] = {"state": "all", "limit": 50}

    def _titled(self, title: str, draft: bool) -> dict[str, object]:
        return {"title": "WIP: " * draft + title}


class GitLab:
    body_limit = 1_048_576

    def __init__(self, api: Api, target: Remote, source: Remote) -> None:
        self._api = api
        found = {r: api.get("projects/" + quote(r.gitlab_project(api.url), safe="")) for r in {target, source}}
        self._target, self._source = found[target]["id"], found[source]["id"]
        self._path = f"projects/{self._target}/merge_requests"
        self.default_branch: str = found[target]["default_branch"]

    def pull_requests(self) -> Iterator[PullRequest]:
        query: dict[str, str | int] = {"state": "all", "order_by": "created_at", "sort": "desc", "per_page": 100}
        listed = _recent(self._api.pages(self._path, query))
        return (self._request(item) for item in listed if item["source_project_id"] == self._source)

    def _request(self, item: Any) -> PullRequest:
        state = {"closed": State.CLOSED, "merged": State.MERGED}.get(item["state"], State.OPEN)
        branches = item["source_branch"], item["target_branch"]
        return PullRequest(item["iid"], item["web_url"], state, *branches, item["title"], item["description"] or "")

    def open(self, branch: str, base: str, title: str, body: str, draft: bool) -> PullRequest:
        content = {"source_branch": branch, "target_branch": base, "target_project_id": self._target}
        content |= {"title": "Draft: " * draft + title, "description": body}
        return self._request(self._api.write("POST", f"projects/{self._source}/merge_requests", content))

    def edit(self, request: PullRequest, title: str, body: str, close: bool = False) -> None:
        content = {"title": title, "description": body} | ({"state_event": "close"} if close else {})
        self._api.write("PUT", f"{self._path}/{request.number}", content)

    def label(self, request: PullRequest, labels: Sequence[str]) -> list[str]:
        return list(
            self._api.write("PUT", f"{self._path}/{request.number}", {"add_labels": ",".join(labels)})["labels"]
        )
