"""The core's ranges in a made-up launch, where every size is a number."""

from collections.abc import Iterable
from typing import NamedTuple

from codemods.core import form
from codemods.core.obligations import ValueFits
from codemods.core.ranges import Bounds, Range, Ranges, Unbounded
from codemods.core.sizes import Amount


class Span(NamedTuple):
    low: int
    high: int


def hull(spans: Iterable[Span]) -> Span:
    lows, highs = zip(*spans, strict=True)
    return Span(min(lows), max(highs))


def span_of(found: Bounds) -> Span | None:
    if isinstance(found, Unbounded):
        return None
    assert isinstance(found.low, int) and isinstance(found.high, int)
    return Span(found.low, found.high)


class ConcreteRanges(Ranges):
    """It guesses where the core gives up, so it is not sound. A wrong guess costs a check."""

    unknown_trips: int

    def stand_in(self, node: form.Node, unknown: Unbounded) -> Bounds:
        return unknown

    def trips(self, loop: form.Loop) -> Amount:
        count = super().trips(loop)
        return self.unknown_trips if count is None else count

    def settled(self, node: form.Node, found: Bounds) -> Bounds:
        if isinstance(found, Range):
            if isinstance(node, form.Wrapped) and isinstance(operand := self.of(node.operand), Unbounded):
                return self.stand_in(node, operand)
            # A mask that no lane passes leaves an empty range.
            return Range(found.low, found.low) if found.high < found.low else found  # type: ignore[operator]
        return self.of(node.first) if isinstance(node, form.Carried) else self.stand_in(node, found)

    def broken(self, obligations: Iterable[ValueFits]) -> list[ValueFits]:
        """Masks take time to apply, so only what would wrap without them is asked."""
        spans = ((obligation, span_of(self.of(obligation.node))) for obligation in obligations)
        large = (obligation for obligation, span in spans if span and max(span.high, -span.low) >= obligation.limit)
        return [obligation for obligation in large if not obligation.holds(self)]
