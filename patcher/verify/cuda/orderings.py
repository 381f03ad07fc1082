"""What a protocol lacks in compiled code. A stress run alone would prove nothing.

Only the protocol's lines are given. Which accesses on them wait or signal, and what each needs, is read from the code.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cached_property

from codemods.core.ordering import Scope
from patcher.verify.cuda import amdgcn_flow, ptx_flow
from patcher.verify.cuda.flow import LANE, Barrier, Edges, Flow, Instruction, Test
from patcher.verify.cuda.jobs import Line

_SCOPES = {Scope.CLUSTER: "cluster", Scope.DEVICE: "GPU", Scope.SYSTEM: "system"}
_OF_A_WARP = frozenset({LANE, "WARP_SZ", "-32", "63", "64", *map(str, range(2, 33))})
"""What a test is made of that picks a lane, a warp or a few threads."""


@dataclass(frozen=True)
class Gap:
    line: Line
    lack: str


@dataclass(frozen=True)
class Reading:
    lines: set[Line]
    """Those with a strong access. A target may skip an `#if` branch, and a compiler may lose an access's line."""
    gaps: list[Gap]


def read_protocol(code: str, lines: Collection[Line], one_warp: bool = False) -> Reading:
    """`code` is PTX or AMD's assembly. `one_warp` says that no launch has more threads, which neither shows."""
    flows = amdgcn_flow.flows if ".amdgcn_target" in code else ptx_flow.flows
    protocols = [_Protocol(flow, lines, one_warp) for flow in flows(code, lines)]
    found = {line for protocol in protocols for index in protocol.accesses for line in protocol.flow[index].lines}
    return Reading(found.intersection(lines), list(dict.fromkeys(gap for p in protocols for gap in p.gaps())))


class _Protocol:
    """In one instantiation of a kernel."""

    def __init__(self, flow: Flow, lines: Collection[Line], one_warp: bool) -> None:
        self.flow, self.lines, self.one_warp = flow, lines, one_warp
        self.accesses = flow.where(lambda i: i.strong and not i.lines.isdisjoint(lines))
        # The first trip of a loop may have a copy of its own.
        spinning = {(flow[i].name, flow[i].lines) for i in self.accesses if self._is_decided_by(i, i)}
        self.waits = {i for i in self.accesses if (flow[i].name, flow[i].lines) in spinning}
        self.signals = {i for i in self.accesses - self.waits if flow[i].writes}
        self.writes = flow.where(lambda i: i.writes) - self.accesses
        # A poll may load its flag's address again on each trip.
        addressing = {source for i in self.accesses for source in flow.sources(i, flow[i].address)[0]}
        self.data = flow.where(lambda i: i.is_access and not i.strong) - addressing
        self.scope = self._needed_scope()

    def _needed_scope(self) -> Scope:
        """That of the widest access to the flag. AMD's accesses show theirs in the fences on their line."""
        addresses = {self.flow[index].address for index in self.accesses}
        scopes = {i.scope for i in self.flow.instructions if i.strong and i.address in addresses}
        fences = (i for i in self.flow.instructions if i.name in ("buffer_wbl2", "buffer_invl2"))
        scopes.update(fence.scope for fence in fences if any(fence.lines == self.flow[i].lines for i in self.accesses))
        return max((scope for scope in scopes if scope > Scope.BLOCK), default=Scope.DEVICE)

    def _is_decided_by(self, index: int, read: int) -> bool:
        return any(self.flow.turns_on(branch, read) for branch in self.flow.deciders[index])

    def gaps(self) -> Iterator[Gap]:
        for index in sorted(self.waits | self.signals):
            line = min(self.flow[index].lines.intersection(self.lines))
            lacks = self._of_wait(index) if index in self.waits else self._of_signal(index)
            yield from (Gap(line, lack) for lack in lacks)

    def _of_signal(self, signal: int) -> Iterator[str]:
        flow = self.flow
        yield from self._order(signal, "release", flow.before, self.writes, lambda i: i.releases and not i.is_access)
        if any(map(flow.has_own_address, self._unheld(signal, flow.before, self.writes, Barrier.BLOCK))):
            yield "a barrier before it"
        if flow[signal].reads:
            yield from self._of_ticket(signal)

    def _of_ticket(self, ticket: int) -> Iterator[str]:
        """A signal whose result tells the last block to read what the others wrote."""
        flow = self.flow
        chosen = {index for index in self.data if self._is_decided_by(index, ticket)}
        reads = {index for index in chosen if flow[index].reads}
        if reads:
            yield from self._order(ticket, "acquire", flow.after, chosen, lambda i: i.acquires)
        handed = {read for read in reads if any(flow.is_handed(branch, ticket) for branch in flow.deciders[read])}
        if self._unheld(ticket, flow.after, handed, Barrier.SOME):
            yield "a barrier after it"

    def _of_wait(self, wait: int) -> Iterator[str]:
        flow = self.flow
        # A relaxed poll is often followed by one acquiring load of its flag, which does for a fence.
        yield from self._order(wait, "acquire", flow.after, self.data, lambda i: i.acquires)
        # A loop with a barrier on each trip is the whole block's.
        if wait not in flow.walk(wait, flow.after, lambda index: flow[index].barrier >= Barrier.SOME):
            return
        reads = self._unheld(wait, flow.after, {index for index in self.data if flow[index].reads}, Barrier.SOME)
        if any(self._sent_through & flow.pointers(read) for read in reads):
            yield "a barrier after it"

    @cached_property
    def _sent_through(self) -> set[str]:
        """The pointers that are written through before a signal."""
        flow = self.flow
        earlier = set[int]().union(
            *(flow.walk(index, flow.before, self.signals.__contains__) for index in self.signals)
        )
        return {pointer for index in earlier & self.writes for pointer in flow.pointers(index)}

    def _order(
        self, index: int, order: str, edges: Edges, others: set[int], is_fence: Callable[[Instruction], bool]
    ) -> Iterator[str]:
        """It has the order itself, or a fence stands between it and each of the others."""
        access = self.flow[index]
        has_order = access.releases if order == "release" else access.acquires

        def is_ordered(scope: Scope) -> bool:
            fences = self.flow.where(lambda i: is_fence(i) and i.scope >= scope)
            unfenced = others & self.flow.walk(index, edges, fences.__contains__)
            return (has_order and access.scope >= scope) or not unfenced

        if not is_ordered(Scope.WARP):
            yield order
        elif not is_ordered(self.scope) or access.scope < min(self.scope, Scope.DEVICE):
            yield f"the scope of the {_SCOPES[self.scope]}"

    def _unheld(self, index: int, edges: Edges, others: set[int], needed: Barrier) -> list[int]:
        """Those of the others that threads run which skip this access, with no barrier in between."""
        flow = self.flow
        if not (choosers := flow.choosers(index)):
            return []

        def unheld(barrier: Barrier) -> set[int]:
            return others & flow.walk(index, edges, lambda other: flow[other].barrier >= barrier)

        apart = unheld(Barrier.WARP)
        skipping = (other for other in unheld(needed) if not choosers <= flow.choosers(other))
        return [other for other in skipping if other in apart or not self._in_a_warp(choosers | flow.choosers(other))]

    def _in_a_warp(self, tests: set[Test]) -> bool:
        return self.one_warp or any(test & _OF_A_WARP for test in tests)
