"""Moving a block pointer's offset, which Triton keeps to 32 bits, into its base, which may take 64."""

import ast
from collections.abc import Container, Iterator, Sequence

from codemods.patches import Edit
from codemods.source import Source
from codemods.triton.analysis import Kernel
from codemods.triton.gate_site import is_natural
from codemods.triton.syntax import dotted
from codemods.triton.values import Op, Value, ancestors
from codemods.triton.widths import width_inputs

_PARAMETERS = ("base", "shape", "strides", "offsets")
_KEEPS_SIGN = frozenset({Op.SAME, Op.ADD, Op.MUL, Op.DIV, Op.CDIV, Op.MOD, Op.COUNTER, Op.PID, Op.PROGRAMS})


def rebasing(kernel: Kernel, wrapping: Container[Value]) -> list[Edit]:
    """For each offset that is computed from one of `wrapping`.

    A boundary check would no longer mask the lanes below the base, so no offset may be negative, and none may advance.
    """
    function = kernel.function
    if any("advance" in own.module.source.segment(own.node) for own in kernel.flow.functions):
        return []
    at = {value.syntax: value for value in kernel.flow.values if value.function is function}

    def moves(offset: ast.expr) -> bool:
        behind = ancestors([at[offset]], width_inputs) if offset in at else []
        return any(value in wrapping for value in behind) and all(_keeps_sign(value, kernel) for value in behind)

    edits: list[Edit] = []
    for call in (node for node in function.nodes if isinstance(node, ast.Call)):
        given = dict(zip(_PARAMETERS, call.args, strict=False)) | {str(own.arg): own.value for own in call.keywords}
        if dotted(call.func).endswith("make_block_ptr") and given.keys() >= set(_PARAMETERS):
            axes = zip(*(getattr(given[name], "elts", ()) for name in _PARAMETERS[1:]), strict=False)
            moved = [axis for axis in axes if moves(axis[2]) and all(map(_is_repeatable, axis))]
            edits += _moved(function.module.source, given["base"], moved) if moved else ()
    return edits


def _keeps_sign(value: Value, kernel: Kernel) -> bool:
    if value.op is Op.PARAM:
        return all(is_natural(launch.arguments[value.data]) for launch in kernel.launches)
    return value.op in _KEEPS_SIGN or (value.number is not None and value.number >= 0)


def _is_repeatable(node: ast.expr) -> bool:
    calls = (part for part in ast.walk(node) if isinstance(part, ast.Call))
    return all(dotted(call.func).endswith(("program_id", "num_programs", "cdiv")) for call in calls)


def _moved(source: Source, base: ast.expr, axes: Sequence[Sequence[ast.expr]]) -> Iterator[Edit]:
    def operand(node: ast.expr, bare: tuple[type[ast.operator], ...]) -> str:
        is_loose = isinstance(node, ast.IfExp) or (isinstance(node, ast.BinOp) and not isinstance(node.op, bare))
        return f"({source.segment(node)})" if is_loose else source.segment(node)

    terms = [operand(base, (ast.Add, ast.Sub))]
    for size, stride, offset in axes:
        factor = operand(offset, (ast.Mult,))
        terms.append(factor if source.segment(stride) == "1" else f"{factor} * {operand(stride, ())}")
        yield Edit(source.path, *source.span(size), f"{operand(size, (ast.Add, ast.Sub, ast.Mult))} - {factor}")
        yield Edit(source.path, *source.span(offset), "0")
    yield Edit(source.path, *source.span(base), " + ".join(terms))
