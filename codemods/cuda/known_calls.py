"""Reading intrinsics, tensor queries and inline assembly by what they do."""

import re
from collections.abc import Sequence

from codemods.cuda import intrinsics, types
from codemods.cuda.declarations import Declared
from codemods.cuda.expressions import Expressions
from codemods.cuda.state import Place
from codemods.cuda.syntax import Syntax
from codemods.cuda.types import INT64, UNKNOWN, UNSIGNED, Kind, common, pointer_to
from codemods.cuda.values import (
    PASSING,
    Condition,
    Effect,
    Op,
    Order,
    Symbol,
    Value,
    Variable,
    ancestors,
    reached_through,
)

_TENSOR_QUERIES = re.compile(r"size|sizes|shape|stride|strides|numel|dim|ndim|element_size|nbytes|itemsize")
_ORDERINGS = {"LT": "<", "LE": "<=", "GT": ">", "GE": ">="}
"""As in `CHECK_LE(a, b)`."""
_ENDS = {"front": 0, "back": -1}
ACCUMULATE = "accumulate"
"""The data of the CAST by which `std::accumulate` keeps a product in the type of its first value."""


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
        if intrinsics.ALLOCATORS.fullmatch(name):
            self._allocate(values[0], syntax)
        if name in ("multiply_integers", ACCUMULATE) and not self.on_device:
            return self._product(name, values, syntax)
        if intrinsics.POWER_OF_TWO.fullmatch(name):
            return self.new(Op.POWER_OF_TWO, values[:1], values[0].type, syntax)
        vector = types.builtin(name.removeprefix("make_")) if name.startswith("make_") else None
        if vector and all(value.number is not None for value in values):
            return self.struct(vector, dict(zip("xyzw", values, strict=False)), syntax)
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
        order = Order() if name in intrinsics.UNCACHED else None
        if intrinsics.LOADS.fullmatch(name):
            return self.load(values[0], values[0].type.target or UNKNOWN, syntax, order)
        if intrinsics.STORES.fullmatch(name):
            self.emit(Effect.STORE, syntax, values[0], order)
            return values[0]
        return self._atomic(name, values[0], values, None, syntax) if intrinsics.ATOMIC.fullmatch(name) else None

    def _product(self, name: str, values: list[Value], syntax: Syntax) -> Value | None:
        spelled = syntax["arguments"].children
        multiplies = len(spelled) == 4 and re.search(r"\bmultiplies\b|return\s+\w+\s*\*\s*\w+\s*;", spelled[3].text)
        is_one = len(values) == 4 and values[2].number == 1
        if name == ACCUMULATE and not (multiplies and is_one):
            return None
        product = self.opaque(syntax, name, values[:2], INT64)
        sizes = (value.data for value in ancestors(values[:1]) if value.op is Op.SYMBOL)
        product.data.query = ("product", None)
        product.data.owner = next((symbol.owner or symbol for symbol in sizes), None)
        steps = [values[2].type, *map(self.type_of, step_types(syntax))] if name == ACCUMULATE else []
        narrow = next((type_ for type_ in steps if type_.is_narrow), None)
        return self.new(Op.CAST, [product], narrow, syntax, ACCUMULATE) if narrow else product

    def accessed(self, view: Value, index: Value, syntax: Syntax) -> Place | Value:
        """An accessor's `[]` multiplies in its index type, and adds each product to a pointer on its own."""
        accessor, element = view.type.accessor, view.type.target or UNKNOWN
        assert accessor is not None
        tensor, axis, rank = _behind(view)
        stride = self.query(tensor, "stride", self.number(axis), syntax)
        factors = [self.new(Op.CAST, [factor], accessor.index, syntax, accessor) for factor in (index, stride)]
        offset = self.new(Op.MUL, factors, accessor.index, syntax, "*")
        if axis + 1 != rank:
            return self.new(Op.OFFSET, [view, offset], view.type, syntax, "+")
        return Place(address=self.new(Op.OFFSET, [view, offset], pointer_to(element), syntax, "+"), type=element)

    def _accessor_method(self, name: str, values: list[Value], view: Value, syntax: Syntax) -> Value | None:
        accessor = view.type.accessor
        if name == "data":
            return self.new(Op.READ, [view], pointer_to(view.type.target or UNKNOWN), syntax)
        if accessor is None or name not in ("size", "stride") or not values:
            return None
        (tensor, first, _), axis = _behind(view), values[0]
        axis = axis if axis.number is None else self.number(first + axis.number)
        return self.new(Op.CAST, [self.query(tensor, name, axis, syntax)], accessor.index, syntax, accessor)

    def _asserted(self, name: str, values: list[Value]) -> Value | None:
        if not intrinsics.ASSERTIONS.search(name):
            is_test = values[0].op in (Op.COMPARE, Op.LOGIC)
            return values[0] if is_test and not self.on_device and name.endswith(("Check", "Assert")) else None
        if len(values) > 1 and (operator := _ORDERINGS.get(name.rpartition("_")[2])):
            return self.new(Op.COMPARE, values[:2], types.BOOL, None, operator)
        return values[0]

    def _atomic(self, name: str, address: Value, values: list[Value], owner: str | None, syntax: Syntax) -> Value:
        order = intrinsics.call_order(name, syntax, values, owner)
        type_ = address.origin.type.target or UNKNOWN if owner else address.type.target or UNKNOWN
        result = self.new(Op.LOAD, [address], type_, syntax, Symbol(syntax.compact, [name], per_thread=True))
        effect = Effect.LOAD if "load" in name or order.blocks else Effect.STORE if "store" in name else Effect.ATOMIC
        stored = values[0 if owner else 1 :] if effect is Effect.STORE else []
        self.emit(effect, syntax, address, order).result = next(iter(stored), result)
        self.disturb(reached_through(address), result)
        return result

    def _atomic_object(self, name: str, values: list[Value], owner: Value, syntax: Syntax) -> Value | None:
        """A method of a `cuda::atomic`, whose scope only its declaration tells."""
        named = re.findall(r"\w+", re.sub(r"\[.*?\]", "", syntax["function"]["argument"].text))[-1]
        variable = self.frame.names.get(named)
        declared = owner.type.declared or (variable.declared if isinstance(variable, Variable) else None)
        spelled = self._atomic_type([declared] if declared else self.types.lookup(named, syntax))
        if spelled is None or not (owner.type.is_pointer or owner.op is Op.LOAD):
            return None
        if owner.type.is_pointer:
            return self._atomic(name, owner, values, spelled, syntax)
        # Naming the object is no load of it.
        self.trace.events[:] = [event for event in self.trace.events if event.result is not owner]
        return self._atomic(name, owner.args[0], values, spelled, syntax)

    def _atomic_type(self, found: Sequence[object]) -> str | None:
        """As the first of these declarations spells it, or its alias does."""
        first = next((item for item in found if isinstance(item, Declared)), None)
        if first is None or (type_ := first.declaration.get("type")) is None:
            return None
        aliases = (item for item in self.types.lookup(type_.last_name.text, type_) if isinstance(item, Declared))
        spellings = [type_, *filter(None, (alias.declaration.get("type") for alias in aliases))]
        return next((s.compact for s in spellings if intrinsics.ATOMIC_TYPE.fullmatch(s.compact)), None)

    def _allocate(self, handed: Value, syntax: Syntax) -> None:
        """`(void**)&buffer` hides from the reading of out-parameters which variable is set."""
        if handed.op is Op.CAST and handed.origin.op is Op.ADDRESS and (variable := handed.origin.data).type.is_pointer:
            self.assign(variable, self.symbol(syntax.compact, variable.name, variable.type, None), None)

    def _intrinsic_method(self, name: str, values: list[Value], owner: Value, syntax: Syntax) -> Value | None:
        kinds = (v.type.name for v in ancestors([owner], lambda v: v.args[:1] if v.op is not Op.LOAD else ()))
        if intrinsics.ATOMIC_METHOD.fullmatch(name) and (
            spelled := next((k for k in kinds if "atomic_ref" in k), None)
        ):
            return self._atomic(name, owner, values, spelled, syntax)
        if self.on_device and owner.type.pointee.name == "atomic" and intrinsics.ATOMIC_METHOD.fullmatch(name):
            return self._atomic_object(name, values, owner, syntax)
        group = owner.origin.data.names[0] if owner.origin.op is Op.CALL else ""
        if self.on_device and name in ("thread_rank", "size", "num_threads") and group.startswith("this_"):
            inner, outer = ("threadIdx", "blockIdx") if name == "thread_rank" else ("blockDim", "gridDim")
            value = self.builtin(inner, 0, syntax)
            if group == "this_grid":
                blocks = self.new(Op.CAST, [self.builtin(outer, 0, syntax)], types.SIZE, None)
                whole = self.new(Op.MUL, [blocks, self.builtin("blockDim", 0, syntax)], types.SIZE, None)
                value = self.new(Op.ADD, [whole, value], types.SIZE, syntax) if inner == "threadIdx" else whole
            return value
        if owner.type.accessor:
            return self._accessor_method(name, values, owner, syntax)
        if self.on_device:
            return None
        if accessor := self.types.accessor(syntax["function"], self.frame.types):
            return self.new(Op.CAST, [owner], accessor, syntax)
        if owner.type.struct:
            return None
        element = owner.type.target or INT64
        if name in _ENDS and element.kind is Kind.INTEGER:
            return self.query(owner, "size", self.number(_ENDS[name]), syntax, element)
        return self.query(owner, name, next(iter(values), None), syntax) if _TENSOR_QUERIES.fullmatch(name) else None

    def assembly(self, syntax: Syntax) -> Value:
        listed = [syntax.get(side) for side in ("output_operands", "input_operands")]
        outputs, inputs = ([o["value"] for o in listing.children] if listing else [] for listing in listed)
        values = [self.value(operand) for operand in inputs]
        result = self.new(Op.CALL, values, UNSIGNED, syntax, Symbol(syntax.compact, ["asm"], per_thread=True))
        for effect, order, operand in intrinsics.instructions(syntax["assembly_code"]):
            if operand is None:
                self.emit(effect, syntax, result if effect is Effect.BARRIER else None, order)
            elif 0 <= operand - len(outputs) < len(values):
                address = values[operand - len(outputs)]
                result = self.new(Op.LOAD, [address], UNKNOWN, syntax, Symbol(syntax.compact, [], per_thread=True))
                is_lone_store = effect is Effect.STORE and order is not None and len(values) == 2
                stored = values[1 - values.index(address)] if is_lone_store else result
                self.emit(effect, syntax, address, order).result = stored
        for output in outputs:
            if isinstance(place := self.place(output), Place) and place.variable:
                self.write(place, result, syntax)
        return result


def step_types(accumulate: Syntax) -> list[Syntax]:
    """The `int` of `std::multiplies<int>()`, or the types of a lambda's parameters."""
    parts = accumulate["arguments"].children[3].walk()
    return [part["type"] for part in parts if part.kind in ("type_descriptor", "parameter_declaration")]


def _behind(view: Value) -> tuple[Value, int, int | None]:
    """An accessor's tensor, how many of its axes are indexed already, and how many it has."""
    chain = list(ancestors([view], lambda v: v.args[:1] if v.op in PASSING or v.op is Op.OFFSET else ()))
    ranks = (value.type.accessor.rank for value in reversed(chain) if value.type.accessor)
    return chain[-1], sum(value.op is Op.OFFSET for value in chain), next(filter(None, ranks), None)
