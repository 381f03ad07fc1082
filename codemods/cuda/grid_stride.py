"""grid-stride: a launch fails once its grid passes 65,535 on y or z, or on HIP once x has 2^32 threads.

The fix caps the grid and loops inside the kernel, so that it stays one launch, as a CUDA graph needs.
"""

import contextlib
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain

from codemods.core.integers import INT32_LIMIT
from codemods.cuda import spelling
from codemods.cuda.analysis import Analysis, Kernel
from codemods.cuda.declarations import Function
from codemods.cuda.edits import checked, read_again
from codemods.cuda.grid_caps import Cap, cap_grid, comparable, is_wide
from codemods.cuda.grid_counts import holders
from codemods.cuda.grid_loop import loop_edits
from codemods.cuda.grid_reads import Builtin, redirect
from codemods.cuda.int64_offsets import casts_for, widened, wrapping
from codemods.cuda.launches import Launch, Passing
from codemods.cuda.loop_types import chosen_edits, type_names
from codemods.cuda.protocols import spin_waits
from codemods.cuda.ranked import of_launch, oversized
from codemods.cuda.references import namesakes, require_known_launches
from codemods.cuda.touched import GRIDS, is_cured_whole, long_axes
from codemods.cuda.types import Kind
from codemods.cuda.values import Op
from codemods.cuda.variants import with_variants
from codemods.findings import Finding
from codemods.groups import grouped
from codemods.messages import grid_finding
from codemods.patches import Candidate, Edit, NoFix, Patch, compose
from codemods.priors.model import SizeModel
from codemods.request import Request

RULE = GRIDS


def run(analysis: Analysis, kernels: Sequence[Kernel], request: Request) -> Iterator[Patch]:
    found = {kernel: own for kernel in kernels if (own := _findings(analysis, kernel, request))}

    for sharing in grouped(list(found), lambda kernel: (*_shared(analysis, kernel), *_sites(kernel), *_grids(kernel))):
        # A dim3 can be capped where it is made only if all of its kernels are looped.
        patch = _planned(analysis, sharing, found, kernels, request)
        groups = grouped(sharing, lambda kernel: (*_shared(analysis, kernel), *_sites(kernel)))
        if patch.fixable or len(groups) == 1:
            yield patch
        else:
            yield from (_planned(analysis, group, found, kernels, request) for group in groups)


def _shared(analysis: Analysis, kernel: Kernel) -> list[Function]:
    helpers = (f for f in kernel.views[0].trace.functions if "blockIdx" in f.syntax.text)
    return [*namesakes(analysis, kernel.function), *helpers]


def _sites(kernel: Kernel) -> list[object]:
    return [launch.spelled for launch in kernel.launches if launch.spelled]


def _grids(kernel: Kernel) -> list[object]:
    return [launch.grid.origin for launch in kernel.launches if launch.grid.origin.op in (Op.STRUCT, Op.LIST)]


def _planned(
    analysis: Analysis,
    group: list[Kernel],
    found: Mapping[Kernel, list[Finding]],
    kernels: Sequence[Kernel],
    request: Request,
) -> Patch:
    listed = {finding.place: finding for kernel in reversed(group) for finding in found[kernel]}
    findings, candidates = tuple(listed[place] for place in sorted(listed)), tuple[Candidate, ...]()
    # Once a launch is patched, an axis that is only possibly too long costs little more.
    axes = sorted({o.axis for k in group for launch in k.launches for o in oversized(launch, request.model)})
    try:
        group = _with_overloads(analysis, group)
        summary = f"a loop over grid {' and '.join('xyz'[axis] for axis in axes)}"
        plain = Candidate(summary, _patch(analysis, group, kernels, axes, None, request))
        candidates = request.wanted(chain([plain], _gated(analysis, group, kernels, axes, summary, request)))
    except NoFix as reason:
        findings = tuple(replace(finding, no_fix=str(reason)) for finding in findings)
    changes = frozenset(code for k in group for code in (*map(analysis.id_of, _shared(analysis, k)), *_sites(k)))
    return Patch(RULE, findings, tuple(kernel.id for kernel in group), candidates, changes=changes)


def _findings(analysis: Analysis, kernel: Kernel, request: Request) -> list[Finding]:
    """A macro's launch is reported at its first use in each function."""
    reported = long_axes(analysis, kernel, request, request.possible)
    further = long_axes(analysis, kernel, request, possible=True) if request.whole else {}
    if further and is_cured_whole(analysis, kernel, request):
        reported = further | reported
    findings: dict[object, Finding] = {}
    for launch, axes in reported.items():
        finding = grid_finding(RULE, launch.shown.place, kernel.function.name, axes)
        findings.setdefault((launch.trace, launch.spelled or launch, finding.confidence), finding)
    return list(findings.values())


def _require_fitting(launch: Launch, axes: Collection[int], model: SizeModel) -> None:
    """For axes whose count reaches the kernel in 32 bits."""
    sizes = [size for axis, size in enumerate(launch.extents("grid")) if axis in axes and is_wide(size)]
    if any(of_launch(launch, model).largest(size) >= 2**32 for size in sizes):
        raise NoFix("its grid's size can pass 2^32, and cannot be handed to the kernel in 64 bits")


def _require_short_x(launch: Launch, model: SizeModel) -> None:
    """A kernel may rely on `blockIdx.x` fitting an `int`, and the loop's unsigned counter has to have room to step."""
    size = launch.extents("grid")[0]
    if size.type.kind is not Kind.INTEGER:
        raise NoFix("the type of its grid's size on x is not known")
    is_int = size.type.is_narrow and size.type.signed
    if not is_int and of_launch(launch, model).largest(size) >= INT32_LIMIT:
        raise NoFix("its grid can pass 2^31 blocks on x, which is more than the kernel was written for")


def _with_overloads(analysis: Analysis, group: list[Kernel]) -> list[Kernel]:
    """Which overload a launch starts is the compiler's secret, so all of them are looped."""
    defined = dict.fromkeys(other for kernel in group for other in namesakes(analysis, kernel.function) if other.body)
    kernels = [kernel for function in defined if (kernel := analysis.kernel(function))]
    if len(kernels) < len(defined):
        raise NoFix("one of its overloads cannot be read")
    return list(dict.fromkeys((*group, *kernels)))


def _gated(
    analysis: Analysis, group: list[Kernel], kernels: Sequence[Kernel], axes: list[int], summary: str, request: Request
) -> Iterator[Candidate]:
    flag = spelling.unused_name("strided", *(kernel.function.syntax.text for kernel in group))
    with contextlib.suppress(NoFix):
        edits = _patch(analysis, group, kernels, axes, flag, request)
        yield Candidate(f"{summary}, in launches that need it", edits, is_gated=True)


def _patch(
    analysis: Analysis,
    group: list[Kernel],
    kernels: Sequence[Kernel],
    axes: list[int],
    flag: str | None,
    request: Request,
) -> tuple[Edit, ...]:
    """The loop is written with the type of `blockIdx`, and then made as wide as its count."""
    texts = [function.syntax.text for kernel in group for function in kernel.views[0].trace.functions]
    prefixes = {"blockIdx": "block", "gridDim": "grid"}
    names = {(n, a): spelling.unused_name(f"{p}_{'xyz'[a]}", *texts) for n, p in prefixes.items() for a in axes}
    wide, types = _wide_axes(group, axes), type_names(texts) if flag else None
    edits = checked(_edits(analysis, group, axes, wide, names, flag, request), request)
    if wide:
        after, between = read_again(analysis, edits)
        wanted = [name for (_, axis), name in names.items() if axis in wide]
        looped = _found_in(after, group)
        widening = chosen_edits(after, looped, widened(after, looped, wanted, request), types)
        edits = compose(edits, checked(widening, request), between)
    return _with_casts(analysis, group, kernels, edits, names, types, request)


def _wide_axes(group: list[Kernel], axes: list[int]) -> list[int]:
    """An array of arguments points at the `dim3`'s own field, which has 32 bits."""
    launches = [launch for kernel in group for launch in kernel.launches]
    if any(launch.passing is Passing.ARRAY for launch in launches):
        return []
    return [axis for axis in axes if any(is_wide(launch.extents("grid")[axis]) for launch in launches)]


def _found_in(analysis: Analysis, kernels: Sequence[Kernel]) -> list[Kernel]:
    found = [own for kernel in kernels if (own := analysis.named(kernel.id))]
    if len(found) < len(kernels):
        raise NoFix("it could not be read again with its loop")
    return found


def _edits(
    analysis: Analysis,
    group: list[Kernel],
    axes: list[int],
    wide: list[int],
    names: Mapping[Builtin, str],
    flag: str | None,
    request: Request,
) -> list[Edit]:
    sources, edits = analysis.sources, list[Edit]()
    together = [launch for kernel in group for launch in analysis.launches_of(kernel.function)]
    for kernel in group:
        trace = kernel.views[0].trace
        if spin_waits(trace):
            raise NoFix("its blocks wait for one another, so each has to stay a block of its own")
        held = holders(analysis, kernel, axes)
        passed = [axis for axis in axes if axis not in held]
        bounds = {**names, **{("gridDim", axis): name for axis, name in held.items()}}
        edits += [*redirect(analysis, kernel, names), *loop_edits(sources, trace, axes, bounds, flag)]
        if passed:
            edits += _with_parameters(analysis, kernel, [names["gridDim", axis] for axis in passed], flag)
        launches = require_known_launches(analysis, kernel.function, [other.function.name for other in group])
        caps = {launch: cap_grid(sources, launch, axes, passed, together) for launch in launches}
        for launch, cap in caps.items():
            _require_fitting(launch, [axis for axis in axes if axis in cap.cut or axis not in wide], request.model)
            if 0 in axes:
                _require_short_x(launch, request.model)
        by_site = {(launch.site.span, cap.counts) for launch, cap in caps.items()}
        if len(by_site) > len({site for site, _ in by_site}):
            raise NoFix("one launch in a macro is given its grid in several ways")
        edits += [edit for cap in caps.values() for edit in cap.edits]
        if flag:
            tests = {launch: _too_long(cap) for launch, cap in caps.items()}
            edits = with_variants(
                analysis, kernel.function, f"bool {flag}", ("true", "false"), tests, [*dict.fromkeys(edits)]
            )
    return list(dict.fromkeys(edits))


def _with_parameters(analysis: Analysis, kernel: Kernel, names: Sequence[str], flag: str | None) -> Iterator[Edit]:
    """A gated loop may set them."""
    for other in namesakes(analysis, kernel.function):
        if other.is_variadic or any(parameter.initializer for parameter in other.parameters):
            raise NoFix("it has default or variadic parameters, which no other may follow")
        named = other.body or all(parameter.name for parameter in other.parameters[:1])
        added = (f"{'const ' * (not flag)}unsigned {name}" if named else "unsigned" for name in names)
        yield spelling.append_to(analysis.sources, other.parameter_list, added)


def _too_long(cap: Cap) -> str:
    counts = zip(cap.counts, cap.limits, strict=True)
    tests = (f"{comparable(count)} > {most}" for count, most in counts if not count.isdigit() or int(count) > most)
    return " || ".join(tests) or "false"


def _with_casts(
    analysis: Analysis,
    group: list[Kernel],
    kernels: Sequence[Kernel],
    edits: tuple[Edit, ...],
    names: Mapping[Builtin, str],
    types: Mapping[str, str] | None,
    request: Request,
) -> tuple[Edit, ...]:
    """A longer grid can make offsets wrap that did not before."""
    code = frozenset().union(*map(analysis.code_of, group))
    others = [kernel for kernel in kernels if not code.isdisjoint(analysis.code_of(kernel)) and kernel not in group]
    if _needs_no_rereading(analysis, group, others, request):
        return edits
    after, between = read_again(analysis, edits)
    looped = _found_in(after, group)
    if not request.whole and not any(wrapping(after, kernel, request) for kernel in looped):
        return edits
    casts, left = casts_for(after, looped, _found_in(after, others), request)
    known = {text for kernel in group for text in wrapping(analysis, kernel, request)}
    builtins = {name: f"{builtin}.{'xyz'[axis]}" for (builtin, axis), name in names.items()}
    for text, reason in left.items():
        if (original := re.sub(r"\w+", lambda word: builtins.get(word[0], word[0]), text)) not in known:
            raise NoFix(f"{original} would wrap on a longer grid, and {reason}")
    # What wraps on the original's grid needs its casts in both arms.
    return compose(edits, checked(chosen_edits(after, looped, casts, None if known else types), request), between)


def _needs_no_rereading(analysis: Analysis, group: list[Kernel], others: list[Kernel], request: Request) -> bool:
    """Asked of the text as it stands, since parsing a file again for each of its kernels takes time by the square."""
    lifted = replace(request, model=replace(request.model, lifts_grid=True), whole=request.whole and request.fixes)
    casts, left = casts_for(analysis, group, others, lifted)
    return not left and not (casts.spans and request.fixes)
