"""The arguments and options that commands share."""

from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from codemods.request import Form
from patcher.errors import KpatchError
from patcher.settings import Settings
from patcher.verify.policy import DEFAULT_SLOWDOWN, Policy
from patcher.verify.verdicts import Verdict


class Bar(str, Enum):
    NONE = "none"
    COMPILED = "compiled"
    VERIFIED = "verified"
    PROVED = "proved"

    @property
    def verdict(self) -> Verdict:
        return Verdict.UNCHECKED if self is Bar.NONE else Verdict[self.name]


def policy(
    settings: Settings,
    require: Bar | None,
    max_slowdown: float | None,
    run: str | None,
    no_cache: bool,
    dry_run: bool,
    ray: str | None = None,
) -> Policy:
    """An option overrides its setting. A command in the settings never runs where no code of the repository may."""
    require = require or (Bar.NONE if dry_run and not (run or ray) else None)
    command = run if run is not None or require is Bar.NONE else settings.run
    budget = next(value for value in (max_slowdown, settings.max_slowdown, DEFAULT_SLOWDOWN) if value is not None)
    return Policy(require.verdict if require else None, budget, command or None, cache=not no_cache, ray=ray)


def refuse_beside_call(**given: object) -> None:
    if names := [name for name, value in given.items() if value]:
        raise KpatchError(f"--call judges real launches, so --{names[0]} does not apply")


def _percentage(value: float | None) -> float | None:
    if value is not None and not value >= 0:
        raise typer.BadParameter("it must be 0 or more")
    return value


def _writable(path: Path | None) -> Path | None:
    """Refuse now what would otherwise fail after minutes of checks."""
    if path and (path.is_dir() or not path.parent.is_dir()):
        raise KpatchError(
            f"cannot write the report to {path}: " + ("it is a folder" if path.is_dir() else "no such folder")
        )
    return path


def _cluster(address: str | None) -> str | None:
    if address is not None:
        from patcher.verify.cluster.connection import endpoint, need_ray

        endpoint(address)
        need_ray(address)
    return address


Paths = Annotated[list[Path] | None, typer.Argument(help="Files and folders. Default: the working directory.")]
Select = Annotated[str | None, typer.Option(metavar="RULE,…", help="The rules to run. Default: all.")]
Kernel = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="Only the kernels of this name, a glob. May be repeated.")
]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="List every place, and not one for each kernel.")]
Possible = Annotated[bool, typer.Option("--possible", help="Include faults that need an unusual layout or size.")]
Require = Annotated[
    Bar | None, typer.Option(help="The verdict to reach. Default: verified with a GPU, compiled without one.")
]
MaxSlowdown = Annotated[
    float | None, typer.Option(metavar="PERCENT", callback=_percentage, help="The time budget. Default: 2.")
]
ForceExclude = Annotated[bool, typer.Option("--force-exclude", help="Apply `exclude` to the paths named here too.")]
Run = Annotated[
    str | None, typer.Option(metavar="COMMAND", help="Check on the launches of this shell command, which must pass.")
]
Call = Annotated[
    list[Path] | None,
    typer.Option(metavar="SCRIPT", help="Only what fails in this Python script's launches. It needs no GPU."),
]
FormOption = Annotated[
    Form | None,
    typer.Option("--form", help="Gated patches choose at launch. Default: auto, which is plain where that is free."),
]
Ray = Annotated[
    str | None,
    typer.Option(metavar="ADDRESS", callback=_cluster, help="Check on this Ray cluster, as ray://HOST:PORT."),
]
Report = Annotated[Path | None, typer.Option(metavar="FILE", callback=_writable, help="Write the results as JSON.")]
NoCache = Annotated[bool, typer.Option("--no-cache", help="Do not reuse or store the results of checks.")]
