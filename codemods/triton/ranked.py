"""A Triton kernel's obligations that launches within the size model break."""

from dataclasses import replace
from functools import cached_property
from weakref import WeakKeyDictionary

from codemods.core import form
from codemods.core.obligations import ValueFits, axis_obligations, value_obligations
from codemods.core.wraps import Risk, Wraps
from codemods.findings import Confidence, Oversize
from codemods.priors.model import SizeModel
from codemods.priors.ranking import Ranking, risks_in
from codemods.triton.analysis import Kernel
from codemods.triton.binding import HostBinding
from codemods.triton.launches import Launch, Site
from codemods.triton.lowering import Lowering
from codemods.triton.overflows import Overflows
from codemods.triton.values import Value


class Lowered:
    """A kernel as one launch in the source starts it."""

    def __init__(self, kernel: Kernel, launch: Launch) -> None:
        self.launch, self.binding, self._is_unused = launch, HostBinding(launch), kernel.is_unused
        self.lowering = Lowering(kernel.addresses, self.binding)
        self._rankings: list[Ranking] = []
        self._risks: list[tuple[tuple[SizeModel, bool], dict[form.Node, Risk]]] = []

    @cached_property
    def program(self) -> form.Program:
        program = self.lowering.program(self.binding.guards)
        program.names = frozenset((*self.launch.arguments, *self.launch.variables))
        program.aliases, program.is_unused = self.binding.tensor_names, self._is_unused
        program.dense_strides = self.binding.dense_strides
        return program

    @cached_property
    def obligations(self) -> list[ValueFits]:
        return value_obligations(self.program)

    def ranking(self, model: SizeModel) -> Ranking:
        limited = replace(model, lifts_grid=False)
        ranking = next((own for own in self._rankings if own.estimates.model == limited), None)
        if ranking is None:
            self._rankings.append(ranking := Ranking(self.program, limited))
        return ranking.with_grid(lifted=model.lifts_grid or bool(self.binding.folded))

    def risks(self, model: SizeModel, possible: bool) -> dict[form.Node, Risk]:
        known = next((risks for key, risks in self._risks if key == (model, possible)), None)
        if known is None:
            known = risks_in(self.ranking(model), self.obligations, possible) if self.obligations else {}
            self._risks.append(((model, possible), known))
        return known


_LOWERED: WeakKeyDictionary[Kernel, list[Lowered]] = WeakKeyDictionary()


def lowered(kernel: Kernel) -> list[Lowered]:
    if kernel not in _LOWERED:
        _LOWERED[kernel] = [Lowered(kernel, launch) for launch in kernel.launches]
    return _LOWERED[kernel]


def widths_of(kernel: Kernel) -> Overflows:
    """With nothing ranked."""
    return Overflows(kernel, launches=[(own.lowering, own.program) for own in lowered(kernel)])


def find_overflows(kernel: Kernel, model: SizeModel, possible: bool, whole: bool = False) -> Overflows:
    """With `whole`, also what only the roomy model shows."""
    wraps = Wraps[Value]()
    for own in lowered(kernel):
        roomy = own.risks(model.roomy(), False) if whole else {}
        unlikely = {node: risk._replace(confidence=Confidence.POSSIBLE) for node, risk in roomy.items()}
        wraps.add(unlikely | own.risks(model, possible))
    return in_order(widths_of(kernel), wraps)


def in_order(widths: Overflows, wraps: Wraps[Value]) -> Overflows:
    ordered = (value for value in widths.kernel.flow.values if value in wraps.risks) if wraps.risks else ()
    return replace(widths, wraps=wraps.only(ordered))


def oversized(kernel: Kernel, model: SizeModel, possible: bool) -> dict[Site, list[Oversize]]:
    found: dict[Site, dict[int, Oversize]] = {}
    for own in lowered(kernel):
        site = own.launch.site
        for axis in axis_obligations(own.binding.grid) if own.launch.grid else ():
            rank = None if axis.axis in own.binding.folded else own.ranking(model).of_axis(axis, possible)
            is_new = site is not None and axis.axis not in found.get(site, {})
            if site and rank and (rank.confidence is Confidence.LIKELY or (possible and is_new)):
                found.setdefault(site, {})[axis.axis] = Oversize(axis.axis, *rank)
    return {site: [axes[axis] for axis in sorted(axes)] for site, axes in found.items()}
