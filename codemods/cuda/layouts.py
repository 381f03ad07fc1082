"""Whether a struct's field can grow: who sees the struct, and whether any of them relies on its layout."""

import re
from dataclasses import dataclass
from pathlib import Path

from codemods.cuda.declarations import Declared, Struct, is_alias
from codemods.cuda.launches import launches_in
from codemods.cuda.macros import Span
from codemods.cuda.sources import Sources
from codemods.cuda.types import Type
from codemods.cuda.values import Op, Trace, Value, ancestors
from codemods.patches import NoFix

_FIXED = re.compile(r"__attribute__[^;]*(?:packed|aligned)|\b(?:alignas|__align__)\b|__declspec\s*\(\s*align")
_RELIANCES = {
    r"static_assert[^;]*\b(?:sizeof|alignof)\s*\([^;()]*\b(?:%s)\b": "its size is asserted",
    r"offsetof\s*\([^;(),]*\b(?:%s)\b": "an offset in it is taken",
    r"\bunion\b(?:[^;{]*\{[^}]*)?\s*\b(?:%s)\b": "it is part of a union",
    r"\b(?:%s)::\s*\*": "a pointer to a member of it is used",
    r"bit_cast\s*[<(]\s*(?:%s)\b": "it is made from raw bytes",
}


@dataclass
class Layout:
    struct: Struct
    names: set[str]
    """Its own, and those of the aliases and structs that hold it."""
    paths: list[Path]
    """The files that use any of these, or the field."""

    def _refuse(self, reason: str) -> NoFix:
        return NoFix(f"a field of {self.struct.name} would have to grow, but {reason}")

    def require_free(self, sources: Sources) -> None:
        for path in self.paths:
            for pattern, reason in _RELIANCES.items():
                if re.search(pattern % "|".join(self.names), sources.file(path).bare):
                    raise self._refuse(reason)
            for struct in (s for s in sources.declarations(path).structs if s.name in self.names):
                text, node = struct.syntax.parsed.expansion.text, struct.syntax.node
                whole = text[node.start_byte : text.find(";", node.end_byte)]
                if _FIXED.search(whole) or re.search(r"#\s*pragma\s+pack", sources.file(path).bare):
                    raise self._refuse("it is packed or aligned")
                if any(item.declaration.first("bitfield_clause") for item in struct.fields.values()):
                    raise self._refuse("it has bit fields")

    def require_typed_uses(self, trace: Trace) -> None:
        """Only a launch, and `memset`, may see it as bytes."""
        arrays = [launch.array for launch in launches_in(trace) if launch.array]
        launched = {value for array in arrays for value in ancestors(array.args, lambda v: v.args[:1])}
        for value in trace.values:
            converts = value.op in (Op.CAST, Op.ASSIGN) and value.type.is_pointer and value not in launched
            if converts and self._is_meant(value.type) != self._is_meant(value.args[0].type):
                raise self._refuse("a pointer to it is converted")
            holder = value.syntax.parent if value.op is Op.CALL and value.syntax else None
            if holder and holder.kind == "structured_binding_declarator" and any(map(self.is_held, value.args)):
                raise self._refuse("it is taken apart by a structured binding")
        for call in trace.calls:
            callee = call.callee.origin
            is_declared = call.is_read or (callee.op is Op.FUNCTION and callee.data.functions)
            function = call.syntax.get("function")
            name = function.last_name.text if function else ""
            is_harmless = call.configuration or re.search("Launch|[mM]emset|Malloc|Free", name)
            if name and not is_declared and not is_harmless and any(map(self.is_held, call.arguments)):
                raise self._refuse(f"it is passed to {name}")

    def _is_meant(self, type_: Type) -> bool:
        while type_.is_pointer and type_.target:
            type_ = type_.target
        return type_.name in self.names

    def is_held(self, value: Value) -> bool:
        return self._is_meant(value.type)


def layout_at(sources: Sources, span: Span) -> Layout | None:
    """Of the struct with a field that is declared at `span`."""
    for struct in sources.declarations(span.path).structs:
        if (whole := struct.syntax.span) and whole.holds(span):
            for item in struct.fields.values():
                if (own := item.declaration.span) and own.holds(span):
                    return _layout(sources, struct, item)
    return None


def _layout(sources: Sources, struct: Struct, field: Declared) -> Layout:
    if not struct.name:
        raise NoFix(f"the field {field.name} would have to grow, and its struct has no name")
    home, names, paths = struct.syntax.file.path, [struct.name], dict[Path, None]()

    def seeing(word: str) -> list[Path]:
        return [path for path in sources.mentioning(word) if home in sources.closure(path)]

    for name in names:
        word = re.compile(rf"\b{name}\b")
        for path in seeing(name):
            paths[path] = None
            for other, items in sources.declarations(path).names.items():
                if other and other not in names and any(word.search(_held_by(item)) for item in items):
                    names.append(other)
    return Layout(struct, set(names), list(paths | dict.fromkeys(seeing(field.name))))


def _held_by(item: object) -> str:
    """The text that says what a struct or an alias is made of."""
    if isinstance(item, Struct):
        return " ".join(part.text for part in (*item.bases, *(own.declaration for own in item.fields.values())))
    return item.declaration.text if isinstance(item, Declared) and is_alias(item) else ""
