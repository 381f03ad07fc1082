"""`kpatch diagnose`."""

import sys
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from patcher.discovery import repository_root
from patcher.errors import KpatchError


class Format(str, Enum):
    TEXT = "text"
    JSON = "json"


class Sanitizer(str, Enum):
    AUTO = "auto"
    ALWAYS = "always"
    NEVER = "never"


def diagnose(
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="-- COMMAND", help="The command to run, or further logs.")
    ] = None,
    logs: Annotated[
        list[Path] | None, typer.Option("--log", metavar="FILE…", help="Read these logs instead of running a command.")
    ] = None,
    repeat: Annotated[int | None, typer.Option(metavar="N", min=1, help="Run the command N times.")] = None,
    sanitizer: Annotated[
        Sanitizer | None, typer.Option(help="When to use compute-sanitizer. Default: auto, for CUDA C++ alone.")
    ] = None,
    output: Annotated[Format, typer.Option("--format", help="How to print the diagnosis.")] = Format.TEXT,
) -> None:
    """Go from a GPU fault to its cause. Exit status: 0 for no fault, 1 for a fault."""
    repository = repository_root(Path.cwd()) or Path()
    if logs:
        if repeat or sanitizer:
            raise KpatchError(f"--{'repeat' if repeat else 'sanitizer'} is for a command, and --log runs none")
        from patcher.diagnose.logs import diagnose_logs

        raise typer.Exit(diagnose_logs([*logs, *map(Path, arguments or ())], repository, output is Format.JSON))
    if not arguments:
        raise KpatchError("nothing to diagnose: give a command after --, or --log FILE")
    from patcher.diagnose.session import diagnose_command
    from patcher.report import diagnosis_json, diagnosis_text

    wanted = {Sanitizer.ALWAYS: True, Sanitizer.NEVER: False}.get(sanitizer or Sanitizer.AUTO)
    diagnosis = diagnose_command(arguments, repeat or 1, wanted, repository)
    if output is Format.JSON:
        sys.stdout.write(diagnosis_json.document(diagnosis))
    else:
        diagnosis_text.show(Console(), diagnosis)
    raise typer.Exit(130 if diagnosis.interrupted else int(bool(diagnosis.faulty)))
