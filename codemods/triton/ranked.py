"""A Triton kernel's obligations that launches within the size model break."""

from dataclasses import replace
from functools import cached_property, partial
from weakref import WeakKeyDictionary

from codemods.core import form
from codemods.core.obligations import ValueFits, axis_obligations, value_obligations
from codemods.core.wraps import Wraps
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
        self._ranking: Ranking | None = None

    @cached_property
    def program(self) -> form.Program:
        program = self.lowering.program(self.binding.guards)
        program.names = frozenset((*self.launch.arguments, *self.launch.variables))
        program.aliases, program.is_unused = self.binding.tensor_names, self._is_unused
        return program

    @cached_property
    def obligations(self) -> list[ValueFits]:
        return value_obligations(self.program)

    def ranking(self, model: SizeModel) -> Ranking:
        if self._ranking is None or self._ranking.estimates.model != model:
            self._ranking = Ranking(self.program, model)
        return self._ranking


_LOWERED: WeakKeyDictionary[Kernel, list[Lowered]] = WeakKeyDictionary()


def lowered(kernel: Kernel) -> list[Lowered]:
    if kernel not in _LOWERED:
        _LOWERED[kernel] = [Lowered(kernel, launch) for launch in kernel.launches]
    return _LOWERED[kernel]


def widths_of(kernel: Kernel) -> Overflows:
    """With nothing ranked."""
    return Overflows(kernel, launches=[(own.lowering, own.program) for own in lowered(kernel)])


def find_overflows(kernel: Kernel, model: SizeModel, possible: bool) -> Overflows:
    wraps = Wraps[Value]()
    for own in lowered(kernel):
        wraps.add(risks_in(partial(own.ranking, model), own.obligations, possible))
    in_order = (value for value in kernel.flow.values if value in wraps.risks) if wraps.risks else ()
    return replace(widths_of(kernel), wraps=wraps.only(in_order))


def oversized(kernel: Kernel, model: SizeModel, possible: bool) -> dict[Site, list[Oversize]]:
    found: dict[Site, dict[int, Oversize]] = {}
    for own in lowered(kernel):
        site = own.launch.site
        for axis in axis_obligations(own.binding.grid) if own.launch.grid else ():
            rank = own.ranking(model).of_axis(axis, possible)
            is_new = site is not None and axis.axis not in found.get(site, {})
            if site and rank and (rank.confidence is Confidence.LIKELY or (possible and is_new)):
                found.setdefault(site, {})[axis.axis] = Oversize(axis.axis, *rank)
    return {site: [axes[axis] for axis in sorted(axes)] for site, axes in found.items()}
