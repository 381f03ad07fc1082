"""Choosing scenarios: one that the host code accepts, enough to reach given code, and one that fills a GPU."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from codemods.core.integers import GRID_YZ_LIMIT
from codemods.priors.model import Role
from codemods.triton.values import Condition, Op, Symbol, Value, ancestors
from patcher.verify.jobs import Scalar
from patcher.verify.plan.ranges import Ranges
from patcher.verify.plan.sketch import SHORT_KEY, Sketch, Sketcher, sentinel_key
from patcher.verify.plan.uses import Kind, operands
from patcher.verify.plan.valuation import Scenario, absence

_MAX_TRIES = 60
_MAX_UNROLLED = 8
_MAX_TILE = 2**15
_MAX_SMALL_ELEMENTS = 2**26
_MAX_TIMED_PROGRAMS = 2**21
_MAX_PER_PROGRAM = 2**22
_PROCESSORS = 132
_LONG_SEQUENCE = 2048
_DIVIDING = (Op.DIV, Op.CDIV, Op.MOD)
_READS = frozenset(
    {Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.CDIV, Op.MOD, Op.CAST, Op.ARANGE, Op.COUNTER, Op.LOAD, Op.OPAQUE}
)
_DATA = (Role.ROWS, Role.BATCH, Role.ELEMENTS)
Change = dict[str, Scalar]


def fits_grid(grid: Sequence[int]) -> bool:
    return min(grid) > 0 and max(grid[1:]) <= GRID_YZ_LIMIT and math.prod(grid) < 2**31


class Scenarios:
    def __init__(self, sketcher: Sketcher) -> None:
        self.sketcher = sketcher

    def accepted(self, scenario: Scenario) -> Scenario:
        """The nearest scenario that passes the asserts and `if`s on the way to the launch."""
        for test, holds in _conjuncts(self.sketcher.kernel.launches[scenario.launch].conditions):
            scenario = self._solve(scenario, [test], partial(_host_allows, test, holds)) or scenario
        sketch = self.sketcher.outline(scenario := self._with_every_axis(scenario))
        for name, value in sketch.inputs.scalars.items():
            modes, argument = self.sketcher.uses.modes(name), sketch.valuation.launch.arguments[name]
            if modes and value not in modes and argument.op is Op.SYMBOL and not argument.data.default:
                sizes = [mode for mode in modes if isinstance(mode, int) and argument.data.axis_of]
                scenario = scenario.choosing({argument.data.key: max(sizes) if sizes else modes[0]})
        return self.repaired(scenario)

    def _with_every_axis(self, scenario: Scenario) -> Scenario:
        """An axis such as `n if batched else 1` takes its size."""
        for axis, extent in enumerate(self.sketcher.kernel.launches[scenario.launch].grid or ()):
            choice = extent.origin
            if choice.op is Op.MERGE and choice.args[2].number == 1:
                scenario = self._solve(scenario, choice.args[:1], partial(_has_axis, axis)) or scenario
        return scenario

    def with_axes(self, scenario: Scenario, axes: Iterable[int]) -> Scenario:
        """With several programs on each of these axes, where some size or flag gives that."""
        grid = self.sketcher.kernel.launches[scenario.launch].grid or ()
        for axis in sorted(axes):
            if not _has_axis(axis, self.sketcher.outline(scenario)):
                longer = self.lengthened(scenario)
                scenario = self.repaired(self._solve(longer, grid[axis : axis + 1], partial(_has_axis, axis)) or longer)
        return scenario

    def repaired(self, scenario: Scenario) -> Scenario:
        """With no None where the kernel computes, tiles that Triton takes, and buffers that stay small."""
        outline = self.sketcher.outline(scenario := self._numbers_for_pointers(scenario))
        for name in self._unusable(outline):
            argument, before = outline.valuation.launch.arguments[name], outline.inputs.scalars[name]
            direct: Change = {name: {Kind.INTEGER: 1, Kind.FLOAT: 0.5}.get(self.sketcher.kinds[name], True)}

            def changed(sketch: Sketch, name: str = name, before: Scalar = before) -> bool:
                return sketch.inputs.scalars.get(name, True) not in (before, None)

            scenario = self._solve(scenario, [argument], changed, [direct]) or scenario
        if any(size & (size - 1) for size in _tiles(self.sketcher.outline(scenario).ranges)):
            whole = {role: 1 << (size - 1).bit_length() for role, size in scenario.sizes.items()}
            scenario = replace(scenario, sizes=whole, sequence=whole[Role.ROWS])
        scenario = self._less_unrolled(scenario)
        for _ in range(2):
            sketch = self.sketcher.sketch(scenario)
            if math.prod(sorted(_tiles(sketch.ranges))[-2:]) <= _MAX_TILE and sketch.elements <= _MAX_SMALL_ELEMENTS:
                break
            scenario = scenario.sized(
                {role: max(scenario.sizes[role] // 4, 64) for role in (Role.HIDDEN, Role.VOCABULARY)}
            )
        return scenario

    def _sizes_behind(self, values: Iterable[Value], sketch: Sketch) -> dict[str, tuple[Role, int]]:
        """The made-up sizes that kernel values are computed from, by key."""
        arguments, read = sketch.valuation.launch.arguments, sketch.valuation.sizes_read
        passed = (arguments[v.data] for v in ancestors(values) if v.op is Op.PARAM and v.data in arguments)
        keys = {value.data.key for value in ancestors(passed) if value.op is Op.SYMBOL}
        return {key: size for key, size in read.items() if key in keys}

    def _less_unrolled(self, scenario: Scenario) -> Scenario:
        """A `static_range` over what is taken for a large size would take minutes to compile."""
        sketch = self.sketcher.outline(scenario)
        loops = [value for value in self.sketcher.kernel.flow.values if value.op is Op.COUNTER and value.constexpr]
        for key, (role, _) in self._sizes_behind(loops, sketch).items():
            if role in (Role.ROWS, Role.OTHER) and _unrolled(sketch.ranges) > _MAX_UNROLLED:
                fewer = self.sketcher.outline(sketch.scenario.choosing({key: 4}))
                sketch = fewer if _unrolled(fewer.ranges) < _unrolled(sketch.ranges) else sketch
        return sketch.scenario

    def with_odd(self, scenario: Scenario, divisors: Iterable[Value]) -> Scenario:
        """Triton divides only once for 16 lanes where a divisor is a multiple of 16, which hides what that costs."""
        sketch = self.sketcher.outline(scenario)
        for key, (role, size) in self._sizes_behind(divisors, sketch).items():
            odd = self.sketcher.outline(sketch.scenario.choosing({key: size - 1}))
            if role not in _DATA and size % 16 == 0 and _tiles(odd.ranges) == _tiles(sketch.ranges):
                sketch = odd
        return sketch.scenario

    def _unusable(self, sketch: Sketch) -> Iterator[str]:
        """The parameters that are None where the kernel computes with them, or 0 where it divides by them."""
        uses, ranges = self.sketcher.uses, sketch.ranges
        divisors = [value.args[1] for value in uses.flow.values if value.op in _DIVIDING and ranges.reaches(value)]
        zeros = set(ancestors((divisor for divisor in divisors if ranges.of(divisor) == (0, 0)), operands))
        for name, value in sketch.inputs.scalars.items():
            parameter = uses.flow.parameters[name]
            if value is None and self.sketcher.kinds[name] is not Kind.OPTION:
                yield from [name] * any(user.op in _READS and ranges.reaches(user) for user in uses.users(parameter))
            elif value == 0 and parameter in zeros:
                yield name

    def _numbers_for_pointers(self, scenario: Scenario) -> Scenario:
        """Some parameters are a table in one variant of a kernel and a plain number in another."""
        ranges, uses = self.sketcher.outline(scenario).ranges, self.sketcher.uses
        changes: dict[str, Scalar] = {}
        for name in self.sketcher.contents:
            reads = uses.reads.get(name, [])
            added = [
                u for u in uses.users(uses.flow.parameters[name]) if ranges.reaches(u) and u.op in (Op.ADD, Op.MUL)
            ]
            added = [user for user in added if user.op is Op.MUL or user.vector]
            if (
                reads
                and added
                and name not in uses.written
                and not any(read.vector or ranges.reaches(read) for read in reads)
            ):
                changes[name] = scenario.sizes[Role.TILE] if any(user.op is Op.MUL for user in added) else 0
            elif type(scenario.choices.get(name)) is int:
                changes[name] = True
        return scenario.choosing(changes)

    def reaching(self, scenario: Scenario, target: Value, ranges_in: Callable[[Sketch], Ranges]) -> Scenario | None:
        """A scenario near this one in which `target` is computed. `ranges_in` reads the kernel that it belongs to."""
        return self._reaching(scenario, target, ranges_in) or self._reaching(
            self.lengthened(scenario), target, ranges_in
        )

    def _reaching(self, scenario: Scenario, target: Value, ranges_in: Callable[[Sketch], Ranges]) -> Scenario | None:
        arguments = self.sketcher.kernel.launches[scenario.launch].arguments
        for test, holds in _conjuncts(target.guard):
            parameters = [v.data for v in ancestors([test]) if v.op is Op.PARAM and v.data in arguments]

            def passes(sketch: Sketch, test: Value = test, holds: bool = holds) -> bool:
                return ranges_in(sketch).truth(test) is not (not holds)

            # A branch that no launch in sight takes is still the kernel's, so its parameter is set directly.
            direct = [{name: value} for name in parameters for value in self._direct(name, test)]
            direct += [{sentinel_key(name): entry} for name, entry in self.sketcher.uses.sentinels(test)]
            direct.append({SHORT_KEY: True})
            solved = self._solve(scenario, [*(arguments[name] for name in parameters), test], passes, direct)
            if solved is None:
                return None
            scenario = solved
        scenario = self.repaired(scenario)
        return scenario if ranges_in(self.sketcher.outline(scenario)).reaches(target) else None

    def _direct(self, name: str, test: Value) -> list[Scalar]:
        kind = self.sketcher.kinds[name]
        return [True, False] if kind is Kind.FLAG else [True] if kind is Kind.POINTER else _near(_constants([test]))

    def _solve(
        self,
        scenario: Scenario,
        sources: Sequence[Value],
        passes: Callable[[Sketch], bool],
        last: Iterable[Change] = (),
    ) -> Scenario | None:
        now = self.sketcher.outline(scenario)
        if passes(now):
            return scenario
        symbols = [value.data for value in ancestors(sources) if value.op is Op.SYMBOL]
        flips = [change for symbol in symbols for change in _flips(symbol, now)]
        sides = [side for value in ancestors(sources[-1:]) if value.op is Op.COMPARE for side in value.args]
        numbers = [*sorted(filter(None, map(now.valuation.number, sides)), reverse=True), *_near(_constants(sources))]
        # Rows are the last to be resized, since the other launches of a check are grown from them.
        sizes = sorted((s for s in symbols if not s.tensor), key=lambda s: now.valuation.opened.role(s) in _DATA)
        resized = [
            {symbol.key: number} for symbol in sizes for number in dict.fromkeys(numbers) if _may_be(symbol, number)
        ]
        pairs = (first | second for first, second in itertools.combinations(flips, 2))
        for change in (*itertools.islice(itertools.chain(flips, resized, pairs), _MAX_TRIES), *last):
            sketch = self.sketcher.outline(scenario.choosing(change))
            if passes(sketch) and fits_grid(sketch.inputs.grid):
                return sketch.scenario
        return None

    def filling(self, scenario: Scenario, targets: Sequence[int]) -> Iterator[Sketch]:
        """For each number of elements in turn, a launch of about that size, as far as the grid allows."""
        scenario = replace(scenario, processors=_PROCESSORS).sized({Role.ELEMENTS: 2**16})
        doubled = scenario.sized({Role.BATCH: 2 * scenario.sizes[Role.BATCH]})
        roles = [Role.ROWS, Role.ELEMENTS]
        if self.sketcher.outline(doubled).programs > self.sketcher.outline(scenario).programs:
            roles = [Role.BATCH, Role.ELEMENTS]
            longer = self.lengthened(scenario)
            scenario = longer if self.sketcher.sketch(longer).elements <= targets[0] else scenario
        sketch = self.sketcher.sketch(scenario)
        for target in targets:
            while sketch.elements < target:
                factor = 2 ** max(int(math.log2(target / max(sketch.elements, 1)) / 2), 1)
                sizes = {role: sketch.scenario.sizes[role] * factor for role in roles}
                larger = self.sketcher.sketch(sketch.scenario.sized(sizes))
                stalls = larger.elements < 1.2 * sketch.elements or larger.elements > 4 * target
                serial = larger.elements > _MAX_PER_PROGRAM * larger.programs
                if stalls or serial or larger.programs > _MAX_TIMED_PROGRAMS or not self.is_like(sketch, larger):
                    break
                sketch = larger
            yield sketch

    def lengthened(self, scenario: Scenario) -> Scenario:
        """With sequences of a usual length, unless a tile has to hold a whole one."""
        longer = replace(scenario.sized({Role.ROWS: _LONG_SEQUENCE}), sequence=_LONG_SEQUENCE)
        return longer if self.is_like(self.sketcher.outline(scenario), self.sketcher.outline(longer)) else scenario

    def is_like(self, small: Sketch, large: Sketch) -> bool:
        """Whether a larger launch is valid, and is still much the same kernel."""
        tiles = [math.prod(sorted(_tiles(sketch.ranges))[-2:]) for sketch in (small, large)]
        return fits_grid(large.inputs.grid) and tiles[1] <= max(tiles[0], _MAX_TILE // 2)


def _host_allows(test: Value, holds: bool, sketch: Sketch) -> bool:
    return sketch.valuation.holds(test) in (holds, None)


def _has_axis(axis: int, sketch: Sketch) -> bool:
    return sketch.inputs.grid[axis] > 1


def _unrolled(ranges: Ranges) -> int:
    """How many copies `static_range` makes of the innermost code, which is what compile time follows."""
    nests = {tuple(t for t, _ in v.guard if t.op is Op.COUNTER and t.constexpr) for v in ranges.uses.flow.values}
    return max(math.prod(max(ranges.trips(loop), 1) for loop in nest) for nest in nests)


def _tiles(ranges: Ranges) -> list[int]:
    """The length of each distinct tile axis."""
    lanes = [value for value in ranges.uses.flow.values if value.op is Op.ARANGE and ranges.reaches(value)]
    spans = {value.args[1].origin: ranges.of(value) for value in lanes}
    return [span.high - span.low + 1 for span in spans.values() if span]


def _conjuncts(conditions: Iterable[Condition]) -> Iterator[Condition]:
    for test, holds in conditions:
        origin = test.origin
        if origin.op is Op.NOT:
            yield from _conjuncts([(origin.args[0], not holds)])
        elif origin.op is (Op.AND if holds else Op.OR):
            yield from _conjuncts((arg, holds) for arg in origin.args)
        else:
            yield test, holds


def _may_be(symbol: Symbol, value: Scalar) -> bool:
    return not symbol.axis_of or (isinstance(value, int) and value > 0)


def _flips(symbol: Symbol, now: Sketch) -> Iterator[Change]:
    if not symbol.axis_of:
        yield {absence(symbol): not now.scenario.choices.get(absence(symbol), symbol.optional)}
    if not symbol.tensor and not symbol.axis_of and symbol.key not in now.valuation.sizes_read:
        for value in (True, False):
            yield {absence(symbol): False, symbol.key: value}


def _constants(sources: Iterable[Value]) -> list[Scalar]:
    compared = (arg.origin for value in ancestors(sources) if value.op is Op.COMPARE for arg in value.args)
    return list(dict.fromkeys(v.data for v in compared if v.op is Op.CONST and isinstance(v.data, int | float | str)))


def _near(constants: Iterable[Scalar]) -> list[Scalar]:
    """Values on both sides of each constant, powers of two first."""
    found: list[Scalar] = []
    for constant in constants:
        if isinstance(constant, int):
            found += [n for n in (1 << max(constant, 0).bit_length(), constant, constant // 2) if 0 < n <= 2**16]
        else:
            found += [constant, constant + 0.5] if isinstance(constant, float) else [constant]
    return list(dict.fromkeys([*found, 256, 16, 2, 1]))
