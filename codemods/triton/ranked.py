"""A Triton kernel's obligations that are broken by launches within the size model, or by those that were observed."""

from dataclasses import replace
from functools import cached_property, partial
from weakref import WeakKeyDictionary

from codemods.core import form
from codemods.core.obligations import ValueFits, axis_obligations, value_obligations
from codemods.core.wraps import Wraps
from codemods.findings import Confidence, Oversize
from codemods.priors.model import SizeModel
from codemods.priors.ranking import Ranking, risks_in
from codemods.request import Request
from codemods.triton.analysis import Kernel
from codemods.triton.binding import HostBinding
from codemods.triton.launches import Launch, Site
from codemods.triton.lowering import Lowering
from codemods.triton.observed import judge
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
    return _in_order(widths_of(kernel), wraps)


def requested_overflows(kernel: Kernel, request: Request) -> Overflows:
    if request.launches is None:
        return find_overflows(kernel, request.model, request.possible)
    wraps, widths = Wraps[Value](), widths_of(kernel)
    for observed in request.launches.get(kernel.function.id, ()):
        found = judge(kernel.flow, observed.arguments)
        wraps.add(found.risks)
        widths = replace(widths, launches=[*widths.launches, (found.launch, found.launch.search.program)])
    return _in_order(widths, wraps)


def _in_order(widths: Overflows, wraps: Wraps[Value]) -> Overflows:
    in_order = (value for value in widths.kernel.flow.values if value in wraps.risks) if wraps.risks else ()
    return replace(widths, wraps=wraps.only(in_order))


def requested_oversized(kernel: Kernel, request: Request) -> dict[Site, list[Oversize]]:
    if request.launches is None:
        return oversized(kernel, request.model, request.possible)
    found: dict[Site, dict[int, Oversize]] = {}
    for observed in request.launches.get(kernel.function.id, ()):
        path, line = observed.site
        for site in (launch.site for launch in kernel.launches if launch.site and launch.site.module.path == path):
            if site.call.lineno <= line <= (site.call.end_lineno or 0):
                found.setdefault(site, {}).update((own.axis, own) for own in observed.oversized if own.axis)
    return {site: [axes[axis] for axis in sorted(axes)] for site, axes in found.items() if axes}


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
