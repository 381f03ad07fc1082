"""Where each of a kernel's parameters lies, structs included, and what its buffers should hold."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from codemods.cuda.analysis import View
from codemods.cuda.declarations import Declared, Struct
from codemods.cuda.sources import Sources
from codemods.cuda.state import field_of
from codemods.cuda.syntax import Syntax
from codemods.cuda.types import UNKNOWN, Kind, Resolver, Type, builtin
from codemods.cuda.values import Effect, Op, Symbol, Value, ancestors, is_global, roots
from patcher.verify.cuda.jobs import Data, Fill, Slot
from patcher.verify.cuda.ptx import Entry

_INTEGERS = {1: "b", 2: "h", 4: "i", 8: "q"}
_FLOATS = {2: "e", 4: "f", 8: "d"}


class NoLaunch(Exception):
    """Why no launch can be made up."""


@dataclass(frozen=True)
class Argument:
    slot: Slot
    type: Type
    value: Value | None


@dataclass(frozen=True)
class _Member:
    path: tuple[str, ...]
    offset: int
    type: Type
    size: int


def arguments_of(sources: Sources, view: View, entry: Entry) -> list[Argument]:
    parameters = view.trace.parameters
    if len(parameters) != len(entry.parameter_sizes):
        raise NoLaunch("its parameters cannot be matched with the compiled ones")
    resolver, found = Resolver(sources, view.trace.function.syntax), []
    for index, (parameter, size) in enumerate(zip(parameters, entry.parameter_sizes, strict=True)):
        spelled = entry.parameter_types[index] if entry.parameter_types else ""
        type_, value = _compiled_type(spelled, parameter.type), parameter.assignments[0]
        name = parameter.name or f"unnamed {index}"
        if entry.parameter_kinds[index] != "b8":
            type_ = Type(Kind.FLOAT, 8 * size) if entry.parameter_kinds[index][0] == "f" else type_
            found.append(Argument(Slot(name, index, 0, _format(type_, size)), type_, value))
            continue
        # The compiler gives only the struct's size, which settles the width of a field whose type is a template's.
        layouts = [
            members
            for members, own, _ in (_Layout(resolver, guess).of(type_, ()) for guess in (4, 8, 2, 1))
            if own == size
        ]
        if size > 1 and len({tuple(member.offset for member in members) for members in layouts}) != 1:
            raise NoLaunch(f"the layout of {name} is not known")
        members = layouts[0] if layouts else []
        for member in members:
            held: Value | None = value
            for step in member.path:
                held = held and field_of(held, step, member.type if step == member.path[-1] else UNKNOWN)
            slot = Slot(".".join((name, *member.path)), index, member.offset, _format(member.type, member.size))
            found.append(Argument(slot, member.type, held))
    return found


def picks_an_element(view: View, argument: Argument) -> bool:
    """As `axis` does in `shape[axis]`. A size may be a subscript too: `row[width]` is just past a row."""
    name = argument.slot.name
    if not re.search(rf"\b\w+\[{re.escape(name)}\]", view.trace.function.syntax.compact):
        return False
    users = [v for v in view.trace.values if any(part.syntax and part.syntax.compact == name for part in v.args)]
    indexes_memory = any(user.op is Op.OFFSET and is_global(user) for user in users)
    return not (indexes_memory and any(user.op in (Op.MUL, Op.DIV, Op.MOD) for user in users))


def _compiled_type(spelled: str, read: Type) -> Type:
    plain = re.sub(r"\b(?:const|volatile|restrict)\b|\w+::", "", spelled).strip()
    if plain.endswith("*"):
        return Type(Kind.POINTER, 64, target=_compiled_type(plain[:-1], read.target or UNKNOWN))
    return builtin(plain) or read


def _format(type_: Type, size: int) -> str:
    return "P" if type_.is_pointer else (_FLOATS if type_.kind is Kind.FLOAT else _INTEGERS).get(size, "b")


class _Layout:
    def __init__(self, resolver: Resolver, guess: int) -> None:
        self.resolver, self.guess = resolver, guess

    def of(self, type_: Type, path: tuple[str, ...]) -> tuple[list[_Member], int, int]:
        """Its members, its size and its alignment."""
        if type_.array:
            count = self._length(type_.array)
            parts = [(str(index), type_.target or UNKNOWN) for index in range(count)]
        elif type_.lanes and type_.target:
            parts = [(axis, type_.target) for axis in "xyzw"[: type_.lanes]]
        elif type_.struct:
            owners = list(self.resolver.lineage(type_))[::-1]
            if any(map(_has_hidden_layout, (owner.struct for owner in owners if owner.struct))):
                raise NoLaunch(f"the layout of {type_.name} is not known: it has a union, a bit field or an #if")
            names = [name for owner in owners if owner.struct for name in owner.struct.fields]
            parts = [(name, self.resolver.field(type_, name, type_.struct.syntax)) for name in names]
        else:
            size = type_.bits // 8 or (8 if type_.name.endswith("Stream_t") else self.guess)
            return [_Member(path, 0, type_, size)], size, size
        members, end, widest = list[_Member](), 0, 1
        for name, part in parts:
            inner, size, alignment = self.of(part, (*path, name))
            end += -end % alignment
            members += [_Member(m.path, end + m.offset, m.type, m.size) for m in inner]
            end, widest = end + size, max(widest, alignment)
        widest = end if type_.lanes in (2, 4) else widest
        return members, end + -end % widest, widest

    def _length(self, array: Syntax) -> int:
        length = array.get("size")
        named = self.resolver.lookup(length.last_name.text, length) if length and not length.text.isdigit() else []
        length = next((item.initializer for item in named if isinstance(item, Declared)), length)
        if length is None or not length.text.isdigit():
            raise NoLaunch(f"the layout of a struct is not known: the length of {array.compact} is computed")
        return int(length.text)


def _has_hidden_layout(struct: Struct) -> bool:
    span = struct.syntax.span
    conditional = span and any(span.start < branch.start < span.end for branch in struct.syntax.file.branches)
    return bool(conditional) or any(
        part.kind in ("union_specifier", "bitfield_clause") for part in struct.syntax.walk()
    )


def buffers_of(view: View, arguments: list[Argument], flags: set[Value]) -> dict[str, Data]:
    """`flags` are the addresses of a protocol's counters, which start at zero."""
    zeroed = {root for address in flags for root in roots(address)}
    tables = {table for event in view.trace.events if event.value for table in _tables(event.effect, event.value)}
    found = {}
    for argument in (argument for argument in arguments if argument.type.is_pointer):
        target = argument.type.target or UNKNOWN
        own = set(roots(argument.value)) if argument.value else set()
        if target.is_pointer or own & tables:
            raise NoLaunch(f"{argument.slot.name} holds pointers")
        target = target.target if target.lanes and target.target else target
        if target.kind is Kind.FLOAT:
            found[argument.slot.name] = Data("bfloat16" if "bfloat" in target.name.lower() else f"float{target.bits}")
        elif target.kind is Kind.INTEGER and target.bits >= 32:
            fill = Fill.ZEROS if own & zeroed else Fill.INDICES
            found[argument.slot.name] = Data(f"int{target.bits}", fill)
        elif target.name == "bool":
            found[argument.slot.name] = Data("bool")
        else:
            # Random halves are modest numbers as halves, as floats, and as the scales of quantised blocks.
            found[argument.slot.name] = Data("float16", Fill.ZEROS if own & zeroed else Fill.RANDOM)
    return found


def _tables(effect: Effect, address: Value) -> Iterator[Value]:
    for root in roots(address) if effect in (Effect.LOAD, Effect.STORE, Effect.ATOMIC) else ():
        if root.op is Op.LOAD and (root.type.is_pointer or root.type.kind is Kind.INTEGER):
            yield from roots(root.args[0])


def index_buffers(view: View, arguments: list[Argument], values: list[Value]) -> list[str]:
    """The buffers whose contents `values` are computed from."""
    loads = (v for v in ancestors(values, lambda v: () if v.op is Op.LOAD else v.args) if v.op is Op.LOAD)
    bases = {root for load in loads for root in roots(load.args[0]) if isinstance(root.data, Symbol)}
    return [a.slot.name for a in arguments if a.type.is_pointer and a.value and bases.intersection(roots(a.value))]
