"""The bytes to write: the patches, with their statements laid out by the project's own formatter."""

from collections.abc import Callable, Mapping, Sequence, Set
from functools import cache, partial
from pathlib import Path

from rich.console import Console

from codemods.project import Project
from codemods.source import Source
from patcher.errors import KpatchError
from patcher.formatting import cpp
from patcher.formatting.lines import origins, plain, touched_lines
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
        for path, merged in _formatted(Formatter(setup, complain), project, sources, touched).items():
            if merged is None:
                _remark(f"{setup.program} would change more than the layout of {shown(path)}")
            sources[path] = merged or sources[path]
    for problems in filter(None, complaints.values()):
        _remark(min(problems))
    return {path: source.encode() for path, source in sources.items()}


def _formatted(
    formatter: Formatter, project: Project, sources: Mapping[Path, Source], touched: Mapping[Path, set[int]]
) -> dict[Path, Source | None]:
    """A statement is wrapped whole, which may move lines that the patch left. They move only if they were formatted."""
    merges = _merges(formatter, sources, touched)
    results = {path: merge(frozenset()) for path, merge in merges.items()}
    moved: dict[Path, dict[int, int]] = {}
    for path, result in results.items():
        if result and result != sources[path] and (lines := touched_lines(result, sources[path]) - touched[path]):
            moved[path] = {
                old: new for new, old in origins(project.source(path), sources[path]).items() if new in lines
            }
    if moved:
        before = {path: project.source(path) for path in moved}
        for path, merge in _merges(formatter, before, {path: set(lines) for path, lines in moved.items()}).items():
            tidy = merge(frozenset())
            by_hand = touched_lines(tidy, before[path]) if tidy else moved[path]
            results[path] = merges[path]({new for old, new in moved[path].items() if old in by_hand})
    return results


def _merges(
    formatter: Formatter, sources: Mapping[Path, Source], touched: Mapping[Path, set[int]]
) -> dict[Path, Callable[[Set[int]], Source | None]]:
    """For each file, the function that takes the formatter's output into it, but for some frozen lines."""
    if formatter.setup.program == "clang-format":
        outputs = formatter.cpp([plain(sources[path]) for path in touched], touched)
        return {path: partial(cpp.merged, sources[path], touched[path], text) for path, text in outputs.items()}
    excerpts = {path: Excerpt(sources[path], lines) for path, lines in touched.items()}
    outputs = formatter.python([excerpt.source for excerpt in excerpts.values()])
    return {path: partial(excerpts[path].merged, text) for path, text in outputs.items()}


@cache
def _remark(problem: str) -> None:
    """Once, however many diffs a command makes."""
    say(Console(stderr=True), (f"Patched lines are left unformatted: {problem}", "yellow"))
