"""Reading intrinsics, tensor queries and inline assembly by what they do."""

import re

from codemods.cuda import intrinsics, types
from codemods.cuda.expressions import Expressions
from codemods.cuda.state import Place
from codemods.cuda.syntax import Syntax
from codemods.cuda.types import INT64, UNKNOWN, UNSIGNED, Kind, common
from codemods.cuda.values import Condition, Effect, Op, Symbol, Value, ancestors

_TENSOR_QUERIES = re.compile(r"size|sizes|shape|stride|strides|numel|dim|ndim|element_size|nbytes|itemsize")
_ORDERINGS = {"LT": "<", "LE": "<=", "GT": ">", "GE": ">="}
"""As in `CHECK_LE(a, b)`."""


class KnownCalls(Expressions):
    def intrinsic(self, name: str, values: list[Value], owner: Value | None, syntax: Syntax) -> Value | None:
        if owner is not None:
            return self._intrinsic_method(name, values, owner, syntax)
        if (op := intrinsics.arithmetic(name)) and len(values) == 2:
            given = syntax["function"].template_arguments
            type_ = self.type_of(given.children[0]) if given else common(values[0].type, values[1].type)
            return self.new(op, values, type_, syntax, name)
        if name == "clamp" and len(values) == 3:
            return self.new(
                Op.MIN, [self.new(Op.MAX, values[:2], values[0].type, None), values[2]], values[0].type, None
            )
        if name == "max" and not values and (limits := re.search(r"numeric_limits<(.+)>", syntax.compact)):
            type_ = types.builtin(limits[1].removeprefix("std::")) or UNKNOWN
            return self.number(2 ** (type_.bits - type_.signed) - 1, syntax) if type_.kind is Kind.INTEGER else None
        if not values:
            return None
        if intrinsics.POWER_OF_TWO.fullmatch(name):
            return self.new(Op.POWER_OF_TWO, values[:1], values[0].type, syntax)
        if name in ("forward", "move", "__builtin_expect"):
            return values[0]
        if name == "__builtin_amdgcn_readfirstlane":
            return self.new(Op.CAST, values[:1], values[0].type if values[0].type.bits == 32 else types.INT, None, name)
        if intrinsics.SHUFFLES.fullmatch(name):
            self.emit(Effect.WARP, syntax)
            shuffled = values[name.endswith("_sync") and len(values) > 1]
            return self.new(Op.READ, [shuffled], shuffled.type, syntax)
        if test := self._asserted(name, values):
            self.assume(Condition(test, True, syntax, encloses=False))
            return values[0]
        if intrinsics.LOADS.fullmatch(name):
            return self.load(values[0], values[0].type.target or UNKNOWN, syntax)
        if intrinsics.STORES.fullmatch(name):
            self.emit(Effect.STORE, syntax, values[0])
            return values[0]
        return self._atomic(name, values[0], None, syntax) if intrinsics.ATOMIC.fullmatch(name) else None

    def _asserted(self, name: str, values: list[Value]) -> Value | None:
        if not intrinsics.ASSERTIONS.search(name):
            is_test = values[0].op in (Op.COMPARE, Op.LOGIC)
            return values[0] if is_test and not self.on_device and name.endswith(("Check", "Assert")) else None
        if len(values) > 1 and (operator := _ORDERINGS.get(name.rpartition("_")[2])):
            return self.new(Op.COMPARE, values[:2], types.BOOL, None, operator)
        return values[0]

    def _atomic(self, name: str, address: Value, owner: str | None, syntax: Syntax) -> Value:
        order = intrinsics.call_order(name, syntax["arguments"].children, owner)
        type_ = address.origin.type.target or UNKNOWN if owner else address.type.target or UNKNOWN
        result = self.new(Op.LOAD, [address], type_, syntax, Symbol(syntax.compact, [name]))
        effect = Effect.LOAD if "load" in name else Effect.STORE if "store" in name else Effect.ATOMIC
        self.emit(effect, syntax, address, order).result = result
        return result

    def _intrinsic_method(self, name: str, values: list[Value], owner: Value, syntax: Syntax) -> Value | None:
        kinds = (v.type.name for v in ancestors([owner], lambda v: v.args[:1] if v.op is not Op.LOAD else ()))
        if intrinsics.ATOMIC_METHOD.fullmatch(name) and (
            spelled := next((k for k in kinds if "atomic_ref" in k), None)
        ):
            return self._atomic(name, owner, spelled, syntax)
        group = owner.origin.data.names[0] if owner.origin.op is Op.CALL else ""
        if self.on_device and name in ("thread_rank", "size", "num_threads") and group.startswith("this_"):
            inner, outer = ("threadIdx", "blockIdx") if name == "thread_rank" else ("blockDim", "gridDim")
            value = self.builtin(inner, 0, syntax)
            if group == "this_grid":
                blocks = self.new(Op.CAST, [self.builtin(outer, 0, syntax)], types.SIZE, None)
                whole = self.new(Op.MUL, [blocks, self.builtin("blockDim", 0, syntax)], types.SIZE, None)
                value = self.new(Op.ADD, [whole, value], types.SIZE, syntax) if inner == "threadIdx" else whole
            return value
        if not self.on_device and not owner.type.struct and _TENSOR_QUERIES.fullmatch(name):
            key = owner.symbol.key if owner.symbol else self.frame.function.name
            axis = values[0].number if values else None
            text = syntax["arguments"].compact
            return self.symbol(f"{key}.{name}{text}", name, INT64, syntax, query=(name, axis), owner=owner.symbol)
        return None

    def assembly(self, syntax: Syntax) -> Value:
        listed = [syntax.get(side) for side in ("output_operands", "input_operands")]
        outputs, inputs = ([o["value"] for o in listing.children] if listing else [] for listing in listed)
        values = [self.value(operand) for operand in inputs]
        result = self.new(Op.CALL, values, UNSIGNED, syntax, Symbol(syntax.compact, ["asm"]))
        for effect, order, operand in intrinsics.instructions(syntax["assembly_code"]):
            if operand is None:
                self.emit(effect, syntax, None, order)
            elif 0 <= operand - len(outputs) < len(values):
                address = values[operand - len(outputs)]
                result = self.new(Op.LOAD, [address], UNKNOWN, syntax, Symbol(syntax.compact, []))
                self.emit(effect, syntax, address, order).result = result
        for output in outputs:
            if isinstance(place := self.place(output), Place) and place.variable:
                self.write(place, result, syntax)
        return result
