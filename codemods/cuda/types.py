"""C++ types, as far as widths, pointers and struct layouts need them."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache

from codemods.cuda.declarations import Declared, Function, Struct, is_alias, namespaces_of
from codemods.cuda.sources import Sources
from codemods.cuda.syntax import Syntax
from codemods.tags import Tag, auto


class Kind(Tag):
    INTEGER = auto()
    FLOAT = auto()
    POINTER = auto()
    STRUCT = auto()
    AUTO = auto()
    UNKNOWN = auto()


@dataclass(frozen=True)
class Accessor:
    """One of PyTorch's tensor accessors, whose header is seldom in sight."""

    index: "Type"
    rank: int | None
    spelled: Syntax = field(compare=False)
    """What says how wide `index` is: a name that ends in 32 or 64, or a template's argument."""


@dataclass(frozen=True)
class Type:
    kind: Kind = Kind.UNKNOWN
    bits: int = 0
    signed: bool = True
    name: str = field(default="", compare=False)
    target: "Type | None" = None
    """What a pointer points to, the lanes of a vector, or the elements of a container."""
    lanes: int = 0
    struct: Struct | None = None
    arguments: "Types" = field(default_factory=dict, compare=False)
    volatile: bool = field(default=False, compare=False)
    array: Syntax | None = field(default=None, compare=False)
    """For an array, which otherwise counts as a pointer, its declarator."""
    accessor: Accessor | None = None
    declared: Declared | None = field(default=None, compare=False)
    """For the type of a struct's field, that field."""

    @property
    def is_narrow(self) -> bool:
        return self.kind is Kind.INTEGER and self.bits < 64

    @property
    def is_pointer(self) -> bool:
        return self.kind is Kind.POINTER

    @property
    def pointee(self) -> "Type":
        """Itself, unless it is a pointer."""
        return self.target if self.is_pointer and self.target else self

    @property
    def limit(self) -> int:
        return 2**32 if self.bits == 32 and not self.signed else 2**31


Types = Mapping[str, Type]
UNKNOWN, AUTO = Type(), Type(Kind.AUTO)
INT, UNSIGNED, INT64 = Type(Kind.INTEGER, 32), Type(Kind.INTEGER, 32, False), Type(Kind.INTEGER, 64)
SIZE, BOOL, FLOAT = Type(Kind.INTEGER, 64, False), Type(Kind.INTEGER, 8, False, "bool"), Type(Kind.FLOAT, 32)
DIM3 = Type(Kind.STRUCT, name="dim3", target=UNSIGNED, lanes=3)
_FLOATS = {"float": 32, "double": 64} | dict.fromkeys(
    ("half", "__half", "Half", "nv_half", "__nv_half", "nv_bfloat16", "__nv_bfloat16", "BFloat16"), 16
)
_NAMED = {"bool": BOOL, "size_t": SIZE, "uintptr_t": SIZE, "ulong": SIZE, "uint": UNSIGNED, "dim3": DIM3, "auto": AUTO}
_NAMED |= dict.fromkeys(("ssize_t", "ptrdiff_t", "intptr_t"), INT64)
_NAMED |= {"IntArrayRef": Type(name="IntArrayRef", target=INT64)}
_CONTAINERS = ("vector", "array", "span", "ArrayRef", "SmallVector")
_ACCESSOR = re.compile(r"(?:PackedTensorAccessor|packed_accessor)(32|64)?|(?:GenericPacked)?TensorAccessor")
_MAX_DEPTH = 12


def pointer_to(target: Type) -> Type:
    return Type(Kind.POINTER, 64, target=target)


@cache
def builtin(text: str) -> Type | None:
    words = text.split()
    name = " ".join(words)
    if words and set(words) <= {"unsigned", "signed", "int", "long", "short", "char"}:
        bits = 64 if "long" in words else 16 if "short" in words else 8 if "char" in words else 32
        return Type(Kind.INTEGER, bits, "unsigned" not in words, name)
    if sized := re.fullmatch(r"(u?)int(8|16|32|64)_t", name):
        return Type(Kind.INTEGER, int(sized[2]), not sized[1], name)
    if name in _FLOATS:
        return Type(Kind.FLOAT, _FLOATS[name], name=name)
    vector = re.fullmatch(r"(u?)(int|float|char|short|longlong|double|half|__half|_*nv_bfloat16)([234])", name)
    if vector and (lane := builtin("unsigned " * bool(vector[1]) + vector[2].replace("longlong", "long"))):
        return Type(Kind.STRUCT, name=name, target=lane, lanes=int(vector[3]))
    return _NAMED.get(name)


def common(left: Type, right: Type) -> Type:
    """The usual arithmetic conversions."""
    if Kind.FLOAT in (left.kind, right.kind):
        return FLOAT
    wide = [side for side in (left, right) if side.kind is Kind.INTEGER and side.bits == 64]
    if wide:
        return INT64 if all(side.signed for side in wide) else SIZE
    if not (left.is_narrow and right.is_narrow):
        return UNKNOWN
    return UNSIGNED if UNSIGNED in (left, right) else INT


class Resolver:
    """Types as one file sees them. `bound` gives template parameters and local aliases."""

    def __init__(self, sources: Sources, home: Syntax) -> None:
        self.sources, self._home = sources, home.file.path
        self._depth = 0
        self._aliases: dict[Declared, Type] = {}
        self._plain: dict[Declared, Type] = {}
        self._members: dict[object, Types] = {}

    def lookup(self, name: str, near: Syntax) -> list[object]:
        """Of several things with one name, those in the namespace that is meant."""
        found = self.sources.lookup(near.file.path, name) or self.sources.lookup(self._home, name)
        if len(found) < 2:
            return [*found]
        named = (
            set(re.findall(r"(\w+)\s*::", near.text.partition("<")[0]))
            if near.kind == "qualified_identifier"
            else set()
        )
        around = set(namespaces_of(near))
        spaces = [set(namespaces_of(item.declaration if isinstance(item, Declared) else item.syntax)) for item in found]
        distances = [(len(named - own), len(own - named - around)) for own in spaces]
        nearest = min(distances)
        pairs = zip(found, distances, strict=True)
        return [item for item, distance in pairs if distance == nearest or isinstance(item, Function)]

    def of(self, item: Declared, bound: Types) -> Type:
        if not bound and item in self._plain:
            return self._plain[item]
        found = self.spelled(item.declaration.get("type"), bound)
        found = replace(found, volatile=True) if item.has("volatile") else found
        for layer in item.layers:
            if layer.kind.endswith("pointer_declarator"):
                found = pointer_to(found)
            elif layer.kind.endswith("array_declarator"):
                found = replace(pointer_to(found), array=layer)
        if not bound:
            self._plain[item] = found
        return found

    def spelled(self, syntax: Syntax | None, bound: Types) -> Type:
        if syntax is None or self._depth > _MAX_DEPTH:
            return UNKNOWN
        if syntax.kind == "type_descriptor":
            return self.of(Declared(syntax, syntax.get("declarator")), bound)
        if syntax.kind == "dependent_type":
            return self.spelled(syntax.children[0], bound)
        if syntax.kind == "enum_specifier":
            return replace(INT, name="enum")
        name = syntax.last_name.text
        if name in bound and syntax.kind != "qualified_identifier":
            return bound[name]
        self._depth += 1
        try:
            return builtin(name) or self._named(name, syntax, bound)
        finally:
            self._depth -= 1

    def _named(self, name: str, syntax: Syntax, bound: Types) -> Type:
        scope = self.spelled(syntax.get("scope"), bound)
        if scope.struct and name in (members := self.members(scope)):
            return members[name]
        found = self.lookup(name, syntax) if name.isidentifier() else []
        if struct := next((item for item in found if isinstance(item, Struct)), None):
            given = syntax.template_arguments
            types = [self.spelled(argument, bound) for argument in given.children] if given else []
            arguments = dict(zip((p.name for p in struct.template_parameters), types, strict=False))
            for parameter in struct.template_parameters[len(types) :]:
                arguments[parameter.name] = self.spelled(parameter.syntax.get("default_type"), arguments)
            return Type(Kind.STRUCT, name=name, struct=struct, arguments=arguments)
        if accessor := self.accessor(syntax, bound):
            return accessor
        if name in _CONTAINERS and (given := syntax.template_arguments) and given.children:
            return Type(name=name, target=self.spelled(given.children[0], bound))
        # Where the scope is a template's argument, any struct's alias may be meant, so they all have to agree.
        aliases = [self._alias(item) for item in found if isinstance(item, Declared) and is_alias(item)]
        return aliases[0] if len(set(aliases)) == 1 else Type(name=name)

    def accessor(self, syntax: Syntax, bound: Types) -> Type | None:
        """Of `PackedTensorAccessor32<T, N>` and its kin, or of the method that makes one."""
        name = syntax.last_name
        match = _ACCESSOR.fullmatch(name.text.removeprefix("generic_"))
        if not match or not (listing := syntax.template_arguments) or len(listing.children) < 2:
            return None
        element, rank, *rest = listing.children
        index, spelled = INT if match[1] == "32" else INT64, name
        if not match[1] and len(rest) == 2:
            index, spelled = self.spelled(rest[1], bound), rest[1]
        accessor = Accessor(index, int(rank.text) if rank.text.isdigit() else None, spelled)
        return Type(Kind.STRUCT, name=name.text, target=self.spelled(element, bound), accessor=accessor)

    def _alias(self, item: Declared) -> Type:
        if item not in self._aliases:
            self._aliases[item] = Type(name="function" if item.layer("function") else "")
            self._aliases[item] = self._aliases[item] if item.layer("function") else self.of(item, {})
        return self._aliases[item]

    def lineage(self, owner: Type, depth: int = 0) -> Iterator[Type]:
        """A struct and its bases."""
        if owner.struct and depth < _MAX_DEPTH:
            yield owner
            for base in owner.struct.bases:
                yield from self.lineage(self.spelled(base, owner.arguments), depth + 1)

    def members(self, owner: Type) -> Types:
        """The type names that mean something inside a struct."""
        key = (owner.struct, *owner.arguments.values())
        if key not in self._members:
            bound = self._members[key] = dict(owner.arguments)
            for holder in self.lineage(owner):
                for name, alias in holder.struct.aliases.items() if holder.struct else ():
                    bound.setdefault(name, self.of(alias, {**holder.arguments, **bound}))
        return self._members[key]

    def has_field(self, owner: Type, name: str) -> bool:
        return any(holder.struct and name in holder.struct.fields for holder in self.lineage(owner))

    def field(self, owner: Type, name: str, near: Syntax) -> Type:
        if owner.lanes and owner.target:
            return owner.target
        for holder in self.lineage(owner):
            if holder.struct and name in holder.struct.fields:
                item = holder.struct.fields[name]
                return replace(self.of(item, self.members(holder)), declared=item)
        if len(name) < 2:
            return UNKNOWN
        structs = self.sources.structs_with(near.file.path, name) or self.sources.structs_with(self._home, name)
        nearest = [struct for struct in structs if struct.syntax.parsed is structs[0].syntax.parsed]
        found = [self.field(Type(Kind.STRUCT, struct=struct), name, near) for struct in nearest]
        if found and all(option.is_pointer for option in found):
            return found[0] if len(set(found)) == 1 else pointer_to(UNKNOWN)
        if len(set(found)) != 1:
            return UNKNOWN
        return found[0] if len(found) == 1 else replace(found[0], declared=None)
