"""The values of a kernel that wrap, and which of them only inherit that from another."""

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Generic, NamedTuple, TypeVar, cast

from codemods.core.form import Arithmetic, Carried, Node
from codemods.core.integers import Operator
from codemods.core.obligations import ValueFits, exact_inputs
from codemods.findings import Confidence, Threshold

Source = TypeVar("Source", bound=Hashable)


class Risk(NamedTuple):
    confidence: Confidence
    threshold: Threshold
    obligation: ValueFits
    only_feeds: bool = False
    """It wraps later than a value that is computed from it, and is widened with that one."""

    @property
    def tensor(self) -> str | None:
        return next((name for access in self.obligation.accesses for name in access.tensors), None)


@dataclass(eq=False)
class Wraps(Generic[Source]):
    """By the reader's own values, over all of a kernel's launches."""

    risks: dict[Source, Risk] = field(default_factory=dict)
    nearest: dict[Source, dict[Source, bool]] = field(default_factory=dict)
    """For each, the last ones on the way to it, and whether it merely inherits their wrap."""

    def add(self, risks: Mapping[Node, Risk]) -> None:
        behind = _Behind(risks)
        for node, risk in risks.items():
            source = cast("Source", node.source)
            if source not in self.risks or _outranks(risk, self.risks[source]):
                self.risks[source] = risk
            # A product wraps before a factor from an earlier statement does.
            is_product = isinstance(node, Arithmetic) and node.operator is Operator.MULTIPLY
            own = self.nearest.setdefault(source, {})
            for cause, is_named in behind.operands_of(node).items():
                own[cast("Source", cause.source)] = not (is_product and is_named)

    def causes(self, value: Source) -> list[Source]:
        """Earlier values whose wrapping reaches `value`."""
        found, pending = dict[Source, None](), [value]
        while pending:
            new = [cause for cause in self.nearest[pending.pop()] if cause not in found and cause in self.risks]
            found |= dict.fromkeys(new)
            pending += new
        return [cause for cause in found if cause is not value]

    @cached_property
    def starts(self) -> list[Source]:
        """Where a wrap begins. A likely one that follows a merely possible one is a start of its own."""

        def inherits(value: Source, cause: Source) -> bool:
            is_as_likely = self.risks[cause].confidence in (self.risks[value].confidence, Confidence.LIKELY)
            return cause is not value and self.nearest[value][cause] and is_as_likely

        own = dict.fromkeys(value for value, risk in self.risks.items() if not risk.only_feeds)
        return [v for v in own if not any(inherits(v, c) for c in self.nearest[v] if c in own)]

    def without(self, starts: Collection[Source]) -> "Wraps[Source]":
        """Less these starts, and the values that are at risk only through them."""
        kept = set(self.starts).difference(starts)
        behind = {value: {value, *self.causes(value)} for value in self.risks}
        left = (value for value, own in behind.items() if own.isdisjoint(starts) or not own.isdisjoint(kept))
        return self.only(left)

    def only(self, values: Iterable[Source]) -> "Wraps[Source]":
        return Wraps({value: self.risks[value] for value in values}, self.nearest)


def _outranks(risk: Risk, other: Risk) -> bool:
    def rank(own: Risk) -> tuple[bool, bool]:
        return own.confidence is Confidence.LIKELY, not own.only_feeds

    return rank(risk) > rank(other)


def _earlier(node: Node) -> Sequence[Node]:
    return (node.first,) if isinstance(node, Carried) and node.source else exact_inputs(node)


class _Behind:
    """The nearest wrapping nodes behind a node, each with whether a variable lies on every way from there."""

    def __init__(self, wrapping: Collection[Node]) -> None:
        self._wrapping = wrapping
        self._known: dict[Node, dict[Node, bool]] = {}

    def operands_of(self, node: Node) -> dict[Node, bool]:
        if node not in self._known:
            found = self._known[node] = {}
            for operand in _earlier(node):
                inner = {operand: False} if operand in self._wrapping else self.operands_of(operand)
                for cause, is_named in inner.items():
                    found[cause] = (is_named or bool(operand.names)) and found.get(cause, True)
        return self._known[node]
