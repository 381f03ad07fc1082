"""Atomics and volatile accesses that signal other blocks, and the waits that go with them."""

import math
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from codemods.core.ordering import Lack, Scope
from codemods.cuda import barriers
from codemods.cuda.analysis import Kernel
from codemods.cuda.dependence import decided, influences, is_variable, thread_axes, varies_with_block
from codemods.cuda.types import Kind
from codemods.cuda.values import Condition, Effect, Event, Op, Symbol, Trace, Value, ancestors, is_global, roots

_ACCESSES = (Effect.LOAD, Effect.STORE, Effect.ATOMIC)
_COPYING = (Op.READ, Op.ASSIGN, Op.MERGE, Op.ADDRESS, Op.CAST)
_COUNTS = re.compile(r"(?i)add|inc|sub|dec")
_ANOTHER_GPU = re.compile(r"(?i)peer|remote")
_CLUSTERS = re.compile(r"__cluster_dims__|ClusterDimension|this_cluster|%cluster|cluster_(?:sync|rank)")
_MAY_HOLD = re.compile(r"(?i)sync|bar|wait")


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


def _is_watched(event: Event) -> bool:
    return event.order is not None and _is_global(event) and _can_run(event)


def _can_run(event: Event) -> bool:
    """False in an arm that a template's argument turns off."""
    return all(decided(condition.value) in (None, condition.holds) for condition in event.conditions)


def _scope(event: Event) -> Scope:
    return event.order.scope if event.order else Scope.WARP


def _is_global(event: Event) -> bool:
    return event.effect in _ACCESSES and event.value is not None and is_global(event.value)


def spin_waits(trace: Trace) -> list[Event]:
    """The polls that may wait for another block."""
    return [poll for poll in _polls(trace) if _scope(poll) > Scope.BLOCK]


def _polls(trace: Trace) -> list[Event]:
    watched = (e for e in trace.events if e.effect is not Effect.STORE and _is_watched(e))
    return [e for e in watched if (e.order and e.order.blocks) or (e.loops and _is_spun_on(trace, e))]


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


def _lie_apart(first: _Location, second: _Location) -> bool:
    """Whether two offsets from one pointer are different words. `flags[i]` may be `flags[5]`."""
    settled, moving = sorted((first, second), key=lambda place: len(place.moved_by))
    if _summed(settled.fixed) == _summed(moving.fixed) or not settled.moved_by <= moving.moved_by:
        return False
    extra = set(settled.fixed) - set(moving.fixed)
    is_an_element = set(moving.fixed) < set(settled.fixed) and all(isinstance(part, int) for part in extra)
    return not (is_an_element and settled.moved_by < moving.moved_by)


def _summed(parts: Sequence[object]) -> Sequence[object]:
    numbers = [part for part in parts if isinstance(part, int)]
    return [sum(numbers)] if len(numbers) == len(parts) else parts


def _same_place(wait: Step, trace: Trace, signal: Event) -> bool:
    own, other = _location(wait.event), _location(signal)
    if _lie_apart(own, other):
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
    single_warps = {view.trace for kernel in kernels if _is_one_warp(kernel) for view in kernel.views}
    return find_protocols([trace for kernel in kernels for trace in _instances(kernel)], single_warps)


def _instances(kernel: Kernel) -> Iterable[Trace]:
    """One launch for each set of orders, fences and barriers that the kernel's arguments choose."""
    distinct: dict[object, Trace] = {}
    for trace in (view.trace for view in kernel.views):
        chosen = tuple((event.syntax, event.order) for event in trace.events if event.order and _can_run(event))
        distinct.setdefault(chosen, trace)
    return distinct.values()


def find_protocols(traces: Sequence[Trace], single_warps: Collection[Trace] = ()) -> Iterator[Protocol]:
    watched = {trace: [event for event in trace.events if _is_watched(event)] for trace in traces}
    polls = {trace: _polls(trace) for trace in traces}
    updates = {trace: [event for event in watched[trace] if event not in polls[trace]] for trace in traces}
    for trace in traces:
        tickets = (_ticket(trace, event) for event in updates[trace] if _scope(event) > Scope.BLOCK)
        yield from (_judged([ticket], single_warps) for ticket in tickets if ticket)
        for poll in (poll for poll in polls[trace] if not _is_its_own_payload(trace, poll)):
            wait = Step(trace, poll, signals=False, waits=True)
            # A kernel that waits on a flag of this name signals to itself.
            others = (t for t in traces if t is not trace and not any(_same_place(wait, t, p) for p in polls[t]))
            signals = (
                _signals(wait, trace, updates[trace])
                or [signal for other in others for signal in _signals(wait, other, updates[other])]
                or _signals_to_a_peer(wait, updates[trace], polls[trace])
            )
            if signals := [signal for signal in signals if _crosses_blocks(signal, wait)]:
                yield _judged([*_without_bystanders(signals, wait), wait], single_warps)


def _can_signal(event: Event, poll: Event) -> bool:
    return event.effect is not Effect.LOAD and not (_is_reset(event, poll) or _is_peek(event) or _moves_a_vector(event))


def _signals(wait: Step, trace: Trace, updates: Sequence[Event]) -> list[Step]:
    found = (event for event in updates if _can_signal(event, wait.event) and _same_place(wait, trace, event))
    return [Step(trace, event, signals=True, waits=False) for event in found]


def _signals_to_a_peer(wait: Step, updates: Sequence[Event], polls: Sequence[Event]) -> list[Step]:
    """Each GPU runs the same kernel, so the flag that one waits on is the one that another raises by another name."""
    trace = wait.trace
    waits = [Step(trace, poll, signals=False, waits=True) for poll in polls]
    used = {argument for value in trace.values for argument in value.args}
    raised = [
        Step(trace, event, signals=True, waits=False)
        for event in updates
        if _can_signal(event, wait.event) and _raises_a_flag(event)
        if _is_for_a_peer(event) or _is_for_a_peer(wait.event)
        if event.effect is Effect.STORE or event.result not in used
        if not any(_same_place(other, trace, event) for other in waits)
    ]
    flags = {root for step in (wait, *raised) for root in _location(step.event).roots}

    def is_data(event: Event) -> bool:
        return _is_payload(event) and flags.isdisjoint(_location(event).roots)

    # In a barrier between GPUs, a wait goes with the signal just before it.
    recent = set(takewhile(lambda event: not (is_data(event) and event.effect is Effect.STORE), _before(wait)))
    signals = [signal for signal in raised if signal.event in recent] or raised
    # A barrier that opens or closes a kernel passes no data.
    if not any(is_data(event) and event.effect is Effect.LOAD for event in _after(wait)):
        return []
    return [s for s in signals if any(is_data(event) and event.effect is not Effect.LOAD for event in _before(s))]


def _is_for_a_peer(event: Event) -> bool:
    return _scope(event) is Scope.SYSTEM or any(map(_ANOTHER_GPU.search, _location(event).names))


def _raises_a_flag(event: Event) -> bool:
    """As against sending data, adding to a sum or counting in a histogram."""
    moved_by = _location(event).moved_by
    is_picked_by_data = any(value.op is Op.LOAD for value in influences(moved_by))
    if is_picked_by_data or (event.result and event.result.type.kind in (Kind.FLOAT, Kind.STRUCT)):
        return False
    if event.effect is Effect.ATOMIC and not re.search("(?i)exch", event.syntax.text):
        return bool(re.search(r"[(,]1[uUlL]*[),;]|atomicInc", event.syntax.compact))
    return not thread_axes(moved_by) or bool(thread_axes(condition.value for condition in event.conditions))


def _crosses_blocks(signal: Step, wait: Step) -> bool:
    """Two accesses of block scope are taken at their word, unless they are shown to run in different blocks."""
    if max(_scope(signal.event), _scope(wait.event)) > Scope.BLOCK or signal.trace is not wait.trace:
        return True
    own = set(signal.event.conditions) ^ set(wait.event.conditions)
    tests = [c.value for c in own if c.statement.kind == "if_statement" and not thread_axes([c.value])]
    return any(part.op is Op.BUILTIN and varies_with_block([part], range(3)) for part in influences(tests))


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


def _needed_scope(steps: Sequence[Step]) -> Scope:
    for step in steps:
        place = _location(step.event)
        for event in (e for e in step.trace.events if _scope(e) is Scope.SYSTEM and _is_watched(e)):
            other = _location(event)
            if (other.roots, other.fixed, other.moved_by) == (place.roots, place.fixed, place.moved_by):
                return Scope.SYSTEM
    if any(_is_for_a_peer(step.event) for step in steps):
        return Scope.SYSTEM
    in_cluster = all(_scope(step.event) <= Scope.CLUSTER for step in steps)
    files = (function.syntax.file for step in steps for function in step.trace.functions)
    return Scope.CLUSTER if in_cluster and any(_CLUSTERS.search(file.bare) for file in files) else Scope.DEVICE


def _judged(steps: list[Step], single_warps: Collection[Trace]) -> Protocol:
    scope = _needed_scope(steps)
    overwrites = any(
        e.effect is Effect.STORE for s in steps if s.waits and not s.guarded for e in _after(s) if _is_payload(e)
    )
    for step in steps:
        step.narrow = _scope(step.event) < min(scope, Scope.DEVICE)
        if step.signals:
            _judge_signal(step, scope, overwrites, step.trace in single_warps)
        if step.waits and not _acquires(step, scope):
            step.lacks.add(Lack.ACQUIRE)
        if step.narrow and not step.lacks:
            step.only_narrow = True
            step.lacks.add(Lack.RELEASE if step.signals else Lack.ACQUIRE)
        if not step.signals:
            _judge_readers(step, [other for other in steps if other.signals], step.trace in single_warps)
    # Writes that no waiter seems to read are no finding, but a protocol that is mended anyway covers them too.
    is_read = (_reads(wait, write, s.trace) for s in steps for write in s.uncovered for wait in steps if wait.waits)
    if any(step.lacks for step in steps) or any(is_read):
        for step in (step for step in steps if step.uncovered):
            step.lacks.add(Lack.BARRIER_BEFORE)
    return Protocol(steps, scope)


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


def _before(step: Step) -> list[Event]:
    """Latest first."""
    events = step.trace.events[: step.trace.events.index(step.event)]
    return [event for event in reversed(events) if _can_follow(event, step.event) and _can_run(event)]


def _after(step: Step) -> list[Event]:
    events = step.trace.events[step.trace.events.index(step.event) + 1 :]
    return list(step.guarded) or [event for event in events if _can_follow(step.event, event)]


def _judge_signal(step: Step, scope: Scope, overwrites: bool, is_one_warp: bool) -> None:
    """`overwrites` is whether the waiter goes on to write, so that this block's reads have to be ordered too."""
    signal, earlier = step.event, _before(step)
    place = _location(signal).roots
    writes = (e for e in earlier if _is_payload(e) and e.effect is not Effect.LOAD)
    # A tree of tickets clears each count for the next launch.
    plain = {e for e in earlier if e.order is None and not (step.guarded and e.result and e.result.number == 0)}
    payload = [e for e in writes if e in plain or place.isdisjoint(_location(e).roots)]
    last = next(iter(payload), None) or next((event for event in earlier if overwrites and _is_payload(event)), None)
    if last is None:
        return
    is_release = signal.order and signal.order.releases and (step.narrow or signal.order.scope >= scope)
    if not (is_release or all(_is_released(access, signal, earlier, scope) for access in payload or [last])):
        step.lacks.add(Lack.RELEASE)
    # An atomic whose result decides on the signal, such as a ticket, is over before any thread signals.
    deciding = set(influences(condition.value for condition in signal.conditions))
    pending = [write for write in payload if write.effect is not Effect.ATOMIC or write.result not in deciding]
    _judge_writers(step, pending, earlier, is_one_warp)


def _is_released(access: Event, signal: Event, earlier: Sequence[Event], scope: Scope) -> bool:
    between = earlier[: earlier.index(access)] if access.effect is not Effect.LOAD else earlier
    fences = [e for e in between if e.effect is Effect.FENCE and e.order and e.order.releases and _scope(e) >= scope]
    return _is_held(fences, signal, access)


def _judge_readers(wait: Step, signals: Sequence[Step], is_one_warp: bool) -> None:
    """A barrier has to lie between the wait and each read of the signaller's data by a thread that did not wait."""
    written = [
        (s.trace, _location(e)) for s in signals for e in _before(s) if _is_payload(e) and e.effect is not Effect.LOAD
    ]
    passed: list[Event] = []
    for event in filter(_can_run, _after(wait)):
        passed.append(event)
        if event.effect is not Effect.LOAD or event.order or not _is_global(event):
            continue
        choosers = [
            c for c in barriers.choosers(wait.event, event) if c.statement.kind == "if_statement" and c.encloses
        ]
        if not choosers:
            continue
        place = _location(event)
        if not any(place.roots & w.roots if trace is wait.trace else place.names & w.names for trace, w in written):
            continue
        near = is_one_warp or barriers.share_a_warp(wait.trace, wait.event, event)
        holding = [e for e in passed if _may_hold_others(e) or (near and barriers.holds_warp(e))]
        if not _is_held(holding, wait.event, event) and not _uses_mbarriers(wait.trace):
            wait.waiter = choosers[0]
            wait.lacks.add(Lack.BARRIER_AFTER)
            return


def _may_hold_others(event: Event) -> bool:
    """Readers are often held by a named barrier or a library's, whose threads cannot be counted here."""
    if event.effect is Effect.UNKNOWN_CALL:
        return bool(_MAY_HOLD.search(event.syntax.text.partition("(")[0]))
    return event.effect is Effect.BARRIER and not barriers.holds_warp(event)


def _uses_mbarriers(trace: Trace) -> bool:
    return any("mbarrier" in function.syntax.text for function in trace.functions)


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


def _may_bypass(condition: Condition, fence: Event) -> bool:
    """Whether a test can send a whole block around a fence."""
    is_branch = condition.encloses and condition.statement.kind == "if_statement"
    if not (is_branch or barriers.skips_ahead(condition, fence)):
        return False
    return (is_variable(condition.value) or _is_carried(condition.value)) and not thread_axes([condition.value])


def _is_carried(value: Value) -> bool:
    return any(part.op is Op.CARRY for part in ancestors([value]))


def _is_under(event: Event, condition: Condition, fence: Event) -> bool:
    """Whether an event is behind the same test as a fence. One that changes with each trip is the same only in it."""
    spelled = condition.value.syntax
    if spelled is None or condition in event.conditions:
        return True
    if _is_carried(condition.value) and fence.loops[:1] != event.loops[:1]:
        return False
    alike = (c for c in event.conditions if c.value.syntax and c.value.syntax.compact == spelled.compact)
    return any(other.holds == condition.holds for other in alike)


def _is_passed(fence: Event, fences: Sequence[Event], path: Sequence[Event]) -> bool:
    """Whether the way from a write to its signal leads through this fence, or through its like in another arm."""
    for condition in (c for c in fence.conditions if _may_bypass(c, fence)):
        arms = {c.holds for other in fences for c in other.conditions if c.value is condition.value}
        if len(arms) < 2 and not any(_is_under(event, condition, fence) for event in path):
            return False
    taken = {branch for other in (*fences, *path) for branch in other.syntax.branches}
    groups = {branch.group for branch in fence.syntax.branches if all(branch not in e.syntax.branches for e in path)}
    alternatives = [[branch for branch in fence.syntax.file.branches if branch.group == group] for group in groups]
    in_helper = len(fence.calls) > len(path[0].calls)
    return in_helper or all(not arms[-1].condition and taken.issuperset(arms) for arms in alternatives)


def _acquires(step: Step, scope: Scope) -> bool:
    wait = step.event
    if wait.order and wait.order.acquires and (step.narrow or wait.order.scope >= scope):
        return True
    events = step.trace.events[step.trace.events.index(wait) + 1 :]
    fences: list[Event] = []
    for event in (event for event in events if _can_follow(wait, event) and _can_run(event)):
        # A relaxed poll is often followed by one acquiring load of its flag.
        orders = event.effect is Effect.FENCE or (_is_watched(event) and _same_place(step, step.trace, event))
        if orders and event.order and event.order.acquires and event.order.scope >= scope:
            fences.append(event)
            on_success = wait.result in set(influences(c.value for c in event.conditions if c not in wait.conditions))
            if on_success or _is_held(fences, wait, wait):
                return True
        # `atomic_ref(*flag)` names the flag without loading it.
        is_plain = event.order is None and not any(e.order and e.syntax.holds(event.syntax) for e in events)
        is_data = is_plain and _is_global(event) and (not step.guarded or event in step.guarded)
        if is_data and not _is_held(fences, wait, event):
            return False
    return True
