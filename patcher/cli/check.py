"""`kpatch check`."""

import os
import sys
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from patcher.cli.options import Call, ForceExclude, Kernel, Paths, Possible, Select, Verbose, refuse_beside_call
from patcher.report import annotations, overview, schema, text
from patcher.report.checkout import checkout_of
from patcher.survey import Survey, survey


class Format(str, Enum):
    TEXT = "text"
    JSON = "json"
    SARIF = "sarif"
    GITHUB = "github"


def check(
    paths: Paths = None,
    output: Annotated[Format, typer.Option("--format", help="How to print findings.")] = Format.TEXT,
    select: Select = None,
    possible: Possible = False,
    since: Annotated[
        str | None, typer.Option(metavar="REV", help="Report only the findings that this git revision lacks.")
    ] = None,
    force_exclude: ForceExclude = False,
    call: Call = None,
    kernel: Kernel = None,
    verbose: Verbose = False,
) -> None:
    """Report findings. Exit status: 0 for none, 1 for some, or for code that could not be read."""
    fixes, has_summary, results = output is Format.SARIF, output in (Format.TEXT, Format.GITHUB), []
    if call:
        # A commit hook has no use for these, and they add to its start.
        from patcher.calls.script import Script
        from patcher.calls.survey import called
        from patcher.report import calls

        refuse_beside_call(since=since, possible=possible)
        with called(
            [*map(Script.read, call)], paths, select, fixes, named=kernel or (), force_exclude=force_exclude
        ) as traced:
            found, results = traced.found, traced.results
    paths = paths or [Path()]
    if not call:
        found = survey(
            paths,
            select,
            possible,
            fixes,
            since=since,
            force_exclude=force_exclude,
            count_hidden=has_summary,
            kernels=kernel or (),
        )
    if output is Format.JSON:
        sys.stdout.write(schema.document(found.findings, found.skipped, unused=found.unused))
    elif output is Format.SARIF:
        from patcher.report import sarif

        sys.stdout.write(sarif.document(found, checkout_of(paths)))
    elif output is Format.GITHUB:
        checkout = checkout_of(paths)
        sys.stdout.write(annotations.document(found, checkout))
        if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
            annotations.add_to_summary(Path(summary), found, checkout)
    elif call:
        console = Console()
        calls.show_calls(console, found.project, results, found.findings)
        text.show_skipped(console, found.skipped)
        calls.show_verdicts(console, results)
        if fixable := sum(finding.fixable for finding in found.findings):
            text.say(
                console,
                f"`kpatch apply --call` has a fix for {fixable} of {text.counted(len(found.findings), 'finding')}.",
            )
    else:
        _show(Console(), found, verbose, found.settings.folder or checkout_of(paths))
    text.show_tracebacks(found.all_skipped)
    raise typer.Exit(1 if found.findings or found.unread else 0)


def _show(console: Console, found: Survey, verbose: bool, root: Path) -> None:
    faults = overview.by_kernel(found.patches)
    if verbose:
        text.show_findings(console, found.project, found.findings)
    else:
        overview.show_overview(console, found.project, faults)
    text.show_skipped(console, found.skipped)
    text.show_unused(console, found.unused)
    overview.show_folders(console, faults, root)
    hint = " --verbose lists every place." if not verbose and len(found.findings) > len(faults) else ""
    text.say(console, text.findings_summary(found.patches, found.unread, found.hidden) + hint)
