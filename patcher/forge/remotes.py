"""Which forge a git remote is on, and the token for it."""

import base64
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from urllib.parse import urlsplit

from patcher.errors import KpatchError


class Kind(str, Enum):
    GITHUB = "github"
    GITLAB = "gitlab"
    GITEA = "gitea"


_OWN_VARIABLES = {
    Kind.GITHUB: ("GITHUB_TOKEN", "GH_TOKEN"),
    Kind.GITLAB: ("GITLAB_TOKEN",),
    Kind.GITEA: ("GITEA_TOKEN",),
}
_HOST_NAMES = {Kind.GITHUB: r"github|\.ghe\.com$", Kind.GITLAB: "gitlab", Kind.GITEA: r"gitea|forgejo|^codeberg\.org$"}
_SCP = re.compile(r"(?:[^@/]+@)?(?P<host>[^:/]+):(?!//)(?P<path>.+)")


@dataclass(frozen=True)
class Remote:
    url: str
    """For git, with no password."""
    host: str
    site: str
    """The scheme, host and port of the forge's web pages."""
    path: str

    @classmethod
    def parse(cls, url: str) -> "Remote | None":
        if scp := _SCP.fullmatch(url):
            return cls(url, scp["host"], f"https://{scp['host']}", _project_path(scp["path"]))
        parts = urlsplit(url)
        if not parts.hostname or parts.scheme not in ("http", "https", "ssh"):
            return None
        if parts.scheme == "ssh":
            return cls(url, parts.hostname, f"https://{parts.hostname}", _project_path(parts.path))
        site = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
        return cls(site + parts.path, parts.hostname, site, _project_path(parts.path))

    @property
    def kind(self) -> Kind:
        """The token goes only to a forge that is known by name, so no server is asked what it is."""
        for kind, pattern in _HOST_NAMES.items():
            if re.search(pattern, self.host):
                return kind
        raise KpatchError(f"cannot tell which forge {self.host} runs; pass --forge github, gitlab or gitea")

    def api_url(self, kind: Kind) -> str:
        if kind is Kind.GITLAB:
            return f"{self.site}/api/v4"
        if kind is Kind.GITEA:
            return "/".join([self.site, *self.path.split("/")[:-2], "api/v1"])
        if self.host in ("github.com", "ssh.github.com"):
            return "https://api.github.com"
        return f"https://api.{self.host}" if self.host.endswith(".ghe.com") else f"{self.site}/api/v3"

    def gitlab_project(self, api_url: str) -> str:
        """Groups nest, so only the API's address tells where a sub-path ends. An ssh address has none."""
        if not self.url.startswith(self.site):
            return self.path
        sub_path = urlsplit(api_url).path.strip("/").removesuffix("api/v4").rstrip("/")
        project = self.path.removeprefix(f"{sub_path}/")
        # Every project is in a group or a user's namespace, which a proxy's path may happen to spell.
        return project if "/" in project else self.path


def _project_path(path: str) -> str:
    return path.strip("/").removesuffix(".git")


@dataclass(frozen=True)
class Token:
    secret: str = field(repr=False)

    @property
    def _basic(self) -> str:
        return base64.b64encode(f"x-access-token:{self.secret}".encode()).decode()

    def redacted(self, text: str) -> str:
        return text.replace(self.secret, "***").replace(self._basic, "***")

    def for_git(self, remote: Remote) -> dict[str, str]:
        """Variables for one git process, which keep the token out of its arguments and of every file."""
        first = int(os.environ.get("GIT_CONFIG_COUNT", 0))
        variables = {"GIT_CONFIG_COUNT": str(first + 2), "GIT_TERMINAL_PROMPT": "0", "GIT_TRACE_REDACT": "1"}
        # The empty value drops a header that a CI checkout has stored, since a forge refuses two.
        for index, value in enumerate(("", f"Authorization: Basic {self._basic}"), first):
            variables[f"GIT_CONFIG_KEY_{index}"] = f"http.{remote.site}/.extraHeader"
            variables[f"GIT_CONFIG_VALUE_{index}"] = value
        return variables


def take_tokens() -> dict[str, str]:
    """Remove them from the environment, with every copy, so that no process started from here inherits one."""
    names = ("KPATCH_TOKEN", *(name for own in _OWN_VARIABLES.values() for name in own))
    tokens = {name: value for name in names if (value := os.environ.pop(name, "").strip())}
    for name, value in list(os.environ.items()):
        # A short placeholder would also be found in PATH.
        if any(token == value or (len(token) >= 16 and token in value) for token in tokens.values()):
            del os.environ[name]
    return tokens


def token_for(kind: Kind, tokens: Mapping[str, str]) -> Token:
    names = ("KPATCH_TOKEN", *_OWN_VARIABLES[kind])
    for name in names:
        if name in tokens:
            if not re.fullmatch(r"[!-~]+", tokens[name]):
                raise KpatchError(f"{name} holds a space or another character that no token has")
            return Token(tokens[name])
    raise KpatchError(f"no token: set {' or '.join(names[:2])}, or pass --dry-run")
