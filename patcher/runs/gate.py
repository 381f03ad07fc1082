"""Holding back the patches that make the user's command fail.

The command sees patched Python through an import hook, and patched C++ in a copy of the tree that it builds. The tree
itself is not touched, so an interruption leaves nothing to restore.
"""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from codemods.project import Project, is_cpp
from patcher.discovery import build_root
from patcher.errors import KpatchError
from patcher.outcomes import Outcome, patched_files
from patcher.report.paths import shown
from patcher.runs.command import run_hooked
from patcher.runs.tree import Tree
from patcher.verify.verdicts import Verdict


@contextmanager
def tested_copy(command: str, paths: Sequence[Path]) -> Iterator[Tree]:
    with Tree(build_root(Path(os.path.commonpath(paths))), command) as tree:
        if failure := tree.run({}):
            raise KpatchError(f"the --run command fails in a copy of the project, before any patch is made ({failure})")
        yield tree


def hold_back_failures(
    command: str, project: Project, earlier: Sequence[Outcome], outcomes: Sequence[Outcome], tree: Tree | None = None
) -> list[Outcome]:
    blamed: dict[int, str] = {}
    imported: set[Path] = set()

    def run(patches: list[Outcome], native: bool) -> str | None:
        if tree and native:
            return tree.run(patched_files(project, patches))
        return _run_patched(command, project, [outcome for outcome in patches if not _is_native(outcome)], imported)

    def admit(passed: list[Outcome], tried: list[Outcome]) -> list[Outcome]:
        """`passed` with as many of `tried` as keep the command passing."""
        failure = run([*passed, *tried], _is_native(tried[0])) if tried else None
        if failure is None:
            return [*passed, *tried]
        if len(tried) == 1:
            blamed[id(tried[0])] = f"the --run command fails with it ({failure})"
            return passed
        return admit(admit(passed, tried[: len(tried) // 2]), tried[len(tried) // 2 :])

    accepted = [outcome for outcome in outcomes if not outcome.held_back]
    for native in (False, True):
        admit(list(earlier), [outcome for outcome in accepted if _is_native(outcome) == native])
    paths = {path for outcome in accepted for path in outcome.candidate.paths if is_cpp(path)}
    imported.update(path for path in sorted(paths) if tree and tree.builds(path))
    return [_settled(outcome, blamed.get(id(outcome)), imported) for outcome in outcomes]


def _is_native(outcome: Outcome) -> bool:
    return is_cpp(outcome.patch.kernels[0].path)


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
    verb = "build" if _is_native(outcome) else "import"
    note = f"the --run command does not {verb} {shown(missed[0])}" if missed else "the --run command passes with it"
    return replace(outcome, evidence=replace(evidence, notes=(*evidence.notes, note)))
