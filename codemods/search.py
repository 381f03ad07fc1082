"""Running the rules on kernels, within limits and heeding ignore comments."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TypeVar

from codemods import ignores
from codemods.cuda import analysis as cuda
from codemods.findings import Finding, Skipped
from codemods.ignores import Ignore
from codemods.patches import KernelId, Patch
from codemods.project import Project, is_cpp
from codemods.request import Request
from codemods.rules import RULES, grid_stride, int64_offsets
from codemods.triton import modules
from codemods.triton.analysis import Kernel, give_up_on, kernel_named, kernels_in

_Code = TypeVar("_Code")
_Kernel = TypeVar("_Kernel")


def find_patches(project: modules.Project, request: Request, rules: Collection[str] = RULES) -> list[Patch]:
    """Every finding belongs to one patch."""
    paths = sorted(request.paths)
    kernels = kernels_in(project, [path for path in paths if not is_cpp(path)])
    native = project.cuda.kernels_in(filter(is_cpp, paths)) if isinstance(project, Project) else []
    return patches_for(project, kernels, native, request, rules)


def patches_for(
    project: modules.Project,
    kernels: Sequence[Kernel],
    native: Sequence[cuda.Kernel],
    request: Request,
    rules: Collection[str],
) -> list[Patch]:
    """Only the first rule with findings gives its patches candidates.

    Those of the others come from `replanned`, once it is known what text they have to change.
    """
    # A finding in a shared helper bears the name of the first kernel to meet it.
    kernels = sorted(kernels, key=lambda kernel: not request.names(kernel.function.name))
    native = sorted(native, key=lambda kernel: not request.names(kernel.id.name))
    patches: list[Patch] = []
    for rule in (rule for name, rule in RULES.items() if name in rules):
        own, found = replace(request, fixes=request.fixes and not patches), list[Patch]()
        if rule.in_triton:
            found += _within_limits(
                rule.in_triton, project, kernels, own, lambda k, e: give_up_on(project, k.function, e)
            )
        if rule.in_cuda and isinstance(project, Project):
            found += _within_limits(rule.in_cuda, project.cuda, native, own, project.cuda.give_up_on)
        heeded = (_heeding_ignores(patch, project) if request.ignores else patch for patch in found)
        patches += (patch for patch in heeded if patch.findings)
    return sorted(patches, key=lambda patch: patch.order)


def patches_in_part(
    project: modules.Project,
    kernels: Sequence[Kernel],
    native: Sequence[cuda.Kernel],
    request: Request,
    rules: Collection[str],
) -> list[Patch]:
    """Only Triton's offsets get candidates, while their kernels are at hand. The others need the whole project."""
    read = {kernel.function.id: kernel for kernel in kernels}

    def planned(patch: Patch) -> Patch:
        if request.fixes and patch.rule == int64_offsets.RULE.name and patch.fixable and patch.kernels[0] in read:
            with suppress(Exception):  # `replanned` meets the error again, and lists it.
                return _planned(patch, project, request, read.get)
        return patch

    return list(map(planned, patches_for(project, kernels, native, replace(request, fixes=False), rules)))


def _within_limits(
    run: Callable[[_Code, Sequence[_Kernel], Request], Iterator[Patch]],
    code: _Code,
    kernels: Sequence[_Kernel],
    request: Request,
    give_up: Callable[[_Kernel, Exception], None],
) -> list[Patch]:
    """A kernel on which a rule fails, or that is too large for it, is listed. The others go on without it."""

    def attempt(some: Sequence[_Kernel]) -> list[Patch] | None:
        try:
            return list(run(code, some, request))
        except Exception as error:
            for kernel in some:
                give_up(kernel, error)
            return None

    if len(kernels) > 1:
        with suppress(Exception):
            return list(run(code, kernels, request))
        kernels = [kernel for kernel in kernels if attempt([kernel]) is not None]
    return attempt(kernels) or []


def _heeding_ignores(patch: Patch, project: modules.Project) -> Patch:
    """A rule that can fix one finding without the others has left the ignored ones out already."""
    kept = [f for f in patch.findings if not any(_covers(i, f, patch) for i in _ignores_near(f, patch, project))]
    if len(kept) == len(patch.findings):
        return patch
    reason = "its fix includes a line that a comment ignores"
    return replace(patch, findings=tuple(replace(f, no_fix=f.no_fix or reason) for f in kept), candidates=())


def _ignores_near(finding: Finding, patch: Patch, project: modules.Project) -> list[Ignore]:
    return [i for path in {finding.path, *(kernel.path for kernel in patch.kernels)} for i in _ignores(project, path)]


def _ignores(project: modules.Project, path: Path) -> list[Ignore]:
    if is_cpp(path):
        return ignores.in_cpp(project.sources, path) if isinstance(project, Project) else []
    return ignores.in_python(module) if (module := project.module(path)) else []


def _covers(ignore: Ignore, finding: Finding, patch: Patch) -> bool:
    own = (kernel for kernel in patch.kernels if kernel.name == finding.kernel)
    return ignore.rule == finding.rule and any(ignore.covers(finding.path, finding.line, kernel) for kernel in own)


def written_ignores(project: modules.Project, paths: Iterable[Path]) -> list[Ignore]:
    written: list[Ignore] = []
    for path in sorted(path for path in paths if ignores.MARK.encode() in project.files.get(path, b"")):
        try:
            written += _ignores(project, path)
        except Exception as error:
            project.skipped[path] = Skipped.after(error, path)
    return written


def unused_ignores(
    project: modules.Project,
    request: Request,
    rules: Collection[str] = RULES,
    find: Callable[[Request, Collection[str], Collection[Path]], list[Patch]] | None = None,
) -> list[Ignore]:
    """Those of `rules` that cover no finding, not even a possible one, and those that name no rule at all.

    `find` need only give the patches of kernels with code or launches in the paths that it is given.
    """
    written = [i for i in written_ignores(project, request.paths) if i.rule in rules or i.rule not in RULES]
    if not written:
        return []
    everything = replace(request, possible=True, fixes=False, ignores=False)
    named = {ignore.rule for ignore in written}
    marked = {ignore.path for ignore in written}
    patches = find(everything, named, marked) if find else find_patches(project, everything, named)
    return [i for i in written if not any(_covers(i, f, patch) for patch in patches for f in patch.findings)]


def prepare_to_replan(patches: Sequence[Patch]) -> None:
    """Import now what each of many forked processes would."""
    if any(patch.rule == grid_stride.RULE.name and not is_cpp(patch.kernels[0].path) for patch in patches):
        import_module("libcst")


def replanned(patch: Patch, project: modules.Project, request: Request) -> Patch:
    """`patch` with candidates for `project`, which earlier rules may have edited.

    An error leaves it with none, and is listed in `project.unplanned`.
    """
    try:
        return _planned(patch, project, request, partial(kernel_named, project))
    except Exception as error:
        first = patch.findings[0]
        project.unplanned.append(Skipped.after(error, first.path, first.line, first.kernel))
        return replace(patch, candidates=())


def _planned(
    patch: Patch, project: modules.Project, request: Request, read: Callable[[KernelId], Kernel | None]
) -> Patch:
    named = {finding.kernel for finding in patch.findings}
    touched = frozenset(kernel for kernel in patch.kernels if kernel.name in named)
    request = replace(request, context=frozenset(patch.context), touched=touched)
    names, rule = (*patch.kernels, *patch.context), RULES[patch.rule]
    if rule.in_cuda and isinstance(project, Project) and is_cpp(patch.kernels[0].path):
        found = list(rule.in_cuda(project.cuda, [*filter(None, map(project.cuda.named, names))], request))
    else:
        found = list(rule.in_triton(project, [*filter(None, map(read, names))], request)) if rule.in_triton else []
    own = (other.candidates for other in found if patch.kernels[0] in other.kernels and other.fixable)
    return replace(patch, candidates=next(own, ()))
