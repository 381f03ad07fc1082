"""What is still broken after `apply`, and for whom."""

from collections.abc import Sequence

from rich.console import Console

from codemods.patches import KernelId
from codemods.project import Project, is_cpp
from codemods.triton.callers import callers_of
from patcher.outcomes import Outcome
from patcher.report.paths import shown
from patcher.report.text import counted, listed, say
from patcher.survey import Survey

_KERNELS, _CALLERS = 20, 4


def show_remaining(console: Console, found: Survey, outcomes: Sequence[Outcome]) -> None:
    held = {id(outcome.patch) for outcome in outcomes if outcome.held_back}
    broken: dict[KernelId, None] = {}
    for patch in found.patches:
        names = {finding.kernel for finding in patch.findings if id(patch) in held or not finding.fixable}
        broken |= dict.fromkeys(kernel for kernel in patch.kernels if kernel.name in names)
    for kernel in list(broken)[:_KERNELS]:
        callers = _callers(found.project, kernel)
        named = callers[:_CALLERS] + ["others"] * (len(callers) > _CALLERS)
        reached = f", called by {listed(named, 'and')}" if named else ""
        say(console, (f"Still broken: {kernel.name} in {shown(kernel.path)}{reached}", "yellow"))
    if len(broken) > _KERNELS:
        say(console, (f"Still broken: {counted(len(broken) - _KERNELS, 'more kernel')}, listed above", "yellow"))


def _callers(project: Project, kernel: KernelId) -> list[str]:
    if not is_cpp(kernel.path):
        return callers_of(project, kernel)
    native = project.cuda.named(kernel)
    return list(dict.fromkeys(launch.call.caller.name for launch in (native.launches if native else ())))
