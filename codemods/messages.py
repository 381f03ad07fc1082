"""How findings word a threshold, in either language."""

import textwrap
from collections.abc import Sequence
from pathlib import Path

from codemods.core.integers import GRID_YZ_LIMIT
from codemods.core.wraps import Risk
from codemods.findings import Confidence, Factor, Finding, Limit, Oversize, Threshold

AXES = {1: "y", 2: "z"}
_UNITS = (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10))


def shortened(code: str) -> str:
    return textwrap.shorten(code, 70, placeholder=" …")


def wrap_finding(rule: str, place: tuple[Path, int, int], kernel: str, expression: str, risk: Risk) -> Finding:
    predicate, limits = wrap_predicate(risk.threshold, risk.confidence), (Limit(risk.threshold, risk.tensor),)
    return Finding(rule, *place, kernel, risk.confidence, predicate, subject=expression, limits=limits)


def grid_finding(rule: str, place: tuple[Path, int, int], kernel: str, axes: Sequence[Oversize]) -> Finding:
    is_likely = any(axis.confidence is Confidence.LIKELY for axis in axes)
    limits = tuple(Limit(axis.threshold, axis="xyz"[axis.axis]) for axis in axes)
    if axes[0].threshold.reached:
        counts = " and ".join(f"{limit.axis} is {limit.threshold.scale:,}" for limit in limits)
        message = f"the launch is refused: grid {counts}, past {axes[0].threshold.limit - 1:,}"
    else:
        blocks = [f"{AXES[own.axis]} ({_sizes(own.threshold)})" for own in axes if not own.counts_threads]
        causes = [f"once grid {' or '.join(blocks)} passes {GRID_YZ_LIMIT:,}"] if blocks else []
        threads = (_sizes(own.threshold) for own in axes if own.counts_threads)
        causes += [f"on HIP once grid x × block x ({sizes}) reaches 2^32" for sizes in threads]
        message = f"the launch fails {', or '.join(causes)}"
    return Finding(
        rule, *place, kernel, Confidence.LIKELY if is_likely else Confidence.POSSIBLE, message, limits=limits
    )


def wrap_predicate(threshold: Threshold, confidence: Confidence) -> str:
    """What follows the expression, as in "wraps from rows × cols = 2^31, such as 524,289 × 4,096 (4 GiB)"."""
    limit, memory = f"2^{threshold.limit.bit_length() - 1}", _memory(threshold.bytes)
    if reached := threshold.reached:
        spelled = f" {reached.sign} ".join(f"{operand:,}" for operand in reached.operands if reached.sign)
        condition = ", if its index reaches the tensor's end" * reached.is_assumed
        spelled = spelled or f"{reached.value:,}"
        start = f"is computed from {spelled}, which" if reached.is_earlier else f"= {spelled}"
        return f"{start} wraps past {limit}{condition}"
    verb = "wraps" if confidence is Confidence.LIKELY else "can wrap with an unusual layout or size,"
    if not threshold.factors:
        return f"{verb} at the sizes of its launch, since it passes {limit} ({memory})"
    return f"{verb} from {_product(threshold)} = {limit}{_example(threshold)} ({memory})"


def _sizes(threshold: Threshold) -> str:
    return _product(threshold) + _example(threshold)


def _example(threshold: Threshold) -> str:
    says_more = len(threshold.factors) > 1 or (threshold.factors and threshold.scale != 1)
    return f", such as {_product(threshold, numbers=True)}" if says_more else ""


def _product(threshold: Threshold, numbers: bool = False) -> str:
    def spelled(factor: Factor) -> list[str]:
        return [f"{factor.example:,}" if numbers else factor.name] * abs(factor.power)

    above = [text for factor in threshold.factors if factor.power > 0 for text in spelled(factor)]
    below = [text for factor in threshold.factors if factor.power < 0 for text in spelled(factor)]
    if threshold.scale != 1:
        scale = max(threshold.scale, 1 / threshold.scale)
        (above if threshold.scale > 1 else below).append(f"{scale:,.0f}" if scale >= 100 else f"{scale:.3g}")
    return " / ".join([" × ".join(above) or "1", *below])


def _memory(size: int) -> str:
    return next((f"{size / unit:.3g} {name}" for name, unit in _UNITS if size >= unit), f"{size} bytes")
