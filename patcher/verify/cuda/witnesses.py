"""Launches on which the original goes wrong.

An offset witness adds a multiple of PERIOD to one size, stride or index. Every address then moves by a multiple of
PERIOD too, so over buffers that repeat with that period the right results are those of the small launch.
"""

import math
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import suppress
from dataclasses import replace
from functools import partial

from codemods.core import form
from codemods.core.integers import GRID_YZ_LIMIT, INT32_LIMIT
from codemods.core.loops import stop_of
from codemods.core.ranges import Range
from codemods.cuda.overflows import offset_parts
from codemods.cuda.values import Op, Value, ancestors
from codemods.priors.model import Role
from patcher.verify.concrete import span_of
from patcher.verify.cuda.arguments import NoLaunch, index_buffers
from patcher.verify.cuda.jobs import PERIOD, Launch, Trial, Triple, Window, Witness
from patcher.verify.cuda.planner import Planner
from patcher.verify.cuda.sizing import Sizes, host_inputs

_MAX_WITNESSES = 8
_MAX_OVERSIZED_THREADS = 2**27
_GROWING = (Role.STRIDE, Role.ROWS, Role.ELEMENTS, Role.BATCH, Role.HIDDEN, Role.OTHER, Role.VOCABULARY)


def offset_witnesses(planner: Planner, missed: Set[Value]) -> tuple[Witness, ...]:
    """None wraps an offset of the patched kernel, unless it wraps one of `missed`, which the patch claims to cure."""
    found: list[Witness] = []
    for sizes in [*planner.ranked([(6, 512), (5, 2048)])[:1], *planner.small()[:1]]:
        with suppress(NoLaunch):
            found += _Offsets(planner, planner.sizer.laid_out(sizes), missed).witnesses()
        if found:
            break
    return tuple(found[:_MAX_WITNESSES])


class _Offsets:
    def __init__(self, planner: Planner, sizes: Sizes, missed: Set[Value]) -> None:
        self.planner, self.sizer, self.sizes, self.missed = planner, planner.sizer, sizes, missed
        self.near = planner.launches(sizes)[0]
        self.whole = Window(self.near, (0, 0, 0), self.near.grid)

    def witnesses(self) -> Iterator[Witness]:
        view, evaluation = self.planner.original.view, self.sizer.evaluation(self.sizes)
        carried = (self.sizer.opened.node(value) for value in view.trace.values if value.op is Op.CARRY)
        stops = (stop[0] for node in carried if isinstance(node, form.Carried) and (stop := stop_of(node)))
        leaves = (node.source for node in form.ancestors(stops) if isinstance(node, form.Unknown))
        limits = [source for source in leaves if isinstance(source, Value)]
        # A loop over a size that has grown by billions would neither end nor give the same results.
        looped_over = {v.data.key for v in ancestors(limits, host_inputs) if v.op in (Op.SYMBOL, Op.CALL)}
        symbols = [v for v in self.sizer.symbols.values() if _can_grow(self.planner, v)]
        symbols.sort(key=lambda v: _GROWING.index(self.sizer.role(v)))
        for symbol in (symbol for symbol in symbols if symbol.data.key not in looped_over):
            key, name = symbol.data.key, symbol.data.names[-1]
            start = evaluation.number(symbol)
            room = INT32_LIMIT - start if symbol.type.is_narrow and not symbol.data.sources() else 2**37
            moves = [self.sizes.with_values({key: start + step}) for step in _steps(room)]
            for at_end in (False, True):
                yield from self._first(moves, at_end, partial(_described, name, key))
        if indexed := index_buffers(view, self.planner.original.arguments, offset_parts(view.trace)):
            moves = [replace(self.sizes, added=step) for step in _steps(INT32_LIMIT // 2)]
            yield from self._first(moves, False, lambda sizes: f"{indexed[0]} holding {sizes.added:,} and up", indexed)

    def _first(
        self, moves: Sequence[Sizes], at_end: bool, describe: Callable[[Sizes], str], indexed: Sequence[str] = ()
    ) -> Iterator[Witness]:
        """The smallest of `moves` that wraps, by far enough that every block in the window does."""
        control = None
        for sizes in moves:
            try:
                original, patched = self.planner.launches(sizes)
            except NoLaunch:
                return
            first = self._first_block(original, at_end)
            if first is None or patched.grid != original.grid:
                return
            blocks = {axis: Range(first[axis], first[axis] + self.near.grid[axis] - 1) for axis in range(3)}
            evaluation, added = self.sizer.evaluation(sizes, blocks), dict.fromkeys(indexed, sizes.added)
            broken = self.planner.original.wrapping(evaluation)
            wrapping = [span_of(own.bounds(evaluation)) for own in broken.values()]
            window = Window(original, first, self.near.grid, added)
            if not wrapping:
                control = window
            elif any(span and span.high > 2**32 for span in wrapping):
                remaining = self.planner.patched[patched.program - 1].wrapping(evaluation)
                if not remaining or not self.missed.isdisjoint(remaining):
                    text, far = describe(sizes), replace(window, launch=patched)
                    yield Witness(text, self.planner.buffers, self.whole, control, window, far, bool(remaining))
                return

    def _first_block(self, launch: Launch, at_end: bool) -> Triple | None:
        if launch.block != self.near.block or max(launch.grid[1:]) > GRID_YZ_LIMIT:
            return None
        x, y, z = (whole - part if at_end else 0 for whole, part in zip(launch.grid, self.near.grid, strict=True))
        return None if min(x, y, z) < 0 or (at_end and not x + y + z) else (x, y, z)


def _described(name: str, key: str, sizes: Sizes) -> str:
    return f"{name} = {sizes.chosen[key]:,}"


def _steps(room: int) -> list[int]:
    return [PERIOD << shift for shift in range(16) if PERIOD << shift < room]


def oversized_trials(planner: Planner) -> tuple[Trial, ...]:
    """For each looped axis, a launch just past the limit on it."""
    return tuple(trial for axis in planner.looped_axes if (trial := _oversized(planner, axis)))


def _oversized(planner: Planner, axis: int) -> Trial | None:
    sizer, count = planner.sizer, planner.original.site.extents("grid")[axis]
    keys = [
        v.data.key for v in ancestors([count], host_inputs) if v.op in (Op.SYMBOL, Op.CALL) and _can_grow(planner, v)
    ]
    for base in planner.ranked([(2, 256), (2, 64), (2, 32), (2, 2048)]):
        for key in keys:
            size = 1100
            while size < 2**32 and sizer.evaluation(base.with_values({key: size})).number(count) <= GRID_YZ_LIMIT + 1:
                size *= 2
            with suppress(NoLaunch):
                sizes = sizer.laid_out(base.with_values({key: size}))
                original, patched = planner.launches(sizes)
                small = math.prod(original.grid + original.block) <= _MAX_OVERSIZED_THREADS * 8
                if (
                    original.grid[axis] > GRID_YZ_LIMIT
                    and small
                    and not planner.original.wrapping(sizer.evaluation(sizes))
                ):
                    return Trial(planner.buffers, original, patched)
    return None


def _can_grow(planner: Planner, value: Value) -> bool:
    sizer = planner.sizer
    if value.data.key not in sizer.symbols or value.data.constant:
        return False
    return value in sizer.strides if sizer.role(value) is Role.STRIDE else sizer.role(value) in _GROWING
