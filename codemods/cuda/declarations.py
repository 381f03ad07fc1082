"""The functions, structs, aliases and constants that a file declares."""

import re
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

from codemods.cuda.files import words_in
from codemods.cuda.syntax import Parsed, Syntax

KERNEL_MARK = re.compile(r"__global__|\b[A-Z_]*_(?:KERNEL|GLOBAL)\s+(?:void\s+)?\w+\s*$")
_PLACE = re.compile(r"\b(?:blockIdx|threadIdx)\.[xyz]\b")
_RECORDS = ("struct_specifier", "class_specifier", "union_specifier")
_CONTAINERS = ("translation_unit", "declaration_list", "linkage_specification", "field_declaration_list", "ERROR")
_WRAPPERS = ("init", "pointer", "reference", "array", "parenthesized", "variadic", "function", "attributed")
_DECLARATORS = frozenset(f"{prefix}{kind}_declarator" for kind in _WRAPPERS for prefix in ("", "abstract_"))


@dataclass(frozen=True)
class Declared:
    """One name of a declaration, which may have several."""

    declaration: Syntax
    declarator: Syntax | None

    @cached_property
    def layers(self) -> list[Syntax]:
        """The declarators from the outermost inwards, ending in the name if there is one."""
        layers = [self.declarator] if self.declarator else []
        while layers and layers[-1].kind in _DECLARATORS:
            unlabelled = layers[-1].kind.split("_")[-2] in ("reference", "parenthesized", "variadic")
            inner = layers[-1].get("declarator") or (next(iter(layers[-1].children[-1:]), None) if unlabelled else None)
            if inner is None:
                break
            layers.append(inner)
        return layers

    @property
    def identifier(self) -> Syntax | None:
        return self.layers[-1].last_name if self.layers and self.layers[-1].kind not in _DECLARATORS else None

    @cached_property
    def name(self) -> str:
        return self.identifier.compact if self.identifier else ""

    def layer(self, kind: str) -> Syntax | None:
        return self._innermost.get(kind)

    @cached_property
    def _innermost(self) -> dict[str, Syntax]:
        return {layer.kind.split("_")[-2]: layer for layer in self.layers if layer.kind.endswith("_declarator")}

    @property
    def initializer(self) -> Syntax | None:
        own = self.declarator.get("value") if self.declarator else None
        return own or self.declaration.get("default_value") or self.declaration.get("value")

    @property
    def is_field(self) -> bool:
        return self.declaration.kind == "field_declaration" and not self.layer("function")

    @property
    def may_change_argument(self) -> bool:
        return bool(self.layer("reference") or self.layer("pointer")) and not self.has("const")

    def has(self, *words: str) -> bool:
        return not self._qualifiers.isdisjoint(words)

    @cached_property
    def _qualifiers(self) -> set[str]:
        kinds = ("type_qualifier", "storage_class_specifier")
        return {child.text for child in self.declaration.children if child.kind in kinds}


@lru_cache(maxsize=2**12)
def declared(declaration: Syntax) -> list[Declared]:
    return [Declared(declaration, declarator) for declarator in declaration.each("declarator")]


def parameters_of(listing: Syntax | None) -> list[Declared]:
    children = [child for child in listing.children if child.compact != "void"] if listing else []
    return [Declared(child, child.get("declarator")) for child in children]


@dataclass(frozen=True)
class TemplateParameter:
    name: str
    is_type: bool
    syntax: Syntax


def _template_parameters(template: Syntax | None) -> list[TemplateParameter]:
    found = []
    for child in template["parameters"].children if template else ():
        if is_type := "type_parameter" in child.kind:
            name = child.first("type_identifier")
            found.append(TemplateParameter(name.text if name else "", is_type, child))
        else:
            found.append(TemplateParameter(Declared(child, child.get("declarator")).name, is_type, child))
    return found


@dataclass(eq=False)
class Struct:
    name: str
    syntax: Syntax
    template_parameters: list[TemplateParameter]
    fields: dict[str, Declared] = field(default_factory=dict)
    aliases: dict[str, Declared] = field(default_factory=dict)

    @property
    def bases(self) -> list[Syntax]:
        clause = self.syntax.first("base_class_clause")
        return [child for child in clause.children if child.kind != "access_specifier"] if clause else []


@dataclass(eq=False)
class Function:
    """A definition, a prototype or an explicit instantiation."""

    declared: Declared
    template: Syntax | None
    namespaces: tuple[str, ...]
    owner: str | None
    """The struct that it is a method of."""

    @property
    def syntax(self) -> Syntax:
        return self.declared.declaration

    @property
    def name(self) -> str:
        return self.declared.name

    @property
    def body(self) -> Syntax | None:
        return self.syntax.get("body")

    @property
    def parameter_list(self) -> Syntax:
        declarator = self.declared.layer("function")
        assert declarator is not None
        return declarator["parameters"]

    @cached_property
    def parameters(self) -> list[Declared]:
        return parameters_of(self.parameter_list)

    @cached_property
    def template_parameters(self) -> list[TemplateParameter]:
        return _template_parameters(self.template)

    @cached_property
    def header(self) -> str:
        """All from the end of the last declaration up to its name, with the qualifiers that the tree lacks."""
        text, start = self.syntax.parsed.expansion.text, (self.template or self.syntax).node.start_byte
        begins = max(text.rfind(end, max(start - 500, 0), start) for end in ";{}") + 1
        return text[max(begins, start - 500) : self.parameter_list.node.start_byte]

    @cached_property
    def is_kernel(self) -> bool:
        """Its qualifier may come from a macro whose definition is not in sight."""
        return bool(KERNEL_MARK.search(self.header))

    @cached_property
    def on_device(self) -> bool:
        reads_its_place = self.body is not None and _PLACE.search(self.body.text)
        return bool(self.is_kernel or re.search(r"__device__|_DEVICE\b", self.header) or reads_its_place)

    @cached_property
    def is_variadic(self) -> bool:
        return "..." in self.parameter_list.text

    def accepts(self, count: int) -> bool:
        return self._required <= count and (self.is_variadic or count <= len(self.parameters))

    @cached_property
    def _required(self) -> int:
        return sum(not parameter.initializer and not parameter.layer("variadic") for parameter in self.parameters)


class Declarations:
    def __init__(self, parsed: Parsed) -> None:
        self.parsed = parsed
        self.functions: list[Function] = []
        self.names: dict[str, list[Function | Struct | Declared]] = {}
        """A `Declared` is an alias, a constant or another variable, at any level outside functions."""
        self.too_deep = False
        try:
            self._read(parsed.root, (), None, None)
        except RecursionError:
            self.too_deep = True

    def _add(self, name: str, item: Function | Struct | Declared) -> None:
        self.names.setdefault(name, []).append(item)

    def _read(self, syntax: Syntax, namespaces: tuple[str, ...], owner: Struct | None, template: Syntax | None) -> None:
        if syntax.kind in _CONTAINERS:
            for child in syntax.children:
                self._read(child, namespaces, owner, None)
        elif syntax.kind == "namespace_definition":
            name = syntax.get("name")
            self._read(syntax["body"], (*namespaces, *(name.compact.split("::") if name else [""])), None, None)
        elif syntax.kind == "template_declaration":
            self._read(syntax.children[-1], namespaces, owner, syntax)
        elif syntax.kind in _RECORDS and (body := syntax.get("body")):
            self._read(body, namespaces, self._struct(syntax, template), None)
        elif syntax.kind == "enum_specifier" and (body := syntax.get("body")):
            for member in body.children:
                if name := member.get("name"):
                    self._add(name.text, Declared(member, name))
        elif syntax.kind == "alias_declaration":
            self._alias(Declared(syntax, syntax["name"]), owner)
        else:
            if inner := syntax.get("type"):
                self._read(inner, namespaces, owner, template)
            for item in declared(syntax):
                self._declare(item, namespaces, owner, template)

    def _struct(self, syntax: Syntax, template: Syntax | None) -> Struct:
        name = syntax.get("name") or (syntax.parent and syntax.parent.get("declarator"))
        struct = Struct(name.last_name.text if name else "", syntax, _template_parameters(template))
        self._add(struct.name, struct)
        return struct

    def _alias(self, item: Declared, owner: Struct | None) -> None:
        self._add(item.name, item)
        if owner:
            owner.aliases[item.name] = item

    def _declare(self, item: Declared, spaces: tuple[str, ...], owner: Struct | None, template: Syntax | None) -> None:
        if item.declaration.kind == "type_definition":
            self._alias(item, owner)
        elif len(item.layers) > 1 and item.layers[-2].kind == "function_declarator" and item.identifier:
            scopes = re.findall(r"(\w+)(?:<[^:]*>)?::", item.layers[-1].compact)
            self.functions.append(
                Function(item, template, spaces, owner.name if owner else next(iter(scopes[-1:]), None))
            )
            self._add(item.name, self.functions[-1])
        elif owner and not item.has("static"):
            owner.fields[item.name] = item
        else:
            self._add(item.name, item)

    @cached_property
    def structs(self) -> list[Struct]:
        return [item for items in self.names.values() for item in items if isinstance(item, Struct)]

    @cached_property
    def definitions(self) -> dict[Syntax, Function]:
        return {function.syntax: function for function in self.functions if function.body}

    @cached_property
    def naming(self) -> dict[str, list[Function]]:
        """For each word, the functions other than kernels whose bodies hold it."""
        found: dict[str, list[Function]] = {}
        for function in self.functions:
            for word in words_in(function.body.text) if function.body and not function.is_kernel else ():
                found.setdefault(word, []).append(function)
        return found


def is_alias(item: Declared) -> bool:
    return item.declaration.kind in ("type_definition", "alias_declaration")


@lru_cache(maxsize=2**14)
def namespaces_of(syntax: Syntax) -> tuple[str, ...]:
    names = (holder.get("name") for holder in syntax.ancestors() if holder.kind == "namespace_definition")
    return tuple(word for name in names if name for word in name.compact.split("::"))
