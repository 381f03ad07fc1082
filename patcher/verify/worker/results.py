"""Comparing what two versions of a kernel leave in memory."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch

from patcher.verify.worker.memory import Contents, Memory, Tensor

_RERUNS = 4
_TOLERANCE = 4
# More than this between two runs of the original is a race, not the order of a sum.
_MAX_NOISE = 0.05


class Inconclusive(Exception):
    """Why a launch shows nothing."""


class Reference:
    """The original's results. They are matched bit for bit, except where the original differs from itself."""

    def __init__(self, memory: Memory, original: Any, call: Any) -> None:
        self.initial = memory.snapshot()
        self._rerun = partial(memory.run, original, call, self.initial)
        self.expected = self._rerun()
        self.noise: dict[str, float] = {}
        self.look_for_noise(1)
        self.written = [name for name in self.expected if shows_something(self.initial[name], self.expected[name])]
        if not self.written:
            raise Inconclusive("the launch writes nothing, or only NaN and infinity")

    def look_for_noise(self, runs: int = _RERUNS) -> None:
        for _ in range(runs):
            for name, again in self._rerun().items():
                if not same_bits(again, self.expected[name]):
                    self.noise[name] = max(_distance(again, self.expected[name]), self.noise.get(name, 0))

    def wrong(self, got: Contents, names: Iterable[str] | None = None, skip: dict[str, int] | None = None) -> list[str]:
        """The buffers in which `got` differs, leaving out the first `skip` elements of each."""
        found = []
        for name in self.expected if names is None else names:
            ours, theirs = (contents[name][(skip or {}).get(name, 0) :] for contents in (got, self.expected))
            tolerable = self.noise.get(name, _MAX_NOISE) < _MAX_NOISE
            if not same_bits(ours, theirs) and not (tolerable and _distance(ours, theirs) <= self._tolerance(name)):
                found.append(name)
        return found

    def may_be_rounding(self, got: Contents, names: Iterable[str]) -> bool:
        """Other machine code may add in another order. A wrong index, on random data, is off by far more."""
        return all(_distance(got[name], self.expected[name]) < _MAX_NOISE for name in names)

    def described(self, got: Contents, names: Iterable[str]) -> str:
        """Each buffer, with how many of its elements differ."""
        counts = {name: int((_bits(got[name]) != _bits(self.expected[name])).sum()) for name in names}
        distance = max(_distance(got[name], self.expected[name]) for name in counts)
        listed = ", ".join(f"{name} ({count:,} elements)" for name, count in counts.items())
        return f"{listed}, by up to {distance:.2g} of the largest value"

    def remarks(self) -> list[str]:
        return [
            f"{name} was compared within a tolerance, since the original differs from itself there"
            for name in self.noise
        ]

    def _tolerance(self, name: str) -> float:
        return float(_TOLERANCE * max(self.noise[name], torch.finfo(self.expected[name].dtype).eps))

    def differences(self, got: Contents) -> list[str]:
        if self.wrong(got):
            self.look_for_noise()
        wrong = self.wrong(got)
        if wrong and all(self.noise.get(name, 0) >= _MAX_NOISE for name in wrong):
            raise Inconclusive(f"the original's own results in {wrong[0]} change from run to run")
        return wrong


def _bits(tensor: Tensor) -> Tensor:
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])


def same_bits(a: Tensor, b: Tensor) -> bool:
    return bool(torch.equal(_bits(a), _bits(b)))


def shows_something(before: Tensor, after: Tensor) -> bool:
    return bool(((_bits(before) != _bits(after)) & after.float().isfinite()).any())


def _distance(a: Tensor, b: Tensor) -> float:
    """The largest difference as a share of the largest value. Integers are either equal or wrong."""
    if not b.is_floating_point() or not torch.equal(a.double().isfinite(), finite := b.double().isfinite()):
        return 1.0
    a, b = a.double().where(finite, 0), b.double().where(finite, 0)
    return float((a - b).abs().max() / b.abs().max().clamp_min(1e-30))
