"""Deciding from paired timings whether a patch is over its budget."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

SLACK_MICROSECONDS = 0.5
_Z_99 = 2.58


@dataclass(frozen=True)
class Ratio:
    """A median with its 99% interval."""

    low: float
    middle: float
    high: float


def estimate(ratios: Sequence[float]) -> Ratio:
    """The interval comes from order statistics, so a few disturbed rounds cannot move it."""
    ordered = sorted(ratios)
    rank = max(math.floor((len(ordered) - _Z_99 * math.sqrt(len(ordered))) / 2), 0)
    return Ratio(ordered[rank], statistics.median(ordered), ordered[-1 - rank])


def allowed_ratio(max_slowdown: float, microseconds: float) -> float:
    return 1 + max(max_slowdown / 100, SLACK_MICROSECONDS / microseconds)


def is_settled(ratio: Ratio, allowed: float) -> bool:
    return ratio.high <= allowed or ratio.low > allowed
