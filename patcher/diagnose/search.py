"""Looking through a recorded launch for a lane that wraps, or leaves its tensor."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from codemods.core.execution import Execution, Number, Read, Wrap
from codemods.core.form import GridAxis, Load
from codemods.core.search import Lane, Search, loads_behind
from codemods.triton.concrete import Arguments, ConcreteLaunch
from codemods.triton.flow import Flow
from codemods.triton.values import Access, Op, Value, ancestors, before_loads
from patcher.diagnose.journal import Launch


@dataclass(frozen=True)
class Witness:
    """With neither a wrap nor a read to blame, the access is simply out of bounds."""

    access: Access
    program: tuple[int, ...]
    lane: tuple[int, ...]
    trips: tuple[int, ...]
    address: Number
    wrap: Wrap | None = None
    read: Read | None = None
    skipped: bool = False
    """The wrap turned off a lane that should have run."""


@dataclass
class Examination:
    witnesses: list[Witness] = field(default_factory=list)
    may_wrap: list[Value] = field(default_factory=list)
    """Accesses and calls that show no wrap in the lanes tried, but have no limit that excludes one."""
    may_stray: list[Value] = field(default_factory=list)
    """The same for an index from the data."""


def examine(flow: Flow, launch: Launch, failed: bool) -> Examination:
    """Kernels read past a tensor and drop the result, so without a wrap or a bad index that counts only in a fault."""
    found = Examination()
    if min(launch.grid) <= 0:
        return found
    concrete = ConcreteLaunch(flow, Arguments(launch.grid, launch.scalars, launch.tensors, launch.interpreted))
    search = concrete.search
    for access in search.accesses:
        source = access.source
        assert isinstance(source, Access) and source.result
        may_wrap, may_leave, loads = search.may_wrap(access), not search.stays_inside(access), loads_behind(access)
        if may_wrap or (may_leave and (loads or failed)):
            witnesses = _furthest(_Blame(flow, search, source, failed).among(search.lanes(access)))
            found.witnesses += witnesses
            if may_wrap and not any(witness.wrap for witness in witnesses):
                found.may_wrap.append(source.result)
            if loads and may_leave and not any(witness.read for witness in witnesses):
                found.may_stray.append(source.result)
    found.may_wrap += concrete.unread
    found.may_stray += concrete.unread
    return found


def _furthest(witnesses: Iterator[Witness]) -> list[Witness]:
    """One for each value that is to blame."""
    found: dict[object, Witness] = {}
    for witness in witnesses:
        key = witness.wrap.node.source if witness.wrap else witness.read and witness.read.load.source
        found[key] = max(found.get(key, witness), witness, key=_extent)
    return list(found.values())


def _extent(witness: Witness) -> int:
    return abs(witness.wrap.reached if witness.wrap else witness.read.value if witness.read else witness.address.exact)


@dataclass
class _Blame:
    flow: Flow
    search: Search
    access: Access
    failed: bool

    def among(self, lanes: list[Lane]) -> Iterator[Witness]:
        for lane in lanes:
            if not (address := lane.address) or not address.tensor:
                continue
            where = (self.access, lane.program, lane.position, lane.trips, address)
            if wrap := self.search.harm(lane):
                yield Witness(*where, wrap=wrap, skipped=not lane.runs.actual)
            elif lane.runs.actual and lane.runs.exact and not self._is_inside(address, address.exact):
                read = next((read for read in address.reads if self._is_to_blame(read, lane, address)), None)
                if read or (self.failed and not self._is_inside(address, address.actual)):
                    yield Witness(*where, read=read)

    def _is_inside(self, address: Number, offset: int) -> bool:
        return self.search.memory.contains(address.tensor or "", offset)

    def _is_to_blame(self, read: Read, lane: Lane, address: Number) -> bool:
        """It is if index 0 would have been in range, and more than the tail of a tile is outside."""
        place, recorded = lane.execution.place, self.search.memory.read

        def zeroed(load: Load, tensor: str, offset: int) -> int | None:
            return 0 if (tensor, offset) == (read.tensor, read.offset) else recorded(load, tensor, offset)

        at_zero = Execution(place, zeroed).of(lane.access.address)
        if not at_zero or not self._is_inside(address, at_zero.exact):
            return False
        if not self.failed and not self.access.writes and self._is_tested(read.load):
            return False
        corner = {axis: own if isinstance(axis, GridAxis) else 0 for axis, own in place.items()}
        first = Execution(corner, recorded).of(lane.access.address)
        whole_tile = first is not None and read in first.reads and not self._is_inside(address, first.exact)
        return whole_tile or not self._is_inside(address, address.exact - at_zero.exact)

    def _is_tested(self, load: Load) -> bool:
        """Whether the kernel may drop what it read at a padding index, as `tl.where(id >= 0, row, 0)` does."""
        tests = [value.args[0] for value in self.flow.values if value.op is Op.WHERE]
        tests += [value for value in self.flow.values if value.op is Op.COMPARE]
        own = set(ancestors([*filter(None, [self.access.mask]), *(test for test, _ in self.access.guard)]))
        return load.source in ancestors((test for test in tests if test not in own), before_loads)
