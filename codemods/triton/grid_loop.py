"""The kernel's half of a strided loop.

Triton has no `return` or `continue` in a loop, and carries a reassigned parameter to the next trip. So a body with
either moves into a helper, which also leaves a long body's lines as they are.
"""

import ast
import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from codemods.messages import AXES
from codemods.patches import Edit, NoFix
from codemods.triton.grid_caps import HOLE
from codemods.triton.kernels import JitFunction, is_jit
from codemods.triton.syntax import bound_names, dotted, scope_statements

_WIDTH = 100
_SHORT_BODY = 16


@dataclass(frozen=True)
class Axis:
    """The names that one looped axis adds to a kernel."""

    number: int
    parameter: str
    pid: str
    count: str
    formula: str


def name_axes(functions: Sequence[JitFunction], formulas: Mapping[int, str]) -> list[Axis]:
    taken = {word for f in functions for word in re.findall(r"\w+", f.module.source.segment(f.node))}

    def free(*options: str) -> str:
        if (name := next((option for option in options if option not in taken), None)) is None:
            raise NoFix(f"the name {options[0]} is taken")
        return name

    return [
        Axis(
            axis,
            free(f"grid_{AXES[axis]}", f"true_grid_{AXES[axis]}"),
            free(f"pid_{AXES[axis]}", f"program_{AXES[axis]}"),
            free(f"n_programs_{AXES[axis]}", f"true_programs_{AXES[axis]}"),
            formula,
        )
        for axis, formula in sorted(formulas.items())
    ]


class Loop:
    def __init__(self, kernel: JitFunction, axes: Sequence[Axis], used: Sequence[str], is_template: bool) -> None:
        """`used` holds the axes' variables that the body reads."""
        self.kernel, self.axes, self.used, self.source = kernel, axes, used, kernel.module.source
        self.is_template = is_template
        self.body = kernel.node.body[bool(ast.get_docstring(kernel.node)) :]
        self.indent = self.source.prefix(self.body[0])
        self.outer = self.source.prefix(kernel.node)
        if self.indent.strip():
            raise NoFix("its body starts on the line of its `def`")
        self.step = self.indent[len(self.outer) :]
        self.newline = self.source.newline(self.body[0].lineno)
        self.first_line = self.body[0].lineno
        while not (above := self.source.lines[self.first_line - 2].strip()) or above.startswith("#"):
            self.first_line -= 1
        self.block = f"_{kernel.name.lstrip('_')}_block"

    @property
    def fits_in_place(self) -> bool:
        statements = list(scope_statements(self.kernel.node))
        returns = any(isinstance(statement, ast.Return) for statement in statements)
        reassigns = any(name in self.kernel.parameters for s in statements for name in bound_names(s))
        texts = (n for n in self.kernel.nodes if isinstance(n, ast.Constant) and n.lineno >= self.body[0].lineno)
        return not (returns or reassigns or any(text.lineno != text.end_lineno for text in texts))

    @property
    def allows_helper(self) -> bool:
        """A helper has to be a global of the kernel's module. What rewrites a kernel's source would miss it."""
        module = self.kernel.module
        is_global = module.scopes[self.kernel.node] == (module.tree,)
        return is_global and self._decorator() is not None and not self.is_template

    @property
    def is_short(self) -> bool:
        return (self.kernel.node.end_lineno or 0) - self.first_line < _SHORT_BODY

    def _decorator(self) -> str | None:
        jits = (wrapper for wrapper in self.kernel.wrappers if is_jit(self.kernel.module, wrapper))
        return next((dotted(jit.func if isinstance(jit, ast.Call) else jit) for jit in jits), None)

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

    def _text(self, lines: Sequence[str], indent: str) -> str:
        return "".join(f"{indent * bool(line)}{line}{self.newline}" for line in lines)

    def _at(self, line: int, text: str) -> Edit:
        return Edit(self.source.path, self.source.line_start(line), self.source.line_start(line), text)

    def in_place(self) -> list[Edit]:
        before, after = self._around()
        last = self.kernel.node.end_lineno or 0
        lines = [line for line in range(self.first_line, last + 1) if self.source.lines[line - 1].strip()]
        end = self.source.line_start(last) + len(self.source.lines[last - 1].rstrip("\r\n"))
        closing = self.newline + self._text(after, self.indent).removesuffix(self.newline)
        starts = map(self.source.indent_start, lines)
        indents = (Edit(self.source.path, start, start, self.step * len(self.axes)) for start in starts)
        return [
            self._at(self.first_line, self._text(before, self.indent)),
            *indents,
            Edit(self.source.path, end, end, closing),
        ]

    def _listed(self, opening: str, items: Sequence[str], closing: str, depth: int) -> list[str]:
        pad, room = self.step * depth, _WIDTH - 4 * (depth + 2)
        if len(line := f"{opening}({', '.join(items)}){closing}") <= room:
            return [pad + line]
        packed = textwrap.wrap(" ".join(f"{item},".replace(" ", "\0") for item in items), room, break_long_words=False)
        return [f"{pad}{opening}(", *(pad + self.step + row.replace("\0", " ") for row in packed), f"{pad}){closing}"]

    def through_helper(self, only_if_needed: bool) -> list[Edit]:
        """The kernel keeps its header and gets a new body. Its old body follows, under a header of its own."""
        kernel, tl = self.kernel, self.kernel.language
        passed = [name for name in kernel.parameters if name in kernel.mentions]
        before, after = self._around()
        lines = [*before, *self._listed(self.block, [*passed, *self.used], "", len(self.axes)), *after]
        if only_if_needed:
            reads = {a.pid: f"{tl}.program_id({a.number})" for a in self.axes}
            reads |= {a.count: f"{tl}.num_programs({a.number})" for a in self.axes}
            direct = self._listed(self.block, [*passed, *(reads[name] for name in self.used)], "", 1)
            absent = " and ".join(f"{axis.parameter} is None" for axis in self.axes)
            lines = [f"if {absent}:", *direct, "else:", *(self.step + line for line in lines)]
        declared = [f"{name}: {tl}.constexpr" if "constexpr" in kernel.annotation(name) else name for name in passed]
        header = ["", "", f"@{self._decorator()}", *self._listed(f"def {self.block}", [*declared, *self.used], ":", 0)]
        return [self._at(self.first_line, self._text(lines, self.indent) + self._text(header, self.outer))]
