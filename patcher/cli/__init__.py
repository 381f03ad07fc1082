"""The command line."""

import os
import signal
import sys
from importlib import import_module
from typing import Annotated

import typer

from patcher import __version__
from patcher.errors import KpatchError

COMMANDS = ("check", "apply", "limits", "verify", "pr", "diagnose", "explain")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"kpatch {__version__}")
        raise typer.Exit


def kpatch(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Find wrapping offsets, oversized grids and unordered atomics in GPU kernels, fix them, and check each fix."""


def _application(arguments: list[str]) -> typer.Typer:
    """Only the command that is named is imported, which halves the start of a commit hook."""
    app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
    app.callback()(kpatch)
    for name in [name for name in arguments[:1] if name in COMMANDS] or COMMANDS:
        app.command()(getattr(import_module(f"{__name__}.{name}"), name))
    return app


def __getattr__(name: str) -> typer.Typer:
    """`app` has every command."""
    if name != "app":
        raise AttributeError(name)
    return _application([])


def main() -> None:
    # `kill` unwinds as Ctrl-C does, which stops the workers and removes temporary files.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # So does a closed terminal, which does not reach the commands that kpatch runs in sessions of their own.
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
        signal.signal(signal.SIGHUP, _hang_up)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        try:
            sys.exit(_application(sys.argv[1:])(standalone_mode=False, prog_name="kpatch"))
        finally:
            _flush()
    except (typer.Abort, KeyboardInterrupt):
        sys.exit(130)
    except BrokenPipeError:
        # As typer and rich end when they are the first to notice.
        sys.exit(1)
    except Exception as error:
        if os.environ.get("KPATCH_DEBUG"):
            raise
        from patcher.report.text import printable

        print(f"kpatch: {printable(_describe(error))}", file=sys.stderr)
        sys.exit(2)


def _hang_up(*_: object) -> None:
    """The shell and the terminal may each send SIGHUP, and the second must not cut the clean-up short."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    raise KeyboardInterrupt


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
