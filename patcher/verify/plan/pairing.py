"""Turning a sketch of the original's launch into a trial of both versions."""

import ast
import contextlib
import copy
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from codemods.core.integers import GRID_YZ_LIMIT
from codemods.messages import AXES
from codemods.priors.model import SizeModel
from codemods.triton.analysis import Kernel
from codemods.triton.gate import FLAG
from codemods.triton.host import Frame, Host
from codemods.triton.launches import Launch
from codemods.triton.modules import Project
from codemods.triton.passing import argument_nodes
from codemods.triton.ranked import lowered, oversized
from codemods.triton.syntax import dotted
from codemods.triton.tensors import stride_source
from codemods.triton.values import Op, Symbol, ancestors, without_conditions
from patcher.verify.concrete import Span
from patcher.verify.jobs import Call, Column, HostCode, Scalar, Trial
from patcher.verify.plan.ranges import Inputs, OpenLaunch, Ranges
from patcher.verify.plan.sketch import Sketch, Sketcher
from patcher.verify.plan.spans import as_counts, spanned
from patcher.verify.plan.uses import Kind, Uses
from patcher.verify.plan.valuation import Unknown, Valuation


class Unplannable(Exception):
    """Why no launch can be made up."""


class Pairing:
    """The patched launch is worked out from its own text, so a wrong grid or condition there is tested too."""

    def __init__(self, sketcher: Sketcher, patched: Kernel, project: Project) -> None:
        self.sketcher, self.patched, self.project = sketcher, patched, project
        self.uses = Uses(patched)
        self._opened = [OpenLaunch(self.uses, site) for site in lowered(patched)]
        self.added = [name for name in patched.flow.parameters if name not in sketcher.kinds]
        self._kinds = {name: sketcher.kinds.get(name) or self.uses.kind(name) for name in patched.flow.parameters}
        if len(patched.launches) != len(sketcher.kernel.launches):
            raise Unplannable("the change adds or removes a launch of the kernel")
        if tensors := [name for name in self.added if self._kinds[name] is Kind.POINTER]:
            raise Unplannable(f"the change adds the tensor parameter {tensors[0]}, which the original has no match for")

    def changed_arguments(self, index: int) -> dict[str, ast.expr]:
        before, after = (_passed(kernel.launches[index]) for kernel in (self.sketcher.kernel, self.patched))
        return {
            name: node for name, node in after.items() if name not in before or ast.dump(before[name]) != ast.dump(node)
        }

    def _valuation(self, sketch: Sketch) -> Valuation:
        return Valuation(self._opened[sketch.scenario.launch], sketch.valuation.scenario)

    def call(self, sketch: Sketch) -> Call:
        """Expressions that the patch changed may ask for sizes of tensors, which only the sketch knows."""
        rough, valuation = self._rough_call(sketch), self._valuation(sketch)
        changed = _gate(valuation.launch) | self.changed_arguments(sketch.scenario.launch)
        exact = {
            n: self._evaluate(changed[n], self._kinds[n], sketch, valuation) for n in changed if n in rough.scalars
        }
        return replace(rough, scalars={**rough.scalars, **exact})

    def _original_call(self, sketch: Sketch) -> Call:
        """An earlier patch may have given the original a gate."""
        gate = _gate(sketch.valuation.launch)
        exact = {name: self._evaluate(node, Kind.FLAG, sketch, sketch.valuation) for name, node in gate.items()}
        return Call(tuple(sketch.inputs.grid), {**sketch.inputs.scalars, **exact}, sketch.valuation.options())

    def _rough_call(self, sketch: Sketch) -> Call:
        valuation, known = self._valuation(sketch), sketch.inputs.scalars
        scalars = {name: known[name] for name in self.patched.flow.parameters if name in known}
        for name, kind in self._kinds.items():
            value = valuation.argument(name, kind)
            # The code before the launch may compute another value for the same expression.
            recomputed = (
                name in scalars and name not in sketch.strides and value != sketch.valuation.argument(name, kind)
            )
            if (name in self.added or recomputed) and not isinstance(value, Symbol):
                scalars[name] = value
        return Call(valuation.grid() or tuple(sketch.inputs.grid), scalars, valuation.options())

    def ranges(self, sketch: Sketch) -> Ranges:
        loops = any(sketch.inputs.grid[axis] > 1 for axis in self.capped_axes)
        return self.ranges_of(self._rough_call(sketch), sketch.inputs.columns, loops)

    def ranges_of(self, call: Call, columns: Mapping[str, tuple[Column, ...]], loops: bool = False) -> Ranges:
        """Of the patched kernel, with its added flags left open, since trials run both of their arms."""
        open_flags = {self.patched.flow.parameters[name] for name in self._defaulted(call)}
        absences = (value for value in self.patched.flow.values if value.op is Op.IS_NONE and loops)
        open_flags |= {value for value in absences if value.args[0].origin.data in self.added}
        return Ranges(self._opened[0], Inputs(call.grid, call.scalars, columns, open_flags))

    def _defaulted(self, call: Call) -> list[str]:
        flags = (name for name in self.patched.function.defaults if name in self.added or name == FLAG)
        return [name for name in flags if isinstance(call.scalars.get(name), bool)]

    def trial(self, sketch: Sketch, like: Trial | None = None) -> Trial:
        """With `like`, the buffers keep its sizes."""
        original, patched, columns = self._original_call(sketch), self.call(sketch), sketch.inputs.columns
        if like:
            buffers = {name: replace(buffer, columns=columns.get(name, ())) for name, buffer in like.buffers.items()}
        else:
            buffers = self.sketcher.buffers(sketch)
        return Trial(buffers, original, patched, self.unseen(patched))

    def compared(self, sketch: Sketch) -> Trial:
        """A trial that also forces a loop or a fold, in both widths, and calls the kernel as the original is called."""
        trial, lowered = self.trial(sketch), self.lowered(sketch)
        kept = {name: value for name, value in trial.patched.scalars.items() if name not in self.added}
        wide = filter(None, map(self.unseen, lowered[:1]))
        return replace(trial, others=(*lowered, *wide, replace(trial.original, scalars=kept))) if lowered else trial

    def lowered(self, sketch: Sketch) -> list[Call]:
        if not self.caps_grid:
            return []
        own = sketch.valuation
        variants = (Valuation(own.opened, replace(own.scenario, cap=cap)) for cap in (1, 2))
        calls = (self.call(replace(sketch, valuation=valuation)) for valuation in variants)
        # A fold is the same under either cap.
        return list({call.grid: call for call in calls if call.grid != tuple(sketch.inputs.grid)}.values())

    @cached_property
    def _oversized(self) -> list[Counter[int]]:
        """How many launches can pass the limit on each axis, before and after."""
        kernels = self.sketcher.kernel, self.patched
        return [
            Counter(a.axis for axes in found.values() for a in axes)
            for found in (oversized(k, SizeModel(), possible=True) for k in kernels)
        ]

    @property
    def caps_grid(self) -> bool:
        return bool(self.capped_axes)

    @cached_property
    def capped_axes(self) -> set[int]:
        before, after = self._oversized
        # A cap that is itself too high has to be seen too, so that the launch past the limit can reject it.
        newly_capped = (axis for axis in AXES if _caps(self.patched, axis) > _caps(self.sketcher.kernel, axis))
        return {*(before - after), *newly_capped}

    def tests_cap(self, grid: Sequence[int]) -> bool:
        """Whether the original's grid is past the limit, and only on axes that the patch is meant to cure."""
        past = {axis for axis in AXES if grid[axis] > GRID_YZ_LIMIT}
        return bool(past) and past <= self.capped_axes

    def unseen(self, call: Call) -> Call | None:
        left_out = self._defaulted(call)
        kept = {name: value for name, value in call.scalars.items() if name not in left_out}
        return replace(call, scalars=kept) if left_out else None

    def _evaluate(self, node: ast.expr, kind: Kind, sketch: Sketch, valuation: Valuation) -> Scalar:
        launch = valuation.launch
        assert launch.site is not None
        frame = Frame(launch.site.module, launch.site.scope, dict(launch.variables))
        facts = _facts(sketch)
        known = _substituted(as_counts(node, {"None", *facts}), facts)
        try:
            found: Scalar = valuation.of(Host(self.project).value(known, frame), kind)
        except Unknown:
            raise Unplannable(f"the launch passes {ast.unparse(node)}, which could not be worked out") from None
        return found

    def host_code(self, sketch: Sketch) -> HostCode | None:
        """What the patched launch computes for its added parameters, in a form that can be timed on its own."""
        added = [node for name, node in self.changed_arguments(sketch.scenario.launch).items() if name in self.added]
        if not added:
            return None
        valuation, stand_ins = self._valuation(sketch), dict[str, ast.expr]()
        names: dict[str, Scalar] = {}
        for node, is_tensor in (operand for expression in added for operand in _operands(expression)):
            placeholder = stand_ins.setdefault(ast.unparse(node), ast.Name(f"value{len(stand_ins)}"))
            value: object = None if is_tensor else 1
            with contextlib.suppress(Unplannable):
                value = value and self._evaluate(node, Kind.INTEGER, sketch, valuation)
            names[dotted(placeholder)] = (
                None if isinstance(value, Symbol) else value if isinstance(value, int | None) else 1
            )
        return HostCode(ast.unparse(_substituted(ast.Tuple(added), stand_ins)), names)


def _passed(launch: Launch) -> dict[str, ast.expr]:
    return argument_nodes(launch) if launch.site else {}


def _gate(launch: Launch) -> dict[str, ast.expr]:
    return {name: node for name, node in _passed(launch).items() if name == FLAG}


def _facts(sketch: Sketch) -> dict[str, ast.expr]:
    """What the expressions of the original launch come to, and the sizes that its tensors must then have."""
    launch, scalars = sketch.valuation.launch, sketch.inputs.scalars
    facts: dict[str, object] = {}
    passed = {name: ast.unparse(node) for name, node in _passed(launch).items()}
    assert launch.site is not None
    facts[str(GRID_YZ_LIMIT)] = sketch.valuation.scenario.cap
    facts |= {f"{ast.unparse(launch.site.grid)}[{axis}]": count for axis, count in enumerate(sketch.inputs.grid)}
    for spread in (keyword.value for keyword in launch.site.call.keywords if keyword.arg is None):
        passed = {name: f"{ast.unparse(spread)}[{name!r}]" for name in launch.arguments} | passed
    for name, text in passed.items():
        if name not in scalars:
            extent = sketch.footprints.get(name, Span(0, 0)).high + 1
            facts[f"{text}.numel()"] = max(extent, facts.get(f"{text}.numel()", 0))  # type: ignore[call-overload]
            facts[f"{text} is None"] = False
            for stride, step in scalars.items():
                source = stride_source(launch.arguments[stride]) if stride in sketch.strides else None
                tensor = sketch.valuation.argument(name, Kind.POINTER)
                if source and source.args[0].data is tensor and isinstance(step, int) and step:
                    facts[f"{text}.stride({source.data})"] = step
                    facts[f"{text}.size({source.data})"] = _count(extent, step, sketch, tensor)
        elif scalars[name] is None:
            facts[f"{text} is None"], facts[text] = True, None
        elif isinstance(scalars[name], int):
            facts[text] = scalars[name]
    return {text: ast.Constant(value) for text, value in facts.items()}  # type: ignore[arg-type]


def _count(extent: int, step: int, sketch: Sketch, tensor: Symbol) -> int:
    """How many steps fit in a tensor, or in one step of its next larger stride."""
    arguments, scalars = sketch.valuation.launch.arguments, sketch.inputs.scalars
    own = [
        scalars[name] for name in sketch.strides if (s := stride_source(arguments[name])) and s.args[0].data is tensor
    ]
    return -(-min([extent, *(other for other in own if isinstance(other, int) and other > step)]) // step)


def _substituted(node: ast.expr, replacements: dict[str, ast.expr]) -> ast.expr:
    class Substitute(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            found = replacements.get(ast.unparse(node)) if isinstance(node, ast.expr) else None
            return found or self.generic_visit(node)

    result = Substitute().visit(copy.deepcopy(node))
    assert isinstance(result, ast.expr)
    return result


def _operands(node: ast.AST) -> Iterator[tuple[ast.expr, bool]]:
    """The variables that an expression reads, and whether each is used as a tensor."""
    match node:
        case _ if tensors := spanned(node):
            yield from ((tensor, True) for tensor in tensors if not isinstance(tensor, ast.Constant))
        case ast.Call(func=ast.Attribute(value=owner, attr="numel" | "size" | "stride")):
            yield owner, True
        case (
            ast.Subscript(value=ast.Attribute(value=owner, attr="shape"))
            | ast.Compare(left=owner, ops=[ast.Is() | ast.IsNot()])
        ):
            yield owner, True
        case ast.Call(func=function, args=arguments) if dotted(function) in ("max", "min", "abs", "triton.cdiv"):
            for argument in arguments:
                yield from _operands(argument)
        case ast.Name() | ast.Attribute() | ast.Subscript() | ast.Call():
            yield node, False
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _operands(child)


def _caps(kernel: Kernel, axis: int) -> int:
    """How many launches fold an axis, and how many times they cap it."""
    sizes = (launch.grid[axis] for launch in kernel.launches if launch.grid)
    folds = sum(axis in own.binding.folded for own in lowered(kernel))
    return folds + sum(value.op is Op.MIN for value in ancestors(sizes, without_conditions))
