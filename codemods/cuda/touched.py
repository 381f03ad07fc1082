"""Which kernels are cured whole: those that either rule is going to patch."""

from codemods.cuda.analysis import Analysis, Kernel
from codemods.cuda.launches import Launch
from codemods.cuda.overflows import Overflow, syntax_of
from codemods.cuda.ranked import find_overflows, oversized
from codemods.cuda.syntax import Syntax
from codemods.findings import Confidence, Oversize
from codemods.ignores import ignored_in_cpp
from codemods.request import Request

OFFSETS, GRIDS = "int64-offsets", "grid-stride"


def is_ignored(rule: str, analysis: Analysis, kernel: Kernel, syntax: Syntax, request: Request) -> bool:
    return request.ignores and ignored_in_cpp(rule, analysis.sources, kernel.id, *syntax.place[:2])


def long_axes(analysis: Analysis, kernel: Kernel, request: Request, possible: bool) -> dict[Launch, list[Oversize]]:
    """For the launches that are reported."""
    reported = {}
    for launch in (launch for launch in kernel.launches if launch.shown.file.path in request.paths):
        axes = [own for own in oversized(launch, request.model) if possible or own.confidence is Confidence.LIKELY]
        if axes and not is_ignored(GRIDS, analysis, kernel, launch.shown, request):
            reported[launch] = axes
    return reported


def overflows_in(kernel: Kernel, request: Request) -> list[Overflow]:
    return [overflow for view in kernel.views for overflow in find_overflows(view, request.model, request.possible)]


def is_cured_whole(
    analysis: Analysis, kernel: Kernel, request: Request, overflows: list[Overflow] | None = None
) -> bool:
    """`overflows` are the kernel's, if the caller has them already."""
    if not request.whole:
        return False
    if kernel.id in request.touched or long_axes(analysis, kernel, request, request.possible):
        return True
    overflows = overflows_in(kernel, request) if overflows is None else overflows
    places = (syntax_of(start) for overflow in overflows for start in overflow.starts)
    return any(
        own.file.path in request.paths and not is_ignored(OFFSETS, analysis, kernel, own, request) for own in places
    )
