"""From scripts to the findings and patches that their launches call for."""

import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from codemods.findings import Finding
from codemods.limits import RECURSION
from codemods.patches import KernelId, Patch
from codemods.project import Project
from codemods.request import Form, Request
from codemods.search import patches_for
from codemods.triton.analysis import Kernel, kernel_named, kernels_in
from codemods.triton.observed import Observed
from codemods.triton.values import Op
from codemods.triton.wanted import launch_number
from patcher.calls.call import Call, Judged, Result, opened
from patcher.calls.kernels import Kernels
from patcher.calls.limits import Limit, limit_of
from patcher.calls.script import Script
from patcher.calls.shrinking import shrunk_command
from patcher.discovery import open_workspace, repository_root
from patcher.journal import interruptions
from patcher.report.progress import progress
from patcher.settings import Settings, nearest
from patcher.survey import Survey, only_named, refuse_unmatched, selected_rules


@dataclass(frozen=True)
class Aftermath:
    """A call on the patched code."""

    result: Result
    next_limit: Limit | None


@dataclass(frozen=True)
class Calls:
    found: Survey
    calls: Sequence[Call]
    root: Path

    @property
    def results(self) -> list[Result]:
        return [call.result() for call in self.calls]

    def small_runs(self) -> list[str]:
        """Commands that make the calls' launches at a size that can be recorded."""
        return [command for call in self.calls if (command := shrunk_command(call, self.root))]

    def on(self, patched: Mapping[Path, bytes]) -> Iterator[Aftermath]:
        """Each script is run again, on the patched files."""
        for call in self.calls:
            files = {**_as_committed(call.kernels), **patched}
            with opened(call.script, call.kernels.with_files(patched), self.root, files) as again:
                with progress("Looking for the next limit"):
                    names = again.script.integers if again.result().is_right else ()
                    limits = [limit for name in names if (limit := limit_of(again, name)).obstacle]
                faults = [limit for limit in limits if limit.obstacle and limit.obstacle.rule]
                nearest_limit = min(faults or limits, key=lambda own: (own.largest or 0) / own.value, default=None)
                yield Aftermath(again.result(), nearest_limit)


def project_root() -> Path:
    return repository_root(Path.cwd().resolve()) or Path.cwd().resolve()


@contextmanager
def called(
    scripts: Sequence[Script],
    paths: Sequence[Path] | None,
    select: str | None,
    fixes: bool,
    checkout: Path | None = None,
    form: Form | None = None,
    named: Sequence[str] = (),
    force_exclude: bool = False,
) -> Iterator[Calls]:
    """Only `paths` may be edited. With `checkout`, they lie in a copy of it, and the scripts import the original."""
    root = project_root()
    settings = nearest(paths or [root])
    rules = selected_rules(select, settings.select)
    sys.setrecursionlimit(max(RECURSION, sys.getrecursionlimit()))
    workspace = open_workspace(paths or [root], settings, force_exclude)
    kernels = Kernels(workspace.project, (checkout, root) if checkout else None)
    with ExitStack() as stack:
        calls = [stack.enter_context(opened(script, kernels, root, _as_committed(kernels))) for script in scripts]
        with progress("Following the script"):
            results = [call.result() for call in calls]
            request = Request(workspace.paths, fixes=fixes, model=settings.model, kernels=tuple(named))
            request = replace(request, form=form or settings.form, grid_form=settings.grid_form)
            found = only_named(_survey(results, kernels, request, rules, settings))
        if not any(result.stopped for result in results):
            launched = {launch.kernel[1] for result in results for launch in result.launches}
            refuse_unmatched(named, launched, "that the script launches")
        yield Calls(found, calls, root)


def _as_committed(kernels: Kernels) -> dict[Path, bytes]:
    """The files of a copy that differ from those which the script would import."""
    pairs = kernels.originals()
    return {copy: data for copy, original, data in pairs if original.is_file() and original.read_bytes() != data}


def _survey(
    results: list[Result], kernels: Kernels, request: Request, rules: Collection[str], settings: Settings
) -> Survey:
    failing = [launch for result in results for launch in result.failing]
    telling = _telling(failing)
    launches: dict[KernelId, list[Observed]] = {}
    for launch in telling:
        if launch.flow:
            launches.setdefault(launch.flow.kernel.id, []).append(launch.observed)
    request, project = replace(request, launches=launches), kernels.project
    read = _with_those_sharing_code(kernels, telling, request)
    for kernel in read:
        own = launches.get(kernel.function.id, [])
        own[:] = (replace(observed, number=launch_number(kernel, observed)) for observed in own)
    patches = patches_for(project, read, (), request, rules)
    patches += _unpatched(telling, patches, request, rules)
    # A launch may stand in a file that no kernel does, such as a script outside the project. Reports quote it.
    if unread := {finding.path for patch in patches for finding in patch.findings} - project.files.keys():
        project = Project({**project.files, **{path: path.read_bytes() for path in unread}})
    skipped = [item for result in results for item in result.skipped] + list(interruptions(request.paths))
    return Survey(project, request, sorted(patches, key=lambda patch: patch.order), skipped, [], settings)


def _telling(failing: Iterable[Judged]) -> list[Judged]:
    """Those that fail in a place where no earlier one does."""
    seen, kept = set[object](), []
    for launch in failing:
        risks = launch.judgement.risks if launch.judgement else ()
        places = {node.source for node in risks} | {
            (launch.observed.site, own.axis) for own in launch.observed.oversized
        }
        if not places <= seen:
            seen |= places
            kept.append(launch)
    return kept


def _with_those_sharing_code(kernels: Kernels, failing: Sequence[Judged], request: Request) -> list[Kernel]:
    """A patch to a helper changes all of its callers."""
    helpers = set()
    for launch in failing:
        values = launch.flow.values if launch.flow and launch.observed.oversized else ()
        edited = [value for value in values if value.op in (Op.PID, Op.PROGRAMS)]
        edited += launch.judgement.wraps.risks if launch.judgement else ()
        own = launch.flow and launch.flow.kernel
        helpers |= {value.function.module.path for value in edited if value.function and value.function is not own}
    read = {kernel.function.id: kernel for kernel in kernels_in(kernels.project, helpers & request.paths)}
    others = (kernel_named(kernels.project, name) for name in request.launches or () if name not in read)
    return [*read.values(), *filter(None, others)]


def _unpatched(
    failing: Sequence[Judged], patches: Sequence[Patch], request: Request, rules: Collection[str]
) -> list[Patch]:
    """The faults that no rule takes up still fail the call."""
    covered = {(finding.rule, finding.path, finding.kernel) for patch in patches for finding in patch.findings}
    covered |= {
        (patch.rule, finding.path, own.name) for patch in patches for finding in patch.findings for own in patch.kernels
    }
    left: dict[object, Patch] = {}
    for launch in failing:
        for fault in launch.faults:
            if fault.rule in rules and (fault.rule, fault.path, fault.kernel) not in covered:
                name = launch.flow.kernel.id if launch.flow else KernelId(fault.path, fault.kernel)
                left[fault.place] = Patch(fault.rule, (replace(fault, no_fix=_why_not(fault, request)),), (name,), ())
    return list(left.values())


def _why_not(fault: Finding, request: Request) -> str:
    if fault.path not in request.paths:
        return "its file is outside the project or the given paths, or is excluded"
    if any(limit.axis == "x" for limit in fault.limits):
        return "no axis takes more than x does"
    return "a comment ignores it, or its launch is spelled in a way that is not read"
