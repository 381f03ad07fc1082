"""One made-up launch of a kernel: its scalars, strides and index tensors, and the buffers that these call for."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from codemods.priors import names
from codemods.priors.model import Role
from codemods.triton import tensors
from codemods.triton.analysis import Kernel
from codemods.triton.launches import Launch
from codemods.triton.ranked import lowered
from codemods.triton.values import Op, Symbol, ancestors, before_loads
from patcher.verify.concrete import Span
from patcher.verify.jobs import Buffer, Column, Scalar
from patcher.verify.plan.ranges import Inputs, OpenLaunch, Ranges
from patcher.verify.plan.uses import Content, Kind, Uses
from patcher.verify.plan.valuation import Scenario, Valuation

GRID_KEY = "(grid)"
SHORT_KEY = "(sequences of one token)"
_PADDING = 4096
_ALIGNMENT = 16
_SMALLEST_TILE = 16
_INTEGER_TYPES = ("int", "uint", "bool")


@dataclass(frozen=True)
class Sketch:
    scenario: Scenario
    valuation: Valuation
    ranges: Ranges
    strides: Mapping[str, int]

    @property
    def inputs(self) -> Inputs:
        return self.ranges.inputs

    @cached_property
    def footprints(self) -> dict[str, Span]:
        return self.ranges.footprints()

    @property
    def programs(self) -> int:
        return math.prod(self.inputs.grid)

    @property
    def elements(self) -> int:
        return sum(span.high - min(span.low, 0) + 1 for span in self.footprints.values())


def sentinel_key(table: str) -> str:
    return f"{table} holds"


class Sketcher:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.uses = kernel, Uses(kernel)
        self.opened = [OpenLaunch(self.uses, site) for site in lowered(kernel)]
        self.kinds = {name: self.uses.kind(name) for name in kernel.flow.parameters}
        self.contents = {name: self.uses.content(name) for name, kind in self.kinds.items() if kind is Kind.POINTER}

    def outline(self, scenario: Scenario, strides: Mapping[str, int] | None = None) -> Sketch:
        """A sketch with the given strides, or with the host's, which is enough to tell which branches it takes."""
        opened = self.opened[scenario.launch]
        valuation = Valuation(opened, scenario)
        if packed := self._packed_batch(valuation):
            valuation = Valuation(opened, replace(scenario, choices={**packed, **scenario.choices}))
        values = {name: valuation.argument(name, kind) for name, kind in self.kinds.items()}
        given = [name for name, value in values.items() if isinstance(value, Symbol) or self._is_tensor(name, value)]
        given = [name for name in given if type(scenario.choices.get(name)) is not int]
        scalars: dict[str, Scalar] = {name: value for name, value in values.items() if name not in given}
        columns = {name: found for name in given if (found := self._columns(name, given, valuation))}
        inputs = Inputs(valuation.grid() or self._any_grid(valuation), {**scalars, **(strides or {})}, columns)
        return Sketch(scenario, valuation, Ranges(opened, inputs), strides or {})

    def sketch(self, scenario: Scenario) -> Sketch:
        return self.outline(scenario, self._lay_out(self.outline(scenario)))

    def _is_tensor(self, name: str, value: object) -> bool:
        return self.kinds[name] is Kind.POINTER and value is not None

    def _any_grid(self, valuation: Valuation) -> tuple[int, ...]:
        rows = valuation.scenario.choices.get(GRID_KEY, valuation.scenario.sizes[Role.ROWS])
        assert isinstance(rows, int)
        valuation.sizes_read[GRID_KEY] = Role.ROWS, rows
        axes = {value.data for value in self.kernel.flow.values if value.op is Op.PID}
        return tuple((rows if axis == 0 else 2) if axis in axes else 1 for axis in range(3))

    def _packed_batch(self, valuation: Valuation) -> dict[str, Scalar]:
        """With a table of (sequence, tile) pairs, the batch is one row of packed sequences, two tiles for each."""
        launch, scenario = valuation.launch, valuation.scenario
        pairs = [name for name, content in self.contents.items() if content is Content.PAIRS]
        tables = [found for name in pairs if isinstance(found := valuation.argument(name, Kind.POINTER), Symbol)]
        sequences = max(scenario.sizes[Role.ROWS] // scenario.sequence, 1)
        sizes: dict[str, Scalar] = {}
        for value in ancestors([*launch.arguments.values(), *(launch.grid or ())]) if tables else ():
            if value.op is Op.SYMBOL and value.data.axis_of:
                tensor = value.data.axis_of[0]
                if any(tensor.shape is table.shape for table in tables):
                    sizes[value.data.key] = 2 * sequences
                elif valuation.opened.role(value.data) is Role.BATCH:
                    sizes[value.data.key] = sequences + 1 if any(map(names.is_per_sequence, tensor.names)) else 1
        return sizes

    def _columns(self, name: str, given: list[str], valuation: Valuation) -> tuple[Column, ...]:
        """Indices that stay in range, and that keep programs from writing to the same place."""
        scenario = valuation.scenario
        length, tables = scenario.sequence, [other for other in given if self.contents.get(other) is Content.OFFSETS]
        length = 1 if scenario.choices.get(SHORT_KEY) else length
        match self.contents.get(name):
            case Content.OFFSETS:
                return (Column(step=-(-length // _SMALLEST_TILE) if names.size_role(name) is Role.TILE else length),)
            case Content.LENGTHS:
                if self.uses.id_role(name) is Role.SMALL:
                    return (Column(start=1, step=0),)
                # Beside a table that gives the new tokens' lengths, these include a context.
                whole = length * (2 if any(map(self.uses.gives_lengths, tables)) else 1)
                return (Column(start=whole if tables else scenario.sizes[Role.ROWS], step=0),)
            case Content.PAIRS:
                return Column(divisor=2), Column(modulus=2)
            case Content.COUNTERS | Content.SIGNALS:
                return (Column(step=0),)
            case Content.FLAGS:
                return (Column(modulus=2),)
            case Content.IDS:
                entry = scenario.choices.get(sentinel_key(name))
                return (replace(self._ids(name, valuation), sentinel=entry if isinstance(entry, int) else None),)
        return ()

    def _ids(self, name: str, valuation: Valuation) -> Column:
        role, sizes = self.uses.id_role(name), valuation.scenario.sizes
        stores = (access.address for access in self.kernel.flow.accesses if access.kind == "store")
        scatters = not set(self.uses.reads[name]).isdisjoint(ancestors(stores, before_loads))
        if role in (Role.EXPERTS, Role.SMALL):
            return Column(modulus=sizes[role])
        if names.is_page_table(name) or scatters:
            return Column()
        return Column(modulus=sizes[Role.ROWS])

    def _lay_out(self, outline: Sketch) -> dict[str, int]:
        """Each stride clears all that the kernel adds to the same pointer at a finer step, so nothing overlaps."""
        launch, inputs = outline.valuation.launch, outline.inputs
        groups: dict[object, list[str]] = {}
        for name in self.uses.strides(launch):
            source = tensors.stride_source(launch.arguments[name])
            if isinstance(inputs.scalars.get(name), int) and not self.stepped(name) <= inputs.scalars.keys():
                groups.setdefault(source.args[0].data.shape if source else frozenset(self.stepped(name)), []).append(
                    name
                )
        strides = dict.fromkeys((name for group in groups.values() for name in group), 0)
        # Index tensors go first, since what is read from them decides how far the others are reached.
        for indexing in (True, False):
            chosen = [
                group for group in groups.values() if indexing != self.stepped(group[-1]).isdisjoint(inputs.columns)
            ]
            for level in range(max(map(len, chosen), default=0)):
                current = [group[level] for group in chosen if level < len(group)]
                stepped = {tensor for name in current for tensor in self.stepped(name)}
                so_far = replace(inputs, scalars={**inputs.scalars, **strides})
                inner = Ranges(outline.ranges.launch, so_far).footprints(only=stepped)
                for name in current:
                    extent = max((inner[t].high + 1 for t in self.stepped(name) if t in inner), default=1)
                    strides[name] = _stride(launch, outline.valuation, name, extent, exact=indexing)
        return strides

    def stepped(self, stride: str) -> set[str]:
        """The tensors in whose addresses a parameter takes part."""
        return self._stepped.get(stride, set())

    @cached_property
    def _stepped(self) -> dict[str, set[str]]:
        found: dict[str, set[str]] = {}
        for access in self.kernel.flow.accesses:
            bases = self.kernel.addresses.bases(access.address)
            for value in ancestors([access.address], before_loads):
                if value.op is Op.PARAM:
                    found.setdefault(value.data, set()).update(bases)
        return found

    def buffers(self, sketch: Sketch) -> dict[str, Buffer]:
        unmasked, found = sketch.ranges.footprints(masked=False), {}
        for name in self.kinds:
            if name not in sketch.inputs.scalars:
                own = sketch.footprints.get(name, Span(0, 0))
                low, high = min(own.low, 0), max(own.high, 0)
                # A mask may be read too tightly, so there is room for what lies just past it.
                size = max(high, min(unmasked.get(name, own).high, 2 * high)) + _PADDING
                columns, dtype = sketch.inputs.columns.get(name, ()), self._dtype(name, sketch)
                before = _PADDING - low // _PADDING * _PADDING
                positive = sketch.scenario.dtype == "float32"
                found[name] = Buffer(dtype, size, before, columns, name in self.uses.written, positive)
        return found

    def _dtype(self, name: str, sketch: Sketch) -> str:
        argument = sketch.valuation.launch.arguments[name]
        stated, symbol = tensors.dtype_of(argument), tensors.symbol_of(argument)
        if signal := self.uses.signals.get(name):
            return stated or ("float32" if any(isinstance(v.origin.data, float) for v in signal.operands) else "int32")
        if self.contents.get(name, Content.DATA) is Content.DATA:
            if stated and (stated.startswith(_INTEGER_TYPES) or sketch.scenario.dtype != "float32"):
                return stated
            return "float32" if self.uses.needs_float32(name) else sketch.scenario.dtype
        if stated and (stated.startswith(_INTEGER_TYPES) or self.contents[name] is Content.FLAGS):
            return stated
        return "int64" if any(map(names.usually_int64, symbol.names if symbol else [name])) else "int32"


def _stride(launch: Launch, valuation: Valuation, name: str, extent: int, exact: bool) -> int:
    source = tensors.stride_source(launch.arguments[name])
    dense = tensors.dense_stride(source) if source else None
    stated = valuation.number(dense) if dense else None
    if stated == 1 or extent <= 1:
        return 1
    if stated and extent <= stated <= 4 * extent:
        return stated
    return extent if exact or extent < _ALIGNMENT else -(-extent // _ALIGNMENT) * _ALIGNMENT
