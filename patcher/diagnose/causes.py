"""What went wrong in one recorded launch."""

import ast
import contextlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from codemods.core.execution import Wrap
from codemods.core.integers import GRID_LIMITS
from codemods.findings import Finding
from codemods.limits import TooLarge
from codemods.messages import AXES, shortened
from codemods.patches import Patch
from codemods.project import Project
from codemods.triton.flow import Flow
from codemods.triton.kernels import JitFunction, find_function, function_at
from codemods.triton.tracer import trace
from codemods.triton.values import Op, Value
from patcher.diagnose.journal import Launch
from patcher.diagnose.remedies import remedy
from patcher.diagnose.results import Cause, Place, Reason, Remedy
from patcher.diagnose.search import Examination, Witness, examine
from patcher.discovery import open_workspace
from patcher.report.paths import shown
from patcher.survey import Survey

_MAX_VALUES = 50_000
_REFUSED = re.compile(r"invalid (?:argument|configuration)|greater than maximum")
_BAD_DATA = Remedy(no_fix="no patch applies, since the data is at fault")


@dataclass
class Verdict:
    causes: list[Cause] = field(default_factory=list)
    """The likeliest to have crashed the launch comes first."""
    doubts: dict[Reason, str] = field(default_factory=dict)
    """Where each cause that is neither shown nor excluded might be."""


def oversized_axis(launch: Launch) -> int | None:
    """Some AMD GPUs take a longer grid, so one that ran on a device is no fault. The interpreter takes any."""
    refused = launch.interpreted or _REFUSED.search(launch.error or "")
    return next((axis for axis, size in enumerate(launch.grid) if refused and size > GRID_LIMITS[axis]), None)


class Examiner:
    """Reads the source of the kernels of some launches."""

    def __init__(self, launches: Iterable[Launch], remedies: dict[object, Remedy]) -> None:
        """`remedies` keeps those that were looked up, from one run to the next."""
        paths = {launch.path for launch in launches if launch.path}
        self._project = open_workspace([path for path in paths if path.suffix == ".py" and path.is_file()]).project
        self._flows: dict[JitFunction, Flow | None] = {}
        self._remedies = remedies

    def verdict(self, launch: Launch, failed: bool) -> Verdict:
        if launch.path is None:
            return _operation(launch, failed)
        flow, verdict = self._flow(launch), Verdict()
        if (axis := oversized_axis(launch)) is not None:
            verdict.causes.append(self._grid(launch, flow, axis))
            if launch.error:
                return verdict
        found = flow and _examined(flow, launch, failed)
        if not flow or not found:
            verdict.doubts = dict.fromkeys((Reason.WRAP, Reason.INDEX), f"{launch.kernel}, whose source was not read")
            return verdict
        witnesses = sorted(found.witnesses, key=lambda w: (not (w.wrap or w.read), not _leaves(launch, w)))
        for witness in witnesses:
            reason = Reason.WRAP if witness.wrap else Reason.INDEX if witness.read else Reason.BOUNDS
            if not any(cause.reason is reason or reason is Reason.BOUNDS for cause in verdict.causes):
                verdict.causes.append(self._cause(reason, launch, flow, witness, witnesses))
        for reason, values in ((Reason.WRAP, found.may_wrap), (Reason.INDEX, found.may_stray)):
            if values:
                verdict.doubts[reason] = f"{launch.kernel} at {_text(_place(values[0]))}"
        return verdict

    def _flow(self, launch: Launch) -> Flow | None:
        module = self._project.module(launch.path) if launch.path and launch.path in self._project.files else None
        function = module and function_at(module, launch.kernel, launch.line)
        if function and function not in self._flows:
            self._flows[function] = _traced(self._project, function)
        return self._flows[function] if function else None

    def _cause(self, reason: Reason, launch: Launch, flow: Flow, witness: Witness, every: list[Witness]) -> Cause:
        assert witness.access.result is not None
        address, access = witness.address, _place(witness.access.result)
        name = address.tensor or ""
        tensor, kind = launch.tensors[name], witness.access.kind
        where = f"program {witness.program}" + f", lane {list(witness.lane)}" * bool(witness.lane)
        where += f", loop trip {list(witness.trips)}" * bool(witness.trips)
        extent = f"offsets {-tensor.before:,} to {tensor.after - 1:,}"
        evidence: dict[str, object] = {"program": witness.program, "lane": witness.lane, "trips": witness.trips}
        offset = address.actual if witness.wrap else address.exact
        touches = f"the {kind} on line {access[1]} goes to offset {offset:,} of {name}"
        evidence |= {"access": kind, "access_line": access[1], "tensor": name, "offset": offset}
        if wrap := witness.wrap:
            value = _wrapped(wrap)
            place, text = _place(value), shortened(ast.unparse(_located(value)))
            others = sorted({_place(_wrapped(w.wrap)) for w in every if w.wrap} - {place})
            effect = f"{touches}, not {address.exact:,}"
            if witness.skipped or address.actual == address.exact:
                effect = f"the {kind} on line {access[1]} is skipped for offset {address.exact:,} of {name}"
            message = f"{text} reaches {wrap.reached:,} in {where}, and wraps to {wrap.became:,}; so {effect}"
            message += f". It also wraps at {', '.join(_text(p, place) for p in others)}" * bool(others)
            evidence |= {"expression": text, "value": wrap.reached, "wrapped_to": wrap.became}
            if (key := (launch.kernel, place, *others)) not in self._remedies:
                self._remedies[key] = _cast_remedy(launch, flow, [place, *others])
            return Cause(reason, launch.kernel, message, place, evidence, self._remedies[key], launch)
        if read := witness.read:
            position = launch.tensors[read.tensor].position(read.offset)
            element = f"{read.tensor}{position}" if position is not None else f"offset {read.offset:,} of {read.tensor}"
            message = f"{element} is {read.value:,}; so in {where} {touches}, whose memory has {extent}"
            evidence |= {"argument": read.tensor, "position": position, "value": read.value}
            return Cause(reason, launch.kernel, message, access, evidence, _BAD_DATA, launch)
        message = f"in {where} {touches}, whose memory has {extent}. It would do so in 64 bits too"
        advice = Remedy(no_fix="no patch applies; check the mask, the grid and the sizes that are passed")
        return Cause(reason, launch.kernel, message, access, evidence, advice, launch)

    def _grid(self, launch: Launch, flow: Flow | None, axis: int) -> Cause:
        name, size, limit = "xyz"[axis], launch.grid[axis], GRID_LIMITS[axis]
        message = f"grid {name} is {size:,}, and CUDA refuses more than {limit:,}"
        if (key := (launch.kernel, launch.site, axis)) not in self._remedies:
            self._remedies[key] = _loop_remedy(launch, flow, axis)
        evidence = {"axis": name, "size": size, "limit": limit}
        return Cause(Reason.GRID, launch.kernel, message, launch.site, evidence, self._remedies[key], launch)


def _operation(launch: Launch, failed: bool) -> Verdict:
    bad = launch.bad_index
    if bad and failed:
        low, high = bad.valid
        message = f"{bad.argument}{bad.position} is {bad.value:,}, and {bad.table} takes {low:,} to {high:,}"
        evidence = {"argument": bad.argument, "position": bad.position, "value": bad.value, "valid": bad.valid}
        return Verdict([Cause(Reason.INDEX, launch.kernel, message, launch.site, evidence, _BAD_DATA, launch)])
    if bad:
        return Verdict(
            doubts={Reason.INDEX: f"{launch.kernel}, which took {bad.argument}{bad.position} = {bad.value:,}"}
        )
    indices = [tensor for name, tensor in launch.tensors.items() if name.startswith(("ind", "target"))]
    unread = any(tensor.least is None and all(tensor.shape) for tensor in indices)
    doubts = dict.fromkeys((Reason.WRAP, Reason.GRID), f"{launch.kernel}, which is torch's own code") if failed else {}
    return Verdict(doubts=doubts | ({Reason.INDEX: f"{launch.kernel}, whose indices were not read"} if unread else {}))


def _cast_remedy(launch: Launch, flow: Flow, places: list[Place]) -> Remedy:
    def cures(found: Survey, patch: Patch) -> bool:
        """The launch is worked out again, on the patched text."""
        project = found.project.edited(patch.candidates[0].edits)
        function = find_function(project, flow.kernel.id)
        patched = function and _traced(project, function)
        after = _examined(patched, launch, False) if patched else None
        return after is not None and not any(witness.wrap for witness in after.witnesses)

    paths = {flow.kernel.module.path, *(path for path, _ in places)}
    return remedy("int64-offsets", paths, lambda finding: finding.path in paths, cures)


def _loop_remedy(launch: Launch, flow: Flow | None, axis: int) -> Remedy:
    if axis not in AXES:
        return Remedy(no_fix="kpatch only caps y and z")
    if not flow or not launch.site or launch.site[0].suffix != ".py" or not launch.site[0].is_file():
        return Remedy(no_fix="the source of the kernel or of its launch was not read")
    path, line = launch.site

    def concerns(finding: Finding) -> bool:
        return (finding.path, finding.kernel) == (path, launch.kernel) and any(
            limit.axis == AXES[axis] for limit in finding.limits
        )

    def cures(found: Survey, patch: Patch) -> bool:
        module = found.project.module(path)
        calls = [node for node in ast.walk(module.tree) if isinstance(node, ast.Call)] if module else []
        starts = {call.lineno for call in calls if call.lineno <= line <= (call.end_lineno or 0)}
        return any(concerns(finding) and finding.fixable and finding.line in starts for finding in patch.findings)

    reading = (v.function for v in flow.values if v.op in (Op.PID, Op.PROGRAMS) and v.data == axis and v.function)
    return remedy("grid-stride", {path, *(f.module.path for f in (flow.kernel, *reading))}, concerns, cures)


def _traced(project: Project, function: JitFunction) -> Flow | None:
    with contextlib.suppress(RecursionError, TooLarge):
        return trace(project, function, _MAX_VALUES)
    return None


def _examined(flow: Flow, launch: Launch, failed: bool) -> Examination | None:
    with contextlib.suppress(RecursionError):
        return examine(flow, launch, failed)
    return None


def _leaves(launch: Launch, witness: Witness) -> bool:
    return not witness.skipped and not launch.tensors[witness.address.tensor or ""].holds(witness.address.actual)


def _wrapped(wrap: Wrap) -> Value:
    assert isinstance(wrap.node.source, Value)
    return wrap.node.source


def _written(value: Value) -> Value:
    """A value with no syntax of its own is shown as its last operand."""
    while value.syntax is None and value.args:
        value = value.args[-1]
    return value


def _located(value: Value) -> ast.expr | ast.stmt | ast.arg:
    assert value.function is not None
    return _written(value).syntax or value.function.node


def _place(value: Value) -> Place:
    function = _written(value).function if _written(value).syntax else value.function
    assert function is not None
    return function.module.path, _located(value).lineno


def _text(place: Place, beside: Place | None = None) -> str:
    return f"line {place[1]}" if beside and beside[0] == place[0] else f"{shown(place[0])}:{place[1]}"
