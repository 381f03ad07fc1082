"""One block signals another before its data is visible."""

from codemods.cuda import release_atomics as cuda
from codemods.rules.rule import Rule, Symptom
from codemods.triton import release_atomics as triton

RULE = Rule(
    triton.RULE,
    "unordered atomics",
    "An atomic signals other blocks before the data that it announces is visible, so they can read stale values, at "
    "any size. Each patch orders the signal and its wait.",
    frozenset({Symptom.BAD_ADDRESS}),
    triton.run,
    cuda.run,
    cures_race=True,
)
