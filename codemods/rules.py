"""The rules, by name."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

from codemods.patches import Patch
from codemods.request import Request
from codemods.triton import grid_stride, int64_offsets, release_atomics
from codemods.triton.analysis import Kernel, kernel_named, kernels_in
from codemods.triton.modules import Project

# In the order they are applied. A race goes first, since the checks of the others need steady results. The loop goes
# last, since it may move a body into a helper, which cannot choose its width at launch.
RULES: dict[str, Callable[[Project, Sequence[Kernel], Request], Iterator[Patch]]] = {
    release_atomics.RULE: release_atomics.run,
    int64_offsets.RULE: int64_offsets.run,
    grid_stride.RULE: grid_stride.run,
}


def find_patches(project: Project, request: Request, rules: Collection[str] = RULES) -> list[Patch]:
    """Every finding belongs to one patch.

    Only the first rule with findings gives its patches candidates. Those of the others come from `replanned`, once it
    is known what text they have to change.
    """
    kernels, patches = kernels_in(project, sorted(request.paths)), list[Patch]()
    for rule in (rule for rule in RULES if rule in rules):
        patches += RULES[rule](project, kernels, replace(request, fixes=request.fixes and not patches))
    return sorted(patches, key=lambda patch: patch.findings[0].place)


def replanned(patch: Patch, project: Project, request: Request) -> Patch:
    """`patch` with candidates for `project`, which earlier rules may have edited."""
    kernels = [kernel for name in (*patch.kernels, *patch.context) if (kernel := kernel_named(project, name))]
    found = (other for other in RULES[patch.rule](project, kernels, request) if patch.kernels[0] in other.kernels)
    return replace(patch, candidates=next((other.candidates for other in found), ()))
