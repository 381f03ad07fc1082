"""A project's settings, from kpatch.toml or else [tool.kpatch] in pyproject.toml."""

import difflib
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any

from pathspec import GitIgnoreSpec

from codemods.priors.model import ORDINARY, Role, SizeModel
from codemods.request import Form, GridForm
from codemods.rules import RULES
from patcher.errors import KpatchError
from patcher.report.paths import shown

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

SIZES = {
    "elements": Role.ELEMENTS,
    "rows": Role.ROWS,
    "batch": Role.BATCH,
    "request-slots": Role.REQUESTS,
    "vocabulary": Role.VOCABULARY,
    "hidden-size": Role.HIDDEN,
    "pages": Role.PAGES,
    "other": Role.OTHER,
    "head-size": Role.HEAD_SIZE,
    "experts": Role.EXPERTS,
    "heads": Role.HEADS,
    "splits": Role.SPLITS,
    "tile": Role.TILE,
    "top-k": Role.TOP_K,
}


@dataclass(frozen=True)
class Settings:
    include_dirs: tuple[Path, ...] = ()
    compiler_flags: tuple[str, ...] = ()
    compile_commands: Path | None = None
    select: tuple[str, ...] = tuple(RULES)
    exclude: tuple[str, ...] = ()
    """Patterns as in a .gitignore that lies in `folder`."""
    sizes: Mapping[Role, int] = field(default_factory=dict)
    bounds: Mapping[str, int] = field(default_factory=dict)
    max_slowdown: float | None = None
    run: str | None = None
    form: Form = Form.AUTO
    grid_form: GridForm = GridForm.AUTO
    folder: Path | None = field(default=None, compare=False)
    """Where they were found."""

    @property
    def model(self) -> SizeModel:
        return SizeModel({**ORDINARY, **self.sizes}, named=self.bounds)


def nearest(paths: Sequence[Path]) -> Settings:
    """The closest at or above the folder that holds all of `paths`, within its repository. Files are not merged."""
    start = Path(os.path.commonpath([path.resolve() for path in paths]))
    for folder in (start, *start.parents):
        if (settings := load(folder)).folder or (folder / ".git").exists():
            return settings
    return Settings()


def load(root: Path) -> Settings:
    own = (root / "kpatch.toml").is_file()
    file = root / ("kpatch.toml" if own else "pyproject.toml")
    if not file.is_file():
        return Settings()
    table = read_toml(file)
    for name in () if own else ("tool", "kpatch"):
        if name not in table:
            return Settings()
        table = table[name]
        if not isinstance(table, dict):
            raise KpatchError(f"{shown(file)}: {name} must be a table")
    values = {}
    for key, value in table.items():
        if key not in _KEYS:
            raise KpatchError(f"{shown(file)}: unknown setting {key}{_hint(key, _KEYS)}")
        try:
            values[key.replace("-", "_")] = _KEYS[key](value, root)
        except ValueError as error:
            raise KpatchError(f"{shown(file)}: {key} {error}") from None
    return Settings(**values, folder=root)


def read_toml(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(file.read_text("utf-8-sig"))
    except ValueError as error:
        raise KpatchError(f"{shown(file)}: {error}") from None


def _hint(wrong: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(wrong, list(known), 1)
    return f"; did you mean {close[0]}?" if close else f"; the choices are: {', '.join(known)}"


def _string(value: object, root: Path) -> str:
    if not isinstance(value, str):
        raise ValueError("must be a string")
    return value


def _strings(value: object, root: Path) -> tuple[str, ...]:
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise ValueError("must be a list of strings")
    return tuple(value)


def _path(value: object, root: Path) -> Path:
    """It need not exist: a fresh checkout has no build folder, and most commands compile nothing."""
    return (root / _string(value, root)).resolve()


def _paths(value: object, root: Path) -> tuple[Path, ...]:
    return tuple(_path(item, root) for item in _strings(value, root))


def _rules(value: object, root: Path) -> tuple[str, ...]:
    rules = _strings(value, root)
    if unknown := [name for name in rules if name not in RULES]:
        raise ValueError(f"has the unknown rule {unknown[0]}{_hint(unknown[0], RULES)}")
    if not rules:
        raise ValueError("must name at least one rule")
    return rules


def _patterns(value: object, root: Path) -> tuple[str, ...]:
    patterns = tuple(
        pattern.removeprefix(".") if pattern.startswith("./") else pattern for pattern in _strings(value, root)
    )
    try:
        GitIgnoreSpec.from_lines(patterns)
    except ValueError as error:
        raise ValueError(f"has a wrong pattern: {error}") from None
    return patterns


def _counts(value: object) -> dict[str, int]:
    if not isinstance(value, dict):
        raise ValueError("must be a table")
    for name, count in value.items():
        if type(count) is not int or not 0 < count < 2**63:
            raise ValueError(f"has {name} = {count!r}, which must be a whole number above 0 and below 2^63")
    return value


def _sizes(value: object, root: Path) -> dict[Role, int]:
    counts = _counts(value)
    if unknown := [name for name in counts if name not in SIZES]:
        raise ValueError(f"has the unknown size {unknown[0]}{_hint(unknown[0], SIZES)}")
    return {SIZES[name]: count for name, count in counts.items()}


def _bounds(value: object, root: Path) -> dict[str, int]:
    counts = _counts(value)
    if wrong := [name for name in counts if not name.isidentifier()]:
        raise ValueError(f"has {wrong[0]!r}, which is not the name of a variable or parameter")
    return counts


def _percentage(value: object, root: Path) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value >= 0:
        raise ValueError("must be a percentage of 0 or more")
    return float(value)


def _one_of(choices: type[Enum]) -> Callable[[object, Path], Enum]:
    def chosen(value: object, root: Path) -> Enum:
        if value not in (names := [choice.value for choice in choices]):
            raise ValueError(f"must be one of: {', '.join(names)}")
        return choices(value)

    return chosen


_KEYS: Mapping[str, Callable[[object, Path], Any]] = {
    "select": _rules,
    "exclude": _patterns,
    "sizes": _sizes,
    "bounds": _bounds,
    "max-slowdown": _percentage,
    "run": _string,
    "form": _one_of(Form),
    "grid-form": _one_of(GridForm),
    "include-dirs": _paths,
    "compiler-flags": _strings,
    "compile-commands": _path,
}
