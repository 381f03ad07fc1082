"""Writing casts the way the file's author would."""

import ast
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from codemods.patches import Edit
from codemods.source import Source
from codemods.triton.casts import Cast, Planner, is_tensor
from codemods.triton.kernels import JitFunction
from codemods.triton.syntax import scope_statements
from codemods.triton.values import Op, Value, ancestors
from codemods.triton.widths import cast_target, is_declared, width_inputs

_INDEX = "INDEX"
"""The dtype that a gate chooses."""
_ATOMS = (ast.Name, ast.Call, ast.Subscript, ast.Attribute)
_OPENS = re.compile(r"(?<![\w\])])\(\s*$")
_LINE_END = re.compile(r"[ \t]*(?:#[^\r\n]*)?[\r\n]")
_CLOSES = re.compile(r"\s*\)")


def spell(planner: Planner, casts: Sequence[Cast], gated: Collection[Cast] = (), flag: str = "") -> list[Edit]:
    """The edits for `casts`. Those in `gated` only act when the constexpr `flag` is true."""
    edits: list[tuple[int, Edit]] = []
    indexed: dict[JitFunction, _Speller] = {}
    for cast in casts:
        source, values = cast.function.module.source, planner.values_at(cast)
        speller = _Speller(source, cast.function.language or "", cast.narrows, all(map(is_tensor, values)))
        if cast in gated and speller.is_inline(cast, values[0]) and _may_take_index(planner, cast):
            speller.dtype = _INDEX
            edits += speller.edits(cast, values[0], "")
            indexed[cast.function] = speller
        elif cast in gated:
            edits += speller.edits(_with_earlier(cast, gated), values[0], flag)
        else:
            edits += speller.edits(cast, values[0], "")
    edits += [(-(2**64), speller.declaration(function, flag)) for function, speller in indexed.items()]
    edits += [(0, edit) for edit in _late_casts(planner, [cast for cast in casts if cast not in gated])]
    return _under_one_test([edit for _, edit in sorted(edits, key=lambda item: item[0])], flag)


def _with_earlier(cast: Cast, others: Collection[Cast]) -> Cast:
    """A rebinding moves up to share the `if` of another, unless its name is mentioned on the way."""
    if not cast.before or not isinstance(name := cast.sites[0], ast.Name):
        return cast
    mentions = (own.lineno for own in cast.function.mentions[name.id] if own.lineno < cast.before.lineno)
    last = max(mentions, default=0)
    places = (own.before for own in others if own.function is cast.function and own.before)
    return replace(cast, before=min((own for own in places if own.lineno > last), key=lambda own: own.lineno))


def _may_take_index(planner: Planner, cast: Cast) -> bool:
    """A cast to the narrow `INDEX` must not cut down a load, or what its author made wide.

    An argument from 2^31 on is cut down, but only as a factor of a product that the gate has found to fit.
    """

    def is_narrow(source: Value) -> bool:
        if source.op is Op.CAST:
            return cast_target(source) == {"int32"}
        if source.op is Op.PARAM:
            return source not in planner.already_wide and "64" not in cast.function.annotation(source.data)
        return source.op in (Op.PID, Op.PROGRAMS, Op.ARANGE, Op.CONST)

    values = planner.values_at(cast)
    sources = [value for value in ancestors(values, width_inputs) if not width_inputs(value)]
    is_factor = all(user.op is Op.MUL for value in values for user in planner.users[value])
    has_argument = any(source.op is Op.PARAM and not source.constexpr for source in sources)
    is_free = not re.search(rf"\b{_INDEX}\b", cast.function.module.source.segment(cast.function.node))
    has_line = not cast.function.module.source.prefix(_first_statement(cast.function)).strip()
    return is_free and has_line and all(map(is_narrow, sources)) and (is_factor or not has_argument)


def _under_one_test(edits: list[Edit], flag: str) -> list[Edit]:
    """Rebindings that go on consecutive lines share their `if`."""
    opened, merged = set[tuple[Path, int, str]](), []
    for edit in edits:
        test, _, rest = edit.text.partition("\n")
        key = (edit.path, edit.start, test)
        merged.append(replace(edit, text=rest) if key in opened else edit)
        opened |= {key} if flag and test.strip() == f"if {flag}:" else set()
    return merged


class _Speller:
    def __init__(self, source: Source, language: str, narrows: bool, tensor: bool) -> None:
        self.source, self.language, self.narrows = source, language, narrows
        self.dtype = f"{language}.int{32 if narrows else 64}"
        self.method = tensor and source.text.count(f"{language}.cast(") <= source.text.count(f".to({language}.")

    def around(self, text: str) -> str:
        return f"{text}.to({self.dtype})" if self.method else f"{self.language}.cast({text}, {self.dtype})"

    def is_inline(self, cast: Cast, value: Value) -> bool:
        """Whether no line of its own, and no cast that is there already, can hold it."""
        return not (isinstance(cast.sites[0], ast.arg) or cast.before or retyped(value) or self._assignment(cast))

    def declaration(self, function: JitFunction, flag: str) -> Edit:
        first, tl = _first_statement(function), self.language
        text = f"{_INDEX}: {tl}.constexpr = {tl}.int64 if {flag} else {tl}.int32"
        start, newline = self.source.line_start(self._with_comments(first)), self.source.newline(first.lineno)
        return Edit(self.source.path, start, start, self.source.prefix(first) + text + newline)

    def edits(self, cast: Cast, value: Value, flag: str) -> list[tuple[int, Edit]]:
        """Each edit with a rank that orders those at one offset: outer casts open first and close last."""
        site = cast.sites[0]
        if isinstance(site, ast.arg):
            return [(-(2**62), self._line(_first_statement(cast.function), site.arg, flag))]
        if cast.before:
            return [(-(2**62), self._line(cast.before, self.source.segment(site), flag))]
        if not self.narrows and (dtype := retyped(value)):
            chosen = f"{self.dtype} if {flag} else {self.source.segment(dtype)}" if flag else self.dtype
            return [(0, Edit(self.source.path, *self.source.span(dtype), chosen))]
        if flag and (assignment := self._assignment(cast)):
            return [(-(2**63), self._line_after(*assignment, flag))]
        start, end = self.source.span(site)
        opens, closes = (
            _OPENS.search(self.source.text, max(start - 200, 0), start),
            _CLOSES.match(self.source.text, end),
        )
        if not self.method and opens and closes and not flag:
            before, after, start, end = f"{self.language}.cast", f", {self.dtype}", opens.start(), closes.start()
        elif not self.method:
            before, after = f"{self.language}.cast(", f", {self.dtype})"
        elif isinstance(site, _ATOMS):
            before, after = "", f".to({self.dtype})"
        elif opens and closes:
            before, after, start, end = "", f".to({self.dtype})", opens.start(), closes.end()
        else:
            before, after = "(", f").to({self.dtype})"
        if flag:
            before, after = f"({before}", f"{after} if {flag} else {self.source.text[start:end]})"
        length, path = end - start + self.narrows, self.source.path
        return [(-length, Edit(path, start, start, before))] * bool(before) + [(length, Edit(path, end, end, after))]

    def _assignment(self, cast: Cast) -> tuple[ast.stmt, str] | None:
        """The statement `name = <the site>`, if it has its lines to itself."""
        for statement in scope_statements(cast.function.node):
            match statement:
                case ast.Assign(targets=[ast.Name(id=name)], value=value) if value is cast.sites[0]:
                    alone = not self.source.prefix(statement).strip()
                    ends_line = _LINE_END.match(self.source.text, self.source.span(statement)[1])
                    return (statement, name) if alone and ends_line else None
        return None

    def _with_comments(self, statement: ast.stmt) -> int:
        """Its first line. A comment stays with the statement that it describes."""
        line = statement.lineno
        while self.source.lines[line - 2].lstrip().startswith("#"):
            line -= 1
        return line

    def _line(self, statement: ast.stmt, name: str, flag: str) -> Edit:
        return self._rebinding(self._with_comments(statement), statement, name, flag)

    def _line_after(self, statement: ast.stmt, name: str, flag: str) -> Edit:
        return self._rebinding((statement.end_lineno or 0) + 1, statement, name, flag)

    def _rebinding(self, line: int, like: ast.stmt, name: str, flag: str) -> Edit:
        indent, newline = self.source.prefix(like), self.source.newline(like.lineno)
        text, start = f"{indent}{name} = {self.around(name)}{newline}", self.source.line_start(line)
        level = "\t" if "\t" in indent else indent[:4]
        return Edit(self.source.path, start, start, f"{indent}if {flag}:{newline}{level}{text}" if flag else text)


def _first_statement(function: JitFunction) -> ast.stmt:
    return function.node.body[1 if ast.get_docstring(function.node) else 0]


def retyped(value: Value) -> ast.expr | None:
    """The `tl.int32` to replace, when the value to widen is itself a cast to 32 bits."""
    if value.op is Op.CAST and cast_target(value) <= {"int32", "uint32"}:
        dtype = value if is_declared(value) else value.args[1]
        if isinstance(dtype.syntax, ast.expr) and dtype.function is value.function:
            return dtype.syntax
    return None


def _late_casts(planner: Planner, casts: Sequence[Cast]) -> Iterator[Edit]:
    """Remove `.to(tl.int64)` from a product that now has a cast inside it, so that the cast just moves."""
    sites = {site for cast in casts if not cast.before and not cast.narrows for site in cast.sites}
    wide = planner.effect(casts).wide
    for node, values in planner.late_casts(wide).items():
        match node:
            case ast.Call(func=ast.Attribute(value=ast.BinOp() as product, attr="to")) if sites & set(
                ast.walk(product)
            ):
                assert values[0].function is not None
                source = values[0].function.module.source
                (start, end), (inner_start, inner_end) = source.span(node), source.span(product)
                whole_line = source.prefix(node).rstrip().endswith("=") and source.text[end : end + 1] in "\r\n"
                if whole_line and node.lineno == node.end_lineno:
                    yield from (Edit(source.path, start, inner_start, ""), Edit(source.path, inner_end, end, ""))
                else:
                    yield Edit(source.path, source.text.rindex(".", inner_end, source.span(node.func)[1]), end, "")
