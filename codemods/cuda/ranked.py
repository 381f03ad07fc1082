"""A C++ kernel's obligations that launches within the size model break."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from weakref import WeakKeyDictionary

from codemods.core import form
from codemods.core.facts import orderings
from codemods.core.obligations import axis_obligations, exact_inputs, threads_obligation, value_obligations
from codemods.core.wraps import Risk, Wraps
from codemods.cuda.analysis import View
from codemods.cuda.launches import Launch
from codemods.cuda.lowering import Lowering
from codemods.cuda.overflows import Overflow
from codemods.cuda.types import Kind
from codemods.cuda.values import Op, Trace, Value
from codemods.findings import Confidence, Oversize
from codemods.groups import grouped
from codemods.priors.model import SizeModel
from codemods.priors.ranking import Ranking, risks_in


class Ranked:
    """One view of a kernel under a size model."""

    def __init__(self, view: View, model: SizeModel) -> None:
        self.view, self.model, self.lowering = view, model, Lowering(view)

    @cached_property
    def program(self) -> form.Program:
        return self.lowering.program()

    @cached_property
    def ranking(self) -> Ranking:
        return Ranking(self.program, self.model)

    def largest(self, value: Value) -> float:
        return self.ranking.largest(self.lowering.node(value))


def find_overflows(view: View, model: SizeModel, possible: bool) -> list[Overflow]:
    ranked = Ranked(view, model)
    obligations = value_obligations(ranked.program)
    risks = risks_in(ranked.ranking, obligations, possible) if obligations else {}
    wraps = Wraps[Value]()
    wraps.add(risks)
    # An index that wraps is a fault of its own, whatever the host has cut down before.
    on_device = wraps.only(value for value in wraps.risks if value.on_device and value.origin.on_device)
    starts, order = {*wraps.starts, *on_device.starts}, {value: n for n, value in enumerate(ranked.lowering.nodes)}
    links = _links(ranked.program, risks)
    overflows = []
    for group in grouped(
        sorted(wraps.risks, key=order.__getitem__), lambda v: (v, *wraps.nearest[v], *links.get(v, ()))
    ):
        own = [value for value in group if value in starts]
        shown = [value for value in own if value in on_device.risks or _fills_field(value, group, wraps)] or own
        overflows.append(Overflow(view, ranked, group, {value: wraps.risks[value] for value in shown}))
    return overflows


def _links(program: form.Program, risks: Mapping[form.Node, Risk]) -> dict[object, list[object]]:
    """A widened index is no use under a limit that has wrapped, or in a grid that has."""

    def nearest(*nodes: form.Node) -> list[object]:
        behind = form.ancestors(nodes, lambda node: () if node in risks else _grid_or_inputs(node))
        return [node.source for node in behind if node in risks]

    tests = {pair[:2] for access in program.accesses for pair in orderings(access.conditions)} if risks else ()
    links: dict[object, list[object]] = {}
    for tied in (*(nearest(*sides) for sides in tests), *([node.source, *nearest(*node.operands)] for node in risks)):
        for source in tied[1:]:
            links.setdefault(source, []).append(tied[0])
    return links


def _grid_or_inputs(node: form.Node) -> Iterator[form.Node]:
    yield from node.operands if isinstance(node, form.Index) else exact_inputs(node)


def _fills_field(start: Value, group: list[Value], wraps: Wraps[Value]) -> bool:
    """A parameter that the launch cuts down is mended with the offsets that it limits. A field is far from them."""
    fields = (value for value in group if value.op is Op.ASSIGN and _is_field(value))
    return any(start is value or start in wraps.causes(value) for value in fields)


def _is_field(assigned: Value) -> bool:
    declared = assigned.data.declared
    return declared is not None and declared.is_field


_OVERSIZED: WeakKeyDictionary[Launch, tuple[SizeModel, list[Oversize]]] = WeakKeyDictionary()


def oversized(launch: Launch, model: SizeModel) -> list[Oversize]:
    """A cooperative launch has to fit on the GPU at once, which is a far lower limit."""
    if launch.is_cooperative:
        return []
    if launch not in _OVERSIZED or _OVERSIZED[launch][0] is not model:
        _OVERSIZED[launch] = model, [*_too_many_threads(launch, model), *_too_many_blocks(launch, model)]
    return _OVERSIZED[launch][1]


def _too_many_blocks(launch: Launch, model: SizeModel) -> list[Oversize]:
    if all(extent.number for extent in launch.extents("grid")[1:]):
        return []
    ranked = of_launch(launch, model)
    ranks = ((axis, ranked.ranking.of_axis(axis)) for axis in axis_obligations(ranked.program.grid))
    return [Oversize(axis.axis, *rank) for axis, rank in ranks if rank]


def _too_many_threads(launch: Launch, model: SizeModel) -> list[Oversize]:
    """Only where that is likely, since most kernels would gain a loop over x otherwise."""
    sizes = launch.extents("grid")[0], launch.extents("block")[0]
    if not launch.is_hip or any(size.type.kind is not Kind.INTEGER for size in sizes):
        return []
    ranked = of_launch(launch, model)
    obligation = threads_obligation(*map(ranked.lowering.node, sizes))
    rank = ranked.ranking.of_axis(obligation, possible=False)
    return [Oversize(0, *rank, counts_threads=True)] if rank and rank.confidence is Confidence.LIKELY else []


def of_launch(launch: Launch, model: SizeModel) -> Ranked:
    """The host's side alone."""
    return Ranked(View(Trace(launch.trace.function), launch), model)
