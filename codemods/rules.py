"""The rules, by name."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from codemods.patches import Patch
from codemods.request import Request
from codemods.triton import int64_offsets
from codemods.triton.analysis import Kernel, kernels_in
from codemods.triton.modules import Project

RULES: dict[str, Callable[[Sequence[Kernel], Request], Iterator[Patch]]] = {
    int64_offsets.RULE: int64_offsets.run,
}


def find_patches(project: Project, request: Request, rules: Iterable[str] = RULES) -> list[Patch]:
    """Every finding belongs to one patch. A patch has no candidates when none of its findings can be fixed."""
    kernels = kernels_in(project, sorted(request.paths))
    patches = [patch for rule in rules for patch in RULES[rule](kernels, request)]
    return sorted(patches, key=lambda patch: patch.findings[0].place)
