"""The kernel's half of a strided loop."""

import ast
from collections.abc import Sequence

from codemods.patches import Edit
from codemods.triton.grid_axes import Axis, Body
from codemods.triton.grid_caps import HOLE
from codemods.triton.grid_reads import Redirect
from codemods.triton.kernels import JitFunction
from codemods.triton.syntax import bound_names, scope_statements

_SHORT_BODY = 16


def can_loop(kernel: JitFunction) -> bool:
    """Triton has no `return` or `continue` in a loop, and would carry a reassigned parameter to the next trip."""
    statements = list(scope_statements(kernel.node))
    returns = any(isinstance(statement, ast.Return) for statement in statements)
    reassigns = any(name in kernel.parameters for statement in statements for name in bound_names(statement))
    first = Body(kernel).statements[0].lineno
    texts = (node for node in kernel.nodes if isinstance(node, ast.Constant) and node.lineno >= first)
    return not (returns or reassigns or any(text.lineno != text.end_lineno for text in texts))


def is_short(kernel: JitFunction) -> bool:
    """Indenting a longer body would bury the change."""
    return (kernel.node.end_lineno or 0) - Body(kernel).code_line < _SHORT_BODY


class Loop(Body):
    def __init__(self, redirect: Redirect, axes: Sequence[Axis]) -> None:
        super().__init__(redirect.kernel)
        self.redirect, self.axes = redirect, axes

    def edits(self) -> list[Edit]:
        before, after = self._around()
        last = self.kernel.node.end_lineno or 0
        lines = [line for line in range(self.code_line, last + 1) if self.source.lines[line - 1].strip()]
        end = self.source.line_start(last) + len(self.source.lines[last - 1].rstrip("\r\n"))
        closing = self.newline + self.text(after).removesuffix(self.newline)
        starts = map(self.source.indent_start, lines)
        return [
            self.lines_at(self.code_line, before),
            *(Edit(self.source.path, start, start, self.step * len(self.axes)) for start in starts),
            *self.redirect.edits(),
            Edit(self.source.path, end, end, closing),
        ]

    def _around(self) -> tuple[list[str], list[str]]:
        """The lines before and after the body. A `while` keeps its variable a tensor in Triton's interpreter too."""
        tl, before, after = self.kernel.language, list[str](), list[str]()
        for axis in self.axes:
            true_count = axis.formula.replace(HOLE, axis.parameter)
            before.append(
                f"{axis.count} = {tl}.num_programs({axis.number}) if {axis.parameter} is None else {true_count}"
            )
        for depth, axis in enumerate(reversed(self.axes)):
            inside = self.step * depth
            before += [
                f"{inside}{axis.pid} = {tl}.program_id({axis.number})",
                f"{inside}while {axis.pid} < {axis.count}:",
            ]
            after.insert(0, f"{inside}{self.step}{axis.pid} += {tl}.num_programs({axis.number})")
        return before, after
