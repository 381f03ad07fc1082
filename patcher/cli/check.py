"""`kpatch check`."""

import sys
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from patcher.cli.options import ForceExclude, Paths, Possible, Select
from patcher.report import annotations, schema, text
from patcher.report.checkout import checkout_of
from patcher.survey import survey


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
        str | None, typer.Option(metavar="REV", help="Report only the kernels that changed since this git revision.")
    ] = None,
    force_exclude: ForceExclude = False,
) -> None:
    """Report findings. Exit status: 0 for none, 1 for some, or for code that could not be read."""
    paths = paths or [Path()]
    fixes, has_summary = output is Format.SARIF, output in (Format.TEXT, Format.GITHUB)
    found = survey(paths, select, possible, fixes, since=since, force_exclude=force_exclude, count_hidden=has_summary)
    if output is Format.JSON:
        sys.stdout.write(schema.document(found.findings, found.skipped, unused=found.unused))
    elif output is Format.SARIF:
        from patcher.report import sarif

        sys.stdout.write(sarif.document(found, checkout_of(paths)))
    elif output is Format.GITHUB:
        sys.stdout.write(annotations.document(found, checkout_of(paths)))
    else:
        console = Console()
        text.show_findings(console, found.project, found.findings)
        text.show_skipped(console, found.skipped)
        text.show_unused(console, found.unused)
        text.say(console, text.findings_summary(found.findings, found.unread, found.hidden))
    text.show_tracebacks(found.all_skipped)
    raise typer.Exit(1 if found.findings or found.unread else 0)
