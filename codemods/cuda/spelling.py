"""Edits at pieces of syntax, written as the file's author would write them."""

import re
from collections.abc import Iterable
from functools import lru_cache

from codemods.cuda.files import LITERAL, File
from codemods.cuda.macros import Span
from codemods.cuda.sources import Sources
from codemods.cuda.syntax import Syntax
from codemods.patches import Edit, NoFix

_TIGHT = {"identifier", "qualified_identifier", "number_literal"} | {
    f"{kind}_expression" for kind in ("field", "subscript", "call", "parenthesized")
}


def span_of(syntax: Syntax | None) -> Span:
    span = syntax.span if syntax else None
    if span is None:
        raise NoFix("a macro puts together the text that would have to change")
    return span


def text_of(sources: Sources, syntax: Syntax | None) -> str:
    """As it is spelled, on one line and without comments."""
    span = span_of(syntax)
    file = sources.file(span.path)
    pairs = zip(file.bare[span.start : span.end], file.source.text[span.start : span.end], strict=True)
    text = "".join(plain if plain == " " else real for plain, real in pairs)
    return re.sub(rf"{LITERAL}|(?P<gap>[\s\\]+)", lambda match: " " if match["gap"] else match[0], text).strip()


def operand(sources: Sources, syntax: Syntax | None) -> str:
    text = text_of(sources, syntax)
    return text if is_tight(syntax) else f"({text})"


def is_tight(syntax: Syntax | None) -> bool:
    """Whether it binds more tightly than a cast."""
    return syntax is not None and syntax.kind in _TIGHT


def is_pure(syntax: Syntax | None) -> bool:
    """Whether it may be evaluated twice."""
    for part in syntax.walk() if syntax else ():
        if part.kind in ("assignment_expression", "update_expression", "lambda_expression"):
            return False
        name = part["function"].last_name.text if part.kind == "call_expression" else "size"
        if not re.search(r"(?i)size|stride|numel|cast$|^min$|^max$|div|int\d*(?:_t)?$|^unsigned$|^dim3?$", name):
            return False
    return syntax is not None


def replacing(span: Span, text: str) -> Edit:
    return Edit(span.path, span.start, span.end, text)


def before(span: Span, text: str) -> Edit:
    return Edit(span.path, span.start, span.start, text)


def after(span: Span, text: str) -> Edit:
    return Edit(span.path, span.end, span.end, text)


def cast(sources: Sources, span: Span, tight: bool, type_name: str) -> list[Edit]:
    code = sources.file(span.path).bare
    if not tight and re.search(r"[-+*/=(]\s*\($", code[max(span.start - 40, 0) : span.start]) and code[span.end] == ")":
        span, tight = Span(span.path, span.start - 1, span.end + 1), True
    if _prefers_static_cast(code):
        if (
            tight
            and code[span.start] == "("
            and code[span.end - 1] == ")"
            and code.count("(", span.start, span.end) == 1
        ):
            return [before(span, f"static_cast<{type_name}>")]
        return [before(span, f"static_cast<{type_name}>("), after(span, ")")]
    return [before(span, f"({type_name})")] if tight else [before(span, f"({type_name})("), after(span, ")")]


@lru_cache(maxsize=64)
def _prefers_static_cast(code: str) -> bool:
    return code.count("static_cast<") > len(re.findall(r"\((?:const )?(?:float|int|u?int\d+_t|size_t)\) ?[\w(]", code))


@lru_cache(maxsize=1024)
def _has(code: str, pattern: str) -> bool:
    return re.search(pattern, code) is not None


def uses(sources: Sources, file: File, pattern: str) -> bool:
    """Whether a file or one of its headers has this."""
    return any(_has(sources.file(path).bare, pattern) for path in sources.closure(file.path))


def wide_name(sources: Sources, file: File, signed: bool) -> str:
    if uses(sources, file, r"stdint|\bu?int\d+_t\b|<torch/|<ATen/"):
        return "int64_t" if signed else "uint64_t"
    return "long long" if signed else "size_t"


def indent_unit(sources: Sources, body: Syntax) -> str:
    span = span_of(body)
    file = sources.file(span.path)
    outer = file.indentation(span.end - 1)
    inner = (child.span for child in body.children if child.span and span.holds(child.span))
    return next(filter(None, (file.indentation(own.start).removeprefix(outer) for own in inner)), "    ")


def append_to(sources: Sources, listing: Syntax, items: Iterable[str]) -> Edit:
    """More parameters, arguments or elements, on a line of their own if the list already spans several."""
    whole, text = span_of(listing), ", ".join(items)
    file = sources.file(whole.path)
    if not listing.children or listing.children[0].compact == "void":
        return Edit(whole.path, whole.start + 1, whole.end - 1, text)
    end = len(file.bare[: whole.end - 1].rstrip(" \t\r\n\\").rstrip(","))
    if any(whole.start <= branch.start < whole.end for branch in file.branches):
        raise NoFix("an #if stands inside a list that would have to grow")
    line_end = (file.source.text + "\n").index("\n", end)
    one_line = file.line(whole.start) == file.line(end)
    # A comment at the end of the list stays with the last item.
    end = len(file.source.text[: whole.end - 1].rstrip()) if file.bare[end : whole.end - 1].strip(" ") == "" else end
    if line_end - file.line_start(end) + len(text) + 2 <= file.width or whole.end - 1 > line_end:
        return Edit(whole.path, end, end, f", {text}")
    aligned = " " * (whole.start + 1 - file.line_start(end))
    indent = (
        file.indentation(end) if not one_line else aligned if len(aligned) < 50 else file.indentation(end) + " " * 8
    )
    return Edit(whole.path, end, end, f",{file.newline(end)}{indent}{text}")


def add_statements(sources: Sources, statement: Syntax, first: list[str], last: list[str]) -> list[Edit]:
    """Statements before and after one, with braces around all if it stands alone under an `if` or a loop."""
    span, parent = span_of(statement), statement.parent
    file = sources.file(span.path)
    if parent is None or parent.kind not in ("compound_statement", "case_statement"):
        start = len(file.source.text[: span.start].rstrip())
        if statement.is_from_macro or file.bare[start - 1] not in ")eo":
            return [before(span, " ".join(["{", *first, ""])), after(span, " ".join(["", *last, "}"]))]
        outer = file.newline(span.start) + file.indentation(start - 1)
        body = [holder for holder in statement.ancestors() if holder.kind == "compound_statement"][-1]
        inner = outer + indent_unit(sources, body)
        opening = Edit(span.path, start, span.start, " {" + "".join(inner + line for line in (*first, "")))
        return [opening, after(span, "".join(inner + line for line in last) + outer + "}")]
    alone = not file.bare[file.line_start(span.start) : span.start].strip()
    gap = file.newline(span.start) + file.indentation(span.start) if alone else " "
    edits = [before(span, "".join(line + gap for line in first))] if first else []
    rest = re.compile(r"[ \t]*(?=\r?\n)").match(file.bare, span.end)
    end = len(file.source.text[: rest.end()].rstrip()) if rest and alone else span.end
    return edits + ([Edit(span.path, end, end, "".join(gap + line for line in last))] if last else [])


def unused_name(wanted: str, *texts: str) -> str:
    taken = {word for text in texts for word in re.findall(r"\w+", text)}
    return next(name for name in (wanted + "_" * count for count in range(len(taken) + 1)) if name not in taken)
