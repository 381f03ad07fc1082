"""Whether a value differs between the threads of a block, or between blocks."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from codemods.cuda.values import Op, Symbol, Value, Variable, ancestors


def influences(values: Iterable[Value]) -> Iterator[Value]:
    """All that values are seen to depend on in device code, with the conditions that chose between values."""
    return ancestors(values, _inputs)


def _inputs(value: Value) -> Sequence[Value]:
    if not value.on_device or value.op is Op.BUILTIN:
        return ()
    if value.op is Op.CARRY:
        return (*value.args, *filter(None, [value.data.condition]), *value.data.exits)
    chosen = value.data if value.op is Op.MERGE else None
    return (*value.args[: 1 if value.op is Op.GUARD else None], *filter(None, [chosen]))


def _possible_influences(values: Iterable[Value], through_shared: bool) -> list[Value]:
    """A rewrite has to allow for all that a value may depend on, such as the branch that it was set in."""
    holders = set[Variable]()

    def inputs(value: Value) -> Iterator[Value]:
        if not value.on_device or (_is_shared_scalar(value) and not through_shared):
            return
        yield from _inputs(value)
        if value.op is not Op.SYMBOL:
            yield from (condition.value for condition in value.conditions if condition.encloses)
        if value.holder and value.holder not in holders:
            holders.add(value.holder)
            yield from value.holder.assignments
            yield from value.holder.deciders

    return [value for value in ancestors(values, inputs) if value.on_device]


def _is_shared_scalar(value: Value) -> bool:
    variable = value.data if value.op is Op.READ else None
    return isinstance(variable, Variable) and variable.shared and not variable.type.array


def thread_axes(values: Iterable[Value]) -> set[int]:
    """The axes of `threadIdx` that values are seen to vary with. What cannot be read is taken to vary with x."""
    return _axes_among(ancestors(values, lambda value: () if _is_shared_scalar(value) else _inputs(value)))


def diverging_axes(values: Iterable[Value]) -> set[int]:
    """The axes along which threads may disagree on values. With none, a barrier is safe in a branch on them."""
    parts = _possible_influences(values, through_shared=False)
    is_per_thread = any(isinstance(part.data, Symbol) and part.data.per_thread for part in parts)
    return _axes_among(parts) | ({0} if is_per_thread else set())


def _axes_among(values: Iterable[Value]) -> set[int]:
    found = set()
    for value in values:
        if value.op is Op.BUILTIN and value.data[0] == "threadIdx" and not (value.args and value.args[0].number == 1):
            found.add(value.data[1])
        elif value.op is Op.CALL and value.on_device and not value.args:
            found.add(0)
    return found


def is_index(value: Value) -> bool:
    """As against a size, which is the same throughout a launch."""
    return any(
        part.op in (Op.LOAD, Op.CARRY) or (part.op is Op.BUILTIN and part.data[0].endswith("Idx"))
        for part in influences([value])
        if part.on_device
    )


def is_variable(value: Value) -> bool:
    """As against a constant or a template's parameter."""
    return any(part.op is Op.LOAD or (part.op is Op.SYMBOL and not part.data.constant) for part in ancestors([value]))


def decided(test: Value) -> bool | None:
    """What a test comes to, where constants and template arguments settle it."""
    origin = test.origin
    if origin.number is not None:
        return bool(origin.number)
    if origin.op is Op.COMPARE and origin.data in ("==", "!="):
        left, right = (side.number for side in origin.args)
        return None if left is None or right is None else (left == right) == (origin.data == "==")
    if origin.op is not Op.LOGIC:
        return None
    parts = [decided(part) for part in origin.args]
    if origin.data == "!":
        return None if parts[0] is None else not parts[0]
    settling = bool(origin.data == "||")
    if settling in parts:
        return settling
    return None if None in parts else not settling


def varies_with_block(values: Iterable[Value], axes: Collection[int]) -> bool:
    return any(
        value.op in (Op.LOAD, Op.CALL) if value.op is not Op.BUILTIN else value.data in {("blockIdx", a) for a in axes}
        for value in _possible_influences(values, through_shared=True)
    )
