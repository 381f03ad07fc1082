"""A temporary worktree. The user's files, index, branches and remote-tracking refs stay as they are."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from patcher.errors import KpatchError
from patcher.forge.remotes import Remote, Token
from patcher.git import git

# These refs belong to one worktree, and go with it.
_PRIVATE = "refs/worktree/kpatch/"
_SETTINGS = (f"core.hooksPath={os.devnull}", "core.sparseCheckout=false", "gc.auto=0", "maintenance.auto=false")
_OPTIONS = tuple(word for setting in _SETTINGS for word in ("-c", setting))


class Worktree:
    def __init__(self, checkout: Path, root: Path) -> None:
        self.checkout, self.root = checkout, root

    def git(self, *arguments: str, stdin: bytes = b"", **variables: str) -> str:
        output = git(self.root, *arguments, options=_OPTIONS, stdin=stdin, variables=variables)
        return os.fsdecode(output).removesuffix("\n")

    def talk(self, remote: Remote, token: Token, *arguments: str) -> str:
        try:
            return self.git(*arguments, stdin=b"", **token.for_git(remote))
        except KpatchError as error:
            raise KpatchError(token.redacted(str(error))) from None

    def fetch(self, remote: Remote, token: Token, pattern: str) -> dict[str, str]:
        """The commit of each branch that matches."""
        options = ("--quiet", "--no-tags", "--no-recurse-submodules")
        self.talk(remote, token, "fetch", *options, "--", remote.url, f"+refs/heads/{pattern}:{_PRIVATE}{pattern}")
        listing = self.git("for-each-ref", "--format=%(refname) %(objectname)", _PRIVATE + pattern.removesuffix("*"))
        return dict(line.removeprefix(_PRIVATE).split(" ") for line in listing.splitlines())

    def fill(self, commit: str) -> None:
        self.git("checkout", "--quiet", "--force", "--detach", "--no-recurse-submodules", commit)
        for entry in self.git("ls-files", "--stage", "-z").split("\0"):
            name = entry.partition("\t")[2]
            # The compiler follows the link to a submodule's headers. The search for kernels does not.
            if entry.startswith("160000") and (self.checkout / name / ".git").exists():
                with contextlib.suppress(FileNotFoundError):
                    (self.root / name).rmdir()
                    (self.root / name).symlink_to(self.checkout / name)

    def counterpart(self, path: Path) -> Path:
        return self.root / path.relative_to(self.checkout)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Paths are then shown, and the --run command runs, as they would be in the checkout."""
        here = Path.cwd()
        there = self.counterpart(here) if here.is_relative_to(self.checkout) else self.root
        os.chdir(there if there.is_dir() else self.root)
        try:
            yield
        finally:
            os.chdir(here)

    def has_uncommitted(self, paths: Sequence[Path]) -> bool:
        options = ("--no-optional-locks", "--literal-pathspecs")
        return bool(git(self.checkout, "status", "--porcelain", "--", *map(str, paths), options=options))


@contextlib.contextmanager
def temporary_worktree(checkout: Path) -> Iterator[Worktree]:
    """It is empty until it is filled."""
    try:
        git(checkout, "rev-parse", "--verify", "HEAD")
    except KpatchError:
        raise KpatchError("kpatch pr works on commits, and this repository has none") from None
    with tempfile.TemporaryDirectory(prefix="kpatch-", ignore_cleanup_errors=True) as folder:
        root = Path(folder).resolve() / (checkout.name or "root")
        git(checkout, "worktree", "add", "--quiet", "--detach", "--no-checkout", str(root), "HEAD", options=_OPTIONS)
        try:
            yield Worktree(checkout, root)
        finally:
            with contextlib.suppress(KpatchError):
                git(checkout, "worktree", "remove", "--force", str(root))
