"""What is still broken after `apply`, and for whom."""

from collections.abc import Sequence

from rich.console import Console

from codemods.callers import Callers
from codemods.patches import KernelId
from patcher.outcomes import Outcome
from patcher.report.paths import shown
from patcher.report.text import counted, say, some
from patcher.survey import Survey

_KERNELS, _CALLERS = 20, 4


def show_remaining(console: Console, found: Survey, outcomes: Sequence[Outcome]) -> None:
    held = {id(outcome.patch) for outcome in outcomes if outcome.held_back}
    broken: dict[KernelId, None] = {}
    for patch in found.patches:
        names = {finding.kernel for finding in patch.findings if id(patch) in held or not finding.fixable}
        broken |= dict.fromkeys(kernel for kernel in patch.kernels if kernel.name in names)
    callers = Callers(found.project)
    for kernel in list(broken)[:_KERNELS]:
        named = callers.of(kernel)
        reached = f", called by {some(named, _CALLERS)}" if named else ""
        say(console, (f"Still broken: {kernel.name} in {shown(kernel.path)}{reached}", "yellow"))
    if len(broken) > _KERNELS:
        say(console, (f"Still broken: {counted(len(broken) - _KERNELS, 'more kernel')}, listed above", "yellow"))
