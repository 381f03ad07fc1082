"""Atomics and volatile accesses that signal other blocks, and the waits that go with them."""

import math
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from codemods.cuda import barriers
from codemods.cuda.analysis import Kernel
from codemods.cuda.dependence import influences, is_variable, thread_axes
from codemods.cuda.types import Kind
from codemods.cuda.values import Condition, Effect, Event, Op, Symbol, Trace, Value, ancestors, is_global, roots

_ACCESSES = (Effect.LOAD, Effect.STORE, Effect.ATOMIC)
_COPYING = (Op.READ, Op.ASSIGN, Op.MERGE, Op.ADDRESS, Op.CAST)
_COUNTS = re.compile(r"(?i)add|inc|sub|dec")


@dataclass(eq=False)
class Step:
    """One access of a protocol."""

    trace: Trace
    event: Event
    signals: bool
    waits: bool
    """A ticket does both: it tells of this block's writes, and learns of all the others'."""
    guarded: Sequence[Event] = ()
    """For a ticket, what only the last block does."""
    lacks: set[str] = field(default_factory=set)
    """Of "release", "acquire" and "barrier"."""
    uncovered: Sequence[Event] = ()
    """Other threads' writes, with no barrier between them and the signal."""
    chooser: Condition | None = None
    """The test that picks the threads which signal, where others wrote too."""
    in_warp: bool = False
    """Whether those others are shown to be of the warp that signals."""


@dataclass(eq=False)
class Protocol:
    steps: list[Step]
    system: bool

    @property
    def is_ticket(self) -> bool:
        return all(step.guarded for step in self.steps)


def _is_watched(event: Event) -> bool:
    return event.order is not None and event.order.scope != "block" and _is_global(event)


def _is_global(event: Event) -> bool:
    return event.effect in _ACCESSES and event.value is not None and is_global(event.value)


def spin_waits(trace: Trace) -> list[Event]:
    watched = (e for e in trace.events if e.loops and e.effect is not Effect.STORE and _is_watched(e))
    return [event for event in watched if _is_spun_on(trace, event)]


def _is_spun_on(trace: Trace, event: Event) -> bool:
    loop = event.loops[-1]
    inside = [other for other in trace.events if loop in other.loops]
    leaving = (e for e in inside if e.effect is Effect.BREAK or (e.effect is Effect.RETURN and e.calls == event.calls))
    tests = [
        *filter(None, [loop.condition]),
        *(c.value for e in leaving for c in e.conditions[-1:] if loop.syntax.holds(c.statement)),
    ]
    assert event.value is not None
    moves = any(value.op is Op.CARRY and value.data is loop for value in influences([event.value]))
    if (
        moves
        or event.result not in set(influences(tests))
        or any(e.effect is Effect.STORE and _is_global(e) for e in inside)
    ):
        return False
    # A compare-and-swap that retries with what it has just seen is an update, and no lock.
    arguments = event.syntax.get("arguments")
    retries = re.search("CAS|compare_exchange", event.syntax.text) and arguments and len(arguments.children) > 2
    return not (retries and arguments and not re.fullmatch(r"[\dA-Z_]\w*|false", arguments.children[1].text))


def _moves_a_vector(event: Event) -> bool:
    return bool(re.search(r"\.v[248]\.", event.syntax.text))


def _is_its_own_payload(trace: Trace, wait: Event) -> bool:
    """Data that is polled until it has arrived needs no ordering."""
    assert wait.result is not None
    copies = {wait.result}
    for value in trace.values:
        is_bit_cast = value.op is Op.LOAD and value.args and value.args[0].origin.op is Op.ADDRESS
        if (is_bit_cast or value.op in _COPYING) and not copies.isdisjoint(
            value.args[: None if value.op is Op.MERGE else 1]
        ):
            copies.add(value)
    if any(v.type.kind in (Kind.FLOAT, Kind.STRUCT) for v in copies) or _moves_a_vector(wait):
        return True
    stored = (e.result for e in trace.events if e.effect is Effect.STORE and e.result and e.order is None)
    return wait.result in ancestors(stored, lambda value: () if value.op is Op.LOAD else value.args)


@dataclass(frozen=True)
class _Location:
    roots: set[object]
    names: set[str]
    moved_by: frozenset[Value]
    """The parts of its offset from the roots that vary."""
    fixed: tuple[object, ...]
    """The others: numbers and members."""


def _location(event: Event) -> _Location:
    assert event.value is not None
    found = [root.data for root in roots(event.value) if isinstance(root.data, Symbol)]
    path = [v for v in ancestors([event.value], lambda v: v.args[:1] if v.op is not Op.LOAD else ()) if v.on_device]
    steps = [v.data if v.op is Op.MEMBER else v.args[1].number for v in path if v.op in (Op.OFFSET, Op.MEMBER)]
    moved_by = frozenset(v.args[1].origin for v in path if v.op is Op.OFFSET and v.args[1].number is None)
    names = {symbol.names[0] for symbol in found if symbol.names} | {v.data for v in path if v.op is Op.MEMBER}
    names |= {v.data.name for v in path[::-1] if v.op is Op.ASSIGN and v.data.function and v.data.function.is_kernel}
    loaded = (root for root in roots(event.value) if root.op is Op.LOAD)
    tables = {table.data for root in loaded for table in roots(root.args[0]) if isinstance(table.data, Symbol)}
    return _Location({*found, *tables}, names, moved_by, tuple(filter(None, steps)))


def _same_place(wait: Step, trace: Trace, signal: Event) -> bool:
    own, other = _location(wait.event), _location(signal)
    if own.fixed != other.fixed and (own.moved_by <= other.moved_by or other.moved_by <= own.moved_by):
        return False
    if trace is wait.trace:
        return not own.roots.isdisjoint(other.roots)
    in_one_file = trace.function.syntax.parsed is wait.trace.function.syntax.parsed
    return in_one_file and not own.names.isdisjoint(other.names)


def _without_bystanders(signals: list[Step], wait: Step) -> list[Step]:
    """One workspace often holds flags, counters and tables. The signals that are most like the wait are its own."""
    place, places = _location(wait.event), {signal: _location(signal.event) for signal in signals}
    scopes = {s: s.event.order.scope for s in signals if s.event.order and s.event.order.releases}
    signals = [signal for signal in signals if places[signal].fixed == place.fixed] or list(scopes) or signals
    # Flags for this GPU and flags for its peers are told apart by their scopes.
    if (order := wait.event.order) and order.acquires and order.scope in map(scopes.get, signals):
        signals = [signal for signal in signals if scopes.get(signal, order.scope) == order.scope]
    exact = [signal for signal in signals if places[signal].moved_by == place.moved_by]
    # An atomic whose old value is used claims a slot or a piece of work.
    used = {argument for value in wait.trace.values for argument in value.args} if exact else set()
    return [signal for signal in signals if signal in exact or signal.event.result not in used]


def protocols_of(kernels: Sequence[Kernel]) -> Iterator[Protocol]:
    single_warps = {kernel.views[0].trace for kernel in kernels if _is_one_warp(kernel)}
    return find_protocols([kernel.views[0].trace for kernel in kernels], single_warps)


def find_protocols(traces: Sequence[Trace], single_warps: Collection[Trace] = ()) -> Iterator[Protocol]:
    watched = {trace: [event for event in trace.events if _is_watched(event)] for trace in traces}
    for trace in (trace for trace in traces if watched[trace]):
        polls = spin_waits(trace)
        tickets = [step for event in watched[trace] if event not in polls and (step := _ticket(trace, event))]
        yield from (_judged([ticket], single_warps) for ticket in tickets)
        for poll in (poll for poll in polls if not _is_its_own_payload(trace, poll)):
            wait = Step(trace, poll, signals=False, waits=True)
            for others in ([trace], [other for other in traces if other is not trace and not spin_waits(other)]):
                signals = [
                    Step(other, event, signals=True, waits=False)
                    for other in others
                    for event in watched[other]
                    if event.effect is not Effect.LOAD and event not in polls and _same_place(wait, other, event)
                    if not (_is_reset(event, poll) or _is_peek(event) or _moves_a_vector(event))
                ]
                if signals:
                    yield _judged([*_without_bystanders(signals, wait), wait], single_warps)
                    break


def _is_one_warp(kernel: Kernel) -> bool:
    blocks = [math.prod(size.number or math.inf for size in launch.extents("block")) for launch in kernel.launches]
    return max(blocks, default=math.inf) <= barriers.WARP_SIZE


def _is_reset(event: Event, poll: Event) -> bool:
    cleared = (event.result and event.result.number == 0) or re.search(r"Exch\(.*,0u?\)$", event.syntax.compact)
    return bool(cleared) and poll.effect is not Effect.ATOMIC


def _is_peek(event: Event) -> bool:
    """An atomic that changes nothing, as a way to load."""
    return bool(re.search(r"CAS\w*\(.*,(\w+),\1\)$|atomic(?:Add|Or)\w*\(.*,0[uUlL]*\)$", event.syntax.compact))


def _ticket(trace: Trace, event: Event) -> Step | None:
    """An atomic count whose old value tells the last block to read what the others wrote."""
    if event.effect is not Effect.ATOMIC or not _COUNTS.search(event.syntax.text.partition("(%")[0][:60]):
        return None

    def sums(value: Value) -> Iterable[Value]:
        return (
            value.args if value.op in (Op.READ, Op.ASSIGN, Op.CAST, Op.ADD, Op.SUB, Op.MERGE, Op.MOD, Op.GUARD) else ()
        )

    tests = {
        value
        for value in trace.values
        if value.op is Op.COMPARE and value.data in ("==", "!=") and event.result in set(ancestors(value.args, sums))
        if all(side.number is None for side in value.args) or re.search("(?i)sub|dec", event.syntax.text)
    }
    later = trace.events[trace.events.index(event) + 1 :] if tests else []
    chosen = {c for e in later for c in e.conditions if c not in event.conditions}
    chosen = {condition for condition in chosen if not tests.isdisjoint(influences([condition.value]))}
    guarded = [other for other in later if not chosen.isdisjoint(other.conditions)]
    reads = any(other.effect is Effect.LOAD and _is_global(other) for other in guarded)
    return Step(trace, event, signals=True, waits=True, guarded=guarded) if reads else None


def _judged(steps: list[Step], single_warps: Collection[Trace]) -> Protocol:
    system = any(step.event.order and step.event.order.scope == "system" for step in steps)
    system |= any(re.search("peer|remote", name) for step in steps for name in _location(step.event).names)
    overwrites = any(
        e.effect is Effect.STORE for s in steps if s.waits and not s.guarded for e in _after(s) if _is_payload(e)
    )
    for step in steps:
        if step.signals:
            _judge_signal(step, system, overwrites, step.trace in single_warps)
        if step.waits and not _acquires(step, system):
            step.lacks.add("acquire")
    # Writes that no waiter seems to read are no finding, but a protocol that is mended anyway covers them too.
    is_read = (_reads(wait, write, s.trace) for s in steps for write in s.uncovered for wait in steps if wait.waits)
    if any(step.lacks for step in steps) or any(is_read):
        for step in (step for step in steps if step.uncovered):
            step.lacks.add("barrier")
    return Protocol(steps, system)


def _reads(wait: Step, write: Event, trace: Trace) -> bool:
    """Whether a waiter may read what was written. Another kernel's names say nothing, so it is taken to."""
    loads = (event for event in wait.trace.events if event.effect is not Effect.STORE and _is_global(event))
    written = _location(write).roots
    return wait.trace is not trace or any(written & _location(load).roots for load in loads)


def _is_payload(event: Event) -> bool:
    return _is_global(event) and (event.order is None or event.effect is not Effect.LOAD)


def _can_follow(first: Event, second: Event) -> bool:
    """False for two arms of one `if` or `#if`."""
    arms = {(c.statement, c.value): c.holds for c in first.conditions if c.encloses}
    if any(arms.get((c.statement, c.value), c.holds) != c.holds for c in second.conditions if c.encloses):
        return False
    groups = (
        {branch.group: branch for branch in first.syntax.branches} if first.syntax.file is second.syntax.file else {}
    )
    return all(groups.get(branch.group, branch) == branch for branch in second.syntax.branches)


def _after(step: Step) -> list[Event]:
    events = step.trace.events[step.trace.events.index(step.event) + 1 :]
    return list(step.guarded) or [event for event in events if _can_follow(step.event, event)]


def _reaches(event: Event, system: bool) -> bool:
    return event.order is not None and event.order.scope in (("system",) if system else ("system", "gpu"))


def _judge_signal(step: Step, system: bool, overwrites: bool, is_one_warp: bool) -> None:
    """`overwrites` is whether the waiter goes on to write, so that this block's reads have to be ordered too."""
    signal, events = step.event, step.trace.events
    earlier = [event for event in reversed(events[: events.index(signal)]) if _can_follow(event, signal)]
    place = _location(signal).roots
    writes = (e for e in earlier if _is_payload(e) and e.effect is not Effect.LOAD)
    # A tree of tickets clears each count for the next launch.
    plain = {e for e in earlier if e.order is None and not (step.guarded and e.result and e.result.number == 0)}
    payload = [e for e in writes if e in plain or place.isdisjoint(_location(e).roots)]
    last = next(iter(payload), None) or next((event for event in earlier if overwrites and _is_payload(event)), None)
    if last is None:
        return
    between = earlier[: earlier.index(last)] if last.effect is not Effect.LOAD else earlier
    fences = [e for e in between if e.effect is Effect.FENCE and e.order and e.order.releases and _reaches(e, system)]
    fenced = any(_is_passed(fence, fences, (signal, last)) for fence in fences)
    if not fenced and not (signal.order and signal.order.releases and _reaches(signal, system)):
        step.lacks.add("release")
    _judge_writers(step, payload, earlier, is_one_warp)


def _judge_writers(step: Step, writes: Sequence[Event], earlier: Sequence[Event], is_one_warp: bool) -> None:
    """A barrier has to lie between the signal and each write of a thread that does not signal. Latest come first."""
    signal, uncovered, in_warp = step.event, list[Event](), True
    for write in writes:
        between = earlier[: earlier.index(write)]
        if _is_held(list(filter(barriers.holds_block, between)), signal, write):
            continue
        if not (choosers := barriers.choosers(signal, write)):
            continue
        near = is_one_warp or barriers.share_a_warp(step.trace, signal, write)
        in_warp &= near
        step.in_warp = in_warp
        if not (near and _is_held(list(filter(barriers.holds_warp, between)), signal, write)):
            step.chooser = step.chooser or choosers[0]
            uncovered.append(write)
    step.uncovered = uncovered


def _is_held(found: Sequence[Event], signal: Event, write: Event) -> bool:
    return any(_is_passed(barrier, found, (signal, write)) for barrier in found)


def _is_passed(fence: Event, fences: Sequence[Event], path: Sequence[Event]) -> bool:
    """Whether the way from a write to its signal leads through this fence, or through its like in another arm."""
    shared = {c.value.syntax.compact for event in path for c in event.conditions if c.value.syntax}
    for condition in (c for c in fence.conditions if c.encloses and c.statement.kind == "if_statement"):
        own = condition.value.syntax and condition.value.syntax.compact not in shared
        arms = {c.holds for other in fences for c in other.conditions if c.value is condition.value}
        if own and len(arms) < 2 and is_variable(condition.value) and not thread_axes([condition.value]):
            return False
    taken = {branch for other in (*fences, *path) for branch in other.syntax.branches}
    groups = {branch.group for branch in fence.syntax.branches if all(branch not in e.syntax.branches for e in path)}
    alternatives = [[branch for branch in fence.syntax.file.branches if branch.group == group] for group in groups]
    in_helper = len(fence.calls) > len(path[0].calls)
    return in_helper or all(not arms[-1].condition and taken.issuperset(arms) for arms in alternatives)


def _acquires(step: Step, system: bool) -> bool:
    if step.event.order and step.event.order.acquires and _reaches(step.event, system):
        return True
    events = step.trace.events[step.trace.events.index(step.event) + 1 :]
    for event in (event for event in events if _can_follow(step.event, event)):
        # A relaxed poll is often followed by one acquiring load of its flag.
        orders = event.effect is Effect.FENCE or (_is_watched(event) and _same_place(step, step.trace, event))
        if orders and event.order and event.order.acquires and _reaches(event, system):
            return True
        # `atomic_ref(*flag)` names the flag without loading it.
        is_plain = event.order is None and not any(e.order and e.syntax.holds(event.syntax) for e in events)
        if is_plain and _is_global(event) and (not step.guarded or event in step.guarded):
            return False
    return True
