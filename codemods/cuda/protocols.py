"""Finding the atomics and volatile accesses that signal other blocks, and pairing them with their waits."""

import math
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import takewhile
from operator import eq, ge, gt, le, lt, ne

from codemods.core.ordering import Scope
from codemods.cuda import barriers
from codemods.cuda.analysis import Kernel
from codemods.cuda.dependence import influences, thread_axes
from codemods.cuda.judging import judged
from codemods.cuda.steps import (
    Protocol,
    Step,
    after,
    before,
    can_run,
    is_for_a_peer,
    is_payload,
    is_watched,
    location,
    same_place,
    scope_of,
    touches_global,
)
from codemods.cuda.types import Kind
from codemods.cuda.values import Effect, Event, Op, Trace, Value, ancestors, roots

__all__ = ["Protocol", "Step", "find_protocols", "protocols_of", "spin_waits"]

_COPYING = (Op.READ, Op.ASSIGN, Op.MERGE, Op.ADDRESS, Op.CAST)
_COMPARISONS = {"==": eq, "!=": ne, "<": lt, "<=": le, ">": gt, ">=": ge}
_COUNTS = re.compile(r"(?i)add|inc|sub|dec")


def spin_waits(trace: Trace) -> list[Event]:
    """The polls that may wait for another block."""
    return [poll for poll in _polls(trace) if scope_of(poll) > Scope.BLOCK]


def _polls(trace: Trace) -> list[Event]:
    watched = (e for e in trace.events if e.effect is not Effect.STORE and is_watched(e))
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
        or any(e.effect is Effect.STORE and touches_global(e) for e in inside)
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


def _without_bystanders(signals: list[Step], wait: Step) -> list[Step]:
    """One workspace often holds flags, counters and tables. The signals that are most like the wait are its own."""
    place, places = location(wait.event), {signal: location(signal.event) for signal in signals}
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
        chosen = tuple((event.syntax, event.order) for event in trace.events if event.order and can_run(event))
        distinct.setdefault(chosen, trace)
    return distinct.values()


def find_protocols(traces: Sequence[Trace], single_warps: Collection[Trace] = ()) -> Iterator[Protocol]:
    watched = {trace: [event for event in trace.events if is_watched(event)] for trace in traces}
    polls = {trace: _polls(trace) for trace in traces}
    updates = {trace: [event for event in watched[trace] if event not in polls[trace]] for trace in traces}
    for trace in traces:
        tickets = (_ticket(trace, event) for event in updates[trace] if scope_of(event) > Scope.BLOCK)
        yield from (judged([ticket], single_warps) for ticket in tickets if ticket)
        for poll in (poll for poll in polls[trace] if not _is_its_own_payload(trace, poll)):
            wait = Step(trace, poll, signals=False, waits=True)
            # A kernel that waits on a flag of this name signals to itself.
            others = (t for t in traces if t is not trace and not any(same_place(wait, t, p) for p in polls[t]))
            signals = (
                _signals(wait, trace, updates[trace])
                or [signal for other in others for signal in _signals(wait, other, updates[other])]
                or _signals_to_a_peer(wait, updates[trace], polls[trace])
            )
            if signals := [signal for signal in signals if _crosses_blocks(signal, wait)]:
                signals = [replace(signal, polls=polls[signal.trace]) for signal in signals]
                yield judged([*_without_bystanders(signals, wait), wait], single_warps)


def _can_signal(event: Event, trace: Trace, poll: Event) -> bool:
    if event.effect is Effect.LOAD or _is_peek(event) or _moves_a_vector(event):
        return False
    is_reset = _clears(event, trace) and poll.effect is not Effect.ATOMIC and not _ends_at_zero(poll)
    return not is_reset


def _signals(wait: Step, trace: Trace, updates: Sequence[Event]) -> list[Step]:
    found = (event for event in updates if _can_signal(event, trace, wait.event) and same_place(wait, trace, event))
    return [Step(trace, event, signals=True, waits=False) for event in found]


def _signals_to_a_peer(wait: Step, updates: Sequence[Event], polls: Sequence[Event]) -> list[Step]:
    """Each GPU runs the same kernel, so the flag that one waits on is the one that another raises by another name."""
    trace = wait.trace
    waits = [Step(trace, poll, signals=False, waits=True) for poll in polls]
    used = {argument for value in trace.values for argument in value.args}
    raised = [
        Step(trace, event, signals=True, waits=False)
        for event in updates
        if _can_signal(event, trace, wait.event) and _raises_a_flag(event)
        if _may_be_a_peer_s_copy(event, wait.event)
        if event.effect is Effect.STORE or event.result not in used
        if not any(same_place(other, trace, event) for other in waits)
    ]
    flags = {root for step in (wait, *raised) for root in location(step.event).roots}

    def is_data(event: Event) -> bool:
        if not is_payload(event):
            return False
        place = location(event)
        # One allocation often holds a struct of flags, and the data behind it.
        is_behind_flags = event.order is None and bool(location(wait.event).members) and not place.members
        return is_behind_flags or flags.isdisjoint(place.roots)

    # In a barrier between GPUs, a wait goes with the signal just before it.
    recent = set(takewhile(lambda event: not (is_data(event) and event.effect is Effect.STORE), before(wait)))
    signals = [signal for signal in raised if signal.event in recent] or raised
    # A barrier that opens or closes a kernel passes no data.
    if not any(is_data(event) and event.effect is Effect.LOAD for event in after(wait)):
        return []
    return [s for s in signals if any(is_data(event) and event.effect is not Effect.LOAD for event in before(s))]


def _may_be_a_peer_s_copy(signal: Event, poll: Event) -> bool:
    own, other = location(poll), location(signal)
    if own.is_another_member(other):
        return False
    assert signal.value is not None
    is_from_a_table = any(root.op is Op.LOAD for root in roots(signal.value))
    is_same_member = bool(own.members) and own.members == other.members
    return is_for_a_peer(signal) or is_for_a_peer(poll) or (is_from_a_table and is_same_member)


def _raises_a_flag(event: Event) -> bool:
    """As against sending data, adding to a sum or counting in a histogram."""
    moved_by = location(event).moved_by
    is_picked_by_data = any(value.op is Op.LOAD for value in influences(moved_by))
    if is_picked_by_data or (event.result and event.result.type.kind in (Kind.FLOAT, Kind.STRUCT)):
        return False
    if event.effect is Effect.ATOMIC and not re.search("(?i)exch", event.syntax.text):
        return bool(re.search(r"[(,]1[uUlL]*[),;]|atomicInc", event.syntax.compact))
    return not thread_axes(moved_by) or bool(thread_axes(condition.value for condition in event.conditions))


def _crosses_blocks(signal: Step, wait: Step) -> bool:
    """Two accesses of block scope are taken at their word, unless they are shown to run in different blocks."""
    if max(scope_of(signal.event), scope_of(wait.event)) > Scope.BLOCK or signal.trace is not wait.trace:
        return True
    own = set(signal.event.conditions) ^ set(wait.event.conditions)
    tests = [c.value for c in own if c.statement.kind == "if_statement" and not thread_axes([c.value])]
    return any(part.op is Op.BUILTIN and part.data[0] == "blockIdx" for part in influences(tests))


def _is_one_warp(kernel: Kernel) -> bool:
    blocks = [math.prod(size.number or math.inf for size in launch.extents("block")) for launch in kernel.launches]
    return max(blocks, default=math.inf) <= barriers.WARP_SIZE


def _clears(event: Event, trace: Trace) -> bool:
    if event.effect is Effect.STORE:
        return event.result is not None and event.result.number == 0
    arguments = event.syntax.get("arguments")
    if not (arguments and event.result and "atomicExch" in event.syntax["function"].text):
        return False
    earlier = reversed(trace.values[: trace.values.index(event.result)])
    return next((value.number for value in earlier if value.syntax == arguments.children[-1]), None) == 0


def _ends_at_zero(poll: Event) -> bool:
    """Whether a zero ends the wait, or may."""
    if poll.order and poll.order.blocks:
        return True
    if (condition := poll.loops[-1].condition) is None:
        return False
    test = condition.origin
    if test.op is not Op.COMPARE:
        return test.op in (Op.LOAD, Op.MERGE, Op.CARRY)
    bound = test.args[1].number
    return bound is not None and not _COMPARISONS[test.data](0, bound)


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
    reads = any(other.effect is Effect.LOAD and touches_global(other) for other in guarded)
    return Step(trace, event, signals=True, waits=True, guarded=guarded) if reads else None
