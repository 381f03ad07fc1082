"""A project's settings, from kpatch.toml or else [tool.kpatch] in pyproject.toml."""

import difflib
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from patcher.errors import KpatchError
from patcher.report.paths import shown

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


@dataclass(frozen=True)
class Settings:
    include_dirs: tuple[Path, ...] = ()
    compiler_flags: tuple[str, ...] = ()
    compile_commands: Path | None = None


def _strings(value: object, root: Path) -> tuple[str, ...]:
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise ValueError("must be a list of strings")
    return tuple(value)


def _paths(value: object, root: Path) -> tuple[Path, ...]:
    return tuple(_path(item, root) for item in _strings(value, root))


def _path(value: object, root: Path) -> Path:
    """It need not exist: a fresh checkout has no build folder, and most commands compile nothing."""
    if not isinstance(value, str):
        raise ValueError("must be a string")
    return (root / value).resolve()


_KEYS: Mapping[str, Callable[[object, Path], Any]] = {
    "include-dirs": _paths,
    "compiler-flags": _strings,
    "compile-commands": _path,
}


def load(root: Path) -> Settings:
    own = (root / "kpatch.toml").is_file()
    file = root / ("kpatch.toml" if own else "pyproject.toml")
    table = _read(file) if file.is_file() else {}
    for name in () if own else ("tool", "kpatch"):
        table = table.get(name, {})
        if not isinstance(table, dict):
            raise KpatchError(f"{shown(file)}: {name} must be a table")
    values = {}
    for key, value in table.items():
        if key not in _KEYS:
            hint = "".join(f"; did you mean {close}?" for close in difflib.get_close_matches(key, _KEYS, 1))
            raise KpatchError(f"{shown(file)}: unknown setting {key}{hint}")
        try:
            values[key.replace("-", "_")] = _KEYS[key](value, root)
        except ValueError as error:
            raise KpatchError(f"{shown(file)}: {key} {error}") from None
    return Settings(**values)


def _read(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(file.read_text("utf-8-sig"))
    except ValueError as error:
        raise KpatchError(f"{shown(file)}: {error}") from None
