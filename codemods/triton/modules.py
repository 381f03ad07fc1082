"""A project's Python modules, parsed on demand, and what their names refer to."""

import ast
import copy
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, wraps
from pathlib import Path
from typing import Any, TypeVar

from codemods.findings import Skipped
from codemods.patches import Edit, apply_edits
from codemods.source import Source
from codemods.triton.file_index import FileIndex
from codemods.triton.syntax import SCOPES, bound_names, dotted, scope_statements

_Project = TypeVar("_Project", bound="Project")
_Reading = TypeVar("_Reading")


@dataclass(eq=False)
class Module:
    source: Source
    tree: ast.Module
    readings: dict[object, Any] = field(default_factory=dict)
    """What `once_per_module` has worked out. It goes when the module does."""

    @property
    def path(self) -> Path:
        return self.source.path

    @cached_property
    def scopes(self) -> dict[ast.AST, tuple[ast.AST, ...]]:
        """Each function and class, with the scopes around it from the innermost outwards."""
        found: dict[ast.AST, tuple[ast.AST, ...]] = {self.tree: ()}
        pending: list[ast.AST] = [self.tree]
        while pending:
            scope = pending.pop()
            for statement in scope_statements(scope):
                if isinstance(statement, SCOPES):
                    found[statement] = (scope, *found[scope])
                    pending.append(statement)
        return found

    @cached_property
    def _bindings(self) -> dict[ast.AST, dict[str, list[ast.stmt]]]:
        return {}

    def bindings(self, scope: ast.AST) -> dict[str, list[ast.stmt]]:
        """The statements of `scope` that bind each name, in order."""
        if scope not in self._bindings:
            names = self._bindings[scope] = {}
            for statement in scope_statements(scope):
                for name in bound_names(statement):
                    names.setdefault(name, []).append(statement)
        return self._bindings[scope]


def once_per_module(read: Callable[[Module], _Reading]) -> Callable[[Module], _Reading]:
    @wraps(read)
    def remembered(module: Module) -> _Reading:
        if read not in module.readings:
            module.readings[read] = read(module)
        reading: _Reading = module.readings[read]
        return reading

    return remembered


@dataclass(frozen=True)
class Definition:
    """A `def`, `class` or assignment in the project."""

    module: Module
    statement: ast.stmt
    name: str


Referent = Definition | Module | str
"""A string is the dotted name of something outside the project."""


class Project:
    """`files` gives the bytes of every file that may be read, by absolute path. Only the Python ones are read here."""

    def __init__(self, files: Mapping[Path, bytes]) -> None:
        self.files = files
        self.skipped: dict[Path, Skipped] = {}
        self._modules: dict[Path, Module | None] = {}
        self._edited: dict[Path, Module] = {}
        self.index = FileIndex(files)
        self._resolved: dict[tuple[Module, str, ast.AST | None], list[Referent]] = {}

    def source(self, path: Path) -> Source:
        return self._edited[path].source if path in self._edited else Source.decode(path, self.files[path])

    def edited_sources(self, edits: Iterable[Edit]) -> list[Source]:
        by_path: dict[Path, list[Edit]] = {}
        for edit in edits:
            by_path.setdefault(edit.path, []).append(edit)
        sources = [self.source(path) for path in by_path]
        return [replace(source, text=apply_edits(source.text, by_path[source.path])) for source in sources]

    def edited(self, edits: Iterable[Edit]) -> "Project":
        """The project as it is with `edits` made. Files that they leave alone are not parsed again."""
        return self.replaced(self.edited_sources(edits))

    def replaced(self: "_Project", sources: Iterable[Source]) -> "_Project":
        project = copy.copy(self)
        project._resolved = {}
        project._edited = {**self._edited, **{source.path: _parse(source) for source in sources}}
        return project

    def module(self, path: Path) -> Module | None:
        """None for a file that cannot be read or parsed, which is then listed in `skipped`."""
        if path in self._edited:
            return self._edited[path]
        if path not in self._modules:
            self._modules[path] = None
            try:
                self._modules[path] = _parse(Source.decode(path, self.files[path]))
            except SyntaxError as error:
                self.skipped[path] = Skipped(path, error.lineno or 1, error.msg)
            except UnicodeDecodeError as error:
                line = error.object.count(b"\n", 0, error.start) + 1
                self.skipped[path] = Skipped(
                    path, line, f"not valid {error.encoding}, and no coding line says otherwise"
                )
            except ValueError as error:
                self.skipped[path] = Skipped(path, 1, str(error))
            except (RecursionError, MemoryError):
                self.skipped[path] = Skipped(path, 1, "it is too deeply nested for Python's parser")
        return self._modules[path]

    def imported(self, importer: Module, name: str, level: int = 0) -> Module | None:
        """The project's module that `import name` means in `importer`."""
        return self.module(path) if (path := self.index.imported(importer.path, name, level)) else None

    def resolve(self, module: Module, name: str, scope: ast.AST | None = None, depth: int = 0) -> list[Referent]:
        """All that a dotted name may mean; more than one thing where it is bound under `if` or `try`."""
        if not name or depth > 12:
            return []
        if not depth and (module, name, scope) in self._resolved:
            return self._resolved[module, name, scope]
        first, _, rest = name.partition(".")
        found = self._lookup(module, first, scope, depth)
        for attribute in filter(None, rest.split(".")):
            found = [member for owner in found for member in self._member(owner, attribute, depth + 1)]
        if not depth:
            self._resolved[module, name, scope] = found
        return found

    def _lookup(self, module: Module, name: str, scope: ast.AST | None, depth: int) -> list[Referent]:
        chain = (scope, *module.scopes.get(scope, ())) if scope else (module.tree,)
        if name in ("self", "cls"):
            around = next((owner for owner in chain if isinstance(owner, ast.ClassDef)), None)
            return [Definition(module, around, around.name)] if around else []
        for owner in chain:
            if not isinstance(owner, ast.ClassDef) and (statements := module.bindings(owner).get(name)):
                return [found for s in statements for found in self._bound(module, s, name, owner, depth + 1)]
        for star in module.bindings(module.tree).get("*", ()):
            assert isinstance(star, ast.ImportFrom)
            origin = self.imported(module, star.module or "", star.level)
            if origin and (found := self.resolve(origin, name, depth=depth + 4)):
                return found
        return []

    def _bound(self, module: Module, statement: ast.stmt, name: str, scope: ast.AST, depth: int) -> list[Referent]:
        match statement:
            case ast.Import(names=aliases):
                target = (
                    next(alias.name for alias in aliases if alias.asname == name) if _renames(aliases, name) else name
                )
                return [self.imported(module, target) or target]
            case ast.ImportFrom(module=origin, level=level, names=aliases):
                member = next(alias.name for alias in aliases if (alias.asname or alias.name) == name)
                owner = self.imported(module, origin or "", level)
                if owner and owner is not module and (found := self.resolve(owner, member, depth=depth + 1)):
                    return found
                return [self.imported(module, f"{origin or ''}.{member}", level) or f"{origin}.{member}"]
            case ast.Assign(targets=[ast.Name()], value=value) if dotted(value).partition(".")[0] not in ("", name):
                if found := self.resolve(module, dotted(value), scope, depth + 2):
                    return found
        return [Definition(module, statement, name)]

    def _member(self, owner: Referent, name: str, depth: int) -> list[Referent]:
        match owner:
            case str():
                return [f"{owner}.{name}"]
            case Module():
                inner = self.imported(owner, name, 1) if owner.path.stem == "__init__" else None
                return self.resolve(owner, name, depth=depth) or ([inner] if inner else [])
            case Definition(module, ast.ClassDef() as body):
                return [Definition(module, statement, name) for statement in module.bindings(body).get(name, ())]
        return []


def _renames(aliases: list[ast.alias], name: str) -> bool:
    return any(alias.asname == name for alias in aliases)


def _parse(source: Source) -> Module:
    with warnings.catch_warnings():
        # The parser's complaints about escape sequences are for the file's author.
        warnings.simplefilter("ignore")
        return Module(source, ast.parse(source.text))
