"""From paths to findings and candidate patches. Nothing here runs the repository's code."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from codemods.findings import Finding, Skipped
from codemods.patches import Patch
from codemods.project import Project
from codemods.request import Request
from codemods.rules import RULES, find_patches
from patcher.discovery import open_workspace
from patcher.errors import KpatchError
from patcher.report.progress import progress


@dataclass(frozen=True)
class Survey:
    project: Project
    request: Request
    patches: list[Patch]
    skipped: list[Skipped]

    @property
    def findings(self) -> list[Finding]:
        return sorted((finding for patch in self.patches for finding in patch.findings), key=lambda f: f.place)


def selected_rules(select: str | None) -> list[str]:
    rules = list(RULES) if select is None else list(dict.fromkeys(name.strip() for name in select.split(",")))
    if unknown := [name for name in rules if name not in RULES]:
        raise KpatchError(f"unknown rule {unknown[0]!r}; the rules are: {', '.join(RULES)}")
    return rules


def survey(paths: Sequence[Path], select: str | None, possible: bool, fixes: bool) -> Survey:
    rules = selected_rules(select)
    # Syntax trees are millions of objects that all stay alive, and scanning them for cycles doubles the time.
    gc.disable()
    try:
        with progress("Reading kernels"):
            workspace = open_workspace(paths)
            request = Request(workspace.paths, possible, fixes)
            patches = find_patches(workspace.project, request, rules)
            return Survey(workspace.project, request, patches, workspace.skipped)
    finally:
        gc.freeze()
        gc.enable()
