"""Looking through a recorded launch for a lane that wraps, or leaves its tensor."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from codemods.triton.flow import Flow
from codemods.triton.values import Access, Op, Value, ancestors
from patcher.diagnose.integers import Number, Read, Wrap
from patcher.diagnose.journal import Launch
from patcher.diagnose.lanes import Bound, Lane, Point
from patcher.diagnose.limits import Limits

_EXHAUSTIVE = 256
Place = tuple[int, ...]
"""A program id, then a trip of each loop, then a lane."""


@dataclass(frozen=True)
class Witness:
    """With neither a wrap nor a read to blame, the access is simply out of bounds."""

    access: Access
    program: Lane
    lane: Lane
    trips: Lane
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
    bound, found = Bound(flow, launch), Examination()
    limits = Limits(bound)
    if min(launch.grid) <= 0:
        return found
    for access in flow.accesses:
        reached = bound.everywhere.performs(access, ())
        if (reached and not reached.actual and not reached.exact) or access.result is None:
            continue
        loads = [value for value in ancestors([access.address], limits.inputs) if value.op is Op.LOAD]
        may_wrap, may_leave = limits.may_wrap(access), not limits.stays_inside(access)
        if may_wrap or (may_leave and (loads or failed)):
            witnesses = _Search(bound, limits, access, failed).run(loads)
            found.witnesses += witnesses
            found.may_wrap += [access.result] if may_wrap and not any(w.wrap for w in witnesses) else []
            found.may_stray += [access.result] if loads and may_leave and not any(w.read for w in witnesses) else []
    hidden = [value for value in flow.values if _hides_accesses(bound, value)]
    found.may_wrap += hidden
    found.may_stray += hidden
    return found


def _hides_accesses(bound: Bound, value: Value) -> bool:
    """Whether this hands a pointer to code that was not read."""
    if value.op is not Op.OPAQUE or value.data == "dtype" or not value.args:
        return False
    reached = bound.everywhere.holds(value.guard)
    behind = ancestors(value.args, lambda v: () if v.op in (Op.LOAD, Op.OPAQUE, Op.COMPARE, Op.IS_NONE) else v.args)
    return (not reached or bool(reached.actual)) and any(
        v.op is Op.PARAM and v.data in bound.launch.tensors for v in behind
    )


class _Search:
    """Offsets mostly rise with each coordinate until a mask ends them, so it walks to the edges of what is unmasked."""

    def __init__(self, bound: Bound, limits: Limits, access: Access, failed: bool) -> None:
        self._bound, self._access, self._failed = bound, access, failed
        self._loops = [test for test, _ in access.guard if test.op is Op.COUNTER]
        self._first_trips = {
            v.data: 0 for v in bound.flow.values if v.op is Op.CARRIED and (v.data, True) in access.guard
        }
        assert access.result is not None
        self._sizes = (
            *bound.launch.grid,
            *(_most_trips(limits, loop) for loop in self._loops),
            *bound.shape(access.result),
        )
        self._axes = [axis for axis, size in enumerate(self._sizes) if size > 1]
        self._tried: dict[Place, bool] = {}
        self._found: dict[object, Witness] = {}

    def run(self, loads: Sequence[Value]) -> list[Witness]:
        if math.prod(self._sizes) <= _EXHAUSTIVE:
            for place in itertools.product(*map(range, self._sizes)):
                self._try(place)
        else:
            corners = itertools.product(*({0, size - 1} for size in self._sizes))
            live = [place for place in itertools.islice(corners, _EXHAUSTIVE) if self._try(place)]
            live += [place for load in loads for place in self._reading_outliers(load) if self._try(place)]
            for place in live[:1] + live[1:][-_EXHAUSTIVE // 16 :]:
                for axes in (self._axes, self._axes[::-1]):
                    self._climb(place, axes, self._try)
        return list(self._found.values())

    def _point(self, place: Place, instead: Read | None = None) -> tuple[Point, Lane]:
        trips = self._first_trips | dict(zip(self._loops, place[3:], strict=False))
        return Point(self._bound, place[:3], trips, instead), place[3 + len(self._loops) :]

    def _climb(self, place: Place, axes: Sequence[int], allowed: Callable[[Place], bool]) -> Place:
        for axis in axes:
            low, high, step = place[axis], self._sizes[axis] - 1, self._sizes[axis] - 1
            while low < high:
                low, high = (step, high) if allowed(_with(place, axis, step)) else (low, step - 1)
                step = (low + high + 1) // 2
            place = _with(place, axis, low)
        return place

    def _reading_outliers(self, load: Value) -> Iterator[Place]:
        """The places at which `load` reads its tensor's least and greatest values."""
        origin = (0,) * len(self._sizes)
        for lanes in dict.fromkeys([None, *range(3 + len(self._loops), len(origin))]):
            # A tile of indices may run along any axis of the access that it feeds.
            if lanes is not None and len(self._bound.shape(load)) != 1:
                continue

            def offset(place: Place, lanes: int | None = lanes) -> float:
                point, lane = self._point(place)
                address = point.number(load.args[0], lane if lanes is None else (place[lanes],))
                return address.exact if address else math.inf

            rises = {axis: offset(_with(origin, axis, 1)) - offset(origin) for axis in self._axes}
            moving = [
                a for a in self._axes if rises[a] or offset(_with(origin, a, self._sizes[a] - 1)) > offset(origin)
            ]
            moving.sort(key=lambda axis: -(rises[axis] or math.inf))
            for name in self._bound.tensors(load.args[0]):
                for target in self._bound.launch.tensors[name].outliers:
                    place = self._climb(origin, moving, lambda p, most=target: offset(p) <= most)  # type: ignore[misc]
                    if offset(place) == target:
                        yield place

    def _try(self, place: Place) -> bool:
        """Whether the lane is meant to run."""
        if place not in self._tried:
            point, lane = self._point(place)
            runs = point.performs(self._access, lane)
            self._tried[place] = bool(runs and runs.exact)
            address = point.number(self._access.address, lane) if runs and (runs.actual or runs.exact) else None
            if runs and address and address.tensor and (witness := self._judge(place, runs, address)):
                key = witness.wrap.value if witness.wrap else witness.read and witness.read.load
                if key not in self._found or _extent(witness) > _extent(self._found[key]):
                    self._found[key] = witness
        return self._tried[place]

    def _judge(self, place: Place, runs: Number, address: Number) -> Witness | None:
        tensor, end = self._bound.launch.tensors[address.tensor or ""], 3 + len(self._loops)
        where = (self._access, place[:3], place[end:], place[3:end], address)
        leaves = bool(runs.actual) and not tensor.holds(address.actual)
        if runs.exact and not tensor.holds(address.exact):
            # No cast helps an address that would be wrong in any width.
            if not runs.actual:
                return None
            read = next((read for read in address.reads if self._is_to_blame(read, place, address)), None)
            return Witness(*where, read=read) if read or (self._failed and leaves) else None
        wrap = runs.wrap or address.wrap
        if wrap and (leaves or not wrap.folded):
            return Witness(*where, wrap=wrap, skipped=not runs.actual)
        return None

    def _is_to_blame(self, read: Read, place: Place, address: Number) -> bool:
        """It is if index 0 would have been in range, and more than the tail of a tile is outside."""
        tensor = self._bound.launch.tensors[address.tensor or ""]
        point, lane = self._point(place, read._replace(value=0))
        at_zero = point.number(self._access.address, lane)
        if not at_zero or not tensor.holds(at_zero.exact):
            return False
        if not self._failed and not self._access.writes and self._is_tested(read.load):
            return False
        point, lane = self._point((*place[:3], *[0] * (len(place) - 3)))
        first = point.number(self._access.address, lane)
        whole_tile = first is not None and read in first.reads and not tensor.holds(first.exact)
        return whole_tile or not tensor.holds(address.exact - at_zero.exact)

    def _is_tested(self, load: Value) -> bool:
        """Whether the kernel may drop what it read at a padding index, as `tl.where(id >= 0, row, 0)` does."""
        flow = self._bound.flow
        tests = [value.args[0] for value in flow.values if value.op is Op.WHERE]
        tests += [value for value in flow.values if value.op is Op.COMPARE]
        own = set(ancestors([*filter(None, [self._access.mask]), *(test for test, _ in self._access.guard)]))
        others = (test for test in tests if test not in own)
        return load in ancestors(others, lambda v: () if v.op is Op.LOAD else v.args)


def _with(place: Place, axis: int, coordinate: int) -> Place:
    return (*place[:axis], coordinate, *place[axis + 1 :])


def _extent(witness: Witness) -> int:
    return abs(witness.wrap.reached if witness.wrap else witness.read.value if witness.read else witness.address.exact)


def _most_trips(limits: Limits, loop: Value) -> int:
    counter, step = limits.of(loop), limits.of(loop.args[2])
    return (counter.high - counter.low) // max(min(abs(step.low), abs(step.high)), 1) + 1 if counter and step else 1
