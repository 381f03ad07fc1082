"""Holding back the patches that make the user's command fail.

The command sees the patched files through an import hook. The tree itself is not touched, so an interruption
leaves nothing to restore.
"""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from codemods.project import Project
from patcher.outcomes import Outcome, patched_files
from patcher.report.paths import shown
from patcher.runs.command import run_hooked
from patcher.verify.verdicts import Verdict


def hold_back_failures(
    command: str, project: Project, earlier: Sequence[Outcome], outcomes: Sequence[Outcome]
) -> list[Outcome]:
    blamed: dict[int, str] = {}
    imported: set[Path] = set()

    def admit(passed: list[Outcome], tried: list[Outcome]) -> list[Outcome]:
        """`passed` with as many of `tried` as keep the command passing."""
        failure = _run_patched(command, project, [*passed, *tried], imported) if tried else None
        if failure is None:
            return [*passed, *tried]
        if len(tried) == 1:
            blamed[id(tried[0])] = f"the --run command fails with it ({failure})"
            return passed
        return admit(admit(passed, tried[: len(tried) // 2]), tried[len(tried) // 2 :])

    admit(list(earlier), [outcome for outcome in outcomes if not outcome.held_back])
    return [_settled(outcome, blamed.get(id(outcome)), imported) for outcome in outcomes]


def _run_patched(command: str, project: Project, outcomes: Sequence[Outcome], imported: set[Path]) -> str | None:
    files = list(patched_files(project, outcomes).items())
    with tempfile.TemporaryDirectory(prefix="kpatch-") as name:
        folder = Path(name)
        for index, (_, data) in enumerate(files):
            (folder / f"patched-{index}").write_bytes(data)
        overlay = {str(path): f"patched-{index}" for index, (path, _) in enumerate(files)}
        failure = run_hooked("Running the command with the patches", command, folder, {"overlay": overlay})
        imported.update(Path(path) for path, copy in overlay.items() if (folder / f"{copy}.used").exists())
    return failure


def _settled(outcome: Outcome, blame: str | None, imported: set[Path]) -> Outcome:
    evidence = outcome.evidence
    if blame:
        return replace(outcome, evidence=replace(evidence, verdict=Verdict.REJECTED, reason=blame), held_back=blame)
    if outcome.held_back:
        return outcome
    missed = [path for path in outcome.candidate.paths if path not in imported]
    note = f"the --run command does not import {shown(missed[0])}" if missed else "the --run command passes with it"
    return replace(outcome, evidence=replace(evidence, notes=(*evidence.notes, note)))
