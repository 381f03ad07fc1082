"""The bytes to write: the patches, with their statements laid out by the project's own formatter."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path

from rich.console import Console

from codemods.project import Project
from codemods.source import Source
from patcher.errors import KpatchError
from patcher.formatting import cpp
from patcher.formatting.lines import plain, touched_lines
from patcher.formatting.programs import Formatter
from patcher.formatting.python import Excerpt
from patcher.formatting.setups import Setup, Setups
from patcher.outcomes import Outcome, patched_sources
from patcher.report.paths import shown
from patcher.report.text import say


def final_files(project: Project, outcomes: Sequence[Outcome]) -> dict[Path, bytes]:
    """The new bytes of each file, with every patch that is not held back. Trouble with a formatter is a remark."""
    sources = patched_sources(project, outcomes)
    setups, groups = Setups(), dict[Setup, dict[Path, set[int]]]()
    for path, source in sources.items():
        try:
            if (setup := setups.of(path)) and (lines := touched_lines(project.source(path), source)):
                groups.setdefault(setup, {})[path] = lines
        except (KpatchError, OSError) as error:
            _remark(str(error))
    complaints: dict[str, list[str]] = {}
    for setup, touched in groups.items():
        complain: Callable[[str], None] = complaints.setdefault(setup.program, []).append
        for path, merged in _formatted(Formatter(setup, complain), sources, touched):
            if merged is None:
                _remark(f"{setup.program} would change more than the layout of {shown(path)}")
            sources[path] = merged or sources[path]
    for problems in filter(None, complaints.values()):
        _remark(min(problems))
    return {path: source.encode() for path, source in sources.items()}


def _formatted(
    formatter: Formatter, sources: Mapping[Path, Source], touched: Mapping[Path, set[int]]
) -> Iterator[tuple[Path, Source | None]]:
    if formatter.setup.program == "clang-format":
        for path, output in formatter.cpp([plain(sources[path]) for path in touched], touched).items():
            yield path, cpp.merged(sources[path], touched[path], output)
    else:
        excerpts = {path: Excerpt(sources[path], lines) for path, lines in touched.items()}
        for path, output in formatter.python([excerpt.source for excerpt in excerpts.values()]).items():
            yield path, excerpts[path].merged(output)


@cache
def _remark(problem: str) -> None:
    """Once, however many diffs a command makes."""
    say(Console(stderr=True), (f"Patched lines are left unformatted: {problem}", "yellow"))
