"""The kernel's half of a fold: a launch that is too long on y or z has that axis multiplied into x.

Other launches pass None for the count, and compile to the kernel as it was.
"""

import ast
import itertools
from collections.abc import Iterator, Sequence

from codemods.patches import Edit
from codemods.triton.grid_axes import Axis, Body
from codemods.triton.grid_caps import HOLE
from codemods.triton.grid_reads import Redirect


class Fold(Body):
    def __init__(self, redirect: Redirect, axes: Sequence[Axis], together: bool) -> None:
        """The first of `axes` is x. With `together`, every launch folds all of the others or none."""
        super().__init__(redirect.kernel)
        self._together = together
        self.redirect, (self.x, *self.axes) = redirect, axes

    def edits(self) -> list[Edit]:
        if named := self._own_names():
            last, names = named
            return [self.lines_at((last.end_lineno or 0) + 1, self._unfolding(names))]
        used, tl = self.redirect.used, self.kernel.language
        axes = [self.x, *self.axes]
        reads = [{axis.pid: f"{tl}.program_id({axis.number})" for axis in axes}]
        if any(axis.count in used for axis in axes):
            reads.append({axis.count: f"{tl}.num_programs({axis.number})" for axis in axes})
        lines = [f"{', '.join(own)} = {', '.join(own.values())}" for own in reads]
        lines += self._unfolding({axis.number: axis.pid for axis in axes}, with_counts=len(reads) > 1)
        return [self.lines_at(self.code_line, lines), *self.redirect.edits()]

    def _unfolding(self, names: dict[int, str], with_counts: bool = False) -> Iterator[str]:
        for axes in [self.axes] if self._together else [[axis] for axis in reversed(self.axes)]:
            counts = [axis.formula.replace(HOLE, axis.parameter) for axis in axes]
            pids = [names[0], *(names[axis.number] for axis in axes)]
            # The last axis varies fastest.
            quotients = [*itertools.accumulate([names[0], *reversed(counts)], "{} // {}".format)][::-1]
            remainders = (f"{quotient} % {count}" for quotient, count in zip(quotients[1:], counts, strict=True))
            yield f"if {axes[-1].parameter} is not None:"
            yield self._assignment(pids, [quotients[0], *remainders])
            if with_counts:
                extents = [axis.count for axis in (self.x, *axes)]
                yield self._assignment(extents, [" // ".join([self.x.count, *counts]), *counts])

    def _assignment(self, names: Sequence[str], values: Sequence[str]) -> str:
        return f"{self.step}{', '.join(names)} = {', '.join(values)}"

    def _own_names(self) -> tuple[ast.stmt, dict[int, str]] | None:
        """Where the kernel just names each index once, before it uses any: the last such statement, and the names."""
        pids = {axis.pid: axis.number for axis in (self.x, *self.axes)}
        reads = {call: pids.get(text) for _, call, text in self.redirect.replaced}
        if self.redirect.forwarded or len(reads) != len(pids) or set(reads.values()) != set(pids.values()):
            return None
        names: dict[int, str] = {}
        for statement in self.statements:
            if any(isinstance(node, ast.Name) and node.id in names.values() for node in ast.walk(statement)):
                return None
            for target, value in _assigned(statement):
                if isinstance(value, ast.Call) and (axis := reads.get(value)) is not None:
                    names[axis] = target
            if len(set(names.values())) == len(pids):
                following = self.statements[self.statements.index(statement) + 1 :]
                ends_line = following and following[0].lineno > (statement.end_lineno or 0)
                return (statement, names) if ends_line else None
        return None


def _assigned(statement: ast.stmt) -> list[tuple[str, ast.expr]]:
    match statement:
        case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values)):
            return [(own.id, value) for own, value in zip(targets, values, strict=False) if isinstance(own, ast.Name)]
        case ast.Assign(targets=[ast.Name(id=name)], value=value):
            return [(name, value)]
    return []
