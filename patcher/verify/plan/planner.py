"""Planning the jobs that check one changed kernel."""

import difflib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from codemods.priors.model import Role
from codemods.triton.analysis import Kernel
from codemods.triton.kernels import JitFunction
from codemods.triton.modules import Project
from codemods.triton.overflows import Overflows
from codemods.triton.ranked import widths_of
from codemods.triton.values import Op, Value
from patcher.verify.jobs import Job, Trial
from patcher.verify.lift import lift
from patcher.verify.plan.grid_witnesses import GridWitnesses, plan_oversized
from patcher.verify.plan.pairing import Pairing, Unplannable
from patcher.verify.plan.races import changed_steps, plan_protocol
from patcher.verify.plan.ranges import Ranges
from patcher.verify.plan.scenarios import Scenarios, fits_grid
from patcher.verify.plan.sketch import Sketch, Sketcher
from patcher.verify.plan.uses import loaded
from patcher.verify.plan.valuation import Scenario
from patcher.verify.plan.witnesses import Witnesses

Line = tuple[JitFunction, int]
_MAX_TRIALS = 6
_MAX_ELEMENTS = 2**28
_TIMED_ELEMENTS = (2**25, 2**28)
# Tried in turn, until the original compiles and runs.
_PROFILES = (
    Scenario(),
    Scenario(dtype="float32", config=1).sized({Role.HEAD_SIZE: 32, Role.TILE: 32, Role.OTHER: 32, Role.HIDDEN: 256}),
    Scenario(dtype="float16", sequence=64, queries_per_key=16).sized(
        dict.fromkeys((Role.ROWS, Role.HIDDEN, Role.VOCABULARY, Role.OTHER), 64) | {Role.HEADS: 2, Role.SMALL: 2}
    ),
    # For a kernel that multiplies integers, and asserts that its sizes are whole tiles.
    Scenario(dtype="int8").sized(dict.fromkeys((Role.ROWS, Role.HEAD_SIZE, Role.OTHER), 256)),
)


@dataclass(frozen=True)
class Change:
    """One kernel, before and after."""

    original: Kernel
    patched: Kernel
    before: Project
    after: Project
    overflows: Overflows
    """Of the original."""
    cures_all: bool
    recorded: Sequence[Trial] = ()
    """Launches of the original, from the user's own command."""


@dataclass(frozen=True)
class Plan:
    job: Job
    reached: Sequence[frozenset[Line]]
    """The changed lines that each of its trials runs."""


@dataclass(frozen=True)
class _Goal:
    """A value that some launch should compute, in the version of the kernel that `ranges_in` reads."""

    value: Value
    ranges_in: Callable[[Sketch], Ranges]

    def is_met(self, sketch: Sketch) -> bool:
        return self.ranges_in(sketch).reaches(self.value)


def _own_ranges(sketch: Sketch) -> Ranges:
    return sketch.ranges


class Planner:
    def __init__(self, change: Change, on_gpu: bool) -> None:
        self.change, self.on_gpu = change, on_gpu
        self.sketcher = Sketcher(change.original)
        self.scenarios = Scenarios(self.sketcher)
        self.pairing = Pairing(self.sketcher, change.patched, change.after)
        self._protocol = changed_steps(change.original, change.patched)

    def plans(self) -> Iterator[Plan]:
        """Each plan is for when the one before it could not run the original."""
        lifted = Job(
            lift(self.change.before, self.change.original.function),
            lift(self.change.after, self.change.patched.function),
            (),
        )
        failure, planned = None, False
        # Sums in 16 bits would hide a lost update, so a protocol starts in float32.
        for profile in (_PROFILES[1], *_PROFILES[:3:2]) if self._protocol else _PROFILES:
            try:
                plan = self._plan(lifted, profile)
            except Unplannable as reason:
                failure = failure or reason
            else:
                planned = True
                yield plan
        if failure and not planned:
            raise failure

    @cached_property
    def _targets(self) -> list[Value]:
        """What the patched kernel computes on changed lines, one value for each line and guard."""
        # A new helper is compared with the kernel, whose body may have moved there.
        before = {(f.id.path, f.name): f for f in self.change.original.flow.functions}
        changed = {
            f: _changed_lines(before.get((f.id.path, f.name), self.change.original.function), f)
            for f in self.change.patched.flow.functions
        }
        found: dict[object, Value] = {}
        for value in self.change.patched.flow.values:
            if value.syntax and value.function and value.syntax.lineno in changed[value.function]:
                found.setdefault((value.function, value.syntax.lineno, value.guard), value)
        return list(found.values())

    @cached_property
    def changed_lines(self) -> frozenset[Line]:
        return frozenset(map(_line, self._targets))

    def _reached(self, ranges: Ranges) -> frozenset[Line]:
        return frozenset(_line(value) for value in self._targets if ranges.reaches(value))

    def _plan(self, job: Job, profile: Scenario) -> Plan:
        recorded = [self._replay(trial) for trial in self.change.recorded]
        reached = [self._reached(self.pairing.ranges_of(trial.patched, {})) for trial in recorded]
        try:
            sketches = self._cover(profile)
        except Unplannable:
            if not recorded:
                raise
            sketches = []
        made_up = [self._reached(self.pairing.ranges(sketch)) for sketch in sketches]
        # Made-up launches fill in for the branches and the host code that recorded ones leave out.
        needed = not recorded or self.pairing.added or self.changed_lines.difference(*reached)
        job = replace(job, trials=(*recorded, *map(self.pairing.compared, sketches if needed else ())))
        if self._protocol:
            job = replace(
                job,
                protocol=plan_protocol(self._protocol, self.pairing, job.patched, sketches[:1] if self.on_gpu else []),
            )
        if self.on_gpu:
            timed = max(zip(sketches, made_up, strict=True), key=lambda pair: len(pair[1]))[0] if sketches else None
            largest = sorted(recorded, key=lambda trial: sum(buffer.size for buffer in trial.buffers.values()))[-1:]
            variants = [timed, *[sketch for sketch in sketches if sketch is not timed][:1]] if timed else []
            timings = tuple((*largest, *self._ladder(sketch)) for sketch in variants) or (tuple(largest),)
            kind = GridWitnesses if self.pairing.caps_grid else Witnesses
            witnesses = kind(self.pairing, self.change.overflows, self.change.cures_all).plan(
                () if job.protocol else sketches
            )
            if self.pairing.caps_grid and sketches:
                job = replace(job, oversized=plan_oversized(self.pairing, job.original, sketches[0].scenario))
            host_code = self.pairing.host_code(timed) if timed else None
            job = replace(job, timings=timings, witnesses=witnesses, host_code=host_code)
        return Plan(job, [*reached, *(made_up if needed else ())])

    def _ladder(self, sketch: Sketch) -> list[Trial]:
        wide = widths_of(self.change.patched).wide
        divisions = (value for value in wide if value.op in (Op.DIV, Op.MOD) and value.vector)
        scenario = self.scenarios.with_odd(sketch.scenario, [v.args[1] for v in divisions if not v.args[1].constexpr])
        rungs = {id(rung): rung for rung in self.scenarios.filling(scenario, _TIMED_ELEMENTS)}
        return [self.pairing.trial(rung) for rung in rungs.values()]

    def _replay(self, trial: Trial) -> Trial:
        """A recorded launch is small enough for 32 bits, so it runs with any added flag both off and left out."""
        defaults = self.change.patched.function.defaults
        flags = [name for name in self.pairing.added if getattr(defaults.get(name), "value", None) is True]
        scalars = {**trial.original.scalars, **dict.fromkeys(flags, False)}
        patched = replace(trial.original, scalars=scalars)
        return replace(trial, patched=patched, unseen=self.pairing.unseen(patched))

    def _cover(self, profile: Scenario) -> list[Sketch]:
        """As few launches as reach every changed line and launch site and, where they can, every overflow."""
        launches = self.change.original.launches
        order = sorted(range(len(launches)), key=lambda index: launches[index].grid is None)
        first = self._first_usable([replace(profile, launch=index) for index in order])
        if self.pairing.caps_grid:
            longer = self.sketcher.sketch(self.scenarios.with_axes(first.scenario, self.pairing.capped_axes))
            first = first if _obstacle(longer) else longer
        sketches = [first]
        wanted = [_Goal(value, self.pairing.ranges) for value in {v.guard: v for v in self._targets}.values()]
        wanted += [_Goal(value, _own_ranges) for value in {v.guard: v for v in self.change.overflows.starts}.values()]
        while len(sketches) < _MAX_TRIALS and (wanted := [goal for goal in wanted if not goal.is_met(sketches[-1])]):
            # Each launch needs a compile of its own anyway, so it may as well try another autotune config.
            sketch = self._meeting(wanted, replace(first.scenario, config=profile.config + len(sketches)))
            if sketch is None:
                break
            sketches.append(sketch)
        sites = {launches[index].site: index for index in reversed(order) if self.pairing.changed_arguments(index)}
        others = [index for site, index in sites.items() if site is not launches[first.scenario.launch].site]
        return sketches + [self._first_usable([replace(profile, launch=index)]) for index in others]

    def _meeting(self, goals: Sequence[_Goal], scenario: Scenario) -> Sketch | None:
        """A launch that meets as many of `goals` as go together."""
        best: Sketch | None = None
        met: list[_Goal] = []
        for goal in goals:
            if best is None or not goal.is_met(best):
                found = self.scenarios.reaching(best.scenario if best else scenario, goal.value, goal.ranges_in)
                sketch = self.sketcher.sketch(found) if found else None
                if sketch is None or _obstacle(sketch) or not all(earlier.is_met(sketch) for earlier in met):
                    continue
                best = sketch
            met.append(goal)
        return best

    def _first_usable(self, scenarios: Sequence[Scenario]) -> Sketch:
        obstacles = []
        for scenario in scenarios:
            sketch = self.sketcher.sketch(self.scenarios.accepted(scenario))
            obstacles.append(_obstacle(sketch))
            if obstacles[-1] is None:
                return sketch
        raise Unplannable(obstacles[0])


def _line(value: Value) -> Line:
    assert value.function is not None and value.syntax is not None
    return value.function, value.syntax.lineno


def _obstacle(sketch: Sketch) -> str | None:
    addresses = sketch.ranges.uses.addresses
    casts = (value for value in addresses.pointers if value.op is Op.CAST and loaded(value).op is Op.LOAD)
    if any(map(sketch.ranges.reaches, casts)) or not all(addresses.bases(a.address) for a in sketch.ranges.accesses):
        return "it reads pointers from memory or from a tuple"
    if any(
        value.op is Op.BLOCK and value.data == "host" and sketch.ranges.reaches(value)
        for value in sketch.ranges.uses.flow.values
    ):
        return "it takes a tensor descriptor made on the host"
    if not fits_grid(sketch.inputs.grid):
        return f"its grid comes to {tuple(sketch.inputs.grid)}; --run can record a real one"
    return (
        "even a small launch needs too much memory; --run can record a real one"
        if sketch.elements > _MAX_ELEMENTS
        else None
    )


def _changed_lines(before: JitFunction, after: JitFunction) -> set[int]:
    def lines(function: JitFunction) -> list[str]:
        return [
            line.strip() for line in function.module.source.lines[function.node.lineno - 1 : function.node.end_lineno]
        ]

    matcher = difflib.SequenceMatcher(None, lines(before), lines(after), autojunk=False)
    blocks = [(start, end) for tag, _, _, start, end in matcher.get_opcodes() if tag != "equal"]
    # Where lines were only removed, the next one stands for them.
    return {after.node.lineno + line for start, end in blocks for line in range(start, max(end, start + 1))}
