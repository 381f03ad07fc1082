"""Signalling between a kernel's blocks: a flag and its spin-wait, a lock, or a last-block counter.

Sums, histograms, slot tickets and resets use atomics too, but publish nothing, and are no part of this.
"""

import ast
import math
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum

from codemods.core.ordering import Lack, Scope
from codemods.triton.analysis import Kernel
from codemods.triton.atomics import PLAIN, Paths, option, shape
from codemods.triton.values import Access, Op, Value, ancestors, before_loads

_FLAG_NAME = re.compile(r"(?i)flag|signal|ready|barrier|semaphore")
_SETS = ("store", "atomic_store", "atomic_xchg")
_WAITS_IN_ASSEMBLY = re.compile(r"(?s)^(?=.*\b(?:bra|s_cbranch\w+)\b).*\b(?:ld|atom|\w+_load\w*)\b|barrier\.cluster")


class Kind(Enum):
    FLAG = "flag"
    LOCK = "lock"
    COUNTER = "last-block counter"


@dataclass(frozen=True)
class Step:
    """One access of a protocol, and the ordering that it needs."""

    access: Access
    kind: Kind
    needs: frozenset[Lack]
    lacks: frozenset[Lack]
    scope: Scope
    """The scope that a patch gives it."""
    too_narrow: bool
    remote: bool
    """Its partner is in another kernel, or reaches the flag under another name."""

    @property
    def is_faulty(self) -> bool:
        return bool(self.lacks) or self.too_narrow


@dataclass(frozen=True)
class Wait:
    test: Value
    polls: tuple[Access, ...]

    @property
    def takes_lock(self) -> bool:
        poll = self.polls[-1]
        swaps = poll.kind == "atomic_cas" and poll.operands[0].number != poll.operands[1].number
        return swaps or poll.kind == "atomic_xchg"


def _data_inputs(value: Value) -> tuple[Value, ...]:
    return value.args[1:] if value.op is Op.MERGE else before_loads(value)


def spin_waits(kernel: Kernel) -> list[Wait]:
    """Loops that read one address until another block changes it."""
    waits = [Wait(a.result, (a,)) for a in kernel.flow.accesses if a.kind == "atomic_poll" and a.result]
    for test in kernel.flow.while_tests:
        sources = ancestors([test], before_loads)
        changing = {value for value in kernel.flow.values if value.op is Op.CARRIED and value.data is test}
        reads: list[Access] = [value.data for value in sources if value.op is Op.LOAD]
        assert test.syntax is not None
        in_test = set(ast.walk(test.syntax))
        repeated = [a for a in reads if a.result and (a.result.syntax in in_test or (test, True) in a.guard)]
        # A search moves its address, a retry its operands, and a counted loop compares with its own counter.
        polls = [a for a in repeated if changing.isdisjoint(ancestors([a.address, *a.operands]))]
        ordered = [a for a in polls if a.kind != "load" or option(a, "volatile")]
        # A plain load only counts where the loop does nothing else, since most such loops compute their own end.
        inside = [a for a in kernel.flow.accesses if (test, True) in a.guard]
        counts = any(not any(s.op is Op.LOAD for s in ancestors([v], before_loads)) for v in changing)
        bare = len(polls) == 1 and not polls[0].address.vector and set(inside) <= set(polls) and not counts
        if polls := ordered or (polls if bare and all(a.guard[-1][0] is test for a in inside) else []):
            earlier = [a for a in reads if a not in repeated and shape(a.address) == shape(polls[0].address)]
            waits.append(Wait(test, (*earlier, *polls)))
    return waits


def may_wait(kernel: Kernel) -> bool:
    """Whether a block may wait for another, also in ways that `spin_waits` cannot take apart."""
    if spin_waits(kernel):
        return True
    if any(isinstance(v.data, str) and _WAITS_IN_ASSEMBLY.search(v.data) for v in kernel.flow.values):
        return True
    tested = ancestors(kernel.flow.while_tests, before_loads)
    if any(value.op is Op.OPAQUE and str(value.data).startswith(("atomic_", "inline_asm")) for value in tested):
        return True
    return any(value.op is Op.LOAD and value.data.kind == "atomic_load" for value in tested)


def protocol_steps(kernel: Kernel, shared: Mapping[str, Scope] | None = None) -> list[Step]:
    """`shared` has the parameters that some kernel spins on, each with the widest scope of any atomic on it."""
    may_signal = any(access.kind in ("atomic_add", "atomic_poll") for access in kernel.flow.accesses)
    if not (shared or kernel.flow.while_tests or may_signal):
        return []
    reader = _Reader(kernel, shared or {})
    return [*reader.waits_and_signals(), *reader.counters()]


def widest_scopes(kernel: Kernel) -> dict[str, Scope]:
    """For each parameter that has atomics, the widest scope that one of them is sure to have."""
    return _Reader(kernel, {}).widest_scopes()


class _Reader:
    def __init__(self, kernel: Kernel, shared: Mapping[str, Scope]) -> None:
        self.kernel, self.flow, self.paths, self.shared = kernel, kernel.flow, Paths(kernel), shared
        self.accesses = [a for a in self.flow.accesses if a.result and isinstance(a.result.syntax, ast.Call)]

    def widest_scopes(self) -> dict[str, Scope]:
        atomics = (access for access in self.accesses if access.kind not in PLAIN)
        pairs = ((min(self.paths.scopes(access)), name) for access in atomics for name in self._tensors(access))
        return {name: scope for scope, name in sorted(pairs)}

    def _tensors(self, access: Access) -> list[str]:
        return self.kernel.addresses.bases(access.address)

    def _is_used(self, access: Access) -> bool:
        return bool(access.result and self.flow.users[access.result])

    def _place(self, access: Access) -> tuple[object, ...]:
        """A tensor, and a fixed slot in it, as in `scratch + 2`."""
        address = access.address.origin
        slot = address.args[1].number if address.op is Op.ADD else None
        return *self._tensors(access), slot or 0

    def _may_meet(self, first: Access, second: Access) -> bool:
        """Whether two programs can reach one element through these addresses."""
        if self._tensors(first) != self._tensors(second):
            return False
        (start, step), (other_start, other_step) = (_elements(a.address, self._tensors(a)) for a in (first, second))
        common = math.gcd(step, other_step)
        return (start - other_start) % common == 0 if common else start == other_start

    def _payload(self, signal: Access) -> list[Access]:
        """The writes that can come before a signal. One from the last trip counts if the kernel reads it back."""
        others = (a for a in self.accesses if a.writes and (a.address.vector or self._place(a) != self._place(signal)))
        read = {name for access in self.accesses if access.kind == "load" for name in self._tensors(access)}
        return [
            write
            for write in others
            if self.paths.precedes(write, signal)
            or (write is not signal and self.paths.shared_loops(write, signal) and read & set(self._tensors(write)))
        ]

    def _guarded(self, poll: Access) -> list[Access]:
        """The accesses to data that come after a wait."""
        later = (access for access in self.accesses if self.paths.precedes(poll, access))
        return [access for access in later if self._place(access) != self._place(poll) or _is_tile_load(access)]

    def _step(
        self, access: Access, kind: Kind, needs: set[Lack], has: set[Lack], partners: Sequence[Access] | None
    ) -> Step:
        """`partners` are the flag's other accesses here, or None if its other side is elsewhere."""
        paths, own = self.paths, self.paths.scopes(access)
        near = [a for a in self.accesses if self._tensors(a) == self._tensors(access)]
        others = [min(paths.scopes(other)) for other in (*near, *(partners or ()))]
        others += [self.shared[name] for name in self._tensors(access) if name in self.shared]
        remote = partners is None or any(self._tensors(other) != self._tensors(access) for other in partners)
        scope = max(Scope.DEVICE, *own, *others)
        if access.kind in PLAIN and remote:
            # A volatile access is seen by the whole system, and a partner elsewhere may be on another GPU.
            scope = Scope.SYSTEM
        reach = max(Scope.DEVICE, *others) if remote else Scope.DEVICE
        too_narrow = access.kind not in PLAIN and min(own) < reach and not paths.manages_caches
        lacks = needs - has - paths.order(access)
        return Step(access, kind, frozenset(needs), frozenset(lacks), scope, too_narrow, remote)

    def _signal(self, signal: Access, kind: Kind, partners: Sequence[Access] | None) -> Step:
        paths, payload = self.paths, self._payload(signal)
        needs, has = {Lack.RELEASE}, set()
        fences = paths.fences(Lack.RELEASE)
        if signal.kind not in PLAIN and all(paths.passes(write, signal, fences) for write in payload):
            has.add(Lack.RELEASE)
        # One thread runs a scalar atomic, and it publishes what all of them wrote.
        wide = [write for write in payload if write.address.vector or write.mask is not None]
        if wide and not signal.address.vector:
            needs.add(Lack.BARRIER_BEFORE)
        automatic = paths.adds_barriers and (Lack.RELEASE in paths.order(signal) or not has)
        if automatic or all(paths.passes(write, signal, paths.barriers) for write in wide):
            has.add(Lack.BARRIER_BEFORE)
        return self._step(signal, kind, needs, has, partners)

    def _acquires(self, polls: Sequence[Access], kind: Kind, partners: Sequence[Access] | None) -> list[Step]:
        """Relaxed polls followed by one acquire, before any data is read, are right and cheaper."""
        paths, last = self.paths, polls[-1]
        guarded = [access for access in self._guarded(last) if access not in (partners or ())]
        loads = [access for access in guarded if access.kind == "load"] or guarded
        steps = [self._step(poll, kind, {Lack.ACQUIRE}, set(), partners) for poll in polls if poll in self.accesses]
        if not any(step.lacks for step in steps):
            return steps if guarded else []
        if all(paths.passes(last, load, paths.fences(Lack.ACQUIRE)) for load in loads):
            return []
        for again in self.accesses:
            acquires = again.kind not in PLAIN and Lack.ACQUIRE in paths.order(again)
            # An acquire of a word beside the flag empties the same caches, and cannot be folded into the polls.
            on_the_flag = acquires and self._tensors(again) == self._tensors(last)
            if on_the_flag and again.result and all(paths.passes(last, load, [again.result]) for load in loads):
                # Triton shares a result that is used through a barrier. Otherwise the other threads run ahead.
                held = self._is_used(again) or paths.adds_barriers
                held = held or all(paths.passes(again, load, paths.barriers) for load in loads)
                needs = {Lack.ACQUIRE, Lack.BARRIER_AFTER}
                return [self._step(again, kind, needs, {Lack.BARRIER_AFTER} if held else set(), partners)]
        return steps

    def _is_on_a_flag(self, wait: Wait) -> bool:
        """Where the polled value is itself the data, as in a Lamport buffer, there is nothing else to order."""
        if wait.polls[-1].kind == "atomic_poll":
            return True
        used = ancestors(
            (v for a in self.accesses if a not in wait.polls for v in (a.address, *a.operands)), _data_inputs
        )
        one_place = len({shape(poll.address) for poll in wait.polls}) == 1
        return one_place and not wait.polls[-1].address.vector and not {poll.result for poll in wait.polls} & set(used)

    def _is_private(self, accesses: Sequence[Access]) -> bool:
        """Whether each block has a flag of its own, and says so by its scope."""
        sources = {value.op for value in ancestors([accesses[0].address])}
        own_slot = Op.PID in sources and sources.isdisjoint({Op.DIV, Op.MOD, Op.SHR, Op.AND, Op.LOAD})
        one_place = len(accesses) > 1 and len({shape(access.address) for access in accesses}) == 1
        return own_slot and one_place and all(self.paths.scopes(access) == {Scope.BLOCK} for access in accesses)

    def _signals_for(self, wait: Wait, writes: Sequence[Access]) -> list[Access]:
        poll, own = wait.polls[-1], set(ancestors([wait.test], before_loads))
        # An addition whose result steers something other than this wait is a ticket, or a count of its own.
        ending = [
            write
            for write in writes
            if _ends(wait, write)
            and (write.kind != "atomic_add" or write.result in own or not self._is_used(write))
            and (not write.address.vector or write.kind != "store")
        ]
        near = [write for write in ending if self._place(write) == self._place(poll)]
        if wait.takes_lock:
            held = [write for write in near if self.paths.precedes(poll, write)]
            return [write for write in held if shape(write.address) == shape(poll.address)] or held[-1:]
        marks = [write for write in ending if write.kind != "store" or write.operands[-1].number is not None]
        return (
            near
            or [write for write in marks if self._may_meet(write, poll)]
            or [write for write in ending if self._is_to_a_peer(write, poll)]
        )

    def _is_to_a_peer(self, write: Access, poll: Access) -> bool:
        """Whether a write may be to the polled flag, as another GPU or another parameter has it."""
        tensors = self._tensors(write)
        if tensors == self._tensors(poll) or self._is_used(write) or write.address.vector:
            return False
        if any(not access.writes and self._tensors(access) == tensors for access in self.accesses):
            return False
        if {key for name in tensors for key in passed_as(self.kernel, name)} & {
            key for name in self._tensors(poll) for key in passed_as(self.kernel, name)
        }:
            return True
        is_atomic_set = write.kind in ("atomic_store", "atomic_xchg")
        return is_atomic_set or self.paths.scopes(write) == {Scope.SYSTEM} or any(map(_FLAG_NAME.search, tensors))

    def waits_and_signals(self) -> Iterator[Step]:
        waits = spin_waits(self.kernel)
        polls = {poll for wait in waits for poll in wait.polls}
        writes = [access for access in self.accesses if access.writes and access not in polls and self._payload(access)]
        paired: set[Access] = set()
        for wait in filter(self._is_on_a_flag, waits):
            kind, signals = Kind.LOCK if wait.takes_lock else Kind.FLAG, self._signals_for(wait, writes)
            paired.update(signals)
            if kind is Kind.FLAG and self._is_private([*wait.polls, *signals]):
                continue
            known = [poll for poll in wait.polls if poll in self.accesses]
            yield from (self._signal(signal, kind, known) for signal in signals)
            yield from self._acquires(wait.polls, kind, signals or None)
        local = {name for poll in polls for name in self._tensors(poll)}
        for access in writes:
            named = any(name in self.shared and name not in local for name in self._tensors(access))
            announces = not self._is_used(access) and not access.address.vector and access.operands[-1].number != 0
            if named and announces and access not in paired:
                yield self._signal(access, Kind.FLAG, None)

    def counters(self) -> Iterator[Step]:
        for arrival in self.accesses:
            if arrival.kind != "atomic_add" or arrival.address.vector or not _is_step(arrival.operands[0]):
                continue
            written = {name for access in self._payload(arrival) for name in self._tensors(access)}
            if not any(written & set(self._tensors(read)) and self._gathers(read, arrival) for read in self.accesses):
                continue
            signal = self._signal(arrival, Kind.COUNTER, ())
            for wait in self._acquires([arrival], Kind.COUNTER, ()):
                if wait.access is arrival:
                    signal = replace(signal, needs=signal.needs | wait.needs, lacks=signal.lacks | wait.lacks)
                else:
                    yield wait
            yield signal

    def _gathers(self, read: Access, arrival: Access) -> bool:
        """Whether the count decides that this block reads, though not where."""
        conditions = [*(test for test, _ in read.guard), *filter(None, [read.mask])]
        tests = (v for v in ancestors(conditions, before_loads) if v.op is Op.COMPARE and not v.vector)
        picked = any(arrival.result in ancestors([test], before_loads) for test in tests)
        is_read = not read.writes or (read.kind != "store" and self._is_used(read))
        return is_read and picked and arrival.result not in ancestors([read.address], before_loads)


def passed_as(kernel: Kernel, parameter: str) -> set[object]:
    """The host's tensors that a parameter is given. Two parameters that share one are two names for it."""
    given = ((launch.site, launch.arguments[parameter].origin) for launch in kernel.launches)
    return {(site.scope, value.data.key) for site, value in given if site and value.op is Op.SYMBOL}


def _elements(value: Value, tensors: Sequence[str]) -> tuple[int, int]:
    """The elements that an address can reach, as a start and a step: `flags + 2 * pid + 1` gives (1, 2)."""
    value = value.origin
    if value.number is not None or (value.op is Op.PARAM and value.data in tensors):
        return value.number or 0, 0
    if value.op not in (Op.ADD, Op.SUB, Op.MUL):
        return 0, 1
    (a, a_step), (b, b_step) = (_elements(arg, tensors) for arg in value.args)
    if value.op is Op.MUL:
        return a * b, math.gcd(a * b_step, b * a_step, a_step * b_step)
    return a + b if value.op is Op.ADD else a - b, math.gcd(a_step, b_step)


def _is_tile_load(access: Access) -> bool:
    return access.kind == "load" and access.address.vector


def _is_step(amount: Value) -> bool:
    """An arrival adds a constant. Adding zero only reads."""
    return amount.origin.op is Op.CONST and bool(amount.origin.data)


def _ends(wait: Wait, write: Access) -> bool:
    """Whether a write can let the waiter go. One that cannot is a reset, or adds zero to read."""
    written, test, poll = write.operands[-1].number, wait.test.origin, wait.polls[-1]
    if written is None or write.kind not in _SETS:
        return write.kind != "atomic_add" or written != 0
    if wait.takes_lock:
        return written != poll.operands[-1].number
    if poll.kind == "atomic_poll" and poll.operands and poll.operands[0].number is not None:
        return written == poll.operands[0].number
    if (
        test.op is Op.COMPARE
        and test.args[1].number is not None
        and test.data in (operator.eq, operator.ne, operator.lt)
    ):
        return not test.data(written, test.args[1].number)
    return written != 0
