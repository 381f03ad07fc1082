"""A project's Python modules, parsed on demand, and what their names refer to."""

import ast
import copy
import os
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, wraps
from pathlib import Path
from typing import Any, TypeVar

from codemods.findings import Skipped
from codemods.patches import Edit, apply_edits
from codemods.source import Source

_BLOCKS = ("body", "orelse", "finalbody", "handlers", "cases")
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_LEAVES = frozenset({ast.Name, ast.Constant})
_SIMPLE = frozenset({ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Expr, ast.Return, ast.ImportFrom, ast.Import})
_Project = TypeVar("_Project", bound="Project")
_Reading = TypeVar("_Reading")
_DEFINED = re.compile(rb"def[ \t]+([\w\x80-\xff]+)")
_ONLY_WORDS = re.sub(rb"[^\w\x80-\xff]", b" ", bytes(range(256)))
_NEVER_LOCAL = ("triton", "torch")


def walk(root: ast.AST) -> list[ast.AST]:
    """As `ast.walk`, less the contexts and operators, in a third of the time."""
    nodes = [root]
    for node in nodes:
        if type(node) not in _LEAVES:
            for name in node._fields:
                child = getattr(node, name, None)
                if type(child) is list:
                    nodes += [item for item in child if isinstance(item, ast.AST)]
                elif isinstance(child, ast.AST) and name not in ("ctx", "op"):
                    nodes.append(child)
    return nodes


def children(statement: ast.AST) -> Iterator[ast.stmt]:
    """The statements directly inside a compound statement."""
    for block in _BLOCKS:
        for child in getattr(statement, block, ()):
            if isinstance(child, ast.stmt):
                yield child
            else:
                yield from child.body


def scope_statements(scope: ast.AST) -> Iterator[ast.stmt]:
    """Every statement of one scope, at any depth of `if`, `try` or loop."""
    for statement in children(scope):
        yield statement
        if type(statement) not in _SIMPLE and not isinstance(statement, _SCOPES):
            yield from scope_statements(statement)


def bound_names(statement: ast.stmt) -> list[str]:
    if type(statement) is ast.Assign and len(statement.targets) == 1 and type(only := statement.targets[0]) is ast.Name:
        return [only.id]
    match statement:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return [name]
        case ast.Import(names=aliases) | ast.ImportFrom(names=aliases):
            return [alias.asname or alias.name.partition(".")[0] for alias in aliases]
        case ast.Assign(targets=targets):
            pass
        case ast.AnnAssign(target=target) | ast.AugAssign(target=target) | ast.For(target=target):
            targets = [target]
        case _:
            return []
    nodes = (node for target in targets for node in walk(target))
    return [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]


def dotted(node: ast.expr) -> str:
    """`a.b.c` for a chain of attributes on a name, and "" for anything else."""
    if type(node) is ast.Name:
        return node.id
    return f"{owner}.{node.attr}" if type(node) is ast.Attribute and (owner := dotted(node.value)) else ""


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
                if isinstance(statement, _SCOPES):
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
        self._words: dict[re.Pattern[bytes], dict[bytes, list[Path]]] = {}
        self._indexed: set[re.Pattern[bytes]] = set()
        self._packages: dict[Path, Path | None] = {}
        self._by_ending: dict[tuple[str, ...], list[Path]] = {}
        self._imports: dict[tuple[Path, str, int], Path | None] = {}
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

    def _matching(self, pattern: re.Pattern[bytes], paths: Iterable[Path]) -> Iterator[Path]:
        return (path for path in paths if path.suffix == ".py" and pattern.search(self.files[path]))

    def _holding(self, names: set[bytes], paths: Iterable[Path]) -> dict[bytes, list[Path]]:
        found: dict[bytes, list[Path]] = {}
        for path in paths:
            for name in names.intersection(self.files[path].translate(_ONLY_WORDS).split()):
                found.setdefault(name, []).append(path)
        return found

    def mentioning(self, pattern: re.Pattern[bytes], names: Collection[str]) -> dict[str, list[Path]]:
        """For the name of each function, the files that match `pattern` and hold it, found without parsing."""
        wanted = {name.encode() for name in names}
        found = self._words.setdefault(pattern, {})
        if (new := wanted - found.keys()) and pattern not in self._indexed:
            holding = (path for path, data in self.files.items() if any(map(data.__contains__, new)))
            found |= {name: [] for name in new} | self._holding(new, self._matching(pattern, holding))
        return {name: found.get(name.encode(), []) for name in names}

    def index(self, pattern: re.Pattern[bytes], defining: re.Pattern[bytes]) -> None:
        """Make `mentioning` quick for the functions of the files that match `defining`."""
        names = {name for path in self._matching(defining, self.files) for name in _DEFINED.findall(self.files[path])}
        self._words[pattern] = self._holding(names, self._matching(pattern, self.files))
        self._indexed.add(pattern)
        self._index_imports()

    def package_of(self, path: Path) -> Path | None:
        """The outermost one that holds a file."""
        folder = path.parent
        if folder not in self._packages:
            is_package = folder / "__init__.py" in self.files
            self._packages[folder] = (self.package_of(folder) or folder) if is_package else None
        return self._packages[folder]

    def _index_imports(self) -> None:
        for path in () if self._by_ending else (path for path in self.files if path.suffix == ".py"):
            for length in (1, 2):
                self._by_ending.setdefault(_import_path(path)[-length:], []).append(path)

    def imported(self, importer: Module, name: str, level: int = 0) -> Module | None:
        """The project's module that `import name` means in `importer`."""
        key = (importer.path, name, level)
        if key not in self._imports:
            self._imports[key] = self._find_import(*key)
        return self.module(path) if (path := self._imports[key]) else None

    def _find_import(self, importer: Path, name: str, level: int) -> Path | None:
        parts = tuple(filter(None, name.split(".")))
        if level:
            wanted = importer.parents[min(level, len(importer.parents)) - 1].joinpath(*parts)
            nearby = (wanted / "__init__.py", wanted.parent / f"{wanted.name}.py")
            return next((path for path in nearby if path in self.files), None)
        if parts[0] in _NEVER_LOCAL:
            return None
        self._index_imports()
        found = (path for path in self._by_ending.get(parts[-2:], ()) if self._importable_as(path, parts, importer))
        return max(found, key=lambda path: len(os.path.commonpath([path.parent, importer])), default=None)

    def _importable_as(self, path: Path, parts: tuple[str, ...], importer: Path) -> bool:
        location = _import_path(path)
        if location[-len(parts) :] != parts:
            return False
        root = Path(*location[: -len(parts)])
        return root / "__init__.py" not in self.files and (len(parts) > 1 or importer.is_relative_to(root))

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


def _import_path(path: Path) -> tuple[str, ...]:
    return path.parts[:-1] if path.stem == "__init__" else (*path.parts[:-1], path.stem)


def _parse(source: Source) -> Module:
    with warnings.catch_warnings():
        # The parser's complaints about escape sequences are for the file's author.
        warnings.simplefilter("ignore")
        return Module(source, ast.parse(source.text))
