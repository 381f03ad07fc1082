"""A gate's questions about how far its tensors reach, in the one form that a sketch can answer: `x.numel()`."""

import ast
import copy
from collections.abc import Container


def as_counts(node: ast.expr, absent: Container[str]) -> ast.expr:
    """`absent` holds the text of each argument that is no tensor. A made-up tensor is all of its storage."""

    class Rewrite(ast.NodeTransformer):
        def visit(self, part: ast.AST) -> ast.AST:
            if not (tensors := spanned(part)):
                return self.generic_visit(part)
            counts = [f"({text}).numel()" for text in map(ast.unparse, tensors) if text not in absent]
            return ast.parse(f"max(0, {', '.join(counts or ['0'])})", mode="eval").body

    result = Rewrite().visit(copy.deepcopy(node))
    assert isinstance(result, ast.expr)
    return result


def spanned(node: ast.AST) -> list[ast.expr]:
    """The tensors, if `node` asks for the most elements that any of them spans."""
    match node:
        case ast.BinOp(
            left=ast.Call(func=ast.Attribute(ast.Call(func=ast.Attribute(tensor, "untyped_storage")), "size")),
            op=ast.FloorDiv(),
            right=ast.Call(func=ast.Attribute(attr="element_size")),
        ):
            return [tensor]
        case ast.Call(func=ast.Name("max"), args=[ast.List([ast.Constant(0), ast.Starred(each)]) | each]):
            return _listed(each)
    return []


def _listed(node: ast.expr) -> list[ast.expr]:
    match node:
        case ast.GeneratorExp(size, [ast.comprehension(target=ast.Name(name), iter=ast.Tuple(tensors))]):
            return tensors if spanned(size) or ast.unparse(size) == f"{name}.numel()" else []
    return []
