"""`kpatch check`."""

import sys
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from patcher.cli.options import Paths, Possible, Select
from patcher.report import schema, text
from patcher.survey import survey


class Format(str, Enum):
    TEXT = "text"
    JSON = "json"


def check(
    paths: Paths = None,
    output: Annotated[Format, typer.Option("--format", help="How to print findings.")] = Format.TEXT,
    select: Select = None,
    possible: Possible = False,
) -> None:
    """Report findings. Exit status: 0 for none, 1 for some."""
    found = survey(paths or [Path()], select, possible, fixes=False)
    if output is Format.JSON:
        sys.stdout.write(schema.document(found.findings, found.skipped))
    else:
        console = Console()
        text.show_findings(console, found.project, found.findings)
        text.show_skipped(console, found.skipped)
        text.say(console, text.findings_summary(found.findings))
    raise typer.Exit(1 if found.findings else 0)
