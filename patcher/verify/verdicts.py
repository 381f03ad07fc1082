"""What a check showed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum


class Verdict(IntEnum):
    """Weakest first."""

    REJECTED = 0
    UNCHECKED = 1
    COMPILED = 2
    VERIFIED = 3
    PROVED = 4

    def __str__(self) -> str:
        return self.name.lower()


@dataclass(frozen=True)
class Evidence:
    verdict: Verdict
    reason: str | None = None
    """Why the verdict is no higher."""
    time_ratio: float | None = None
    """Patched over original."""
    wide_time_ratio: float | None = None
    """The same for the arm that large inputs take, where one is chosen at launch."""
    too_slow: bool = False
    witness: str | None = None
    device: str | None = None
    notes: tuple[str, ...] = ()
    models: tuple["Evidence", ...] = ()
    """From a cluster, what each GPU model showed. Its `device` names it."""
    same_code: bool = False
    """Every launch that was compiled, and that chooses the arm for small inputs, has the original's machine code."""


def weakest(by_kernel: Sequence[tuple[str, Evidence]]) -> Evidence:
    """The evidence for a patch that changes several kernels."""
    if len(by_kernel) == 1:
        return by_kernel[0][1]
    by_model: dict[str | None, list[tuple[str, Evidence]]] = {}
    for name, evidence in by_kernel:
        for model in evidence.models:
            by_model.setdefault(model.device, []).append((name, model))
    models = tuple(weakest(parts) for parts in by_model.values() if len(parts) == len(by_kernel))
    return replace(_worst(by_kernel), models=models)


def across_models(models: Sequence[Evidence]) -> Evidence:
    """The evidence for one kernel on several GPU models. What holds for only some of them carries the model's name."""
    worst = _worst([(str(model.device), model) for model in models])
    reason = models[0].reason if len({model.reason for model in models}) == 1 else worst.reason
    notes = (
        note if all(note in other.notes for other in models) else f"{model.device}: {note}"
        for model in models
        for note in model.notes
    )
    return replace(worst, reason=reason, notes=tuple(dict.fromkeys(notes)), models=tuple(models))


def _worst(named: Sequence[tuple[str, Evidence]]) -> Evidence:
    name, worst = min(named, key=lambda item: (item[1].verdict, item[1].too_slow))
    everything = [evidence for _, evidence in named]
    return replace(
        worst,
        reason=worst.reason and f"{name}: {worst.reason}",
        time_ratio=max((e.time_ratio for e in everything if e.time_ratio), default=None),
        wide_time_ratio=max((e.wide_time_ratio for e in everything if e.wide_time_ratio), default=None),
        same_code=all(evidence.same_code for evidence in everything),
        too_slow=any(evidence.too_slow for evidence in everything),
        notes=tuple(dict.fromkeys(note for evidence in everything for note in evidence.notes)),
    )


def never_past_limit(evidence: Evidence) -> Evidence:
    """For a grid's loop or fold that no small launch forced. Only a witness can still vouch for it."""
    reason = "no launch was found that passes the grid's limit, even a lowered one"
    return (
        replace(evidence, verdict=Verdict.COMPILED, reason=reason) if evidence.verdict is Verdict.VERIFIED else evidence
    )
