"""Which values of a kernel are pointers, and which integers end up in an address."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from codemods.triton.flow import Flow
from codemods.triton.launches import Launch
from codemods.triton.tensors import symbol_of
from codemods.triton.values import Op, Value, ancestors, comparisons

_INTEGERS_ONLY = frozenset(
    {Op.MUL, Op.DIV, Op.CDIV, Op.MOD, Op.MIN, Op.MAX, Op.SHL, Op.SHR, Op.COUNTER, Op.BLOCK_INDEX}
)
_PASSES_ALL = frozenset({Op.SAME, Op.ADD, Op.SUB, Op.MUL, Op.MIN, Op.MAX, Op.XOR, Op.CARRIED, Op.COUNTER})
_MAY_PASS_POINTERS = frozenset({Op.ADD, Op.SUB, Op.MERGE, Op.WHERE, Op.CARRIED})
_PASSES_FIRST = frozenset({Op.CAST, Op.DIV, Op.CDIV, Op.SHL, Op.SHR, Op.SUM, Op.BLOCK_INDEX})


def arms(value: Value) -> tuple[Value, ...]:
    """The values that `value` is simply one of."""
    if value.op in (Op.MERGE, Op.WHERE):
        return value.args[1:]
    return value.args if value.op in (Op.SAME, Op.CARRIED) else ()


def magnitude_inputs(value: Value) -> tuple[Value, ...]:
    """The operands whose size carries over. `%` and `&` pass none on, which keeps hashes out of addresses."""
    if value.op in _PASSES_ALL:
        return value.args
    return value.args[:1] if value.op in _PASSES_FIRST else arms(value)


def _index_inputs(value: Value) -> tuple[Value, ...]:
    return value.args if value.op in (Op.MOD, Op.AND, Op.OR, Op.DIV) else magnitude_inputs(value)


def steps(carried: Value) -> list[tuple[Value, int, tuple[Value, ...]]] | None:
    """What one trip adds to a loop-carried value: `(step, sign, inner loops)`. None if it does more than add."""

    def walk(value: Value, loops: tuple[Value, ...]) -> list[tuple[Value, int, tuple[Value, ...]]] | None:
        value = value.origin
        if value is carried:
            return []
        if value.op in (Op.ADD, Op.SUB):
            for own, step in (value.args, value.args[::-1]) if value.op is Op.ADD else (value.args,):
                if (found := walk(own, loops)) is not None:
                    return [*found, (step, 1 if value.op is Op.ADD else -1, loops)]
        elif value.op in (Op.MERGE, Op.WHERE):
            first, second = (walk(arm, loops) for arm in arms(value))
            if first is not None and second is not None:
                return list(dict.fromkeys([*first, *second]))
        elif value.op is Op.CARRIED and any(test is carried.data for test, _ in value.guard):
            before, inner = walk(value.args[0], loops), steps(value)
            if before is not None and inner is not None:
                return [*before, *((step, sign, (*loops, value.data, *deeper)) for step, sign, deeper in inner)]
        return None

    return walk(carried.args[1], ()) if carried in ancestors(carried.args[1:], _additive) else None


def _additive(value: Value) -> tuple[Value, ...]:
    return value.args if value.op in (Op.ADD, Op.SUB) else arms(value)


@dataclass(eq=False)
class Addresses:
    flow: Flow
    launches: Sequence[Launch]
    _bases: dict[Value, list[str]] = field(default_factory=dict)

    @cached_property
    def _likelihood(self) -> dict[Value, int]:
        """How much each value looks like a pointer; 0 where it cannot be one."""
        score: dict[Value, int] = {}
        for value in self.flow.values:
            if value.op is Op.SAME:
                score[value] = score[value.args[0]]
            elif value.op is Op.PARAM:
                score[value] = self._parameter_likelihood(value)
            elif value.op is Op.BLOCK or (value.op is Op.CAST and value.args[1].origin.data == "dtype"):
                score[value] = 3
            elif value.op is Op.CAST and score[value.args[0]] == 3:
                score[value] = 3  # An address as an integer.
            elif value.op is Op.OPAQUE and value.data in ("item", "bitcast"):
                score[value] = 1
            elif value.op in _MAY_PASS_POINTERS:
                best = 0
                for arg in value.args[:1] if value.op is Op.SUB else _additive(value):
                    best = max(best, score.get(arg, 0))
                score[value] = best
            else:
                score[value] = 0
        return score

    @cached_property
    def _integers(self) -> set[Value]:
        return {arg.origin for value in self.flow.values if value.op in _INTEGERS_ONLY for arg in value.args}

    def _parameter_likelihood(self, parameter: Value) -> int:
        if parameter.constexpr or parameter in self._integers:
            return 0
        symbols = [symbol_of(launch.arguments[parameter.data]) for launch in self.launches]
        if "ptr" in parameter.data.lower() or any(symbol and symbol.tensor for symbol in symbols):
            return 3
        return 1 if all(symbol is None or symbol.axis_of for symbol in symbols) else 2

    def _pointer_inputs(self, value: Value) -> tuple[Value, ...]:
        if value.op is Op.SAME:
            return value.args
        if value.op is Op.ADD:
            left, right = value.args
            return (left,) if self._likelihood[left] >= self._likelihood[right] else (right,)
        if value.op is Op.CAST:
            return value.args[:1] if self._likelihood[value.args[0]] else ()
        return value.args[:1] if value.op in (Op.SUB, Op.BLOCK) else arms(value)

    @cached_property
    def pointers(self) -> set[Value]:
        found = set(ancestors((access.address for access in self.flow.accesses), self._pointer_inputs))
        for value in self.flow.values:
            if not found.isdisjoint(value.args) and not found.isdisjoint(_additive(value)) and value.op is not Op.SUB:
                found.add(value)
        return found

    def bases(self, pointer: Value) -> list[str]:
        """The parameters that a pointer may start from."""
        if pointer not in self._bases:
            self._bases[pointer] = [v.data for v in ancestors([pointer], self._pointer_inputs) if v.op is Op.PARAM]
        return self._bases[pointer]

    def sure_bases(self, pointer: Value) -> frozenset[str]:
        """Those that it starts from whichever way each `if` goes."""
        return self._sure_bases.get(pointer, frozenset())

    @cached_property
    def _sure_bases(self) -> dict[Value, frozenset[str]]:
        found: dict[Value, frozenset[str]] = {}
        for value in (value for value in self.flow.values if value in self.pointers):
            inputs = [found.get(own, frozenset()) for own in self._pointer_inputs(value)]
            if value.op is Op.PARAM:
                found[value] = frozenset([value.data])
            elif value.op is Op.MERGE:
                found[value] = frozenset.intersection(*inputs)
            else:
                found[value] = frozenset().union(*inputs)
        return found

    def additions(self, pointer: Value | None = None) -> Iterator[tuple[Value, Value]]:
        """Each `(pointer, offset)` where an integer is added to a pointer, on the way to `pointer` or anywhere."""
        return iter(self._added_in(ancestors([pointer], self._pointer_inputs)) if pointer else self._additions)

    @cached_property
    def _additions(self) -> list[tuple[Value, Value]]:
        return self._added_in(self.flow.values)

    def _added_in(self, values: Sequence[Value]) -> list[tuple[Value, Value]]:
        pointers = self.pointers
        sums = [value for value in values if value in pointers and value.op in (Op.ADD, Op.SUB)]
        return [(value, arg) for value in sums for arg in value.args if arg not in pointers]

    @cached_property
    def offsets(self) -> dict[Value, Value]:
        """Each integer whose size ends up in an address, with one such address."""
        found: dict[Value, Value] = {}
        for pointer, offset in (*self.additions(), *self._flat_positions()):
            _claim(found, offset, pointer, magnitude_inputs)
        return found

    def _flat_positions(self) -> Iterator[tuple[Value, Value]]:
        """Each masked position that `%` splits into an address's coordinates. Unlike a hash, it must not wrap."""
        masks = (access.mask for access in self.flow.accesses if access.mask)
        masked = {small for mask in masks for small, _, strictly in comparisons(mask) if strictly and small.vector}
        return ((pointer, value) for value, pointer in self.indices.items() if value in masked)

    @cached_property
    def indices(self) -> dict[Value, Value]:
        """Each integer that an address depends on, also through `%` and masks of bits, with one such address."""
        found: dict[Value, Value] = {}
        for pointer, offset in self.additions():
            _claim(found, offset, pointer, _index_inputs)
        return found


def _claim(
    found: dict[Value, Value], offset: Value, pointer: Value, inputs: Callable[[Value], Iterable[Value]]
) -> None:
    """Give `pointer` all that `offset` is computed from, and no other address has yet."""
    pending = [offset]
    while pending:
        if (value := pending.pop()) not in found:
            found[value] = pointer
            pending += value.args if value.op is Op.SAME else inputs(value)
