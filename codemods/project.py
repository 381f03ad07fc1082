"""A project's files in both languages."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path

from codemods.cuda.analysis import Analysis
from codemods.cuda.files import SUFFIXES
from codemods.cuda.sources import Sources
from codemods.findings import Skipped
from codemods.patches import Edit
from codemods.source import Source
from codemods.triton import modules


def is_cpp(path: Path) -> bool:
    return path.suffix in SUFFIXES


class Project(modules.Project):
    def __init__(self, files: Mapping[Path, bytes]) -> None:
        super().__init__(files)
        self.sources = Sources(files)

    @cached_property
    def cuda(self) -> Analysis:
        return Analysis(self.sources)

    @property
    def unread(self) -> list[Skipped]:
        return sorted((*self.skipped.values(), *self.sources.skipped.values()), key=lambda item: (item.path, item.line))

    def source(self, path: Path) -> Source:
        return self.sources.file(path).source if is_cpp(path) else super().source(path)

    def edited(self, edits: Iterable[Edit]) -> "Project":
        return self.with_sources(self.edited_sources(edits))

    def with_sources(self, replacements: Iterable[Source]) -> "Project":
        sources = list(replacements)
        project = self.replaced(source for source in sources if not is_cpp(source.path))
        if changed := [source for source in sources if is_cpp(source.path)]:
            project.sources = self.sources.replaced(changed)
            project.cuda = Analysis(project.sources)
        return project
