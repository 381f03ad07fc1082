"""Launches with more than 65,535 programs on y or z."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from codemods.priors.model import Role
from patcher.verify.jobs import Lifted, Oversized, Witness
from patcher.verify.plan.pairing import Pairing
from patcher.verify.plan.sketch import Sketch
from patcher.verify.plan.valuation import Scenario
from patcher.verify.plan.witnesses import Stretch, Witnesses, moved_up

_MAX_SHIFT = 2**33
_MAX_PROGRAMS = 2**26

_MAX_ELEMENTS = 3 * 2**29
_MAX_WRITTEN = 2**29
_FLAT = """

@triton.jit
def kpatch_program_id(axis: triton.language.constexpr):
    flat = triton.language.program_id(0)
    return flat % {0} if axis == 0 else flat // {0} % {1} if axis == 1 else flat // ({0} * {1})


@triton.jit
def kpatch_num_programs(axis: triton.language.constexpr):
    return triton.language.program_id(0) * 0 + ({0} if axis == 0 else {1} if axis == 1 else {2})
"""


def plan_oversized(pairing: Pairing, original: Lifted, scenario: Scenario) -> Oversized | None:
    """The smallest launch that passes the limit, if its tensors fit in a few gigabytes."""
    sketcher = pairing.sketcher
    for resized in _resizings(pairing, scenario):
        sizes = (resized(2**bits + max(2 ** (bits - 12), 16)) for bits in range(10, 31))
        grown = next((s for s in sizes if pairing.tests_cap(sketcher.outline(s).inputs.grid)), None)
        sketch = sketcher.sketch(grown) if grown else None
        if sketch and 0 < sketch.programs <= _MAX_PROGRAMS and sketch.elements <= _MAX_ELEMENTS:
            trial = pairing.trial(sketch)
            if sum(buffer.size for buffer in trial.buffers.values() if buffer.written) <= _MAX_WRITTEN:
                return Oversized(trial, _flattened(original, sketch.inputs.grid))
    return None


def _resizings(pairing: Pairing, scenario: Scenario) -> Iterator[Callable[[int], Scenario]]:
    """The usual dimensions, and then each other size that the launch reads."""
    short = replace(scenario.sized({Role.ROWS: 16}), sequence=16)
    starts = {Role.BATCH: short, Role.ROWS: scenario.sized({Role.BATCH: 1}), Role.ELEMENTS: scenario}
    for role, start in starts.items():
        yield partial(_with_role, start, role)
    for key, (role, _) in list(pairing.sketcher.outline(short).valuation.sizes_read.items()):
        if role not in starts:
            yield partial(_with_size, short, key)


def _with_role(scenario: Scenario, role: Role, size: int) -> Scenario:
    return scenario.sized({role: size})


def _with_size(scenario: Scenario, key: str, size: int) -> Scenario:
    return scenario.choosing({key: size})


def _flattened(lifted: Lifted, grid: Sequence[int]) -> Lifted:
    def rewrite(text: str) -> str:
        spellings = "|".join([r"triton\.language", *re.findall(r"^(\w+) = triton\.language$", text, re.MULTILINE)])
        return re.sub(rf"\b(?:{spellings})\.(program_id|num_programs)\(", r"kpatch_\1(", text) + _FLAT.format(*grid)

    return replace(lifted, modules={name: rewrite(text) for name, text in lifted.modules.items()})


class GridWitnesses(Witnesses):
    """For tensors too large for that: a small launch's data comes last in a long batch, and so on a later trip."""

    def plan(self, sketches: Sequence[Sketch]) -> tuple[Witness, ...]:
        return tuple(self._witness(stretch) for sketch in sketches[:2] for stretch in self._counts(sketch))[:2]

    def _batch(self, scenario: Scenario) -> Scenario:
        return scenario

    def _translation(
        self, base: Sketch, move: Callable[[int], Sketch], granule: int, limit: int, description: str
    ) -> Iterator[Stretch]:
        at, far = partial(moved_up, base, move, granule), 2
        while not self.pairing.tests_cap(move(far * granule).inputs.grid):
            far *= 2
            if far * granule > limit:
                return
        sketch, placements = at(far)
        if placements and max(p.shift for p in placements.values()) <= _MAX_SHIFT and sketch.programs <= _MAX_PROGRAMS:
            grid = " × ".join(f"{count:,}" for count in sketch.inputs.grid)
            description = f"{description.format(f'{far * granule:,}')}, a grid of {grid},"
            yield Stretch(description, base, at, far // 2, far, racing=self._racing(move(granule)))

    def _racing(self, moved: Sketch) -> tuple[str, ...]:
        """The outputs in which the added rows write among the data.

        They do where the grown dimension is not the outermost, since the strides stay those of the small launch.
        """
        roomy = self.sketcher.sketch(moved.scenario).footprints
        written = self.sketcher.uses.written & roomy.keys() & moved.footprints.keys()
        return tuple(name for name in sorted(written) if roomy[name].high > moved.footprints[name].high)
