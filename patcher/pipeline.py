"""From candidate patches to the ones that may be written."""

from patcher.outcomes import Outcome
from patcher.survey import Survey
from patcher.verify.policy import Policy
from patcher.verify.verdicts import Evidence, Verdict


def decide(found: Survey, policy: Policy) -> list[Outcome]:
    patches = [patch for patch in found.patches if patch.candidates]
    unchecked = Evidence(Verdict.UNCHECKED, "neither compiled nor run, under --require none")
    return [Outcome(patch, patch.candidates[0], unchecked) for patch in patches]
