"""What a protocol lacks: a barrier, a release, an acquire and a barrier between each write and its read."""

import re
from collections.abc import Collection, Sequence
from itertools import takewhile

from codemods.core.ordering import Lack, Scope
from codemods.cuda import barriers
from codemods.cuda.dependence import influences, is_variable, thread_axes
from codemods.cuda.steps import (
    Location,
    Protocol,
    Step,
    after,
    before,
    can_run,
    following,
    is_for_a_peer,
    is_payload,
    is_watched,
    last_trips,
    location,
    same_place,
    scope_of,
    touches_global,
)
from codemods.cuda.values import Condition, Effect, Event, Op, Trace, Value, ancestors

_CLUSTERS = re.compile(r"__cluster_dims__|ClusterDimension|this_cluster|%cluster|cluster_(?:sync|rank)")
_MAY_HOLD = re.compile(r"(?i)sync|bar|wait")


def _needed_scope(steps: Sequence[Step]) -> Scope:
    for step in steps:
        place = location(step.event)
        for event in (e for e in step.trace.events if scope_of(e) is Scope.SYSTEM and is_watched(e)):
            other = location(event)
            if (other.roots, other.fixed, other.moved_by) == (place.roots, place.fixed, place.moved_by):
                return Scope.SYSTEM
    if any(is_for_a_peer(step.event) for step in steps):
        return Scope.SYSTEM
    in_cluster = all(scope_of(step.event) <= Scope.CLUSTER for step in steps)
    files = (function.syntax.file for step in steps for function in step.trace.functions)
    return Scope.CLUSTER if in_cluster and any(_CLUSTERS.search(file.bare) for file in files) else Scope.DEVICE


def judged(steps: list[Step], single_warps: Collection[Trace]) -> Protocol:
    scope = _needed_scope(steps)
    overwrites = any(
        e.effect is Effect.STORE for s in steps if s.waits and not s.guarded for e in after(s) if is_payload(e)
    )
    for step in steps:
        step.narrow = scope_of(step.event) < min(scope, Scope.DEVICE)
        if step.signals:
            _judge_signal(step, scope, overwrites, step.trace in single_warps)
            _judge_next_trip(step, [wait for wait in steps if not wait.signals], scope, step.trace in single_warps)
        step.skippable = not step.signals and _is_skippable(step, scope)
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
    loads = (event for event in wait.trace.events if event.effect is not Effect.STORE and touches_global(event))
    written = location(write).roots
    return wait.trace is not trace or any(written & location(load).roots for load in loads)


def _judge_signal(step: Step, scope: Scope, overwrites: bool, is_one_warp: bool) -> None:
    """`overwrites` is whether the waiter goes on to write, so that this block's reads have to be ordered too."""
    signal, earlier = step.event, before(step)
    place = location(signal).roots
    writes = (e for e in earlier if is_payload(e) and e.effect is not Effect.LOAD)
    # A tree of tickets clears each count for the next launch.
    plain = {e for e in earlier if e.order is None and not (step.guarded and e.result and e.result.number == 0)}
    polled = [members for poll in step.polls if (members := location(poll).members)]

    def is_a_flag(write: Location) -> bool:
        return not place.isdisjoint(write.roots) or write.members in polled

    payload = [e for e in writes if e in plain or not is_a_flag(location(e))]
    last = next(iter(payload), None) or next((event for event in earlier if overwrites and is_payload(event)), None)
    if last is None:
        return
    _judge_release(step, payload or [last], earlier, scope)
    # An atomic whose result decides on the signal, such as a ticket, is over before any thread signals.
    deciding = set(influences(condition.value for condition in signal.conditions))
    pending = [write for write in payload if write.effect is not Effect.ATOMIC or write.result not in deciding]
    _judge_writers(step, pending, earlier, is_one_warp)


def _judge_next_trip(step: Step, waits: Sequence[Step], scope: Scope, is_one_warp: bool) -> None:
    """A signal at the top of a loop tells of the last trip's writes, if the trip has none before it."""
    for earlier in last_trips(step):
        writes = [e for e in earlier if e.effect is Effect.STORE and e.order is None and touches_global(e)]
        if set(writes).isdisjoint(before(step)):
            payload = [write for write in writes if any(_reads(wait, write, step.trace) for wait in waits)]
            _judge_release(step, payload, earlier, scope)
            _judge_writers(step, payload, earlier, is_one_warp)


def _judge_release(step: Step, accesses: Sequence[Event], earlier: Sequence[Event], scope: Scope) -> None:
    order = step.event.order
    is_release = order and order.releases and (step.narrow or order.scope >= scope)
    if not (is_release or all(_is_released(access, step.event, earlier, scope) for access in accesses)):
        step.lacks.add(Lack.RELEASE)


def _is_released(access: Event, signal: Event, earlier: Sequence[Event], scope: Scope) -> bool:
    between = earlier[: earlier.index(access)] if access.effect is not Effect.LOAD else earlier
    fences = [e for e in between if e.effect is Effect.FENCE and e.order and e.order.releases and scope_of(e) >= scope]
    return _is_held(fences, signal, access)


def _judge_readers(wait: Step, signals: Sequence[Step], is_one_warp: bool) -> None:
    """A barrier has to lie between the wait and each read of the signaller's data by a thread that did not wait."""
    written = [
        (s.trace, location(e)) for s in signals for e in before(s) if is_payload(e) and e.effect is not Effect.LOAD
    ]
    passed: list[Event] = []
    for event in filter(can_run, after(wait)):
        passed.append(event)
        if event.effect is not Effect.LOAD or event.order or not touches_global(event):
            continue
        choosers = [
            c for c in barriers.choosers(wait.event, event) if c.statement.kind == "if_statement" and c.encloses
        ]
        if not choosers:
            continue
        place = location(event)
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
    signal, uncovered, in_warp = step.event, list(step.uncovered), step.in_warp or not step.uncovered
    for write in writes:
        between = earlier[: earlier.index(write)]
        if _is_held(barriers.after_writes(between), signal, write):
            continue
        if not (choosers := barriers.choosers(signal, write)):
            continue
        if _is_held([event for event in between if barriers.holds_role(event, write)], signal, write):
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


def _has_acquire(event: Event, scope: Scope) -> bool:
    return event.order is not None and event.order.acquires and event.order.scope >= scope


def _is_skippable(wait: Step, scope: Scope) -> bool:
    """As in `seen = load(flag); while (!seen) seen = load(flag);`. A helper that makes both loads is mended once."""
    loop = wait.event.loops[-1] if wait.event.loops else None
    if loop is None or loop.condition is None or loop.syntax.kind == "do_statement":
        return False
    tested = set(influences([loop.condition]))
    repeated = {event.syntax for event in wait.trace.events if loop in event.loops}
    outside = (event for event in before(wait) if event.syntax not in repeated)
    unordered = takewhile(lambda event: not _has_acquire(event, scope), outside)
    return any(is_watched(e) and e.result in tested and same_place(wait, wait.trace, e) for e in unordered)


def _acquires(step: Step, scope: Scope) -> bool:
    wait = step.event
    if not step.skippable and _has_acquire(wait, Scope.WARP if step.narrow else scope):
        return True
    events = following(step)
    fences: list[Event] = []
    for event in filter(can_run, events):
        # A relaxed poll is often followed by one acquiring load of its flag.
        orders = event.effect is Effect.FENCE or (is_watched(event) and same_place(step, step.trace, event))
        if orders and _has_acquire(event, scope):
            fences.append(event)
            on_success = wait.result in set(influences(c.value for c in event.conditions if c not in wait.conditions))
            if on_success or _is_held(fences, wait, wait):
                return True
        # `atomic_ref(*flag)` names the flag without loading it.
        is_plain = event.order is None and not any(e.order and e.syntax.holds(event.syntax) for e in events)
        is_data = is_plain and touches_global(event) and (not step.guarded or event in step.guarded)
        if is_data and not _is_held(fences, wait, event):
            return False
    return True
