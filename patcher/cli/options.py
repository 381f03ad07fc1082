"""The arguments and options that commands share."""

from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from patcher.errors import KpatchError
from patcher.verify.verdicts import Verdict


class Bar(str, Enum):
    NONE = "none"
    COMPILED = "compiled"
    VERIFIED = "verified"
    PROVED = "proved"

    @property
    def verdict(self) -> Verdict:
        return Verdict.UNCHECKED if self is Bar.NONE else Verdict[self.name]


def _percentage(value: float) -> float:
    if not value >= 0:
        raise typer.BadParameter("it must be 0 or more")
    return value


def _writable(path: Path | None) -> Path | None:
    """Refuse now what would otherwise fail after minutes of checks."""
    if path and (path.is_dir() or not path.parent.is_dir()):
        raise KpatchError(
            f"cannot write the report to {path}: " + ("it is a folder" if path.is_dir() else "no such folder")
        )
    return path


Paths = Annotated[list[Path] | None, typer.Argument(help="Files and folders. Default: the working directory.")]
Select = Annotated[str | None, typer.Option(metavar="RULE,…", help="The rules to run. Default: all.")]
Possible = Annotated[bool, typer.Option("--possible", help="Include faults that need an unusual layout or size.")]
Require = Annotated[
    Bar | None, typer.Option(help="The verdict to reach. Default: verified with a GPU, compiled without one.")
]
MaxSlowdown = Annotated[float, typer.Option(metavar="PERCENT", callback=_percentage, help="The time budget.")]
Run = Annotated[
    str | None, typer.Option(metavar="COMMAND", help="Check on the launches of this shell command, which must pass.")
]
Report = Annotated[Path | None, typer.Option(metavar="FILE", callback=_writable, help="Write the results as JSON.")]
NoCache = Annotated[bool, typer.Option("--no-cache", help="Do not reuse or store the results of checks.")]
