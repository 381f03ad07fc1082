"""Making a kernel's reads of `program_id` and `num_programs` follow a loop or a fold, in its helpers too."""

import ast
import builtins
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from codemods.patches import Edit, NoFix
from codemods.triton.kernels import JitFunction, functions_named, is_language, jit_functions
from codemods.triton.modules import Definition, Project
from codemods.triton.signatures import add_arguments, add_parameters
from codemods.triton.syntax import dotted

Read = tuple[str, int]
"""`program_id` or `num_programs`, and the axis."""
_READS = ("program_id", "num_programs")
_GRID_READ = re.compile(rb"program_id|num_programs")


@dataclass
class Redirect:
    """`names` gives the variable that stands for each read of a changed axis."""

    project: Project
    kernel: JitFunction
    names: Mapping[Read, str]
    replaced: list[tuple[JitFunction, ast.Call, str]] = field(default_factory=list)
    forwarded: list[tuple[JitFunction, ast.Call, list[str]]] = field(default_factory=list)
    helpers: dict[JitFunction, list[str]] = field(default_factory=dict)
    """The variables that each helper has to be given."""

    def __post_init__(self) -> None:
        self.used = self._visit(self.kernel, is_kernel=True)

    def _visit(self, function: JitFunction, is_kernel: bool) -> list[str]:
        """The variables that `function` comes to read."""
        used: list[str] = []
        self._refuse_unfollowed(function)
        for call in (node for node in function.nodes if isinstance(node, ast.Call)):
            kind, wrapper = self._kind(function, call)
            if kind:
                if (name := self.names.get((kind, _axis(call)))) is None:
                    continue
                text = wrapper.format(name)
                original = function.module.source.segment(call)
                # A helper's other callers pass nothing, and keep reading the grid.
                self.replaced.append(
                    (function, call, text if is_kernel else f"({original} if {name} is None else {text})")
                )
                used.append(name)
            elif not is_language(function.module, dotted(call.func).partition(".")[0]):
                helpers = functions_named(self.project, function.module, call.func, function.node)
                needs = [self._needs(helper) for helper in helpers if helper is not function]
                if any(needs) and any(need != needs[0] for need in needs):
                    raise NoFix(f"the definitions of {helpers[0].name} read the grid in different ways")
                self.forwarded += [(function, call, needs[0])] if any(needs) else []
                used += needs[0] if needs else []
        return [name for name in self.names.values() if name in used]

    def _refuse_unfollowed(self, function: JitFunction) -> None:
        """Code that is not read, or is not called by its name, may read the capped grid."""
        called = {node.func for node in function.nodes if isinstance(node, ast.Call)}
        owners = {node.value for node in function.nodes if isinstance(node, ast.Attribute)}
        local = {*function.parameters, *function.module.bindings(function.node)}
        for node in function.nodes:
            if not isinstance(node, ast.Name | ast.Attribute) or node in owners:
                continue
            name = dotted(node)
            root = name.partition(".")[0]
            if is_language(function.module, root):
                is_unfollowed = node not in called and name.endswith(_READS)
            elif not root or root in local:
                is_unfollowed = node in called and (isinstance(node, ast.Name) or self._is_grid_method(node.attr))
            elif helpers := functions_named(self.project, function.module, node, function.node):
                is_unfollowed = node not in called and any(map(self._needs, helpers))
            else:
                is_unfollowed = node in called and not self._ignores_grid(function, name)
            if is_unfollowed:
                raise NoFix(f"it uses {ast.unparse(node)}, which may read the grid in a way that cannot be followed")

    def _is_grid_method(self, name: str) -> bool:
        """Which class a value has is not known, so any method of that name counts."""
        for path in () if name == "to" else self.project.index.grid_methods.get(name, ()):
            module = self.project.module(path)
            for function in jit_functions(module).values() if module else ():
                is_method = isinstance(function.module.scopes[function.node][0], ast.ClassDef)
                if is_method and function.name == name and self._needs(function):
                    return True
        return False

    def _ignores_grid(self, function: JitFunction, name: str) -> bool:
        """For what is no jit function: Python's own, Triton's own, or the project's plain Python."""
        referents = self.project.resolve(function.module, name, function.node)
        for referent in referents:
            match referent:
                case str() if referent.endswith(_READS) or not referent.startswith(("triton.", "math.")):
                    return False
                case Definition(module, statement) if _GRID_READ.search(module.source.segment(statement).encode()):
                    return False
        return bool(referents) or hasattr(builtins, name)

    def _needs(self, helper: JitFunction) -> list[str]:
        if helper not in self.helpers:
            self.helpers[helper] = []
            self.helpers[helper] = self._visit(helper, is_kernel=False)
        return self.helpers[helper]

    def _kind(self, function: JitFunction, call: ast.Call) -> tuple[str | None, str]:
        """Which read a call is, directly or through a helper that only returns one, and the cast around it."""
        name = dotted(call.func)
        owner, _, last = name.rpartition(".")
        if is_language(function.module, owner):
            return last if last in _READS else None, "{}"
        match functions_named(self.project, function.module, call.func, function.node):
            case [helper] if len(helper.parameters) == 1:
                match helper.node.body[bool(ast.get_docstring(helper.node)) :]:
                    case [ast.Return(value=ast.expr() as result)]:
                        for kind in _READS:
                            read = f"{helper.language}.{kind}({next(iter(helper.parameters))})"
                            if ast.unparse(result) == read:
                                return kind, "{}"
                            if ast.unparse(result) == f"{read}.to({helper.language}.int64)":
                                return kind, f"{{}}.to({function.language}.int64)"
        return None, ""

    def edits(self) -> list[Edit]:
        edits = [Edit(f.module.path, *f.module.source.span(call), text) for f, call, text in self.replaced]
        edits += [add_arguments(f.module.source, call, {n: n for n in needs}) for f, call, needs in self.forwarded]
        return edits + [
            add_parameters(helper, dict.fromkeys(needs, "None")) for helper, needs in self.helpers.items() if needs
        ]


def _axis(call: ast.Call) -> int:
    match [*call.args, *(keyword.value for keyword in call.keywords)]:
        case [ast.Constant(value=int(axis))]:
            return axis
    raise NoFix(f"{ast.unparse(call)} does not name its axis by a number")
