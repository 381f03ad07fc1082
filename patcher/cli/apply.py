"""`kpatch apply`."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from patcher.cli import options
from patcher.formatting import final_files
from patcher.journal import recover
from patcher.outcomes import DECLINED, NOT_REVIEWED, Outcome
from patcher.pipeline import decide
from patcher.report import schema, text
from patcher.report.diff import show_diff, size_of, unified_diff
from patcher.review import Review, need_terminal
from patcher.settings import nearest
from patcher.survey import Survey, survey
from patcher.verify.verdicts import Verdict
from patcher.writing import hold_back_unwritable, write_patches


def apply(
    paths: options.Paths = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print a diff, unchecked unless --require is given.")
    ] = False,
    interactive: Annotated[
        bool, typer.Option("--interactive", "-i", help="Show each patch that passes, and ask whether to take it.")
    ] = False,
    select: options.Select = None,
    possible: options.Possible = False,
    require: options.Require = None,
    max_slowdown: options.MaxSlowdown = None,
    run: options.Run = None,
    report: options.Report = None,
    no_cache: options.NoCache = False,
    ray: options.Ray = None,
    force_exclude: options.ForceExclude = False,
) -> None:
    """Patch kernels, check each patch, and write those that pass. Exit status: 0 if nothing is left, else 1."""
    policy = options.policy(nearest(paths := paths or [Path()]), require, max_slowdown, run, no_cache, dry_run, ray)
    if interactive:
        need_terminal()
    for recovery in () if dry_run else recover(paths):
        text.say(Console(), recovery)
    found = survey(paths, select, possible, fixes=True, force_exclude=force_exclude, count_hidden=True)
    outcomes = decide(found, policy, ask=Review(found.project, Console(stderr=True)).ask if interactive else None)
    outcomes = (hold_back_unwritable if dry_run else write_patches)(found.project, outcomes)
    if report:
        entries = [schema.patch_entry(outcome, written=not dry_run) for outcome in outcomes]
        report.write_text(schema.document(found.findings, found.all_skipped, entries, found.unused))
    console = Console(stderr=dry_run)
    _show(console, found, outcomes, dry_run)
    verb = "Would write" if dry_run else "Wrote"
    summary = text.outcomes_summary(outcomes, found.findings, verb, found.unread, found.hidden)
    if not dry_run:
        text.say(console, summary)
        left = any(outcome.held_back for outcome in outcomes) or not all(f.fixable for f in found.findings)
        raise typer.Exit(int(left or bool(found.unread)))
    diff = unified_diff(found.project.files, final_files(found.project, outcomes))
    if sys.stdout.isatty():
        show_diff(Console(), diff)
    else:
        sys.stdout.buffer.write(diff)
        sys.stdout.buffer.flush()
    text.say(console, summary)
    if diff:
        unchecked = " Its patches are unchecked: neither compiled nor run." if policy.bar is Verdict.UNCHECKED else ""
        text.say(console, f"The diff is {size_of(diff)} lines.{unchecked}")
    raise typer.Exit(int(bool(diff or found.unread)))


def _show(console: Console, found: Survey, outcomes: Sequence[Outcome], dry_run: bool) -> None:
    by_patch = {id(outcome.patch): outcome for outcome in outcomes}
    for patch in found.patches:
        outcome = by_patch.get(id(patch))
        if outcome and outcome.held_back in (DECLINED, NOT_REVIEWED):
            continue
        # A diff speaks for itself, so a dry run adds only what the diff cannot show.
        quiet = dry_run and outcome and outcome.evidence.verdict is Verdict.UNCHECKED and not outcome.held_back
        text.show_findings(console, found.project, [f for f in patch.findings if not (quiet and f.fixable)])
        if outcome and not quiet:
            text.show_outcome(console, outcome)
            console.line()
    text.show_skipped(console, found.all_skipped)
    text.show_tracebacks(found.all_skipped)
    text.show_unused(console, found.unused)
