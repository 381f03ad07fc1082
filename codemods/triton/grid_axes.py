"""What a loop and a fold both add to a kernel: names for an axis, and lines in its body."""

import ast
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from codemods.patches import Edit, NoFix
from codemods.triton.kernels import JitFunction


@dataclass(frozen=True)
class Axis:
    number: int
    parameter: str
    pid: str
    count: str
    formula: str


def name_axes(functions: Sequence[JitFunction], formulas: Mapping[int, str]) -> list[Axis]:
    taken = {word for f in functions for word in re.findall(r"\w+", f.module.source.segment(f.node))}

    def free(axis: int, *stems: str) -> str:
        options = [f"{stem}_{'xyz'[axis]}" for stem in stems]
        if (name := next((option for option in options if option not in taken), None)) is None:
            raise NoFix(f"the name {options[0]} is taken")
        return name

    return [
        Axis(
            axis,
            free(axis, "grid", "true_grid"),
            free(axis, "pid", "program"),
            free(axis, "n_programs", "true_programs"),
            formula,
        )
        for axis, formula in sorted(formulas.items())
    ]


class Body:
    def __init__(self, kernel: JitFunction) -> None:
        self.kernel, self.source = kernel, kernel.module.source
        self.statements = kernel.node.body[bool(ast.get_docstring(kernel.node)) :]
        self.indent = self.source.prefix(self.statements[0])
        if self.indent.strip():
            raise NoFix("its body starts on the line of its `def`")
        self.step = self.indent[len(self.source.prefix(kernel.node)) :]
        self.newline = self.source.newline(self.statements[0].lineno)
        self.code_line = self.statements[0].lineno
        """With the comment that describes the first statement."""
        while self.source.lines[self.code_line - 2].lstrip().startswith("#"):
            self.code_line -= 1

    def text(self, lines: Iterable[str]) -> str:
        return "".join(f"{self.indent}{line}{self.newline}" for line in lines)

    def lines_at(self, line: int, lines: Iterable[str]) -> Edit:
        return Edit(self.source.path, self.source.line_start(line), self.source.line_start(line), self.text(lines))
