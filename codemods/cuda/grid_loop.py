"""Wrapping a kernel's body in a loop over the blocks that its capped grid lacks."""

import re
from collections.abc import Mapping, Sequence

from codemods.cuda import spelling
from codemods.cuda.dependence import diverging_axes, varies_with_block
from codemods.cuda.grid_reads import Builtin
from codemods.cuda.sources import Sources
from codemods.cuda.spelling import span_of
from codemods.cuda.values import Effect, Event, Op, Trace, Variable
from codemods.patches import Edit, NoFix

_HARMLESS = (Effect.LOAD, Effect.RETURN, Effect.BREAK, Effect.FENCE)
_INDENTED = re.compile(r"(?<=\n)(?<!\\\n)(?<!\\\r\n)(?=[ \t]*[^\s#])")


def loop_edits(
    sources: Sources, trace: Trace, axes: Sequence[int], names: Mapping[Builtin, str], flag: str | None
) -> list[Edit]:
    """With a `flag`, a template parameter, each loop makes exactly one trip where it is false, and compiles away."""
    body = trace.function.body
    assert body is not None
    span, unit = span_of(body), spelling.indent_unit(sources, body)
    file = sources.file(span.path)
    unread = (file.bare[b.start : b.end] for b in file.branches if b.hidden and span.start < b.start < span.end)
    if body.is_from_macro or any(re.search(r"\breturn\b|__syncthreads", text) for text in unread):
        raise NoFix("part of its body is in a macro, or in an #if branch that is not read")
    returns = [event for event in trace.events if event.effect is Effect.RETURN and not event.calls]
    ending = [event for event in returns if not _can_stay(trace, event, axes)]
    shares = any("__shared__" in function.syntax.text for function in trace.functions)
    for event in ending:
        _require_matched(trace, event, shares)
    # From an inner loop, `continue` would go on with that loop.
    label = spelling.unused_name("next_block", trace.function.syntax.text) if any(e.loops for e in ending) else None
    edits = [edit for event in ending for edit in _ended(event, f"goto {label};" if event.loops else "continue;")]

    base, newline = file.indentation(span.end - 1), file.newline(span.end - 1)
    copied = [parameter.name for parameter in changed_parameters(trace)]
    saved = {name: spelling.unused_name(f"{name}_start", trace.function.syntax.text) for name in copied}
    heads = [(1, f"const auto {kept} = {name};") for name, kept in saved.items()]
    texts = " ".join(function.syntax.text for function in trace.functions)
    for axis in axes if flag else ():
        count, extent = names["gridDim", axis], f"gridDim.{'xyz'[axis]}"
        if extent in texts:
            heads.append((1, f"if (!{flag}) {count} = {extent};"))
    tails, depth = list[tuple[int, str]](), 1
    for axis in sorted(axes, reverse=True):
        heads += zip((depth, depth + 2), _header(axis, names, flag), strict=False)
        tails.insert(0, (depth, "}"))
        depth += 1
    if shares:
        barrier = (depth, f"if ({flag}) " * bool(flag) + "__syncthreads();  // Each trip reuses shared memory.")
        # A `continue` would skip a barrier at the end.
        heads.append(barrier) if ending else tails.insert(0, barrier)
    heads += [(depth, f"auto {name} = {kept};") for name, kept in saved.items()]
    if label:
        # A jump may not pass a declaration in the label's own scope.
        heads.append((depth, "{"))
        tails[:0] = [(depth, "}"), (depth, f"{label}:;")]
        depth += 1
    first = re.compile(r"[ \t]*(?://[^\r\n]*)?(?:\r?\n[ \t]*)*(?=\r?\n)").match(file.source.text, span.start + 1)
    start, end = first.end() if first else span.start + 1, len(file.source.text[: span.end - 1].rstrip())
    for offset, lines in ((start, heads), (max(start, end), tails)):
        edits.append(Edit(span.path, offset, offset, "".join(newline + base + unit * n + text for n, text in lines)))
    indented = _INDENTED.finditer(file.source.text, start, end)
    return edits + [
        Edit(span.path, m.start(), m.start(), unit * (depth - 1))
        for m in indented
        if m.start() > start and not file.in_string(m.start())
    ]


def _ended(event: Event, jump: str) -> list[Edit]:
    """A `return` that ends only its trip."""
    if event.syntax.is_from_macro:
        raise NoFix("it returns inside a macro, where that cannot be made to end only one trip")
    span = span_of(event.syntax)
    if not event.syntax.children:
        return [spelling.replacing(span, jump)]
    return [Edit(span.path, span.start, span.start + len("return"), "{"), spelling.after(span, f" {jump} }}")]


def _header(axis: int, names: Mapping[Builtin, str], flag: str | None) -> list[str]:
    index, count, letter = names["blockIdx", axis], names["gridDim", axis], "xyz"[axis]
    start = f"for (unsigned {index} = blockIdx.{letter};"
    if flag:
        test = f"{flag} ? {index} < {count} : {index} == blockIdx.{letter};"
        return [f"{start} {test}", f"{index} += {flag} ? gridDim.{letter} : 1) {{"]
    return [f"{start} {index} < {count}; {index} += gridDim.{letter}) {{"]


def _can_stay(trace: Trace, event: Event, axes: Sequence[int]) -> bool:
    """A thread that would do nothing on any trip may as well leave."""
    earlier = trace.events[: trace.events.index(event)]
    if "goto" in trace.function.syntax.text:
        return False
    idle = all(_is_harmless(other) for other in earlier)
    return idle and not event.loops and not varies_with_block((c.value for c in event.conditions if c.encloses), axes)


def _is_harmless(event: Event) -> bool:
    if event.effect is Effect.UNKNOWN_CALL and event.value:
        is_intrinsic = event.value.data.names[0].startswith(("cuda", "__", "make_"))
        return is_intrinsic and not any(part.type.is_pointer for part in event.value.args)
    return event.effect in _HARMLESS


def _require_matched(trace: Trace, event: Event, shares: bool) -> None:
    """Threads that end a trip early would meet the others at the wrong barrier, or in another trip's shuffle."""
    jumps = "goto" in trace.function.syntax.text
    axes = {0} if jumps else diverging_axes(condition.value for condition in event.conditions if condition.encloses)
    index = trace.events.index(event)
    later = {e.effect for i, e in enumerate(trace.events) if i > index or set(e.loops) & set(event.loops)}
    if axes and (Effect.BARRIER in later or (shares and Effect.UNKNOWN_CALL in later)):
        raise NoFix("some threads return before a barrier, which a loop would leave unmatched")
    if 0 in axes and Effect.WARP in later:
        raise NoFix("some threads of a warp return before a shuffle, which a loop would leave unmatched")


def changed_parameters(trace: Trace) -> list[Variable]:
    """Those that the body may change, so that each trip needs its own copy."""
    addressed = {value.data for value in trace.values if value.op is Op.ADDRESS}
    mutable = (parameter for parameter in trace.parameters if not parameter.is_const)
    escaping = [parameter for parameter in mutable if parameter.is_disturbed or parameter in addressed]
    return [parameter for parameter in trace.parameters if len(parameter.assignments) > 1 or parameter in escaping]
