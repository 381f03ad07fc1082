"""Launches on which 32-bit offsets wrap, yet whose right answer is that of a small launch.

Each takes the small launch's data and moves it: apart, by a huge stride; to the end of a huge batch; or to where
huge indices point. A patch that is wrong on one is rejected, so none may wrap an offset that it is not meant to cure.
"""

import ast
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from codemods.core.integers import INT32_LIMIT
from codemods.priors.model import ORDINARY, Role
from codemods.triton.addresses import magnitude_inputs
from codemods.triton.analysis import Kernel
from codemods.triton.overflows import Overflows
from codemods.triton.ranked import widths_of
from codemods.triton.values import Op, Value, ancestors
from patcher.verify.jobs import Placement, Spread, Trial, Witness
from patcher.verify.plan.pairing import Pairing
from patcher.verify.plan.ranges import Ranges
from patcher.verify.plan.scenarios import Scenarios
from patcher.verify.plan.sketch import Sketch
from patcher.verify.plan.uses import Content
from patcher.verify.plan.valuation import Scenario

# Memory is mapped in pages of 2 MiB, so data can repeat every 2^21 elements whatever their size.
_PAGE = 2**21
_STRIDE_LEVELS = 48
_STRIDE_REACH = 3 * 2**30
_MAX_COPIES = 512
_MAX_SHIFT = 2**34
_MAX_PROGRAMS = 2**26
_MAX_WITNESSES = 3
# A move keeps every tile in its place.
_GRANULES = {Role.BATCH: 16, Role.ROWS: 2**10, Role.ELEMENTS: 2**16}


@dataclass(frozen=True)
class Stretch:
    """A way to make a launch larger by any number of steps."""

    description: str
    base: Sketch
    at: Callable[[int], tuple[Sketch, dict[str, Placement]]]
    control: int
    far: int
    within_model: bool = True
    least: int = 0
    """Below this, the copies of a buffer would overlap."""
    racing: tuple[str, ...] = ()


class Witnesses:
    def __init__(self, pairing: Pairing, overflows: Overflows, cures_all: bool) -> None:
        self.pairing, self.sketcher = pairing, pairing.sketcher
        untouched = _untouched(self.sketcher.kernel, pairing.patched)
        self._left = set() if cures_all else untouched & overflows.risks.keys()
        self._safe_within_model = untouched - overflows.risks.keys()
        self.overflows = overflows.without(self._left.intersection(overflows.starts))
        self.scenarios = Scenarios(self.sketcher)

    def plan(self, sketches: Sequence[Sketch]) -> tuple[Witness, ...]:
        """Those that make the most of the kernel's findings wrap come first."""
        found: list[tuple[int, Stretch]] = []
        for sketch in sketches:
            if len(found) < _MAX_WITNESSES - 1:
                stretches = (*self._strides(sketch), *self._indices(sketch), *self._counts(sketch))
                found += [(self._hits(stretch), stretch) for stretch in stretches]
        ranked = sorted((item for item in found if item[0]), key=lambda item: -item[0])
        return tuple(self._witness(stretch) for _, stretch in ranked[:_MAX_WITNESSES])

    def _hits(self, stretch: Stretch) -> int:
        """How many of the offsets that the patch claims to cure wrap. 0 if one that it does not claim wraps too."""
        wrapping = stretch.at(stretch.far)[0].ranges.wrapping()
        unclaimed = self._left if stretch.within_model else self._left | self._safe_within_model
        return 0 if wrapping & unclaimed else len(wrapping & self.overflows.risks.keys())

    def _witness(self, stretch: Stretch) -> Witness:
        compact = self.pairing.trial(stretch.base)

        def spread(steps: int) -> Spread:
            sketch, placements = stretch.at(steps)
            return Spread(self.pairing.trial(sketch, compact), placements)

        far, edge = spread(stretch.far), _last_like(compact, spread, stretch)
        return Witness(stretch.description, compact, spread(stretch.control), far, edge, stretch.racing)

    def _tensors(self, risk: Value) -> list[str]:
        obligation = self.overflows.risks[risk].obligation
        return [name for access in (obligation.accesses or obligation.tested_by)[:1] for name in access.tensors]

    def _slope(self, base: Sketch, moved: Sketch, by: int) -> float:
        """How fast the fastest overflow grows."""
        risks = [value for value in self.overflows.risks if base.ranges.reaches(value)]
        return max((_high(moved.ranges, value) - _high(base.ranges, value) for value in risks), default=0) / by

    def _adding(self, base: Sketch, scalars: Mapping[str, int], indices: Mapping[str, int] | None = None) -> Sketch:
        inputs = base.inputs
        added = {name: value + scalars[name] for name, value in inputs.scalars.items() if name in scalars}  # type: ignore[operator]
        columns = {
            name: tuple(replace(column, start=column.start + (indices or {}).get(name, 0)) for column in table)
            for name, table in inputs.columns.items()
        }
        moved = replace(inputs, scalars={**inputs.scalars, **added}, columns=columns)
        return Sketch(base.scenario, base.valuation, Ranges(base.ranges.launch, moved), base.strides)

    # A huge stride

    def _strides(self, base: Sketch) -> Iterator[Stretch]:
        """Adding whole pages to a stride spreads the rows apart, and each such page shows the same memory."""
        behind = ancestors(self.overflows.starts, magnitude_inputs)
        steps: dict[str, int] = {}
        copies: dict[str, tuple[str, range]] = {}
        for name in self._pitches(base, [value.data for value in behind if value.op is Op.PARAM]):
            probe = self._adding(base, {name: _PAGE})
            rows = self._slope(base, probe, _PAGE)
            moved = {
                t: [a - b for a, b in zip(probe.footprints[t], span, strict=True)]
                for t, span in base.footprints.items()
            }
            moved = {tensor: ends for tensor, ends in moved.items() if any(ends)}
            if (
                rows < 2
                or not moved
                or any(t in copies or low % _PAGE or high % _PAGE for t, (low, high) in moved.items())
            ):
                continue
            step = int(_STRIDE_REACH / rows) // _PAGE * _PAGE
            fits = all(
                8 * base.footprints[t].high < step and high - low < _MAX_COPIES * _PAGE
                for t, (low, high) in moved.items()
            )
            if (
                fits
                and step >= 3 * _PAGE
                and self._adding(base, {name: step}).ranges.wrapping() <= self.overflows.risks.keys()
            ):
                steps[name] = step
                copies |= {
                    t: (name, range(min(low // _PAGE, 0), high // _PAGE + 1)) for t, (low, high) in moved.items()
                }

        def at(level: int) -> tuple[Sketch, dict[str, Placement]]:
            added = {name: step * level // _STRIDE_LEVELS // _PAGE * _PAGE for name, step in steps.items()}
            return self._adding(base, added), {t: Placement(0, added[name], each) for t, (name, each) in copies.items()}

        if steps:
            inflated = at(_STRIDE_LEVELS)[0].inputs.scalars
            description = "the same data with " + ", ".join(f"{name} = {inflated[name]:,}" for name in list(steps)[:3])
            description += ", …" * (len(steps) > 3)
            yield Stretch(description, base, at, _STRIDE_LEVELS // 2, _STRIDE_LEVELS, least=_STRIDE_LEVELS // 3 - 1)

    def _pitches(self, base: Sketch, parameters: Sequence[str]) -> list[str]:
        """The parameters that do nothing but scale addresses, largest first."""
        flow, addresses = self.sketcher.kernel.flow, self.sketcher.kernel.addresses
        linear = (Op.PARAM, Op.SAME, Op.MUL, Op.ADD, Op.SUB, Op.CAST, Op.CARRIED, Op.MERGE, Op.TUPLE, Op.BLOCK)
        found: dict[str, int] = {}
        for name in parameters:
            reached = ancestors([flow.parameters[name]], lambda v: () if v in addresses.pointers else flow.users[v])
            if (
                isinstance(value := base.inputs.scalars.get(name), int)
                and value > 1
                and all(v.op in linear for v in reached)
            ):
                found[name] = value
        return sorted(found, key=lambda name: -found[name])

    # Huge indices and counts

    def _indices(self, base: Sketch) -> Iterator[Stretch]:
        uses, risky = self.sketcher.uses, set(ancestors(self.overflows.risks, magnitude_inputs))
        movable = (Content.IDS, Content.OFFSETS, Content.COUNTERS)
        tables = [
            n
            for n in base.inputs.columns
            if self.sketcher.contents[n] in movable and not risky.isdisjoint(uses.reads[n])
        ]
        for table in tables:
            limits = [name for name in uses.limits_of(table) if isinstance(base.inputs.scalars.get(name), int)]

            def move(by: int, table: str = table, limits: list[str] = limits) -> Sketch:
                return self._adding(base, dict.fromkeys(limits, by), {table: by})

            role = uses.id_role(table) if self.sketcher.contents[table] is Content.IDS else Role.ROWS
            yield from self._translation(base, move, 64, ORDINARY[role], f"the same data with {{}} added to {table}")

    def _counts(self, small: Sketch) -> Iterator[Stretch]:
        if any(self.sketcher.contents[name] in (Content.OFFSETS, Content.PAIRS) for name in small.inputs.columns):
            return
        for role, granule in _GRANULES.items():
            if role not in {found for found, _ in small.valuation.sizes_read.values()}:
                continue
            # More rows only move the data of a batch of one.
            single = small.scenario.sized({Role.BATCH: 1})
            base = self.sketcher.sketch(self._batch(small.scenario) if role is Role.BATCH else single)
            sizes = {key: size for key, (found, size) in base.valuation.sizes_read.items() if found is role}
            description = "the same data after {} more " + ("sequences" if role is Role.BATCH else role.value)
            # Sizes with one role are mostly one dimension under several names, but may be two, as in a matmul.
            choices = [sizes, *({key: size} for key, size in list(sizes.items())[:3] if len(sizes) > 1)]
            tries = (
                self._translation(base, partial(self._grown, base, c), granule, ORDINARY[role], description)
                for c in choices
            )
            yield from itertools.islice(itertools.chain.from_iterable(tries), 1)

    def _batch(self, scenario: Scenario) -> Scenario:
        """The grid caps a batch, so its sequences have to be long."""
        return self.scenarios.lengthened(scenario)

    def _grown(self, base: Sketch, sizes: Mapping[str, int], by: int) -> Sketch:
        return self.sketcher.outline(
            base.scenario.choosing({key: size + by for key, size in sizes.items()}), base.strides
        )

    def _translation(
        self, base: Sketch, move: Callable[[int], Sketch], granule: int, limit: int, description: str
    ) -> Iterator[Stretch]:
        """A stretch under which each tensor's data only moves up."""

        at = partial(moved_up, base, move, granule)
        probe, shifts = at(4)
        fastest = self._slope(base, probe, 4)
        exposed = {name for value in self.overflows.risks for name in self._tensors(value)}
        slopes = [shifts[name].shift / 4 for name in exposed if name in shifts]
        if fastest <= 0 or not slopes:
            return
        needed = sorted(set(map(_steps_to_wrap, slopes)))
        control = _steps_to_wrap(max(fastest, *slopes)) // 4
        for far in reversed([steps for steps in needed if steps <= 8 * needed[0]]):
            sketch, placements = at(far)
            linear = all(p.shift * 4 == shifts.get(name, Placement()).shift * far for name, p in placements.items())
            small = max(p.shift for p in placements.values()) <= _MAX_SHIFT if placements else False
            valid = sketch.programs <= _MAX_PROGRAMS and self.scenarios.is_like(base, sketch)
            within = far * granule <= limit
            if control and linear and small and valid and (within or far == needed[0]):
                yield Stretch(description.format(f"{far * granule:,}"), base, at, control, far, within)
                return


def _untouched(original: Kernel, patched: Kernel) -> set[Value]:
    """The original's offsets that the patched kernel spells the same, and still computes in 32 bits."""
    wide, after = widths_of(patched).wide, _by_spelling(patched)
    return {
        old
        for spelling, values in _by_spelling(original).items()
        for old, new in zip(values, after.get(spelling, ()), strict=False)
        if new not in wide and new not in patched.flow.gated
    }


def _by_spelling(kernel: Kernel) -> dict[tuple[Op, str], list[Value]]:
    spelled: dict[tuple[Op, str], list[Value]] = {}
    for value in kernel.flow.values:
        if value.syntax and value in kernel.addresses.offsets:
            spelled.setdefault((value.op, ast.unparse(value.syntax)), []).append(value)
    return spelled


def moved_up(
    base: Sketch, move: Callable[[int], Sketch], granule: int, steps: int
) -> tuple[Sketch, dict[str, Placement]]:
    sketch = move(steps * granule)
    ends = {name: sketch.footprints.get(name, span).high - span.high for name, span in base.footprints.items()}
    return sketch, {name: Placement(shift) for name, shift in ends.items() if shift > 0}


def _high(ranges: Ranges, value: Value) -> int:
    span = ranges.of(value)
    return max(span.high, -span.low) if span else 0


def _steps_to_wrap(slope: float) -> int:
    """A power of two."""
    return 1 << (math.ceil(INT32_LIMIT / slope) - 1).bit_length()


def _last_like(compact: Trial, spread: Callable[[int], Spread], stretch: Stretch) -> Spread | None:
    """The largest spread for which the patched launch passes the same flags as for the small one."""
    if compact.unseen is None:
        return None
    flags = [name for name in compact.patched.scalars if name not in compact.unseen.scalars]
    low, high, found = stretch.least, stretch.far + 1, None
    while high - low > 1:
        middle = (low + high) // 2
        tried = spread(middle)
        if all(tried.trial.patched.scalars[name] == compact.patched.scalars[name] for name in flags):
            low, found = middle, tried
        else:
            high = middle
    return found
