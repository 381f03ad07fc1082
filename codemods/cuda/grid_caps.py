"""The host's half of a grid patch: cap the grid, and pass the true counts."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from codemods.cuda import spelling
from codemods.cuda.launches import Launch, Passing, most_blocks
from codemods.cuda.macros import Span
from codemods.cuda.sources import Sources
from codemods.cuda.spelling import span_of
from codemods.cuda.syntax import Syntax
from codemods.cuda.types import Kind
from codemods.cuda.values import PASSING, Op, Value, Variable, ancestors
from codemods.patches import Edit, NoFix, apply_edits

_CARRYING = (Op.STRUCT, Op.ADDRESS, Op.MERGE, Op.CARRY, Op.LIST)
_TOGETHER = re.compile(r"ClusterDim|AttributeCooperative|(?:\.|->)\w*(?i:cluster|cooperative)\w*\s*\(")
"""An attribute of the launch, or a launcher's method that sets one."""


@dataclass(frozen=True)
class Cap:
    edits: tuple[Edit, ...]
    counts: tuple[str, ...]
    """The true size of each looped axis, as it is spelled at the launch."""
    cut: Collection[int]
    """The axes whose size is passed as the 32 bits that a `dim3` keeps of it."""
    limits: tuple[int, ...]
    """What each looped axis is capped at."""


def is_wide(size: Value) -> bool:
    """Whether a grid's size may have 64 bits."""
    return size.number is None and not size.type.is_narrow and size.type.kind is not Kind.FLOAT


def cap_grid(
    sources: Sources, launch: Launch, axes: Sequence[int], passed: Collection[int], together: Sequence[Launch]
) -> Cap:
    """The counts of the `passed` axes become arguments. `together` are the launches that one patch caps."""
    if launch.is_cooperative or any(_TOGETHER.search(function.syntax.text) for function in launch.trace.functions):
        raise NoFix("its blocks run together, in a cluster or a cooperative launch")
    capper = _Capper(sources, launch, axes, together)
    edits, counts = capper.at_definition() or capper.at_use()
    limits = tuple(capper.most.values())
    added = [count for axis, count in zip(axes, counts, strict=True) if axis in passed]
    if launch.passing is Passing.ARRAY:
        return Cap((*edits, capper.extend_array(counts)), counts, capper.cut, limits)
    listing, last = launch.site["arguments"], [argument.syntax for argument in launch.arguments[-1:]]
    if last and not (last[0] and listing.children[-1].holds(last[0])):
        raise NoFix("the kernel's arguments are put together in another function")
    appended = [spelling.append_to(sources, listing, added)] if added else []
    return Cap((*_named(sources, launch, edits, appended, capper.launches), *appended), counts, capper.cut, limits)


def _named(
    sources: Sources, launch: Launch, caps: list[Edit], appended: list[Edit], launches: Sequence[Launch]
) -> list[Edit]:
    """`caps`, with the grid in a local on the line before if they make the launch's line too long."""
    grid, statement, host = launch.grid.syntax, launch.site.parent, launch.trace.function.syntax
    if not (caps and grid and statement and launch.site.holds(grid) and spelling.is_pure(grid)):
        return caps
    is_alone = (
        statement.kind == "expression_statement" and statement.parent and statement.parent.kind == "compound_statement"
    )
    if not is_alone or statement.is_from_macro or grid.is_from_macro or "goto" in host.text:
        return caps
    span, start = span_of(grid), span_of(statement)
    file = sources.file(span.path)
    if not all(span.holds(Span(cap.path, cap.start, cap.end)) for cap in caps):
        return caps
    inside = (Edit(cap.path, cap.start - span.start, cap.end - span.start, cap.text) for cap in caps)
    made = apply_edits(file.source.text[span.start : span.end], inside)
    line = file.line(span.start)
    on_line = (edit for edit in (*caps, *appended) if file.line(edit.start) == line and "\n" not in edit.text)
    length = len(file.source.lines[line - 1].rstrip()) + sum(len(e.text) - (e.end - e.start) for e in on_line)
    if length <= file.width or not made.startswith("dim3(") or "\n" in made:
        return caps
    # Another patch may add a local to the same scope.
    own = [other.site for other in launches if other.callee.name == launch.callee.name]
    name = spelling.unused_name(f"{launch.callee.name}_grid{own.index(launch.site) or ''}", host.text)
    local = f"const dim3 {name}{made.removeprefix('dim3')};"
    return [
        spelling.before(start, local + file.newline(start.start) + file.indentation(start.start)),
        spelling.replacing(span, name),
    ]


class _Capper:
    def __init__(self, sources: Sources, launch: Launch, axes: Sequence[int], together: Sequence[Launch]) -> None:
        all_launches = [other for other in together if other.trace is launch.trace]
        self.most = {axis: most_blocks(axis, together) for axis in axes}
        self.sources, self.launch, self.axes, self.launches = sources, launch, axes, all_launches
        self.function = launch.trace.function.syntax
        self.cut: set[int] = set()
        # One wrapper may launch several kernels, so a call is known by the calls that lead to it.
        paths = [(*other.call.calls, other.call.syntax) for other in all_launches]
        self.own_calls = {path[: depth + 1] for path in paths for depth in range(len(path))}

    def _capped(self, text: str, is_unsigned: bool, most: int) -> str:
        if spelling.uses(self.sources, self.function.file, r"<algorithm>|std::min\b"):
            return f"std::min({text}, {most}u)" if is_unsigned else f"std::min<unsigned>({text}, {most})"
        return f"min({text if is_unsigned else f'unsigned({text})'}, {most}u)"

    def _capped_size(self, size: Value, most: int) -> str:
        text = spelling.text_of(self.sources, size.syntax)
        if not is_wide(size):
            return self._capped(text, False, most)
        if spelling.uses(self.sources, self.function.file, r"<algorithm>|std::min\b"):
            return f"std::min<{spelling.wide_name(self.sources, self.function.file, True)}>({text}, {most})"
        # In host code, HIP's `min` takes only `int`.
        operand = comparable(text)
        return f"{operand} < {most} ? {operand} : {most}"

    def _only_launches_this(self, value: Value) -> bool:
        constructors = {call.syntax for call in self.launch.trace.calls if call.callee.op is Op.STRUCT}
        for call in self.launch.trace.calls:
            path = (*call.calls, call.syntax)
            passed = ancestors(
                (*call.arguments, *call.configuration), lambda v: v.args if v.op in PASSING or v.op in _CARRYING else ()
            )
            only_keeps_it = not constructors.isdisjoint(path) and (call.followed or call.syntax in constructors)
            if path not in self.own_calls and not only_keeps_it and value in passed:
                return False
        return True

    def _is_current(self, syntax: Syntax | None, at: Syntax) -> bool:
        """Whether an expression means the same when it is repeated at another place."""
        if syntax is None or not self.function.holds(syntax) or not spelling.is_pure(syntax):
            return False
        if not span_of(self.function).holds(span_of(syntax)) and not span_of(at).holds(span_of(syntax)):
            return False
        if at.holds(syntax):
            return True
        words = set(re.findall(r"\w+", syntax.text))
        loops = [p for p in at.ancestors() if p.kind.startswith(("for_", "while_", "do_")) and not p.holds(syntax)]
        end = loops[-1].node.end_byte if loops else at.node.start_byte
        for value in (v for v in self.launch.trace.values if v.op is Op.ASSIGN and v.data.name in words):
            holder = value.data.declared and value.data.declared.declaration.parent
            if holder and self.function.holds(holder):
                there, here = (holder.kind == "parameter_list" or holder.holds(place) for place in (syntax, at))
                own = value.syntax if value.syntax and self.function.holds(value.syntax) else None
                if there != here or (here and own and syntax.node.end_byte <= own.node.start_byte < end):
                    return False
        return True

    def _is_read_elsewhere(self) -> bool:
        """Whether anything but the patch's launches could see a cap in the `dim3` variable."""
        reads = {v.syntax for other in self.launches for v in _chain(other) if v.op is Op.READ and v.syntax}
        for name in {v.data.name for v in _chain(self.launch) if isinstance(v.data, Variable) and v.type.lanes}:
            harmless = r"[xyz]\s*=[^=]" if 0 in self.axes else r"x\b|[yz]\s*=[^=]"
            found = re.findall(rf"(?<![.>\w]){name}\b(?!\s*\.\s*(?:{harmless}))", self.function.text)
            if len(found) > 1 + sum(read.text == name for read in reads):
                return True
        return False

    def at_definition(self) -> tuple[list[Edit], tuple[str, ...]] | None:
        """Where the `dim3` is built, if it serves nothing else."""
        launch, edits, counts = self.launch, list[Edit](), list[str]()
        sizes = launch.extents("grid")
        looped = [sizes[axis] for axis, most in self.most.items() if (sizes[axis].number or most + 1) > most]
        in_variable = any(isinstance(value.data, Variable) for value in _chain(launch))
        # A launch that took its count from the dim3 would get the capped one.
        sharing = [other for other in self.launches if not set(other.extents("grid")).isdisjoint(looped)]
        movable = all(o.passing is Passing.LISTED and not (in_variable and o.site.is_from_macro) for o in sharing)
        movable = movable and all(self._is_current(size.syntax, other.site) for size in looped for other in sharing)
        movable = movable and not self._is_read_elsewhere()
        for axis, most in self.most.items():
            size = sizes[axis]
            is_inline = size is launch.grid and size.syntax is not None and launch.site.holds(size.syntax)
            if size.number is not None and size.number <= most and launch.passing is Passing.LISTED:
                counts.append(str(size.number))
            elif movable and size in looped and (is_inline or self._only_launches_this(launch.grid.origin)):
                counts.append(spelling.text_of(self.sources, size.syntax))
                edits.append(spelling.replacing(span_of(size.syntax), self._capped_size(size, most)))
            else:
                return None
        return edits, tuple(counts)

    def at_use(self) -> tuple[list[Edit], tuple[str, ...]]:
        """Where a `dim3` variable is handed to the launch."""
        for read in _chain(self.launch):
            named = read.op is Op.READ and read.type.name == "dim3" and read.syntax and read.syntax.kind == "identifier"
            if named and self._is_current(read.syntax, self.launch.site) and self._only_launches_this(read):
                name = spelling.text_of(self.sources, read.syntax)
                parts = [f"{name}.{axis}" for axis in "xyz"]
                capped = parts.copy()
                for axis, most in self.most.items():
                    size = self.launch.extents("grid")[axis]
                    is_listed = self.launch.passing is Passing.LISTED and not self.launch.site.is_from_macro
                    if is_wide(size) and is_listed and self._is_current(size.syntax, self.launch.site):
                        parts[axis], capped[axis] = (
                            spelling.text_of(self.sources, size.syntax),
                            self._capped_size(size, most),
                        )
                    else:
                        capped[axis] = self._capped(parts[axis], True, most)
                        self.cut.add(axis)
                self._variable = read.data
                edit = spelling.replacing(span_of(read.syntax), f"dim3({', '.join(capped)})")
                return [edit], tuple(parts[axis] for axis in self.axes)
        raise NoFix("its grid is not a dim3 that only this kernel's launches use")

    def extend_array(self, counts: Sequence[str]) -> Edit:
        listing = self.launch.array.syntax if self.launch.array else None
        if listing is None or listing.parent is None or not re.search(r"\[\s*\]\s*=?\s*\{", listing.parent.text):
            raise NoFix("its arguments are not in an array that can grow")
        grid = self._variable.declared.declaration
        if not (grid.parent and self.function.holds(listing) and grid.node.end_byte <= listing.node.start_byte):
            raise NoFix("its arguments are listed before its grid is known")
        return spelling.append_to(self.sources, listing, (f"(void*)&{count}" for count in counts))


def comparable(count: str) -> str:
    """In parentheses, if it binds no more tightly than a comparison."""
    return f"({count})" if re.search(r"[&|^?=,<]|(?<!-)>", count) else count


def _chain(launch: Launch) -> list[Value]:
    """The names that a grid has passed through, from the launch back."""
    return list(ancestors([launch.grid], lambda value: value.args[:1] if value.op in PASSING else ()))
