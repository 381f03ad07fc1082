"""The bot's branches. Each holds one commit, which is sealed so that any change to it by a person shows."""

import contextlib
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from patcher.errors import KpatchError
from patcher.forge.markers import Subject, digest
from patcher.forge.remotes import Remote, Token
from patcher.forge.worktree import Worktree
from patcher.report.paths import shown

PREFIX = "kpatch/"
_SEAL = re.compile(r"^Kpatch-Seal: 1-(\w+)\n?", re.MULTILINE)
_WORKFLOW_REFUSAL = re.compile(r"refusing to allow .* to create or update workflow")
_WORKFLOW_ADVICE = (
    "the base branch's workflows have changed, and GitHub lets only a token with the `workflow` scope "
    "(or write access to Workflows) push them; grant that, sync the fork if there is one, or push over ssh"
)


def branch_for(base: str, subjects: Collection[Subject]) -> str:
    """The same patches get the same name, so a run that was killed after its push is completed by the next."""
    first = min(subjects)
    topic = "-".join(re.findall(r"[A-Za-z0-9]+", Path(first.path).stem))[:30]
    key = digest(base, [(subject.rule, subject.path, subject.kernel) for subject in sorted(subjects)])[:8]
    return PREFIX + "-".join(filter(None, (first.rule, topic, key)))


@dataclass(frozen=True)
class Author:
    signoff: str | None
    variables: Mapping[str, str]

    @classmethod
    def configured(cls, tree: Worktree, signoff: bool) -> "Author":
        try:
            name = tree.git("var", "GIT_COMMITTER_IDENT").rpartition(">")[0] + ">"
            tree.git("var", "GIT_AUTHOR_IDENT")
        except KpatchError:
            if signoff:
                raise KpatchError("--signoff needs git's user.name and user.email") from None
            fields = {"NAME": "kpatch", "EMAIL": "kpatch@localhost"}
            return cls(None, {f"GIT_{role}_{k}": v for role in ("AUTHOR", "COMMITTER") for k, v in fields.items()})
        return cls(name if signoff else None, {})


@dataclass(frozen=True)
class _Commit:
    tree: str
    parents: list[str]
    message: str

    @property
    def seal(self) -> str:
        return digest(self.tree, self.parents, _SEAL.sub("", self.message).split())

    @property
    def is_sealed(self) -> bool:
        return _SEAL.findall(self.message) == [self.seal]


class Branches:
    def __init__(self, tree: Worktree, remote: Remote, token: Token, base: str, author: Author) -> None:
        """`base` is the commit that the worktree holds."""
        self._tree, self._remote, self._token, self._base, self._author = tree, remote, token, base, author
        self._tips = tree.fetch(remote, token, f"{PREFIX}*")

    def _read(self, commit: str) -> _Commit:
        header, _, message = self._tree.git("cat-file", "commit", commit).partition("\n\n")
        return _Commit(header.split()[1], re.findall(r"^parent (\w+)$", header, re.MULTILINE), message)

    def is_taken_over(self, branch: str) -> bool:
        """Whether it holds anything but the bot's commit and plain merges of the base, which CI bots add."""
        if branch not in self._tips:
            return False
        commit = self._read(self._tips[branch])
        while self._only_merges_base(commit):
            commit = self._read(commit.parents[0])
        return not commit.is_sealed

    @property
    def is_shallow(self) -> bool:
        return self._tree.git("rev-parse", "--is-shallow-repository") == "true"

    def _only_merges_base(self, commit: _Commit) -> bool:
        if len(commit.parents) == 2:
            with contextlib.suppress(KpatchError):
                self._tree.git("merge-base", "--is-ancestor", commit.parents[1], self._base)
                return self._tree.git("merge-tree", "--write-tree", *commit.parents) == commit.tree
        return False

    def publish(self, branch: str, files: Mapping[Path, bytes], message: str) -> bool:
        """Make the branch the base with these files. False if it was that already."""
        signoff = f"Signed-off-by: {self._author.signoff}\n" if self._author.signoff else ""
        wanted = _Commit(self._tree_with(files), [self._base], f"{message}\n\n{signoff}")
        tip = self._tips.get(branch)
        now = self._read(tip) if tip else None
        if now and now.tree == wanted.tree and (now.seal == wanted.seal or now.parents[1:] == [self._base]):
            return False
        signs = self._tree.git("config", "--type=bool", "--default=false", "commit.gpgSign") == "true"
        sealed = f"{message}\n\nKpatch-Seal: 1-{wanted.seal}\n{signoff}".encode()
        arguments = ("commit-tree", *["-S"] * signs, "-p", self._base, wanted.tree)
        commit = self._tree.git(*arguments, stdin=sealed, **self._author.variables)
        # The lease fails if anyone has pushed since the fetch, which was before minutes of checks.
        ref = f"refs/heads/{branch}"
        options = ("--quiet", "--no-follow-tags", "--no-recurse-submodules", f"--force-with-lease={ref}:{tip or ''}")
        try:
            self._tree.talk(self._remote, self._token, "push", *options, "--", self._remote.url, f"{commit}:{ref}")
        except KpatchError as error:
            if self._tree.fetch(self._remote, self._token, f"{PREFIX}*").get(branch, tip) != tip:
                raise Overtaken from None
            if _WORKFLOW_REFUSAL.search(str(error)):
                raise KpatchError(f"cannot push {branch}: {_WORKFLOW_ADVICE}") from None
            raise
        self._tips[branch] = commit
        return True

    def _tree_with(self, files: Mapping[Path, bytes]) -> str:
        """Built in the worktree's own index, so whatever the --run command has left on disk stays out."""
        self._tree.git("read-tree", self._base)
        for path, data in files.items():
            # Git converts line ends as it would for a person, which depends on the file's last version too.
            path.write_bytes(data)
            self._tree.git("update-index", "--", shown(path, self._tree.root))
        return self._tree.git("write-tree")


class Overtaken(Exception):
    """Someone pushed to the branch while the bot ran."""
