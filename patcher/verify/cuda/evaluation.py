"""The range that each value takes in one made-up launch, in exact arithmetic."""

from collections.abc import Callable, Mapping

from codemods.core import form
from codemods.core.form import Node
from codemods.core.integers import BOOL, INT64
from codemods.core.ranges import TRUTHS, Bounds, Range, Unbounded, point
from codemods.cuda.lowering import Lowering, type_of
from codemods.cuda.values import Op, Value
from patcher.verify.concrete import ConcreteRanges, span_of


class OpenLaunch(Lowering):
    """Each symbol is a leaf that keeps its value, so that one evaluation serves both versions of the code."""

    def _outside(self, value: Value) -> Node:
        if value.type.is_pointer or (value.op is Op.CALL and value.on_device):
            return super()._outside(value)
        node = form.Unknown(type_of(value) or INT64, "it is made up", form.FIXED)
        node.source = value
        return node

    def _converted(self, value: Value, operand: Node) -> Node:
        """An index that is scaled by a float is taken to stay as it is."""
        scaled = value.args[0].origin
        if operand.type is None and scaled.op in (Op.MUL, Op.DIV):
            operand = next((node for node in map(self.node, scaled.args) if not node.is_uniform), operand)
        return super()._converted(value, operand)

    def _carried(self, value: Value) -> Node:
        """The host's loops take no trip."""
        return super()._carried(value) if value.on_device else self.node(value.args[0])


class Evaluation(ConcreteRanges):
    """`symbol` gives a number, or the value that stands for one. `blocks` narrows `blockIdx` along an axis."""

    unknown_trips = 4

    def __init__(
        self, launch: OpenLaunch, symbol: Callable[[Value], int | Value], loaded: Range, blocks: Mapping[int, Range]
    ) -> None:
        super().__init__()
        self._launch, self._symbol, self._loaded, self._blocks = launch, symbol, loaded, blocks

    def number(self, value: Value) -> int:
        """The largest that it gets, which for host code is all that it is."""
        return self.largest(self._launch.node(value))

    def largest(self, node: Node) -> int:
        span = span_of(self.of(node))
        return span.high if span else 0

    def where_computed(self, value: Value) -> "Evaluation":
        conditions = self._launch.conditions(value.conditions)
        found = self.under(condition for condition in conditions if not condition.test.is_uniform)
        assert isinstance(found, Evaluation)
        return found

    def leaf(self, node: form.Input | form.Load | form.Unknown) -> Bounds:
        if isinstance(node, form.Unknown) and isinstance(node.source, Value):
            given = self._symbol(node.source)
            return point(given if isinstance(given, int) else self.number(given))
        return self.stand_in(node, Unbounded("it is not made up"))

    def stand_in(self, node: Node, unknown: Unbounded) -> Bounds:
        if node.type == BOOL:
            return TRUTHS[None]
        return point(0) if node.is_uniform else self._loaded

    def settled(self, node: Node, found: Bounds) -> Bounds:
        if isinstance(node, form.Index) and isinstance(node.axis, form.GridAxis):
            return self._blocks.get(node.axis.number) or super().settled(node, found)
        if isinstance(node, form.Select) and node.is_uniform and self.truth(node.condition) is None:
            return self.of(node.first)
        return super().settled(node, found)
