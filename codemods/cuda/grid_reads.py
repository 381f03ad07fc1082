"""Making each read of `blockIdx` and `gridDim` follow the loop, in helpers too."""

import re
from collections.abc import Mapping

from codemods.cuda import spelling
from codemods.cuda.analysis import Analysis, Kernel
from codemods.cuda.declarations import Function
from codemods.cuda.grid_calls import PLAIN_READ, any_read, require_no_hidden_reads
from codemods.cuda.macros import Span
from codemods.cuda.references import namesakes
from codemods.cuda.spelling import span_of
from codemods.cuda.values import Op, Trace
from codemods.patches import Edit, NoFix

Builtin = tuple[str, int]
_WHOLE = re.compile(r"\b(?:blockIdx|gridDim)\b(?!\s*\.\s*[xyz]\b)")


def redirect(analysis: Analysis, kernel: Kernel, names: Mapping[Builtin, str]) -> list[Edit]:
    """A helper gains parameters that default to what it read before, so its other callers stay as they are."""
    trace = kernel.views[0].trace
    require_no_hidden_reads(analysis, kernel, _loops_x(names))
    _require_no_implicit_reads(analysis, trace, any_read(_loops_x(names)))
    reads = {function: _reads(analysis, trace, function, names) for function in trace.functions}
    needs = {function: set(found.values()) for function, found in reads.items()}
    calls = [call for call in trace.calls if call.followed]
    for _ in trace.functions:
        for call in calls:
            wanted = set[Builtin]().union(*(needs.get(callee, ()) for callee in call.followed))
            for function in (call.caller, *call.followed):
                needs[function] = needs.get(function, set()) | wanted
    edits = [spelling.replacing(span, names[read]) for found in reads.values() for span, read in found.items()]
    for helper, wanted in needs.items():
        if wanted and helper is not trace.function:
            overloads = namesakes(analysis, helper)
            if helper.is_variadic or helper.name in (helper.owner, "") or not helper.name.isidentifier():
                raise NoFix(f"{helper.name} reads the grid, and cannot take another parameter")
            if any(not other.body or (other.template and not other.template_parameters) for other in overloads):
                raise NoFix(f"{helper.name} reads the grid, and has other declarations")
            added = (f"const unsigned {names[read]} = {read[0]}.{'xyz'[read[1]]}" for read in sorted(wanted))
            edits.append(spelling.append_to(analysis.sources, helper.parameter_list, added))
    for call in (call for call in calls if needs[call.followed[0]]):
        if any(len(call.arguments) != len(callee.parameters) for callee in call.followed):
            raise NoFix(f"{call.followed[0].name} reads the grid, and is called with default arguments")
        passed = (names[read] for read in sorted(needs[call.followed[0]]))
        edits.append(spelling.append_to(analysis.sources, call.syntax["arguments"], passed))
    return list(dict.fromkeys(edits))


def _loops_x(names: Mapping[Builtin, str]) -> bool:
    return ("blockIdx", 0) in names


def _reads(analysis: Analysis, trace: Trace, function: Function, names: Mapping[Builtin, str]) -> dict[Span, Builtin]:
    assert function.body is not None
    found: dict[Span, Builtin] = {}
    loops_x = _loops_x(names)
    looped = any_read(loops_x)
    if not looped.search(function.syntax.text) and not any(b.hidden for b in function.syntax.file.branches):
        return found
    if read := _WHOLE.search(function.syntax.text):
        raise NoFix(f"{function.name} uses {read[0]} as a whole")
    whole = span_of(function.body)
    # By text, so that no branch of an `#if` and no lambda is missed.
    for match in PLAIN_READ.finditer(analysis.sources.file(whole.path).bare, whole.start, whole.end):
        name = match[1] or match[3][0].lower() + match[3][1:]
        found[Span(whole.path, *match.span())] = (name, "xyz".index(match[2] or match[4]))
    spelled = (part for part in function.syntax.walk() if part.kind in ("field_expression", "identifier"))
    plain = (part for part in spelled if PLAIN_READ.fullmatch(part.text) and looped.search(part.text))
    if not all(whole.holds(span_of(part)) for part in plain):
        raise NoFix(f"{function.name} reads the grid in a macro, a default argument or an initialiser")
    for value in trace.values:
        if (
            value.op is Op.BUILTIN
            and value.data[0] in ("blockIdx", "gridDim")
            and (value.data[1] or loops_x)
            and value.syntax
            and function.syntax.holds(value.syntax)
        ):
            span = span_of(value.syntax)
            if not whole.holds(span):
                raise NoFix(f"{function.name} reads the grid in a macro, a default argument or an initialiser")
            found[span] = value.data
    seen = sum("group_index" in analysis.sources.file(span.path).bare[span.start : span.end] for span in found)
    of_x = 0 if loops_x else len(re.findall(r"group_index\s*\(\s*\)\s*\.\s*x", function.body.text))
    if seen < len(re.findall(r"group_index\s*\(\s*\)", function.body.text)) - of_x:
        raise NoFix(f"{function.name} uses group_index in a way that is not followed")
    return {span: read for span, read in found.items() if read in names}


def _require_no_implicit_reads(analysis: Analysis, trace: Trace, read: re.Pattern[str]) -> None:
    sources, home = analysis.sources, trace.function.syntax.file.path
    used = {word for function in trace.functions for word in re.findall(r"\w+", function.syntax.text)}
    for file in (sources.declarations(path) for path in sources.closure(home) if read.search(sources.file(path).bare)):
        unread = [f for f in file.functions if f.body and f.on_device and not f.is_kernel and f not in trace.functions]
        for other in (function for function in unread if read.search(function.syntax.text)):
            # Operators and constructors are called with no sign of it in the text.
            if (other.owner or other.name) in used or not (other.owner or other.name.isidentifier()):
                raise NoFix(f"it may reach {other.name}, which reads the grid, through a call that is not read")
        for struct in (struct for struct in file.structs if struct.name in used):
            if any(read.search(member.declaration.text) for member in struct.fields.values()):
                raise NoFix(f"{struct.name} reads the grid in an initialiser")
