"""`kpatch verify`."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from patcher.cli import options
from patcher.comparison import compare_with
from patcher.discovery import open_workspace
from patcher.git import repository_of
from patcher.report import schema, text
from patcher.report.paths import shown
from patcher.settings import nearest
from patcher.survey import selected_rules


def verify(
    against: Annotated[str, typer.Option(metavar="REV", help="The git revision to compare with.")],
    paths: options.Paths = None,
    select: options.Select = None,
    possible: options.Possible = False,
    require: options.Require = None,
    max_slowdown: options.MaxSlowdown = None,
    run: options.Run = None,
    report: options.Report = None,
    no_cache: options.NoCache = False,
    ray: options.Ray = None,
) -> None:
    """Check your own kernel changes as kpatch checks its patches. Exit status: 0 if all reach the bar, else 1."""
    selected_rules(select)
    settings = nearest(paths := paths or [Path()])
    policy = options.policy(settings, require, max_slowdown, run, no_cache, dry_run=False, ray=ray)
    workspace = open_workspace(paths, settings)
    judged = compare_with(against, repository_of(paths), workspace, policy, possible, settings.model)
    if report:
        entries = [schema.change_entry([j.kernel.name], [j.kernel.path], j.evidence, j.shortfall) for j in judged]
        report.write_text(schema.document([], workspace.skipped, entries))
    console = Console()
    for item in judged:
        text.show_evidence(console, f"{item.kernel.name} in {shown(item.kernel.path)}", item.evidence, item.shortfall)
    text.show_skipped(console, workspace.skipped)
    short = sum(item.shortfall is not None for item in judged)
    text.say(console, f"{text.counted(len(judged), 'kernel')} changed since {against}; {short} below the bar.")
    raise typer.Exit(int(bool(short)))
