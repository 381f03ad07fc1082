"""grid-stride: a launch fails once its grid passes 65,535 on y or z.

The fix caps the grid and loops inside the kernel, so that it stays one launch, as a CUDA graph needs.
"""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from codemods.cuda import spelling
from codemods.cuda.analysis import Analysis, Kernel
from codemods.cuda.declarations import Function
from codemods.cuda.edits import checked
from codemods.cuda.grid_caps import cap_grid
from codemods.cuda.grid_loop import loop_edits
from codemods.cuda.grid_reads import redirect
from codemods.cuda.grids import oversized
from codemods.cuda.int64_offsets import casts_for
from codemods.cuda.protocols import spin_waits
from codemods.cuda.references import namesakes, require_known_launches
from codemods.cuda.variants import with_variants
from codemods.findings import Confidence, Finding
from codemods.grids import AXES, grid_message
from codemods.groups import grouped
from codemods.ignores import ignored_in_cpp
from codemods.patches import Candidate, Edit, NoFix, Patch, apply_edits, compose
from codemods.request import Request
from codemods.sizes import GRID_YZ_LIMIT

RULE = "grid-stride"


def run(analysis: Analysis, kernels: Sequence[Kernel], request: Request) -> Iterator[Patch]:
    found = {kernel: own for kernel in kernels if (own := _findings(analysis, kernel, request))}

    def shared(kernel: Kernel) -> list[Function]:
        helpers = (f for f in kernel.views[0].trace.functions if "blockIdx" in f.syntax.text)
        return [*namesakes(analysis, kernel.function), *helpers]

    def sites(kernel: Kernel) -> list[object]:
        return [launch.spelled for launch in kernel.launches if launch.spelled]

    for group in grouped(list(found), lambda kernel: (*shared(kernel), *sites(kernel))):
        listed = {finding.place: finding for kernel in reversed(group) for finding in found[kernel]}
        findings, candidates = tuple(listed[place] for place in sorted(listed)), tuple[Candidate, ...]()
        # Once a launch is patched, an axis that is only possibly too long costs little more.
        axes = sorted({o.axis for k in group for launch in k.launches for o in oversized(launch, request.model)})
        try:
            group = _with_overloads(analysis, group)
            edits = checked(_edits(analysis, group, axes, None), request)
            candidates = request.wanted(_candidates(analysis, group, axes, edits, request))
        except NoFix as reason:
            findings = tuple(replace(finding, no_fix=str(reason)) for finding in findings)
        changes = frozenset(code for kernel in group for code in (*map(analysis.id_of, shared(kernel)), *sites(kernel)))
        yield Patch(RULE, findings, tuple(kernel.id for kernel in group), candidates, changes=changes)


def _findings(analysis: Analysis, kernel: Kernel, request: Request) -> list[Finding]:
    """A macro's launch is reported at its first use in each function."""
    findings: dict[object, Finding] = {}
    for launch in (launch for launch in kernel.launches if launch.shown.file.path in request.paths):
        axes = [o for o in oversized(launch, request.model) if request.possible or o.confidence is Confidence.LIKELY]
        if axes and not (
            request.ignores and ignored_in_cpp(RULE, analysis.sources, kernel.id, *launch.shown.place[:2])
        ):
            likely = any(item.confidence is Confidence.LIKELY for item in axes)
            confidence = Confidence.LIKELY if likely else Confidence.POSSIBLE
            message = grid_message([(item.axis, item.factors) for item in axes])
            finding = Finding(RULE, *launch.shown.place, kernel.function.name, confidence, message)
            findings.setdefault((launch.trace, launch.spelled or launch, confidence), finding)
    return list(findings.values())


def _with_overloads(analysis: Analysis, group: list[Kernel]) -> list[Kernel]:
    """Which overload a launch starts is the compiler's secret, so all of them are looped."""
    defined = dict.fromkeys(other for kernel in group for other in namesakes(analysis, kernel.function) if other.body)
    kernels = [kernel for function in defined if (kernel := analysis.kernel(function))]
    if len(kernels) < len(defined):
        raise NoFix("one of its overloads cannot be read")
    return list(dict.fromkeys((*group, *kernels)))


def _edits(analysis: Analysis, group: list[Kernel], axes: list[int], flag: str | None) -> list[Edit]:
    sources, edits = analysis.sources, list[Edit]()
    texts = [function.syntax.text for kernel in group for function in kernel.views[0].trace.functions]
    prefixes = {"blockIdx": "block", "gridDim": "grid"}
    names = {(n, a): spelling.unused_name(f"{p}_{AXES[a]}", *texts) for n, p in prefixes.items() for a in axes}
    for kernel in group:
        trace = kernel.views[0].trace
        if spin_waits(trace):
            raise NoFix("its blocks wait for one another, so each has to stay a block of its own")
        edits += [*redirect(analysis, trace, names), *loop_edits(sources, trace, axes, names, flag)]
        for other in namesakes(analysis, kernel.function):
            if other.is_variadic or any(parameter.initializer for parameter in other.parameters):
                raise NoFix("it has default or variadic parameters, which no other may follow")
            named = all(parameter.name for parameter in other.parameters[:1])
            added = (f"const unsigned {names['gridDim', axis]}" if named or other.body else "unsigned" for axis in axes)
            edits.append(spelling.append_to(sources, other.parameter_list, added))
        launches = require_known_launches(analysis, kernel.function, [other.function.name for other in group])
        caps = {launch: cap_grid(sources, launch, axes, launches) for launch in launches}
        by_site = {(launch.site.span, cap.counts) for launch, cap in caps.items()}
        if len(by_site) > len({site for site, _ in by_site}):
            raise NoFix("one launch in a macro is given its grid in several ways")
        edits += [edit for cap in caps.values() for edit in cap.edits]
        if flag:
            tests = {
                launch: " || ".join(_too_long(count) for count in cap.counts if not count.isdigit()) or "false"
                for launch, cap in caps.items()
            }
            edits = with_variants(
                analysis, kernel.function, f"bool {flag}", ("true", "false"), tests, [*dict.fromkeys(edits)]
            )
    return list(dict.fromkeys(edits))


def _too_long(count: str) -> str:
    return f"({count}) > {GRID_YZ_LIMIT}" if re.search(r"[&|^?=,<]|(?<!-)>", count) else f"{count} > {GRID_YZ_LIMIT}"


def _candidates(
    analysis: Analysis, group: list[Kernel], axes: list[int], edits: tuple[Edit, ...], request: Request
) -> Iterator[Candidate]:
    summary = f"a loop over grid {' and '.join(AXES[axis] for axis in axes)}"
    yield Candidate(summary, _with_casts(analysis, group, edits, request))
    with contextlib.suppress(NoFix):
        flag = spelling.unused_name("strided", *(kernel.function.syntax.text for kernel in group))
        edits = checked(_edits(analysis, group, axes, flag), request)
        yield Candidate(f"{summary}, in launches that need it", _with_casts(analysis, group, edits, request))


def _with_casts(analysis: Analysis, group: list[Kernel], edits: tuple[Edit, ...], request: Request) -> tuple[Edit, ...]:
    """A longer grid can make offsets wrap that did not before."""
    originals = [analysis.sources.file(path).source for path in {edit.path for edit in edits}]
    texts = {s.path: apply_edits(s.text, (edit for edit in edits if edit.path == s.path)) for s in originals}
    after = Analysis(analysis.sources.replaced(replace(source, text=texts[source.path]) for source in originals))
    looped = filter(None, (after.named(kernel.id) for kernel in group))
    return compose(edits, [edit for kernel in looped for edit in casts_for(after, kernel, request)], texts)
