"""`kpatch explain`."""

import sys
from typing import Annotated

import typer
from rich.console import Console

from codemods.rules import RULES


def explain(rule: Annotated[str, typer.Argument(metavar="RULE", help=f"One of {', '.join(RULES)}.")]) -> None:
    """Show what a rule reports and how it patches."""
    from patcher.report.pages import page

    markdown = page(rule)
    if not sys.stdout.isatty():
        sys.stdout.write(markdown)
        return
    from rich.markdown import Markdown

    Console().print(Markdown(markdown, code_theme="ansi_dark", hyperlinks=False))
