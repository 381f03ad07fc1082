"""The `kpatch apply` command that cures a cause. It is offered only once its patch is seen to exist."""

import shlex
from collections.abc import Callable, Iterable
from pathlib import Path

from codemods.findings import Finding
from codemods.patches import Patch
from codemods.search import replanned
from patcher.diagnose.results import Remedy
from patcher.errors import KpatchError
from patcher.report.paths import shown
from patcher.survey import Survey, survey


def remedy(
    rule: str,
    paths: Iterable[Path],
    concerns: Callable[[Finding], bool],
    cures: Callable[[Survey, Patch], bool] = lambda found, patch: True,
) -> Remedy:
    """`cures` tests a patch that has a finding which `concerns` the cause."""
    files = sorted(set(paths))
    reason = "kpatch's rule reports nothing there, or a comment tells it not to"
    for possible in (False, True):
        try:
            found = survey(files, rule, possible, fixes=True)
        except KpatchError as error:
            return Remedy(no_fix=str(error))
        for patch in found.patches:
            findings = list(filter(concerns, patch.findings))
            fixable = any(finding.fixable for finding in findings)
            planned = replanned(patch, found.project, found.request) if fixable and not patch.candidates else patch
            if fixable and planned.candidates and cures(found, planned):
                names = ("./" * name.startswith("-") + name for name in map(shown, files))
                return Remedy(shlex.join(["kpatch", "apply", "--select", rule, *["--possible"] * possible, *names]))
            if findings:
                reason = next((f.no_fix for f in findings if f.no_fix), "kpatch's patch would not cure this launch")
    return Remedy(no_fix=reason)
