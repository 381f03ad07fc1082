"""A user's script, and the integers at its top level."""

import ast
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import CodeType, ModuleType

from patcher.errors import KpatchError

_ARITHMETIC = (ast.Constant, ast.BinOp, ast.Add, ast.Sub, ast.Mult, ast.FloorDiv, ast.Pow, ast.LShift)
_LARGEST_OPERAND = 64
"""Of `**` and `<<` on the right, so that no constant takes long to work out."""


@dataclass(frozen=True)
class Script:
    path: Path
    data: bytes

    @classmethod
    def read(cls, path: Path) -> "Script":
        if not path.is_file():
            raise KpatchError(f"{path}: no such script")
        script = cls(path.resolve(), path.read_bytes())
        try:
            script.compiled({})
        except (SyntaxError, ValueError) as error:
            raise KpatchError(f"{path} is not valid Python: {error}") from None
        return script

    @cached_property
    def integers(self) -> dict[str, int]:
        """The names that are given a positive constant, once."""
        tree = ast.parse(self.data)
        found = [(name, _value(node)) for name, node in _assignments(tree)]
        names = [name for name, _ in found]
        return {name: value for name, value in found if value > 0 and names.count(name) == 1}

    def enter(self, root: str) -> None:
        """Set this process up as `python SCRIPT` would. The project is importable even if it is not installed."""
        sys.argv[:], sys.path[0] = [str(self.path)], str(self.path.parent)
        sys.path.append(root)

    def run(self, values: Mapping[str, int]) -> None:
        """As a module of its own, which is where Triton, pickle and dataclasses look a script's names up."""
        module = sys.modules["__main__"] = ModuleType("__main__")
        module.__file__ = str(self.path)
        exec(self.compiled(values), vars(module))

    def compiled(self, values: Mapping[str, int]) -> CodeType:
        """With other `values` for some of its integers."""
        tree = ast.parse(self.data, self.path)
        changed = {node: values[name] for name, node in _assignments(tree) if name in values}

        class Substitute(ast.NodeTransformer):
            def visit(self, node: ast.AST) -> ast.AST:
                if isinstance(node, ast.expr) and node in changed:
                    return ast.copy_location(ast.Constant(changed[node]), node)
                return self.generic_visit(node)

        Substitute().visit(tree)
        return compile(tree, self.path, "exec", dont_inherit=True)


def _assignments(tree: ast.Module) -> Iterator[tuple[str, ast.expr]]:
    for statement in _top_level(tree):
        match statement:
            case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values)):
                pairs = list(zip(targets, values, strict=False))
            case ast.Assign(targets=[target], value=value) | ast.AnnAssign(target=target, value=ast.expr() as value):
                pairs = [(target, value)]
            case _:
                pairs = []
        yield from ((target.id, value) for target, value in pairs if isinstance(target, ast.Name))


def _top_level(tree: ast.Module) -> Iterator[ast.stmt]:
    for statement in tree.body:
        match statement:
            case ast.If(test=ast.Compare(left=ast.Name(id="__name__"))):
                yield from statement.body
            case _:
                yield statement


def _value(node: ast.expr) -> int:
    """0 for what is no integer constant."""
    for part in ast.walk(node):
        if not isinstance(part, _ARITHMETIC) or (isinstance(part, ast.Constant) and type(part.value) is not int):
            return 0
        is_power = isinstance(part, ast.BinOp) and isinstance(part.op, ast.Pow | ast.LShift)
        if isinstance(part, ast.BinOp) and not _value(part.right) > 0:
            return 0
        if is_power and isinstance(part, ast.BinOp) and _value(part.right) > _LARGEST_OPERAND:
            return 0
    return int(eval(compile(ast.Expression(node), "", "eval")))
