"""The types that a gated loop widens, as template parameters that keep the original's where it makes one trip."""

from collections.abc import Iterator, Mapping, Sequence

from codemods.cuda import spelling
from codemods.cuda.analysis import Analysis, Kernel
from codemods.cuda.macros import Span
from codemods.cuda.spelling import span_of
from codemods.cuda.values import Op, Value, Variable
from codemods.cuda.widening import Plan
from codemods.patches import Edit

_NARROW = {
    **dict.fromkeys(("unsigned", "unsigned int", "uint32_t"), "unsigned"),
    **dict.fromkeys(("int", "int32_t"), "int"),
}


def type_names(texts: Sequence[str]) -> dict[str, str]:
    """The template parameter that stands for each narrow type."""
    return {"unsigned": spelling.unused_name("block_t", *texts), "int": spelling.unused_name("index_t", *texts)}


def chosen_edits(
    analysis: Analysis, group: Sequence[Kernel], plan: Plan, names: Mapping[str, str] | None
) -> list[Edit]:
    """With `names`, each kernel's first template parameter is the loop's flag.

    All of the plan is chosen or none, since a `min` or a reference may need two of its types to agree.
    """
    if names is None:
        return plan.edits(analysis)
    narrow = {kernel: _narrow_types(analysis, kernel, plan, names) for kernel in group}
    chosen = {span: names[type_] for types in narrow.values() for span, type_ in types.items()}
    is_signed = all(plan.retyped.values()) and all(signed for signed, _ in plan.casts.values())
    if not is_signed or chosen.keys() != set(plan.spans):
        return plan.edits(analysis)
    edits = plan.edits(analysis, chosen.get)
    for kernel, types in narrow.items():
        declared = {parameter.name for parameter in kernel.function.template_parameters}
        if added := {type_: name for type_, name in names.items() if type_ in types.values() and name not in declared}:
            edits += dict.fromkeys(_after_the_flag(analysis, kernel, added))
    return edits


def _narrow_types(analysis: Analysis, kernel: Kernel, plan: Plan, names: Mapping[str, str]) -> dict[Span, str]:
    """Of the plan's places in the kernel whose type is the same in every instantiation."""
    known = _NARROW | {name: type_ for type_, name in names.items()}
    spelled = {span: analysis.sources.file(span.path).bare[span.start : span.end] for span in plan.retyped}
    for value in kernel.views[0].trace.values:
        if value.syntax and (span := value.syntax.span) in plan.casts and (type_ := _spelled_type(value)):
            spelled[span] = type_
    whole = span_of(kernel.function.syntax)
    return {span: known[text] for span, text in spelled.items() if text in known and whole.holds(span)}


def _spelled_type(value: Value) -> str | None:
    if value.op is Op.BUILTIN:
        return "unsigned"
    if value.op is Op.NUMBER and value.syntax and value.syntax.text.isdigit() and value.type.is_narrow:
        return "int"
    item = value.data.declared if value.op is Op.READ and isinstance(value.data, Variable) else None
    type_ = item.declaration.get("type") if item and value.type.is_narrow else None
    return type_.text if type_ else None


def _after_the_flag(analysis: Analysis, kernel: Kernel, added: dict[str, str]) -> Iterator[Edit]:
    function = kernel.function
    assert function.template is not None
    flag = function.template["parameters"].children[0]
    yield spelling.after(span_of(flag), "".join(f", typename {name}" for name in added.values()))
    wide = spelling.wide_name(analysis.sources, function.syntax.file, True)
    for launch in analysis.launches_of(function):
        given = launch.named.syntax and launch.named.syntax.template_arguments
        assert given is not None
        flag = given.children[0]
        yield spelling.after(span_of(flag), "".join(f", {wide if flag.text == 'true' else own}" for own in added))
