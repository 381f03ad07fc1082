"""Launches with more than 65,535 programs on y or z, whose right answer is that of a small launch."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from codemods.sizes import GRID_YZ_LIMIT
from patcher.verify.jobs import Witness
from patcher.verify.plan.sketch import Sketch
from patcher.verify.plan.valuation import Scenario
from patcher.verify.plan.witnesses import Stretch, Witnesses, moved_up

_MAX_SHIFT = 2**33
_MAX_PROGRAMS = 2**26


class GridWitnesses(Witnesses):
    """The small launch's data comes last in a batch that is too long for the original, and so on a later trip."""

    def plan(self, sketches: Sequence[Sketch]) -> tuple[Witness, ...]:
        return tuple(self._witness(stretch) for sketch in sketches[:2] for stretch in self._counts(sketch))[:2]

    def _batch(self, scenario: Scenario) -> Scenario:
        return scenario

    def _translation(
        self, base: Sketch, move: Callable[[int], Sketch], granule: int, limit: int, description: str
    ) -> Iterator[Stretch]:
        at, far = partial(moved_up, base, move, granule), 2
        while max(move(far * granule).inputs.grid[1:]) <= GRID_YZ_LIMIT:
            far *= 2
            if far * granule > limit:
                return
        sketch, placements = at(far)
        if placements and max(p.shift for p in placements.values()) <= _MAX_SHIFT and sketch.programs <= _MAX_PROGRAMS:
            grid = " × ".join(f"{count:,}" for count in sketch.inputs.grid)
            yield Stretch(f"{description.format(f'{far * granule:,}')}, a grid of {grid},", base, at, far // 2, far)
