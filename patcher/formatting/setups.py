"""Which formatter a project has set up for a file, judged from its configuration files."""

import argparse
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from codemods.project import is_cpp
from patcher.discovery import repository_root
from patcher.errors import KpatchError
from patcher.report.paths import shown
from patcher.settings import read_toml

_PYTHON_HOOKS = {"ruff-format": "ruff", "black": "black", "black-jupyter": "black"}
_OTHER_STYLES = {"yapf", "autopep8"}


@dataclass(frozen=True)
class Setup:
    program: str
    folder: Path
    """Where the patterns of its configuration start."""
    config: Path | None = None
    options: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Hook:
    name: str
    folder: Path
    arguments: tuple[str, ...]
    patterns: tuple[tuple[re.Pattern[str], re.Pattern[str]], ...]
    """What to take and what to leave out, for all hooks and for this one."""

    def covers(self, path: Path) -> bool:
        name = path.relative_to(self.folder).as_posix()
        return all(files.search(name) and not exclude.search(name) for files, exclude in self.patterns)


class Setups:
    """Reads each configuration file once."""

    def __init__(self) -> None:
        self._tables: dict[Path, dict[str, Any]] = {}
        self._hooks: dict[Path, list[_Hook]] = {}

    def of(self, path: Path) -> Setup | None:
        """A pre-commit hook says what the project enforces, so it outranks the other files."""
        root = repository_root(path)
        # Outside a repository, what lies in the home folder is a person's taste and not the project's.
        folders = [f for f in path.parents if (f.is_relative_to(root) if root else not Path.home().is_relative_to(f))]
        hooks = next(filter(None, map(self._hooks_in, folders)), [])
        own = [hook for hook in hooks if hook.name in (("clang-format",) if is_cpp(path) else _PYTHON_HOOKS)]
        if own:
            return next((self._of_hook(hook, folders) for hook in own if hook.covers(path)), None)
        if is_cpp(path):
            styled = (f for f in folders if (f / ".clang-format").is_file() or (f / "_clang-format").is_file())
            return next((Setup("clang-format", folder) for folder in styled), None)
        return self._of_python(folders, {hook.name for hook in hooks})

    def _of_python(self, folders: Sequence[Path], hooks: set[str]) -> Setup | None:
        for folder in folders:
            ruff, table = self._ruff(folder)
            if "format" in table:
                return Setup("ruff", folder, ruff)
            if black := self._black(folder):
                return Setup("black", folder, black)
            if _OTHER_STYLES & {*hooks, *self._tools(folder)} or (folder / ".style.yapf").is_file():
                return None
            if ruff:
                only_lints = hooks & {"ruff", "ruff-check"}
                return None if only_lints else Setup("ruff", folder, ruff)
        return None

    def _of_hook(self, hook: _Hook, folders: Sequence[Path]) -> Setup:
        program = _PYTHON_HOOKS.get(hook.name, hook.name)
        named, options = _style_options(program, hook)
        if named or program == "clang-format":
            return Setup(program, hook.folder, named, options)
        configs = (self._ruff(folder)[0] if program == "ruff" else self._black(folder) for folder in folders)
        config = next(filter(None, configs), None)
        return Setup(program, config.parent if config else hook.folder, config, options)

    def _ruff(self, folder: Path) -> tuple[Path | None, dict[str, Any]]:
        for file in (folder / ".ruff.toml", folder / "ruff.toml"):
            if file.is_file():
                return file, self._table(file)
        table = self._tools(folder).get("ruff")
        return (folder / "pyproject.toml", table) if isinstance(table, dict) else (None, {})

    def _black(self, folder: Path) -> Path | None:
        return folder / "pyproject.toml" if "black" in self._tools(folder) else None

    def _tools(self, folder: Path) -> dict[str, Any]:
        tools = self._table(folder / "pyproject.toml").get("tool")
        return tools if isinstance(tools, dict) else {}

    def _table(self, file: Path) -> dict[str, Any]:
        if file not in self._tables:
            self._tables[file] = read_toml(file) if file.is_file() else {}
        return self._tables[file]

    def _hooks_in(self, folder: Path) -> list[_Hook]:
        if folder not in self._hooks:
            file = folder / ".pre-commit-config.yaml"
            self._hooks[folder] = list(_read_hooks(file)) if file.is_file() else []
        return self._hooks[folder]


def _read_hooks(file: Path) -> Iterator[_Hook]:
    import yaml  # type: ignore[import-untyped, unused-ignore]

    try:
        config = yaml.safe_load(file.read_bytes()) or {}
        for hook in (hook for repository in config.get("repos", ()) for hook in repository.get("hooks", ())):
            patterns = ((re.compile(t.get("files", "")), re.compile(t.get("exclude", "^$"))) for t in (config, hook))
            yield _Hook(str(hook["id"]), file.parent, tuple(map(str, hook.get("args", ()))), tuple(patterns))
    except (yaml.YAMLError, re.error, AttributeError, KeyError, TypeError):
        raise KpatchError(f"{shown(file)} is not a valid pre-commit configuration") from None


def _style_options(program: str, hook: _Hook) -> tuple[Path | None, tuple[str, ...]]:
    """The file of settings that a hook names, and its options of style. Others could name files to write."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--config")
    parser.add_argument("--style", "-style")
    parser.add_argument("--line-length", "-l")
    parser.add_argument("--target-version", "-t", action="append", default=[])
    flags = ("--preview", "--skip-string-normalization", "-S", "--skip-magic-trailing-comma", "-C")
    try:
        given, others = parser.parse_known_args(hook.arguments)
    except argparse.ArgumentError as error:
        raise KpatchError(f"the {hook.name} hook has a wrong {error}") from None
    if program == "clang-format":
        style = given.style or "file"
        return None, ("--style=" + (f"file:{hook.folder / style[5:]}" if style.startswith("file:") else style),)
    options = [f"--target-version={version}" for version in given.target_version]
    options += [f"--line-length={given.line_length}"] if given.line_length else []
    options += [flag for flag in others if flag in flags]
    return hook.folder / given.config if given.config else None, tuple(options)
