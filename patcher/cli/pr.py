"""`kpatch pr`."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from patcher import git
from patcher.calls.script import Script
from patcher.calls.survey import called, project_root
from patcher.cli import options
from patcher.discovery import repository_root
from patcher.errors import KpatchError
from patcher.forge.branches import Author, Branches
from patcher.forge.groups import inseparable
from patcher.forge.proposals import Proposer
from patcher.forge.remotes import Kind, Remote, take_tokens, token_for
from patcher.forge.worktree import temporary_worktree
from patcher.formatting import final_files
from patcher.outcomes import Outcome
from patcher.pipeline import decide
from patcher.report import calls, pull_request, schema, text
from patcher.report.diff import show_diff, unified_diff
from patcher.report.paths import shown_within
from patcher.settings import nearest
from patcher.survey import Survey, selected_rules, survey


def pr(
    path: Annotated[Path | None, typer.Argument(help="A file or folder of a git repository.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print each title, body and diff, for HEAD.")] = False,
    select: options.Select = None,
    possible: options.Possible = False,
    require: Annotated[options.Bar | None, typer.Option(help="The verdict to reach. Default: verified.")] = None,
    max_slowdown: options.MaxSlowdown = None,
    run: options.Run = None,
    report: options.Report = None,
    no_cache: options.NoCache = False,
    ray: options.Ray = None,
    remote: Annotated[str, typer.Option(metavar="NAME", help="The git remote that gets the pull requests.")] = "origin",
    base: Annotated[str | None, typer.Option(metavar="BRANCH", help="Default: the remote's default branch.")] = None,
    fork: Annotated[str | None, typer.Option(metavar="NAME", help="The git remote to push branches to.")] = None,
    forge: Annotated[Kind | None, typer.Option(help="Default: from the remote's host name.")] = None,
    api_url: Annotated[str | None, typer.Option(metavar="URL", help="Default: from the remote's address.")] = None,
    max_open: Annotated[int, typer.Option(min=0, metavar="N", help="How many may be open at once.")] = 5,
    signoff: Annotated[bool, typer.Option("--signoff", help="Add Signed-off-by, with git's user.")] = False,
    title_prefix: Annotated[str, typer.Option(metavar="TEXT", help="Such as [Bugfix].")] = "",
    label: Annotated[list[str] | None, typer.Option(metavar="NAME", help="May be repeated.")] = None,
    draft: Annotated[bool, typer.Option("--draft", help="Open them as drafts.")] = False,
    call: options.Call = None,
    form: options.FormOption = None,
    kernel: options.Kernel = None,
) -> None:
    """Open, update and close pull requests with patches and their evidence. The token comes from KPATCH_TOKEN."""
    # httpx takes as long to import as the rest of kpatch.
    from patcher.forge.bot import Bot, Manners, Scope
    from patcher.forge.hosts import connect

    tokens, console, report = take_tokens(), Console(stderr=dry_run), report and report.absolute()
    tell = partial(text.say, console)
    scripts, path = [*map(Script.read, call or ())], path or (project_root() if call else Path())
    options.refuse_beside_call(possible=call and possible)
    if not path.exists():
        raise KpatchError(f"{path}: no such file or folder")
    if (checkout := repository_root(path.resolve())) is None:
        raise KpatchError(f"{path}: not in a git repository")
    with temporary_worktree(checkout) as tree:
        if dry_run:
            commit = git.commit_of(checkout, base or "HEAD")
            if tree.has_uncommitted([path.resolve()]):
                tell("Uncommitted changes are left out.")
        else:
            target = _remote(checkout, remote)
            source, kind = _remote(checkout, fork) if fork else target, forge or target.kind
            if source.host != target.host:
                raise KpatchError(f"the fork is on {source.host}, and the repository is on {target.host}")
            token, author = token_for(kind, tokens), Author.configured(tree, signoff)
            host = connect(kind, api_url or target.api_url(kind), token, target, source, tell)
            base = base or host.default_branch
            commit = tree.fetch(target, token, base)[base]
        tree.fill(commit)
        if not (inside := tree.counterpart(path.resolve())).exists() or inside.resolve() != inside:
            raise KpatchError(f"{path} is not part of {base or 'HEAD'}")
        with tree.entered(), shown_within(tree.root, checkout), ExitStack() as stack:
            settings = nearest([inside])
            bar = require or (options.Bar.NONE if dry_run and not (run or ray) else options.Bar.VERIFIED)
            policy = options.policy(settings, bar, max_slowdown, run, no_cache, dry_run, ray)
            named, traced, bot = kernel or (), None, None
            if scripts:
                traced = stack.enter_context(called(scripts, [inside], select, True, checkout, form, named))
                found = traced.found
            else:
                found = survey([inside], select, possible, fixes=True, whole=True, form=form, kernels=named)
            if base and not dry_run:
                branches, manners = Branches(tree, source, token, commit, author), Manners(max_open, label or (), draft)
                scope = Scope(tree.root, inside, selected_rules(select, settings.select))
                bot = Bot(host, branches, base, manners, scope, found, tell)
            unclaimed = bot.unclaimed() if bot else found
            outcomes = decide(unclaimed, policy)
            _account(console, unclaimed, outcomes, report)
            cured = [*traced.on(final_files(found.project, outcomes))] if traced and outcomes else []
            for after in cured:
                calls.show_aftermath(console, after, dry_run=True)
            patched = {own.name for outcome in outcomes if not outcome.held_back for own in outcome.patch.kernels}
            repair = partial(calls.repair, patched=patched, root=tree.root)
            repairs = [*map(repair, traced.results, cured)] if traced else []
            proposer = Proposer(found, outcomes, tree.root, commit, title_prefix, repairs)
            bot.act(proposer) if bot else _preview(console, proposer, max_open)


def _remote(checkout: Path, name: str) -> Remote:
    if name not in git.git(checkout, "remote").decode().split():
        # An address given here by mistake may hold a password.
        raise KpatchError("give a remote's name, not its address" if ":" in name else f"there is no git remote {name}")
    if remote := Remote.parse(git.git(checkout, "remote", "get-url", "--", name).decode().strip()):
        return remote
    raise KpatchError(f"the remote {name} is not on a forge: its address is neither http(s) nor ssh")


def _account(console: Console, found: Survey, outcomes: Sequence[Outcome], report: Path | None) -> None:
    if report:
        entries = [schema.patch_entry(outcome, written=False) for outcome in outcomes]
        report.write_text(schema.document(found.findings, found.all_skipped, entries, found.unused))
    for outcome in outcomes:
        if outcome.held_back:
            text.show_outcome(console, outcome)
    text.show_skipped(console, found.all_skipped)
    text.show_tracebacks(found.all_skipped)
    result = text.outcomes_summary(outcomes, found.findings, "Ready:") if found.findings else "Nothing new."
    text.say(console, text.summary(result, found.unread))


def _preview(console: Console, proposer: Proposer, max_open: int) -> None:
    groups = proposer.bundled(inseparable([outcome for outcome in proposer.outcomes if not outcome.held_back]))
    for proposal in map(proposer.propose, groups):
        print(f"# {text.printable(proposal.title)}\n\n{pull_request.body(proposal.facts, sys.maxsize)}\n", flush=True)
        diff = unified_diff(proposer.found.project.files, proposal.files)
        show_diff(Console(), diff) if sys.stdout.isatty() else sys.stdout.buffer.write(diff)
        print()
    sys.stdout.flush()
    limit = f", {max_open} at a time" if len(groups) > max_open else ""
    text.say(console, f"Would open {text.counted(len(groups), 'pull request')}{limit}.")
