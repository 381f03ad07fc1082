"""The source of the kernels that a script launches, in the project or in an installed package."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from codemods.limits import TOO_LARGE, TRITON_VALUES
from codemods.project import Project
from codemods.triton.concrete import Arguments, written_tensors
from codemods.triton.flow import Flow
from codemods.triton.kernels import JitFunction, function_at
from codemods.triton.observed import Observed
from codemods.triton.tracer import trace
from patcher.diagnose.journal import Launch
from patcher.discovery import open_workspace


class Kernels:
    def __init__(self, project: Project, moved: tuple[Path, Path] | None = None) -> None:
        """With `moved`, the script imports from the first folder what `project` holds in the second."""
        self.project, self._moved = project, moved
        self._flows: dict[tuple[Path, str, int], Flow | None] = {}

    def home(self, path: Path) -> Path:
        if self._moved and path.is_relative_to(self._moved[0]):
            moved = self._moved[1] / path.relative_to(self._moved[0])
            return moved if moved in self.project.files else path
        return path

    def imported(self, files: Mapping[Path, bytes]) -> dict[Path, bytes]:
        """Under the paths that the script knows them by."""
        if not self._moved:
            return dict(files)
        checkout, copy = self._moved
        return {checkout / p.relative_to(copy): data for p, data in files.items() if p.is_relative_to(copy)} | {**files}

    def originals(self) -> Iterator[tuple[Path, Path, bytes]]:
        """Each Python file of a copy, with the path of its original and its own bytes."""
        for path, data in self.project.files.items():
            if self._moved and path.suffix == ".py" and path.is_relative_to(self._moved[1]):
                yield path, self._moved[0] / path.relative_to(self._moved[1]), data

    def with_files(self, files: Mapping[Path, bytes]) -> "Kernels":
        return Kernels(Project({**self.project.files, **files}), self._moved)

    def flow(self, launch: Launch) -> Flow | None:
        """None if its source cannot be read."""
        assert launch.path is not None
        key = (self.home(launch.path), launch.kernel, launch.line)
        if key not in self._flows:
            self._flows[key] = None
            if function := self._function(*key):
                with contextlib.suppress(*TOO_LARGE):
                    self._flows[key] = trace(self.project, function, 2 * TRITON_VALUES)
        return self._flows[key]

    def written(self, launch: Launch) -> set[str]:
        flow = self.flow(launch)
        return written_tensors(flow, launch.tensors) if flow else set(launch.tensors)

    def observed(self, launch: Launch) -> Observed:
        assert launch.site is not None
        site = self.home(launch.site[0]), launch.site[1]
        return Observed(Arguments(launch.grid, launch.scalars, launch.tensors), site)

    def _function(self, path: Path, name: str, line: int) -> JitFunction | None:
        if path not in self.project.files and path.suffix == ".py" and path.is_file():
            packages = [folder for folder in path.parents if (folder / "__init__.py").is_file()]
            around = open_workspace([*packages[-1:], path]).project.files
            self.project = Project({**around, **self.project.files})
        module = self.project.module(path) if path in self.project.files else None
        return function_at(module, name, line) if module else None
