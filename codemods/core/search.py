"""Judging a launch whose sizes are all numbers. Ranges rule a wrap out, and only a lane that wraps shows one."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import NamedTuple, Protocol

from codemods.core import form
from codemods.core.execution import FALSE, Execution, Number, Place, Wrap, axis_of, lane_inputs, parts_of
from codemods.core.form import Access, Arithmetic, GridAxis, Index, LaneAxis, Load, Loop, Node, ancestors
from codemods.core.integers import BOOL
from codemods.core.obligations import GROWING, ValueFits, exact_inputs, value_obligations
from codemods.core.ranges import Bounds, Range, Ranges, Unbounded
from codemods.core.sizes import Amount, lower_bound

_EXHAUSTIVE = 256
_Coordinates = tuple[int, ...]


class Memory(Protocol):
    """A launch's tensors. Where their data is not known, `span` and `read` give None."""

    def contains(self, tensor: str, offset: int) -> bool: ...

    def span(self, load: Load) -> Range | None: ...

    def read(self, load: Load, tensor: str, offset: int) -> int | None: ...

    def outliers(self, tensor: str) -> Sequence[int]:
        """The offsets of its least and greatest values."""


class Lane(NamedTuple):
    """One that makes an access, or is meant to."""

    access: Access
    execution: Execution
    runs: Number
    address: Number | None

    @property
    def program(self) -> tuple[int, ...]:
        return tuple(self.execution.place[GridAxis(axis)] for axis in range(3))

    @property
    def position(self) -> tuple[int, ...]:
        """In its tile."""
        place = self.execution.place
        rank = max((axis.number + 1 for axis in place if isinstance(axis, LaneAxis) and not axis.scope), default=0)
        return tuple(place.get(LaneAxis(axis), 0) for axis in reversed(range(rank)))

    @property
    def trips(self) -> tuple[int, ...]:
        return tuple(self.execution.place[axis_of(loop)] for loop in self.access.loops if loop.counter)


class Holds(NamedTuple):
    obligation: ValueFits


class Fails(NamedTuple):
    """`wrap.node` is the obligation's own, or else the earlier one whose wrap it inherits."""

    obligation: ValueFits
    lane: Lane
    wrap: Wrap


class Undecided(NamedTuple):
    obligation: ValueFits
    reason: str


Outcome = Holds | Fails | Undecided


class ConcreteRanges(Ranges):
    def __init__(self, memory: Memory) -> None:
        """An assert is no fact here, since the GPU mostly skips it."""
        super().__init__()
        self._memory = memory

    def leaf(self, node: form.Input | Load | form.Unknown) -> Bounds:
        span = self._memory.span(node) if isinstance(node, Load) else None
        return span or super().leaf(node)


class Search:
    def __init__(self, program: form.Program, memory: Memory) -> None:
        self.program, self.memory, self.ranges = program, memory, ConcreteRanges(memory)
        everywhere = Execution({})
        self._grid = [self._trips(Index(None, None, form.ZERO, size, form.ONE)) for size in program.grid]
        has_programs = all(self._grid)
        self.accesses = [own for own in program.accesses if has_programs and everywhere.performs(own) != FALSE]
        """Those that this launch may make."""
        self._lanes: dict[Access, list[Lane]] = {}

    def outcomes(self) -> Iterator[Outcome]:
        for obligation, verdict in self._verdicts.items():
            if verdict is True:
                yield Holds(obligation)
            elif failures := list(self._failures(obligation)):
                yield max(failures, key=lambda own: (own.wrap.node is obligation.node, abs(own.wrap.reached)))
            elif isinstance(verdict, Unbounded):
                yield Undecided(obligation, verdict.reason)
            else:
                yield Undecided(obligation, "its bound does not fit, but no lane that was tried is hurt")

    def may_wrap(self, access: Access) -> bool:
        """In its address, its mask or the tests that lead to it."""
        return access in self._doubted or isinstance(self.ranges.of(access.address), Unbounded)

    def stays_inside(self, access: Access) -> bool:
        found = self.ranges.of(access.address)
        if isinstance(found, Unbounded) or not access.tensors:
            return False
        ends = lower_bound(found.low), _upper_bound(found.high)
        return all(end is not None and self.memory.contains(name, end) for name in access.tensors for end in ends)

    def lanes(self, access: Access) -> list[Lane]:
        """The likeliest to wrap or to leave their tensor."""
        if access not in self._lanes:
            self._lanes[access] = _Walk(access, self._extents(access), self.memory).lanes()
        return self._lanes[access]

    def harm(self, lane: Lane) -> Wrap | None:
        """The wrap that sends a lane astray, or turns it on or off."""
        address, runs = lane.address, lane.runs
        if not (address and address.tensor):
            return None
        is_wrong_in_any_width = runs.exact and not self.memory.contains(address.tensor, address.exact)
        leaves = runs.actual and not self.memory.contains(address.tensor, address.actual)
        wrap = runs.wrap or address.wrap
        return wrap if wrap and not is_wrong_in_any_width and (leaves or not wrap.folded) else None

    @cached_property
    def _verdicts(self) -> dict[ValueFits, bool | Unbounded]:
        """Beside the usual obligations, those on small types, on loops' ends and on what a choice tests."""
        program = form.Program(self.accesses, (), conditions_at=self.program.conditions_at)
        found = {obligation.node: obligation for obligation in value_obligations(program)}
        for access in self.accesses:
            for node in ancestors(parts_of(access), _deciding_inputs):
                if node.type and _may_outgrow(node):
                    branches = partial(program.conditions_at, node.source)
                    own = found.setdefault(node, ValueFits(node, node.type.limit, branches=branches))
                    if access not in (*own.accesses, *own.tested_by):
                        own.tested_by.append(access)
        return {obligation: obligation.holds(self.ranges) for obligation in found.values()}

    @cached_property
    def _doubted(self) -> set[Access]:
        unsure = (own for own, verdict in self._verdicts.items() if verdict is not True)
        return {access for own in unsure for access in (*own.accesses, *own.tested_by)}

    def _failures(self, obligation: ValueFits) -> Iterator[Fails]:
        """Where data hides the rest of an address, a wrap in it is taken to do harm."""
        for access in dict.fromkeys((*obligation.accesses, *obligation.tested_by)):
            for lane in self.lanes(access):
                is_hurt = lane.address is None or self.harm(lane)
                is_computed = is_hurt and lane.execution.holds(obligation.narrow_if) not in (None, FALSE)
                found = lane.execution.of(obligation.node) if is_computed else None
                if found and found.wrap:
                    yield Fails(obligation, lane, found.wrap)

    def _extents(self, access: Access) -> dict[object, int]:
        """A `while` loop stays at its first trip, and a block pointer at its first element."""
        extents: dict[object, int] = {GridAxis(axis): size for axis, size in enumerate(self._grid)}
        for index in ancestors(parts_of(access), lane_inputs):
            if isinstance(index, Index) and isinstance(index.axis, LaneAxis | form.ThreadAxis):
                is_hidden = isinstance(index.axis, LaneAxis) and index.axis.scope
                extents[index.axis] = max(1 if is_hidden else self._trips(index), extents.get(index.axis, 1))
        return extents | {axis_of(loop): self._trips(loop.counter) if loop.counter else 1 for loop in access.loops}

    def _trips(self, index: Index) -> int:
        """1 where there is no bound."""
        count = self.ranges.trips(Loop(index))
        most = None if count is None else _upper_bound(count)
        return 1 if most is None else most


def _upper_bound(amount: Amount) -> int | None:
    least = lower_bound(-amount)
    return None if least is None else -least


def _deciding_inputs(node: Node) -> Sequence[Node]:
    is_test = node.type == BOOL
    return node.operands if is_test or isinstance(node, form.Select) else exact_inputs(node)


def _may_outgrow(node: Node) -> bool:
    grows = node.operator in GROWING if isinstance(node, Arithmetic) else isinstance(node, form.Convert)
    return grows and node.source is not None and node.type is not None and 1 < node.type.bits < 64


class _Walk:
    """Offsets mostly rise with each coordinate until a mask ends them, so it walks to the edges of what is unmasked."""

    def __init__(self, access: Access, extents: Place, memory: Memory) -> None:
        self._access, self._extents, self._memory = access, extents, memory
        self._sizes = tuple(max(size, 1) for size in extents.values())
        self._axes = [axis for axis, size in enumerate(self._sizes) if size > 1]
        self._tried: dict[_Coordinates, Lane | None] = {}

    def lanes(self) -> list[Lane]:
        if math.prod(self._sizes) <= _EXHAUSTIVE:
            for place in itertools.product(*map(range, self._sizes)):
                self._is_meant(place)
        else:
            corners = itertools.islice(itertools.product(*({0, size - 1} for size in self._sizes)), _EXHAUSTIVE)
            outliers = (place for load in loads_behind(self._access) for place in self._reading_outliers(load))
            live = [place for place in (*corners, *outliers) if self._is_meant(place)]
            for place in live[:1] + live[1:][-_EXHAUSTIVE // 16 :]:
                for axes in (self._axes, self._axes[::-1]):
                    self._climb(place, axes, self._is_meant)
        return [lane for lane in self._tried.values() if lane]

    def _at(self, place: _Coordinates) -> Execution:
        return Execution(dict(zip(self._extents, place, strict=True)), self._memory.read)

    def _is_meant(self, place: _Coordinates) -> bool:
        if place not in self._tried:
            execution, self._tried[place] = self._at(place), None
            runs = execution.performs(self._access)
            if runs and runs != FALSE:
                self._tried[place] = Lane(self._access, execution, runs, execution.of(self._access.address))
        lane = self._tried[place]
        return bool(lane and lane.runs.exact)

    def _climb(self, place: _Coordinates, axes: Sequence[int], allowed: Callable[[_Coordinates], bool]) -> _Coordinates:
        for axis in axes:
            low, high, step = place[axis], self._sizes[axis] - 1, self._sizes[axis] - 1
            while low < high:
                low, high = (step, high) if allowed(_with(place, axis, step)) else (low, step - 1)
                step = (low + high + 1) // 2
            place = _with(place, axis, low)
        return place

    def _reading_outliers(self, load: Load) -> Iterator[_Coordinates]:
        """The places at which `load` reads its tensor's least and greatest values."""
        targets = [target for name in load.tensors for target in self._memory.outliers(name)]
        if not (load.access and targets):
            return
        address, origin = load.access().address, (0,) * len(self._sizes)

        def offset(place: _Coordinates) -> float:
            found = self._at(place).of(address)
            return found.exact if found else math.inf

        def is_within(target: int, place: _Coordinates) -> bool:
            return offset(place) <= target

        first = offset(origin)
        rises = {axis: offset(_with(origin, axis, 1)) - first for axis in self._axes}
        moving = [a for a in self._axes if rises[a] or offset(_with(origin, a, self._sizes[a] - 1)) > first]
        moving.sort(key=lambda axis: -(rises[axis] or math.inf))
        for target in targets:
            place = self._climb(origin, moving, partial(is_within, target))
            if offset(place) == target:
                yield place


def loads_behind(access: Access) -> list[Load]:
    return [node for node in ancestors([access.address]) if isinstance(node, Load)]


def _with(place: _Coordinates, axis: int, coordinate: int) -> _Coordinates:
    return (*place[:axis], coordinate, *place[axis + 1 :])
