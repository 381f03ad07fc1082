"""Parsing a file, and the way from a node of its tree back to the text that can be edited."""

import re
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from pathlib import Path

import tree_sitter
import tree_sitter_cuda

from codemods.cuda.files import Branch, File, Macro
from codemods.cuda.macros import Expansion, Span

Node = tree_sitter.Node
_NO_FIELDS: Mapping[str, "Syntax | None"] = {}
_PARENTHESES = r"\((?:[^()]|\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\))*\)"
_MACRO = r"_?[A-Z][A-Z0-9]*_[A-Z0-9_]+"
# What the grammar trips over, and no rule needs in the tree.
_NOISE = re.compile(
    # Where any of them can start. Testing that first halves the time.
    r"(?:\b(?=[_atA-Z0-9])|(?=[\[\\])|(?<=[.>:(]))(?:"
    rf"\b(?:__attribute__|__launch_bounds__|__align__|alignas|__cluster_dims__|__maxnreg__|__declspec|_Pragma)\s*{_PARENTHESES}"
    r"|\bPRI[duxi]\d+\b|\[\[[\w:]+[^\]]*\]\]"
    r"|\b__(?:global|device|host|forceinline|noinline|inline|grid_constant|constant|managed)__\b"
    r"|\btypename(?=\s+(?:::)?\w+\s*(?:::|<))"
    r"|(?<=[.>:])(?<![^-]>)(?<![^:]:)\s*template\b"
    r"|(?<=__builtin_bit_cast\()[^,]*,|\\\r?\n"
    # A macro from a header that is not there, in front of a statement or a declaration.
    rf"|\b(?:{_MACRO}\s+){{1,4}}(?=(?:for|while|void|static|inline|constexpr|auto|explicit|int|float|bool)\b)"
    r"|\b[A-Z]{2,}\s+(?=void\s+\w+\s*\()"
    r"|\b[A-Z0-9_]+_(?:DEVICE|INLINE|RESTRICT)(?=\s+[A-Za-z_]))"
)


_UNENDED = re.compile(rf"(CHECK\w*{_PARENTHESES})\s(?=\s*(?!else\b)[A-Za-z}}])")
_OF_TYPE = re.compile(r"decltype(\(\w+\))\{\}")
_BRACED_DEFAULT = re.compile(r"=\s*\{\}(?=\s*,)|=\s*\{[\w:\s]*\}(?=\s*\))")
_CONSTRUCTED = re.compile(rf"(dim3\s+(?:const\s+)?\w+\s*)({_PARENTHESES})(?=\s*[;,])")
# `(i < 0 || i >= n)` can parse as an assignment to the template `i<0 || i>`. A node's text is still the original's.
_AT_LEAST = re.compile(r"(?<!>)>=")


def _with_braces(match: re.Match[str]) -> str:
    """`dim3 grid(a, b * c)` would parse as a prototype."""
    is_prototype = re.search(
        r"[(,]\s*[\w:]+\s+[\w&*]+\s*[\w,)]", re.sub(r" \* |\(unsigned \w+\)|\(long \w+\)", "+", match[2])
    )
    return match[0] if is_prototype else f"{match[1]}{{{match[2][1:-1]}}}"


@cache
def _parser() -> tree_sitter.Parser:
    return tree_sitter.Parser(tree_sitter.Language(tree_sitter_cuda.language()))


class Parsed:
    def __init__(self, file: File, macros: Callable[[str, int], Macro | None]) -> None:
        self.file, self.expansion = file, Expansion(file, macros)
        self.text = _NOISE.sub(lambda match: " " * len(match[0]), self.expansion.text)
        plain = _CONSTRUCTED.sub(_with_braces, self.text.replace("unsigned(", "uint32_t("))
        plain = _OF_TYPE.sub(r"made_for\1  ", _UNENDED.sub(r"\1;", plain))
        plain = _BRACED_DEFAULT.sub(lambda match: "=0".ljust(len(match[0])), plain)
        self.root = Syntax(self, _parser().parse(_AT_LEAST.sub("<=", plain).encode()).root_node)


class Syntax:
    """A helper is read again at each call, and asking tree-sitter is slow, so a node keeps its answers."""

    __slots__ = ("_children", "_fields", "kind", "node", "parent", "parsed")

    def __init__(self, parsed: Parsed, node: Node, parent: "Syntax | None" = None) -> None:
        self.parsed, self.node, self.parent = parsed, node, parent
        self.kind: str = sys.intern(node.type)
        self._children: list[Syntax] | None = None
        self._fields = _NO_FIELDS

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Syntax) and self.node == other.node)

    def __hash__(self) -> int:
        return self.node.id

    @property
    def text(self) -> str:
        """With macros expanded."""
        return self.parsed.text[self.node.start_byte : self.node.end_byte]

    @property
    def compact(self) -> str:
        return "".join(self.text.split())

    @property
    def file(self) -> File:
        return self.parsed.file

    @property
    def span(self) -> Span | None:
        """For all of a macro's body, within its parentheses, that is the use of the macro."""
        expansion, holder = self.parsed.expansion, self.parent
        own = expansion.span(self.node.start_byte, self.node.end_byte)
        if holder and holder.kind == "parenthesized_expression" and expansion.is_expanded(holder.node.start_byte):
            outer = holder.span
            if outer and not (own and outer.holds(own)):
                return outer
        return own

    @property
    def site(self) -> int:
        return self.parsed.expansion.site(self.node.start_byte)

    @property
    def place(self) -> tuple[Path, int, int]:
        """Where a finding on it is reported."""
        return self.file.place(self.site)

    @property
    def lines(self) -> list[tuple[Path, int]]:
        """Those that spell it, if it is spelled in its own file."""
        span, file = self.span, self.file
        own = range(file.line(span.start), file.line(span.end) + 1) if span and span.path == file.path else ()
        return [(file.path, line) for line in own]

    @property
    def is_from_macro(self) -> bool:
        return self.parsed.expansion.is_from_macro(self.node.start_byte)

    @property
    def branches(self) -> tuple[Branch, ...]:
        return self.file.branches_at(self.site)

    @property
    def children(self) -> list["Syntax"]:
        if self._children is None:
            self._children = [Syntax(self.parsed, child, self) for child in self.node.named_children]
        return self._children

    @property
    def tokens(self) -> list["Syntax"]:
        """Its children, with the punctuation."""
        return [Syntax(self.parsed, child, self) for child in self.node.children]

    def get(self, field: str) -> "Syntax | None":
        if field not in self._fields:
            child = self.node.child_by_field_name(field)
            self._fields = {**self._fields, field: child and Syntax(self.parsed, child, self)}
        return self._fields[field]

    def __getitem__(self, field: str) -> "Syntax":
        child = self.get(field)
        if child is None:
            raise Unreadable(self)
        return child

    def each(self, field: str) -> list["Syntax"]:
        return [Syntax(self.parsed, child, self) for child in self.node.children_by_field_name(field)]

    def first(self, *kinds: str) -> "Syntax | None":
        return next((child for child in self.children if child.kind in kinds), None)

    def ancestors(self) -> Iterator["Syntax"]:
        current = self.parent
        while current:
            yield current
            current = current.parent

    def walk(self) -> Iterator["Syntax"]:
        pending = [self]
        while pending:
            yield (current := pending.pop())
            pending += reversed(current.children)

    @property
    def repeated(self) -> list["Syntax"]:
        """For a name that stands for a dispatch macro's block: the block's statements, or its one expression."""
        block = self.parsed.expansion.blocks.get(self.text)
        if block is None:
            return []
        holder = self.parsed.root
        while True:
            inside = [c for c in holder.children if c.node.start_byte < block.stop and block.start < c.node.end_byte]
            if len(inside) != 1 or block.start <= inside[0].node.start_byte:
                return inside
            holder = inside[0]

    def holds(self, other: "Syntax") -> bool:
        inside = self.node.start_byte <= other.node.start_byte and other.node.end_byte <= self.node.end_byte
        return inside and self.parsed is other.parsed

    @property
    def error(self) -> "Syntax | None":
        """The first place inside that does not parse."""
        if not self.node.has_error:
            return None
        current = self
        while not current.node.is_error and (child := next((c for c in current.tokens if c.node.has_error), None)):
            current = child
        return current

    @property
    def last_name(self) -> "Syntax":
        """The `f` of `a::b<T>::f<2>` or `x.f`."""
        current = self
        while current.node.child_count and (
            inner := current.get("name") or current.get("field") or current.first("template_method")
        ):
            current = inner
        return current

    @property
    def template_arguments(self) -> "Syntax | None":
        owner = self.last_name.parent
        return owner.get("arguments") if owner and owner.kind.startswith("template_") and self.holds(owner) else None


class Unreadable(Exception):
    def __init__(self, syntax: Syntax, reason: str = "it does not parse") -> None:
        super().__init__(reason)
        self.syntax = syntax
