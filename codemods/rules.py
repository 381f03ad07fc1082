"""The rules, by name."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

from codemods.cuda import analysis as cuda
from codemods.cuda import grid_stride as cuda_grid_stride
from codemods.cuda import int64_offsets as cuda_int64_offsets
from codemods.cuda import release_atomics as cuda_release_atomics
from codemods.patches import Patch
from codemods.project import Project, is_cpp
from codemods.request import Request
from codemods.triton import grid_stride, int64_offsets, modules, release_atomics
from codemods.triton.analysis import Kernel, kernel_named, kernels_in

# In the order they are applied. A race goes first, since the checks of the others need steady results. The loop goes
# last, since it may move a body into a helper, which cannot choose its width at launch.
RULES: dict[str, Callable[[modules.Project, Sequence[Kernel], Request], Iterator[Patch]]] = {
    release_atomics.RULE: release_atomics.run,
    int64_offsets.RULE: int64_offsets.run,
    grid_stride.RULE: grid_stride.run,
}
CUDA_RULES: dict[str, Callable[[cuda.Analysis, Sequence[cuda.Kernel], Request], Iterator[Patch]]] = {
    cuda_release_atomics.RULE: cuda_release_atomics.run,
    cuda_int64_offsets.RULE: cuda_int64_offsets.run,
    cuda_grid_stride.RULE: cuda_grid_stride.run,
}


def find_patches(project: modules.Project, request: Request, rules: Collection[str] = RULES) -> list[Patch]:
    """Every finding belongs to one patch.

    Only the first rule with findings gives its patches candidates. Those of the others come from `replanned`, once it
    is known what text they have to change.
    """
    paths, patches = sorted(request.paths), list[Patch]()
    kernels = kernels_in(project, [path for path in paths if not is_cpp(path)])
    native = project.cuda.kernels_in(filter(is_cpp, paths)) if isinstance(project, Project) else []
    for rule in (rule for rule in RULES if rule in rules):
        own = replace(request, fixes=request.fixes and not patches)
        patches += RULES[rule](project, kernels, own)
        if isinstance(project, Project) and rule in CUDA_RULES:
            patches += CUDA_RULES[rule](project.cuda, native, own)
    return sorted(patches, key=lambda patch: patch.findings[0].place)


def replanned(patch: Patch, project: modules.Project, request: Request) -> Patch:
    """`patch` with candidates for `project`, which earlier rules may have edited."""
    names = (*patch.kernels, *patch.context)
    if isinstance(project, Project) and is_cpp(patch.kernels[0].path):
        found = CUDA_RULES[patch.rule](project.cuda, [*filter(None, map(project.cuda.named, names))], request)
    else:
        found = RULES[patch.rule](
            project, [kernel for name in names if (kernel := kernel_named(project, name))], request
        )
    return replace(
        patch, candidates=next((other.candidates for other in found if patch.kernels[0] in other.kernels), ())
    )
