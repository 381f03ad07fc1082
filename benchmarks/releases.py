"""kpatch on whole releases, as one row of a table each. The trees are copied, and stay as they are.

    python -m benchmarks.releases TREE... [--sample N] [--out FOLDER]

Each copy is patched with no checks and read again, which shows whether every patched file parses and whether a second
run would change anything. Patches are also checked as far as this machine allows: all of them, or a seeded sample.
"""

import argparse
import random
import shutil
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

from codemods.project import is_cpp
from patcher.outcomes import Outcome
from patcher.pipeline import decide
from patcher.report import schema
from patcher.report.paths import shown
from patcher.survey import Survey, survey
from patcher.verify.policy import Policy
from patcher.verify.verdicts import Verdict
from patcher.writing import write_patches


def checked(found: Survey, sample: int | None, language: str | None) -> list[Outcome]:
    wanted = {"triton": (False,), "cuda": (True,), None: (False, True)}[language]
    patches = [patch for patch in found.patches if patch.fixable and is_cpp(patch.kernels[0].path) in wanted]
    chosen = patches if sample is None else random.Random(0).sample(patches, min(sample, len(patches)))
    return decide(replace(found, patches=sorted(chosen, key=lambda patch: patch.order)), Policy())


def measure(tree: Path, copy: Path, given: argparse.Namespace) -> None:
    found = survey([copy], None, possible=False, fixes=True)
    native = sum(is_cpp(kernel.path) for kernel in found.kernels)
    unfixed = sum(not finding.fixable for finding in found.findings)
    print(f"{tree.name}: {len(found.kernels) - native} Triton and {native} C++ kernels", flush=True)
    print(f"  {len(found.findings)} findings, {unfixed} with no fix; {len(found.skipped)} skipped", flush=True)
    print(f"  {sum(patch.fixable for patch in found.patches)} patches", flush=True)
    outcomes = checked(found, given.sample, given.language)
    verdicts = Counter(str(outcome.evidence.verdict) for outcome in outcomes)
    proved = sum(o.evidence.verdict is Verdict.PROVED and o.patch.rule == "int64-offsets" for o in outcomes)
    print(f"  {len(outcomes)} checked: {dict(verdicts)}; {proved} overflow patches proved", flush=True)
    if given.out:
        entries = [schema.patch_entry(outcome, written=False) for outcome in outcomes]
        (given.out / f"{tree.name}.json").write_text(schema.document(found.findings, found.skipped, entries))
    if not given.only_checks:
        patch_twice(found, copy)


def patch_twice(found: Survey, copy: Path) -> None:
    unchecked = Policy(Verdict.UNCHECKED)
    outcomes = write_patches(found.project, decide(found, unchecked))
    held = Counter(outcome.held_back for outcome in outcomes if outcome.held_back)
    print(f"  {len(outcomes) - held.total()} patches written; held back: {dict(held)}", flush=True)
    again = survey([copy], None, possible=False, fixes=True)
    before = Counter((item.path, item.reason) for item in found.skipped)
    for path, reason in Counter((item.path, item.reason) for item in again.skipped) - before:
        print(f"  newly skipped: {shown(path, copy)}: {reason}")
    further = [outcome.patch.findings[0] for outcome in decide(again, unchecked) if not outcome.held_back]
    print(f"  a second run would write {len(further)}", flush=True)
    for finding in further:
        print(f"    {shown(finding.path, copy)}:{finding.line}: {finding.rule} in {finding.kernel}: {finding.message}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trees", type=Path, nargs="+")
    parser.add_argument("--sample", type=int, help="how many patches of each tree to check")
    parser.add_argument("--language", choices=("triton", "cuda"), help="check only its patches")
    parser.add_argument("--only-checks", action="store_true", help="do not patch the copy")
    parser.add_argument("--out", type=Path, help="a folder for each tree's report, and its patched copy")
    given = parser.parse_args()
    for tree in given.trees:
        with tempfile.TemporaryDirectory() as folder:
            copy = shutil.copytree(tree, Path(given.out or folder, tree.name), symlinks=True, dirs_exist_ok=True)
            measure(tree, copy.resolve(), given)


if __name__ == "__main__":
    main()
