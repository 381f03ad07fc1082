"""Python's own operations on the values of host code, folded where their operands are known."""

import ast
import operator
from functools import reduce

from codemods.triton import tensors
from codemods.triton.tensors import sequence, symbol_of
from codemods.triton.values import COMPARISONS, Op, Value, compute, const

MAX_ITEMS = 64
_FUNCTIONS = {"cdiv": Op.CDIV, "ceil_div": Op.CDIV, "ceildiv": Op.CDIV, "min": Op.MIN, "max": Op.MAX, "gcd": Op.MIN}
_IDENTITIES = frozenset({"int", "bool", "constexpr", "tuple", "list", "sorted", "floor"})


def give_name(value: Value, name: str) -> None:
    """Record a name that the code uses for a size or tensor."""
    value.name = value.name or name
    for arm in value.args[1:] if value.op is Op.MERGE else [value]:
        if arm.op is Op.SYMBOL and name not in arm.data.names:
            arm.data.names.append(name)


def mapping(items: dict[str, Value]) -> Value:
    return Value(Op.DICT, tuple(items.values()), tuple(items))


def entries(value: Value) -> dict[str, Value]:
    if value.op is Op.MERGE:
        first, second = entries(value.args[1]), entries(value.args[2])
        return first | {key: merge(value.args[0], first.get(key, item), item) for key, item in second.items()}
    return dict(zip(value.data, value.args, strict=True)) if value.op is Op.DICT else {}


def is_spread(value: Value) -> bool:
    """Whether this stands for an unknown number of items."""
    return value.op is Op.OPAQUE and value.data == "items"


def unknown_items() -> Value:
    return Value(Op.OPAQUE, (), "items")


def same(a: Value, b: Value) -> bool:
    return a is b or (a.number is not None and a.number == b.number)


def merge(test: Value, first: Value, second: Value) -> Value:
    if test.op is Op.CONST:
        return first if test.data else second
    name = first.name if first.name == second.name else ""
    return first if same(first, second) else Value(Op.MERGE, (test, first, second), name=name)


def negate(value: Value) -> Value:
    if value.op is Op.CONST:
        return const(not value.data)
    if value.op is Op.COMPARE and value.data is operator.ne:
        return Value(Op.COMPARE, value.args, operator.eq)
    if value.op is Op.OR:
        return Value(Op.AND, tuple(map(negate, value.args)))
    return value.args[0] if value.op is Op.NOT else Value(Op.NOT, (value,))


def logical(op: ast.boolop, a: Value, b: Value) -> Value:
    if a.op is Op.CONST:
        return b if bool(a.data) == isinstance(op, ast.And) else a
    if isinstance(op, ast.Or) and (b.number or 0) > 1:
        return merge(a, a, b)
    return Value(Op.AND if isinstance(op, ast.And) else Op.OR, (a, b))


def compare(op: ast.cmpop, left: Value, right: Value) -> Value:
    if isinstance(op, ast.In | ast.NotIn):
        items = sequence(right) or ()
        # A longer sequence has been cut short.
        options = [compare(ast.Eq(), left, item) for item in items if len(items) < MAX_ITEMS]
        found = reduce(lambda a, b: logical(ast.Or(), a, b), options) if options else Value(Op.OPAQUE, (), "in")
        return found if isinstance(op, ast.In) else negate(found)
    function = COMPARISONS[type(op)]
    if (
        left.op is Op.CONST
        and right.op is Op.CONST
        and (None not in (left.number, right.number) or function in (operator.eq, operator.ne))
    ):
        return const(function(left.data, right.data))
    if right.op is Op.CONST and right.data is None:
        return Value(Op.IS_NONE, (left,)) if function is operator.eq else Value(Op.NOT, (Value(Op.IS_NONE, (left,)),))
    return Value(Op.COMPARE, (left, right), function)


def builtin(name: str, args: list[Value], keywords: dict[str, Value]) -> Value | None:
    """The result of a function of Python, `math` or `triton` that works on sizes."""
    first = args[0] if args else None
    if name.lstrip("_") in _FUNCTIONS and first:
        operands = args if len(args) > 1 else sequence(first)
        return reduce(lambda a, b: compute(_FUNCTIONS[name.lstrip("_")], a, b), operands) if operands else None
    if name in ("dict", "Config"):
        return mapping((entries(first or keywords.pop("kwargs", const(None)))) | keywords)
    if first is None:
        return None
    if first.op is Op.OPAQUE and first.data == "ratio" and name in ("ceil", "int", "floor"):
        return compute(Op.CDIV if name == "ceil" else Op.DIV, *first.args)
    if name in _IDENTITIES:
        return first
    if name.lstrip("_").startswith(("next_power_of_2", "next_pow2", "next_power_of_two")):
        return compute(Op.POW2, first)
    if name == "len" and first.op is Op.SHAPE:
        return Value(Op.OPAQUE, first.args, "ndim")
    if name == "len" and (symbol := symbol_of(first)):
        return tensors.dim(symbol, 0)
    if name == "numel" and (symbol := symbol_of(first)):
        return tensors.numel(symbol)
    if name in ("prod", "reduce") and (shape := next((arg for arg in args[:2] if arg.op is Op.SHAPE), None)):
        return tensors.numel(shape.args[0].data)
    if name in ("len", "prod") and (items := sequence(first)) and not any(map(is_spread, items)):
        return const(len(items)) if name == "len" else tensors.product(items)
    if name == "range" and None not in (numbers := [arg.number for arg in args]) and 0 not in numbers[2:]:
        return Value(Op.TUPLE, tuple(map(const, range(*(n or 0 for n in numbers[:3]))[:MAX_ITEMS])))
    return Value(Op.OPAQUE, (), name) if name in ("iinfo", "float", "sqrt", "log") else None
