"""A project's Python modules, parsed on demand, and what their names refer to."""

import ast
import copy
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, wraps
from pathlib import Path
from typing import Any, TypeVar

from codemods.findings import Skipped
from codemods.limits import TABLE_CHARACTERS
from codemods.patches import Edit, KernelId, apply_edits
from codemods.source import Source
from codemods.triton.file_index import FileIndex
from codemods.triton.syntax import SCOPES, bound_names, dotted, scope_statements

_Project = TypeVar("_Project", bound="Project")
_Reading = TypeVar("_Reading")
TRITON_CODE = re.compile(
    rb"\b(?:import|from)\s+triton\b|\b(?:triton|gluon)\.jit\b|\btl\.(?:load|store|program_id|constexpr)\b|\[grid\w*\]\("
)
"""Signs of a kernel or a launch, in a file that cannot be parsed."""
_TABLE = re.compile(rf"(?m)(= [\[(])([-+\d\s,.()\[\]a-fA-Fx]{{{TABLE_CHARACTERS},}})(?=[\])]\r?$)")
_BLANKS = dict.fromkeys(range(ord("!"), 128), " ")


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

    def sees_global(self, scope: ast.AST, name: str) -> bool:
        """Whether a name means in `scope` what it does at the top of the module."""
        if scope not in self.scopes or name in ("self", "cls"):
            return False
        return not any(name in self.bindings(owner) for owner in (scope, *self.scopes[scope])[:-1])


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
_Answers = dict[tuple[Module, str, ast.AST | None], list[Referent]]


class Project:
    """`files` gives the bytes of every file that may be read, by absolute path. Only the Python ones are read here."""

    def __init__(self, files: Mapping[Path, bytes]) -> None:
        self.files = files
        self.skipped: dict[Path | KernelId, Skipped] = {}
        self.unplanned: list[Skipped] = []
        """Kernels whose patch raised an error while it was planned, here or in an edited copy."""
        self._modules: dict[Path, Module | None] = {}
        self._edited: dict[Path, Module] = {}
        self.index = FileIndex(files)
        self._resolved: _Answers = {}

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
            self._modules[path], data = None, self.files[path]
            try:
                self._modules[path] = _parse(Source.decode(path, data))
            except Exception as error:
                self.skipped[path] = replace(_unparsed(path, data, error), unread=bool(TRITON_CODE.search(data)))
        return self._modules[path]

    def imported(self, importer: Module, name: str, level: int = 0) -> Module | None:
        """The project's module that `import name` means in `importer`."""
        return self.module(path) if (path := self.index.imported(importer.path, name, level)) else None

    def resolve(self, module: Module, name: str, scope: ast.AST | None = None) -> list[Referent]:
        """All that a dotted name may mean; more than one thing where it is bound under `if` or `try`."""
        if (module, name, scope) not in self._resolved:
            if scope and module.sees_global(scope, name.partition(".")[0]):
                self._resolved[module, name, scope] = self.resolve(module, name)
            else:
                self._resolved[module, name, scope] = self._resolve(module, name, scope, {})
        return self._resolved[module, name, scope]

    def _resolve(self, module: Module, name: str, scope: ast.AST | None, seen: _Answers) -> list[Referent]:
        """`seen` ends a cycle of imports or aliases."""
        if name and (module, name, scope) not in seen:
            seen[module, name, scope] = []
            first, _, rest = name.partition(".")
            found = self._lookup(module, first, scope, seen)
            for attribute in filter(None, rest.split(".")):
                found = [member for owner in found for member in self._member(owner, attribute, seen)]
            seen[module, name, scope] = found
        return seen.get((module, name, scope), [])

    def _lookup(self, module: Module, name: str, scope: ast.AST | None, seen: _Answers) -> list[Referent]:
        chain = (scope, *module.scopes.get(scope, ())) if scope else (module.tree,)
        if name in ("self", "cls"):
            around = next((owner for owner in chain if isinstance(owner, ast.ClassDef)), None)
            return [Definition(module, around, around.name)] if around else []
        for owner in chain:
            if not isinstance(owner, ast.ClassDef) and (statements := module.bindings(owner).get(name)):
                return [found for s in statements for found in self._bound(module, s, name, owner, seen)]
        for star in module.bindings(module.tree).get("*", ()):
            assert isinstance(star, ast.ImportFrom)
            origin = self.imported(module, star.module or "", star.level)
            if origin and (found := self._resolve(origin, name, None, seen)):
                return found
        return []

    def _bound(self, module: Module, statement: ast.stmt, name: str, scope: ast.AST, seen: _Answers) -> list[Referent]:
        match statement:
            case ast.Import(names=aliases):
                target = (
                    next(alias.name for alias in aliases if alias.asname == name) if _renames(aliases, name) else name
                )
                return [self.imported(module, target) or target]
            case ast.ImportFrom(module=origin, level=level, names=aliases):
                member = next(alias.name for alias in aliases if (alias.asname or alias.name) == name)
                owner = self.imported(module, origin or "", level)
                if owner and owner is not module and (found := self._resolve(owner, member, None, seen)):
                    return found
                return [self.imported(module, f"{origin or ''}.{member}", level) or f"{origin}.{member}"]
            case ast.Assign(targets=[ast.Name()], value=value) if dotted(value).partition(".")[0] not in ("", name):
                if found := self._resolve(module, dotted(value), scope, seen):
                    return found
        return [Definition(module, statement, name)]

    def _member(self, owner: Referent, name: str, seen: _Answers) -> list[Referent]:
        match owner:
            case str():
                return [f"{owner}.{name}"]
            case Module():
                inner = self.imported(owner, name, 1) if owner.path.stem == "__init__" else None
                return self._resolve(owner, name, None, seen) or ([inner] if inner else [])
            case Definition(module, ast.ClassDef() as body):
                return [Definition(module, statement, name) for statement in module.bindings(body).get(name, ())]
        return []


def _renames(aliases: list[ast.alias], name: str) -> bool:
    return any(alias.asname == name for alias in aliases)


def _unparsed(path: Path, data: bytes, error: Exception) -> Skipped:
    match error:
        case SyntaxError() if _is_newer_syntax(data, error):
            running = f"{sys.version_info.major}.{sys.version_info.minor}"
            advice = f"it seems to need a newer Python than {running}, which runs kpatch"
            return Skipped(path, error.lineno or 1, f"{error.msg}; {advice}")
        case SyntaxError():
            return Skipped(path, error.lineno or 1, error.msg)
        case UnicodeDecodeError():
            line = error.object.count(b"\n", 0, error.start) + 1
            return Skipped(path, line, f"not valid {error.encoding}, and no coding line says otherwise")
        case ValueError():
            return Skipped(path, 1, str(error))
        case RecursionError() | MemoryError():
            return Skipped(path, 1, "it is too deeply nested for Python's parser")
    return Skipped.after(error, path)


def _is_newer_syntax(data: bytes, error: SyntaxError) -> bool:
    """LibCST has one grammar for every Python 3. It has no limit on nesting, and would overflow its stack."""
    if isinstance(error, IndentationError) or error.msg.startswith("too many"):
        return False
    import libcst

    try:
        libcst.parse_module(data)
    except Exception:
        return False
    return True


def _parse(source: Source) -> Module:
    with warnings.catch_warnings():
        # The parser's complaints about escape sequences are for the file's author.
        warnings.simplefilter("ignore")
        return Module(source, ast.parse(_TABLE.sub(_without_items, source.text)))


def _without_items(table: re.Match[str]) -> str:
    """An unknown number of items, with the lines and columns of what follows as they were."""
    opening, items = table.groups()
    if items.count("(") != items.count(")") or items.count("[") != items.count("]"):
        return table[0]
    return opening + items.translate(_BLANKS).replace("     ", "*...,", 1)
