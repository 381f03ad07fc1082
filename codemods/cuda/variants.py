"""Giving a kernel a template parameter, and choosing its argument at each launch."""

from collections.abc import Mapping, Sequence

from codemods.cuda import spelling
from codemods.cuda.analysis import Analysis
from codemods.cuda.declarations import Function
from codemods.cuda.launches import Launch
from codemods.cuda.macros import Span
from codemods.cuda.references import namesakes, require_known_launches
from codemods.cuda.spelling import span_of
from codemods.patches import Edit, NoFix, apply_edits

_SHORT_CONDITION = 80


def with_variants(
    analysis: Analysis,
    kernel: Function,
    parameter: str,
    arguments: tuple[str, str],
    conditions: Mapping[Launch, str],
    edits: Sequence[Edit],
) -> list[Edit]:
    """`edits`, and a first template parameter that takes the first of `arguments` where a condition holds."""
    sources = analysis.sources
    launches = require_known_launches(analysis, kernel)
    mentions = sum(len(sources.file(path).mentions(kernel.name)) for path in sources.reach(kernel))
    if len(namesakes(analysis, kernel)) > 1 or any(
        p.kind == "linkage_specification" for p in kernel.syntax.ancestors()
    ):
        raise NoFix("it has other declarations, or C linkage")
    chosen: dict[Span, tuple[Launch, str]] = {}
    for launch in launches:
        statement = launch.call.syntax.parent
        direct = launch.kernel is launch.named and launch.call.configuration and launch in conditions
        if not direct or statement is None or statement.kind != "expression_statement":
            raise NoFix("a launch is not a statement of its own")
        if chosen.setdefault(span_of(statement), (launch, conditions[launch]))[1] != conditions[launch]:
            raise NoFix("one launch in a macro would need several conditions")
    if mentions != len(chosen) + 1:
        raise NoFix("it is named outside its launches")
    result = [*edits, _declare(analysis, kernel, parameter)]
    for span, (launch, condition) in chosen.items():
        inside = [edit for edit in result if edit.path == span.path and span.start < edit.end and edit.start < span.end]
        result = [edit for edit in result if edit not in inside]
        result.append(_choose(analysis, span, launch, condition, arguments, inside))
    return result


def _declare(analysis: Analysis, kernel: Function, parameter: str) -> Edit:
    if kernel.template:
        listing = span_of(kernel.template["parameters"])
        return Edit(listing.path, listing.start + 1, listing.start + 1, f"{parameter}, ")
    name = span_of(kernel.declared.identifier)
    file = analysis.sources.file(name.path)
    start = max(file.code.rfind(mark, 0, name.start) for mark in ";{}") + 1
    start = name.start - len(file.code[start : name.start].lstrip())
    if any(start <= branch.start < name.start for branch in file.branches):
        raise NoFix("an #if stands inside its declaration")
    return Edit(name.path, start, start, f"template <{parameter}>{file.newline(start)}{file.indentation(start)}")


def _choose(
    analysis: Analysis, span: Span, launch: Launch, condition: str, arguments: tuple[str, str], inside: list[Edit]
) -> Edit:
    file, named, statement = analysis.sources.file(span.path), launch.named.syntax, launch.call.syntax.parent
    assert named is not None and statement is not None and launch.call.caller.body is not None
    given = named.template_arguments
    where = span_of(given) if given else span_of(named)
    if not span.holds(where):
        raise NoFix("a macro supplies the kernel's name")
    unit, line = spelling.indent_unit(analysis.sources, launch.call.caller.body), file.newline(span.start)
    line += file.indentation(span.start)

    def arm(argument: str) -> str:
        offset = where.start + 1 if given else where.end
        text = f"{argument}{', ' * bool(given.children)}" if given else f"<{argument}>"
        own = [*inside, Edit(span.path, offset, offset, text)]
        moved = [Edit(e.path, e.start - span.start, e.end - span.start, e.text) for e in own]
        return unit + apply_edits(file.source.text[span.start : span.end], moved).replace("\n", "\n" + unit)

    if len(condition) > _SHORT_CONDITION and "INT_MAX" in condition:
        # The name also tells a later check that this arm is meant to be narrow.
        name = spelling.unused_name("fits_int32", launch.call.caller.syntax.text)
        condition = f"const bool {name} = " + condition.replace(" INT_MAX && ", f" INT_MAX &&{line}{unit * 2}")
    text = line.join([f"if ({condition}) {{", arm(arguments[0]), "} else {", arm(arguments[1]), "}"])
    alone = statement.parent is None or statement.parent.kind not in ("compound_statement", "case_statement")
    return spelling.replacing(span, f"{{ {text} }}" if alone else text)
