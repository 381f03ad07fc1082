"""The patches of a dry run, cut into fixes that each apply to the files as they are."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from codemods.groups import grouped
from patcher.formatting import final_files
from patcher.outcomes import Outcome
from patcher.pipeline import decide
from patcher.survey import Survey
from patcher.verify.policy import Policy
from patcher.verify.verdicts import Verdict


@dataclass(frozen=True)
class Fix:
    outcomes: Sequence[Outcome]
    files: Mapping[Path, bytes]
    """The new bytes of each file, with this fix and no other."""


def fixes(found: Survey) -> Iterator[Fix]:
    """A later rule is planned on the text that earlier ones leave, so patches that meet in a kernel are one fix."""
    for patches in grouped([patch for patch in found.patches if patch.fixable], lambda patch: patch.kernels):
        decided = decide(replace(found, patches=patches), Policy(Verdict.UNCHECKED))
        if outcomes := [outcome for outcome in decided if not outcome.held_back]:
            yield Fix(outcomes, final_files(found.project, outcomes))
