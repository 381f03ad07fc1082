"""Made-up launches for one instantiation, as the original and the patched host code would each make them."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from codemods.core.integers import GRID_YZ_LIMIT
from codemods.cuda.protocols import Protocol, spin_waits
from codemods.cuda.values import Effect, Op
from codemods.messages import AXES
from patcher.verify.cuda.arguments import NoLaunch, buffers_of
from patcher.verify.cuda.evaluation import Evaluation
from patcher.verify.cuda.jobs import Job, Launch, Line, Race, Trial
from patcher.verify.cuda.sizing import RESIDENT_BLOCKS, Sizer, Sizes
from patcher.verify.cuda.versions import Version

_SMALL = ((6, 256), (5, 2048), (7, 64), (32, 128), (3, 8192), (9, 32))
_LARGE = ((64, 256), (16, 4096), (512, 256), (128, 4096), (4096, 256), (1024, 4096), (32768, 256), (8192, 4096))
_NARROW = ((4096, 32), (65535, 32), (2**20, 32))
_MAX_THREADS = 2**28


class Planner:
    """`patched` holds one version, or two where the launch chooses between them."""

    def __init__(self, original: Version, patched: Sequence[Version], protocols: Sequence[Protocol]) -> None:
        self.original, self.patched, self.protocols = original, patched, protocols
        self.sizer = Sizer(original.view)
        flags = {step.event.value for protocol in protocols for step in protocol.steps if step.event.value}
        self.buffers = buffers_of(original.view, original.arguments, flags)
        self.waits = bool(spin_waits(original.view.trace))
        self._known = {key: number for version in (*patched, original) for key, number in version.constants.items()}

    def sizes(self, rows: int, columns: int, variant: int = 0) -> Sizes:
        return Sizes(rows, columns, variant, self._known)

    def chosen(self, evaluation: Evaluation) -> int:
        """Which patched version the host starts, by the tests that only the patch makes."""

        def fails(version: Version) -> bool:
            condition = version.site.call.conditions[-1]
            return bool(evaluation.number(condition.value)) != condition.holds

        return 0 if len(self.patched) == 1 else min(range(len(self.patched)), key=lambda i: fails(self.patched[i]))

    def launches(self, sizes: Sizes) -> tuple[Launch, Launch]:
        evaluation = self.sizer.evaluation(sizes)
        index = self.chosen(evaluation)
        return self.original.launch(evaluation, 0), self.patched[index].launch(evaluation, index + 1)

    def trial(self, sizes: Sizes, many_trips: bool = False) -> Trial:
        sizes = self.sizer.laid_out(sizes)
        original, patched = self.launches(sizes)
        evaluation = self.sizer.evaluation(sizes)
        too_many = math.prod(original.grid) > (
            RESIDENT_BLOCKS if self.waits else _MAX_THREADS / math.prod(original.block)
        )
        if max(original.grid[1:]) > GRID_YZ_LIMIT or too_many or self.original.wrapping(evaluation):
            raise NoLaunch("the sizes are too large for the original")
        others = [v.launch(evaluation, i + 1) for i, v in enumerate(self.patched) if i + 1 != patched.program]
        looped = (others or [patched])[0]
        capped = (self._capped(looped, cap) for cap in (1, 2)) if many_trips else ()
        lowered = [launch for launch in capped if launch.grid != looped.grid]
        return Trial(self.buffers, original, patched, tuple(lowered), others[0] if others else None)

    @property
    def looped_axes(self) -> list[int]:
        def strides(version: Version, axis: int) -> bool:
            starts = (v.args[0].origin for v in version.view.trace.values if v.op is Op.CARRY)
            return any(start.op is Op.BUILTIN and start.data == ("blockIdx", axis) for start in starts)

        return [axis for axis in AXES if strides(self.patched[0], axis) and not strides(self.original, axis)]

    def _capped(self, launch: Launch, cap: int) -> Launch:
        x, y, z = (min(size, cap) if axis in self.looped_axes else size for axis, size in enumerate(launch.grid))
        return replace(launch, grid=(x, y, z))

    def ranked(self, shapes: Sequence[tuple[int, int]], variants: Sequence[int] = (0,)) -> list[Sizes]:
        """Those that pass the most of the host's own tests."""
        options = [self.sizes(rows, columns, variant) for rows, columns in shapes for variant in variants]
        failed = [self._violations(sizes) for sizes in options]
        return [sizes for sizes, count in zip(options, failed, strict=True) if count == min(failed)]

    def _violations(self, sizes: Sizes) -> float:
        try:
            self.launches(sizes)
        except NoLaunch:
            return math.inf
        return self.sizer.violations(sizes)

    def _trials(self, options: Sequence[Sizes], many_trips: bool = False) -> Iterator[Trial]:
        for sizes in options:
            with suppress(NoLaunch):
                yield self.trial(sizes, many_trips)

    def small(self) -> list[Sizes]:
        return [*self.ranked(_SMALL)[:2], *(self.ranked(_SMALL, (variant,))[0] for variant in range(2, 8))]

    def job(self, lines: Sequence[Line], timed: bool) -> Job:
        trials = list(self._trials(self.small(), many_trips=True))
        trials = [trial for index, trial in enumerate(trials) if trial not in trials[:index]]
        if not trials:
            self.trial(self.small()[0])
        large = (list(self._trials(self.ranked(_LARGE))) or list(self._trials(self.ranked(_NARROW)))) if timed else []
        widest = max((trial.original.block for trial in large), default=None, key=math.prod)
        large = sorted(large, key=lambda t: (t.original.block == widest, math.prod(t.original.grid + t.original.block)))
        timings = tuple(large or trials[:1]) if timed else ()
        race = Race(self._is_serial(), (*trials, *large[:2])) if self.protocols else None
        programs = tuple(version.program for version in (self.original, *self.patched))
        return Job(programs, tuple(trials), tuple(lines), timings, race=race)

    def _is_serial(self) -> bool:
        """Blocks can take turns under a lock or a ticket, but not where one waits for another's signal."""
        return all(wait.effect is Effect.ATOMIC for wait in spin_waits(self.original.view.trace))
