"""The command line."""

import os
import signal
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from patcher.cli.apply import apply
from patcher.cli.check import check
from patcher.cli.diagnose import diagnose
from patcher.cli.explain import explain
from patcher.cli.pr import pr
from patcher.cli.verify import verify
from patcher.errors import KpatchError
from patcher.report.text import printable

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
for command in (check, apply, verify, pr, diagnose, explain):
    app.command()(command)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"kpatch {version('kpatch')}")
        raise typer.Exit


@app.callback()
def kpatch(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Find wrapping offsets, oversized grids and unordered atomics in GPU kernels, fix them, and check each fix."""


def main() -> None:
    # `kill` unwinds as Ctrl-C does, which stops the workers and removes temporary files.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        try:
            sys.exit(app(standalone_mode=False, prog_name="kpatch"))
        finally:
            _flush()
    except typer.Abort:
        sys.exit(130)
    except BrokenPipeError:
        # As typer and rich end when they are the first to notice.
        sys.exit(1)
    except Exception as error:
        if os.environ.get("KPATCH_DEBUG"):
            raise
        print(f"kpatch: {printable(_describe(error))}", file=sys.stderr)
        sys.exit(2)


def _flush() -> None:
    """Left to the interpreter's exit, a failed write would give a traceback's last line and status 120."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise


def _describe(error: Exception) -> str:
    if usage := getattr(error, "format_message", None):
        message: str = usage()
        return message + ("" if message.endswith((".", "?")) else ".") + " See kpatch --help."
    if isinstance(error, KpatchError | OSError):
        return str(error)
    return f"internal error, {type(error).__name__}: {error}. Set KPATCH_DEBUG=1 for a traceback."
