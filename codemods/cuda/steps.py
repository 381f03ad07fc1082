"""The accesses of a protocol: where each points, and what can run before and after it."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

from codemods.core.ordering import Lack, Scope
from codemods.cuda.defaults import settled
from codemods.cuda.syntax import Syntax
from codemods.cuda.values import Condition, Effect, Event, Loop, Op, Symbol, Trace, Value, ancestors, is_global, roots

_ACCESSES = (Effect.LOAD, Effect.STORE, Effect.ATOMIC)
_ANOTHER_GPU = re.compile(r"(?i)peer|remote")
_EVENTS: WeakKeyDictionary[Trace, list[Event]] = WeakKeyDictionary()


@dataclass(eq=False)
class Step:
    """One access of a protocol."""

    trace: Trace
    event: Event
    signals: bool
    waits: bool
    """A ticket does both: it tells of this block's writes, and learns of all the others'."""
    polls: Sequence[Event] = ()
    """For a signal, all of its kernel's. What they watch are other flags, and none of its data."""
    guarded: Sequence[Event] = ()
    """For a ticket, what only the last block does."""
    lacks: set[Lack] = field(default_factory=set)
    narrow: bool = False
    """Whether the access's own scope leaves out the other side. No fence makes up for that."""
    only_narrow: bool = False
    """Whether a wider scope is all that its order lacks."""
    uncovered: Sequence[Event] = ()
    """Other threads' writes, with no barrier between them and the signal."""
    chooser: Condition | None = None
    """The test that picks the threads which signal, where others wrote too."""
    in_warp: bool = False
    """Whether those others are shown to be of the warp that signals."""
    waiter: Condition | None = None
    """The test that picks the threads which wait, where others go on to read with no barrier."""
    skippable: bool = False
    """Whether a relaxed load before the loop can end the wait, so that the poll's own order is not enough."""


@dataclass(eq=False)
class Protocol:
    steps: list[Step]
    scope: Scope
    """What a release and an acquire have to reach."""

    @property
    def system(self) -> bool:
        return self.scope is Scope.SYSTEM

    @property
    def is_ticket(self) -> bool:
        return all(step.guarded for step in self.steps)


def is_watched(event: Event) -> bool:
    return event.order is not None and touches_global(event) and can_run(event)


def can_run(event: Event) -> bool:
    """False in an arm that a template's argument turns off."""
    return all(settled(condition.value) in (None, condition.holds) for condition in event.conditions)


def scope_of(event: Event) -> Scope:
    return event.order.scope if event.order else Scope.WARP


def touches_global(event: Event) -> bool:
    return event.effect in _ACCESSES and event.value is not None and is_global(event.value)


def is_payload(event: Event) -> bool:
    return touches_global(event) and (event.order is None or event.effect is not Effect.LOAD)


@dataclass(frozen=True)
class Location:
    roots: set[object]
    names: set[str]
    moved_by: frozenset[Value]
    """The parts of its offset from the roots that vary."""
    fixed: tuple[object, ...]
    """The others: numbers and members."""

    @property
    def members(self) -> set[str]:
        return {part for part in self.fixed if isinstance(part, str)}

    def is_another_member(self, other: "Location") -> bool:
        return not (self.members <= other.members or other.members <= self.members)


def location(event: Event) -> Location:
    assert event.value is not None
    found = [root.data for root in roots(event.value) if isinstance(root.data, Symbol)]
    path = [v for v in ancestors([event.value], lambda v: v.args[:1] if v.op is not Op.LOAD else ()) if v.on_device]
    steps = [v.data if v.op is Op.MEMBER else v.args[1].number for v in path if v.op in (Op.OFFSET, Op.MEMBER)]
    moved_by = frozenset(v.args[1].origin for v in path if v.op is Op.OFFSET and v.args[1].number is None)
    names = {symbol.names[0] for symbol in found if symbol.names} | {v.data for v in path if v.op is Op.MEMBER}
    names |= {v.data.name for v in path[::-1] if v.op is Op.ASSIGN and v.data.function and v.data.function.is_kernel}
    loaded = (root for root in roots(event.value) if root.op is Op.LOAD)
    tables = {table.data for root in loaded for table in roots(root.args[0]) if isinstance(table.data, Symbol)}
    return Location({*found, *tables}, names, moved_by, tuple(filter(None, steps)))


def _lie_apart(first: Location, second: Location) -> bool:
    """Whether two offsets from one pointer are different words. `flags[i]` may be `flags[5]`."""
    if first.is_another_member(second):
        return True
    still, moving = sorted((first, second), key=lambda place: len(place.moved_by))
    if _summed(still.fixed) == _summed(moving.fixed) or not still.moved_by <= moving.moved_by:
        return False
    extra = set(still.fixed) - set(moving.fixed)
    is_an_element = set(moving.fixed) < set(still.fixed) and all(isinstance(part, int) for part in extra)
    return not (is_an_element and still.moved_by < moving.moved_by)


def _summed(parts: Sequence[object]) -> Sequence[object]:
    numbers = [part for part in parts if isinstance(part, int)]
    return [sum(numbers)] if len(numbers) == len(parts) else parts


def same_place(wait: Step, trace: Trace, signal: Event) -> bool:
    own, other = location(wait.event), location(signal)
    if _lie_apart(own, other):
        return False
    if trace is wait.trace:
        return not own.roots.isdisjoint(other.roots)
    in_one_file = trace.function.syntax.parsed is wait.trace.function.syntax.parsed
    return in_one_file and not own.names.isdisjoint(other.names)


def is_for_a_peer(event: Event) -> bool:
    return scope_of(event) is Scope.SYSTEM or any(map(_ANOTHER_GPU.search, location(event).names))


def can_follow(first: Event, second: Event) -> bool:
    """False for two arms of one `if` or `#if`."""
    arms = {(c.statement, c.value): c.holds for c in first.conditions if c.encloses}
    if any(arms.get((c.statement, c.value), c.holds) != c.holds for c in second.conditions if c.encloses):
        return False
    groups = (
        {branch.group: branch for branch in first.syntax.branches} if first.syntax.file is second.syntax.file else {}
    )
    return all(groups.get(branch.group, branch) == branch for branch in second.syntax.branches)


def _with_unread_fences(trace: Trace) -> list[Event]:
    """A large kernel has each call read only a few times. Its later visits pass the same fences and barriers."""
    if trace not in _EVENTS:
        inside: dict[Syntax, dict[Syntax, Event]] = defaultdict(dict)
        for event in (event for event in trace.events if event.effect in (Effect.FENCE, Effect.BARRIER)):
            for call in _calls_that_always_reach(event):
                inside[call].setdefault(event.syntax, event)
        events = _EVENTS[trace] = []
        for event in trace.events:
            passed = inside[event.syntax].values() if event.effect is Effect.UNKNOWN_CALL else ()
            calls = (*event.calls, event.syntax)
            events += (
                event,
                *(replace(e, conditions=event.conditions, loops=event.loops, calls=calls) for e in passed),
            )
    return _EVENTS[trace]


def _calls_that_always_reach(event: Event) -> Iterator[Syntax]:
    for call, inner in zip(event.calls[::-1], (event.syntax, *event.calls[::-1]), strict=False):
        helper = next((h for h in inner.ancestors() if h.kind in ("function_definition", "lambda_expression")), None)
        if helper is None or any(helper.holds(condition.statement) for condition in event.conditions):
            return
        yield call


def before(step: Step) -> list[Event]:
    """Latest first."""
    events = _with_unread_fences(step.trace)
    return [e for e in reversed(events[: events.index(step.event)]) if can_follow(e, step.event) and can_run(e)]


def last_trips(step: Step) -> Iterator[list[Event]]:
    """For each loop around a step, what lies between it and its own run a trip before. Latest first."""
    for loop in step.event.loops:
        rest = [event for event in following(step) if loop in event.loops and can_run(event)]
        exits = [set(e.conditions) for e in rest if _leaves(e, loop)]
        staying = [event for event in rest if not any(tests <= set(event.conditions) for tests in exits)]
        yield [*(event for event in before(step) if loop in event.loops), *reversed(staying)]


def _leaves(event: Event, loop: Loop) -> bool:
    if event.effect is Effect.BREAK:
        return event.loops[-1] is loop
    return event.effect is Effect.RETURN and loop.syntax.holds(event.syntax)


def following(step: Step) -> list[Event]:
    events = _with_unread_fences(step.trace)
    return [event for event in events[events.index(step.event) + 1 :] if can_follow(step.event, event)]


def after(step: Step) -> list[Event]:
    return list(step.guarded) or following(step)
