"""`kpatch limits`."""

import sys
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from patcher.calls.limits import limit_of
from patcher.calls.script import Script
from patcher.calls.survey import called
from patcher.errors import KpatchError
from patcher.report import calls, schema, text
from patcher.report.progress import progress


class Format(str, Enum):
    TEXT = "text"
    JSON = "json"


def limits(
    script: Annotated[Path, typer.Argument(help="A Python script that calls the kernels.")],
    vary: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this integer. May be repeated. Default: all.")
    ] = None,
    output: Annotated[Format, typer.Option("--format", help="How to print the limits.")] = Format.TEXT,
) -> None:
    """Find how far each of a script's top-level integers can grow. Exit status: 0 if its own values work, else 1."""
    source = Script.read(script)
    if unknown := [name for name in vary or () if name not in source.integers]:
        raise KpatchError(
            f"{script} has no top-level integer {unknown[0]}; it has: {', '.join(source.integers) or 'none'}"
        )
    if not (names := list(dict.fromkeys(vary or source.integers))):
        raise KpatchError(f"{script} has no top-level integer to vary, such as `batch = 4`")
    with called([source], None, None, fixes=False) as traced:
        [call], [result], found = traced.calls, traced.results, []
        ending = result.trace.ending
        with progress("Looking for limits"):
            for name in names if not result.stopped or (ending and ending.is_refusal) else ():
                found.append(limit_of(call, name))
    # A script that fails at every size has a fault of its own, and no limits.
    found = found if not result.stopped or any(limit.largest for limit in found) else []
    if output is Format.JSON:
        sys.stdout.write(calls.limits_document(found, [*map(schema.skipped_entry, result.skipped)]))
    else:
        console = Console()
        for line in (*calls.limits_table(found), "") if found else ():
            text.say(console, line)
        text.show_skipped(console, result.skipped)
        calls.show_verdicts(console, [result])
    raise typer.Exit(0 if result.is_right else 1)
