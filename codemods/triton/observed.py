"""What fails in a launch whose real arguments are known."""

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from codemods.core import form
from codemods.core.form import Arithmetic, Node
from codemods.core.integers import EXACT, GRID_LIMITS, Operator
from codemods.core.obligations import ValueFits, exact_inputs
from codemods.core.ranges import Range
from codemods.core.search import Fails, Undecided
from codemods.core.wraps import Risk, Wraps
from codemods.findings import Confidence, Oversize, Reached, Threshold
from codemods.triton.concrete import Arguments, ConcreteLaunch
from codemods.triton.flow import Flow
from codemods.triton.values import LARGEST_TILE, Op, Value

_MODULAR = (Operator.ADD, Operator.SUBTRACT, Operator.MULTIPLY)


@dataclass(frozen=True, eq=False)
class Observed:
    arguments: Arguments
    site: tuple[Path, int]
    number: int | None = None
    """Its place among the launches of its kernel that are read from the source."""

    @property
    def oversized(self) -> list[Oversize]:
        return [
            Oversize(axis, Confidence.LIKELY, Threshold(limit + 1, (), size, 0, Reached((size,), "", size)))
            for axis, (size, limit) in enumerate(zip(self.arguments.extents, GRID_LIMITS, strict=True))
            if size > limit and min(self.arguments.extents) > 0
        ]


@dataclass
class Judgement:
    launch: ConcreteLaunch
    risks: dict[Node, Risk] = field(default_factory=dict)
    doubts: dict[Value, str] = field(default_factory=dict)
    """What is neither shown to be right nor to be wrong, with the reason."""
    assumed: set[str] = field(default_factory=set)
    """The tensors whose values are not known, and are taken to index within bounds."""
    refusal: str | None = None
    """Why Triton would not compile it."""

    @cached_property
    def wraps(self) -> Wraps[Value]:
        wraps = Wraps[Value]()
        wraps.add(self.risks)
        return wraps


def judge(flow: Flow, arguments: Arguments) -> Judgement:
    found = Judgement(ConcreteLaunch(flow, arguments))
    if min(arguments.extents) <= 0:
        return found
    found.refusal = next(_bad_tiles(found.launch), None)
    found.doubts = {call: f"it hands a pointer to {call.data}, which is not read" for call in found.launch.unread}
    undecided = []
    for outcome in found.launch.search.outcomes():
        if isinstance(outcome, Fails):
            wrap = outcome.wrap
            found.risks[outcome.obligation.node] = _risk(outcome.obligation, wrap.node, wrap.operands, wrap.reached)
        elif isinstance(outcome, Undecided):
            undecided.append(_InBounds(found.launch, outcome))
    for own in undecided:
        found.assumed.update(name for load in own.unknown_loads for name in load.tensors)
        if risk := own.risk():
            found.risks[own.obligation.node] = risk
        elif not own.holds() and isinstance(source := own.obligation.node.source, Value):
            found.doubts[source] = own.reason
    return found


def _risk(obligation: ValueFits, node: Node, operands: Sequence[int], value: int, assumed: bool = False) -> Risk:
    reached = Reached(tuple(operands), _sign(node), value, assumed, node.source is not obligation.node.source)
    threshold = Threshold(obligation.limit, (), value, abs(value) * (obligation.step_bytes or 1), reached)
    return Risk(Confidence.LIKELY, threshold, obligation)


def _sign(node: Node) -> str:
    signs = {Operator.ADD: "+", Operator.SUBTRACT: "-", Operator.MULTIPLY: "×", Operator.SHIFT_LEFT: "<<"}
    return signs.get(node.operator, "") if isinstance(node, Arithmetic) else ""


def _bad_tiles(launch: ConcreteLaunch) -> Iterator[str]:
    for value in launch.flow.values:
        if value.op is Op.ARANGE and value.syntax and launch.may_hold(value.guard):
            start, stop = (_number(launch, launch.node(end)) for end in value.args[:2])
            length = stop - start if start is not None and stop is not None else 1
            if length & (length - 1) or length > LARGEST_TILE:
                yield f"Triton takes no tile of {length:,} in {ast.unparse(value.syntax)}"


def _number(launch: ConcreteLaunch, node: Node) -> int | None:
    found = launch.search.ranges.of(node)
    return found.low if isinstance(found, Range) and found.is_point and isinstance(found.low, int) else None


class _InBounds:
    """An obligation that neither ranges nor lanes decide. Its accesses are meant to stay inside their tensors."""

    def __init__(self, launch: ConcreteLaunch, outcome: Undecided) -> None:
        self._launch, self.obligation, self.reason = launch, outcome.obligation, outcome.reason
        self._node = outcome.obligation.node

    @cached_property
    def unknown_loads(self) -> list[form.Load]:
        loads = (node for node in form.ancestors([self._node], exact_inputs) if isinstance(node, form.Load))
        return [load for load in loads if self._launch.span(load) is None]

    @property
    def _is_product(self) -> bool:
        return _sign(self._node) in ("×", "<<")

    def holds(self) -> bool:
        """Sums and products are exact modulo 2^32, so they are right wherever their result fits."""
        if self.unknown_loads:
            return not self._is_product or all(access.tensors for access in self.obligation.accesses)
        accesses = self.obligation.accesses
        is_summed = all(self._node not in _exact_parts(access.address) and access.tensors for access in accesses)
        return is_summed and not self.obligation.tested_by and self._reach()[1] < self.obligation.limit

    def risk(self) -> Risk | None:
        """A product of an unknown index goes as far as its tensor lets it."""
        if not self.unknown_loads or not self._is_product or self._is_multiplied_further():
            return None
        operands, reach = self._reach()
        return _risk(self.obligation, self._node, operands, reach, True) if reach >= self.obligation.limit else None

    def _is_multiplied_further(self) -> bool:
        def is_scaled(address: Node) -> bool:
            products = (node for node in form.ancestors([address], exact_inputs) if _sign(node) == "×" and node.source)
            larger = (node for node in products if all(_number(self._launch, side) != 1 for side in node.operands))
            return self._node in form.ancestors((side for node in larger for side in node.operands), exact_inputs)

        return all(is_scaled(access.address) for access in self.obligation.accesses)

    def _reach(self) -> tuple[tuple[int, ...], int]:
        """With the index and the step that get there. A step that is a stride stays within that dimension."""
        step = next(filter(None, (_number(self._launch, side) for side in self._node.operands)), 0) * self._is_product
        names = {name for access in self.obligation.accesses for name in access.tensors}
        reach = 0
        for tensor in filter(None, map(self._launch.arguments.tensors.get, names)):
            axes = list(zip(tensor.shape, tensor.strides, strict=True))
            along = [(size - 1) * stride for size, stride in axes if stride == step > 1]
            reach = max(reach, max(along, default=sum((size - 1) * stride for size, stride in axes)))
        return ((reach // step, step), reach // step * step) if step else ((), reach)


def _exact_parts(address: Node) -> set[Node]:
    """What an address divides, compares or widens, and so needs whole."""

    def is_modular(node: Node) -> bool:
        if isinstance(node, Arithmetic):
            return node.operator in _MODULAR and (node.source is None or (node.type or EXACT).bits == 32)
        is_widened = isinstance(node, form.Convert) and node.source is not None and node.type != node.operand.type
        return not is_widened

    others = (node for node in form.ancestors([address], exact_inputs) if not is_modular(node))
    return set(form.ancestors((side for node in others for side in node.operands), exact_inputs))
