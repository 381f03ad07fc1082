"""`kpatch apply`."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from patcher.calls.script import Script
from patcher.calls.survey import Calls, called, project_root
from patcher.cli import options
from patcher.formatting import final_files
from patcher.journal import recover
from patcher.outcomes import DECLINED, NOT_REVIEWED, Outcome
from patcher.pipeline import decide
from patcher.report import calls, overview, schema, text
from patcher.report.diff import show_diff, size_of, unified_diff
from patcher.report.remaining import show_remaining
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
    call: options.Call = None,
    form: options.FormOption = None,
    kernel: options.Kernel = None,
    verbose: options.Verbose = False,
) -> None:
    """Patch kernels, check each patch, and write those that pass. Exit status: 0 if nothing is left, else 1."""
    scripts, where = [*map(Script.read, call or ())], paths or [project_root() if call else Path()]
    options.refuse_beside_call(possible=call and possible)
    policy = options.policy(nearest(where), require, max_slowdown, run, no_cache, dry_run, ray)
    if interactive:
        need_terminal()
    for recovery in () if dry_run else recover(where):
        text.say(Console(), recovery)
    named = kernel or ()
    read = partial(survey, force_exclude=force_exclude, count_hidden=True, whole=True, form=form, kernels=named)
    follow = partial(called, fixes=True, form=form, named=named, force_exclude=force_exclude)
    with follow(scripts, where, select) if scripts else nullcontext() as traced:
        found = traced.found if traced else read(where, select, possible, fixes=True)
        ask = Review(found.project, Console(stderr=True)).ask if interactive else None
        outcomes = decide(found, policy, ask=ask, small_runs=traced.small_runs if traced else tuple)
    outcomes = (hold_back_unwritable if dry_run else write_patches)(found.project, outcomes)
    if report:
        entries = [schema.patch_entry(outcome, written=not dry_run) for outcome in outcomes]
        report.write_text(schema.document(found.findings, found.all_skipped, entries, found.unused))
    console = Console(stderr=dry_run)
    _show(console, found, outcomes, dry_run, verbose or bool(traced))
    patched = final_files(found.project, outcomes) if dry_run or traced else {}
    diff = _print_diff(found, patched) if dry_run else b""
    show_remaining(console, found, outcomes)
    verb = "Would write" if dry_run else "Wrote"
    if found.findings or not traced:
        text.say(console, text.outcomes_summary(outcomes, found.findings, verb, found.unread, found.hidden))
    if diff:
        unchecked = " Its patches are unchecked: neither compiled nor run." if policy.bar is Verdict.UNCHECKED else ""
        text.say(console, f"The diff is {size_of(diff)} lines.{unchecked}")
    is_left = any(outcome.held_back for outcome in outcomes) or not all(f.fixable for f in found.findings)
    if traced:
        is_left = not _try_again(console, traced, patched, dry_run)
    raise typer.Exit(int(bool(diff or found.unread or (is_left and (traced or not dry_run)))))


def _print_diff(found: Survey, patched: Mapping[Path, bytes]) -> bytes:
    diff = unified_diff(found.project.files, patched)
    if sys.stdout.isatty():
        show_diff(Console(), diff)
    else:
        sys.stdout.buffer.write(diff)
        sys.stdout.buffer.flush()
    return diff


def _try_again(console: Console, traced: Calls, patched: Mapping[Path, bytes], dry_run: bool) -> bool:
    """Whether every call is right on the patched files."""
    if not patched:
        calls.show_verdicts(console, traced.results)
        return all(result.is_right for result in traced.results)
    aftermaths = list(traced.on(patched))
    for after in aftermaths:
        calls.show_aftermath(console, after, dry_run)
    return all(after.result.is_right for after in aftermaths)


def _show(console: Console, found: Survey, outcomes: Sequence[Outcome], dry_run: bool, verbose: bool) -> None:
    by_patch = {id(outcome.patch): outcome for outcome in text.each_cause_once(found.patches, outcomes)}
    for patch in found.patches:
        outcome = by_patch.get(id(patch))
        if outcome and outcome.held_back in (DECLINED, NOT_REVIEWED):
            continue
        # A diff speaks for itself, so a dry run adds only what the diff cannot show.
        quiet = dry_run and outcome and outcome.evidence.verdict is Verdict.UNCHECKED and not outcome.held_back
        told = patch.keeping(lambda finding: not finding.fixable) if quiet else patch
        if verbose:
            text.show_findings(console, found.project, told.findings)
        elif told.findings:
            overview.show_overview(console, found.project, overview.by_kernel([told]))
        if outcome and not quiet:
            text.show_outcome(console, outcome)
            console.line()
    text.show_skipped(console, found.all_skipped)
    text.show_tracebacks(found.all_skipped)
    text.show_unused(console, found.unused)
