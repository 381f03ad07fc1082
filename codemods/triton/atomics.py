"""The order and scope that a Triton access has on every path, and which paths pass a barrier or a fence."""

import ast
import re
from collections.abc import Collection, Sequence
from functools import cached_property

from codemods.core.ordering import Lack, Scope
from codemods.triton.analysis import Kernel
from codemods.triton.values import Access, Condition, Op, Value

PLAIN = ("load", "store")
ORDERS: dict[str, frozenset[Lack]] = {
    "relaxed": frozenset(),
    "acquire": frozenset({Lack.ACQUIRE}),
    "release": frozenset({Lack.RELEASE}),
    "acq_rel": frozenset({Lack.ACQUIRE, Lack.RELEASE}),
}
SCOPES = {"cta": Scope.BLOCK, "gpu": Scope.DEVICE, "sys": Scope.SYSTEM}
# These came with Triton 3.9, which also puts a barrier before each release and after each acquire.
ONE_WAY = {"atomic_load": "acquire", "atomic_poll": "acquire", "atomic_store": "release"}
_POSITIONS = {
    "load": ("mask",),
    "store": ("", "mask"),
    "atomic_cas": ("", "", "sem", "scope"),
    "atomic_load": ("mask", "sem", "scope"),
    "atomic_poll": ("", "sem", "scope"),
}
_FENCES = {
    Lack.ACQUIRE: re.compile(r"(?:\.acquire|\.acq_rel|fence\.sc|fence|membar)(?:\.global)?\.(?:gpu|gl|sys)\b"),
    Lack.RELEASE: re.compile(r"(?:fence(?:\.release|\.acq_rel|\.sc)?|membar)\.(?:gpu|gl|sys)\b"),
}
_MAX_SPLITS = 6

_Fact = tuple[object, bool]


def call_of(access: Access) -> ast.Call:
    assert access.result is not None and isinstance(access.result.syntax, ast.Call)
    return access.result.syntax


def option(access: Access, name: str) -> ast.expr | None:
    """`sem`, `scope`, `mask` or `volatile`, by keyword or by position."""
    call = call_of(access)
    positional = dict(zip(_POSITIONS.get(access.kind, ("", "mask", "sem", "scope")), call.args[1:], strict=False))
    return next((keyword.value for keyword in call.keywords if keyword.arg == name), positional.get(name))


def default_order(access: Access) -> str:
    """Which is also the strongest that the access can have."""
    return "relaxed" if access.kind in PLAIN else ONE_WAY.get(access.kind, "acq_rel")


def shape(value: Value) -> object:
    """Equal for two spellings of one address or condition."""
    value = value.origin
    if value.op in (Op.ADD, Op.SUB, Op.MUL, Op.COMPARE, Op.AND, Op.OR, Op.NOT, Op.IS_NONE, Op.PID):
        return (value.op, value.data, *map(shape, value.args))
    return value if value.number is None else value.number


class Paths:
    """Answers for all of a kernel's paths and launches at once."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.flow = kernel, kernel.flow
        self.adds_barriers = any(access.kind in ONE_WAY for access in self.flow.accesses)

    @cached_property
    def position(self) -> dict[Value | None, int]:
        return {value: position for position, value in enumerate(self.flow.values)}

    @cached_property
    def barriers(self) -> list[Value]:
        named = (v for v in self.flow.values if v.op in (Op.OPAQUE, Op.CONST) and isinstance(v.data, str))
        return [v for v in named if v.data.endswith("barrier") or "bar.sync" in v.data or "s_barrier" in v.data]

    @cached_property
    def manages_caches(self) -> bool:
        """Whether it drains its writes in AMD's assembly and reads past the cache, in place of a wider scope."""
        texts = {v.data for v in self.flow.values if v.op is Op.CONST and isinstance(v.data, str)}
        return ".cv" in texts and any("s_waitcnt" in text for text in texts)

    def fences(self, order: Lack) -> list[Value]:
        """Inline assembly that gives this order among blocks."""
        texts = (v for v in self.flow.values if v.op is Op.CONST and isinstance(v.data, str))
        return [text for text in texts if _FENCES[order].search(text.data)]

    def order(self, access: Access) -> frozenset[Lack]:
        """What it gives whichever `sem` is chosen. An unknown one gives nothing."""
        names = self._option(access, "sem", default_order(access))
        return ORDERS["acq_rel"].intersection(*(ORDERS.get(name, frozenset()) for name in names))

    def scopes(self, access: Access) -> set[Scope]:
        """Each that it may have. An unknown one may be any."""
        names = self._option(access, "scope", "gpu")
        return {SCOPES[name] for name in names} if names <= SCOPES.keys() else set(SCOPES.values())

    def precedes(self, first: Access, second: Access) -> bool:
        return self.may_both_run(first, second) and self.position[first.result] < self.position[second.result]

    def may_both_run(self, first: Access, second: Access) -> bool:
        return not any((test, not holds) in second.guard for test, holds in first.guard)

    def shared_loops(self, first: Access, second: Access) -> list[Condition]:
        return [condition for condition in first.guard if condition in second.guard and self._is_loop(condition[0])]

    def passes(self, first: Access, second: Access, marks: Sequence[Value]) -> bool:
        """Whether each path from `first` to `second` runs one of `marks`. A `second` above it is on the next trip."""
        start, end = self.position[first.result], self.position[second.result]
        if start < end:
            between = [mark for mark in marks if start < self.position[mark] < end]
            return _covered(self._facts([*first.guard, *second.guard]), [self._facts(m.guard) for m in between])
        loop = self.shared_loops(first, second)[-1]
        inside = [mark for mark in marks if loop in mark.guard]
        later = [self._facts(mark.guard) for mark in inside if start < self.position[mark]]
        earlier = [self._facts(mark.guard) for mark in inside if self.position[mark] < end]
        return _covered(self._facts(first.guard), later) or _covered(self._facts(second.guard), earlier)

    def _is_loop(self, test: Value) -> bool:
        return test.op is Op.COUNTER or test in self.flow.while_tests

    def _facts(self, guard: Collection[Condition]) -> frozenset[_Fact]:
        """A guard, less what always holds."""
        facts: set[_Fact] = set()
        for test, holds in guard:
            if test.op is Op.COUNTER:
                start, stop = (bound.number for bound in test.args[:2])
                if not test.constexpr and (start is None or stop is None or start >= stop):
                    facts.add((test, True))
            elif self._outcomes(test) != {holds}:
                facts.add((test if self._is_loop(test) else shape(test), holds))
        return frozenset(facts)

    def _outcomes(self, test: Value) -> set[bool]:
        origin = test.origin
        if origin.op is Op.NOT:
            return {not outcome for outcome in self._outcomes(origin.args[0])}
        choices = self._choices(test, ())
        return {bool(c.data) for c in choices} if all(c.op is Op.CONST for c in choices) else {True, False}

    def _choices(self, value: Value, known: Collection[_Fact]) -> list[Value]:
        """What a value may stand for, through `if`s and from the kernel's launches."""
        value = value.origin
        if value.op is Op.PARAM and self.kernel.launches:
            given = (launch.arguments[value.data] for launch in self.kernel.launches)
            return [choice for argument in given for choice in self._choices(argument, ())]
        if value.op is Op.MERGE:
            test = value.args[0]
            taken = [holds for holds in self._outcomes(test) if (shape(test), not holds) not in known]
            return [choice for holds in taken for choice in self._choices(value.args[1 if holds else 2], known)]
        return [value]

    def _option(self, access: Access, name: str, default: str) -> set[str]:
        """Each text that an option may have, with "" for one that is unknown."""
        if (node := option(access, name)) is None:
            return {default}
        earlier = reversed(self.flow.values[: self.position[access.result]])
        value = next((value for value in earlier if value.syntax is node), None)
        choices = self._choices(value, self._facts(access.guard)) if value else []
        return {str(choice.data or default) if choice.op is Op.CONST else "" for choice in choices} or {""}


def _covered(known: frozenset[_Fact], guards: Sequence[frozenset[_Fact]], splits: int = _MAX_SPLITS) -> bool:
    """Whether one of `guards` holds wherever `known` does, as with a barrier in each arm of an `if`."""
    if any(guard <= known for guard in guards):
        return True
    possible = [guard for guard in guards if not any((test, not holds) in known for test, holds in guard)]
    facts = frozenset[_Fact]().union(*possible)
    both_ways = [test for test, holds in facts if holds and (test, False) in facts]
    if not both_ways or not splits:
        return False
    return all(_covered(known | {(both_ways[0], holds)}, possible, splits - 1) for holds in (True, False))
