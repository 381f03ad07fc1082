"""`kpatch verify`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from codemods.request import Request
from patcher.cli import options
from patcher.comparison import compare_with
from patcher.discovery import open_workspace
from patcher.git import changed_among, commit_of, repository_of
from patcher.report import schema, text
from patcher.report.paths import shown
from patcher.settings import nearest
from patcher.survey import excused, selected_rules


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
    kernel: options.Kernel = None,
) -> None:
    """Check your own kernel changes as kpatch checks its patches. Exit status: 0 if all reach the bar, else 1."""
    selected_rules(select)
    settings = nearest(paths := paths or [Path()])
    policy = options.policy(settings, require, max_slowdown, run, no_cache, dry_run=False, ray=ray)
    workspace = open_workspace(paths, settings)
    root = repository_of(paths)
    request = Request(workspace.paths, possible, model=settings.model, kernels=tuple(kernel or ()))
    judged = compare_with(against, root, workspace.project, policy, request)
    skipped = excused([*filter(request.concerns, workspace.skipped)], workspace.project)
    changed = changed_among([item.path for item in skipped], commit_of(root, against), root)
    skipped = [item if item.path in changed else replace(item, unread=False) for item in skipped]
    if report:
        entries = [schema.change_entry([j.kernel.name], [j.kernel.path], j.evidence, j.shortfall) for j in judged]
        report.write_text(schema.document([], skipped, entries))
    console = Console()
    for item in judged:
        text.show_evidence(console, f"{item.kernel.name} in {shown(item.kernel.path)}", item.evidence, item.shortfall)
    text.show_skipped(console, skipped)
    text.show_tracebacks(skipped)
    unread = [item for item in skipped if item.unread]
    short = sum(item.shortfall is not None for item in judged)
    result = f"{text.counted(len(judged), 'kernel')} changed since {against}; {short} below the bar."
    text.say(console, text.summary(result, unread))
    raise typer.Exit(int(bool(short or unread)))
