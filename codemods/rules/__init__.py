"""The rules by name, in the order they are applied.

A race goes first, since the checks of the others need steady results. The grid goes last, since its patch brings the
casts that a longer grid needs.
"""

from codemods.rules import grid_stride, int64_offsets, release_atomics

RULES = {rule.name: rule for rule in (release_atomics.RULE, int64_offsets.RULE, grid_stride.RULE)}
