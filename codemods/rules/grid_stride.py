"""A launch fails once its grid passes 65,535 on y or z."""

from codemods.cuda import grid_stride as cuda
from codemods.rules.rule import Rule, Symptom
from codemods.triton import grid_stride as triton

RULE = Rule(
    triton.RULE,
    "oversized launch grids",
    "A launch fails once its grid passes 65,535 on y or z. Each patch either caps the grid and loops over the rest "
    "inside the kernel, or folds the long axis into x in the launches that need it. Either way it is still one launch.",
    frozenset({Symptom.REFUSED_LAUNCH}),
    triton.run,
    cuda.run,
)
