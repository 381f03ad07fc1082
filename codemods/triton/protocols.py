"""Signalling between a kernel's blocks: a flag and its spin-wait, a lock, or a last-block counter.

Sums, histograms, slot tickets and resets use atomics too, but publish nothing, and are no part of this.
"""

import ast
import operator
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from enum import Enum
from functools import cached_property

from codemods.triton.analysis import Kernel
from codemods.triton.values import Access, Op, Value, ancestors, before_loads

_FENCE = re.compile(r"\.acquire|\.acq_rel|fence\.|membar")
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
    acquires: bool = False
    releases: bool = False
    covers_block: bool = False
    """It is run by one thread and publishes what all of them wrote, so a barrier has to come first."""
    has_barrier: bool = False
    remote: bool = False
    """Its partner is in another kernel."""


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
    waits = []
    for test in kernel.flow.while_tests:
        sources = ancestors([test], before_loads)
        changing = {value for value in kernel.flow.values if value.op is Op.CARRIED and value.data is test}
        reads: list[Access] = [value.data for value in sources if value.op is Op.LOAD]
        assert test.syntax is not None
        in_test = set(ast.walk(test.syntax))
        repeated = [a for a in reads if a.result and (a.result.syntax in in_test or (test, True) in a.guard)]
        # A search moves its address, a retry its operands, and a counted loop compares with its own counter.
        polls = [a for a in repeated if changing.isdisjoint(ancestors([a.address, *a.operands]))]
        ordered = [a for a in polls if a.writes or option(a, "volatile")]
        # A plain load only counts where the loop does nothing else, since most such loops compute their own end.
        inside = [a for a in kernel.flow.accesses if (test, True) in a.guard]
        counts = any(not any(s.op is Op.LOAD for s in ancestors([v], before_loads)) for v in changing)
        bare = len(polls) == 1 and not polls[0].address.vector and set(inside) <= set(polls) and not counts
        if polls := ordered or (polls if bare and all(a.guard[-1][0] is test for a in inside) else []):
            earlier = [a for a in reads if a not in repeated and _shape(a.address) == _shape(polls[0].address)]
            waits.append(Wait(test, (*earlier, *polls)))
    return waits


def may_wait(kernel: Kernel) -> bool:
    """Whether a block may wait for another, also in ways that `spin_waits` cannot take apart."""
    if spin_waits(kernel) or any(access.kind == "atomic_poll" for access in kernel.flow.accesses):
        return True
    if any(isinstance(v.data, str) and _WAITS_IN_ASSEMBLY.search(v.data) for v in kernel.flow.values):
        return True
    tested = ancestors(kernel.flow.while_tests, before_loads)
    if any(value.op is Op.OPAQUE and str(value.data).startswith(("atomic_", "inline_asm")) for value in tested):
        return True
    return any(value.op is Op.LOAD and value.data.kind == "atomic_load" for value in tested)


def call_of(access: Access) -> ast.Call:
    assert access.result is not None and isinstance(access.result.syntax, ast.Call)
    return access.result.syntax


def option(access: Access, name: str) -> ast.expr | None:
    """`sem`, `scope`, `mask` or `volatile`, by keyword or by position."""
    order = {"load": ("mask",), "store": ("", "mask"), "atomic_cas": ("", "", "sem", "scope")}
    call = call_of(access)
    positional = dict(zip(order.get(access.kind, ("", "mask", "sem", "scope")), call.args[1:], strict=False))
    return next((keyword.value for keyword in call.keywords if keyword.arg == name), positional.get(name))


def protocol_steps(kernel: Kernel, awaited_elsewhere: Collection[str] = ()) -> list[Step]:
    """`awaited_elsewhere` names the parameters that other kernels of the module spin on."""
    if not (awaited_elsewhere or kernel.flow.while_tests or any(a.kind == "atomic_add" for a in kernel.flow.accesses)):
        return []
    reader = _Reader(kernel)
    steps = [*reader.waits_and_signals(awaited_elsewhere), *reader.counters()]
    # A scope of one block is a choice, and says that no other block takes part.
    return [step for step in steps if getattr(option(step.access, "scope"), "value", None) != "cta"]


class _Reader:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.flow = kernel, kernel.flow
        self.accesses = [a for a in self.flow.accesses if a.result and isinstance(a.result.syntax, ast.Call)]

    @cached_property
    def _position(self) -> dict[Value | None, int]:
        return {value: position for position, value in enumerate(self.flow.values)}

    def _precedes(self, first: Access, second: Access) -> bool:
        compatible = not any((test, not holds) in second.guard for test, holds in first.guard)
        return compatible and self._position[first.result] < self._position[second.result]

    def _place(self, access: Access) -> tuple[object, ...]:
        """A tensor, and a fixed slot in it, as in `scratch + 2`."""
        address = access.address.origin
        slot = address.args[1].number if address.op is Op.ADD else None
        return *self.kernel.addresses.bases(access.address), slot or 0

    def _payload(self, signal: Access) -> list[Access]:
        others = (a for a in self.accesses if a.writes and (a.address.vector or self._place(a) != self._place(signal)))
        return [access for access in others if self._precedes(access, signal)]

    def _release(self, signal: Access, kind: Kind, acquires: bool = False, remote: bool = False) -> Step:
        wide = [a for a in self._payload(signal) if a.address.vector or a.mask is not None]
        since = max((self._position[access.result] for access in wide), default=0)
        between = self.flow.values[since : self._position[signal.result]]
        barriers = (
            v for v in between if v.op in (Op.OPAQUE, Op.CONST) and isinstance(v.data, str) and _is_barrier(v.data)
        )
        fenced = any(all(c in signal.guard or c[0].constexpr for c in barrier.guard) for barrier in barriers)
        return Step(signal, kind, acquires, True, bool(wide) and not signal.address.vector, fenced, remote)

    def _is_on_a_flag(self, wait: Wait) -> bool:
        """Where the polled value is itself the data, as in a Lamport buffer, there is nothing else to order."""
        used = ancestors(
            (v for a in self.accesses if a not in wait.polls for v in (a.address, *a.operands)), _data_inputs
        )
        one_place = len({_shape(poll.address) for poll in wait.polls}) == 1
        return one_place and not wait.polls[-1].address.vector and not {poll.result for poll in wait.polls} & set(used)

    def _acquired_after(self, access: Access) -> bool:
        """Relaxed polls followed by one acquire, before any data is read, are right and cheaper."""
        for value in self.flow.values[self._position[access.result] + 1 :]:
            if value.op is Op.CONST and isinstance(value.data, str) and _FENCE.search(value.data):
                return True
            if value.op is Op.LOAD and value.data in self.accesses:
                if getattr(option(value.data, "sem"), "value", None) in ("acquire", "acq_rel"):
                    return True
                if value.data.kind == "load":
                    return False
        return False

    def waits_and_signals(self, awaited_elsewhere: Collection[str]) -> Iterator[Step]:
        waits = spin_waits(self.kernel)
        polls = {poll for wait in waits for poll in wait.polls}
        writes = [access for access in self.accesses if access.writes and access not in polls and self._payload(access)]
        for wait in filter(self._is_on_a_flag, waits):
            poll, kind = wait.polls[-1], Kind.LOCK if wait.takes_lock else Kind.FLAG
            near = [access for access in writes if self._place(access) == self._place(poll) and _ends(wait, access)]
            # An addition whose result steers something other than this wait is a ticket, or a count of its own.
            own = set(ancestors([wait.test], before_loads))
            near = [
                a
                for a in near
                if a.kind != "atomic_add" or a.result in own or not self.flow.users[a.result or a.address]
            ]
            if kind is Kind.LOCK:
                held = [access for access in near if self._precedes(poll, access)]
                near = [access for access in held if _shape(access.address) == _shape(poll.address)] or held[-1:]
            signals = [access for access in near if not access.address.vector or access.kind != "store"]
            yield from (self._release(signal, kind) for signal in signals)
            guards = any(self._precedes(poll, a) and self._place(a) != self._place(poll) for a in self.accesses)
            if guards and not self._acquired_after(poll):
                yield from (
                    Step(access, kind, acquires=True, remote=not signals)
                    for access in wait.polls
                    if access in self.accesses
                )
        local = {name for poll in polls for name in self.kernel.addresses.bases(poll.address)}
        for access in writes:
            named = any(n in awaited_elsewhere and n not in local for n in self.kernel.addresses.bases(access.address))
            answered = access.result and self.flow.users[access.result]
            if named and not answered and not access.address.vector and access.operands[-1].number != 0:
                yield self._release(access, Kind.FLAG, remote=True)

    def counters(self) -> Iterator[Step]:
        for arrival in self.accesses:
            if arrival.kind != "atomic_add" or arrival.address.vector or not _is_step(arrival.operands[0]):
                continue
            written = {
                name for access in self._payload(arrival) for name in self.kernel.addresses.bases(access.address)
            }
            for read in self.accesses if written else ():
                conditions = [*(test for test, _ in read.guard), *filter(None, [read.mask])]
                tests = (v for v in ancestors(conditions, before_loads) if v.op is Op.COMPARE and not v.vector)
                picked = any(arrival.result in ancestors([test], before_loads) for test in tests)
                ticket = arrival.result in ancestors([read.address], before_loads)
                gathers = read.kind == "load" or (read.kind != "store" and self.flow.users[read.result or read.address])
                if gathers and picked and not ticket and written & set(self.kernel.addresses.bases(read.address)):
                    yield self._release(arrival, Kind.COUNTER, acquires=not self._acquired_after(arrival))
                    break


def _is_step(amount: Value) -> bool:
    """An arrival adds a constant. Adding zero only reads."""
    return amount.origin.op is Op.CONST and bool(amount.origin.data)


def _is_barrier(text: str) -> bool:
    return text.endswith("barrier") or "bar.sync" in text or "s_barrier" in text


def _shape(value: Value) -> object:
    """Equal for two spellings of one address."""
    value = value.origin
    return (value.op, *map(_shape, value.args)) if value.op in (Op.ADD, Op.MUL) else value.number or value


def _ends(wait: Wait, write: Access) -> bool:
    """Whether a write can let the waiter go. One that cannot is a reset."""
    written, test = write.operands[-1].number, wait.test.origin
    if written is None or write.kind not in ("store", "atomic_xchg"):
        return True
    if wait.takes_lock:
        return written != wait.polls[-1].operands[-1].number
    if (
        test.op is Op.COMPARE
        and test.args[1].number is not None
        and test.data in (operator.eq, operator.ne, operator.lt)
    ):
        return not test.data(written, test.args[1].number)
    return written != 0
