"""An offset is computed in 32 bits, and wraps on a large tensor."""

from codemods.cuda import int64_offsets as cuda
from codemods.rules.rule import Rule, Symptom
from codemods.triton import int64_offsets as triton

RULE = Rule(
    triton.RULE,
    "32-bit offset overflows",
    "Offsets are computed in 32 bits, and wrap once a tensor passes 2^31 elements, such as 131,073 rows of 16,384. The "
    "kernel then crashes, or silently reads and writes the wrong memory. Each patch widens the arithmetic that can "
    "wrap, before it does.",
    frozenset({Symptom.BAD_ADDRESS, Symptom.BAD_INDEX}),
    triton.run,
    cuda.run,
)
