"""Adding last parameters to a function, or last arguments to a call, laid out like the others."""

import ast
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeVar

from codemods.patches import Edit
from codemods.source import Source
from codemods.triton.kernels import JitFunction

if TYPE_CHECKING:
    import libcst

Item = TypeVar("Item", "libcst.Arg", "libcst.Param")


def add_parameters(function: JitFunction, defaults: Mapping[str, str], annotation: str | None = None) -> Edit:
    import libcst as cst  # It takes longer to import than most files take to check.

    source = function.module.source
    start, end = source.span(function.node)[0], source.span(function.node.body[0])[0]
    opening = source.text.index("(", start)
    # Only the header is parsed. That of a nested function goes under an `if`, so that it keeps its indentation.
    indent, newline = source.prefix(function.node), source.newline(function.node.lineno)
    module = cst.parse_module(f"if 1:{newline}" * bool(indent) + indent + source.text[start:end] + "pass")
    node = cst.ensure_type(module.body[0], cst.If).body.body[0] if indent else module.body[0]
    assert isinstance(node, cst.FunctionDef)
    group = "kwonly_params" if node.params.kwonly_params else "params"
    items, typed = getattr(node.params, group), cst.Annotation(cst.parse_expression(annotation)) if annotation else None
    for name, default in defaults.items():
        added = cst.Param(
            cst.Name(name), typed, cst.MaybeSentinel.DEFAULT if typed else _tight(), cst.parse_expression(default)
        )
        items = _appended(items, added, "whitespace_after_param", node.whitespace_before_params)
    changed = module.deep_replace(node.params, node.params.with_changes(**{group: items}))
    assert isinstance(changed, cst.Module)
    old, new = (code[code.index("(") :] for code in (module.code, changed.code))
    return _edit(source, opening, old, new)


def leave_unspecialized(function: JitFunction, names: Iterable[str]) -> list[Edit]:
    """An author who spares a kernel from being compiled for each length wants that for a new count too."""
    source = function.module.source
    keywords = (keyword for call in function.wrappers if isinstance(call, ast.Call) for keyword in call.keywords)
    for keyword in keywords:
        match keyword:
            case ast.keyword(arg="do_not_specialize", value=ast.List(elts=[*_, last]) | ast.Tuple(elts=[*_, last])):
                quote, end = "'" if source.segment(last).startswith("'") else '"', source.span(last)[1]
                return [Edit(source.path, end, end, "".join(f", {quote}{name}{quote}" for name in names))]
    return []


def add_arguments(source: Source, node: ast.Call, keywords: Mapping[str, str]) -> Edit:
    import libcst as cst

    text = source.segment(node)
    module = cst.Module([], default_newline=source.newline(node.lineno))
    call = cst.ensure_type(cst.parse_expression(f"({text})", module.config_for_parsing), cst.Call)
    items, style = call.args, next((arg.equal for arg in call.args if arg.keyword), _tight())
    for name, value in keywords.items():
        added = cst.Arg(cst.parse_expression(value), cst.Name(name), style)
        items = _appended(items, added, "whitespace_after_arg", call.whitespace_before_args)
    return _edit(source, source.span(node)[0], text, module.code_for_node(call.with_changes(args=items))[1:-1])


def _tight() -> "libcst.AssignEqual":
    import libcst as cst

    return cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))


def _appended(
    items: Sequence[Item], added: Item, trailing: str, opening: "libcst.BaseParenthesizableWhitespace"
) -> list[Item]:
    """Where the list runs over several lines, the new item gets its own, and a comment stays with its item."""
    import libcst as cst

    if not items:
        return [added]
    *earlier, last = items
    gaps = [opening, *(cst.ensure_type(item.comma, cst.Comma).whitespace_after for item in earlier)]
    breaks = [gap for gap in gaps if isinstance(gap, cst.ParenthesizedWhitespace)]
    tail = getattr(last, trailing)
    if isinstance(last.comma, cst.Comma) and isinstance(last.comma.whitespace_after, cst.ParenthesizedWhitespace):
        tail = last.comma.whitespace_after
    between: cst.BaseParenthesizableWhitespace = cst.SimpleWhitespace(" ")
    if breaks:
        kept = tail if isinstance(tail, cst.ParenthesizedWhitespace) else cst.ParenthesizedWhitespace()
        between = breaks[-1].with_changes(first_line=kept.first_line, empty_lines=kept.empty_lines)
        if kept is tail:
            tail = tail.with_changes(first_line=cst.TrailingWhitespace(newline=tail.first_line.newline), empty_lines=())
    comma = cst.Comma() if isinstance(last.comma, cst.Comma) else cst.MaybeSentinel.DEFAULT
    closed = last.with_changes(comma=cst.Comma(whitespace_after=between), **{trailing: cst.SimpleWhitespace("")})
    return [*earlier, closed, added.with_changes(comma=comma, **{trailing: tail})]


def _edit(source: Source, start: int, old: str, new: str) -> Edit:
    """Only the part that differs, so that it cannot overlap an edit in the body."""
    head = _shared(old, new)
    tail = _shared(old[head:][::-1], new[head:][::-1])
    return Edit(source.path, start + head, start + len(old) - tail, new[head : len(new) - tail])


def _shared(a: str, b: str) -> int:
    return next((i for i, pair in enumerate(zip(a, b, strict=False)) if pair[0] != pair[1]), min(len(a), len(b)))
